"""Yogi (Zaheer et al., 2018)."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ..optimizer import Optimizer
from ..rates import Rate
from ..registry import register
from ..rule import Result, Rule, Settings, Slot, State, Tensor, elementwise
from .adam import MOMENT_RANGES, direction

START = 1e-6


@elementwise
def yogi(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    m = h.beta_1.average(s["momentum"], g)
    v = s["velocity"] - h.beta_2.rest * tf.sign(s["velocity"] - g * g) * (g * g)
    return w - h.lr * direction(m, v, h), {"momentum": m, "velocity": v}


@register("newer")
class Yogi(Optimizer):
    """Adam whose second moment changes additively.

    When gradients become small, Adam's second moment falls quickly and its steps can jump. Yogi's moves
    by an amount that depends only on the new gradient, so the step size rises slowly.

    Update rule:
        ```python
        # m starts at 1e-6
        # v starts at 1e-6
        m = beta_1 * m + (1 - beta_1) * g
        v = v - (1 - beta_2) * sign(v - g**2) * g**2
        m_hat, v_hat = m / (1 - beta_1**t), v / (1 - beta_2**t)
        w = w - lr * m_hat / (sqrt(v_hat) + epsilon)
        ```

    Where to start:
        Start with the defaults. Both the learning rate and `epsilon` are much higher than Adam's, as in
        the paper, so do not copy Adam's values.

    Other libraries:
        It follows optax's `yogi`, and takes the place of TensorFlow Addons' class. Keras and
        `torch.optim` have none.

    Example:
        ```python
        optimizer = tf_optim.Yogi(learning_rate=1e-2)
        model.compile(optimizer=optimizer, loss="mse")
        model.fit(x, y)
        ```

    Args:
        beta_2: How slowly the second moment changes: it moves by `1 - beta_2` times the squared
            gradient.

    References:
        - Zaheer, Reddi, Sachan, Kale and Kumar, 2018, "Adaptive Methods for Nonconvex Optimization",
          NeurIPS.
    """

    rule = Rule(yogi, lambda h, shape: [Slot("momentum", START), Slot("velocity", START)], rowwise=True)
    ranges = MOMENT_RANGES

    def __init__(
        self,
        learning_rate: Any = 0.01,
        beta_1: Rate = 0.9,
        beta_2: Rate = 0.999,
        epsilon: Rate = 1e-3,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, beta_1=beta_1, beta_2=beta_2, epsilon=epsilon, **kwargs)
