"""Optimizers, models and runs that several test modules share."""

import keras
import numpy as np
import tensorflow as tf
from helpers import (
    SHAPES,
    TABLE,
    compiled,
    fit,
    make_variables,
    seeded,
    small_data,
    small_model,
    train,
    values,
)

import tf_optim

NAMES = tf_optim.list_optimizers()


KERNEL = {"dense/kernel": SHAPES["dense/kernel"]}


def make(name, rate=0.02, **options):
    """Rates are scaled so that every class visibly moves."""
    rate *= {"Adadelta": 50, "Lars": 50, "Prodigy": 50}.get(name, 1)
    return getattr(tf_optim, name)(
        rate, **{**({"d0": 0.01} if name == "Prodigy" else {}), **options}
    )


DROP_INS = tf_optim.list_optimizers(drop_in=True)


OWN = {
    "SGD": [{"momentum": 0.9}, {"momentum": 0.8, "nesterov": True}],
    "Adam": [{"beta_1": 0.7, "beta_2": 0.9, "epsilon": 0.01}, {"amsgrad": True, "beta_2": 0.5}],
    "AdamW": [
        {"weight_decay": 0.3, "beta_1": 0.7, "beta_2": 0.5, "epsilon": 0.01, "amsgrad": True}
    ],
    "Adamax": [{"beta_1": 0.7, "beta_2": 0.9, "epsilon": 0.01}],
    "Nadam": [{"beta_1": 0.7, "beta_2": 0.9, "epsilon": 0.01}],
    "Adadelta": [{"learning_rate": 1.0, "rho": 0.8, "epsilon": 0.01}],
    "Adagrad": [{"initial_accumulator_value": 0.5, "epsilon": 0.1}],
    "RMSprop": [
        {"rho": 0.7, "epsilon": 0.01, "momentum": 0.5},
        {"centered": True},
        {"centered": True, "momentum": 0.9},
    ],
    "Ftrl": [
        {"learning_rate_power": -0.3, "initial_accumulator_value": 0.5, "beta": 0.2},
        {"l1_regularization_strength": 0.5, "l2_regularization_strength": 0.2},
        {"l2_shrinkage_regularization_strength": 0.3},
    ],
    "Lion": [{"beta_1": 1}, {"beta_1": 0.7, "beta_2": 0.9}],
    "Adafactor": [
        {
            "learning_rate": 0.4,
            "beta_2_decay": -0.5,
            "epsilon_1": 0.01,
            "epsilon_2": 2.0,
            "clip_threshold": 0.5,
        }
    ],
}


def embedding_model(rows=20, **options):
    ids = keras.Input((2,), dtype="int32")
    table = keras.layers.Embedding(rows, 3, name="table", **options)
    # One table, looked up twice.
    both = keras.layers.Flatten()(table(ids) + 2 * table(keras.ops.flip(ids, 1)))
    return seeded(keras.Model(ids, keras.layers.Dense(1)(both)))


def id_data(count=14):
    rng = np.random.default_rng(0)
    return rng.integers(10, size=(count, 2)).astype("int32"), rng.normal(size=(count, 1)).astype(
        "float32"
    )


def length(arrays):
    return np.sqrt(sum(np.sum(np.square(x)) for x in arrays))


def expected_logs(limit):
    """One epoch of SGD(0.1), with the head at twice the rate, by hand."""
    model, (x, y), rows = small_model(), small_data(), []
    for start in range(0, 16, 4):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x[start : start + 4]) - y[start : start + 4]) ** 2)
        grads, weights = values(tape.gradient(loss, model.weights)), model.get_weights()
        steps = [
            g * min(1, limit / length(grads)) * rate
            for g, rate in zip(grads, [0.1] * 4 + [0.2] * 2, strict=True)
        ]
        model.set_weights([w - step for w, step in zip(weights, steps, strict=True)])
        row = {"clipped_share": length(grads) > limit, "skipped_steps": 0}
        for group, part, rate in (("default", slice(4), 0.1), ("top", slice(4, 6), 0.2)):
            row[f"{group}/learning_rate"], row[f"{group}/gradient_norm"] = rate, length(grads[part])
            row[f"{group}/update_ratio"] = length(steps[part]) / length(weights[part])
        rows.append(row)
    return {key: np.mean([row[key] for row in rows]) for key in rows[0]}


def monitored_model(**options):
    optimizer = tf_optim.SGD(
        0.1,
        global_clipnorm=1.5,
        groups=[{"name": "top", "params": "head", "lr_scale": 2}],
        **options,
    )
    return compiled(small_model(("a", "b", "head")), optimizer)


def backed_up_fit(folder, callbacks=()):
    model = compiled(
        small_model(), tf_optim.AdamW(0.05, gradient_accumulation_steps=3, use_ema=True)
    )
    fit(model, 4, callbacks=[keras.callbacks.BackupAndRestore(str(folder)), *callbacks])
    return model.get_weights()


# Every class is once the optimizer's own algorithm and once a group's.
PAIRS = list(zip(NAMES, NAMES[11:] + NAMES[:11], strict=True))
TWO = {**KERNEL, **TABLE}


def mixed(own, other, **options):
    """`other` trains the table of `TWO`."""
    alone = make(other)
    group = {"params": "table", "optimizer": other, "lr": float(alone.learning_rate.numpy())}
    return make(
        own,
        weight_decay=0.1,
        groups=[{**group, **({"d0": 0.01} if other == "Prodigy" else {})}],
        **options,
    )


def train_and_finalize(optimizer, variables, steps, run=train):
    weights = run(optimizer, variables, steps)
    optimizer.finalize_variable_values(variables)
    return [*weights, *values(variables)]


def separately(own, other, steps, **options):
    """What `train_and_finalize` must give for `mixed`, from one optimizer for each variable."""
    first = make(own, weight_decay=0.1, **options)
    second = make(other, weight_decay=0.1, weight_decay_mode=first.weight_decay_mode, **options)
    results = [
        train_and_finalize(optimizer, [variable], [[grads[i]] for grads in steps])
        for i, (optimizer, variable) in enumerate(
            zip((first, second), make_variables(TWO), strict=True)
        )
    ]
    return [weights for both in zip(*results, strict=True) for weights in both]
