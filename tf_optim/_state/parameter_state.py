"""One variable's slots and accumulators, in whatever shards and copies they are stored."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_optim._state.listed_rows import LISTED, ListedRows
from tf_optim._state.packs import PackedSlot, PackedVariable, Place
from tf_optim._state.variables import new_variable, without_broadcast
from tf_optim._update.config import SlotSpec
from tf_optim._utils import devices
from tf_optim._utils.scopes import Strategy, local_replicas, scope, spans_workers
from tf_optim.rule import Shape, Tensor

ACCUMULATOR = "gradient_accumulator"
WEIGHTS = "weights"  # in a backup


class Shard(NamedTuple):
    """Where a part of one variable's slots lives."""

    owner: int | None = None  # a replica, counted over all workers; None: every replica has a copy
    span: tuple[int, int] | None = None  # rows; None: all

    def shape_of(self, slot: SlotSpec) -> Shape:
        """Returns the shape of this shard's part of a slot."""
        if not self.span or not slot.per_row:
            return slot.shape
        start, stop = self.span
        return (stop - start, *slot.shape[1:])


class WeightBackup(NamedTuple):
    """The training values, kept while the model holds averaged weights."""

    values: dict[str, Any]
    step: int  # the update steps taken when it was made
    # Of the averaged weights that took their place. The fingerprint counts only without a checksum.
    fingerprint: int | None = None
    checksum: int | None = None


class Mark(NamedTuple):
    """Identifies the training weights that the state belongs to, while the user can
    replace them.
    """

    checksum: int
    step: int  # the update steps taken when it was made


