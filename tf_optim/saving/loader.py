"""Restores an optimizer's state from a snapshot. Every container loads through here."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from tf_optim._runtime.frozen import replay_missed_steps
from tf_optim._state.listed_rows import LISTED
from tf_optim._state.optimizer_state import OptimizerState
from tf_optim._state.parameter import DeferredParameter, Parameter
from tf_optim._state.parameter_state import Mark, ParameterState, WeightBackup
from tf_optim._state.settings import change_settings
from tf_optim._structure.identity import fingerprint
from tf_optim._update.config import SlotSpec
from tf_optim._update.quantization import without_scales
from tf_optim._utils.devices import HOST
from tf_optim._utils.rates import VariableRate
from tf_optim._utils.schema import validated
from tf_optim._utils.scopes import detached
from tf_optim.saving import migration, views
from tf_optim.saving.conversion import converted
from tf_optim.saving.manifest import WHAT, Manifest, version_of
from tf_optim.saving.reading import SavedState, to_snapshot
from tf_optim.saving.saver import deferred_record
from tf_optim.saving.snapshot import Record, Snapshot
from tf_optim.saving.validation import (
    AFRESH,
    check_backup,
    check_record,
    check_snapshot,
    claim_added,
    claim_state,
)


def read_snapshot(state: OptimizerState, saved: SavedState) -> Snapshot | None:
    """Returns saved state in the current format, checked as far as is possible without the
    variables.

    For another algorithm's state it warns, and returns None.
    """
    manifest = validated(Manifest, migration.upgrade_manifest(saved.manifest, state), WHAT)
    if manifest.optimizer != state.algorithm.name:
        warn_of_other_state(f"tf_optim.{manifest.optimizer}", state.algorithm.name)
        return None
    snapshot = to_snapshot(manifest, saved.store)
    migration.upgrade_values(snapshot, version_of(saved.manifest), state)
    check_snapshot(state, snapshot)
    return snapshot


def _match(
    state: OptimizerState, snapshot: Snapshot, strict: bool
) -> tuple[dict[Parameter, Record], list[Record]]:
    """Returns the record of each parameter that has one, and the records that are left."""
    parameters = state.parameters.values()
    found = claim_state(snapshot.records, [parameter.variable for parameter in parameters], strict)
    return {parameters[index]: record for index, record in found.matched.items()}, found.left


def restore(state: OptimizerState, saved: SavedState, extra: Snapshot | None = None) -> None:
    """Replaces the optimizer's state.

    It checks everything first, so state that does not fit changes nothing.

    Args:
        state: The optimizer's.
        saved: What the container holds.
        extra: As for `restore_extra`.
    """
    snapshot = read_snapshot(state, saved)
    if snapshot is None:
        return
    matched, unmatched = _match(state, snapshot, strict=True)
    detached(checked_restore(state, snapshot, matched, unmatched, extra))
    _replay_under_a_trace(state, matched)


def checked_restore(
    state: OptimizerState,
    snapshot: Snapshot,
    matched: Mapping[Parameter, Record],
    unmatched: Sequence[Record] = (),
    extra: Snapshot | None = None,
) -> Callable[[], None]:
    """Checks that a snapshot fits, and returns the function that writes it. Call that detached.

    `matched` and `unmatched` divide the snapshot's records.
    """
    steps = snapshot.steps

    # 1. Check that the records fit their variables.
    added = claim_added(state.added, snapshot.added)
    window = claim_added(state.window, snapshot.window)
    saved_views = views.saved_views(state, matched)
    for parameter, record in matched.items():
        view = saved_views.get(parameter)
        check_record(view.parameter if view else parameter, record)
    write_extra = _checked_extra(state, extra) if extra else None

    # 2. Prepare what will be written. A rate that was not saved stays as it is.
    scalars = {**state.scalars.initial, **snapshot.scalars}
    if not state.rate_is_number or "learning_rate" not in snapshot.scalars:
        del scalars["learning_rate"]
    deferred = detached(
        lambda: [_deferred(state, record, steps, unverified=not matched) for record in unmatched]
    )
    excluded = [parameter.variable for parameter, record in matched.items() if record.excluded]
    assignments = state.groups.with_saved_exclusions(state.groups.assignments, excluded)
    _warn_of_differences(state, snapshot)

    # 3. Write it.
    def write() -> None:
        # The last thing that can refuse.
        change_settings(state, "weight_decay", state.settings, assignments)
        state.partly_restored = True
        views.adopt(state, saved_views)
        for parameter in state.parameters.values():
            if parameter in matched:
                write_record(parameter.state, matched[parameter], steps)
            else:
                parameter.state.reset(steps)
        state.scalars.assign(scalars)
        _write_variable_rate(state, snapshot)
        state.added.restore(added)
        state.window.restore(window)
        state.deferred = tuple(deferred)
        state.needs_resume = True
        state.iteration_when_finalized = scalars["iteration"]
        state.write_tables()
        if write_extra:
            write_extra()
        state.partly_restored = False

    return write


def restore_extra(state: OptimizerState, extra: Snapshot | None) -> list[ParameterState]:
    """Restores what `extra_state` holds, and returns the states that it has filled.

    The counters and the other slots have been assigned variable by variable.
    """
    empty = Snapshot(state.algorithm.name, state.accumulation_steps, {"iteration": 0}, [])
    filled = detached(_checked_extra(state, extra or empty))
    state.iteration_when_finalized = state.scalars.values()["iteration"]
    _replay_under_a_trace(state, {})
    return filled


def _checked_extra(state: OptimizerState, extra: Snapshot) -> Callable[[], list[ParameterState]]:
    """Checks that `extra` fits, and returns the function that writes it."""
    steps = extra.steps
    matched, unmatched = _match(state, extra, strict=False)
    added = claim_added(state.added, extra.added)
    window = claim_added(state.window, extra.window)

    # Only some records bring their slots. The others have at most a backup and a mark.
    whole = {}
    for parameter, record in matched.items():
        if record.is_frozen or record.slots:
            check_record(parameter, record)
            whole[parameter] = record
        else:
            check_backup(parameter, record)

    def write() -> list[ParameterState]:
        for parameter in state.parameters.values():
            if parameter in whole:
                write_record(parameter.state, whole[parameter], steps)
            else:
                parameter.state.last_step = None
                _write_backup_and_mark(parameter.state, matched.get(parameter), steps)

        # The saved frozen variables replace those that have been waiting.
        frozen = [
            _deferred(state, record, steps, unverified=False)
            for record in unmatched
            if record.is_frozen
        ]
        kept = list(state.deferred)
        if extra.records:
            kept = [deferred for deferred in kept if not deferred_record(deferred, steps).is_frozen]
        state.deferred = (*kept, *frozen)

        _write_variable_rate(state, extra)
        if extra.added:
            state.added.restore(added)
        state.window.restore(window)
        state.needs_resume = True
        state.write_tables()
        return [parameter.state for parameter in whole] + [deferred.state for deferred in frozen]

    return write


def _write_variable_rate(state: OptimizerState, snapshot: Snapshot) -> None:
    if isinstance(state.rate, VariableRate) and "learning_rate" in snapshot.scalars:
        state.rate.assign(snapshot.scalars["learning_rate"])


def _replay_under_a_trace(state: OptimizerState, records: Mapping[Parameter, Record]) -> None:
    """Makes up at once for the steps that restored state has missed, if the step is traced.

    Otherwise the next `apply` does that, but a trace may run again without one.
    """
    behind = [
        parameter
        for parameter in state.parameters.values()
        if parameter.state.last_step is not None
    ]
    if behind and state.is_traced():
        _warn_of_other_weights(
            {parameter: records[parameter] for parameter in behind if parameter in records}
        )
        replay_missed_steps(state)


def _warn_of_other_weights(records: Mapping[Parameter, Record]) -> None:
    for parameter, record in records.items():
        saved = record.identity.fingerprint
        if parameter.config.average and saved is not None and saved != fingerprint(parameter.value):
            warnings.warn(
                f"{parameter.info.path} was frozen for some steps, which its average must make up "
                "for, but it does not hold the saved weights yet. Restore once more, or restore "
                "before the first step is traced.",
                stacklevel=3,
            )
            return


def write_record(target: ParameterState, record: Record, steps: int) -> None:
    """Writes a record into a variable's state, one array at a time. Call it detached."""
    for name, slot in without_scales(target.specs).items():
        if name == LISTED and name not in record.slots:
            # Rows that were accumulated without a mask all count.
            target.write(name, 1.0)
        elif name not in record.slots:  # it was saved without `catch_up`, so no row is behind
            target.write(name, slot.initial)
        else:
            values = converted(record.slots, name, target.specs)
            for stored in list(values):
                target.write(stored, values.pop(stored))  # freed before the next is read
    target.first_step = record.first_step
    target.last_step = None if record.last_step == steps else record.last_step
    _write_backup_and_mark(target, record, steps)


