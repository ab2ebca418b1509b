"""Trains a LeNet-style net with tf_optim.AdamW, then saves, reloads and exports it."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import keras
import numpy as np
import real_data
import tensorflow as tf

import tf_optim


def lenet(shape: tuple[int, ...], classes: int) -> keras.Model:
    return keras.Sequential(
        [
            keras.Input(shape),
            keras.layers.Conv2D(16, 5, padding="same", activation="relu", name="conv1"),
            keras.layers.MaxPool2D(),
            keras.layers.Conv2D(32, 5, padding="same", activation="relu", name="conv2"),
            keras.layers.MaxPool2D(),
            keras.layers.Flatten(),
            keras.layers.Dense(120, activation="relu", name="hidden"),
            keras.layers.Dense(classes, name="head"),
        ]
    )


def compile_classifier(model: keras.Model, optimizer: keras.Optimizer) -> None:
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer=optimizer, loss=loss, metrics=["accuracy"])


def save_and_export(model: keras.Model, x: np.ndarray, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    model.save(folder / "model.keras")
    reloaded = keras.saving.load_model(folder / "model.keras")
    print(f"Reloaded with its optimizer at step {int(reloaded.optimizer.iterations)}.")
    reloaded.export(str(folder / "saved_model"), verbose=False)
    served = tf.saved_model.load(str(folder / "saved_model"))
    np.testing.assert_allclose(served.serve(x), model(x), atol=1e-4)
    print("The exported model's predictions match.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--fashion-mnist",
        nargs="?",
        const="",
        metavar="FOLDER",
        help="use Fashion-MNIST, from a folder of IDX files or downloaded",
    )
    parser.add_argument(
        "--epochs", type=int, help="default: 20 for the digits, 3 for Fashion-MNIST"
    )
    parser.add_argument(
        "--output", type=Path, help="keep the saved and the exported model in this folder"
    )
    arguments = parser.parse_args()
    fashion = arguments.fashion_mnist is not None
    (x, y), held_out = (
        real_data.fashion_mnist(arguments.fashion_mnist) if fashion else real_data.digits()
    )
    epochs = arguments.epochs or (3 if fashion else 20)

    keras.utils.set_random_seed(0)
    model = lenet(x.shape[1:], 10)
    rate = keras.optimizers.schedules.CosineDecay(3e-3, epochs * len(x) // 32)
    compile_classifier(model, tf_optim.AdamW(rate, weight_decay=0.05))
    model.fit(x, y, batch_size=32, epochs=epochs, verbose=1 if fashion else 2)
    print(f"Held-out accuracy: {model.evaluate(*held_out, verbose=0)[1]:.2%}")
    with tempfile.TemporaryDirectory() as scratch:
        save_and_export(model, held_out[0][:256], arguments.output or Path(scratch))


if __name__ == "__main__":
    main()
