"""Counts the launches and the temporary memory of whole `fit` steps, compiled for an H100.

Nothing runs, so it needs no GPU and gives no times. Run it with
`tox exec -e h100 -- python benchmarks/launches.py`.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import timing  # isort: skip  (first: it quiets TensorFlow)
import keras
import numpy as np
from training import transformer

import tf_optim

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
import audit
import h100

BATCH = 32
TABLE_ROWS = (1_000_000, 200_000, 50_000, 1000)


def cnn() -> keras.Model:
    """Returns a small VGG. Its convolutions are products of patches, since cuDNN needs a device."""
    images = keras.Input((32, 32, 3))
    x = images
    for width in (64, 64, 128, 128, 256, 256):
        pixels = x.shape[1]
        padded = keras.layers.ZeroPadding2D()(x)
        shifted = [padded[:, i : i + pixels, j : j + pixels] for i in range(3) for j in range(3)]
        pooled = width == x.shape[-1]
        x = keras.layers.Dense(width, use_bias=False)(keras.layers.Concatenate()(shifted))
        x = keras.layers.ReLU()(keras.layers.BatchNormalization()(x))
        if pooled:
            x = keras.layers.AveragePooling2D(2)(x)
    return keras.Model(images, keras.layers.Dense(10)(keras.layers.GlobalAveragePooling2D()(x)))


def recommender() -> keras.Model:
    ids = keras.Input((len(TABLE_ROWS),), dtype="int32")
    rows = [
        keras.layers.Embedding(count, 64)(column)
        for count, column in zip(TABLE_ROWS, keras.ops.unstack(ids, axis=1), strict=True)
    ]
    hidden = keras.layers.Dense(256, "relu")(keras.layers.Concatenate()(rows))
    return keras.Model(ids, keras.layers.Dense(2)(hidden))


class Workload(NamedTuple):
    model: Callable[[], keras.Model]
    batch: int
    options: list[dict[str, Any]]


DENSE: list[dict[str, Any]] = [{}, {"global_clipnorm": 1.0, "use_ema": True}]
WORKLOADS = {
    "transformer": Workload(
        lambda: transformer(4096, 64, 256, 4), BATCH, [*DENSE, {"state_dtype": "int8"}]
    ),
    "CNN": Workload(cnn, BATCH, DENSE),
    "recommender": Workload(recommender, 4096, [{}, {"lazy": True}, {"catch_up": True}]),
}
ONLY_OURS = {"state_dtype", "lazy", "catch_up"}


def counts(workload: Workload, optimizer: keras.Optimizer) -> list[Any]:
    with audit.as_on_a_gpu():
        model = workload.model()
        model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        x = np.zeros((workload.batch, *model.input_shape[1:]), model.inputs[0].dtype)
        y = np.zeros((workload.batch, *model.output_shape[1:-1]), "int32")
        step = h100.fit_step(model, x, y)
    return [step.kernels, step.copies, step.loops, step.temporary_bytes / 1e6]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    rows = []
    for name in parser.parse_args().models:
        for options in WORKLOADS[name].options:
            libraries = {"Keras": keras.optimizers, "ours": tf_optim}
            if options.keys() & ONLY_OURS:
                del libraries["Keras"]
            for library, module in libraries.items():
                found = counts(WORKLOADS[name], module.AdamW(**options))
                rows.append([name, ", ".join(options), library, *found])
    header = ["Model", "Options", "AdamW", "Kernels", "Copies", "Loops", "Temporaries, MB"]
    timing.print_table("A `fit` step, compiled for an H100 and not run.", header, rows)


if __name__ == "__main__":
    main()
