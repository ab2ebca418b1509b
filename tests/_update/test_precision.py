import numpy as np
import pytest
import tensorflow as tf
from helpers import MODES, assert_close, assert_same, named, slices, slots, train, values

import tf_optim

pytestmark = pytest.mark.core

SPACING = {"float16": 2**-11, "bfloat16": 2**-8}  # just below 1


def run(optimizer, dtype, start, gradient, steps=1, mode="eager"):
    return float(
        train(
            optimizer, [named("w", start, dtype)], [[tf.constant(gradient, dtype)]] * steps, mode
        )[0]
    )


@pytest.mark.parametrize("mode", MODES)
def test_half_precision_variables_get_float32_arithmetic(mode):
    assert run(tf_optim.Adam(0.01), "bfloat16", 0, 1, 20, mode) == pytest.approx(-0.2, abs=2**-11)
    assert run(tf_optim.Adam(0.01), "float16", 1, 1e-3, 1, mode) == pytest.approx(0.99, abs=2**-12)


@pytest.mark.parametrize("dtype", SPACING)
@pytest.mark.parametrize("sparse", [False, True])
def test_steps_below_the_spacing_add_up(dtype, sparse):
    gradient = slices([0], [1], dtype) if sparse else tf.ones(1, dtype)
    (w,) = train(tf_optim.SGD(1e-4), [named("w", [1], dtype)], [[gradient]] * 100, "graph")
    assert float(w[0]) == pytest.approx(0.99, abs=SPACING[dtype] / 2)


def test_an_assigned_weight_drops_its_compensation():
    optimizer, w, step = (
        tf_optim.SGD(0.25),
        named("w", 256, "bfloat16"),
        [[tf.ones((), "bfloat16")]],
    )
    train(optimizer, [w], step)
    w.assign(1.0)
    assert train(optimizer, [w], step) == [0.75]


@pytest.mark.parametrize("clip", ["clipnorm", "global_clipnorm"])
@pytest.mark.parametrize(
    ("dtype", "gradient"), [("float16", 300), ("float32", 1e30), ("float64", 1e200)]
)
def test_norms_do_not_overflow(dtype, gradient, clip):
    assert run(
        tf_optim.SGD(1, skip_nonfinite=True, **{clip: 1}), dtype, 3, gradient
    ) == pytest.approx(2, abs=1e-6)


def test_float64_stays_float64():
    assert run(tf_optim.SGD(0.1), "float64", 0, 1) == -0.1
    w, m, v = 1.0, 0.0, 0.0
    for t in range(1, 6):
        m, v = 0.9 * m + 0.1 * 0.3, 0.999 * v + 0.001 * 0.09
        w = w * (1 - 0.1 * 0.3) - 0.1 * (1 - 0.999**t) ** 0.5 / (1 - 0.9**t) * m / (v**0.5 + 1e-7)
    assert run(tf_optim.AdamW(0.1, 0.3, clipvalue=0.3), "float64", 1, 1, 5) == pytest.approx(
        w, abs=1e-13
    )


def test_one_optimizer_serves_mixed_types_under_one_norm():
    dtypes = ["float16", "bfloat16", "float32", "float64"]
    optimizer, variables = (
        tf_optim.SGD(1, 0.5, global_clipnorm=1),
        [named("w", 1, dtype) for dtype in dtypes],
    )
    assert train(optimizer, variables, [[tf.constant(3, dtype) for dtype in dtypes]]) == [0.5] * 4
    assert [v.dtype for v in optimizer.variables if "momentum" in v.name] == ["float32"] * 3 + [
        "float64"
    ]


def test_bfloat16_state_is_half_the_size_does_not_stall_and_repeats():
    def state(**options):
        optimizer, w = tf_optim.Adam(1e-3, **options), named("w", np.zeros((64, 32)))
        train(optimizer, [w], [[tf.ones((64, 32))]] * 1000, "graph")
        return optimizer.plan()[0]["bytes"], values([w, slots(optimizer)[-1]])

    (size, (w, v)), (_, again) = state(state_dtype="bfloat16"), state(state_dtype="bfloat16")
    assert size == 2 * 64 * 32 * 2
    assert_same([w, v], again)
    # Rounded to nearest, v would stop at 0.25, where 0.001·(1 - v) is under half the spacing.
    assert_close([v.astype(float).mean(), w.mean()], [1 - 0.999**1000, -1], 0.005)
    assert v.astype(float).std() > 0


@pytest.mark.grid
@pytest.mark.parametrize("mode", MODES)
def test_the_norm_of_a_large_gradient_holds_over_all_of_float32(mode):
    large, small = named("large", np.zeros((256, 256))), named("small", [0.0])
    for size in (1e-25, 3.0, 1e25):  # the squares of the outer two leave float32
        optimizer = tf_optim.SGD(1 / size, global_clipnorm=size, skip_nonfinite=True)
        grads = [np.full((256, 256), 3 * size, "float32"), np.float32([4 * 256 * size])]
        for variable in (large, small):
            variable.assign(np.zeros(variable.shape))
        got = train(optimizer, [large, small], [grads], mode)
        assert_close([256 * got[0], got[1]], [np.full((256, 256), -0.6), [-0.8]])
    grads[0][5, 5] = np.nan
    train(optimizer, [large, small], [grads], mode)
    assert int(optimizer.skipped_steps) == 1


@pytest.mark.parametrize("size", [1e-25, 3.0, 1e25])
def test_the_norms_in_a_rule_hold_for_a_large_tensor_of_any_magnitude(size):
    optimizer, w = (
        tf_optim.Lars(1.0, trust_coefficient=0.5, epsilon=0.0),
        tf.Variable(tf.fill((300, 300), size)),
    )
    optimizer.apply([tf.fill(w.shape, 2 * size)], [w])
    np.testing.assert_allclose(w, size / 2, rtol=1e-5)  # the step is half as long as the weights
