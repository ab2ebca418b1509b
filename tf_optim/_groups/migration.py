"""Keeps the groups of a config from an earlier format training as they did."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tf_optim._groups.group import Group
from tf_optim.arguments.common import PER_GROUP


def migrate(groups: Sequence[Group], format_version: int, settings: Mapping[str, Any]) -> None:
    """Writes into each group what it would no longer inherit from the optimizer's `settings`, or now would.

    In format 2, a group with its own algorithm took `lazy` and `catch_up` from its class, and all else
    from the optimizer.
    """
    if format_version > 2:
        return
    for group in groups:
        if group.own is None:
            continue
        for name in PER_GROUP:
            source = group.own.defaults if name in ("lazy", "catch_up") else settings
            if name not in group.settings and group.on_top_of(settings)[name] != source[name]:
                group.settings[name] = source[name]
