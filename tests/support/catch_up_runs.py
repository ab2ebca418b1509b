"""Random runs of `fit` that must end with `catch_up` where they do in the default mode.

The default mode updates every row in every step, and shares no code with catching up.
"""

import os

import keras
import numpy as np
from helpers import seeded

import tf_optim

ROWS = 700  # more than the steps of a run, and of a history
SEEDS = range(int(os.environ.get("CATCH_UP_CASES", 2)))
OWN_SETTINGS = {
    "Adam": [{}, {"amsgrad": True}, {"nesterov": True}],
    "AdamW": [{}, {"epsilon": 1e-8, "epsilon_after_correction": True}],
    "LazyAdam": [{}],
    "RowWiseAdam": [{}],
    "SGD": [{"momentum": 0.9}, {"momentum": 0.8, "nesterov": True}],
    "Momentum": [{"momentum": 0.9, "dampening": 0.5}, {"momentum": 0.9, "nesterov": True}],
    "RMSprop": [{}, {"momentum": 0.5, "centered": True}],
    "Adagrad": [{}],
    "RowWiseAdagrad": [{}],
}
CLIPPING = [{}, {"global_clipnorm": 0.5}, {"clipnorm": 0.3}, {"clipvalue": 0.05}]
AVERAGES = [
    {},
    {"use_ema": True, "ema_momentum": 0.95},
    {"use_ema": True, "ema_start": 0},
    {"use_ema": True, "ema_start": 30, "ema_warmup": True},
    {"swa_start": 20},
    {"swa_start": 5, "swa_frequency": 7},
]


def ids_and_targets(count=126, seed=0):
    """A few ids come in most batches, and the others seldom. The last batch is short."""
    rng = np.random.default_rng(seed)
    ids = (rng.zipf(1.3, (count, 3)) * 37 % ROWS).astype("int32")
    return ids, np.sin(ids).sum(1, keepdims=True).astype("float32")


def drawn_settings(name, seed):
    rng = np.random.default_rng([seed, *name.encode()])

    def one_of(choices):
        return choices[rng.integers(len(choices))]

    schedule = keras.optimizers.schedules.CosineDecay(0.0, 300, 0.1, "rate", 0.005, 20)
    return {
        "learning_rate": one_of([0.003, schedule]),
        "weight_decay": one_of([0.0, 0.1, keras.optimizers.schedules.CosineDecay(0.5, 300)]),
        "gradient_accumulation_steps": one_of([None, None, 3]),
        **one_of(OWN_SETTINGS[name]),
        **one_of(CLIPPING),
        **one_of(AVERAGES),
    }


def new_model(optimizer):
    layers = keras.layers
    hidden = [layers.Flatten(), layers.Dense(4, "tanh"), layers.Dense(1)]
    ids = keras.Input((3,), dtype="int32")
    model = seeded(keras.Sequential([ids, layers.Embedding(ROWS, 4, name="table"), *hidden]))
    model.compile(optimizer, "mse")
    return model


def check(name, settings, strategy):
    """Trains on `strategy` with `catch_up`, and on one device without."""
    reference = new_model(getattr(tf_optim, name)(lazy=False, **{**settings, "shard_state": False}))
    start = reference.get_weights()[0]
    with strategy.scope():
        model = new_model(getattr(tf_optim, name)(catch_up=True, **settings))

    losses = []
    for trained in (reference, model):
        history = trained.fit(
            *ids_and_targets(1302),
            validation_data=ids_and_targets(100, seed=1),
            batch_size=8,
            epochs=2,
            shuffle=False,
            verbose=0,
        )
        losses.append(history.history["val_loss"])

    expected = reference.get_weights()[0]
    error = np.linalg.norm(model.get_weights()[0] - expected) / np.linalg.norm(expected - start)
    assert error < 1e-4, settings
    np.testing.assert_allclose(losses[1], losses[0], rtol=1e-5)
    line = model.optimizer.plan()[0]
    assert line["catch_up"]
    assert line["exact"]
