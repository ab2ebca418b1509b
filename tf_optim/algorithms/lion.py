"""Lion (Chen et al., 2023)."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ..arguments import DECAY, Number
from ..optimizer import Optimizer
from ..rates import Rate
from ..registry import register
from ..rule import Result, Rule, Settings, State, Tensor, elementwise, keeps


@elementwise
def lion(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    m = s["momentum"]
    w = w - h.lr * tf.sign(h.beta_1.average(m, g))
    return w, {"momentum": h.beta_2.average(m, g)}


@register("drop-in")
class Lion(Optimizer):
    """An optimizer that steps by the sign of its momentum.

    Every weight moves by the same amount in a step. It keeps one slot of state, half as much as Adam.

    Update rule:
        ```python
        w = w - lr * sign(beta_1 * m + (1 - beta_1) * g)
        m = beta_2 * m + (1 - beta_2) * g
        ```

    Where to start:
        The authors advise a learning rate 3 to 10 times lower than AdamW's, and a weight decay as many
        times higher. The default learning rate is Keras's, and is high by that advice.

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
        beta_1: The weight of the momentum, against the new gradient, in the direction of the step.
        beta_2: The decay factor of the momentum.

    References:
        - Chen et al., 2023, "Symbolic Discovery of Optimization Algorithms".
          <https://arxiv.org/abs/2302.06675>
    """

    rule = Rule(lion, keeps("momentum"), rowwise=True)
    ranges = {"beta_1": Number(0.0, 1.0, "[]", decay=True), "beta_2": DECAY}

    def __init__(
        self, learning_rate: Any = 0.001, beta_1: Rate = 0.9, beta_2: Rate = 0.99, *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(learning_rate, *args, beta_1=beta_1, beta_2=beta_2, **kwargs)
