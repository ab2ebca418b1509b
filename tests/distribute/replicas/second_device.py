"""What needs two devices besides a plain step on both: placement, transfers, and our own
MirroredStrategy.
"""

import audit
import fits
import keras
import numpy as np
import pytest
import tensorflow as tf
from devices import KIND, assert_copies_identical, strategy
from helpers import (
    assert_close,
    compiled,
    fit,
    make_variables,
    seeded,
    slices,
    small_data,
    small_model,
)
from tensorflow.python.eager import context

import tf_optim

FIRST, SECOND = f"{KIND}:0", f"{KIND}:1"
ours = tf_optim.distribute.MirroredStrategy([FIRST, SECOND])
PLACES = {"second device": lambda: tf.device(SECOND), "mirrored": strategy.scope}
CASES = pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=() if "SGD" in str(case) else pytest.mark.full)
        for case in audit.ALGORITHMS + audit.OPTIONS
    ],
    ids=str,
)


@pytest.mark.parametrize(
    "wrapper", [keras.optimizers.LossScaleOptimizer, tf_optim.LossScaleOptimizer]
)
def test_a_loss_scale_that_was_traced_before_the_build(wrapper):
    with tf.device(SECOND):
        model = keras.Sequential(
            [keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")]
        )
    model.compile(optimizer=wrapper(tf_optim.SGD(1.0), dynamic_growth_steps=2), loss=lambda _, y: y)
    model.fit(np.ones((8, 1)), np.ones((8, 1)), batch_size=1, verbose=0)
    assert model.get_weights()[0] == -8


@pytest.mark.parametrize("place", PLACES)
def test_variables_that_were_handed_out_before_the_build_stay_live(place):
    optimizer = tf_optim.SGD(1.0)
    rate, iterations, skipped = (
        optimizer.learning_rate,
        optimizer.iterations,
        optimizer.skipped_steps,
    )
    optimizer.set_monitoring(True)
    with PLACES[place]():
        w = keras.Variable(0.0, name="w")
    step = tf.function(lambda: optimizer.apply([tf.constant(1.0)], [w]))
    step()
    rate.assign(0.25)
    step()
    assert (w.numpy(), iterations.numpy()) == (-1.25, 2)
    iterations.assign(7)
    skipped.assign(3)
    assert optimizer.iterations.numpy() == 7
    logs = optimizer.monitor_logs()
    assert (logs["skipped_steps"], logs["default/gradient_norm"]) == (3, 1)


@pytest.fixture
def own_work(monkeypatch):
    """A step as on GPUs, without TensorFlow's all-reduce."""
    monkeypatch.setattr(
        strategy.extended, "batch_reduce_to", lambda _, pairs: [value for value, _ in pairs]
    )
    with audit.as_on_a_gpu():
        yield


def transfers(case, layers):
    with strategy.scope():
        optimizer, variables = case.build(layers)

        def step():
            ones = [tf.ones(x.shape, x.dtype) for x in variables]
            rows = [tf.IndexedSlices(x[:2], tf.constant([0, 1])) for x in ones[2::3]]
            ones[2::3] = rows
            optimizer.apply(ones, variables)

        traced = tf.function(lambda: strategy.run(step)).get_concrete_function()
    context.enable_run_metadata()
    context.export_run_metadata()  # drops what building the optimizer has left in it
    traced()
    graphs = [
        graph
        for each in context.export_run_metadata().function_graphs
        for graph in each.partition_graphs
    ]
    context.disable_run_metadata()
    return sum(node.op in ("_Send", "_HostSend") for graph in graphs for node in graph.node)


@CASES
def test_transfers_do_not_grow_with_the_variables(case, own_work, monkeypatch):
    monkeypatch.setattr("tf_optim._runtime.packing.SMALL", 0)  # as if all were large
    assert 0 < transfers(case, 3) <= transfers(case, 2)


@pytest.mark.parametrize("name", ["SGD", "Prodigy"])
def test_transfers_do_not_grow_with_the_variables_in_a_pack(name, own_work):
    case = audit.Case(name, {"global_clipnorm": 1.0})
    assert 0 < transfers(case, 3) <= transfers(case, 2)


@CASES
@pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="this TensorFlow lists no GPU kernels")
def test_the_audit_of_two_replicas(case, own_work):
    with strategy.scope():
        step = audit.Step(*case.build(layers=3))
    assert step.without_kernel() == set()
    assert len(step.waits()) <= case.waits[1]


