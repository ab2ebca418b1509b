"""Random models, losses and masks, whose `fit` over micro-batches and replicas must equal one batch
on one device.

The reference is Keras's own SGD on the whole batch, which none of tf_optim's hooks touch.
"""

import contextlib
import os
from dataclasses import dataclass

import keras
import numpy as np
import tensorflow as tf
from helpers import assert_close, seeded

import tf_optim

CASES = int(os.environ.get("BATCH_CASES", 6))
VOCABULARY, LENGTH, CLASSES = 9, 5, 3
REDUCTIONS = ["sum_over_batch_size", "mean", "sum", "mean_with_sample_weight"]


def masked_mean(y, y_pred):
    """As the guides for sequence models write it."""
    mask = keras.ops.cast(y != 0, "float32")
    losses = keras.losses.sparse_categorical_crossentropy(y, y_pred, from_logits=True)
    return keras.ops.divide_no_nan(keras.ops.sum(losses * mask), keras.ops.sum(mask))


class Penalty(keras.Layer):
    def __init__(self):
        super().__init__()
        self.supports_masking = True

    def call(self, x):
        self.add_loss(0.3 * keras.ops.mean(x**2))
        return x


class OwnLoss(keras.Model):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        first = keras.tree.flatten(y_pred)[0]
        own = keras.ops.mean(first**2) + 0.01 * keras.ops.sum(keras.ops.abs(first))
        return 0.5 * super().compute_loss(x, y, y_pred, sample_weight, training) + own + 1.0


class OwnStep(keras.Model):
    def train_step(self, data):
        x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
        with tf.GradientTape() as tape:
            loss = self.compute_loss(x, y, self(x, training=True), weights)
            scaled = self.optimizer.scale_loss(loss)
        self.optimizer.apply(tape.gradient(scaled, self.trainable_weights), self.trainable_weights)
        return {"own_loss": loss}


def adding(remainder):
    """Returns a class whose step adds something to Keras's loss, outside `compute_loss`."""

    class Adding(keras.Sequential):
        def train_step(self, batch):
            x, y = batch
            with tf.GradientTape() as tape:
                output = self(x)
                total = remainder(self, self.compute_loss(y=y, y_pred=output), x, output)
            self.optimizer.apply(tape.gradient(total, self.weights), self.weights)
            return {"loss": 0.0}

    return Adding


def mean_where_positive(x, output):
    mask = tf.cast(x > 0, tf.float32)
    return tf.math.divide_no_nan(tf.reduce_sum(mask * output**2), tf.reduce_sum(mask))


# Each takes the model, Keras's loss, and a batch's inputs and outputs.
REMAINDERS = {
    "regularizer": lambda model, loss, x, z: 0.5 * loss + tf.reduce_sum(model.weights[0] ** 2),
    "mean": lambda model, loss, x, z: loss + tf.reduce_mean(z**2),
    "sum": lambda model, loss, x, z: loss + 0.1 * tf.reduce_sum(z**2),
    "masked_mean": lambda model, loss, x, z: loss + mean_where_positive(x, z),
    "tensorflow_s": lambda model, loss, x, z: (
        loss
        + tf.nn.compute_average_loss(tf.reduce_sum(z**2, 1))
        + tf.nn.scale_regularization_loss(model.weights[0] ** 2)
    ),
    "learned_weight": lambda model, loss, x, z: (
        tf.exp(-model.weights[1][0]) * loss + model.weights[1][0]
    ),
    "warm_up": lambda model, loss, x, z: tf.cond(
        tf.reduce_all(model.weights[0] < 100), lambda: loss + tf.reduce_mean(z**2), lambda: loss
    ),
    "weighted_stack": lambda model, loss, x, z: (
        tf.reduce_sum(tf.stack([loss, tf.reduce_mean(z**2)]) * [0.5, 0.2]) + 0.1 * tf.reduce_sum(z)
    ),
}


class TracedStep(adding(REMAINDERS["masked_mean"])):
    @tf.function
    def train_step(self, batch):
        return super().train_step(batch)


class TracedSum(keras.Sequential):
    @tf.function
    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        errors = y - y_pred
        if tf.reduce_all(y >= 0):  # this needs AutoGraph
            errors *= 0.2
        return tf.reduce_sum(errors**2)


class TracedLoss(keras.Loss):
    @tf.function
    def call(self, y_true, y_pred):
        return mean_where_positive(y_true - 0.5, y_true - y_pred)


@tf.function
def traced_masked_mean(y_true, y_pred):
    return mean_where_positive(y_true - 0.5, y_true - y_pred)


@tf.function(input_signature=[tf.TensorSpec([None, 3])] * 2 + [tf.TensorSpec([])])
def traced_with_a_signature(y_true, y_pred, delta=1):
    return tf.reduce_sum(tf.sqrt((y_true - y_pred) ** 2 + tf.square(delta)))


class TracedWithAnArray(keras.Sequential):
    @tf.function
    def compute_loss(self, x, y, scales):
        scale = scales[tf.argmax(self.weights[0][0])]
        return scale * tf.reduce_sum((self(x) - y) ** 2)

    def train_step(self, batch):
        with tf.GradientTape() as tape:
            loss = self.compute_loss(*batch, np.float32([0.1, 0.2, 0.3]))
        self.optimizer.apply(tape.gradient(loss, self.weights), self.weights)
        return {"loss": loss}


# A model's class and its loss, of which one has a `tf.function`.
TRACED = {
    "train_step": (TracedStep, "mse"),
    "compute_loss": (TracedSum, None),
    "loss_object": (keras.Sequential, TracedLoss()),
    "function": (keras.Sequential, traced_masked_mean),
    "signature": (keras.Sequential, traced_with_a_signature),
    "array": (TracedWithAnArray, None),
}


