"""Checks that saved state fits an optimizer and its variables.

Each function raises at the first mismatch, and changes nothing.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim._state.added import AddedRecord, AddedVariables
from tf_optim._state.listed_rows import LISTED
from tf_optim._state.optimizer_state import OptimizerState
from tf_optim._state.parameter import Parameter
from tf_optim._structure.claims import Claim, Item, claim
from tf_optim._structure.identity import identify
from tf_optim._structure.matching import OtherRowsError
from tf_optim._update import averaging, history, lookahead
from tf_optim._update.algorithm import CUSTOM
from tf_optim._update.quantization import is_quantized, without_scales
from tf_optim.rule import REFRESH_IN, Shape
from tf_optim.saving.reading import StoredArray
from tf_optim.saving.snapshot import Record, Snapshot

AFRESH = (
    "To start afresh from these weights, load them before `compile`, or call "
    "`optimizer.reset_state()`."
)
WARM_START = (
    "To go on with a table that has another number of rows, load into a model of the saved size, "
    "and call `tf_optim.warm_start(new_model, loaded_model)`."
)
# The built-in algorithms' slots that hold magnitudes, and those that do not depend on any gradient.
_SQUARES = (
    "velocity",
    "velocity_hat",
    "accumulator",
    "norm",
    "accumulated_grad",
    "accumulated_delta",
    "rows",
    "columns",
)
_COUNTS = (
    "started",
    "product",
    "peak_rate",
    "worth",
    REFRESH_IN,
    averaging.STARTED,
    lookahead.STARTED,
    history.CLOCK,
)


def _mismatch(cause: object) -> ValueError:
    return ValueError(f"The saved optimizer state does not fit. {cause} {AFRESH}")


def check_snapshot(state: OptimizerState, snapshot: Snapshot) -> None:
    """Makes the checks that need no variables."""
    if snapshot.accumulation != state.accumulation_steps:
        raise ValueError(
            "The optimizer state was saved with `gradient_accumulation_steps` "
            f"{snapshot.accumulation}, not {state.accumulation_steps}. {AFRESH}"
        )

    algorithms = {algorithm.name for algorithm in state.algorithms}
    for record in snapshot.records:
        path = record.identity.path
        if record.identity.trainable and record.algorithm not in algorithms:
            raise _mismatch(
                f"It has {record.algorithm}'s state for {path}, but no group here has that "
                "algorithm."
            )
        _check_values(record)
        for name, step in (("first_step", record.first_step), ("last_step", record.last_step)):
            if step is not None and step > snapshot.steps:
                raise _mismatch(
                    f"The `{name}` of {path} is {step}, after {snapshot.steps} steps in all."
                )

    _check_scalar_names(state, snapshot)
    slots = (value for record in snapshot.records for value in record.slots.values())
    check_shared_scalars(state, snapshot.scalars, slots)
    _check_tallies(snapshot)


def _check_scalar_names(state: OptimizerState, snapshot: Snapshot) -> None:
    if extra := sorted(snapshot.scalars.keys() - state.scalars.variables.keys()):
        raise _mismatch(
            f"It has the scalars {extra}, which none of this optimizer's algorithms has."
        )

    in_use = {record.algorithm for record in snapshot.records if record.identity.trainable}
    for algorithm, scalars in state.shared_scalars.items():
        missing = [
            scalar.name for scalar in scalars.values() if scalar.name not in snapshot.scalars
        ]
        if missing and algorithm.name in in_use:
            raise _mismatch(f"It lacks the scalars {missing}.")


def claim_state(saved: Sequence[Item], variables: Sequence[Any], strict: bool) -> Claim[Item]:
    """Finds the saved state of `variables`, as `claim` does."""
    if not saved:  # fingerprints cost a read of each variable
        return Claim({}, [])
    try:
        return claim(saved, identify(variables, fingerprints=True), strict)
    except OtherRowsError as error:
        raise _mismatch(f"{error} {WARM_START}") from None
    except ValueError as error:
        raise _mismatch(error) from None


def claim_added(variables: AddedVariables, saved: Sequence[AddedRecord]) -> Claim[AddedRecord]:
    """Finds the saved values of a subclass's variables, or of the window's."""
    try:
        return variables.claim(saved)
    except ValueError as error:
        raise _mismatch(error) from None


def _check_tallies(snapshot: Snapshot) -> None:
    for record in snapshot.window:
        if record.from_reference:
            continue
        tally = np.asarray(record.value)
        if (
            tally.shape != (2,)
            or not np.isfinite(tally).all()
            or (tally < (0, -snapshot.accumulation)).any()
        ):
            raise ValueError(
                "The saved optimizer state is damaged: the weights of its micro-batches are "
                f"{tally}."
            )


def check_shared_scalars(
    state: OptimizerState, values: Mapping[str, Any], slots: Iterable[Any]
) -> None:
    """Raises if a saved scalar of an algorithm, such as Prodigy's estimate, is outside its range.

    A run that has diverged has NaN in its scalars and in its `slots`. That is no damage.
    """
    for algorithm, scalars in state.shared_scalars.items():
        assert algorithm.rule.reduction
        for name, allowed in algorithm.rule.reduction.ranges.items():
            saved_name = scalars[name].name
            value = values.get(saved_name, scalars[name].initial)
            try:
                allowed.check(saved_name, value)
            except (TypeError, ValueError) as error:
                if not math.isfinite(value) and not all(
                    np.isfinite(np.asarray(slot)).all() for slot in slots
                ):
                    return
                raise ValueError(f"The saved optimizer state is damaged: {error}") from None


def _check_values(record: Record) -> None:
    """Refuses values that no run of a built-in algorithm can have saved."""
    for name, value in record.slots.items():
        if fault := fault_of_slot(record.algorithm, name, value):
            raise ValueError(
                f"The saved optimizer state is damaged: the slot {name!r} of "
                f"{record.identity.path} {fault}."
            )


def fault_of_slot(algorithm: str, name: str, value: StoredArray) -> str | None:
    """Says what is wrong with a slot's value, if no run of a built-in algorithm can have it."""
    if algorithm.startswith(CUSTOM):
        return None
    if name in _SQUARES and not is_quantized(value) and value.has_negative:
        return "has a negative value"
    if name in _COUNTS and not np.isfinite(np.asarray(value)).all():
        return "is not finite"
    return None


