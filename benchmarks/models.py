"""Times AdamW on whole models, beside Keras's: a `fit` step, and the first step with its tracing
and compiling.
"""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable
from typing import NamedTuple

import timing  # isort: skip  (first: it quiets TensorFlow)
import keras
import numpy as np
import tensorflow as tf
from contenders import CASES, LIBRARIES, tensorflow_step
from training import transformer
from workloads import WORKLOADS, Shapes, small_shapes


class Fit(NamedTuple):
    model: Callable[[], keras.Model]
    batch: int
    steps: int  # in each turn


def network(name: str) -> keras.Model:
    make = getattr(keras.applications, name)
    model: keras.Model = make(
        weights=None, input_shape=(64, 64, 3), classes=10, classifier_activation=None
    )
    return model


def two_layers() -> keras.Model:
    return keras.Sequential(
        [keras.Input((16,)), keras.layers.Dense(32, "relu"), keras.layers.Dense(10)]
    )


FITS = {
    "ResNet50, 32 images of 64×64": Fit(lambda: network("ResNet50"), 32, 5),
    "EfficientNetB0, 32 images of 64×64": Fit(lambda: network("EfficientNetB0"), 32, 6),
    "Transformer, 23 M weights, 1,024 tokens": Fit(lambda: transformer(4096, 64, 512, 6), 16, 5),
    "Transformer, 23 M weights, 64 tokens": Fit(lambda: transformer(4096, 16, 512, 6), 4, 12),
    "Two dense layers, 874 weights": Fit(two_layers, 32, 600),
}


def fit_step(name: str, jit_compile: bool) -> dict[str, float]:
    case, rng = FITS[name], np.random.default_rng(0)
    models = {key: case.model() for key in LIBRARIES}
    for key, model in models.items():
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(optimizer=LIBRARIES[key].AdamW(), loss=loss, jit_compile=jit_compile)
    inputs = (10 * rng.random((case.steps, case.batch, *model.input_shape[1:]))).astype(
        model.inputs[0].dtype
    )
    labels = rng.integers(10, size=(case.steps, case.batch, *model.output_shape[1:-1]))
    return timing.race_fits(
        models, lambda _: tf.data.Dataset.from_tensor_slices((inputs, labels)), 7
    )


def fit() -> None:
    rows = []
    for name in FITS:
        for jit_compile in (False,) if "images" in name else (False, True):
            # XLA's CPU convolutions are very slow.
            times = timing.in_new_process(fit_step, name, jit_compile)
            rows.append([name, jit_compile, times["ours"], times["keras"] / times["ours"]])
    timing.print_table(
        "A whole `fit` step.", ["Model", "`jit_compile`", "Ours, ms", "keras ÷ ours"], rows
    )


def shapes_of(name: str) -> Shapes:
    if name in WORKLOADS:
        return WORKLOADS[name]()
    return (
        small_shapes(int(name))
        if name.isdigit()
        else [tuple(v.shape) for v in network(name).trainable_variables]
    )


def first_step(name: str, library: str) -> float:
    return timing.seconds(tensorflow_step(LIBRARIES[library], CASES["AdamW"], shapes_of(name)))


def first() -> None:
    rows = []
    for name in (
        "transformer",
        "ResNet50",
        "EfficientNetB0",
        "MobileNetV2",
        "MobileNetV3Large",
        "DenseNet121",
        "300",
        "3000",
    ):
        keys = ["ours"] if name == "3000" else ["ours", "keras"]  # Keras would take many minutes
        turns = [
            [timing.in_new_process(first_step, name, key) for key in keys]
            for _ in range(1 if name.isdigit() else 3)
        ]
        ours, *theirs = map(statistics.median, zip(*turns, strict=True))
        rows.append(
            [
                f"{name} small" if name.isdigit() else name,
                ours,
                ours / theirs[0] if theirs else None,
            ]
        )
    timing.print_table(
        "AdamW's first step, in a new process.", ["Tensors", "Ours, s", "ours ÷ keras"], rows
    )


PARTS = {"fit": fit, "first": first}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    arguments = parser.parse_args()
    timing.print_machine()
    for part in arguments.parts:
        PARTS[part]()


if __name__ == "__main__":
    main()
