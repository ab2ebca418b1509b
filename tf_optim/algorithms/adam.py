"""Adam (Kingma and Ba, 2015), with decoupled decay, and for embedding tables."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from ..arguments import DECAY, FLAG, NON_NEGATIVE
from ..optimizer import Optimizer
from ..rates import first_value
from ..registry import register
from ..rule import Drift, Result, Rule, Settings, Shape, Slot, State, Tensor, elementwise


def moments(g: Tensor, s: State, h: Settings) -> tuple[Tensor, Tensor]:
    """m ← β₁m + (1-β₁)g;  v ← β₂v + (1-β₂)g². Where v has one number a row, it takes the row's mean of g²."""
    axes = list(range(s["velocity"].shape.rank or 0, g.shape.rank or 0))
    squares = tf.reduce_mean(g * g, axes) if axes else g * g
    return h.beta_1.average(s["momentum"], g), h.beta_2.average(s["velocity"], squares)


def _root(v: Tensor, m: Tensor) -> Tensor:
    """√v, shaped to broadcast against m."""
    extra = (m.shape.rank or 0) - (v.shape.rank or 0)
    return tf.sqrt(v)[(..., *[None] * extra)] if extra else tf.sqrt(v)


def direction(m: Tensor, v: Tensor, h: Settings) -> Tensor:
    """m̂ / (√v̂ + ε)."""
    return m * h.beta_1.gain / (tf.sqrt(v * h.beta_2.gain) + h.epsilon)


@elementwise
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
    return w - _step_size(h) * m / (_root(v, m) + _epsilon(h)), state


def _step_size(h: Settings) -> Tensor:
    return h.lr * h.beta_1.gain * h.beta_2.root


def _epsilon(h: Settings) -> Tensor:
    return h.epsilon * h.beta_2.root if h.epsilon_after_correction else h.epsilon


# The j-th step without a gradient takes aⱼ·β₁ʲ·m / (bʲ·√v + εⱼ) from w, where a is `_step_size` and b is √β₂. That is
# cⱼ·m / (√v + 1/zⱼ²), with cⱼ = aⱼ·(β₁/b)ʲ and zⱼ = √(bʲ/εⱼ). Gauss quadrature in z replaces all the steps by two,
# which it finds from the sums of cⱼ·zⱼᵏ for k = 0 to 3. It is exact for √v ≫ ε.
_TINY = 1e-30  # stands in for an ε of zero


def _drift_series(k: int, h: Settings) -> tuple[Tensor, Tensor]:
    b = tf.ones_like(h.lr) if h.amsgrad else tf.sqrt(h.beta_2.rate)
    gain = _step_size(h) * (h.beta_1.rate if getattr(h, "nesterov", False) else 1.0)
    return gain * tf.maximum(_epsilon(h), _TINY) ** (-k / 2), tf.math.divide_no_nan(h.beta_1.rate, b) * b ** (k / 2)


def _gauss_quadrature(sums: Sequence[Tensor]) -> list[Tensor]:
    """The two steps' c, and their 1/z²."""
    total = sums[0]
    mean, second, third = (tf.where(tf.equal(total, 0), tf.ones_like(x), x / total) for x in sums[1:])
    variance = second - mean * mean
    varies = variance > 1e-10 * second  # anything less is rounding, and the steps are alike
    shift = tf.where(varies, (third - mean * (3 * variance + mean * mean)) / (2 * variance), tf.zeros_like(mean))
    spread = tf.where(varies, tf.sqrt(shift * shift + variance), 1e-9 * mean)
    lower = total * (0.5 + tf.math.divide_no_nan(shift, 2 * spread))  # long ago, the later sums may have underflowed
    return [lower, total - lower, *(1.0 / tf.square(mean + shift + x) for x in (-spread, spread))]


def _drift_distance(s: State, numbers: Sequence[Tensor]) -> Tensor:
    root, (c1, c2) = _root(s.get("velocity_hat", s["velocity"]), s["momentum"]), numbers[:2]
    epsilon1, epsilon2 = (tf.maximum(x, _TINY) for x in numbers[2:])
    return -s["momentum"] * (c1 / (root + epsilon1) + c2 / (root + epsilon2))


_DRIFT = Drift(
    decays={"momentum": "beta_1", "velocity": "beta_2"},
    series=[functools.partial(_drift_series, k) for k in range(4)],
    prepare=_gauss_quadrature,
    distance=_drift_distance,
)


def _check_catch_up(h: Settings) -> None:
    if h.catch_up and not h.amsgrad and (beta_2 := first_value(h.beta_2)) < (beta_1 := first_value(h.beta_1)):
        raise ValueError(
            f"`catch_up` needs `beta_2` ≥ `beta_1`; got {beta_2} and {beta_1}. Otherwise v fades so fast that "
            "the missed steps have no accurate closed form."
        )


def _slots(h: Settings, shape: Shape) -> list[Slot]:
    """`shape` is that of the second moments."""
    return [Slot("momentum"), Slot("velocity", shape=shape), *[Slot("velocity_hat", shape=shape)] * h.amsgrad]


MOMENT_RANGES = {"beta_1": DECAY, "beta_2": DECAY, "epsilon": NON_NEGATIVE}


@register("drop-in", epsilon=1e-8, weight_decay_mode="l2")
class Adam(Optimizer):
    """Keras's Adam. `epsilon_after_correction=True` puts ε where torch and optax have it."""

    rule = Rule(adam, _slots, rowwise=True, drift=_DRIFT)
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

    def check_settings(self, h: Settings) -> None:
        super().check_settings(h)
        _check_catch_up(h)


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

    def check_settings(self, h: Settings) -> None:
        super().check_settings(h)
        _check_catch_up(h)


@register("embeddings")
class LazyAdam(Adam):
    """Adam with `lazy=True`: only the rows in the batch move. The bias correction counts all steps."""

    defaults = {"lazy": True}


@register("embeddings")
class RowWiseAdam(Adam):
    """Adam with half the state: a row (axis 0) has one second moment, of its mean squared gradient. Lazy by default."""

    rule = Rule(adam, lambda h, shape: _slots(h, shape[:1]), rowwise=True, drift=_DRIFT)
    defaults = {"lazy": True}
