"""An optimizer's state on its way to or from a container: a manifest and named arrays."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim._state.added import AddedRecord
from tf_optim._structure.identity import Identity
from tf_optim._structure.names import Layout
from tf_optim._utils.versions import FORMAT_VERSION
from tf_optim.saving.manifest import Manifest, SavedAddedVariable, SavedVariable, encode

MANIFEST = "tf_optim"


def as_array(value: Any) -> Any:
    """Returns a tensor, variable or array as an array, which may share its memory."""
    if isinstance(value, tf.Tensor) and value.shape.rank == 0:
        # NumPy cannot convert a bfloat16 tensor of rank 0 by itself.
        value = value.numpy()
    return np.asarray(value)


@dataclass
class Record:
    """One variable's state, as one device would hold it.

    Values are arrays, tensors or variables.
    """

    identity: Identity
    algorithm: str
    # How the rule saw the variable. If `head` is None, only the slots tell.
    layout: Layout
    head: bool | None
    slots: dict[str, Any]
    first_step: int
    last_step: int | None
    excluded: bool
    backup: dict[str, Any]  # "stash" in a file
    checksum: int | None  # of the training weights, where they are marked
    stash_checksum: int | None  # of the averaged weights, where there is a backup

    @property
    def is_frozen(self) -> bool:
        return not self.identity.trainable

    def to_saved(self) -> SavedVariable:
        """Returns its entry in the manifest."""
        return SavedVariable.model_construct(
            **self.identity._asdict(),
            **self.layout._asdict(),
            algorithm=self.algorithm,
            head=self.head,
            first_step=self.first_step,
            last_step=self.last_step,
            excluded=self.excluded,
            slots=list(self.slots),
            stash=list(self.backup),
            checksum=self.checksum,
            stash_checksum=self.stash_checksum,
        )


@dataclass
class Snapshot:
    """All of an optimizer's state, in the current format."""

    optimizer: str
    accumulation: int
    scalars: dict[str, Any]
    records: list[Record]
    groups: list[str] = field(default_factory=list)
    added: list[AddedRecord] = field(default_factory=list)
    window: list[AddedRecord] = field(default_factory=list)

    @property
    def steps(self) -> int:
        """The update steps that had been taken."""
        return int(self.scalars["iteration"]) // self.accumulation

    def arrays(self) -> dict[str, Any]:
        """Returns all values, by the names that they have in a container."""
        arrays = {f"scalar.{name}": value for name, value in self.scalars.items()}
        for index, record in enumerate(self.records):
            arrays.update({f"{index}.{name}": value for name, value in record.slots.items()})
            arrays.update({f"{index}.stash.{name}": value for name, value in record.backup.items()})
        for prefix, records in (("added", self.added), ("window", self.window)):
            arrays.update(
                {f"{prefix}.{index}": record.value for index, record in enumerate(records)}
            )
        return arrays

    def manifest(self) -> dict[str, Any]:
        """Returns the manifest as plain data.

        It is not validated: by now Keras has emptied the old file, so an error would lose the
        weights too.
        """
        manifest = Manifest.model_construct(
            format_version=FORMAT_VERSION,
            optimizer=self.optimizer,
            accumulation=self.accumulation,
            groups=self.groups,
            scalars=list(self.scalars),
            variables=[record.to_saved() for record in self.records],
            added=[_saved_added(record) for record in self.added],
            window=[_saved_added(record) for record in self.window],
        )
        return manifest.model_dump(mode="json", exclude_defaults=True, warnings=False)

    def write(self, store: Any) -> None:
        """Writes it into a Keras weights store, or into a dict."""
        store[MANIFEST] = np.frombuffer(encode(self.manifest()), np.uint8)
        for name, value in self.arrays().items():
            store[name] = as_array(value).copy()


def _saved_added(record: AddedRecord) -> SavedAddedVariable:
    return SavedAddedVariable.model_construct(
        **record.identity._asdict(), from_reference=record.from_reference
    )
