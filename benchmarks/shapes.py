"""Times work with many distinct shapes: many tables, many small tensors, and searches.

With no arguments it runs everything. Each figure compares with Keras's optimizer of the same name.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import timing  # isort: skip  (first: it quiets TensorFlow)
import keras
import numpy as np
import tensorflow as tf
from contenders import CASES, LIBRARIES, Case, tensorflow_step
from workloads import different_shapes

OPTIMIZERS = {
    "Keras": keras.optimizers.Adam,
    "default": LIBRARIES["ours"].Adam,
    "catch_up": lambda: LIBRARIES["ours"].Adam(catch_up=True),
}
TABLE_WIDTH = 16
BATCH = 256
MEGABYTE = 1e6


def table_sizes(count: int, largest: int) -> list[int]:
    """Returns different numbers of rows from 1,000 on, with as many in each decade."""
    return [round(rows) for rows in np.geomspace(1000, largest, count)]


def recommender(sizes: list[int], optimizer: str) -> keras.Model:
    ids = keras.Input((len(sizes),), dtype="int32")
    columns = keras.ops.unstack(ids, axis=1)
    rows = [
        keras.layers.Embedding(size, TABLE_WIDTH)(x) for size, x in zip(sizes, columns, strict=True)
    ]
    hidden = keras.layers.Dense(64, "relu")(keras.layers.Concatenate()(rows))
    model = keras.Model(ids, keras.layers.Dense(1)(hidden))
    model.compile(optimizer=OPTIMIZERS[optimizer](), loss="mse")
    return model


def clicks(sizes: list[int], examples: int) -> tf.data.Dataset:
    rng = np.random.default_rng(0)
    ids = rng.integers(sizes, size=(examples, len(sizes)), dtype="int32")
    return (
        tf.data.Dataset.from_tensor_slices((ids, rng.random((examples, 1), np.float32)))
        .batch(BATCH)
        .cache()
    )


class FirstFit(NamedTuple):
    seconds: float
    megabytes: float  # by which it raises the peak
    later_step: float  # milliseconds, in a second `fit`


def first_fit(sizes: list[int], optimizer: str, examples: int) -> FirstFit:
    model = recommender(sizes, optimizer)
    data = clicks(sizes, examples)
    timing.release_free_memory()
    timing.forget_peak()
    before = timing.resident_bytes()
    seconds = timing.seconds(lambda: model.fit(data, verbose=0, shuffle=False))
    megabytes = (timing.resident_bytes(peak=True) - before) / MEGABYTE
    later = timing.race_fits({"": model}, lambda _: clicks(sizes, 15 * BATCH), rounds=1)
    return FirstFit(seconds, megabytes, later[""])


def steady_tables(sizes: list[int]) -> dict[str, float]:
    models = {name: recommender(sizes, name) for name in OPTIMIZERS}
    data = clicks(sizes, 30 * BATCH)
    return timing.race_fits(models, lambda _: data, rounds=5)


def tables() -> None:
    rows = []
    for count, largest in ((16, 100_000), (26, 100_000), (26, 500_000)):
        sizes = table_sizes(count, largest)
        first = {
            name: timing.in_new_process(first_fit, sizes, name, 20 * BATCH + 100).seconds
            for name in OPTIMIZERS
        }
        steady = timing.in_new_process(steady_tables, sizes)
        for name in ("default", "catch_up"):
            ratios = [
                first[name],
                first[name] / first["Keras"],
                steady[name],
                steady["Keras"] / steady[name],
            ]
            rows.append([count, sum(sizes), name, *ratios])
    header = [
        "Tables",
        "Rows",
        "Mode",
        "First 21 steps, s",
        "÷ Keras",
        "Steady step, ms",
        "Keras ÷ ours",
    ]
    timing.print_table(
        "Adam's `fit` on tables of different sizes, with a short last batch.", header, rows
    )


def many_tables() -> None:
    rows = []
    for count in (125, 500):
        sizes = table_sizes(count, 30_000)
        results = {
            name: timing.in_new_process(first_fit, sizes, name, BATCH) for name in OPTIMIZERS
        }
        for name in ("default", "catch_up"):
            ours = results[name]
            theirs = results["Keras"]
            time = [ours.seconds, ours.seconds / theirs.seconds]
            memory = [ours.megabytes, ours.megabytes / theirs.megabytes]
            rows.append([count, name, *time, *memory, theirs.later_step / ours.later_step])
    header = [
        "Tables",
        "Mode",
        "Seconds",
        "÷ Keras",
        "Peak memory, MB",
        "÷ Keras",
        "Later steps, Keras ÷ ours",
    ]
    timing.print_table("A `fit` of one step on many tables.", header, rows)


def network(widths: tuple[int, ...], optimizer: keras.Optimizer) -> keras.Model:
    hidden = [keras.layers.Dense(width, "relu") for width in widths]
    model = keras.Sequential([keras.Input((16,)), *hidden, keras.layers.Dense(1)])
    model.compile(optimizer=optimizer, loss="mse")
    return model


def own_step(model: keras.Model) -> timing.Step:
    x = tf.random.normal((32, 16))
    y = tf.random.normal((32, 1))

    @tf.function(autograph=False)
    def step(x: tf.Tensor, y: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x) - y))
        model.optimizer.apply(
            tape.gradient(loss, model.trainable_variables), model.trainable_variables
        )

    return lambda: step(x, y)


def small_network() -> None:
    rows = []
    data = tf.data.Dataset.from_tensors(
        (tf.random.normal((32, 16)), tf.random.normal((32, 1)))
    ).repeat(200)
    for name, options in (("Adam", {"global_clipnorm": 1.0}), ("Adam", {}), ("SGD", {})):
        models = {
            key: network((48, 48), getattr(x, name)(1e-3, **options))
            for key, x in LIBRARIES.items()
        }
        own = timing.race({key: own_step(model) for key, model in models.items()}, 200, 10)
        fit = timing.race_fits(models, lambda _: data, rounds=15)
        label = name + ", global clipping" * bool(options)
        rows.append(
            [
                label,
                own["ours"],
                own["keras"] / own["ours"],
                fit["ours"],
                fit["keras"] / fit["ours"],
            ]
        )
    header = ["Optimizer", "`tf.function`, ms", "Keras ÷ ours", "`fit`, ms", "Keras ÷ ours"]
    timing.print_table("A whole step of a 3-layer network of width 48.", header, rows)


def many_shapes_step(library: str, case: Case) -> timing.Step:
    if library == "keras":  # it has no smaller state
        case = case._replace(
            options={key: x for key, x in case.options.items() if key != "state_dtype"}
        )
    return tensorflow_step(LIBRARIES[library], case, different_shapes(300))


def first_update(library: str, case: Case) -> float:
    return timing.seconds(many_shapes_step(library, case))


def small_tensors() -> None:
    rows = []
    adamw = CASES["AdamW"]
    cases = {
        "AdamW": adamw,
        "AdamW, int8 state": adamw._replace(options={**adamw.options, "state_dtype": "int8"}),
        "SGD, momentum": CASES["SGD, momentum"],
    }
    for name, case in cases.items():
        first = {key: timing.in_new_process(first_update, key, case) for key in LIBRARIES}
        steady = timing.race({key: many_shapes_step(key, case) for key in LIBRARIES}, 30)
        at_first = [first["ours"], first["ours"] / first["keras"]]
        rows.append([name, *at_first, steady["ours"], steady["keras"] / steady["ours"]])
    header = ["Optimizer", "First update, s", "÷ Keras", "Steady update, ms", "Keras ÷ ours"]
    timing.print_table("300 small tensors of different shapes.", header, rows)


def repeated_ids() -> None:
    rows = []
    rng = np.random.default_rng(0)
    batch = (
        rng.integers(10_000, size=(1024, 100), dtype="int32"),
        rng.random((1024, 1), np.float32),
    )
    data = tf.data.Dataset.from_tensors(batch).repeat(20)
    for name in ("SGD", "Adam"):
        models = {}
        for key, library in LIBRARIES.items():
            layers = [
                keras.layers.Embedding(10_000, 32),
                keras.layers.GlobalAveragePooling1D(),
                keras.layers.Dense(1),
            ]
            models[key] = keras.Sequential([keras.Input((100,), dtype="int32"), *layers])
            models[key].compile(optimizer=getattr(library, name)(), loss="mse")
        times = timing.race_fits(models, lambda _: data, rounds=7)
        rows.append([name, times["ours"], times["keras"] / times["ours"]])
    header = ["Optimizer", "Ours, ms", "Keras ÷ ours"]
    timing.print_table("A `fit` step with 102,400 ids into a table of 10,000 × 32.", header, rows)


def memory_maps() -> int:
    return len(Path("/proc/self/maps").read_text().splitlines())


def trials(library: str, count: int) -> list[Any]:
    """Returns the megabytes and memory maps that each trial adds, after the first tenth of them."""
    rng = np.random.default_rng(0)
    x = rng.random((32, 16), np.float32)
    levels = []
    for trial in range(count):
        keras.backend.clear_session(free_memory=False)
        network(tuple(rng.integers(8, 257, 2).tolist()), LIBRARIES[library].Adam()).train_on_batch(
            x, x[:, :1]
        )
        if trial + 1 in (count // 10, count):
            timing.release_free_memory()
            levels.append([timing.resident_bytes() / MEGABYTE, memory_maps()])
    return list(np.diff(levels, axis=0)[0] / (count - count // 10))


def search(count: int) -> None:
    rows = [[key, *timing.in_new_process(trials, key, count)] for key in LIBRARIES]
    title = f"What each of {count} trials adds, in a search over two widths from 8 to 256."
    timing.print_table(title, ["Adam", "MB", "Memory maps"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = {
        "tables": tables,
        "many-tables": many_tables,
        "network": small_network,
        "tensors": small_tensors,
        "ids": repeated_ids,
        "search": lambda: search(arguments.trials),
    }
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--trials", type=int, default=1000)
    arguments = parser.parse_args()
    timing.print_machine()
    for part in arguments.parts:
        parts[part]()


if __name__ == "__main__":
    main()
