"""All the state of one optimizer: counters, one entry for each variable, and the table of settings."""

from __future__ import annotations

import gc
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import tensorflow as tf

from ..rule import Settings
from ..scopes import Strategy, detached, scope, spans_workers
from ..structure.variables import storage
from . import sharding
from .checks import check_trainable
from .coefficients import Stages, table_columns, table_row
from .entry import Entry
from .launch import Mode
from .recipe import Algorithm, make_recipe
from .variables import Scalars

if TYPE_CHECKING:
    from .monitor import Monitor

_SHAPES_STATE = ("gradient_accumulation_steps", "shard_state")
_SHAPES_STEP = ("skip_nonfinite", "lazy", "loss_scale_factor")  # a traced `scale_loss` has the last built in


class Store:
    """Owns the state. `settings` are the optimizer's own; each entry has them with its group's on top."""

    def __init__(self, name: str, algorithm: Algorithm, settings: Mapping[str, Any], rate: float) -> None:
        self.name, self.algorithm, self.settings = name, algorithm, settings
        pool = algorithm.rule.reduction
        pooled = pool.initial(Settings(**settings)) if pool else {}
        self.pooled = tuple(pooled)
        skips = {"skipped_steps": 0, "skipped_in_a_row": 0}
        self.scalars = Scalars(name, {"iteration": 0, "learning_rate": rate, **pooled, **skips})
        self.entries: dict[int, Entry] = {}
        self.table: tf.Variable | None = None
        self.monitor: Monitor | None = None
        self._warned: set[str] = set()
        self._traces: weakref.WeakSet[tf.Graph] = weakref.WeakSet()

    @property
    def strategy(self) -> Strategy:
        return self.scalars.strategy

    @property
    def mode(self) -> Mode:
        return "xla" if self.settings["jit_compile"] else "python"

    @property
    def accumulation(self) -> int:
        return int(self.settings["gradient_accumulation_steps"] or 1)

    @property
    def steps(self) -> int:
        """The real steps taken so far."""
        return int(self.scalars.values()["iteration"]) // self.accumulation

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)

    def find(self, variable: Any) -> Entry | None:
        return self.entries.get(id(storage(variable)))

    def lay_out(self, new: Sequence[Entry]) -> None:
        """Checks new entries and decides where their state will live. Changes nothing in the store."""
        everything = [*self.entries.values(), *new]
        strategy = everything[0].strategy
        for entry in new:
            check_trainable(entry.value, entry.role.path)
            if entry.strategy is not strategy:
                raise ValueError(
                    f"{entry.role.path} and {everything[0].role.path} were not created under the same "
                    "strategy. Create all variables inside one `with strategy.scope():`."
                )
        if not self.settings["shard_state"] or strategy is None or strategy.num_replicas_in_sync == 1:
            return
        if spans_workers(strategy):
            raise ValueError("shard_state=True works within one process, not across several workers.")
        loads = [0] * strategy.num_replicas_in_sync
        for entry in self.entries.values():
            for home in entry.homes:
                if home.owner is not None:
                    loads[home.owner] += sharding.piece_bytes(entry.recipe, home)
        stateful = [entry for entry in new if not entry.overwritten]
        for entry, homes in zip(stateful, sharding.distribute([e.recipe for e in stateful], loads), strict=True):
            entry.homes = homes

    def add(self, new: Sequence[Entry], first_step: int) -> None:
        """Gives state to entries that `lay_out` has accepted."""
        if not self.entries:
            self.scalars.move(new[0].strategy, new[0].value.device)

        def allocate() -> None:
            with keras.name_scope(self.name):
                for entry in new:
                    entry.allocate()

        detached(allocate)
        for entry in new:
            entry.row, entry.first_step = len(self.entries), first_step
            self.entries[id(entry.value)] = entry
        self.write_table()

    def reorder(self, entries: Sequence[Entry]) -> None:
        """Takes the order of `entries` if they are all that there are, as a reloaded model would."""
        if len(entries) == len(self.entries):
            self.entries = {id(entry.value): entry for entry in entries}

    def write_table(self) -> None:
        """Sends the entries' numbers to the device, where steps that were traced earlier read them too."""
        if not self.entries:
            return
        width = len(table_columns(self.algorithm))
        table = np.empty((len(self.entries), width))
        for entry in self.entries.values():
            table[entry.row] = table_row(self.algorithm, {**entry.settings, "first_step": entry.first_step})

        def send() -> None:
            if self.table is not None:
                self.table.assign(table)
                return
            with scope(self.strategy, self.scalars.device):
                self.table = tf.Variable(table, trainable=False, shape=[None, width], name="settings")

        detached(send)

    def note_trace(self) -> None:
        if not tf.executing_eagerly():
            graph = tf.compat.v1.get_default_graph()
            while getattr(getattr(graph, "outer_graph", None), "building_function", False):
                graph = graph.outer_graph
            self._traces.add(graph)

    def refuse_if_traced(self, what: str) -> None:
        """Raises if a live trace has the old value of `what` built in."""
        for _ in range(3):  # a dropped function is freed over several collections
            if self._traces:
                gc.collect()
        if self._traces:
            raise ValueError(
                f"This change of `{what}` cannot reach a step that is already traced. Create a new optimizer, "
                "or drop the traced step first (`model.compile` does) and set it then."
            )

    def configure(self, what: str, settings: Mapping[str, Any], of: Callable[[Entry], Mapping[str, Any]]) -> None:
        """Adopts settings in which `what` has changed, or raises and changes nothing."""

        def traits(entry: Entry) -> tuple[Any, ...]:
            rows = entry.seen_sparse and entry.takes_rows
            return entry.recipe, rows, Stages.of(entry.settings), *(entry.settings[name] for name in _SHAPES_STEP)

        pool = self.algorithm.rule.reduction
        if pool and pool.initial(Settings(**settings)) != pool.initial(Settings(**self.settings)):
            raise ValueError(f"`{what}` sets the starting state. Pass it to the constructor of a new optimizer.")
        trials = []
        for entry in self.entries.values():
            trial = Entry(entry.variable, entry.role, self.algorithm, of(entry))
            trial.seen_sparse = entry.seen_sparse
            if (
                not set(trial.slots) <= set(entry.slots)
                or not set(trial.accumulator_slots) <= set(entry.accumulator_slots)
                or any(trial.settings[name] != entry.settings[name] for name in _SHAPES_STATE)
                or _drops_state(entry, trial, what)
                or (len(entry.homes) > 1 and not trial.recipe.rowwise)
            ):
                raise ValueError(
                    f"This change of `{what}` needs other state than the optimizer was built with. "
                    "Pass it to the constructor of a new optimizer."
                )
            trial.recipe = replace(trial.recipe, slots=entry.recipe.slots)
            trials.append((entry, trial))
        if any(traits(entry) != traits(trial) for entry, trial in trials):
            self.refuse_if_traced(what)
        self.settings = settings
        for entry, trial in trials:
            entry.settings, entry.recipe = trial.settings, trial.recipe
        self.write_table()

    def clear(self, entries: Iterable[Entry], first_step: int) -> None:
        """Gives `entries` the state of variables that the optimizer meets after `first_step` steps."""

        def fill() -> None:
            for entry in entries:
                entry.first_step, entry.stash = first_step, {}
                for slot in (*entry.slots, *entry.accumulator_slots):
                    entry.write(slot, slot.initial)

        detached(fill)

    def slot_variables(self) -> Iterable[keras.Variable]:
        return (variable for entry in self.entries.values() for variable in entry.variables)


def _drops_state(old: Entry, new: Entry, what: str) -> bool:
    """A slot stays in use once it exists. That is harmless only for a momentum that is set to 0."""
    needed = make_recipe(old.recipe.algorithm, old.settings, old.role, old.value.dtype).slots
    return what != "momentum" and needed != new.recipe.slots
