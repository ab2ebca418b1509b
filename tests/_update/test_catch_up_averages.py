"""A weight average catches up with its table, and a group can stay out of it."""

import warnings

import keras
import numpy as np
import pytest
import routes
import tensorflow as tf
from catch_up_runs import AVERAGES
from helpers import (
    MODES,
    TABLE,
    assert_close,
    assert_same,
    compiled,
    densified,
    fit,
    make_variables,
    named,
    slices,
    small_model,
    sparse_gradients,
    train,
    values,
)

import tf_optim

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("error::UserWarning")]
STEPS = [[slices([5], [[1.0, -2.0, 0.5]])], *sparse_gradients(11, rows=3)]
EMA = {"use_ema": True, "ema_momentum": 0.8}


def ours(**options):
    return tf_optim.AdamW(0.05, 0.1, **{"catch_up": True, **options})


@pytest.mark.grid
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("options", [{}, {"gradient_accumulation_steps": 3}], ids="-".join)
def test_the_average_is_keras_s(options, mode):
    (table,), (twin,) = make_variables(TABLE), make_variables(TABLE)
    optimizer = ours(**EMA, **options)
    train(optimizer, [table], STEPS, mode)

    # Keras's average also moves between two updates, so this one is given whole batches.
    theirs = keras.optimizers.AdamW(0.05, 0.1, **EMA)
    gradients = np.array([densified(g) for (g,) in STEPS])
    size = options.get("gradient_accumulation_steps", 1)
    train(theirs, [twin], [[g] for g in gradients.reshape(-1, size, 6, 3).mean(1)])
    weights = values([twin])
    theirs.finalize_variable_values([twin])

    assert_close([optimizer.get_state(table)["average"]], [twin])
    with optimizer.averaged_weights():
        assert_close([table], [twin])
    assert_close([table], weights)


@pytest.mark.grid
@pytest.mark.parametrize("options", AVERAGES[1:], ids=str)
def test_every_average_over_more_steps_than_a_history_holds(options):
    rng = np.random.default_rng(0)
    steps = [[slices(rng.zipf(1.3, 2) % 600, rng.normal(size=(2, 3)))] for _ in range(700)]
    ends = []
    for catch_up in (True, False):
        variables = make_variables({"table/embeddings": (600, 3)})
        optimizer = tf_optim.AdamW(0.01, 0.1, catch_up=catch_up, **options)
        train(optimizer, variables, steps, "graph")
        optimizer.finalize_variable_values(variables)
        ends += values(variables)
    assert_close(ends[:1], ends[1:])


@pytest.mark.parametrize("options", [EMA, {"swa_start": 0}], ids="-".join)
def test_a_step_touches_only_its_rows_of_the_average(options):
    table, optimizer = named("table/embeddings", np.ones((1000, 3))), ours(**options)
    train(optimizer, [table], [[slices([500, 900], np.ones((2, 3)))]] * 2)
    (stored,) = [x.numpy() for x in optimizer.variables if x.name.endswith("_average")]
    assert np.flatnonzero(stored.any(1)).tolist() == [*range(8), 500, 900]


@pytest.mark.grid
@pytest.mark.parametrize("accumulation", [None, 2])
def test_steps_with_a_frozen_table_and_with_a_dense_gradient(accumulation):
    warnings.filterwarnings("ignore", ".*its gradient is dense")
    ends = []
    for catch_up in (True, False):
        optimizer = ours(catch_up=catch_up, gradient_accumulation_steps=accumulation, **EMA)
        table, bias = make_variables({**TABLE, "dense/bias": (3,)})
        for step, (g,) in enumerate(STEPS):
            table.trainable = not 4 <= step < 6
            if table.trainable:
                optimizer.apply([densified(g) if step == 9 else g, tf.ones(3)], [table, bias])
            else:
                optimizer.apply([tf.ones(3)], [bias])
        optimizer.finalize_variable_values([table, bias])
        ends += values([table])
    assert_close(ends[:1], ends[1:])


@pytest.mark.grid
@pytest.mark.parametrize("route", routes.ROUTES)
def test_resumes_bit_for_bit_with_rows_of_the_average_behind(route, tmp_path):
    def run(model, steps):
        gradients = [[g, tf.ones((6, 3)), tf.ones(3)] for (g,) in steps]
        train(model.optimizer, model.held, gradients)

    unbroken, first = routes.holder(ours(**EMA)), routes.holder(ours(**EMA))
    run(unbroken, STEPS)
    run(first, STEPS[:7])
    second = routes.resumed(first, lambda: ours(**EMA), route, tmp_path)
    run(second, STEPS[7:])
    for model in (second, unbroken):
        model.optimizer.finalize_variable_values(model.held)
    assert_same(second.held, unbroken.held)


@pytest.mark.parametrize("average", [EMA, {"swa_start": 1}], ids="-".join)
def test_a_group_stays_out_of_the_average(average, tmp_path):
    def trained(**options):
        model = compiled(small_model(("a", "b", "head")), tf_optim.Adam(0.05, **options))
        fit(model)
        return model

    model = trained(groups=[{"params": "head", "use_ema": False}], **average)
    assert_close(model.get_weights()[:-2], trained(**average).get_weights()[:-2])
    assert_close(model.get_weights()[-2:], trained().get_weights()[-2:])

    model.save(tmp_path / "model.keras")
    plan = keras.saving.load_model(tmp_path / "model.keras").optimizer.plan()
    assert ["average" in line["state"] for line in plan] == [True] * (len(plan) - 2) + [False] * 2


def test_a_group_cannot_have_an_average_of_its_own():
    with pytest.raises(ValueError, match="Pass `use_ema=True` to the optimizer"):
        tf_optim.Adam(groups=[{"params": "head", "use_ema": True}])
