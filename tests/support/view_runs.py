"""Runs on a model whose depths and matrix views release 0.1.0 guessed wrongly.

As a script under that release, this saved `data/views_format_1`.
"""

import keras
import numpy as np
import saved_runs
from helpers import TESTS, make_gradients, seeded, train
from keras import layers, ops

import tf_optim

FOLDER = TESTS / "data" / "views_format_1"
KINDS = ("soap", "muon", "layer_decay", "scaled")


@keras.saving.register_keras_serializable("tests")
class Positions(layers.Layer):
    def build(self, shape):
        self.table = self.add_weight(shape[1:], name="table")

    def call(self, x):
        return x + self.table


def new_model(kind):
    """It ends in a residual block, which that release took for the head."""
    inputs = keras.Input((3, 4))
    x = layers.DepthwiseConv1D(2, use_bias=False, name="a")(Positions(name="b")(inputs))
    x = layers.EinsumDense("btd,ndh->btnh", (2, 2, 3), name="c")(x)
    x = layers.Conv1DTranspose(3, 2, use_bias=False, name="d")(ops.reshape(x, (-1, 2, 6)))
    x = x + layers.Dense(3, name="f")(layers.Dense(3, use_bias=False, name="e")(x))
    model = seeded(keras.Model(inputs, x))
    if kind == "layer_decay":
        optimizer = tf_optim.create_optimizer(
            model, "adamw", 0.05, 0.1, layer_decay=0.5, adaptive_clip=0.1
        )
    else:
        optimizer = tf_optim.create_optimizer(
            model, "soap" if kind == "soap" else "muon", 0.05, 0.1, 0.9, False
        )
    model.compile(
        keras.optimizers.LossScaleOptimizer(optimizer, 1.0, 2) if kind == "scaled" else optimizer,
        "mse",
    )
    return model


def advance(model, half):
    variables = model.trainable_variables
    return train(
        model.optimizer,
        variables,
        make_gradients(3, {v.path: v.shape for v in variables}, seed=half),
    )


def save(model, folder):
    if isinstance(model.optimizer, tf_optim.Optimizer):
        saved_runs.write(model, folder)
        np.savez(folder / "list.npz", *model.optimizer.get_weights())
        np.savez(folder / "weights.npz", *model.get_weights())
    else:
        folder.mkdir(parents=True)
        model.save_weights(folder / "model.weights.h5")


if __name__ == "__main__":
    for kind in KINDS:
        model = new_model(kind)
        advance(model, 0)
        save(model, FOLDER / kind)
        np.savez(FOLDER / kind / "ending.npz", *advance(model, 1))
