"""AdaBelief (Zhuang et al., 2020)."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ..optimizer import Optimizer
from ..rates import Rate
from ..registry import register
from ..rule import Result, Rule, Settings, State, Tensor, elementwise, keeps
from .adam import MOMENT_RANGES, direction


@elementwise
def adabelief(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    m = h.beta_1.average(s["momentum"], g)
    v = h.beta_2.average(s["velocity"], tf.square(g - m)) + h.epsilon
    return w - h.lr * direction(m, v, h), {"momentum": m, "velocity": v}


@register("newer")
class AdaBelief(Optimizer):
    """Adam that divides by the gradient's spread about its average.

    Steps are large where successive gradients agree, and small where they scatter. It has as much state
    as Adam.

    Update rule:
        ```python
        m = beta_1 * m + (1 - beta_1) * g
        v = beta_2 * v + (1 - beta_2) * (g - m)**2 + epsilon
        m_hat, v_hat = m / (1 - beta_1**t), v / (1 - beta_2**t)
        w = w - lr * m_hat / (sqrt(v_hat) + epsilon)
        ```

    Where to start:
        Start at the learning rate that you use for Adam. `epsilon` also adds up in `v`, so it has far
        more effect than Adam's: do not copy Adam's value.

    Other libraries:
        It follows optax's `adabelief` and timm's, without the rectification that some versions add.
        Keras and `torch.optim` have none.

    Example:
        ```python
        optimizer = tf_optim.AdaBelief(learning_rate=1e-3)
        model.compile(optimizer=optimizer, loss="mse")
        model.fit(x, y)
        ```

    Args:
        beta_2: The decay factor of the moving average of the gradient's squared deviation from the
            first moment.
        epsilon: A small constant that is added to the second moment in each step, and to the
            denominator.

    References:
        - Zhuang et al., 2020, "AdaBelief Optimizer: Adapting Stepsizes by the Belief in Observed
          Gradients". <https://arxiv.org/abs/2010.07468>
    """

    rule = Rule(adabelief, keeps("momentum", "velocity"), rowwise=True)
    ranges = MOMENT_RANGES

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: Rate = 0.9,
        beta_2: Rate = 0.999,
        epsilon: Rate = 1e-16,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, beta_1=beta_1, beta_2=beta_2, epsilon=epsilon, **kwargs)
