"""One call of `apply`, from raw gradients to counters.

The order: check, sum across replicas and merge repeated rows, undo the loss scale, skip if not finite,
accumulate, clip, decay, run the rule, constrain, average.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import tensorflow as tf

from ..rule import Tensor, norm64
from . import rows
from .accumulation import Accumulators, as_masked
from .coefficients import Stages
from .descent import Descent, Gradients
from .entry import ACCUMULATOR, LISTED, Entry
from .launch import when
from .norms import norms_of
from .precision import HALF
from .recipe import AVERAGE, SLOW
from .replicas import Raw, Replicas, drive
from .rows import Gradient, Rows
from .store import Store

WARN_AFTER_SKIPS = 25  # more than a dynamic loss scale needs to settle
FAIL_AFTER_SKIPS = 1000

Shares: TypeAlias = Mapping[Entry, Sequence[Raw]]


@dataclass(frozen=True)
class DynamicScale:
    """A loss scale that wants to hear whether the gradients were finite."""

    read: Callable[[Replicas], Tensor]
    adjust: Callable[[Replicas, Tensor], None]


def _sparse(gradient: Any) -> bool:
    return isinstance(gradient, tf.IndexedSlices)


def _all_finite(x: Tensor) -> Tensor:
    return tf.reduce_all(tf.math.is_finite(x))


class _Step:
    def __init__(self, store: Store, replicas: Replicas, rates: Tensor, scale: DynamicScale | None) -> None:
        self.store, self.replicas, self.rates, self.scale = store, replicas, rates, scale
        self.several = store.strategy is not None and store.strategy.num_replicas_in_sync > 1
        self.guarded = bool(store.settings["skip_nonfinite"] or scale or self.several)
        self.one = tf.ones([], tf.float64)
        self.unscale = self.one / scale.read(replicas) if scale else self.one

    def _merge(self, entry: Entry, gradient: Raw, replica: int) -> Gradient:
        if not _sparse(gradient):
            return gradient
        with tf.device(self.replicas.copies(entry.value)[replica].device):
            return rows.merge(gradient, entry.role.shape, entry.recipe.compute, self.store.mode)

    def _sum(self, shares: Shares) -> dict[Entry, Sequence[Gradient]]:
        """Rows are merged once, on the first replica, so that all copies get the very same numbers."""
        totals = dict(zip(shares, self.replicas.sum(list(shares.values())), strict=True))
        return {
            entry: [self._merge(entry, copies[0], 0)] * len(copies) if _sparse(copies[0]) else copies
            for entry, copies in totals.items()
        }

    def _descend(
        self, gradients: Gradients, unscale: Tensor, norms: Tensor | None, doubtful: Collection[Entry] = ()
    ) -> None:
        """`doubtful` variables are updated only if their gradient is not zero.

        The averages of variables that have no gradient move too, as in Keras.
        """
        store, entries = self.store, list(gradients)
        for entry in store.entries.values():
            if entry not in gradients and not entry.overwritten and {AVERAGE, SLOW} & set(entry.recipe.names):
                entries.append(entry)
        if not entries:
            return
        if norms is None and (Stages.of(store.settings).clipping or store.monitor or doubtful):
            norms = norms_of(store, self.replicas, gradients)
        if norms is None:
            norms = tf.zeros([len(entries)], tf.float64)
        elif len(entries) > len(gradients):
            norms = tf.pad(norms, [[0, len(entries) - len(gradients)]])
        descent = Descent.start(store, self.replicas, entries, self.rates, unscale, norms)
        movements = descent.run(gradients, {entry: norms[descent.places[entry]] > 0 for entry in doubtful})
        if store.monitor and gradients:
            store.monitor.record(descent, gradients, norms, movements)

    def _overwrite(self, values: Mapping[Entry, Tensor], real: Tensor | None) -> None:
        """Keras's `overwrite_with_gradient`: the value is the largest over replicas and micro-batches."""
        for entry, value in values.items():
            if real is not None:
                kept = entry.accumulators[ACCUMULATOR].value
                value = tf.maximum(self.replicas.read(kept), tf.cast(value, kept.dtype))
                self.replicas.assign(kept, tf.where(real, tf.zeros_like(value), value))
            when(real, functools.partial(self.replicas.assign, entry.value, tf.cast(value, entry.value.dtype)))

    def _release(self, last: Gradients) -> None:
        """The real step of an accumulation."""
        store, held = self.store, Accumulators(self.replicas, self.store.mode)
        unscale = self.one / store.accumulation
        rooms = {
            entry: [held.room(entry, g, store.accumulation) for g in copies]
            for entry, copies in last.items()
            if isinstance(copies[0], Rows) and entry.takes_rows
        }

        def whole(entries: Sequence[Entry], lazy: Any) -> dict[Entry, Sequence[Gradient]]:
            tables = [entry for entry in entries if entry in lazy]
            sums = self.replicas.sum([*map(held.totals, entries), *map(held.marks, tables)])
            totals: dict[Entry, Sequence[Gradient]] = dict(zip(entries, sums, strict=False))
            for entry, marks in zip(tables, sums[len(entries) :], strict=True):
                totals[entry] = as_masked(marks, totals[entry])
            return totals

        # A variable without a gradient in this micro-batch may have had one in an earlier one.
        absent = [entry for entry in store.entries.values() if entry not in last and not entry.overwritten]
        doubtful = [entry for entry in absent if entry.variable.trainable]
        lazy = {*rooms, *(entry for entry in doubtful if entry.takes_rows and LISTED in entry.accumulators)}

        def by_rows() -> None:
            shares = {e: held.drain_rows(e, rooms[e]) if e in rooms else held.totals(e) for e in last}
            self._descend({**self._sum(shares), **whole(doubtful, lazy)}, unscale, None, doubtful)
            held.clear([entry for entry in (*last, *absent) if entry not in rooms])

        def by_tables() -> None:
            self._descend(whole([*last, *doubtful], lazy), unscale, None, doubtful)
            held.clear([*last, *absent])

        if rooms:
            fits = zip(*(held.fit(entry, room) for entry, room in rooms.items()), strict=True)
            tf.cond(self.replicas.everywhere([tf.reduce_all(tf.stack(f)) for f in fits]), by_rows, by_tables)
        else:
            by_rows()

    def _count(self, name: str, change: Callable[[Tensor], Tensor]) -> Tensor:
        value = change(self.replicas.read(self.store.scalars[name].value))
        self.replicas.assign(self.store.scalars[name].value, value)
        return value

    def _count_skip(self, finite: Tensor) -> None:
        self._count("skipped_steps", lambda n: n + tf.cast(~finite, tf.int64))
        streak = self._count("skipped_in_a_row", lambda n: tf.where(finite, tf.zeros_like(n), n + 1))
        if self.scale:
            self.scale.adjust(self.replicas, finite)
        fault = "steps in a row were skipped because a gradient was NaN or infinite; nothing is being trained."
        if tf.executing_eagerly() and streak >= WARN_AFTER_SKIPS:
            self.store.warn_once(f"{WARN_AFTER_SKIPS} {fault}")
        tf.debugging.Assert(streak < FAIL_AFTER_SKIPS, [f"{FAIL_AFTER_SKIPS} {fault}"])

    def run(self, shares: Shares) -> None:
        store, replicas = self.store, self.replicas
        values = {entry: replicas.maximum(copies) for entry, copies in shares.items() if entry.overwritten}
        shares = {entry: copies for entry, copies in shares.items() if not entry.overwritten}
        accumulating = store.accumulation > 1
        gradients: Gradients
        if accumulating:
            gradients = {e: [self._merge(e, g, i) for i, g in enumerate(copies)] for e, copies in shares.items()}
        else:
            gradients = self._sum(shares)

        norms = finite = None
        if self.guarded:
            if accumulating:
                local = range(len(replicas.copies(store.scalars["iteration"].value)))
                finite = replicas.everywhere([_all_finite(norms_of(store, replicas, gradients, i)) for i in local])
            else:
                norms = norms_of(store, replicas, gradients)
                finite = _all_finite(norms)
            for value in values.values():
                finite &= tf.math.is_finite(norm64(value))

        def take() -> None:
            real = None
            if accumulating:
                Accumulators(replicas, store.mode).add(gradients, self.unscale)
                calls = replicas.read(store.scalars["iteration"].value) + 1
                real = tf.equal(calls % store.accumulation, 0)
                when(real, lambda: self._release(gradients))
            else:
                self._descend(gradients, self.unscale, norms)
            self._overwrite(values, real)
            self._count("iteration", lambda n: n + 1)

        when(finite, take)
        if finite is not None:
            self._count_skip(finite)


