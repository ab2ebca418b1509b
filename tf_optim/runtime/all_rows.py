"""Brings all rows of a table up to date: to finalize it, and before a step that updates every row."""

from __future__ import annotations

from collections.abc import Iterable

import tensorflow as tf

from ..rule import Tensor
from ..state.optimizer_state import OptimizerState
from ..state.parameter import Parameter
from ..update import history
from . import kernels
from .dispatch import Dispatcher
from .launch import once_if
from .replicas import Replicas


def catch_up(state: OptimizerState, replicas: Replicas, parameters: Iterable[Parameter]) -> None:
    if tables := [each for each in parameters if each.config.catch_up]:
        dispatcher = Dispatcher(state, replicas, tables)
        dispatcher.compute_coefficients()
        dispatcher.run(kernels.catch_up_all_rows, {each: dispatcher.jobs(each) for each in tables})


def catch_up_if_behind(
    state: OptimizerState, replicas: Replicas, parameters: Iterable[Parameter], condition: Tensor = True
) -> None:
    """All of them, if any is. A variable whose gradients are always dense never is."""
    if tables := [each for each in parameters if each.config.catch_up]:
        behind = [_is_behind(replicas, each, slots) for each in tables for slots in each.state.shards.values()]
        once_if(tf.reduce_any(behind) & condition, lambda: catch_up(state, replicas, tables))


def _is_behind(replicas: Replicas, parameter: Parameter, slots: dict[str, tf.Variable]) -> Tensor:
    values = {name: replicas.read(slots[name].value) for name in (history.CLOCK, history.VISITS)}
    return history.History(parameter.info.shape[0], values).has_rows_behind()
