"""The factory's recipes lower a small CNN's loss under a MirroredStrategy. test_replicas.py runs
this file.
"""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from devices import COUNT, strategy

import tf_optim


@pytest.fixture(scope="module")
def lenet():
    keras.utils.set_random_seed(0)
    with strategy.scope():
        layers = [keras.Input((32, 32, 1))]
        for filters in (6, 16):
            layers += [
                keras.layers.Conv2D(filters, 5, activation="relu", name=f"conv_{filters}"),
                keras.layers.MaxPool2D(),
            ]
        model = keras.Sequential(
            [*layers, keras.layers.Flatten(), keras.layers.Dense(10, name="head")]
        )

    def gradients(samples):
        with tf.GradientTape() as tape:
            logits = model(tf.fill([samples, 32, 32, 1], 0.01))
            loss = tf.reduce_mean(
                tf.nn.sparse_softmax_cross_entropy_with_logits(tf.ones([samples], tf.int32), logits)
            )
        return loss, [g / COUNT for g in tape.gradient(loss, model.trainable_variables)]

    return model, model.get_weights(), gradients


def assert_lenet_learns(lenet, samples=8 // COUNT, graph=True, params=None, **options):
    model, start, gradients = lenet
    model.set_weights(start)
    with strategy.scope():
        optimizer = tf_optim.create_optimizer(
            params or model, **{"lr": 0.01, "weight_decay": 1e-5, **options}
        )

    def step():
        strategy.run(
            lambda: optimizer.apply([optimizer.scale_loss(g) for g in gradients(samples)[1]])
        )

    before, step = (
        float(gradients(samples)[0]),
        tf.function(step, autograph=False) if graph else step,
    )
    for _ in range(10):
        step()
    assert float(gradients(samples)[0]) < before


RATES, DECAYS, SCALES = (
    np.geomspace(1e-4, 0.2, 6),
    np.geomspace(1e-5, 0.05, 6),
    np.linspace(0.1, 1, 6),
)
RECIPES = [
    *(
        {"opt": o, "nesterov": n, "filter_bias_and_bn": f}
        for o in ("sgd", "momentum")
        for n in (False, True)
        for f in (False, True)
    ),
    *(
        {"opt": o, "samples": n}
        for o in ("adam", "adamW", "rmsprop", "adagrad")
        for n in (1, 2, 4, 8, 16)
    ),
    *({"opt": "momentum", "momentum": m} for m in (0.1, 0.5, 0.99)),
    *(
        {
            "opt": "adamW",
            "lr": RATES[i],
            "weight_decay": DECAYS[(i + 3) % 6],
            "loss_scale": SCALES[5 - i],
        }
        for i in range(6)
    ),
]


@pytest.mark.parametrize("options", RECIPES, ids=str)
def test_lenet(lenet, options):
    assert_lenet_learns(lenet, **options)


@pytest.mark.parametrize("graph", [False, True])
def test_lenet_with_groups(lenet, graph):
    variables = lenet[0].trainable_variables
    groups = [
        {"params": variables[4:], "lr": 0.005},
        {"params": variables[:4], "weight_decay": 0.01, "grad_centralization": True},
        {"order_params": variables},
    ]
    assert_lenet_learns(lenet, graph=graph, params=groups, opt="momentum")


@pytest.mark.slow
@pytest.mark.parametrize(("rate", "decay", "scale"), list(itertools.product(RATES, DECAYS, SCALES)))
def test_lenet_grid(lenet, rate, decay, scale):
    assert_lenet_learns(lenet, opt="adamW", lr=rate, weight_decay=decay, loss_scale=scale)
