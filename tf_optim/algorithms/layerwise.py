"""LAMB (You et al., 2020) and LARS (You et al., 2017): each tensor's step is sized by its norm."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ..arguments import FLAG, FRACTION, NON_NEGATIVE, POSITIVE
from ..optimizer import Optimizer
from ..registry import register
from ..rule import Result, Rule, Settings, State, Tensor, keeps, norm
from .adam import MOMENT_RANGES, direction, moments
from .sgd import momentum


def lamb(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    """u = m̂ / (√v̂ + ε) + wd·w;  w ← w - lr·u·‖w‖/‖u‖. The ratio is 1 if either norm is 0."""
    m, v = moments(g, s, h)
    u = direction(m, v, h) + h.weight_decay * w
    size, length = norm(w), norm(u)
    trust = tf.where((size > 0) & (length > 0), size / length, 1.0)
    return w - (h.lr * trust) * u, {"momentum": m, "velocity": v}


def lars(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    """q = trust_coefficient·‖w‖ / (‖g‖ + wd·‖w‖ + ε), or 1 if ‖w‖ or ‖g‖ is 0; Momentum's step on q·(g + wd·w)."""
    size, length = norm(w), norm(g)
    ratio = h.trust_coefficient * size / (length + h.weight_decay * size + h.epsilon)
    trust = tf.where((size > 0) & (length > 0), ratio, 1.0)
    return momentum(w, trust * (g + h.weight_decay * w), s, h.replace(dampening=tf.zeros_like(h.lr)))


@register("newer")
class Lamb(Optimizer):
    """Adam for large batches, as in optax: the decay is inside the trust ratio."""

    rule = Rule(lamb, keeps("momentum", "velocity"), rowwise=False, decays_inside=True)
    ranges = MOMENT_RANGES

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-6,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, beta_1=beta_1, beta_2=beta_2, epsilon=epsilon, **kwargs)


@register("newer")
class Lars(Optimizer):
    """Momentum for large batches, as in timm with `always_adapt`: the rate is outside the buffer."""

    rule = Rule(lars, keeps("momentum"), rowwise=False, decays_inside=True)
    ranges = {"momentum": FRACTION, "nesterov": FLAG, "trust_coefficient": POSITIVE, "epsilon": NON_NEGATIVE}

    def __init__(
        self,
        learning_rate: Any = 1.0,
        momentum: float = 0.9,
        nesterov: bool = False,
        trust_coefficient: float = 0.001,
        epsilon: float = 1e-8,
        **kwargs: Any,
    ) -> None:
        kwargs.update(trust_coefficient=trust_coefficient, epsilon=epsilon)
        super().__init__(learning_rate, momentum=momentum, nesterov=nesterov, **kwargs)
