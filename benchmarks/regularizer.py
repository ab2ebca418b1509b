"""Measures what the fast replacements of `embeddings_regularizer=L2(c)` do to the error.

The model and the data are those of examples/recommender.py.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

import timing  # isort: skip  (first: it quiets TensorFlow)
import keras
import numpy as np

import tf_optim

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import recommender

WAYS = ("regularizer", "l2", "l2, lazy")
ROWS = 1 << 16  # of crosses


def trained(way: str, factor: float, ratings: Any, data: Any, epochs: int) -> keras.Model:
    regularizer = keras.regularizers.L2(factor) if way == "regularizer" else None
    tables = {"params": "*_table", "weight_decay_mode": "l2", "lazy": way == "l2, lazy"}
    tables["weight_decay"] = 0.0 if regularizer else 2 * factor
    sizes = recommender.table_sizes(ratings, ROWS)
    model = recommender.dlrm(sizes, float(data[1].mean()), regularizer)
    model.compile(optimizer=tf_optim.Adam(recommender.RATE, groups=[tables]), loss="mse")
    model.fit(*data, recommender.BATCH, epochs, verbose=0)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--factors", type=float, nargs="+", default=[0, 1e-5, 1e-4, 1e-3])
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--seeds", type=int, default=2)
    arguments = parser.parse_args()
    ratings = recommender.movielens()
    data = recommender.examples_of(ratings[~ratings.held_out], ROWS)

    rows = []
    for factor in arguments.factors:
        errors = np.zeros((arguments.seeds, len(WAYS)))
        for seed, column in np.ndindex(errors.shape):
            keras.utils.set_random_seed(seed)
            model = trained(WAYS[column], factor, ratings, data, arguments.epochs)
            errors[seed, column] = recommender.squared_error(model, ratings[ratings.held_out], ROWS)
        rows.append([f"{factor:g}", *(f"{error:.4f}" for error in errors.mean(0))])
    timing.print_table("The held-out squared error.", ["c", *WAYS], rows)


if __name__ == "__main__":
    main()
