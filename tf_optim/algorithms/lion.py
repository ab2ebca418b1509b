"""Lion (Chen et al., 2023)."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_optim._utils.rates import Rate
from tf_optim.arguments import DECAY, Number
from tf_optim.optimizer import Optimizer
from tf_optim.registry import register
from tf_optim.rule import Result, Rule, Settings, State, Tensor, elementwise, keeps


@elementwise
def lion(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    m = s["momentum"]
    w = w - h.lr * tf.sign(h.beta_1.average(m, g))
    return w, {"momentum": h.beta_2.average(m, g)}


@register("drop-in")
class Lion(Optimizer):
    """An optimizer that steps by the sign of its momentum.

    Every weight moves by the same amount in a step. It keeps one slot of state, half as much as
    Adam.

    Update rule:
        ```python
        w = w - lr * sign(beta_1 * m + (1 - beta_1) * g)
        m = beta_2 * m + (1 - beta_2) * g
        ```

    Where to start:
        The authors advise a learning rate 3 to 10 times lower than AdamW's, and a weight decay as
        many times higher. The default learning rate is Keras's, and is high by that advice.

    Other libraries:
        It has the arguments and the update of `keras.optimizers.Lion`. optax's `lion` has the same
        update, and a weight decay by default.

    Example:
        ```python
        optimizer = tf_optim.Lion(learning_rate=1e-4, weight_decay=0.5)
        model.compile(optimizer=optimizer, loss="mse")
        model.fit(x, y)
        ```

    Args:
        learning_rate: Float, schedule, callable, list or variable. The learning rate;
            `tf_optim.Optimizer` describes these forms. Defaults to `0.001`.
        beta_1: Float in `[0, 1]`, a schedule or a callable. The weight of the momentum, against the
            new gradient, in the direction of the step. Defaults to `0.9`.
        beta_2: Float in `[0, 1)`, a schedule or a callable. The decay factor of the momentum.
            Defaults to `0.99`.
        **kwargs: The arguments of every optimizer, such as `clipnorm`, `groups` and `use_ema`.

    References:
        - Chen et al., 2023, "Symbolic Discovery of Optimization Algorithms".
          <https://arxiv.org/abs/2302.06675>
    """

    rule = Rule(lion, keeps("momentum"), rowwise=True)
    ranges = {"beta_1": Number(0.0, 1.0, "[]", decay=True), "beta_2": DECAY}

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: Rate = 0.9,
        beta_2: Rate = 0.99,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, *args, beta_1=beta_1, beta_2=beta_2, **kwargs)
