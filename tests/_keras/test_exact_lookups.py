"""With `catch_up`, a model trains on the rows that the default mode would give it.

The default mode updates every row in every step, and shares no code with catching up.
"""

import catch_up_runs
import keras
import numpy as np
import pytest
import tensorflow as tf
from catch_up_runs import ROWS, ids_and_targets
from helpers import assert_close, assert_same, fit, seeded, slow_except

import tf_optim

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("error::UserWarning")]
layers = keras.layers


def head(vectors):
    return layers.Dense(1)(layers.Dense(4, "tanh")(layers.Flatten()(vectors)))


def table(width=4, **options):
    return layers.Embedding(ROWS, width, name="table", **options)


def functional(body, dtype="int32"):
    def build():
        ids = keras.Input((3,), dtype=dtype)
        return seeded(keras.Model(ids, head(body(ids))))

    return build


def shared_and_nested(ids):
    shared = table()
    tower = keras.Sequential([shared, layers.Dense(4)])
    return tower(ids) * shared(keras.ops.flip(ids, 1))


def masked(ids):
    ids = (ids % (ROWS - 1) + 1) * np.array([1, 1, 0], "int32")
    return layers.GlobalAveragePooling1D()(table(mask_zero=True)(ids))


class Subclassed(keras.Model):
    """Its `call` takes no `training`, its later layers are built in the first step, and one is
    never used.
    """

    def build(self, _):
        self.table = table(embeddings_initializer=keras.initializers.RandomNormal(0, 0.3, seed=1))
        self.out = layers.Dense(1, kernel_initializer=keras.initializers.GlorotNormal(seed=2))
        self.unused = layers.Dense(1)

    def call(self, ids):
        return self.out(keras.ops.tanh(keras.ops.sum(self.table(ids), 1)))


class WithItsOwnOptimizer(keras.Model):
    def __init__(self, optimizer):
        super().__init__()
        self.inner = functional(table())()
        self.trainer = optimizer

    def call(self, ids):
        return self.inner(ids)

    def train_step(self, batch):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self(batch[0]) - batch[1]) ** 2)
        self.trainer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


class Bag(layers.Embedding):
    """Sums the rows of ragged or sparse ids, as keras-rs's `EmbedReduce` does."""

    def __init__(self, form):
        super().__init__(ROWS, 4, name="table")
        self.form = form

    def compute_output_spec(self, ids):
        return keras.KerasTensor((None, 4))

    def call(self, ids):
        ragged = tf.ragged.boolean_mask(ids, ids % 3 > 0)
        return tf.reduce_sum(
            super().call(ragged if self.form == "ragged" else ragged.to_sparse()), 1
        )


class Gathers(layers.Layer):
    def __init__(self, embedding):
        super().__init__()
        self.embedding = embedding

    def call(self, ids):
        return keras.ops.take(self.embedding.embeddings, ids, axis=0)


