"""The weight average: exponential with `use_ema`, equally weighted (SWA) with `swa_start`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tf_optim._update.precision import add_unbiased
from tf_optim.rule import Result, Settings, Slot, State, Tensor, scalar_slot

AVERAGE = "average"
# 0 until the average has been set from the weights. The step count cannot tell: a variable may join
# mid-trace. Then it is 1, or, if SWA has restarted, the number of the first sample that the average
# holds.
STARTED = "average_started"
SLOTS = (Slot(AVERAGE, exact=True), scalar_slot(STARTED))


def is_on(settings: Mapping[str, Any]) -> bool:
    return bool(settings["use_ema"] or settings["swa_start"] is not None)


def every(period: Tensor, count: Tensor) -> Tensor:
    """Returns 1 where `count` is a multiple of `period`, else 0."""
    return tf.cast(tf.equal(tf.math.floormod(count, period), 0.0), tf.float64)


def sample_weight(swa: bool, h: Settings, step: Tensor) -> Tensor:
    """Returns the share of this step's weights in the average.

    SWA samples step `swa_start` + 1 and every `swa_frequency`-th after it.
    """
    if not swa:
        return 1.0 - h.ema_momentum
    since = step - tf.maximum(h.swa_start, h.first_step) - 1.0
    samples = tf.floor(since / h.swa_frequency) + 1.0
    return tf.where(since > 0, every(h.swa_frequency, since) / samples, 1.0)


def delayed_ema_weight(warmup: bool, h: Settings, step: Tensor) -> Tensor:
    """Returns the share of this step's weights in an average with `ema_start` or `ema_warmup`."""
    earlier_updates = step - tf.maximum(h.ema_start, h.first_step) - 1.0
    momentum = h.ema_momentum
    if warmup:
        momentum = tf.minimum(momentum, (1.0 + earlier_updates) / (10.0 + earlier_updates))
    return tf.where(earlier_updates >= 0, 1.0 - momentum, 1.0)


def overwrite_due(h: Settings, step: Tensor) -> Tensor:
    """Returns 1 in the steps in which the average replaces the weights, else 0."""
    return every(h.ema_overwrite_frequency, step)


def start(w: Tensor, slots: State) -> State:
    """Sets the average to `w`, unless it has started already."""
    average = tf.where(slots[STARTED] > 0, slots[AVERAGE], w)
    return {AVERAGE: average, STARTED: tf.ones_like(slots[STARTED])}


def moved(
    average: Tensor, w: Tensor, weight: Tensor, t: Tensor, further: Tensor | None = None
) -> Tensor:
    """Returns the average moved by the share `weight` toward `w`, and then by `further`."""
    increment = weight * (w - average)
    if further is not None:
        increment += further
        w += further
    return tf.where(weight < 1, add_unbiased(average, increment, t), w)


def update(w: Tensor, slots: State, weight: Tensor, overwrite: Tensor | None, t: Tensor) -> Result:
    """Moves the average by the share `weight` toward `w`.

    Where `overwrite` is positive, it then replaces `w`.
    """
    average = tf.where(slots[STARTED] > 0, moved(slots[AVERAGE], w, weight, t), w)
    if overwrite is not None:
        w = tf.where(overwrite > 0, average, w)
    return w, {AVERAGE: average, STARTED: tf.ones_like(weight)}


def since_restart(started: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns SWA's weight for this step, and the number of the first sample in its average.

    The given `weight` is 1/n at the n-th sample, and 0 between samples.
    """
    sample = tf.round(tf.math.reciprocal_no_nan(weight))
    goes_on = (started > 0) & ((started <= sample) | (weight <= 0))
    first = tf.where(goes_on, started, sample)
    weight = tf.where(goes_on, weight / (1.0 - (first - 1.0) * weight), weight)  # 1/(n - first + 1)
    return weight, first


def update_swa(w: Tensor, slots: State, weight: Tensor, t: Tensor) -> Result:
    """Does what `update` does for SWA."""
    weight, first = since_restart(slots[STARTED], weight)
    w, state = update(w, slots, weight, None, t)
    return w, {**state, STARTED: first}


def evaluate(w: Tensor, slots: State) -> Result:
    """Returns the average in place of the weights."""
    return tf.where(slots[STARTED] > 0, slots[AVERAGE], w), {}
