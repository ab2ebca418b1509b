"""Small models of Keras 2, and data for them."""

import numpy as np
import tensorflow as tf
import tf_keras
from helpers import seeded

layers = tf_keras.layers
ROWS = 300


def table_model(rows=ROWS, **options):
    """Its two hidden layers have one shape, and automatic names."""
    ids = tf_keras.Input((3,), dtype="int32")
    vectors = layers.Flatten()(layers.Embedding(rows, 2, name="items", **options)(ids))
    hidden = layers.Dense(6, "tanh")(layers.Dense(6, "tanh")(vectors))
    return seeded(tf_keras.Model(ids, layers.Dense(1, name="head", dtype="float32")(hidden)))


def ids_and_targets(count=62, rows=ROWS):
    """Ids repeat within a batch and across batches, and the last batch of 4 is short."""
    rng = np.random.default_rng(0)
    ids = (rows * rng.random((count, 3)) ** 3).astype("int32")
    return ids, np.sin(ids.sum(1, keepdims=True)).astype("float32")


def trained(optimizer, epochs=1, model=None, compile_options=(), **options):
    model = model or table_model()
    model.compile(optimizer, "mse", **dict(compile_options))
    train(model, epochs, **options)
    return model


def train(model, epochs=1, data=None, **options):
    options = {"batch_size": 4, "shuffle": False, "verbose": 0, **options}
    return model.fit(*(data or ids_and_targets()), epochs=epochs, **options)


class OwnStep(tf_keras.Model):
    """It is built in its first step, and its `call` needs AutoGraph."""

    def __init__(self, rows=ROWS):
        super().__init__()
        start = np.random.default_rng(0).normal(size=(ROWS * 2, 4))[:rows]
        self.items = layers.Embedding(rows, 4, tf_keras.initializers.Constant(start), name="items")
        self.out = layers.Dense(1, kernel_initializer="ones")

    def call(self, ids):
        vectors = tf.reduce_sum(self.items(ids), 1)
        if tf.reduce_min(ids) < 0:
            vectors = -vectors
        return self.out(tf.tanh(vectors))

    def train_step(self, batch):
        with tf.GradientTape() as tape:
            loss = self.compiled_loss(batch[1], self(batch[0], training=True))
        variables = self.trainable_variables
        self.optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
        return {metric.name: metric.result() for metric in self.metrics}
