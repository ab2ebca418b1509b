"""Traces a user's `tf.function` into the step that calls it.

In a graph of its own, the terms of its loss could not be read, and replicas could not exchange
their counts.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim._keras.patching import Method


def is_tf_function(function: Any) -> bool:
    return isinstance(function, tf.types.experimental.PolymorphicFunction)


def call_inlined(function: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a function. In a trace, the operations of a `tf.function` join the caller's graph."""
    if tf.executing_eagerly() or not is_tf_function(function):
        return function(*args, **kwargs)
    python_function = function.python_function  # type: ignore[attr-defined]
    specs = function.input_signature  # type: ignore[attr-defined]
    if specs:
        call = inspect.signature(python_function).bind(*args, **kwargs)
        call.apply_defaults()
        args = (*map(_as_specified, call.args, specs), *call.args[len(specs) :])
        kwargs = call.kwargs
    return _passed(_converted_call()(python_function, _passed(args), _passed(kwargs)))


def _as_specified(value: Any, spec: Any) -> Any:
    """Gives a number or an array the type that an `input_signature` has for it."""
    if isinstance(spec, tf.TensorSpec) and not tf.is_tensor(value):
        return tf.convert_to_tensor(value, spec.dtype)
    return value


def _call(function: Method, args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


@functools.cache
def _converted_call() -> Method:
    """Returns a `_call` that lets AutoGraph convert the function, as `tf.function` would."""
    converted: Method = tf.autograph.to_graph(_call)
    return converted


def _passed(values: Any) -> Any:
    """Returns values as they pass into or out of a `tf.function`: arrays become tensors, and
    Keras's masks are dropped.
    """

    def passed(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            return tf.convert_to_tensor(value)
        return tf.identity(value) if hasattr(value, "_keras_mask") else value

    return tf.nest.map_structure(passed, values)
