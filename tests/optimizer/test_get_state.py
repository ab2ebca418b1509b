import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    TABLE,
    assert_close,
    compiled,
    densified,
    fit,
    make_gradients,
    make_variables,
    small_model,
    sparse_gradients,
    train,
)

import tf_optim

WIDE = {"dense/kernel": (8, 64)}


def moments(gradients):
    m = v = 0.0
    for g in gradients:
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    return {"momentum": m, "velocity": v}


@pytest.mark.parametrize(
    ("state_dtype", "error"), [(None, 1e-6), ("bfloat16", 2**-7), ("int8", 2**-5)]
)
def test_slots_come_in_full_precision(state_dtype, error):
    """The error is that of one rounding, as a share of the largest value."""
    optimizer, (w,), steps = (
        tf_optim.Adam(state_dtype=state_dtype),
        make_variables(WIDE),
        make_gradients(1, WIDE),
    )
    train(optimizer, [w], steps)
    got, expected = optimizer.get_state(w), moments(steps[0])
    assert list(got) == list(expected)
    for name, value in got.items():
        assert (type(value), value.dtype) == (np.ndarray, np.float32)
        np.testing.assert_allclose(value, expected[name], atol=error * abs(expected[name]).max())


def test_rows_that_are_behind_are_shown_up_to_date_and_the_run_does_not_change():
    steps, results = sparse_gradients(9), []
    for looks in (True, False):
        optimizer, (table,) = tf_optim.Adam(0.1, catch_up=True), make_variables(TABLE)
        train(optimizer, [table], steps[:6])
        if looks:
            got, expected = (
                optimizer.get_state(table),
                moments([densified(g) for (g,) in steps[:6]]),
            )
            assert list(got) == list(expected)
            assert_close(got.values(), expected.values(), 1e-6)
            got["momentum"][:] = 0
        results.append(train(optimizer, [table], steps[6:])[0])
    np.testing.assert_array_equal(*results)


def test_averages_and_accumulated_gradients_through_a_loss_scale():
    inner = tf_optim.SGD(1.0, use_ema=True, gradient_accumulation_steps=2)
    optimizer, variables, steps = (
        tf_optim.LossScaleOptimizer(inner, 1.0),
        make_variables(),
        make_gradients(3),
    )
    weights = train(optimizer, variables, steps)
    got = optimizer.get_state(variables[0].value)
    assert_close([got["average"], got["gradient_accumulator"]], [weights[0], steps[2][0]])


def test_state_that_was_loaded_before_build():
    model = small_model()
    fit(compiled(model, tf_optim.create_optimizer(model, "adam")))
    loaded, w = tf_optim.create_optimizer(model, "adam"), model.trainable_variables[2]
    loaded.set_weights(model.optimizer.get_weights())
    assert_close(loaded.get_state(w).values(), model.optimizer.get_state(w).values(), 0)


def test_what_has_no_state_is_refused():
    optimizer, (w, b) = tf_optim.Adam(), make_variables()
    optimizer.build([w])
    with pytest.raises(ValueError, match="no state for dense/bias"):
        optimizer.get_state(b)
    with pytest.raises(TypeError, match="one variable"):
        optimizer.get_state([w])
    with pytest.raises(ValueError, match=r"inside a `tf\.function`"):
        tf.function(lambda: optimizer.get_state(w))()
