"""Times `model.fit` on embedding tables of width 64, with 4,096 ids a step."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import statistics
from collections.abc import Sequence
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
    *("plain", "use_ema", "jit_compile", "accumulation", "accumulation, jit_compile"),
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
    options = {mode: True, "use_ema": condition == "use_ema" and mode == "catch_up"}
    optimizer: Any = tf_optim.AdamW(gradient_accumulation_steps=steps, **options, **SETTINGS)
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


def against_keras(name: str, settings: dict[str, Any], modes: Sequence[str]) -> list[list[Any]]:
    """Returns a row for Keras's optimizer, and one for ours in each mode."""
    models = {"Keras": table_model(ROWS, getattr(keras.optimizers, name)(**settings))}
    for mode in modes:
        switch = {} if mode == "default" else {mode: True}
        models[mode] = table_model(ROWS, getattr(tf_optim, name)(**switch, **settings))

    def data(mode: str) -> tf.data.Dataset:
        return batches(ROWS, 8 if mode in ("Keras", "default") else 40)

    times = timing.race_fits(models, data, rounds=5)
    label = ", ".join([name, *settings])
    return [[label, mode, time, times["Keras"] / time] for mode, time in times.items()]


def steps_against_torch() -> None:
    """The same model in torch has a sparse `Embedding` under SparseAdam, which is a lazy Adam."""
    import torch  # noqa: PLC0415

    table = torch.nn.Embedding(ROWS, WIDTH, sparse=True)
    dense = torch.nn.Linear(WIDTH, 1)
    optimizers = [torch.optim.SparseAdam(table.parameters()), torch.optim.Adam(dense.parameters())]
    data = batches(ROWS, 40)
    tensors = [[torch.tensor(x) for x in batch] for batch in data.as_numpy_iterator()]

    def torch_step(ids: Any, targets: Any) -> None:
        torch.nn.functional.mse_loss(dense(table(ids).mean(1)), targets).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    modes = ("lazy", "catch_up")
    models = {mode: table_model(ROWS, tf_optim.Adam(**{mode: True})) for mode in modes}
    times: dict[str, list[float]] = {name: [] for name in ("torch", *modes)}
    for _ in range(7):
        seconds = [timing.seconds(functools.partial(torch_step, *batch)) for batch in tensors]
        times["torch"].append(1000 * statistics.median(seconds))
        for mode, time in timing.race_fits(models, lambda _: data, rounds=1).items():
            times[mode].append(time)
    medians = {name: statistics.median(values) for name, values in times.items()}
    timing.print_table(
        "A whole step with Adam, beside torch's sparse `Embedding` with SparseAdam.",
        ["Step", "ms", "torch ÷ this"],
        [[name, time, medians["torch"] / time] for name, time in medians.items()],
    )


def update_against_torch() -> None:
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


def print_growth() -> None:
    rows = []
    for condition in CONDITIONS:
        lazy, small, middle, large, memory = timing.in_new_process(growth, condition).values()
        rows.append([condition, middle, middle / lazy, middle / small, large / small, memory])
    header = ["Condition", "ms at 1 M rows", "÷ lazy", "1 M ÷ 100 k", "4 M ÷ 100 k"]
    timing.print_table(
        "AdamW's `fit` step with catch-up.", [*header, "Peak ÷ (table + state) at 4 M"], rows
    )


def print_against_keras() -> None:
    rows = against_keras("AdamW", SETTINGS, ["catch_up", "lazy", "default"])
    rows += against_keras("AdamW", {**SETTINGS, "use_ema": True}, ["catch_up"])
    rows += against_keras("Adam", {}, ["catch_up", "default"])
    header = ["Optimizer", "Mode", "ms", "Keras ÷ this"]
    timing.print_table("A `fit` step at 1 M rows.", header, rows)


def main() -> None:
    parts = ("growth", "keras", "torch")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    chosen = parser.parse_args().parts
    timing.print_machine()
    if "growth" in chosen:
        print_growth()
    if "keras" in chosen:
        print_against_keras()
    if "torch" in chosen and importlib.util.find_spec("torch"):
        steps_against_torch()
        update_against_torch()


if __name__ == "__main__":
    main()
