"""RMSprop (Tieleman and Hinton, 2012), and Graves's centered form."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ..arguments import DECAY, FLAG, FRACTION, NON_NEGATIVE, static
from ..optimizer import Optimizer
from ..registry import register
from ..rule import Result, Rule, Settings, Shape, Slot, State, Tensor, elementwise
from .sgd import buffer_drift


@elementwise
def rmsprop(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    """v ← ρv + (1-ρ)g²;  b ← μb + lr·g / √(v + ε);  w ← w - b.

    Centered: c ← ρc + (1-ρ)g, and v - c² under the root, where rounding may not take it below 0.
    """
    spread = h.rho.average(s["velocity"], g * g)
    state = {"velocity": spread}
    if "average_gradient" in s:
        mean = state["average_gradient"] = h.rho.average(s["average_gradient"], g)
        spread = tf.maximum(spread - mean * mean, 0.0)
    step = h.lr * g / tf.sqrt(spread + h.epsilon)
    if "momentum" in s:
        step = state["momentum"] = h.momentum * s["momentum"] + step
    return w - step, state


_DRIFT = buffer_drift(lambda h: -tf.ones_like(h.lr), velocity="rho", average_gradient="rho")


def _slots(h: Settings, shape: Shape) -> list[Slot]:
    extra = [Slot("momentum")] * bool(h.momentum) + [Slot("average_gradient")] * h.centered
    return [Slot("velocity", h.initial_mean_square), *extra]


@register("drop-in", epsilon=1e-10, initial_mean_square=1.0, weight_decay_mode="l2")
class RMSprop(Optimizer):
    """Keras's RMSprop. `initial_mean_square=1.0` starts it as MindSpore and TensorFlow 1 do."""

    rule = Rule(rmsprop, _slots, rowwise=True, drift=_DRIFT)
    ranges = {
        "rho": DECAY,
        "momentum": FRACTION,
        "epsilon": NON_NEGATIVE,
        "centered": FLAG,
        "initial_mean_square": static(NON_NEGATIVE),
    }

    def __init__(
        self,
        learning_rate: Any = 0.001,
        rho: float = 0.9,
        momentum: float = 0.0,
        epsilon: float = 1e-7,
        centered: bool = False,
        *args: Any,
        initial_mean_square: float = 0.0,
        **kwargs: Any,
    ) -> None:
        kwargs.update(centered=centered, initial_mean_square=initial_mean_square)
        super().__init__(learning_rate, *args, rho=rho, momentum=momentum, epsilon=epsilon, **kwargs)

    def check_settings(self, h: Settings) -> None:
        super().check_settings(h)
        if h.centered and h.state_dtype == "int8":
            raise ValueError(
                "Centered RMSprop cannot take `state_dtype='int8'`: it divides by the difference of two slots, which "
                "rounding would take to zero."
            )
