"""Lets a state tree load into an optimizer of another name.

Keras matches a tree's entries by exact path and ignores the rest, without asking the optimizer. A
path begins with the optimizer's name, which is `adam_1` for a program's second Adam. So the tree is
renamed on its way in.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from tf_optim._keras.optimizers import ours_in, parts_of
from tf_optim._runtime.all_rows import tables_in
from tf_optim._update import history
from tf_optim.optimizer import Optimizer
from tf_optim.registry import REGISTRY
from tf_optim.saving.loader import warn_of_other_state
from tf_optim.saving.variables import EXTRA_STATE


def _split(name: str) -> tuple[str, int]:
    """Returns the stem and the number of an automatic name, such as `adam_2`."""
    numbered = re.fullmatch(r"(.*)_(\d+)", name)
    return (numbered[1], int(numbered[2])) if numbered else (name, 0)


def _by_stem(names: Iterable[str]) -> dict[str, list[str]]:
    """Sorts names as Keras has given them out."""
    found: dict[str, list[str]] = {}
    for name in sorted(names, key=_split):
        found.setdefault(_split(name)[0], []).append(name)
    return found


def _may_be_for(name: str, branch: Mapping[str, Any], optimizer: Optimizer) -> bool:
    """Returns whether a branch under another name may hold this algorithm's state.

    A tree does not record that.
    """
    named = REGISTRY.get(_split(name)[0].replace("_", "").lower())
    if EXTRA_STATE not in branch or (named and named.cls.rule is not optimizer.rule):
        return False
    # Each variable that both know must have the same slots in both.
    names = {variable.name for variable in optimizer.variables}
    shared = [
        entry.removesuffix("first_step")
        for entry in names & branch.keys()
        if entry.endswith("_first_step")
    ]
    prefixes = tuple(prefix.replace("_in_int8", "") for prefix in shared)
    differing = names ^ _with_histories(branch, optimizer).keys()
    return not any(entry.startswith(prefixes) for entry in differing)


def _with_histories(branch: Mapping[str, Any], optimizer: Optimizer) -> dict[str, Any]:
    """Adds an empty history for each table that was saved without one, so had no row behind.

    Keras would leave the present one in place.
    """
    histories = {}
    for table in tables_in(optimizer._opt_state.parameters.values()):
        for slots in table.state.shards.values():
            saved = {name for name, variable in slots.items() if variable.name in branch}
            if saved != slots.keys() - set(history.SLOTS):
                continue
            for name in history.SLOTS:
                initial = table.state.specs[name].initial
                histories[slots[name].name] = np.full(slots[name].shape, initial, slots[name].dtype)
    return {**histories, **branch}


def _new_names(branches: Mapping[str, Any], parts: Sequence[Any]) -> dict[str, str]:
    """Pairs the names of the saved optimizers with those of the optimizers that load them."""
    new_names: dict[str, str] = {}
    saved = _by_stem(branches)
    for stem, names in _by_stem(part.name for part in parts).items():
        if len(saved.get(stem, ())) == len(names):
            new_names.update(zip(saved[stem], names, strict=True))

    # Names that the user gave may differ in any way.
    for part in parts:
        if part.name in new_names.values() or part.name in branches:
            continue
        left = [name for name in branches if name not in new_names]
        if isinstance(part, keras.optimizers.LossScaleOptimizer):
            fitting = [name for name in left if "dynamic_scale" in branches[name]]
        else:
            fitting = [
                name
                for name in left
                if isinstance(part, Optimizer) and _may_be_for(name, branches[name], part)
            ]
        if len(fitting) == 1:
            new_names[fitting[0]] = part.name
        elif left and isinstance(part, Optimizer):
            warn_of_other_state(", ".join(left), type(part).__name__)
    return new_names


def renamed(branches: Mapping[str, Any], optimizer: Any) -> Mapping[str, Any]:
    """Returns a tree's `optimizer_variables`, with the names that `optimizer` and its
    parts have.
    """
    if not all(isinstance(branch, Mapping) for branch in branches.values()):
        return branches
    new_names = _new_names(branches, list(parts_of(optimizer)))
    branches = {new_names.get(name, name): branch for name, branch in branches.items()}
    for part in ours_in([optimizer]):
        if part.name in branches:
            branches[part.name] = _with_histories(branches[part.name], part)
    return branches
