"""The saved form of an optimizer's state: a JSON manifest and named arrays. See docs/saving.md."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ..structure.identity import Identity
from ..update.algorithm import Algorithm
from ..versions import FORMAT_VERSION
from .migration import Manifest, migrate

MANIFEST = "tf_optim"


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


@dataclass
class Snapshot:
    optimizer: str
    accumulation: int
    scalars: dict[str, Any]
    records: list[Record]
    groups: list[str] = field(default_factory=list)

    def arrays(self) -> dict[str, Any]:
        arrays = {f"scalar.{name}": value for name, value in self.scalars.items()}
        for index, record in enumerate(self.records):
            arrays.update({f"{index}.{name}": value for name, value in record.slots.items()})
            arrays.update({f"{index}.stash.{name}": value for name, value in record.backup.items()})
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
                    "first_step": record.first_step,
                    "last_step": record.last_step,
                    "excluded": record.excluded,
                    "slots": list(record.slots),
                    "stash": list(record.backup),
                }
                for record in self.records
            ],
        }

    def copy(self) -> Snapshot:
        """With the present values, on the host."""

        def copied(values: Mapping[str, Any]) -> dict[str, Any]:
            return {name: np.asarray(value).copy() for name, value in values.items()}

        records = [replace(each, slots=copied(each.slots), backup=copied(each.backup)) for each in self.records]
        return replace(self, scalars=copied(self.scalars), records=records)

    def write(self, store: Any) -> None:
        """Into a Keras weights store, or a dict."""
        store[MANIFEST] = np.frombuffer(json.dumps(self.manifest()).encode(), np.uint8)
        for name, value in self.arrays().items():
            store[name] = np.asarray(value).copy()


class SavedState(NamedTuple):
    """A snapshot as a container gives it back, in any format version."""

    manifest: Manifest
    array: Callable[[str], Any]

    @classmethod
    def read(cls, store: Any) -> SavedState:
        """The inverse of `Snapshot.write`."""
        try:
            manifest = json.loads(np.asarray(store[MANIFEST]).tobytes())
        except ValueError as error:
            raise ValueError(f"The manifest of the saved optimizer state is damaged: {error}") from None
        return cls(manifest, lambda name: np.asarray(store[name]))

    def to_snapshot(self, reader: Algorithm) -> Snapshot:
        try:
            manifest = migrate(self.manifest, reader)
            records = [
                Record(
                    Identity.from_json(line),
                    line["algorithm"],
                    {name: self.array(f"{index}.{name}") for name in line["slots"]},
                    line["first_step"],
                    line["last_step"],
                    line["excluded"],
                    {name: self.array(f"{index}.stash.{name}") for name in line["stash"]},
                )
                for index, line in enumerate(manifest["variables"])
            ]
            scalars = {name: self.array(f"scalar.{name}") for name in manifest["scalars"]}
            return Snapshot(manifest["optimizer"], manifest["accumulation"], scalars, records, manifest["groups"])
        except KeyError as error:
            raise ValueError(f"The saved optimizer state is incomplete: it lacks {error}.") from None
