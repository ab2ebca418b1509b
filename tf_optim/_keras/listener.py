"""Listens to one computation of a loss, makes it return what it would on one device, and finds its
terms.

Under a strategy, Keras and `tf.nn` divide their means by the number of replicas, while a user's
own arithmetic does not. The methods here wrap those functions, and undo the division.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_optim._keras.autodiff import Recorder, current_graph
from tf_optim._keras.graph_reader import GraphReader
from tf_optim._keras.inlining import call_inlined, is_tf_function
from tf_optim._keras.patching import Method, patched
from tf_optim._keras.terms import EXAMPLES, Batch, Term, of_loss_object
from tf_optim.rule import Tensor

# Patches are seen by all threads, and each replica runs in a thread of its own.
current_listener = contextvars.ContextVar["Listener | None"]("listener", default=None)


def _note_result(method: Method, *args: Any, **kwargs: Any) -> Any:
    result = call_inlined(method, *args, **kwargs)
    listener = current_listener.get()
    if listener:
        listener.last_losses = result
    return result


class Listener:
    """One replica's listener, for one call of `compute_loss` or of a loss object."""

    def __init__(self, batch: Batch, recorder: Recorder, replicas: int) -> None:
        self.graph = current_graph()
        # Updates of metrics that wait for the whole batch's value.
        self.logs: list[tuple[Method, Tensor]] = []
        self.last_losses: Any = None  # what the latest `keras.Loss.call` has returned
        self._batch = batch
        self._recorder = recorder
        self._replicas = replicas
        self.known: dict[Any, list[Term]] = {}  # the terms that a tensor stands for, by its `ref()`
        # The caller expects a loss that is divided by the number of replicas.
        self._is_divided = False

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        token = current_listener.set(self)
        self._recorder.start()
        try:
            yield
        finally:
            self._recorder.stop()
            current_listener.reset(token)

    # The wrappers

    def keras_compute_loss(self, method: Method, *args: Any, **kwargs: Any) -> Any:
        """Wraps `keras.Model.compute_loss`, inside which all parts are divided."""
        with self._dividing(True):
            loss = method(*args, **kwargs)
        return self._as_expected(self.undivided(loss))

    def call_loss(
        self, method: Method, loss: keras.Loss, y_true: Any, y_pred: Any, sample_weight: Any = None
    ) -> Any:
        """Wraps `keras.Loss.__call__`."""
        earlier = dict(self.known)
        with self._dividing(False), contextlib.ExitStack() as stack:
            stack.enter_context(patched(loss, "call", _note_result))
            if is_tf_function(getattr(loss, "fn", None)):  # Keras wraps a function in a loss object
                stack.enter_context(patched(loss, "fn", call_inlined))
            value = method(loss, y_true, y_pred, sample_weight)
        if loss.reduction in ("none", None):
            return self._returned(value, loss)

        losses = tf.convert_to_tensor(getattr(self.last_losses, "flat_values", self.last_losses))
        masks = [
            x._keras_mask
            for x in (y_pred, self.last_losses)
            if getattr(x, "_keras_mask", None) is not None
        ]
        is_reduced_already = losses.shape.rank == 0
        if value.shape.rank != 0:  # Keras leaves the losses of no examples as they are
            value = tf.reduce_sum(value)
        # Keras passes a scalar through, unless a mask or weights give it axes.
        if loss.reduction != "sum" and (
            masks or sample_weight is not None or not is_reduced_already
        ):
            value = self._before_division(value)

        if not is_reduced_already:
            self.known = earlier  # loss objects inside this one are a part of its term
            self._note(
                value,
                [of_loss_object(self._batch, value, loss.reduction, losses, masks, sample_weight)],
            )
        elif self.graph is not None and current_graph() is self.graph:
            self._note(value, self._terms_in(losses))
        return self._returned(value, loss)

    def _before_division(self, value: Tensor) -> Tensor:
        """Returns the mean that a loss object has computed, as it would be on one device."""
        return self.undivided(value)

    def _returned(self, value: Tensor, loss: keras.Loss) -> Tensor:
        """Returns a loss object's value on one device, in the form that its caller expects."""
        return self._as_expected(value)

    def undivided_term(self, term: Term) -> Tensor:
        """Returns the value on one device of a term that is divided among the replicas."""
        value = self.undivided(term.value)
        self._note(value, [Term(value, term.count, term.family)])
        return value

    def update_mean(
        self, method: Method, metric: keras.Metric, values: Any, sample_weight: Any = None
    ) -> None:
        """Wraps `Mean.update_state`, with which Keras logs each output's loss."""
        self.log(functools.partial(method, metric, sample_weight=sample_weight), values)

    def log(self, update: Method, values: Any) -> None:
        """Updates a metric with a loss, or lets that wait for the whole batch's."""
        if self._is_divided and self._replicas > 1 and current_graph() is self.graph:
            self.logs.append((update, values))
        else:
            update(values)

    @contextlib.contextmanager
    def _dividing(self, is_divided: bool) -> Iterator[None]:
        before = self._is_divided
        self._is_divided = is_divided
        try:
            yield
        finally:
            self._is_divided = before

    def undivided(self, value: Tensor) -> Tensor:
        return value if self._replicas == 1 else value * self._replicas

    def _as_expected(self, value: Tensor) -> Tensor:
        return value * (1 / self._replicas) if self._is_divided and self._replicas > 1 else value

    # The terms

    def _note(self, value: Tensor, terms: list[Term]) -> None:
        if current_graph() is self.graph:
            # The tensors of another function or a loop are out of reach.
            self.known[value.ref()] = terms
            self._recorder.watch(value)

    def _terms_in(self, loss: Tensor) -> list[Term]:
        return GraphReader(self._batch, self.known, self._replicas).terms_in(loss)

    def is_sum(self, loss: Tensor) -> bool:
        """Returns whether the elements of a loss that is no scalar add up over the examples, as a
        tape will add them.
        """
        if self.graph is None:
            return bool(loss.shape[0] == self._batch.static_size)
        total = tf.reduce_sum(loss)
        return GraphReader(self._batch, self.known, self._replicas).as_one_term(total).count is None

    def slopes(self, loss: Tensor, may_have_more: bool) -> dict[Term, Tensor]:
        """Returns the terms of a loss, each with the loss's derivative by it, such as a loss
        weight.

        An eager loss has no graph to read. If it `may_have_more` than Keras's loss objects, the
        rest is taken for a mean over the examples.
        """
        is_eager = self.graph is None
        if is_eager:
            terms = [term for listed in self.known.values() for term in listed]
        else:
            terms = self._terms_in(loss)

        slopes = {}
        if terms:
            derivatives = self._recorder.partial_derivatives(loss, [term.value for term in terms])
            for term, derivative in zip(terms, derivatives, strict=True):
                if derivative is not None:
                    slopes[term] = tf.stop_gradient(derivative)

        if is_eager and (may_have_more or not slopes):
            self._recorder.start()
            rest = loss - sum(
                tf.cast(slope * term.value, loss.dtype) for term, slope in slopes.items()
            )
            self._recorder.stop()
            slopes[Term(rest, self._batch.examples, EXAMPLES)] = tf.ones_like(rest)
        return slopes
