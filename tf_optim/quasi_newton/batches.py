"""Adds up the batches of one evaluation in `fit`, over all replicas."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_optim.quasi_newton.solver import Solver
from tf_optim.quasi_newton.statistics import Statistics
from tf_optim.rule import Tensor


class Part(NamedTuple):
    """One replica's share of a part of one batch's loss. The shares add up to that part."""

    loss: Tensor
    gradient: Tensor
    weight: Tensor | None  # the count of all replicas that it is a mean over; None for a sum


class Batches:
    """The sums of an evaluation that is under way. They are not saved.

    Args:
        in_an_evaluation: The batches after which the solver is told. None: `finish` tells it.
    """

    def __init__(self, solver: Solver, in_an_evaluation: int | None) -> None:
        self._solver = solver
        self._in_an_evaluation = in_an_evaluation
        # The batches, their checksum, and whether their loss may be random.
        self._tally = solver.vector.zeros(3)
        # The count, the loss and the gradient of each part, by its place and whether it is a sum.
        self._sums: dict[tuple[int, bool], tf.Variable] = {}
        self.statistics: Statistics | None = None

    # Each replica calls these three in a training step.

    def begin(self) -> None:
        """Puts the trial point into the model."""

        def begin() -> None:
            self.clear(when=self._solver.follow_weights())
            self._solver.put_trial()
            if self.statistics:
                self.statistics.set_aside()

        _once(begin)

    def add(
        self, parts: Sequence[Part], examples: Tensor, checksum: Tensor, may_be_random: bool
    ) -> None:
        vector = self._solver.vector
        replicas = tf.distribute.get_strategy().num_replicas_in_sync

        variables = []
        amounts = []
        for place, part in enumerate(parts):
            key = (place, part.weight is None)
            if key not in self._sums:
                self._sums[key] = vector.zeros(2 + vector.size)
            variables.append(self._sums[key])
            count = tf.cast(1 if part.weight is None else part.weight, tf.float64)
            values = tf.concat([part.loss[None], tf.cast(part.gradient, tf.float64)], 0)
            # The mean of no examples is NaN.
            weighed = tf.math.multiply_no_nan(values, count)
            amounts.append(tf.concat([[count / replicas], weighed], 0))
        if self.statistics:
            variables.append(self.statistics.sums)
            amounts.append(self.statistics.amount(examples))

        def add(checksum: Tensor, *totals: Tensor) -> None:
            self._tally.assign_add(tf.stack([1, checksum, float(may_be_random)]))
            for variable, total in zip(variables, totals, strict=True):
                variable.assign_add(total)

        _once(add, checksum, *amounts)

    def end(self) -> None:
        """Puts the best point into the model, which thus holds it whenever no step is running."""

        def end() -> None:
            if self._in_an_evaluation:
                tf.cond(self._tally[0] >= self._in_an_evaluation, self._tell, lambda: None)
            self._put_best()

        _once(end)

    # Between steps

    def finish(self) -> None:
        """Ends an evaluation, unless a number of batches makes one."""
        if not self._in_an_evaluation and self._tally.numpy()[0]:
            self._tell()
            self._put_best()

    def _put_best(self) -> None:
        self._solver.put_best()
        if self.statistics:
            self.statistics.put_best()

    def _tell(self) -> None:
        totals = []
        for (_, is_sum), sums in self._sums.items():
            totals.append(sums[1:] if is_sum else tf.math.divide_no_nan(sums[1:], sums[0]))
        total = tf.add_n(totals)
        _, checksum, random_batches = tf.unstack(self._tally)
        gradient = tf.cast(total[1:], self._solver.vector.dtype)
        self._solver.tell(total[0], gradient, checksum, random_batches > 0, tf.constant(False))
        if self.statistics:
            is_best = tf.equal(total[0], self._solver.progress().best_loss)
            self.statistics.end_evaluation(is_best)
        self.clear()

    def clear(self, when: Any = True) -> None:
        variables = [self._tally, *self._sums.values()]
        if self.statistics:
            variables.append(self.statistics.sums)
        for variable in variables:
            variable.assign(tf.where(when, tf.zeros([], tf.float64), variable))


def _once(action: Callable[..., None], *values: Tensor) -> None:
    """Calls `action` once for this process, with the sum of each value over all replicas."""
    if not tf.distribute.has_strategy():
        action(*values)
        return

    def across(strategy: tf.distribute.Strategy, *per_replica: Any) -> None:
        action(*(strategy.reduce("SUM", value, axis=None) for value in per_replica))

    tf.distribute.get_replica_context().merge_call(across, args=values)
