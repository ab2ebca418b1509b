"""`fit` and its relatives on $REPLICAS replicas give what one device gives."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from devices import COUNT, KIND
from helpers import assert_close, named, seeded
from whole_batches import CASES, REMAINDERS, TRACED, Case, adding

import tf_optim

strategy = tf_optim.distribute.MirroredStrategy([f"{KIND}:{i}" for i in range(COUNT)])


@pytest.mark.parametrize("seed", range(100 * COUNT, 100 * COUNT + CASES))
def test_a_random_split_of_a_random_model(seed):
    Case(seed).check(strategy)


def on_both(new, run):
    """What `run` gives, and the weights after it, on the replicas and on one device with Keras's
    optimizer.
    """
    with strategy.scope():
        model = new(tf_optim.SGD(0.1))
    alone = new(keras.optimizers.SGD(0.1))
    return [[run(each), *each.get_weights()] for each in (model, alone)]


X = np.random.default_rng(0).normal(size=(7, 3)).astype("f")


def dense_model(optimizer, loss=None, kind=keras.Sequential, **options):
    model = seeded(kind([keras.Input((3,)), keras.layers.Dense(3, kernel_regularizer="l2")]))
    model.compile(optimizer, loss, **options)
    return model


def fit_unevenly(model):
    return model.fit(X, X**2, batch_size=4, epochs=2, shuffle=False, verbose=0).history["loss"]


def shared_count(y):
    count = tf.cast(tf.shape(y)[0], tf.float32)
    return tf.distribute.get_replica_context().all_reduce("SUM", count)


OWN_LOSSES = {
    "mean": lambda model, y, errors: keras.ops.mean(errors) + sum(model.losses),
    "sum": lambda model, y, errors: 0.1 * keras.ops.sum(errors),
    "sum_by_size": lambda model, y, errors: (
        keras.ops.sum(errors) / keras.ops.cast(keras.ops.shape(y)[0], "float32")
    ),
    "global_batch": lambda model, y, errors: keras.ops.sum(errors) / 8,
    "shared_count": lambda model, y, errors: keras.ops.sum(errors) / shared_count(y),
    "tensorflow_s": lambda model, y, errors: (
        tf.nn.compute_average_loss(errors) + tf.nn.scale_regularization_loss(tf.add_n(model.losses))
    ),
    "mean_then_sum": lambda model, y, errors: keras.ops.sum(keras.ops.mean(errors, 0)),
    "sum_then_mean": lambda model, y, errors: keras.ops.mean(keras.ops.sum(errors, 0)),
    "global_batch_of_two_columns": lambda model, y, errors: keras.ops.sum(errors[:, :2]) / 4,
    "loss_object": lambda model, y, errors: keras.losses.Huber()(y, errors),
    "traced": lambda model, y, errors: tf.function(lambda *both: keras.losses.Huber()(*both))(
        y, errors
    ),
}


@pytest.mark.parametrize("loss", OWN_LOSSES.values(), ids=OWN_LOSSES)
def test_a_compute_loss_of_the_user_s(loss):
    class Own(keras.Sequential):
        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            return loss(self, y, (y - y_pred) ** 2)

    assert_close(*on_both(lambda optimizer: dense_model(optimizer, kind=Own), fit_unevenly))


@pytest.mark.parametrize("name", TRACED)
def test_a_step_or_a_loss_that_is_a_tf_function(name):
    kind, loss = TRACED[name]
    assert_close(*on_both(lambda optimizer: dense_model(optimizer, loss, kind), fit_unevenly))


class SeveralLosses(keras.Sequential):
    def compute_loss(self, x, y):
        return {"loss": keras.losses.Huber()(y, self(x)), "size": keras.ops.mean(self(x) ** 2)}

    def train_step(self, batch):
        with tf.GradientTape() as tape:
            losses = self.compute_loss(*batch)
            total = losses["loss"] + losses["size"]
        self.optimizer.apply(tape.gradient(total, self.weights), self.weights)
        return {"loss": total, "size": losses["size"]}


class CallsKerasSStep(keras.Sequential):
    def train_step(self, batch):
        return super().train_step(batch)


class PassesItsWeight(keras.Sequential):
    """`compute_loss` has weighed the replicas already, so `weight` must not do it again."""

    def train_step(self, batch):
        with tf.GradientTape() as tape:
            loss = self.compute_loss(*batch, self(batch[0]))
        options = (
            {"weight": tf.shape(batch[0])[0]}
            if isinstance(self.optimizer, tf_optim.Optimizer)
            else {}
        )
        self.optimizer.apply(tape.gradient(loss, self.weights), self.weights, **options)
        return {"own_loss": loss, "loss": 0.0}


@pytest.mark.parametrize("kind", [SeveralLosses, CallsKerasSStep, PassesItsWeight])
def test_a_train_step_of_the_user_s_trains_and_logs_as_on_one_device(kind):
    assert_close(
        *on_both(
            lambda optimizer: dense_model(
                optimizer, None if kind is SeveralLosses else "mse", kind
            ),
            fit_unevenly,
        )
    )


def fit_with_a_last_batch_of_one(model):
    x = np.concatenate([X, -2 * X[:4]])
    return model.fit(x, x**2, batch_size=5, shuffle=False, verbose=0).history["loss"]


@pytest.mark.parametrize(
    ("name", "is_eager"),
    [*((name, False) for name in REMAINDERS), ("regularizer", True), ("tensorflow_s", True)],
)
def test_what_a_step_adds_to_keras_s_loss_counts_as_on_one_device(name, is_eager):
    def new(optimizer):
        return dense_model(optimizer, "mse", adding(REMAINDERS[name]), run_eagerly=is_eager)

    assert_close(*on_both(new, fit_with_a_last_batch_of_one))


@pytest.mark.parametrize("name", ["regularizer", "mean", "warm_up"])
def test_it_does_under_lbfgs_too(name):
    kind = adding(REMAINDERS[name])
    with strategy.scope():
        model = dense_model(tf_optim.LBFGS(), "mse", kind)
    model.fit(X, X**2, batch_size=6, epochs=4, shuffle=False, verbose=0)

    alone = dense_model(keras.optimizers.SGD(), "mse")

    def whole_loss():
        output = alone(X)
        return REMAINDERS[name](alone, alone.compute_loss(y=X**2, y_pred=output), X, output)

    result = tf_optim.LBFGS().minimize(whole_loss, alone, 4, verbose=False)
    assert_close(
        [model.optimizer.result.loss, *model.get_weights()], [result.loss, *alone.get_weights()]
    )


class Gan(keras.Model):
    """Adds a gradient penalty, a regularizer and an L1 distance to its two losses."""

    def __init__(self, new_optimizer):
        super().__init__()
        self.generator = dense_model(None)
        self.critic = dense_model(None)
        self.for_generator = new_optimizer()
        self.for_critic = new_optimizer()
        self.built = True

    def train_step(self, batch):
        noise, real = batch
        error = keras.losses.BinaryCrossentropy(from_logits=True)
        ones = tf.ones_like(real)
        with tf.GradientTape(persistent=True) as tape:
            fake = self.generator(noise)
            with tf.GradientTape() as inner:
                inner.watch(real)
                of_real = tf.tanh(self.critic(real))
            penalty = tf.reduce_mean(inner.gradient(of_real, real) ** 2)
            of_fake = tf.tanh(self.critic(fake))
            critic_loss = (error(ones, of_real) + error(0 * ones, of_fake)) / 2
            critic_loss += 3 * penalty + sum(self.critic.losses)
            generator_loss = error(ones, of_fake) + tf.reduce_mean(tf.abs(fake - real))
        of_critic = tape.gradient(critic_loss, self.critic.weights)
        of_generator = tape.gradient(generator_loss, self.generator.weights)
        self.for_critic.apply(of_critic, self.critic.weights)
        self.for_generator.apply(of_generator, self.generator.weights)
        return {}


def test_a_gan_with_accumulation():
    with strategy.scope():
        model = Gan(lambda: tf_optim.SGD(0.1, gradient_accumulation_steps=2))
        model.compile()
    alone = Gan(lambda: keras.optimizers.SGD(0.1))
    alone.compile()
    model.fit(X, X**2, batch_size=4, epochs=2, shuffle=False, verbose=0)
    alone.fit(X, X**2, batch_size=7, epochs=2, shuffle=False, verbose=0)
    assert_close(model.get_weights(), alone.get_weights())


def test_a_replica_without_examples_logs_the_others_loss():
    def fit(model):
        return model.fit(X, X**2, batch_size=6, shuffle=False, verbose=0).history["loss"]

    assert_close(*on_both(lambda optimizer: dense_model(optimizer, None, SeveralLosses), fit))


class AddsALoss(keras.Layer):
    def __init__(self, loss):
        super().__init__()
        self.own_loss = loss

    def call(self, x):
        self.add_loss(self.own_loss(0 * x, x))
        return x


class ReadsItsLossesLater(keras.Sequential):
    def train_step(self, batch):
        with tf.GradientTape() as tape:
            loss = keras.losses.Huber()(batch[1], self(batch[0]))
            loss += sum(self.losses)
        self.optimizer.apply(tape.gradient(loss, self.weights), self.weights)
        return {"loss": 0.0}


@pytest.mark.parametrize(
    ("kind", "loss"),
    [
        (keras.Sequential, keras.losses.MeanSquaredError()),
        (ReadsItsLossesLater, lambda _, x: tf.reduce_sum(x**2)),
        (adding(REMAINDERS["mean"]), keras.losses.MeanSquaredError()),
    ],
    ids=["a_loss_object", "read_after_an_exchange", "a_loss_object_in_a_user_s_step"],
)
def test_a_loss_that_a_layer_adds(kind, loss):
    def new(optimizer):
        model = seeded(kind([keras.Input((3,)), keras.layers.Dense(3), AddsALoss(loss)]))
        model.compile(optimizer, "mse")
        return model

    assert_close(*on_both(new, fit_unevenly))


def test_a_mean_that_is_divided_by_the_number_of_replicas_warns():
    class Divides(keras.Sequential):
        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            return keras.ops.mean(y_pred) / COUNT

    with strategy.scope():
        model = dense_model(tf_optim.SGD(), kind=Divides)
    with pytest.warns(UserWarning, match="remove the division"):
        fit_unevenly(model)


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_train_on_batch_and_the_logs_of_an_uneven_batch(reduction):
    def run(model):
        return [model.train_on_batch(X, X**2), model.test_on_batch(X, X**2), *fit_unevenly(model)]

    assert_close(
        *on_both(
            lambda optimizer: dense_model(optimizer, keras.losses.Huber(reduction=reduction)), run
        )
    )


def test_a_masked_loss_with_very_different_lengths():
    ids = np.random.default_rng(0).integers(1, 9, (4, 16)) * (
        np.arange(16) < [[16], [16], [2], [2]]
    )

    def new(optimizer):
        table = keras.layers.Embedding(9, 9, mask_zero=True)
        model = seeded(keras.Sequential([keras.Input((16,), dtype="int32"), table]))
        model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        return model

    assert_close(
        *on_both(new, lambda model: model.fit(ids, ids, shuffle=False, verbose=0).history["loss"])
    )


def test_dropout_draws_another_mask_on_each_replica_and_in_each_step():
    with strategy.scope():
        dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        model = keras.Sequential([keras.Input((2000,)), keras.layers.Dropout(0.5, seed=1), dense])
        model.compile(tf_optim.SGD(1.0), lambda y, y_pred: -y_pred[:, 0])
    model.fit(np.ones((2 * COUNT, 2000)), np.ones(2 * COUNT), batch_size=COUNT, verbose=0)
    kept = dense.kernel.numpy() * COUNT / 2  # the number of masks that kept each input
    assert kept.var() == pytest.approx(2 * COUNT / 4, rel=0.15)  # binomial


def test_replicas_of_a_custom_loop_pass_weights():
    with strategy.scope():
        optimizer, w = tf_optim.SGD(1.0, gradient_accumulation_steps=2), named("w", 0.0)
    gradients, weights = np.random.default_rng(0).uniform(1, 9, (2, 2, COUNT)).astype("f")

    @tf.function
    def step(gradients, weights):
        def on_replica():
            replica = tf.distribute.get_replica_context().replica_id_in_sync_group
            optimizer.apply([gradients[replica]], [w], weight=weights[replica])

        strategy.run(on_replica)

    for micro_batch in zip(gradients, weights, strict=True):
        step(*micro_batch)
    assert_close([w], [-np.average(gradients, weights=weights)])
