"""Trains a character transformer with Keras's tuned AdamW, then with Muon in fewer steps, and plots
both curves.

The settings are those that benchmarks/convergence.py found.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from typing import Any

import keras
import real_data
import tensorflow as tf

import tf_optim

VOCABULARY, CONTEXT, BATCH = 128, 32, 48
ADAMW_STEPS, MUON_STEPS, EVALUATIONS = 400, 220, 10


def transformer(vocabulary: int, length: int, width: int, blocks: int) -> keras.Model:
    """Pre-norm and causal."""
    ids = keras.Input((length,), dtype="int32")
    positions = keras.ops.cumsum(keras.ops.ones_like(ids), axis=1) - 1
    x = keras.layers.Embedding(vocabulary, width, name="tokens")(ids)
    x = x + keras.layers.Embedding(length, width, name="positions")(positions)
    for _ in range(blocks):
        normed = keras.layers.LayerNormalization()(x)
        x = x + keras.layers.MultiHeadAttention(4, width // 4)(normed, normed, use_causal_mask=True)
        hidden = keras.layers.Dense(4 * width, "relu")(keras.layers.LayerNormalization()(x))
        x = x + keras.layers.Dense(width)(hidden)
    return keras.Model(
        ids, keras.layers.Dense(vocabulary, name="head")(keras.layers.LayerNormalization()(x))
    )


def adamw(_: keras.Model) -> keras.Optimizer:
    rate = tf_optim.schedules.WarmupStableDecay(
        0.006, ADAMW_STEPS, warmup_steps=40, decay_steps=108
    )
    optimizer = keras.optimizers.AdamW(
        rate, weight_decay=0.3, beta_1=0.7, beta_2=0.95, global_clipnorm=1.0
    )
    optimizer.exclude_from_weight_decay(var_names=["bias", "gamma", "beta"])
    return optimizer


def muon(model: keras.Model) -> keras.Optimizer:
    return tf_optim.create_optimizer(
        model,
        "muon",
        lr=tf_optim.schedules.WarmupStableDecay(0.024, MUON_STEPS, warmup_steps=11, decay_steps=63),
        weight_decay=0.1,
        momentum=0.7,
        nesterov=True,
        global_clipnorm=1.0,
        groups=[
            {"params": ["tokens", "positions"], "lr_scale": 3.0},
            {"params": "head", "lr_scale": 0.3},
        ],
    )


class Curve(keras.callbacks.Callback):
    """The validation loss after each epoch, by steps and by seconds.

    The first step compiles, and is not timed.
    """

    def __init__(self) -> None:
        super().__init__()
        self.times: list[float] = []
        self.points: list[tuple[int, float, float]] = []

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.start = time.perf_counter()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.times.append(time.perf_counter() - self.start)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.points.append((len(self.times), sum(self.times[1:]), logs["val_loss"]))


def train(create: Callable[[keras.Model], keras.Optimizer], steps: int, seed: int) -> Curve:
    keras.utils.set_random_seed(seed)
    model, curve = transformer(VOCABULARY, CONTEXT, width=64, blocks=2), Curve()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer=create(model), loss=loss, jit_compile=True)
    text, held_out = real_data.characters()
    batches = tf.data.Dataset.from_tensor_slices(
        real_data.windows(text, steps * BATCH, CONTEXT, seed)
    ).batch(BATCH)
    model.fit(
        batches,
        epochs=EVALUATIONS,
        steps_per_epoch=steps // EVALUATIONS,
        validation_data=real_data.windows(held_out, 1000, CONTEXT, 0),
        validation_batch_size=500,
        callbacks=[curve],
        shuffle=False,
        verbose=0,
    )
    return curve


def main() -> None:
    from matplotlib.figure import Figure  # noqa: PLC0415  (the benchmarks import the model without it)

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", default="language_model.png", help="the image to draw")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    by_steps, by_seconds = figure.subplots(1, 2, sharey=True)
    for name, create, length in (("Keras's AdamW", adamw, ADAMW_STEPS), ("Muon", muon, MUON_STEPS)):
        steps, seconds, losses = zip(*train(create, length, arguments.seed).points, strict=True)
        print(
            f"{name}: validation loss {losses[-1]:.3f} after {steps[-1]} steps and "
            f"{seconds[-1]:.1f} s"
        )
        by_steps.plot(steps, losses, marker=".", label=name)
        by_seconds.plot(seconds, losses, marker=".")
    by_steps.set(xlabel="steps", ylabel="validation loss")
    by_seconds.set(xlabel="seconds")
    by_steps.legend()
    figure.savefig(arguments.plot, dpi=110)
    print(f"The curves are in {arguments.plot}.")


if __name__ == "__main__":
    main()
