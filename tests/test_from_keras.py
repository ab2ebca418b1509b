import keras
import numpy as np
import pytest
from helpers import assert_close, make_gradients, make_variables, named, train, values
from problems import DROP_INS, OWN

import tf_optim


def assert_goes_on_like(theirs, exclude=False):
    steps, variables = make_gradients(10), make_variables()
    if exclude:
        theirs.exclude_from_weight_decay(var_names=["bias"])
    halfway = train(theirs, variables, steps[:5])
    ours, results = tf_optim.from_keras(theirs), []
    assert type(ours) is getattr(tf_optim, type(theirs).__name__)
    for optimizer in (ours, theirs):
        for variable, value in zip(variables, halfway, strict=True):
            variable.assign(value)
        results.append(train(optimizer, variables, steps[5:]))
    assert_close(*results)
    return ours, variables


@pytest.mark.parametrize("name", DROP_INS)
def test_the_next_steps_equal_keras_s(name):
    schedule = keras.optimizers.schedules.ExponentialDecay(0.05, 3, 0.5)
    options = {"learning_rate": schedule, "weight_decay": 0.2, "gradient_accumulation_steps": 2, **OWN[name][-1]}
    assert_goes_on_like(getattr(keras.optimizers, name)(**options), exclude=True)


def test_the_average_is_carried_over():
    theirs, results = keras.optimizers.Adam(0.05, use_ema=True, ema_momentum=0.9), []
    ours, variables = assert_goes_on_like(theirs)
    for optimizer in (ours, theirs):
        optimizer.finalize_variable_values(variables)
        results.append(values(variables))
    assert_close(*results)


def test_the_loss_scale_is_carried_over():
    theirs = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.5, 0.9), 2.0, 3)
    assert float(assert_goes_on_like(theirs)[0].dynamic_scale) == float(theirs.dynamic_scale) == 16


def test_an_unbuilt_optimizer_gives_its_settings():
    theirs = keras.optimizers.AdamW(0.1, 1.0)
    theirs.exclude_from_weight_decay(var_names=["bias"])
    ours = tf_optim.from_keras(theirs, lazy=True)
    assert_close(train(ours, [named("kernel", 1.0), named("bias", 1.0)], [[0.0, 0.0]]), [0.9, 1])
    assert ours.lazy


def test_other_classes_are_refused():
    for other in (keras.optimizers.Lamb(), tf_optim.Adam(), type("Adam", (keras.optimizers.Adam,), {})()):
        with pytest.raises(TypeError, match="takes an instance of Keras's"):
            tf_optim.from_keras(other)


def test_an_average_added_on_the_way_starts_from_the_weights():
    theirs, w = keras.optimizers.SGD(1.0), named("w", 8.0)
    train(theirs, [w], [[np.ones((), "float32")]] * 2)
    ours = tf_optim.from_keras(theirs, use_ema=True)
    train(ours, [w], [[1.0]])
    ours.finalize_variable_values([w])
    assert float(w) == 5
    with pytest.raises(ValueError, match="gradient_accumulation_steps"):
        tf_optim.from_keras(theirs, gradient_accumulation_steps=2)


def test_a_half_finished_accumulation_under_a_fixed_loss_scale():
    assert_goes_on_like(keras.optimizers.SGD(0.5, gradient_accumulation_steps=2, loss_scale_factor=8.0))
