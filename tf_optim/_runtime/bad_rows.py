"""Reports rows out of range from a traced step, where XLA drops an assert and a GPU would make the
host wait for it.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence

import tensorflow as tf

from tf_optim._runtime import sparse
from tf_optim._runtime.launch import read, write
from tf_optim._runtime.replicas import Replicas, all_replicas
from tf_optim._state.optimizer_state import OptimizerState
from tf_optim._state.parameter import Parameter


def record(
    state: OptimizerState,
    replicas: Replicas,
    gradients: Mapping[Parameter, Sequence[sparse.Summand]],
) -> None:
    """Notes the number of a table whose gradient has a row out of range, in each replica's own copy
    of the variable.
    """
    tables = []
    for parameter, copies in gradients.items():
        has_an_assert = tf.executing_eagerly() or state.mode(parameter.value.device).dynamic
        if isinstance(copies[0], tf.IndexedSlices) and not has_an_assert:
            tables.append(parameter)
    if not tables:
        return

    numbers = [
        state.table_numbers.setdefault(table.info.path, len(state.table_numbers) + 1)
        for table in tables
    ]
    for replica, copy in enumerate(replicas.copies(state.table_with_bad_rows())):
        with tf.device(copy.device):
            zero = tf.zeros([1], tf.int64)
            reports = [zero]  # so that a batch without ids still has a maximum
            for table, number in zip(tables, numbers, strict=True):
                is_bad = sparse.outside(gradients[table][replica].indices, table.info.shape)
                reports.append(tf.where(is_bad, tf.constant(number, tf.int64), zero))
            # All tables share one reduction. XLA would split it up again, into launches for each
            # table, if it came right after the concatenation.
            latest = tf.maximum(tf.concat(reports, 0), read(copy.handle, tf.int64, ()))
            write(copy.handle, tf.reduce_max(latest))


def check(state: OptimizerState) -> None:
    """Raises what a step would have raised, had it kept its assert."""
    if message := _take_report(state):
        raise tf.errors.InvalidArgumentError(None, None, message)


def warn(state: OptimizerState) -> None:
    if message := _take_report(state):
        warnings.warn(message, stacklevel=3)


def _take_report(state: OptimizerState) -> str | None:
    """Returns the message for a row out of range since the last call, if there was one."""
    if not state.table_numbers:
        return None
    with tf.init_scope():
        copies = all_replicas(state.strategy).copies(state.table_with_bad_rows())
        number = max(int(read(copy.handle, tf.int64, ())) for copy in copies)
        for copy in copies:
            with tf.device(copy.device):
                write(copy.handle, tf.zeros([], tf.int64))
    if not number:
        return None
    path = list(state.table_numbers)[number - 1]
    return f"A gradient of {path} listed a row out of range, which was ignored. Check the ids."
