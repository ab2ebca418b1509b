"""Reads the remainder of a loss: what a step of the user's computes outside `compute_loss` and
Keras's loss objects, such as a regularizer or a further mean.

The step's tape has closed by the time that the remainder is known. So it is weighed by the seeds,
which are the gradients that the backward pass starts from.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_optim._keras.autodiff import Recorder, current_graph, is_at_hand
from tf_optim._keras.backward import BackwardPasses
from tf_optim._keras.graph_reader import GraphReader
from tf_optim._keras.terms import Batch, Term
from tf_optim.rule import Tensor


class Reading(NamedTuple):
    """What a loss consists of. Each slope is the loss's derivative by what it is listed with."""

    parts: Sequence[Tensor]  # whose sum it is
    weighed: Sequence[tuple[Tensor, Tensor]]  # the losses in it that are weighed already
    slopes: dict[Term, Tensor]


class Remainders:
    """Those of one replica's losses in one step.

    Attributes:
        in_any_loss: Whether a loss without any weighed part is weighed too. Otherwise it follows
            TensorFlow's rule that the replicas' gradients are added.
    """

    def __init__(self, backward: BackwardPasses, recorder: Recorder) -> None:
        self.in_any_loss = False
        self._backward = backward
        self._recorder = recorder
        self._replicas = tf.distribute.get_strategy().num_replicas_in_sync
        self._noted: list[Term] = []

    def note(self, term: Term) -> None:
        """Takes a term that need not be read from the graph."""
        self._recorder.watch(term.value)
        self._noted.append(term)

    def read(self, target: Any, variables: Sequence[Any], batch: Batch) -> Reading | None:
        """Returns what `target` consists of, or None if it is to stay as it is."""
        parts = tf.nest.flatten(target)
        if not all(map(is_at_hand, parts)):
            return None
        self._recorder.start()  # an earlier backward pass may have stopped it
        loss = tf.add_n([tf.cast(tf.reduce_sum(part), tf.float64) for part in parts])
        weighed = self._backward.slopes_of_weighed(loss)
        if not weighed and not self.in_any_loss:
            return None
        return Reading(parts, weighed, self._slopes(loss, variables, batch))

    def _slopes(self, loss: Tensor, variables: Sequence[Any], batch: Batch) -> dict[Term, Tensor]:
        """Returns the remainder's terms, each with the loss's derivative by it.

        There are none unless the loss is linear in them, since only then do its batches add up.
        """
        weighed = list(filter(is_at_hand, self._backward.weighed))
        terms = [term for term in self._noted if is_at_hand(term.value)]
        if current_graph() is not None:
            known: dict[Any, list[Term]] = {value.ref(): [] for value in weighed}
            known.update({term.value.ref(): [term] for term in terms})
            terms = GraphReader(batch, known, self._replicas).terms_in(loss)
        # Weighing a term that is computed from a weighed loss would weigh that loss twice.
        terms = [term for term in terms if not self._recorder.has_gradient([term.value], weighed)]
        if not terms:
            return {}

        values = [term.value for term in terms]
        derivatives = self._recorder.partial_derivatives(loss, values)
        slopes = {term: x for term, x in zip(terms, derivatives, strict=True) if x is not None}
        counts = [term.count for term in slopes if term.count is not None]
        if self._recorder.has_gradient([*slopes.values(), *counts], [*values, *variables]):
            return {}
        return slopes
