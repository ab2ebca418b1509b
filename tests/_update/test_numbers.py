"""Numbers that leave float32's range or precision, and sums over variables of which some are
missing.
"""

import copy

import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    assert_close,
    assert_same,
    make_gradients,
    make_variables,
    named,
    slices,
    train,
    values,
)

import tf_optim
from tf_optim._runtime import sparse
from tf_optim._utils.mode import Mode

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("ignore:Gradients do not exist")]
SIZES = {"large/kernel": (40, 5), "small/bias": (3,)}


def prodigy_d(targets, absent, steps, beta_2=0.999, d=1e-6):
    """The paper's algorithm on ½‖w - target‖². An absent variable's s decays, and nothing else of
    it moves.
    """
    w, m, v, s = ([np.zeros(x.shape) for x in targets] for _ in range(4))
    r, beta_3 = 0, np.sqrt(beta_2)
    for t in range(1, steps + 1):
        k, r, s = d * np.sqrt(1 - beta_2**t) / (1 - 0.9**t), beta_3 * r, [beta_3 * x for x in s]
        present = [i for i in range(len(w)) if i or not absent(t)]
        for i in present:
            g = w[i] - targets[i]
            r, s[i] = r + d * k * np.sum(g * -w[i]), s[i] + d * k * g
            m[i], v[i] = 0.9 * m[i] + 0.1 * d * g, beta_2 * v[i] + (1 - beta_2) * (d * g) ** 2
        d = max(d, r / sum(np.abs(x).sum() for x in s))
        for i in present:
            w[i] = w[i] - k * m[i] / (np.sqrt(v[i]) + d * 1e-8)
    return d


def run_prodigy(
    optimizer, steps, absent=lambda t: False, frozen=False, reload_at=None, dtype="float64"
):
    targets = values(make_variables(SIZES, dtype))
    variables = [named(path, np.zeros(shape), dtype) for path, shape in SIZES.items()]
    for t in range(1, steps + 1):
        optimizer = copy.deepcopy(optimizer) if t == reload_at else optimizer
        grads = [w.numpy() - x for w, x in zip(variables, targets, strict=True)]
        if frozen and absent(t):
            optimizer.apply(grads[1:], variables[1:])
        else:
            optimizer.apply([None if absent(t) else grads[0], grads[1]], variables)
    return float(optimizer.d), targets


@pytest.mark.grid
@pytest.mark.parametrize(
    "absent", [lambda t: t % 10 == 0, lambda t: 12 < t < 40], ids=["every_tenth", "a_stretch"]
)
@pytest.mark.parametrize("frozen", [False, True])
def test_prodigy_keeps_a_variable_without_a_gradient_in_both_of_its_sums(absent, frozen):
    d, targets = run_prodigy(tf_optim.Prodigy(beta_2=0.9), 60, absent, frozen, reload_at=20)
    assert d == pytest.approx(prodigy_d(targets, absent, 60, 0.9), rel=1e-6)
    assert 0.01 < d < 3


@pytest.mark.grid
@pytest.mark.parametrize("group", [{"lr_scale": 0}, {"lr": 0}, {"lr_scale": 1e-9}])
def test_prodigy_s_safeguard_ignores_a_group_that_does_not_move(group):
    held = tf_optim.Prodigy(safeguard_warmup=True, groups=[{"params": "large", **group}])
    alone = run_prodigy(tf_optim.Prodigy(safeguard_warmup=True), 100, lambda t: True, frozen=True)[
        0
    ]
    assert run_prodigy(held, 100)[0] == pytest.approx(alone, rel=1e-4)
    assert alone > 0.01


def skip_ahead(optimizer, w, steps):
    """The state after one step with a zero gradient, passed off as that after `steps` of them."""
    optimizer.apply([tf.zeros_like(w)], [w])
    optimizer.iterations.assign(steps)


def repeat(optimizer, w, steps, before=lambda: None):
    @tf.function(jit_compile=True)
    def run():
        for _ in tf.range(steps):
            before()
            optimizer.apply([tf.zeros_like(w)], [w])

    run()
    optimizer.finalize_variable_values([w])
    return w.numpy()


def test_swa_follows_a_slow_drift_over_300_000_steps():
    optimizer, w = tf_optim.SGD(swa_start=0), tf.Variable([8.0, -8.0])

    def drift():
        w.assign(
            (8 + 0.08 * tf.cast(optimizer.iterations, tf.float32) / 300_000)
            * tf.constant([1.0, -1.0])
        )

    np.testing.assert_allclose(repeat(optimizer, w, 300_000, drift), [8.04, -8.04], atol=5e-5)


@pytest.mark.parametrize(
    "options",
    [{"use_ema": True, "ema_momentum": 1 - 1e-5}, {"lookahead_steps": 1, "lookahead_alpha": 1e-5}],
)
def test_other_running_means_of_weights_do_not_stall(options):
    optimizer, w = tf_optim.SGD(**options), tf.Variable([8.0, -8.0])
    skip_ahead(optimizer, w, 1)
    got = repeat(optimizer, w, 50_000, lambda: w.assign([8.02, -8.02]))
    np.testing.assert_allclose(np.abs(got), 8.02 - 0.02 * np.exp(-0.5), atol=2e-5)


