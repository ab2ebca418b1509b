"""Shared by the benchmarks: interleaved timing, peak memory, and Markdown tables."""

from __future__ import annotations

import ctypes
import gc
import multiprocessing
import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np
import tensorflow as tf

Step = Callable[[], Any]
Result = TypeVar("Result")
GPUS = tf.config.list_physical_devices("GPU")


def seconds(step: Step) -> float:
    start = time.perf_counter()
    step()
    if GPUS:
        tf.test.experimental.sync_devices()
    return time.perf_counter() - start


def race(steps: Mapping[str, Step], rounds: int = 9, burst: int = 3) -> dict[str, float]:
    """Median milliseconds of each step.

    The contenders take turns, so that all meet the same machine.

    The first step of each turn is not timed: it pays for the caches and spinning threads of the one
    before.
    """
    times: dict[str, list[float]] = {name: [] for name in steps}
    for step in steps.values():
        step()
    for _ in range(rounds):
        for name, step in steps.items():
            seconds(step)
            times[name] += [seconds(step) for _ in range(burst)]
    return {name: 1000 * statistics.median(each) for name, each in times.items()}


class Clock(keras.callbacks.Callback):
    """Records when each batch of a `fit` ends."""

    def __init__(self) -> None:
        super().__init__()
        self.ends: list[float] = []

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.ends.append(time.perf_counter())


def race_fits(
    models: Mapping[str, keras.Model], data: Callable[[str], Any], rounds: int = 3, period: int = 1
) -> dict[str, float]:
    """Median milliseconds of a `fit` step of each model, taking turns. `data(name)` is its dataset.

    Where some steps do more than others, the median must be of the means of a whole `period` of
    steps.
    """
    times: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(rounds):
        for name, model in models.items():
            clock = Clock()
            model.fit(data(name), verbose=0, shuffle=False, callbacks=[clock])
            times[name] += (np.diff(clock.ends[1::period]) / period).tolist()
    return {name: 1000 * statistics.median(each) for name, each in times.items()}


def resident_bytes(peak: bool = False) -> int:
    """Linux only."""
    found = re.search(
        rf"Vm{'HWM' if peak else 'RSS'}:\s+(\d+) kB", Path("/proc/self/status").read_text()
    )
    assert found
    return 1024 * int(found[1])


def release_free_memory() -> None:
    """Or a step could hide in memory that was freed but kept."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def forget_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def environment(**variables: str) -> AbstractContextManager[Any]:
    """For the processes that start inside."""
    return mock.patch.dict(os.environ, variables)


def in_new_process(function: Callable[..., Result], *arguments: Any, **variables: str) -> Result:
    with (
        environment(**variables),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        return pool.submit(function, *arguments).result()


def logical_cpus(count: int) -> tf.distribute.MirroredStrategy:
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(
        cpu, [tf.config.LogicalDeviceConfiguration()] * count
    )
    return tf.distribute.MirroredStrategy([f"CPU:{i}" for i in range(count)])


def print_machine() -> None:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    processor = found[1] if found else platform.processor()
    print(
        f"{processor}, {os.cpu_count()} cores; TensorFlow {tf.__version__}, Keras "
        f"{keras.__version__}"
    )


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    def cell(x: Any) -> str:
        return (
            "–"
            if x is None
            else (f"{x:.0f}" if x >= 1000 else f"{x:.3g}")
            if isinstance(x, float)
            else str(x)
        )

    print(f"\n{title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(map(cell, row))} |", flush=True)