@dataclass
class Case:
    seed: int

    def __post_init__(self):
        rng = np.random.default_rng(self.seed)

        def pick(*choices):
            return choices[rng.integers(len(choices))]

        self.outputs = pick(
            ["tokens"], ["tokens"], ["score"], ["tokens", "score"], ["score", "tags", "tokens"]
        )
        self.reductions = {name: pick(*REDUCTIONS) for name in self.outputs}
        self.mask = pick(None, "mask_zero", "mask_zero", "ignore_class", "by_hand")
        self.has_weights = pick(False, True) and self.mask != "by_hand"
        self.extra = pick(None, None, "regularizer", "activity", "add_loss")
        self.kind = pick(keras.Model, keras.Model, keras.Model, OwnLoss, OwnStep)
        self.length = pick(LENGTH, None)
        self.sizes = [int(size) for size in rng.integers(1, 7, size=rng.integers(1, 4))]
        self.lazy = pick(False, True)
        self.wrapper = pick(None, None, tf_optim.LossScaleOptimizer)
        self.is_static = pick(False, True)  # whether a trace knows the size of its batch

    def model(self, optimizer, **options):
        ids = keras.Input((self.length,), dtype="int32")
        x = keras.layers.Embedding(VOCABULARY, 4, mask_zero=self.mask == "mask_zero")(ids)
        regularizers = {
            "kernel_regularizer": keras.regularizers.L2(0.2) if self.extra else None,
            "activity_regularizer": keras.regularizers.L2(0.05)
            if self.extra == "activity"
            else None,
        }
        x = keras.layers.Dense(4, "tanh", **regularizers)(x)
        x = Penalty()(x) if self.extra == "add_loss" else x
        outputs, losses = {}, {}
        for name, reduction in self.reductions.items():
            if name == "score":
                outputs[name] = keras.layers.Dense(1, name=name)(
                    keras.layers.GlobalAveragePooling1D()(x)
                )
                losses[name] = keras.losses.MeanSquaredError(reduction=reduction)
                continue
            outputs[name] = keras.layers.Dense(CLASSES, name=name)(x)
            ignored = 0 if self.mask == "ignore_class" else None
            losses[name] = keras.losses.SparseCategoricalCrossentropy(True, ignored, reduction)
            losses[name] = masked_mean if self.mask == "by_hand" else losses[name]
        model = seeded(self.kind(ids, self._packed(outputs)), self.seed)
        weights = (
            {"loss_weights": dict(zip(self.outputs, (1.0, 0.4, 2.0), strict=False))}
            if len(outputs) > 1
            else {}
        )
        model.compile(optimizer, self._packed(losses), **weights, **options)
        return model

    def _packed(self, by_output):
        return by_output if len(self.outputs) > 1 else by_output[self.outputs[0]]

    def data(self, seed):
        rng, count = np.random.default_rng([self.seed, seed]), sum(self.sizes)
        ids = rng.integers(1, VOCABULARY, (count, LENGTH), "int32")
        ids *= np.arange(LENGTH) < rng.integers(1, LENGTH + 1, (count, 1))
        y, weights = {}, {}
        for name in self.outputs:
            shape = (count,) if name == "score" else ids.shape
            labels = rng.integers(CLASSES, size=ids.shape, dtype="int32") * (ids > 0)
            y[name] = rng.normal(size=(count, 1)).astype("f") if name == "score" else labels
            weights[name] = rng.choice([0, 0.5, 1, 3], shape).astype("f")
        return (ids, self._packed(y), self._packed(weights))[: 2 + self.has_weights]

    def batches(self, sizes):
        """Two updates' worth."""
        parts = []
        for data in map(self.data, range(2)):
            for end, size in zip(np.cumsum(sizes), sizes, strict=True):
                parts.append(
                    keras.tree.map_structure(
                        lambda x, end=end, size=size: x[end - size : end], data
                    )
                )
        static = sizes[0] if self.is_static and len(set(sizes)) == 1 else None
        spec = keras.tree.map_structure(
            lambda x: tf.TensorSpec((static, *x.shape[1:]), x.dtype), parts[0]
        )
        dataset = tf.data.Dataset.from_generator(lambda: iter(parts), output_signature=spec)
        return dataset.apply(tf.data.experimental.assert_cardinality(len(parts)))

    def results(self, model, sizes):
        """The weights, and the logged losses where a batch is the same on both sides."""
        whole = self.batches([sum(self.sizes)])
        logs = model.fit(
            self.batches(sizes), validation_data=whole, shuffle=False, verbose=0
        ).history
        logged = [
            logs[name] for name in sorted(logs) if len(self.sizes) == 1 or name.startswith("val_")
        ]
        return [*model.get_weights(), *logged]

    def expected(self):
        return self.results(self.model(keras.optimizers.SGD(0.05)), [sum(self.sizes)])

    def got(self, strategy=None, **options):
        with strategy.scope() if strategy else contextlib.nullcontext():
            steps = len(self.sizes) if len(self.sizes) > 1 else None
            optimizer = tf_optim.SGD(0.05, gradient_accumulation_steps=steps, lazy=self.lazy)
            model = self.model(self.wrapper(optimizer) if self.wrapper else optimizer, **options)
        return self.results(model, self.sizes)

    def check(self, strategy=None, **options):
        print(vars(self))
        assert_close(self.got(strategy, **options), self.expected(), 1e-5)
