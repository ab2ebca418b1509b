"""`catch_up` beside the other features.

Expected weights come from Keras's optimizers on the dense gradients.
"""

import ast
import dataclasses
import re

import keras
import numpy as np
import pytest
import routes
import tensorflow as tf
from helpers import (
    MODES,
    TABLE,
    assert_close,
    assert_same,
    compiled,
    densified,
    fit,
    in_mode,
    make_variables,
    named,
    slices,
    sparse_gradients,
    train,
    values,
)
from problems import embedding_model, id_data, make

import tf_optim
from tf_optim import registry
from tf_optim._runtime.tuning import CATCH_UP_ROWS

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("error::UserWarning")]
STEPS = [[slices([i], [[1.0, -2.0, 0.5]])] for i in (0, 5)] + sparse_gradients(10, rows=3)
COVERED = [
    "Adagrad",
    "Adam",
    "AdamW",
    "LazyAdam",
    "Momentum",
    "RMSprop",
    "RowWiseAdagrad",
    "RowWiseAdam",
    "SGD",
]


def dense(steps):
    return [
        [densified(g) if isinstance(g, tf.IndexedSlices) else g for g in grads] for grads in steps
    ]


def finalized(optimizer, steps=STEPS, mode="eager", variables=None):
    variables = variables or make_variables(TABLE)
    train(optimizer, variables, steps, mode)
    optimizer.finalize_variable_values(variables)
    return values(variables)


def by_keras(steps=STEPS, **options):
    return finalized(
        keras.optimizers.AdamW(**{"learning_rate": 0.05, "weight_decay": 0.1, **options}),
        dense(steps),
    )


def ours(**options):
    return tf_optim.AdamW(
        **{"learning_rate": 0.05, "weight_decay": 0.1, "catch_up": True, **options}
    )


@pytest.mark.full
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"global_clipnorm": 0.5, "loss_scale_factor": 4.0},
        {"gradient_accumulation_steps": 3},
        pytest.param({"clipvalue": 0.5, "amsgrad": True}, marks=pytest.mark.full),
        pytest.param({"beta_1": 0.0}, marks=pytest.mark.full),
        pytest.param(
            {"learning_rate": keras.optimizers.schedules.CosineDecay(0.0, 8, 0.0, "x", 0.1, 2)}
        ),
    ],
    ids="-".join,
)
def test_finalized_weights_are_keras_s(options, mode):
    assert_close(finalized(ours(**options), mode=mode), by_keras(**options))


def test_without_xla_and_without_epsilon():
    assert_close(finalized(ours(jit_compile=False)), by_keras())
    assert_close([finalized(ours(epsilon=1e-30))[0]], by_keras(epsilon=1e-30))


def test_a_step_touches_only_its_rows_and_the_sweep():
    table, optimizer = named("table/embeddings", np.ones((1000, 3))), ours()
    (got,) = train(optimizer, [table], [[slices([500, 900], np.ones((2, 3)))]] * 2)
    # 1,000 rows in 272 steps.
    assert np.flatnonzero((got != 1).any(1)).tolist() == [
        *range(8),
        500,
        900,
    ]


def test_a_row_is_moved_in_advance_by_its_momentum():
    steps = [[slices([0], np.ones((1, 3)))]] * 60
    steps = [*steps, [slices([900], np.ones((1, 3)))], *steps]
    (got,) = train(
        tf_optim.SGD(0.1, 0.9, catch_up=True),
        [named("table/embeddings", np.zeros((1000, 3)))],
        steps,
    )
    assert got[900, 0] == pytest.approx(-sum(0.1 * 0.9**i for i in range(61)), rel=1e-5)


def test_settings_that_change_in_a_traced_step_and_training_after_finalizing():
    def apply(optimizer, variables):
        return lambda grads: optimizer.apply(grads, variables)

    results = []
    for optimizer, steps in ((ours(), STEPS), (keras.optimizers.AdamW(0.05, 0.1), dense(STEPS))):
        variables = make_variables(TABLE)
        step = in_mode(apply(optimizer, variables), "graph" if steps is STEPS else "eager")
        for i, grads in enumerate(steps):
            optimizer.learning_rate, optimizer.weight_decay = 0.1 * (i % 3), 0.05 * (i % 4)
            step([g if steps is STEPS else tf.constant(g) for g in grads])
            if i in (4, 5, 11):
                optimizer.finalize_variable_values(variables)
                results += values(variables)
        optimizer.finalize_variable_values(variables)
        assert_same(variables, results[-1:])
    assert_close(results[:3], results[3:])


