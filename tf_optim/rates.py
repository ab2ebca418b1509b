"""The forms that a learning rate can take: a number, a list, a schedule or a function."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf
from keras.optimizers.schedules import LearningRateSchedule as Schedule

from .arguments import NON_NEGATIVE
from .schedules import RateList

Rate: TypeAlias = float | Schedule | Callable[..., Any]


def checked_rate(name: str, value: Any) -> Rate:
    """A float, or something callable."""
    if callable(value):
        return value
    if isinstance(value, list | tuple | np.ndarray | tf.Tensor) and np.ndim(value) == 1:
        if not len(value):
            raise ValueError(f"`{name}` is an empty list; it needs one rate for each step.")
        return RateList([NON_NEGATIVE.check(f"{name}[{i}]", rate) for i, rate in enumerate(value)])
    try:
        return float(NON_NEGATIVE.check(name, value))
    except TypeError:
        raise TypeError(
            f"`{name}` must be a number, a list of numbers, a schedule or a callable; got {value!r}."
        ) from None


def _takes_step(function: Callable[..., Any]) -> bool:
    if isinstance(function, Schedule):
        return True
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    return False


def evaluate(rate: Rate, step: keras.Variable) -> Any:
    """The rate after `step` calls of `apply`."""
    if not callable(rate):
        return rate
    if not _takes_step(rate):
        return rate()
    count = tf.convert_to_tensor(step)
    try:
        return rate(count)
    except (TypeError, tf.errors.InvalidArgumentError):  # TensorFlow will not mix integers and floats: `0.9**step`
        return rate(tf.cast(count, tf.float64))


def first_value(rate: Rate) -> float:
    """The value before any step."""
    if not callable(rate):
        return rate
    with tf.init_scope():
        return float(as_float64(evaluate(rate, tf.zeros([], tf.int64))))


def as_float64(value: Any) -> tf.Tensor:
    value = value.value if isinstance(value, keras.Variable) else value
    value = tf.cast(tf.convert_to_tensor(value, dtype_hint=tf.float64), tf.float64)
    return value if value.shape.rank == 0 else tf.reshape(value, [])


def serialize(rate: Rate) -> Any:
    if not callable(rate):
        return rate
    if not isinstance(rate, Schedule):
        warnings.warn(
            "The learning rate is a Python callable, so the saved optimizer holds code: loading it needs "
            "`safe_mode=False` for a lambda, or `custom_objects` for a function. A LearningRateSchedule needs "
            "neither.",
            stacklevel=2,
        )
    return keras.saving.serialize_keras_object(rate)


def deserialize(config: Any, custom_objects: dict[str, Any] | None = None) -> Any:
    if not (isinstance(config, dict) and "class_name" in config):
        return config
    try:
        return keras.saving.deserialize_keras_object(config, custom_objects=custom_objects)
    except (AttributeError, ImportError, LookupError, ArithmeticError, RecursionError) as error:
        raise ValueError(f"The saved learning rate cannot be read: {type(error).__name__}: {error}") from error
