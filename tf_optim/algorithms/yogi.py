"""Yogi (Zaheer et al., 2018)."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ..optimizer import Optimizer
from ..registry import register
from ..rule import Result, Rule, Settings, Slot, State, Tensor, elementwise
from .adam import MOMENT_RANGES, direction

START = 1e-6


@elementwise
def yogi(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    """m ← β₁m + (1-β₁)g;  v ← v - (1-β₂)·sign(v - g²)·g²;  w ← w - lr·m̂ / (√v̂ + ε)."""
    m = h.beta_1.average(s["momentum"], g)
    v = s["velocity"] - h.beta_2.rest * tf.sign(s["velocity"] - g * g) * (g * g)
    return w - h.lr * direction(m, v, h), {"momentum": m, "velocity": v}


@register("newer")
class Yogi(Optimizer):
    """Adam whose second moment changes by bounded amounts, as in optax: both moments start at 1e-6."""

    rule = Rule(yogi, lambda h, shape: [Slot("momentum", START), Slot("velocity", START)], rowwise=True)
    ranges = MOMENT_RANGES

    def __init__(
        self,
        learning_rate: Any = 0.01,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-3,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, beta_1=beta_1, beta_2=beta_2, epsilon=epsilon, **kwargs)
