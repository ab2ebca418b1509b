import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    TABLE,
    assert_close,
    assert_same,
    compiled,
    densified,
    fit,
    make_gradients,
    make_variables,
    small_model,
    sparse_gradients,
    train,
    values,
)
from problems import NAMES, make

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


@pytest.mark.grid
@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
@pytest.mark.parametrize("name", sorted(set(NAMES) - {"Prodigy"}))  # whose scalars are no slots
def test_another_optimizer_goes_on_from_the_state_that_it_is_given(name, state_dtype):
    options = {} if name == "Ftrl" else {"state_dtype": state_dtype}  # it takes none
    first, second = (make(name, **options) for _ in range(2))
    steps = make_gradients(5, WIDE)
    (w,), (twin,) = make_variables(WIDE), make_variables(WIDE)
    train(first, [w], steps[:3])
    twin.assign(w)
    second.build([twin])
    second.set_state(twin, first.get_state(w))
    second.iterations.assign(3)
    assert_same(train(second, [twin], steps[3:]), train(first, [w], steps[3:]))


@pytest.mark.parametrize(("state_dtype", "error"), [(None, 0), ("int8", 2**-5)])
def test_the_other_slots_stay(state_dtype, error):
    optimizer, (w,) = tf_optim.Adam(state_dtype=state_dtype), make_variables(WIDE)
    train(optimizer, [w], make_gradients(2, WIDE))
    velocity = optimizer.get_state(w)["velocity"]
    momentum = np.linspace(-1, 1, 512, dtype="float32").reshape(8, 64)
    optimizer.set_state(w, {"momentum": momentum.tolist()})
    assert np.abs(optimizer.get_state(w)["momentum"] - momentum).max() <= error
    assert_same([optimizer.get_state(w)["velocity"]], [velocity])


@pytest.mark.parametrize(
    "options", [{}, {"use_ema": True}, {"gradient_accumulation_steps": 5}], ids="-".join
)
def test_state_that_is_set_counts_from_now_though_rows_lag(options):
    ends = []
    steps = sparse_gradients(12)
    for catch_up in (True, False):
        optimizer = tf_optim.AdamW(0.05, 0.1, catch_up=catch_up, **options)
        (table,) = make_variables(TABLE)
        train(optimizer, [table], steps[:7])
        names = optimizer.get_state(table).keys() & {"momentum", "average", "gradient_accumulator"}
        optimizer.set_state(table, dict.fromkeys(names, np.full((6, 3), 1e-6)))
        train(optimizer, [table], steps[7:])
        optimizer.finalize_variable_values([table])
        ends += values([table])
    assert_close(ends[:1], ends[1:])


def test_state_can_be_set_before_the_first_fit():
    model = compiled(small_model(), tf_optim.SGD(0.0, use_ema=True, ema_momentum=0.5))
    bias = model.trainable_variables[-1]
    start = bias.numpy()
    model.optimizer.set_state(bias, {"average": start + 16})
    fit(model)  # four steps
    assert_close([bias], [start + 1])


@pytest.mark.parametrize(
    ("slots", "error", "message"),
    [
        ({"momentun": 0}, ValueError, "slot of dense/kernel: 'momentun'. Did you mean 'momentum'"),
        ({"velocity": np.ones(64)}, ValueError, r"has shape \(8, 64\); got \(64,\)"),
        ({"velocity": -np.ones((8, 64))}, ValueError, "'velocity' .* has a negative value"),
        ({"velocity": np.full((8, 64), 1e300)}, ValueError, "'velocity' .* is not finite"),
        ({"velocity": "ones"}, TypeError, "array of real numbers"),
    ],
)
def test_state_that_does_not_fit_changes_nothing(slots, error, message):
    optimizer, (w,) = tf_optim.Adam(), make_variables(WIDE)
    optimizer.build([w])
    with pytest.raises(error, match=message):
        optimizer.set_state(w, {"momentum": np.ones((8, 64)), **slots})
    assert not optimizer.get_state(w)["momentum"].any()
