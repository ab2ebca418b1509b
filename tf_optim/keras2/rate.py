"""`optimizer.lr`."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_optim._utils.rate_variable import RateVariable
from tf_optim.optimizer import Optimizer


class FollowedRate(RateVariable):
    """The present learning rate, whether it is a number, a schedule or a user's variable.

    Keras 2's callbacks assign to `optimizer.lr` as to a variable, where Keras 3's set the
    attribute. This makes the two the same.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer._opt_state.rate_variable.exact)
        self._optimizer: Any = optimizer

    @property
    def value(self) -> tf.Tensor:
        return tf.convert_to_tensor(self._optimizer.learning_rate)

    def assign(self, value: Any) -> tf.Tensor:
        self._optimizer.learning_rate = value
        return self.value

    def read_value(self) -> tf.Tensor:
        return self.value

    def __float__(self) -> float:
        return float(self.value)
