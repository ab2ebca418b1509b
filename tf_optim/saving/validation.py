"""Whether saved state fits an optimizer and its variables. These raise with the first mismatch, and change nothing."""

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
from tf_optim._structure.identity import Identity, identify
from tf_optim._structure.matching import match
from tf_optim._update import averaging, history, lookahead
from tf_optim._update.algorithm import CUSTOM
from tf_optim._update.blocks import scales_shape
from tf_optim._update.quantization import SCALES, is_quantized, without_scales
from tf_optim.rule import REFRESH_IN, Shape
from tf_optim.saving.snapshot import Record, Snapshot

AFRESH = "To start afresh from these weights, load them before `compile`, or call `optimizer.reset_state()`."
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
_COUNTS = ("started", "product", "peak_rate", "worth", REFRESH_IN, averaging.STARTED, lookahead.STARTED, history.CLOCK)


def _mismatch(cause: object) -> ValueError:
    return ValueError(f"The saved optimizer state does not fit. {cause} {AFRESH}")


def check_snapshot(state: OptimizerState, snapshot: Snapshot) -> None:
    """The checks that need no variables."""
    if snapshot.accumulation != state.accumulation_steps:
        raise ValueError(
            f"The optimizer state was saved with `gradient_accumulation_steps` {snapshot.accumulation}, "
            f"not {state.accumulation_steps}. {AFRESH}"
        )
    algorithms = {algorithm.name for algorithm in state.algorithms}
    steps = snapshot.scalars["iteration"] // snapshot.accumulation
    for record in snapshot.records:
        path = record.identity.path
        if record.identity.trainable and record.algorithm not in algorithms:
            raise _mismatch(f"It has {record.algorithm}'s state for {path}, but no group here has that algorithm.")
        _check_scales(record)
        _check_values(record)
        for name, step in (("first_step", record.first_step), ("last_step", record.last_step)):
            if step is not None and step > steps:
                raise _mismatch(f"The `{name}` of {path} is {step}, after {steps} steps in all.")
    if extra := sorted(snapshot.scalars.keys() - state.scalars.variables.keys()):
        raise _mismatch(f"It has the scalars {extra}, which none of this optimizer's algorithms has.")
    used = {record.algorithm for record in snapshot.records if record.identity.trainable}
    needed = (x for algorithm, own in state.shared_scalars.items() if algorithm.name in used for x in own.values())
    if missing := [x.name for x in needed if x.name not in snapshot.scalars and not x.appended]:
        raise _mismatch(f"It lacks the scalars {missing}.")
    slots = (value for record in snapshot.records for value in record.slots.values())
    check_shared_scalars(state, snapshot.scalars, slots)
    _check_tallies(snapshot)


def _check_tallies(snapshot: Snapshot) -> None:
    for record in snapshot.window:
        if record.from_reference:
            continue
        tally = np.asarray(record.value)
        if tally.shape != (2,) or not np.isfinite(tally).all() or (tally < (0, -snapshot.accumulation)).any():
            raise ValueError(f"The saved optimizer state is damaged: the weights of its micro-batches are {tally}.")


def check_shared_scalars(state: OptimizerState, values: Mapping[str, Any], slots: Iterable[Any]) -> None:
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
                if not math.isfinite(value) and not all(np.isfinite(np.asarray(slot)).all() for slot in slots):
                    return
                raise ValueError(f"The saved optimizer state is damaged: {error}") from None


def _check_scales(record: Record) -> None:
    for name, codes in record.slots.items():
        if is_quantized(codes):
            scales, shapes = record.slots.get(name + SCALES), [scales_shape(codes.shape, x) for x in (True, False)]
            if scales is None or scales.shape not in shapes or "float" not in scales.dtype or 0 in codes.shape:
                raise ValueError(
                    f"The saved optimizer state is damaged: the int8 slot {name!r} of {record.identity.path} needs "
                    f"{name + SCALES!r}, of floats in the shape {shapes[0]} or {shapes[1]}."
                )


def _check_values(record: Record) -> None:
    """Refuses values that no run of a built-in algorithm can have saved."""
    if record.algorithm.startswith(CUSTOM):
        return
    for name, value in record.slots.items():
        if name in _SQUARES and not is_quantized(value) and value.has_negative:
            cause = "has a negative value"
        elif name in _COUNTS and not np.isfinite(np.asarray(value)).all():
            cause = "is not finite"
        else:
            continue
        raise ValueError(f"The saved optimizer state is damaged: the slot {name!r} of {record.identity.path} {cause}.")


def match_variables(saved: Sequence[Identity], variables: Sequence[Any], strict: bool) -> dict[int, int]:
    """For each index of `variables` that has one, its index in `saved`.

    With `strict`, it is an error if a variable and a trainable saved one are both left over.
    """
    if not saved or not variables:
        return {}
    current = identify(variables, fingerprints=True)
    try:
        pairs = match(saved, current)
    except ValueError as error:
        raise _mismatch(error) from None
    taken = set(pairs.values())
    lost = [identity for j, identity in enumerate(saved) if j not in taken and identity.trainable]
    if strict and lost and len(pairs) < len(variables):
        unmatched = next(identity for i, identity in enumerate(current) if i not in pairs)
        raise _mismatch(f"The variable {unmatched} has no saved state, and the saved {lost[0]} no variable.")
    return pairs


def match_added(variables: AddedVariables, saved: Sequence[AddedRecord]) -> dict[int, int]:
    try:
        return variables.match(saved)
    except ValueError as error:
        raise _mismatch(error) from None


def check_backup(parameter: Parameter, record: Record) -> None:
    saved, needed = {name: tuple(value.shape) for name, value in record.backup.items()}, parameter.backup_specs
    if saved and saved != needed:
        raise _mismatch(f"The `stash` of {parameter.info.path} has {saved}, but this optimizer needs {needed}.")


def _slot_shapes(parameter: Parameter, record: Record) -> tuple[dict[str, Shape], dict[str, Shape]]:
    """The needed ones and the saved ones."""
    needed, saved = (
        {name: tuple(slot.shape) for name, slot in without_scales(slots).items()}
        for slots in ({slot.name: slot for slot in parameter.specs}, record.slots)
    )
    if LISTED not in needed.keys() & saved.keys():  # the mask comes and goes with `lazy`
        needed.pop(LISTED, None)
        saved.pop(LISTED, None)
    if history.CLOCK not in needed.keys() & saved.keys():  # and these with `catch_up`
        needed, saved = ({k: v for k, v in each.items() if k not in history.SLOTS} for each in (needed, saved))
    return needed, saved


def slots_fit(parameter: Parameter, record: Record) -> bool:
    needed, saved = _slot_shapes(parameter, record)
    return needed == saved


def check_record(parameter: Parameter, record: Record) -> None:
    if record.algorithm != (own := parameter.config.algorithm.name):
        raise _mismatch(f"It has {record.algorithm}'s state for {parameter.info.path}, which {own} trains here.")
    needed, saved = _slot_shapes(parameter, record)
    if needed != saved:
        raise _mismatch(f"For {parameter.info.path} it has {saved}, but this optimizer's settings need {needed}.")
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
        slots = {name: tf.constant(np.asarray(record.slots[name])) for name in (history.CLOCK, history.VISITS)}
        return bool(history.History(record.identity.shape[0], slots).has_rows_behind())
