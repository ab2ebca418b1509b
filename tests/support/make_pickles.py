"""Saves pickles of whatever a program can get from an optimizer, beside the values that they hold.

Run it with a release on the path: `python make_pickles.py FOLDER`. It refuses an existing folder.
"""

import pickle
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import tf_optim


def stepped(optimizer):
    """Takes three steps on a table, so that an accumulation of two is unfinished."""
    table = keras.Variable(np.ones((6, 3), "float32"), name="embeddings")
    for row in (1, 4, 2):
        optimizer.apply([tf.IndexedSlices(tf.fill((1, 3), 0.5 * row), tf.constant([row]))], [table])
    return optimizer


def objects():
    accumulating = stepped(tf_optim.Adam(0.5, lazy=True, gradient_accumulation_steps=2))
    prodigy = stepped(tf_optim.Prodigy())
    if tf_optim.__version__ != "0.1.0":
        yield "variable_rate", stepped(tf_optim.Adam(tf.Variable(0.25)))
    yield "listed_rate", stepped(tf_optim.Adam([0.5, 0.25, 0.125, 0.0625]))
    yield "accumulating_variables", accumulating.variables
    yield "prodigy_variables", prodigy.variables
    yield "iterations", prodigy.iterations
    yield "learning_rate", accumulating.learning_rate
    yield "averaged_weights", tf_optim.callbacks.AveragedWeights()
    yield "monitor", tf_optim.callbacks.OptimizerMonitor()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    for name, saved in objects():
        variables = getattr(saved, "variables", saved if isinstance(saved, list) else [saved])
        values = [np.array(x.numpy()) for x in variables if isinstance(x, keras.Variable)]
        (folder / f"{name}.pickle").write_bytes(pickle.dumps((saved, values)))
