"""Computes what the steps that some rows have missed add to them, and writes nothing.

A model that trains on the sums gets the gradients of the default mode, which makes `catch_up`
exact.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import tensorflow as tf

from tf_optim._runtime import budget, sparse
from tf_optim._runtime.launch import launch_nested, read
from tf_optim._state.optimizer_state import OptimizerState
from tf_optim._state.parameter import Parameter
from tf_optim._state.parameter_state import Shard
from tf_optim._update import catch_up, history, storage
from tf_optim._update.config import StaticConfig
from tf_optim._update.history import PRODUCTS, SUMS, VISITS, Entries, Since
from tf_optim._update.precision import COMPENSATION
from tf_optim._utils.mode import Mode
from tf_optim._utils.scopes import local_copies, spans_workers, strategy_of
from tf_optim.rule import State, Tensor


class _Lookup(NamedTuple):
    """The static argument of `_gather_and_compute`. It is the same for tables of any size."""

    config: StaticConfig  # `for_any_table`
    mode: Mode  # of the arithmetic
    # The ids are padded to one of these numbers, or beyond them to a power of two. None: they are
    # not padded.
    sizes: tuple[int, ...] | None


def can_look_up(table: Parameter) -> bool:
    """Returns whether the caller can reach the table's state. Other workers' takes all replicas."""
    if not table.sharded or not spans_workers(table.strategy):
        return True
    context = tf.distribute.get_replica_context()
    return context is not None and context.strategy is table.strategy


def missed_changes(state: OptimizerState, table: Parameter, ids: Tensor, rows: Tensor) -> Tensor:
    """Returns what brings the `rows` that were read at `ids` up to date. It has no gradient.

    The ids may have any shape, and must be in range.
    """
    if ids.shape.rank is None or rows.shape.rank is None:
        flat_rows = tf.reshape(rows, [-1, *table.info.shape[1:]])
        changes = missed_changes(state, table, tf.reshape(ids, [-1]), flat_rows)
        return tf.reshape(changes, tf.shape(rows))

    count = ids.shape.num_elements()
    if table.trainable:
        table.lookups.add(count)
    if count is not None and count > table.info.shape[0]:  # each row is computed only once
        all_ids = tf.range(table.info.shape[0])
        return tf.gather(_from_shards(state, table, all_ids, _weights(table)), ids)
    # No traced function may be given a tensor that a tape watches: it would get a gradient too.
    return _from_shards(state, table, ids, tf.stop_gradient(rows))


def _weights(table: Parameter) -> Tensor:
    return tf.stop_gradient(read(_handle(table.value), table.config.dtype, table.config.shape))


def _from_shards(state: OptimizerState, table: Parameter, ids: Tensor, rows: Tensor) -> Tensor:
    if not table.sharded:
        return _from_shard(state, table, Shard(), ids, rows)
    if spans_workers(table.strategy):
        return tf.reshape(_from_all_workers(state, table, tf.reshape(ids, [-1])), tf.shape(rows))
    parts = []
    for shard, slots in table.state.shards.items():
        with tf.device(slots[VISITS].value.device):
            parts.append(_from_shard(state, table, shard, ids, rows))
    return tf.add_n(parts)


def _from_all_workers(state: OptimizerState, table: Parameter, ids: Tensor) -> Tensor:
    """Lets each replica compute the changes in its shard for the ids of all replicas."""
    context = tf.distribute.get_replica_context()
    replica = int(tf.get_static_value(context.replica_id_in_sync_group))
    counts = context.all_gather(tf.shape(ids), axis=0)
    all_ids = context.all_gather(tf.cast(ids, tf.int64), axis=0)

    rows = tf.gather(_weights(table), all_ids)
    changes = tf.zeros_like(rows)
    for shard in table.shards:
        if shard.owner == replica:
            changes = _from_shard(state, table, shard, all_ids, rows)
    changes = context.all_reduce("SUM", tf.cast(changes, table.config.compute_dtype))

    start = tf.reduce_sum(counts[:replica])
    return tf.cast(changes[start : start + counts[replica]], rows.dtype)


def _from_shard(
    state: OptimizerState, table: Parameter, shard: Shard, ids: Tensor, rows: Tensor
) -> Tensor:
    """Returns the changes of the rows that a shard holds, and zeros for the others."""
    config = table.config
    mode = state.mode(table.value.device)
    if mode.dynamic and config.size < budget.COMPILED_FROM:  # too small to repay a program
        mode = mode.uncompiled
    sizes = _padded_sizes(table, ids, mode)
    shape = (config.for_any_rows, ids.shape.num_elements() if sizes is None else None)
    mode = budget.within_budget(mode, (_changes, config.family), shape)

    slots = table.state.shards[shard]
    handles = {name: _handle(slots[name].value) for name in _slots_to_read(config)}
    in_shard = sparse.within(ids, *shard.span) if shard.span else ids
    changes = launch_nested(
        _gather_and_compute,
        _Lookup(config.for_any_table, mode, sizes),
        [tf.maximum(in_shard, 0) if shard.span else ids, rows, handles],
        mode.uncompiled,
        as_one_call=mode.dynamic,
    )
    if shard.span:
        changes = tf.where(in_shard[..., None] >= 0, changes, tf.zeros_like(changes))
    return changes


def _handle(variable: tf.Variable) -> Tensor:
    """Returns the handle of this replica's copy, or outside a replica that of the first."""
    if tf.distribute.in_cross_replica_context():
        variable = local_copies(variable, strategy_of(variable))[0]
    return variable.handle


