"""Lists rows of several tables as one, and reads and writes them, with plain operations on
a CPU.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_optim._runtime import sparse
from tf_optim._update.config import SlotSpec
from tf_optim.rule import Tensor


class Listed(NamedTuple):
    """Rows of several tables."""

    tables: Tensor  # the number of each row's table
    ids: Tensor

    @classmethod
    def numbered(cls, counts: Tensor) -> Listed:
        """Returns the rows 0, 1, ... of each table, up to its count."""
        stops = tf.cumsum(counts)
        positions = tf.range(stops[-1])
        tables = tf.searchsorted(stops, positions, "right")
        return cls(tables, positions - tf.gather(stops - counts, tables))

    @classmethod
    def of(cls, ids: Sequence[Tensor]) -> Listed:
        """Joins each table's ids, as int64."""
        ids = sparse.in_one_type(ids)
        tables = cls.numbered(tf.concat(tf.shape_n(ids), 0)).tables
        return cls(tables, tf.cast(tf.concat(ids, 0), tf.int64))

    def followed_by(self, others: Listed) -> Listed:
        return Listed(
            tf.concat([self.tables, others.tables], 0), tf.concat([self.ids, others.ids], 0)
        )

    def order(self, tables: int) -> tuple[Tensor, Tensor]:
        """Returns the rows' positions, table by table and without the padding, and each table's
        count.
        """
        groups = tf.where(self.ids >= 0, self.tables, tables)
        positions = tf.dynamic_partition(tf.range(tf.size(groups)), groups, tables + 1)[:-1]
        return tf.concat(positions, 0), tf.concat(tf.shape_n(positions), 0)


class Selection(NamedTuple):
    """Rows of several tables, or entries of their histories, table by table."""

    indices: Tensor  # a vector of rows, or a matrix with the two indices of each entry
    counts: Tensor  # for each table

    def _split(self, x: Tensor, tables: int) -> list[Tensor]:
        return list(tf.split(x, self.counts, num=tables))

    def read(self, handles: Sequence[Tensor], slot: SlotSpec) -> Tensor:
        """Returns the values of one slot of each table, joined."""
        pairs = zip(handles, self._split(self.indices, len(handles)), strict=True)
        if slot.per_row:
            parts = [sparse.gather_rows(handle, slot.dtype, ids) for handle, ids in pairs]
        else:
            parts = [
                tf.raw_ops.ResourceGatherNd(resource=handle, indices=x, dtype=slot.dtype)
                for handle, x in pairs
            ]
        joined = tf.concat(parts, 0)
        joined.set_shape((None, *slot.shape[self.indices.shape.rank :]))
        return joined

    def write(self, handles: Sequence[Tensor], values: Tensor) -> None:
        """Writes joined values into one slot of each table."""
        tables = len(handles)
        parts = zip(
            handles, self._split(self.indices, tables), self._split(values, tables), strict=True
        )
        for handle, indices, new in parts:
            if self.indices.shape.rank == 1:
                sparse.scatter_rows(handle, indices, new)
            else:
                tf.raw_ops.ResourceScatterNdUpdate(ref=handle, indices=indices, updates=new)