def _summed_on_read(create: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
    arguments.update(
        synchronization=tf.VariableSynchronization.ON_READ, aggregation=tf.VariableAggregation.SUM
    )
    return create(**arguments)


class ParameterState:
    """One variable's slots and accumulators. It creates them at once, so construct it detached.

    A slot starts from its tensor in `restored`, where that fits. A first value that is replaced at
    once would leave a hole of the slot's size in malloc's heap, too small for the next slot.
    """

    def __init__(
        self,
        path: str,
        slots: Sequence[SlotSpec],
        accumulators: Sequence[SlotSpec] = (),
        shards: Sequence[Shard] = (Shard(),),
        strategy: Strategy = None,
        device: str = "CPU:0",
        per_replica_accumulators: bool = True,
        place: Place | None = None,
        restored: Mapping[str, Tensor] | None = None,
    ) -> None:
        self.specs = {slot.name: slot for slot in (*slots, *accumulators)}
        self.strategy = strategy
        self.place = place  # of the slots, if they are in a pack
        # The update steps that the optimizer had taken before it met this variable.
        self.first_step = 0
        # The last update step that reached this state; None: every step does.
        self.last_step: int | None = None
        self.backup: WeightBackup | None = None
        self.mark: Mark | None = None
        self.all_shards = tuple(shards)
        self.shards: dict[Shard, dict[str, keras.Variable]] = {}  # those on this worker

        restored = restored or {}
        local = local_replicas(strategy)
        for shard in shards:
            if strategy is None or shard.owner is None:
                placing = scope(strategy, device)
            elif shard.owner in local:
                placing = scope(None, strategy.extended.worker_devices[local.index(shard.owner)])
            else:
                continue
            with without_broadcast(), placing:
                self.shards[shard] = {
                    slot.name: self._new_slot(path, slot, shard, device, restored.get(slot.name))
                    for slot in slots
                }

        with scope(strategy, device), contextlib.ExitStack() as stack:
            if strategy is not None and per_replica_accumulators:
                stack.enter_context(tf.variable_creator_scope(_summed_on_read))
            self.accumulators = {
                slot.name: self._new_accumulator(path, slot) for slot in accumulators
            }

    def _new_slot(
        self, path: str, slot: SlotSpec, shard: Shard, device: str, restored: Tensor | None
    ) -> keras.Variable:
        # A state tree goes by these names, and must not take codes for values or one shard for
        # another.
        name = f"{path}_{slot.name}"
        if slot.quantized:
            name += "_codes"
        if shard.span:
            name += f"_{shard.owner}"

        if self.place:
            return PackedVariable(name, PackedSlot(self.place, slot))
        on_host = (
            slot.dtype == tf.float64 and self.strategy is None and not devices.has_float64(device)
        )
        shape = shard.shape_of(slot)
        fits = restored is not None and restored.shape == shape and restored.dtype == slot.dtype
        with tf.device(devices.HOST) if on_host else contextlib.nullcontext():
            return new_variable(name, shape, slot.dtype, restored if fits else slot.initial)

    def _new_accumulator(self, path: str, slot: SlotSpec) -> keras.Variable:
        name = f"{path}_{slot.name}"
        if slot.name == LISTED:
            return ListedRows(name, slot.shape[0], self.strategy)
        return new_variable(name, slot.shape, slot.dtype, slot.initial)

    @property
    def variables(self) -> list[keras.Variable]:
        return [
            *(v for slots in self.shards.values() for v in slots.values()),
            *self.accumulators.values(),
        ]

    @property
    def unsaved_variables(self) -> list[tf.Variable]:
        listed = self.accumulators.get(LISTED)
        return [] if listed is None else [listed.ids, listed.count]

    @property
    def storage(self) -> list[Any]:
        """The variables whose handles a step uses. A pack's belong to other states too."""
        if self.place is None:
            return [*self.variables, *self.unsaved_variables]
        return [
            *self.place.pack.buffers.values(),
            *self.accumulators.values(),
            *self.unsaved_variables,
        ]

    def leave_pack(self) -> None:
        """Gives each slot a variable of its own. Call it detached."""
        for name, variable in self.shards[Shard()].items():
            slot = self.specs[name]
            with without_broadcast(), scope(self.strategy, variable.value.device):
                storage = new_variable(name, slot.shape, slot.dtype, slot.initial).value
            variable.move_to(storage)
        self.place = None

    def read(self, name: str) -> Tensor:
        """Returns a slot's value as one device would hold it.

        Accumulators and shards take all workers to read.
        """
        if name in self.accumulators:
            with scope(self.strategy):
                total = tf.convert_to_tensor(self.accumulators[name].value)
            return tf.minimum(total, 1.0) if name == LISTED else total
        shards = self.all_shards if self.specs[name].per_row else self.all_shards[:1]
        parts = [self._read_shard(shard, self.specs[name]) for shard in shards]
        return tf.concat(parts, 0) if len(parts) > 1 else parts[0]

    def _read_shard(self, shard: Shard, slot: SlotSpec) -> Tensor:
        """Returns one shard of a slot.

        Another worker's arrives as a sum, to which this one adds zeros.
        """
        local = None
        if shard in self.shards:
            local = tf.convert_to_tensor(self.shards[shard][slot.name].value)
        if self.strategy is None or shard.owner is None or not spans_workers(self.strategy):
            return local
        wide = tf.float64 if slot.dtype == tf.float64 else tf.float32
        with (
            self.strategy.scope(),
            tf.device("CPU:0"),
        ):
            # The whole state may not fit on an accelerator.
            summand = (
                tf.zeros(shard.shape_of(slot), wide) if local is None else tf.cast(local, wide)
            )
            return tf.cast(self.strategy.reduce("SUM", tf.identity(summand), axis=None), slot.dtype)

    def write(self, name: str, value: Any) -> None:
        """Writes a slot's whole value into its shards and copies. Call it detached."""
        slot = self.specs[name]
        if isinstance(value, tf.Tensor):  # the variable takes over its memory where it can
            whole = tf.cast(value, slot.dtype)
        else:
            whole = np.broadcast_to(
                np.asarray(value).astype(slot.dtype.as_numpy_dtype, copy=False), slot.shape
            )
        if name in self.accumulators:
            with scope(self.strategy):
                self.accumulators[name].value.assign(whole)
            if name == LISTED:
                self.accumulators[name].find_ids(whole)
            return
        for shard, slots in self.shards.items():
            slots[name].value.assign(
                whole[slice(*shard.span)] if shard.span and slot.per_row else whole
            )

    def marked_checksum(self, steps: int) -> int | None:
        """Returns the mark's checksum, unless an update step has come since."""
        if self.mark is None or self.mark.step != steps:
            return None
        return self.mark.checksum

    def reset(self, first_step: int) -> None:
        """Becomes the state of a variable that the optimizer meets after `first_step`
        update steps.
        """
        self.first_step = first_step
        self.last_step = None
        self.backup = None
        self.mark = None
        for name, slot in self.specs.items():
            self.write(name, slot.initial)