@pytest.mark.parametrize(
    "wrapper", [None, tf_optim.LossScaleOptimizer, keras.optimizers.LossScaleOptimizer]
)
def test_a_skipped_step_is_not_made_up_for(wrapper):
    steps = [*STEPS[:5], [slices([1], [[np.inf, 0, 0]])], *STEPS[5:]]
    if wrapper:
        steps = [
            [tf.IndexedSlices(g.values * (4 if i < 5 else 2), g.indices, tf.constant([6, 3]))]
            for i, (g,) in enumerate(steps)
        ]
    assert_close(
        finalized(wrapper(ours(), 4.0) if wrapper else ours(skip_nonfinite=True), steps), by_keras()
    )


def test_a_dense_gradient_between_sparse_ones():
    with pytest.warns(UserWarning, match="its gradient is dense"):
        assert_close(finalized(ours(), [*STEPS[:5], *dense(STEPS[5:7]), *STEPS[7:]]), by_keras())


def test_a_table_that_joins_late_makes_up_only_for_later_steps():
    optimizer, (table, bias) = ours(), make_variables({**TABLE, "dense/bias": (3,)})
    train(optimizer, [bias], [[tf.ones(3)]] * 5)
    assert_close(finalized(optimizer, variables=[table]), by_keras())


@pytest.mark.grid
@pytest.mark.parametrize("mode", MODES)
def test_a_large_table_catches_up_in_chunks_and_trains_on(mode, monkeypatch):
    monkeypatch.setattr("tf_optim._runtime.tuning.CATCH_UP_WEIGHTS", 3 * CATCH_UP_ROWS)
    monkeypatch.setattr("tf_optim._runtime.tuning.CATCH_UP_TRACED_FROM", 0)
    shapes, rng = {"table/embeddings": (2 * CATCH_UP_ROWS + 7, 3)}, np.random.default_rng(0)
    edges = [0, CATCH_UP_ROWS - 1, CATCH_UP_ROWS, 2 * CATCH_UP_ROWS + 6]
    steps = [[slices([edges[i % 4], 1 + i], rng.normal(size=(2, 3)))] for i in range(7)]
    whole = [
        [tf.scatter_nd(g.indices[:, None], g.values, shapes["table/embeddings"])] for (g,) in steps
    ]
    optimizer, variables = ours(), make_variables(shapes)
    finalized(optimizer, steps, mode, variables)
    expected = finalized(
        keras.optimizers.AdamW(0.05, 0.1), whole * 2, variables=make_variables(shapes)
    )
    assert_close(finalized(optimizer, steps, mode, variables), expected)


def test_a_nan_stays_in_its_row():
    steps = [*STEPS[:4], [slices([1, 2], [[np.nan] * 3, [1.0] * 3])], *STEPS[4:]]
    (table,), (expected,) = finalized(ours(), steps), by_keras(steps)
    assert np.isnan(table).any(1).tolist() == [row == 1 for row in range(6)]
    assert_close([np.delete(table, 1, 0)], [np.delete(expected, 1, 0)])


def test_steps_in_which_the_table_is_frozen_do_not_count():
    results = []
    for optimizer, steps in ((ours(), STEPS), (keras.optimizers.AdamW(0.05, 0.1), dense(STEPS))):
        table, bias = make_variables({**TABLE, "dense/bias": (3,)})
        optimizer.build([table, bias])
        for i, (g,) in enumerate(steps):
            table.trainable = not 4 <= i < 8
            optimizer.apply(
                *zip(*[(g, table), (tf.ones(3), bias)][not table.trainable :], strict=True)
            )
        optimizer.finalize_variable_values([table, bias])
        results.append(values([table, bias]))
    assert_close(*results)


@pytest.mark.parametrize(
    "options",
    [{"use_ema": True, "ema_overwrite_frequency": 3}, {"lookahead_steps": 2}, {"cautious": True}],
    ids="-".join,
)
def test_what_needs_every_row_takes_the_exact_path(options):
    optimizer = ours(**options)
    with pytest.warns(UserWarning, match="touches all its rows"):
        got = finalized(optimizer)
    assert_close(got, finalized(ours(catch_up=False, **options), dense(STEPS)))
    assert [(line["lazy"], line["catch_up"]) for line in optimizer.plan()] == [(False, False)]


@pytest.mark.parametrize(
    ("dtype", "state", "tolerance"), [("bfloat16", None, 2**-7), ("float32", "bfloat16", 0.01)]
)
def test_sixteen_bits(dtype, state, tolerance):
    variables = make_variables(TABLE, dtype)
    start = named("table/embeddings", variables[0].numpy().astype("float32"))
    expected = finalized(keras.optimizers.AdamW(0.05, 0.1), dense(STEPS), variables=[start])
    assert_close(finalized(ours(state_dtype=state), variables=variables), expected, tolerance)


