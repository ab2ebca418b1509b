"""Turns what a container holds into a snapshot. It checks the form, and knows no optimizer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tf_optim._state.added import AddedRecord
from tf_optim._update.blocks import scales_shape
from tf_optim._update.quantization import SCALES, is_quantized
from tf_optim._utils.schema import validated
from tf_optim.saving.manifest import ARRAY_TYPES, Counters, Manifest, SavedAddedVariable, parse
from tf_optim.saving.snapshot import MANIFEST, Record, Snapshot, as_array


class SavedState(NamedTuple):
    """State as a container gives it back: unchecked, and in any format."""

    manifest: Any
    store: Any  # arrays by name: a Keras weights store, or a dict

    @classmethod
    def read(cls, store: Any) -> SavedState:
        """Reads what `Snapshot.write` has written."""
        return cls(parse(np.asarray(store[MANIFEST]).tobytes()), store)


class StoredArray:
    """An array that has been checked and dropped. It is read again when it is needed."""

    def __init__(self, store: Any, name: str) -> None:
        self.store = store
        self.name = name
        try:
            value = as_array(store[name])
        except (OSError, TypeError, ValueError) as error:
            raise ValueError(
                f"The saved optimizer state's array {name!r} cannot be read: {error}"
            ) from None
        self.shape = value.shape
        self.dtype = value.dtype.name
        if self.dtype not in ARRAY_TYPES:
            raise ValueError(
                f"The saved optimizer state's array {name!r} must hold real numbers; got "
                f"{value.dtype}."
            )
        # A run that has diverged saves NaN, and that file must open.
        with np.errstate(invalid="ignore"):
            self.has_negative = bool(value.size and np.fmin.reduce(value, axis=None) < 0)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        """Returns an array of the caller's own. A file gives a new one anyway."""
        value = as_array(self.store[self.name])
        native = value.dtype.newbyteorder("=")
        return value.astype(dtype or native, order="C", copy=isinstance(self.store, Mapping))


def to_snapshot(manifest: Manifest, store: Any) -> Snapshot:
    """Reads and checks every array that the manifest lists, one at a time, and keeps none in
    memory.
    """
    available = set(store.keys())

    def array(name: str) -> StoredArray:
        if name not in available:
            raise ValueError(f"The saved optimizer state is incomplete: it lacks {name!r}.")
        return StoredArray(store, name)

    def arrays(prefix: str, names: Sequence[str]) -> dict[str, Any]:
        return {name: array(f"{prefix}.{name}") for name in dict.fromkeys(names)}

    def added(prefix: str, lines: Sequence[SavedAddedVariable]) -> list[AddedRecord]:
        return [
            AddedRecord(line.identity, line.from_reference, array(f"{prefix}.{index}"))
            for index, line in enumerate(lines)
        ]

    scalars = _numbers(arrays("scalar", manifest.scalars))
    records = []
    for index, line in enumerate(manifest.variables):
        record = Record(
            identity=line.identity,
            algorithm=line.algorithm,
            layout=line.layout,
            head=line.head,
            slots=arrays(f"{index}", line.slots),
            first_step=line.first_step,
            last_step=line.last_step,
            excluded=line.excluded,
            backup=arrays(f"{index}.stash", line.stash),
            checksum=line.checksum,
            stash_checksum=line.stash_checksum,
        )
        _check_scales(record)
        records.append(record)

    return Snapshot(
        optimizer=manifest.optimizer,
        accumulation=manifest.accumulation,
        scalars=scalars,
        records=records,
        groups=manifest.groups,
        added=added("added", manifest.added),
        window=added("window", manifest.window),
    )


def _numbers(scalars: Mapping[str, StoredArray]) -> dict[str, Any]:
    """Returns the scalars as Python numbers."""
    for name, value in scalars.items():
        if value.shape:
            raise ValueError(
                f"The saved optimizer state's scalar {name!r} has the shape {value.shape}."
            )
    numbers = {name: np.asarray(value).item() for name, value in scalars.items()}
    return validated(Counters, numbers, "The saved optimizer state").model_dump(exclude_unset=True)


def _check_scales(record: Record) -> None:
    """Refuses an int8 slot without the scales that decode it."""
    for name, codes in record.slots.items():
        if not is_quantized(codes):
            continue
        scales = record.slots.get(name + SCALES)
        shapes = [scales_shape(codes.shape, by_rows) for by_rows in (True, False)]
        if (
            scales is None
            or scales.shape not in shapes
            or "float" not in scales.dtype
            or 0 in codes.shape
        ):
            raise ValueError(
                f"The saved optimizer state is damaged: the int8 slot {name!r} of "
                f"{record.identity.path} needs {name + SCALES!r}, of floats in the shape "
                f"{shapes[0]} or {shapes[1]}."
            )
