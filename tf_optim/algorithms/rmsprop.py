"""RMSprop (Tieleman and Hinton, 2012), and Graves's centered form."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_optim._utils.rates import Rate
from tf_optim.algorithms.sgd import buffer_drift
from tf_optim.arguments import DECAY, FLAG, FRACTION, NON_NEGATIVE, static
from tf_optim.optimizer import Optimizer
from tf_optim.registry import register
from tf_optim.rule import Result, Rule, Settings, Shape, Slot, State, Tensor, elementwise


@elementwise
def rmsprop(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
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
    slots = [Slot("velocity", h.initial_mean_square)]
    if h.momentum:
        slots.append(Slot("momentum"))
    if h.centered:
        slots.append(Slot("average_gradient"))
    return slots


@register("drop-in", epsilon=1e-10, initial_mean_square=1.0, weight_decay_mode="l2")
class RMSprop(Optimizer):
    """The RMSprop optimizer.

    It divides each gradient by the root of a moving average of its square. Without momentum it
    keeps one slot of state. It is common in reinforcement learning, and in the recipes of MobileNet
    and EfficientNet.

    Update rule:
        ```python
        # v starts at initial_mean_square
        v = rho * v + (1 - rho) * g**2
        c = rho * c + (1 - rho) * g if centered else 0
        b = momentum * b + lr * g / sqrt(maximum(v - c**2, 0) + epsilon)
        w = w - b
        ```

    Where to start:
        Try a learning rate of 1e-3. There is no bias correction, so the first steps are large; a
        warm-up or `initial_mean_square=1.0` softens them. A momentum of 0.9 makes the steps up to
        ten times larger.

    Other libraries:
        It has the arguments and the update of `keras.optimizers.RMSprop`. `initial_mean_square=1.0`
        starts it as MindSpore and TensorFlow 1 do. `torch.optim.RMSprop` differs: it adds `epsilon`
        after the root, and keeps the learning rate out of the momentum buffer.

    Example:
        ```python
        optimizer = tf_optim.RMSprop(learning_rate=1e-3)
        model.compile(optimizer=optimizer, loss="mse")
        model.fit(x, y)
        ```

    Args:
        learning_rate: Float, schedule, callable, list or variable. The learning rate;
            `tf_optim.Optimizer` describes these forms. Defaults to `0.001`.
        rho: Float in `[0, 1)`, a schedule or a callable. The decay factor of the moving average of
            the squared gradient. Defaults to `0.9`.
        momentum: Float in `[0, 1]`, a schedule or a callable. The decay factor of the momentum
            buffer. With 0 there is no buffer. Defaults to `0.0`.
        epsilon: Float >= 0, a schedule or a callable. A small constant that keeps the denominator
            away from zero. Defaults to `1e-07`. `create_optimizer` passes `1e-10` by default.
        centered: Boolean. Whether to divide by the gradient's standard deviation instead of its
            root mean square. That takes another slot of state, and cannot be combined with
            `state_dtype="int8"`. Defaults to `False`.
        initial_mean_square: Float >= 0. The value that the average of the squared gradient starts
            from. Defaults to `0.0`. `create_optimizer` passes `1.0` by default.
        **kwargs: The arguments of every optimizer, such as `clipnorm`, `groups` and `use_ema`.

    References:
        - Tieleman and Hinton, 2012, "Lecture 6.5: RMSprop", in the course Neural Networks for
          Machine Learning.
        - Graves, 2013, "Generating Sequences With Recurrent Neural Networks", for the centered
          form.
          <https://arxiv.org/abs/1308.0850>
    """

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
        rho: Rate = 0.9,
        momentum: Rate = 0.0,
        epsilon: Rate = 1e-7,
        centered: bool = False,
        *args: Any,
        initial_mean_square: float = 0.0,
        **kwargs: Any,
    ) -> None:
        kwargs.update(centered=centered, initial_mean_square=initial_mean_square)
        super().__init__(
            learning_rate, *args, rho=rho, momentum=momentum, epsilon=epsilon, **kwargs
        )

    def check_settings(self, h: Settings) -> None:
        super().check_settings(h)
        if h.centered and h.state_dtype == "int8":
            raise ValueError(
                "Centered RMSprop cannot take `state_dtype='int8'`: it divides by the difference "
                "of two slots, which rounding would take to zero."
            )
