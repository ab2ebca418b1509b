"""Times `model.fit` on embedding tables of width 64, with 4,096 ids a step."""

from __future__ import annotations

import argparse
import importlib.util
from typing import Any

import timing  # isort: skip  (first: it quiets TensorFlow)
import keras
import numpy as np
import tensorflow as tf

import tf_optim

BATCH, LENGTH, WIDTH = 128, 32, 64
ROWS = 1_000_000
SETTINGS = {"weight_decay": 0.01, "global_clipnorm": 1.0}
CONDITIONS = (
    *("plain", "jit_compile", "accumulation", "accumulation, jit_compile"),
    *("MirroredStrategy", "mixed_float16", "mixed_float16, jit_compile"),
)


def table_model(rows: int, optimizer: keras.Optimizer, jit_compile: bool = False) -> keras.Model:
    table = keras.layers.Embedding(rows, WIDTH, embeddings_initializer="ones")
    layers = [table, keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((LENGTH,), dtype="int32"), *layers])
    model.compile(optimizer=optimizer, loss="mse", jit_compile=jit_compile)
    return model


def batches(rows: int, steps: int) -> tf.data.Dataset:
    rng = np.random.default_rng(0)
    ids = rng.integers(rows, size=(steps, BATCH, LENGTH), dtype="int32")
    return tf.data.Dataset.from_tensor_slices(
        (ids, rng.standard_normal((steps, BATCH, 1), np.float32))
    )


def sparse_model(rows: int, mode: str, condition: str) -> keras.Model:
    steps = 2 if "accumulation" in condition else None
    optimizer: Any = tf_optim.AdamW(gradient_accumulation_steps=steps, **{mode: True}, **SETTINGS)
    if "mixed_float16" in condition:
        keras.mixed_precision.set_global_policy("mixed_float16")
        optimizer = tf_optim.LossScaleOptimizer(optimizer, initial_scale=128)
    model = table_model(rows, optimizer, "jit_compile" in condition)
    model.steps_per_execution = steps or 1  # a median of single steps would hide the updates
    return model


def growth(condition: str) -> dict[str, float]:
    """Milliseconds by mode and rows, and the peak memory over table and state of the last model."""
    strategy = (
        timing.logical_cpus(2) if condition == "MirroredStrategy" else tf.distribute.get_strategy()
    )
    models = {}
    for mode, rows in (
        ("lazy", ROWS // 10),
        ("lazy", ROWS),
        *(("catch_up", x) for x in (ROWS // 10, ROWS, 4 * ROWS)),
    ):
        baseline = timing.resident_bytes()
        with strategy.scope():
            last = models[f"{mode} {rows}"] = sparse_model(rows, mode, condition)
        last.fit(batches(rows, 6), verbose=0, shuffle=False)
    timing.forget_peak()
    times = timing.race_fits(models, lambda name: batches(int(name.split()[1]), 40), rounds=7)
    needed = sum(line["bytes"] for line in last.optimizer.plan())
    needed += 4 * last.count_params() * strategy.num_replicas_in_sync
    return {**times, "memory": (timing.resident_bytes(peak=True) - baseline) / needed}


def against_keras() -> None:
    optimizers = {
        "keras.optimizers.AdamW": keras.optimizers.AdamW(**SETTINGS),
        "AdamW(lazy=True)": tf_optim.AdamW(lazy=True, **SETTINGS),
        "AdamW(catch_up=True)": tf_optim.AdamW(catch_up=True, **SETTINGS),
        "AdamW, exact": tf_optim.AdamW(**SETTINGS),
        "keras.optimizers.Adam, no decay or clipping": keras.optimizers.Adam(),
        "Adam, exact, no decay or clipping": tf_optim.Adam(),
    }
    models = {name: table_model(ROWS, optimizer) for name, optimizer in optimizers.items()}
    times = timing.race_fits(
        models, lambda name: batches(ROWS, 40 if "=True" in name else 8), rounds=5
    )
    rows, theirs = [], 0.0
    for name, time in times.items():
        theirs = time if name.startswith("keras") else theirs
        rows.append([name, time, theirs / time])
    timing.print_table("A `fit` step at 1 M rows.", ["Optimizer", "ms", "keras ÷ this"], rows)


def against_torch() -> None:
    import torch  # noqa: PLC0415

    rng, rows = np.random.default_rng(0), []
    values = rng.standard_normal((BATCH * LENGTH, WIDTH), np.float32)
    ours, table = tf_optim.LazyAdam(), tf.Variable(tf.ones((ROWS, WIDTH)))
    update = tf.function(lambda ids, values: ours.apply([tf.IndexedSlices(values, ids)], [table]))
    weight = torch.ones(ROWS, WIDTH, requires_grad=True)
    theirs = torch.optim.SparseAdam([weight])
    for name, ids in (
        ("uniform", rng.integers(ROWS, size=len(values))),
        ("Zipf, 1.1", rng.zipf(1.1, len(values)) % ROWS),
    ):
        weight.grad = torch.sparse_coo_tensor(
            torch.from_numpy(ids[None]),
            torch.from_numpy(values),
            weight.shape,
            check_invariants=False,
        )
        tensors = tf.constant(ids), tf.constant(values)
        times = timing.race(
            {"ours": lambda tensors=tensors: update(*tensors), "torch": theirs.step}, 15, 10
        )
        rows.append([name, times["ours"], times["torch"] / times["ours"]])
    timing.print_table(
        "The update alone, beside `torch.optim.SparseAdam`.",
        ["Ids", "Ours, ms", "torch ÷ ours"],
        rows,
    )


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    timing.print_machine()
    rows = []
    for condition in CONDITIONS:
        lazy_small, lazy, small, middle, large, memory = timing.in_new_process(
            growth, condition
        ).values()
        rows.append(
            [
                condition,
                middle,
                middle / lazy,
                lazy / lazy_small,
                middle / small,
                large / small,
                memory,
            ]
        )
    header = [
        "Condition",
        "ms at 1 M rows",
        "÷ lazy",
        "Lazy: 1 M ÷ 100 k",
        "1 M ÷ 100 k",
        "4 M ÷ 100 k",
    ]
    timing.print_table(
        "AdamW's `fit` step with catch-up.", [*header, "Peak ÷ (table + state) at 4 M"], rows
    )
    against_keras()
    if importlib.util.find_spec("torch"):
        against_torch()


if __name__ == "__main__":
    main()
