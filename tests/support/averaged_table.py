"""A run with `catch_up` and an average, whose table had no history in release 0.2.0.

As a script, with that release: `averaged_table.py FOLDER` saves it halfway, and how it ends.
"""

import pickle
import sys
from pathlib import Path

import keras
import numpy as np
import saved_runs
from helpers import fit, seeded

import tf_optim


def new_model():
    layers = [
        keras.Input((2,), dtype="int32"),
        keras.layers.Embedding(12, 3, name="table"),
        keras.layers.Flatten(),
        keras.layers.Dense(1, "tanh", name="head"),
    ]
    model = seeded(keras.Sequential(layers, name="model"))
    optimizer = tf_optim.AdamW(0.05, 0.1, catch_up=True, use_ema=True, ema_momentum=0.8)
    model.compile(tf_optim.LossScaleOptimizer(optimizer, 4.0), "mse")
    return model


def data(seed):
    rng = np.random.default_rng(seed)
    return rng.integers(12, size=(24, 2), dtype="int32"), rng.normal(size=(24, 1))


def ending(model):
    fit(model, 1, data(1))
    return model.get_weights()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    model = new_model()
    fit(model, 1, data(0))
    saved_runs.write(model, folder)
    plain = [np.array(variable.numpy()) for variable in model.optimizer.variables]
    unversioned = {"list": plain, "tree": model.get_state_tree("numpy_array")}
    (folder / "unversioned.pickle").write_bytes(pickle.dumps(unversioned))
    np.savez(folder / "ending.npz", *ending(model))
