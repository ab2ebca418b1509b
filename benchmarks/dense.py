"""Times dense optimizer steps beside Keras, torch, optax and the memory limit, in one run.

With no arguments it runs everything. The parts are: steps, eager, compiled, muon, settings, memory.
"""

from __future__ import annotations

import argparse
import gc
import json
import math
import sys
from unittest import mock

import timing  # isort: skip  (first: it quiets TensorFlow)
import contenders
from contenders import CASES, LIBRARIES, tensorflow_step
from workloads import WORKLOADS

ADAMW, MUON = CASES["AdamW"], contenders.Case("Muon", {"weight_decay": contenders.DECAY}, 2, 1)
SETTINGS: tuple[dict[str, str], ...] = (
    {},
    {"TF_NUM_INTEROP_THREADS": "1"},
    {"TF_NUM_INTRAOP_THREADS": "1"},
    {"TF_NUM_INTEROP_THREADS": "1", "TF_NUM_INTRAOP_THREADS": "1"},
    {"XLA_FLAGS": "--xla_backend_extra_options=xla_cpu_use_multi_output_fusion"},
)
CONTENDERS = ("ours", "keras", "keras, XLA", "torch", "optax", "limit")


def time_case(workload: str, name: str) -> dict[str, float]:
    shapes, case = WORKLOADS[workload](), CASES[name]
    makers = {
        "keras": lambda: tensorflow_step(LIBRARIES["keras"], case, shapes),
        "keras, XLA": lambda: tensorflow_step(LIBRARIES["keras"], case, shapes, "xla"),
        "torch": lambda: contenders.torch_step(case, shapes),
        "optax": lambda: contenders.optax_step(case, shapes),
        "least": lambda: contenders.least_step(shapes) if workload == "small" else None,
        "limit": lambda: contenders.bandwidth_step(sum(map(math.prod, shapes))),
    }
    ours, large, times = tensorflow_step(LIBRARIES["ours"], case, shapes), workload == "large", {}

    def heat(keys: list[str]) -> dict[str, float]:
        rivals = {key: step for key in keys if (step := makers[key]())}
        return (
            timing.race({"ours": ours, **rivals}, *((3, 1) if large else (15, 3))) if rivals else {}
        )

    # The large workload does not fit in memory six times, so there each contender races ours alone.
    for result in filter(None, map(heat, [[key] for key in makers] if large else [list(makers)])):
        times.setdefault("ours", result["ours"])
        times.update(
            {key: result[key] * times["ours"] / result["ours"] for key in result if key != "ours"}
        )
        gc.collect()
    return {**times, "limit": contenders.memory_limit(case, times["limit"])}


def steps(arguments: argparse.Namespace) -> None:
    rows, chart = [], {}
    for workload in arguments.workloads:
        for name in arguments.cases:
            times = timing.in_new_process(time_case, workload, name)
            ratios = [
                times[key] / times["ours"] if key in times else None
                for key in (*CONTENDERS[1:], "least")
            ]
            rows.append([workload, name, times["ours"], *ratios])
            print(f"{workload}, {name}: {json.dumps(times)}", file=sys.stderr)
            chart[workload, name] = times
    header = [
        "Tensors",
        "Rule",
        "Ours, ms",
        *(f"{key} ÷ ours" for key in (*CONTENDERS[1:], "`w += g`")),
    ]
    timing.print_table("A step in a `tf.function`. Above 1, ours is faster.", header, rows)
    if arguments.chart:
        draw(
            {workload: times for (workload, name), times in chart.items() if name == "AdamW"},
            arguments.chart,
        )


def draw(results: dict[str, dict[str, float]], path: str) -> None:
    from matplotlib.figure import Figure  # noqa: PLC0415

    labels = dict(
        zip(
            CONTENDERS,
            ("tf_optim", "Keras", "Keras, XLA", "torch, fused", "optax", "memory limit"),
            strict=True,
        )
    )
    figure = Figure(figsize=(2.4 * len(results) + 1, 2.6), layout="constrained")
    for axes, (workload, times) in zip(
        figure.subplots(1, len(results), sharey=True, squeeze=False)[0],
        results.items(),
        strict=True,
    ):
        keys = [key for key in CONTENDERS if key in times][::-1]
        bars = axes.barh(
            [labels[k] for k in keys],
            [times[k] for k in keys],
            color=["C0" if k == "ours" else "0.7" for k in keys],
        )
        axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
        axes.margins(x=0.25)
        axes.set(title=workload, xlabel="AdamW step, ms")
    figure.savefig(path, dpi=110)


