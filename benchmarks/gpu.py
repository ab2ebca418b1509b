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
from typing import NamedTuple

import timing  # isort: skip  (first: it quiets TensorFlow)
import distributed
import keras
import numpy as np
import sparse
import tensorflow as tf
from contenders import CASES, LIBRARIES, tensorflow_step
from workloads import WORKLOADS

import tf_optim

# The tests compare with float64 references.
FOR_TESTS = {"NVIDIA_TF32_OVERRIDE": "0", "REPLICAS": "2"}
QUICK = "not full and not slow"
UPDATES = ["tests/_runtime", "tests/_update", "tests/algorithms", "tests/ops"]
REPLICAS = "tests/distribute/replicas/"


class Tests(NamedTuple):
    arguments: list[str]
    # It lets tests compare runs bit for bit. But then Keras does not compile a step whole, and
    # tables take other paths.
    deterministic: bool


TESTS = {
    "core tests": Tests(["-m", f"core and {QUICK} and not whole_step"], True),
    "tests of updates": Tests([*UPDATES, "-m", f"not core and {QUICK}"], True),
    "tests with Keras's defaults": Tests(["tests/_runtime/test_gpu_defaults.py", "-m", ""], False),
    "tests on two replicas": Tests(
        [REPLICAS + "mirrored.py", REPLICAS + "mixed.py", "-m", "not handover"], True
    ),
    "tests of NCCL": Tests([REPLICAS + "second_device.py", "-m", "", "-k", "our_strategy"], False),
}


def run_tests(tests: Tests, on_a_cpu: bool) -> tuple[bool, str]:
    """Returns whether they passed, and pytest's last line."""
    if len(timing.GPUS) == 1 and any(x.startswith(REPLICAS) for x in tests.arguments):
        return True, "skipped: it needs two GPUs"
    switches = {"TF_DETERMINISTIC_OPS": tests.deterministic, "AS_ON_A_GPU": on_a_cpu}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-n", "2", *tests.arguments],
        cwd=Path(__file__).parents[1],
        env=os.environ | FOR_TESTS | {name: "1" for name, is_on in switches.items() if is_on},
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
    parser.add_argument(
        "--cpu", action="store_true", help="without a GPU, force its paths on the CPU"
    )
    parser.add_argument("--only", default="", help="the rows whose names contain this")
    arguments = parser.parse_args()
    gpus = [
        tf.config.experimental.get_device_details(x).get("device_name", x.name) for x in timing.GPUS
    ]
    if not gpus and not arguments.cpu:
        parser.exit(1, "TensorFlow finds no GPU. Check the driver, or pass --cpu.\n")
    results = {
        name: run_tests(tests, not gpus) for name, tests in TESTS.items() if arguments.only in name
    }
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
