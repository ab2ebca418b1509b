"""What tf_optim adds, under Keras 2. Expected values come from Keras 2's optimizers, or from the
same model in Keras 3.
"""

import keras
import pytest
import tensorflow as tf
import tf_keras
from helpers import assert_close, assert_same, seeded
from keras2_models import ROWS, OwnStep, ids_and_targets, layers, table_model, train, trained

import tf_optim
from tf_optim import keras2


def transformer(package):
    layers = package.layers

    class Positions(layers.Layer):
        def __init__(self):
            super().__init__(name="places")
            self.table = layers.Embedding(5, 8, name="second")

        def call(self, x):
            return x + self.table(tf.range(tf.shape(x)[1]))

    ids = package.Input((5,), dtype="int32")
    x = Positions()(layers.Embedding(20, 8, name="job_position")(ids))
    for _ in range(3):
        normed = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(2, 4)(normed, normed)
        x = x + layers.Dense(8)(layers.Dense(16, "relu")(layers.LayerNormalization()(x)))
    return package.Model(ids, layers.Dense(20)(x))


def convolutional(package):
    layers = package.layers
    images = package.Input((8, 8, 3))
    x = layers.Conv2D(4, 3, padding="same")(images)
    for _ in range(3):
        inner = layers.BatchNormalization()(layers.DepthwiseConv2D(3, padding="same")(x))
        x = layers.Add()([x, layers.Conv2DTranspose(4, 1)(inner)])
    return package.Model(images, layers.Dense(2)(layers.GlobalAveragePooling2D()(x)))


def subclassed(package):
    class Net(package.Model):
        def __init__(self):
            super().__init__()
            self.last = package.layers.Dense(2)
            self.middle = package.layers.Dense(5)
            self.first = package.layers.Dense(4)

        def call(self, x):
            return self.last(self.middle(self.first(x)))

    model = Net()
    model(tf.ones((1, 3)))
    return model


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("build", [transformer, convolutional, subclassed])
def test_kinds_depths_and_the_filter_are_those_under_keras_3(build):
    def plan(create, package):
        model = build(package)
        lines = create(model, "muon", weight_decay=0.1, layer_decay=0.5).plan()
        keys = ("shape", "kind", "rule", "matrix", "depth", "weight_decay")
        return sorted(repr([line[key] for key in keys]) for line in lines)

    assert plan(keras2.create_optimizer, tf_keras) == plan(tf_optim.create_optimizer, keras)


def test_groups_and_the_filter():
    theirs = tf_keras.optimizers.AdamW(0.01, 0.3)
    theirs.exclude_from_weight_decay(var_names=["bias"])
    expected = table_model()
    expected.get_layer("head").trainable = False
    model = table_model()
    groups = [{"params": "head", "lr": 0.0}, {"params": model.layers[1], "catch_up": True}]
    ours = keras2.create_optimizer(
        model, "adamw", 0.01, 0.3, eps=1e-7, epsilon_after_correction=False, groups=groups
    )
    assert_close(
        trained(ours, model=model).get_weights(), trained(theirs, model=expected).get_weights()
    )


def test_accumulation_gives_the_whole_batch_s_gradient():
    """The last of the four batches has 2 examples."""
    data = ids_and_targets(14)
    whole = trained(tf_keras.optimizers.Adam(0.05), 3, data=data, batch_size=14)
    parts = trained(keras2.Adam(0.05, gradient_accumulation_steps=4), 3, data=data)
    assert_close(parts.get_weights(), whole.get_weights())


def test_accumulation_reads_a_loss_in_a_tf_function():
    @tf.function
    def masked_mean(targets, outputs):
        mask = tf.cast(targets > 0, tf.float32)
        total = tf.reduce_sum(mask * (targets - outputs) ** 2)
        return tf.math.divide_no_nan(total, tf.reduce_sum(mask))

    class Traced(tf_keras.Sequential):
        @tf.function
        def compute_loss(self, x, y, y_pred, sample_weight):
            return self.compiled_loss(y, y_pred)

    x = tf.reshape(tf.sin(tf.range(18.0)), [6, 3])
    weights = []
    for optimizer, size in (
        (keras2.SGD(0.1, gradient_accumulation_steps=2), 4),
        (tf_keras.optimizers.SGD(0.1), 6),
    ):
        model = Traced([tf_keras.layers.Dense(3, kernel_initializer="ones", input_shape=(3,))])
        model.compile(optimizer, masked_mean)
        model.fit(x, x + 0.5, batch_size=size, shuffle=False, verbose=0)
        weights.append(model.get_weights())
    assert_close(*weights)


def test_a_frozen_layer_is_known_as_frozen(tmp_path):
    """Keras 2 leaves `variable.trainable` True. Its saved state must not seem another model's."""

    def frozen(model):
        model.get_layer("items").trainable = False
        return model

    model = frozen(trained(keras2.Adam(0.01, catch_up=True)))
    trained(model.optimizer, model=model)
    model.save(tmp_path / "model.keras")
    loaded = tf_keras.models.load_model(tmp_path / "model.keras")
    for run in (model, loaded):
        run.get_layer("items").trainable = True
        trained(run.optimizer, model=run)
    assert_same(loaded.get_weights(), model.get_weights())

    theirs = frozen(trained(tf_keras.optimizers.Adam(0.01)))
    trained(theirs.optimizer, model=theirs)
    ours = frozen(trained(keras2.Adam(0.01, catch_up=True)))
    assert_close(trained(ours.optimizer, model=ours).get_weights(), theirs.get_weights())


