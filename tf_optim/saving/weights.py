"""`get_weights` and `set_weights`: the state as a list of arrays."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tf_optim._state.optimizer_state import OptimizerState
from tf_optim._update.quantization import SCALES, without_scales
from tf_optim.arguments import STEPS
from tf_optim.saving import extra_state, loader, migration, saver
from tf_optim.saving.order import leading_scalars, trailing_scalars
from tf_optim.saving.reading import SavedState
from tf_optim.saving.snapshot import Snapshot, as_array

_EXTRA = "extra_state"


class Weights(list[Any]):
    """Arrays in the order of `optimizer.variables`.

    `set_weights` uses the rest to match them to variables.
    """

    manifest: dict[str, Any]
    names: list[str]
    others: dict[str, Any]


def _names(state: OptimizerState, snapshot: Snapshot) -> tuple[list[str], list[str]]:
    """Returns the names of the arrays that a list must have, and of those that may follow them."""
    required = [f"scalar.{name}" for name in leading_scalars(state)]
    for index, record in enumerate(snapshot.records):
        required += [f"{index}.{name}" for name in record.slots]

    optional = [f"scalar.{name}" for name in trailing_scalars(state)]
    optional += [f"first_step.{index}" for index in range(len(snapshot.records))]
    optional += [f"added.{index}" for index in range(len(state.added.live))]
    return required, [*optional, _EXTRA]


def _first_steps(snapshot: Snapshot) -> dict[str, Any]:
    return {
        f"first_step.{index}": np.array(record.first_step, np.int64)
        for index, record in enumerate(snapshot.records)
    }


def get_weights(state: OptimizerState) -> Weights:
    snapshot = saver.save(state)
    arrays = {name: as_array(value).copy() for name, value in snapshot.arrays().items()}
    arrays.update(_first_steps(snapshot))
    arrays[_EXTRA] = extra_state.encode(state, snapshot)

    required, optional = _names(state, snapshot)
    names = required + optional
    weights = Weights(arrays.pop(name) for name in names)
    weights.manifest = snapshot.manifest()
    weights.names = names
    weights.others = arrays
    return weights


def set_weights(state: OptimizerState, weights: Sequence[Any]) -> None:
    if isinstance(weights, Weights) and len(weights) >= len(weights.names):
        arrays = {**weights.others, **dict(zip(weights.names, weights, strict=False))}
        saved = SavedState(weights.manifest, arrays)
        extra = None
    else:
        saved, extra = _read_plain_list(state, [as_array(value) for value in weights])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Loading the optimizer's state replaced")
        loader.restore(state, saved, extra)


def _read_plain_list(
    state: OptimizerState, values: list[Any]
) -> tuple[SavedState, Snapshot | None]:
    """Returns the state in a list without a manifest, and its extra state.

    The present state says what to expect.
    """
    present = saver.take_snapshot(state)
    if not present.records:
        raise ValueError(
            "Build the optimizer before `set_weights`, or pass the very list from `get_weights`."
        )
    records = [
        replace(record, first_step=0, last_step=None, backup={}, checksum=None)
        for record in present.records
    ]
    expected = replace(present, records=records, window=[])

    try:
        return _by_position(state, expected, values)
    except ValueError:
        for other_expected, other_values in migration.readings_of_list(state, expected, values):
            with contextlib.suppress(ValueError):
                return _by_position(state, other_expected, other_values)
        raise


def _by_position(
    state: OptimizerState, expected: Snapshot, values: list[Any]
) -> tuple[SavedState, Snapshot | None]:
    """Puts `values` in the places of the arrays of `expected`.

    Raises unless they have their shapes.
    """
    expected = _with_scales_of(expected, values[len(leading_scalars(state)) :])
    names, optional = _names(state, expected)
    if len(values) == len(names) + len(optional):
        names += optional
    elif len(values) != len(names):
        raise ValueError(
            f"`set_weights` needs {len(names)} arrays of counters and slots, or all "
            f"{len(names) + len(optional)} from `get_weights`; got {len(values)}."
        )

    arrays = {**expected.arrays(), **_first_steps(expected)}
    for name in trailing_scalars(state):
        arrays[f"scalar.{name}"] = np.array(state.scalars.initial[name])
    for index, (name, value) in enumerate(zip(names, values, strict=True)):
        if name != _EXTRA and value.shape != tuple(arrays[name].shape):
            raise ValueError(
                f"Array {index} has shape {value.shape}, but {_describe(name, expected)} has shape "
                f"{arrays[name].shape}."
            )
        arrays[name] = value

    records = []
    for name, record in zip(_first_steps(expected), expected.records, strict=True):
        records.append(replace(record, first_step=_checked_step(name, arrays[name])))
    saved = SavedState(replace(expected, records=records).manifest(), arrays)

    if _EXTRA not in arrays:
        return saved, None
    _, extra = extra_state.decode(state, arrays[_EXTRA])
    return saved, extra


def _with_scales_of(expected: Snapshot, slots: Sequence[Any]) -> Snapshot:
    """Returns `expected` with scales after each slot that is int8 in the list, which may be of
    another `state_dtype`.
    """
    records = []
    place = 0
    for record in expected.records:
        in_list = {}
        for name, value in without_scales(record.slots).items():
            in_list[name] = value
            if place + 1 < len(slots) and slots[place].dtype == np.int8:
                place += 1
                in_list[name + SCALES] = slots[place]
            place += 1
        records.append(replace(record, slots=in_list))
    return replace(expected, records=records)


def _describe(name: str, snapshot: Snapshot) -> str:
    """Returns an array's name for an error message."""
    owner, slot = name.split(".", 1)
    if not owner.isdecimal():
        return name
    return f"{slot} of {snapshot.records[int(owner)].identity.path}"


def _checked_step(name: str, value: Any) -> int:
    try:
        return int(STEPS.check(name, value))
    except TypeError as error:
        raise ValueError(error) from None
