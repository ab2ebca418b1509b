"""An optimizer's `groups` argument: from a user's list or a saved config, and back to a config."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Annotated, Any

from pydantic import Field

from tf_optim._groups.assignment import Assignment, Assignments
from tf_optim._groups.exclusions import Exclusions
from tf_optim._groups.group import Group, parse_groups
from tf_optim._groups.layer_decay import LayerDecay
from tf_optim._groups.migration import migrate
from tf_optim._groups.parameter_groups import ParameterGroups
from tf_optim._groups.selection import Selection
from tf_optim._structure.identity import Identity, SavedLayout, identify
from tf_optim._structure.names import guess
from tf_optim._structure.variables import distinct, path_of, shape_of
from tf_optim._utils import rates
from tf_optim._utils.schema import Count, Flag, Items, Schema, validated
from tf_optim._utils.versions import FORMAT_VERSION, check_version

# The keys of the saved format, which cannot change.
_ASSIGNMENTS, _NEEDS_ASSIGNMENTS, _DEPTH = "roster", "needs_roster", "height"
_PLAIN = ("reference_rate", "filter_bias_and_bn", "closed")


class _SavedAssignment(SavedLayout):
    group: Count | None
    depth: Annotated[Count, Field(alias=_DEPTH)]
    head: Flag
    excluded: Flag
    position: Count | None


class _SavedGroups(Schema):
    """Each group is then checked as a user's is."""

    format_version: Count
    groups: Items[dict[str, Any]]
    reference_rate: Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False)] | None
    filter_bias_and_bn: Flag
    layer_decay: Annotated[float, Field(strict=True, gt=0, le=1)] | None
    closed: Flag
    excluded_names: Items[Annotated[str, Field(strict=True)]]
    needs_roster: Flag
    roster: Items[_SavedAssignment]
    restored: Flag = False
    layer_decay_min_scale: Annotated[float, Field(strict=True, ge=0, le=1)] | None = None
    no_weight_decay: Items[Any] = []


def parse(given: Any, owner: Any, rate: rates.Rate, settings: Mapping[str, Any]) -> ParameterGroups:
    """`owner` is the optimizer, and `rate` and `settings` are its own."""
    if isinstance(given, Mapping) and _ASSIGNMENTS in given:
        groups = _from_config(given, owner)
        migrate(groups.groups, given["format_version"], settings)
    else:
        listed, order = parse_groups([] if given is None else given, owner, rate)
        groups = ParameterGroups(listed, order, reference_rate=None if callable(rate) else rate)
    groups.needs_head = owner.needs_head or any(group.own.needs_head for group in groups.groups if group.own)
    return groups


def _from_config(config: Mapping[str, Any], owner: Any) -> ParameterGroups:
    check_version(config.get("format_version"), "config")
    checked = validated(_SavedGroups, config, "The optimizer config's `groups`")
    groups = ParameterGroups([Group.parse(group, i, owner, saved=True) for i, group in enumerate(checked.groups)])
    for name in _PLAIN:
        setattr(groups, name, getattr(checked, name))
    groups.needs_saved_assignments = checked.needs_roster
    groups.exclusions = Exclusions(no_weight_decay=checked.no_weight_decay).adding(None, checked.excluded_names)
    groups.layer_decay = LayerDecay(checked.layer_decay, checked.layer_decay_min_scale)
    for line in checked.roster:
        if line.group is not None and line.group >= len(groups.groups):
            raise ValueError(f"The config puts {line.path} in group {line.group}, but has {len(groups.groups)} groups.")
    saved = tuple((x.identity, Assignment(*(getattr(x, name) for name in Assignment._fields))) for x in checked.roster)
    groups.assignments = Assignments(saved=saved, checked=bool(saved) or checked.restored)
    return groups


def _goes_beyond_patterns(groups: ParameterGroups) -> bool:
    assignments = [assignment for _, assignment in groups.assignments.pairs]
    exempt = groups.exclusions.no_weight_decay
    return bool(
        groups.needs_saved_assignments
        or groups.closed
        or groups.layer_decay
        or groups.order
        or groups.exclusions.objects.items
        or (groups.needs_head and groups.has_model_from_factory)
        or not all(group.params.is_text for group in groups.groups)
        or not exempt.is_text
        or any(x.excluded and not (groups.exclusions.names or exempt.items) for x in assignments)
    )


def _goes_beyond_names(assignments: Assignments) -> bool:
    """Whether the model has told of a matrix what a reloaded optimizer could not guess."""
    for variable, assignment in assignments.pairs:
        shape = shape_of(variable)
        if len(shape) > 1 and (assignment.kind, assignment.axes) != guess(path_of(variable), shape):
            return True
    return False


def _line(identity: Identity, assignment: Assignment) -> dict[str, Any]:
    fields = {_DEPTH if name == "depth" else name: value for name, value in assignment._asdict().items()}
    return {**identity.to_json(), **fields}


def to_config(
    groups: ParameterGroups, serialize: Callable[..., Any], restored: bool, plain: bool
) -> dict[str, Any] | None:
    """With `restored` state that waits for its variables, a pattern may stand for frozen ones that no line lists.

    A predicate is saved as its answers for the known variables. Without any, it stays unless the config is `plain`.
    """
    needs_assignments, lines = _goes_beyond_patterns(groups), list(groups.assignments.saved)
    excluded = [] if groups.closed else groups.exclusions.objects.pick()
    assignments = groups.assign(distinct([*groups.known(), *excluded]), check=False)
    if needs_assignments or groups.groups or groups.exclusions or _goes_beyond_names(assignments):
        variables = assignments.variables
        lines = [*zip(identify(variables), map(assignments.of, variables), strict=True), *assignments.saved]
    elif not (groups.filter_bias_and_bn or lines):
        return None

    def params(selection: Selection) -> list[Any]:
        unanswered = [] if groups.has_met_variables else selection.predicates
        if unanswered and plain:
            raise ValueError(
                f"The function in {selection.where} cannot be saved before it has met the variables. Build the model "
                "and use `create_optimizer`, or call `optimizer.build(model.trainable_variables)` first."
            )
        return [*selection.as_patterns(), *unanswered]

    optional = {
        "restored": restored and not lines,
        "no_weight_decay": params(groups.exclusions.no_weight_decay),
    }
    min_scale = groups.layer_decay.min_scale
    return {
        "format_version": FORMAT_VERSION,
        "groups": [{**group.get_config(serialize), "params": params(group.params)} for group in groups.groups],
        **{name: getattr(groups, name) for name in _PLAIN},
        "layer_decay": groups.layer_decay.factor,
        **({} if min_scale is None else {"layer_decay_min_scale": min_scale}),
        "excluded_names": list(groups.exclusions.names),
        _NEEDS_ASSIGNMENTS: needs_assignments,
        _ASSIGNMENTS: [_line(*each) for each in lines],
        **{name: value for name, value in optional.items() if value},
    }


def following_the_rate(config: Mapping[str, Any]) -> dict[str, Any]:
    """`config` without the groups' own learning rates that would not follow the optimizer's. A rate of 0 stays."""

    def following(group: Mapping[str, Any]) -> dict[str, Any]:
        absolute = callable(group.get("lr")) or (group.get("lr") and not config["reference_rate"])
        return {name: value for name, value in group.items() if name != "lr" or not absolute}

    return {**config, "groups": list(map(following, config["groups"]))}
