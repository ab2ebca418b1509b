"""Reads rows of a table as if they had missed no step, and writes nothing.

A model that trains on these rows gets the gradients of the default mode, which makes `catch_up`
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
from tf_optim._update.stages import by_row
from tf_optim._utils.mode import Mode
from tf_optim._utils.scopes import local_copies, spans_workers, strategy_of
from tf_optim.rule import State, Tensor


class _Lookup(NamedTuple):
    """The static argument of `_gather_and_catch_up`. It is the same for tables of any size."""

    config: StaticConfig  # `for_any_table`
    mode: Mode


def can_look_up(table: Parameter) -> bool:
    """Returns whether the caller can reach the table's state. Other workers' takes all replicas."""
    if not table.sharded or not spans_workers(table.strategy):
        return True
    context = tf.distribute.get_replica_context()
    return context is not None and context.strategy is table.strategy


def current_rows(state: OptimizerState, table: Parameter, ids: Tensor) -> Tensor:
    """Returns the up-to-date rows for a vector of ids that are in range. They have no gradient."""
    rows = table.info.shape[0]
    count = ids.shape[0]
    table.lookups.add(count)
    if count is not None and count > rows:  # many ids repeat, so each row is computed only once
        return tf.gather(_from_shards(state, table, tf.range(rows)), ids)
    return _from_shards(state, table, ids)


def _from_shards(state: OptimizerState, table: Parameter, ids: Tensor) -> Tensor:
    if not table.sharded:
        return _from_shard(state, table, Shard(), ids)
    if spans_workers(table.strategy):
        return _from_all_workers(state, table, ids)
    parts = []
    for shard, slots in table.state.shards.items():
        with tf.device(slots[VISITS].value.device):
            parts.append(_from_shard(state, table, shard, ids))
    return tf.add_n(parts)


def _from_all_workers(state: OptimizerState, table: Parameter, ids: Tensor) -> Tensor:
    """Lets each replica compute the rows of its shard for the ids of all replicas."""
    context = tf.distribute.get_replica_context()
    replica = int(tf.get_static_value(context.replica_id_in_sync_group))
    counts = context.all_gather(tf.shape(ids), axis=0)
    all_ids = context.all_gather(tf.cast(ids, tf.int64), axis=0)

    # Only the running step knows the length, and a collective cannot add 16-bit values.
    dtype = table.config.compute_dtype
    rows = tf.zeros([tf.size(all_ids), *table.info.shape[1:]], dtype)
    for shard in table.shards:
        if shard.owner == replica:
            rows = tf.cast(_from_shard(state, table, shard, all_ids), dtype)
    rows = context.all_reduce("SUM", rows)

    start = tf.reduce_sum(counts[:replica])
    return tf.cast(rows[start : start + counts[replica]], table.config.dtype)


def _from_shard(state: OptimizerState, table: Parameter, shard: Shard, ids: Tensor) -> Tensor:
    """Returns the rows that a shard holds, and zeros for the others."""
    config = table.config
    mode = state.mode(table.value.device)
    count = ids.shape[0]
    size = _padded_size(table, ids, mode)
    is_padded = not isinstance(size, int) or size != count
    padded = tf.pad(ids, [[0, size - sparse.length(ids)]]) if is_padded else ids

    # A tape watches the table's handle, so no traced function may be given that.
    w = tf.stop_gradient(tf.gather(read(_handle(table.value), config.dtype, config.shape), padded))
    if shard.span:
        padded = tf.maximum(sparse.within(padded, *shard.span), 0)
    slots = table.state.shards[shard]
    handles = {name: _handle(slots[name].value) for name in _slots_to_read(config)}

    if mode.dynamic and config.size < budget.COMPILED_FROM:  # too small to repay a program
        mode = mode.uncompiled
    shape = (config.for_any_rows, padded.shape[0])
    mode = budget.within_budget(mode, (_caught_up, config.family), shape)
    blocks = tf.constant(history.Size.of(config.shape[0]).blocks)
    lookup = _Lookup(config.for_any_table, mode)
    rows = launch_nested(
        _gather_and_catch_up, lookup, [w, padded, blocks, handles], mode.uncompiled
    )

    if is_padded:
        rows = rows[: sparse.length(ids)]
    if shard.span:
        is_held = sparse.within(ids, *shard.span) >= 0
        rows = tf.where(by_row(is_held, rows), rows, tf.zeros_like(rows))
    return rows


def _handle(variable: tf.Variable) -> Tensor:
    """Returns the handle of this replica's copy, or outside a replica that of the first."""
    if tf.distribute.in_cross_replica_context():
        variable = local_copies(variable, strategy_of(variable))[0]
    return variable.handle


def _padded_size(table: Parameter, ids: Tensor, mode: Mode) -> int | Tensor:
    """Returns for how many ids to compute rows. XLA compiles a program for each such number."""
    count = sparse.length(ids)
    if mode.runs_as != "xla" or mode.in_callers_xla:
        return count
    if tf.executing_eagerly():
        return sparse.padded_size(count)
    if isinstance(count, int):
        table.lookups.sizes.add(count)
        return count

    # A short last batch uses the program of a full one.
    sizes = sorted(table.lookups.sizes)
    first_power = max(sizes, default=sparse.FEWEST_ROWS).bit_length()
    sizes = tf.constant([*sizes, *(1 << power for power in range(first_power, 31))])
    return tf.gather(sizes, tf.searchsorted(sizes, count[None])[0])


def _slots_to_read(config: StaticConfig) -> list[str]:
    """Returns the slots on which the weights of a row depend."""
    assert config.rule.drift
    names = [VISITS, PRODUCTS, SUMS]
    if config.rule.drift.series:
        names += [part.name for slot in config.rule_slots for part in slot.stored]
    return names + [slot.name for slot in config.other_slots if slot.name == COMPENSATION]


def _gather_and_catch_up(
    lookup: _Lookup, w: Tensor, ids: Tensor, blocks: Tensor, handles: Mapping[str, Tensor]
) -> Tensor:
    """Gathers with plain operations, so that XLA compiles nothing for the size of a table."""
    values = {}
    for slot in lookup.config.slots:
        if slot.name in handles:
            whole = read(handles[slot.name], slot.dtype, slot.shape)
            values[slot.name] = tf.gather(whole, ids) if slot.per_row else whole
    places = history.places(values[VISITS])
    entries = history.entries_for(places, values.pop(PRODUCTS), values.pop(SUMS), blocks)
    return launch_nested(_caught_up, lookup.config.for_any_rows, [w, values, entries], lookup.mode)


def _caught_up(config: StaticConfig, w: Tensor, stored: State, entries: Entries) -> Tensor:
    w, slots = storage.widened(config, w, stored)
    missed = catch_up.missed_numbers(config, Since.of(entries))
    return tf.cast(catch_up.missed_weights(config, w, slots, missed), config.dtype)
