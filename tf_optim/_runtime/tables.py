"""Updates the listed rows of all tables of one width together, on a CPU.

Plain operations gather the rows and scatter them back. Between the two, XLA does the arithmetic in
chunks. So nothing is compiled for a table's size or for the number of ids.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf

from tf_optim._runtime import budget
from tf_optim._runtime.chunks import in_chunks
from tf_optim._runtime.launch import launch_nested, read, write
from tf_optim._runtime.sparse import Rows
from tf_optim._runtime.spec import KernelSpec
from tf_optim._runtime.table_histories import Histories
from tf_optim._runtime.table_rows import Listed, Selection
from tf_optim._runtime.views import WEIGHTS, Values
from tf_optim._update import catch_up, coefficients
from tf_optim._update.coefficients import Coefficients
from tf_optim._update.config import SlotSpec, StaticConfig
from tf_optim._update.history import CLOCK, PRODUCTS, SUMS, VISITS, Size
from tf_optim._update.stages import by_row
from tf_optim.rule import Tensor, norm64

CHUNK_WEIGHTS = 1 << 16
MOST_CHUNK_ROWS = 2048

# Tables share a chunk only if their coefficients are equal. `clipnorm` gives each its own of
# these, so the one that a rule needs goes with the rows instead.
_SCALES = ("unscale", "clip_factor", "gradient_scale")

Handles: TypeAlias = dict[str, list[Tensor]]  # of the weights and of each slot, for each table


class Table(NamedTuple):
    config: StaticConfig
    handles: dict[str, Tensor]  # of the weights and the slots
    gradient: Rows


class _Batch(NamedTuple):
    """The static argument of `_compute`. It is the same for tables of any size."""

    spec: KernelSpec  # with the config `for_any_rows`
    history: tuple[SlotSpec, ...]


class _RowInputs(NamedTuple):
    old: dict[str, Tensor]  # the weights and the slots with a value for each row
    ids: Tensor
    g: Tensor
    gradient_scale: Tensor
    # With `catch_up`: a `Since`, a `Ring`, and whether the row is only swept.
    past: tuple[Any, ...] = ()


class _TableInputs(NamedTuple):
    old: dict[str, Tensor]  # the other slots
    coefficients: Tensor


class _Results(NamedTuple):
    """What a chunk gives for its table, or for its rows."""

    new: dict[str, Tensor]
    # For a table that catches up, its `Step`; for monitored rows, their squared norms.
    extra: tuple[Any, ...] = ()


class _Changes(NamedTuple):
    """What `_write` writes, by the name of the slot."""

    selected: dict[str, tuple[Selection, Tensor]]
    whole: dict[str, Tensor]  # stacked for the tables


class RowUpdate:
    """Computes the new rows at once, and writes them only in `write`.

    Args:
        spec: with the config `for_any_rows`.
        matrix: a row of coefficients for each table.

    Attributes:
        sums: for the monitor, each table's `KernelOutputs.sums`.
    """

    def __init__(
        self, spec: KernelSpec, tables: Sequence[Table], matrix: Tensor, device: str
    ) -> None:
        self.device = device
        self._mode = spec.mode.uncompiled
        self._handles = {
            name: [table.handles[name] for table in tables] for name in tables[0].handles
        }
        rows = [table.config.shape[0] for table in tables]
        # The slots that `for_any_rows` has left out.
        history = [
            slot for slot in tables[0].config.for_any_table.slots if slot not in spec.config.slots
        ]
        batch = _Batch(_with_chunks(spec, sum(rows)), tuple(history))
        with tf.device(device):
            sizes = tf.constant([[count, *Size.of(count)] for count in rows], tf.int64)
            arguments = [self._handles, [table.gradient for table in tables], matrix, sizes]
            self._changes, sums = launch_nested(_compute, batch, arguments, self._mode)
            self.sums = [None] * len(tables) if sums is None else tf.unstack(sums, len(tables))

    def done(self) -> Tensor:
        """Returns a tensor that exists only once all old rows have been read, by the model and by
        this update.
        """
        # To wait for the call that returns the new weights would be to wait only for its side
        # effects.
        return tf.identity(self._changes.selected[WEIGHTS][1])

    def write(self) -> None:
        with tf.device(self.device):
            launch_nested(_write, None, [self._handles, self._changes], self._mode)


def _with_chunks(spec: KernelSpec, rows: int) -> KernelSpec:
    """Sets the size of a chunk and how it runs, for tables with so many rows in all."""
    width = math.prod(spec.config.shape[1:])
    size = min(MOST_CHUNK_ROWS, max(1, CHUNK_WEIGHTS // width))
    if rows * width < budget.COMPILED_FROM:
        power_of_two = 1 << (rows.bit_length() - 1)
        return spec._replace(mode=spec.mode.uncompiled).in_chunks_of(min(size, power_of_two))
    mode = budget.within_budget(spec.mode, (_update_chunk, spec.config.family), spec)
    return spec._replace(mode=mode).in_chunks_of(size)


def _compute(
    batch: _Batch, handles: Handles, gradients: Sequence[Rows], matrix: Tensor, sizes: Tensor
) -> tuple[_Changes, Tensor | None]:
    """Returns what to write, and the monitor's sums."""
    spec = batch.spec
    config = spec.config
    histories = None
    if config.catch_up:
        histories = Histories(handles, {slot.name: slot for slot in batch.history}, sizes)

    # 1. List the rows of all tables, with those that catch up in turn, in the order of their
    # tables.
    listed = Listed.of([gradient.ids for gradient in gradients])
    in_batch = tf.size(listed.ids)
    if histories:
        listed = listed.followed_by(histories.swept(listed))
    order, counts = listed.order(len(gradients))
    tables = tf.gather(listed.tables, order)
    rows = Selection(tf.gather(listed.ids, order), counts)

    # 2. Gather their values.
    values = [gradient.values for gradient in gradients]
    if histories:  # the gradient of all swept rows
        values.append(tf.zeros((1, *config.shape[1:]), values[0].dtype))
    g = tf.gather(tf.concat(values, 0), tf.minimum(order, in_batch))
    old_rows = {}
    old_tables = {}
    for slot in (SlotSpec(WEIGHTS, 0.0, config.shape, True, config.dtype), *config.slots):
        if slot.per_row:
            old_rows[slot.name] = rows.read(handles[slot.name], slot)
        else:
            old_tables[slot.name] = tf.stack(
                [read(handle, slot.dtype, slot.shape) for handle in handles[slot.name]]
            )
    scales = matrix[:, Coefficients._fields.index("gradient_scale")]
    of_rows = _RowInputs(old_rows, rows.indices, g, tf.gather(scales, tables))
    of_tables = _TableInputs(old_tables, _without_scales(matrix))
    if histories:
        since = histories.since(old_rows[VISITS], tables, counts)
        of_rows = of_rows._replace(past=(since, histories.rings(tables), order >= in_batch))

    # 3. Update them.

    for_tables, for_rows = in_chunks(
        _update_chunk, spec, spec.mode, spec.chunk_rows, counts, of_tables, of_rows
    )
    changes = _Changes({name: (rows, x) for name, x in for_rows.new.items()}, dict(for_tables.new))

    # 4. Record the step in each table's history.
    if histories:
        entries = histories.after(*for_tables.extra)
        changes.selected[PRODUCTS] = (histories.changed, entries.products)
        changes.selected[SUMS] = (histories.changed, entries.sums)
        changes.whole[CLOCK] = histories.clocks + 1.0

    if not spec.monitored:
        return changes, None
    return changes, tf.math.unsorted_segment_sum(*for_rows.extra, tables, len(gradients))


