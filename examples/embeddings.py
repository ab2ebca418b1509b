"""Tells which package of Python's standard library a passage comes from, by its hashed word
n-grams.

Compares Keras's Adam, `lazy`, `catch_up` and RowWiseAdagrad on a table of a million rows.
"""

from __future__ import annotations

import argparse
import itertools
import re
import zlib
from collections import Counter

import keras
import numpy as np
import real_data
from comparison import add_arguments, chosen, print_runs, train
from train_cnn import compile_classifier

import tf_optim

CLASSES, WORDS, WIDTH, BATCH = 10, 32, 32, 64
OPTIMIZERS = {
    "keras": lambda: keras.optimizers.Adam(0.01),
    "lazy": lambda: tf_optim.Adam(0.01, lazy=True),
    "catch_up": lambda: tf_optim.Adam(0.01, catch_up=True),
    "row_wise_adagrad": lambda: tf_optim.RowWiseAdagrad(
        0.1, initial_accumulator_value=0.0, epsilon=1e-12
    ),
}


def hashed_passages(rows: int) -> tuple[real_data.Split, real_data.Split]:
    """Passages of 32 words as their 32 words and 31 pairs.

    The last fifth of each file is held out.
    """
    texts = {
        path: re.findall(r"\w+", text)
        for path, text in real_data.standard_library().items()
        if "/" in path
    }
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
    training, held_out = (np.array(split, "int32") for split in splits)
    return (training[:, :-1], training[:, -1]), (held_out[:, :-1], held_out[:, -1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser, OPTIMIZERS)
    arguments = parser.parse_args()
    training, held_out = hashed_passages(arguments.rows)
    print(
        f"{len(training[0]):,} passages to train on, {len(held_out[0]):,} held out; "
        f"{arguments.rows:,} rows."
    )
    print(
        "Always guessing the largest package: "
        f"{np.bincount(held_out[1]).max() / len(held_out[1]):.2%}"
    )
    runs = []
    for name, optimizer in chosen(arguments, OPTIMIZERS):
        table = keras.layers.Embedding(arguments.rows, WIDTH)
        model = keras.Sequential(
            [table, keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(CLASSES)]
        )
        compile_classifier(model, optimizer)
        runs.append(train(name, model, training, held_out, BATCH, arguments.epochs, "accuracy"))
    print_runs(runs, "held-out accuracy", ".2%")


if __name__ == "__main__":
    main()
