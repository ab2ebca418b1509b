"""Measures L-BFGS and BFGS: evaluations beside SciPy's, errors of physics-informed networks at
equal time, and the cost of an evaluation.
"""

from __future__ import annotations

import argparse
import functools
import importlib.util
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timing  # isort: skip  (first: it quiets TensorFlow)
import numpy as np
import scipy.optimize
import standard_problems
import tensorflow as tf

import tf_optim

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import physics_informed as example

HISTORY = 50
ADAM_RATES = (0.003, 0.01, 0.03, 0.1)


def evaluations() -> None:
    rows = []
    for name, problem in standard_problems.PROBLEMS.items():
        ours = (tf_optim.LBFGS(), tf_optim.BFGS(), tf_optim.BFGS(self_scaled=True))
        theirs = [standard_problems.with_scipy(problem, x).nfev for x in ("L-BFGS-B", "BFGS")]
        counts = [standard_problems.with_ours(problem, x).evaluations for x in ours]
        rows.append([name, *theirs, *counts])
    ratios = [
        statistics.median(row[ours] / row[theirs] for row in rows)
        for ours, theirs in ((3, 1), (4, 2), (5, 2))
    ]
    header = ["Problem", "SciPy's L-BFGS-B", "SciPy's BFGS", "LBFGS", "BFGS", "self-scaled"]
    timing.print_table("Evaluations.", header, [*rows, ["median ÷ SciPy's", None, None, *ratios]])


class Heat(example.Burgers):
    """u_t = 0.1·u_xx, from the same initial and boundary values."""

    count = 512

    def residual(self, x: tf.Tensor, t: tf.Tensor) -> tf.Tensor:
        _, u_t, _, u_xx = self.derivatives(x, t)
        return u_t - 0.1 * u_xx

    @staticmethod
    def exact(x: Any, t: Any) -> Any:
        return -np.sin(np.pi * x) * np.exp(-0.1 * np.pi**2 * t)


def as_a_function(problem: example.Burgers) -> tuple[Callable[[Any], Any], Any]:
    """Returns the compiled loss and gradient as a function of a vector, and the present vector."""
    variables = problem.variables
    sizes = [variable.shape.num_elements() for variable in variables]

    @tf.function(jit_compile=True)
    def evaluate(vector: tf.Tensor) -> Any:
        for variable, part in zip(variables, tf.split(vector, sizes), strict=True):
            variable.assign(tf.reshape(part, variable.shape))
        with tf.GradientTape() as tape:
            loss = problem.loss()
        return loss, tf.concat([tf.reshape(g, [-1]) for g in tape.gradient(loss, variables)], 0)

    start = np.concatenate([variable.numpy().ravel() for variable in variables])
    return lambda vector: [value.numpy() for value in evaluate(tf.constant(vector))], start


def with_scipy(function: Any, start: Any, callback: Any = None, **limits: int) -> Any:
    options = {"maxcor": HISTORY, "ftol": 0, "gtol": 0, "maxiter": 10**9, "maxfun": 10**9, **limits}
    return scipy.optimize.minimize(
        function, start, method="L-BFGS-B", jac=True, callback=callback, options=options
    )


def scipy_s_run(problem: example.Burgers, clock: example.Clock) -> None:
    def stop_in_time(_: Any) -> None:
        if clock.share() >= 1:
            raise StopIteration

    example.warm_up(problem)
    function, start = as_a_function(problem)
    function(with_scipy(function, start, stop_in_time).x)


def errors(problem_class: Any, seconds: float, seeds: int, names: list[str]) -> None:
    def error(method: Any, seed: int) -> float:
        problem = problem_class(seed)
        method(problem, example.Clock(problem, seconds))
        return float(problem.error())

    adams = {x: functools.partial(example.first_order, tf_optim.Adam, x) for x in ADAM_RATES}
    tuning = {rate: error(adam, 0) for rate, adam in adams.items()}
    rate = min(tuning, key=tuning.__getitem__)
    found = {f"Adam at {rate}": [tuning[rate], *(error(adams[rate], i) for i in range(1, seeds))]}
    methods = {"SciPy's L-BFGS": scipy_s_run, **{name: example.METHODS[name] for name in names}}
    for name, method in methods.items():
        found[name] = [error(method, seed) for seed in range(seeds)]
    rows = [[name, statistics.median(x), min(x), max(x)] for name, x in found.items()]
    title = f"{problem_class.__name__}: the relative error after {seconds:g} s."
    timing.print_table(title, ["Method", "Median", "Lowest", "Highest"], rows)


