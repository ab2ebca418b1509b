"""Tests under a MirroredStrategy, which test_replicas.py runs.

Expected values come from the same steps on one device, outside the strategy.
"""

import contextlib
import os
from pathlib import Path

import catch_up_runs
import keras
import numpy as np
import pytest
import routes
import tensorflow as tf
from devices import (
    COUNT,
    KIND,
    assert_copies_identical,
    check_against_one_device,
    dense_steps,
    run_shares,
    sparse_steps,
    strategy,
)
from helpers import (
    SHAPES,
    TABLE,
    assert_close,
    assert_same,
    compiled,
    densified,
    fit,
    make_variables,
    named,
    seeded,
    slices,
    slots,
    slow_except,
    small_data,
    small_model,
    train,
    values,
)
from problems import KERNEL, NAMES, embedding_model, expected_logs, id_data, make, monitored_model

import tf_optim

pytestmark = pytest.mark.filterwarnings("ignore:.*touches all its rows")


@pytest.mark.one_replica
@pytest.mark.parametrize(
    "name", slow_except(NAMES, "Adam", "Lamb", "Muon", "Prodigy", "ScheduleFreeAdamW", "Soap")
)
def test_every_optimizer_ends_where_one_device_does(name):
    # Half of the classes are sharded on two replicas, and the other half on four.
    shard = NAMES.index(name) % 2 == COUNT // 4
    check_against_one_device(
        lambda: make(name, weight_decay=0.1, shard_state=shard), KERNEL, dense_steps(12, KERNEL)
    )


OPTIONS = [
    {"clipnorm": 1.0, "use_ema": True, "ema_overwrite_frequency": 4},
    {
        "clipvalue": 0.5,
        "groups": [{"params": "*", "lr_scale": 2, "grad_centralization": True}],
        "lookahead_steps": 2,
    },
    {"global_clipnorm": 1.0, "gradient_accumulation_steps": 2, "swa_start": 0},
]


@pytest.mark.parametrize("kind", ["dense", "exact", "lazy"])
@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: next(iter(options)))
def test_options_sparse_gradients_and_sharding(options, kind):
    shard = (OPTIONS.index(options) + (kind == "lazy")) % 2 == COUNT // 4
    problem = (SHAPES, dense_steps(6)) if kind == "dense" else (TABLE, sparse_steps(6))
    check_against_one_device(
        lambda: tf_optim.AdamW(0.05, 0.1, lazy=kind == "lazy", shard_state=shard, **options),
        *problem,
    )


@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"unlisted_rows": "skip_decay", "catch_up": True},
        {"unlisted_rows": "skip_decay", "gradient_accumulation_steps": 2},
        {"unlisted_rows": "skip_weights"},
        {"lazy": True, "use_ema": True, "ema_start": 0},
    ],
    ids=str,
)
def test_the_options_for_addons(options, shard):
    def new():
        return tf_optim.AdamW(0.05, weight_decay_mode="independent", shard_state=shard, **options)

    check_against_one_device(new, TABLE, sparse_steps(6))


@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize("accumulation", [None, 2])
def test_catch_up_ends_with_keras_s_weights(accumulation, shard):
    options, (shares, totals) = (
        {"gradient_accumulation_steps": accumulation, "global_clipnorm": 1.0},
        sparse_steps(8),
    )
    new = lambda: tf_optim.AdamW(0.05, 0.1, catch_up=True, shard_state=shard, **options)  # noqa: E731
    check_against_one_device(new, TABLE, (shares, totals))
    with strategy.scope():
        first, second, variables = new(), new(), make_variables(TABLE)
        second.build(variables)
    run_shares(first, variables, shares[:5])
    second.set_weights(first.get_weights())
    run_shares(second, variables, shares[5:])
    second.finalize_variable_values(variables)
    theirs = keras.optimizers.AdamW(0.05, 0.1, **options)
    assert_close(
        variables, train(theirs, make_variables(TABLE), [[densified(g)] for (g,) in totals])
    )


