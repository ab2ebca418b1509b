"""Hands saved items to the variables that they belong to.

State, group assignments and a subclass's own variables can all be loaded before their variables
exist, or while those are frozen. Each waits in a list until a variable claims it here.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from tf_optim._structure.identity import Identity
from tf_optim._structure.matching import OtherRowsError, Pairs, differ_in_rows, match


class _Identified(Protocol):
    @property
    def identity(self) -> Identity: ...


Item = TypeVar("Item", bound=_Identified)


@dataclass
class Claim(Generic[Item]):
    """The result of `claim`."""

    matched: dict[int, Item]  # by the index of the variable
    left: list[Item]  # these go on waiting


def claim(
    waiting: Sequence[Item],
    current: Sequence[Identity],
    strict: bool = False,
    matcher: Callable[[Sequence[Identity], Sequence[Identity]], Pairs] = match,
) -> Claim[Item]:
    """Finds the waiting item of each variable that has one. It changes nothing.

    Args:
        waiting: The saved items.
        current: The identities of the variables.
        strict: Whether to refuse items that seem to be another model's, because a variable and
            the item of a trainable variable are both left over.
        matcher: The function that pairs identities.

    Raises:
        ValueError: If the items do not fit, or a match would be a guess.
    """
    if not waiting or not current:
        return Claim({}, list(waiting))

    pairs = matcher([item.identity for item in waiting], current)
    taken = set(pairs.values())
    left = [item for index, item in enumerate(waiting) if index not in taken]

    unmatched = [identity for index, identity in enumerate(current) if index not in pairs]
    lost = [item.identity for item in left if item.identity.trainable]
    if strict and unmatched and lost:
        has_grown = differ_in_rows(unmatched[0].shape, lost[0].shape)
        raise (OtherRowsError if has_grown else ValueError)(
            f"The variable {unmatched[0]} has no saved state, and the saved {lost[0]} no variable."
        )
    return Claim({index: waiting[place] for index, place in pairs.items()}, left)
