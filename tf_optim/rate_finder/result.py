"""What `find_learning_rate` returns, and its plot."""

from __future__ import annotations

import math
import os
import statistics
from dataclasses import dataclass
from typing import Any

SMOOTHING = 0.8


def smoothed(losses: list[float]) -> list[float]:
    """Returns the moving average of the losses, corrected for its start at zero."""
    averages = []
    mean = 0.0
    for count, loss in enumerate(losses, start=1):
        mean = SMOOTHING * mean + (1 - SMOOTHING) * loss
        averages.append(mean / (1 - SMOOTHING**count))
    return averages


@dataclass(frozen=True)
class Trial:
    """One short run at a constant learning rate.

    Args:
        rate: The learning rate.
        losses: The training loss of each batch.
        checks: The held-out loss at several points of the run. Empty if the run diverged.
    """

    rate: float
    losses: list[float]
    checks: list[float]

    @property
    def loss(self) -> float:
        """The mean of `checks`, by which trials are compared. Infinite if the run diverged."""
        if not self.checks:
            return math.inf
        return statistics.fmean(self.checks)

    def __repr__(self) -> str:
        return f"Trial(rate={self.rate:.3g}, loss={self.loss:.4g}, {len(self.losses)} batches)"


@dataclass(frozen=True)
class RangeTest:
    """The result of `find_learning_rate`.

    Args:
        rates: The learning rates of the range test.
        losses: The loss of the batch at each of them.
        smoothed: A moving average of `losses`.
        suggestion: The rate to train with. It is the rate of one of the `trials`.
        trials: The short runs, from the lowest rate to the highest.
    """

    rates: list[float]
    losses: list[float]
    smoothed: list[float]
    suggestion: float
    trials: tuple[Trial, ...] = ()  # results pickled before there were trials fall back on this

    def __float__(self) -> float:
        return self.suggestion

    def __repr__(self) -> str:
        tried = f"{len(self.rates)} rates tried, {len(self.trials)} trials"
        return f"RangeTest(suggestion={self.suggestion:.3g}, {tried})"

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Returns a matplotlib figure of the range test, the trials' curves and their results.

        Args:
            path: A file to save the figure to, or `None`.
        """
        try:
            from matplotlib.figure import Figure  # noqa: PLC0415
        except ImportError as error:
            message = "The plot needs matplotlib, which is in tf-optim's `plot` extra."
            raise ImportError(message) from error
        if self.trials:
            figure = Figure(figsize=(13, 4), layout="constrained")
            sweep_axes, curve_axes, result_axes = figure.subplots(1, 3)
            _draw_curves(curve_axes, self)
            _draw_results(result_axes, self)
        else:
            figure = Figure(figsize=(6, 4), layout="constrained")
            sweep_axes = figure.subplots()
        _draw_sweep(sweep_axes, self)
        if path is not None:
            figure.savefig(path)
        return figure


def _limits(low: float, start: float) -> tuple[float, float]:
    """Returns a range for the loss axis that shows the descent, however high a diverged loss has
    gone.
    """
    room = (start - low) or 1.0
    return low - 0.2 * room, start + room


def _mark_suggestion(axes: Any, rate: float) -> None:
    axes.axvline(rate, color="C1", linestyle="--", label=f"suggestion: {rate:.2g}")


def _draw_sweep(axes: Any, result: RangeTest) -> None:
    axes.semilogx(result.rates, result.losses, color="0.75", label="loss")
    axes.semilogx(result.rates, result.smoothed, label="smoothed")
    _mark_suggestion(axes, result.suggestion)
    axes.set(title="Range test", xlabel="learning rate", ylabel="loss")
    axes.set_ylim(_limits(min(result.smoothed), result.smoothed[0]))
    axes.legend()


def _draw_curves(axes: Any, result: RangeTest) -> None:
    start = result.losses[0]
    lowest = start
    for trial in result.trials:
        curve = smoothed([loss for loss in trial.losses if math.isfinite(loss)])
        lowest = min([lowest, *curve])
        width = 2.5 if trial.rate == result.suggestion else 1.0
        axes.plot(curve, linewidth=width, label=f"{trial.rate:.2g}")
    axes.set(title="Trials", xlabel="batch", ylabel="smoothed training loss")
    axes.set_ylim(_limits(lowest, start))
    axes.legend(title="learning rate", ncols=2)


def _draw_results(axes: Any, result: RangeTest) -> None:
    finished = [trial for trial in result.trials if trial.checks]
    diverged = [trial.rate for trial in result.trials if not trial.checks]
    ends = [trial.loss for trial in finished]
    axes.semilogx([trial.rate for trial in finished], ends, "o-")
    if ends and 0 < 10 * min(ends) < max(ends):
        axes.set_yscale("log")
    if diverged:
        near_the_top = [0.97] * len(diverged)
        transform = axes.get_xaxis_transform()
        axes.plot(diverged, near_the_top, "x", color="C3", transform=transform, label="diverged")
    _mark_suggestion(axes, result.suggestion)
    axes.set(title="Where the trials ended", xlabel="learning rate", ylabel="loss")
    axes.legend()
