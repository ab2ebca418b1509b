"""Adan (Xie et al., 2022)."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_optim._utils.rates import Rate
from tf_optim.algorithms.adam import MOMENT_RANGES
from tf_optim.arguments import DECAY
from tf_optim.optimizer import Optimizer
from tf_optim.registry import register
from tf_optim.rule import Result, Rule, Settings, State, Tensor, elementwise, keeps


@elementwise
def adan(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    d = tf.where(h.first, tf.zeros_like(g), g - s["gradient"])
    m = h.beta_1.average(s["momentum"], g)
    v = h.beta_2.average(s["difference"], d)
    n = h.beta_3.average(s["velocity"], tf.square(g + h.beta_2.rate * d))
    u = (h.beta_1.gain * m + (h.beta_2.rate * h.beta_2.gain) * v) / (
        tf.sqrt(n * h.beta_3.gain) + h.epsilon
    )
    w = (w - h.lr * u) / (1 + h.lr * h.weight_decay)
    return w, {"momentum": m, "difference": v, "velocity": n, "gradient": g}


@register("newer")
class Adan(Optimizer):
    """Adaptive Nesterov momentum.

    Besides the gradient, it averages the gradient's change from step to step, and uses that to look
    ahead. It keeps four slots of state, twice as many as Adam.

    Update rule:
        ```python
        d = g - last_g if t > 1 else 0
        m = beta_1 * m + (1 - beta_1) * g
        v = beta_2 * v + (1 - beta_2) * d
        n = beta_3 * n + (1 - beta_3) * (g + beta_2 * d)**2
        m_hat, v_hat = m / (1 - beta_1**t), v / (1 - beta_2**t)
        u = (m_hat + beta_2 * v_hat) / (sqrt(n / (1 - beta_3**t)) + epsilon)
        w = (w - lr * u) / (1 + lr * weight_decay)
        last_g = g
        ```

    Where to start:
        Start at the learning rate that you use for AdamW, with a warm-up, and try higher ones: the
        authors use several times AdamW's, and mostly a weight decay of 0.02.

    Other libraries:
        It follows timm's `Adan`. Each beta is the weight of the old value, which is 1 minus the
        paper's. Keras and `torch.optim` have none.

    Example:
        ```python
        optimizer = tf_optim.Adan(learning_rate=5e-3, weight_decay=0.02)
        model.compile(optimizer=optimizer, loss="mse")
        model.fit(x, y)
        ```

    Args:
        learning_rate: Float, schedule, callable, list or variable. The learning rate;
            `tf_optim.Optimizer` describes these forms. Defaults to `0.001`.
        beta_1: Float in `[0, 1)`, a schedule or a callable. The decay factor of the first moment,
            which is the moving average of the gradient. Defaults to `0.98`.
        beta_2: Float in `[0, 1)`, a schedule or a callable. The decay factor of the moving average
            of the gradient's change. Defaults to `0.92`.
        beta_3: Float in `[0, 1)`, a schedule or a callable. The decay factor of the second moment.
            Defaults to `0.99`.
        epsilon: Float >= 0, a schedule or a callable. A small constant that keeps the denominator
            away from zero. Defaults to `1e-08`.
        **kwargs: The arguments of every optimizer, such as `clipnorm`, `groups` and `use_ema`.

    References:
        - Xie, Zhou, Li, Lin and Yan, 2022, "Adan: Adaptive Nesterov Momentum Algorithm for Faster
          Optimizing Deep Models". <https://arxiv.org/abs/2208.06677>
    """

    rule = Rule(
        adan,
        keeps("momentum", "difference", "velocity", "gradient"),
        decays_inside=True,
        rowwise=True,
    )
    ranges = {**MOMENT_RANGES, "beta_3": DECAY}

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: Rate = 0.98,
        beta_2: Rate = 0.92,
        beta_3: Rate = 0.99,
        epsilon: Rate = 1e-8,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            learning_rate, beta_1=beta_1, beta_2=beta_2, beta_3=beta_3, epsilon=epsilon, **kwargs
        )
