"""Puts averaged weights into the model, for good or for a while. These run between steps, eagerly."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..scopes import scope, uninterrupted
from ..state.optimizer_state import OptimizerState
from ..state.parameter import Parameter
from ..state.parameter_state import WEIGHTS, WeightBackup
from ..structure.identity import fingerprint
from ..update import averaging
from . import all_rows, kernels
from .dispatch import run_without_gradients
from .frozen import replay_missed_steps
from .launch import Body
from .replicas import all_replicas

NO_AVERAGE = "This optimizer keeps no average: give it `use_ema=True` or `swa_start`."


def keeps_average(state: OptimizerState) -> bool:
    return averaging.is_on(state.settings) or any(algorithm.rule.evaluate for algorithm in state.algorithms)


def finalize(state: OptimizerState, parameters: Iterable[Parameter]) -> None:
    """Brings all rows up to date, and leaves the averaged weights in the model."""
    replay_missed_steps(state)
    frozen = [each for each in state.parameters.values() if not each.variable.trainable]  # `fit` leaves these out
    if tables := all_rows.tables_in([*parameters, *frozen]):
        uninterrupted(_catch_up, state, tables)
    if state.settings["keep_training_weights"]:
        return
    averaged = _averaged(state, parameters)

    def write() -> None:
        _run(state, averaged, kernels.evaluate)
        for parameter in averaged:
            parameter.state.backup = None

    if averaged:
        uninterrupted(write)


def is_swapped(state: OptimizerState) -> bool:
    """Whether the model holds averaged weights from `swap_in`."""
    steps = state.steps
    return any(parameter.valid_backup(steps) for parameter in _averaged(state, _unfrozen(state)))


def swap_in(state: OptimizerState) -> bool:
    """Puts the averaged weights in the model and keeps the training ones. False if that is done already."""
    replay_missed_steps(state)
    if is_swapped(state):
        return False
    averaged, steps = _averaged(state, _unfrozen(state)), state.steps

    def write() -> None:
        backups = {each: _backup(each, steps) for each in averaged}
        for parameter, backup in backups.items():
            parameter.state.backup = backup
        _run(state, averaged, kernels.evaluate)
        for parameter, backup in backups.items():
            parameter.state.backup = backup._replace(fingerprint=fingerprint(parameter.value))

    try:
        uninterrupted(write)
    except BaseException:
        swap_out(state, [each for each in averaged if each.valid_backup(steps)])
        raise
    return True


def _backup(parameter: Parameter, steps: int) -> WeightBackup:
    values = {name: parameter.state.read(name).numpy() for name in parameter.backup_specs if name != WEIGHTS}
    return WeightBackup({**values, WEIGHTS: parameter.value.numpy()}, steps, None)


def swap_out(state: OptimizerState, parameters: Iterable[Parameter] | None = None) -> None:
    """Brings back the weights that `swap_in` has kept, bit for bit, unless training has gone on since."""
    chosen = state.parameters.values() if parameters is None else parameters
    backups = {each: each.state.backup for each in chosen if each.state.backup}

    def write() -> None:
        steps = state.steps
        for parameter, backup in backups.items():
            if backup.step == steps:
                parameter.state.backup = backup._replace(fingerprint=None)  # it stays valid until all is written
                parameter.value.assign(backup.values[WEIGHTS].astype(parameter.value.dtype.as_numpy_dtype, copy=False))
                for name in backup.values.keys() - {WEIGHTS}:
                    parameter.state.write(name, backup.values[name])
            parameter.state.backup = None

    if backups:
        uninterrupted(write)


def resume(state: OptimizerState) -> None:
    """Makes the model hold its training weights, also after `finalize` where the rule can rebuild them.

    Weights that were frozen or replaced since `swap_in` are the user's choice, and stay.
    """
    steps, unfrozen, parameters = state.steps, set(_unfrozen(state)), state.parameters.values()
    for parameter in parameters:
        if parameter not in unfrozen or not parameter.valid_backup(steps):
            parameter.state.backup = None
    swap_out(state)
    resumable = [each for each in parameters if each.config.rule.resume and each.variable.trainable]
    if averaged := _averaged(state, resumable):
        uninterrupted(_run, state, averaged, kernels.resume)


def _averaged(state: OptimizerState, parameters: Iterable[Parameter]) -> list[Parameter]:
    """Those of `parameters` that have an average with at least one step in it."""
    keeping = [
        each for each in parameters if each.config.average or (each.config.rule.evaluate and not each.overwritten)
    ]
    steps = state.steps if keeping else 0
    return [parameter for parameter in keeping if steps > parameter.state.first_step]


def _unfrozen(state: OptimizerState) -> list[Parameter]:
    """Frozen variables stay as they are, as at the end of `fit`, unless the whole model is frozen for serving."""
    parameters = list(state.parameters.values())
    return [parameter for parameter in parameters if parameter.variable.trainable] or parameters


def _catch_up(state: OptimizerState, parameters: Sequence[Parameter]) -> None:
    with scope(state.strategy):
        for parameter in parameters:
            all_rows.catch_up(state, all_replicas(state.strategy), [parameter])


def _run(state: OptimizerState, parameters: Sequence[Parameter], kernel: Body) -> None:
    with scope(state.strategy):
        run_without_gradients(state, all_replicas(state.strategy), kernel, parameters)
