"""`state_dtype="int8"`: its format and size, and how it trains.

Saving is in test_state_conversion.py.
"""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    assert_close,
    assert_same,
    densified,
    make_gradients,
    make_variables,
    named,
    slices,
    slots,
    slow_except,
    sparse_gradients,
    train,
    values,
)
from problems import NAMES, length, make

import tf_optim

INT8 = {"state_dtype": "int8"}
KERNEL, TABLE = {"dense/kernel": (6, 64)}, {"table/embeddings": (6, 64)}


def decoded(codes, scales):
    """The format's formula, in float64."""
    q, s = codes.reshape(-1, 32).astype(float), scales.reshape(-1, 1)
    n = 2.0 ** (s.view(np.int32) & 7)
    top = (np.where(s > 0, 112, 252) + n / 4) // n * n - n / 4

    def f(level):
        fine = np.where(level < n, level / n, 2 ** (level // n - 1) * (1 + level % n / n))
        return np.where(level < 1, 2 ** (level - 1) / n, fine)

    values = np.where(s > 0, s * np.sign(q) * f(abs(q) - 14), -s * f(q + 126) * (q > -126))
    return (values / f(top)).reshape(codes.shape)


def distance_ratio(got, expected, start):
    return length([a - b for a, b in zip(got, expected, strict=True)]) / length(
        [a - b for a, b in zip(expected, start, strict=True)]
    )


def test_codes_and_scales_stand_for_the_values():
    optimizer, ((g,),) = tf_optim.Adam(**INT8), make_gradients(1, KERNEL)
    train(optimizer, make_variables(KERNEL), [[g]])
    m, m_scales, v, v_scales = values(slots(optimizer))
    largest = abs(g.reshape(6, 2, 32)).max(-1)
    assert (m.dtype, v.dtype, m_scales.dtype) == (np.int8, np.int8, np.float32)
    np.testing.assert_allclose(
        [m_scales, -v_scales], [0.1 * largest, 0.001 * largest**2], rtol=1e-5
    )
    for codes, scales, exact in ((m, m_scales, 0.1 * g), (v, v_scales, 0.001 * g**2)):
        assert (decoded(codes - 1.0, scales) < exact).all()
        assert (decoded(codes + 1.0, scales) > exact).all()


def test_the_next_step_reads_the_stored_values():
    optimizer, variables, steps = (
        tf_optim.Adam(0.1, **INT8),
        make_variables(KERNEL),
        make_gradients(2, KERNEL),
    )
    (w,), (g,) = train(optimizer, variables, steps[:1]), steps[1]
    stored = values(slots(optimizer))
    m, v = 0.9 * decoded(*stored[:2]) + 0.1 * g, 0.999 * decoded(*stored[2:]) + 0.001 * g**2
    expected = w - 0.1 * (1 - 0.999**2) ** 0.5 / (1 - 0.9**2) * m / (v**0.5 + 1e-7)
    assert_close(train(optimizer, variables, steps[1:]), [expected])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_weights_and_adamw_s_state_take_under_6_3_bytes_a_weight(dtype):
    shapes = [(1000, 50), (50, 4, 16), (4, 16), (3, 3, 16, 24), (24,), (200, 10), (10,), (333,)]
    variables, optimizer = (
        make_variables({f"w{i}": x for i, x in enumerate(shapes)}, dtype),
        tf_optim.AdamW(**INT8),
    )
    optimizer.build(variables)
    size = sum(np.asarray(x.numpy()).nbytes for x in (*variables, *optimizer.variables))
    assert size / sum(map(np.prod, shapes)) < 6.3
    assert sum(line["bytes"] for line in optimizer.plan()) == sum(
        x.numpy().nbytes for x in slots(optimizer)
    )


@pytest.mark.full
def test_a_slow_average_does_not_stall_and_a_run_repeats():
    """Half of each block's gradients fall tenfold.

    Rounded to nearest, their √v would stay almost 5 times too large.
    """
    first, later = np.ones((6, 64), "float32"), np.tile(np.float32([1, 0.1]), (6, 32))

    def run():
        optimizer, w = tf_optim.Adam(**INT8), named("w", 0 * first)
        train(optimizer, [w], [[first]] * 1000 + [[later]] * 3000, "graph")
        return values([w, *slots(optimizer)])

    expected = (1 - 0.999**1000) * 0.999**3000 + 0.01 * (1 - 0.999**3000)
    result = run()
    assert decoded(*result[3:])[:, 1::2].mean() == pytest.approx(expected, rel=0.05)
    assert_same(run(), result)


def test_tiny_gradients_beside_large_ones_take_no_huge_step():
    g = np.tile(np.logspace(0, -6, 32, dtype="float32"), (6, 2))
    steps = [[g * (-1) ** np.arange(64, dtype="float32")], *[[0 * g]] * 3]
    (w,) = train(tf_optim.Adam(0.1, epsilon=1e-12, **INT8), [named("w", 0 * g)], steps)
    # M may round up to the code 2 while √v rounds down to 1.
    assert abs(w).max() < 2 * 0.1 * len(steps)


def repeated(steps, optimizer, w, gradient):
    """Takes the steps in one compiled loop. `gradient` is given the step's number."""
    optimizer.build([w])

    @tf.function(jit_compile=True)
    def run():
        for step in tf.range(steps):
            optimizer.apply([gradient(step)], [w])

    run()
    return w.numpy()


FEATURES = {
    "one 1,000 times larger": [1e3] + [1] * 31,
    "one 10,000 times larger": [1e4] + [1] * 31,
    "all sizes": np.logspace(0, 4, 32),
}


@pytest.mark.full
@pytest.mark.parametrize("features", FEATURES)
@pytest.mark.parametrize(
    "name", slow_except(["Adam", "Adamax", "RMSprop", "Adagrad", "Lion"], "Adam")
)
def test_a_regression_on_unscaled_features_ends_as_with_float32_state(name, features):
    rng, sizes = np.random.default_rng(0), np.array(FEATURES[features])
    x = rng.normal(size=(64, 64, 32)) * sizes
    y = x @ (rng.normal(size=(32, 1)) / sizes[:, None])
    batches, targets = tf.constant(x, tf.float32), tf.constant(y, tf.float32)

    def final_loss(**options):
        w, rate = named("dense/kernel", np.zeros((32, 1))), 0.3 if name == "Adagrad" else 0.01
        optimizer = getattr(tf_optim, name)(
            keras.optimizers.schedules.CosineDecay(rate, 3000), **options
        )

        def gradient(step):
            batch = batches[step % 64]
            return tf.matmul(batch, batch @ w - targets[step % 64], transpose_a=True) / 32

        return np.mean((x @ repeated(3000, optimizer, w, gradient) - y) ** 2)

    assert np.mean(y**2) > 15
    assert final_loss(**INT8) < 2 * final_loss() + 1e-3


@pytest.mark.grid
@pytest.mark.parametrize("spike", [1e6, 1e9])
@pytest.mark.parametrize(
    "name",
    slow_except([x for x in NAMES if x not in ("Ftrl", "Soap")], "Adam", "Adagrad", "Lion"),
)
def test_the_neighbours_of_a_spike_move_as_with_float32_state(name, spike):
    usual = tf.constant(np.random.default_rng(0).uniform(0.5, 2, 32), tf.float32)
    spiked = tf.concat([[spike], usual[1:]], 0)

    def moved(**options):
        optimizer, w = make(name, 1e-3, **options), named("w", np.ones(32))
        return 1 - repeated(2000, optimizer, w, lambda step: tf.where(step == 10, spiked, usual))[
            1:
        ].astype(float)

    got, expected = moved(**INT8), moved()
    assert got.mean() == pytest.approx(expected.mean(), rel=0.1)
    assert distance_ratio([got], [expected], [0]) < 0.2
    assert name != "Adam" or expected == pytest.approx(2, rel=0.01)


def test_a_nan_does_not_spread_to_other_rows_when_the_state_is_loaded():
    optimizer, variables = tf_optim.LazyAdam(**INT8), make_variables(TABLE)
    g = make_gradients(1, TABLE)[0][0]
    g[0, :3] = np.nan, np.inf, -np.inf
    train(optimizer, variables, [[slices(range(6), g)]])
    before = values(slots(optimizer))
    optimizer.set_weights(optimizer.get_weights())
    assert_same(values(slots(optimizer)), before)


def test_a_square_that_overflows_leaves_its_block_finite():
    g = np.ones((6, 64), "float32")
    g[0, 0] = 1e25
    assert np.isfinite(train(tf_optim.Adam(**INT8), make_variables(KERNEL), [[g]] * 3)).all()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_narrow_compensation_still_adds_up_tiny_steps(dtype):
    """Each is a hundredth of bfloat16's spacing."""
    optimizer, w = tf_optim.SGD(4e-5, **INT8), named("w", np.ones((6, 64)), dtype)
    (got,) = train(optimizer, [w], [[tf.ones((6, 64), dtype)]] * 1000, "graph")
    (compensation,) = values(slots(optimizer))
    assert compensation.dtype.name == "bfloat16"
    assert_close([got.astype(float) + compensation.astype(float)], [0.96], 5e-4)


@pytest.mark.parametrize(
    "name", [x if x == "AdamW" else pytest.param(x, marks=pytest.mark.full) for x in NAMES]
)
def test_every_rule_stays_near_its_float32_run(name):
    if name == "Ftrl":
        with pytest.raises(ValueError, match="Ftrl cannot take `state_dtype='int8'`"):
            make(name, **INT8)
        return
    steps, start = make_gradients(20, KERNEL), values(make_variables(KERNEL))
    got, expected = (train(make(name, **x), make_variables(KERNEL), steps) for x in (INT8, {}))
    assert distance_ratio(got, expected, start) < (
        0.1 if name in ("Lion", "AddSign", "PowerSign") else 0.03
    )


@pytest.mark.parametrize(
    "name",
    [x if x == "Adamax" else pytest.param(x, marks=pytest.mark.full) for x in NAMES if x != "Ftrl"],
)
def test_no_rule_s_steps_grow_where_a_block_s_gradients_differ_in_size(name):
    """Adam's can double, as above.

    Lamb's norms then pass on to large weights what the small ones have lost.
    """
    shapes, rng = {"graded/kernel": (8, 64), "spiky/kernel": (8, 64)}, np.random.default_rng(0)
    sizes = np.tile([np.logspace(0, -4, 32), [1e4] + [1] * 31], 2)[:, None]
    steps = (rng.normal(size=(100, 2, 8, 64)) * sizes).astype("float32")

    def largest_steps(**options):
        optimizer, variables = (
            make(name, **options),
            [named(path, np.full(x, 0.01)) for path, x in shapes.items()],
        )
        step, path = (
            tf.function(lambda grads: optimizer.apply(grads, variables)),
            [values(variables)],
        )
        for grads in steps:
            step(tf.unstack(grads))
            path.append(values(variables))
        return abs(np.diff(path, axis=0)).max((0, 2, 3))

    assert max(largest_steps(**INT8) / largest_steps()) < 4


@pytest.mark.full
@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_soap_still_solves_an_ill_conditioned_problem(state_dtype):
    """Least squares with singular values from 1 to 0.001, on which Adam ends at 4e-5."""
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(256, 64)) * np.logspace(0, -3, 64)) @ np.linalg.qr(
        rng.normal(size=(64, 64))
    )[0]
    x, y = (tf.constant(each, tf.float32) for each in (x, x @ (0.1 * rng.normal(size=(64, 32)))))
    w = named("dense/kernel", np.zeros((64, 32)))
    optimizer = tf_optim.Soap(
        keras.optimizers.schedules.CosineDecay(0.01, 400), state_dtype=state_dtype
    )

    @tf.function
    def step():
        loss = tf.reduce_mean((x @ w - y) ** 2)
        optimizer.apply(tf.gradients(loss, [w.value]), [w])
        return loss

    assert [float(step()) for _ in range(400)][-1] < 1e-7


