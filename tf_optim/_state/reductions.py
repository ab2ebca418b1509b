"""The scalars of global reductions, such as Prodigy's estimate: one set for each algorithm that has
some.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from tf_optim._groups import ParameterGroups
from tf_optim._update.algorithm import PROVIDED, Algorithm
from tf_optim.rule import Settings

COUNTERS = ("iteration", "learning_rate", "skipped_steps", "skipped_in_a_row")


class SharedScalar(NamedTuple):
    name: str  # among the optimizer's scalars, and in files
    initial: float


def shared_scalars(
    algorithm: Algorithm, settings: Mapping[str, Any], groups: ParameterGroups
) -> dict[Algorithm, dict[str, SharedScalar]]:
    """Returns each algorithm's scalars, by the names that its rule uses.

    Args:
        algorithm: The optimizer's own.
        settings: The optimizer's own.
        groups: Its groups, which may have other algorithms.
    """
    users = [_User("the optimizer", algorithm, settings)]
    for group in groups.groups:
        if group.own:
            users.append(
                _User(f"the group {group.name!r}", group.own.algorithm, group.on_top_of(settings))
            )

    scalars = {}
    first_users: dict[str, _User] = {}
    for user in users:
        if user.algorithm.rule.reduction is None:
            continue
        first = first_users.setdefault(user.algorithm.name, user)
        if first is user:
            prefix = "" if user.algorithm == algorithm else f"{user.algorithm.name}."
            scalars[user.algorithm] = _scalars_of(user, prefix)
        else:
            _check_agreement(first, user)
    return scalars


class _User(NamedTuple):
    """The optimizer, or a group with an algorithm of its own."""

    label: str
    algorithm: Algorithm
    settings: Mapping[str, Any]


def _scalars_of(user: _User, prefix: str) -> dict[str, SharedScalar]:
    algorithm = user.algorithm
    assert algorithm.rule.reduction
    taken = (*COUNTERS, *PROVIDED, "weight_decay", *algorithm.numbers, *algorithm.decays)
    scalars = {}
    for name, value in algorithm.rule.reduction.initial(Settings(**user.settings)).items():
        if name in taken:
            raise ValueError(
                f"A scalar of {algorithm.label} cannot be named {name!r}, as a counter or setting "
                "is."
            )
        scalars[name] = SharedScalar(prefix + name, float(value))
    return scalars


def _check_agreement(first: _User, other: _User) -> None:
    """Refuses two users of one algorithm that differ in a setting which its scalars depend on."""
    assert other.algorithm.rule.reduction
    shared = other.algorithm.rule.reduction.settings
    differences = [f"`{name}`" for name in shared if other.settings[name] != first.settings[name]]
    if differences or other.algorithm != first.algorithm:
        raise ValueError(
            f"All variables of {other.algorithm.label} share its scalars, so {first.label} and "
            f"{other.label} must have the same {', '.join(differences) or 'class'}."
        )
