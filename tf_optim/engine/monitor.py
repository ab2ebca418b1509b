"""Running sums of what steps do to each group. A step computes them only while a monitor is attached."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import tensorflow as tf

from ..rule import Tensor
from ..scopes import Strategy, detached, scope
from .entry import Entry
from .rows import values_of
from .variables import new_variable

if TYPE_CHECKING:
    from .descent import Descent, Gradients


class Reading(NamedTuple):
    """One group since the last `clear`: the latest rate, and means over the real steps."""

    learning_rate: float
    gradient_norm: float
    update_ratio: float
    clipped: float


class Monitor:
    """Holds a row for each group: its steps, its latest rate, and three sums."""

    def __init__(self, groups: int, strategy: Strategy, device: str) -> None:
        self.shape = (groups, 5)

        def create() -> tf.Variable:
            with scope(strategy, device):
                return new_variable("monitor", self.shape, tf.float64, 0.0).value

        self.sums = detached(create)

    def record(self, descent: Descent, gradients: Gradients, norms: Tensor, movements: Mapping[Entry, Tensor]) -> None:
        count, groups = len(gradients), self.shape[0]
        members = [entry.settings["group"] for entry in gradients]

        def total(x: Tensor) -> Tensor:
            return tf.math.unsorted_segment_sum(x[:count], members, groups)

        unscale = descent.column("unscale")
        clipped = tf.reduce_any(descent.column("clipping")[:count] < 1.0)
        for place, (entry, copies) in enumerate(gradients.items()):
            if entry.recipe.clip_value:
                largest = tf.cast(tf.reduce_max(tf.abs(values_of(copies[0]))), tf.float64)
                clipped |= largest * unscale[place] > descent.column("clipvalue")[place]
        moved, size = tf.unstack(tf.sqrt(total(tf.stack(list(movements.values())))), axis=1)
        present = tf.constant(np.bincount(members, minlength=groups) > 0)
        steps = tf.cast(present, tf.float64)
        rate = tf.math.unsorted_segment_max(descent.column("lr")[:count], members, groups)
        old = tf.unstack(descent.replicas.read(self.sums), axis=1)
        new = [
            old[0] + steps,
            tf.where(present, rate, old[1]),
            old[2] + tf.sqrt(total(tf.square(norms * unscale))),
            old[3] + tf.math.divide_no_nan(moved, size),
            old[4] + steps * tf.cast(clipped, tf.float64),
        ]
        descent.replicas.assign(self.sums, tf.stack(new, axis=1))

    def readings(self) -> dict[int, Reading]:
        """By group, for the groups that have taken a step."""
        rows = self.sums.numpy().tolist()
        return {i: Reading(rate, *(x / n for x in sums)) for i, (n, rate, *sums) in enumerate(rows) if n}

    def clear(self) -> None:
        self.sums.assign(np.zeros(self.shape))
