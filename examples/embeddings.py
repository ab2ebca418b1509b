"""Tells which package of Python's standard library a passage comes from, by its hashed word n-grams.

Compares Keras's Adam, lazy Adam and RowWiseAdagrad on a table of a million rows.
"""

from __future__ import annotations

import argparse
import itertools
import re
import time
import zlib
from collections import Counter

import keras
import numpy as np
import real_data
from train_cnn import compile_classifier

import tf_optim

CLASSES, WORDS, WIDTH, BATCH = 10, 32, 32, 64


def hashed_passages(rows: int) -> tuple[real_data.Split, real_data.Split]:
    """Passages of 32 words as their 32 words and 31 pairs. The last fifth of each file is held out."""
    texts = {path: re.findall(r"\w+", text) for path, text in real_data.standard_library().items() if "/" in path}
    sizes: Counter[str] = Counter()
    for path, words in texts.items():
        sizes[path.split("/")[0]] += len(words)
    labels = {package: label for label, (package, _) in enumerate(sizes.most_common(CLASSES))}
    splits: tuple[list[list[int]], list[list[int]]] = ([], [])
    for path, words in texts.items():
        for start in range(0, len(words) - WORDS, WORDS) if path.split("/")[0] in labels else ():
            passage = words[start : start + WORDS]
            grams = passage + [f"{a} {b}" for a, b in itertools.pairwise(passage)]
            ids = [zlib.crc32(gram.encode()) % rows for gram in grams]
            splits[start > 0.8 * len(words)].append([*ids, labels[path.split("/")[0]]])
    train, held_out = (np.array(split, "int32") for split in splits)
    return (train[:, :-1], train[:, -1]), (held_out[:, :-1], held_out[:, -1])


class StepTimer(keras.callbacks.Callback):
    def on_train_begin(self, logs: object = None) -> None:
        self.ends: list[float] = []

    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        self.ends.append(time.perf_counter())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2**20)
    parser.add_argument("--epochs", type=int, default=2)
    arguments = parser.parse_args()
    train, held_out = hashed_passages(arguments.rows)
    print(f"{len(train[0]):,} passages to train on, {len(held_out[0]):,} held out; {arguments.rows:,} rows.")
    print(f"Always guessing the largest package: {np.bincount(held_out[1]).max() / len(held_out[1]):.2%}")
    for name, optimizer in (
        ("keras Adam", keras.optimizers.Adam(0.01)),
        ("LazyAdam", tf_optim.LazyAdam(0.01)),
        ("RowWiseAdagrad", tf_optim.RowWiseAdagrad(0.1, initial_accumulator_value=0.0, epsilon=1e-12)),
    ):
        keras.utils.set_random_seed(0)
        table, timer = keras.layers.Embedding(arguments.rows, WIDTH), StepTimer()
        model = keras.Sequential([table, keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(CLASSES)])
        compile_classifier(model, optimizer)
        model.fit(*train, BATCH, arguments.epochs, verbose=0, callbacks=[timer])
        step, accuracy = 1000 * np.median(np.diff(timer.ends)), model.evaluate(*held_out, verbose=0)[1]
        print(f"{name:15} {step:6.1f} ms a step, held-out accuracy {accuracy:.2%}", flush=True)


if __name__ == "__main__":
    main()
