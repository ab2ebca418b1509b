"""Trains one model with several optimizers and seeds, and prints a table.

The two embedding examples share it.
"""

from __future__ import annotations

import argparse
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

Optimizers = Mapping[str, Callable[[], keras.Optimizer]]


class Run(NamedTuple):
    name: str
    step_ms: float
    state_mb: float
    final: float


class StepTimer(keras.callbacks.Callback):
    def on_train_begin(self, logs: object = None) -> None:
        self.ends: list[float] = []

    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        self.ends.append(time.perf_counter())


def add_arguments(parser: argparse.ArgumentParser, optimizers: Optimizers) -> None:
    parser.add_argument("--rows", type=int, default=2**20)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--optimizers", nargs="+", choices=optimizers, default=list(optimizers))


def chosen(
    arguments: argparse.Namespace, optimizers: Optimizers
) -> Iterator[tuple[str, keras.Optimizer]]:
    """Sets the seed before each, so that all optimizers get the same first weights and batches."""
    for name in arguments.optimizers:
        for seed in range(arguments.seeds):
            keras.utils.set_random_seed(seed)
            yield name, optimizers[name]()


def train(
    name: str, model: keras.Model, data: Any, held_out: Any, batch: int, epochs: int, metric: str
) -> Run:
    print(f"Training with {name}.", flush=True)
    timer = StepTimer()
    model.fit(*data, batch, epochs, callbacks=[timer], verbose=0)
    final = model.evaluate(*held_out, 1024, verbose=0, return_dict=True)[metric]
    state = sum(math.prod(v.shape) * np.dtype(v.dtype).itemsize for v in model.optimizer.variables)
    return Run(name, 1000 * np.median(np.diff(timer.ends)), state / 1e6, final)


def print_runs(runs: Sequence[Run], metric: str, style: str) -> None:
    for name in dict.fromkeys(run.name for run in runs):
        own = [run for run in runs if run.name == name]
        step, state, final = np.mean([run[1:] for run in own], axis=0)
        seeds = f" ({', '.join(format(run.final, style) for run in own)})" * (len(own) > 1)
        print(
            f"{name:16} {step:6.1f} ms a step, {state:4.0f} MB of state, "
            f"{metric} {final:{style}}{seeds}"
        )