def test_centered_rmsprop_refuses():
    with pytest.raises(ValueError, match="Centered RMSprop"):
        tf_optim.RMSprop(centered=True, **INT8)


@pytest.mark.parametrize("mode", ["eager", pytest.param("xla", marks=pytest.mark.full)])
@pytest.mark.parametrize("jit_compile", [True, False])
def test_any_shape(mode, jit_compile):
    shapes = {
        f"w{i}": x
        for i, x in enumerate([(), (31,), (33,), (101,), (7, 5), (5, 70), (3, 3, 5, 7), (0, 40)])
    }
    steps, start = make_gradients(5, shapes), values(make_variables(shapes))
    expected = train(keras.optimizers.Adam(0.1), make_variables(shapes), steps)
    got = train(
        tf_optim.Adam(0.1, jit_compile=jit_compile, **INT8), make_variables(shapes), steps, mode
    )
    for each in list(zip(got, expected, start, strict=True))[:-1]:
        assert distance_ratio(*([x] for x in each)) < 0.03


def test_a_group_has_its_own_state_dtype():
    shapes = {"a/kernel": (6, 64), "b/kernel": (6, 64), "c/kernel": (6, 64)}
    groups = [{"params": "a/*", "state_dtype": "float32"}, {"params": "b/*", "optimizer": "Lion"}]
    steps, variables = make_gradients(3, shapes), make_variables(shapes)
    optimizer = tf_optim.Adam.from_config(tf_optim.Adam(0.1, groups=groups, **INT8).get_config())
    got = train(optimizer, variables, steps)
    assert [line["bytes"] for line in optimizer.plan()] == [384 * 8, 384 * 1.125, 384 * 2.25]
    assert_close(
        got[:1], train(keras.optimizers.Adam(0.1), make_variables(shapes), steps)[:1], 1e-4
    )
    with pytest.raises(ValueError, match="needs other state"):
        optimizer.state_dtype = "float32"


