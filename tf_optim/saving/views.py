"""A resumed run keeps the view that its rule took of each variable, since the saved state was made in that view."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from tf_optim._groups import Assignment
from tf_optim._state.optimizer_state import OptimizerState
from tf_optim._state.parameter import Parameter
from tf_optim._update.quantization import without_scales
from tf_optim.rule.parameter_info import HEAD
from tf_optim.saving.snapshot import Record, Snapshot
from tf_optim.saving.validation import slots_fit

Views = Mapping[Parameter, tuple[Assignment, Parameter]]  # what takes the place of each parameter


def candidates(
    state: OptimizerState, parameter: Parameter, assignment: Assignment, kind: str | None, axes: str | None
) -> Iterator[tuple[Assignment, Parameter]]:
    """The parameter with a saved kind and axes. Only its slots tell whether it was taken for the head."""
    for head in (assignment.head, not assignment.head) if kind is None else (kind == HEAD,):
        saved = assignment._replace(head=head, kind=kind, axes=axes)
        yield saved, state.new_parameter(parameter.variable, saved)


def saved_view(
    state: OptimizerState, parameter: Parameter, assignment: Assignment, record: Record
) -> tuple[Assignment, Parameter] | None:
    """None if the rule sees the variable as it did when `record` was saved, or if the record fits no view."""
    info = parameter.info
    if not parameter.config.rule.specialize or (record.kind and (record.kind, record.axes) == (info.kind, info.axes)):
        return None
    options = candidates(state, parameter, assignment, record.kind, record.axes)
    found = next((each for each in options if slots_fit(each[1], record)), None)
    return found if found and found[1].config.static_settings != parameter.config.static_settings else None


def saved_views(state: OptimizerState, records: Mapping[Parameter, Record]) -> Views:
    """For built parameters. A traced step has its views built in, so none can change while one exists."""
    assignments = state.groups.assignments
    found = {x: saved_view(state, x, assignments.of(x.variable), record) for x, record in records.items()}
    views = {parameter: view for parameter, view in found.items() if view}
    if not (views and state.is_traced()):
        return views
    misfits = [parameter for parameter in views if not slots_fit(parameter, records[parameter])]
    message = (
        f"The optimizer state was saved with another matrix view of {(misfits or list(views))[0].info.path} than the "
        "traced training step has. To resume with it, load before the first step, or after another `model.compile`."
    )
    if misfits:
        raise ValueError(message)
    warnings.warn(message, stacklevel=4)
    return {}


def adopt(state: OptimizerState, views: Views) -> None:
    """Call it detached, and then write each parameter's state and the tables."""
    present, changed = state.groups.assignments, []
    for parameter, (saved, _) in views.items():
        assignment = saved._replace(excluded=present.of(parameter.variable).excluded)
        new, specs = state.new_parameter(parameter.variable, assignment), parameter.specs
        parameter.info, parameter.options, parameter.config = new.info, new.options, new.config
        if new.specs != specs:
            with keras.name_scope(state.name):
                parameter.allocate(first_step=0)
        changed.append((parameter.variable, assignment))
    state.groups.assignments = present.replacing(changed)


def in_released_views(state: OptimizerState, present: Snapshot, slots: Sequence[Any]) -> Snapshot:
    """`present` with the views of the first release, as far as the arrays of a list from that release fit them."""
    records, start = list(present.records), 0
    for index, parameter in enumerate(state.parameters.values()):
        assignment = state.groups.assignments.of(parameter.variable)
        options = [
            without_scales({spec.name: spec for spec in new.specs}).values()
            for _, new in candidates(state, parameter, assignment, None, None)
        ]
        for specs in sorted(options, key=len, reverse=True) if parameter.config.rule.specialize else ():
            arrays = dict(zip((spec.name for spec in specs), slots[start:], strict=False))
            # Only its signs tell the next variable's momentum from this one's second moment.
            if [x.shape for x in arrays.values()] == [x.shape for x in specs] and np.all(
                arrays.get("velocity", 0) >= 0
            ):
                records[index] = replace(records[index], slots=arrays, kind=None, axes=None)
                break
        start += len(without_scales(records[index].slots))
    return replace(present, records=records)
