"""Gives variables their state.

A build is atomic. It prepares the new parameters beside the optimizer, which adopts them in the last two lines, so
an error or an interrupt leaves nothing half-built.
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
from tf_optim._structure.variables import distinct, key, path_of, shape_of, storage
from tf_optim._utils.scopes import detached
from tf_optim.saving import loader, saver, views
from tf_optim.saving.snapshot import Record
from tf_optim.saving.validation import check_record, match_variables


def build(state: OptimizerState, variables: Sequence[Any]) -> None:
    """Creates state for those of `variables` that have none, from restored state where there is some."""
    check_distinct(variables)
    new = [variable for variable in variables if key(variable) not in state.parameters]
    if not new:
        return
    with tf.init_scope():
        steps, restored = state.steps, _match_deferred(state, new)
        excluded = [new[i] for i, deferred in restored.items() if deferred.excluded]
        taken = set(map(id, restored.values()))
        frozen = [each.identity.path for each in state.deferred if id(each) not in taken]
        assignments = state.groups.with_saved_exclusions(state.groups.assign(new, frozen=frozen), excluded)
        saved = detached(lambda: {i: saver.deferred_record(each, steps) for i, each in restored.items()})
        assignments = _with_saved_views(state, assignments, [(new[i], record) for i, record in saved.items()])
        parameters = _describe(state, new, assignments)
        records = {parameters[i]: record for i, record in saved.items()}
        for parameter, record in records.items():
            check_record(parameter, record)
        _warn_of_older_traces(state, records)

        if not state.parameters:
            state.move(parameters[0].strategy, parameters[0].value.device)
        detached(_allocate, state, parameters, records, steps)
        state.write_tables(parameters)

    everything = {id(parameter.value): parameter for parameter in (*state.parameters.values(), *parameters)}
    if len(variables) == len(everything):  # take their order, as a reloaded model would
        everything = {key(variable): everything[key(variable)] for variable in variables}
    # Once some of a file's state has matched, the file is this model's, and the rest may be for frozen variables.
    left = [each._replace(unverified=each.unverified and not taken) for each in state.deferred if id(each) not in taken]
    # Assignments without parameters do no harm: the next build reuses them.
    state.groups.assignments = assignments
    state.commit(list(everything.values()), set(map(key, variables)), left)


def forget_resized(state: OptimizerState, variables: Sequence[Any]) -> None:
    """Drops the parameters of variables without a fixed shape that have changed it, if they have no slots."""
    resized = set()
    for parameter in state.parameters.values():
        if parameter.has_fixed_shape or shape_of(parameter.value) == parameter.info.shape:
            continue
        if parameter.specs:
            raise ValueError(
                f"{parameter.info.path} now has shape {shape_of(parameter.value)}, but its optimizer state has "
                f"shape {parameter.info.shape}. Create a new optimizer for it."
            )
        resized.add(parameter)
    if resized:
        others = [parameter for parameter in state.parameters.values() if parameter not in resized]
        state.commit(others, set(map(key, variables)), state.deferred)


def preview(state: OptimizerState, variables: Sequence[Any]) -> list[Parameter]:
    """The parameters that a build would create, without their state."""
    restored = _match_deferred(state, variables).items()
    records = [(variables[i], saver.deferred_record(each, state.steps)) for i, each in restored]
    return _describe(state, variables, _with_saved_views(state, state.groups.assign(variables), records))


def _describe(state: OptimizerState, variables: Sequence[Any], assignments: Assignments) -> list[Parameter]:
    """Checked parameters, with their shards but without state, for variables that have none."""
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
    """Builds for the `variables` whose restored state is deferred, because their averages are in it.

    Without any, for the trainable variables that the optimizer knows of.
    """
    if not state.deferred:
        return
    variables = variables or distinct([*state.default_variables(), *(v for v in state.groups.known() if v.trainable)])
    if not state.parameters and not variables:
        raise ValueError("The loaded state needs its variables: call `build(model.trainable_variables)` first.")
    new = [variable for variable in variables if key(variable) not in state.parameters]
    restored = _match_deferred(state, new)
    # The others may be another optimizer's, as in a GAN. If nothing matches, the next step could not use the state.
    unmatched = [] if state.parameters else [each for each in new if each.trainable]
    build(state, [new[i] for i in sorted(restored)] or unmatched)


def _with_saved_views(
    state: OptimizerState, assignments: Assignments, records: Iterable[tuple[Any, Record]]
) -> Assignments:
    changed = []
    for variable, record in records:
        assignment = assignments.of(variable)
        if view := views.saved_view(state, state.new_parameter(variable, assignment), assignment, record):
            changed.append((variable, view[0]))
    return assignments.replacing(changed)


def _warn_of_older_traces(state: OptimizerState, restored: Iterable[Parameter]) -> None:
    """Deferred state counts the steps that it misses. Live state relies on the step to reach it."""
    frozen = [p for p in restored if not p.variable.trainable and (p.config.average or p.accumulator_specs)]
    if frozen and state.is_traced():
        state.warn_once(
            f"The training step was traced before the optimizer knew the frozen {frozen[0].info.path}, so it will not "
            "update that variable's loaded state. To train on, trace the step again (`model.compile` does)."
        )


def _match_deferred(state: OptimizerState, variables: Sequence[Any]) -> dict[int, DeferredParameter]:
    strict = any(each.unverified for each in state.deferred)
    pairs = match_variables([each.identity for each in state.deferred], variables, strict)
    return {i: state.deferred[j] for i, j in pairs.items()}


def _allocate(
    state: OptimizerState, parameters: Sequence[Parameter], records: Mapping[Parameter, Record], steps: int
) -> None:
    """Each is filled at once, and so takes over the memory of its restored state."""
    places = create_packs(parameters)
    first_step = steps if state.all_parameters else 0
    with keras.name_scope(state.name):
        for parameter in parameters:
            parameter.allocate(first_step, places.get(parameter))
            if parameter in records:
                loader.write_record(parameter.state, records[parameter], steps)
