"""Which rates get a trial, and which of them is suggested.

All trials have the full length. Dropping rates after a few steps would cost less, but that early
a rate that will get stuck is often ahead, and one that is recovering from a spike is behind.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence

from .result import Trial

MAX_TRIALS = 8
STRIDE = math.sqrt(10)  # the factor between rates while the best one is not yet enclosed
RESOLUTION = 2.0  # the search ends when the best rate has a neighbour this near on both sides


def search(
    run: Callable[[float], Trial], first_rates: Sequence[float], low: float, high: float
) -> list[Trial]:
    """Runs trials at `first_rates`, then closes in on the best rate. Returns them in that order."""
    trials = [run(rate) for rate in dict.fromkeys(first_rates)]
    while len(trials) < MAX_TRIALS:
        rate = _next_rate(trials, low, high)
        if rate is None:
            break
        trials.append(run(rate))
    return trials


def tidy(rate: float, low: float, high: float) -> float:
    """Rounds a rate to two digits, within the limits."""
    return min(max(float(f"{rate:.2g}"), low), high)


def _best(trials: Sequence[Trial]) -> Trial:
    """The trial with the lowest loss, or, if all have diverged, with the lowest rate."""
    best = min(trials, key=lambda trial: trial.loss)
    if best.checks:
        return best
    return min(trials, key=lambda trial: trial.rate)


def _next_rate(trials: Sequence[Trial], low: float, high: float) -> float | None:
    best = _best(trials)
    lower = [trial.rate for trial in trials if trial.rate < best.rate]
    higher = [trial.rate for trial in trials if trial.rate > best.rate]

    # Walk outwards until the best rate has a worse one on both sides. A long walk speeds up.
    stride = STRIDE
    if len(trials) >= MAX_TRIALS // 2 or not best.checks:
        stride = STRIDE**2
    if not lower and best.rate > low:
        return tidy(best.rate / stride, low, high)
    if not best.checks:
        return None
    if not higher and best.rate < high:
        return tidy(best.rate * stride, low, high)

    # Then halve the wider of the two gaps.
    gap_below = best.rate / max(lower, default=best.rate)
    gap_above = min(higher, default=best.rate) / best.rate
    if max(gap_below, gap_above) <= RESOLUTION:
        return None
    if gap_below >= gap_above:
        return tidy(best.rate / math.sqrt(gap_below), low, high)
    return tidy(best.rate * math.sqrt(gap_above), low, high)


def choose(trials: Sequence[Trial], known_rates: Sequence[float], start_loss: float) -> Trial:
    """Returns the best trial, or a safer one that is about as good and loses to no known rate.

    Lower rates are safer in two ways. The real run is usually longer than a trial, which favours
    them, and it has other batches, on which a rate that just got through may fail.
    """
    best = _best(trials)
    if not best.checks:
        return best
    known_losses = [trial.loss for trial in trials if trial.rate in known_rates]
    to_beat = min(known_losses, default=math.inf)
    safer = [trial for trial in trials if trial.rate < best.rate and trial.checks]
    safer = [trial for trial in safer if trial.rate in known_rates or trial.loss < to_beat]
    safer.sort(key=lambda trial: trial.rate, reverse=True)

    chosen = best
    can_step_back = bool(safer) and safer[0].rate * STRIDE >= best.rate
    if can_step_back and _is_on_the_brink(best, trials, start_loss):
        chosen = safer[0]
    for trial in safer:
        if trial.rate < chosen.rate and _is_near_tie(trial, best):
            chosen = trial
    return chosen


def _is_on_the_brink(best: Trial, trials: Sequence[Trial], start_loss: float) -> bool:
    """Whether a slightly higher rate has lost more than half of what the best one achieved."""
    halfway = (best.loss + start_loss) / 2
    nearby = [trial for trial in trials if best.rate < trial.rate <= RESOLUTION * best.rate]
    return any(trial.loss > halfway for trial in nearby)


def _is_near_tie(trial: Trial, best: Trial) -> bool:
    """Whether the gap between two trials is within its standard error.

    Their checks are on the same batches, so the batches' own difficulty cancels in each pair.
    """
    gaps = [a - b for a, b in zip(trial.checks, best.checks, strict=True)]
    if len(gaps) < 2:
        return False
    return statistics.fmean(gaps) <= statistics.stdev(gaps) / math.sqrt(len(gaps))
