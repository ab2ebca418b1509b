"""Gradient accumulation gives the whole batch's gradient. replicas/whole_batch.py does the same on
several replicas.

`BATCH_CASES=300 pytest tests/_keras/test_whole_batch.py` runs that many random cases.
"""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import MODES, assert_close, assert_same, in_mode, named, seeded
from whole_batches import CASES, REMAINDERS, TRACED, Case, adding

import tf_optim


@pytest.mark.full
@pytest.mark.parametrize("seed", range(CASES))
def test_a_random_split_of_a_random_model(seed):
    Case(seed).check()


@pytest.mark.full
@pytest.mark.parametrize(
    "options", [{"run_eagerly": True}, {"jit_compile": True}, {"steps_per_execution": 2}], ids=str
)
@pytest.mark.parametrize("seed", [0, 4])
def test_other_ways_to_run_the_step(seed, options):
    Case(seed).check(**options)


def test_micro_batches_count_by_their_tokens():
    table = keras.layers.Embedding(3, 1, embeddings_initializer="zeros", mask_zero=True)
    model = keras.Sequential([keras.Input((3,), dtype="int32"), table])
    model.compile(
        tf_optim.SGD(1.0, gradient_accumulation_steps=2), lambda y, y_pred: y_pred[..., 0]
    )
    ids = np.array([[1, 0, 0], [2, 2, 2]])
    model.fit(ids, ids, batch_size=1, shuffle=False, verbose=0)
    assert_close([table.embeddings.numpy()[:, 0]], [[0, -0.25, -0.75]])


def one_weight(kind=keras.Sequential, reduction="sum_over_batch_size"):
    """Each example's gradient is its input."""

    class Output(keras.Loss):
        def call(self, y_true, y_pred):
            return y_pred[:, 0]

    model = kind(
        [keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")]
    )
    model.compile(tf_optim.SGD(1.0, gradient_accumulation_steps=2), Output(reduction=reduction))
    return model


class CallsItsLoss(keras.Sequential):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.loss(data[1], self(data[0]))
        self.optimizer.apply(tape.gradient(loss, self.weights), self.weights)
        return {"loss": 0.0}


class TracesItsStep(keras.Sequential):
    @tf.function
    def train_step(self, data):
        return super().train_step(data)


@pytest.mark.grid
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, -3),
        ({"reduction": "sum"}, -15),
        ({"reduction": None}, -15),
        ({"kind": CallsItsLoss}, -3),
        ({"kind": TracesItsStep}, -3),
    ],
    ids=["mean", "sum", "none", "calls_its_loss", "traces_its_step"],
)
def test_micro_batches_count_by_their_examples(options, expected):
    model, x = one_weight(**options), np.float32([[1], [1], [1], [1], [11]])
    model.fit(x, x, batch_size=4, epochs=2, shuffle=False, verbose=0)
    assert_close(model.get_weights(), [[[2 * expected]]])


def scaled_in_a_branch(mean, total):
    is_on = tf.math.is_finite(total)
    return tf.cond(is_on, lambda: mean + tf.exp(-tf.cast(is_on, "float32")) * total, lambda: mean)


OWN_LOSSES = {
    "mean_then_sum": lambda z: tf.reduce_sum(tf.reduce_mean(z, 0)),
    "sum_then_mean": lambda z: tf.reduce_mean(tf.reduce_sum(z, 0)),
    "reciprocal": lambda z: (
        tf.reduce_sum(z) * (1 / keras.ops.cast(keras.ops.shape(z)[0], "float32"))
    ),
    "kept_axes": lambda z: tf.reduce_mean(z, keepdims=True),
    "selected": lambda z: tf.reduce_mean(z[z > 0.5]),
    "l2_loss": tf.nn.l2_loss,
    "branch": lambda z: scaled_in_a_branch(tf.reduce_mean(z), tf.reduce_sum(z)),
    "long_chain": lambda z: sum([tf.reduce_mean(z)] * 1100) / 1100,
}