def read_in_two_ways(ids):
    embedding = table()
    return embedding(ids) + Gathers(embedding)(ids // 2)


MODELS = {
    "shared and nested": lambda: functional(shared_and_nested)(),
    "compiled": lambda: functional(table(64))(),
    "hashed": lambda: functional(lambda ids: table()(layers.Hashing(ROWS)(ids)))(),
    "looked up": lambda: functional(
        lambda ids: table()(layers.IntegerLookup(vocabulary=list(range(ROWS - 1)))(ids))
    )(),
    "masked": lambda: functional(masked)(),
    "negative ids": lambda: functional(lambda ids: table()(ids - ROWS // 2))(),
    "float ids": lambda: functional(table(), "float32")(),
    "more ids than rows": lambda: functional(lambda ids: layers.Embedding(9, 4)(ids % 9))(),
    "ragged": lambda: functional(Bag("ragged"))(),
    "sparse": lambda: functional(Bag("sparse"))(),
    "subclassed": Subclassed,
}


def adam(catch_up, **options):
    return tf_optim.AdamW(0.02, weight_decay=0.1, catch_up=catch_up, **options)


def assert_same_table(got, expected, start):
    assert np.linalg.norm(got - expected) < 1e-4 * np.linalg.norm(expected - start)


def first_table(model):
    return next(x for x in model.weights if x.name == "embeddings").numpy()


def start_of(build):
    model = build()
    model(ids_and_targets(2)[0])
    return first_table(model)


def exact(optimizer):
    return [line["exact"] for line in optimizer.plan() if line["catch_up"]]


def check_fit(build, **options):
    ends = []
    for catch_up in (False, True):
        model = build()
        model.compile(adam(catch_up), "mse", **options)
        fit(model, 2, ids_and_targets())
        ends.append(first_table(model))
    assert_same_table(ends[1], ends[0], start_of(build))
    assert exact(model.optimizer) == [True]


@pytest.mark.grid
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.filterwarnings("ignore:`build\\(\\)` was called on layer")
def test_fit_gives_the_default_mode_s_table(name):
    check_fit(MODELS[name])


@pytest.mark.full
@pytest.mark.parametrize("seed", slow_except(catch_up_runs.SEEDS, 0))
@pytest.mark.parametrize("name", tf_optim.list_optimizers(catch_up=True))
def test_every_algorithm_with_random_settings(name, seed):
    catch_up_runs.check(
        name, catch_up_runs.drawn_settings(name, seed), tf.distribute.get_strategy()
    )


@pytest.mark.full
@pytest.mark.parametrize("name", ["shared and nested", "subclassed", "compiled"])
@pytest.mark.parametrize(
    "options", [{"jit_compile": True}, {"run_eagerly": True}, {"steps_per_execution": 5}], ids=str
)
@pytest.mark.filterwarnings("ignore:`build\\(\\)` was called on layer")
def test_however_the_step_runs(name, options):
    check_fit(MODELS[name], **options)


@pytest.mark.full
@pytest.mark.parametrize("distributed", [False, True])
def test_the_layers_of_keras_rs(distributed):
    rs = pytest.importorskip("keras_rs").layers

    def body(ids):
        if not distributed:
            return rs.EmbedReduce(ROWS, 4, combiner="sqrtn")(ids)
        config = rs.TableConfig("table", ROWS, 4, placement="default_device")
        features = {"ids": rs.FeatureConfig("ids", config, (None, 3), (None, 4))}
        return rs.DistributedEmbedding(features)({"ids": ids})["ids"]

    check_fit(functional(body))


@pytest.mark.full
def test_an_optimizer_that_only_the_model_s_train_step_knows():
    ends = []
    for catch_up in (False, True):
        model = WithItsOwnOptimizer(adam(catch_up))
        model.compile()
        fit(model, 2, ids_and_targets())
        ends.append(first_table(model))
    assert_same_table(ends[1], ends[0], start_of(lambda: functional(table())()))


def custom_loop(model, optimizer, traced, batches=range(0, 126, 4)):
    def step(ids, targets):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(ids, training=True) - targets) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    run = tf.function(step) if traced else step
    ids, targets = ids_and_targets()
    for start in batches:
        run(ids[start : start + 4], targets[start : start + 4])


def from_the_factory(catch_up):
    model = functional(table())()
    optimizer = tf_optim.create_optimizer(model, "adamw", 0.02, weight_decay=0.1, catch_up=catch_up)
    return model, optimizer


@pytest.mark.grid
@pytest.mark.parametrize("traced", [True, False])
def test_a_custom_loop_with_an_optimizer_from_the_factory(traced):
    ends = []
    for catch_up in (False, True):
        model, optimizer = from_the_factory(catch_up)
        custom_loop(model, optimizer, traced)
        optimizer.finalize_variable_values(model.trainable_weights)
        ends.append(first_table(model))
    assert_same_table(ends[1], ends[0], start_of(lambda: functional(table())()))
    assert exact(optimizer) == [True]


@pytest.mark.full
@pytest.mark.parametrize("traced", [True, False])
def test_the_first_step_after_a_load_sees_the_rows_that_lag(traced, tmp_path):
    model, optimizer = from_the_factory(True)
    custom_loop(model, optimizer, traced, range(0, 60, 4))
    path = tf.train.Checkpoint(model=model, optimizer=optimizer).save(tmp_path / "run")
    resumed, unbuilt = from_the_factory(True)
    tf.train.Checkpoint(model=resumed, optimizer=unbuilt).restore(path)
    for run in ((model, optimizer), (resumed, unbuilt)):
        custom_loop(*run, traced, range(60, 80, 4))
    assert_same(resumed.get_weights(), model.get_weights())


@pytest.mark.full
def test_an_earlier_optimizer_does_not_reach_into_a_later_run():
    model, earlier = from_the_factory(True)
    custom_loop(model, earlier, True, range(0, 40, 4))
    twin = functional(table())()
    twin.set_weights(model.get_weights())
    for trained in (model, twin):
        trained.compile(keras.optimizers.SGD(0.1), "mse")
        fit(trained, 1, ids_and_targets())
    assert_same(model.get_weights(), twin.get_weights())


@pytest.mark.full
def test_the_summary_tells_which_tables_are_exact():
    for body, word in ((table(), "exact catch-up"), (read_in_two_ways, "approximate catch-up")):
        model = functional(body)()
        model.compile(adam(True), "mse")
        fit(model, 1, ids_and_targets(10))
        lines = []
        model.optimizer.summary(lines.append)
        assert word in lines[0]

    model, optimizer = from_the_factory(True)
    assert exact(optimizer) == [True]
    unknown = adam(True)
    custom_loop(functional(table())(), unknown, True, [0])
    assert exact(unknown) == [False]


class PositionEmbedding(layers.Layer):
    """Adds a slice of its table, as KerasHub's layer does."""

    def build(self, shape):
        self.embeddings = self.add_weight((8, shape[-1]), name="embeddings")

    def call(self, vectors):
        return vectors + self.embeddings[: vectors.shape[1]]


@pytest.mark.full
def test_a_position_table_is_exact_and_the_summary_says_so_before_the_first_step():
    ends = []
    for catch_up in (False, True):
        model = functional(lambda ids: PositionEmbedding()(table()(ids)))()
        optimizer = tf_optim.create_optimizer(model, "adamw", 0.02, catch_up=catch_up)
        lines = []
        optimizer.summary(lines.append)
        assert "approximate" not in lines[0]
        assert exact(optimizer) == [True, True] * catch_up
        start = model.get_weights()[1]
        model.compile(optimizer, "mse")
        fit(model, 2, ids_and_targets())
        ends.append(model.get_weights()[1])
    assert_same_table(ends[1], ends[0], start)


@pytest.mark.full
def test_nothing_that_is_exported_holds_the_optimizer_s_state(tmp_path):
    model = functional(table())()
    model.compile(adam(True), "mse")
    ids, targets = ids_and_targets()
    fit(model, 1, (ids, targets))

    def with_gradient(ids):
        with tf.GradientTape() as tape:
            scores = model(ids)
        return scores + 0 * tf.reduce_sum(tape.gradient(scores, model.trainable_weights[-1]))

    archive = keras.export.ExportArchive()
    archive.track(model)
    endpoints = {
        "plain": lambda ids: model(ids),
        "with_dropout": lambda ids: model(ids, training=True),
        "with_gradient": with_gradient,
    }
    for name, function in endpoints.items():
        archive.add_endpoint(name, function, [tf.TensorSpec((None, 3), tf.int32)])
    archive.write_out(str(tmp_path / "archive"), verbose=False)
    model.export(str(tmp_path / "model"), verbose=False)

    served = tf.saved_model.load(str(tmp_path / "archive"))
    assert_close([getattr(served, name)(ids) for name in endpoints], [model(ids)] * 3)
    for folder in ("archive", "model"):
        saved = tf.train.list_variables(str(tmp_path / folder / "variables" / "variables"))
        assert not [shape for _, shape in saved if shape == [ROWS, 2]]
        assert b"optimizer_state" not in (tmp_path / folder / "saved_model.pb").read_bytes()


@pytest.mark.full
def test_mixed_precision():
    def build():
        keras.mixed_precision.set_global_policy("mixed_float16")
        try:
            return functional(table())()
        finally:
            keras.mixed_precision.set_global_policy("float32")

    ends = []
    for catch_up in (False, True):
        model = build()
        model.compile(tf_optim.LossScaleOptimizer(adam(catch_up), 64.0), "mse")
        fit(model, 1, ids_and_targets())
        ends.append(first_table(model))
    # A row that differs in its last bit may round to another float16.
    assert np.linalg.norm(ends[1] - ends[0]) < 2**-10 * np.linalg.norm(ends[0] - start_of(build))


class WithATracedCall(Subclassed):
    def build(self, _):
        self.table = table()
        self.table.build()
        self.out = layers.Dense(1)
        self.out.build((None, 4))

    @tf.function
    def call(self, ids):
        return self.out(keras.ops.sum(self.table(ids), 1))


def test_a_tf_function_inside_the_model_holds_no_state():
    """Its traces serve inference too, so its lookups stay approximate."""
    model = WithATracedCall()
    model.compile(adam(True), "mse")
    model.fit(*ids_and_targets(), 4, verbose=0)
    assert exact(model.optimizer) == [False]
    inference = tf.function(model).get_concrete_function(tf.TensorSpec((4, 3), tf.int32))
    assert len(inference.captured_inputs) == len(model.weights)


class WithoutARank(Subclassed):
    def build(self, shape):
        super().build(shape)
        self.table.build()

    def call(self, ids):
        rows = self.table(tf.numpy_function(np.copy, [ids], ids.dtype))
        return self.out(tf.reduce_sum(tf.reshape(rows, [-1, 3, 4]), 1))


class WithATracedStep(Subclassed):
    @tf.function
    def train_step(self, batch):
        return super().train_step(batch)


@pytest.mark.full
@pytest.mark.parametrize("model", [WithoutARank, WithATracedStep])
def test_ids_without_a_rank_and_a_step_that_is_a_tf_function(model):
    check_fit(model)


@pytest.mark.full
def test_a_custom_loop_inside_one_tf_function():
    ids, targets = (tf.constant(x) for x in ids_and_targets())

    def run(catch_up):
        model = functional(table())()
        model.compile(adam(catch_up), "mse")

        @tf.function
        def train():
            for i in tf.range(0, 96, 4):
                with tf.GradientTape() as tape:
                    outputs = model(ids[i : i + 4], training=True)
                    loss = tf.reduce_mean((outputs - tf.cast(targets[i : i + 4], tf.float32)) ** 2)
                model.optimizer.apply(tape.gradient(loss, model.weights), model.weights)

        train()
        model.optimizer.finalize_variable_values(model.weights)
        return first_table(model)

    assert_same_table(run(True), run(False), start_of(functional(table())))


def freezing(model, other, batches):
    for batch in batches[:12]:
        model.train_on_batch(*batch)
    model.get_layer("table").trainable = False
    model.compile(model.optimizer, "mse")
    for batch in batches[12:]:
        model.train_on_batch(*batch)


def in_turns(model, other, batches):
    for i, batch in enumerate(batches):
        (model, other)[i % 2].train_on_batch(*batch)


@pytest.mark.full
@pytest.mark.parametrize("train", [freezing, in_turns])
def test_rows_that_lag_after_train_on_batch(train):
    def run(catch_up):
        shared = table()
        models = [functional(shared)() for _ in range(2)]
        for model in models:
            model.compile(adam(catch_up), "mse")
        ids, targets = ids_and_targets()
        train(*models, [(ids[i : i + 4], targets[i : i + 4]) for i in range(0, 96, 4)])
        for model in models:
            model.optimizer.finalize_variable_values(model.trainable_variables)
        return models[0].get_weights()

    assert_close(run(True), run(False), 1e-4)
