"""Upgrades saved state: its manifest as raw data, and then the values of its arrays."""

from __future__ import annotations

import warnings
from typing import Any

from tf_optim._state.optimizer_state import OptimizerState
from tf_optim._utils.schema import Items, Name, Schema, validated
from tf_optim.registry import is_built_in
from tf_optim.rule.parameter_info import HEAD, KERNEL
from tf_optim.saving.manifest import WHAT, version_of
from tf_optim.saving.migration import int8
from tf_optim.saving.migration.layouts import OldVariable
from tf_optim.saving.order import trailing_scalars
from tf_optim.saving.snapshot import Snapshot


class _OldManifest(Schema, extra="allow"):
    """What must be sound in a manifest of format 1 or 2 before it can be upgraded."""

    optimizer: Name
    variables: Items[OldVariable]


def upgrade_manifest(manifest: Any, reader: OptimizerState) -> Any:
    """Returns a manifest of any format in the current one, still unchecked.

    `reader` is to load it.
    """
    version = version_of(manifest)
    if version == 1:
        manifest = _format_1_to_2(manifest, reader)
    if version <= 2:
        manifest = _format_2_to_3(manifest)
    return manifest


def _format_1_to_2(manifest: Any, reader: OptimizerState) -> dict[str, Any]:
    """Names the algorithm.

    Format 1 named the built-in class that a user's derived from, whatever its rule.
    """
    old = validated(_OldManifest, manifest, WHAT)
    cls = reader.optimizer_class
    ancestor = next(filter(is_built_in, cls.__mro__), cls)
    name = reader.algorithm.name if old.optimizer == ancestor.__name__ else old.optimizer
    variables = [{**dict(line), "algorithm": name} for line in old.variables]
    return {**manifest, "format_version": 2, "optimizer": name, "variables": variables}


def _format_2_to_3(manifest: Any) -> dict[str, Any]:
    """Gives every variable a layout. Format 2 saved one only for a rule that reads it."""
    old = validated(_OldManifest, manifest, WHAT)
    variables = []
    for line in old.variables:
        entry = line.with_layout()
        if line.kind in (KERNEL, HEAD):
            entry["head"] = line.kind == HEAD
        variables.append(entry)
    return {"added": [], "window": [], **manifest, "format_version": 3, "variables": variables}


def upgrade_values(snapshot: Snapshot, version: int, reader: OptimizerState) -> None:
    """Changes in place the values of a snapshot that was saved in the format `version`."""
    if version == 1:
        # It saved a `first_step` beyond a step count that had been set back.
        for record in snapshot.records:
            record.first_step = min(record.first_step, snapshot.steps)
        # It may lack any of the scalars after the slots, such as Prodigy's `s_norm`.
        for name in trailing_scalars(reader):
            snapshot.scalars.setdefault(name, reader.scalars.initial[name])
    if version == 2:
        _warn_of_inherited_rates(reader)
    int8.decode_saved(snapshot)  # a plain list has no version, but the codes tell


def _warn_of_inherited_rates(reader: OptimizerState) -> None:
    """Warns of groups that had the optimizer's rate when the state was saved, and would not have it
    now.
    """
    if names := [group.name for group in reader.groups.groups if group.has_automatic_scale]:
        warnings.warn(
            f"tf_optim 0.2.0 saved this state, and trained the groups {names} at the optimizer's "
            "learning rate. They now have their own algorithm's. To resume that run, give them "
            '`"lr_scale": 1`.',
            stacklevel=4,
        )
