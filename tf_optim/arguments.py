"""One description of each argument's range. Constructors, groups and later assignments all check by it."""

from __future__ import annotations

import difflib
import math
import numbers
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

# YAML 1.1, which PyYAML follows, reads these as strings unless they have both a dot and a sign in the exponent.
EXPONENT_NOTATION = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")


class InvalidArgumentError(ValueError, TypeError):
    """Keras raises a ValueError for these arguments, and programs written for tf_optim 0.1.0 catch a TypeError."""


def why_not_a_number(value: Any) -> str:
    """A sentence to end a message with, for a string that looks like a number."""
    if not isinstance(value, str):
        return ""
    if EXPONENT_NOTATION.fullmatch(value):
        return " That is a string: YAML reads 1e-3 as one. Write 1.0e-3, or use `create_optimizer`, which converts it."
    return " That is a string, not a number."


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
        static: Whether it reaches the rule as a Python value, because it shapes the code or the state.
        constant: Whether it refuses a schedule, because the algorithm assumes that it does not change.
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
        return f"{kind} in {self.ends[0]}{self.low:g}, {self.high:g}{self.ends[1]}" + " or None" * self.optional

    def holds(self, x: Any) -> Any:
        """Returns whether a value is in the interval.

        Args:
            x: A float, or a tensor.
        """
        above = x >= self.low if self.ends[0] == "[" else x > self.low
        return above & (x <= self.high if self.ends[1] == "]" else x < self.high)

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
        plain = value.numpy() if isinstance(value, tf.Tensor) and not tf.is_symbolic_tensor(value) else value
        plain = plain.item() if isinstance(plain, np.ndarray | np.generic) and plain.size == 1 else plain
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
        if (value is None and self.optional) or (self.auto and isinstance(value, str) and value == "auto"):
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
JIT_COMPILE = Flag(auto=True)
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


# The arguments of every class, with their defaults. Keras's come first, in its positional order.
COMMON: Mapping[str, tuple[Range, Any]] = {
    "weight_decay": (optional(NON_NEGATIVE), None),
    "clipnorm": (optional(POSITIVE), None),
    "clipvalue": (optional(POSITIVE), None),
    "global_clipnorm": (optional(POSITIVE), None),
    "use_ema": (FLAG, False),
    "ema_momentum": (FRACTION, 0.99),
    "ema_overwrite_frequency": (optional(COUNT), None),
    "loss_scale_factor": (optional(POSITIVE), None),
    "gradient_accumulation_steps": (Number(2, integer=True, optional=True), None),
    "lazy": (FLAG, False),
    "weight_decay_mode": (Choice(("decoupled", "l2", "independent")), "decoupled"),
    "grad_centralization": (FLAG, False),
    "skip_nonfinite": (FLAG, False),
    "state_dtype": (Choice((None, "float32", "bfloat16", "int8")), None),
    "shard_state": (FLAG, False),
    "jit_compile": (JIT_COMPILE, "auto"),
    "adaptive_clip": (optional(POSITIVE), None),
    "cautious": (FLAG, False),
    "lookahead_steps": (optional(COUNT), None),
    "lookahead_alpha": (Number(0.0, 1.0, "(]"), 0.5),
    "swa_start": (optional(STEPS), None),
    "swa_frequency": (COUNT, 1),
    "catch_up": (FLAG, False),
    "unlisted_rows": (Choice(("update", "skip_decay", "skip_weights")), "update"),
    "ema_start": (STEPS, 1),
    "ema_warmup": (FLAG, False),
    "keep_training_weights": (FLAG, False),
}
POSITIONAL = (*list(COMMON)[:9], "name")
PER_GROUP = (
    "weight_decay",
    "weight_decay_mode",
    "grad_centralization",
    "lazy",
    "catch_up",
    "adaptive_clip",
    "cautious",
    "state_dtype",
    "unlisted_rows",
)


def check_combination(settings: Mapping[str, Any]) -> None:
    """Refuses common arguments that contradict each other, or that would have no effect."""
    clips = [name for name in ("clipnorm", "clipvalue", "global_clipnorm") if settings[name] is not None]
    if len(clips) > 1:
        raise ValueError(f"Only one of `clipnorm`, `clipvalue` and `global_clipnorm` can be set; got {clips}.")
    if settings["use_ema"] and settings["swa_start"] is not None:
        raise ValueError("`use_ema` and `swa_start` each ask for a weight average; choose one.")
    has_average = settings["use_ema"] or settings["swa_start"] is not None
    for name, needs, present in (
        ("ema_start", "use_ema=True", settings["use_ema"]),
        ("ema_warmup", "use_ema=True", settings["use_ema"]),
        ("keep_training_weights", "use_ema=True` or `swa_start", has_average),
        ("ema_overwrite_frequency", "use_ema=True", settings["use_ema"]),
        ("lookahead_alpha", "lookahead_steps", settings["lookahead_steps"]),
        ("swa_frequency", "swa_start", settings["swa_start"] is not None),
    ):
        if not present and settings[name] != COMMON[name][1]:
            raise ValueError(f"`{name}={settings[name]}` has no effect without `{needs}`.")


def unknown(what: str, name: Any, known: Iterable[str]) -> str:
    """The message for a name that is not among `known`, with the nearest one that is."""
    spellings = {each.lower(): each for each in known}
    near = difflib.get_close_matches(str(name).lower(), spellings, n=1, cutoff=0.5)
    hint = f" Did you mean {spellings[near[0]]!r}?" if near else ""
    return f"Unknown {what} {name!r}.{hint} Allowed: {', '.join(spellings.values()) or 'none'}."
