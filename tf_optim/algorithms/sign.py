"""AddSign and PowerSign (Bello et al., 2017): larger steps where the gradient agrees with its average."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ..arguments import DECAY, NON_NEGATIVE
from ..optimizer import Optimizer
from ..registry import register
from ..rule import Result, Rule, Settings, State, Tensor, elementwise, keeps


def _agreement(g: Tensor, s: State, h: Settings) -> tuple[Tensor, State]:
    m = h.beta.average(s["momentum"], g)
    return h.sign_decay * tf.sign(g) * tf.sign(m), {"momentum": m}


@elementwise
def add_sign(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    """m ← βm + (1-β)g;  w ← w - lr·g·(α + sign_decay·sign(g)·sign(m))."""
    agreement, state = _agreement(g, s, h)
    return w - h.lr * g * (h.alpha + agreement), state


@elementwise
def power_sign(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    """m ← βm + (1-β)g;  w ← w - lr·g·exp(logbase·sign_decay·sign(g)·sign(m))."""
    agreement, state = _agreement(g, s, h)
    return w - h.lr * g * tf.exp(h.logbase * agreement), state


@register("classic")
class AddSign(Optimizer):
    """Scales each gradient by α ± `sign_decay`."""

    rule = Rule(add_sign, keeps("momentum"), rowwise=True)
    ranges = {"alpha": NON_NEGATIVE, "sign_decay": NON_NEGATIVE, "beta": DECAY}

    def __init__(
        self, learning_rate: Any = 0.1, alpha: float = 1.0, sign_decay: float = 1.0, beta: float = 0.9, **kwargs: Any
    ) -> None:
        super().__init__(learning_rate, alpha=alpha, sign_decay=sign_decay, beta=beta, **kwargs)


@register("classic")
class PowerSign(Optimizer):
    """Scales each gradient by base^±`sign_decay`. `logbase` is the base's logarithm: 1 for e."""

    rule = Rule(power_sign, keeps("momentum"), rowwise=True)
    ranges = {"logbase": NON_NEGATIVE, "sign_decay": NON_NEGATIVE, "beta": DECAY}

    def __init__(
        self, learning_rate: Any = 0.1, logbase: float = 1.0, sign_decay: float = 1.0, beta: float = 0.9, **kwargs: Any
    ) -> None:
        super().__init__(learning_rate, logbase=logbase, sign_decay=sign_decay, beta=beta, **kwargs)
