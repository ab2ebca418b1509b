"""Gives variables their state.

A build is atomic. It prepares the new parameters beside the optimizer, which adopts them in the
last two lines, so an error or an interrupt leaves nothing half-built.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_optim._groups import Assignments
from tf_optim._runtime.checks import check_distinct, check_trainable
from tf_optim._runtime.packing import create_packs
from tf_optim._runtime.sharding import assign_shards
from tf_optim._state.optimizer_state import OptimizerState
from tf_optim._state.parameter import DeferredParameter, Parameter
from tf_optim._structure.claims import Claim
from tf_optim._structure.variables import distinct, is_trainable, key, path_of, shape_of, storage
from tf_optim._utils.scopes import detached
from tf_optim.saving import loader, saver, views
from tf_optim.saving.snapshot import Record
from tf_optim.saving.validation import check_record, claim_state


def build(state: OptimizerState, variables: Sequence[Any]) -> None:
    """Creates state for those of `variables` that have none, from restored state where there is
    some.
    """
    check_distinct(variables)
    new = [variable for variable in variables if key(variable) not in state.parameters]
    if not new:
        return

    with tf.init_scope():
        # Find the restored state of the new variables. What is left of it belongs to frozen ones.
        steps = state.steps
        restored = _claim_restored(state, new)
        saved = detached(_records, restored, steps)

        # Assign them to groups.
        frozen = [deferred.identity.path for deferred in restored.left]
        assignments = state.groups.assign(new, frozen=frozen)
        excluded = [new[index] for index, record in saved.items() if record.excluded]
        assignments = state.groups.with_saved_exclusions(assignments, excluded)
        assignments = _with_saved_views(state, assignments, new, saved)

        # Check everything before anything is allocated.
        parameters = _describe(state, new, assignments)
        records = {parameters[index]: record for index, record in saved.items()}
        for parameter, record in records.items():
            check_record(parameter, record)
        _warn_of_older_traces(state, records)

        # Create and fill their state.
        if not state.parameters:
            state.move(parameters[0].strategy, parameters[0].value.device)
        detached(_allocate, state, parameters, records, steps)
        state.write_tables(parameters)

    by_key = {
        id(parameter.value): parameter for parameter in (*state.parameters.values(), *parameters)
    }
    everything = list(by_key.values())
    if len(variables) == len(everything):  # take their order, as a reloaded model would
        everything = [by_key[key(variable)] for variable in variables]

    left = restored.left
    if restored.matched:  # so the file is this model's
        left = [deferred._replace(unverified=False) for deferred in left]

    # Assignments without parameters do no harm: the next build reuses them.
    state.groups.assignments = assignments
    state.commit(everything, set(map(key, variables)), left)


def forget_resized(state: OptimizerState, variables: Sequence[Any]) -> None:
    """Drops the parameters of variables without a fixed shape that have changed it, if they have no
    slots.
    """
    resized = set()
    for parameter in state.parameters.values():
        if parameter.has_fixed_shape or shape_of(parameter.value) == parameter.info.shape:
            continue
        if parameter.specs:
            raise ValueError(
                f"{parameter.info.path} now has shape {shape_of(parameter.value)}, but its "
                f"optimizer state has shape {parameter.info.shape}. Create a new optimizer for it."
            )
        resized.add(parameter)
    if resized:
        others = [parameter for parameter in state.parameters.values() if parameter not in resized]
        state.commit(others, set(map(key, variables)), state.deferred)


def preview(state: OptimizerState, variables: Sequence[Any]) -> list[Parameter]:
    """Returns the parameters that a build would create, without their state."""
    saved = _records(_claim_restored(state, variables), state.steps)
    assignments = _with_saved_views(state, state.groups.assign(variables), variables, saved)
    return _describe(state, variables, assignments)


def _describe(
    state: OptimizerState, variables: Sequence[Any], assignments: Assignments
) -> list[Parameter]:
    """Returns checked parameters for new variables, with their shards but without state."""
    parameters = []
    for variable in variables:
        check_trainable(storage(variable), path_of(variable))
        parameters.append(state.new_parameter(variable, assignments.of(variable)))
    first = next(iter(state.parameters.values()), parameters[0])
    for parameter in parameters:
        if parameter.strategy is not first.strategy:
            raise ValueError(
                f"{parameter.info.path} and {first.info.path} were not created under the same "
                "strategy. Create all variables inside one `with strategy.scope():`."
            )
    if state.settings["shard_state"]:
        assign_shards(parameters, state.parameters.values())
    return parameters


def claim_deferred(state: OptimizerState, variables: Sequence[Any] | None) -> None:
    """Builds for the `variables` whose restored state is deferred, because their averages are in
    it.

    Without any, it takes the trainable variables that the optimizer knows of.
    """
    if not state.deferred:
        return
    if not variables:
        trainable = [variable for variable in state.groups.known() if is_trainable(variable)]
        variables = distinct([*state.default_variables(), *trainable])
    if not state.parameters and not variables:
        raise ValueError(
            "The loaded state needs its variables: call `build(model.trainable_variables)` first."
        )

    new = [variable for variable in variables if key(variable) not in state.parameters]
    matched = _claim_restored(state, new).matched
    if matched:  # the others may be another optimizer's, as in a GAN
        build(state, [new[index] for index in sorted(matched)])
    elif not state.parameters:  # the next step could not use the state either, and would say why
        build(state, [variable for variable in new if is_trainable(variable)])


def _claim_restored(state: OptimizerState, variables: Sequence[Any]) -> Claim[DeferredParameter]:
    strict = any(deferred.unverified for deferred in state.deferred)
    return claim_state(state.deferred, variables, strict)


def _records(restored: Claim[DeferredParameter], steps: int) -> dict[int, Record]:
    return {
        index: saver.deferred_record(deferred, steps)
        for index, deferred in restored.matched.items()
    }


def _with_saved_views(
    state: OptimizerState,
    assignments: Assignments,
    variables: Sequence[Any],
    records: Mapping[int, Record],
) -> Assignments:
    """Returns `assignments` with the views that the records were saved in.

    The keys of `records` are indices of `variables`.
    """
    changed = []
    for index, record in records.items():
        variable = variables[index]
        assignment = assignments.of(variable)
        if view := views.saved_view(
            state, state.new_parameter(variable, assignment), assignment, record
        ):
            changed.append((variable, view.assignment))
    return assignments.replacing(changed)


def _warn_of_older_traces(state: OptimizerState, restored: Iterable[Parameter]) -> None:
    """Warns if a frozen variable's restored state goes live after the step was traced.

    Deferred state counts the steps that it misses, but live state relies on the step to reach it.
    """
    frozen = [
        parameter
        for parameter in restored
        if not parameter.trainable and (parameter.config.average or parameter.accumulator_specs)
    ]
    if frozen and state.is_traced():
        state.warn_once(
            "The training step was traced before the optimizer knew the frozen "
            f"{frozen[0].info.path}, so it will not update that variable's loaded state. To train "
            "on, trace the step again (`model.compile` does)."
        )


def _allocate(
    state: OptimizerState,
    parameters: Sequence[Parameter],
    records: Mapping[Parameter, Record],
    steps: int,
) -> None:
    """Creates the parameters' state.

    Each is filled at once, and so takes over the memory of its restored state.
    """
    places = create_packs(parameters)
    first_step = steps if state.all_parameters else 0
    with keras.name_scope(state.name):
        for parameter in parameters:
            record = records.get(parameter)
            parameter.allocate(first_step, places.get(parameter), record.slots if record else None)
            if record:
                loader.write_record(parameter.state, record, steps)
