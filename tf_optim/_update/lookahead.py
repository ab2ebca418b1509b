"""Lookahead (Zhang et al., 2019): every k steps, slow ← slow + α(w - slow) and w ← slow."""

from __future__ import annotations

import tensorflow as tf

from tf_optim._update.averaging import every
from tf_optim._update.precision import add_unbiased
from tf_optim.rule import Result, Settings, Slot, State, Tensor, scalar_slot

SLOW = "slow_weights"
STARTED = "slow_weights_started"  # 0 until the slow weights have been set from the weights
SLOTS = (Slot(SLOW, exact=True), scalar_slot(STARTED))


def sync_due(h: Settings, t: Tensor) -> Tensor:
    """Returns 1 in every k-th of a variable's own steps, else 0."""
    return every(h.lookahead_steps, t)


def update(
    before: Tensor, w: Tensor, slots: State, sync: Tensor, alpha: Tensor, t: Tensor
) -> Result:
    """Synchronizes the weights and the slow weights where `sync` is positive.

    The slow ones start from `before`, which are the weights before this step.
    """
    slow = tf.where(slots[STARTED] > 0, slots[SLOW], before)
    slow = tf.where(sync > 0, add_unbiased(slow, alpha * (w - slow), t), slow)
    return tf.where(sync > 0, slow, w), {SLOW: slow, STARTED: tf.ones_like(sync)}
