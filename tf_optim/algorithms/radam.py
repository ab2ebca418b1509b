"""Rectified Adam (Liu et al., 2020)."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ..optimizer import Optimizer
from ..rates import Rate
from ..registry import register
from ..rule import Result, Rule, Settings, State, Tensor, elementwise, keeps
from .adam import MOMENT_RANGES, moments


def _rectifier(h: Settings) -> State:
    """The factor on the adaptive step, or 0 while there is none."""
    limit = 2 / h.beta_2.rest - 1
    rho = limit - 2 * h.t * (h.beta_2.gain - 1)
    r = tf.sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
    return {"rectifier": tf.where(rho > 5, r, 0.0)}


@elementwise
def radam(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    m, v = moments(g, s, h)
    adaptive = h.rectifier * h.beta_2.root / (tf.sqrt(v) + h.epsilon)
    return w - (h.lr * h.beta_1.gain) * m * tf.where(h.rectifier > 0, adaptive, 1.0), {"momentum": m, "velocity": v}


@register("newer")
class RAdam(Optimizer):
    """Rectified Adam: Adam with a built-in warm-up.

    Early in a run, Adam's second moment rests on few gradients and is noisy. RAdam takes plain momentum
    steps at first, and then fades the adaptive steps in.

    Update rule:
        ```python
        m = beta_1 * m + (1 - beta_1) * g
        v = beta_2 * v + (1 - beta_2) * g**2
        limit = 2 / (1 - beta_2) - 1
        rho = limit - 2 * t * beta_2**t / (1 - beta_2**t)
        u = m / (1 - beta_1**t)
        if rho > 5:
            r = sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
            u = u * r * sqrt(1 - beta_2**t) / (sqrt(v) + epsilon)
        w = w - lr * u
        ```

    Where to start:
        Start at the learning rate that you use for Adam, without a warm-up. The built-in one lasts a
        few times `1 / (1 - beta_2)` steps, so lower `beta_2` for a short run.

    Other libraries:
        It follows `torch.optim.RAdam`, whose weight decay is `weight_decay_mode="l2"` by default. It
        takes the place of TensorFlow Addons' `RectifiedAdam`. Keras has none.

    Example:
        ```python
        optimizer = tf_optim.RAdam(learning_rate=1e-3)
        model.compile(optimizer=optimizer, loss="mse")
        model.fit(x, y)
        ```

    References:
        - Liu et al., 2020, "On the Variance of the Adaptive Learning Rate and Beyond".
          <https://arxiv.org/abs/1908.03265>
    """

    rule = Rule(radam, keeps("momentum", "velocity"), _rectifier, rowwise=True)
    ranges = MOMENT_RANGES

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: Rate = 0.9,
        beta_2: Rate = 0.999,
        epsilon: Rate = 1e-8,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, beta_1=beta_1, beta_2=beta_2, epsilon=epsilon, **kwargs)