@pytest.mark.parametrize("name", slow_except(tf_optim.list_optimizers(catch_up=True), "Adam"))
def test_fit_with_catch_up_ends_where_the_default_mode_does(name):
    shard = tf_optim.list_optimizers(catch_up=True).index(name) % 2 == 1
    settings = {**catch_up_runs.drawn_settings(name, seed=100), "shard_state": shard}
    catch_up_runs.check(name, settings, strategy)


@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_warm_start_and_set_state_with_sharded_state(state_dtype):
    def two_days(scope, shard):
        models = []
        for rows in (10, 13):
            options = {"catch_up": True, "use_ema": True, "state_dtype": state_dtype}
            with scope():
                optimizer = tf_optim.Adam(0.05, shard_state=shard, **options)
                models.append(compiled(embedding_model(rows), optimizer))
        source, model = models
        fit(source, 1, id_data(16))
        tf_optim.warm_start(model, source, {"table": [-1, *range(9, -1, -1), -1, -1]})
        table = model.get_layer("table").embeddings
        model.optimizer.set_state(table, {"momentum": np.linspace(-1, 1, 39).reshape(13, 3)})
        fit(model, 1, id_data(16))
        return model.get_weights()

    assert_close(two_days(strategy.scope, True), two_days(contextlib.nullcontext, False))


def test_constraints_in_an_eager_loop():
    new = lambda: tf_optim.Adam(0.3, use_ema=True, shard_state=True)  # noqa: E731
    check_against_one_device(new, SHAPES, dense_steps(3), keras.constraints.NonNeg(), graph=False)


def test_bfloat16_state_is_identical_on_all_replicas():
    with strategy.scope():
        optimizer, variables = tf_optim.Adam(state_dtype="bfloat16"), make_variables(KERNEL)
    run_shares(optimizer, variables, dense_steps(3, KERNEL)[0])
    assert_copies_identical([*variables, *optimizer.variables])


@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize("kind", ["dense", "lazy", "catch_up"])
def test_int8_state_rounds_as_on_one_device_and_resumes_there(kind, shard):
    shapes = {"table/embeddings": (6, 40), **({"dense/kernel": (20, 3)} if kind == "dense" else {})}
    parts, totals = dense_steps(6, shapes) if kind == "dense" else sparse_steps(6, 40)
    options = {
        "state_dtype": "int8",
        "shard_state": shard,
        **({} if kind == "dense" else {kind: True}),
    }
    with strategy.scope():
        optimizer, variables = tf_optim.Adam(0.05, **options), make_variables(shapes)
    halfway = run_shares(optimizer, variables, parts[:4])
    assert_copies_identical(variables if shard else [*variables, *slots(optimizer)])
    resumed, variables = tf_optim.Adam(0.05, **options), list(map(named, shapes, halfway))
    resumed.set_weights(optimizer.get_weights())
    expected = train(tf_optim.Adam(0.05, **options), make_variables(shapes), totals)
    for got, wanted in zip(train(resumed, variables, totals[4:]), expected, strict=True):
        # A sum's last bit can change a rare code.
        assert np.isclose(got, wanted, rtol=0, atol=1e-5).mean() > 0.98


@pytest.mark.parametrize("kind", ["dense", "catch_up"])
def test_scheduled_settings_and_get_state_with_sharded_state(kind):
    shapes, steps = (SHAPES, dense_steps(5)) if kind == "dense" else (TABLE, sparse_steps(5))
    falling, results = keras.optimizers.schedules.PolynomialDecay(0.9, 5, 0.5), []
    for place, run, grads in (
        (strategy.scope(), run_shares, steps[0]),
        (tf.name_scope("one"), train, steps[1]),
    ):
        with place:
            optimizer = tf_optim.AdamW(
                tf.Variable(0.05), falling, falling, shard_state=True, catch_up=kind != "dense"
            )
            variables = make_variables(shapes)
        run(optimizer, variables, grads)
        state = optimizer.get_state(variables[0])
        optimizer.finalize_variable_values(variables)
        results.append([state["momentum"], state["velocity"], *values(variables)])
    assert_close(*results)


def shares(first, second):
    return [[first], [second], *[[0.0]] * (COUNT - 2)]


