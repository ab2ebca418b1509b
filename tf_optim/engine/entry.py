"""One variable, its settings and its state."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from ..rule import ParameterInfo, Tensor
from ..scopes import Strategy, detached, scope, strategy_of
from ..structure.identity import fingerprint
from ..structure.variables import storage
from .recipe import Algorithm, Stored, make_recipe
from .sharding import Home
from .variables import new_variable

ACCUMULATOR = "gradient_accumulator"
LISTED = "listed_rows"


def _summed_on_read(create: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
    arguments.update(synchronization=tf.VariableSynchronization.ON_READ, aggregation=tf.VariableAggregation.SUM)
    return create(**arguments)


class Piece(NamedTuple):
    home: Home
    slots: dict[str, keras.Variable]


class Entry:
    """What the engine knows of one variable. It has no state until `allocate`."""

    def __init__(self, variable: Any, role: ParameterInfo, algorithm: Algorithm, settings: Mapping[str, Any]) -> None:
        self.variable, self.value, self.role = variable, storage(variable), role
        self.settings = settings
        self.overwritten = bool(getattr(variable, "overwrite_with_gradient", False))
        self.recipe = make_recipe(algorithm, settings, role, self.value.dtype)
        self.homes = [Home()]
        self.pieces: list[Piece] = []
        self.accumulators: dict[str, keras.Variable] = {}
        self.row = -1  # in the table of settings
        self.first_step = 0  # the steps that the optimizer had taken before it met this variable
        self.seen_sparse = False
        self.stash: dict[str, Any] = {}  # training values, while the model holds averaged weights
        self.stash_step = 0
        self.stash_mark: int | None = None  # the fingerprint of the averaged weights that took their place

    def holds_average(self, steps: int) -> bool:
        """Whether the stash is still good: neither a step nor other weights have come since it was made."""
        if not self.stash or self.stash_step != steps:
            return False
        return self.stash_mark is None or self.stash_mark == detached(lambda: fingerprint(self.value))

    @property
    def strategy(self) -> Strategy:
        return strategy_of(self.value)

    @property
    def takes_rows(self) -> bool:
        """Whether the rows that a sparse gradient does not list stay as they are."""
        return bool(self.settings["lazy"] or (self.recipe.rests and not self.settings["weight_decay"]))

    @property
    def slots(self) -> tuple[Stored, ...]:
        return () if self.overwritten else self.recipe.slots

    @property
    def accumulator_slots(self) -> tuple[Stored, ...]:
        if not self.settings["gradient_accumulation_steps"]:
            return ()
        shape = self.role.shape
        total = Stored(ACCUMULATOR, 0.0, shape, True, self.recipe.compute)
        if len(shape) and not self.overwritten and (self.settings["lazy"] or self.recipe.rests):
            return total, Stored(LISTED, 0.0, shape[:1], True, tf.float32)
        return (total,)

    def allocate(self) -> None:
        def create(slot: Stored, home: Home) -> keras.Variable:
            name, shape = f"{self.role.path}_{slot.name}", slot.shape
            if home.span:
                name += f"_{home.owner}"
                shape = (home.span[1] - home.span[0], *shape[1:]) if slot.per_row else shape
            return new_variable(name, shape, slot.dtype, slot.initial)

        strategy = self.strategy
        for home in self.homes:
            if strategy is None or home.owner is None:
                place = scope(strategy, self.value.device)
            else:
                place = scope(None, strategy.extended.worker_devices[home.owner])
            with place:
                self.pieces.append(Piece(home, {slot.name: create(slot, home) for slot in self.slots}))
        # Each replica accumulates its own gradients; they are summed once, in the real step.
        with scope(strategy, self.value.device):
            for slot in self.accumulator_slots:
                if strategy is None or self.overwritten:
                    self.accumulators[slot.name] = create(slot, Home())
                else:
                    with tf.variable_creator_scope(_summed_on_read):
                        self.accumulators[slot.name] = create(slot, Home())

    @property
    def variables(self) -> list[keras.Variable]:
        return [*(v for piece in self.pieces for v in piece.slots.values()), *self.accumulators.values()]

    def read(self, slot: Stored) -> Tensor:
        """A slot's value as one device would hold it."""
        if slot.name in self.accumulators:
            with scope(self.strategy):
                total = tf.convert_to_tensor(self.accumulators[slot.name].value)
            return tf.minimum(total, 1.0) if slot.name == LISTED else total
        parts = [tf.convert_to_tensor(piece.slots[slot.name].value) for piece in self.pieces]
        return tf.concat(parts, 0) if slot.per_row and len(parts) > 1 else parts[0]

    def write(self, slot: Stored, value: Any) -> None:
        """The inverse of `read`. Call it detached."""
        whole = np.broadcast_to(np.asarray(value).astype(slot.dtype.as_numpy_dtype, copy=False), slot.shape)
        if slot.name in self.accumulators:
            with scope(self.strategy):
                self.accumulators[slot.name].value.assign(whole)
            return
        for home, slots in self.pieces:
            slots[slot.name].value.assign(whole[slice(*home.span)] if home.span and slot.per_row else whole)
