"""`minimize`. Expected values come from SciPy, from closed forms, and from reference updates."""

import importlib
import json
import pickle

import numpy as np
import pytest
import scipy.optimize
import tensorflow as tf
from helpers import ROOT, TESTS, assert_close, assert_same, slow_except

import tf_optim
from tf_optim.quasi_newton.curvature import LastPairs, Matrix, Pair, dot

METHODS = {
    "L-BFGS-B": tf_optim.LBFGS,
    "BFGS": tf_optim.BFGS,
    "self-scaled": lambda: tf_optim.BFGS(self_scaled=True),
}


def rosenbrock(dtype="float64"):
    x = tf.Variable([-1.2, 1.0, 0.5], dtype=dtype)
    return x, lambda: tf.reduce_sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def minimize(optimizer, loss, x, *args, **options):
    return optimizer.minimize(loss, [x], *args, verbose=False, **options)


@pytest.mark.full
@pytest.mark.parametrize("method", slow_except(METHODS, "L-BFGS-B"))
def test_the_standard_problems_beside_scipy(method, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    problems = importlib.import_module("standard_problems")
    ratios = []
    for name, problem in problems.PROBLEMS.items():
        theirs = problems.with_scipy(problem, method.replace("self-scaled", "BFGS"))
        ours = problems.with_ours(problem, METHODS[method]())
        assert ours.converged, name
        assert ours.loss <= theirs.fun + 1e-9, name
        ratios.append(ours.evaluations / theirs.nfev)
    assert np.median(ratios) <= 1.2


def slots_of(curvature, size):
    specs = curvature.slots(size, tf.float64)
    return {name: tf.Variable(tf.zeros(*spec)) for name, spec in specs.items()}


def recorded_pairs():
    updates = json.loads((TESTS / "data/self_scaled_broyden.json").read_text())["updates"]
    for number, update in enumerate(updates):
        s, before, g = (tf.constant(update[name], tf.float64) for name in ("s", "before", "after"))
        ys = dot(g - before, s)
        b = -update["step"] * dot(s, before) / ys
        yield Pair(s, g - before, ys, b, tf.constant(number)), g, np.array(update["matrix"])


def test_the_self_scaled_update_is_the_reference_s_step_by_step():
    slots = slots_of(Matrix(True), 4)
    for pair, g, expected in recorded_pairs():
        product = Matrix(True).updated_times(slots, pair, g)
        assert_close([slots["inverse_hessian"], product], [expected, expected @ g.numpy()], 1e-10)


def test_the_last_pairs_give_scipy_s_product_also_after_the_ring_is_full():
    curvature = LastPairs(3)
    slots = slots_of(curvature, 4)
    pairs = []
    for pair, g, _ in recorded_pairs():
        pairs = [*pairs[-2:], pair]
        scale = float(pair.ys / dot(pair.y, pair.y))  # SciPy's operator starts from the identity
        steps, changes = np.array([x.s for x in pairs]), np.array([x.y for x in pairs])
        expected = scale * scipy.optimize.LbfgsInvHessProduct(steps / scale, changes).dot(g.numpy())
        products = [
            curvature.updated_times(slots, pair, g),
            curvature.times(slots, pair.number + 1, g),
        ]
        assert_close(products, [expected, expected], 1e-10)


@pytest.mark.core
@pytest.mark.grid
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("method", METHODS)
def test_it_converges_counts_and_leaves_the_best_point(method, dtype):
    x, loss = rosenbrock(dtype)
    calls, lowest = tf.Variable(0), tf.Variable(np.inf, dtype=dtype)

    def counted():
        calls.assign_add(1)
        lowest.assign(tf.minimum(lowest, loss()))
        return loss()

    optimizer = METHODS[method]()
    result = minimize(optimizer, counted, x, 7)
    assert (result.evaluations, int(calls), result.converged) == (7, 7, False)
    assert "max_evaluations" in result.message
    assert result.loss == float(lowest) == pytest.approx(float(loss()))
    assert minimize(optimizer, counted, x).converged
    assert_close([x], [np.ones(3)], 1e-4)


@pytest.mark.grid
@pytest.mark.parametrize("method", METHODS)
def test_xla_takes_the_same_steps(method):
    def run(jit_compile):
        x, loss = rosenbrock("float64")
        optimizer = METHODS[method]()
        result = minimize(optimizer, loss, x, 20, jit_compile=jit_compile)
        halfway = x.numpy()
        assert minimize(optimizer, loss, x, jit_compile=jit_compile).converged
        assert_close([x], [np.ones(3)], 1e-4)
        return [halfway, result.iterations]

    assert_close(run(True), run(False), 1e-8)


@pytest.mark.grid
@pytest.mark.parametrize("method", METHODS)
def test_a_second_call_goes_on_where_the_first_has_stopped(method):
    """It spends one evaluation to see that the loss is the same."""
    (x, loss), (y, same_loss) = rosenbrock(), rosenbrock()
    minimize(METHODS[method](), loss, x, 24)
    optimizer = METHODS[method]()
    minimize(optimizer, same_loss, y, 12)
    minimize(pickle.loads(pickle.dumps(optimizer)), same_loss, y, 13)
    assert_same([y], [x])


@pytest.mark.full
def test_a_new_run_at_a_minimum_has_converged():
    rng = np.random.default_rng(0)
    matrix = 30 * rng.normal(size=(50, 4)).astype("float32")
    targets = matrix[:, :1] + rng.normal(size=(50, 1)).astype("float32")
    solution = np.linalg.lstsq(matrix, targets, rcond=None)[0]
    x = tf.Variable(solution)
    result = minimize(tf_optim.LBFGS(), lambda: tf.reduce_mean((matrix @ x - targets) ** 2), x)
    assert result.converged
    assert_close([x], [solution], 1e-4)


def test_one_evaluation_is_too_few_for_a_step():
    x, loss = rosenbrock()
    with pytest.raises(ValueError, match="max_evaluations"):
        minimize(tf_optim.LBFGS(), loss, x, 1)


def test_a_new_loss_keeps_the_curvature():
    x, target = tf.Variable(np.zeros(8)), tf.Variable(np.ones(8))
    scales = np.geomspace(1, 1e3, 8)

    def loss():
        return tf.reduce_sum(scales * (x - target) ** 2)

    def move_once(result):
        if result.loss < 1e-6 and float(target[0]) == 2:
            target.assign_add(np.ones(8))
            optimizer.restart()

    optimizer = tf_optim.BFGS()
    first = minimize(optimizer, loss, x)
    target.assign(np.full(8, 2.0))
    assert minimize(optimizer, loss, x, callback=move_once).evaluations < first.evaluations
    assert_close([x], [np.full(8, 3.0)])


@pytest.mark.grid
@pytest.mark.parametrize("method", METHODS)
def test_a_step_too_short_for_float32_to_show_is_no_convergence(method):
    t = np.linspace(0, 10, 40, dtype="float32")
    measured = 2.5 * np.exp(-0.3 * t)
    x = tf.Variable([1.0, 1.5])
    minimize(METHODS[method](), lambda: tf.reduce_sum((x[0] * tf.exp(x[1] * t) - measured) ** 2), x)
    assert_close([x], [[2.5, -0.3]], 1e-4)

    large = tf.Variable([1e8])
    minimize(METHODS[method](), lambda: tf.reduce_sum((large / 1e8 - 3) ** 2), large)
    assert_close([large / 1e8], [[3]], 1e-4)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_callback_may_replace_points_that_are_no_variable(jit_compile):
    x = tf.Variable(np.zeros(4))
    targets = [np.ones(4)]
    optimizer = tf_optim.LBFGS()

    def loss():
        return tf.reduce_sum(np.arange(1, 5) * (x - targets[0]) ** 2)

    def resample(result):
        if result.iterations == 3:
            targets[0] = np.full(4, 5.0)
            optimizer.restart()

    minimize(optimizer, loss, x, callback=resample, jit_compile=jit_compile)
    assert_close([x], [np.full(4, 5.0)], 1e-6)


def test_a_callback_may_add_a_term_that_is_zero_at_the_present_point():
    x = tf.Variable(np.zeros(4))
    curvatures = np.array([1.0, 4, 9, 30])
    anchors = []
    optimizer = tf_optim.LBFGS()

    def loss():
        distances = sum(10 * (x - anchor) ** 2 for anchor in anchors)
        return tf.reduce_sum(curvatures * (x - 1) ** 2 + distances)

    def anchor(result):
        if result.iterations == 2:
            anchors.append(x.numpy())
            optimizer.restart()

    minimize(optimizer, loss, x, callback=anchor)
    assert_close([x], [(curvatures + 10 * anchors[0]) / (curvatures + 10)])


@pytest.mark.parametrize("limit", [3, 4])
def test_a_run_that_ends_right_after_a_restart_reports_the_new_loss(limit):
    x = tf.Variable(np.zeros(4))
    curvatures = np.array([1.0, 4, 9, 30])
    targets = [1.0]
    optimizer = tf_optim.LBFGS()

    def move_the_target(result):
        if result.iterations == 2:
            targets[0] = 5.0
            optimizer.restart()

    def loss():
        return tf.reduce_sum(curvatures * (x - targets[0]) ** 2)

    result = minimize(optimizer, loss, x, limit, callback=move_the_target)
    expected = np.sum(curvatures * (x.numpy() - 5) ** 2)
    assert_close([result.loss, optimizer.result.loss], [expected, expected])


@pytest.mark.parametrize("limit", [6, 7])
def test_restarts_stay_within_the_evaluations(limit):
    x, loss = rosenbrock()
    optimizer = tf_optim.LBFGS()
    result = minimize(optimizer, loss, x, limit, callback=lambda _: optimizer.restart())
    assert result.evaluations == limit


def test_it_steps_back_from_nan():
    x = tf.Variable(0.3, dtype="float64")
    result = minimize(tf_optim.LBFGS(), lambda: 50 * x - tf.math.log(x), x)
    assert result.converged
    assert float(x) == pytest.approx(0.02)


def test_a_loss_that_cannot_be_traced_a_callback_and_the_progress_bar(capsys):
    x, loss = rosenbrock()
    seen = []

    def noted():
        seen.append(x.numpy())
        return loss()

    with pytest.warns(UserWarning, match="cannot be traced"):
        result = tf_optim.LBFGS().minimize(noted, x, callback=lambda now: now.iterations == 4)
    assert (result.iterations, result.evaluations) == (4, len(seen))
    assert "callback" in result.message
    assert "loss" in capsys.readouterr().out


@pytest.mark.grid
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda loss: loss + tf.random.normal([], dtype="float64"), "Dropout"),
        (lambda loss: loss * np.nan, "NaN or infinite"),
    ],
)
def test_a_loss_that_cannot_be_minimized_is_named(change, message):
    x, loss = rosenbrock()
    start = x.numpy()
    with pytest.warns(UserWarning, match=message):
        assert not minimize(tf_optim.LBFGS(), lambda: change(loss()), x).converged
    assert_same([x], [start])


