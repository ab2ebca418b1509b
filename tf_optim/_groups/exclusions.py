"""The variables that `exclude_from_weight_decay` or the factory's `no_weight_decay`
has exempted.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tf_optim._groups.expressions import check, matches
from tf_optim._groups.selection import Candidates, Selection
from tf_optim._structure.variables import key, path_of


def is_named(path: str, expressions: Sequence[str]) -> bool:
    """Returns whether an expression is found in a variable's or its layer's name, or is the whole
    name of a layer further out.

    So "dense" does not hit "dense_net/conv/kernel".
    """
    if not expressions:
        return False
    parts = path.split("/")
    near = (parts[-1], "/".join(parts[-2:]))
    stretches = [
        "/".join(parts[i:j]) for i in range(len(parts)) for j in range(i + 1, len(parts) + 1)
    ]
    return any(
        matches(expression, near, whole=False) or matches(expression, stretches, whole=True)
        for expression in expressions
    )


class Exclusions:
    """Variables and layers, and regular expressions for names.

    Only the latter can be saved as they are.
    """

    def __init__(
        self, names: Sequence[str] = (), objects: Any = (), no_weight_decay: Any = ()
    ) -> None:
        self.objects = Selection(objects, "`var_list`")
        self.names = list(names)
        self.no_weight_decay = Selection(no_weight_decay, "`no_weight_decay`")

    def __bool__(self) -> bool:
        return bool(self.objects.items or self.names or self.no_weight_decay.items)

    def adding(self, var_list: Any, var_names: Any) -> Exclusions:
        """Returns these exclusions and the given ones."""
        names = [var_names] if isinstance(var_names, str) else list(var_names or ())
        for name in names:
            check(name)
        both = Exclusions([*self.names, *names], () if var_list is None else var_list)
        if patterns := both.objects.patterns:
            raise TypeError(
                f"`var_list` takes variables or layers; give {patterns[0]!r} in `var_names`."
            )
        if both.objects.predicates:
            raise TypeError(
                "`var_list` takes variables or layers; give a function as the factory's "
                "`no_weight_decay`."
            )
        both.objects.items[:0] = self.objects.items
        both.no_weight_decay = self.no_weight_decay
        return both

    def test(self, among: Candidates | None = None, by_name: bool = True) -> Callable[[Any], bool]:
        """Returns a function that tells whether a variable is excluded, given the variables that
        the layers have now.
        """
        keys = set(map(key, [*self.objects.pick(), *self.no_weight_decay.pick(among)]))
        return lambda variable: (
            key(variable) in keys or (by_name and is_named(path_of(variable), self.names))
        )
