"""One view of Keras's and TensorFlow's variables and layers."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf

from tf_optim._keras_versions import is_from_keras_2

# In Keras 2, only a variable's layer knows whether it is frozen or regularized. These are the
# layers that `weights_of` has seen, by the keys of their variables.
_keras_2_layers = weakref.WeakValueDictionary[int, Any]()


def storage(variable: Any, what: str = "A variable") -> tf.Variable:
    """Returns the `tf.Variable` that holds `variable`'s value."""
    value = variable.value if isinstance(variable, keras.Variable) else variable
    if not isinstance(value, tf.Variable):
        raise TypeError(
            f"{what} must be a keras.Variable or a tf.Variable; got {type(variable).__name__}."
        )
    if is_from_keras_2(value):  # the wrapper that casts it under mixed precision
        return value._variable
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


def is_trainable(variable: Any) -> bool:
    """Returns whether a variable is trainable, and its layer is not frozen."""
    if isinstance(variable, keras.Variable):
        return bool(variable.trainable)
    layer = _keras_2_layers.get(key(variable))
    return bool(variable.trainable and (layer is None or layer.trainable))


def regularizer_of(table: Any) -> Any:
    if isinstance(table, keras.Variable):
        return table.regularizer
    return getattr(_keras_2_layers.get(key(table)), "embeddings_regularizer", None)


def is_layer(x: Any) -> bool:
    return isinstance(x, keras.Layer | tf.Module)


def weights_of(layer: Any) -> list[Any]:
    """Returns a layer's or a module's variables, frozen ones too."""
    if is_from_keras_2(layer):
        return _keras_2_weights(layer)
    return list(layer.weights if isinstance(layer, keras.Layer) else layer.variables)


def _keras_2_weights(outer: Any) -> list[Any]:
    """Returns what `weights` would in Keras 3.

    Keras 2's has metrics and vocabularies too, puts frozen variables last, and raises before a
    model is built.
    """
    weights = []
    for layer in outer._flatten_modules():
        if not is_from_keras_2(layer):  # a plain `tf.Module`
            weights += layer.variables
            continue
        layer._update_trackables()  # for variables that were appended to a list
        for variable in filter(
            is_variable, layer._trainable_weights + layer._non_trainable_weights
        ):
            _keras_2_layers[key(variable)] = layer
            weights.append(variable)
    return distinct(weights)


def trainable_weights_of(layer: Any) -> list[Any]:
    """Returns the variables that `fit` would train. A model that is not built has none."""
    return list(layer.trainable_variables) if weights_of(layer) else []


def distinct(variables: Iterable[Any]) -> list[Any]:
    """Returns each variable once, in order."""
    first: dict[int, Any] = {}
    for variable in variables:
        first.setdefault(key(variable), variable)
    return list(first.values())
