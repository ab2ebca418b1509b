"""An optimizer's `groups` argument: from a user's list or a saved config, and back to a config."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Annotated, Any

from pydantic import Field

from tf_optim._groups.assignment import Assignment, Assignments, SavedAssignment
from tf_optim._groups.exclusions import Exclusions
from tf_optim._groups.group import Group, SavedGroup, parse_groups
from tf_optim._groups.layer_decay import LayerDecay
from tf_optim._groups.parameter_groups import ParameterGroups
from tf_optim._groups.selection import Selection
from tf_optim._structure.identity import Identity, SavedLayout, identify
from tf_optim._structure.names import guess
from tf_optim._structure.variables import distinct, path_of, shape_of
from tf_optim._utils import rates
from tf_optim._utils.schema import Count, Flag, Items, Schema, validated
from tf_optim._utils.versions import FORMAT_VERSION

WHAT = "The optimizer config's `groups`"


class _RosterLine(SavedLayout):
    """One variable's assignment."""

    group: Count | None
    height: Count  # its depth
    head: Flag
    excluded: Flag
    position: Count | None

    @classmethod
    def of(cls, identity: Identity, assignment: Assignment) -> _RosterLine:
        return cls(
            **identity._asdict(),
            **assignment.layout._asdict(),
            group=assignment.group,
            height=assignment.depth,
            head=assignment.head,
            excluded=assignment.excluded,
            position=assignment.position,
        )

    @property
    def assignment(self) -> Assignment:
        return Assignment(
            group=self.group,
            depth=self.height,
            head=self.head,
            excluded=self.excluded,
            position=self.position,
            layout=self.layout,
        )


class _SavedGroups(Schema):
    """The `groups` of a config, in the current format."""

    format_version: Count
    groups: Items[SavedGroup]
    reference_rate: Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False)] | None
    filter_bias_and_bn: Flag
    closed: Flag
    layer_decay: Annotated[float, Field(strict=True, gt=0, le=1)] | None
    layer_decay_min_scale: Annotated[float, Field(strict=True, ge=0, le=1)] | None
    excluded_names: Items[Annotated[str, Field(strict=True)]]
    no_weight_decay: Items[Any]
    roster: Items[_RosterLine]
    needs_roster: Flag  # the patterns alone would not assign the variables
    restored: Flag  # a pattern may stand for frozen variables that the roster does not list


def is_saved(given: Any) -> bool:
    """Returns whether a `groups` argument comes from a config, rather than from a user."""
    return isinstance(given, Mapping) and "roster" in given


def parse(given: Any, owner: Any, rate: rates.Rate) -> ParameterGroups:
    """Checks the `groups` argument of the optimizer `owner`, whose learning rate is `rate`."""
    if is_saved(given):
        groups = _from_config(validated(_SavedGroups, given, WHAT), owner)
    else:
        listed, order = parse_groups([] if given is None else given, owner, rate)
        groups = ParameterGroups(listed, order, reference_rate=None if callable(rate) else rate)
    groups.needs_head = owner.needs_head or any(
        group.own.needs_head for group in groups.groups if group.own
    )
    return groups


def _from_config(saved: _SavedGroups, owner: Any) -> ParameterGroups:
    for line in saved.roster:
        if line.group is not None and line.group >= len(saved.groups):
            raise ValueError(
                f"The config puts {line.path} in group {line.group}, but has {len(saved.groups)} "
                "groups."
            )

    listed = [Group.from_saved(group, owner) for group in saved.groups]
    groups = ParameterGroups(listed, reference_rate=saved.reference_rate)
    groups.filter_bias_and_bn = saved.filter_bias_and_bn
    groups.closed = saved.closed
    groups.layer_decay = LayerDecay(saved.layer_decay, saved.layer_decay_min_scale)
    groups.exclusions = Exclusions(no_weight_decay=saved.no_weight_decay).adding(
        None, saved.excluded_names
    )
    groups.needs_saved_assignments = saved.needs_roster
    groups.assignments = Assignments(
        saved=tuple(SavedAssignment(line.identity, line.assignment) for line in saved.roster),
        checked=bool(saved.roster) or saved.restored,
    )
    return groups


