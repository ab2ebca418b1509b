"""Traces a user's `tf.function` into the step that calls it.

In a graph of its own, the terms of its loss could not be read, and replicas could not exchange
their counts.
"""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf

from tf_optim._keras.patching import Method


def is_tf_function(function: Any) -> bool:
    return isinstance(function, tf.types.experimental.PolymorphicFunction)


def call_inlined(function: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a function. In a trace, the operations of a `tf.function` join the caller's graph."""
    if tf.executing_eagerly() or not is_tf_function(function):
        return function(*args, **kwargs)
    python_function = function.python_function  # type: ignore[attr-defined]
    result = _converted_call()(python_function, _without_masks(args), _without_masks(kwargs))
    return _without_masks(result)


def _call(function: Method, args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


@functools.cache
def _converted_call() -> Method:
    """Returns a `_call` that lets AutoGraph convert the function, as `tf.function` would."""
    converted: Method = tf.autograph.to_graph(_call)
    return converted


def _without_masks(values: Any) -> Any:
    """Drops Keras's masks, which do not pass into or out of a `tf.function` on one device."""

    def without_mask(value: Any) -> Any:
        return tf.identity(value) if hasattr(value, "_keras_mask") else value

    return tf.nest.map_structure(without_mask, values)
