"""Adadelta (Zeiler, 2012)."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_optim._utils.rates import Rate
from tf_optim.arguments import DECAY, NON_NEGATIVE
from tf_optim.optimizer import Optimizer
from tf_optim.registry import register
from tf_optim.rule import Result, Rule, Settings, Slot, State, Tensor, elementwise


@elementwise
def adadelta(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    a = h.rho.average(s["accumulated_grad"], g * g)
    d = g * tf.sqrt(s["accumulated_delta"] + h.epsilon) / tf.sqrt(a + h.epsilon)
    return w - h.lr * d, {
        "accumulated_grad": a,
        "accumulated_delta": h.rho.average(s["accumulated_delta"], d * d),
    }


@register("drop-in")
class Adadelta(Optimizer):
    """The Adadelta optimizer.

    It scales each gradient by the size of recent steps over the size of recent gradients. Unlike
    Adagrad's, its steps do not keep shrinking.

    Update rule:
        ```python
        a = rho * a + (1 - rho) * g**2
        d = g * sqrt(u + epsilon) / sqrt(a + epsilon)
        u = rho * u + (1 - rho) * d**2
        w = w - lr * d
        ```

    Where to start:
        Pass a learning rate of 1.0, which gives the paper's method. The default is Keras's, and
        takes steps a thousand times smaller.

    Other libraries:
        It has the arguments and the update of `keras.optimizers.Adadelta`. `torch.optim.Adadelta`
        has the same update, with the defaults `learning_rate=1.0`, `rho=0.9` and `epsilon=1e-6`.

    Example:
        ```python
        optimizer = tf_optim.Adadelta(learning_rate=1.0)
        model.compile(optimizer=optimizer, loss="mse")
        model.fit(x, y)
        ```

    Args:
        learning_rate: Float, schedule, callable, list or variable. The learning rate;
            `tf_optim.Optimizer` describes these forms. Defaults to `0.001`.
        rho: Float in `[0, 1)`, a schedule or a callable. The decay factor of the moving averages of
            squared gradients and squared steps. Defaults to `0.95`.
        epsilon: Float >= 0, a schedule or a callable. A small constant under both square roots. It
            also sets the size of the first steps. Defaults to `1e-07`.
        **kwargs: The arguments of every optimizer, such as `clipnorm`, `groups` and `use_ema`.

    References:
        - Zeiler, 2012, "ADADELTA: An Adaptive Learning Rate Method".
          <https://arxiv.org/abs/1212.5701>
    """

    # Noise in a raises the mean of d², and u feeds that back into d until the steps run away.
    rule = Rule(
        adadelta,
        lambda h, shape: [Slot("accumulated_grad", quantizable=False), Slot("accumulated_delta")],
        rowwise=True,
    )
    rate_is_multiplier = True
    ranges = {"rho": DECAY, "epsilon": NON_NEGATIVE}

    def __init__(
        self,
        learning_rate: Any = 0.001,
        rho: Rate = 0.95,
        epsilon: Rate = 1e-7,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, *args, rho=rho, epsilon=epsilon, **kwargs)
