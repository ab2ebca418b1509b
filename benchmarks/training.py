"""The tasks and optimizers of the convergence benchmark, and one run of an optimizer on a task."""

from __future__ import annotations

import functools
import math
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import timing  # isort: skip  (first: it quiets TensorFlow)
import keras
import numpy as np
import tensorflow as tf

import tf_optim

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import real_data
from language_model import ADAMW_STEPS, BATCH, CONTEXT, VOCABULARY, transformer
from real_data import Split
from train_cnn import compile_classifier, lenet

Settings = Mapping[str, Any]
BASELINE = "Keras's AdamW"
EXAMPLES_AT_ONCE = 500  # in validation


class Task(NamedTuple):
    model: Callable[[], keras.Model]
    examples: Callable[[int, int], Split]  # so many, drawn with that seed
    validation: Split
    batch: int
    steps: int  # of the baseline
    jit_compile: bool  # whether XLA is worth trying; its CPU convolutions are very slow


def language(width: int, blocks: int) -> Task:
    train, held_out = real_data.characters()
    return Task(
        lambda: transformer(VOCABULARY, CONTEXT, width, blocks),
        lambda count, seed: real_data.windows(train, count, CONTEXT, seed),
        real_data.windows(held_out, 1000, CONTEXT, 0),
        BATCH,
        ADAMW_STEPS,
        jit_compile=True,
    )


def images() -> Task:
    (x, y), _ = real_data.fashion_mnist(os.environ.get("FASHION_MNIST"))
    kept = len(x) - 5000

    def examples(count: int, seed: int) -> Split:
        picks = np.random.default_rng(seed).integers(kept, size=count)
        return x[picks], y[picks]

    return Task(
        lambda: lenet((28, 28, 1), 10), examples, (x[kept:], y[kept:]), 64, 300, jit_compile=False
    )


TASKS: dict[str, Callable[[], Task]] = {
    "language": lambda: language(64, 2),
    "larger language": lambda: language(128, 3),
    "images": images,
}


def create_optimizer(
    model: keras.Model, name: str, settings: Settings, steps: int
) -> keras.Optimizer:
    """`warmup` is a share of all steps, and `cooldown` of the rest."""
    options = {"global_clipnorm": 1.0, **settings}
    peak, warmup = options.pop("lr"), round(options.pop("warmup") * steps)
    cooldown = round(options.pop("cooldown", 0) * (steps - warmup))
    rate = tf_optim.schedules.WarmupStableDecay(
        peak, steps, warmup, cooldown or 1, 0.0 if cooldown else peak
    )
    if name == BASELINE:
        optimizer = keras.optimizers.AdamW(rate, **options)
        optimizer.exclude_from_weight_decay(var_names=["bias", "gamma", "beta"])
        return optimizer
    scales = {"embedding_lr_scale": ["tokens/*", "positions/*"], "head_lr_scale": "head/*"}
    groups = [
        {"params": params, "lr_scale": options.pop(key)}
        for key, params in scales.items()
        if key in options
    ]
    return tf_optim.create_optimizer(model, name, rate, groups=groups, **options)


@functools.cache
def _compiled(title: str) -> tuple[Task, keras.Model, Callable[..., Any], Callable[..., Any]]:
    """A task, its model, and the model's loss and gradients.

    All runs of a process share them, to compile only once.
    """
    task = TASKS[title]()
    model, compile_ = task.model(), tf.function(jit_compile=task.jit_compile, autograph=False)

    def loss(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x)))

    def gradients(x: tf.Tensor, y: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            value = loss(x, y)
        return [tf.convert_to_tensor(g) for g in tape.gradient(value, model.trainable_variables)]

    return task, model, compile_(loss), compile_(gradients)


def _batches(data: Split, size: int) -> Split:
    x, y = (each.reshape(-1, size, *each.shape[1:]) for each in data)
    return x, y


def final_loss(title: str, name: str, settings: Settings, share: float, seed: int) -> float:
    """The validation loss after a complete schedule of that share of the baseline's steps."""
    task, model, loss, gradients = _compiled(title)
    keras.utils.set_random_seed(seed)
    model.set_weights(task.model().get_weights())
    steps, variables = round(share * task.steps), model.trainable_variables
    optimizer = create_optimizer(model, name, settings, steps)
    optimizer.build(variables)
    update = tf.function(lambda grads: optimizer.apply(grads, variables), autograph=False)
    for batch in zip(*_batches(task.examples(steps * task.batch, seed), task.batch), strict=True):
        update(gradients(*batch))
    optimizer.finalize_variable_values(variables)
    mean = float(
        np.mean(
            [
                loss(*batch)
                for batch in zip(*_batches(task.validation, EXAMPLES_AT_ONCE), strict=True)
            ]
        )
    )
    return mean if math.isfinite(mean) else math.inf


def step_times(title: str, optimizers: Mapping[str, Settings]) -> dict[bool, dict[str, float]]:
    """Milliseconds of each optimizer's `fit` step, for each value of `jit_compile`."""
    task, models = TASKS[title](), {}
    for jit_compile in {False, task.jit_compile}:
        for name, settings in optimizers.items():
            model = models[jit_compile, name] = task.model()
            compile_classifier(model, create_optimizer(model, name, settings, task.steps))
            model.jit_compile = jit_compile
    period = math.lcm(
        10, *(settings.get("precondition_frequency", 1) for settings in optimizers.values())
    )
    data = tf.data.Dataset.from_tensor_slices(
        _batches(task.examples((period + 2) * task.batch, 0), task.batch)
    )
    times = timing.race_fits(models, lambda _: data, 9, period)
    return {
        jit_compile: {name: times[jit_compile, name] for name in optimizers}
        for jit_compile, _ in times
    }
