"""For `catch_up`: what the steps since any recent one have done to a row without a gradient, as a
few scalars.

A stretch of steps is a `Span`, and two stretches in a row make another. The history is a ring of
steps, in blocks. It has the span from each step to the end of its block, and from the end of each
block to now. So a step changes two short lists, a row reads two entries, and no term is dropped,
however slowly a momentum fades.

Each step also updates a slice of the table, in turn, so that no row falls further behind than the
ring is long.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_optim._utils.ordering import depends_on
from tf_optim.rule import Drift, Settings, State, Tensor

# For each row, the place in the ring of its last update, and how far it was then moved in advance.
VISITS = "catch_up_visits"
# The steps that rows could miss, which are those in which this variable had a sparse gradient.
CLOCK = "catch_up_clock"
# The spans, by block, with the blocks' own in the last. SUMS has the `sums`, each step's
# `one_step`, and with a weight average the `averaged` sums.
PRODUCTS = "catch_up_products"
SUMS = "catch_up_sums"
SLOTS = (VISITS, CLOCK, PRODUCTS, SUMS)

# Rows a step. The ring is as long as that takes, which keeps a step's cost independent of the
# table.
SWEEP = 256
FEWEST_BLOCKS = 17
MOST_BLOCKS = 4096  # float32 must count the places


class Size(NamedTuple):
    """The size of one table's history."""

    blocks: int  # and steps in a block
    sweep: int  # rows a step

    @classmethod
    def of(cls, rows: int) -> Size:
        blocks = min(max(FEWEST_BLOCKS, math.isqrt(rows // SWEEP) + 2), MOST_BLOCKS)
        return cls(blocks, math.ceil(rows / cls(blocks, 0).period))

    @property
    def length(self) -> int:
        return self.blocks**2

    @property
    def period(self) -> int:
        """The steps in which the sweep passes all rows.

        It is a block less than the ring, since no row may refer to the block that is being
        overwritten.
        """
        return self.length - self.blocks

    @property
    def shape(self) -> tuple[int, int]:
        return self.blocks + 1, self.blocks

    @property
    def changed(self) -> int:
        """The entries that a step changes; see `Ring.changed`."""
        return 2 * self.blocks + 1

    def first_swept(self, clock: Tensor) -> Tensor:
        return clock % self.period * self.sweep


def series_of(drift: Drift) -> Sequence[Callable[[Settings], tuple[Tensor, Tensor]]]:
    """Returns the drift's series, or one of zeros, so that no tensor is empty."""
    return drift.series or [lambda h: (tf.zeros_like(h.lr), tf.zeros_like(h.lr))]


class Span(NamedTuple):
    """What some steps in a row do to a row of the table that has no gradient.

    They turn the weights `w` into `p·w + distance(sums)`. The last axis of `products` has that `p`,
    which is weight decay's factor, then each series' ratio, and each slot's decay.

    They turn a weight average `e` into `k·e + (t - k)·w + distance(averaged)`. If there is one,
    `products` ends with `k` and `t`.
    """

    products: Tensor
    sums: Tensor  # of each series
    averaged: Tensor | tuple[()] = ()  # of the sums after each step, as the average weighs them

    @classmethod
    def of_step(cls, drift: Drift, h: Settings, shrinkage: Tensor) -> Span:
        """Returns the span of one step, in which weight decay takes `shrinkage` of a row."""
        gains, ratios = zip(*(series(h) for series in series_of(drift)), strict=True)
        decays = (getattr(h, name) for name in drift.decays.values())
        products = [1.0 - shrinkage, *ratios, *(getattr(decay, "rate", decay) for decay in decays)]
        return cls(tf.stack(products), tf.stack(gains) * tf.stack(ratios))

    def with_average(self, kept: Tensor, share: Tensor) -> Span:
        """Returns the span of this one step, after which the average takes a `share` of the row.

        The rest is the old average, as far as that is `kept`, and else the row before the step.
        """
        total = 1.0 - share + share * self.products[0]
        return Span(tf.concat([self.products, [kept, total]], 0), self.sums, share * self.sums)

    @property
    def has_average(self) -> bool:
        return not isinstance(self.averaged, tuple)

    @property
    def ratios(self) -> Tensor:
        return self.products[..., 1 : 1 + self.sums.shape[-1]]

    def then(self, later: Span) -> Span:
        """Returns the span of these steps and the `later` ones together."""
        products = self.products * later.products
        sums = self.sums * later.products[..., :1] + self.ratios * later.sums
        if not self.has_average:
            return Span(products, sums)

        kept, total = tf.split(later.products[..., -2:], 2, axis=-1)
        from_weights = total - kept
        total = self.products[..., -1:] * kept + self.products[..., :1] * from_weights
        averaged = self.averaged * kept + self.sums * from_weights + self.ratios * later.averaged
        return Span(tf.concat([products[..., :-1], total], -1), sums, averaged)


class Step(NamedTuple):
    """What the history records of a step."""

    span: Span
    one_step: Tensor  # the numbers by which it moves rows in advance


class Entries(NamedTuple):
    """What PRODUCTS and SUMS hold at some indices."""

    products: Tensor
    sums: Tensor

    @property
    def span(self) -> Span:
        if self.sums.shape[-2] == 2:
            return Span(self.products, self.sums[..., 0, :])
        return Span(self.products, self.sums[..., 0, :], self.sums[..., 2, :])


def places(visits: Tensor) -> Tensor:
    """Returns the place in the ring of each row's last update."""
    return tf.cast(visits[:, 0], tf.int32)


def visits(place: Tensor, advance: Tensor) -> Tensor:
    """Returns rows of the slot `VISITS`."""
    return tf.stack([tf.zeros_like(advance) + tf.cast(place, advance.dtype), advance], 1)


def entries_for(places: Tensor, products: Tensor, sums: Tensor, blocks: Tensor) -> Entries:
    """Returns two entries for each place in the ring: its own, and its block's."""
    indices = tf.stack([places, blocks * blocks + places // blocks], 1)
    return Entries(
        *(tf.gather(tf.reshape(x, [-1, *x.shape[2:]]), indices) for x in (products, sums))
    )


class Since(NamedTuple):
    """What the history holds for some places: the entry of each, and the span of its block."""

    own: Entries
    block: Span

    @classmethod
    def of(cls, entries: Entries) -> Since:
        """Splits the result of `entries_for`."""
        own = Entries(entries.products[:, 0], entries.sums[:, 0])
        return cls(own, Entries(entries.products[:, 1], entries.sums[:, 1]).span)

    @property
    def span(self) -> Span:
        """The span from each place to now."""
        return self.own.span.then(self.block)

    @property
    def one_step(self) -> Tensor:
        return self.own.sums[:, 1]


class Ring(NamedTuple):
    """Where a history stands, in int32.

    To treat several tables at once, give a value for each row or entry.
    """

    blocks: Tensor
    now: Tensor

    @classmethod
    def at(cls, blocks: Tensor, clock: Tensor) -> Ring:
        length = tf.cast(blocks * blocks, tf.int64)
        return cls(blocks, tf.cast(clock % length, tf.int32))

    @property
    def length(self) -> Tensor:
        return self.blocks * self.blocks

    @property
    def next(self) -> Tensor:
        return (self.now + 1) % self.length

    def indices(self, places: Tensor) -> Tensor:
        """Returns the index of each place's entry."""
        block = places // self.blocks
        return tf.stack([block, places - block * self.blocks], -1)

    def changed(self, numbers: Tensor) -> Tensor:
        """Returns the indices of the entries that a step changes, which are numbered from 0 to 2 *
        `blocks`.

        They are the steps of the present block, the blocks, and the next place.
        """
        is_step = numbers < self.blocks
        is_next = numbers >= 2 * self.blocks
        block = tf.where(is_step, self.now // self.blocks, self.blocks)
        block = tf.where(is_next, self.next // self.blocks, block)
        return tf.stack([block, tf.where(is_next, self.next, numbers) % self.blocks], -1)

    def after_step(self, indices: Tensor, old: Entries, step: Step) -> Entries:
        """Returns the new entries at the indices from `changed`.

        An index that is there twice gets one value.
        """
        block, position = tf.unstack(indices, axis=1)
        is_block = tf.equal(block, self.blocks)
        # The present block's steps and the earlier blocks grow by the step.
        grows = ~(is_block & tf.equal(position, self.now // self.blocks))[:, None]
        # The next place and its block start empty.
        is_next_block = is_block & tf.equal(position, self.next // self.blocks)
        is_empty = (is_next_block | tf.equal(block * self.blocks + position, self.next))[:, None]

        def new(grown: Tensor, before: Tensor, empty: float) -> Tensor:
            empty = tf.constant(empty, before.dtype)
            return tf.where(is_empty, empty, tf.where(grows, grown, before))

        before = old.span
        grown = before.then(step.span)
        sums = [new(grown.sums, before.sums, 0), tf.where(is_empty, step.one_step, old.sums[:, 1])]
        if before.has_average:
            sums.append(new(grown.averaged, before.averaged, 0))
        return Entries(new(grown.products, before.products, 1), tf.stack(sums, 1))


class History:
    """The history of one table, from the values of its slots.

    Without the number of `rows`, it cannot sweep.
    """

    def __init__(self, rows: int | None, slots: State) -> None:
        if rows is None:  # one trace serves all tables, so only the running kernel knows the blocks
            self.size = Size(blocks=tf.shape(slots[PRODUCTS])[1], sweep=0)
        else:
            self.size = Size.of(rows)
        self.slots = slots
        self.clock = tf.cast(slots[CLOCK], tf.int64)
        self.ring = Ring.at(tf.convert_to_tensor(self.size.blocks), self.clock)

    def after(self, result: Tensor) -> History:
        """Returns the same history, whose writes wait for a `result` that has read it."""
        later = copy.copy(self)
        later.ring = self.ring._replace(now=depends_on(self.ring.now, result))
        return later

    def has_rows_behind(self) -> Tensor:
        """Returns whether any row has missed a step, or has been moved in advance."""
        visits = self.slots[VISITS]
        return tf.reduce_any(tf.not_equal(visits, tf.cast([self.ring.now, 0], visits.dtype)))

    def swept_rows(self) -> Tensor:
        """Returns the rows whose turn it is. The last may be beyond the table."""
        return self.size.first_swept(self.clock) + tf.range(self.size.sweep, dtype=tf.int64)

    def _entries(self, indices: Tensor) -> Entries:
        return Entries(
            tf.gather_nd(self.slots[PRODUCTS], indices), tf.gather_nd(self.slots[SUMS], indices)
        )

    def since(self, places: Tensor) -> Since:
        """Returns what has happened since each of these places in the ring."""
        slots = self.slots
        return Since.of(entries_for(places, slots[PRODUCTS], slots[SUMS], self.ring.blocks))

    def since_each_place(self) -> Since:
        """Returns `since` for the whole ring.

        A pass over all rows reads that, as there are far more rows than places.
        """
        return self.since(tf.range(self.size.length))

    def entries_after(self, step: Step) -> tuple[Tensor, Entries]:
        """Returns the indices and the new values of the entries that a step changes."""
        indices = self.ring.changed(tf.range(self.size.changed))
        return indices, self.ring.after_step(indices, self._entries(indices), step)

    def with_entries(self, indices: Tensor, new: Entries) -> State:
        """Returns the slots after one more step, given the result of `entries_after`."""
        return {
            CLOCK: self.slots[CLOCK] + 1.0,
            PRODUCTS: tf.tensor_scatter_nd_update(self.slots[PRODUCTS], indices, new.products),
            SUMS: tf.tensor_scatter_nd_update(self.slots[SUMS], indices, new.sums),
        }
