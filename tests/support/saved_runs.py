"""A run that is saved halfway through every container. Tests and `make_fixtures.py` share it.

As a script: `saved_runs.py FOLDER KIND...` resumes each saved run in this new process and checks
its end.
"""

import pickle
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from helpers import assert_same, seeded

import tf_optim

ROUTES = ("keras", "weights", "checkpoint", "deferred", "pickle", "list")
HALF = 5  # in the middle of an accumulation


@keras.saving.register_keras_serializable("tests")
class Net(keras.Model):
    """Its layers get other automatic names each time that it is created or loaded."""

    def __init__(self, width=3, **kwargs):
        super().__init__(**kwargs)
        self.table = keras.layers.Embedding(6, 3)
        self.hidden, self.top = keras.layers.Dense(width, "tanh"), keras.layers.Dense(3)

    def get_config(self):
        return {**super().get_config(), "width": self.hidden.units}

    def build(self, shape):
        self.call(tf.zeros([1], tf.int32))

    def call(self, ids):
        return self.top(self.hidden(self.table(ids)))


def new_optimizer(kind, model):
    if kind == "everything":
        rate = tf_optim.schedules.WarmUp(keras.optimizers.schedules.CosineDecay(0.05, 20), 3, 0.01)
        groups = [
            {"params": model.table, "lazy": True, "lr": 0.1},
            {"params": f"{model.top.name}/*", "beta_1": 0.5},
        ]
        options = {
            "use_ema": True,
            "gradient_accumulation_steps": 2,
            "global_clipnorm": 1.0,
            "state_dtype": "bfloat16",
        }
        optimizer = tf_optim.create_optimizer(
            model, "adamw", rate, 0.1, groups=groups, layer_decay=0.5, **options
        )
        optimizer.exclude_from_weight_decay([model.hidden.kernel])
        return optimizer
    if kind == "mixed":
        groups = [
            {"params": model.table, "optimizer": "RowWiseAdagrad", "lr": 0.1},
            {"params": model.top, "optimizer": tf_optim.Prodigy, "lr": 1.0, "d0": 0.01},
        ]
        options = {"swa_start": 0, "gradient_accumulation_steps": 2, "global_clipnorm": 1.0}
        return tf_optim.create_optimizer(model, "adamw", 0.05, 0.1, groups=groups, **options)
    if kind == "catch_up":
        return tf_optim.AdamW(0.05, 0.1, catch_up=True, gradient_accumulation_steps=2)
    if kind == "scheduled":
        decay, beta = (
            {"name": "cosine_decay", "lr": x, "min_lr": x / 2, "total_steps": 8} for x in (0.4, 0.9)
        )
        groups = [{"params": model.table, "optimizer": "SGD", "momentum": beta}]
        return tf_optim.create_optimizer(
            model, "adamw", 0.05, decay, betas=(beta, 0.99), groups=groups
        )
    if kind == "int8":
        return tf_optim.AdamW(0.005, state_dtype="int8")
    if kind == "scaled":
        return tf_optim.LossScaleOptimizer(tf_optim.Nadam(0.05), 4.0, 2)
    return (
        tf_optim.Prodigy(d0=0.01) if kind == "Prodigy" else tf_optim.Soap(precondition_frequency=3)
    )


def new_net(**options):
    model = Net(**options)
    model(np.zeros(1, "int32"))
    return seeded(model)


def new_model(kind):
    model = new_net(width=12) if kind == "int8" else new_net()  # smaller tensors are not quantized
    model.compile(optimizer=new_optimizer(kind, model), loss="mse")
    return model


def advance(model, start, stop):
    for step in range(start, stop):
        rng = np.random.default_rng(step)
        with tf.GradientTape() as tape:
            loss = model.optimizer.scale_loss(
                tf.reduce_mean((model(rng.integers(6, size=3)) - rng.normal(size=3)) ** 2)
            )
        model.optimizer.apply(
            tape.gradient(loss, model.trainable_variables), model.trainable_variables
        )


def ending(model):
    advance(model, HALF, 2 * HALF)
    weights = model.get_weights()
    model.optimizer.finalize_variable_values(model.trainable_variables)
    return [*weights, *model.get_weights()]


def save(kind, folder):
    """Also saves how the unbroken run ends."""
    model = new_model(kind)
    advance(model, 0, HALF)
    write(model, folder)
    np.savez(folder / "ending.npz", *ending(model))


def write(model, folder):
    folder.mkdir(parents=True)
    model.save(folder / "model.keras")
    model.save_weights(folder / "model.weights.h5")
    tf.train.Checkpoint(model=model, optimizer=model.optimizer).write(str(folder / "checkpoint"))
    (folder / "optimizer.pickle").write_bytes(pickle.dumps((model.get_weights(), model.optimizer)))
    (folder / "weights.pickle").write_bytes(
        pickle.dumps((model.get_weights(), model.optimizer.get_weights()))
    )


def load(kind, folder, route):
    return read(new_model(kind), folder, route)


def read(model, folder, route):
    """`model` is new, and compiled like the saved one."""
    if route == "keras":
        return keras.saving.load_model(folder / "model.keras")
    if route == "weights":
        model.load_weights(folder / "model.weights.h5")
    elif route in ("checkpoint", "deferred"):
        if route == "checkpoint":
            model.optimizer.build(model.trainable_variables)
        tf.train.Checkpoint(model=model, optimizer=model.optimizer).read(
            str(folder / "checkpoint")
        ).expect_partial()
    else:
        weights, saved = pickle.loads(
            (folder / f"{'optimizer' if route == 'pickle' else 'weights'}.pickle").read_bytes()
        )
        model.set_weights(weights)
        model.compile(
            optimizer=saved, loss="mse"
        ) if route == "pickle" else model.optimizer.set_weights(saved)
    return model


def expected_ending(folder):
    return list(np.load(folder / "ending.npz").values())


if __name__ == "__main__":
    for kind in sys.argv[2:]:
        for route in ROUTES:
            folder = Path(sys.argv[1]) / kind
            assert_same(ending(load(kind, folder, route)), expected_ending(folder))
            print("resumed", kind, route)
