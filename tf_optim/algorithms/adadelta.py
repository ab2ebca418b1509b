"""Adadelta (Zeiler, 2012)."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ..arguments import DECAY, NON_NEGATIVE
from ..optimizer import Optimizer
from ..registry import register
from ..rule import Result, Rule, Settings, Slot, State, Tensor, elementwise


@elementwise
def adadelta(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    """a ← ρa + (1-ρ)g²;  d = g·√(u+ε) / √(a+ε);  u ← ρu + (1-ρ)d²;  w ← w - lr·d."""
    a = h.rho.average(s["accumulated_grad"], g * g)
    d = g * tf.sqrt(s["accumulated_delta"] + h.epsilon) / tf.sqrt(a + h.epsilon)
    return w - h.lr * d, {"accumulated_grad": a, "accumulated_delta": h.rho.average(s["accumulated_delta"], d * d)}


@register("drop-in")
class Adadelta(Optimizer):
    """Keras's Adadelta. The paper's has `learning_rate=1.0`."""

    # Noise in a raises the mean of d², and u feeds that back into d until the steps run away.
    rule = Rule(
        adadelta,
        lambda h, shape: [Slot("accumulated_grad", quantizable=False), Slot("accumulated_delta")],
        rowwise=True,
    )
    ranges = {"rho": DECAY, "epsilon": NON_NEGATIVE}

    def __init__(
        self, learning_rate: Any = 0.001, rho: float = 0.95, epsilon: float = 1e-7, *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(learning_rate, *args, rho=rho, epsilon=epsilon, **kwargs)
