"""Updates the listed rows of all tables of one width together, on a CPU.

Plain operations gather the rows and scatter them back. Between the two, XLA does the arithmetic in
chunks. So nothing is compiled for a table's size or for the number of ids.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from ..rule import State, Tensor, norm64
from ..update import catch_up, coefficients, history
from ..update.coefficients import Coefficients
from ..update.config import SlotSpec, StaticConfig
from ..update.history import CLOCK, PRODUCTS, SUMS, VISITS, Entries, Ring, Since, Size, Span, Step
from ..update.stages import by_row
from . import budget, sparse
from .chunks import in_chunks
from .launch import launch, read, write
from .sparse import NO_ROW, Rows
from .spec import KernelSpec
from .views import WEIGHTS, Values

CHUNK_WEIGHTS = 1 << 16
MOST_CHUNK_ROWS = 2048

# The names of a chunk's tensors, beside those of the slots. No slot's name has a space.
_COEFFICIENTS = "the coefficients"
_SCALE = "the gradient's scale"
_GRADIENT = "the gradient"
_IDS = "the ids"
_SWEPT = "the swept"
_BLOCKS = "the ring's blocks"
_NOW = "the ring's now"
_BLOCK_PRODUCTS = "the block products"
_BLOCK_SUMS = "the block sums"
_ONE_STEP = "the step's advance"
_SQUARES = "the squared norms"

# Tables share a chunk only if their coefficients are equal. `clipnorm` gives each its own of these.
_IS_SCALE = [name in ("unscale", "clip_factor", "gradient_scale") for name in Coefficients._fields]


class Table(NamedTuple):
    config: StaticConfig
    handles: dict[str, Tensor]  # of the weights, and of the config's slots in order
    gradient: Rows


class _Batch(NamedTuple):
    """The static argument of this module's kernels. It is the same for tables of any size."""

    spec: KernelSpec  # with the config `for_any_rows`
    arrays: tuple[SlotSpec, ...]  # the weights and all slots; a history's have the shape of one entry
    tables: int

    def handles(self, tensors: Sequence[Tensor]) -> tuple[dict[str, Sequence[Tensor]], Sequence[Tensor]]:
        """Returns each array's handles, which come first among the `tensors`, and the rest."""
        count = self.tables
        handles = {array.name: tensors[i * count : (i + 1) * count] for i, array in enumerate(self.arrays)}
        return handles, tensors[len(self.arrays) * count :]


