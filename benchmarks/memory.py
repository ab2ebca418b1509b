"""What each `state_dtype` saves of a process's peak memory, and what it costs in time.

Linux only. GPT-2 is included where keras-hub is installed.
"""

from __future__ import annotations

import argparse
import importlib.util
import math

import timing  # isort: skip  (first: it quiets TensorFlow)
import keras
import numpy as np
from contenders import CASES, LIBRARIES, tensorflow_step
from workloads import WORKLOADS

import tf_optim

TYPES = ("float32", "bfloat16", "int8")
ADAMW = CASES["AdamW"]
VOCABULARY = 50_257


def our_step(workload: str, state_dtype: str) -> timing.Step:
    case = ADAMW._replace(options={**ADAMW.options, "state_dtype": state_dtype})
    return tensorflow_step(LIBRARIES["ours"], case, WORKLOADS[workload]())


def variable_bytes(workload: str, state_dtype: str, dtype: str) -> int:
    """Of the weights and the optimizer's variables."""
    weights = [keras.Variable("zeros", shape, dtype) for shape in WORKLOADS[workload]()]
    optimizer = tf_optim.AdamW(state_dtype=state_dtype)
    optimizer.build(weights)
    return sum(x.numpy().nbytes for x in (*weights, *optimizer.variables))


def peak_bytes(workload: str, state_dtype: str) -> int:
    """While the optimizer builds, compiles and takes its steps."""
    step = our_step(workload, state_dtype)
    timing.release_free_memory()
    timing.forget_peak()
    for _ in range(5):
        step()
    return timing.resident_bytes(peak=True)


def step_times(workload: str) -> dict[str, float]:
    theirs = tensorflow_step(LIBRARIES["keras"], ADAMW, WORKLOADS[workload]())
    ours = {state_dtype: our_step(workload, state_dtype) for state_dtype in TYPES}
    return timing.race({"keras": theirs, **ours}, rounds=5, burst=1)


def updates(workload: str) -> None:
    count = sum(map(math.prod, WORKLOADS[workload]()))
    times = timing.in_new_process(step_times, workload)
    sizes = {x: timing.in_new_process(variable_bytes, workload, x, "float32") for x in TYPES}
    peaks = {x: timing.in_new_process(peak_bytes, workload, x) for x in TYPES}
    rows = []
    for state_dtype in TYPES:
        narrow = timing.in_new_process(variable_bytes, workload, state_dtype, "bfloat16")
        saved = sizes["float32"] - sizes[state_dtype]
        share = (peaks["float32"] - peaks[state_dtype]) / saved if saved else None
        memory = [sizes[state_dtype] / count, narrow / count, peaks[state_dtype] / 2**20, share]
        rows.append([state_dtype, *memory, times[state_dtype], times["keras"] / times[state_dtype]])
    header = [
        "State",
        "Bytes a float32 weight",
        "a bfloat16 weight",
        "Peak, MB",
        "Its fall ÷ the state's",
        "ms",
        "keras ÷ ours",
    ]
    timing.print_table(f"AdamW on {count / 1e6:.0f} M weights.", header, rows)


def peak_of_fit(library: str, options: dict[str, str]) -> int:
    """Returns the peak bytes of a process that trains a model of DistilGPT2's size."""
    import keras_hub  # noqa: PLC0415

    backbone = keras_hub.models.GPT2Backbone(
        VOCABULARY, num_layers=6, num_heads=12, hidden_dim=768, intermediate_dim=3072
    )
    model = keras_hub.models.GPT2CausalLM(backbone, preprocessor=None)
    model.compile(LIBRARIES[library].AdamW(5e-5, **options))
    ids = np.random.default_rng(0).integers(VOCABULARY, size=(40, 65))
    inputs = {"token_ids": ids[:, :-1], "padding_mask": np.ones((40, 64), bool)}
    timing.release_free_memory()
    timing.forget_peak()
    model.fit(inputs, ids[:, 1:], batch_size=4, verbose=0)
    return timing.resident_bytes(peak=True)


def gpt2(_: str) -> None:
    if not importlib.util.find_spec("keras_hub"):
        return
    cases = {"keras": ("keras", {}), **{x: ("ours", {"state_dtype": x}) for x in TYPES}}
    rows = []
    for name, case in cases.items():
        peaks = sorted(timing.in_new_process(peak_of_fit, *case) / 2**30 for _ in range(3))
        rows.append([name, *peaks])
    header = ["AdamW", "Least peak, GB", "Median", "Most"]
    timing.print_table("Ten `fit` steps of a GPT-2 with 82 M weights.", header, rows)


PARTS = {"updates": updates, "gpt2": gpt2}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--workload", choices=list(WORKLOADS), default="large")
    arguments = parser.parse_args()
    timing.print_machine()
    for part in arguments.parts:
        PARTS[part](arguments.workload)


if __name__ == "__main__":
    main()
