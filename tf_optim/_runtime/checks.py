"""Checks that gradients fit their variables, and scheduled settings their ranges, before anything
is written.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_optim._runtime import sparse
from tf_optim._state.optimizer_state import OptimizerState
from tf_optim._structure.variables import path_of, shape_of, storage
from tf_optim._update.precision import FLOATS, compute_dtype
from tf_optim._utils import devices
from tf_optim._utils.scopes import in_xla
from tf_optim.rule import Shape, Tensor


def check_trainable(value: tf.Variable, name: str) -> None:
    if value.dtype not in FLOATS:
        raise TypeError(
            f"{name} has type {value.dtype.name}; only float16, bfloat16, float32 and float64 "
            "variables can be updated."
        )


def _floating(x: Any, dtype: tf.DType, name: str) -> Tensor:
    if not isinstance(x, tf.Tensor):
        try:
            x = tf.convert_to_tensor(x, dtype_hint=compute_dtype(dtype))
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"The gradient of {name} must be a tensor, an array or tf.IndexedSlices; got "
                f"{type(x).__name__}."
            ) from error
    if x.dtype not in FLOATS:
        raise TypeError(
            f"The gradient of {name} has type {x.dtype.name}; it must be real floating point."
        )
    return x


def _shaped(x: Tensor, shape: tuple[int | None, ...], message: str, checks: list[Any]) -> Tensor:
    if not x.shape.is_compatible_with(shape):
        raise ValueError(message)
    if not x.shape.is_subtype_of(tf.TensorShape(shape)):  # only the running graph can tell
        x = tf.ensure_shape(x, shape)
        checks.append(x.op)
    return x


def checked_gradient(
    gradient: Any, shape: Shape, dtype: tf.DType, name: str, checks: list[Any]
) -> Tensor | tf.IndexedSlices:
    """Returns `gradient` as a tensor or slices of known shape.

    It adds to `checks` those that are left to the graph.
    """
    if isinstance(gradient, tf.SparseTensor):
        gradient = tf.sparse.to_dense(tf.sparse.reorder(gradient))
    if not isinstance(gradient, tf.IndexedSlices):
        dense = _floating(gradient, dtype, name)
        if dense.shape == shape:
            return dense
        return _shaped(
            dense, shape, f"The gradient of {name} has shape {dense.shape}, not {shape}.", checks
        )

    if not shape:
        raise ValueError(
            f"{name} is a scalar, which has no rows; its gradient cannot be tf.IndexedSlices."
        )
    ids = tf.convert_to_tensor(gradient.indices, dtype_hint=tf.int64)
    if ids.dtype not in (tf.int32, tf.int64):
        raise TypeError(
            f"The gradient of {name} has {ids.dtype.name} indices; they must be int32 or int64."
        )
    values = _floating(gradient.values, dtype, name)
    message = (
        f"The gradient of {name} has indices of shape {ids.shape} and values of shape "
        f"{values.shape}; a variable of shape {shape} needs n indices and n rows of shape "
        f"{shape[1:]}."
    )
    ids = _shaped(ids, (None,), message, checks)
    values = _shaped(values, (ids.shape[0], *shape[1:]), message, checks)
    if ids.shape[0] is None:
        checks.append(tf.debugging.Assert(tf.equal(tf.size(ids), tf.shape(values)[0]), [message]))
    if gradient.dense_shape is not None:
        claimed = tf.get_static_value(tf.convert_to_tensor(gradient.dense_shape))
        if claimed is not None and tuple(claimed) != shape:
            raise ValueError(
                f"The gradient of {name} has dense_shape {tuple(claimed.tolist())}, not {shape}."
            )
    return tf.IndexedSlices(values, ids)


def check_distinct(variables: Sequence[Any]) -> None:
    seen = set()
    for variable in variables:
        if (key := id(storage(variable))) in seen:
            raise ValueError(f"The variable {path_of(variable)} is listed twice.")
        seen.add(key)


def checked_gradients(
    grads: Sequence[Any], variables: Sequence[Any]
) -> tuple[dict[int, Any], list[Any]]:
    """Returns the gradients that are not None, by their variables' keys; and the checks that are
    left to the graph.
    """
    if len(grads) != len(variables):
        raise ValueError(f"`apply` got {len(grads)} gradients for {len(variables)} variables.")
    check_distinct(variables)
    gradients = {}
    checks: list[Any] = []
    tables = []
    for gradient, variable in zip(grads, variables, strict=True):
        if gradient is None:
            continue
        value = storage(variable)
        path = path_of(variable)
        check_trainable(value, path)
        shape = shape_of(value)
        gradient = checked_gradient(gradient, shape, value.dtype, path, checks)
        gradients[id(value)] = gradient
        can_fail = tf.executing_eagerly() or (devices.is_cpu(value.device) and not in_xla())
        if isinstance(gradient, tf.IndexedSlices) and can_fail:
            tables.append((gradient.indices, shape[0], path))
    if tables:
        checks.append(sparse.assert_in_range(*zip(*tables, strict=True)))
    if variables and not gradients:
        raise ValueError(
            f"No gradients provided for any variable: {list(map(path_of, variables))}."
        )
    return gradients, [check for check in checks if check is not None]


def checked_schedules(state: OptimizerState) -> list[Any]:
    """Checks the scheduled settings' values, and returns the checks that are left to the graph."""
    if in_xla():  # which drops asserts
        return []
    checks = [
        setting.assert_in_range(state.scalars["iteration"]) for setting in state.scheduled_settings
    ]
    return [check for check in checks if check is not None]