def test_our_callbacks():
    data = ids_and_targets()
    monitor, averaged = tf_optim.callbacks.OptimizerMonitor(), tf_optim.callbacks.AveragedWeights()
    optimizer = keras2.Adam(0.01, use_ema=True, ema_momentum=0.9, catch_up=True)
    model = trained(optimizer, 2, validation_data=data, callbacks=[monitor, averaged])
    history = model.history.history
    assert history["default/learning_rate"] == pytest.approx([0.01, 0.01])
    plain = trained(keras2.Adam(0.01, use_ema=True, ema_momentum=0.9), 2)
    assert history["val_loss"][-1] == pytest.approx(plain.evaluate(*data, verbose=0), 1e-5)


class Bag(layers.Embedding):
    def __init__(self, form):
        super().__init__(ROWS, 2)
        self.form = form

    def call(self, ids):
        ragged = tf.ragged.boolean_mask(ids, ids % 3 > 0)
        return tf.reduce_sum(super().call(ragged if self.form else ragged.to_sparse()), 1)


@pytest.mark.parametrize("ragged", [True, False])
def test_catch_up_with_ragged_and_sparse_ids(ragged):
    def run(optimizer):
        stack = [tf_keras.Input((3,), dtype="int32"), Bag(ragged), layers.Dense(1)]
        return trained(optimizer, 2, seeded(tf_keras.Sequential(stack))).get_weights()

    assert_close(run(keras2.Adam(0.01, catch_up=True)), run(tf_keras.optimizers.Adam(0.01)))


def test_the_advice_for_a_regularizer():
    model = table_model(embeddings_regularizer=tf_keras.regularizers.L2(0.25))
    with pytest.warns(UserWarning, match="'weight_decay': 0.5"):
        trained(keras2.Adam(catch_up=True), model=model)


def test_warm_start(tmp_path):
    large = trained(tf_keras.optimizers.Adam(0.01), model=OwnStep(2 * ROWS))
    small = trained(keras2.Adam(0.01, catch_up=True), model=OwnStep())
    grown = OwnStep(2 * ROWS)
    grown.compile(keras2.Adam(0.01, catch_up=True), "mse")
    later = ids_and_targets(rows=2 * ROWS)
    grown(later[0])
    for name in ("checkpoint", "model.weights.h5"):
        small.save_weights(tmp_path / name)
        with pytest.raises(ValueError, match="warm_start"):
            grown.load_weights(tmp_path / name)

    tf_optim.warm_start(grown, small)
    for model in (large, grown):
        train(model, data=later)
    assert_close(grown.get_weights(), large.get_weights())


@pytest.fixture
def float16():
    tf_keras.mixed_precision.set_global_policy("mixed_float16")
    yield
    tf_keras.mixed_precision.set_global_policy("float32")


@pytest.mark.usefixtures("float16")
def test_mixed_precision_skips_and_scales_as_keras_2_does():
    """SGD has no step count, which Keras 2 advances in a skipped step."""

    def run(inner):
        wrapper = tf_keras.mixed_precision.LossScaleOptimizer(inner, True, 2.0**18, 3)
        return trained(wrapper)

    theirs = run(tf_keras.optimizers.SGD(0.01, 0.9))
    ours = run(keras2.SGD(0.01, 0.9, catch_up=True))
    assert isinstance(ours.optimizer, keras2.LossScaleOptimizer)
    assert float(ours.optimizer.loss_scale) == float(theirs.optimizer.loss_scale) < 2.0**18
    assert int(ours.optimizer.iterations) + int(ours.optimizer.skipped_steps) == 16
    assert_close(ours.get_weights(), theirs.get_weights())


@pytest.mark.usefixtures("float16")
def test_compile_adds_the_wrapper_and_a_fixed_scale_works():
    assert trained(keras2.Adam()).optimizer.dynamic

    def run(inner):
        return trained(tf_keras.mixed_precision.LossScaleOptimizer(inner, False, 64)).get_weights()

    assert_close(run(keras2.SGD(0.01)), run(tf_keras.optimizers.SGD(0.01)))


def test_a_class_of_the_user_s():
    @tf_optim.registry.register("newer")
    class Plain(tf_optim.SGD):
        pass

    class Doubling(keras2.Plain):
        def apply_gradients(self, pairs, **options):
            return super().apply_gradients([(2 * tf.convert_to_tensor(g), v) for g, v in pairs])

    try:
        assert type(keras2.create_optimizer(table_model(), "plain")) is keras2.Plain
        expected = trained(tf_keras.optimizers.SGD(0.02)).get_weights()
        assert_close(trained(Doubling(0.01)).get_weights(), expected)
    finally:
        del tf_optim.registry.REGISTRY["plain"]
