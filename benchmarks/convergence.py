"""The shortest complete schedule with which each optimizer reaches the final loss of Keras's tuned
AdamW.

docs/benchmarks.md describes the method. Runs are single-threaded, one on each core, and only the
steps' times at the end need an idle machine. Finished runs are kept in `--cache`: start it again to
go on, and empty that folder after changing the library or a task.
"""

from __future__ import annotations

import argparse
import bisect
import itertools
import os
import statistics
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import timing  # isort: skip  (first: it quiets TensorFlow)
import joblib
import training
from matplotlib.figure import Figure
from training import BASELINE, Settings

Loss = Callable[[str, str, Settings, float, int], float]  # `training.final_loss`, with a cache

SEEDS, PAIRED_SEEDS = (1, 2, 3), range(1, 7)  # tuning uses seed 0
SHARES = [n / 40 for n in range(10, 41)]  # of the baseline's steps
GRIDS: dict[str, Sequence[Any]] = {
    "lr": [0.003 * 2**n for n in range(-4, 6)],
    "weight_decay": [0.01, 0.03, 0.1, 0.3, 1.0, 3.0],
    "warmup": [0.0, 0.02, 0.05, 0.1, 0.2, 0.4],
    "cooldown": [0.15, 0.3, 0.6, 1.0],
    "beta_1": [0.5, 0.7, 0.8, 0.9, 0.95, 0.98],
    "momentum": [0.5, 0.7, 0.8, 0.9, 0.95, 0.98],
    "beta_2": [0.8, 0.9, 0.95, 0.99, 0.999],
    "embedding_lr_scale": [0.3, 1.0, 3.0, 10.0],
    "head_lr_scale": [0.1, 0.3, 1.0, 3.0],
    "precondition_frequency": [1, 3, 10, 30],
}
# Where each search starts. It takes the settings that have a grid in this order.
_ADAM = {"lr": 0.003, "warmup": 0.05, "weight_decay": 0.1, "beta_2": 0.99, "beta_1": 0.9}
STARTS: dict[str, Settings] = {
    BASELINE: {**_ADAM, "cooldown": 0.3},
    "Muon": {
        "lr": 0.012,
        "momentum": 0.9,
        "weight_decay": 0.1,
        "warmup": 0.05,
        "embedding_lr_scale": 1.0,
        "head_lr_scale": 1.0,
        "cooldown": 0.3,
        "beta_2": 0.99,
        "nesterov": True,
    },
    "Soap": {
        **_ADAM,
        "lr": 0.012,
        "cooldown": 0.3,
        "precondition_frequency": 3,
        "max_precondition_dim": 512,
    },
    "ScheduleFreeAdamW": {**_ADAM, "lr": 0.012},
}


class Study(NamedTuple):
    trials: int  # for each optimizer
    tuned_at: float  # the contenders' share of the steps in their trials
    optimizers: Sequence[str] = tuple(STARTS)
    starts_from: str | None = None  # the task whose best settings the search starts with
    state_types: bool = True


STUDIES = {
    "language": Study(24, 0.5),
    "larger language": Study(8, 0.5, (BASELINE, "Muon"), starts_from="language", state_types=False),
    "images": Study(12, 0.75),
}


class Result(NamedTuple):
    settings: Settings
    losses: dict[float, list[float]]  # by share of the steps, for each seed
    share: float | None  # the least that reaches the target


def coordinate_search(loss: Callable[[Settings], float], start: Settings, trials: int) -> Settings:
    """Moves one setting at a time along its grid for as long as the loss falls, until the trials
    are spent.
    """
    best, tried = dict(start), {tuple(start.values()): loss(start)}

    def improves(key: str, way: int) -> bool:
        place = GRIDS[key].index(best[key]) + way
        if not 0 <= place < len(GRIDS[key]):
            return False
        point = tuple({**best, key: GRIDS[key][place]}.values())
        if point not in tried and len(tried) < trials:
            tried[point] = loss(dict(zip(best, point, strict=True)))
        if better := point in tried and tried[point] < tried[tuple(best.values())]:
            best[key] = GRIDS[key][place]
        return better

    before = None
    while best != before:
        before = dict(best)
        for key, way in itertools.product([key for key in best if key in GRIDS], (1, -1)):
            while improves(key, way):
                pass
    return best


def tuned(loss: Loss, title: str, name: str) -> Settings:
    study = STUDIES[title]
    start = tuned(loss, study.starts_from, name) if study.starts_from else STARTS[name]
    start = {
        key: value
        for key, value in start.items()
        if key != "embedding_lr_scale" or title != "images"
    }
    share = 1.0 if name == BASELINE else study.tuned_at
    return coordinate_search(
        lambda settings: loss(title, name, settings, share, 0), start, study.trials
    )


def shortest_schedule(loss: Loss, title: str, name: str, target: float | None = None) -> Result:
    """By bisection on the mean of the seeds. Without a target: the baseline's full schedule."""
    settings, losses = tuned(loss, title, name), {}

    def reaches(share: float) -> bool:
        losses[share] = [loss(title, name, settings, share, seed) for seed in SEEDS]
        return target is None or statistics.mean(losses[share]) <= target

    shares = [1.0] if target is None else SHARES
    place = bisect.bisect_left(shares, True, key=reaches)
    print(f"{title}, {name}: {settings}", file=sys.stderr, flush=True)
    return Result(settings, losses, shares[place] if place < len(shares) else None)


