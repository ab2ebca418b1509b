"""Times what the hooks in `fit` cost: in a step, and at the end of an epoch."""

from __future__ import annotations

import statistics

import timing  # isort: skip  (first: it quiets TensorFlow)
import keras
import numpy as np
import sparse
import tensorflow as tf

import tf_optim

RNG = np.random.default_rng(0)


class Unhooked(keras.Model):
    """Runs Keras's own methods, which the hooks wrap."""

    fit = keras.Model.fit.__wrapped__
    make_train_function = keras.Model.make_train_function.__wrapped__


def dense_model(kind: type[keras.Model], accumulation: int | None) -> keras.Model:
    inputs = x = keras.Input((64,))
    for _ in range(3):
        x = keras.layers.Dense(64, "tanh")(x)
    model = kind(inputs, x)
    model.compile(tf_optim.AdamW(gradient_accumulation_steps=accumulation), "mse")
    return model


def two_output_model(kind: type[keras.Model], accumulation: int | None) -> keras.Model:
    """One output counts tokens and the other examples, so an accumulation keeps them apart."""
    ids = keras.Input((32,), dtype="int32")
    x = keras.layers.Embedding(1000, 256, mask_zero=True)(ids)
    for _ in range(3):
        x = keras.layers.Dense(256, "tanh")(x)
    model = kind(
        ids,
        (keras.layers.Dense(1)(x), keras.layers.Dense(1)(keras.layers.GlobalAveragePooling1D()(x))),
    )
    model.compile(tf_optim.AdamW(gradient_accumulation_steps=accumulation), ["mse", "mse"])
    return model


def time_steps() -> None:
    x = RNG.standard_normal((200, 32, 64), np.float32)
    dense = tf.data.Dataset.from_tensor_slices((x, x))
    ids = RNG.integers(1000, size=(24, 32, 32), dtype="int32")
    tokens = tf.data.Dataset.from_tensor_slices(
        (ids, (np.ones((24, 32, 32, 1), "f"), np.ones((24, 32, 1), "f")))
    )
    rows = []
    for name, make, accumulation, data in (
        ("3 layers of width 64", dense_model, None, dense),
        ("The same, with accumulation", dense_model, 4, dense),
        ("Two outputs with different counts, with accumulation", two_output_model, 4, tokens),
    ):
        # Two equal models can differ by several percent, so each side has three.
        models = {
            f"{kind.__name__} {i}": make(kind, accumulation)
            for i in range(3)
            for kind in (keras.Model, Unhooked)
        }
        times = list(
            timing.race_fits(
                models, lambda _, data=data: data, rounds=7, period=accumulation or 1
            ).values()
        )
        hooked = statistics.mean(times[::2])
        rows.append([name, hooked, hooked / statistics.mean(times[1::2])])
    timing.print_table("A `fit` step.", ["Model", "ms", "With ÷ without the hooks"], rows)


def epoch_end_milliseconds(clock: timing.Clock, batches: int) -> float:
    """Returns the time from an epoch's last batch to the next one's first, less that of an ordinary
    step.
    """
    gaps = np.diff(clock.ends)
    return 1000 * (statistics.median(gaps[batches - 1 :: batches]) - statistics.median(gaps))


def time_epoch_ends() -> None:
    batches = 10
    data = sparse.batches(sparse.ROWS, batches)
    one_pass = timing.race_fits(
        {"": sparse.table_model(sparse.ROWS, tf_optim.AdamW())}, lambda _: data
    )[""]
    rows = []
    for name, optimizer in {
        "AdamW": tf_optim.AdamW(),
        "AdamW with `catch_up`": tf_optim.AdamW(catch_up=True),
        "AdamW with `swa_start`": tf_optim.AdamW(swa_start=0),
        "ScheduleFreeAdamW": tf_optim.ScheduleFreeAdamW(),
    }.items():
        clock = timing.Clock()
        sparse.table_model(sparse.ROWS, optimizer).fit(
            data, epochs=12, verbose=0, shuffle=False, callbacks=[clock]
        )
        milliseconds = epoch_end_milliseconds(clock, batches)
        rows.append([name, milliseconds, milliseconds / one_pass])
    header = ["Optimizer", "ms", "÷ a step of AdamW over all rows"]
    timing.print_table("The end of an epoch, with a table of 1 M rows.", header, rows)


def time_mixed_precision() -> None:
    keras.mixed_precision.set_global_policy("mixed_float16")
    optimizers = {
        "ours": tf_optim.AdamW(catch_up=True),
        "keras": keras.optimizers.LossScaleOptimizer(tf_optim.AdamW(catch_up=True)),
    }
    models = {
        name: sparse.table_model(sparse.ROWS, optimizer) for name, optimizer in optimizers.items()
    }
    times = timing.race_fits(models, lambda _: sparse.batches(sparse.ROWS, 40))
    header = ["With the wrapper from `compile`, ms", "Keras's wrapper ÷ that"]
    timing.print_table(
        "A catch-up step under `mixed_float16`.",
        header,
        [[times["ours"], times["keras"] / times["ours"]]],
    )


if __name__ == "__main__":
    timing.print_machine()
    time_steps()
    time_epoch_ends()
    time_mixed_precision()