def test_row_wise_adam_has_one_second_moment_a_row():
    (table,), optimizer = make_variables(TABLE), tf_optim.RowWiseAdam(0.1)
    w, m, v = table.numpy().astype(float), np.zeros((6, 3)), np.zeros((6, 1))
    for t, (g,) in enumerate(STEPS, 1):
        rows, g = np.unique(g.indices), densified(g)
        m[rows] = 0.9 * m[rows] + 0.1 * g[rows]
        v[rows] = 0.999 * v[rows] + 0.001 * (g[rows] ** 2).mean(1, keepdims=True)
        w[rows] -= 0.1 * np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m[rows] / (np.sqrt(v[rows]) + 1e-7)
    assert_close(train(optimizer, [table], STEPS), [w])
    assert optimizer.plan()[0]["bytes"] == 4 * (6 * 3 + 6)


def test_only_tables_get_more_state_and_groups_choose():
    variables = make_variables({**TABLE, "dense/kernel": (6, 3), "other/embeddings": (6, 3)})
    for options, expected in (
        ({"catch_up": True}, [True, False, True]),
        ({"groups": [{"params": "other", "catch_up": True}]}, [False, False, True]),
        ({"catch_up": True, "groups": [{"params": "other", "lazy": False}]}, [True, False, False]),
        (
            {"groups": [{"params": "table", "optimizer": "RowWiseAdam", "catch_up": True}]},
            [True, False, False],
        ),
    ):
        plan = tf_optim.create_optimizer(variables, "adamw", **options).plan()
        assert [line["catch_up"] for line in plan] == [line["lazy"] for line in plan] == expected
        assert [len(line["state"]) > 2 for line in plan] == expected


def test_the_extra_state_is_under_three_floats_a_row():
    table = [keras.Variable("zeros", (200_000, 1), name="embeddings")]
    with_it, without = (
        tf_optim.create_optimizer(table, catch_up=x).plan()[0]["bytes"] for x in (True, False)
    )
    assert 0 < with_it - without < 3 * 4 * 200_000


def test_what_has_no_closed_form_is_refused():
    assert sorted(tf_optim.list_optimizers(catch_up=True)) == COVERED
    for name in set(tf_optim.list_optimizers()) - set(COVERED):
        with pytest.raises(ValueError, match="no closed form"):
            make(name, catch_up=True)
    with pytest.raises(ValueError, match="L2 decay"):
        ours(weight_decay_mode="l2")
    with pytest.raises(ValueError, match="L2 decay"):
        tf_optim.Adam(
            groups=[
                {"params": "x", "catch_up": True, "weight_decay": 0.1, "weight_decay_mode": "l2"}
            ]
        )
    with pytest.raises(ValueError, match="`beta_2` ≥ `beta_1`"):
        ours(beta_2=0.5)
    optimizer = ours()
    train(optimizer, make_variables(TABLE), STEPS[:1])
    for name in ("lazy", "catch_up"):
        with pytest.raises(ValueError, match="catch_up"):
            setattr(optimizer, name, False)


def test_a_rule_of_one_s_own_states_its_drift():
    class Own(tf_optim.SGD):
        rule = dataclasses.replace(tf_optim.SGD.rule, drift=None)

    with pytest.raises(ValueError, match="Own cannot `catch_up`"):
        Own(catch_up=True)


@pytest.mark.grid
@pytest.mark.parametrize("route", routes.ROUTES)
def test_resumes_bit_for_bit_with_rows_behind_and_an_accumulation_pending(route, tmp_path):
    def run(model, steps):
        return train(
            model.optimizer, model.held, [[g, tf.ones((6, 3)), tf.ones(3)] for (g,) in steps]
        )

    new = lambda: ours(gradient_accumulation_steps=2, name="own")  # noqa: E731
    unbroken, first = routes.holder(new()), routes.holder(new())
    run(first, STEPS[:7])
    second = routes.resumed(first, new, route, tmp_path)
    assert_same(run(second, STEPS[7:]), run(unbroken, STEPS))
    for model in (second, unbroken):
        model.optimizer.finalize_variable_values(model.held)
    assert_same(second.held, unbroken.held)


