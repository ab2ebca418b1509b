"""Models for quasi-Newton optimizers in `fit`, each with its whole loss written out."""

import keras
import numpy as np
import tensorflow as tf
from helpers import seeded

import tf_optim

X = np.random.default_rng(0).normal(size=(23, 3))
Y = np.sin(X[:, :1]) * X[:, 1:2]
WEIGHTS = np.linspace(0.1, 2, len(X))


def dense(units, *args, **options):
    return keras.layers.Dense(units, *args, dtype="float64", **options)


def network(optimizer=None, outputs=1, **options):
    x = keras.Input((3,), dtype="float64")
    hidden = dense(4, "tanh", kernel_regularizer=keras.regularizers.L2(2**-6))(x)
    heads = [dense(1)(hidden) for _ in range(outputs)]
    model = seeded(keras.Model(x, heads if outputs > 1 else heads[0]))
    model.compile(optimizer, **{"loss": squared_error(), **options})
    return model


def squared_error(reduction="sum_over_batch_size"):
    return keras.losses.MeanSquaredError(reduction, dtype="float64")


def penalty(model):
    return 2**-6 * tf.reduce_sum(model.weights[0] ** 2)


def two_outputs(optimizer):
    """One is a sum, and the other a mean with sample weights."""
    losses = [squared_error("sum"), squared_error("mean_with_sample_weight")]
    return network(optimizer, 2, loss=losses, loss_weights=[0.25, 2.0])


def loss_of_two_outputs(model):
    first, second = ((output - Y)[:, 0] ** 2 for output in model(X))
    mean = tf.reduce_sum(WEIGHTS * second) / WEIGHTS.sum()
    return 0.25 * tf.reduce_sum(first) + 2 * mean + penalty(model)


class OwnLoss(keras.Model):
    """It is built in its first step, and computes its loss there."""

    def __init__(self, optimizer):
        super().__init__(dtype="float64")
        self.hidden = dense(4, "tanh", kernel_initializer=keras.initializers.HeNormal(1))
        self.out = dense(1, kernel_initializer=keras.initializers.HeNormal(2))
        self.compile(optimizer)

    def call(self, x):
        return self.out(self.hidden(x))

    def reduced(self, squares, targets):
        return tf.reduce_mean(squares)

    def train_step(self, batch):
        targets = tf.cast(batch[1], "float64")
        with tf.GradientTape() as tape:
            loss = self.reduced((self(batch[0]) - targets) ** 2, targets)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


class OwnTerms(OwnLoss):
    """Its loss has a sum, a mean, a masked mean and a regularizer."""

    def reduced(self, squares, targets):
        mask = tf.cast(targets > 0, "float64")
        masked = tf.math.divide_no_nan(tf.reduce_sum(mask * squares), tf.reduce_sum(mask))
        return 0.25 * tf.reduce_sum(squares) + tf.reduce_mean(squares**2) + masked + penalty(self)


CASES = {
    "one output": (network, lambda model: tf.reduce_mean((model(X) - Y) ** 2) + penalty(model), {}),
    "two outputs": (
        two_outputs,
        loss_of_two_outputs,
        {"y": [Y, Y], "sample_weight": [np.ones(len(X)), WEIGHTS]},
    ),
    "own loss": (OwnLoss, lambda model: tf.reduce_mean((model(X) - Y) ** 2), {}),
    "own terms": (OwnTerms, lambda model: model.reduced((model(X) - Y) ** 2, Y), {}),
}


def minimized(case, evaluations):
    """The model after `minimize` on its whole loss."""
    build, loss, _ = CASES[case]
    model = build(tf_optim.LBFGS())
    model(X)
    tf_optim.LBFGS().minimize(lambda: loss(model), model, evaluations, verbose=False)
    return model


def fit(model, epochs, case="one output", **options):
    arguments = {"y": Y, "batch_size": 5, "verbose": 0, **CASES[case][2], **options}
    return model.fit(X, epochs=epochs, **arguments).history
