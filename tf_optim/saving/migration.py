"""Brings the manifest of saved state from any released format to the present one."""

from __future__ import annotations

import warnings

from tf_optim._groups import ParameterGroups
from tf_optim._update.algorithm import Algorithm
from tf_optim.saving.manifest import Manifest
from tf_optim.saving.snapshot import Snapshot


def migrate(manifest: Manifest, reader: Algorithm) -> Manifest:
    """`reader` is the algorithm of the optimizer that loads the state."""
    if manifest.format_version == 1:
        return _from_format_1(manifest, reader)
    return manifest  # format 3 changed only the int8 codes; see `int8_format_2`


def _from_format_1(manifest: Manifest, reader: Algorithm) -> Manifest:
    """It had one algorithm, and named users' classes otherwise."""
    name = reader.name if manifest.optimizer == reader.format_1_name else manifest.optimizer
    variables = [line.model_copy(update={"algorithm": name}) for line in manifest.variables]
    return manifest.model_copy(update={"format_version": 2, "optimizer": name, "variables": variables})


def limit_first_steps(snapshot: Snapshot) -> None:
    """Format 1 saved a `first_step` beyond a step count that was set back, which later formats refuse."""
    steps = snapshot.scalars["iteration"] // snapshot.accumulation
    for record in snapshot.records:
        record.first_step = min(record.first_step, steps)


def warn_of_inherited_rates(groups: ParameterGroups) -> None:
    """For state of format 2, whose groups all inherited the optimizer's rate unless they had their own."""
    if names := [group.name for group in groups.groups if group.has_automatic_scale]:
        warnings.warn(
            f"tf_optim 0.2.0 saved this state, and trained the groups {names} at the optimizer's learning rate. They "
            'now have their own algorithm\'s. To resume that run, give them `"lr_scale": 1`.',
            stacklevel=3,
        )
