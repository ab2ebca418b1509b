"""Weighs the remainder of a loss: what a step of the user's computes outside `compute_loss` and
Keras's loss objects, such as a regularizer or a further mean.

The step's tape has closed by the time that the remainder is known. So it is weighed by the seeds,
which are the gradients that the backward pass starts from.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_optim._keras.autodiff import Recorder, current_graph, is_at_hand
from tf_optim._keras.backward import BackwardPasses, Seeds, WeighedTerm
from tf_optim._keras.graph_reader import GraphReader
from tf_optim._keras.terms import Batch, Term
from tf_optim.rule import Tensor


class Remainders:
    """Those of one replica's losses in one step.

    Attributes:
        in_any_loss: Whether a loss without any weighed part is weighed too. Otherwise it follows
            TensorFlow's rule that the replicas' gradients are added.
    """

    def __init__(
        self,
        backward: BackwardPasses,
        recorder: Recorder,
        share: Tensor,
        weighed_term: Callable[[Term, Tensor], WeighedTerm],
    ) -> None:
        """Starts a step, in which this replica has a `share` of the examples."""
        self.in_any_loss = False
        self._backward = backward
        self._recorder = recorder
        self._share = share
        self._weighed_term = weighed_term
        self._replicas = tf.distribute.get_strategy().num_replicas_in_sync
        self._noted: list[Term] = []

    def note(self, term: Term) -> None:
        """Takes a term that need not be read from the graph."""
        self._recorder.watch(term.value)
        self._noted.append(term)

    def seeds(self, target: Any, variables: Sequence[Any], batch: Batch) -> Seeds | None:
        """Returns how to start the backward pass for `target`, or None to leave it as it is."""
        parts = tf.nest.flatten(target)
        if not all(map(is_at_hand, parts)):
            return None
        self._recorder.start()  # an earlier backward pass may have stopped it
        loss = tf.add_n([tf.cast(tf.reduce_sum(part), tf.float64) for part in parts])
        weighed = self._backward.slopes_of_weighed(loss)
        if not weighed and not self.in_any_loss:
            return None

        # The loss counts by its share of the examples, which is once in all for a regularizer.
        # Each weighed loss and each term then gets the difference to its own factor.
        pairs = [(part, self._share) for part in parts]
        for value, slope in weighed:
            pairs.append((value, slope * tf.cast(1 - self._share, slope.dtype)))
        terms = []
        for term, slope in self._slopes(loss, variables, batch).items():
            terms.append(self._weighed_term(term, slope))
            pairs.append((term.value, terms[-1].factor - slope * tf.cast(self._share, slope.dtype)))
        return Seeds(pairs, terms)

    def _slopes(self, loss: Tensor, variables: Sequence[Any], batch: Batch) -> dict[Term, Tensor]:
        """Returns the remainder's terms, each with the loss's derivative by it.

        There are none unless the loss is linear in them, since only then do its batches add up.
        """
        weighed = list(filter(is_at_hand, self._backward.weighed))
        terms = [term for term in self._noted if is_at_hand(term.value)]
        if current_graph() is not None:
            known: dict[Any, list[Term]] = {value.ref(): [] for value in weighed}
            known.update({term.value.ref(): [term] for term in terms})
            terms = GraphReader(self._batch_to_read(batch), known, self._replicas).terms_in(loss)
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

    def _batch_to_read(self, batch: Batch) -> Batch:
        # With fixed shapes, plain means share a family, and with it a backward pass. An
        # accumulation cannot go by one trace's shapes, because its families outlast the trace.
        if self._backward.accumulates:
            return batch
        batch = copy.copy(batch)
        batch.has_fixed_shapes = all(x.shape[1:].is_fully_defined() for x in batch.tensors)
        return batch
