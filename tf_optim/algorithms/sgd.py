"""Gradient descent with momentum, with the rate inside the buffer or outside it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from ..arguments import FLAG, FRACTION
from ..optimizer import Optimizer
from ..registry import register
from ..rule import Drift, Result, Rule, Settings, Shape, Slot, State, Tensor, elementwise


def velocity_step(g: Tensor, velocity: Tensor, h: Settings) -> tuple[Tensor, Tensor]:
    """v ← μv - lr·g. The step is v, or μv - lr·g with Nesterov."""
    velocity = h.momentum * velocity - h.lr * g
    return h.momentum * velocity - h.lr * g if h.nesterov else velocity, velocity


@elementwise
def sgd(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    """w ← w + `velocity_step`; without momentum, w ← w - lr·g."""
    if "momentum" not in s:
        return w - h.lr * g, {}
    step, velocity = velocity_step(g, s["momentum"], h)
    return w + step, {"momentum": velocity}


@elementwise
def momentum(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    """a ← μa + (1 - dampening)·g, undamped at first;  w ← w - lr·a, or w - lr·(g + μa) with Nesterov."""
    if "momentum" not in s:
        return sgd(w, g, s, h)
    undamped = h.first | tf.equal(h.momentum, 0)
    a = h.momentum * s["momentum"] + tf.where(undamped, tf.ones_like(h.dampening), 1 - h.dampening) * g
    return w - h.lr * (g + h.momentum * a if h.nesterov else a), {"momentum": a}


def buffer_drift(gain: Callable[[Settings], Tensor], **decays: str) -> Drift:
    """Without a gradient the buffer shrinks by μ, and then `gain` times the buffer is added to w."""
    return Drift(
        decays={"momentum": "momentum", **decays},
        series=[lambda h: (gain(h), h.momentum)],
        distance=lambda s, sums: sums[0] * s.get("momentum", 0.0),
    )


def _look_ahead(h: Settings) -> Tensor:
    return h.momentum if h.nesterov else tf.ones_like(h.momentum)


def _buffer(h: Settings, shape: Shape) -> list[Slot]:
    return [Slot("momentum")] if h.momentum else []


@register("drop-in")
class SGD(Optimizer):
    """Keras's SGD, which is also Caffe2's: the buffer holds past steps, each with the rate of its time."""

    rule = Rule(
        sgd, _buffer, zero_gradient_is_noop=lambda slots: not slots, rowwise=True, drift=buffer_drift(_look_ahead)
    )
    ranges = {"momentum": FRACTION, "nesterov": FLAG}

    def __init__(
        self, learning_rate: Any = 0.01, momentum: float = 0.0, nesterov: bool = False, *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(learning_rate, *args, momentum=momentum, nesterov=nesterov, **kwargs)


@register("classic", weight_decay_mode="l2")
class Momentum(Optimizer):
    """The SGD of torch and MindSpore: the buffer holds past gradients, so a new rate acts at once."""

    rule = Rule(
        momentum,
        _buffer,
        zero_gradient_is_noop=lambda slots: not slots,
        rowwise=True,
        drift=buffer_drift(lambda h: -h.lr * _look_ahead(h)),
    )
    ranges = {"momentum": FRACTION, "nesterov": FLAG, "dampening": FRACTION}

    def __init__(
        self,
        learning_rate: Any = 0.01,
        momentum: float = 0.9,
        nesterov: bool = False,
        dampening: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, momentum=momentum, nesterov=nesterov, dampening=dampening, **kwargs)

    def check_settings(self, h: Settings) -> None:
        super().check_settings(h)
        if h.nesterov and h.dampening:
            raise ValueError(f"`nesterov=True` needs `dampening=0`; got {h.dampening}.")
