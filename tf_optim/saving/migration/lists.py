"""Reads a plain list of arrays from an earlier release.

Such a list has no version, so only its shapes tell.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tf_optim._state.optimizer_state import OptimizerState
from tf_optim._state.parameter import Parameter
from tf_optim._structure.names import Layout
from tf_optim._update import averaging, history
from tf_optim._update.quantization import without_scales
from tf_optim.saving import views
from tf_optim.saving.migration.layouts import format_1_layout
from tf_optim.saving.order import leading_scalars
from tf_optim.saving.snapshot import Snapshot


def readings_of_list(
    state: OptimizerState, expected: Snapshot, values: list[Any]
) -> Iterator[tuple[Snapshot, list[Any]]]:
    """Yields other ways to read a list that does not have the arrays of `expected`.

    Each is a snapshot to expect instead, and the values for it.
    """
    yield _without_history_of_averages(expected), values
    yield from _with_first_steps(expected, values)
    in_old_views = _in_format_1_views(state, expected, values[len(leading_scalars(state)) :])
    yield in_old_views, values
    yield from _with_first_steps(in_old_views, values)


def _without_history_of_averages(expected: Snapshot) -> Snapshot:
    """Returns `expected` for release 0.2.0, in which a table with an average did not catch up."""
    records = []
    for record in expected.records:
        dropped = history.SLOTS if averaging.AVERAGE in record.slots else ()
        slots = {name: value for name, value in record.slots.items() if name not in dropped}
        records.append(replace(record, slots=slots))
    return replace(expected, records=records)


def _with_first_steps(
    expected: Snapshot, values: list[Any]
) -> Iterator[tuple[Snapshot, list[Any]]]:
    """Yields the reading in which the last array has all variables' first steps, if it may.

    That release appended it unless they were all 0.
    """
    if values and values[-1].dtype == np.int64 and values[-1].shape == (len(expected.records),):
        pairs = zip(expected.records, values[-1].tolist(), strict=True)
        records = [replace(record, first_step=step) for record, step in pairs]
        yield replace(expected, records=records), values[:-1]


def _in_format_1_views(state: OptimizerState, expected: Snapshot, slots: Sequence[Any]) -> Snapshot:
    """Returns `expected` with that release's matrix views, as far as the list's `slots`
    fit them.
    """
    records = list(expected.records)
    start = 0
    for index, parameter in enumerate(state.parameters.values()):
        if parameter.config.rule.specialize:
            layout = format_1_layout(parameter.info.path, len(parameter.info.shape))
            arrays = _fitting_slots(state, parameter, layout, slots[start:])
            if arrays is not None:
                records[index] = replace(records[index], slots=arrays, layout=layout, head=None)
        start += len(without_scales(records[index].slots))
    return replace(expected, records=records)


def _fitting_slots(
    state: OptimizerState, parameter: Parameter, layout: Layout, slots: Sequence[Any]
) -> dict[str, Any] | None:
    """Returns the first of `slots` by name, if they fit the variable with this layout, as the head
    or not.
    """
    assignment = state.groups.assignments.of(parameter.variable)
    options = []
    for view in views.candidates(state, parameter, assignment, layout, head=None):
        options.append(without_scales({spec.name: spec for spec in view.parameter.specs}))

    for specs in sorted(options, key=len, reverse=True):
        arrays = dict(zip(specs, slots, strict=False))
        has_shapes = [x.shape for x in arrays.values()] == [spec.shape for spec in specs.values()]
        # Only its signs tell the next variable's momentum from this one's second moment.
        if has_shapes and np.all(arrays.get("velocity", 0) >= 0):
            return arrays
    return None