@pytest.mark.grid
@pytest.mark.parametrize("loss", OWN_LOSSES.values(), ids=OWN_LOSSES)
def test_a_loss_that_the_user_computes(loss):
    class Own(keras.Sequential):
        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            return loss(x * (1 + y_pred))

    x, weights = np.float32([[1], [0], [2], [1], [11], [3]]), []
    for optimizer, size in (
        (tf_optim.SGD(0.1, gradient_accumulation_steps=2), 4),
        (keras.optimizers.SGD(0.1), 6),
    ):
        model = one_weight(Own)
        model.compile(optimizer)
        model.fit(x, x, batch_size=size, shuffle=False, verbose=0)
        weights.append(model.get_weights())
    assert_close(*weights)


def picked(outputs, x):
    return tf.boolean_mask(outputs, x[:, 0] > 0)


def mean_by_size(values):
    return tf.reduce_sum(values) / tf.cast(tf.size(values), "float32")


# Each is a mean whose count is not in proportion to the examples.
SECOND_MEANS = {
    "picked": lambda z, x: tf.reduce_mean(picked(z, x) ** 2),
    "picked_by_size": lambda z, x: mean_by_size(picked(z, x) ** 2),
    "picked_for_keras": lambda z, x: keras.losses.Huber()(picked(x, x), picked(z, x)),
    "picked_for_tensorflow": lambda z, x: tf.nn.compute_average_loss(picked(z, x)[:, 0] ** 2),
    "partitioned": lambda z, x: tf.reduce_mean(
        tf.dynamic_partition(z, tf.cast(x[:, 0] > 0, "int32"), 2)[1] ** 2
    ),
}


@pytest.mark.grid
@pytest.mark.parametrize(
    ("name", "is_eager"), [*((name, False) for name in SECOND_MEANS), ("picked_for_keras", True)]
)
def test_a_second_mean_over_some_of_the_examples(name, is_eager):
    class Own(keras.Sequential):
        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            return keras.losses.MeanSquaredError()(y, y_pred) + SECOND_MEANS[name](y_pred, x)

    check_an_uneven_split(Own, None, run_eagerly=is_eager)


@pytest.mark.full
def test_a_mean_over_flattened_tokens_beside_one_over_examples():
    def over_tokens(outputs):
        return tf.reduce_mean(tf.reduce_sum(tf.reshape(outputs, [-1, 2]) ** 2, 1))

    def over_examples(outputs):
        return tf.reduce_mean(outputs[:, 0, 0] ** 2)

    class Own(keras.Sequential):
        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            return over_examples(y_pred) + over_tokens(y_pred)

    rng = np.random.default_rng(0)
    batches = [rng.normal(size=(2, length, 3)).astype("f") for length in (2, 7)]
    model = seeded(Own([keras.Input((None, 3)), keras.layers.Dense(2)]))
    with tf.GradientTape() as tape:
        outputs = list(map(model, batches))
        firsts = tf.concat([output[:, :1] for output in outputs], 0)
        loss = over_examples(firsts) + over_tokens(tf.concat(outputs, 1))
    gradients = tape.gradient(loss, model.weights)
    expected = [w - 0.1 * g for w, g in zip(model.get_weights(), gradients, strict=True)]

    model.compile(tf_optim.SGD(0.1, gradient_accumulation_steps=2))
    for batch in batches:
        model.train_on_batch(batch, batch)
    assert_close(model.get_weights(), expected)


