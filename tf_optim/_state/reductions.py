"""The scalars of global reductions, such as Prodigy's estimate: one set for each algorithm that has some."""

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
    appended: bool


def shared_scalars(
    own: Algorithm, settings: Mapping[str, Any], groups: ParameterGroups
) -> dict[Algorithm, dict[str, SharedScalar]]:
    """By the names that the rules use. `own` is the optimizer's algorithm, and `settings` are the optimizer's."""
    users = [("the optimizer", own, settings)]
    users += [(f"the group {g.name!r}", g.own.algorithm, g.on_top_of(settings)) for g in groups.groups if g.own]
    scalars: dict[Algorithm, dict[str, SharedScalar]] = {}
    firsts: dict[str, tuple[str, Algorithm, Mapping[str, Any]]] = {}
    for user, algorithm, h in users:
        if not (reduction := algorithm.rule.reduction):
            continue
        first_user, first_algorithm, first = firsts.setdefault(algorithm.name, (user, algorithm, h))
        differences = [f"`{name}`" for name in reduction.settings if h[name] != first[name]]
        if differences or algorithm != first_algorithm:
            raise ValueError(
                f"All variables of {algorithm.label} share its scalars, so {first_user} and {user} must have the "
                f"same {', '.join(differences) or 'class'}."
            )
        initial, prefix = reduction.initial(Settings(**first)), "" if algorithm == own else f"{algorithm.name}."
        for name in initial:
            if name in (*COUNTERS, *PROVIDED, "weight_decay", *algorithm.numbers, *algorithm.decays):
                raise ValueError(f"A scalar of {algorithm.label} cannot be named {name!r}, as a counter or setting is.")
        scalars[algorithm] = {
            name: SharedScalar(prefix + name, float(value), name in reduction.appended)
            for name, value in initial.items()
        }
    return scalars
