"""Brings all rows of a table up to date: to finalize it, and before a step that updates every row."""

from __future__ import annotations

from collections.abc import Iterable

import tensorflow as tf

from tf_optim._runtime import kernels
from tf_optim._runtime.dispatch import run_without_gradients
from tf_optim._runtime.launch import once_if
from tf_optim._runtime.replicas import Replicas
from tf_optim._state.optimizer_state import OptimizerState
from tf_optim._state.parameter import Parameter
from tf_optim._update import history
from tf_optim.rule import Tensor


def tables_in(parameters: Iterable[Parameter]) -> list[Parameter]:
    """Those whose rows can fall behind."""
    return [each for each in dict.fromkeys(parameters) if each.config.catch_up]


def catch_up(state: OptimizerState, replicas: Replicas, parameters: Iterable[Parameter], when: Tensor = True) -> None:
    """All tables among `parameters`, if any is behind. A variable whose gradients are always dense never is."""
    if tables := tables_in(parameters):
        behind = [_is_behind(replicas, each, slots) for each in tables for slots in each.state.shards.values()]
        any_behind = tf.reduce_any(tf.stack([False, *behind]))
        if replicas.spans_workers and any(each.sharded for each in tables):
            any_behind = ~replicas.everywhere([~any_behind] * len(replicas.local))
        catch_up_if(any_behind & when, state, replicas, tables)


def catch_up_if(condition: Tensor, state: OptimizerState, replicas: Replicas, parameters: Iterable[Parameter]) -> None:
    """Without the pass over the rows that tells whether any is behind."""
    if tables := tables_in(parameters):
        once_if(condition, lambda: run_without_gradients(state, replicas, kernels.catch_up_all_rows, tables))


def _is_behind(replicas: Replicas, parameter: Parameter, slots: dict[str, tf.Variable]) -> Tensor:
    values = {name: replicas.read(slots[name].value) for name in (history.CLOCK, history.VISITS)}
    return history.History(parameter.info.shape[0], values).has_rows_behind()
