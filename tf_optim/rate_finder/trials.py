"""Short runs at constant rates, all from the same start and on the same batches."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Iterator

from tf_optim.rate_finder.batches import Batch
from tf_optim.rate_finder.optimizers import final_weights
from tf_optim.rate_finder.result import Trial
from tf_optim.rate_finder.runner import Runner

# The weights jitter from step to step, so a trial is measured several times near its end.
CHECKS = 6
CHECKED_SHARE = 0.2
# On data that repeats, a trial overfits sooner than the real run, whose length is unknown: it lacks
# the held-out part and sees the very same batches. Its end alone would favour rates that are merely
# slow.
CHECKS_ON_SHORT_DATA = 18
CHECKED_SHARE_ON_SHORT_DATA = 0.7
BATCHES_PER_CHECK = 10

WINDOW = 10  # the batches over which divergence is judged
GRACE = 0.2  # the share of a trial in which it may still recover from a spike
DIVERGED = 3.0  # how far above the first losses counts as diverged, in units of their size


class Trials:
    """Runs and measures trials of `length` batches. `first_losses` are those of the range test."""

    def __init__(
        self,
        runner: Runner,
        training: list[Batch],
        held_out: list[Batch],
        length: int,
        first_losses: list[float],
    ) -> None:
        self._runner = runner
        self._training = training
        self._length = length
        count = CHECKS
        share = CHECKED_SHARE
        if len(training) < length:
            count = CHECKS_ON_SHORT_DATA
            share = CHECKED_SHARE_ON_SHORT_DATA
        count = min(count, math.ceil(share * length))
        self._spacing = max(round(share * length / count), 1)
        self._check_at = range(length, 0, -self._spacing)[:count]

        # The spread gives a scale to losses that start near zero and turn negative.
        first_losses = first_losses[:WINDOW]
        highest = max(first_losses)
        self._ceiling = highest + DIVERGED * max(abs(highest), highest - min(first_losses))

        self.start_loss = first_losses[0]
        self._held_out: list[Batch] = []
        if runner.can_evaluate:
            self._measure_start(held_out)

    def run(self, rate: float) -> Trial:
        self._runner.restart()
        self._runner.set_rate(rate)
        training = itertools.cycle(self._training)
        held_out = itertools.cycle(self._held_out)
        losses: list[float] = []
        checks: list[float] = []
        for step in range(1, self._length + 1):
            losses.append(self._runner.train(next(training)()))
            if self._has_diverged(losses):
                return Trial(rate, losses, [])
            if step in self._check_at:
                checks.append(self._measure(held_out, losses))
                if not math.isfinite(checks[-1]):
                    return Trial(rate, losses, [])
        return Trial(rate, losses, checks)

    def _measure_start(self, held_out: list[Batch]) -> None:
        """Finds the loss before training, and drops batches that would spoil every trial's loss."""
        self._runner.restart()
        losses = []
        for batch in held_out:
            loss = self._runner.evaluate(batch())
            if math.isfinite(loss):
                self._held_out.append(batch)
                losses.append(loss)
        if losses:
            self.start_loss = statistics.fmean(losses)

    def _measure(self, held_out: Iterator[Batch], training_losses: list[float]) -> float:
        if not self._held_out:
            return self._recent_loss(training_losses)
        batches = itertools.islice(held_out, min(BATCHES_PER_CHECK, len(self._held_out)))
        with final_weights(self._runner.model):
            losses = [self._runner.evaluate(batch()) for batch in batches]
        return sum(losses) / len(losses)

    def _recent_loss(self, losses: list[float]) -> float:
        """Returns the mean training loss since the check before, for a model that cannot be
        evaluated.
        """
        finite = [loss for loss in losses[-self._spacing :] if math.isfinite(loss)]
        return statistics.fmean(finite) if finite else math.inf

    def _has_diverged(self, losses: list[float]) -> bool:
        """Returns whether the run has diverged.

        One bad batch is not enough: the optimizer may skip it, or the run may recover.
        """
        if len(losses) < WINDOW:
            return False
        finite = [loss for loss in losses[-WINDOW:] if math.isfinite(loss)]
        if not finite:
            return True
        return len(losses) >= GRACE * self._length and min(finite) > self._ceiling
