"""Notices weights that the user has replaced, and drops the state that would undo that.

Moments stay, as they do in Keras. What goes is the state that holds the old weights or a step
from them: averages, Lookahead's slow weights, rounding errors and a partly accumulated gradient.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from tf_optim._state.optimizer_state import OptimizerState
from tf_optim._state.parameter import Parameter
from tf_optim._state.parameter_state import Mark
from tf_optim._structure.identity import checksum
from tf_optim._update import averaging, lookahead
from tf_optim._update.precision import COMPENSATION
from tf_optim._update.quantization import SCALES
from tf_optim._utils.scopes import detached


def _pulling_slots(parameter: Parameter, with_average: bool) -> list[str]:
    """Returns the slots that pull the weights toward earlier ones.

    `use_ema` counts only `with_average`.
    """
    names = [lookahead.STARTED, *parameter.config.rule.restarts]
    if with_average or parameter.config.swa:
        names.append(averaging.STARTED)
    return [name for name in names if name in parameter.state.specs]


def mark(
    state: OptimizerState, parameters: Iterable[Parameter], with_average: bool, final: bool
) -> None:
    """Records the training weights of those parameters whose state depends on them.

    A gradient or a rounding error is not worth a pass over a table in every epoch, so these count
    only when the run is `final`.
    """
    steps = state.steps
    is_accumulating = state.is_accumulating
    for parameter in parameters:
        has_leftovers = is_accumulating or COMPENSATION in parameter.state.specs
        needed = _pulling_slots(parameter, with_average) or (final and has_leftovers)
        if needed and parameter.state.marked_checksum(steps) is None:
            parameter.state.mark = Mark(checksum(parameter.value), steps)


def differs_from_mark(parameter: Parameter, steps: int) -> bool:
    """Returns whether the variable is known to hold other weights than those that training has
    left.
    """
    marked = parameter.state.marked_checksum(steps)
    return marked is not None and marked != checksum(parameter.value)


def restart_elements(parameter: Parameter, edited: Any, weights: Any) -> None:
    """Makes the state start from `weights` for the elements that the mask `edited` picks.

    Call it detached.
    """
    slots = parameter.state
    values = dict.fromkeys((averaging.AVERAGE, lookahead.SLOW), weights)
    values.update(dict.fromkeys((COMPENSATION, *parameter.config.rule.offsets), 0))
    for name in values.keys() & slots.specs.keys():
        old = slots.read(name).numpy()
        slots.write(name, np.where(edited, np.asarray(values[name]).astype(old.dtype), old))
    if slots.mark:
        slots.mark = slots.mark._replace(checksum=checksum(parameter.value))


def restart_replaced(
    state: OptimizerState, parameters: Iterable[Parameter], with_average: bool
) -> None:
    """Makes the state of replaced weights start from them.

    The model must not hold averaged weights.
    """

    def restart(parameter: Parameter) -> None:
        slots = parameter.state
        for name in (*_pulling_slots(parameter, with_average), COMPENSATION, *slots.accumulators):
            for stored in slots.specs.keys() & {name, name + SCALES}:
                slots.write(stored, slots.specs[stored].initial)
        state.window.clear_sums_of(parameter.variable)
        slots.mark = None

    steps = state.steps
    for parameter in parameters:
        if differs_from_mark(parameter, steps):
            detached(restart, parameter)
