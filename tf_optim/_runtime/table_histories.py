"""For `catch_up`: what `_update.history.History` does for one table, for several of any sizes at
once.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_optim._runtime.launch import read
from tf_optim._runtime.sparse import NO_ROW
from tf_optim._runtime.table_rows import Listed, Selection
from tf_optim._update import history
from tf_optim._update.config import SlotSpec
from tf_optim._update.history import CLOCK, PRODUCTS, SUMS, Entries, Ring, Since, Size, Step
from tf_optim.rule import Tensor


def _gathered(structure: Any, indices: Tensor) -> Any:
    return tf.nest.map_structure(lambda x: tf.gather(x, indices), structure)


class Histories:
    """Reads the clocks, and the entries that this step will change.

    Args:
        handles: of each slot, for each table.
        slots: the specs of the slots.
        sizes: for each table, its rows and its history's `Size`, in int64.
    """

    def __init__(
        self, handles: Mapping[str, Sequence[Tensor]], slots: Mapping[str, SlotSpec], sizes: Tensor
    ) -> None:
        self._handles = handles
        self._slots = slots
        self._rows, blocks, sweep = tf.unstack(sizes, axis=1)
        self._size = Size(blocks, sweep)
        self.clocks = tf.stack([read(handle, tf.float64, ()) for handle in handles[CLOCK]])
        self._rings = Ring.at(tf.cast(blocks, tf.int32), tf.cast(self.clocks, tf.int64))

        counts = tf.cast(self._size.changed, tf.int32)
        self._owners, numbers = Listed.numbered(counts)
        self._entry_rings = self.rings(self._owners)
        self.changed = Selection(self._entry_rings.changed(numbers), counts)
        self._before = self._entries(self.changed)

    def _entries(self, selection: Selection) -> Entries:
        return Entries(
            *(selection.read(self._handles[name], self._slots[name]) for name in (PRODUCTS, SUMS))
        )

    def rings(self, tables: Tensor) -> Ring:
        """Returns the ring of each of these tables."""
        return Ring(*_gathered(self._rings, tables))

    def swept(self, listed: Listed) -> Listed:
        """Returns the rows whose turn it is, with `NO_ROW` for those that are listed or beyond
        their table.
        """
        no_row = tf.constant(NO_ROW, tf.int64)
        sweep = self._size.sweep
        first = self._size.first_swept(tf.cast(self.clocks, tf.int64))
        tables, offsets = Listed.numbered(sweep)
        ids = tf.gather(first, tables) + offsets

        offsets = listed.ids - tf.gather(first, listed.tables)
        in_turn = (listed.ids >= 0) & (offsets >= 0) & (offsets < tf.gather(sweep, listed.tables))
        positions = tf.gather(tf.cumsum(sweep, exclusive=True), listed.tables) + offsets
        positions = tf.where(in_turn, positions, no_row)
        is_listed = (
            tf.math.unsorted_segment_sum(tf.ones_like(positions), positions, tf.size(ids)) > 0
        )
        return Listed(
            tables, tf.where(is_listed | (ids >= tf.gather(self._rows, tables)), no_row, ids)
        )

    def since(self, visits: Tensor, tables: Tensor, counts: Tensor) -> Since:
        """Returns what has happened since the last update of some rows, which are in the order of
        their tables.
        """
        indices = self.rings(tables).indices(history.places(visits))
        # The blocks' own spans are among the entries that the step changes, after the present
        # block's steps.
        first_blocks = tf.cumsum(self.changed.counts, exclusive=True) + self._rings.blocks
        blocks = tf.gather(first_blocks, tables) + indices[:, 0]
        return Since(
            self._entries(Selection(indices, counts)), _gathered(self._before.span, blocks)
        )

    def after(self, steps: Step) -> Entries:
        """Returns the new values of the `changed` entries, given each table's step."""
        return self._entry_rings.after_step(
            self.changed.indices, self._before, _gathered(steps, self._owners)
        )