def _without_scales(matrix: Tensor) -> Tensor:
    columns = [Coefficients._fields.index(name) for name in _SCALES]
    is_scale = [column in columns for column in range(matrix.shape[1])]
    return tf.where(is_scale, tf.zeros_like(matrix), matrix)


def _update_chunk(
    spec: KernelSpec, table: _TableInputs, rows: _RowInputs
) -> tuple[_Results, _Results]:
    """Does the arithmetic for a chunk of rows. This is the only part that XLA compiles."""
    config = spec.config
    c, h = coefficients.unpack(config, table.coefficients, spec.shared)
    c = c._replace(gradient_scale=by_row(tf.cast(rows.gradient_scale, rows.g.dtype), rows.g))
    values = Values(config, {**table.old, **rows.old}, (c, h), rows.ids)

    steps = []
    if config.catch_up:
        since, ring, swept = rows.past
        missed = catch_up.missed_numbers(config, since)
        in_float64 = coefficients.in_float64(config, table.coefficients, spec.shared)
        step = catch_up.this_step(config, values.slots, c, in_float64)
        w, changed = catch_up.update(
            config, values.w, rows.g, values.slots, c, h, missed, step, ring, swept
        )
        steps.append(step)
    else:
        w, changed = values.updated(rows.g)

    squares = []
    if spec.monitored:
        norms = [norm64(tf.reshape(x, [x.shape[0], -1]), [1]) for x in (w - values.w, values.w)]
        squares.append(tf.square(tf.concat(norms, 1)))

    stored, changed = values.rounded(w, changed)
    new = {**values.old, **changed}
    if stored is not None:
        new[WEIGHTS] = stored
    for_table = _Results({name: new[name] for name in table.old}, tuple(steps))
    return for_table, _Results({name: new[name] for name in rows.old}, tuple(squares))


def _write(_: None, handles: Handles, changes: _Changes) -> None:
    for name, (selection, values) in changes.selected.items():
        selection.write(handles[name], values)
    for name, values in changes.whole.items():
        for handle, value in zip(
            handles[name], tf.unstack(values, len(handles[name])), strict=True
        ):
            write(handle, value)
