"""What update steps do to the state of a frozen variable, and making up for the steps that restored
state has missed.

A step drops a frozen variable's accumulated gradient and moves its weight average. It cannot do so
while the state is deferred, since the weights are unknown then. They have not changed meanwhile, so
the same kernels can run later.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import tensorflow as tf

from tf_optim._runtime import accumulation, all_rows, kernels
from tf_optim._runtime.dispatch import run_without_gradients
from tf_optim._runtime.replicas import all_replicas
from tf_optim._state.optimizer_state import OptimizerState
from tf_optim._state.parameter import Parameter
from tf_optim._update.config import StaticConfig
from tf_optim._utils.scopes import detached, scope
from tf_optim.rule import Tensor


def frozen_config(parameter: Parameter) -> StaticConfig:
    """Returns the config under which a frozen variable's average moves, and its weights do not."""
    return replace(parameter.config, lookahead=False, ema_overwrite=False)


def replay_missed_steps(state: OptimizerState) -> None:
    """Brings restored state up to the present step.

    Call it just before the state is used: a checkpoint may restore the optimizer before the
    weights.
    """
    behind: dict[int, list[Parameter]] = {}
    for parameter in state.parameters.values():
        if parameter.state.last_step is not None:
            behind.setdefault(parameter.state.last_step, []).append(parameter)
    for last_step, parameters in behind.items():
        _replay(state, parameters, range(last_step, state.steps))


# Ctrl-C lets a detached function finish, so this bounds how long it has to wait.
_STEPS_AT_A_TIME = 1000


def _replay(state: OptimizerState, parameters: Sequence[Parameter], missed: range) -> None:
    """Does to the parameters' state what the `missed` update steps would have done.

    It runs the steps' own kernel instead of a closed form, so a resumed run matches to the last
    bit.
    """
    replicas = all_replicas(state.strategy)
    averaged = [parameter for parameter in parameters if parameter.config.average]

    @tf.function(autograph=False)
    def move_averages(steps: Tensor) -> None:
        run_without_gradients(state, replicas, kernels.update, averaged, frozen_config, steps)

    def replay(part: range) -> None:
        with scope(state.strategy):
            if part.start == missed.start and state.accumulation_steps > 1:
                accumulation.clear(state, replicas, parameters)
            if part.start == missed.start:
                all_rows.catch_up(state, replicas, averaged)
            for steps in part:
                if averaged:
                    move_averages(tf.constant(steps, tf.int64))
                for parameter in parameters:  # after an interrupt, the next call goes on from here
                    parameter.state.last_step = steps + 1

    if not averaged:  # the first step has cleared the accumulators, and the others do nothing
        missed = missed[:1]

    for start in range(0, len(missed), _STEPS_AT_A_TIME):
        detached(replay, missed[start : start + _STEPS_AT_A_TIME])
    for parameter in parameters:
        parameter.state.last_step = None
