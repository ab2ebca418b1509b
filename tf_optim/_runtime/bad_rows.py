"""Reports rows out of range from a traced step, where XLA drops an assert and a GPU would make the host wait for it."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence

import tensorflow as tf

from tf_optim._runtime import sparse
from tf_optim._runtime.launch import read, write
from tf_optim._runtime.replicas import Replicas, all_replicas
from tf_optim._state.optimizer_state import OptimizerState
from tf_optim._state.parameter import Parameter


def record(state: OptimizerState, replicas: Replicas, gradients: Mapping[Parameter, Sequence[sparse.Summand]]) -> None:
    """Each replica notes, in its own copy of the variable, the number of a table that had such a row."""
    tables = [each for each, copies in gradients.items() if isinstance(copies[0], tf.IndexedSlices)]
    tables = [table for table in tables if not state.mode(table.value.device).dynamic]  # the others have an assert
    if not tables or tf.executing_eagerly():
        return
    numbers = [state.table_numbers.setdefault(each.info.path, len(state.table_numbers) + 1) for each in tables]
    for replica, copy in enumerate(replicas.copies(state.table_with_bad_rows())):
        with tf.device(copy.device):
            bad = [tf.reduce_any(sparse.outside(gradients[x][replica].indices, x.info.shape)) for x in tables]
            latest = tf.reduce_max(tf.cast(tf.stack(bad), tf.int64) * tf.constant(numbers, tf.int64))
            write(copy.handle, tf.maximum(read(copy.handle, tf.int64, ()), latest))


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
