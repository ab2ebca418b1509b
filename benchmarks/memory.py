"""What each `state_dtype` saves of a process's peak memory, and what it costs in time.

Linux only.
"""

from __future__ import annotations

import argparse
import math

import timing  # isort: skip  (first: it quiets TensorFlow)
import keras
from contenders import CASES, LIBRARIES, tensorflow_step
from workloads import WORKLOADS

import tf_optim

TYPES = ("float32", "bfloat16", "int8")
ADAMW = CASES["AdamW"]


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
    return timing.race(
        {"keras": theirs, **{each: our_step(workload, each) for each in TYPES}}, 5, 1
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=list(WORKLOADS), default="large")
    workload = parser.parse_args().workload
    timing.print_machine()
    count, times, rows = (
        sum(map(math.prod, WORKLOADS[workload]())),
        timing.in_new_process(step_times, workload),
        [],
    )
    for each in TYPES:
        wide, narrow = (
            timing.in_new_process(variable_bytes, workload, each, x)
            for x in ("float32", "bfloat16")
        )
        peak = timing.in_new_process(peak_bytes, workload, each)
        if each == "float32":
            first_wide, first_peak = wide, peak
        share = (first_peak - peak) / (first_wide - wide) if rows else None
        rows.append(
            [
                each,
                wide / count,
                narrow / count,
                peak / 2**20,
                share,
                times[each],
                times["keras"] / times[each],
            ]
        )
    header = [
        "State",
        "Bytes a float32 weight",
        "a bfloat16 weight",
        "Peak, MB",
        "Its fall ÷ the state's",
        "ms",
    ]
    timing.print_table(f"AdamW on {count / 1e6:.0f} M weights.", [*header, "keras ÷ ours"], rows)


if __name__ == "__main__":
    main()
