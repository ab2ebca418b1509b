"""The last of `optimizer.variables`: the state that the receiving optimizer may have no variables for.

Usually it is a scalar, the number of variables that have state. It becomes a vector, of that number and then packed
bytes, to hold the state of frozen variables, a learning rate that is a variable of the user's, the training
weights while the model holds averaged ones, their checksums, and the weights of an unfinished accumulation.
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
from tf_optim.saving import int8_format_2, loader, packing, saver
from tf_optim.saving.manifest import Counters
from tf_optim.saving.snapshot import Snapshot
from tf_optim.saving.validation import check_shared_scalars

_WORD = np.dtype("<i8")


def read(state: OptimizerState) -> Any:
    with tf.init_scope():
        return encode(state, saver.take_snapshot(state))


def shape(state: OptimizerState) -> Shape:
    """That of `read`, without the copy: `model.summary()` asks for it, perhaps on one worker only."""

    def unread(own: ParameterState, name: str) -> tf.TensorSpec:
        return tf.TensorSpec(own.specs[name].shape, own.specs[name].dtype)

    with tf.init_scope():
        extra = _extra(state, saver.take_snapshot(state, unread))
        return (_length(extra),) if extra else ()


def _extra(state: OptimizerState, snapshot: Snapshot) -> Snapshot | None:
    """The part of `snapshot` to carry, if any. All variables stay in its manifest, since matching needs them."""
    # Shards depend on the variables that were built together, so the receiver's may differ if some came or went.
    sharded = any(parameter.sharded for parameter in state.parameters.values())
    resharded = sharded and any(each.is_frozen or each.first_step for each in snapshot.records)
    current = (None, state.steps)
    records = [
        each if resharded or each.is_frozen or each.last_step not in current else replace(each, slots={})
        for each in snapshot.records
    ]
    added = snapshot.added if state.added.deferred or not all(x.identity.trainable for x in snapshot.added) else []
    has_records = any(record.is_frozen or record.slots or record.backup or record.checksums() for record in records)
    needed = has_records or added or snapshot.window or isinstance(state.rate, VariableRate)
    # An algorithm's scalars have variables of their own, and can be checked only beside the slots.
    shared = {scalar.name: scalar.initial for scalars in state.shared_scalars.values() for scalar in scalars.values()}
    return replace(snapshot, scalars={**snapshot.scalars, **shared}, records=records, added=added) if needed else None


def _length(extra: Snapshot) -> int:
    return 1 + math.ceil(packing.byte_count(extra) / _WORD.itemsize)


def encode(state: OptimizerState, snapshot: Snapshot) -> Any:
    extra = _extra(state, snapshot)
    words = np.zeros(_length(extra) if extra else (), _WORD)
    words.flat[0] = len(snapshot.records)
    if extra:
        packing.write_bytes(extra, words[1:].view(np.uint8))
    return words


def decode(state: OptimizerState, value: Any) -> tuple[int, Snapshot | None]:
    """The number, and what follows it, checked."""
    words = np.ravel(value)
    if not words.size or words.dtype.kind not in "iuf" or not np.isfinite(words[0]):
        raise ValueError(f"The optimizer's extra state must be integers; got {value.dtype} of shape {value.shape}.")
    if not words[1:].any():
        return int(words[0]), None
    if words.dtype.name != "int64":
        raise ValueError(f"The optimizer's extra state was converted to {words.dtype}; it must stay int64.")
    return int(words[0]), loader.read_snapshot(state, packing.from_bytes(words[1:].astype(_WORD).tobytes()))


def write(state: OptimizerState, value: Any, assigned: Collection[ParameterState] | None) -> None:
    """`assigned` are the states whose variables have been assigned before it; None if it may not come last."""
    if assigned is None:
        loader.restore_extra(state, decode(state, value)[1])
        return
    state.partly_restored = True  # nothing could check the other variables before they were assigned
    validated(Counters, state.scalars.values(), "The optimizer's state")
    slots = (variable for parameter in state.all_parameters for variable in parameter.state.variables)
    check_shared_scalars(state, state.scalars.values(), slots)
    if (latest := max((own.first_step for own in assigned), default=0)) > state.steps:
        raise ValueError(f"The optimizer's state is damaged: a `first_step` is {latest}, after {state.steps} steps.")
    for parameter in state.all_parameters:
        int8_format_2.recode_assigned(parameter.state)
    count, snapshot = decode(state, value)
    loaded = {*loader.restore_extra(state, snapshot), *assigned}
    state.partly_restored = False
    others = [each.state for each in state.all_parameters if each.state not in loaded]
    found = len(state.all_parameters) - len(others)
    if count > found:
        warnings.warn(
            f"The saved optimizer had state for {count} variables, and only {found} have been loaded. To resume "
            "training, give the layers their saved names, call `optimizer.build(model.trainable_variables)`, and load "
            "again. Sharded state also needs the same number of replicas, and int8 state the same `state_dtype`.",
            stacklevel=3,
        )
    elif count and others:
        for own in others:  # the saved optimizer had yet to meet these
            detached(own.reset, state.steps)
        state.write_tables()