def test_the_schedule_free_average_does_not_stall():
    optimizer, w = tf_optim.ScheduleFreeAdamW(0.1), tf.Variable([8.0, 8.0], name="w")
    skip_ahead(optimizer, w, 100_000)
    state = {variable.name: variable for variable in optimizer.variables}
    state["w_worth"].assign(1e5)
    # Z is 8.018 and x 7.998; z's share of x then grows to a third.
    state["w_lead"].assign([0.018, 0.018])
    np.testing.assert_allclose(repeat(optimizer, w, 50_000), 7.998 + 0.02 / 3, atol=5e-5)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(x, marks=() if x in ("Adafactor", "Ftrl", "Adam") else pytest.mark.full)
        for x in tf_optim.list_optimizers()
    ],
)
def test_a_gradient_whose_square_overflows_is_skipped(name):
    optimizer, variables, (good, huge) = (
        getattr(tf_optim, name)(skip_nonfinite=True),
        make_variables(),
        make_gradients(2),
    )
    before = train(optimizer, variables, [good])
    huge[0][0, 0] = 1e21
    assert_same(train(optimizer, variables, [huge]), before)
    assert (int(optimizer.skipped_steps), int(optimizer.iterations)) == (1, 1)
    huge[0][0, 0] = 1e18  # the largest that is not
    train(optimizer, variables, [huge])
    assert int(optimizer.skipped_steps) == 1
    assert all(np.isfinite(x).all() for x in values([*variables, *optimizer.variables]))


@pytest.mark.parametrize(
    ("options", "dtype", "gradient", "skipped"),
    [
        ({"global_clipnorm": 1}, "float32", 1e21, 0),
        ({"clipvalue": 1}, "float32", 1e21, 0),
        ({"loss_scale_factor": 1e6}, "float32", 1e21, 0),
        ({"global_clipnorm": 1e30}, "float32", 1e25, 2),
        ({"clipnorm": 1e30}, "float32", 1e25, 2),
        ({"clipvalue": 1e30}, "float32", 1e25, 2),
        ({"clipvalue": 1e30}, "float64", 1e25, 0),
        ({"clipnorm": 1e30, "gradient_accumulation_steps": 2}, "float32", 1e25, 2),
        ({}, "float64", 1e21, 0),
        ({}, "float64", 1e160, 2),
        ({"gradient_accumulation_steps": 2}, "float32", 1e21, 2),
        ({"gradient_accumulation_steps": 2, "clipnorm": 1}, "float32", 1e21, 0),
        ({"gradient_accumulation_steps": 2, "clipnorm": 1}, "float32", 3e38, 2),
    ],
)
def test_only_what_would_overflow_is_skipped(options, dtype, gradient, skipped):
    optimizer, w = tf_optim.Adam(0.1, skip_nonfinite=True, **options), named("w", 0.0, dtype)
    train(optimizer, [w], [[np.array(gradient, dtype)]] * 2)
    assert int(optimizer.skipped_steps) == skipped
    assert w.numpy() == 0 if skipped else -0.21 < w.numpy() < -0.09


@pytest.mark.parametrize("clip", ["clipnorm", "adaptive_clip"])
def test_a_clip_limit_that_is_raised_in_a_traced_step_stops_protecting_it(clip):
    groups = [{"params": "b", "optimizer": "Adamax"}]
    optimizer = tf_optim.Adam(0.1, skip_nonfinite=True, groups=groups, **{clip: 1.0})
    variables = [named(f"{layer}/kernel", [[1.0]]) for layer in "abc"]
    step = tf.function(lambda g: optimizer.apply([tf.ones((1, 1)), tf.ones((1, 1)), g], variables))
    step(tf.constant([[1e25]]))
    assert int(optimizer.skipped_steps) == 0
    setattr(optimizer, clip, 1e30)
    step(tf.constant([[1e25]]))
    assert int(optimizer.skipped_steps) == 1
    step(tf.constant([[1.0]]))
    assert_close(variables, [[[0.8]]] * 3, 1e-3)


@pytest.mark.parametrize(
    "mode", [Mode("xla"), Mode("xla", in_callers_xla=True)], ids=["plain", "xla"]
)
def test_row_ids_beyond_32_bits_stay_apart(mode):
    """A table that large takes 17 GB, so this stops short of the table."""
    rows = sparse.merge(
        slices([2**32 + 7, 7, 2**32 + 7], [1, 10, 100]), (2**32 + 8,), tf.float32, mode
    )
    listed = dict(zip(rows.ids.numpy().tolist(), rows.values.numpy().tolist(), strict=True))
    assert listed.pop(sparse.NO_ROW, 0) == 0
    assert listed == {2**32 + 7: 101, 7: 10}
