"""Nadam (Dozat, 2016)."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ..arguments import NON_NEGATIVE
from ..optimizer import Optimizer
from ..registry import register
from ..rule import Result, Rule, Settings, Slot, State, Tensor, elementwise, scalar_slot
from .adam import MOMENT_RANGES, moments


def _schedule(h: Settings) -> State:
    """μ_t = β₁(1 - ½·0.96^(t·momentum_decay))."""
    now, following = (h.beta_1.rate * (1 - 0.5 * 0.96 ** (t * h.momentum_decay)) for t in (h.t, h.t + 1))
    return {"mu": now, "next_mu": following}


@elementwise
def nadam(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    """P ← P·μ_t;  w ← w - lr·(μ_{t+1}·m / (1 - P·μ_{t+1}) + (1-μ_t)·g / (1-P)) / (√v̂ + ε)."""
    m, v = moments(g, s, h)
    product = s["product"] * h.mu
    ahead = h.next_mu / (1 - product * h.next_mu) * m + (1 - h.mu) / (1 - product) * g
    w = w - h.lr * ahead / (tf.sqrt(v * h.beta_2.gain) + h.epsilon)
    return w, {"momentum": m, "velocity": v, "product": product}


@register("drop-in", epsilon=1e-8, momentum_decay=0.004, weight_decay_mode="l2")
class Nadam(Optimizer):
    """Keras's Nadam. `momentum_decay=0.004` gives the paper's and torch's schedule of the momentum."""

    rule = Rule(
        nadam,
        lambda h, shape: [Slot("momentum"), Slot("velocity"), scalar_slot("product", 1.0)],
        _schedule,
        rowwise=True,
    )
    ranges = {**MOMENT_RANGES, "momentum_decay": NON_NEGATIVE}

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        *args: Any,
        momentum_decay: float = 1.0,
        **kwargs: Any,
    ) -> None:
        kwargs.update(momentum_decay=momentum_decay)
        super().__init__(learning_rate, *args, beta_1=beta_1, beta_2=beta_2, epsilon=epsilon, **kwargs)
