"""Smith's range test: one batch at each of many rising rates."""

from __future__ import annotations

import itertools
import math

import numpy as np

from tf_optim.rate_finder.batches import Batch
from tf_optim.rate_finder.result import smoothed
from tf_optim.rate_finder.runner import Runner

# The test ends when the loss has risen above its lowest by this many times its start.
DIVERGED = 3.0
MARGIN = 10.0  # the rate with the lowest loss is on the brink, so the proposal is this far below


def sweep(runner: Runner, batches: list[Batch], rates: list[float]) -> list[float]:
    """Returns the loss at each rate, up to the one at which it diverges."""
    runner.restart()
    losses: list[float] = []
    for rate, batch in zip(rates, itertools.cycle(batches)):
        runner.set_rate(rate)
        loss = runner.train(batch())
        if not math.isfinite(loss):
            break
        losses.append(loss)
        curve = smoothed(losses)
        if curve[-1] - min(curve) > DIVERGED * abs(curve[0]):
            break
    if not losses:
        raise ValueError(
            "The loss of the very first batch is not finite, so no rate can be tested.",
        )
    return losses


def proposal(rates: list[float], losses: list[float]) -> float:
    """Returns the rate that the range test alone would suggest."""
    # A batch's loss is measured before its step, so it speaks of the rate before.
    lowest = max(int(np.argmin(smoothed(losses))) - 1, 0)
    return rates[lowest] / MARGIN
