"""Changing a setting during a run.

It takes effect, also in a step that is already traced, or it raises.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from tf_optim._groups import Assignments
from tf_optim._state.optimizer_state import OptimizerState
from tf_optim._state.parameter import Parameter
from tf_optim._state.reductions import shared_scalars
from tf_optim._utils import rates
from tf_optim._utils.scheduled import scheduled_in
from tf_optim.arguments.common import Fixed, names_fixed, switched_on


def set_learning_rate(state: OptimizerState, value: Any) -> None:
    """Does what `optimizer.learning_rate = value` means."""
    # The value of a variable or a traced tensor is only copied, and cannot be checked here.
    is_live = tf.is_symbolic_tensor(value) or isinstance(value, keras.Variable | tf.Variable)
    if not is_live:
        value = rates.checked_rate("learning_rate", value)

    if not is_live and callable(value):
        _set_schedule(state, value)
    elif isinstance(state.rate, rates.VariableRate):
        state.rate.assign(value)
    elif callable(state.rate):
        raise TypeError(
            "This optimizer's learning rate is a schedule or a callable, so it cannot be set to a "
            "number. Create the optimizer with a number if a callback is to change the rate."
        )
    else:
        state.scalars["learning_rate"].assign(rates.as_float64(value))
        if not is_live and not state.in_fit:
            # A callback's change is a part of the run, which `reset_state` forgets.
            state.rate = value


def _set_schedule(state: OptimizerState, schedule: rates.Rate) -> None:
    if schedule is state.rate:
        return
    state.refuse_if_traced("learning_rate")
    state.rate = schedule
    state.rate_is_number = False
    # Groups with a number as `lr` no longer follow it.
    change_settings(state, "learning_rate", state.settings)


def add_exclusions(state: OptimizerState, var_list: Any, var_names: Any) -> None:
    exclusions = state.groups.exclusions.adding(var_list, var_names)
    change_settings(state, "weight_decay", state.settings, state.groups.with_exclusions(exclusions))
    state.groups.exclusions = exclusions


def change_settings(
    state: OptimizerState,
    what: str,
    settings: Mapping[str, Any],
    assignments: Assignments | None = None,
) -> None:
    """Adopts settings, or assignments, in which `what` has changed, or raises and
    changes nothing.
    """
    assignments = state.groups.assignments if assignments is None else assignments
    if shared_scalars(state.algorithm, settings, state.groups) != state.shared_scalars:
        raise ValueError(
            f"`{what}` sets the starting state. Pass it to the constructor of a new optimizer."
        )
    changes = []
    for old in state.parameters.values():
        new = state.new_parameter(old.variable, assignments.of(old.variable), settings)
        if _needs_other_state(old, new, what):
            raise ValueError(
                f"This change of `{what}` needs other state than the optimizer was built with. "
                "Pass it to the constructor of a new optimizer."
            )
        new.config = replace(new.config, rule_slots=old.config.rule_slots)
        new.had_sparse_gradient = old.had_sparse_gradient
        changes.append((old, new))
    if any(_built_into_a_trace(old) != _built_into_a_trace(new) for old, new in changes):
        state.refuse_if_traced(what)
    state.settings = settings
    state.groups.assignments = assignments
    for old, new in changes:
        old.options = new.options
        old.config = new.config
    state.write_tables()


def _needs_other_state(old: Parameter, new: Parameter, what: str) -> bool:
    """Returns whether the state that `old` has cannot serve `new`."""
    if not set(new.specs) <= set(old.state.specs.values()):
        return True
    if len(old.shards) > 1 and not new.config.rowwise:
        return True
    if any(
        new.options.settings[name] != old.options.settings[name]
        for name in names_fixed(Fixed.IN_STATE)
    ):
        return True
    # A change that makes a slot needless is refused too, because the rule goes on using any slot
    # that exists. Only a momentum of 0 gives the same result with its slot as without.
    needed_before = Parameter(old.variable, old.info, old.options).config.slots
    return what != "momentum" and needed_before != new.config.slots


def _built_into_a_trace(parameter: Parameter) -> tuple[Any, ...]:
    """Returns all that a traced step has fixed about a parameter, for comparison."""
    settings = parameter.options.settings
    lazy = parameter.had_sparse_gradient and parameter.lazy
    fixed = (settings[name] for name in names_fixed(Fixed.VALUE_IN_TRACE))
    return parameter.config, lazy, switched_on(settings), scheduled_in(settings), *fixed