@pytest.mark.full
@pytest.mark.parametrize(("case", "steps"), [("dense", 1), ("accumulation", 2)])
def test_our_strategy_with_uneven_batches_and_several_steps_per_execution(case, steps):
    with ours.scope():
        model = fits.new_model(fits.OPTIMIZERS[case](shard_state=True), steps_per_execution=steps)
    assert_close([fits.run(model)], [fits.run(fits.new_model(fits.OPTIMIZERS[case]()))])


@pytest.mark.parametrize("options", [{}, {"lazy": True}, {"catch_up": True}], ids=str)
@pytest.mark.full
def test_our_strategy_on_gpus_sums_rows_that_repeat_across_replicas(options):
    ids = np.random.default_rng(0).zipf(1.5, (21, 3)) % 50

    def run():
        layers = [keras.layers.Embedding(50, 4), keras.layers.Flatten(), keras.layers.Dense(1)]
        model = seeded(keras.Sequential([keras.Input((3,), dtype="int32"), *layers]))
        compiled(model, tf_optim.AdamW(0.01, global_clipnorm=1.0, **options))
        model.fit(ids, np.sin(ids[:, :1]), batch_size=10, epochs=2, shuffle=False, verbose=0)
        return model

    with tf.device("CPU:0"):
        expected = run().get_weights()
    with audit.as_on_a_gpu(), ours.scope():
        model = run()
    assert_close(model.get_weights(), expected)
    assert_copies_identical(model.weights)


@pytest.mark.full
@pytest.mark.parametrize("reduction", ["sum", "sum_over_batch_size"])
def test_our_strategy_with_strings_and_an_uneven_first_batch(reduction):
    def run():
        lookup = keras.layers.StringLookup(vocabulary=["a", "b"], output_mode="one_hot")
        model = keras.Sequential([keras.Input((), dtype="string"), lookup, small_model()])
        model.compile(
            optimizer=keras.optimizers.SGD(0.1), loss=keras.losses.MeanSquaredError(reduction)
        )
        data = tf.data.Dataset.from_tensor_slices((list("abcabba"), np.arange(7.0)[:, None])).batch(
            3
        )
        model.fit(data, shuffle=False, verbose=0)
        return model.get_weights()

    with ours.scope():
        weights = run()
    assert_close(weights, run())


def test_keras_s_logs_on_two_replicas_are_those_of_one_device():
    """Before Keras 3.10 a metric's total doubled in each batch."""
    x = np.float32([[1], [1], [1], [1], [0]] * 240)
    with ours.scope():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Identity()])
        model.compile(tf_optim.SGD(), "mae", metrics=["binary_accuracy"])
    assert_close(model.evaluate(x, np.ones_like(x), batch_size=6, verbose=0), [0.2, 0.8])


def test_a_model_s_step_in_a_user_s_function_gives_no_warning(caplog):
    data = tf.data.Dataset.from_tensor_slices(small_data(4)).batch(4)
    with ours.scope():
        model = compiled(small_model(), tf_optim.SGD(0.1))
        model.optimizer.build(model.trainable_variables)
    step = tf.function(lambda batch: ours.run(model.train_step, (batch,)))
    step(next(iter(ours.experimental_distribute_dataset(data))))
    assert [
        record.getMessage() for record in caplog.records if "AutoGraph" in record.getMessage()
    ] == []
    fit(alone := compiled(small_model(), tf_optim.SGD(0.1)), data=small_data(4))
    assert_close(model.get_weights(), alone.get_weights())


class Activity(keras.layers.Layer):
    def call(self, x):
        self.add_loss(keras.ops.mean(x**2))
        return x


class OwnAverage(keras.Sequential):
    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return tf.nn.compute_average_loss((y - y_pred) ** 2, global_batch_size=8)


class LossesByName(keras.Sequential):
    def compute_loss(self, x, y):
        return {"error": tf.reduce_sum((y - self(x)) ** 2) / 8}

    def train_step(self, batch):
        with tf.GradientTape() as tape:
            loss = self.compute_loss(*batch)["error"]
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {}

    def test_step(self, batch):
        return {}


def with_own_loss(kind, *layers):
    model = seeded(kind([keras.Input((3,)), keras.layers.Dense(1), *layers]))
    model.compile(optimizer=tf_optim.SGD(0.1))
    return model


