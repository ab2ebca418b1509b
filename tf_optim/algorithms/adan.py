"""Adan (Xie et al., 2022)."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ..arguments import DECAY
from ..optimizer import Optimizer
from ..registry import register
from ..rule import Result, Rule, Settings, State, Tensor, elementwise, keeps
from .adam import MOMENT_RANGES


@elementwise
def adan(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    """With d = g - the last g (0 at first), m, v and n average g, d and (g + β₂d)² by β₁, β₂ and β₃.

    w ← (w - lr·(m̂ + β₂v̂) / (√n̂ + ε)) / (1 + lr·wd).
    """
    d = tf.where(h.first, tf.zeros_like(g), g - s["gradient"])
    m = h.beta_1.average(s["momentum"], g)
    v = h.beta_2.average(s["difference"], d)
    n = h.beta_3.average(s["velocity"], tf.square(g + h.beta_2.rate * d))
    u = (h.beta_1.gain * m + (h.beta_2.rate * h.beta_2.gain) * v) / (tf.sqrt(n * h.beta_3.gain) + h.epsilon)
    w = (w - h.lr * u) / (1 + h.lr * h.weight_decay)
    return w, {"momentum": m, "difference": v, "velocity": n, "gradient": g}


@register("newer")
class Adan(Optimizer):
    """Adaptive Nesterov momentum, as in timm. Each β is the weight of the old value."""

    rule = Rule(adan, keeps("momentum", "difference", "velocity", "gradient"), decays_inside=True, rowwise=True)
    ranges = {**MOMENT_RANGES, "beta_3": DECAY}

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.98,
        beta_2: float = 0.92,
        beta_3: float = 0.99,
        epsilon: float = 1e-8,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, beta_1=beta_1, beta_2=beta_2, beta_3=beta_3, epsilon=epsilon, **kwargs)
