"""The last of `optimizer.variables`: the state that the receiving optimizer may have no variables
for.

Usually it is a scalar, the number of variables that have state. It becomes a vector, of that number
and then packed bytes, to hold the state of frozen variables, a learning rate that is a variable of
the user's, the training weights while the model holds averaged ones, their checksums, and the
weights of an unfinished accumulation.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim._state.optimizer_state import OptimizerState
from tf_optim._state.parameter_state import ParameterState
from tf_optim._utils.rates import VariableRate
from tf_optim._utils.schema import validated
from tf_optim._utils.scopes import detached
from tf_optim.rule import Shape
from tf_optim.saving import loader, migration, packing, saver
from tf_optim.saving.manifest import Counters
from tf_optim.saving.snapshot import Record, Snapshot
from tf_optim.saving.validation import check_shared_scalars

_WORD = np.dtype("<i8")


def read(state: OptimizerState) -> Any:
    with tf.init_scope():
        return encode(state, saver.take_snapshot(state))


def shape(state: OptimizerState) -> Shape:
    """Returns the shape of `read` without reading.

    `model.summary()` asks for it, perhaps on one worker only.
    """

    def unread(parameter_state: ParameterState, name: str) -> tf.TensorSpec:
        return tf.TensorSpec(parameter_state.specs[name].shape, parameter_state.specs[name].dtype)

    with tf.init_scope():
        extra = _extra(state, saver.take_snapshot(state, unread))
        return (_length(extra),) if extra else ()


def _extra(state: OptimizerState, snapshot: Snapshot) -> Snapshot | None:
    """Returns the part of `snapshot` that no other variable holds, if there is any."""
    # Shards depend on the variables that were built together, so the receiver's may differ if some
    # came or went.
    is_sharded = any(parameter.sharded for parameter in state.parameters.values())
    may_be_resharded = is_sharded and any(
        record.is_frozen or record.first_step for record in snapshot.records
    )

    # All variables stay in the manifest, since matching needs them. Most go without their slots.
    records = []
    up_to_date = (None, state.steps)
    for record in snapshot.records:
        needs_slots = may_be_resharded or record.is_frozen or record.last_step not in up_to_date
        records.append(record if needs_slots else replace(record, slots={}))

    added = []
    if state.added.deferred or not all(record.identity.trainable for record in snapshot.added):
        added = snapshot.added

    if not (
        any(map(_carries_state, records))
        or added
        or snapshot.window
        or isinstance(state.rate, VariableRate)
    ):
        return None
    # An algorithm's scalars have variables of their own, and can be checked only beside the slots.
    scalars = {**snapshot.scalars, **state.initial_shared_scalars}
    return replace(snapshot, scalars=scalars, records=records, added=added)


def _carries_state(record: Record) -> bool:
    has_checksum = record.checksum is not None or record.stash_checksum is not None
    return bool(record.is_frozen or record.slots or record.backup or has_checksum)


def _length(extra: Snapshot) -> int:
    return 1 + math.ceil(packing.byte_count(extra) / _WORD.itemsize)


def encode(state: OptimizerState, snapshot: Snapshot) -> Any:
    """Returns the variable's value for a snapshot of the whole state."""
    extra = _extra(state, snapshot)
    words = np.zeros(_length(extra) if extra else (), _WORD)
    words.flat[0] = len(snapshot.records)
    if extra:
        packing.write_bytes(extra, words[1:].view(np.uint8))
    return words


def decode(state: OptimizerState, value: Any) -> tuple[int, Snapshot | None]:
    """Returns the number of variables, and the checked snapshot that follows it, if one does."""
    words = np.ravel(value)
    if not words.size or words.dtype.kind not in "iuf" or not np.isfinite(words[0]):
        raise ValueError(
            f"The optimizer's extra state must be integers; got {value.dtype} of shape "
            f"{value.shape}."
        )
    if not words[1:].any():
        return int(words[0]), None
    if words.dtype.name != "int64":
        raise ValueError(
            f"The optimizer's extra state was converted to {words.dtype}; it must stay int64."
        )
    return int(words[0]), loader.read_snapshot(
        state, packing.from_bytes(words[1:].astype(_WORD).tobytes())
    )


def write(state: OptimizerState, value: Any, assigned: Collection[ParameterState] | None) -> None:
    """Restores the extra state, and checks the variables that were assigned before it.

    Args:
        state: The optimizer's.
        value: What is assigned to the variable.
        assigned: The states whose variables have been assigned, or None if others may still follow.
    """
    if assigned is None:
        _, snapshot = decode(state, value)
        loader.restore_extra(state, snapshot)
        return

    # Nothing could check the other variables before they were assigned.
    state.partly_restored = True
    _check_assigned(state, assigned)
    for parameter in state.all_parameters:
        migration.upgrade_assigned(parameter.state)
    saved_count, snapshot = decode(state, value)
    loaded = {*loader.restore_extra(state, snapshot), *assigned}
    state.partly_restored = False

    # Keras skips a path that it does not know in silence, so only the count shows a loss.
    others = [
        parameter.state for parameter in state.all_parameters if parameter.state not in loaded
    ]
    loaded_count = len(state.all_parameters) - len(others)
    if saved_count > loaded_count:
        warnings.warn(
            f"The saved optimizer had state for {saved_count} variables, and only {loaded_count} "
            "have been loaded. To resume training, give the layers their saved names, call "
            "`optimizer.build(model.trainable_variables)`, and load again. Sharded state also "
            "needs the same number of replicas, and int8 state the same `state_dtype`.",
            stacklevel=3,
        )
    elif saved_count and others:
        for parameter_state in others:  # the saved optimizer had yet to meet these
            detached(parameter_state.reset, state.steps)
        state.write_tables()


def _check_assigned(state: OptimizerState, assigned: Collection[ParameterState]) -> None:
    validated(Counters, state.scalars.values(), "The optimizer's state")
    slots = (
        variable for parameter in state.all_parameters for variable in parameter.state.variables
    )
    check_shared_scalars(state, state.scalars.values(), slots)
    latest = max((parameter_state.first_step for parameter_state in assigned), default=0)
    if latest > state.steps:
        raise ValueError(
            f"The optimizer's state is damaged: a `first_step` is {latest}, after {state.steps} "
            "steps."
        )