@pytest.mark.quick
@pytest.mark.parametrize("clip", ["clipnorm", "clipvalue", "global_clipnorm"])
def test_the_sum_is_clipped(clip):
    with strategy.scope():
        optimizer, w = tf_optim.SGD(1, **{clip: 1}), named("w", 0.0)
    assert run_shares(optimizer, [w], [shares(3.0, -1.0)]) == [-1]


@pytest.mark.quick
def test_one_row_on_all_replicas_is_one_step():
    with strategy.scope():
        optimizer, w = tf_optim.Adam(0.1), named("w", [1.0, 1.0])
    assert_close(run_shares(optimizer, [w], [[[slices([0], [1])]] * COUNT]), [[0.9, 1]])


@pytest.mark.parametrize("accumulation", [None, 2])
@pytest.mark.parametrize(
    "wrapper",
    [keras.optimizers.LossScaleOptimizer, tf_optim.LossScaleOptimizer],
    ids=["keras", "ours"],
)
def test_an_overflow_on_the_second_replica_is_skipped_everywhere(wrapper, accumulation):
    with strategy.scope():
        optimizer, w = (
            wrapper(tf_optim.SGD(1, gradient_accumulation_steps=accumulation), 4.0),
            named("w", 1.0),
        )
        optimizer.build([w])
    assert run_shares(optimizer, [w], [shares(1.0, np.inf)]) == [1]
    assert int(optimizer.inner_optimizer.skipped_steps) == 1
    scale = optimizer.dynamic_scale.numpy()
    assert scale == (2 if wrapper is tf_optim.LossScaleOptimizer else 4)
    run_shares(optimizer, [w], [shares(1.0, 3.0)] * 2)
    assert w.numpy() == 1 - 8 / scale / (accumulation or 1)
    assert_copies_identical([w, optimizer.dynamic_scale])


def test_accumulation_needs_one_all_reduce_an_update_step(monkeypatch):
    calls, reduce = [], strategy.extended.batch_reduce_to

    def counted(*arguments):
        tf.numpy_function(lambda: calls.append(1), [], [], stateful=True)
        return reduce(*arguments)

    monkeypatch.setattr(strategy.extended, "batch_reduce_to", counted)
    with strategy.scope():
        optimizer, variables = tf_optim.SGD(gradient_accumulation_steps=3), make_variables()
    run_shares(optimizer, variables, dense_steps(7)[0])
    assert len(calls) == 2


def test_a_step_without_merge_call(monkeypatch):
    """As on GPUs under an outer XLA function, where each replica runs the whole step by itself."""
    original = tf.distribute.ReplicaContext.merge_call

    def refuse_ours(self, function, *arguments, **keywords):
        if function.__module__.startswith("tf_optim") or "gather" in function.__name__:
            raise RuntimeError("`merge_call` called while defining a new graph or a tf.function.")
        return original(self, function, *arguments, **keywords)

    monkeypatch.setattr(tf.distribute.ReplicaContext, "merge_call", refuse_ours)
    check_against_one_device(
        lambda: tf_optim.Adam(0.1, global_clipnorm=1.0), SHAPES, dense_steps(3)
    )
    check_against_one_device(lambda: tf_optim.LazyAdam(0.1), TABLE, sparse_steps(3))


@pytest.mark.quick
def test_scopes():
    optimizer, plain = tf_optim.SGD(1), named("w", 1.0)
    with strategy.scope():
        w = named("w", 1.0)
    assert run_shares(optimizer, [w], [shares(1.0, 2.0)]) == [-2]
    assert train(optimizer, [w], [[1.0]]) == [-3]  # outside `strategy.run`, the gradient is the sum
    assert_copies_identical([w])
    with pytest.raises(ValueError, match=r"strategy\.scope"):
        run_shares(tf_optim.SGD(1), [plain], [shares(1.0, 2.0)])
    with pytest.raises(TypeError, match="`var` is distributed"):
        tf_optim.ops.apply_gradient_descent(w, 1.0, lr=1)


def test_a_compiled_step_on_another_device_than_the_first():
    optimizer = tf_optim.Adam(0.1)
    with tf.device(f"{KIND}:1"):
        assert_close(train(optimizer, [named("w", 1.0)], [[tf.constant(1.0)]], "xla"), [0.9])


