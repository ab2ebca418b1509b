"""Peak memory and time of loading 1 GB of Adam's state, beside Keras's Adam. Linux only."""

from __future__ import annotations

import argparse
import gc
import tempfile
from pathlib import Path
from typing import Any

import timing  # isort: skip  (first: it quiets TensorFlow)
import keras
import tensorflow as tf

import tf_optim

STATE_BYTES = 1 << 30
OPTIMIZERS = {"keras": keras.optimizers.Adam, "ours": tf_optim.Adam}
ROUTES = (
    "load_weights",
    "checkpoint",
    "load_weights, then build",
    "load_weights, the optimizer alone",
)


def new_model(contender: str, tensors: int, built: bool) -> keras.Model:
    width = STATE_BYTES // 8 // tensors // 1024
    layer = keras.Layer(name="tensors")
    for i in range(tensors):
        layer.add_weight(shape=(1024, width), initializer="ones", name=f"kernel_{i}")
    model = keras.Model(name="model")
    model.layer = layer
    model.built = layer.built = True
    model.compile(optimizer=OPTIMIZERS[contender]())
    if built:
        model.optimizer.build(model.trainable_variables)
    return model


def measure(action: str, contender: str, tensors: int, folder: Path) -> Any:
    """Megabytes above the resting level, which is that with the state in place; and seconds."""
    model = new_model(contender, tensors, built=action != ROUTES[2])
    checkpoint = tf.train.Checkpoint(weights=list(model.weights), optimizer=model.optimizer)
    if action == "save":
        model.save_weights(folder / "model.weights.h5")
        return checkpoint.write(str(folder / "checkpoint"))

    if action == ROUTES[3]:
        model.layer.load_own_variables = lambda store: None

    def load() -> None:
        if action == "checkpoint":
            checkpoint.read(str(folder / "checkpoint")).assert_consumed()
        else:
            model.load_weights(folder / "model.weights.h5")
        if action == ROUTES[2]:
            model.optimizer.build(model.trainable_variables)

    gc.collect()
    rest = timing.resident_bytes() + STATE_BYTES * (action == ROUTES[2])
    timing.forget_peak()
    seconds = timing.seconds(load)
    return (timing.resident_bytes(peak=True) - rest) / 2**20, seconds


def main(counts: list[int]) -> None:
    timing.print_machine()
    rows = []
    for tensors in counts:
        found = {}
        for contender in OPTIMIZERS:
            with tempfile.TemporaryDirectory() as folder:
                timing.in_new_process(measure, "save", contender, tensors, Path(folder))
                for route in (x for x in ROUTES if contender == "ours" or x != ROUTES[2]):
                    # Keras would skip it.
                    found[contender, route] = timing.in_new_process(
                        measure, route, contender, tensors, Path(folder)
                    )
        largest = STATE_BYTES / 2 / tensors / 2**20
        for route in ROUTES:
            (ours, seconds), (theirs, their_seconds) = (
                found["ours", route],
                found.get(("keras", route), (None, None)),
            )
            ratios = (ours / theirs, seconds / their_seconds) if theirs else (None, None)
            rows.append([largest, route, ours, ours / largest, theirs, *ratios])
    header = [
        "Largest tensor, MB",
        "Route",
        "Ours, MB",
        "÷ largest",
        "Keras, MB",
        "Peak ÷ Keras's",
        "Time ÷ Keras's",
    ]
    timing.print_table("Peak memory above rest", header, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tensors",
        type=int,
        nargs="+",
        default=[32, 8],
        help="how many the weights are split into",
    )
    main(parser.parse_args().tensors)
