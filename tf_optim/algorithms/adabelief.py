"""AdaBelief (Zhuang et al., 2020)."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ..optimizer import Optimizer
from ..registry import register
from ..rule import Result, Rule, Settings, State, Tensor, elementwise, keeps
from .adam import MOMENT_RANGES, direction


@elementwise
def adabelief(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    """m ← β₁m + (1-β₁)g;  v ← β₂v + (1-β₂)(g - m)² + ε;  w ← w - lr·m̂ / (√v̂ + ε)."""
    m = h.beta_1.average(s["momentum"], g)
    v = h.beta_2.average(s["velocity"], tf.square(g - m)) + h.epsilon
    return w - h.lr * direction(m, v, h), {"momentum": m, "velocity": v}


@register("newer")
class AdaBelief(Optimizer):
    """Adam that divides by the gradient's spread about its average, as in optax and timm."""

    rule = Rule(adabelief, keeps("momentum", "velocity"), rowwise=True)
    ranges = MOMENT_RANGES

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-16,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, beta_1=beta_1, beta_2=beta_2, epsilon=epsilon, **kwargs)