def _write_backup_and_mark(target: ParameterState, record: Record | None, steps: int) -> None:
    target.backup = None
    target.mark = None
    if record and record.backup:
        values = {name: np.array(value) for name, value in record.backup.items()}
        target.backup = WeightBackup(
            values, steps, record.identity.fingerprint, record.stash_checksum
        )
    if record and record.checksum is not None:
        target.mark = Mark(record.checksum, steps)


def _stored_type(name: str) -> tf.DType:
    return tf.as_dtype(name if "float" in name or name == "int8" else "float64")


def _deferred(
    state: OptimizerState, record: Record, steps: int, unverified: bool
) -> DeferredParameter:
    """Copies a record that has no variable yet to the host, where it waits for one."""
    specs = []
    for name, value in record.slots.items():
        specs.append(
            SlotSpec(
                name,
                initial=0,
                shape=tuple(value.shape),
                per_row=False,
                dtype=_stored_type(value.dtype),
            )
        )
    with tf.device(HOST):
        slots = {name: tf.convert_to_tensor(value) for name, value in record.slots.items()}
    with keras.name_scope(state.name):
        on_host = ParameterState(record.identity.path, specs, restored=slots)
    write_record(on_host, dataclasses.replace(record, slots=slots), steps)
    on_host.last_step = steps if record.last_step is None else record.last_step
    return DeferredParameter(
        identity=record.identity,
        algorithm=record.algorithm,
        state=on_host,
        excluded=record.excluded,
        unverified=unverified,
        head=record.head,
        layout=record.layout,
    )


def _warn_of_differences(state: OptimizerState, snapshot: Snapshot) -> None:
    with tf.init_scope():
        present = state.saved_learning_rate()
    rate = 0.0 if present is None else float(present)
    saved_rate = snapshot.scalars.get("learning_rate", rate)
    # What is loaded during `fit` is the run's own backup, whose rate a callback may have set.
    is_expected = present is None or state.in_fit
    if not is_expected and not np.isclose(saved_rate, rate, rtol=1e-6, atol=0):
        warnings.warn(
            f"Loading the optimizer's state replaced its learning rate {rate:g} with the saved "
            f"{saved_rate:g}. " + AFRESH,
            stacklevel=3,
        )
    if snapshot.groups and not state.groups.groups:
        warnings.warn(
            f"The optimizer state was saved with the groups {snapshot.groups}, but this optimizer "
            "has none.",
            stacklevel=3,
        )


def warn_of_other_state(saved: str, loading: str) -> None:
    warnings.warn(
        f"The file holds the state of another optimizer ({saved}), which tf_optim.{loading} has "
        "not loaded; the model's weights are not affected. To go on from a Keras 3 optimizer's "
        "state, use tf_optim.from_keras.",
        stacklevel=3,
    )