class Bags(keras.Model):
    """Has an output for each bag of ids, and a loss for that and for each of `parts`."""

    def __init__(self, parts):
        super().__init__()
        self.parts = parts
        start = keras.initializers.RandomNormal(seed=1)
        self.table = keras.layers.Embedding(5, 2, embeddings_initializer=start)

    def call(self, ids):
        return tf.reduce_sum(tf.ragged.map_flat_values(self.table, ids), 1)

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        vectors = {"bags": y_pred, "ids": self.table(x.flat_values)}
        means = [tf.reduce_mean(vectors[part][:, 1]) for part in self.parts]
        return tf.reduce_mean((y_pred[:, 0] - 1) ** 2) + sum(means)

    def trained(self, optimizer, batch_size):
        ids = tf.ragged.constant([[0], [1], [2, 3, 4, 4], [1, 3, 3]])
        self.compile(optimizer)
        batches = tf.data.Dataset.from_tensor_slices((ids, np.zeros(4))).batch(batch_size)
        self.fit(batches, shuffle=False, verbose=0)
        return self


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:This `fit` has not changed the weights")
def test_a_mean_over_ragged_values_has_accumulators_of_its_own_and_one_over_examples_has_none():
    sizes = []
    for parts in ([], ["bags"], ["ids"]):
        model = Bags(parts).trained(tf_optim.SGD(0.1, gradient_accumulation_steps=2), 2)
        whole = Bags(parts).trained(keras.optimizers.SGD(0.1), 4)
        assert_close(model.get_weights(), whole.get_weights())
        unfinished = Bags(parts).trained(tf_optim.SGD(0.1, gradient_accumulation_steps=3), 2)
        sizes.append(sum(map(np.size, unfinished.optimizer.get_weights())))
    assert sizes[0] == sizes[1] < sizes[2]


def check_an_uneven_split(kind, loss, **options):
    x = np.random.default_rng(0).normal(size=(6, 3)).astype("f")
    weights = []
    for optimizer, size in (
        (tf_optim.SGD(0.1, gradient_accumulation_steps=2), 4),
        (keras.optimizers.SGD(0.1), 6),
    ):
        model = seeded(kind([keras.Input((3,)), keras.layers.Dense(3)]))
        model.compile(optimizer, loss, **options)
        model.fit(x, x**2, batch_size=size, epochs=2, shuffle=False, verbose=0)
        weights.append(model.get_weights())
    assert_close(*weights)


@pytest.mark.grid
@pytest.mark.parametrize("name", ["sum", "masked_mean", "tensorflow_s", "warm_up"])
def test_what_a_step_adds_to_keras_s_loss(name):
    check_an_uneven_split(adding(REMAINDERS[name]), "mse")


@pytest.mark.grid
@pytest.mark.parametrize("name", TRACED)
def test_a_step_or_a_loss_that_is_a_tf_function(name):
    check_an_uneven_split(*TRACED[name])


@pytest.mark.full
def test_a_tf_function_sees_no_mask_as_without_accumulation():
    class Traced(keras.Sequential):
        @tf.function
        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            return keras.losses.MeanSquaredError()(1 + 0 * tf.stop_gradient(y_pred), y_pred)

    ids = np.array([[1, 0, 0], [2, 2, 2]])
    weights = []
    for optimizer, size in (
        (tf_optim.SGD(0.1, gradient_accumulation_steps=2), 1),
        (keras.optimizers.SGD(0.1), 2),
    ):
        table = keras.layers.Embedding(3, 2, mask_zero=True)
        model = seeded(Traced([keras.Input((3,), dtype="int32"), table]))
        model.compile(optimizer)
        model.fit(ids, ids, batch_size=size, shuffle=False, verbose=0)
        weights.append(model.get_weights())
    assert_close(*weights)


class TwoCounts(keras.Sequential):
    """Has one loss over all examples, and one over those with a weight."""

    def losses_of(self, x):
        output = self(x)
        weighted = keras.losses.MeanAbsoluteError("mean_with_sample_weight")
        return keras.losses.MeanAbsoluteError()(-x, output), weighted(
            -x, output, tf.cast(x[:, 0] > 1, "float32")
        )

    def train_step(self, data):
        with tf.GradientTape(persistent=True) as tape:
            self.step(self, tape, *self.losses_of(data[0]))
        return {"loss": 0.0}


def add_and_scale(model, tape, plain, weighted):
    loss = model.optimizer.scale_loss(0.1 * (plain + weighted))
    model.optimizer.apply(tape.gradient(loss, model.weights), model.weights)


def use_the_earlier(model, tape, plain, weighted):
    gradients = [
        tape.gradient(model.optimizer.scale_loss(loss), model.weights) for loss in (weighted, plain)
    ]
    model.optimizer.apply(gradients[0], model.weights)


