"""Keras's `overwrite_with_gradient`: the "gradient" of such a variable, as of a float8 scale, is
its next value.

The value is the largest over replicas and micro-batches. It is not unscaled or clipped, and it is
in no norm.
"""

from __future__ import annotations

from collections.abc import Mapping

import tensorflow as tf

from tf_optim._runtime.launch import run_if
from tf_optim._runtime.replicas import Gradients, Replicas
from tf_optim._runtime.sparse import Gradient
from tf_optim._state.optimizer_state import OptimizerState
from tf_optim._state.parameter import Parameter
from tf_optim._state.parameter_state import ACCUMULATOR
from tf_optim.rule import Tensor


def _dense(parameter: Parameter, gradient: Gradient) -> Tensor:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.math.unsorted_segment_sum(
            gradient.values, gradient.indices, parameter.info.shape[0]
        )
    return gradient


def separate(replicas: Replicas, gradients: Gradients) -> tuple[Gradients, dict[Parameter, Tensor]]:
    """Returns the gradients of the variables that are trained, and the new values of those that are
    overwritten.
    """
    trained = {}
    values = {}
    for parameter, copies in gradients.items():
        if parameter.overwritten:
            values[parameter] = replicas.maximum([_dense(parameter, g) for g in copies])
        else:
            trained[parameter] = copies
    return trained, values


def assign(
    state: OptimizerState,
    replicas: Replicas,
    values: Mapping[Parameter, Tensor],
    finite: Tensor | None,
    due: Tensor | None,
) -> None:
    """Writes the new values, if the step is `finite`.

    An accumulation keeps the largest until its update is `due`.
    """
    for parameter in state.parameters.values():
        if parameter.overwritten and due is not None:
            run_if(finite, _accumulate, replicas, parameter, values.get(parameter), due)
        elif parameter in values:
            run_if(
                finite,
                replicas.assign,
                parameter.value,
                tf.cast(values[parameter], parameter.value.dtype),
            )


def _accumulate(
    replicas: Replicas, parameter: Parameter, value: Tensor | None, due: Tensor
) -> None:
    kept = parameter.state.accumulators[ACCUMULATOR].value
    largest = replicas.read(kept)
    if value is not None:
        largest = tf.maximum(largest, tf.cast(value, kept.dtype))
    replicas.assign(kept, tf.where(due, tf.zeros_like(largest), largest))
    if value is None:  # an earlier micro-batch may have given one. A frozen variable's is dropped
        due = due & tf.reduce_any(largest > 0) & parameter.trainable
    run_if(due, replicas.assign, parameter.value, tf.cast(largest, parameter.value.dtype))
