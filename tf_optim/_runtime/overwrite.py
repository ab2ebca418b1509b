"""Keras's `overwrite_with_gradient`: the "gradient" of such a variable, as of a float8 scale, is its next value.

The value is the largest over replicas and micro-batches. It is not unscaled or clipped, and it is in no norm.
"""

from __future__ import annotations

from collections.abc import Mapping

import tensorflow as tf

from tf_optim._runtime.launch import when
from tf_optim._runtime.replicas import Gradients, Replicas
from tf_optim._runtime.sparse import Gradient
from tf_optim._state.optimizer_state import OptimizerState
from tf_optim._state.parameter import Parameter
from tf_optim._state.parameter_state import ACCUMULATOR
from tf_optim.rule import Tensor


def _dense(parameter: Parameter, gradient: Gradient) -> Tensor:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.math.unsorted_segment_sum(gradient.values, gradient.indices, parameter.info.shape[0])
    return gradient


def separate(replicas: Replicas, gradients: Gradients) -> tuple[Gradients, dict[Parameter, Tensor]]:
    """The gradients of the variables that are trained, and the new values of those that are overwritten."""
    values = {p: replicas.maximum([_dense(p, g) for g in copies]) for p, copies in gradients.items() if p.overwritten}
    return {p: copies for p, copies in gradients.items() if p not in values}, values


def assign(
    state: OptimizerState,
    replicas: Replicas,
    values: Mapping[Parameter, Tensor],
    finite: Tensor | None,
    due: Tensor | None,
) -> None:
    """Does nothing unless `finite`. In an accumulation, keeps the largest value until the update step is `due`."""
    for parameter in (each for each in state.parameters.values() if each.overwritten):
        if due is not None:
            when(finite, _accumulate)(replicas, parameter, values.get(parameter), due)
        elif parameter in values:
            when(finite, replicas.assign)(parameter.value, tf.cast(values[parameter], parameter.value.dtype))


def _accumulate(replicas: Replicas, parameter: Parameter, value: Tensor | None, due: Tensor) -> None:
    kept = parameter.state.accumulators[ACCUMULATOR].value
    largest = replicas.read(kept) if value is None else tf.maximum(replicas.read(kept), tf.cast(value, kept.dtype))
    replicas.assign(kept, tf.where(due, tf.zeros_like(largest), largest))
    if value is None:  # an earlier micro-batch may have given one. A frozen variable's is dropped
        due = due & tf.reduce_any(largest > 0) & bool(parameter.variable.trainable)
    when(due, replicas.assign)(parameter.value, tf.cast(largest, parameter.value.dtype))