@pytest.mark.full
@pytest.mark.parametrize(
    "new",
    [
        lambda: fits.normalized_model(tf_optim.SGD(0.1)),
        lambda: fits.normalized_model(keras.optimizers.SGD(0.1)),
        lambda: fits.normalized_model(
            tf_optim.LossScaleOptimizer(tf_optim.SGD(0.1)), synchronized=True
        ),
        lambda: with_own_loss(keras.Sequential, Activity()),
        lambda: with_own_loss(OwnAverage),
        lambda: with_own_loss(LossesByName),
    ],
    ids=["norm_SGD", "norm_keras", "synchronized", "add_loss", "own_average", "dict"],
)
def test_our_strategy_with_a_replica_that_has_no_examples(new):
    with ours.scope():
        model = new()
    # Keras takes each replica's loss for a mean.
    logs = not isinstance(model, OwnAverage | LossesByName)
    assert_close(
        [fits.with_an_empty_replica(model, logs)], [fits.with_an_empty_replica(new(), logs)]
    )


@pytest.mark.full
def test_our_strategy_averages_moving_statistics_by_examples():
    x = np.arange(7.0)[:, None] ** 2
    with ours.scope():
        norm = keras.layers.BatchNormalization(momentum=0.75)
        model = keras.Sequential([keras.Input((1,)), norm])
        model.compile(optimizer=tf_optim.SGD(0.1), loss="mse")
    model.fit(x, x, batch_size=7, shuffle=False, verbose=0)
    for variable, expected in (
        (norm.moving_mean, 0.25 * x.mean()),
        (norm.moving_variance, 0.75 + 0.25 * (4 * x[:4].var() + 3 * x[4:].var()) / 7),
    ):
        assert_close(
            [copy.numpy() for copy in ours.experimental_local_results(variable.value)],
            [[expected]] * 2,
        )


@pytest.mark.filterwarnings("error:Skipping variable loading")
@pytest.mark.parametrize("frozen", [False, True])
def test_keras_s_loss_scale_around_sharded_state_loads_on_one_device(frozen, tmp_path):
    def new(frozen=False, **options):
        model = fits.new_model(keras.optimizers.LossScaleOptimizer(tf_optim.Adam(**options)))
        model.get_layer("hidden").trainable = not frozen
        model.optimizer.build(model.trainable_variables)
        return model

    with ours.scope():
        sharded = new(shard_state=True)
    assert any(line["split"][0] > 1 for line in sharded.optimizer.inner_optimizer.plan())
    sharded.optimizer.dynamic_scale.assign(4.0)
    sharded.optimizer.inner_optimizer.iterations.assign(7)
    sharded.save_weights(tmp_path / "a.weights.h5")
    alone = new(frozen)
    alone.load_weights(tmp_path / "a.weights.h5")
    assert_close(
        [alone.optimizer.dynamic_scale.numpy(), alone.optimizer.inner_optimizer.iterations.numpy()],
        [4, 7],
    )


def test_a_sparse_gradient_that_is_empty_on_all_replicas():
    with strategy.scope():
        optimizer, (table,) = (
            tf_optim.SGD(1.0, lazy=True),
            make_variables({"table/embeddings": (6, 3)}),
        )
    before, empty = table.numpy(), slices([], np.zeros((0, 3)))
    tf.function(lambda: strategy.run(lambda: optimizer.apply([empty], [table])))()
    assert_close([table.numpy(), optimizer.iterations.numpy()], [before, 1], 0)


@pytest.mark.cpu
def test_the_global_norm_with_tables_on_the_host_and_a_kernel_on_a_gpu(monkeypatch):
    monkeypatch.setattr(tf_optim._utils.devices, "is_cpu", lambda name: not name.endswith(SECOND))
    monkeypatch.setattr(tf_optim._utils.devices, "has_float64", lambda _: True)
    with tf.device(SECOND):
        kernel = tf.Variable(tf.zeros([256, 256]), name="kernel")
    with tf.device(FIRST):
        tables = [tf.Variable(tf.zeros([50_000, 8]), name="embeddings") for _ in range(2)]
    rows = [tf.IndexedSlices(tf.ones([3, 8]), tf.constant(ids)) for ids in ([1, 1, 2], [1, 2, 3])]
    optimizer = tf_optim.SGD(1.0, global_clipnorm=1.0)
    optimizer.apply([tf.fill([256, 256], 1 / 256), *rows], [kernel, *tables])
    norm = np.sqrt(1 + 8 * (4 + 1) + 8 * 3)
    assert_close([table[:4, 0] * -norm for table in tables], [[0, 2, 1, 0], [0, 1, 1, 1]])
