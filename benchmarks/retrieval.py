"""Times the model of examples/tfrs_retrieval.py with Keras 2's optimizers and with `keras2`'s.

They take turns, an epoch at a time. The first epoch includes tracing and compiling.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import timing  # isort: skip  (first: it quiets TensorFlow)

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import tfrs_retrieval as example  # isort: skip  (before `tf.keras` is first used)
import tf_keras

from tf_optim import keras2


def contenders(algorithm: str) -> dict[str, Any]:
    """Returns Keras 2's two classes, and then ours."""
    rate = {"Adam": 0.005, "Adagrad": 0.1}[algorithm]
    options = {"catch_up": True} if algorithm == "Adam" else {}
    return {
        "Keras 2": getattr(tf_keras.optimizers, algorithm)(rate),
        "Keras 2, legacy": getattr(tf_keras.optimizers.legacy, algorithm)(rate),
        "ours": getattr(keras2, algorithm)(rate, **options),
    }


def race(optimizers: Mapping[str, Any], rows: int, batch: int, epochs: int) -> list[list[Any]]:
    data = example.MovieLens(batch)
    steps = len(list(data.training))
    models = {name: example.compiled(x, rows, data) for name, x in optimizers.items()}
    seconds: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(epochs):
        for name, model in models.items():
            seconds[name].append(
                timing.seconds(functools.partial(model.fit, data.training, verbose=0))
            )

    def step_ms(name: str) -> float:
        return 1000 * statistics.median(seconds[name][1:]) / steps

    return [
        [
            name,
            f"{example.recall(model, data):.2%}",
            step_ms(name),
            step_ms(name) / step_ms("ours"),
            sum(seconds[name]),
            sum(seconds[name]) / sum(seconds["ours"]),
        ]
        for name, model in models.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithms", nargs="+", default=["Adam", "Adagrad"])
    parser.add_argument("--rows", type=int, default=2**20)
    parser.add_argument("--batch", type=int, default=example.BATCH)
    parser.add_argument("--epochs", type=int, default=3)
    arguments = parser.parse_args()
    timing.print_machine()
    header = ["Class", "Top-100 recall", "Step, ms", "÷ ours", "All epochs, s", "÷ ours"]
    for algorithm in arguments.algorithms:
        table = race(contenders(algorithm), arguments.rows, arguments.batch, arguments.epochs)
        timing.print_table(algorithm, header, table)


if __name__ == "__main__":
    main()
