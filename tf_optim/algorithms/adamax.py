"""Adamax (Kingma and Ba, 2015)."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_optim._utils.rates import Rate
from tf_optim.algorithms.adam import MOMENT_RANGES
from tf_optim.optimizer import Optimizer
from tf_optim.registry import register
from tf_optim.rule import Result, Rule, Settings, Slot, State, Tensor, elementwise


@elementwise
def adamax(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    m = h.beta_1.average(s["momentum"], g)
    u = tf.maximum(h.beta_2.rate * s["norm"], tf.abs(g))
    return w - (h.lr * h.beta_1.gain) * m / (u + h.epsilon), {"momentum": m, "norm": u}


@register("drop-in")
class Adamax(Optimizer):
    """Adam with a decaying maximum in place of the root mean square.

    It divides by the largest recent gradient, so a sudden large gradient cannot cause a large step.

    Update rule:
        ```python
        m = beta_1 * m + (1 - beta_1) * g
        u = maximum(beta_2 * u, abs(g))
        w = w - lr / (1 - beta_1**t) * m / (u + epsilon)
        ```

    Where to start:
        The paper suggests a learning rate of 2e-3, twice its value for Adam.

    Other libraries:
        It has the arguments and the update of `keras.optimizers.Adamax`. torch and optax add
        `epsilon` inside the maximum, which matters only for gradients as small as it.

    Example:
        ```python
        optimizer = tf_optim.Adamax(learning_rate=2e-3)
        model.compile(optimizer=optimizer, loss="mse")
        model.fit(x, y)
        ```

    Args:
        learning_rate: Float, schedule, callable, list or variable. The learning rate;
            `tf_optim.Optimizer` describes these forms. Defaults to `0.001`.
        beta_1: Float in `[0, 1)`, a schedule or a callable. The decay factor of the first moment,
            which is the moving average of the gradient. Defaults to `0.9`.
        beta_2: Float in `[0, 1)`, a schedule or a callable. The decay factor of the running
            maximum. Defaults to `0.999`.
        epsilon: Float >= 0, a schedule or a callable. A small constant that keeps the denominator
            away from zero. Defaults to `1e-07`.
        **kwargs: The arguments of every optimizer, such as `clipnorm`, `groups` and `use_ema`.

    References:
        - Kingma and Ba, 2015, "Adam: A Method for Stochastic Optimization".
          <https://arxiv.org/abs/1412.6980>
    """

    # In int8, m's errors would go by its largest neighbour. Only a square's least code is large
    # enough to bound them.
    rule = Rule(
        adamax, lambda h, shape: [Slot("momentum", quantizable=False), Slot("norm")], rowwise=True
    )
    ranges = MOMENT_RANGES

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: Rate = 0.9,
        beta_2: Rate = 0.999,
        epsilon: Rate = 1e-7,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            learning_rate, *args, beta_1=beta_1, beta_2=beta_2, epsilon=epsilon, **kwargs
        )