@pytest.mark.one_replica
@pytest.mark.parametrize(
    "options",
    [{}, {"shard_state": True, "gradient_accumulation_steps": 2, "use_ema": True}],
    ids=["plain", "sharded"],
)
def test_fit_ends_where_one_device_does(options):
    def run(model):
        optimizer = tf_optim.create_optimizer(
            model, "adamw", 0.05, 0.1, groups=[{"params": "table", "lazy": True}], **options
        )
        fit(compiled(model, optimizer), 3, id_data(16))
        return model.get_weights()

    with strategy.scope():
        weights = run(embedding_model())
    assert_close(weights, run(embedding_model()))


def test_fit_under_mixed_float16_survives_an_overflow_on_the_last_replica():
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        with strategy.scope():
            model = compiled(small_model(), tf_optim.Adam(0.1))
    finally:
        keras.mixed_precision.set_global_policy("float32")
    before, x = model.get_weights(), np.zeros((4, 3), "float32")
    y = np.array(model(x), "float32")
    y[-1] = 1e4
    with pytest.warns(UserWarning, match="skipped"):
        fit(model, data=(x, y))
    assert_same(model.get_weights(), before)


def test_the_monitor():
    with strategy.scope():
        model = monitored_model(momentum=1e-30, shard_state=True)
    history, expected = (
        fit(model, callbacks=[tf_optim.callbacks.OptimizerMonitor()]).history,
        expected_logs(1.5),
    )
    assert {key: history[key][0] for key in expected} == pytest.approx(expected, rel=1e-4)


def test_the_monitor_under_catch_up_logs_what_one_device_does():
    results = []
    for scope in (strategy.scope(), tf.device("CPU:0")):
        with scope:
            model = compiled(
                embedding_model(), tf_optim.AdamW(0.05, 0.1, catch_up=True, shard_state=True)
            )
        history = fit(
            model, data=id_data(16), callbacks=[tf_optim.callbacks.OptimizerMonitor()]
        ).history
        results.append(
            [*model.get_weights(), *(np.float32(x) for key, x in history.items() if "/" in key)]
        )
    assert len(results[0]) > len(model.weights)
    assert_close(*results)


def test_sharded_state_is_balanced_and_the_plan_says_where():
    with strategy.scope():
        ids = keras.Input((4,), dtype="int32")
        x = keras.layers.Embedding(2000, 32)(ids)
        for _ in range(2):
            x = keras.layers.LayerNormalization()(x + keras.layers.MultiHeadAttention(4, 8)(x, x))
            x = keras.layers.LayerNormalization()(
                x + keras.layers.Dense(32)(keras.layers.Dense(128)(x))
            )
        model, optimizer = keras.Model(ids, x), tf_optim.Adam(shard_state=True)
    optimizer.build(model.trainable_variables)
    held = {f"{KIND}:{i}": 0 for i in range(COUNT)}
    for variable in slots(optimizer):
        (copy,) = strategy.experimental_local_results(variable.value)
        held[copy.device.split("device:")[1]] += copy.numpy().nbytes
    assert sum(held.values()) == 8 * model.count_params()
    assert max(held.values()) <= 1.2 / COUNT * sum(held.values())
    plan, lines = optimizer.plan(), []
    assert {
        device: sum(line["bytes_by_device"].get(device, 0) for line in plan) for device in held
    } == held
    assert (plan[0]["split"], plan[0]["devices"], plan[1]["split"]) == (
        (COUNT, 1),
        list(held),
        (1, 1, 1),
    )
    optimizer.summary(lines.append)
    assert lines[0].count("State on") == COUNT


