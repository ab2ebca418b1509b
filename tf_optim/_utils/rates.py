"""The forms that a learning rate can take: a number, a list, a variable, a schedule or
a function.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf
from keras.optimizers.schedules import LearningRateSchedule as Schedule

from tf_optim import schedules
from tf_optim._keras_versions import is_schedule_object, serialized
from tf_optim._utils.rate_variable import RateVariable, is_an_optimizer_s_rate
from tf_optim.arguments import NON_NEGATIVE
from tf_optim.arguments.messages import why_not_a_number
from tf_optim.schedules import RateList

Rate: TypeAlias = float | Schedule | Callable[..., Any]


class VariableRate:
    """A learning rate that lives in a variable of the user's. A config holds its present value."""

    def __init__(self, variable: Any) -> None:
        self.variable = variable

    def __call__(self) -> Any:
        return self.variable

    def assign(self, value: Any) -> None:
        self.variable.assign(
            tf.reshape(tf.cast(as_float64(value), self.variable.dtype), self.variable.shape)
        )


def is_schedule(rate: Rate) -> bool:
    """Returns whether the rate is computed at each step, instead of being a number or
    a variable.
    """
    return callable(rate) and not isinstance(rate, VariableRate)


def checked_rate(name: str, value: Any, is_multiplier: bool = False) -> Rate:
    """Checks a learning rate in any form, and returns it as a float or as something callable."""
    if is_multiplier and isinstance(value, Mapping) and "class_name" not in value:
        # At `create_schedule`'s own default, such an algorithm would not train.
        value = {
            "lr": 1.0,
            **value,
        }
    value = deserialize(value, name=name)
    if callable(value):
        return value
    if is_an_optimizer_s_rate(value):
        # A copy: to share it would let each optimizer's callbacks change the other's rate.
        value = first_value(VariableRate(value))
    if isinstance(value, tf.Variable | keras.Variable):
        if not tf.as_dtype(value.dtype).is_floating or np.prod(value.shape) != 1:
            raise TypeError(
                f"A variable for `{name}` must hold one floating-point number; got {value!r}."
            )
        NON_NEGATIVE.check(name, first_value(VariableRate(value)))
        return VariableRate(value)
    if isinstance(value, list | tuple) and any(getattr(x, "trainable", False) for x in value):
        raise TypeError(
            f"`{name}` comes first, but got a model's variables. The optimizer learns of those "
            "from `fit` or `apply`, so leave them out."
        )
    if isinstance(value, list | tuple | np.ndarray | tf.Tensor) and np.ndim(value) == 1:
        if not len(value):
            raise ValueError(f"`{name}` is an empty list; it needs one rate for each step.")
        return RateList([NON_NEGATIVE.check(f"{name}[{i}]", rate) for i, rate in enumerate(value)])
    try:
        return float(NON_NEGATIVE.check(name, value))
    except TypeError:
        raise TypeError(
            f"`{name}` must be a number, a list of numbers, a schedule or a callable; got "
            f"{value!r}." + why_not_a_number(value)
        ) from None


def _takes_step(function: Callable[..., Any]) -> bool:
    if is_schedule_object(function):
        return True
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    return False


def evaluate(rate: Rate, step: keras.Variable) -> Any:
    """Returns the rate after `step` calls of `apply`."""
    if not callable(rate):
        return rate
    if not _takes_step(rate):
        return rate()
    count = tf.convert_to_tensor(step)
    try:
        return rate(count)
    except (
        TypeError,
        tf.errors.InvalidArgumentError,
    ):
        # TensorFlow will not mix integers and floats: `0.9**step`.
        return rate(tf.cast(count, tf.float64))


def value_after(rate: Rate, steps: int) -> float:
    if not callable(rate):
        return rate
    with tf.init_scope():
        return float(as_float64(evaluate(rate, tf.constant(steps, tf.int64))))


def first_value(rate: Rate) -> float:
    return value_after(rate, 0)


def as_float64(value: Any) -> tf.Tensor:
    if isinstance(value, RateVariable):
        value = value.exact
    if isinstance(value, keras.Variable):
        value = tf.convert_to_tensor(value)
    value = tf.cast(tf.convert_to_tensor(value, dtype_hint=tf.float64), tf.float64)
    return value if value.shape.rank == 0 else tf.reshape(value, [])


def serialize(rate: Rate, name: str = "The learning rate") -> Any:
    """Returns a rate as plain data. `name` is for the warning about a Python function."""
    if not is_schedule(rate):
        return first_value(rate)
    if not is_schedule_object(rate):
        warnings.warn(
            f"{name} is a Python callable, so the saved optimizer holds code: loading it needs "
            "`safe_mode=False` for a lambda, or `custom_objects` for a function. A "
            "LearningRateSchedule needs neither.",
            stacklevel=2,
        )
    return serialized(rate)


def deserialize(config: Any, name: str = "learning_rate") -> Any:
    """Returns the schedule that a dict describes, in Keras's serialized form or by the keywords of
    `create_schedule`.
    """
    if not isinstance(config, Mapping):
        return config
    if "class_name" in config:
        return _from_keras_s_form(dict(config), name)
    if "name" not in config:
        raise TypeError(
            f"A dict for `{name}` needs a `name` for `create_schedule`, or the `class_name` and "
            f"`config` of Keras's serialized form; got {config!r}."
        )
    try:
        schedule = schedules.create_schedule(**config)
    except (TypeError, ValueError) as error:
        raise type(error)(f"In the schedule for `{name}`: {error}") from None
    if "lr" not in config:
        warnings.warn(
            f"The schedule for `{name}` has no `lr`, so its highest value is 0.01.", stacklevel=2
        )
    return schedule


def _from_keras_s_form(config: dict[str, Any], name: str) -> Any:
    """Returns the schedule in Keras's serialized form.

    People who write this form by hand leave out the module, so a bare name may be any built-in
    schedule's.
    """
    modules = (keras.optimizers.schedules, schedules) if "module" not in config else ()
    classes: dict[str, Any] = {
        k: x for module in modules for k, x in vars(module).items() if isinstance(x, type)
    }
    try:
        if (cls := classes.get(config["class_name"])) and not keras.saving.get_registered_object(
            config["class_name"]
        ):
            return cls.from_config(config["config"])
        return keras.saving.deserialize_keras_object(config)
    except (AttributeError, ImportError, LookupError, ArithmeticError, RecursionError) as error:
        what = "learning rate" if name in ("learning_rate", "lr") else f"`{name}`"
        raise ValueError(
            f"The saved {what} cannot be read: {type(error).__name__}: {error}"
        ) from error
