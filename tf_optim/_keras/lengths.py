"""Tells from a graph whether a tensor's first axis may run over anything but the examples.

Keras traces a step for the first batch's shapes, and again for others. All traces must give the
same answer, so it rests on the operations and not on which lengths are static.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_optim.rule import Tensor

# The length of their result depends on the values. `tf.boolean_mask` uses the first.
_SELECTING_OPS = ("Where", "DynamicPartition")
# Parts of the names of those that put such elements back into a row for each example.
_POOLING_OPS = ("Segment", "Scatter", "SparseToDense", "SparseTensorDense", "RaggedTensorToTensor")


def sources_of(
    tensor: Tensor, ends_at: Callable[[tf.Operation], bool], with_ends: bool = False
) -> set[tf.Operation]:
    """Returns the operations that compute a tensor, back to those that `ends_at` picks."""
    found = set()
    waiting = [tensor.op]
    while waiting:
        op = waiting.pop()
        if op in found:
            continue
        if not ends_at(op):
            waiting += [source.op for source in op.inputs]
            found.add(op)
        elif with_ends:
            found.add(op)
    return found


def may_be_selected(tensor: Tensor) -> bool:
    """Returns whether a tensor is computed from elements that were picked by their values."""
    if not tf.is_symbolic_tensor(tensor):  # an eager tensor does not tell
        return True
    sources = sources_of(tensor, ends_at=_pools)
    return any(op.type in _SELECTING_OPS for op in sources)


def may_be_flattened(tensor: Tensor, tokens: Sequence[Tensor]) -> bool:
    """Returns whether a tensor has a row for each token, as after `reshape(logits, [-1, classes])`.

    `tokens` are the flat values of the batch's ragged tensors.
    """
    sources = sources_of(tensor, ends_at=lambda op: _pools(op) or _gives_sequences(op))
    return any(map(_flattens, sources)) or any(values.op in sources for values in tokens)


def _pools(op: tf.Operation) -> bool:
    return any(part in op.type for part in _POOLING_OPS)


def _gives_sequences(op: tf.Operation) -> bool:
    return any(tensor.shape.rank is None or tensor.shape.rank > 2 for tensor in op.outputs)


def _flattens(op: tf.Operation) -> bool:
    if op.type != "Reshape":
        return False
    before = op.inputs[0].shape
    after = op.outputs[0].shape
    if before.rank is None or not 0 < after.rank < before.rank:
        return False
    return bool(before[1:].num_elements() != after[1:].num_elements())
