"""How a step learns of the dynamic loss scale of the wrapper that calls it."""

from __future__ import annotations

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import tensorflow as tf

from tf_optim._runtime.replicas import Replicas
from tf_optim._runtime.sparse import Gradient, map_values
from tf_optim._state.optimizer_state import OptimizerState
from tf_optim._state.parameter import Parameter
from tf_optim.rule import Tensor


class DynamicLossScale(NamedTuple):
    """A loss scale that wants to hear whether the gradients were finite."""

    read: Callable[[Replicas], Tensor]
    adjust: Callable[[Replicas, Tensor], None]
    overflowed: Tensor | None = None  # on this replica, where the gradients no longer show it

    def with_overflow(self, gradients: Mapping[Parameter, Gradient]) -> dict[Parameter, Gradient]:
        """Returns the gradients, as NaN if they have overflowed, so that all replicas skip the
        step.
        """
        if self.overflowed is None:
            return dict(gradients)
        factor = tf.where(self.overflowed, math.nan, 1.0)
        return {
            parameter: map_values(lambda values: values * tf.cast(factor, values.dtype), gradient)
            for parameter, gradient in gradients.items()
        }


# It is no argument, because a subclass's `apply` would not pass it on. Each replica has its own
# thread.
_current = contextvars.ContextVar[tuple[OptimizerState, DynamicLossScale] | None](
    "loss_scale", default=None
)


@contextlib.contextmanager
def scaled_by(state: OptimizerState, loss_scale: DynamicLossScale) -> Iterator[None]:
    """A context in which the steps of one optimizer have this loss scale."""
    token = _current.set((state, loss_scale))
    try:
        yield
    finally:
        _current.reset(token)


def loss_scale_of(state: OptimizerState) -> DynamicLossScale | None:
    owner, loss_scale = _current.get() or (None, None)
    return loss_scale if owner is state else None