@pytest.mark.parametrize("options", [{}, {"lookahead_steps": 7}], ids=["by rows", "masked"])
@pytest.mark.filterwarnings("ignore:.*touches all its rows")
def test_lazy_rows_keep_their_codes(options):
    optimizer, variables = tf_optim.LazyAdam(0.1, **INT8, **options), make_variables(TABLE)
    g = np.ones((6, 64), "float32") + np.arange(64, dtype="float32")
    # These get the code 0, and their blocks would be encoded otherwise from then on.
    g[:, ::32] = -1e-9
    train(optimizer, variables, [[slices(range(6), g)]])
    before = values([*variables, *slots(optimizer)[:4]])
    train(optimizer, variables, sparse_gradients(3, width=64))
    after = values([*variables, *slots(optimizer)[:4]])
    assert_same([x[4:] for x in after], [x[4:] for x in before])
    assert not np.array_equal(after[0][:4], before[0][:4])


@pytest.mark.grid
@pytest.mark.parametrize("width", [1, 8, 64])
@pytest.mark.parametrize("options", [{}, {"catch_up": True}], ids=["exact", "catch_up"])
def test_sparse_gradients_follow_keras_s_dense_run(options, width):
    shapes = {"table/embeddings": (40, width)}
    steps = [
        [slices(g.indices * 3, g.values[:, :width])]
        for (g,) in sparse_gradients(20, rows=12, width=64)
    ]
    optimizer, variables = tf_optim.AdamW(0.01, 0.1, **INT8, **options), make_variables(shapes)
    start = values(variables)
    train(optimizer, variables, steps, "graph")
    optimizer.finalize_variable_values(variables)
    dense = [[densified(g, (40, width))] for (g,) in steps]
    expected = train(keras.optimizers.AdamW(0.01, 0.1), make_variables(shapes), dense)
    assert distance_ratio(values(variables), expected, start) < 0.03


