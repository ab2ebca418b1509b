"""Upgrades the `groups` of a config, as raw data."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tf_optim._groups.algorithm import find_class
from tf_optim._groups.config import WHAT, is_saved
from tf_optim._groups.group import GROUP_KEYS, Group, SavedGroup, naming
from tf_optim._utils.schema import Items, Schema, validated
from tf_optim._utils.versions import check_version
from tf_optim.arguments.common import PER_GROUP
from tf_optim.saving.migration.layouts import OldVariable


class _OldGroups(Schema, extra="allow"):
    """What must be sound in groups of format 1 or 2 before they can be upgraded."""

    groups: Items[dict[str, Any]]
    roster: Items[OldVariable]


def upgrade_groups(given: Any, owner: Any, settings: Mapping[str, Any]) -> Any:
    """Returns a saved `groups` argument in the current format, and any other as it is.

    Args:
        given: The argument.
        owner: The optimizer that is being constructed.
        settings: Its checked settings.
    """
    if not is_saved(given):
        return given
    version = check_version(given.get("format_version"), "config")
    if version <= 2:  # format 2 only added optional keys to format 1
        given = _format_2_to_3(given, owner, settings)
    return given


def _format_2_to_3(
    config: Mapping[str, Any], owner: Any, settings: Mapping[str, Any]
) -> dict[str, Any]:
    old = validated(_OldGroups, config, WHAT)
    groups = []
    for index, flat in enumerate(old.groups):
        group = _with_settings_apart({"name": f"group_{index}", **flat}, owner)
        if group.optimizer is not None:
            group.settings.update(_no_longer_inherited(Group.from_saved(group, owner), settings))
        groups.append(dict(group))
    return {
        "layer_decay_min_scale": None,
        "no_weight_decay": [],
        "restored": False,
        **config,
        "format_version": 3,
        "groups": groups,
        "roster": [line.with_layout() for line in old.roster],
    }


def _with_settings_apart(flat: Mapping[str, Any], owner: Any) -> SavedGroup:
    """Separates a group's own keys from its settings, which were saved in one dict.

    If a user's class has a setting named `optimizer`, `kind`, `axes` or `depth`, that key meant the
    setting.
    """
    ranges = owner.ranges
    if "optimizer" in flat and "optimizer" not in owner.ranges:
        with naming(flat["name"]):
            ranges = find_class(flat["optimizer"], saved=True).ranges

    keys = dict.fromkeys(GROUP_KEYS)
    settings = {}
    for name, value in flat.items():
        is_taken = name in ("optimizer", "kind", "axes", "depth") and name in ranges
        if name in GROUP_KEYS and not is_taken:
            keys[name] = value
        else:
            settings[name] = value
    return SavedGroup(**keys, settings=settings)


def _no_longer_inherited(group: Group, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that keep a group with its own algorithm training as it did.

    In format 2 it took `lazy` and `catch_up` from its class, and all else from the optimizer.
    """
    assert group.own
    written = {}
    for name in PER_GROUP:
        source = group.own.defaults if name in ("lazy", "catch_up") else settings
        if name not in group.settings and group.on_top_of(settings)[name] != source[name]:
            written[name] = source[name]
            group.settings[name] = source[name]  # what the later ones inherit may depend on it
    return written
