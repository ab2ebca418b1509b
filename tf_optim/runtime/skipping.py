"""Skipping steps whose gradients are not finite, and reporting a run that does nothing else."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable
from typing import NamedTuple

import tensorflow as tf

from ..rule import Tensor, norm64
from ..state.optimizer_state import OptimizerState
from ..state.parameter import Parameter
from .gradients import gradient_norms
from .replicas import Gradients, Replicas

WARN_AFTER_SKIPS = 25  # more than a dynamic loss scale needs to settle
FAIL_AFTER_SKIPS = 1000
SQUARE_HEADROOM = 16  # rules square differences of gradients, and add up squares
_CAUSE = "because a gradient was NaN or infinite, or too large to square; nothing is being trained."


class DynamicLossScale(NamedTuple):
    """A loss scale that wants to hear whether the gradients were finite."""

    read: Callable[[Replicas], Tensor]
    adjust: Callable[[Replicas, Tensor], None]


def _norm_limit(state: OptimizerState, parameter: Parameter) -> float:
    """Of an unscaled gradient: from here on, a rule's squares or an accumulated sum could overflow."""
    settings, config = state.settings, parameter.config
    largest = float(config.compute_dtype.max)
    if not (settings["clipnorm"] or settings["global_clipnorm"] or config.clip_value or config.adaptive_clip):
        return float(math.sqrt(largest) / SQUARE_HEADROOM * (settings["loss_scale_factor"] or 1))
    return largest / state.accumulation_steps if state.accumulation_steps > 1 else math.inf


def all_finite(
    state: OptimizerState,
    replicas: Replicas,
    gradients: Gradients,
    norms: Tensor | None,
    unscale: Tensor,
    others: Iterable[Tensor],
) -> Tensor:
    """Whether the gradients are finite, and stay so in the update.

    `norms` are those of the summed gradients. Without them, each replica checks its own.
    """
    limits = tf.constant([_norm_limit(state, parameter) for parameter in gradients], tf.float64) / unscale
    if norms is None:
        own_norms = (gradient_norms(state, replicas, gradients, replica) for replica in range(len(replicas.local)))
        finite = replicas.everywhere([tf.reduce_all(x < limits / state.num_replicas) for x in own_norms])
    else:
        finite = tf.reduce_all(norms < limits)
    for value in others:
        finite &= tf.math.is_finite(norm64(value))
    return finite


def count(state: OptimizerState, replicas: Replicas, finite: Tensor, loss_scale: DynamicLossScale | None) -> None:
    total, in_a_row = (state.scalars[name].value for name in ("skipped_steps", "skipped_in_a_row"))
    replicas.assign(total, replicas.read(total) + tf.cast(~finite, tf.int64))
    streak = tf.where(finite, tf.zeros([], tf.int64), replicas.read(in_a_row) + 1)
    replicas.assign(in_a_row, streak)
    if loss_scale:
        loss_scale.adjust(replicas, finite)
    if tf.executing_eagerly() and streak >= WARN_AFTER_SKIPS:
        state.warn_once(f"{WARN_AFTER_SKIPS} steps in a row were skipped {_CAUSE}")

    def check() -> None:
        tf.debugging.Assert(streak < FAIL_AFTER_SKIPS, [f"{FAIL_AFTER_SKIPS} steps in a row were skipped {_CAUSE}"])

    tf.cond(finite, lambda: None, check)  # the host knows `finite` already, but would have to wait for `streak`


def warn_if_stuck(state: OptimizerState, finalizing: bool = False) -> None:
    """A traced step cannot warn, so this runs when `fit` ends and when the state is saved."""
    now = state.scalars.values()
    idle = finalizing and state.applied and now["iteration"] == state.iteration_when_finalized
    streak = now["skipped_in_a_row"]
    if (idle and (streak or not now["iteration"])) or streak >= WARN_AFTER_SKIPS:
        warnings.warn(f"The last steps ({streak or 'all'}) were skipped {_CAUSE}", stacklevel=3)
    elif idle and state.applied_in_branch:  # as under Keras's LossScaleOptimizer, which skips without our knowledge
        fact = "No step was taken since the last `fit` or load."
        warnings.warn(f"{fact} If there were batches, all were skipped {_CAUSE}", stacklevel=3)
    if finalizing:
        state.iteration_when_finalized = now["iteration"]
