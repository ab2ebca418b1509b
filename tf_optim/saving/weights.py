"""`get_weights` and `set_weights`: the state as a list of arrays."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tf_optim._state.optimizer_state import OptimizerState
from tf_optim._update.quantization import SCALES, without_scales
from tf_optim.arguments import STEPS
from tf_optim.saving import extra_state, loader, saver, views
from tf_optim.saving.manifest import parse
from tf_optim.saving.snapshot import SavedState, Snapshot, as_array

_EXTRA = "extra_state"


class Weights(list[Any]):
    """Arrays in the order of `optimizer.variables`. `set_weights` uses the rest to match them to variables."""

    manifest: dict[str, Any]
    names: list[str]
    others: dict[str, Any]


def _names(state: OptimizerState, snapshot: Snapshot) -> tuple[list[str], list[str]]:
    """Those of the arrays that the first release listed, and of the arrays that follow them."""
    leading, trailing = ([f"scalar.{name}" for name in names] for names in state.scalar_names)
    slots = [f"{index}.{name}" for index, record in enumerate(snapshot.records) for name in record.slots]
    first_steps = [f"first_step.{index}" for index in range(len(snapshot.records))]
    added = [f"added.{index}" for index in range(len(state.added.live))]
    return [*leading, *slots], [*trailing, *first_steps, *added, _EXTRA]


def get_weights(state: OptimizerState) -> Weights:
    snapshot = saver.save(state)
    arrays = {name: as_array(value).copy() for name, value in snapshot.arrays().items()}
    arrays.update({f"first_step.{i}": np.array(each.first_step, np.int64) for i, each in enumerate(snapshot.records)})
    arrays[_EXTRA] = extra_state.encode(state, snapshot)
    names = [name for part in _names(state, snapshot) for name in part]
    weights = Weights(arrays.pop(name) for name in names)
    weights.manifest, weights.names, weights.others = snapshot.manifest(), names, arrays
    return weights


def set_weights(state: OptimizerState, weights: Sequence[Any]) -> None:
    extra = None
    if isinstance(weights, Weights) and len(weights) >= len(weights.names):
        saved = SavedState(
            parse(weights.manifest), {**weights.others, **dict(zip(weights.names, weights, strict=False))}
        )
    else:
        saved, extra = _by_position(state, [as_array(value) for value in weights])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Loading the optimizer's state replaced")
        loader.restore(state, saved, extra)


def _by_position(state: OptimizerState, values: list[Any]) -> tuple[SavedState, Snapshot | None]:
    """Takes a plain list in the layout of the present state, or else in that of the first release's matrix views."""
    present = saver.take_snapshot(state)
    if not present.records:
        raise ValueError("Build the optimizer before `set_weights`, or pass the very list from `get_weights`.")
    try:
        return _in_layout_of(state, present, values)
    except ValueError as error:
        try:
            slots = values[len(state.scalar_names[0]) :]
            return _in_layout_of(state, views.in_released_views(state, present, slots), values)
        except ValueError:
            raise error from None


def _with_scales_of(present: Snapshot, slots: Sequence[Any]) -> Snapshot:
    """`present` with scales after each slot that is int8 in the list, which may be of another `state_dtype`."""
    records, place = [], 0
    for record in present.records:
        own = {}
        for name, value in without_scales(record.slots).items():
            own[name], place = value, place + 1
            if place < len(slots) and slots[place - 1].dtype == np.int8:
                own[name + SCALES], place = slots[place], place + 1
        records.append(replace(record, slots=own))
    return replace(present, records=records)


def _in_layout_of(state: OptimizerState, present: Snapshot, values: list[Any]) -> tuple[SavedState, Snapshot | None]:
    present = _with_scales_of(present, values[len(state.scalar_names[0]) :])
    (names, later), arrays, count = _names(state, present), present.arrays(), len(present.records)
    first_steps = [f"first_step.{index}" for index in range(count)]
    arrays.update(dict.fromkeys(first_steps, np.zeros(())))
    arrays.update({f"scalar.{name}": np.array(state.scalars.initial[name]) for name in state.scalar_names[1]})
    if len(values) == len(names) + len(later):
        names += later
    elif len(values) == len(names) + 1 and values[-1].dtype == np.int64 and values[-1].shape == (count,):
        names, values = [*names, *first_steps], [*values[:-1], *values[-1]]  # as the first release appended them
    elif len(values) != len(names):
        raise ValueError(
            f"`set_weights` needs {len(names)} arrays of counters and slots, or all {len(names) + len(later)} "
            f"from `get_weights`; got {len(values)}."
        )
    for index, (name, value) in enumerate(zip(names, values, strict=True)):
        if name != _EXTRA and value.shape != tuple(arrays[name].shape):
            owner, slot = name.split(".", 1)
            what = f"{slot} of {present.records[int(owner)].identity.path}" if owner.isdecimal() else name
            raise ValueError(f"Array {index} has shape {value.shape}, but {what} has shape {arrays[name].shape}.")
    arrays.update(zip(names, values, strict=True))
    records = [
        replace(record, first_step=_step(name, arrays[name]), last_step=None, backup={}, checksum=None)
        for record, name in zip(present.records, first_steps, strict=True)
    ]
    extra = extra_state.decode(state, arrays[_EXTRA])[1] if _EXTRA in arrays else None
    return SavedState(parse(replace(present, records=records, window=[]).manifest()), arrays), extra


def _step(name: str, value: Any) -> int:
    try:
        return int(STEPS.check(name, value))
    except TypeError as error:
        raise ValueError(error) from None
