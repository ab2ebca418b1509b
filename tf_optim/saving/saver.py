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
from tf_optim._structure.identity import identify
from tf_optim._structure.names import Layout
from tf_optim.saving.snapshot import Record, Snapshot

Reader: TypeAlias = Callable[[ParameterState, str], Any]
PARTLY_RESTORED = (
    "The last load failed after it had written a part of the optimizer's state. Load again."
)


def save(state: OptimizerState) -> Snapshot:
    """Returns the snapshot for a container, and warns if the run is in trouble."""
    if state.partly_restored:
        warnings.warn(PARTLY_RESTORED, stacklevel=3)
    warn_if_stuck(state)
    state.parameters.forget_dropped()
    return take_snapshot(state)


def take_snapshot(state: OptimizerState, read: Reader = ParameterState.read) -> Snapshot:
    """Returns the state. Its values are tensors, which a calling graph reads when it runs."""
    steps = state.steps
    is_eager = tf.executing_eagerly()

    parameters = state.parameters.values()
    identities = identify([parameter.variable for parameter in parameters], fingerprints=is_eager)
    records = []
    for parameter, identity in zip(parameters, identities, strict=True):
        info = parameter.info
        record = Record(
            identity=identity,
            algorithm=parameter.config.algorithm.name,
            layout=Layout(info.kind, info.axes, info.units),
            head=info.head,
            excluded=state.groups.assignments.of(parameter.variable).excluded,
            **_values(parameter, steps, read),
        )
        records.append(record)
    records += [deferred_record(parameter, steps) for parameter in state.deferred]

    scalars = {
        name: tf.convert_to_tensor(variable) for name, variable in state.scalars.variables.items()
    }
    scalars["learning_rate"] = state.saved_learning_rate()
    if scalars["learning_rate"] is None:
        del scalars["learning_rate"]

    # The window is all zeros between accumulations, but a trace cannot know when it will run.
    window = []
    if state.is_accumulating or not is_eager:
        window = state.window.records(fingerprints=is_eager)

    return Snapshot(
        optimizer=state.algorithm.name,
        accumulation=state.accumulation_steps,
        scalars=scalars,
        records=records,
        groups=state.groups.names[:-1],
        added=state.added.records(fingerprints=is_eager),
        window=window,
    )


def deferred_record(parameter: DeferredParameter, steps: int) -> Record:
    """Returns the record of restored state that still waits for its variable."""
    # A variable that has stayed away from a build or a step counts as frozen, whatever it was when
    # first saved.
    is_expected = parameter.unverified and parameter.state.last_step == steps
    return Record(
        identity=parameter.identity._replace(
            trainable=parameter.identity.trainable and is_expected
        ),
        algorithm=parameter.algorithm,
        layout=parameter.layout,
        head=parameter.head,
        excluded=parameter.excluded,
        **_values(parameter, steps, ParameterState.read),
    )


def _values(parameter: Parameter | DeferredParameter, steps: int, read: Reader) -> dict[str, Any]:
    """Returns the fields of a record that come from the parameter's state."""
    state = parameter.state
    backup = parameter.valid_backup(steps)
    return {
        "slots": {name: read(state, name) for name in state.specs},
        # A user may have set `iterations` back, and the file must load all the same.
        "first_step": min(state.first_step, steps),
        "last_step": None if state.last_step is None else min(state.last_step, steps),
        "backup": backup.values if backup else {},
        "checksum": state.marked_checksum(steps) if tf.executing_eagerly() else None,
        "stash_checksum": backup.checksum if backup else None,
    }
