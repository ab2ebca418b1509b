"""Skipping steps whose gradients are not finite, and reporting a run that does nothing else."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence

import numpy as np
import tensorflow as tf

from tf_optim._runtime.gradients import gradient_norms
from tf_optim._runtime.launch import read
from tf_optim._runtime.loss_scaling import DynamicLossScale
from tf_optim._runtime.replicas import Gradients, Replicas
from tf_optim._state.optimizer_state import OptimizerState, by_algorithm
from tf_optim._state.parameter import Parameter
from tf_optim._update.coefficients import column_names
from tf_optim.rule import Tensor, norm64

WARN_AFTER_SKIPS = 25  # more than a dynamic loss scale needs to settle
FAIL_AFTER_SKIPS = 1000
SQUARE_HEADROOM = 16  # rules square differences of gradients, and add up squares
LARGEST_WEIGHTS = 1e9  # the norm that `adaptive_clip` is taken to multiply, at most
CAUSE = "because a gradient was NaN or infinite, or too large to square; nothing is being trained."


_LIMITS = ("clipnorm", "global_clipnorm", "clipvalue", "adaptive_clip")


def _norm_limits(
    state: OptimizerState, replicas: Replicas, parameters: Sequence[Parameter]
) -> Tensor:
    """Returns the norm of each unscaled gradient from which a rule's squares or a sum could
    overflow.
    """
    settings = state.settings
    largest = np.array([parameter.config.compute_dtype.max for parameter in parameters], np.float64)
    squarable = np.sqrt(largest) / SQUARE_HEADROOM
    unclipped = squarable * (settings["loss_scale_factor"] or 1)
    if not any(map(_clips, parameters)):
        return tf.constant(unclipped)
    # A gradient of any size is safe if clipping makes it small enough to square.
    clipped = np.full_like(largest, np.inf)
    if state.accumulation_steps > 1:
        clipped = largest / state.accumulation_steps
    # A rule without state keeps no square, so any limit will do.
    highest_bounds = np.where(
        [bool(parameter.config.rule_slots) for parameter in parameters], squarable, largest
    )
    is_safe = _clip_bounds(state, replicas, parameters) <= highest_bounds
    return tf.where(is_safe, tf.constant(clipped), tf.constant(unclipped))


def _clips(parameter: Parameter) -> bool:
    settings = parameter.options.settings
    config = parameter.config
    return bool(
        settings["clipnorm"]
        or settings["global_clipnorm"]
        or config.clip_value
        or config.adaptive_clip
    )


def _clip_bounds(
    state: OptimizerState, replicas: Replicas, parameters: Sequence[Parameter]
) -> Tensor:
    """Returns the most that clipping leaves of each gradient.

    The limits may change after a step is traced.
    """
    places = {parameter: place for place, parameter in enumerate(parameters)}
    order = []
    bounds = []
    for algorithm, members in by_algorithm(parameters).items():
        table = read(replicas.copies(state.tables[algorithm])[0].handle, tf.float64, None)
        columns = [column_names(algorithm).index(name) for name in _LIMITS]
        limits = tf.gather(tf.gather(table, [member.row for member in members]), columns, axis=1)
        limits *= [
            [1.0, 1.0, 1.0, LARGEST_WEIGHTS * member.config.adaptive_clip] for member in members
        ]
        # The table has 0 for a limit that is not set.
        bounds.append(
            tf.reduce_min(tf.where(limits > 0, limits, tf.constant(np.inf, tf.float64)), 1)
        )
        order += [places[member] for member in members]
    return tf.ensure_shape(tf.gather(tf.concat(bounds, 0), np.argsort(order)), [len(parameters)])


def all_finite(
    state: OptimizerState,
    replicas: Replicas,
    gradients: Gradients,
    norms: Tensor | None,
    unscale: Tensor,
    others: Iterable[Tensor],
) -> Tensor:
    """Returns whether the gradients are finite, and stay so in the update.

    `norms` are those of the summed gradients. Without them, each replica checks its own.
    """
    limits = _norm_limits(state, replicas, list(gradients)) / unscale
    if norms is None:
        own_norms = (
            gradient_norms(state, replicas, gradients, replica)
            for replica in range(len(replicas.local))
        )
        finite = replicas.everywhere(
            [tf.reduce_all(x < limits / state.num_replicas) for x in own_norms]
        )
    else:
        finite = tf.reduce_all(norms < limits)
    for value in others:
        finite &= tf.math.is_finite(norm64(value))
    return finite


def count(
    state: OptimizerState, replicas: Replicas, finite: Tensor, loss_scale: DynamicLossScale | None
) -> None:
    """Counts a skipped step or ends a streak of them, adjusts the loss scale, and fails after too
    long a streak.
    """
    total, in_a_row = (state.scalars[name].value for name in ("skipped_steps", "skipped_in_a_row"))
    replicas.assign(total, replicas.read(total) + tf.cast(~finite, tf.int64))
    streak = tf.where(finite, tf.zeros([], tf.int64), replicas.read(in_a_row) + 1)
    replicas.assign(in_a_row, streak)
    if loss_scale:
        loss_scale.adjust(replicas, finite)
    if tf.executing_eagerly() and streak >= WARN_AFTER_SKIPS:
        state.warn_once(f"{WARN_AFTER_SKIPS} steps in a row were skipped {CAUSE}")

    def check() -> None:
        tf.debugging.Assert(
            streak < FAIL_AFTER_SKIPS, [f"{FAIL_AFTER_SKIPS} steps in a row were skipped {CAUSE}"]
        )

    # The host knows `finite` already, but would have to wait for `streak`.
    tf.cond(finite, lambda: None, check)


def warn_if_stuck(state: OptimizerState, finalizing: bool = False) -> None:
    """Warns if the last steps were all skipped.

    A traced step cannot, so this runs when `fit` ends and on saving.
    """
    now = state.scalars.values()
    idle = finalizing and state.applied and now["iteration"] == state.iteration_when_finalized
    streak = now["skipped_in_a_row"]
    if (idle and (streak or not now["iteration"])) or streak >= WARN_AFTER_SKIPS:
        warnings.warn(f"The last steps ({streak or 'all'}) were skipped {CAUSE}", stacklevel=3)
    if finalizing:
        state.iteration_when_finalized = now["iteration"]
