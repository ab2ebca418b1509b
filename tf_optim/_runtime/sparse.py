"""Sparse gradients: merging repeated rows, and reading and writing rows at a cost that ignores the
table.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from tf_optim._runtime.budget import within_budget
from tf_optim._runtime.launch import launch, read, write
from tf_optim._update.stages import by_row
from tf_optim._utils.mode import Mode
from tf_optim.rule import Shape, Tensor

FEWEST_ROWS = 16
COMPILED_SUM_FROM = 1 << 20  # values in a gradient
NO_ROW = -1
_INTEGERS = {dtype.size: dtype for dtype in (tf.int8, tf.int16, tf.int32, tf.int64)}


class Rows(NamedTuple):
    """A sparse gradient without repeats. Padding has the id `NO_ROW` and zero values."""

    ids: Tensor
    values: Tensor


class Masked(NamedTuple):
    """A sparse gradient in dense form; `listed` is positive for each row that it lists."""

    listed: Tensor
    values: Tensor


Summand: TypeAlias = Tensor | tf.IndexedSlices  # the forms that replicas can sum
Gradient: TypeAlias = Summand | Rows | Masked


def map_values(
    function: Callable[[Tensor], Tensor], gradient: Tensor | tf.IndexedSlices
) -> Tensor | tf.IndexedSlices:
    """Applies an elementwise function to a dense gradient, or to the rows of a sparse one."""
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(function(gradient.values), gradient.indices, gradient.dense_shape)
    return function(tf.convert_to_tensor(gradient))


def values_of(gradient: Gradient) -> Tensor:
    return gradient.values if isinstance(gradient, Rows | Masked) else gradient


def outside(ids: Tensor, shape: Shape) -> Tensor:
    """Returns for each id, whether a variable of that shape lacks the row."""
    ids = ids if shape[0] <= ids.dtype.max else tf.cast(ids, tf.int64)
    return (ids < 0) | (ids >= shape[0])


def in_one_type(ids: Sequence[Tensor]) -> list[Tensor]:
    """Casts the ids of several tables to the widest of their types."""
    widest = max((x.dtype for x in ids), key=lambda dtype: dtype.size)
    return [tf.cast(x, widest) for x in ids]


def assert_in_range(
    ids: Sequence[Tensor], rows: Sequence[int], names: Sequence[str]
) -> tf.Operation | None:
    """Fails on a row that one of the variables lacks.

    XLA drops asserts, so this runs outside the kernels.
    """
    ids = in_one_type(ids)
    axis = tf.constant(0)
    lowest = tf.cast(tf.stack([tf.raw_ops.Min(input=x, axis=axis) for x in ids]), tf.int64)
    highest = tf.cast(tf.stack([tf.raw_ops.Max(input=x, axis=axis) for x in ids]), tf.int64)
    is_bad = (lowest < 0) | (highest >= tf.constant(rows, tf.int64))

    first = tf.argmax(tf.cast(is_bad, tf.int32))
    messages = [
        f"The gradient of {name} lists a row out of range [0, {n}):"
        for name, n in zip(names, rows, strict=True)
    ]
    data = [tf.gather(messages, first), tf.gather(tf.where(lowest < 0, lowest, highest), first)]
    if tf.executing_eagerly():
        return tf.debugging.Assert(~tf.reduce_any(is_bad), data)
    return tf.raw_ops.Assert(condition=~tf.reduce_any(is_bad), data=data)  # spares a branch


def padded_size(count: int | Tensor) -> int | Tensor:
    """Returns the next power of two, so that batches of any size compile a logarithmic number of
    kernels.
    """
    if isinstance(count, int):
        return max(FEWEST_ROWS, 1 << (count - 1).bit_length())
    # A sum of terms that never fall as `count` grows, so that XLA can bound it when it can only
    # bound `count`.
    sizes = tf.constant([FEWEST_ROWS << i for i in range(26)])
    return FEWEST_ROWS + tf.reduce_sum(tf.minimum(tf.maximum(count - sizes, 0), 1) * sizes)


def length(x: Tensor) -> int | Tensor:
    """Returns the size of the first axis, as a Python integer if it is known."""
    return tf.shape(x)[0] if x.shape[0] is None else x.shape[0]


def append_rows(values: Tensor, count: int | Tensor) -> Tensor:
    """Returns `values` with so many rows of zeros at the end."""
    other_axes = [[0, 0]] * (values.shape.rank - 1)
    return tf.pad(values, [[0, count], *other_axes])


def may_scatter(mode: Mode, parts: int | None = None) -> bool:
    """Returns whether a scatter may sum repeated rows, which a GPU does in no fixed order.

    `parts` is as for `merge`.
    """
    return mode.cpu or not (mode.deterministic or parts)


class _Merge(NamedTuple):
    """The static argument of `_merge`."""

    rows: int
    dtype: tf.DType
    mode: Mode
    parts: int | None  # as for `merge`


def _merge(static: _Merge, ids: Tensor, values: Tensor) -> Rows:
    """Sums repeated rows under XLA, where the result must have the size of the input."""
    id_type = tf.int32
    if static.rows > tf.int32.max:
        id_type = tf.int64
        ids = tf.cast(ids, tf.int64)
    ids = tf.cast(tf.where((ids >= 0) & (ids < static.rows), ids, NO_ROW), id_type)

    # `tf.unique` would be simpler, but its result has no static size.
    ordered, order = tf.math.top_k(ids, tf.shape(ids)[0])
    values = tf.cast(values, static.dtype)
    if may_scatter(static.mode, static.parts):
        unique, summed = _sum_by_scatter(ordered, order, values)
    else:
        unique, summed = _sum_by_scan(ordered, order, values, static.parts)
    unique.set_shape(ids.shape)
    summed.set_shape(values.shape)
    return Rows(unique, summed)


def _sum_by_scatter(ordered: Tensor, order: Tensor, values: Tensor) -> Rows:
    """Sums repeated rows in one pass, on a GPU in no fixed order. The padding comes last."""
    count = tf.shape(ordered)[0]
    fresh = tf.concat([[False], tf.not_equal(ordered[1:], ordered[:-1])], 0)
    segments = tf.where(ordered >= 0, tf.cumsum(tf.cast(fresh, tf.int32)), NO_ROW)
    unique = tf.maximum(tf.math.unsorted_segment_max(ordered, segments, count), NO_ROW)
    places = tf.tensor_scatter_nd_update(segments, order[:, None], segments)
    return Rows(unique, tf.math.unsorted_segment_sum(values, places, count))


def _sum_by_scan(ordered: Tensor, order: Tensor, values: Tensor, most_repeats: int | None) -> Rows:
    """Sums repeated rows in a fixed order, in as many passes as the logarithm of the repeats.

    Each row adds the sum that lies 1, 2, 4, … places before it, if that has its id.
    """
    count = tf.shape(ordered)[0]
    places = tf.range(count)

    def turn(distance: int | Tensor, sums: Tensor) -> tuple[int | Tensor, Tensor]:
        earlier = places - distance
        same = (earlier >= 0) & tf.equal(take(ordered, earlier), ordered)
        sums = tf.where(by_row(same, sums), sums + take(sums, earlier), sums)
        return 2 * distance, tf.ensure_shape(sums, values.shape)

    sums = tf.ensure_shape(tf.gather(values, order), values.shape)
    if most_repeats is None:
        _, sums = tf.while_loop(lambda distance, _: distance < count, turn, (1, sums))
    else:
        distance = 1
        while distance < most_repeats:
            distance, sums = turn(distance, sums)

    last = tf.concat([tf.not_equal(ordered[1:], ordered[:-1]), [True]], 0) & (ordered >= 0)
    return Rows(
        tf.where(last, ordered, NO_ROW), tf.where(by_row(last, sums), sums, tf.zeros_like(sums))
    )


def merge(
    gradient: tf.IndexedSlices, shape: Shape, dtype: tf.DType, mode: Mode, parts: int | None = None
) -> Rows:
    """Sums repeated rows in `dtype`.

    Under XLA, which drops the check for them, it drops rows out of range.

    Args:
        parts: If the gradient joins so many that each have no repeats, their number. The order of
            the sums is then fixed on any device.
    """
    ids = gradient.indices
    values = gradient.values
    if mode.dynamic:
        unique, places = tf.raw_ops.Unique(x=ids)
        summed = tf.math.unsorted_segment_sum(tf.cast(values, dtype), places, tf.size(unique))
        summed.set_shape((None, *shape[1:]))  # a sum over replicas loses it
        return Rows(unique, summed)
    count = length(ids)
    size = padded_size(count)
    if not isinstance(size, int) or size != count:
        places = tf.minimum(tf.range(size), count)
        ids = tf.gather(tf.concat([ids, [NO_ROW]], 0), places)
        values = tf.gather(append_rows(values, 1), places)
    return Rows(*launch(_merge, _Merge(shape[0], dtype, mode, parts), [ids, values], mode))


def without_repeats(
    gradient: tf.IndexedSlices, shape: Shape, dtype: tf.DType, mode: Mode
) -> tf.IndexedSlices:
    """Returns a gradient of the same length in `dtype`, in which repeats have become padding.

    It is for a mode that sums by a scatter, which puts the padding last.
    """
    ids, values = merge(gradient, shape, dtype, mode)
    count = length(gradient.indices)
    ids = tf.cast(ids[:count], gradient.indices.dtype)
    return tf.IndexedSlices(values[:count], ids, gradient.dense_shape)


def _summed(rows: int, ids: Tensor, values: Tensor) -> Tensor:
    return tf.math.unsorted_segment_sum(values, ids, rows)


def dense(
    gradient: tf.IndexedSlices, shape: Shape, dtype: tf.DType, mode: Mode, most_ids: int
) -> Tensor:
    """Sums the rows into a dense gradient. A GPU does that in no fixed order.

    XLA is five times as fast at it, which repays a program if there are many. A batch with fewer
    ids than the `most_ids` so far is padded, so that it needs no other.
    """
    ids = gradient.indices
    values = tf.cast(gradient.values, dtype)
    if mode.dynamic and most_ids * math.prod(shape[1:]) >= COMPILED_SUM_FROM:
        mode = within_budget(mode, (_summed, dtype), (shape, most_ids))
        if mode.runs_as == "xla":
            count = tf.size(ids)
            missing = tf.where(count <= most_ids, most_ids, padded_size(count)) - count
            ids = tf.pad(ids, [[0, missing]], constant_values=NO_ROW)
            values = append_rows(values, missing)
            total = launch(_summed, shape[0], [ids, values], mode, any_length=True)
            return tf.ensure_shape(total, shape)
    return tf.ensure_shape(_summed(shape[0], ids, values), shape)


def within(ids: Tensor, start: int, stop: int) -> Tensor:
    """Returns `ids` counted from `start`, with `NO_ROW` for those outside `[start, stop)`."""
    return tf.where((ids >= start) & (ids < stop), ids - start, NO_ROW)


def with_range(gradient: Rows, extra: Tensor, rows: int) -> tuple[Rows, Tensor]:
    """Returns `gradient` with zeros for those of the consecutive ids `extra` that it lacks, and a
    mask of the added places.
    """
    ids, values = gradient
    count = extra.shape[0]
    offsets = tf.cast(ids, tf.int64) - extra[0]
    offsets = tf.where((ids >= 0) & (offsets >= 0) & (offsets < count), offsets, NO_ROW)
    listed = tf.math.unsorted_segment_sum(tf.ones_like(offsets), offsets, count) > 0
    extra = tf.cast(tf.where(listed | (extra >= rows), tf.cast(NO_ROW, tf.int64), extra), ids.dtype)
    longer = Rows(tf.concat([ids, extra], 0), append_rows(values, count))
    return longer, tf.concat([tf.zeros_like(ids, tf.bool), tf.ones([count], tf.bool)], 0)


def take(table: Tensor, ids: Tensor) -> Tensor:
    """Returns the rows `ids` of `table`; padding gets row 0."""
    return tf.gather(table, tf.maximum(ids, 0))


def put(table: Tensor, ids: Tensor, values: Tensor, mode: Mode) -> Tensor:
    """Returns `table` with the rows `ids` replaced.

    XLA does it in place and skips the padding by itself.
    """
    if mode.runs_as != "xla":
        values = tf.boolean_mask(values, ids >= 0)
        ids = tf.boolean_mask(ids, ids >= 0)
    elif mode.deterministic:
        # XLA would make a loop over rows of any scatter but those whose order cannot matter.
        # A minimum and then a maximum replace any integer, but a NaN only if it is read as one.
        integers = _INTEGERS[table.dtype.size]
        bits = tf.bitcast(values, integers)
        lowered = tf.tensor_scatter_nd_min(tf.bitcast(table, integers), ids[:, None], bits)
        return tf.bitcast(tf.tensor_scatter_nd_max(lowered, ids[:, None], bits), table.dtype)
    return tf.tensor_scatter_nd_update(table, ids[:, None], values)


def read_rows(handle: Tensor, dtype: tf.DType, shape: Shape, ids: Tensor, mode: Mode) -> Tensor:
    """Returns the rows `ids` of a variable; padding gets row 0."""
    if mode.runs_as == "xla" or not mode.dynamic:
        return take(read(handle, dtype, shape), ids)
    rows = gather_rows(handle, dtype, tf.maximum(ids, 0))
    rows.set_shape((*ids.shape, *shape[1:]))
    return rows


def write_rows(handle: Tensor, shape: Shape, ids: Tensor, values: Tensor, mode: Mode) -> None:
    """Replaces the rows `ids` of a variable in place, and skips the padding."""
    if mode.runs_as == "xla" or not mode.dynamic:
        write(handle, put(read(handle, values.dtype, shape), ids, values, mode))
        return
    kept = tf.where(ids >= 0)[:, 0]
    scatter_rows(handle, tf.gather(ids, kept), tf.gather(values, kept))


def gather_rows(handle: Tensor, dtype: tf.DType, ids: Tensor) -> Tensor:
    """Reads rows without XLA. There must be no padding.

    TensorFlow's own gather from a variable would copy the table if the model's lookup were still
    reading it.
    """
    tf.raw_ops.DisableCopyOnRead(resource=handle)
    return tf.raw_ops.GatherV2(params=read(handle, dtype, None), indices=ids, axis=0)


def scatter_rows(handle: Tensor, ids: Tensor, values: Tensor) -> None:
    """Writes rows in place without XLA. There must be no padding."""
    tf.raw_ops.ResourceScatterUpdate(resource=handle, indices=ids, updates=values)
    # The scatter has switched the variable to copy-on-read, in which every `Embedding` lookup
    # copies the table.
    tf.raw_ops.DisableCopyOnRead(resource=handle)


def _scatter(static: tuple[Shape, Mode], ids: Tensor, values: Tensor) -> Masked:
    shape, mode = static
    listed = put(tf.zeros(shape[:1]), ids, tf.ones_like(ids, tf.float32), mode)
    return Masked(listed, put(tf.zeros(shape, values.dtype), ids, values, mode))


def masked(gradient: Rows, shape: Shape, mode: Mode) -> Masked:
    """Returns a sparse gradient in dense form, with the mask of its rows."""
    if mode.dynamic:
        listed = tf.math.unsorted_segment_sum(
            tf.ones_like(gradient.ids, tf.float32), gradient.ids, shape[0]
        )
        return Masked(listed, tf.math.unsorted_segment_sum(gradient.values, gradient.ids, shape[0]))
    return Masked(*launch(_scatter, (shape, mode), gradient, mode))