def mask_the_gradients(model, tape, plain, weighted):
    model.optimizer.apply(
        [0 * g for g in tape.gradient(plain + weighted, model.weights)], model.weights
    )


@pytest.mark.parametrize(
    ("step", "expected"),
    [(add_and_scale, -0.1 * (3.5 + 6)), (use_the_earlier, -6), (mask_the_gradients, 0)],
)
def test_a_train_step_with_two_losses(step, expected):
    model, x = one_weight(TwoCounts), np.float32([[1], [1], [2], [1], [11], [5]])
    model.step = step
    model.compile(tf_optim.SGD(1.0, gradient_accumulation_steps=2, loss_scale_factor=4.0))
    model.fit(x, x, batch_size=4, shuffle=False, verbose=0)
    assert_close(model.get_weights(), [[[expected]]])


@pytest.mark.full
@pytest.mark.parametrize(
    "route", ["keras", "weights", "checkpoint", "state_tree", "list", "plain_list"]
)
def test_an_unfinished_accumulation_keeps_its_weights_and_the_sums_of_its_outputs(route, tmp_path):
    case = Case(0)
    vars(case).update(
        outputs=["tokens", "score"], reductions={"tokens": "mean", "score": "mean"}, sizes=[4, 2]
    )
    first, second, *_ = case.batches(case.sizes)

    def new():
        keras.backend.clear_session()  # a state tree goes by names
        return case.model(tf_optim.SGD(0.05, gradient_accumulation_steps=2))

    source, model = new(), new()
    source.train_on_batch(*first)
    if route == "keras":
        source.save(tmp_path / "m.keras")
        model = keras.saving.load_model(tmp_path / "m.keras")
    elif route == "weights":
        source.save_weights(tmp_path / "m.weights.h5")
        model.load_weights(tmp_path / "m.weights.h5")
    elif route == "checkpoint":
        tf.train.Checkpoint(model).read(
            tf.train.Checkpoint(source).write(str(tmp_path / "c"))
        ).expect_partial()
    else:
        model.optimizer.build(model.trainable_variables)
    if route == "state_tree":
        model.set_state_tree(source.get_state_tree("numpy_array"))
    elif route.endswith("list"):
        arrays = source.optimizer.get_weights()
        model.optimizer.set_weights(list(arrays) if route == "plain_list" else arrays)
    model.train_on_batch(*second)
    whole = case.model(keras.optimizers.SGD(0.05))
    whole.train_on_batch(*case.data(0))
    assert_close(model.get_weights(), whole.get_weights(), 1e-6)


@pytest.mark.grid
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: tf_optim.LossScaleOptimizer(x, 1.0)], ids=["plain", "scaled"]
)
def test_a_custom_loop_passes_weights(mode, wrap):
    optimizer = wrap(tf_optim.SGD(1.0, gradient_accumulation_steps=3, skip_nonfinite=True))
    w, table = named("w", 0.0), named("table", np.zeros((2, 1)))

    def step(gradient, weight):
        gradient = optimizer.scale_loss(gradient)
        rows = tf.IndexedSlices(tf.reshape(gradient, (1, 1)), tf.constant([1]))
        optimizer.apply_gradients([(gradient, w), (rows, table)], weight=weight)

    step = in_mode(step, mode)
    # A batch without examples has no mean. A skipped one does not count.
    for gradient, weight in [(np.nan, 0), (1, 4), (np.inf, 9), (11, 1), (1, 1), (1, 1), (4, 1)]:
        step(tf.constant(gradient, tf.float32), tf.constant(weight))
    assert_close([w, table], [-3 - 2, [[0], [-3 - 2]]])


@pytest.mark.parametrize("weight", [-1, np.nan, [1, 2], "3"], ids=str)
def test_a_bad_weight_changes_nothing(weight):
    optimizer, w = tf_optim.SGD(1.0), named("w", 0.0)
    with pytest.raises((TypeError, ValueError), match="weight"):
        optimizer.apply([1.0], [w], weight=weight)
    assert_same([w, optimizer.iterations], [0, 0])
