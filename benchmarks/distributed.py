"""Times `model.fit` on two replicas (logical CPU devices) beside Keras's AdamW."""

from __future__ import annotations

import timing  # isort: skip  (first: it quiets TensorFlow)
import keras
import numpy as np
import sparse
import tensorflow as tf

import tf_optim


def dense_model(optimizer: keras.Optimizer) -> keras.Model:
    model = keras.Sequential(
        [keras.Input((1024,)), *(keras.layers.Dense(1024, "tanh") for _ in range(12))]
    )
    model.compile(optimizer=optimizer, loss="mse")
    return model


def main() -> None:
    strategy = timing.logical_cpus(2)
    timing.print_machine()
    x = np.random.default_rng(0).standard_normal((12, 16, 1024), np.float32)
    problems = {
        "dense, 13 M weights": (dense_model, tf.data.Dataset.from_tensor_slices((x, x)), [False]),
        "table, 1 M rows": (
            lambda o: sparse.table_model(sparse.ROWS, o),
            sparse.batches(sparse.ROWS, 7),
            [False, True],
        ),
    }
    rows = []
    for name, (make, data, laziness) in problems.items():
        with strategy.scope():
            models = {"keras": make(keras.optimizers.AdamW())}
            for lazy in laziness:
                for shard in (False, True):
                    label = ", ".join(["lazy"] * lazy + ["sharded" if shard else "mirrored"])
                    models[label] = make(tf_optim.AdamW(lazy=lazy, shard_state=shard))
        times = timing.race_fits(models, lambda _, data=data: data)
        rows += [
            [name, label, time, times["keras"] / time]
            for label, time in times.items()
            if label != "keras"
        ]
    timing.print_table(
        "A `fit` step on two replicas.", ["Model", "State", "Ours, ms", "keras ÷ ours"], rows
    )


if __name__ == "__main__":
    main()