def check_backup(parameter: Parameter, record: Record) -> None:
    saved = {name: tuple(value.shape) for name, value in record.backup.items()}
    needed = parameter.backup_specs
    if saved and saved != needed:
        raise _mismatch(
            f"The `stash` of {parameter.info.path} has {saved}, but this optimizer needs {needed}."
        )


def _slot_shapes(parameter: Parameter, record: Record) -> tuple[dict[str, Shape], dict[str, Shape]]:
    """Returns the shapes of the slots that the parameter needs, and of those that the
    record has.
    """
    needed = without_scales({slot.name: slot for slot in parameter.specs})
    saved = without_scales(record.slots)

    # The mask comes and goes with `lazy`, and the history with `catch_up`.
    optional = set()
    in_both = needed.keys() & saved.keys()
    if LISTED not in in_both:
        optional.add(LISTED)
    if history.CLOCK not in in_both:
        optional.update(history.SLOTS)

    def shapes(slots: Mapping[str, Any]) -> dict[str, Shape]:
        return {name: tuple(slot.shape) for name, slot in slots.items() if name not in optional}

    return shapes(needed), shapes(saved)


def slots_fit(parameter: Parameter, record: Record) -> bool:
    needed, saved = _slot_shapes(parameter, record)
    return needed == saved


def check_record(parameter: Parameter, record: Record) -> None:
    """Raises unless the record has the parameter's algorithm and slots."""
    algorithm = parameter.config.algorithm.name
    if record.algorithm != algorithm:
        raise _mismatch(
            f"It has {record.algorithm}'s state for {parameter.info.path}, which {algorithm} "
            "trains here."
        )
    needed, saved = _slot_shapes(parameter, record)
    if needed != saved:
        raise _mismatch(
            f"For {parameter.info.path} it has {saved}, but this optimizer's settings need "
            f"{needed}."
        )
    if not parameter.config.catch_up and _has_rows_behind(record):
        raise _mismatch(
            f"Rows of {parameter.info.path} have yet to catch up. Load it with `catch_up=True`; "
            "after `finalize_variable_values` it can be saved for use without."
        )
    check_backup(parameter, record)


def _has_rows_behind(record: Record) -> bool:
    if not {history.CLOCK, history.VISITS} <= record.slots.keys():
        return False
    with tf.init_scope():
        slots = {
            name: tf.constant(np.asarray(record.slots[name]))
            for name in (history.CLOCK, history.VISITS)
        }
        return bool(history.History(record.identity.shape[0], slots).has_rows_behind())
