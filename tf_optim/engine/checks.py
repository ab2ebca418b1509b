"""Checks that a gradient fits its variable, before anything is written."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ..rule import Shape, Tensor
from ..structure.variables import path_of, storage
from . import rows
from .precision import FLOATS, compute_dtype


def check_trainable(value: tf.Variable, name: str) -> None:
    if value.dtype not in FLOATS:
        raise TypeError(
            f"{name} has type {value.dtype.name}; only float16, bfloat16, float32 and float64 variables can be updated."
        )
    if not value.shape.is_fully_defined():
        raise ValueError(f"{name} has shape {value.shape}; its shape must be fully known.")


def _floating(x: Any, dtype: tf.DType, name: str) -> Tensor:
    if not isinstance(x, tf.Tensor):
        try:
            x = tf.convert_to_tensor(x, dtype_hint=compute_dtype(dtype))
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"The gradient of {name} must be a tensor, an array or tf.IndexedSlices; got {type(x).__name__}."
            ) from error
    if x.dtype not in FLOATS:
        raise TypeError(f"The gradient of {name} has type {x.dtype.name}; it must be real floating point.")
    return x


def _shaped(x: Tensor, shape: tuple[int | None, ...], fault: str, checks: list[Any]) -> Tensor:
    if not x.shape.is_compatible_with(shape):
        raise ValueError(fault)
    if not x.shape.is_subtype_of(tf.TensorShape(shape)):  # only the running graph can tell
        x = tf.ensure_shape(x, shape)
        checks.append(x.op)
    return x


def checked_gradient(
    gradient: Any, shape: Shape, dtype: tf.DType, name: str, checks: list[Any]
) -> Tensor | tf.IndexedSlices:
    """`gradient` as a tensor or slices of known shape. Checks left to the graph are added to `checks`."""
    if isinstance(gradient, tf.SparseTensor):
        gradient = tf.sparse.to_dense(tf.sparse.reorder(gradient))
    if not isinstance(gradient, tf.IndexedSlices):
        dense = _floating(gradient, dtype, name)
        if dense.shape == shape:
            return dense
        return _shaped(dense, shape, f"The gradient of {name} has shape {dense.shape}, not {shape}.", checks)

    if not shape:
        raise ValueError(f"{name} is a scalar, which has no rows; its gradient cannot be tf.IndexedSlices.")
    ids = tf.convert_to_tensor(gradient.indices, dtype_hint=tf.int64)
    if ids.dtype not in (tf.int32, tf.int64):
        raise TypeError(f"The gradient of {name} has {ids.dtype.name} indices; they must be int32 or int64.")
    values = _floating(gradient.values, dtype, name)
    fault = (
        f"The gradient of {name} has indices of shape {ids.shape} and values of shape {values.shape}; "
        f"a variable of shape {shape} needs n indices and n rows of shape {shape[1:]}."
    )
    ids = _shaped(ids, (None,), fault, checks)
    values = _shaped(values, (ids.shape[0], *shape[1:]), fault, checks)
    if ids.shape[0] is None:
        checks.append(tf.debugging.Assert(tf.equal(tf.size(ids), tf.shape(values)[0]), [fault]))
    if gradient.dense_shape is not None:
        claimed = tf.get_static_value(tf.convert_to_tensor(gradient.dense_shape))
        if claimed is not None and tuple(claimed) != shape:
            raise ValueError(f"The gradient of {name} has dense_shape {tuple(claimed.tolist())}, not {shape}.")
    return tf.IndexedSlices(values, ids)


def gradient_for(variable: Any, gradient: Any, checks: list[Any]) -> Tensor | tf.IndexedSlices:
    """`checked_gradient` for a variable that is to be trained, with a check of the rows that it lists."""
    value, path = storage(variable), path_of(variable)
    check_trainable(value, path)
    gradient = checked_gradient(gradient, tuple(value.shape), value.dtype, path, checks)
    if isinstance(gradient, tf.IndexedSlices):
        checks.append(rows.assert_in_range(gradient.indices, tuple(value.shape), path))
    return gradient