def test_a_run_can_take_up_catch_up_and_leave_it_once_finalized():
    first, second, third, variables = (
        ours(catch_up=False),
        ours(),
        ours(catch_up=False),
        make_variables(TABLE),
    )
    train(first, variables, STEPS[:4])
    for optimizer in (second, third):
        optimizer.build(variables)
    second.set_weights(first.get_weights())
    train(second, variables, STEPS[4:8])
    with pytest.raises(ValueError, match="have yet to catch up"):
        third.set_weights(second.get_weights())
    second.finalize_variable_values(variables)
    third.set_weights(second.get_weights())
    assert_close(train(third, variables, STEPS[8:]), by_keras())


def test_from_keras_goes_on_with_catch_up():
    theirs, variables = keras.optimizers.AdamW(0.05, 0.1), make_variables(TABLE)
    train(theirs, variables, dense(STEPS[:4]))
    assert_close(
        finalized(tf_optim.from_keras(theirs, catch_up=True), STEPS[4:], variables=variables),
        by_keras(),
    )


@pytest.mark.full
@pytest.mark.parametrize(
    "options", [{}, {"jit_compile": True, "steps_per_execution": 2}], ids="-".join
)
def test_fit_ends_with_keras_s_weights_and_exports_them(options, tmp_path):
    """The loss is linear in the table, so the gradients do not depend on when a row catches up."""
    # Keras would not merge a batch's repeats.
    models, ids = (
        [],
        np.arange(28, dtype="int32").reshape(14, 2) % 19,
    )
    for optimizer in (ours(), keras.optimizers.AdamW(0.05, 0.1)):
        table = embedding_model().get_layer("table")
        model = keras.Sequential([keras.Input((2,), dtype="int32"), table, keras.layers.Flatten()])
        model.compile(optimizer, lambda y, predicted: y * predicted, **options)
        halve = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
        for _ in range(2):
            fit(model, 2, (ids, id_data()[1]), callbacks=[halve])
        models.append(model)
    assert_close(*(model.get_weights() for model in models))
    models[0].export(str(tmp_path), verbose=False)
    served = tf.saved_model.load(str(tmp_path))
    assert_close([served.serve(ids)], [models[1](ids)])


def test_the_warning_for_a_regularizer_gives_a_group_with_the_same_penalty():
    """Every row is in every batch, so a lazy update is the whole one."""
    data = np.arange(20, dtype="int32").reshape(10, 2), id_data(10)[1]
    regularized = embedding_model(embeddings_regularizer=keras.regularizers.L2(0.03))
    with pytest.warns(UserWarning, match=r"L2\(0.03\)") as warned:
        fit(compiled(regularized, tf_optim.Adam(0.05, catch_up=True)), 3, data, batch_size=10)
    groups = ast.literal_eval(re.search("`groups=(.*)`", str(warned[0].message))[1])

    replaced = compiled(embedding_model(), tf_optim.Adam(0.05, catch_up=True, groups=groups))
    fit(replaced, 3, data, batch_size=10)
    assert_close(replaced.get_weights(), regularized.get_weights())
    assert replaced.optimizer.plan()[0]["lazy"]


def test_finalizing_reaches_a_table_that_was_frozen_with_rows_behind():
    (table,), optimizer = make_variables(TABLE), ours()
    train(optimizer, [table], STEPS)
    table.trainable = False
    optimizer.finalize_variable_values([])
    assert_close([table], by_keras())


def test_a_long_stretch_at_a_rate_of_zero_underflows_harmlessly():
    options = {"beta_1": 0.001, "beta_2": 0.002, "weight_decay": 0.1}
    options["learning_rate"] = keras.optimizers.schedules.PiecewiseConstantDecay([169], [0.0, 0.05])
    steps, ends = [[slices([0], np.ones((1, 3)))]] * 180, []
    for optimizer, grads in (
        (ours(**options), steps),
        (keras.optimizers.AdamW(**options), [[densified(g, (272, 3))] for (g,) in steps]),
    ):
        ends += finalized(optimizer, grads, "graph", [named("table/embeddings", np.ones((272, 3)))])
    assert_close(ends[:1], ends[1:])


def test_a_release_s_config_named_row_wise_adam_is_a_user_s_class(monkeypatch):
    class RowWiseAdam(tf_optim.Adam):
        pass

    config = tf_optim.RowWiseAdam().get_config()
    monkeypatch.setitem(
        registry.REGISTRY, "rowwiseadam", registry.Registration(RowWiseAdam, "newer", {})
    )
    assert type(tf_optim.RowWiseAdam.from_config(config)) is tf_optim.RowWiseAdam
    del config["catch_up"]
    assert type(tf_optim.RowWiseAdam.from_config(config)) is RowWiseAdam
