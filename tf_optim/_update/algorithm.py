"""A rule together with the way in which each of its settings reaches it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from tf_optim.arguments import Number, Range
from tf_optim.registry import is_built_in
from tf_optim.rule import Rule

CUSTOM = "custom."  # starts the name of a user's algorithm, which therefore cannot pass for a built-in one
PROVIDED = ("lr", "t", "first")  # to every rule, beside its settings


class Algorithm(NamedTuple):
    name: str  # in saved state, which loads only into an algorithm of the same name
    format_1_name: str  # what that format called it
    rule: Rule
    numbers: tuple[str, ...]  # settings that reach the rule as tensors
    decays: tuple[str, ...]  # as `Decay`
    static: tuple[str, ...]  # as Python values

    @classmethod
    def of(cls, name: str, format_1_name: str, rule: Rule, ranges: Mapping[str, Range]) -> Algorithm:
        for key in PROVIDED:
            if isinstance(ranges.get(key), Number):
                raise ValueError(f"A setting cannot be named {key!r}: every rule gets `h.{key}` from the optimizer.")
        tensors = {key: kind for key, kind in ranges.items() if isinstance(kind, Number) and not kind.static}
        return cls(
            name,
            format_1_name,
            rule,
            numbers=tuple(key for key, kind in tensors.items() if not kind.decay),
            decays=tuple(key for key, kind in tensors.items() if kind.decay),
            static=tuple(key for key in ranges if key not in tensors),
        )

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
    return Algorithm.of(name, (ancestor or cls).__name__, rule, optimizer.ranges)
