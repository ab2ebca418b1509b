"""Weighs the compiled loss of a Keras 2 model, for several replicas and for accumulation.

Keras 2 leaves it to the user to divide any other loss by the number of replicas, so those stay as
they are.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection
from typing import Any

import tensorflow as tf
import tf_keras

from tf_optim._keras import steps
from tf_optim._keras.inlining import call_inlined, is_tf_function
from tf_optim._keras.listener import Listener, current_listener
from tf_optim._keras.patching import Method, patched
from tf_optim._keras.weigher import Weigher
from tf_optim.rule import Tensor


class _Listener(Listener):
    """In Keras 2, a loss object divides nothing. `compiled_loss` then divides the means alone."""

    def _before_division(self, value: Tensor) -> Tensor:
        return value

    def _returned(self, value: Tensor, loss: Any) -> Tensor:
        return self._as_expected(value) if loss.reduction in ("sum", "none") else value

    def compiled_loss(
        self,
        method: Method,
        container: Any,
        y_true: Any,
        y_pred: Any,
        sample_weight: Any = None,
        regularization_losses: Any = None,
    ) -> Any:
        """Wraps the model's `compiled_loss`, and the metrics with which that logs."""
        if not container.built:
            container.build(y_pred)
        # As to Keras 2, what layers have added is a mean over the examples, or a constant.
        for loss in filter(tf.is_symbolic_tensor, regularization_losses or ()):
            self.known[loss.ref()] = []
        with contextlib.ExitStack() as stack:
            # Each metric has its own `update_state`, so a patch of their class would miss them.
            for metric in container.metrics:
                stack.enter_context(patched(metric, "update_state", self._log))
            return self.keras_compute_loss(
                method, container, y_true, y_pred, sample_weight, regularization_losses
            )

    def _log(self, update: Method, values: Tensor, sample_weight: Any = None) -> None:
        if values.shape.rank != 0:  # losses without a reduction, as `_returned` has divided them
            values = self.undivided(values)
        self.log(functools.partial(update, sample_weight=sample_weight), values)


class _Weigher(Weigher):
    listener_class = _Listener
    weighs_remainders = False  # in Keras 2, the user divides them among the replicas

    def compiled_loss(self, method: Method, *args: Any, **kwargs: Any) -> Any:
        """Wraps the model's `compiled_loss`, whose value is this replica's part of the whole."""

        def listened_to() -> Any:
            listener = current_listener.get()
            if isinstance(listener, _Listener):
                return listener.compiled_loss(method, *args, **kwargs)
            return method(*args, **kwargs)

        return self.keras_step(self.compute_loss, listened_to)


def weigh(
    stack: contextlib.ExitStack, model: Any, name: str, batch: Any, sizes: Collection[int]
) -> Weigher:
    """Routes a step's compiled loss through a new weigher, until `stack` closes."""
    weigher = _Weigher(model, name, batch, copies=1, sizes=sizes)
    patch = steps.start_weighing(stack, weigher)
    patch(type(model.compiled_loss), "__call__", steps.current_weigher, _Weigher.compiled_loss)
    patch(tf_keras.losses.Loss, "__call__", current_listener, _Listener.call_loss)
    if is_tf_function(model.compute_loss):
        stack.enter_context(patched(model, "compute_loss", call_inlined))
    return weigher
