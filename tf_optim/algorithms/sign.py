"""AddSign and PowerSign (Bello et al., 2017): larger steps where the gradient agrees with its
average.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_optim._utils.rates import Rate
from tf_optim.arguments import DECAY, NON_NEGATIVE
from tf_optim.optimizer import Optimizer
from tf_optim.registry import register
from tf_optim.rule import Result, Rule, Settings, State, Tensor, elementwise, keeps


def _agreement(g: Tensor, s: State, h: Settings) -> tuple[Tensor, State]:
    m = h.beta.average(s["momentum"], g)
    return h.sign_decay * tf.sign(g) * tf.sign(m), {"momentum": m}


@elementwise
def add_sign(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    agreement, state = _agreement(g, s, h)
    return w - h.lr * g * (h.alpha + agreement), state


@elementwise
def power_sign(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    agreement, state = _agreement(g, s, h)
    return w - h.lr * g * tf.exp(h.logbase * agreement), state


@register("classic")
class AddSign(Optimizer):
    """Gradient descent that steps further where the gradient agrees with its average.

    With the defaults, a gradient counts twice where it has the sign of its moving average, and not
    at all where it has the other. The rule was found by an automatic search for optimizers.

    Update rule:
        ```python
        m = beta * m + (1 - beta) * g
        w = w - lr * g * (alpha + sign_decay * sign(g) * sign(m))
        ```

    Where to start:
        The steps are proportional to the gradient, so tune the learning rate as for `SGD` without
        momentum, from 0.01 to 0.1. The paper also lets `sign_decay` fall to 0 during the run, which
        a schedule does.

    Other libraries:
        It has the update of the `ApplyAddSign` kernels of TensorFlow and MindSpore. Keras and
        `torch.optim` have none.

    Example:
        ```python
        optimizer = tf_optim.AddSign(learning_rate=0.05)
        model.compile(optimizer=optimizer, loss="mse")
        model.fit(x, y)
        ```

    Args:
        learning_rate: Float, schedule, callable, list or variable. The learning rate;
            `tf_optim.Optimizer` describes these forms. Defaults to `0.1`.
        alpha: Float >= 0, a schedule or a callable. The factor on the gradient before the agreement
            is added. Defaults to `1.0`.
        sign_decay: Float >= 0, a schedule or a callable. How much the agreement of the signs
            counts. 0 turns it off. Defaults to `1.0`.
        beta: Float in `[0, 1)`, a schedule or a callable. The decay factor of the moving average of
            the gradient. Defaults to `0.9`.
        **kwargs: The arguments of every optimizer, such as `clipnorm`, `groups` and `use_ema`.

    References:
        - Bello, Zoph, Vasudevan and Le, 2017, "Neural Optimizer Search with Reinforcement
          Learning".
          <https://arxiv.org/abs/1709.07417>
    """

    rule = Rule(add_sign, keeps("momentum"), rowwise=True)
    ranges = {"alpha": NON_NEGATIVE, "sign_decay": NON_NEGATIVE, "beta": DECAY}

    def __init__(
        self,
        learning_rate: Any = 0.1,
        alpha: Rate = 1.0,
        sign_decay: Rate = 1.0,
        beta: Rate = 0.9,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, alpha=alpha, sign_decay=sign_decay, beta=beta, **kwargs)


@register("classic")
class PowerSign(Optimizer):
    """Gradient descent that scales each gradient by whether it agrees with its average.

    With the defaults, a gradient is multiplied by e where it has the sign of its moving average,
    and divided by e where it has the other. The rule was found by an automatic search for
    optimizers.

    Update rule:
        ```python
        m = beta * m + (1 - beta) * g
        w = w - lr * g * exp(logbase * sign_decay * sign(g) * sign(m))
        ```

    Where to start:
        The steps are proportional to the gradient, so tune the learning rate as for `SGD` without
        momentum, from 0.01 to 0.1. The paper also lets `sign_decay` fall to 0 during the run, which
        a schedule does.

    Other libraries:
        It has the update of the `ApplyPowerSign` kernels of TensorFlow and MindSpore. Keras and
        `torch.optim` have none.

    Example:
        ```python
        optimizer = tf_optim.PowerSign(learning_rate=0.05)
        model.compile(optimizer=optimizer, loss="mse")
        model.fit(x, y)
        ```

    Args:
        learning_rate: Float, schedule, callable, list or variable. The learning rate;
            `tf_optim.Optimizer` describes these forms. Defaults to `0.1`.
        logbase: Float >= 0, a schedule or a callable. The natural logarithm of the factor: 1 for e.
            Defaults to `1.0`.
        sign_decay: Float >= 0, a schedule or a callable. How much the agreement of the signs
            counts. 0 turns it off. Defaults to `1.0`.
        beta: Float in `[0, 1)`, a schedule or a callable. The decay factor of the moving average of
            the gradient. Defaults to `0.9`.
        **kwargs: The arguments of every optimizer, such as `clipnorm`, `groups` and `use_ema`.

    References:
        - Bello, Zoph, Vasudevan and Le, 2017, "Neural Optimizer Search with Reinforcement
          Learning".
          <https://arxiv.org/abs/1709.07417>
    """

    rule = Rule(power_sign, keeps("momentum"), rowwise=True)
    ranges = {"logbase": NON_NEGATIVE, "sign_decay": NON_NEGATIVE, "beta": DECAY}

    def __init__(
        self,
        learning_rate: Any = 0.1,
        logbase: Rate = 1.0,
        sign_decay: Rate = 1.0,
        beta: Rate = 0.9,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, logbase=logbase, sign_decay=sign_decay, beta=beta, **kwargs)
