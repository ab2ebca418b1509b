"""Runs of Keras 2 that are saved halfway through every container.

As a script, `keras2_runs.py FOLDER` saves them. It refuses an existing folder.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import tf_keras
from keras2_models import table_model, train

import tf_optim
from tf_optim import keras2

FILES = ("model.keras", "saved", "model.h5", "weights", "model.weights.h5", "optimizer.pickle")
WEIGHTS_FILES = ("weights", "model.weights.h5")
schedules = tf_keras.optimizers.schedules


def adam():
    rate = tf_optim.schedules.WarmUp(schedules.CosineDecay(0.02, 50), 3)
    groups = [{"params": "head", "lr": schedules.ExponentialDecay(0.01, 5, 0.9)}]
    return keras2.AdamW(rate, catch_up=True, gradient_accumulation_steps=3, groups=groups)


KINDS = {
    "adam": adam,
    "scaled": lambda: keras2.LossScaleOptimizer(keras2.Nadam(0.01), dynamic_growth_steps=5),
    "LBFGS": lambda: keras2.LBFGS(history_size=2),
}


def new_model(create):
    model = table_model()
    model.compile(create(), "mse")
    return model


def write(model, path):
    if path.name in WEIGHTS_FILES:
        model.save_weights(path)
    elif path.suffix == ".pickle":
        path.write_bytes(pickle.dumps((model.get_weights(), model.optimizer)))
    else:
        model.save(path)


def read(kind, path):
    if path.name in WEIGHTS_FILES:
        model = new_model(KINDS[kind])
        model.load_weights(path)
        return model
    if path.suffix == ".pickle":
        weights, optimizer = pickle.loads(path.read_bytes())
        model = new_model(lambda: optimizer)
        model.set_weights(weights)
        return model
    return tf_keras.models.load_model(path)


def ending(model):
    train(model, 2)
    return model.get_weights()


if __name__ == "__main__":
    for kind, create in KINDS.items():
        folder = Path(sys.argv[1], kind)
        folder.mkdir(parents=True)
        model = new_model(create)
        train(model, 4)
        for name in FILES:
            write(model, folder / name)
        np.savez(folder / "ending.npz", *ending(model))
