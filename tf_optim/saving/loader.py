"""Takes snapshots of an optimizer's state and restores them. Every container goes through here."""

from __future__ import annotations

import warnings
from collections.abc import Mapping

import keras
import numpy as np
import tensorflow as tf

from ..runtime.frozen import replay_missed_steps
from ..runtime.skipping import warn_if_stuck
from ..scopes import detached
from ..state.optimizer_state import OptimizerState
from ..state.parameter import DeferredParameter, Parameter
from ..state.parameter_state import LISTED, ParameterState, WeightBackup
from ..state.settings import change_settings
from ..structure.identity import Identity, fingerprint, identify
from ..update.config import SlotSpec
from .snapshot import Record, SavedState, Snapshot
from .validation import AFRESH, check_record, check_snapshot, match_variables


def save(state: OptimizerState) -> Snapshot:
    warn_if_stuck(state)
    return take_snapshot(state)


def take_snapshot(state: OptimizerState) -> Snapshot:
    """The values are tensors, read when the calling graph runs."""
    parameters, steps = list(state.parameters.values()), state.steps
    identities = identify([parameter.variable for parameter in parameters], fingerprints=tf.executing_eagerly())
    records = [
        _record(each, identity, each.config.algorithm.name, state.groups.assignments.of(each.variable).excluded, steps)
        for each, identity in zip(parameters, identities, strict=True)
    ]
    records += [deferred_record(parameter, steps) for parameter in state.deferred]
    scalars = {
        name: tf.convert_to_tensor(variable.value)
        for name, variable in state.scalars.variables.items()
        if state.rate_is_number or name != "learning_rate"
    }
    return Snapshot(state.algorithm.name, state.accumulation_steps, scalars, records, state.groups.names[:-1])


def _record(
    parameter: Parameter | DeferredParameter, identity: Identity, algorithm: str, excluded: bool, steps: int
) -> Record:
    own, backup = parameter.state, parameter.valid_backup(steps)
    slots = {name: own.read(name) for name in own.specs}
    return Record(identity, algorithm, slots, own.first_step, own.last_step, excluded, backup.values if backup else {})


def deferred_record(parameter: DeferredParameter, steps: int) -> Record:
    """A variable that has stayed away for a step counts as frozen, whatever it was when it was first saved."""
    trainable = parameter.identity.trainable and parameter.state.last_step == steps
    identity = parameter.identity._replace(trainable=trainable)
    return _record(parameter, identity, parameter.algorithm, parameter.excluded, steps)


def restore(state: OptimizerState, saved: SavedState) -> None:
    """Checks everything first, so that state that does not fit changes nothing."""
    snapshot = saved.to_snapshot(state.algorithm)
    if snapshot.optimizer != state.algorithm.name:
        warn_of_other_state(f"tf_optim.{snapshot.optimizer}", state.algorithm.name)
        return
    check_snapshot(state, snapshot)
    parameters, records = list(state.parameters.values()), snapshot.records
    pairs = match_variables([each.identity for each in records], [each.variable for each in parameters], strict=True)
    matched = {parameters[i]: records[j] for i, j in pairs.items()}
    for parameter, record in matched.items():
        check_record(parameter, record)
    scalars = {name: np.asarray(value).item() for name, value in snapshot.scalars.items()}
    if not state.rate_is_number:
        scalars.pop("learning_rate", None)
    steps, taken = scalars["iteration"] // state.accumulation_steps, set(pairs.values())
    unmatched = [record for j, record in enumerate(records) if j not in taken]
    deferred = detached(lambda: [_deferred(state, record, steps, unverified=not pairs) for record in unmatched])
    _warn_of_differences(state, snapshot, scalars)
    excluded = [parameter.variable for parameter, record in matched.items() if record.excluded]
    assignments = state.groups.with_saved_exclusions(state.groups.assignments, excluded)
    change_settings(state, "weight_decay", state.settings, assignments)  # the last thing that can refuse

    for parameter in parameters:
        if parameter not in matched:
            detached(parameter.state.reset, steps)
    shared = {x.name: x.initial for each in state.shared_scalars.values() for x in each.values()}
    state.scalars.assign({**shared, **scalars})  # an algorithm that the file lacks starts afresh
    fill(matched, steps)
    state.commit(parameters, deferred)
    state.iteration_when_finalized = scalars["iteration"]
    state.write_tables()
    behind = {parameter: record for parameter, record in matched.items() if parameter.state.last_step is not None}
    if behind and state.is_traced():  # the trace may run again with no call of `apply`
        _warn_of_other_weights(behind)
        replay_missed_steps(state)


def _warn_of_other_weights(records: Mapping[Parameter, Record]) -> None:
    for parameter, record in records.items():
        saved = record.identity.fingerprint
        if parameter.config.average and saved is not None and saved != detached(fingerprint, parameter.value):
            warnings.warn(
                f"{parameter.info.path} was frozen for some steps, which its average must make up for, but it does not "
                "hold the saved weights yet. Restore once more, or restore before the first step is traced.",
                stacklevel=3,
            )
            return


def fill(records: Mapping[Parameter, Record], steps: int) -> None:
    """Writes each record into its parameter's state."""
    for parameter, record in records.items():
        detached(_write, parameter.state, record, steps)


def _write(target: ParameterState, record: Record, steps: int) -> None:
    for name in target.specs:
        # Rows that were accumulated without a mask all count as listed.
        target.write(name, record.slots.get(name, 1.0) if name == LISTED else record.slots[name])
    target.first_step, target.last_step = record.first_step, None if record.last_step == steps else record.last_step
    target.backup = WeightBackup(record.backup, steps, record.identity.fingerprint) if record.backup else None


def _deferred(state: OptimizerState, record: Record, steps: int, unverified: bool) -> DeferredParameter:
    specs = [SlotSpec(name, 0, tuple(x.shape), False, tf.as_dtype(x.dtype)) for name, x in record.slots.items()]
    with keras.name_scope(state.name):
        on_host = ParameterState(record.identity.path, specs)
    _write(on_host, record, steps)
    on_host.last_step = steps if record.last_step is None else record.last_step
    return DeferredParameter(record.identity, record.algorithm, on_host, record.excluded, unverified)


def _warn_of_differences(state: OptimizerState, snapshot: Snapshot, scalars: Mapping[str, float]) -> None:
    rate = state.scalars.values()["learning_rate"]
    saved_rate = scalars.get("learning_rate", rate)
    if not np.isclose(saved_rate, rate, rtol=1e-6, atol=0):
        warnings.warn(
            f"Loading the optimizer's state replaced its learning rate {rate:g} with the saved {saved_rate:g}. "
            + AFRESH,
            stacklevel=3,
        )
    if snapshot.groups and not state.groups.groups:
        warnings.warn(
            f"The optimizer state was saved with the groups {snapshot.groups}, but this optimizer has none.",
            stacklevel=3,
        )


def warn_of_other_state(saved: str, own: str) -> None:
    warnings.warn(
        f"The file holds the state of another optimizer ({saved}), which tf_optim.{own} has not loaded; the "
        "model's weights are not affected. To go on from a Keras optimizer's state, use tf_optim.from_keras.",
        stacklevel=3,
    )
