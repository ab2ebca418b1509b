"""The values that a setting can have. Constructors, groups and assignments all check by these."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from tf_optim.arguments.messages import why_not_a_number


@dataclass(frozen=True)
class Number:
    """The range of a setting that is a finite number in an interval.

    Example:
        ```python
        from tf_optim.arguments import FLAG, Number

        ranges = {"power": Number(0.0, 2.0, "(]"), "nesterov": FLAG}  # in an optimizer class
        assert ranges["power"].check("power", 2) == 2.0
        ```

    Args:
        low: The lower end.
        high: The upper end.
        ends: Which ends belong to the interval: `"[]"`, `"[)"`, `"(]"` or `"()"`.
        optional: Whether `None` is allowed too.
        integer: Whether it must be a whole number.
        decay: Whether it reaches the rule as a `tf_optim.rule.Decay`.
        static: Whether it reaches the rule as a Python value, because it shapes the code or the
            state.
        constant: Whether it refuses a schedule, because the algorithm assumes that it does not
            change.
    """

    low: float = 0.0
    high: float = math.inf
    ends: str = "[)"
    optional: bool = False
    integer: bool = False
    decay: bool = False
    static: bool = False
    constant: bool = False

    @property
    def takes_schedule(self) -> bool:
        """Whether the setting may be a schedule."""
        return not (self.static or self.integer or self.constant)

    def __str__(self) -> str:
        kind = "an integer" if self.integer else "a number"
        text = f"{kind} in {self.ends[0]}{self.low:g}, {self.high:g}{self.ends[1]}"
        return f"{text} or None" if self.optional else text

    def holds(self, x: Any) -> Any:
        """Returns whether a value is in the interval.

        Args:
            x: A float, or a tensor.
        """
        above = x >= self.low if self.ends[0] == "[" else x > self.low
        below = x <= self.high if self.ends[1] == "]" else x < self.high
        return above & below

    def check(self, name: str, value: Any) -> Any:
        """Returns a valid value as a Python number, or as `None`.

        Args:
            name: The argument's name, for the error message.
            value: The value to check.

        Raises:
            TypeError: If it is not a number.
            ValueError: If it is outside the range.
        """
        if value is None and self.optional:
            return None
        plain = value
        if isinstance(plain, tf.Tensor) and not tf.is_symbolic_tensor(plain):
            plain = plain.numpy()
        if isinstance(plain, np.ndarray | np.generic) and plain.size == 1:
            plain = plain.item()
        message = f"`{name}` must be {self}; got {value!r}."
        if isinstance(plain, bool) or not isinstance(plain, numbers.Real):
            raise TypeError(message + why_not_a_number(plain))
        try:
            number = float(plain)
        except OverflowError:
            raise ValueError(message) from None
        if not self.holds(number) or (self.integer and not number.is_integer()):
            raise ValueError(message)
        return int(number) if self.integer else number


@dataclass(frozen=True)
class Flag:
    """The range of a setting that is `True` or `False`. It reaches the rule as a Python value.

    Args:
        optional: Whether `None` is allowed too.
        auto: Whether `"auto"` is allowed too.
    """

    optional: bool = False
    auto: bool = False

    def __str__(self) -> str:
        if self.auto:
            return 'True, False or "auto"'
        return "True, False or None" if self.optional else "True or False"

    def check(self, name: str, value: Any) -> Any:
        """Returns a valid value as a Python value.

        Args:
            name: The argument's name, for the error message.
            value: The value to check.

        Raises:
            TypeError: If it is not allowed.
        """
        if (value is None and self.optional) or (
            self.auto and isinstance(value, str) and value == "auto"
        ):
            return value
        if not isinstance(value, bool | np.bool_):
            raise TypeError(f"`{name}` must be {self}; got {value!r}.")
        return bool(value)


@dataclass(frozen=True)
class Choice:
    """The range of a setting that is one of a few strings. It reaches the rule as a Python value.

    Args:
        choices: The allowed values, which may include `None`.
    """

    choices: tuple[str | None, ...]

    def __str__(self) -> str:
        return "one of " + ", ".join(map(repr, self.choices))

    def check(self, name: str, value: Any) -> Any:
        """Returns a valid value. A `tf.DType` stands for its name.

        Args:
            name: The argument's name, for the error message.
            value: The value to check.

        Raises:
            ValueError: If it is not one of the choices.
        """
        plain = value.name if isinstance(value, tf.DType) else value
        if not isinstance(plain, str | None) or plain not in self.choices:
            raise ValueError(f"`{name}` must be {self}; got {value!r}.")
        return plain


Range: TypeAlias = Number | Flag | Choice
"""What an optimizer class's `ranges` holds for each setting."""

FLAG = Flag()
"""`True` or `False`."""
NON_NEGATIVE = Number()
"""A number >= 0."""
POSITIVE = Number(ends="()")
"""A number > 0."""
NON_POSITIVE = Number(-math.inf, 0.0, "(]")
"""A number <= 0."""
FRACTION = Number(0.0, 1.0, "[]")
"""A number in `[0, 1]`."""
DECAY = Number(0.0, 1.0, decay=True)
"""A decay factor in `[0, 1)`, which reaches the rule as a `tf_optim.rule.Decay`."""
COUNT = Number(1, integer=True)
"""An integer >= 1."""
STEPS = Number(0, integer=True)
"""An integer >= 0."""


def optional(number: Number) -> Number:
    """Returns a range that also allows `None`.

    Args:
        number: The range to copy.
    """
    return replace(number, optional=True)


def static(number: Number) -> Number:
    """Returns a range whose value reaches the rule as a Python value, and cannot be a schedule.

    Args:
        number: The range to copy.
    """
    return replace(number, static=True)


def constant(number: Number) -> Number:
    """Returns a range whose value cannot be a schedule.

    Args:
        number: The range to copy.
    """
    return replace(number, constant=True)
