"""One view of Keras's and TensorFlow's variables and layers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf


def storage(variable: Any, what: str = "A variable") -> tf.Variable:
    """Returns the `tf.Variable` that holds `variable`'s value."""
    value = variable.value if isinstance(variable, keras.Variable) else variable
    if not isinstance(value, tf.Variable):
        raise TypeError(
            f"{what} must be a keras.Variable or a tf.Variable; got {type(variable).__name__}."
        )
    return value


def path_of(variable: Any) -> str:
    return str(
        variable.path if isinstance(variable, keras.Variable) else variable.name.removesuffix(":0")
    )


def shape_of(variable: Any) -> tuple[int, ...]:
    """Returns the variable's shape, or that of its present value if it was created without a fixed
    one.
    """
    value = storage(variable)
    if value.shape.is_fully_defined():
        return tuple(value.shape)
    with tf.init_scope():
        return tuple(value.read_value().shape)


def key(variable: Any) -> int:
    """Returns a number that identifies a variable.

    It is the same for a Keras variable and the `tf.Variable` inside it.
    """
    return id(storage(variable))


def is_variable(x: Any) -> bool:
    return isinstance(x, keras.Variable | tf.Variable)


def is_overwritten(variable: Any) -> bool:
    """Returns whether the variable's "gradient" is its next value, as for the scales of Keras's
    float8 layers.
    """
    return bool(getattr(variable, "overwrite_with_gradient", False))


def is_layer(x: Any) -> bool:
    return isinstance(x, keras.Layer | tf.Module)


def weights_of(layer: Any) -> list[Any]:
    """Returns a layer's or a module's variables, frozen ones too."""
    return list(layer.weights if isinstance(layer, keras.Layer) else layer.variables)


def distinct(variables: Iterable[Any]) -> list[Any]:
    """Returns each variable once, in order."""
    first: dict[int, Any] = {}
    for variable in variables:
        first.setdefault(key(variable), variable)
    return list(first.values())
