"""An optimizer without its Keras surface: ties settings, groups, the engine and saved state together."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from . import rates
from .engine import averages, step
from .engine.checks import gradient_for
from .engine.entry import Entry
from .engine.launch import in_branch
from .engine.recipe import Algorithm
from .engine.store import Store
from .groups import Grouping, Placement
from .rule import ParameterInfo
from .saving.keeper import Keeper
from .saving.snapshot import Snapshot
from .structure.variables import path_of, storage


class Core:
    """Not a container and not trackable, so neither Keras nor TensorFlow looks inside it when saving."""

    def __init__(
        self,
        kind: str,
        name: str,
        algorithm: Algorithm,
        settings: Mapping[str, Any],
        rate: rates.Rate,
        grouping: Grouping,
    ) -> None:
        self.rate, self.grouping = rate, grouping  # a number here is the one that the user last gave
        self.store = Store(name, algorithm, settings, 0.0 if callable(rate) else rate)
        self.keeper = Keeper(kind, self.store, grouping)
        self._applied = self._in_branch = False
        self._iteration_when_finalized = 0

    @property
    def fixed_rate(self) -> bool:
        return not callable(self.rate)

    def current_rate(self) -> Any:
        scalars = self.store.scalars
        return scalars["learning_rate"] if self.fixed_rate else rates.evaluate(self.rate, scalars["iteration"])

    def all_rates(self) -> tf.Tensor:
        others = (rates.evaluate(rate, self.store.scalars["iteration"]) for rate in self.grouping.other_rates)
        return tf.stack([rates.as_float64(rate) for rate in (self.current_rate(), *others)])

    def set_rate(self, value: Any) -> None:
        variable = self.store.scalars["learning_rate"]
        symbolic = tf.is_symbolic_tensor(value) or isinstance(value, keras.Variable | tf.Variable)
        rate = self.rate if symbolic else rates.checked_rate("learning_rate", value)
        if callable(self.rate) and (symbolic or not callable(rate)):
            raise TypeError(
                "This optimizer's learning rate is a schedule or a callable, so it cannot be set to a number. "
                "Create the optimizer with a number if a callback is to change the rate."
            )
        if not callable(rate):
            variable.value.assign(rates.as_float64(value if symbolic else rate))
            self.rate = rate
        elif rate is not self.rate:
            self.store.refuse_if_traced("learning_rate")
            self.rate = rate
            self.refresh()

    def _settings_of(self, role: ParameterInfo, placement: Placement, own: Mapping[str, Any]) -> dict[str, Any]:
        return self.grouping.settings_of(placement, own, role.is_bias_or_norm, self.fixed_rate)

    def configure(self, what: str, own: Mapping[str, Any]) -> None:
        self.store.configure(what, own, lambda e: self._settings_of(e.role, self.grouping.placement(e.variable), own))

    def refresh(self) -> None:
        """Brings the entries up to date with their placements."""
        self.configure("weight_decay", self.store.settings)

    def describe(self, variables: Sequence[Any]) -> tuple[list[Entry], list[Placement], dict[int, int]]:
        """Entries, laid out but without state, for variables that have none."""
        placements, used = self.grouping.place(variables)
        entries = []
        for variable, placement in zip(variables, placements, strict=True):
            role = ParameterInfo(path_of(variable), tuple(storage(variable).shape), placement.head)
            settings = self._settings_of(role, placement, self.store.settings)
            entries.append(Entry(variable, role, self.store.algorithm, settings))
        self.store.lay_out(entries)
        return entries, placements, used

    def build(self, variables: Sequence[Any]) -> list[Entry]:
        """The entries of `variables`, with state for those that are new."""
        store, keys = self.store, [id(storage(variable)) for variable in variables]
        if len(set(keys)) < len(keys):
            twice = next(variable for variable, key in zip(variables, keys, strict=True) if keys.count(key) > 1)
            raise ValueError(f"The variable {path_of(twice)} is listed twice.")
        new = [variable for variable, key in zip(variables, keys, strict=True) if key not in store.entries]
        if new:
            with tf.init_scope():
                self._add(new)
            store.reorder([store.entries[key] for key in keys])
        return [store.entries[key] for key in keys]

    def _add(self, variables: Sequence[Any]) -> None:
        entries, placements, used = self.describe(variables)
        saved = self.keeper.pair_waiting(entries)
        late = self.store.entries or self.keeper.waiting
        self.store.add(entries, self.store.steps if late else 0)
        self.grouping.commit(variables, placements, used)
        if saved:
            self.keeper.fill(saved)
            self.refresh()

    def default_variables(self) -> list[Any]:
        return self.grouping.default_variables([entry.variable for entry in self.store.entries.values()])

    def apply(self, grads: Any, variables: Any, scale: step.DynamicScale | None = None) -> None:
        grads = list(grads)
        if variables is None and grads:
            variables = self.default_variables()
            if not variables:
                raise ValueError("`apply(grads)` needs variables: pass them too, or call `build(variables)` first.")
        variables = [] if variables is None else list(variables)
        if len(grads) != len(variables):
            raise ValueError(f"`apply` got {len(grads)} gradients for {len(variables)} variables.")
        if not grads:
            return
        missing = [path_of(v) for g, v in zip(grads, variables, strict=True) if g is None and storage(v) is not None]
        if len(missing) == len(grads):
            raise ValueError(f"No gradients provided for any variable: {missing}.")
        checks: list[Any] = []
        given = [(gradient_for(v, g, checks), v) for g, v in zip(grads, variables, strict=True) if g is not None]
        self.build(variables)
        if missing:
            self.store.warn_once(f"Gradients do not exist for variables {missing}; they are not updated.")
        self._applied, self._in_branch = True, in_branch()
        entries = self.store.entries
        step.apply(self.store, {entries[id(storage(v))]: g for g, v in given}, checks, self.all_rates(), scale)

    def claim_loaded_state(self, variables: Sequence[Any]) -> None:
        """Builds now if state was loaded before `build`, because the averages are in it."""
        if self.keeper.waiting and not self.store.entries:
            if not variables:
                raise ValueError("The loaded state needs its variables: call `build(model.trainable_variables)` first.")
            self.build(variables)

    def warn_if_stuck(self, finishing: bool = False) -> None:
        now = self.store.scalars.values()
        idle = finishing and self._applied and now["iteration"] == self._iteration_when_finalized
        cause = "because a gradient was NaN or infinite; nothing is being trained."
        streak = now["skipped_in_a_row"]
        if (idle and (streak or not now["iteration"])) or streak >= step.WARN_AFTER_SKIPS:
            warnings.warn(f"The last steps ({streak or 'all'}) were skipped {cause}", stacklevel=3)
        elif idle and self._in_branch:  # as under Keras's LossScaleOptimizer, which skips without our knowledge
            fact = "No step was taken since the last `fit` or load."
            warnings.warn(f"{fact} If there were batches, all were skipped {cause}", stacklevel=3)
        if finishing:
            self._iteration_when_finalized = now["iteration"]

    def finalize(self, variables: Sequence[Any]) -> None:
        self.warn_if_stuck(finishing=True)
        if variables:
            self.claim_loaded_state(variables)
        averages.finalize(self.store, filter(None, map(self.store.find, variables)))

    def config(self, serialize: Callable[[rates.Rate], Any]) -> dict[str, Any]:
        rate = self.store.scalars.values()["learning_rate"] if self.fixed_rate else serialize(self.rate)
        groups = self.grouping.get_config(serialize)
        return {"name": self.store.name, "learning_rate": rate, **self.store.settings, "groups": groups}

    def snapshot(self) -> Snapshot:
        self.warn_if_stuck()
        return self.keeper.take(self.fixed_rate)

    def restore(self, snapshot: Snapshot) -> None:
        self.keeper.restore(snapshot, self.fixed_rate)
        self._iteration_when_finalized = self.store.scalars.values()["iteration"]
        self.refresh()

    def reset(self) -> None:
        store = self.store
        store.clear(store.entries.values(), 0)
        store.scalars.assign({**store.scalars.initial, "learning_rate": 0.0 if callable(self.rate) else self.rate})
        store.write_table()
        self.keeper.waiting, self._iteration_when_finalized = [], 0
