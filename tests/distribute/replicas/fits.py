"""Runs of `fit` that every strategy must end as one device does: nested inputs, sample weights,
uneven batches.
"""

import keras
import numpy as np
from helpers import seeded

import tf_optim

TABLE_GROUP = {"params": "table", "optimizer": "RowWiseAdagrad", "lr": 0.1}
OPTIMIZERS = {
    "dense": lambda **x: tf_optim.AdamW(0.02, 0.1, global_clipnorm=1.0, use_ema=True, **x),
    "lazy": lambda **x: tf_optim.AdamW(0.02, 0.1, lazy=True, **x),
    "catch_up": lambda **x: tf_optim.AdamW(0.02, 0.1, catch_up=True, **x),
    "mixed": lambda **x: tf_optim.Lamb(
        0.02, groups=[TABLE_GROUP, {"params": "hidden", "optimizer": "Prodigy"}], **x
    ),
    "accumulation": lambda **x: tf_optim.AdamW(
        0.02, 0.1, catch_up=True, gradient_accumulation_steps=2, **x
    ),
    # At its default epsilon, Soap magnifies the rounding of a sum across replicas a hundredfold.
    "matrices": lambda **x: tf_optim.Soap(
        0.01, epsilon=1e-3, precondition_frequency=2, groups=[TABLE_GROUP], **x
    ),
}


def data(count, seed):
    rng = np.random.default_rng(seed)
    inputs = {
        "ids": rng.integers(12, size=(count, 2), dtype="int32"),
        "x": rng.normal(size=(count, 3)).astype("f"),
    }
    return inputs, rng.normal(size=(count, 1)).astype("f"), rng.uniform(0.5, 2, count).astype("f")


def new_model(optimizer, **options):
    inputs = {"ids": keras.Input((2,), dtype="int32", name="ids"), "x": keras.Input((3,), name="x")}
    rows = keras.layers.Flatten()(keras.layers.Embedding(16, 4, name="table")(inputs["ids"]))
    hidden = keras.layers.Dense(4, "tanh", kernel_regularizer="l2", name="hidden")
    output = keras.layers.Dense(1, name="head")(
        hidden(keras.layers.Concatenate()([rows, inputs["x"]]))
    )
    model = seeded(keras.Model(inputs, output))
    model.compile(
        optimizer=optimizer, loss="mse", metrics=["mae"], weighted_metrics=["mse"], **options
    )
    return model


def run(model, epochs=2, callbacks=()):
    """The weights, the last epoch's logs, and what `evaluate` and `predict` give.

    Each last batch is uneven.
    """
    (x, y, weights), held_out = data(29, 0), data(13, 1)
    options = {"batch_size": 12, "verbose": 0}
    history = model.fit(
        x,
        y,
        sample_weight=weights,
        validation_data=held_out,
        epochs=epochs,
        shuffle=False,
        callbacks=callbacks,
        **options,
    ).history
    logs = [history[name][-1] for name in sorted(history)]
    scores = model.evaluate(*held_out[:2], sample_weight=held_out[2], **options)
    return np.concatenate(
        [np.ravel(x) for x in (*model.get_weights(), logs, scores, model.predict(x, **options))]
    )


def normalized_model(optimizer, **options):
    layers = [
        keras.layers.Dense(4, "tanh"),
        keras.layers.BatchNormalization(momentum=0.5, **options),
    ]
    model = seeded(keras.Sequential([keras.Input((3,)), *layers, keras.layers.Dense(1)]))
    model.compile(optimizer=optimizer, loss="mse")
    return model


def with_an_empty_replica(model, logs=True):
    """Both halves of the first batch are alike, and so are their statistics.

    The second batch is one example.
    """
    inputs, y, _ = data(5, 0)
    x, y = (each[[0, 1, 2, 3, 0, 1, 2, 3, 4]] for each in (inputs["x"], y))
    history = model.fit(
        x, y, validation_data=(x, y), batch_size=8, epochs=2, shuffle=False, verbose=0
    ).history
    return np.concatenate(
        [np.ravel(each) for each in (*model.get_weights(), *list(history.values()) * logs)]
    )
