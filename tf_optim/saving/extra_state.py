"""The last of `optimizer.variables`: the state that the receiving optimizer may have no variables for.

Usually it is a scalar, the number of variables that have state. It becomes a vector, of that number and then packed
bytes, to hold the state of frozen variables, and the training weights while the model holds averaged ones.
"""

from __future__ import annotations

import warnings
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from ..state.optimizer_state import OptimizerState
from ..state.parameter_state import ParameterState
from . import loader, packing
from .snapshot import Snapshot

NOT_ALL_LOADED = "The saved optimizer had state for"
_WORD = np.dtype("<i8")


def read(state: OptimizerState) -> Any:
    with tf.init_scope():
        return encode(loader.take_snapshot(state))


def encode(snapshot: Snapshot) -> Any:
    # The other variables stay in the manifest, since matching needs them all.
    records = [each if each.is_frozen else replace(each, slots={}) for each in snapshot.records]
    added = [] if all(each.identity.trainable for each in snapshot.added) else snapshot.added
    if not added and not any(each.is_frozen or each.backup for each in records):
        return np.array(len(records), np.int64)
    data = packing.to_bytes(replace(snapshot, records=records, added=added))
    return np.concatenate([[len(records)], np.frombuffer(data + bytes(-len(data) % _WORD.itemsize), _WORD)])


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


def write(state: OptimizerState, value: Any, assigned: Collection[ParameterState]) -> None:
    """It is assigned last. `assigned` are the states whose variables have been assigned before it."""
    count, snapshot = decode(state, value)
    loaded = {*loader.restore_extra(state, snapshot), *assigned}
    others = [each.state for each in state.all_parameters if each.state not in loaded]
    found = len(state.all_parameters) - len(others)
    if count > found:
        warnings.warn(
            f"{NOT_ALL_LOADED} {count} variables, and only {found} have been loaded. To resume training, give the "
            "layers their saved names, call `optimizer.build(model.trainable_variables)`, and load again.",
            stacklevel=3,
        )
    elif count:
        for own in others:  # the saved optimizer had yet to meet these
            state.set_first_step(own, state.steps)
