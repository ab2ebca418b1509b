"""Tells Keras 2 (`tf_keras`) from Keras 3, without importing the former.

A program that has an object of Keras 2 has imported it already.
"""

from __future__ import annotations

import operator
import sys
from typing import Any

import keras

# The key that marks a serialized schedule as one of Keras 2. Both versions name the same modules.
KERAS_2_MARK = "keras_2"


def has_keras_2() -> bool:
    return "tf_keras" in sys.modules


def imported_versions() -> list[Any]:
    return [keras, sys.modules["tf_keras"]] if has_keras_2() else [keras]


def is_from_keras_2(x: Any) -> bool:
    """Returns whether the class of `x` is one of Keras 2's, or a subclass of one."""
    return has_keras_2() and any(
        base.__module__.startswith("tf_keras.") for base in type(x).__mro__
    )


def keras_of(x: Any) -> Any:
    """Returns the package that `x` belongs to: `tf_keras`, or else `keras`."""
    return sys.modules["tf_keras"] if is_from_keras_2(x) else keras


def is_a(x: Any, *classes: str) -> bool:
    """Returns whether `x` is an instance of a class in either Keras, such as "layers.Dense"."""
    package = keras_of(x)
    return any(isinstance(x, operator.attrgetter(name)(package)) for name in classes)


def is_schedule_object(x: Any) -> bool:
    return is_a(x, "optimizers.schedules.LearningRateSchedule")


def serialized(rate: Any) -> Any:
    """Returns a schedule, a function or a number as plain data."""
    if is_from_keras_2(rate):
        return {**keras_of(rate).optimizers.schedules.serialize(rate), KERAS_2_MARK: True}
    return keras.saving.serialize_keras_object(rate)
