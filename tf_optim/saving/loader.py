"""Restores an optimizer's state from a snapshot. Every container loads through here."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping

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
from tf_optim._utils.rates import VariableRate
from tf_optim._utils.scopes import detached
from tf_optim.saving import int8_format_2, views
from tf_optim.saving.conversion import converted
from tf_optim.saving.migration import limit_first_steps, migrate, warn_of_inherited_rates
from tf_optim.saving.saver import deferred_record
from tf_optim.saving.snapshot import Record, SavedState, Snapshot
from tf_optim.saving.validation import AFRESH, check_backup, check_record, check_snapshot, match_added, match_variables


def read_snapshot(state: OptimizerState, saved: SavedState) -> Snapshot | None:
    """Checked as far as is possible without the variables. None, with a warning, for another algorithm's state."""
    manifest = migrate(saved.manifest, state.algorithm)
    if manifest.optimizer != state.algorithm.name:
        warn_of_other_state(f"tf_optim.{manifest.optimizer}", state.algorithm.name)
        return None
    snapshot = saved._replace(manifest=manifest).to_snapshot()
    if saved.manifest.format_version == 1:
        limit_first_steps(snapshot)
    if saved.manifest.format_version == 2:
        warn_of_inherited_rates(state.groups)
    check_snapshot(state, snapshot)
    int8_format_2.decode_saved(snapshot)
    return snapshot


def _match(state: OptimizerState, snapshot: Snapshot, strict: bool) -> tuple[dict[Parameter, Record], list[Record]]:
    """The record of each parameter that has one, and the records that are left."""
    parameters, records = list(state.parameters.values()), snapshot.records
    pairs = match_variables([each.identity for each in records], [each.variable for each in parameters], strict)
    taken = set(pairs.values())
    return {parameters[i]: records[j] for i, j in pairs.items()}, [x for j, x in enumerate(records) if j not in taken]


def restore(state: OptimizerState, saved: SavedState, extra: Snapshot | None = None) -> None:
    """Checks everything first, so that state that does not fit changes nothing. `extra` is as in `restore_extra`."""
    snapshot = read_snapshot(state, saved)
    if snapshot is None:
        return
    matched, unmatched = _match(state, snapshot, strict=True)
    added = match_added(state.added, snapshot.added)
    window = match_added(state.window, snapshot.window)
    saved_views = views.saved_views(state, matched)
    for parameter, record in matched.items():
        check_record(saved_views[parameter][1] if parameter in saved_views else parameter, record)
    write_extra = extra and _checked_extra(state, extra)
    scalars = {**state.scalars.initial, "learning_rate": state.scalars.values()["learning_rate"], **snapshot.scalars}
    if not state.rate_is_number:
        del scalars["learning_rate"]
    steps = scalars["iteration"] // state.accumulation_steps
    deferred = detached(lambda: [_deferred(state, record, steps, unverified=not matched) for record in unmatched])
    _warn_of_differences(state, snapshot)
    excluded = [parameter.variable for parameter, record in matched.items() if record.excluded]
    assignments = state.groups.with_saved_exclusions(state.groups.assignments, excluded)

    def write() -> None:
        change_settings(state, "weight_decay", state.settings, assignments)  # the last thing that can refuse
        state.partly_restored = True
        views.adopt(state, saved_views)
        for parameter in state.parameters.values():
            if parameter in matched:
                write_record(parameter.state, matched[parameter], steps)
            else:
                parameter.state.reset(steps)
        state.scalars.assign(scalars)
        if isinstance(state.rate, VariableRate) and "learning_rate" in snapshot.scalars:
            state.rate.assign(snapshot.scalars["learning_rate"])
        state.added.restore(snapshot.added, added)
        state.window.restore(snapshot.window, window)
        state.needs_resume = True
        state.deferred, state.iteration_when_finalized = tuple(deferred), scalars["iteration"]
        state.write_tables()
        if write_extra:
            write_extra()
        state.partly_restored = False

    detached(write)
    _replay_under_a_trace(state, matched)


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
    """The function that writes `extra`, which has been found to fit."""
    matched, unmatched = _match(state, extra, strict=False)
    added = match_added(state.added, extra.added)
    window = match_added(state.window, extra.window)
    whole = {parameter: record for parameter, record in matched.items() if record.is_frozen or record.slots}
    for parameter, record in matched.items():
        (check_record if parameter in whole else check_backup)(parameter, record)
    steps = extra.scalars["iteration"] // state.accumulation_steps

    def write() -> list[ParameterState]:
        for parameter in state.parameters.values():
            record = matched.get(parameter)
            if record and parameter in whole:
                write_record(parameter.state, record, steps)
            else:
                parameter.state.last_step = None
                _write_backup_and_mark(parameter.state, record, steps)
        frozen = [_deferred(state, record, steps, unverified=False) for record in unmatched if record.is_frozen]
        others = [each for each in state.deferred if not (extra.records and deferred_record(each, steps).is_frozen)]
        state.deferred = (*others, *frozen)
        if isinstance(state.rate, VariableRate) and "learning_rate" in extra.scalars:
            state.rate.assign(extra.scalars["learning_rate"])
        if extra.added:
            state.added.restore(extra.added, added)
        state.window.restore(extra.window, window)
        state.needs_resume = True
        state.write_tables()
        return [*(each.state for each in whole), *(each.state for each in frozen)]

    return write