def _padded_sizes(table: Parameter, ids: Tensor, mode: Mode) -> tuple[int, ...] | None:
    """Returns the `sizes` of a `_Lookup`. XLA compiles a program for each number of ids."""
    count = ids.shape.num_elements()
    if mode.runs_as != "xla" or mode.in_callers_xla:
        return None
    if count is not None and not tf.executing_eagerly():
        table.lookups.sizes.add(count)
        return None
    # A short last batch uses the program of a full one.
    return tuple(sorted(table.lookups.sizes))


def _slots_to_read(config: StaticConfig) -> list[str]:
    """Returns the slots on which the weights of a row depend."""
    assert config.rule.drift
    names = [VISITS, PRODUCTS, SUMS]
    if config.rule.drift.series:
        names += [part.name for slot in config.rule_slots for part in slot.stored]
    return names + [slot.name for slot in config.other_slots if slot.name == COMPENSATION]


def _gather_and_compute(
    lookup: _Lookup, ids: Tensor, rows: Tensor, handles: Mapping[str, Tensor]
) -> Tensor:
    """Gathers with plain operations, so that XLA compiles nothing for the size of a table."""
    ids = tf.reshape(ids, [-1])
    w = tf.reshape(rows, [-1, *lookup.config.shape[1:]])
    count = tf.size(ids)
    if lookup.sizes is not None:
        first_power = max(lookup.sizes, default=sparse.FEWEST_ROWS).bit_length()
        sizes = tf.constant([*lookup.sizes, *(1 << power for power in range(first_power, 31))])
        missing = tf.reduce_min(tf.where(sizes >= count, sizes, tf.int32.max)) - count
        ids = sparse.append_rows(ids, missing)
        w = sparse.append_rows(w, missing)

    values = {}
    for slot in lookup.config.slots:
        if slot.name in handles:
            whole = read(handles[slot.name], slot.dtype, slot.shape)
            values[slot.name] = tf.gather(whole, ids) if slot.per_row else whole
    products = values.pop(PRODUCTS)
    places = history.places(values[VISITS])
    entries = history.entries_for(places, products, values.pop(SUMS), tf.shape(products)[1])

    changes = launch_nested(_changes, lookup.config.for_any_rows, [w, values, entries], lookup.mode)
    return tf.reshape(changes if lookup.sizes is None else changes[:count], tf.shape(rows))


def _changes(config: StaticConfig, rows: Tensor, stored: State, entries: Entries) -> Tensor:
    w, slots = storage.widened(config, rows, stored)
    missed = catch_up.missed_numbers(config, Since.of(entries))
    return tf.cast(catch_up.missed_weights(config, w, slots, missed), config.dtype) - rows
