"""A rule together with the way in which each of its settings reaches it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from tf_optim.arguments import Number, Range
from tf_optim.registry import is_built_in
from tf_optim.rule import Rule

# Starts the name of a user's algorithm, which therefore cannot pass for a built-in one.
CUSTOM = "custom."
# Every rule gets these beside its settings, as attributes of `h`.
PROVIDED = ("lr", "t", "first", "replace")


class Algorithm(NamedTuple):
    name: str  # in saved state, which loads only into an algorithm of the same name

    rule: Rule
    numbers: tuple[str, ...]  # settings that reach the rule as tensors
    decays: tuple[str, ...]  # as `Decay`
    static: tuple[str, ...]  # as Python values

    @classmethod
    def of(cls, name: str, rule: Rule, ranges: Mapping[str, Range]) -> Algorithm:
        """Sorts a class's settings by the way in which they reach its rule."""
        numbers = []
        decays = []
        static = []
        for setting, allowed in ranges.items():
            if setting in PROVIDED:
                raise ValueError(
                    f"A setting cannot be named {setting!r}: every rule gets `h.{setting}` from "
                    "the optimizer."
                )
            if not isinstance(allowed, Number) or allowed.static:
                static.append(setting)
            elif allowed.decay:
                decays.append(setting)
            else:
                numbers.append(setting)
        return cls(name, rule, numbers=tuple(numbers), decays=tuple(decays), static=tuple(static))

    @property
    def label(self) -> str:
        return self.name.removeprefix(CUSTOM)


def algorithm_of(optimizer: Any) -> Algorithm:
    """Returns an optimizer's algorithm, named after the class that it has its rule from.

    So a subclass that keeps its parent's rule shares that class's saved state.
    """
    cls = type(optimizer)
    rule = optimizer.rule
    ancestor: Any = next(filter(is_built_in, cls.__mro__), None)
    if ancestor and ancestor.rule is rule:
        name = ancestor.__name__
    else:
        definers = [base for base in cls.__mro__ if vars(base).get("rule") is rule]
        name = CUSTOM + (definers[-1] if definers else cls).__name__
    return Algorithm.of(name, rule, optimizer.ranges)