@pytest.mark.handover
def test_saved_state_does_not_depend_on_the_replicas():
    """The run on four replicas saves in the middle of an accumulation; those on fewer resume from
    it.
    """
    folder, data = Path(os.environ["SAVED"]), id_data(12)

    def new():
        return compiled(
            embedding_model(),
            tf_optim.Nadam(0.05, lazy=True, shard_state=True, gradient_accumulation_steps=2),
        )

    if COUNT == 4:
        with strategy.scope():
            model = new()
        fit(model, data=data)
        model.save(folder / "m.keras")
        tf.train.Checkpoint(model=model, optimizer=model.optimizer).write(
            str(folder / "checkpoint")
        )
    unbroken = new()
    fit(unbroken, 2, data)
    with strategy.scope():
        models = [keras.saving.load_model(folder / "m.keras"), new()]
    tf.train.Checkpoint(model=models[1], optimizer=models[1].optimizer).read(
        str(folder / "checkpoint")
    ).expect_partial()
    for model in models:
        fit(model, data=data)
        assert_close(model.get_weights(), unbroken.get_weights())


@pytest.mark.parametrize("route", ["state_tree", "async_checkpoint", "sharded_checkpoint"])
def test_a_subclass_with_sharded_state_and_a_frozen_layer_resumes(route, tmp_path):
    class Counting(tf_optim.Adam):
        def build(self, variables):
            super().build(variables)
            self.count = self.add_variable((), aggregation="only_first_replica", name="count")

    def new():
        return Counting(
            0.1, shard_state=True, gradient_accumulation_steps=2, use_ema=True, name="own"
        )

    def advance(model, steps):
        variables = model.trainable_variables
        run_shares(
            model.optimizer,
            variables,
            dense_steps(steps, dict(enumerate(v.shape for v in variables)))[0],
        )
        return values([*model.held, model.optimizer.count])

    with strategy.scope():
        model = routes.holder(new())
    advance(model, 3)
    model.optimizer.count.assign(7)
    model.parts[1].trainable = False
    with strategy.scope():
        resumed = routes.resumed(model, new, route, tmp_path)
    for each in (model, resumed):
        advance(each, 2)
        each.parts[1].trainable = True
    assert_close(advance(resumed, 3), advance(model, 3), 1e-6)
    assert_copies_identical([resumed.optimizer.count])


def test_the_range_test_leaves_each_replica_its_statistics():
    with strategy.scope():
        norm = keras.layers.BatchNormalization()
        model = compiled(
            keras.Sequential([keras.Input((3,)), norm, keras.layers.Dense(1)]), tf_optim.Adam()
        )
    fit(model)
    before = values(strategy.experimental_local_results(norm.moving_mean.value))
    tf_optim.find_learning_rate(model, small_data(), steps=3, verbose=0)
    assert_same(values(strategy.experimental_local_results(norm.moving_mean.value)), before)


@pytest.mark.parametrize("size", [1.0, 1e25], ids=["float32_squares", "float64_squares"])
def test_a_large_accumulated_gradient_is_clipped_by_the_norm_of_its_sum(size):
    with strategy.scope():
        w = named("w", np.zeros((256, 256)))
        optimizer = tf_optim.SGD(256.0, global_clipnorm=1.0, gradient_accumulation_steps=2)
    got = run_shares(optimizer, [w], [[[np.full((256, 256), size)]] * COUNT] * 2)
    assert_close(got, [np.full((256, 256), -1.0)])


@pytest.mark.parametrize("traceable", [True, False])
def test_a_subclassed_model_is_read_and_its_stack_trains_as_on_one_device(traceable):
    class Experts(keras.Model):
        def __init__(self):
            super().__init__()
            self.head, self.stem = keras.layers.Dense(1), keras.layers.Dense(4)
            self.bank = self.add_weight((2, 4, 3), name="experts")

        def call(self, x):
            return self.head(tf.einsum("bi,eio->beo", self.stem(x), self.bank)[:, 0])

        def get_build_config(self):
            return super().get_build_config() if traceable else None

    def run():
        model = Experts()
        model(small_data()[0])
        optimizer = tf_optim.create_optimizer(
            seeded(model), "muon", 0.01, layer_decay=0.5, shard_state=True
        )
        fit(compiled(model, optimizer))
        return [(line["depth"], line["matrix"]) for line in optimizer.plan()], model.get_weights()

    with strategy.scope():
        plan, weights = run()
    stem = 2 if traceable else 1
    assert plan == [(1, (2, 4, 3)), (0, None), (0, None), (stem, (1, 3, 4)), (stem, None)]
    assert_close(weights, run()[1], 1e-4)
