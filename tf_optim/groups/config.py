"""An optimizer's `groups` argument: from a user's list or a saved config, and back to a config."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from .. import rates
from ..structure.identity import Identity, identify
from ..structure.variables import distinct
from ..versions import FORMAT_VERSION, check_version
from .assignment import Assignment, Assignments
from .exclusions import Exclusions
from .group import Group, parse_groups
from .parameter_groups import ParameterGroups

# The keys of the saved format, which cannot change.
_ASSIGNMENTS, _NEEDS_ASSIGNMENTS = "roster", "needs_roster"
_PLAIN = ("reference_rate", "filter_bias_and_bn", "layer_decay", "closed")


def parse(given: Any, owner: Any, rate: rates.Rate) -> ParameterGroups:
    """`owner` is the optimizer, and `rate` its learning rate."""
    if isinstance(given, Mapping) and _ASSIGNMENTS in given:
        groups = _from_config(given, owner)
    else:
        groups = ParameterGroups(*parse_groups([] if given is None else given, owner), None if callable(rate) else rate)
    groups.needs_head = owner.needs_head or any(group.own.needs_head for group in groups.groups if group.own)
    return groups


def _from_config(config: Mapping[str, Any], owner: Any) -> ParameterGroups:
    check_version(config.get("format_version"), "config")
    groups = ParameterGroups([Group.parse(group, i, owner, saved=True) for i, group in enumerate(config["groups"])])
    for name in _PLAIN:
        setattr(groups, name, config[name])
    groups.needs_saved_assignments = config[_NEEDS_ASSIGNMENTS]
    groups.exclusions = Exclusions(config["excluded_names"])
    saved = tuple(
        (Identity.from_json(line), Assignment(*(line[name] for name in Assignment._fields)))
        for line in config[_ASSIGNMENTS]
    )
    groups.assignments = Assignments(saved=saved, checked=bool(saved))
    return groups


def _goes_beyond_patterns(groups: ParameterGroups) -> bool:
    assignments = [assignment for _, assignment in groups.assignments.live.values()]
    return bool(
        groups.needs_saved_assignments
        or groups.closed
        or groups.layer_decay
        or groups.order
        or groups.exclusions.objects.items
        or (groups.needs_head and groups.model is not None)
        or any(len(group.params.patterns) < len(group.params.items) for group in groups.groups)
        or any(each.head or (each.excluded and not groups.exclusions.names) for each in assignments)
    )


def to_config(groups: ParameterGroups, serialize: Callable[[rates.Rate], Any]) -> dict[str, Any] | None:
    needs_assignments, lines = _goes_beyond_patterns(groups), list(groups.assignments.saved)
    if needs_assignments or groups.groups or groups.exclusions.names:
        excluded = [] if groups.closed else groups.exclusions.objects.pick()
        assignments = groups.assign(distinct([*groups.known(), *excluded]), check=False)
        variables = assignments.variables
        lines = [*zip(identify(variables), map(assignments.of, variables), strict=True), *assignments.saved]
    elif not groups.filter_bias_and_bn:
        return None
    return {
        "format_version": FORMAT_VERSION,
        "groups": [group.get_config(serialize) for group in groups.groups],
        **{name: getattr(groups, name) for name in _PLAIN},
        "excluded_names": list(groups.exclusions.names),
        _NEEDS_ASSIGNMENTS: needs_assignments,
        _ASSIGNMENTS: [{**identity.to_json(), **assignment._asdict()} for identity, assignment in lines],
    }


def following_the_rate(config: Mapping[str, Any]) -> dict[str, Any]:
    """`config` without the groups' own learning rates that would not follow the optimizer's. A rate of 0 stays."""

    def following(group: Mapping[str, Any]) -> dict[str, Any]:
        absolute = callable(group.get("lr")) or (group.get("lr") and not config["reference_rate"])
        return {name: value for name, value in group.items() if name != "lr" or not absolute}

    return {**config, "groups": list(map(following, config["groups"]))}
