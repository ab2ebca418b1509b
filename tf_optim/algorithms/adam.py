"""Adam (Kingma and Ba, 2015), with decoupled decay, and for embedding tables."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ..arguments import DECAY, FLAG, NON_NEGATIVE
from ..optimizer import Optimizer
from ..registry import register
from ..rule import Result, Rule, Settings, Shape, Slot, State, Tensor


def moments(g: Tensor, s: State, h: Settings) -> tuple[Tensor, Tensor]:
    """m ← β₁m + (1-β₁)g;  v ← β₂v + (1-β₂)g²."""
    return h.beta_1.average(s["momentum"], g), h.beta_2.average(s["velocity"], g * g)


def direction(m: Tensor, v: Tensor, h: Settings) -> Tensor:
    """m̂ / (√v̂ + ε)."""
    return m * h.beta_1.gain / (tf.sqrt(v * h.beta_2.gain) + h.epsilon)


def adam(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    """w ← w - lr·m̂·√(1-β₂ᵗ) / (√v + ε); with `epsilon_after_correction`, w ← w - lr·m̂ / (√v̂ + ε).

    Nesterov takes β₁m + (1-β₁)g for m, and AMSGrad the largest v so far for v.
    """
    m, v = moments(g, s, h)
    state = {"momentum": m, "velocity": v}
    if "velocity_hat" in s:
        v = state["velocity_hat"] = tf.maximum(s["velocity_hat"], v)
    if getattr(h, "nesterov", False):
        m = h.beta_1.average(m, g)
    epsilon = h.epsilon * h.beta_2.root if h.epsilon_after_correction else h.epsilon
    return w - (h.lr * h.beta_1.gain * h.beta_2.root) * m / (tf.sqrt(v) + epsilon), state


def _slots(h: Settings, shape: Shape) -> list[Slot]:
    return [Slot("momentum"), Slot("velocity"), *[Slot("velocity_hat")] * h.amsgrad]


MOMENT_RANGES = {"beta_1": DECAY, "beta_2": DECAY, "epsilon": NON_NEGATIVE}


@register("drop-in", epsilon=1e-8, weight_decay_mode="l2")
class Adam(Optimizer):
    """Keras's Adam. `epsilon_after_correction=True` puts ε where torch and optax have it."""

    rule = Rule(adam, _slots, rowwise=True)
    ranges = {**MOMENT_RANGES, "amsgrad": FLAG, "nesterov": FLAG, "epsilon_after_correction": FLAG}

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        *args: Any,
        nesterov: bool = False,
        epsilon_after_correction: bool = False,
        **kwargs: Any,
    ) -> None:
        kwargs.update(amsgrad=amsgrad, nesterov=nesterov, epsilon_after_correction=epsilon_after_correction)
        super().__init__(learning_rate, *args, beta_1=beta_1, beta_2=beta_2, epsilon=epsilon, **kwargs)


@register("drop-in", epsilon=1e-8, epsilon_after_correction=True)
class AdamW(Optimizer):
    """Keras's AdamW (Loshchilov and Hutter, 2019): w ← w - lr·weight_decay·w, then Adam's step."""

    rule = Adam.rule
    ranges = {**MOMENT_RANGES, "amsgrad": FLAG, "epsilon_after_correction": FLAG}
    defaults = {"weight_decay": 0.004}

    def __init__(
        self,
        learning_rate: Any = 0.001,
        weight_decay: float = 0.004,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        *args: Any,
        epsilon_after_correction: bool = False,
        **kwargs: Any,
    ) -> None:
        if weight_decay is None:
            raise ValueError("`weight_decay` of AdamW must be a number in [0, inf); got None.")
        kwargs.update(weight_decay=weight_decay, amsgrad=amsgrad, epsilon_after_correction=epsilon_after_correction)
        super().__init__(learning_rate, *args, beta_1=beta_1, beta_2=beta_2, epsilon=epsilon, **kwargs)


@register("embeddings")
class LazyAdam(Adam):
    """Adam with `lazy=True`: only the rows in the batch move. The bias correction counts all steps."""

    defaults = {"lazy": True}
