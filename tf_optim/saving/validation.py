"""Whether saved state fits an optimizer and its variables. These raise with the first mismatch, and change nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..state.optimizer_state import OptimizerState
from ..state.parameter import Parameter
from ..state.parameter_state import LISTED
from ..structure.identity import Identity, identify
from ..structure.matching import match
from .snapshot import Record, Snapshot

AFRESH = "To start afresh from these weights, load them before `compile`, or call `optimizer.reset_state()`."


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
    steps = int(snapshot.scalars["iteration"]) // snapshot.accumulation
    for record in snapshot.records:
        path, last_step = record.identity.path, record.last_step
        if record.identity.trainable and record.algorithm not in algorithms:
            raise _mismatch(f"It has {record.algorithm}'s state for {path}, but no group here has that algorithm.")
        if last_step is not None and not (isinstance(last_step, int) and 0 <= last_step <= steps):
            raise _mismatch(f"The `last_step` of {path} is {last_step!r}, after {steps} steps in all.")
    if extra := sorted(snapshot.scalars.keys() - state.scalars.variables.keys()):
        raise _mismatch(f"It has the scalars {extra}, which none of this optimizer's algorithms has.")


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


def check_record(parameter: Parameter, record: Record) -> None:
    if record.algorithm != (own := parameter.config.algorithm.name):
        raise _mismatch(f"It has {record.algorithm}'s state for {parameter.info.path}, which {own} trains here.")
    needed = {slot.name: slot.shape for slot in parameter.specs if slot.name != LISTED}
    saved = {name: tuple(value.shape) for name, value in record.slots.items() if name != LISTED}
    if needed != saved:
        raise _mismatch(f"For {parameter.info.path} it has {saved}, but this optimizer's settings need {needed}.")
