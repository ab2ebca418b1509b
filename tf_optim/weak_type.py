"""Float64 scalars that take the type of the tensor they meet, as Python's floats and JAX's weak types do.

The learning rate is kept in float64, and TensorFlow would refuse `optimizer.learning_rate * gradient` in float32.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


def _binary(function: Callable[[Any, Any], Any], reflected: bool) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        own, other = tf.convert_to_tensor(self), plain(other)
        if isinstance(other, tf.IndexedSlices | tf.SparseTensor) and function is operator.mul:
            return keras.ops.multiply(tf.cast(own, other.dtype), other)
        if not isinstance(other, tf.Tensor | tf.Variable | keras.Variable):
            return function(other, own) if reflected else function(own, other)
        other = tf.convert_to_tensor(other)
        dtype = other.dtype if other.dtype.is_floating else own.dtype
        own, other = (tf.cast(x, dtype if dtype == tf.float64 else tf.float32) for x in (own, other))
        result = function(other, own) if reflected else function(own, other)
        return tf.cast(result, dtype) if result.dtype.is_floating else result  # a small rate is 0 in float16

    return method


class WeaklyTyped:
    """The operators of a class whose `value` is a float64 scalar."""

    value: Any

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> tf.Tensor:
        value = tf.convert_to_tensor(self.value)
        floating = dtype is not None and tf.as_dtype(dtype).is_floating
        return tf.cast(value, dtype) if floating else tf.convert_to_tensor(value, dtype, name=name)

    def __neg__(self) -> WeakScalar:
        return WeakScalar(-tf.convert_to_tensor(self))


for _name in _ARITHMETIC:
    setattr(WeaklyTyped, f"__{_name}__", _binary(getattr(operator, _name), reflected=False))
    setattr(WeaklyTyped, f"__r{_name}__", _binary(getattr(operator, _name), reflected=True))
for _name in _COMPARISONS:
    setattr(WeaklyTyped, f"__{_name}__", _binary(getattr(operator, _name), reflected=False))


class WeakScalar(WeaklyTyped):
    """A scheduled or negated rate. Arithmetic on it gives ordinary tensors."""

    __array_priority__ = 100  # NumPy leaves `array * scalar` to us, as it does to a tensor

    def __init__(self, value: tf.Tensor) -> None:
        self.value = value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "value":
            raise AttributeError(name)
        return getattr(self.value, name)

    @property
    def __array__(self) -> Callable[..., Any]:
        if tf.is_symbolic_tensor(self.value):  # `tf.function` makes an array of any argument that has this method
            raise AttributeError("__array__")
        return lambda dtype=None, copy=None: np.array(self.value, dtype)

    def __float__(self) -> float:
        return float(self.value)

    def __int__(self) -> int:
        return int(self.value)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __abs__(self) -> tf.Tensor:
        return tf.abs(self.value)

    def __getitem__(self, key: Any) -> tf.Tensor:
        return self.value[key]

    def __round__(self, digits: int = 0) -> Any:
        return round(float(self), digits)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)

    def __repr__(self) -> str:
        return repr(self.value)


def weakened(value: Any) -> Any:
    return WeakScalar(value) if isinstance(value, tf.Tensor) and value.dtype == tf.float64 else value


def plain(value: Any) -> Any:
    """The inverse of `weakened`."""
    return value.value if isinstance(value, WeakScalar) else value
