"""Which rates get a trial, and which of them is suggested.

All trials have the full length. Dropping rates after a few steps would cost less, but that early
a rate that will get stuck is often ahead, and one that is recovering from a spike is behind.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence

from tf_optim.rate_finder.result import Trial

MAX_TRIALS = 8
STRIDE = math.sqrt(10)  # the factor between rates while the best one is not yet enclosed
RESOLUTION = 2.0  # the search ends when the best rate has a neighbour this near on both sides
ALIKE = 1.25  # a rate within this factor of one that was tried is not worth a trial

# A real run is usually longer than a trial, and the longer a run, the lower its best rate. So the
# suggestion gives up a share of what the best trial has gained, for a rate up to a stride lower.
SHARE_TO_GIVE_UP = 0.15
MOST_TO_GIVE_UP = 0.2
# A negative loss has no known floor. The best trial is taken to have come this many times nearer.
ASSUMED_RATIO = 10.0

CLEAR_LEAD = 0.03  # as a share of the fall in the loss at the known rate
LAST_CHECKS = 6


def tidy(rate: float, low: float, high: float) -> float:
    """Rounds a rate to two digits, within the limits."""
    return min(max(float(f"{rate:.2g}"), low), high)


class Search:
    """Looks for the best rate between `low` and `high`.

    The suggestion must not lose to the `known_rates`. `start_loss` is the loss before training.
    """

    def __init__(
        self,
        run: Callable[[float], Trial],
        known_rates: Sequence[float],
        start_loss: float,
        low: float,
        high: float,
    ) -> None:
        self.trials: list[Trial] = []
        self._run = run
        self._known_rates = known_rates
        self._start_loss = start_loss
        self._low = low
        self._high = high
        self._strides = 0

    def explore(self, proposal: float) -> None:
        """Runs the trials."""
        for known_rate in dict.fromkeys(self._known_rates):
            self.trials.append(self._run(known_rate))
        self._try(proposal)
        while len(self.trials) < MAX_TRIALS - 1:
            if not self._try(self._next_rate()):
                break
        self._try(self._safer_rate())

    def choose(self) -> Trial:
        """Returns the trial with the lowest rate among those that are about as good as the best."""
        best = self._best()
        if not best.checks:
            return best
        acceptable = _between(best.loss, self._loss_to_beat(), MOST_TO_GIVE_UP)
        chosen = best
        must_step_back = self._is_on_the_brink(best)
        for trial in self._below(best):
            is_known = trial.rate in self._known_rates
            if not trial.checks or (trial.loss >= self._loss_to_beat() and not is_known):
                continue
            is_near = trial.rate * STRIDE * ALIKE >= best.rate
            if is_near and (must_step_back or trial.loss < acceptable):
                chosen = trial
                must_step_back = False
            elif _is_near_tie(trial, best):
                chosen = trial
        return chosen

    def confirm(self, chosen: Trial, data_repeats: bool, is_multiplier: bool) -> Trial:
        """Returns `chosen`, or the best known rate's trial if the lead over that would not last."""
        knowns = [trial for trial in self.trials if trial.rate in self._known_rates]
        known = min(knowns, key=lambda trial: trial.loss, default=chosen)
        if not known.checks or not chosen.checks or self._is_on_the_brink(known):
            return chosen
        # On short data, a lower rate may lead only because it overfits later.
        if data_repeats and chosen.rate < known.rate and chosen.checks[0] > known.checks[0]:
            return known
        # An algorithm that sizes its own steps starts sooner at a higher rate, and ends no better.
        if is_multiplier:
            end = statistics.fmean(known.checks[-LAST_CHECKS:])
            lead = end - statistics.fmean(chosen.checks[-LAST_CHECKS:])
            if lead < CLEAR_LEAD * (self._start_loss - end):
                return known
        return chosen

    def _try(self, rate: float | None) -> bool:
        """Runs a trial, unless there is nothing new to learn from it. Returns whether it did."""
        if rate is None:
            return False
        rate = tidy(rate, self._low, self._high)
        if any(trial.rate / ALIKE < rate < trial.rate * ALIKE for trial in self.trials):
            return False
        self.trials.append(self._run(rate))
        return True

    def _best(self) -> Trial:
        """Returns the first trial with the lowest loss, or, if all have diverged, with the lowest
        rate.
        """
        best = min(self.trials, key=lambda trial: trial.loss)
        if best.checks:
            return best
        return min(self.trials, key=lambda trial: trial.rate)

    def _below(self, best: Trial) -> list[Trial]:
        """Returns the trials with lower rates, nearest first."""
        lower = [trial for trial in self.trials if trial.rate < best.rate]
        return sorted(lower, key=lambda trial: trial.rate, reverse=True)

    def _loss_to_beat(self) -> float:
        """Returns what the user gets without advice: from a known rate, or from not training at
        all.
        """
        known_losses = [trial.loss for trial in self.trials if trial.rate in self._known_rates]
        return min([*known_losses, self._start_loss])

    def _next_rate(self) -> float | None:
        best = self._best()
        if not best.checks:
            return best.rate / STRIDE**2
        lower = [trial.rate for trial in self.trials if trial.rate < best.rate]
        higher = [trial.rate for trial in self.trials if trial.rate > best.rate]
        gap_below = best.rate / max(lower, default=best.rate)
        gap_above = min(higher, default=best.rate) / best.rate
        widest = max(gap_below, gap_above)

        # Walk outwards until the best rate has a worse one on both sides. A long walk speeds up.
        # Proposals tend to be too high, so a wide gap above is looked into before going lower.
        stride = STRIDE if self._strides < 2 else STRIDE**2
        if not higher and best.rate * ALIKE < self._high:
            self._strides += 1
            return best.rate * stride
        if not lower and best.rate > ALIKE * self._low and gap_above <= ALIKE * STRIDE**2:
            self._strides += 1
            return best.rate / stride

        # Halve the wider of the two gaps.
        if widest <= RESOLUTION:
            return None
        if gap_below >= gap_above:
            return best.rate / math.sqrt(gap_below)
        return best.rate * math.sqrt(gap_above)

    def _safer_rate(self) -> float | None:
        """Returns the rate below the best one at which, by interpolation, `SHARE_TO_GIVE_UP` is
        lost.
        """
        best = self._best()
        if best.loss >= self._loss_to_beat():
            return self._next_rate()
        target = _between(best.loss, self._loss_to_beat(), SHARE_TO_GIVE_UP)
        above = best
        for below in self._below(best):
            if below.loss > target:
                share = (target - above.loss) / (below.loss - above.loss)
                return max(
                    above.rate * math.pow(below.rate / above.rate, share),
                    best.rate / STRIDE,
                )
            above = below
        return best.rate / STRIDE

    def _is_on_the_brink(self, best: Trial) -> bool:
        """Returns whether a slightly higher rate has lost more than half of what the best one
        achieved.

        The real run has other batches, on which a rate that only just got through may fail.
        """
        midpoint = (best.loss + self._start_loss) / 2
        limit = RESOLUTION * best.rate
        nearby = [trial for trial in self.trials if best.rate < trial.rate <= limit]
        return best.loss < self._start_loss and any(trial.loss > midpoint for trial in nearby)


def _between(best: float, worse: float, share: float) -> float:
    """Returns the loss that lies a share of the way from `best` to `worse`."""
    worse = max(worse, best)
    if best > 0:  # in ratios, or 0.1 would pass for as good as 0.001 if it started at 1
        return best * math.pow(worse / best, share)
    return best + (worse - best) * (math.pow(ASSUMED_RATIO, share) - 1) / (ASSUMED_RATIO - 1)


def _is_near_tie(trial: Trial, best: Trial) -> bool:
    """Returns whether the gap between two trials is within its standard error.

    Their checks are on the same batches, so the batches' own difficulty cancels in each pair.
    """
    gaps = [a - b for a, b in zip(trial.checks, best.checks, strict=True)]
    if len(gaps) < 2:
        return False
    return statistics.fmean(gaps) <= statistics.stdev(gaps) / math.sqrt(len(gaps))
