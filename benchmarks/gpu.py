"""Runs the core tests and the main benchmarks on this machine's GPUs, and prints one table to paste
into a report.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

import timing  # isort: skip  (first: it quiets TensorFlow)
import distributed
import keras
import numpy as np
import sparse
import tensorflow as tf
from contenders import CASES, LIBRARIES, tensorflow_step
from workloads import WORKLOADS

import tf_optim

# The tests compare with float64 references, and resumed runs with unbroken ones to the bit.
FOR_TESTS = {"NVIDIA_TF32_OVERRIDE": "0", "TF_DETERMINISTIC_OPS": "1", "REPLICAS": "2"}
TESTS = {
    "core tests": ["-m", "core and not full and not slow", "-n", "2"],
    "tests on two replicas": [
        "tests/distribute/replicas/mirrored.py",
        "tests/distribute/replicas/mixed.py",
        "-m",
        "not handover",
    ],
}


def run_tests(arguments: list[str]) -> tuple[bool, str]:
    """Whether they passed, and pytest's last line."""
    command, root = [sys.executable, "-m", "pytest", "-q", *arguments], Path(__file__).parents[1]
    done = subprocess.run(
        command,
        cwd=root,
        env=os.environ | FOR_TESTS,
        stdout=subprocess.PIPE,
        text=True,
        check=False,
    )
    print(done.stdout, file=sys.stderr)
    return not done.returncode, done.stdout.splitlines()[-1]


def dense(workload: str, name: str) -> dict[str, float]:
    """Inside XLA, as Keras runs a step on one GPU."""
    shapes = WORKLOADS[workload]()
    return timing.race(
        {key: tensorflow_step(x, CASES[name], shapes, "xla") for key, x in LIBRARIES.items()}
    )


def table(mode: str) -> dict[str, float]:
    if mode == "deterministic":
        keras.utils.set_random_seed(0)
        tf.config.experimental.enable_op_determinism()
    ours = tf_optim.AdamW(lazy=mode == "lazy", catch_up=mode != "lazy", **sparse.SETTINGS)
    optimizers = {"ours": ours, "keras": keras.optimizers.AdamW(**sparse.SETTINGS)}
    if mode == "deterministic":
        del optimizers["keras"]  # its scatters may refuse to run, or take minutes
    models = {
        key: sparse.table_model(sparse.ROWS, x, jit_compile=True) for key, x in optimizers.items()
    }
    return timing.race_fits(models, lambda _: sparse.batches(sparse.ROWS, 10))


def replicas(state: str) -> dict[str, float]:
    strategy = tf_optim.distribute.MirroredStrategy()
    x = np.random.default_rng(0).standard_normal(
        (12, 16 * strategy.num_replicas_in_sync, 1024), np.float32
    )
    with strategy.scope():
        optimizers = {
            "ours": tf_optim.AdamW(shard_state=state == "sharded"),
            "keras": keras.optimizers.AdamW(),
        }
        models = {key: distributed.dense_model(each) for key, each in optimizers.items()}
    return timing.race_fits(models, lambda _: tf.data.Dataset.from_tensor_slices((x, x)))


def benchmarks() -> Iterator[tuple[str, ...]]:
    yield from (
        ("dense", workload, name)
        for workload in ("transformer", "resnet50", "small")
        for name in CASES
    )
    yield from (("table", mode) for mode in ("lazy", "catch_up", "deterministic"))
    yield from (("replicas", state) for state in ("mirrored", "sharded"))


def measure(case: tuple[str, ...]) -> tuple[bool, str]:
    try:
        times = timing.in_new_process(
            {"dense": dense, "table": table, "replicas": replicas}[case[0]], *case[1:]
        )
    except Exception:  # the report should have the other rows
        traceback.print_exc()
        return False, "failed"
    ratio = f"; Keras ÷ ours {times['keras'] / times['ours']:.2f}" if "keras" in times else ""
    return True, f"{times['ours']:.3g} ms{ratio}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="run even if there is no GPU")
    parser.add_argument("--only", default="", help="the rows whose names contain this")
    arguments = parser.parse_args()
    gpus = [
        tf.config.experimental.get_device_details(x).get("device_name", x.name) for x in timing.GPUS
    ]
    if not gpus and not arguments.cpu:
        parser.exit(1, "TensorFlow finds no GPU. Check the driver, or pass --cpu.\n")
    results = {name: run_tests(each) for name, each in TESTS.items() if arguments.only in name}
    results.update(
        {
            name: measure(each)
            for each in benchmarks()
            if arguments.only in (name := ": ".join(each))
        }
    )
    timing.print_machine()
    title = f"tf_optim {tf_optim.__version__} on {', '.join(gpus) or 'no GPU'}."
    timing.print_table(
        title, ["Run", "Result"], [[name, text] for name, (_, text) in results.items()]
    )
    parser.exit(not all(passed for passed, _ in results.values()))


if __name__ == "__main__":
    main()