class RowUpdate:
    """Computes the new rows at once, and writes them only in `write`.

    Attributes:
        sums: for the monitor, each table's `KernelOutputs.sums`.
    """

    def __init__(self, spec: KernelSpec, tables: Sequence[Table], matrix: Tensor) -> None:
        """`spec` has the config `for_any_rows`, and `matrix` has a row of coefficients for each table."""
        config = spec.config
        arrays = [SlotSpec(WEIGHTS, 0.0, config.shape, True, config.dtype), *config.slots]
        for slot in tables[0].config.slots[len(config.slots) :]:
            arrays.append(slot._replace(shape=slot.shape[2:]))
        rows = [table.config.shape[0] for table in tables]
        width = math.prod(config.shape[1:])
        chunk_rows = min(MOST_CHUNK_ROWS, max(1, CHUNK_WEIGHTS // width))
        if sum(rows) * width < budget.COMPILED_FROM:
            mode = spec.mode.uncompiled
            chunk_rows = min(chunk_rows, 1 << (sum(rows).bit_length() - 1))
        else:
            mode = budget.within_budget(spec.mode, (_update_chunk, config.family), spec)
        spec = spec._replace(mode=mode, chunk_rows=chunk_rows)
        self._batch = _Batch(spec, tuple(arrays), len(tables))
        self._handles = [table.handles[array.name] for array in arrays for table in tables]

        sizes = tf.constant([[count, *Size.of(count)] for count in rows], tf.int64)
        gradients = [part for table in tables for part in table.gradient]
        tensors = [matrix, sizes, *self._handles, *gradients]
        self._new, sums = launch(
            _compute, self._batch, tensors, spec.mode.uncompiled, any_length=range(-len(gradients), 0)
        )
        self.sums = [None] * len(tables) if sums is None else tf.unstack(sums, len(tables))

    @property
    def done(self) -> Tensor:
        """A tensor that exists only once all old rows have been read, by the model and by this update."""
        # The new weights. Waiting for the call that returns them would wait only for its side effects.
        return tf.identity(self._new[2])

    def write(self) -> None:
        mode = self._batch.spec.mode.uncompiled
        launch(_write, self._batch, [*self._handles, *self._new], mode, any_length=range(-len(self._new), 0))


class _Listed(NamedTuple):
    """Rows of several tables."""

    tables: Tensor  # the number of each row's table
    ids: Tensor


def _numbered(counts: Tensor) -> _Listed:
    """Returns the rows 0, 1, ... of each table, up to its count."""
    stops = tf.cumsum(counts)
    positions = tf.range(stops[-1])
    tables = tf.searchsorted(stops, positions, "right")
    return _Listed(tables, positions - tf.gather(stops - counts, tables))


def _swept(listed: _Listed, rows: Tensor, size: Size, clocks: Tensor) -> _Listed:
    """Returns the rows whose turn it is, with `NO_ROW` for those that are listed or beyond their table."""
    first = size.first_swept(clocks)
    tables, offsets = _numbered(size.sweep)
    ids = tf.gather(first, tables) + offsets

    offsets = listed.ids - tf.gather(first, listed.tables)
    in_turn = (listed.ids >= 0) & (offsets >= 0) & (offsets < tf.gather(size.sweep, listed.tables))
    positions = tf.gather(tf.cumsum(size.sweep, exclusive=True), listed.tables) + offsets
    no_row = tf.constant(NO_ROW, tf.int64)
    hits = tf.math.unsorted_segment_sum(tf.ones_like(positions), tf.where(in_turn, positions, no_row), tf.size(ids))
    return _Listed(tables, tf.where((hits > 0) | (ids >= tf.gather(rows, tables)), no_row, ids))


def _rows(handles: Sequence[Tensor], array: SlotSpec, ids: Sequence[Tensor]) -> Tensor:
    """Joins the given rows of each table."""
    parts = [sparse.gather_rows(handle, array.dtype, x) for handle, x in zip(handles, ids, strict=True)]
    joined = tf.concat(parts, 0)
    joined.set_shape(array.shape)
    return joined


def _entries(handles: Sequence[Tensor], array: SlotSpec, indices: Sequence[Tensor]) -> Tensor:
    """Joins the given entries of each table's history."""
    gather = functools.partial(tf.raw_ops.ResourceGatherNd, dtype=array.dtype)
    joined = tf.concat([gather(resource=handle, indices=x) for handle, x in zip(handles, indices, strict=True)], 0)
    joined.set_shape((None, *array.shape))
    return joined


def _compute(batch: _Batch, matrix: Tensor, sizes: Tensor, *tensors: Tensor) -> tuple[list[Tensor], Tensor | None]:
    """Returns the arguments of `_write`, and the monitor's sums."""
    spec = batch.spec
    config = spec.config
    handles, gradients = batch.handles(tensors)
    arrays = {array.name: array for array in batch.arrays}
    rows, blocks, sweep = tf.unstack(sizes, axis=1)
    whole = {
        array.name: tf.stack([read(handle, array.dtype, array.shape) for handle in handles[array.name]])
        for array in batch.arrays
        if not array.per_row and array.name not in (PRODUCTS, SUMS)
    }

    # 1. List the rows of all tables, and add those that catch up in turn.
    widest = max((ids.dtype for ids in gradients[::2]), key=lambda dtype: dtype.size)
    given = [tf.cast(ids, widest) for ids in gradients[::2]]
    ids = tf.cast(tf.concat(given, 0), tf.int64)
    listed = _Listed(_numbered(tf.concat(tf.shape_n(given), 0)).tables, ids)
    in_batch = tf.size(ids)
    if config.catch_up:
        clocks = tf.cast(whole[CLOCK], tf.int64)
        swept = _swept(listed, rows, Size(blocks, sweep), clocks)
        listed = _Listed(*(tf.concat(pair, 0) for pair in zip(listed, swept, strict=True)))

    # 2. Put them in the order of their tables, without the padding.
    groups = tf.where(listed.ids >= 0, listed.tables, batch.tables)
    positions = tf.dynamic_partition(tf.range(tf.size(groups)), groups, batch.tables + 1)[:-1]
    counts = tf.concat(tf.shape_n(positions), 0)
    order = tf.concat(positions, 0)
    tables, ids = (tf.gather(x, order) for x in listed)
    no_gradient = tf.zeros((1, *config.shape[1:]), gradients[1].dtype)
    g = tf.gather(tf.concat([*gradients[1::2], no_gradient], 0), tf.minimum(order, in_batch))

    # 3. Gather their values.
    ids_by_table = tf.split(ids, counts, num=batch.tables)
    of_rows = {x.name: _rows(handles[x.name], x, ids_by_table) for x in batch.arrays if x.per_row}
    scales = matrix[:, Coefficients._fields.index("gradient_scale")]
    of_rows.update({_GRADIENT: g, _IDS: ids, _SCALE: tf.gather(scales, tables)})
    is_scale = np.pad(_IS_SCALE, (0, matrix.shape[1] - len(_IS_SCALE)))
    of_tables = {name: x for name, x in whole.items() if name != CLOCK}
    of_tables[_COEFFICIENTS] = tf.where(is_scale, tf.zeros_like(matrix), matrix)

    def entries(indices: Tensor, counts: Tensor) -> Entries:
        parts = tf.split(indices, counts, num=batch.tables)
        return Entries(*(_entries(handles[name], arrays[name], parts) for name in (PRODUCTS, SUMS)))

    if config.catch_up:
        rings = Ring.at(tf.cast(blocks, tf.int32), clocks)
        changed = Size(rings.blocks, sweep).changed
        owners, numbers = _numbered(changed)
        entry_ring = Ring(*(tf.gather(x, owners) for x in rings))
        indices = entry_ring.changed(numbers)
        before = entries(indices, changed)

        ring = Ring(*(tf.gather(x, tables) for x in rings))
        places = ring.indices(history.places(of_rows[VISITS]))
        own = entries(places, counts)
        blocks = tf.gather(tf.cumsum(changed, exclusive=True) + rings.blocks, tables) + places[:, 0]
        of_rows.update({PRODUCTS: own.products, SUMS: own.sums, _BLOCKS: ring.blocks, _NOW: ring.now})
        of_rows.update(
            {_BLOCK_PRODUCTS: tf.gather(before.products, blocks), _BLOCK_SUMS: tf.gather(before.span.sums, blocks)}
        )
        of_rows[_SWEPT] = order >= in_batch

    # 4. Update them.
    assert spec.chunk_rows
    for_tables, for_rows = in_chunks(_update_chunk, spec, spec.mode, spec.chunk_rows, counts, of_tables, of_rows)
    new = {name: [counts, ids, x] for name, x in for_rows.items()}
    new.update({name: [x] for name, x in for_tables.items()})

    # 5. Record the step in each table's history.
    if config.catch_up:
        products, sums, one_step = (tf.gather(for_tables[name], owners) for name in (PRODUCTS, SUMS, _ONE_STEP))
        after = entry_ring.after_step(indices, before, Step(Span(products, sums), one_step))
        new[PRODUCTS] = [changed, indices, after.products]
        new[SUMS] = [changed, indices, after.sums]
        new[CLOCK] = [whole[CLOCK] + 1.0]

    sums = tf.math.unsorted_segment_sum(for_rows[_SQUARES], tables, batch.tables) if spec.monitored else None
    return [x for array in batch.arrays for x in new[array.name]], sums


def _update_chunk(spec: KernelSpec, of_table: State, of_rows: State) -> tuple[State, State]:
    config = spec.config
    c, h = coefficients.unpack(config, of_table[_COEFFICIENTS], spec.shared)
    g = of_rows[_GRADIENT]
    c = c._replace(gradient_scale=by_row(tf.cast(of_rows[_SCALE], g.dtype), g))
    old = {slot.name: (of_rows if slot.per_row else of_table)[slot.name] for slot in config.slots}
    rows = Values(config, {WEIGHTS: of_rows[WEIGHTS], **old}, (c, h), of_rows[_IDS])

    for_table = {}
    if config.catch_up:
        missed = catch_up.missed_numbers(
            config,
            Since(Entries(of_rows[PRODUCTS], of_rows[SUMS]), Span(of_rows[_BLOCK_PRODUCTS], of_rows[_BLOCK_SUMS])),
        )
        step = catch_up.this_step(config, coefficients.in_float64(config, of_table[_COEFFICIENTS], spec.shared))
        ring = Ring(of_rows[_BLOCKS], of_rows[_NOW])
        w, changed = catch_up.update(config, rows.w, g, rows.slots, c, h, missed, step, ring, of_rows[_SWEPT])
        for_table = {PRODUCTS: step.span.products, SUMS: step.span.sums, _ONE_STEP: step.one_step}
    else:
        w, changed = rows.updated(g)

    stored, changed = rows.rounded(w, changed)
    for_rows = {WEIGHTS: of_rows[WEIGHTS] if stored is None else stored}
    for slot in config.slots:
        (for_rows if slot.per_row else for_table)[slot.name] = changed.get(slot.name, old[slot.name])
    if spec.monitored:
        norms = [norm64(tf.reshape(x, [x.shape[0], -1]), [1]) for x in (w - rows.w, rows.w)]
        for_rows[_SQUARES] = tf.square(tf.concat(norms, 1))
    return for_table, for_rows


def _write(batch: _Batch, *tensors: Tensor) -> None:
    handles, new = batch.handles(tensors)
    rest = iter(new)
    split = functools.partial(tf.split, num=batch.tables)
    for array in batch.arrays:
        if array.per_row or array.name in (PRODUCTS, SUMS):
            counts = next(rest)
            indices = split(next(rest), counts)
            values = split(next(rest), counts)
            scatter = sparse.scatter_rows if array.per_row else _scatter_entries
            for arguments in zip(handles[array.name], indices, values, strict=True):
                scatter(*arguments)
        else:
            for handle, value in zip(handles[array.name], tf.unstack(next(rest), batch.tables), strict=True):
                write(handle, value)


def _scatter_entries(handle: Tensor, indices: Tensor, values: Tensor) -> None:
    tf.raw_ops.ResourceScatterNdUpdate(ref=handle, indices=indices, updates=values)
