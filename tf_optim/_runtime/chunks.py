"""Loops that take a fixed number of rows at a time.

`for_each_chunk` is inside a kernel, and bounds its temporary memory. `in_chunks` is around a
kernel, and lets one compiled program serve any number of rows.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

from tf_optim._runtime import sparse
from tf_optim._runtime.launch import Body, Nest, traced
from tf_optim._utils.mode import Mode
from tf_optim.rule import Tensor

_map = tf.nest.map_structure


def in_chunks(
    body: Body,
    static: Hashable,
    mode: Mode,
    size: int,
    counts: Tensor,
    of_tables: Any,
    of_rows: Any,
) -> tuple[Any, Any]:
    """Returns the results of `body`, stacked for the tables and joined for the rows.

    Neighbouring tables whose values are equal, as they usually are, form a run that shares its
    chunks. So a rule still sees each setting as one number.

    Args:
        body: `(static, one table's values, a chunk of rows) -> (results for the table, results for
            the rows)`.
        size: The rows in a chunk.
        counts: The rows of each table.
        of_tables: A structure of tensors with an entry for each table.
        of_rows: A structure of tensors with the rows of all tables, one table after the other.
    """
    by_table = tf.nest.flatten(of_tables)
    by_row = tf.nest.flatten(of_rows)
    signature = [(x.dtype, tuple(x.shape[1:])) for x in by_table]
    signature += [(x.dtype, (size, *x.shape[1:])) for x in by_row]
    kernel = traced(Nest.of(body, [of_tables, of_rows]), static, tuple(signature), mode)

    starts_run = _differs_from_previous(by_table)
    runs = tf.cumsum(tf.cast(starts_run, tf.int32)) - 1
    stops = tf.cumsum(tf.math.segment_sum(counts, runs))
    first_tables = tf.where(starts_run)[:, 0]
    by_run = [tf.gather(x, first_tables) for x in by_table]

    def turn(
        chunk: Tensor, run: Tensor, start: Tensor, for_runs: Any, for_chunks: Any
    ) -> tuple[Any, ...]:
        stop = tf.gather(stops, run)
        count = tf.minimum(size, stop - start)
        rows = [_padded(x, start, count, size) for x in by_row]
        for_table, for_rows = kernel(*(tf.gather(x, run) for x in by_run), *rows)
        for_runs = _map(lambda array, x: array.write(run, x), for_runs, for_table)
        for_chunks = _map(lambda array, x: array.write(chunk, x[:count]), for_chunks, for_rows)
        start += count
        return chunk + 1, run + tf.cast(start >= stop, tf.int32), start, for_runs, for_chunks

    for_table, for_rows = kernel.structured_outputs
    for_runs = _map(lambda x: _growing(x.dtype, x.shape), for_table)
    for_chunks = _map(lambda x: _growing(x.dtype, [None, *x.shape[1:]]), for_rows)
    # A run without rows takes a turn too, for its table's results.
    first = (0, 0, 0, for_runs, for_chunks)
    *_, for_runs, for_chunks = tf.while_loop(
        lambda _, run, *rest: run < tf.size(stops), turn, first
    )
    return _map(lambda array: tf.gather(array.stack(), runs), for_runs), _map(
        lambda array: array.concat(), for_chunks
    )


def for_each_chunk(
    rows: int | Tensor,
    size: int,
    mode: Mode,
    body: Callable[[Tensor, Tensor], list[Tensor]],
    initial: Sequence[Tensor] = (),
) -> list[Tensor]:
    """Calls `body(ids, is_last)` for the rows of a table, `size` at a time, and returns its last
    results.

    `initial` has values of the types that it returns.
    """

    def turn(start: Tensor, _: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        stop = start + size
        if mode.runs_as == "xla":  # which needs one shape, so the last chunk is padded
            ids = sparse.within(start + tf.range(size, dtype=tf.int64), 0, rows)
        else:
            ids = tf.range(start, tf.minimum(stop, rows))
        return stop, body(ids, stop >= rows)

    first = (tf.zeros((), tf.int64), list(initial))
    _, results = tf.while_loop(lambda start, _: start < rows, turn, first)
    return list(results)


def _differs_from_previous(by_table: list[Tensor]) -> Tensor:
    """Returns for each table whether any of its values differs from the table's before it."""
    keys = tf.concat(
        [tf.reshape(tf.cast(x, tf.float64), [tf.shape(x)[0], -1]) for x in by_table], 1
    )
    return tf.concat([[True], tf.reduce_any(tf.not_equal(keys[1:], keys[:-1]), 1)], 0)


def _padded(x: Tensor, start: Tensor, count: Tensor, size: int) -> Tensor:
    """Returns `count` rows of `x` as a chunk of `size` rows.

    A whole chunk shares the memory of `x`. The padding is ones, by which a function may divide.
    """
    paddings = [[0, size - count]] + [[0, 0]] * (x.shape.rank - 1)
    chunk = tf.raw_ops.PadV2(
        input=x[start : start + count], paddings=paddings, constant_values=tf.ones((), x.dtype)
    )
    chunk.set_shape((size, *x.shape[1:]))
    return chunk


def _growing(dtype: tf.DType, shape: Any) -> tf.TensorArray:
    return tf.TensorArray(dtype, 0, dynamic_size=True, infer_shape=False, element_shape=shape)
