"""Takes snapshots of an optimizer's state. Every container saves through here."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, TypeAlias

import tensorflow as tf

from tf_optim._runtime.skipping import warn_if_stuck
from tf_optim._state.optimizer_state import OptimizerState
from tf_optim._state.parameter import DeferredParameter, Parameter
from tf_optim._state.parameter_state import ParameterState
from tf_optim._structure.identity import Identity, identify
from tf_optim.saving.snapshot import Record, Snapshot

Reader: TypeAlias = Callable[[ParameterState, str], Any]
PARTLY_RESTORED = "The last load failed after it had written a part of the optimizer's state. Load again."


def save(state: OptimizerState) -> Snapshot:
    if state.partly_restored:
        warnings.warn(PARTLY_RESTORED, stacklevel=3)
    warn_if_stuck(state)
    state.parameters.forget_dropped()
    return take_snapshot(state)


def take_snapshot(state: OptimizerState, read: Reader = ParameterState.read) -> Snapshot:
    """The values are tensors, read when the calling graph runs."""
    parameters, steps = list(state.parameters.values()), state.steps
    identities = identify([parameter.variable for parameter in parameters], fingerprints=tf.executing_eagerly())
    records = [
        _record(
            each, identity, each.config.algorithm.name, state.groups.assignments.of(each.variable).excluded, steps, read
        )
        for each, identity in zip(parameters, identities, strict=True)
    ]
    records += [deferred_record(parameter, steps) for parameter in state.deferred]
    scalars = {name: tf.convert_to_tensor(variable) for name, variable in state.scalars.variables.items()}
    scalars["learning_rate"] = state.saved_learning_rate()
    scalars = {name: value for name, value in scalars.items() if value is not None}
    eager = tf.executing_eagerly()
    # The window is all zeros between accumulations, but a trace cannot know when it will run.
    window = state.window.records(fingerprints=eager) if state.is_accumulating or not eager else []
    return Snapshot(
        optimizer=state.algorithm.name,
        accumulation=state.accumulation_steps,
        scalars=scalars,
        records=records,
        groups=state.groups.names[:-1],
        added=state.added.records(fingerprints=eager),
        window=window,
    )


def _record(
    parameter: Parameter | DeferredParameter,
    identity: Identity,
    algorithm: str,
    excluded: bool,
    steps: int,
    read: Reader = ParameterState.read,
) -> Record:
    own, backup = parameter.state, parameter.valid_backup(steps)
    slots = {name: read(own, name) for name in own.specs}
    # A user may have set `iterations` back, and the file must load all the same.
    first_step, last_step = min(own.first_step, steps), own.last_step and min(own.last_step, steps)
    record = Record(identity, algorithm, slots, first_step, last_step, excluded, backup.values if backup else {})
    record.stash_checksum = backup.checksum if backup else None
    if tf.executing_eagerly():
        record.checksum = own.marked_checksum(steps)
    if isinstance(parameter, DeferredParameter):
        record.kind, record.axes = parameter.kind, parameter.axes
    elif parameter.config.rule.specialize:
        record.kind, record.axes = parameter.info.kind, parameter.info.axes
    return record


def deferred_record(parameter: DeferredParameter, steps: int) -> Record:
    """A variable that has stayed away from a build or a step counts as frozen, whatever it was when first saved."""
    trainable = parameter.identity.trainable and parameter.unverified and parameter.state.last_step == steps
    identity = parameter.identity._replace(trainable=trainable)
    return _record(parameter, identity, parameter.algorithm, parameter.excluded, steps)
