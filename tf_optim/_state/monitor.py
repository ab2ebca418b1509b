"""Running sums of what steps do to each group.

A step adds to them only while a monitor is attached.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tf_optim._state.variables import Movable, Scalars
from tf_optim._utils.scopes import detached


class GroupSums(NamedTuple):
    """The columns of a monitor's variable.

    All but the latest `learning_rate` are sums over update steps.
    """

    steps: Any
    learning_rate: Any
    gradient_norm: Any
    update_ratio: Any
    clipped: Any


class Monitor:
    """Holds a row of `GroupSums` for each group."""

    def __init__(self, groups: Sequence[str], scalars: Scalars) -> None:
        self.groups = groups
        self.shape = (len(groups), len(GroupSums._fields))
        self.sums = detached(
            Movable, np.zeros(self.shape), "monitor", "optimizer", scalars.strategy, scalars.device
        )

    def drain(self, groups: Iterable[int]) -> dict[str, float]:
        """Returns the logs of `groups` since the last call: NaN for one that has taken no step."""
        rows = [GroupSums(*row) for row in self.sums.numpy().tolist()]
        self.sums.assign(np.zeros(self.shape))
        logs = {}
        for group in groups:
            name = self.groups[group]
            row = rows[group]
            logs[f"{name}/learning_rate"] = row.learning_rate if row.steps else math.nan
            logs[f"{name}/gradient_norm"] = row.gradient_norm / (row.steps or math.nan)
            logs[f"{name}/update_ratio"] = row.update_ratio / (row.steps or math.nan)
        return {
            **logs,
            "clipped_share": max(
                (row.clipped / row.steps for row in rows if row.steps), default=0.0
            ),
        }
