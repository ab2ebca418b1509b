"""For `catch_up`: what the steps since any recent one have done to a row without a gradient, as a few scalars.

A stretch of steps is a `Span`, and two stretches in a row make another. The history is a ring of steps, in blocks.
It has the span from each step to the end of its block, and from the end of each block to now. So a step changes two
short lists, a row reads two entries, and no term is dropped, however slowly a momentum fades.

Each step also updates a slice of the table, in turn, so that no row falls further behind than the ring is long.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from ..rule import Drift, Settings, State, Tensor

SLOTS = VISITS, CLOCK, PRODUCTS, SUMS = "catch_up_visits", "catch_up_clock", "catch_up_products", "catch_up_sums"
# VISITS: for each row, the place in the ring of its last update, and how far it was then moved in advance.
# CLOCK: the steps that rows could miss, which are those in which this variable had a sparse gradient.
# PRODUCTS and SUMS: the spans, by block, with the blocks' own in the last. SUMS also has each step's `one_step`.

SWEEP = 256  # rows a step. The ring is as long as that takes, which keeps a step's cost independent of the table.
FEWEST_BLOCKS, MOST_BLOCKS = 17, 4096  # float32 must count the places


class Size(NamedTuple):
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
        """Of the sweep. The oldest block is being overwritten, so no row may refer to it."""
        return self.length - self.blocks

    @property
    def shape(self) -> tuple[int, int]:
        return self.blocks + 1, self.blocks


def series_of(drift: Drift) -> Sequence[Callable[[Settings], tuple[Tensor, Tensor]]]:
    """At least one, so that no tensor is empty."""
    return drift.series or [lambda h: (tf.zeros_like(h.lr), tf.zeros_like(h.lr))]


class Span(NamedTuple):
    """The last axis of `products` has weight decay's factor, each series' ratio, and each slot's decay."""

    products: Tensor
    sums: Tensor  # of each series

    @classmethod
    def of_step(cls, drift: Drift, h: Settings, shrinkage: Tensor) -> Span:
        """Returns the span of one step, in which weight decay takes `shrinkage` of a row."""
        gains, ratios = zip(*(each(h) for each in series_of(drift)), strict=True)
        decays = (getattr(h, name) for name in drift.decays.values())
        products = [1.0 - shrinkage, *ratios, *(getattr(x, "rate", x) for x in decays)]
        return cls(tf.stack(products), tf.stack(gains) * tf.stack(ratios))

    @property
    def ratios(self) -> Tensor:
        return self.products[..., 1 : 1 + self.sums.shape[-1]]

    def then(self, later: Span) -> Span:
        return Span(self.products * later.products, self.sums * later.products[..., :1] + self.ratios * later.sums)


class History:
    def __init__(self, rows: int, slots: State) -> None:
        self.size, self.slots = Size.of(rows), slots
        self.clock = tf.cast(slots[CLOCK], tf.int64)
        self.now = tf.cast(self.clock % self.size.length, tf.int32)

    def after(self, result: Tensor) -> History:
        """The same, but XLA must compute `result` before it can write. Otherwise it copies what that reads."""
        waits = tf.reduce_any(tf.math.is_nan(result))
        later = copy.copy(self)
        later.now = tf.where(waits & (self.clock < 0), 0, self.now)
        return later

    def has_rows_behind(self) -> Tensor:
        """Or ahead."""
        visits = self.slots[VISITS]
        return tf.reduce_any(tf.not_equal(visits, tf.cast([self.now, 0], visits.dtype)))

    def swept_rows(self) -> Tensor:
        """Those whose turn it is. The last may be beyond the table."""
        return self.clock % self.size.period * self.size.sweep + tf.range(self.size.sweep, dtype=tf.int64)

    def since(self, places: Tensor) -> tuple[Span, Tensor]:
        """The span from each of these places to now, and the place's `one_step`."""
        products, sums = (tf.reshape(x, [-1, *x.shape[2:]]) for x in (self.slots[PRODUCTS], self.slots[SUMS]))
        blocks, own = self.size.length + places // self.size.blocks, tf.gather(sums, places)
        rest = Span(tf.gather(products, blocks), tf.gather(sums, blocks)[:, 0])
        return Span(tf.gather(products, places), own[:, 0]).then(rest), own[:, 1]

    def with_step(self, step: Span, one_step: Tensor) -> State:
        """The slots after one more step. `one_step` is kept with it, for the rows that it moves in advance."""
        count, new = self.size.blocks, (self.now + 1) % self.size.length
        # The present block's steps and the earlier blocks grow by the step. The new place and its block start empty.
        lists = tf.stack([self.now // count, count])
        products, sums = (tf.gather(self.slots[name], lists) for name in (PRODUCTS, SUMS))
        grown = Span(products, sums[:, :, 0]).then(step)
        grows = tf.stack([tf.ones([count], tf.bool), tf.not_equal(tf.range(count), self.now // count)])[:, :, None]
        products = tf.where(grows, grown.products, products)
        sums = tf.stack([tf.where(grows, grown.sums, sums[:, :, 0]), sums[:, :, 1]], 2)
        empty = [[new // count, new % count], [count, new // count]]
        zeros = tf.zeros_like(one_step)

        def written(name: str, values: Tensor, start: Tensor) -> Tensor:
            table = tf.tensor_scatter_nd_update(self.slots[name], lists[:, None], values)
            return tf.tensor_scatter_nd_update(table, empty, tf.stack([start, start]))

        return {
            CLOCK: self.slots[CLOCK] + 1.0,
            PRODUCTS: written(PRODUCTS, products, tf.ones_like(step.products)),
            SUMS: written(SUMS, sums, tf.stack([zeros, one_step])),
        }
