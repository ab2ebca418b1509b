"""What has been decided for each variable: its group, its depth, its kind and axes, whether it decays."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tf_optim._structure.identity import Identity, identify
from tf_optim._structure.matching import match
from tf_optim._structure.variables import key, path_of


class Assignment(NamedTuple):
    group: int | None = None
    depth: int = 0  # for layer decay: 0 at the head, and 1 more for each depth toward the input
    head: bool = False
    excluded: bool = False  # by `exclude_from_weight_decay`
    position: int | None = None  # in the gradients of `apply(grads)`
    kind: str | None = None  # as in `ParameterInfo`
    axes: str | None = None


class Assignments(NamedTuple):
    """Never changed in place, so that a build can work on new ones and adopt them only if it succeeds.

    A config cannot hold variables or layers, and paths change on reload. It therefore saves the assignment of every
    variable known so far, and a reloaded optimizer gives each to the variable that matches it.
    """

    live: Mapping[int, tuple[weakref.ref[Any], Assignment]] = {}  # by the variable's key
    saved: tuple[tuple[Identity, Assignment], ...] = ()  # those that have met no variable yet
    checked: bool = False  # the patterns are known to match variables

    @property
    def pairs(self) -> list[tuple[Any, Assignment]]:
        """Each variable that still exists, with its assignment."""
        pairs = [(reference(), assignment) for reference, assignment in self.live.values()]
        return [(variable, assignment) for variable, assignment in pairs if variable is not None]

    @property
    def variables(self) -> list[Any]:
        return [variable for variable, _ in self.pairs]

    def without_freed(self) -> Assignments:
        """Drops those of freed variables, whose keys new variables may get."""
        return self._replace(live={}).replacing(self.pairs)

    def of(self, variable: Any) -> Assignment:
        return self.live[key(variable)][1]

    def excluding(self, variables: Iterable[Any]) -> Assignments:
        """With these variables excluded from weight decay."""
        return self.replacing((variable, self.of(variable)._replace(excluded=True)) for variable in variables)

    def replacing(self, changed: Iterable[tuple[Any, Assignment]]) -> Assignments:
        entries = {key(variable): (weakref.ref(variable), assignment) for variable, assignment in changed}
        return self._replace(live={**self.live, **entries})

    def match_saved(self, variables: Sequence[Any]) -> dict[int, int]:
        """For each index of `variables` that has one, its index in `saved`. Raises if they are another model's."""
        pairs = match([identity for identity, _ in self.saved], identify(variables)) if self.saved else {}
        taken = set(pairs.values())
        lost = [identity for j, (identity, _) in enumerate(self.saved) if j not in taken]
        if len(pairs) < len(variables) and any(identity.trainable for identity in lost):
            unmatched = next(variable for i, variable in enumerate(variables) if i not in pairs)
            raise ValueError(
                f"This optimizer's groups were made for other variables: it knows {lost[0]}, "
                f"but not {path_of(unmatched)}."
            )
        return pairs
