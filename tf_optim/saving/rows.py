"""Moves the rows of a snapshot to their places in another model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim._state.added import AddedRecord, AddedVariables
from tf_optim._state.parameter import Parameter
from tf_optim._state.parameter_state import WEIGHTS
from tf_optim._structure.claims import claim
from tf_optim._structure.identity import checksum, identify
from tf_optim._structure.pairs import Pair
from tf_optim._update import averaging, history, lookahead, quantization, storage
from tf_optim._update.config import SlotSpec, make_config
from tf_optim._update.quantization import SCALES
from tf_optim._utils.devices import HOST
from tf_optim.rule import Settings, State
from tf_optim.saving.snapshot import Record, as_array


def carried_record(record: Record, pair: Pair, old: Parameter, new: Parameter) -> Record:
    """Returns the record of `old` for the variable of `new`. No row may have steps to make up for.

    That variable must still hold its own weights.
    """
    (identity,) = identify([pair.new])
    slots = {name: x for name, x in record.slots.items() if name not in history.SLOTS}
    slots = _with_average_of(new, old, slots)
    record = replace(record, identity=identity, slots=slots, excluded=False)
    if pair.rows is None:
        return record

    fresh_weights = pair.new.numpy()
    copies = (averaging.AVERAGE, lookahead.SLOW, *new.config.rule.weight_copies)
    fresh = {slot.name: slot.initial for slot in _in_full_precision(new)}
    fresh.update(dict.fromkeys((WEIGHTS, *copies), fresh_weights))

    by_row = {WEIGHTS, *copies, *(slot.name for slot in _in_full_precision(old) if slot.per_row)}
    with tf.device(HOST):
        mixed = _carried_by_the_rule(slots, pair, old, new)
        others = {name: x for name, x in slots.items() if name.removesuffix(SCALES) not in mixed}
        slots = {**_carried_slots(others, pair, old.state.specs, by_row, fresh), **mixed}
        backup = _carried_slots(record.backup, pair, old.state.specs, by_row, fresh)

    def carried_checksum(saved: int | None, weights: Any) -> int | None:
        """One that no longer fits tells of replaced weights, and must go on doing so."""
        if saved is None or saved != checksum(weights):
            return saved
        return checksum(pair.carried(weights, fresh_weights))

    held = pair.old.numpy()
    return replace(
        record,
        slots=slots,
        backup=backup,
        checksum=carried_checksum(record.checksum, record.backup.get(WEIGHTS, held)),
        stash_checksum=carried_checksum(record.stash_checksum, held),
    )


def _with_average_of(new: Parameter, old: Parameter, slots: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the slots without an average if `new` keeps none, and with one that has yet to start
    if only `new` does.
    """
    names = (averaging.AVERAGE, averaging.STARTED)
    others = {name: x for name, x in slots.items() if name not in names}
    if not new.config.average:
        return others
    unstarted = {
        averaging.AVERAGE: tf.zeros(old.info.shape, old.config.compute_dtype),
        averaging.STARTED: tf.zeros([], old.config.compute_dtype),
    }
    return dict(slots) if old.config.average else {**others, **unstarted}


def _in_full_precision(parameter: Parameter, more_rows: int = 0) -> tuple[SlotSpec, ...]:
    """Returns the slots that a parameter would have without `state_dtype` and `catch_up`."""
    rows, *others = parameter.info.shape
    info = parameter.info._replace(shape=(rows + more_rows, *others))
    settings = {**parameter.options.settings, "state_dtype": None, "catch_up": False}
    config = make_config(parameter.options.algorithm, settings, info, parameter.config.dtype)
    return config.slots + parameter.accumulator_specs


def _carried_by_the_rule(slots: State, pair: Pair, old: Parameter, new: Parameter) -> State:
    """Returns the slots that only the rule knows how to move. Raises if one that mixes the rows is
    not among them.
    """
    config = old.config
    carried: State = {}
    if config.rule.move_rows:
        _, values = storage.widened(config, tf.convert_to_tensor(old.value), slots)
        h = Settings(**dict(config.static_settings))
        carried = config.rule.move_rows(values, tf.constant(pair.rows), h)

    # A slot mixes the rows if its shape depends on their number.
    longer = {slot.name: slot.shape for slot in _in_full_precision(old, more_rows=1)}
    needed = {slot.name: slot.shape for slot in _in_full_precision(new)}
    for slot in _in_full_precision(old):
        if slot.per_row or slot.shape == longer.get(slot.name):
            continue
        if slot.name not in carried or carried[slot.name].shape != needed.get(slot.name):
            raise ValueError(
                f"The rows of {new.info.path} cannot move in this way, because the slot "
                f"{slot.name!r} of {config.algorithm.label} mixes them. Train the table with "
                "another algorithm, in a group."
            )
    return carried


def _carried_slots(
    slots: Mapping[str, Any],
    pair: Pair,
    specs: Mapping[str, SlotSpec],
    by_row: set[str],
    fresh: Mapping[str, Any],
) -> dict[str, Any]:
    carried = {}
    for name, value in quantization.without_scales(slots).items():
        slot = specs.get(name)
        initial = fresh.get(name, 0.0)  # the loader will refuse a slot that the receiver lacks
        if slot is None or not slot.quantized:
            carried[name] = pair.carried(value, initial) if name in by_row else value
        elif name not in by_row:
            carried.update({name: value, slot.scales: slots[slot.scales]})
        elif slot.per_row:  # each row has its own blocks, so no value is rounded again
            for part in slot._replace(initial=initial).stored:
                carried[part.name] = pair.carried(slots[part.name], part.initial)
        else:
            carried[name] = pair.carried(quantization.decode(value, slots[slot.scales]), initial)
    return carried


def carried_added(variables: AddedVariables, pairs: Sequence[Pair]) -> list[AddedRecord]:
    """Returns the records of a subclass's variables, or of the window's, for the new model."""
    initializers = {added.name: added.initializer for added in variables.live}
    old_identities = identify([pair.old for pair in pairs], fingerprints=True)
    carried = []
    for record in variables.records(fingerprints=True):
        if not record.from_reference:
            carried.append(record)
            continue

        # Its identity is its reference's, with its own name after the path.
        path, _, name = record.identity.path.rpartition(".")
        reference = record._replace(identity=record.identity._replace(path=path))
        for index in claim([reference], old_identities).matched:
            pair = pairs[index]
            (identity,) = identify([pair.new])
            value = as_array(record.value)
            if pair.rows is not None:
                fresh = (
                    initializers[name](identity.shape, value.dtype.name)
                    if name in initializers
                    else 0
                )
                value = pair.carried(value, np.asarray(fresh))
            carried.append(
                AddedRecord(identity._replace(path=f"{identity.path}.{name}"), True, value)
            )
    return carried