@pytest.mark.full
@pytest.mark.parametrize(
    ("options", "sparse"),
    [
        ({"use_ema": True}, False),
        ({}, True),
        ({"lazy": True, "gradient_accumulation_steps": 2}, False),
    ],
    ids=["dense", "sparse", "accumulated"],
)
@pytest.mark.filterwarnings("ignore:.*touches all its rows")
def test_a_large_tensor_is_updated_in_chunks_with_the_same_result(options, sparse):
    """Nadam has a scalar slot, which must move once. 4,099 is prime, so the last chunk is short."""
    shapes = {"table/embeddings": (4099, 64)}
    steps = (
        [[slices(g.indices * 1366, g.values)] for (g,) in sparse_gradients(4, width=64)]
        if sparse
        else make_gradients(4, shapes)
    )
    results = []
    for jit_compile in (True, False):
        optimizer = tf_optim.Nadam(
            0.1, weight_decay=0.1, jit_compile=jit_compile, **INT8, **options
        )
        results.append(
            [*train(optimizer, make_variables(shapes), steps), *values(slots(optimizer))]
        )
    for got, expected in zip(*results, strict=True):
        # The compiler's last bit can move a rare value to the next code.
        assert np.mean(~np.isclose(got, expected, rtol=1e-5, atol=1e-6)) < 1e-3