def _replay_under_a_trace(state: OptimizerState, records: Mapping[Parameter, Record]) -> None:
    """A trace may run again with no call of `apply`, which is what makes up for missed steps otherwise."""
    behind = [parameter for parameter in state.parameters.values() if parameter.state.last_step is not None]
    if behind and state.is_traced():
        _warn_of_other_weights({parameter: records[parameter] for parameter in behind if parameter in records})
        replay_missed_steps(state)


def _warn_of_other_weights(records: Mapping[Parameter, Record]) -> None:
    for parameter, record in records.items():
        saved = record.identity.fingerprint
        if parameter.config.average and saved is not None and saved != fingerprint(parameter.value):
            warnings.warn(
                f"{parameter.info.path} was frozen for some steps, which its average must make up for, but it does not "
                "hold the saved weights yet. Restore once more, or restore before the first step is traced.",
                stacklevel=3,
            )
            return


def write_record(target: ParameterState, record: Record, steps: int) -> None:
    """One array at a time. Call it detached."""
    for name, slot in without_scales(target.specs).items():
        if name == LISTED and name not in record.slots:  # rows that were accumulated without a mask all count
            target.write(name, 1.0)
        elif name not in record.slots:  # it was saved without `catch_up`, so no row is behind
            target.write(name, slot.initial)
        else:
            values = converted(record.slots, name, target.specs)
            for stored in list(values):
                target.write(stored, values.pop(stored))  # freed before the next is read
    target.first_step, target.last_step = record.first_step, None if record.last_step == steps else record.last_step
    _write_backup_and_mark(target, record, steps)


def _write_backup_and_mark(target: ParameterState, record: Record | None, steps: int) -> None:
    target.backup = None
    target.mark = None
    if record and record.backup:
        values = {name: np.array(value) for name, value in record.backup.items()}
        target.backup = WeightBackup(values, steps, record.identity.fingerprint, record.stash_checksum)
    if record and record.checksum is not None:
        target.mark = Mark(record.checksum, steps)


def _stored_type(name: str) -> tf.DType:
    return tf.as_dtype(name if "float" in name or name == "int8" else "float64")


def _deferred(state: OptimizerState, record: Record, steps: int, unverified: bool) -> DeferredParameter:
    specs = [SlotSpec(name, 0, tuple(x.shape), False, _stored_type(x.dtype)) for name, x in record.slots.items()]
    with keras.name_scope(state.name):
        on_host = ParameterState(record.identity.path, specs)
    write_record(on_host, record, steps)
    on_host.last_step = steps if record.last_step is None else record.last_step
    return DeferredParameter(
        record.identity, record.algorithm, on_host, record.excluded, unverified, record.kind, record.axes
    )


def _warn_of_differences(state: OptimizerState, snapshot: Snapshot) -> None:
    with tf.init_scope():
        own = state.saved_learning_rate()
    rate = 0.0 if own is None else float(own)
    saved_rate = snapshot.scalars.get("learning_rate", rate)
    if own is not None and not np.isclose(saved_rate, rate, rtol=1e-6, atol=0):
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
