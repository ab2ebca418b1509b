"""`get_weights` and `set_weights`: the state as a list of arrays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .snapshot import SavedState, Snapshot

UP_TO_DATE = -1  # stands for a `last_step` of None in an array


class Weights(list[Any]):
    """Arrays in the order of `optimizer.variables`. `set_weights` uses the rest to match them to variables."""

    manifest: dict[str, Any]
    names: list[str]
    others: dict[str, Any]


def _listed(snapshot: Snapshot) -> list[str]:
    scalars = [name for name in snapshot.scalars if name not in ("skipped_steps", "skipped_in_a_row")]
    slots = [f"{index}.{name}" for index, record in enumerate(snapshot.records) for name in record.slots]
    return [*(f"scalar.{name}" for name in scalars), *slots]


def to_weights(snapshot: Snapshot) -> Weights:
    arrays, names = snapshot.copy().arrays(), _listed(snapshot)
    steps = int(arrays["scalar.iteration"]) // snapshot.accumulation
    weights = Weights(arrays.pop(name) for name in names)
    weights.manifest, weights.names, weights.others = snapshot.manifest(), names, arrays
    # A plain copy of the list must not lose these.
    first_steps = [record.first_step for record in snapshot.records]
    last_steps = [UP_TO_DATE if record.last_step in (None, steps) else record.last_step for record in snapshot.records]
    if any(step != UP_TO_DATE for step in last_steps):
        weights.append(np.array([first_steps, last_steps], np.int64))
    elif any(first_steps):
        weights.append(np.array(first_steps, np.int64))
    return weights


def from_weights(weights: Sequence[Any], present: Snapshot) -> SavedState:
    """A plain list is taken by position, in the layout of the `present` state."""
    if isinstance(weights, Weights) and len(weights) >= len(weights.names):
        arrays = {**weights.others, **dict(zip(weights.names, map(np.asarray, weights), strict=False))}
        return SavedState(weights.manifest, arrays.__getitem__)
    if not present.records:
        raise ValueError("Build the optimizer before `set_weights`, or pass the very list from `get_weights`.")
    names, arrays, values = _listed(present), present.arrays(), [np.asarray(value) for value in weights]
    count = len(present.records)
    steps = np.array([[0] * count, [UP_TO_DATE] * count])
    if len(values) == len(names) + 1 and values[-1].dtype == np.int64 and values[-1].shape in ((count,), (2, count)):
        given = np.atleast_2d(values.pop())
        steps[: len(given)] = given
    if len(values) != len(names):
        raise ValueError(f"`set_weights` needs {len(names)} arrays, as from `get_weights`; got {len(values)}.")
    for index, (name, value) in enumerate(zip(names, values, strict=True)):
        if value.shape != tuple(arrays[name].shape):
            owner, slot = name.split(".", 1)
            what = slot if owner == "scalar" else f"{slot} of {present.records[int(owner)].identity.path}"
            raise ValueError(f"Array {index} has shape {value.shape}, but {what} has shape {arrays[name].shape}.")
    arrays.update(zip(names, values, strict=True))
    records = [
        replace(record, first_step=first, last_step=None if last == UP_TO_DATE else last, backup={})
        for record, first, last in zip(present.records, *steps.tolist(), strict=True)
    ]
    return SavedState(replace(present, records=records).manifest(), lambda name: np.asarray(arrays[name]))
