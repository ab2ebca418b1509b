"""A line search for the strong Wolfe conditions, as a pure function from one trial to the next.

It follows algorithms 3.5 and 3.6 of Nocedal and Wright, Numerical Optimization (2006). All numbers
are float64 scalars.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import tensorflow as tf

from tf_optim.rule import Tensor

SUFFICIENT_DECREASE = 1e-4  # c1
CURVATURE = 0.9  # c2
MOST_TRIALS = 20
# Before the minimum is bracketed, the next step goes further by so many times the last increase.
GROWTH = (1.1, 9.0)
# Afterwards it keeps these shares of the bracket from its better and its worse end.
MARGINS = (0.01, 0.1)
RETREAT = 0.1  # the share of the way to a loss that is not finite


class Trial(NamedTuple):
    """A point on the line."""

    step: Tensor
    loss: Tensor  # infinite if it or the gradient is not finite
    slope: Tensor


class Search(NamedTuple):
    """A search that is under way."""

    start: Trial
    low: Trial  # the best so far, among those with a sufficient decrease
    high: Trial  # the other end of the bracket. Its step is infinite while there is none.
    step: Tensor  # to try next
    trials: Tensor


def select(condition: Tensor, first: Any, second: Any) -> Any:
    """Does what `tf.where` does, for structures of scalars."""
    return tf.nest.map_structure(lambda a, b: tf.where(condition, a, b), first, second)


def begin(loss: Tensor, slope: Tensor, step: Tensor) -> Search:
    zero = tf.zeros_like(loss)
    start = Trial(zero, loss, slope)
    return Search(start, start, Trial(zero + math.inf, loss, slope), step, zero)


def advance(search: Search, loss: Tensor, slope: Tensor, noise: Tensor) -> tuple[Tensor, Search]:
    """Returns whether the trial at `search.step` ends the search, and else how that goes on.

    `noise` is the rounding error that a loss may have.
    """
    start = search.start
    low = search.low
    trial = Trial(search.step, loss, slope)
    is_lower = (loss <= start.loss + SUFFICIENT_DECREASE * trial.step * start.slope) & (
        loss < low.loss
    )
    # A step may be too short to show in the loss. The slope then still tells that it is.
    is_too_short = (loss <= low.loss + noise) & (slope < CURVATURE * start.slope)
    is_lower |= is_too_short & tf.math.is_inf(search.high.step)
    is_accepted = is_lower & (tf.abs(slope) <= -CURVATURE * start.slope)

    # A lower trial that slopes up toward `high` has the minimum on its other side.
    has_passed = slope * tf.sign(search.high.step - low.step) >= 0
    high = select(is_lower, select(has_passed, low, search.high), trial)
    new_low = select(is_lower, trial, low)

    step = tf.where(tf.math.is_inf(high.step), _beyond(low, trial), _between(new_low, high))
    return is_accepted, Search(start, new_low, high, step, search.trials + 1)


def _cubic_minimum(a: Trial, b: Trial) -> Tensor:
    """Returns the minimum of the cubic through two trials, as a share of the way from a to b.

    It is NaN if there is none.
    """
    width = b.step - a.step
    first = a.slope * width
    last = b.slope * width
    mixed = first + last - 3 * (b.loss - a.loss)
    root = tf.sqrt(tf.square(mixed) - first * last)
    return 1 - (last + root - mixed) / (last - first + 2 * root)


def _beyond(earlier: Trial, later: Trial) -> Tensor:
    least, most = (tf.constant(x, tf.float64) for x in GROWTH)
    growth = _cubic_minimum(earlier, later) - 1
    growth = tf.where(growth > 0, tf.clip_by_value(growth, least, most), most)
    return later.step + growth * (later.step - earlier.step)


def _between(low: Trial, high: Trial) -> Tensor:
    share = _cubic_minimum(low, high)
    share = tf.where(tf.math.is_finite(share), share, tf.constant(0.5, tf.float64))
    share = tf.clip_by_value(share, MARGINS[0], 1 - MARGINS[1])
    share = tf.where(tf.math.is_finite(high.loss), share, tf.constant(RETREAT, tf.float64))
    return low.step + share * (high.step - low.step)