def to_config(
    groups: ParameterGroups, serialize: Callable[..., Any], restored: bool, plain: bool
) -> dict[str, Any] | None:
    """Returns the `groups` of a config, or None if there is nothing to say.

    Args:
        groups: The optimizer's groups.
        serialize: Takes a schedule and its name, as `rates.serialize` does.
        restored: Whether restored state is waiting for its variables.
        plain: Whether the config must be plain data, which a predicate is not.
    """
    excluded = [] if groups.closed else groups.exclusions.objects.pick()
    assignments = groups.assign(distinct([*groups.known(), *excluded]), check=False)
    needs_roster = _goes_beyond_patterns(groups)
    if needs_roster or groups.groups or groups.exclusions or _goes_beyond_names(assignments):
        variables = assignments.variables
        roster = [
            *zip(identify(variables), map(assignments.of, variables), strict=True),
            *assignments.saved,
        ]
    else:
        roster = list(groups.assignments.saved)
        if not roster and not groups.filter_bias_and_bn:
            return None

    def params(selection: Selection) -> list[Any]:
        # The roster holds a predicate's answers. Until there are any, the predicate itself stays.
        unanswered = [] if groups.has_met_variables else selection.predicates
        if unanswered and plain:
            raise ValueError(
                f"The function in {selection.where} cannot be saved before it has met the "
                "variables. Build the model and use `create_optimizer`, or call "
                "`optimizer.build(model.trainable_variables)` first."
            )
        return [*selection.as_patterns(), *unanswered]

    saved = _SavedGroups(
        format_version=FORMAT_VERSION,
        groups=[group.to_saved(params(group.params), serialize) for group in groups.groups],
        reference_rate=groups.reference_rate,
        filter_bias_and_bn=groups.filter_bias_and_bn,
        closed=groups.closed,
        layer_decay=groups.layer_decay.factor,
        layer_decay_min_scale=groups.layer_decay.min_scale,
        excluded_names=groups.exclusions.names,
        no_weight_decay=params(groups.exclusions.no_weight_decay),
        roster=[_RosterLine.of(identity, assignment) for identity, assignment in roster],
        needs_roster=needs_roster,
        restored=restored and not roster,
    )
    # These two may hold schedules and predicates, which pydantic would take apart.
    config = saved.model_dump(exclude={"groups", "no_weight_decay"})
    config["groups"] = [dict(group) for group in saved.groups]
    config["no_weight_decay"] = saved.no_weight_decay
    return config


def _goes_beyond_patterns(groups: ParameterGroups) -> bool:
    """Returns whether the assignments depend on anything that a config cannot hold as text."""
    exclusions = groups.exclusions
    has_exclusions_in_text = exclusions.names or exclusions.no_weight_decay.items
    has_excluded = any(assignment.excluded for _, assignment in groups.assignments.pairs)
    return bool(
        groups.needs_saved_assignments
        or groups.closed
        or groups.layer_decay
        or groups.order
        or exclusions.objects.items
        or (groups.needs_head and groups.has_model_from_factory)
        or not all(group.params.is_text for group in groups.groups)
        or not exclusions.no_weight_decay.is_text
        or (has_excluded and not has_exclusions_in_text)
    )


def _goes_beyond_names(assignments: Assignments) -> bool:
    """Returns whether the model has told of a matrix what a reloaded optimizer could not guess."""
    for variable, assignment in assignments.pairs:
        shape = shape_of(variable)
        if len(shape) > 1 and assignment.layout != guess(path_of(variable), shape):
            return True
    return False


def following_the_rate(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `config` without the groups' rates that would not follow the optimizer's.

    A rate of 0 stays.
    """
    groups = []
    for group in config["groups"]:
        is_absolute = callable(group["lr"]) or (group["lr"] and not config["reference_rate"])
        groups.append({**group, "lr": None} if is_absolute else group)
    return {**config, "groups": groups}
