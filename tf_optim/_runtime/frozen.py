"""What update steps do to the state of a frozen variable, and making up for the steps that restored state has missed.

A step drops a frozen variable's accumulated gradient and moves its weight average. It cannot do so while the state is
deferred, since the weights are unknown then. They have not changed meanwhile, so the same kernels can run later.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import tensorflow as tf

from tf_optim._runtime import accumulation, kernels
from tf_optim._runtime.dispatch import run_without_gradients
from tf_optim._runtime.replicas import all_replicas
from tf_optim._state.optimizer_state import OptimizerState
from tf_optim._state.parameter import Parameter
from tf_optim._update.config import StaticConfig
from tf_optim._utils.scopes import detached, scope
from tf_optim.rule import Tensor


def frozen_config(parameter: Parameter) -> StaticConfig:
    """A frozen variable's average goes on moving, but nothing may change its weights."""
    return replace(parameter.config, lookahead=False, ema_overwrite=False)


def replay_missed_steps(state: OptimizerState) -> None:
    """Call it just before the state is used: a checkpoint may restore the optimizer before the weights."""
    behind: dict[int, list[Parameter]] = {}
    for parameter in state.parameters.values():
        if parameter.state.last_step is not None:
            behind.setdefault(parameter.state.last_step, []).append(parameter)
    for last_step, parameters in behind.items():
        _replay(state, parameters, range(last_step, state.steps))


def _replay(state: OptimizerState, parameters: Sequence[Parameter], missed: range) -> None:
    """Ctrl-C lets a detached function finish, so it falls between two steps, and the next call goes on from there."""
    replicas, averaged = all_replicas(state.strategy), [each for each in parameters if each.config.average]

    @tf.function(autograph=False)
    def move_averages(steps: Tensor) -> None:
        run_without_gradients(state, replicas, kernels.update, averaged, frozen_config, steps)

    def replay(steps: int) -> None:
        with scope(state.strategy):
            if steps == missed.start and state.accumulation_steps > 1:
                accumulation.clear(state, replicas, parameters)
            if averaged:
                move_averages(tf.constant(steps, tf.int64))
        for parameter in parameters:
            parameter.state.last_step = steps + 1

    for steps in missed if averaged else missed[:1]:
        detached(replay, steps)
    for parameter in parameters:
        parameter.state.last_step = None
