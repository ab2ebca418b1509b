"""Nadam (Dozat, 2016)."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_optim._utils.rates import Rate
from tf_optim.algorithms.adam import MOMENT_RANGES, moments
from tf_optim.arguments import NON_NEGATIVE
from tf_optim.optimizer import Optimizer
from tf_optim.registry import register
from tf_optim.rule import Result, Rule, Settings, Slot, State, Tensor, elementwise, scalar_slot


def _schedule(h: Settings) -> State:
    """Returns the momentum's weight in this step and the next."""
    now, following = (
        h.beta_1.rate * (1 - 0.5 * 0.96 ** (t * h.momentum_decay)) for t in (h.t, h.t + 1)
    )
    return {"mu": now, "next_mu": following}


@elementwise
def nadam(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    m, v = moments(g, s, h)
    product = s["product"] * h.mu
    ahead = h.next_mu / (1 - product * h.next_mu) * m + (1 - h.mu) / (1 - product) * g
    w = w - h.lr * ahead / (tf.sqrt(v * h.beta_2.gain) + h.epsilon)
    return w, {"momentum": m, "velocity": v, "product": product}


@register("drop-in", epsilon=1e-8, momentum_decay=0.004, weight_decay_mode="l2")
class Nadam(Optimizer):
    """Adam with Nesterov momentum.

    The step uses the momentum as it will be one step later. The momentum's weight rises from about
    half of `beta_1` to `beta_1` as training goes on.

    Update rule:
        ```python
        # p starts at 1
        mu = beta_1 * (1 - 0.5 * 0.96**(t * momentum_decay))
        next_mu = beta_1 * (1 - 0.5 * 0.96**((t + 1) * momentum_decay))
        p = p * mu
        m = beta_1 * m + (1 - beta_1) * g
        v = beta_2 * v + (1 - beta_2) * g**2
        u = next_mu * m / (1 - p * next_mu) + (1 - mu) * g / (1 - p)
        w = w - lr * u / (sqrt(v / (1 - beta_2**t)) + epsilon)
        ```

    Where to start:
        Start at the learning rate that you use for Adam, or at 1e-3.

    Other libraries:
        It has the arguments and the update of `keras.optimizers.Nadam`. For `torch.optim.NAdam`,
        pass `momentum_decay=0.004` and `epsilon=1e-8`.

    Example:
        ```python
        optimizer = tf_optim.Nadam(learning_rate=1e-3)
        model.compile(optimizer=optimizer, loss="mse")
        model.fit(x, y)
        ```

    Args:
        learning_rate: Float, schedule, callable, list or variable. The learning rate;
            `tf_optim.Optimizer` describes these forms. Defaults to `0.001`.
        beta_1: Float in `[0, 1)`, a schedule or a callable. The decay factor of the first moment,
            which is the moving average of the gradient. Defaults to `0.9`.
        beta_2: Float in `[0, 1)`, a schedule or a callable. The decay factor of the second moment,
            which is the moving average of the squared gradient. Defaults to `0.999`.
        epsilon: Float >= 0, a schedule or a callable. A small constant that keeps the denominator
            away from zero. Defaults to `1e-07`. `create_optimizer` passes `1e-08` by default.
        momentum_decay: Float >= 0, a schedule or a callable. How fast the momentum's weight rises.
            1 is Keras's value, and 0.004 is torch's. Defaults to `1.0`. `create_optimizer` passes
            `0.004` by default.
        **kwargs: The arguments of every optimizer, such as `clipnorm`, `groups` and `use_ema`.

    References:
        - Dozat, 2016, "Incorporating Nesterov Momentum into Adam", ICLR workshop.
    """

    rule = Rule(
        nadam,
        lambda h, shape: [Slot("momentum"), Slot("velocity"), scalar_slot("product", 1.0)],
        _schedule,
        rowwise=True,
    )
    ranges = {**MOMENT_RANGES, "momentum_decay": NON_NEGATIVE}

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: Rate = 0.9,
        beta_2: Rate = 0.999,
        epsilon: Rate = 1e-7,
        *args: Any,
        momentum_decay: Rate = 1.0,
        **kwargs: Any,
    ) -> None:
        kwargs.update(momentum_decay=momentum_decay)
        super().__init__(
            learning_rate, *args, beta_1=beta_1, beta_2=beta_2, epsilon=epsilon, **kwargs
        )
