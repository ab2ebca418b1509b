"""Steps and seconds to the validation loss at which a tuned `keras.optimizers.AdamW` ends.

Every optimizer gets the same budget: four runs that search its rate in factors of 3, on seed 0. The best rate
is then run on two more seeds. Nothing else is tuned. All share one schedule (5% warm-up, then constant, then a
linear fall over the last 30%), except that schedule-free AdamW keeps its rate after the warm-up.

Much of the loss goes in the final fall, so a run that passes the target early had more steps to spare than its
curve shows. Those are run once more, at the same rate, with the whole schedule shrunk to 60% of the steps.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import timing  # isort: skip  (first: it quiets TensorFlow)
import keras
import numpy as np
import tensorflow as tf
from workloads import language_model

import tf_optim

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import real_data
from train_cnn import lenet

TRIALS, SEEDS, EVALUATIONS, DECAY = 4, 3, 20, 0.01
SHORT = 0.6
BASELINE = "keras AdamW"
# The factory's name, the rate at which the search starts, and further arguments.
OPTIMIZERS: dict[str, tuple[str, float, dict[str, Any]]] = {
    BASELINE: ("", 3e-3, {}),
    "AdamW, bfloat16 state": (
        "adamw",
        3e-3,
        {"state_dtype": "bfloat16", "eps": 1e-7, "epsilon_after_correction": False},
    ),
    "Muon": ("muon", 3e-3, {"momentum": 0.95, "nesterov": True}),
    "Soap": ("soap", 3e-3, {"max_precondition_dim": 512}),
    "ScheduleFreeAdamW": ("schedulefreeadamw", 9e-3, {}),
    "Prodigy": ("prodigy", 1.0, {}),
}


class Task(NamedTuple):
    model: Callable[[], keras.Model]
    batch: Callable[[np.random.Generator], tuple[np.ndarray, np.ndarray]]
    validation: tuple[np.ndarray, np.ndarray]
    steps: int
    jit_compile: bool  # of the model's own passes, whichever is faster; never of Keras's optimizer


def language(_: argparse.Namespace) -> Task:
    """A character model of the standard library, with every tenth file held out."""
    files, length = list(real_data.standard_library().values()), 32
    texts = ["".join(text for i, text in enumerate(files) if (i % 10 == 0) == held) for held in (False, True)]
    train, held_out = (np.frombuffer(text.encode("ascii", "replace"), np.uint8).astype("int32") for text in texts)

    def windows(text: np.ndarray, rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
        rows = text[rng.integers(len(text) - length, size=(count, 1)) + np.arange(length + 1)]
        return rows[:, :-1], rows[:, 1:]

    validation = windows(held_out, np.random.default_rng(0), 256)
    return Task(lambda: language_model(128, length, 64, 2), lambda rng: windows(train, rng, 48), validation, 400, True)


def images(arguments: argparse.Namespace) -> Task:
    """LeNet on Fashion-MNIST, with the last 1,000 training images held out."""
    (x, y), _ = real_data.fashion_mnist(arguments.fashion_mnist)

    def batch(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        picks = rng.integers(len(x) - 1000, size=64)
        return x[picks], y[picks]

    return Task(lambda: lenet((28, 28, 1), 10), batch, (x[-1000:], y[-1000:]), 300, False)


class Trainer:
    """One model, optimizer and traced step, reset for each run."""

    def __init__(self, task: Task, name: str) -> None:
        self.task, self.model, self.peak = task, task.model(), tf.Variable(0.0, dtype=tf.float64)
        self.share = tf.Variable(1.0, dtype=tf.float64)
        self.averaging, variables = name == "ScheduleFreeAdamW", self.model.trainable_variables
        shape = tf_optim.schedules.WarmupStableDecay(
            1.0, task.steps, task.steps // 20, 3 * task.steps // 10, end_rate=float(self.averaging)
        )

        def rate() -> tf.Tensor:
            return self.peak * shape(tf.cast(self.optimizer.iterations, tf.float64) / self.share)

        if name == BASELINE:
            self.optimizer = keras.optimizers.AdamW(rate, DECAY, global_clipnorm=1.0)
            self.optimizer.exclude_from_weight_decay(var_names=["bias", "gamma", "beta"])
        else:
            kind, _, options = OPTIMIZERS[name]
            self.optimizer = tf_optim.create_optimizer(self.model, kind, rate, DECAY, global_clipnorm=1.0, **options)
        self.optimizer.build(variables)

        def loss(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
            return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, self.model(x)))

        @tf.function(jit_compile=task.jit_compile, autograph=False)
        def gradients(x: tf.Tensor, y: tf.Tensor) -> list[tf.Tensor]:
            with tf.GradientTape() as tape:
                value = loss(x, y)
            return [tf.convert_to_tensor(g) for g in tape.gradient(value, variables)]

        self.loss = tf.function(loss, jit_compile=task.jit_compile, autograph=False)
        self.step = tf.function(lambda x, y: self.optimizer.apply(gradients(x, y), variables), autograph=False)
        self.step(*task.batch(np.random.default_rng(0)))  # compiling is not part of a run's time

    def run(self, rate: float, seed: int, share: float = 1.0) -> dict[str, list[float]]:
        keras.utils.set_random_seed(seed)
        self.model.set_weights(self.task.model().get_weights())
        if isinstance(self.optimizer, tf_optim.Optimizer):
            self.optimizer.reset_state()
        else:
            self.optimizer.set_weights([np.zeros(v.shape) for v in self.optimizer.variables])
        self.peak.assign(rate)
        self.share.assign(share)
        rng, elapsed = np.random.default_rng(seed), 0.0
        curve: dict[str, list[float]] = {"steps": [], "seconds": [], "loss": []}
        for step in range(1, round(share * self.task.steps) + 1):
            batch = self.task.batch(rng)
            elapsed += timing.seconds(lambda batch=batch: self.step(*batch))
            if step % (self.task.steps // EVALUATIONS) == 0:
                with self.optimizer.averaged_weights() if self.averaging else contextlib.nullcontext():
                    loss = float(self.loss(*self.task.validation))
                for key, value in zip(curve, (step, elapsed, loss if math.isfinite(loss) else math.inf), strict=True):
                    curve[key].append(value)
        return curve


def tune_and_repeat(task: Task, name: str) -> dict[str, Any]:
    trainer, start, tried = Trainer(task, name), OPTIMIZERS[name][1], {}
    best = power = 0
    for _ in range(TRIALS):
        tried[power] = trainer.run(start * 3.0**power, 0)
        best = min(tried, key=lambda p: tried[p]["loss"][-1])
        power = min((p for p in range(-TRIALS, TRIALS + 1) if p not in tried), key=lambda p: (abs(p - best), -p))
    rate = start * 3.0**best
    return {
        "rate": rate,
        "tried": {f"{start * 3.0**p:.3g}": tried[p]["loss"][-1] for p in sorted(tried)},
        "runs": [tried[best], *(trainer.run(rate, seed) for seed in range(1, SEEDS))],
    }


def mean_curve(result: dict[str, Any], key: str) -> np.ndarray:
    return np.mean([run[key] for run in result["runs"]], 0)


def final_loss(runs: list[dict[str, list[float]]]) -> str:
    ends = [run["loss"][-1] for run in runs]
    return f"{statistics.mean(ends):.3f} ± {statistics.stdev(ends):.3f}"


def report(title: str, results: dict[str, Any]) -> None:
    target, steps, seconds = (mean_curve(results[BASELINE], key)[-1] for key in ("loss", "steps", "seconds"))
    rows = []
    for name, result in results.items():
        loss = mean_curve(result, "loss")
        reached = int(np.argmax(loss <= target)) if (loss <= target).any() else None
        costs = [None] * 4
        if reached is not None:
            n, time = (float(mean_curve(result, key)[reached]) for key in ("steps", "seconds"))
            costs = [int(n), n / steps, time, time / seconds]
        short = final_loss(result["short"]) if "short" in result else None
        rows.append([name, result["rate"], final_loss(result["runs"]), *costs, short])
    header = ["Optimizer", "Best rate", "Final loss", "Steps to target", "÷ baseline", "Seconds", "÷ baseline"]
    timing.print_table(title, [*header, f"Final loss in {SHORT:.0%} of the steps"], rows)


def draw(everything: dict[str, dict[str, Any]], path: str) -> None:
    from matplotlib.figure import Figure  # noqa: PLC0415

    figure = Figure(figsize=(5 * len(everything), 3.6), layout="constrained")
    panels = figure.subplots(1, len(everything), squeeze=False)[0]
    for axes, (title, results) in zip(panels, everything.items(), strict=True):
        for name, result in results.items():
            style = {"color": "black", "linewidth": 2} if name == BASELINE else {}
            axes.plot(mean_curve(result, "steps"), mean_curve(result, "loss"), label=name, **style)
        baseline = mean_curve(results[BASELINE], "loss")
        axes.axhline(baseline[-1], color="black", linestyle=":", linewidth=1)
        axes.set(title=title, xlabel="step", ylabel="validation loss, mean of 3 seeds")
        axes.set_ylim(top=baseline[1])
    panels[0].legend(fontsize=8)
    figure.savefig(path, dpi=110)


TASKS = {"language": language, "images": images}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--fashion-mnist", metavar="FOLDER", help="its IDX files; by default Keras downloads it")
    parser.add_argument("--plot", help="draw the curves into this image")
    parser.add_argument("--results", type=Path, help="a JSON file that keeps finished runs, to go on from")
    arguments = parser.parse_args()
    timing.print_machine()
    kept = arguments.results
    everything = json.loads(kept.read_text()) if kept and kept.exists() else {}
    for title in arguments.tasks:
        task, results = TASKS[title](arguments), everything.setdefault(title, {})
        for name in OPTIMIZERS:
            if name not in results:
                results[name] = tune_and_repeat(task, name)
                print(f"{title}, {name}: final loss by rate {results[name]['tried']}", file=sys.stderr, flush=True)
            result, target = results[name], mean_curve(results[BASELINE], "loss")[-1]
            if "short" not in result and mean_curve(result, "loss")[: -EVALUATIONS // 10].min() <= target:
                trainer = Trainer(task, name)
                result["short"] = [trainer.run(result["rate"], seed, SHORT) for seed in range(SEEDS)]
            if kept:
                kept.write_text(json.dumps(everything))
        report(title, results)
    if arguments.plot:
        draw(everything, arguments.plot)


if __name__ == "__main__":
    main()