def _summable(store: Store, entry: Entry, gradient: Raw) -> Raw:
    """Sums across replicas need one type, and must not overflow 16 bits."""
    shape, wide = entry.role.shape, store.strategy is not None
    if not _sparse(gradient):
        return tf.cast(gradient, entry.recipe.compute) if wide and gradient.dtype in HALF else gradient
    if entry.overwritten:
        return tf.math.unsorted_segment_sum(gradient.values, gradient.indices, shape[0])
    entry.seen_sparse = True
    if not wide:
        return gradient
    values, ids = tf.cast(gradient.values, entry.recipe.compute), tf.cast(gradient.indices, tf.int64)
    return tf.IndexedSlices(values, ids, tf.constant(shape, tf.int64))


def _nothing_like(gradient: Raw) -> Raw:
    if _sparse(gradient):
        return tf.IndexedSlices(gradient.values[:0], gradient.indices[:0], gradient.dense_shape)
    return tf.zeros_like(gradient)


def apply(
    store: Store, gradients: Mapping[Entry, Raw], checks: list[Any], rates: Tensor, scale: DynamicScale | None
) -> None:
    """One step for the entries in `gradients`. `rates` are the float64 rates that `rate_source` picks from."""
    # An empty variable has nothing to update, and a mean over it would put NaN into its state.
    share = {entry: _summable(store, entry, g) for entry, g in gradients.items() if entry.recipe.size}

    def step(replicas: Replicas, shares: list[tuple[dict[Entry, Raw], list[Any], Tensor]]) -> None:
        store.note_trace()
        with tf.control_dependencies([check for _, own, _ in shares for check in own if check is not None]):
            by_entry = {entry: [own[entry] for own, _, _ in shares] for entry in share}
            _Step(store, replicas, shares[0][2], scale).run(by_entry)

    def idle() -> tuple[dict[Entry, Raw], list[Any], Tensor]:
        return {e: g if e.overwritten else _nothing_like(g) for e, g in share.items()}, [], rates

    drive(store.strategy, (share, checks, rates), idle, step)
