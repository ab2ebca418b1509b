"""Reads from a traced graph which terms a user has computed with operations, as
in `compute_loss`.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_optim._keras.lengths import may_be_selected, sources_of
from tf_optim._keras.terms import EXAMPLES, SUMS, Batch, Term, as_count
from tf_optim.rule import Tensor

_SUM_OPS = ("Sum", "L2Loss")
_REDUCTIONS = ("Sum", "Mean", "Max", "Min", "Prod")
_DIVISIONS = ("RealDiv", "DivNoNan")
_SHAPE_OPS = ("Shape", "Size")


class GraphReader:
    """Follows a loss back through its scalar arithmetic, to where each term leaves the batch."""

    def __init__(self, batch: Batch, known: Mapping[Any, Sequence[Term]], replicas: int) -> None:
        """Finds what depends on the batch.

        `known` has the terms that a tensor stands for, by its `ref()`.
        """
        self._batch = batch
        self._known = known
        self._replicas = replicas
        graph = tf.compat.v1.get_default_graph()
        captured = {tensor.op for tensor in graph.internal_captures}
        self._from_batch = {
            tensor.op for tensor in graph.inputs if tensor.dtype != tf.resource
        } - captured
        # A step that is no function of its own gets its batch from an iterator in the same graph.
        self._from_batch.update(tensor.op for tensor in batch.tensors if tensor.graph is graph)
        self._per_example = set(self._from_batch)  # those whose results still have the batch's axis
        for op in graph.get_operations():  # in the order of their creation, so inputs come first
            sources = {tensor.op for tensor in op.inputs}
            if sources & self._from_batch:
                self._from_batch.add(op)
            if sources & self._per_example and not _removes_first_axis(op):
                self._per_example.add(op)

    def terms_in(self, loss: Tensor) -> list[Term]:
        """Returns the terms of a scalar, in an order that is the same on all replicas."""
        terms: list[Term] = []
        seen = set()
        waiting = [loss]
        while waiting:
            tensor = waiting.pop()
            op = tensor.op
            if tensor.ref() in seen:
                continue
            seen.add(tensor.ref())
            if tensor.ref() in self._known:
                terms += [term for term in self._known[tensor.ref()] if term not in terms]
            elif op not in self._from_batch or not tensor.dtype.is_floating:
                continue
            elif quotient := self._quotient(tensor):
                terms.append(quotient)
            elif _is_scalar_arithmetic(op):
                waiting += reversed(op.inputs)
            elif op.type == "Mean" and self._has_examples(op.inputs[0]):
                terms.append(self._batch.mean_of(tensor, op.inputs[0]))
            else:
                terms.append(self.as_one_term(tensor))
        return terms

    def as_one_term(self, tensor: Tensor) -> Term:
        """Returns a sum if the tensor does nothing but add up the examples, and else a mean over
        them.
        """
        on_the_way = sources_of(
            tensor, ends_at=lambda op: op not in self._from_batch or op in self._per_example
        )
        exits = [op for op in on_the_way if any(x.op in self._per_example for x in op.inputs)]
        adds = all(op.type in _SUM_OPS and self._has_examples(op.inputs[0]) for op in exits)
        if exits and adds and not any(op.type in _DIVISIONS for op in on_the_way):
            return Term(tensor, None, SUMS)
        return Term(tensor, self._batch.examples, EXAMPLES)

    def _has_examples(self, tensor: Tensor) -> bool:
        """Returns whether a tensor's first axis runs over examples or tokens.

        Tokens may have been flattened, but a product over the batch, such as a covariance, has
        neither.
        """
        if tensor.op not in self._per_example or not tensor.shape.rank:
            return False
        length = tensor.shape[0]
        size = self._batch.static_size
        return length is None or (size is not None and length % max(size, 1) == 0)

    def _quotient(self, tensor: Tensor) -> Term | None:
        """Returns the term for a sum that is divided by a count, which is a mean."""
        division = self._as_division(tensor.op)
        if division is None:
            return None
        numerator, count = division
        sums = self.terms_in(numerator)
        constant = None if count.op in self._from_batch else tf.get_static_value(count)
        is_replica_count = self._replicas > 1 and constant == self._replicas
        if sums and is_replica_count and all(term.count is not None for term in sums):
            warnings.warn(
                f"The loss divides a mean by {self._replicas}. If that is for the replicas, "
                "remove the division: with tf_optim, a loss is written as for one device.",
                stacklevel=2,
            )
        if not sums or any(term.count is not None for term in sums):
            return None

        shape_family = EXAMPLES if self._batch.has_fixed_shapes else id(tensor)
        if count.op not in self._from_batch:
            is_shared = not self._is_own_size(constant, sums)
            family = id(tensor) if is_shared and self._replicas > 1 else shape_family
        else:
            sources = sources_of(
                count, ends_at=lambda op: op.type in ("Sum", *_SHAPE_OPS), with_ends=True
            )
            is_shared = any(map(_joins_replicas, sources))
            depends_on_values = may_be_selected(count) or any(op.type == "Sum" for op in sources)
            family = id(tensor) if depends_on_values else shape_family
        return Term(
            tensor, as_count(count) / (self._replicas if is_shared else 1), family, is_shared
        )

    def _as_division(self, op: tf.Operation) -> tuple[Tensor, Tensor] | None:
        """Returns the numerator and the denominator of a scalar division, or of a product with a
        reciprocal.
        """
        if op.type not in (*_DIVISIONS, "Mul") or not _is_scalar_arithmetic(op):
            return None
        if op.type in _DIVISIONS:
            return op.inputs[0], op.inputs[1]
        size = self._batch.static_size or 0
        for other, factor in (op.inputs, op.inputs[::-1]):
            if factor.op.type in _DIVISIONS and factor.op.inputs[0].op not in self._from_batch:
                return other, factor.op.inputs[1]
            # Keras's factors, such as a loss weight, are no sizes, whatever their value.
            is_constant = factor.op.type == "Const" and size > 1 and other.op.type in _SUM_OPS
            is_constant = is_constant and other.ref() not in self._known
            if is_constant and math.isclose(tf.get_static_value(factor) * size, 1, rel_tol=1e-6):
                return other, tf.constant(size)
        return None

    def _is_own_size(self, constant: Any, sums: Sequence[Term]) -> bool:
        """Returns whether a constant is a static size of this replica's batch, rather than, say,
        the global batch size.
        """
        size = self._batch.static_size
        if size is None or constant is None:
            return False
        if constant != size and math.ceil(constant / self._replicas) == size:
            # It is the global batch size, of which TensorFlow has given this replica its part.
            return False
        summed = [term.value.op.inputs[0].shape for term in sums if term.value.op.type == "Sum"]
        return constant in [size, *(shape.num_elements() for shape in summed)]


def _removes_first_axis(op: tf.Operation) -> bool:
    if op.type in _SHAPE_OPS or (
        op.outputs and all(tensor.shape.rank == 0 for tensor in op.outputs)
    ):
        return True
    if op.type not in _REDUCTIONS:
        return False
    axes = tf.get_static_value(op.inputs[1])
    rank = op.inputs[0].shape.rank
    return axes is None or rank is None or bool((axes % max(rank, 1) == 0).any())


def _is_scalar_arithmetic(op: tf.Operation) -> bool:
    operands = op.inputs[:1] if op.type in _REDUCTIONS else op.inputs
    return bool(operands) and all(map(_is_scalars, operands))


def _is_scalars(tensor: Tensor) -> bool:
    """Returns whether it is a scalar, or a stack of some, as Keras makes to add up the losses."""
    if tensor.shape.rank != 0 and tensor.op.type in ("Pack", "Cast", "Identity"):
        return all(map(_is_scalars, tensor.op.inputs))
    return bool(tensor.shape.rank == 0)


def _joins_replicas(op: tf.Operation) -> bool:
    on_several_devices = op.type == "AddN" and len({tensor.device for tensor in op.inputs}) > 1
    return bool(on_several_devices or op.type.startswith(("Collective", "Nccl")))
