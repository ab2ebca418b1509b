"""Adamax (Kingma and Ba, 2015)."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ..optimizer import Optimizer
from ..registry import register
from ..rule import Result, Rule, Settings, Slot, State, Tensor, elementwise
from .adam import MOMENT_RANGES


@elementwise
def adamax(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    """m ← β₁m + (1-β₁)g;  u ← max(β₂u, |g|);  w ← w - lr·m̂ / (u + ε)."""
    m = h.beta_1.average(s["momentum"], g)
    u = tf.maximum(h.beta_2.rate * s["norm"], tf.abs(g))
    return w - (h.lr * h.beta_1.gain) * m / (u + h.epsilon), {"momentum": m, "norm": u}


@register("drop-in")
class Adamax(Optimizer):
    """Keras's Adamax: Adam with a decaying maximum in place of the root mean square."""

    # In int8, m's errors would go by its largest neighbour. Only a square's least code is large enough to bound them.
    rule = Rule(adamax, lambda h, shape: [Slot("momentum", quantizable=False), Slot("norm")], rowwise=True)
    ranges = MOMENT_RANGES

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, *args, beta_1=beta_1, beta_2=beta_2, epsilon=epsilon, **kwargs)
