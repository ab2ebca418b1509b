"""A resumed run keeps the view that its rule took of each variable, since the saved state was made
in that view.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import keras

from tf_optim._groups.assignment import Assignment
from tf_optim._state.optimizer_state import OptimizerState
from tf_optim._state.parameter import Parameter
from tf_optim._structure.names import Layout
from tf_optim.saving.snapshot import Record
from tf_optim.saving.validation import slots_fit


class View(NamedTuple):
    """Another assignment for a variable, and the parameter that follows from it."""

    assignment: Assignment
    parameter: Parameter


def candidates(
    state: OptimizerState,
    parameter: Parameter,
    assignment: Assignment,
    layout: Layout,
    head: bool | None,
) -> Iterator[View]:
    """Yields the views that have a saved layout.

    If `head` is None there are two, the present one first.
    """
    heads = [assignment.head, not assignment.head] if head is None else [head]
    for is_head in heads:
        saved = assignment._replace(head=is_head, layout=layout)
        yield View(saved, state.new_parameter(parameter.variable, saved))


def saved_view(
    state: OptimizerState, parameter: Parameter, assignment: Assignment, record: Record
) -> View | None:
    """Returns the view that `record` was saved in, or None if that is the present one or the record
    fits none.
    """
    if not parameter.config.rule.specialize:
        return None
    for view in candidates(state, parameter, assignment, record.layout, record.head):
        if slots_fit(view.parameter, record):
            differs = view.parameter.config.static_settings != parameter.config.static_settings
            return view if differs else None
    return None


def saved_views(
    state: OptimizerState, records: Mapping[Parameter, Record]
) -> dict[Parameter, View]:
    """Returns the views that built parameters must take in order to load their records."""
    views = {}
    for parameter, record in records.items():
        assignment = state.groups.assignments.of(parameter.variable)
        if view := saved_view(state, parameter, assignment, record):
            views[parameter] = view
    if not views or not state.is_traced():
        return views

    # A traced step has its views built in. The state can still be loaded if its slots are the same.
    misfits = [parameter for parameter in views if not slots_fit(parameter, records[parameter])]
    example = (misfits or list(views))[0]
    message = (
        f"The optimizer state was saved with another matrix view of {example.info.path} than the "
        "traced training step has. To resume with it, load before the first step, or after another "
        "`model.compile`."
    )
    if misfits:
        raise ValueError(message)
    warnings.warn(message, stacklevel=4)
    return {}


def adopt(state: OptimizerState, views: Mapping[Parameter, View]) -> None:
    """Gives parameters their views. Call it detached, and then write their state and the tables."""
    present = state.groups.assignments
    changed = []
    for parameter, view in views.items():
        assignment = view.assignment._replace(excluded=present.of(parameter.variable).excluded)
        new = state.new_parameter(parameter.variable, assignment)
        needs_other_slots = new.specs != parameter.specs
        parameter.info = new.info
        parameter.options = new.options
        parameter.config = new.config
        if needs_other_slots:
            with keras.name_scope(state.name):
                parameter.allocate(first_step=0)
        changed.append((parameter.variable, assignment))
    state.groups.assignments = present.replacing(changed)