def against_keras(title: str, mode: str, *workloads: str) -> None:
    rows = []
    for workload in workloads:
        shapes = WORKLOADS[workload]()
        times = timing.race(
            {key: tensorflow_step(x, ADAMW, shapes, mode) for key, x in LIBRARIES.items()}, 4
        )
        rows.append([workload, times["ours"], times["keras"] / times["ours"]])
    timing.print_table(title, ["Tensors", "Ours, ms", "keras ÷ ours"], rows)


def time_muon() -> dict[str, float]:
    shapes = [shape for shape in WORKLOADS["transformer"]()[1:13] if len(shape) == 2]
    steps = {key: tensorflow_step(library, MUON, shapes) for key, library in LIBRARIES.items()}
    steps["keras, XLA"] = tensorflow_step(LIBRARIES["keras"], MUON, shapes, "xla")
    theirs = contenders.torch_step(MUON, shapes)
    return timing.race({**steps, **({"torch": theirs} if theirs else {})}, 5, 1)


def muon(_: argparse.Namespace) -> None:
    times = timing.in_new_process(time_muon)
    rows = [[key, time, time / times["ours"]] for key, time in times.items()]
    timing.print_table(
        "Muon's step on the six matrices of one transformer block.", ["", "ms", "÷ ours"], rows
    )


def time_tiles() -> dict[str, float]:
    shapes = WORKLOADS["transformer"]()
    steps = {"ours": tensorflow_step(LIBRARIES["ours"], ADAMW, shapes)}
    for key, limit in (("no tiles", 0), ("all tiled", math.inf)):
        with mock.patch("tf_optim._runtime.tiles.largest_tiled", return_value=limit):
            steps[key] = tensorflow_step(LIBRARIES["ours"], ADAMW, shapes)
            steps[key]()
    return timing.race(
        {**steps, "limit": contenders.bandwidth_step(sum(map(math.prod, shapes)))}, 15
    )


def settings(_: argparse.Namespace) -> None:
    rows = []
    for environment in SETTINGS:
        times = timing.in_new_process(time_tiles, **environment)
        times["limit"] = contenders.memory_limit(ADAMW, times["limit"])
        label = " ".join(f"{name}={value}" for name, value in environment.items()) or "none"
        rows.append(
            [
                label,
                times["ours"],
                *(times[key] / times["ours"] for key in ("no tiles", "all tiled", "limit")),
            ]
        )
    header = ["Setting", "Ours, ms", "no tiles ÷ ours", "all tiled ÷ ours", "limit ÷ ours"]
    timing.print_table("AdamW on the transformer, under TensorFlow's settings.", header, rows)


def extra_memory(workload: str, name: str) -> float:
    shapes = WORKLOADS[workload]()
    step = tensorflow_step(LIBRARIES["ours"], CASES[name], shapes)
    step()
    timing.release_free_memory()
    timing.forget_peak()
    before = timing.resident_bytes()
    for _ in range(3):
        step()
    return (timing.resident_bytes(peak=True) - before) / (4 * max(map(math.prod, shapes)))


def memory(arguments: argparse.Namespace) -> None:
    rows = [
        [name, timing.in_new_process(extra_memory, "transformer", name)] for name in arguments.cases
    ]
    timing.print_table(
        "Peak memory during a step on the transformer.", ["Rule", "Extra, in largest tensors"], rows
    )


PARTS = {
    "steps": steps,
    "eager": lambda _: against_keras("An eager AdamW `apply`.", "eager", "transformer", "small"),
    "compiled": lambda _: against_keras(
        "AdamW inside the caller's own XLA function.", "xla", "transformer"
    ),
    "muon": muon,
    "settings": settings,
    "memory": memory,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--chart", help="draw AdamW's steps into this image")
    arguments = parser.parse_args()
    timing.print_machine()
    for part in arguments.parts:
        PARTS[part](arguments)


if __name__ == "__main__":
    main()
