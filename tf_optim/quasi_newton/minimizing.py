"""`minimize`: drives a solver with a function, in a loop that TensorFlow runs."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_optim.quasi_newton.randomness import may_be_random
from tf_optim.quasi_newton.result import CONVERGED, ERRORS, FIRST_STOP, MESSAGES, Phase, Result
from tf_optim.quasi_newton.solver import Progress, Solver
from tf_optim.rule import Tensor

# The loop comes back to Python about so often, for the progress bar and for Ctrl-C.
SECONDS_IN_A_ROW = 0.2
# With a state of up to so many numbers, XLA halves the loop's own time. It copies a larger one.
LARGEST_STATE_FOR_XLA = 2**20
OUT_OF_EVALUATIONS = "It has used `max_evaluations`. Call `minimize` again to go on."
BY_THE_CALLBACK = "The callback has stopped it."
UNTRACEABLE = (
    "`loss_fn` cannot be traced, so it runs eagerly, which is slower. `tf.function(loss_fn)()` "
    "shows why."
)
RUNNING = "It has not converged yet."

Evaluate = Callable[[], tuple[Tensor, Tensor]]


def result_of(now: Progress, before: Progress | None = None, message: str = RUNNING) -> Result:
    """Returns what has happened since `before`. `message` is for a run that has not stopped."""
    phase = Phase(int(now.phase))
    return Result(
        loss=now.best_loss,
        evaluations=int(now.evaluations - (before.evaluations if before else 0)),
        iterations=int(now.iterations - (before.iterations if before else 0)),
        converged=phase in CONVERGED,
        message=MESSAGES.get(phase, message),
    )


def _with_gradient(solver: Solver, loss_fn: Callable[[], Any]) -> Evaluate:
    vector = solver.vector

    def evaluate() -> tuple[Tensor, Tensor]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(vector.first_copies)
            loss = loss_fn()
            if loss is None or isinstance(loss, list | tuple | dict):
                raise TypeError(f"`loss_fn` must return one scalar; got {loss!r}.")
            loss = tf.convert_to_tensor(loss)
        if loss.shape.num_elements() not in (1, None):
            raise ValueError(f"`loss_fn` must return a scalar; got shape {loss.shape}.")

        gradients = tape.gradient(loss, vector.first_copies)
        if all(gradient is None for gradient in gradients):
            raise ValueError(
                "The loss has no gradient for any of the variables. `loss_fn` must compute it from "
                "them, each time and with TensorFlow's operations."
            )
        return tf.cast(tf.reshape(loss, []), tf.float64), vector.joined(gradients)

    return evaluate


def _traced(solver: Solver, loss_fn: Callable[[], Any], jit_compile: bool) -> Any:
    """Returns the loss and its gradient as a graph, or None if it cannot be traced.

    It is traced in each call of `minimize`, since the Python values that it reads may have changed.
    """
    # With the loss in a `tf.function` of its own, XLA would compile again for each new point.
    if jit_compile:
        loss_fn = getattr(loss_fn, "python_function", loss_fn)
    function = tf.function(_with_gradient(solver, loss_fn), jit_compile=jit_compile or None)
    try:
        return function.get_concrete_function()
    except Exception:  # the user's code may raise anything, and a real error comes again eagerly
        if jit_compile:
            raise
        return None


def _suits_xla(solver: Solver) -> bool:
    numbers = sum(slot.shape.num_elements() for slot in solver.slots.values())
    return numbers <= LARGEST_STATE_FOR_XLA and solver.vector.is_on_one_device


class _Loop:
    """Runs evaluations until the solver stops, or a number of them or of iterations is reached."""

    def __init__(self, solver: Solver, loss_fn: Callable[[], Any], jit_compile: bool) -> None:
        self._solver = solver
        self._loss_fn = loss_fn
        graph = None if tf.config.functions_run_eagerly() else _traced(solver, loss_fn, jit_compile)
        self.is_traced = graph is not None
        self._evaluate = graph or _with_gradient(solver, loss_fn)
        self._may_be_random = may_be_random(graph and graph.graph)
        self.run = self._run
        if graph:
            compiles = jit_compile and _suits_xla(solver)
            function = tf.function(self._run, autograph=False, jit_compile=compiles or None)
            count = tf.TensorSpec([], tf.float64)
            self.run = function.get_concrete_function(count, count, tf.TensorSpec([], tf.bool))

    def present_loss(self) -> float:
        return float(tf.reshape(self._loss_fn(), []))

    def is_outdated(self) -> bool:
        """Returns whether the loss now reads other Python values than when it was traced.

        It goes by the loop's own loss at the best point. Outside the loop, XLA would compile the
        traced loss again.
        """
        if not self.is_traced:
            return False
        traced = self._solver.progress().best_loss
        tolerance = self._solver.vector.epsilon**0.5
        return not math.isclose(self.present_loss(), traced, rel_tol=tolerance)

    def _run(self, evaluations: Tensor, iterations: Tensor, resumes: Tensor) -> None:
        """`resumes` is as for `Solver.tell`, and holds for the first evaluation."""
        solver = self._solver

        def turn(_: Tensor, resumes: Tensor) -> list[Tensor]:
            solver.put_trial(resumes)
            loss, gradient = self._evaluate()
            no_data = tf.zeros([], tf.float64)
            solver.tell(loss, gradient, no_data, tf.constant(self._may_be_random), resumes)

            progress = solver.progress()
            is_below = (progress.evaluations < evaluations) & (progress.iterations < iterations)
            return [is_below & (progress.phase < int(FIRST_STOP)), tf.constant(False)]

        solver.follow_weights()  # a callback may have set them
        first = [tf.constant(True), resumes]
        tf.while_loop(lambda goes_on, _: goes_on, turn, first, parallel_iterations=1)
        solver.put_best()


def minimize(
    solver: Solver,
    loss_fn: Callable[[], Any],
    max_evaluations: int,
    callback: Callable[[Result], Any] | None,
    verbose: bool,
    jit_compile: bool,
) -> Result:
    before = solver.progress()
    loop = _Loop(solver, loss_fn, jit_compile)
    solver.follow_weights()

    bar = keras.utils.Progbar(max_evaluations, verbose=int(verbose), stateful_metrics=["loss"])
    last = before.evaluations + max_evaluations
    now = solver.progress()
    message = OUT_OF_EVALUATIONS
    in_a_row = 1
    resumes = True
    # After a restart, the traced loss is checked at the start and at the next point. A new term,
    # such as the distance from the start, may be zero at the first.
    checks = 0
    try:
        while resumes or (now.phase < FIRST_STOP and now.evaluations < last):
            iterations = now.iterations
            count = 1 if checks == 2 else in_a_row
            last_evaluation = tf.constant(min(now.evaluations + count, last), tf.float64)
            last_iteration = tf.constant(iterations + (1 if callback else last), tf.float64)
            began = time.perf_counter()
            loop.run(last_evaluation, last_iteration, tf.constant(resumes))
            if resumes and not loop.is_traced and not tf.config.functions_run_eagerly():
                warnings.warn(UNTRACEABLE, stacklevel=3)
            resumes = False
            if count == in_a_row and time.perf_counter() - began < SECONDS_IN_A_ROW / 2:
                in_a_row = min(2 * in_a_row, max_evaluations)

            now = solver.progress()
            has_moved = now.iterations > iterations
            if checks == 2 or (checks and has_moved):
                checks -= 1
                if loop.is_outdated():
                    loop = _Loop(solver, loss_fn, jit_compile)
                    solver.restart()
                    now = solver.progress()
                    checks = 0
                    continue

            result = result_of(now, before)
            bar.update(result.evaluations, [("loss", result.loss)], finalize=False)
            if callback and has_moved:
                if callback(result):
                    message = BY_THE_CALLBACK
                    break
                if now.phase >= FIRST_STOP:  # it goes on if the callback has set the weights
                    solver.follow_weights()
                now = solver.progress()
                checks = 2 if now.phase == Phase.START else 0
    except BaseException:
        solver.put_best()
        raise

    if solver.progress().phase == Phase.START:  # it has ended before it evaluated the new loss
        solver.restart(loop.present_loss())
        now = solver.progress()
    result = result_of(now, before, message)
    bar.update(result.evaluations, [("loss", result.loss)], finalize=True)
    if now.phase in ERRORS:
        warnings.warn(result.message, stacklevel=3)
    return result