def test_a_wrong_gradient_is_no_convergence():
    x = tf.Variable([1.0, 2.0], dtype="float64")
    result = minimize(tf_optim.LBFGS(), lambda: tf.reduce_sum(tf.stop_gradient(2 * x) - x), x)
    assert not result.converged
    assert "gradient may not be that of the loss" in result.message


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tf_optim.LBFGS(0.1), ValueError, "line search chooses"),
        (lambda: tf_optim.LBFGS(use_ema=True), ValueError, "takes no `use_ema`"),
        (lambda: tf_optim.BFGS(weight_decay=0.1), ValueError, "penalty"),
        (lambda: tf_optim.LBFGS(histroy_size=3), ValueError, "history_size"),
        (lambda: setattr(tf_optim.BFGS(), "learning_rate", 0.1), ValueError, "line search"),
        (
            lambda: tf_optim.BFGS().build([tf.Variable(np.ones(10**5))]),
            ValueError,
            "80.0 GB.*LBFGS",
        ),
        (lambda: tf_optim.BFGS().build([tf.Variable(1, dtype="float16")]), TypeError, "float32"),
        (lambda: tf_optim.BFGS().apply([1.0], [tf.Variable(1.0)]), RuntimeError, "minimize"),
        (
            lambda: minimize(tf_optim.BFGS(), lambda: 1.0, tf.Variable(1.0)),
            ValueError,
            "no gradient",
        ),
        (lambda: minimize(tf_optim.BFGS(), 1.0, tf.Variable(1.0)), TypeError, "must be a function"),
        (lambda: tf_optim.create_optimizer([], "lbfgs"), ValueError, "tf_optim.LBFGS"),
    ],
)
def test_what_makes_no_sense_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
