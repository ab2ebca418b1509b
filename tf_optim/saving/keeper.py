"""Takes snapshots of a store and restores them. Every container goes through here."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace

import keras
import numpy as np
import tensorflow as tf

from ..engine.entry import LISTED, Entry
from ..engine.store import Store
from ..groups import Grouping
from ..scopes import detached
from ..structure.identity import identify
from ..structure.matching import match
from .snapshot import Record, Snapshot

_AFRESH = "To start afresh from these weights, load them before `compile`, or call `optimizer.reset_state()`."


class Keeper:
    """Also holds the records that wait for their variables: unbuilt or frozen ones."""

    def __init__(self, optimizer: str, store: Store, grouping: Grouping) -> None:
        self.optimizer, self.store, self.grouping = optimizer, store, grouping
        self.waiting: list[Record] = []
        self._unproven = False  # the waiting records have not met any variable yet

    def take(self, fixed_rate: bool) -> Snapshot:
        """The values are tensors, read when the calling graph runs."""
        store, entries = self.store, list(self.store.entries.values())
        identities = identify([entry.variable for entry in entries], fingerprints=tf.executing_eagerly())
        steps = store.steps
        records = [
            Record(
                identity,
                {slot.name: entry.read(slot) for slot in (*entry.slots, *entry.accumulator_slots)},
                entry.first_step,
                self.grouping.placement(entry.variable).excluded,
                entry.stash if entry.holds_average(steps) else {},
            )
            for entry, identity in zip(entries, identities, strict=True)
        ]
        scalars = {
            name: tf.convert_to_tensor(variable.value)
            for name, variable in store.scalars.variables.items()
            if fixed_rate or name != "learning_rate"
        }
        groups = [group.name for group in self.grouping.groups]
        return Snapshot(self.optimizer, store.accumulation, scalars, records + self.waiting, groups)

    def pair(self, records: Sequence[Record], entries: Sequence[Entry], strict: bool) -> dict[Entry, Record]:
        """Each entry's record. Raises, naming the first mismatch; changes nothing."""
        if not records or not entries:
            return {}
        try:
            pairs = match([r.identity for r in records], identify([e.variable for e in entries], fingerprints=True))
            taken = set(pairs.values())
            lost = [r.identity for j, r in enumerate(records) if j not in taken and r.identity.trainable]
            if strict and lost and len(pairs) < len(entries):
                stranger = next(entry for i, entry in enumerate(entries) if i not in pairs)
                (identity,) = identify([stranger.variable])
                raise ValueError(f"The variable {identity} has no saved state, and the saved {lost[0]} no variable.")
            for i, j in pairs.items():
                _check_slots(entries[i], records[j])
        except ValueError as error:
            raise ValueError(f"The saved optimizer state does not fit. {error} {_AFRESH}") from None
        return {entries[i]: records[j] for i, j in pairs.items()}

    def pair_waiting(self, entries: Sequence[Entry]) -> dict[Entry, Record]:
        return self.pair(self.waiting, entries, strict=self._unproven)

    def fill(self, pairs: dict[Entry, Record]) -> None:
        """Writes records into their entries' state."""
        steps = self.store.steps

        def write() -> None:
            for entry, record in pairs.items():
                for slot in (*entry.slots, *entry.accumulator_slots):
                    # Rows that were accumulated without marks all count as listed.
                    entry.write(slot, record.slots.get(slot.name, float(slot.name == LISTED)))
                entry.first_step, entry.stash, entry.stash_step = record.first_step, record.stash, steps
                entry.stash_mark = record.identity.fingerprint

        detached(write)
        used = set(map(id, pairs.values()))
        self.waiting = [record for record in self.waiting if id(record) not in used]
        self._unproven = self._unproven and not pairs
        if not self.grouping.exclusions:
            self.grouping.mark_excluded(entry.variable for entry, record in pairs.items() if record.excluded)

    def restore(self, snapshot: Snapshot, fixed_rate: bool) -> None:
        """Checks everything first, so that a snapshot that does not fit changes nothing."""
        store, entries = self.store, list(self.store.entries.values())
        if snapshot.optimizer != self.optimizer:
            warn_of_other_state(f"tf_optim.{snapshot.optimizer}", self.optimizer)
            return
        if snapshot.accumulation != store.accumulation:
            raise ValueError(
                f"The optimizer state was saved with `gradient_accumulation_steps` {snapshot.accumulation}, "
                f"not {store.accumulation}. {_AFRESH}"
            )
        pairs = self.pair(snapshot.records, entries, strict=True)
        scalars = {name: np.asarray(value).item() for name, value in snapshot.scalars.items()}
        saved_rate, rate = scalars.pop("learning_rate", None), store.scalars.values()["learning_rate"]
        if fixed_rate and saved_rate is not None:
            scalars["learning_rate"] = saved_rate
            if not np.isclose(saved_rate, rate, rtol=1e-6, atol=0):
                warnings.warn(
                    f"Loading the optimizer's state replaced its learning rate {rate:g} with the saved "
                    f"{saved_rate:g}. {_AFRESH}",
                    stacklevel=2,
                )
        if snapshot.groups and not self.grouping.groups:
            warnings.warn(
                f"The optimizer state was saved with the groups {snapshot.groups}, but this optimizer has none.",
                stacklevel=2,
            )

        store.clear([entry for entry in entries if entry not in pairs], scalars["iteration"] // store.accumulation)
        store.scalars.assign(scalars)
        self.waiting, self._unproven = list(snapshot.records), True
        self.fill(pairs)
        self.waiting = detached(lambda: [_held(record) for record in self.waiting])

    def waiting_variables(self) -> list[keras.Variable]:
        return [variable for record in self.waiting for variable in record.slots.values()]


def _held(record: Record) -> Record:
    """With its state in variables on the host, where `optimizer.variables` can show it."""
    with tf.device("CPU:0"):
        prefix = record.identity.path.replace("/", "_")
        slots = {
            name: keras.Variable(value, dtype=value.dtype.name, trainable=False, name=f"{prefix}_{name}")
            for name, value in ((name, np.asarray(value)) for name, value in record.slots.items())
        }
    return replace(record, slots=slots)


def _check_slots(entry: Entry, record: Record) -> None:
    needed = {slot.name: slot.shape for slot in (*entry.slots, *entry.accumulator_slots) if slot.name != LISTED}
    saved = {name: tuple(value.shape) for name, value in record.slots.items() if name != LISTED}
    if needed != saved:
        raise ValueError(f"For {entry.role.path} it has {saved}, but this optimizer's settings need {needed}.")


def warn_of_other_state(saved: str, own: str) -> None:
    warnings.warn(
        f"The file holds the state of another optimizer ({saved}), which tf_optim.{own} has not loaded; the "
        "model's weights are not affected. To go on from a Keras optimizer's state, use tf_optim.from_keras.",
        stacklevel=3,
    )
