"""The drop-in classes against the Keras classes that they stand in for."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    MODES,
    assert_close,
    compiled,
    fit,
    in_mode,
    make_gradients,
    make_variables,
    small_data,
    small_model,
    train,
    values,
)
from problems import DROP_INS, OWN

import tf_optim

COMMON = [
    {"weight_decay": 0.2, "clipnorm": 0.7},
    {"global_clipnorm": 0.7, "loss_scale_factor": 2.0},
    {"clipvalue": 0.3, "use_ema": True, "ema_momentum": 0.6, "ema_overwrite_frequency": 7},
    {"gradient_accumulation_steps": 3, "clipnorm": 0.7},
    {
        "learning_rate": keras.optimizers.schedules.ExponentialDecay(0.05, 3, 0.5),
        "gradient_accumulation_steps": 2,
    },
]
CASES = [(name, {}) for name in DROP_INS]
CASES += [(name, {"learning_rate": 0.02, **options}) for name in DROP_INS for options in OWN[name]]
# The common options do not depend on the rule, so the default run tries them on three classes.
CASES += [
    pytest.param(
        name,
        {"learning_rate": 0.02, **options},
        marks=() if name in ("SGD", "AdamW", "Ftrl") else pytest.mark.slow,
    )
    for name in DROP_INS
    for options in COMMON
]


def both(name, **options):
    return getattr(tf_optim, name)(**options), getattr(keras.optimizers, name)(**options)


@pytest.mark.grid
@pytest.mark.parametrize(
    ("name", "options"), CASES, ids=lambda x: x if isinstance(x, str) else "-".join(x)
)
def test_steps_match(name, options):
    steps, results = make_gradients(21), []
    for optimizer in both(name, **options):
        variables = make_variables()
        train(optimizer, variables, steps)
        optimizer.finalize_variable_values(variables)
        results.append([*values(variables), int(optimizer.iterations.numpy())])
    assert_close(*results)


@pytest.mark.parametrize("name", DROP_INS)
def test_arguments_and_defaults_match(name):
    ours = list(inspect.signature(getattr(tf_optim, name)).parameters.values())
    theirs = [
        p
        for p in inspect.signature(getattr(keras.optimizers, name)).parameters.values()
        if p.name != "kwargs"
    ]
    theirs = [p for p in theirs if p.name != "name"]
    assert [(p.name, p.default) for p in ours[: len(theirs)]] == [
        (p.name, p.default) for p in theirs
    ]
    config = getattr(tf_optim, name)(*(p.default for p in theirs)).get_config()
    assert {p.name: config[p.name] for p in theirs} == {p.name: p.default for p in theirs}


@pytest.mark.full
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("plain", [False, True], ids=["keras.Variable", "tf.Variable"])
@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW"])
def test_tape_loop_matches(name, plain, mode):
    def loop(optimizer, mode):
        variables = [tf.Variable(v.numpy()) if plain else v for v in make_variables()]
        x = tf.constant(np.random.default_rng(0).normal(size=(5, 6)), tf.float32)

        def step():
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.tanh(x @ variables[0] + variables[1]) ** 2)
            optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))

        step = in_mode(step, mode)
        for _ in range(20):
            step()
        return values(variables)

    ours, theirs = both(name, learning_rate=0.02)
    assert_close(loop(ours, mode), loop(theirs, "eager"))


@pytest.mark.full
@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW"])
def test_fit_matches(name):
    theirs = compiled(small_model(), both(name, learning_rate=0.02)[1])
    fit(theirs, 5)
    for options in (
        {"run_eagerly": True},
        {"jit_compile": False},
        {"jit_compile": True, "steps_per_execution": 2},
    ):
        ours = compiled(small_model(), both(name, learning_rate=0.02)[0], **options)
        fit(ours, 5)
        assert_close(ours.get_weights(), theirs.get_weights())


def test_a_model_built_by_its_first_batch_trains():
    model = compiled(
        keras.Sequential([keras.layers.Dense(3), keras.layers.Dense(1)]), tf_optim.Adam(0.05)
    )
    losses = fit(model, 5, small_data()).history["loss"]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("options", [{}, {"use_ema": True, "ema_momentum": 0.5}])
def test_missing_gradients_match(options):
    steps = [
        [kernel, bias if i % 3 == 1 else None] for i, (kernel, bias) in enumerate(make_gradients(7))
    ]
    results = []
    for optimizer in both("Adam", learning_rate=0.05, **options):
        variables = make_variables()
        with pytest.warns(UserWarning, match="Gradients do not exist"):
            train(optimizer, variables, steps)
        optimizer.finalize_variable_values(variables)
        results.append(values(variables))
    assert_close(*results)


@pytest.mark.parametrize("options", [{}, {"gradient_accumulation_steps": 2}])
def test_constraints_and_overwritten_variables_match(options):
    results = []
    for optimizer in both("Adam", learning_rate=0.3, **options):
        kernel, bias = make_variables()
        kernel.assign(np.abs(kernel.numpy()))
        kernel.constraint, bias.overwrite_with_gradient = keras.constraints.NonNeg(), True
        results.append(train(optimizer, [kernel, bias], make_gradients(7)))
    assert_close(*results)


def test_variables_begin_with_kerass():
    optimizers = both("Adam", learning_rate=0.1)
    for optimizer in optimizers:
        train(optimizer, make_variables(), make_gradients(3))
    ours, theirs = (optimizer.variables for optimizer in optimizers)
    assert [v.name for v in ours[:6]] == [v.name for v in theirs]
    assert_close(values(ours[:6]), values(theirs))
