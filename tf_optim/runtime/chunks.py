"""Runs a function on any number of rows with one compiled program, a fixed number of rows at a time."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import tensorflow as tf

from ..mode import Mode
from ..rule import State, Tensor
from .launch import traced

# `(static, one table's values, a chunk of rows) -> (results for the table, results for the rows)`
RowFunction: TypeAlias = Callable[[Any, State, State], tuple[State, State]]


def in_chunks(
    function: RowFunction, static: Hashable, mode: Mode, size: int, counts: Tensor, by_table: State, by_row: State
) -> tuple[State, State]:
    """Returns the results of `function`, stacked for the tables and joined for the rows.

    Neighbouring tables whose values are equal, as they usually are, form a run that shares its
    chunks. So a rule still sees each setting as one number.

    Args:
        size: the rows in a chunk.
        counts: the rows of each table.
        by_table: tensors with an entry for each table.
        by_row: tensors with the rows of all tables, one table after the other.
    """
    signature = [(x.dtype, tuple(x.shape[1:])) for x in by_table.values()]
    signature += [(x.dtype, (size, *x.shape[1:])) for x in by_row.values()]
    kernel = traced(_rows, (function, static, tuple(by_table), tuple(by_row)), tuple(signature), mode)

    starts_run = _differs_from_previous(by_table)
    first_tables = tf.where(starts_run)[:, 0]
    runs = tf.cumsum(tf.cast(starts_run, tf.int32)) - 1
    stops = tf.cumsum(tf.math.segment_sum(counts, runs))
    by_run = [tf.gather(x, first_tables) for x in by_table.values()]

    def turn(chunk: Tensor, run: Tensor, start: Tensor, of_runs: State, of_chunks: State) -> tuple[Any, ...]:
        last = tf.gather(stops, run)
        count = tf.minimum(size, last - start)
        rows = [_padded(x, start, count, size) for x in by_row.values()]
        for_table, for_rows = kernel(*(tf.gather(x, run) for x in by_run), *rows)
        of_runs = {name: of_runs[name].write(run, x) for name, x in for_table.items()}
        of_chunks = {name: of_chunks[name].write(chunk, x[:count]) for name, x in for_rows.items()}
        start += count
        return chunk + 1, run + tf.cast(start >= last, tf.int32), start, of_runs, of_chunks

    for_table, for_rows = kernel.structured_outputs
    of_runs = {name: _growing(x.dtype, x.shape) for name, x in for_table.items()}
    of_chunks = {name: _growing(x.dtype, [None, *x.shape[1:]]) for name, x in for_rows.items()}
    # A run without rows takes a turn too, for its table's results.
    first = (0, 0, 0, of_runs, of_chunks)
    *_, of_runs, of_chunks = tf.while_loop(lambda _, run, *rest: run < tf.size(stops), turn, first)
    return (
        {name: tf.gather(x.stack(), runs) for name, x in of_runs.items()},
        {name: x.concat() for name, x in of_chunks.items()},
    )


def _rows(static: tuple[RowFunction, Hashable, tuple[str, ...], tuple[str, ...]], *tensors: Tensor) -> Any:
    function, inner, table_names, row_names = static
    rest = iter(tensors)
    return function(inner, {name: next(rest) for name in table_names}, {name: next(rest) for name in row_names})


def _differs_from_previous(by_table: State) -> Tensor:
    keys = tf.concat([tf.reshape(tf.cast(x, tf.float64), [x.shape[0], -1]) for x in by_table.values()], 1)
    return tf.concat([[True], tf.reduce_any(tf.not_equal(keys[1:], keys[:-1]), 1)], 0)


def _padded(x: Tensor, start: Tensor, count: Tensor, size: int) -> Tensor:
    """A whole chunk shares the memory of `x`. The padding is ones, by which a function may divide."""
    paddings = [[0, size - count]] + [[0, 0]] * (x.shape.rank - 1)
    chunk = tf.raw_ops.PadV2(input=x[start : start + count], paddings=paddings, constant_values=tf.ones((), x.dtype))
    chunk.set_shape((size, *x.shape[1:]))
    return chunk


def _growing(dtype: tf.DType, shape: Any) -> tf.TensorArray:
    return tf.TensorArray(dtype, 0, dynamic_size=True, infer_shape=False, element_shape=shape)
