"""Adafactor (Shazeer and Stern, 2018)."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ..arguments import FLAG, NON_NEGATIVE, NON_POSITIVE, POSITIVE
from ..optimizer import Optimizer
from ..registry import register
from ..rule import Decay, Result, Rule, Settings, Shape, Slot, State, Tensor, rms


def adafactor(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    """v averages g² + ε₁ with β₂ = 1 - t^beta_2_decay; for a matrix, v is rebuilt from its row and column means.

    u = g / √v;  w ← w - max(ε₂, rms(w))·ρ·u / max(1, rms(u) / clip_threshold), where ρ is min(lr, 1/√t) with
    `relative_step`, and lr without.
    """
    beta_2, square = Decay(1 - h.fresh, h.fresh, None, None), g * g + h.epsilon_1
    if "velocity" in s:
        state = {"velocity": beta_2.average(s["velocity"], square)}
        u = g * tf.math.rsqrt(state["velocity"])
    else:
        rows = beta_2.average(s["rows"], tf.reduce_mean(square, -1))
        columns = beta_2.average(s["columns"], tf.reduce_mean(square, -2))
        state = {"rows": rows, "columns": columns}
        # Two roots, because the product underflows for a row and a column that have had no gradient.
        shares = rows / tf.reduce_mean(rows, -1, keepdims=True)
        u = g * tf.math.rsqrt(tf.maximum(shares, 1e-37))[..., None] * tf.math.rsqrt(columns)[..., None, :]
    rate = tf.minimum(h.lr, tf.math.rsqrt(h.t)) if h.relative_step else h.lr
    return w - tf.maximum(h.epsilon_2, rms(w)) * rate / tf.maximum(rms(u) / h.clip_threshold, 1.0) * u, state


def _slots(h: Settings, shape: Shape) -> list[Slot]:
    if len(shape) < 2:
        return [Slot("velocity")]
    return [Slot("rows", shape=shape[:-1]), Slot("columns", shape=(*shape[:-2], shape[-1]), per_row=False)]


@register("drop-in")
class Adafactor(Optimizer):
    """Keras's Adafactor. For a matrix it keeps one number for each row and column, and nothing else."""

    rule = Rule(adafactor, _slots, derive=lambda h: {"fresh": h.t**h.beta_2_decay}, rowwise=False)
    ranges = {
        "beta_2_decay": NON_POSITIVE,
        "epsilon_1": NON_NEGATIVE,
        "epsilon_2": NON_NEGATIVE,
        "clip_threshold": POSITIVE,
        "relative_step": FLAG,
    }

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_2_decay: float = -0.8,
        epsilon_1: float = 1e-30,
        epsilon_2: float = 1e-3,
        clip_threshold: float = 1.0,
        relative_step: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        kwargs.update(beta_2_decay=beta_2_decay, clip_threshold=clip_threshold, relative_step=relative_step)
        super().__init__(learning_rate, *args, epsilon_1=epsilon_1, epsilon_2=epsilon_2, **kwargs)
