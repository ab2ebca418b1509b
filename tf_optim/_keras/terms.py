"""The terms of a loss: each is a sum, or a mean over a known count.

Whatever does not depend on the batch, such as a regularizer, is no term.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from tf_optim._keras.lengths import may_be_flattened, may_be_selected
from tf_optim.rule import Tensor

EXAMPLES = "examples"
SUMS = "sums"


@dataclass(eq=False)
class Term:
    """A scalar that one replica has computed from its part of one micro-batch.

    Attributes:
        value: The scalar.
        count: What it is the mean over, or `None` for a sum.
        family: Terms of one family have counts in the same proportion in every batch.
        is_shared: Whether it is divided by the count of all replicas, so that their values add up.
    """

    value: Tensor
    count: Tensor | None
    family: Hashable
    is_shared: bool = False


def as_count(number: Any) -> Tensor:
    return tf.cast(number, tf.float32)


class Batch:
    """One replica's part of a micro-batch."""

    def __init__(self, model: keras.Model, data: Any) -> None:
        first = next((x for x in keras.tree.flatten(data) if len(getattr(x, "shape", ()))), None)
        self.examples = as_count(1 if first is None else keras.ops.shape(first)[0])
        parts = tf.nest.flatten(data, expand_composites=True)
        self.tensors = [x for x in parts if tf.is_symbolic_tensor(x)]
        # Without the indices of ragged and sparse tensors, which depend on the order.
        self._values = [
            getattr(x, "flat_values", getattr(x, "values", x)) for x in tf.nest.flatten(data)
        ]
        self._tokens = [
            x.flat_values for x in tf.nest.flatten(data) if isinstance(x, tf.RaggedTensor)
        ]
        self.static_size = None if first is None else first.shape[0]
        # A trace cannot tell whether other lengths will follow, but a functional model's inputs do.
        inputs = keras.tree.flatten(model.inputs) if hasattr(model, "inputs") else []
        self.has_fixed_shapes = bool(inputs) and not any(
            x is None or None in x.shape[1:] for x in inputs
        )

    def checksum(self) -> Tensor:
        """Returns a number that adds up over batches, whatever their order and their padding."""
        total = tf.zeros([], tf.float64)
        for part in filter(tf.is_tensor, self._values):
            if part.dtype.is_floating or part.dtype.is_integer:
                values = tf.cast(part, tf.float64)
                values = tf.where(tf.math.is_finite(values), values, tf.zeros_like(values))
                total += tf.reduce_sum(tf.abs(values) + values / 2)
        return total

    def mean_of(self, value: Tensor, elements: Tensor) -> Term:
        """Returns the term whose `value` is the plain mean of `elements`."""
        has_fixed_rows = self.has_fixed_shapes or elements.shape.rank == 1
        follows_examples = has_fixed_rows and self.has_rows_by_examples(elements)
        return Term(value, as_count(tf.size(elements)), EXAMPLES if follows_examples else id(value))

    def has_rows_by_examples(self, tensor: Tensor) -> bool:
        """Returns whether a tensor has the same number of rows for each example in every batch."""
        if may_be_selected(tensor):
            return False
        return self.has_fixed_shapes or not may_be_flattened(tensor, self._tokens)


def of_loss_object(
    batch: Batch, value: Tensor, reduction: str, losses: Tensor, masks: list[Any], weights: Any
) -> Term:
    """Returns the term for a `keras.Loss`, whose `call` has given `losses`."""
    if reduction == "sum":
        return Term(value, None, SUMS)
    factors = list(masks)
    if reduction == "mean_with_sample_weight" and weights is not None:
        factors.append(tf.convert_to_tensor(weights))
    if not factors:
        return batch.mean_of(value, losses)

    product = as_count(factors[0])
    for factor in map(as_count, factors[1:]):
        rank = max(product.shape.rank, factor.shape.rank)
        product = _with_rank(product, rank) * _with_rank(factor, rank)
    count = tf.reduce_sum(product)
    if reduction != "mean_with_sample_weight":  # a mask may have fewer axes than the losses
        count *= tf.maximum(
            tf.math.divide_no_nan(as_count(tf.size(losses)), as_count(tf.size(product))), 1.0
        )
    return Term(
        value,
        count,
        (reduction == "mean_with_sample_weight", *(factor.ref() for factor in factors)),
    )


def of_average_loss(
    batch: Batch, value: Tensor, losses: Any, global_batch_size: Any, replicas: int
) -> Term:
    """Returns the term for a `value` that `tf.nn.compute_average_loss` has given."""
    if global_batch_size is None:
        family = EXAMPLES if batch.has_rows_by_examples(losses) else id(value)
        return Term(value, as_count(tf.shape(losses)[0]), family, is_shared=True)
    return Term(value, as_count(global_batch_size) / replicas, "global batch", is_shared=True)


def _with_rank(x: Tensor, rank: int) -> Tensor:
    return x[(..., *[None] * (rank - x.shape.rank))]
