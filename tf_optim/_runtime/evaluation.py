"""Puts the weights to serve into the model, for good or for a while.

These run between steps, eagerly.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
import tensorflow as tf

from tf_optim._runtime import all_rows, kernels, replacement
from tf_optim._runtime.dispatch import run_without_gradients
from tf_optim._runtime.frozen import replay_missed_steps
from tf_optim._runtime.launch import Body
from tf_optim._runtime.replicas import all_replicas
from tf_optim._state.optimizer_state import OptimizerState
from tf_optim._state.parameter import Parameter
from tf_optim._state.parameter_state import WEIGHTS, WeightBackup
from tf_optim._structure.identity import checksum
from tf_optim._update import averaging
from tf_optim._utils import devices
from tf_optim._utils.scopes import scope, uninterrupted

LARGEST_EDIT = 0.5  # of a variable's elements: if more have changed, it counts as replaced
NO_AVERAGE = "This optimizer keeps no average: give it `use_ema=True` or `swa_start`."


def keeps_average(state: OptimizerState) -> bool:
    return averaging.is_on(state.settings) or any(
        algorithm.rule.evaluate for algorithm in state.algorithms
    )


def serves_average(state: OptimizerState) -> bool:
    """Returns whether the weights to serve are an average, without being asked for.

    `use_ema` is left to Keras's ways.
    """
    settings = state.settings
    return (
        keeps_average(state) and not settings["use_ema"] and not settings["keep_training_weights"]
    )


def serve(
    state: OptimizerState, parameters: Sequence[Parameter], with_average: bool, final: bool
) -> None:
    """Gives the model the weights to serve, in a way that `resume` can undo."""
    steps = state.steps
    unserved = [parameter for parameter in parameters if not parameter.valid_backup(steps)]
    # Since the last call, a callback or another optimizer may have changed the weights.
    for parameter in unserved:
        _end_backup(state, parameter, keeps_edits=with_average)
    replacement.restart_replaced(state, unserved, with_average)
    catch_up(state, unserved)
    replacement.mark(state, unserved, with_average, final)
    state.needs_resume = True
    if with_average:
        swap_in(state, [parameter for parameter in unserved if parameter.trainable])


def finalize(state: OptimizerState, parameters: Sequence[Parameter]) -> None:
    """Brings all rows up to date, and leaves the averaged weights in the model."""
    # `fit` leaves these out.
    frozen = [parameter for parameter in state.parameters.values() if not parameter.trainable]
    catch_up(state, [*parameters, *frozen])
    if state.settings["keep_training_weights"]:
        return
    # Weights that differ from their mark are being served already, or are the user's choice.
    steps = state.steps
    averaged = [
        parameter
        for parameter in _averaged(state, parameters)
        if not replacement.differs_from_mark(parameter, steps)
    ]

    def write() -> None:
        state.needs_resume = True
        _run(state, averaged, kernels.evaluate)
        for parameter in averaged:
            parameter.state.backup = None
            parameter.state.mark = None

    if averaged:
        uninterrupted(write)


def is_swapped(state: OptimizerState, parameters: Sequence[Parameter] | None = None) -> bool:
    """Returns whether the model holds averaged weights from `swap_in`."""
    steps = state.steps
    chosen = _unfrozen(state) if parameters is None else parameters
    return any(parameter.valid_backup(steps) for parameter in _averaged(state, chosen))


def swap_in(state: OptimizerState, parameters: Sequence[Parameter] | None = None) -> bool:
    """Puts the averaged weights in the model and keeps the training ones.

    False if that is done already.
    """
    replay_missed_steps(state)
    if is_swapped(state, parameters):
        return False
    averaged = _averaged(state, _unfrozen(state) if parameters is None else parameters)
    catch_up(state, averaged)
    steps = state.steps

    def write() -> None:
        state.needs_resume = True
        backups = {parameter: _backup(parameter, steps) for parameter in averaged}
        for parameter, backup in backups.items():
            parameter.state.backup = backup
        _run(state, averaged, kernels.evaluate)
        for parameter, backup in backups.items():
            parameter.state.backup = backup._replace(checksum=checksum(parameter.value))

    try:
        uninterrupted(write)
    except BaseException:
        swap_out(state, [parameter for parameter in averaged if parameter.valid_backup(steps)])
        raise
    return True


def _backup(parameter: Parameter, steps: int) -> WeightBackup:
    values = {
        name: parameter.state.read(name).numpy()
        for name in parameter.backup_specs
        if name != WEIGHTS
    }
    with tf.device(devices.HOST):
        # On a CPU, this takes over the variable's memory instead of copying it.
        values[WEIGHTS] = tf.identity(parameter.value)
    return WeightBackup(values, steps)


def swap_out(state: OptimizerState, parameters: Iterable[Parameter] | None = None) -> None:
    """Brings back the weights that `swap_in` has kept, bit for bit, unless training has gone on
    since.
    """
    chosen = state.parameters.values() if parameters is None else parameters
    backups = {parameter: parameter.state.backup for parameter in chosen if parameter.state.backup}

    def write() -> None:
        steps = state.steps
        for parameter, backup in backups.items():
            if backup.step == steps:
                # It stays valid until all is written.
                parameter.state.backup = WeightBackup(backup.values, steps)
                parameter.value.assign(tf.cast(backup.values[WEIGHTS], parameter.value.dtype))
                for name in backup.values.keys() - {WEIGHTS}:
                    parameter.state.write(name, backup.values[name])
            parameter.state.backup = None

    if backups:
        uninterrupted(write)


def resume(state: OptimizerState, parameters: Sequence[Parameter], with_average: bool) -> None:
    """Makes the model hold its training weights, also after `finalize` where the rule can rebuild
    them.

    Weights that were frozen or replaced since `swap_in` are the user's choice, and stay. Without
    `with_average`, so do averaged ones: in Keras, training goes on from the average of `use_ema`.
    """
    replay_missed_steps(state)
    steps = state.steps
    unfrozen = set(_unfrozen(state))
    for parameter in parameters:
        if not parameter.valid_backup(steps):
            _end_backup(state, parameter, keeps_edits=with_average)
        elif parameter not in unfrozen or not with_average:
            parameter.state.mark = None
            parameter.state.backup = None
    swap_out(state, parameters)

    # A marked variable now holds either its training weights or the user's.
    unmarked = [
        parameter for parameter in parameters if parameter.state.marked_checksum(steps) is None
    ]
    replacement.restart_replaced(state, parameters, with_average)
    resumable = [
        parameter for parameter in unmarked if parameter.config.rule.resume and parameter.trainable
    ]
    if averaged := _averaged(state, resumable):
        uninterrupted(_run, state, averaged, kernels.resume)
    state.needs_resume = False


def _end_backup(state: OptimizerState, parameter: Parameter, keeps_edits: bool) -> None:
    """Drops a backup whose averaged weights have changed, after using it if most of them have not.

    So a callback that prunes or clips some weights does not cost the others their training values.
    """

    def merge(backup: WeightBackup) -> None:
        weights = parameter.value.numpy()
        # Serving the backup again shows which elements differ.
        swap_out(state, [parameter])
        _run(state, [parameter], kernels.evaluate)
        edited = weights != parameter.value.numpy()
        if edited.mean() > LARGEST_EDIT:
            parameter.value.assign(weights)
            return
        parameter.state.backup = backup
        swap_out(state, [parameter])
        parameter.value.assign(np.where(edited, weights, parameter.value.numpy()))
        replacement.restart_elements(parameter, edited, weights)

    backup = parameter.state.backup
    if backup and backup.step == state.steps and keeps_edits and parameter.trainable:
        uninterrupted(merge, backup)
    parameter.state.backup = None


def _averaged(state: OptimizerState, parameters: Iterable[Parameter]) -> list[Parameter]:
    """Returns those of `parameters` that have an average with at least one step in it."""
    keeping = [
        parameter
        for parameter in parameters
        if parameter.config.average
        or (parameter.config.rule.evaluate and not parameter.overwritten)
    ]
    steps = state.steps if keeping else 0
    return [parameter for parameter in keeping if steps > parameter.state.first_step]


def _unfrozen(state: OptimizerState) -> list[Parameter]:
    """Returns the parameters that get their average.

    Frozen ones do not, as at the end of `fit`, unless the whole model is frozen for serving.
    """
    parameters = list(state.parameters.values())
    return [parameter for parameter in parameters if parameter.trainable] or parameters


def catch_up(state: OptimizerState, parameters: Sequence[Parameter]) -> None:
    """Brings the parameters' weights and state up to the present step."""

    def write() -> None:
        with scope(state.strategy):
            for table in tables:
                all_rows.catch_up(state, all_replicas(state.strategy), [table])

    replay_missed_steps(state)
    if tables := all_rows.tables_in(parameters):
        uninterrupted(write)


def _run(state: OptimizerState, parameters: Sequence[Parameter], kernel: Body) -> None:
    with scope(state.strategy):
        run_without_gradients(state, all_replicas(state.strategy), kernel, parameters)
