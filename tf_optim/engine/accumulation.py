"""Gradient accumulation. Each replica adds up its own gradients, so only real steps need an all-reduce."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from ..rule import Shape, Tensor
from . import rows
from .descent import Gradients
from .entry import ACCUMULATOR, LISTED, Entry
from .launch import Job, Mode, launch, launch_all, read, write
from .replicas import Replicas
from .rows import Gradient, Masked, Rows

# A real step has room for this many times the rows of its last micro-batch, for each micro-batch. XLA needs
# the bound before it sees the data; a step that exceeds it makes one pass over the whole table.
HEADROOM = 2

Static = tuple[Shape, tf.DType, Mode]


def _add(static: Static, scale: Tensor, g: Tensor, total: Tensor, listed: Tensor | None = None) -> None:
    shape, dtype, _ = static
    write(total, read(total, dtype, shape) + tf.cast(g, dtype) * tf.cast(scale, dtype))
    if listed is not None:
        write(listed, tf.ones(shape[:1]))


def _add_rows(
    static: Static, scale: Tensor, ids: Tensor, values: Tensor, total: Tensor, listed: Tensor | None = None
) -> None:
    shape, dtype, mode = static
    table = read(total, dtype, shape)
    write(total, rows.put(table, ids, rows.take(table, ids) + values * tf.cast(scale, dtype), mode))
    if listed is not None:
        write(listed, rows.put(read(listed, tf.float32, shape[:1]), ids, tf.ones_like(ids, tf.float32), mode))


def _clear(static: Static, *handles: Tensor) -> None:
    shape, dtype, _ = static
    for handle, zeros in zip(handles, (tf.zeros(shape, dtype), tf.zeros(shape[:1])), strict=False):
        write(handle, zeros)


def _take_rows(static: Static, ids: Tensor, total: Tensor, listed: Tensor) -> Tensor:
    shape, dtype, _ = static
    values = rows.take(read(total, dtype, shape), ids)
    return tf.where(rows.by_row(ids >= 0, values), values, 0.0)


def _clear_rows(static: Static, ids: Tensor, values: Tensor, total: Tensor, listed: Tensor) -> None:
    shape, dtype, mode = static
    # `minimum(abs(x), 0)` is zero but depends on the rows, which tells XLA to read them before it clears them.
    zeros = tf.where(tf.math.is_nan(values), tf.zeros_like(values), tf.minimum(tf.abs(values), 0.0))
    write(total, rows.put(read(total, dtype, shape), ids, zeros, mode))
    write(listed, tf.zeros(shape[:1]))


class Accumulators:
    """The accumulators of this process's replicas."""

    def __init__(self, replicas: Replicas, mode: Mode) -> None:
        self.replicas, self.mode = replicas, mode

    def _jobs(self, entry: Entry, before: Sequence[Sequence[Tensor]] | None = None) -> list[Job]:
        static = (entry.role.shape, entry.recipe.compute, self.mode)
        copies = zip(*(self.replicas.copies(v.value) for v in entry.accumulators.values()), strict=True)
        return [
            Job(static, [*(before[i] if before else ()), *(v.handle for v in own)], own[0].device, entry.recipe.size)
            for i, own in enumerate(copies)
        ]

    def _read(self, entry: Entry, name: str) -> list[Tensor]:
        variable, values = entry.accumulators[name].value, []
        for copy in self.replicas.copies(variable):
            with tf.device(copy.device):
                values.append(read(copy.handle, variable.dtype, tuple(variable.shape)))
        return values

    def add(self, gradients: Gradients, scale: Tensor) -> None:
        dense, sparse = [], []
        for entry, copies in gradients.items():
            if isinstance(copies[0], Rows):
                sparse += self._jobs(entry, [(scale, *g) for g in copies])
            else:
                dense += self._jobs(entry, [(scale, g) for g in copies])
        launch_all(_add, dense, self.mode)
        launch_all(_add_rows, sparse, self.mode)

    def totals(self, entry: Entry) -> list[Tensor]:
        return self._read(entry, ACCUMULATOR)

    def marks(self, entry: Entry) -> list[Tensor]:
        return self._read(entry, LISTED)

    def clear(self, entries: Sequence[Entry]) -> None:
        launch_all(_clear, [job for entry in entries for job in self._jobs(entry)], self.mode)

    def room(self, entry: Entry, last: Gradient, steps: int) -> int | Tensor:
        size = HEADROOM * steps * rows.length(rows.values_of(last))
        return min(size, entry.role.shape[0]) if isinstance(size, int) else tf.minimum(size, entry.role.shape[0])

    def fit(self, entry: Entry, rooms: Sequence[int | Tensor]) -> list[Tensor]:
        """For each replica, whether the rows that it has listed fit in its room."""
        counts = [tf.math.count_nonzero(marks, dtype=tf.int32) for marks in self.marks(entry)]
        return [count <= room for count, room in zip(counts, rooms, strict=True)]

    def drain_rows(self, entry: Entry, rooms: Sequence[int | Tensor]) -> list[tf.IndexedSlices]:
        """Each replica's listed rows, which are then cleared."""
        drained = []
        for job, marks, room in zip(self._jobs(entry), self.marks(entry), rooms, strict=True):
            with tf.device(job.device):
                found, ids = tf.math.top_k(marks, room, sorted=False)
                ids = tf.where(found > 0, ids, rows.NO_ROW)
                values = launch(_take_rows, job.static, [ids, *job.tensors], self.mode)
                launch(_clear_rows, job.static, [ids, values, *job.tensors], self.mode)
                drained.append(
                    tf.IndexedSlices(values, tf.cast(ids, tf.int64), tf.constant(entry.role.shape, tf.int64))
                )
        return drained


def as_masked(marks: Sequence[Tensor], totals: Sequence[Tensor]) -> list[Masked]:
    return [Masked(*pair) for pair in zip(marks, totals, strict=True)]
