"""Brings all rows of a table up to date: to finalize it, and before a step that updates
every row.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

import tensorflow as tf

from tf_optim._runtime import kernels
from tf_optim._runtime.dispatch import run_without_gradients
from tf_optim._runtime.launch import run_on_tables_if
from tf_optim._runtime.replicas import Replicas
from tf_optim._state.optimizer_state import OptimizerState
from tf_optim._state.parameter import Parameter
from tf_optim._update import history
from tf_optim.rule import Tensor


def tables_in(parameters: Iterable[Parameter]) -> list[Parameter]:
    """Returns the parameters whose rows can fall behind."""
    return [parameter for parameter in dict.fromkeys(parameters) if parameter.config.catch_up]


def idle_averages(state: OptimizerState, stepped: Collection[Parameter]) -> list[Parameter]:
    """Returns the tables that have no gradient in a step, but whose average moves in all rows."""
    tables = tables_in(state.parameters.values())
    return [table for table in tables if table.config.average and table not in stepped]


def catch_up(
    state: OptimizerState, replicas: Replicas, parameters: Iterable[Parameter], when: Tensor = True
) -> None:
    """Brings the tables among `parameters` up to date, if `when` holds and any row is behind.

    A variable whose gradients are always dense is never behind.
    """
    tables = tables_in(parameters)
    if not tables:
        return
    behind = [
        _is_behind(replicas, table, slots)
        for table in tables
        for slots in table.state.shards.values()
    ]
    any_behind = tf.reduce_any(tf.stack([False, *behind]))
    if replicas.spans_workers and any(table.sharded for table in tables):
        # All must take the same branch.
        any_behind = ~replicas.everywhere([~any_behind] * len(replicas.local))
    catch_up_if(any_behind & when, state, replicas, tables)


def catch_up_if(
    condition: Tensor, state: OptimizerState, replicas: Replicas, parameters: Iterable[Parameter]
) -> None:
    """Does what `catch_up` does, without the pass over the rows that tells whether any
    is behind.
    """
    if tables := tables_in(parameters):
        run_on_tables_if(
            condition,
            lambda: run_without_gradients(state, replicas, kernels.catch_up_all_rows, tables),
        )


def _is_behind(replicas: Replicas, parameter: Parameter, slots: dict[str, tf.Variable]) -> Tensor:
    values = {name: replicas.read(slots[name].value) for name in (history.CLOCK, history.VISITS)}
    return history.History(parameter.info.shape[0], values).has_rows_behind()
