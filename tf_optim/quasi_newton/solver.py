"""The state machine: it is told the loss and the gradient at `trial`, and sets the next `trial`.

It runs in a trace, so each branch returns the `Progress` and writes the vectors that it changes.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_optim._state.variables import new_variable
from tf_optim._utils.scopes import detached
from tf_optim.quasi_newton import line_search
from tf_optim.quasi_newton.curvature import Curvature, Pair, dot
from tf_optim.quasi_newton.line_search import Search, Trial
from tf_optim.quasi_newton.result import ERRORS, FIRST_STOP, Phase
from tf_optim.quasi_newton.vector import Vector
from tf_optim.rule import Tensor

# `point`, `gradient` and `direction` are those of the present line search.
VECTORS = ("trial", "point", "gradient", "direction", "best", "best_gradient")
# Phases that last only until `_tell` has begun the next search.
_NEW_SEARCH = -1
_AFTER_A_STEP = -2
ROUNDINGS = 100  # a sum of losses may be off by so many times its precision
SAME_DATA = 1e-10  # the relative difference of two checksums that differ only in their order


class Tolerances(NamedTuple):
    gradient: float
    loss: float


class Progress(NamedTuple):
    """The scalars of a run, all float64. The slot `progress` has them in this order."""

    phase: Tensor
    evaluations: Tensor
    iterations: Tensor
    pairs: Tensor  # in the curvature
    best_loss: Tensor
    best_step: Tensor  # along the present direction; 0 if the search has found nothing lower
    first_loss: Tensor
    first_gradient: Tensor  # its largest element
    data: Tensor  # the checksum of the last evaluation's data
    new_data_in_a_row: Tensor
    is_negligible: Tensor  # the present search's first step is within the rounding errors
    search: Search


_NO_TRIAL = Trial(0.0, 0.0, 0.0)
_NO_SEARCH = Search(_NO_TRIAL, _NO_TRIAL, _NO_TRIAL, 0.0, 0.0)
_SHAPE_OF_PROGRESS = Progress._make(0.0 for _ in Progress._fields)._replace(search=_NO_SEARCH)


PROGRESS_LENGTH = len(tf.nest.flatten(_SHAPE_OF_PROGRESS))


def _number(x: Any) -> Tensor:
    return tf.cast(x, tf.float64) if tf.is_tensor(x) else tf.constant(float(x), tf.float64)


def _largest(vector: Tensor) -> Tensor:
    return _number(tf.reduce_max(tf.abs(vector)))


def _is(phase: Tensor, *others: int) -> Tensor:
    return tf.reduce_any(tf.equal(phase, tf.constant(list(map(float, others)), tf.float64)))


def _first_of(*cases: tuple[Tensor, Any], otherwise: Any) -> Tensor:
    """Returns the number after the first condition that holds, as `if` and `elif` would."""
    result = _number(otherwise)
    for condition, value in reversed(cases):
        result = tf.where(condition, _number(value), result)
    return result


class Solver:
    """One run on one set of variables. Its state lies on the first variable's device."""

    def __init__(
        self, name: str, vector: Vector, curvature: Curvature, tolerances: Tolerances
    ) -> None:
        self.vector = vector
        self.curvature = curvature
        self.tolerances = tolerances
        specs = {"progress": ((PROGRESS_LENGTH,), tf.float64)}
        specs.update(dict.fromkeys(VECTORS, ((vector.size,), vector.dtype)))
        slots = {**specs, **curvature.slots(vector.size, vector.dtype)}

        def create() -> dict[str, keras.Variable]:
            with tf.device(vector.device), keras.name_scope(name):
                return {slot: new_variable(slot, *spec, 0.0) for slot, spec in slots.items()}

        self.variables = detached(create)
        self.slots = {slot: variable.value for slot, variable in self.variables.items()}
        self.tell = tf.function(self._tell, autograph=False)

    def progress(self) -> Progress:
        """Returns the scalars: as tensors in a trace, and else as Python's numbers."""
        values = self.slots["progress"]
        parts = values.numpy().tolist() if tf.executing_eagerly() else tf.unstack(values)
        progress: Progress = tf.nest.pack_sequence_as(_SHAPE_OF_PROGRESS, parts)
        return progress

    def _save(self, progress: Progress) -> None:
        self.slots["progress"].assign(tf.stack(list(map(_number, tf.nest.flatten(progress)))))

    # The variables

    def follow_weights(self) -> Tensor:
        """Starts again from the variables, unless they hold the best point. Returns whether it has.

        The curvature stays.
        """
        weights = self.vector.read()
        progress = self.progress()
        are_others = tf.reduce_any(tf.not_equal(weights, self.slots["best"]))
        for slot in ("best", "trial"):
            self.slots[slot].assign(tf.where(are_others, weights, self.slots[slot]))
        phase = tf.where(are_others, _number(Phase.START), _number(progress.phase))
        self._save(progress._replace(phase=phase))
        return are_others

    def restart(self, loss: float | None = None) -> None:
        """Lets the next evaluation be at the best point, as the start of a new loss.

        `loss` is its value there, to report until then.
        """
        self.slots["trial"].assign(self.slots["best"])
        progress = self.progress()
        best_loss = progress.best_loss if loss is None else loss
        self._save(progress._replace(phase=_number(Phase.START), best_loss=best_loss))

    def put_trial(self, resumes: Any = False) -> None:
        """Writes the next point to evaluate into the variables. `resumes` is as for `tell`."""
        self.vector.write(tf.where(resumes, self.slots["best"], self.slots["trial"]))

    def put_best(self) -> None:
        self.vector.write(tf.convert_to_tensor(self.slots["best"]))

    # An evaluation

    def _tell(
        self, loss: Tensor, gradient: Tensor, data: Tensor, may_be_random: Tensor, resumes: Tensor
    ) -> None:
        """Takes the loss and the gradient at `trial`.

        Args:
            data: A checksum of the examples.
            may_be_random: Whether to evaluate a starting point twice.
            resumes: Whether they are those at the best point instead. The run then goes on as it
                would have, unless the loss has changed.
        """
        progress = self.progress()
        is_finite = tf.math.is_finite(loss) & tf.reduce_all(tf.math.is_finite(gradient))
        loss = tf.where(is_finite, loss, _number(math.inf))
        is_same = tf.equal(loss, progress.best_loss) & ~_is(progress.phase, Phase.START, *ERRORS)
        has_new_data = tf.abs(data - progress.data) > SAME_DATA * data
        has_new_data &= (progress.evaluations > 0) & ~resumes
        progress = progress._replace(
            phase=tf.where(resumes & ~is_same, _number(Phase.START), progress.phase),
            evaluations=progress.evaluations + 1,
            data=data,
            new_data_in_a_row=(progress.new_data_in_a_row + 1) * _number(has_new_data),
        )

        def take() -> Progress:
            is_in_search = _is(progress.phase, Phase.SEARCH) & ~has_new_data
            judged = tf.cond(
                is_in_search,
                lambda: self._take_trial(progress, loss, gradient),
                lambda: self._take_best(progress, loss, gradient, may_be_random),
            )
            begins = _is(judged.phase, _NEW_SEARCH, _AFTER_A_STEP)
            result: Progress = tf.cond(begins, lambda: self._begin(judged), lambda: judged)

            step = tf.cast(result.search.step, self.vector.dtype)
            on_line = self.vector.rounded(self.slots["point"] + step * self.slots["direction"])
            is_searching = _is(result.phase, Phase.SEARCH)
            self.slots["trial"].assign(tf.where(is_searching, on_line, self.slots["best"]))
            return result

        with tf.device(self.vector.device):
            # An error stays until the caller has seen it.
            stays = (resumes & is_same) | _is(progress.phase, *ERRORS)
            self._save(tf.cond(stays, lambda: progress, take))

    def _noise(self, progress: Progress) -> Tensor:
        """Returns the rounding error that the best loss may have.

        A small sum of squares has the errors of its residuals, which do not shrink with it.
        """
        loss = tf.abs(progress.best_loss)
        scale = tf.maximum(loss, tf.sqrt(loss * tf.abs(progress.first_loss)))
        return ROUNDINGS * self.vector.epsilon * scale

    def _is_negligible(
        self, progress: Progress, gain: Tensor, point: Tensor, gradient: Tensor
    ) -> Tensor:
        """Returns whether a gain from `point` would be within the rounding errors."""
        # Rounding the weights alone may change the loss by so much.
        rounding = self.vector.epsilon * dot(tf.abs(gradient), tf.abs(point))
        return gain <= tf.maximum(self._noise(progress), ROUNDINGS * rounding)

    def _take_best(
        self, progress: Progress, loss: Tensor, gradient: Tensor, may_be_random: Tensor
    ) -> Progress:
        """Takes an evaluation that is no trial of the line search, and returns what follows."""
        phase = progress.phase
        has_stopped = phase >= _number(FIRST_STOP)
        differs = ~(tf.abs(loss - progress.best_loss) <= self._noise(progress))
        has_new_data = progress.new_data_in_a_row > 0
        # With new data, a search's trial tells nothing. Any other evaluation is at the best point.
        was_trial = _is(phase, Phase.SEARCH)
        starts = (_is(phase, Phase.START) | has_new_data | (has_stopped & differs)) & ~was_trial
        # Either the loss is random, or it has been replaced. A repeat tells which.
        is_suspect = _is(phase, Phase.STALLED) & differs
        starts |= is_suspect
        is_negligible = progress.is_negligible > 0
        next_phase = _first_of(
            (progress.new_data_in_a_row >= 2, Phase.NEW_DATA),
            (was_trial, Phase.START),
            (starts & tf.math.is_inf(loss), Phase.NOT_FINITE),
            (starts & (may_be_random | is_suspect), Phase.REPEAT),
            (starts, _NEW_SEARCH),
            (has_stopped, phase),
            (differs, Phase.RANDOM),
            (_is(phase, Phase.REPEAT), _NEW_SEARCH),
            # The search has stalled, though the loss is not random.
            (progress.pairs > 0, _NEW_SEARCH),
            (is_negligible, Phase.PRECISION),
            otherwise=Phase.STUCK,
        )
        forgets = _is(phase, Phase.STALLED) & ~starts & _is(next_phase, _NEW_SEARCH)

        self.slots["best_gradient"].assign(tf.where(starts, gradient, self.slots["best_gradient"]))
        is_first = starts & tf.equal(progress.iterations, 0)
        return progress._replace(
            phase=next_phase,
            pairs=progress.pairs * _number(~forgets),
            is_negligible=progress.is_negligible * _number(~starts),
            best_loss=tf.where(starts, loss, progress.best_loss),
            first_loss=tf.where(is_first, loss, progress.first_loss),
            first_gradient=tf.where(is_first, _largest(gradient), progress.first_gradient),
            new_data_in_a_row=progress.new_data_in_a_row % 2,
        )

    def _take_trial(self, progress: Progress, loss: Tensor, gradient: Tensor) -> Progress:
        """Takes a trial of the line search, and returns what follows."""
        trial = tf.identity(self.slots["trial"])
        is_best = loss < progress.best_loss
        for slot, value in (("best", trial), ("best_gradient", gradient)):
            self.slots[slot].assign(tf.where(is_best, value, self.slots[slot]))
        best_step = tf.where(is_best, progress.search.step, progress.best_step)

        slope = dot(gradient, self.slots["direction"])
        is_accepted, search = line_search.advance(
            progress.search, loss, slope, self._noise(progress)
        )
        # It gives up if what it could still gain is below the loss's last digit.
        gain = -search.start.slope * tf.abs(search.step - search.low.step)
        is_exhausted = gain <= self.vector.epsilon * tf.abs(search.start.loss)
        is_exhausted |= tf.reduce_all(tf.equal(trial, self.slots["point"]))
        is_exhausted &= tf.math.is_finite(search.high.step)
        is_negligible = tf.cond(
            tf.equal(progress.pairs, 0) & tf.equal(progress.search.trials, 0),
            lambda: self._is_at_a_minimum(progress, slope),
            lambda: tf.constant(False),
        )
        ends = is_accepted | is_exhausted | (search.trials >= line_search.MOST_TRIALS)
        return progress._replace(
            phase=_first_of(
                (ends & (best_step > 0), _AFTER_A_STEP),
                (ends, Phase.STALLED),
                otherwise=Phase.SEARCH,
            ),
            best_loss=tf.minimum(loss, progress.best_loss),
            best_step=best_step,
            is_negligible=tf.maximum(progress.is_negligible, _number(is_negligible)),
            search=search,
        )

    def _is_at_a_minimum(self, progress: Progress, slope: Tensor) -> Tensor:
        """Returns whether there is nothing to gain along the bare gradient.

        Its first trial has an arbitrary length, but the `slope` there tells the curvature.
        """
        start = progress.search.start
        curvature = (slope - start.slope) / progress.search.step
        gain = tf.square(start.slope) / curvature
        is_small = self._is_negligible(progress, gain, self.slots["point"], self.slots["gradient"])
        return is_small & (curvature > 0) & tf.math.is_finite(curvature)

    def _begin(self, progress: Progress) -> Progress:
        """Starts a search from the best point, unless the run has converged there."""
        point = tf.identity(self.slots["best"])
        gradient = tf.identity(self.slots["best_gradient"])
        loss = progress.best_loss
        has_stepped = _is(progress.phase, _AFTER_A_STEP)
        decrease = progress.search.start.loss - loss
        scaled, pairs = self._scaled_gradient(progress, point, gradient, has_stepped)

        # Rounding errors can cost H its positive definiteness, and it then starts afresh.
        slope = -dot(gradient, scaled)
        has_curvature = (pairs > 0) & (slope < 0) & tf.math.is_finite(slope)
        direction = -tf.where(has_curvature, scaled, gradient)
        slope = tf.where(has_curvature, slope, -dot(gradient, gradient))
        for slot, value in (("point", point), ("gradient", gradient), ("direction", direction)):
            self.slots[slot].assign(value)

        step = _number(1)
        if not self.curvature.is_scaled:  # expect as much decrease as in the last step
            step = tf.where(has_stepped, tf.minimum(2.02 * decrease / -slope, step), step)
        # Without curvature, nothing tells the scale, so the first trial has a length of 1.
        step = tf.where(has_curvature, step, tf.math.rsqrt(-slope))
        is_negligible = self._is_negligible(progress, -step * slope, point, gradient)
        # The bare gradient, which has the last try after a stall, cannot tell.
        is_negligible |= ~has_curvature & (progress.is_negligible > 0)

        limit = self.tolerances.gradient * tf.minimum(progress.first_gradient, 1.0)
        # A step along the bare gradient may be small only because the problem is badly scaled.
        is_small = (
            has_stepped & (progress.pairs > 0) & (decrease <= self.tolerances.loss * tf.abs(loss))
        )
        return progress._replace(
            phase=_first_of(
                (_largest(gradient) <= limit, Phase.SMALL_GRADIENT),
                (is_small, Phase.SMALL_DECREASE),
                otherwise=Phase.SEARCH,
            ),
            iterations=progress.iterations + _number(has_stepped),
            pairs=pairs * _number(has_curvature),
            best_step=_number(0),
            is_negligible=_number(is_negligible),
            search=line_search.begin(loss, slope, step),
        )

    def _scaled_gradient(
        self, progress: Progress, point: Tensor, gradient: Tensor, has_stepped: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Learns from the step to `point`, if there was one. Returns H·g and the pairs in H."""
        s = point - self.slots["point"]
        y = gradient - self.slots["gradient"]
        ys = dot(y, s)
        b = -progress.best_step * dot(s, self.slots["gradient"]) / ys
        pairs = tf.cast(progress.pairs, tf.int32)
        learns = has_stepped & (ys > self.vector.epsilon * tf.sqrt(dot(s, s) * dot(y, y)))
        scaled = tf.cond(
            learns,
            lambda: self.curvature.updated_times(self.slots, Pair(s, y, ys, b, pairs), gradient),
            lambda: self.curvature.times(self.slots, pairs, gradient),
        )
        return scaled, progress.pairs + _number(learns)