def each(function: Callable[..., Any], cases: Sequence[Sequence[Any]]) -> list[Any]:
    """On all cores. joblib limits each process's threads for other libraries, but not for
    TensorFlow.
    """
    with timing.environment(TF_NUM_INTRAOP_THREADS="1", TF_NUM_INTEROP_THREADS="1"):
        return list(
            joblib.Parallel(-1, batch_size=1)(joblib.delayed(function)(*case) for case in cases)
        )


def spread(values: Sequence[float], form: str = ".3f") -> str:
    return f"{statistics.mean(values):{form}} ± {statistics.stdev(values):{form.lstrip('+')}}"


def report(title: str, results: Mapping[str, Result]) -> None:
    times = timing.in_new_process(
        training.step_times, title, {name: x.settings for name, x in results.items()}
    )
    steps, rows = training.TASKS[title]().steps, []
    for name, result in results.items():
        share = result.share
        row = [name, spread(result.losses[share or 1.0]), share and round(share * steps), share]
        for each_time in times.values():
            row += [share and share * steps * each_time[name] / 1000]
            row += [share and share * each_time[name] / each_time[BASELINE]]
        rows.append(row)
    seconds = [
        column for jit_compile in times for column in (f"Seconds, {jit_compile=}", "÷ baseline")
    ]
    timing.print_table(title, ["Optimizer", "Final loss", "Steps", "÷ baseline", *seconds], rows)
    timing.print_table(
        "Its settings", ["Optimizer", "Best"], [[name, x.settings] for name, x in results.items()]
    )


def compare_at_full_length(loss: Loss, title: str, baseline: Settings) -> None:
    """What needs no tuning of its own: smaller state, and Prodigy.

    Each seed is paired with float32 state's.
    """
    like_keras = {**baseline, "eps": 1e-7, "epsilon_after_correction": False}
    cases = {
        f"AdamW, {x} state": ("AdamW", {**like_keras, "state_dtype": x})
        for x in ("float32", "bfloat16", "int8")
    }
    cases["Prodigy"] = ("Prodigy", {**baseline, "lr": 1.0})
    losses = {
        name: each(loss, [(title, *case, 1.0, seed) for seed in PAIRED_SEEDS])
        for name, case in cases.items()
    }
    plain = losses["AdamW, float32 state"]
    rows = [
        [name, spread(own), spread([a / b - 1 for a, b in zip(own, plain, strict=True)], "+.2%")]
        for name, own in losses.items()
    ]
    timing.print_table(
        f"{title}, all steps", ["Optimizer", "Final loss", "Against float32 state"], rows
    )


def draw(everything: Mapping[str, Mapping[str, Result]], path: str) -> None:
    figure = Figure(figsize=(3.8 * len(everything), 3.4), layout="constrained")
    panels = figure.subplots(1, len(everything), squeeze=False)[0]
    for axes, (title, results) in zip(panels, everything.items(), strict=True):
        axes.axhline(
            statistics.mean(results[BASELINE].losses[1.0]), color="C0", linestyle=":", linewidth=1
        )
        for name, result in results.items():
            shares, losses = zip(*sorted(result.losses.items()), strict=True)
            means, deviations = (
                [of(x) for x in losses] for of in (statistics.mean, statistics.stdev)
            )
            axes.errorbar(shares, means, deviations, marker="o", markersize=3, label=name)
        axes.set(
            title=title, xlabel="length of the schedule ÷ the baseline's", xlim=(SHARES[0], 1.05)
        )
    panels[0].set_ylabel("final validation loss")
    panels[0].legend(fontsize=8)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=list(STUDIES), default=list(STUDIES))
    parser.add_argument(
        "--fashion-mnist",
        metavar="FOLDER",
        default="",
        help="its IDX files; else Keras downloads it",
    )
    parser.add_argument("--plot", help="draw the losses into this image")
    parser.add_argument("--cache", metavar="FOLDER", default="build/convergence")
    arguments = parser.parse_args()
    os.environ["FASHION_MNIST"] = arguments.fashion_mnist  # for the processes that load it
    # Joblib replaces one that old traces have made large.
    warnings.filterwarnings("ignore", "A worker stopped")
    timing.print_machine()
    loss, titles = (
        joblib.Memory(arguments.cache, verbose=0).cache(training.final_loss),
        arguments.tasks,
    )
    pairs = [(title, name) for title in titles for name in STUDIES[title].optimizers]
    each(tuned, [(loss, *pair) for pair in pairs])  # fills the cache
    baselines = dict(
        zip(
            titles,
            each(shortest_schedule, [(loss, title, BASELINE) for title in titles]),
            strict=True,
        )
    )
    everything = {title: {BASELINE: result} for title, result in baselines.items()}
    cases = [
        (loss, t, name, statistics.mean(baselines[t].losses[1.0]))
        for t, name in pairs
        if name != BASELINE
    ]
    for (_, title, name, _), result in zip(cases, each(shortest_schedule, cases), strict=True):
        everything[title][name] = result
    for title in titles:
        if STUDIES[title].state_types:
            compare_at_full_length(loss, title, baselines[title].settings)
    for title, results in everything.items():
        report(title, results)
    if arguments.plot:
        draw(everything, arguments.plot)


if __name__ == "__main__":
    main()
