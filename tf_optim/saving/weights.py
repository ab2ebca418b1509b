"""`get_weights` and `set_weights`: the state as a list of arrays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .snapshot import Snapshot


class Weights(list[Any]):
    """Arrays in the order of `optimizer.variables`. `set_weights` uses the rest to match them to variables."""

    manifest: dict[str, Any]
    names: list[str]
    others: dict[str, Any]


def _listed(snapshot: Snapshot) -> list[str]:
    scalars = [name for name in snapshot.scalars if not name.startswith("skipped")]
    slots = [f"{index}.{name}" for index, record in enumerate(snapshot.records) for name in record.slots]
    return [*(f"scalar.{name}" for name in scalars), *slots]


def to_weights(snapshot: Snapshot) -> Weights:
    arrays = {name: np.asarray(value).copy() for name, value in snapshot.arrays().items()}
    names = _listed(snapshot)
    weights = Weights(arrays.pop(name) for name in names)
    weights.manifest, weights.names, weights.others = snapshot.manifest(), names, arrays
    first_steps = [record.first_step for record in snapshot.records]
    if any(first_steps):  # a plain copy of the list must not lose them
        weights.append(np.array(first_steps, np.int64))
    return weights


def from_weights(weights: Sequence[Any], present: Snapshot) -> Snapshot:
    """A plain list is taken by position, in the layout of the `present` state."""
    if isinstance(weights, Weights) and len(weights) >= len(weights.names):
        arrays = {**weights.others, **dict(zip(weights.names, map(np.asarray, weights), strict=False))}
        return Snapshot.assemble(weights.manifest, arrays.__getitem__)
    if not present.records:
        raise ValueError("Build the optimizer before `set_weights`, or pass the very list from `get_weights`.")
    names, arrays, values = _listed(present), present.arrays(), [np.asarray(value) for value in weights]
    first_steps = np.zeros(len(present.records), np.int64)
    if len(values) == len(names) + 1 and values[-1].dtype == np.int64 and values[-1].shape == first_steps.shape:
        first_steps = values.pop()
    if len(values) != len(names):
        raise ValueError(f"`set_weights` needs {len(names)} arrays, as from `get_weights`; got {len(values)}.")
    for index, (name, value) in enumerate(zip(names, values, strict=True)):
        if value.shape != tuple(arrays[name].shape):
            owner, slot = name.split(".", 1)
            what = slot if owner == "scalar" else f"{slot} of {present.records[int(owner)].identity.path}"
            raise ValueError(f"Array {index} has shape {value.shape}, but {what} has shape {arrays[name].shape}.")
    arrays.update(zip(names, values, strict=True))
    snapshot = Snapshot.assemble(present.manifest(), lambda name: np.asarray(arrays[name]))
    records = [replace(r, first_step=int(s), backup={}) for r, s in zip(snapshot.records, first_steps, strict=True)]
    return replace(snapshot, records=records)
