"""The saved form of an optimizer's state: a JSON manifest and named arrays. See docs/saving.md."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_optim._state.added import AddedRecord
from tf_optim._structure.identity import Identity
from tf_optim._utils.schema import validated
from tf_optim._utils.versions import FORMAT_VERSION
from tf_optim.saving.manifest import ARRAY_TYPES, Counters, Manifest, SavedAddedVariable, parse

MANIFEST = "tf_optim"


def as_array(value: Any) -> Any:
    """Returns a tensor, variable or array as an array, which may share its memory."""
    if isinstance(value, tf.Tensor) and value.shape.rank == 0:
        # NumPy cannot convert a bfloat16 tensor of rank 0 by itself.
        value = value.numpy()
    return np.asarray(value)


@dataclass
class Record:
    """One variable's state, as one device would hold it. Values are arrays, tensors or variables."""

    identity: Identity
    algorithm: str
    slots: dict[str, Any]
    first_step: int = 0
    last_step: int | None = None
    excluded: bool = False
    backup: dict[str, Any] = field(default_factory=dict)  # "stash" in a file
    kind: str | None = None  # as in `ParameterInfo`, for a rule that reads it
    axes: str | None = None
    checksum: int | None = None  # of the training weights, where they are marked
    stash_checksum: int | None = None  # of the averaged weights, where there is a backup

    @property
    def is_frozen(self) -> bool:
        return not self.identity.trainable

    def checksums(self) -> dict[str, int]:
        """Returns those that it has, by their keys in the manifest."""
        both = {"checksum": self.checksum, "stash_checksum": self.stash_checksum}
        return {name: value for name, value in both.items() if value is not None}


@dataclass
class Snapshot:
    optimizer: str
    accumulation: int
    scalars: dict[str, Any]
    records: list[Record]
    groups: list[str] = field(default_factory=list)
    added: list[AddedRecord] = field(default_factory=list)
    window: list[AddedRecord] = field(default_factory=list)

    def arrays(self) -> dict[str, Any]:
        arrays = {f"scalar.{name}": value for name, value in self.scalars.items()}
        for index, record in enumerate(self.records):
            arrays.update({f"{index}.{name}": value for name, value in record.slots.items()})
            arrays.update({f"{index}.stash.{name}": value for name, value in record.backup.items()})
        for prefix, records in (("added", self.added), ("window", self.window)):
            arrays.update({f"{prefix}.{index}": record.value for index, record in enumerate(records)})
        return arrays

    def manifest(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "optimizer": self.optimizer,
            "accumulation": self.accumulation,
            "groups": self.groups,
            "scalars": list(self.scalars),
            "variables": [
                {
                    **record.identity.to_json(),
                    "algorithm": record.algorithm,
                    **({"kind": record.kind, "axes": record.axes} if record.kind else {}),
                    "first_step": record.first_step,
                    "last_step": record.last_step,
                    "excluded": record.excluded,
                    "slots": list(record.slots),
                    "stash": list(record.backup),
                    **record.checksums(),
                }
                for record in self.records
            ],
            "added": [record.to_json() for record in self.added],
            **({"window": [record.to_json() for record in self.window]} if self.window else {}),
        }

    def write(self, store: Any) -> None:
        """Into a Keras weights store, or a dict."""
        store[MANIFEST] = np.frombuffer(json.dumps(self.manifest()).encode(), np.uint8)
        for name, value in self.arrays().items():
            store[name] = as_array(value).copy()


class StoredArray:
    """An array that has been checked and dropped. It is read again when it is needed."""

    def __init__(self, store: Any, name: str) -> None:
        self.store, self.name = store, name
        try:
            value = as_array(store[name])
        except (OSError, TypeError, ValueError) as error:
            raise ValueError(f"The saved optimizer state's array {name!r} cannot be read: {error}") from None
        self.shape, self.dtype = value.shape, value.dtype.name
        if self.dtype not in ARRAY_TYPES:
            raise ValueError(f"The saved optimizer state's array {name!r} must hold real numbers; got {value.dtype}.")
        # A run that has diverged saves NaN, and that file must open.
        with np.errstate(invalid="ignore"):
            self.has_negative = bool(value.size and np.fmin.reduce(value, axis=None) < 0)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        """An array of the caller's own. A file gives a new one anyway."""
        value = as_array(self.store[self.name])
        return value.astype(dtype or value.dtype.newbyteorder("="), order="C", copy=isinstance(self.store, Mapping))


class SavedState(NamedTuple):
    """A snapshot as a container gives it back, in any format version."""

    manifest: Manifest
    store: Any  # arrays by name: a Keras weights store, or a dict

    @classmethod
    def read(cls, store: Any) -> SavedState:
        """The inverse of `Snapshot.write`."""
        return cls(parse(np.asarray(store[MANIFEST]).tobytes()), store)

    def to_snapshot(self) -> Snapshot:
        """Reads and checks every array, one at a time, and keeps none. The manifest is of the present format."""
        manifest, names = self.manifest, set(self.store.keys())

        def array(name: str) -> StoredArray:
            if name not in names:
                raise ValueError(f"The saved optimizer state is incomplete: it lacks {name!r}.")
            return StoredArray(self.store, name)

        def arrays(prefix: str, listed: list[str]) -> dict[str, Any]:
            return {name: array(f"{prefix}.{name}") for name in dict.fromkeys(listed)}

        def added(prefix: str, lines: list[SavedAddedVariable]) -> list[AddedRecord]:
            return [AddedRecord(x.identity, x.from_reference, array(f"{prefix}.{i}")) for i, x in enumerate(lines)]

        scalars = _numbers(arrays("scalar", manifest.scalars))
        records = [
            Record(
                line.identity,
                line.algorithm or manifest.optimizer,
                arrays(f"{index}", line.slots),
                line.first_step,
                line.last_step,
                line.excluded,
                arrays(f"{index}.stash", line.stash),
                line.kind,
                line.axes,
                line.checksum,
                line.stash_checksum,
            )
            for index, line in enumerate(manifest.variables)
        ]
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
    for name, value in scalars.items():
        if value.shape:
            raise ValueError(f"The saved optimizer state's scalar {name!r} has the shape {value.shape}.")
    numbers = {name: np.asarray(value).item() for name, value in scalars.items()}
    return validated(Counters, numbers, "The saved optimizer state").model_dump(exclude_unset=True)
