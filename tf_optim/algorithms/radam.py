"""Rectified Adam (Liu et al., 2020)."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ..optimizer import Optimizer
from ..registry import register
from ..rule import Result, Rule, Settings, State, Tensor, elementwise, keeps
from .adam import MOMENT_RANGES, moments


def _rectifier(h: Settings) -> State:
    """ρ∞ = 2/(1-β₂) - 1;  ρ = ρ∞ - 2t·β₂ᵗ/(1-β₂ᵗ);  r = √((ρ-4)(ρ-2)ρ∞ / ((ρ∞-4)(ρ∞-2)ρ)), or 0 while ρ ≤ 5."""
    limit = 2 / h.beta_2.rest - 1
    rho = limit - 2 * h.t * (h.beta_2.gain - 1)
    r = tf.sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
    return {"rectifier": tf.where(rho > 5, r, 0.0)}


@elementwise
def radam(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    """w ← w - lr·m̂·r·√(1-β₂ᵗ) / (√v + ε), or w - lr·m̂ while r is 0."""
    m, v = moments(g, s, h)
    adaptive = h.rectifier * h.beta_2.root / (tf.sqrt(v) + h.epsilon)
    return w - (h.lr * h.beta_1.gain) * m * tf.where(h.rectifier > 0, adaptive, 1.0), {"momentum": m, "velocity": v}


@register("newer")
class RAdam(Optimizer):
    """Adam with a warm-up of its own, as in torch."""

    rule = Rule(radam, keeps("momentum", "velocity"), _rectifier, rowwise=True)
    ranges = MOMENT_RANGES

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, beta_1=beta_1, beta_2=beta_2, epsilon=epsilon, **kwargs)
