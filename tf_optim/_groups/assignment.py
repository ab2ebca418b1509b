"""What has been decided for each variable: its group, its depth, its kind and axes, whether it
decays.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tf_optim._structure.claims import Claim, claim
from tf_optim._structure.identity import Identity, identify
from tf_optim._structure.names import Layout
from tf_optim._structure.variables import key


class Assignment(NamedTuple):
    """What the groups and the model have told of one variable."""

    group: int | None
    depth: int  # for layer decay: 0 at the head, and 1 more for each depth toward the input
    head: bool
    excluded: bool  # by `exclude_from_weight_decay`
    position: int | None  # in the gradients of `apply(grads)`
    layout: Layout

    def excluding(self, excluded: bool = True) -> Assignment:
        """Returns a copy that is excluded from weight decay if `excluded` is true, or if this one
        is.
        """
        return self._replace(excluded=self.excluded or excluded)


class SavedAssignment(NamedTuple):
    """An assignment from a config."""

    identity: Identity
    assignment: Assignment


class Assignments(NamedTuple):
    """The assignments of all variables so far.

    They are never changed in place, so a build can work on new ones and adopt them only if it
    succeeds.

    A config cannot hold variables or layers, and paths change on reload. It therefore saves the
    assignment of every variable known so far, and a reloaded optimizer gives each to the variable
    that matches it.
    """

    live: Mapping[int, tuple[weakref.ref[Any], Assignment]] = {}  # by the variable's key
    saved: tuple[SavedAssignment, ...] = ()  # those that have met no variable yet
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
        """Returns a copy without the freed variables, whose keys new variables may get."""
        return self._replace(live={}).replacing(self.pairs)

    def of(self, variable: Any) -> Assignment:
        return self.live[key(variable)][1]

    def excluding(self, variables: Iterable[Any]) -> Assignments:
        """Returns a copy in which these variables are excluded from weight decay."""
        return self.replacing((variable, self.of(variable).excluding()) for variable in variables)

    def replacing(self, changed: Iterable[tuple[Any, Assignment]]) -> Assignments:
        """Returns a copy with new assignments for some variables."""
        entries = {
            key(variable): (weakref.ref(variable), assignment) for variable, assignment in changed
        }
        return self._replace(live={**self.live, **entries})

    def claim_saved(self, variables: Sequence[Any]) -> Claim[SavedAssignment]:
        """Finds the saved assignments of `variables`. Raises if those are another model's."""
        if not self.saved:
            return Claim({}, [])
        try:
            return claim(self.saved, identify(variables), strict=True)
        except ValueError as error:
            raise ValueError(
                f"This optimizer's groups were made for other variables. {error}"
            ) from None