def histories(seeds: int) -> None:
    def error(history: int, seed: int) -> float:
        problem = Heat(seed)
        optimizer = tf_optim.LBFGS(history_size=history)
        optimizer.minimize(problem.loss, problem.variables, 2000, verbose=False, jit_compile=True)
        return float(problem.error())

    rows = []
    for history in (10, 25, 50, 100):
        rows.append([history, statistics.median(error(history, seed) for seed in range(seeds))])
    title = "Heat: the relative error of L-BFGS after 2,000 evaluations."
    timing.print_table(title, ["`history_size`", "Median"], rows)


def cost(count: int = 1500) -> None:
    """Times evaluations of the heat equation's loss, which is cheap, after the first 100."""

    def timed(run: Callable[[Callable[[], None]], None]) -> float:
        moments: list[float] = []
        run(lambda: moments.append(time.perf_counter()))
        return 1000 * (moments[-1] - moments[100]) / (len(moments) - 101)

    def noting(note: Callable[[], None]) -> tuple[Any, Any]:
        function, start = as_a_function(Heat(0))

        def noted(vector: Any) -> Any:
            note()
            return function(vector)

        return noted, start

    def torch_s(note: Callable[[], None]) -> None:
        import torch  # noqa: PLC0415

        function, start = noting(note)
        x = torch.tensor(start, requires_grad=True)

        def closure() -> Any:
            loss, gradient = function(x.detach().numpy())
            x.grad = torch.tensor(gradient)
            return loss

        torch.optim.LBFGS([x], 1, count, count, 0, 0, HISTORY, "strong_wolfe").step(closure)

    def ours(evaluations: int) -> float:
        problem = Heat(0)
        optimizer = tf_optim.LBFGS(gradient_tolerance=0, loss_tolerance=0)
        arguments = (problem.loss, problem.variables, evaluations)
        run = functools.partial(optimizer.minimize, *arguments, verbose=False, jit_compile=True)
        return timing.seconds(run)

    ours(10)
    times = {"ours": 1000 * (ours(100 + 2 * count) - ours(100)) / (2 * count)}
    times["SciPy"] = timed(lambda note: with_scipy(*noting(note), maxfun=count))
    if importlib.util.find_spec("torch"):
        times["torch"] = timed(torch_s)
    rows = [[name, ms, ms / times["ours"]] for name, ms in times.items()]
    timing.print_table("An evaluation of L-BFGS.", ["Library", "ms", "÷ ours"], rows)


def one_size(weights: int, history: int) -> list[Any]:
    x = tf.Variable(tf.ones([weights]))
    scales = tf.constant(np.geomspace(1, 1e4, weights), tf.float32)
    moments = []
    before = timing.resident_bytes()
    timing.forget_peak()
    tf_optim.LBFGS(history_size=history).minimize(
        lambda: tf.reduce_mean(scales * x**2),
        x,
        history + 20,
        callback=lambda _: moments.append(time.perf_counter()),
        verbose=False,
    )
    megabytes = (timing.resident_bytes(peak=True) - before) / 1e6
    return [f"{weights:,}", history, 1000 * float(np.median(np.diff(moments))), megabytes]


def size() -> None:
    cases = [(10**6, 25), (10**6, 50), (10**6, 100), (2 * 10**6, 50)]
    rows = [timing.in_new_process(one_size, *case) for case in cases]
    header = ["Weights", "History", "An iteration, ms", "Peak memory, MB"]
    timing.print_table("L-BFGS in float32.", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = {
        "evaluations": evaluations,
        "burgers": lambda: errors(example.Burgers, 60, arguments.seeds, arguments.methods),
        "heat": lambda: errors(Heat, 10, arguments.seeds, arguments.methods),
        "histories": lambda: histories(arguments.seeds),
        "cost": cost,
        "size": size,
    }
    methods = [name for name in example.METHODS if name != "Adam"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    timing.print_machine()
    for part in arguments.parts:
        parts[part]()


if __name__ == "__main__":
    main()
