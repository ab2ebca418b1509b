"""In `fit`, against `minimize` on the whole loss."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_close, assert_same, run_python, seeded, small_data, small_model
from whole_losses import (
    CASES,
    WEIGHTS,
    X,
    Y,
    dense,
    fit,
    minimized,
    network,
    penalty,
    squared_error,
)

import tf_optim


@pytest.fixture(autouse=True)
def float64():
    keras.config.set_floatx("float64")
    yield
    keras.config.set_floatx("float32")
    keras.config.set_dtype_policy("float32")  # Keras keeps the one that the first layer has made


@pytest.mark.core
@pytest.mark.grid
@pytest.mark.parametrize(
    ("case", "options"),
    [
        *((case, {}) for case in CASES),
        ("one output", {"jit_compile": True}),
        ("one output", {"run_eagerly": True}),
        ("one output", {"steps_per_execution": 2}),
    ],
)
def test_an_epoch_of_shuffled_batches_is_one_evaluation(case, options):
    model = CASES[case][0](tf_optim.LBFGS(), **options)
    fit(model, 8, case)
    assert_close(model.get_weights(), minimized(case, 8).get_weights())


@pytest.mark.full
@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_number_of_batches_as_one_evaluation(jit_compile):
    model = network(tf_optim.LBFGS(gradient_accumulation_steps=5), jit_compile=jit_compile)
    batches = tf.data.Dataset.from_tensor_slices((X, Y)).batch(5).repeat()
    model.fit(batches, steps_per_epoch=20, epochs=2, shuffle=False, verbose=0)
    assert_close(model.get_weights(), minimized("one output", 8).get_weights())


@pytest.mark.full
def test_train_on_batch_with_a_frozen_layer():
    def frozen():
        model = network()
        model.layers[1].trainable = False
        model.compile(tf_optim.BFGS(), "mse")
        return model

    model = frozen()
    for _ in range(60):
        model.train_on_batch(X, Y)
    kernel, bias, *head = model.get_weights()
    assert_same([kernel], frozen().get_weights()[:1])
    features = np.c_[np.tanh(X @ kernel + bias), np.ones(len(X))]
    assert_close([np.vstack(head)], [np.linalg.lstsq(features, Y, rcond=None)[0]], 1e-3)


def test_validation_sees_the_best_point_and_fit_stops_at_the_minimum():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile(tf_optim.LBFGS(), "mse")
    history = fit(model, 200, validation_data=(X, Y))
    assert len(history["loss"]) < 40
    assert model.optimizer.result.converged
    assert_close([history["val_loss"]], [history["loss"]])
    assert (np.diff(history["loss"]) <= 0).all()
    expected = np.linalg.lstsq(np.c_[X, np.ones(len(X))], Y, rcond=None)[0]
    assert_close([np.vstack(model.get_weights())], [expected], 1e-3)

    # Other targets need no call of `restart`.
    fit(model, 200, y=Y + 1)
    assert_close([model.get_weights()[1]], [expected[-1] + 1], 1e-3)


def by_file(model, create, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


def by_weights(model, create, folder):
    model.save_weights(folder / "model.weights.h5")
    loaded = create()
    loaded.load_weights(folder / "model.weights.h5")
    return loaded


def by_checkpoint(model, create, folder):
    path = tf.train.Checkpoint(model).save(folder / "checkpoint")
    loaded = create()
    tf.train.Checkpoint(loaded).restore(path)
    return loaded


def by_tree(model, create, folder):
    loaded = create()
    loaded.optimizer.build(loaded.trainable_variables)
    loaded.set_state_tree(model.get_state_tree("numpy_array"))
    return loaded


@pytest.mark.core
@pytest.mark.grid
@pytest.mark.parametrize(
    ("route", "optimizer"),
    [
        (by_file, tf_optim.LBFGS),
        (by_weights, lambda: tf_optim.BFGS(self_scaled=True)),
        (by_checkpoint, tf_optim.LBFGS),
        (by_tree, tf_optim.BFGS),
    ],
)
def test_a_resumed_run_and_several_fits_equal_one_run(route, optimizer, tmp_path):
    def create():
        model = small_model(("first", "second", "head"), "net")
        model.compile(optimizer(), "mse")
        return model

    def train(model, epochs):
        model.fit(*small_data(), 5, epochs, shuffle=False, verbose=0)
        return model

    model = train(create(), 5)
    loaded = route(model, create, tmp_path)
    whole = train(create(), 11)
    for run in (model, loaded):
        assert_same(train(run, 6).get_weights(), whole.get_weights())


@pytest.mark.full
def test_replaced_weights_are_a_new_start():
    model = network(tf_optim.LBFGS())
    start = model.get_weights()
    first = fit(model, 6)["loss"]
    model.set_weights(start)
    again = fit(model, 6)["loss"]
    assert again[0] == pytest.approx(first[0])
    assert again[-1] < again[0]


@pytest.mark.full
def test_a_trial_that_is_nan_does_not_end_fit():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    model.set_weights([np.array([[0.3]])])
    model.compile(tf_optim.LBFGS(), lambda _, x: 50 * x - tf.math.log(x))
    ones = np.ones((2, 1))
    model.fit(ones, ones, epochs=50, verbose=0, callbacks=[keras.callbacks.TerminateOnNaN()])
    assert_close(model.get_weights(), [[[0.02]]], 1e-4)


@pytest.mark.full
def test_a_loss_that_changes_is_named():
    model = keras.Sequential([keras.Input((3,)), dense(4), keras.layers.Dropout(0.5), dense(1)])
    model.compile(tf_optim.LBFGS(), "mse")
    with pytest.raises(ValueError, match="Dropout"):
        fit(model, 3)

    batches = tf.data.Dataset.from_tensor_slices((X, Y)).batch(5).repeat()
    with pytest.raises(ValueError, match="steps_per_epoch"):
        network(tf_optim.LBFGS()).fit(batches, steps_per_epoch=2, epochs=5, verbose=0)


@pytest.mark.full
def test_changing_data_is_named_whatever_the_length_of_an_epoch():
    model = network(tf_optim.LBFGS(gradient_accumulation_steps=1))
    with pytest.raises(ValueError, match="data changes"):
        model.fit(X, Y, batch_size=12, epochs=5, verbose=0)


@pytest.mark.full
def test_state_from_another_loss_is_not_taken_for_a_random_loss(tmp_path):
    first = network(tf_optim.LBFGS())
    fit(first, 7)
    first.save_weights(tmp_path / "first.weights.h5")
    second = network(tf_optim.LBFGS(), loss_weights=[30.0])
    second.load_weights(tmp_path / "first.weights.h5")
    before = second.evaluate(X, Y, verbose=0)
    fit(second, 40)
    assert second.evaluate(X, Y, verbose=0) < before / 2


def test_batch_normalization_and_metrics_are_those_of_the_best_point():
    x = 3 * X + 10
    layers = [dense(2), keras.layers.BatchNormalization(), dense(1)]
    model = seeded(keras.Sequential([keras.Input((3,)), *layers]))
    model.compile(tf_optim.LBFGS(), "mse", metrics=["mse"])
    history = model.fit(
        x, Y, batch_size=len(x), epochs=12, validation_data=(x, Y), verbose=0
    ).history
    assert len(set(history["loss"][1:])) < len(history["loss"]) - 1  # it has rejected a trial
    assert_close([history["mse"], history["val_loss"]], [history["loss"]] * 2, 1e-5)
    hidden = layers[0](x).numpy()
    assert_close(layers[1].non_trainable_weights, [hidden.mean(0), hidden.var(0)], 1e-5)
    assert layers[1].momentum == 0.99


@pytest.mark.full
def test_fit_trains_again_after_the_optimizer_has_served_other_variables():
    model = network(tf_optim.LBFGS())
    fit(model, 3)
    model.optimizer.minimize(
        lambda: tf.reduce_mean((model(X) - Y) ** 2), model.layers[-1], 3, verbose=False
    )
    expected = network(tf_optim.LBFGS())
    expected.set_weights(model.get_weights())
    for run in (model, expected):
        fit(run, 5)
    assert_close(model.get_weights(), expected.get_weights())


@pytest.mark.full
def test_the_loss_is_that_of_the_gradients_which_are_applied():
    class Logging(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape(persistent=True) as tape:
                size = tf.reduce_mean(self(data[0]) ** 2)
                loss = tf.reduce_mean((self(data[0]) - data[1]) ** 2) + size
            gradients = tape.gradient(loss, self.trainable_weights)
            norm = tf.linalg.global_norm(tape.gradient(size, self.trainable_weights))
            self.optimizer.apply(gradients, self.trainable_weights)
            return {"loss": loss, "norm": norm}

    model = Logging([keras.Input((3,)), dense(1, use_bias=False)])
    model.compile(tf_optim.LBFGS())
    model.fit(X, Y, epochs=40, verbose=0)
    assert_close(model.get_weights(), [np.linalg.lstsq(X, Y, rcond=None)[0] / 2], 1e-5)


@pytest.mark.full
@pytest.mark.parametrize(("is_linear", "is_traced"), [(True, False), (False, False), (True, True)])
def test_a_step_that_adds_a_sum_of_its_own_to_a_keras_loss(is_linear, is_traced):
    """The root of a sum does not add up over batches, so each batch's counts by its examples."""

    def added(model, x):
        total = tf.reduce_sum((model(x) - 1) ** 2)
        return total if is_linear else tf.sqrt(total)

    class Adding(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = self.compute_loss(y=data[1], y_pred=self(data[0])) + added(self, data[0])
            self.optimizer.apply(
                tape.gradient(loss, self.trainable_weights), self.trainable_weights
            )
            return {"loss": loss}

    if is_traced:
        Adding.train_step = tf.function(Adding.train_step)

    def whole_loss():
        batches = np.split(X, range(5, len(X), 5))
        shares = [1 if is_linear else len(x) / len(X) for x in batches]
        terms = [share * added(expected, x) for share, x in zip(shares, batches, strict=True)]
        return tf.reduce_mean((expected(X) - Y) ** 2) + sum(terms)

    model = seeded(Adding([keras.Input((3,)), dense(1)]))
    expected = seeded(Adding([keras.Input((3,)), dense(1)]))
    model.compile(tf_optim.LBFGS(), "mse")
    fit(model, 6, shuffle=False)
    tf_optim.LBFGS().minimize(whole_loss, expected, 6, verbose=False)
    assert_close(model.get_weights(), expected.get_weights())


@pytest.mark.full
@pytest.mark.parametrize("in_a_step", [True, False])
def test_a_quotient_whose_denominator_is_learned_counts_by_its_examples(in_a_step):
    def dice(targets, outputs):
        overlap = tf.reduce_sum(outputs * targets)
        return 1 - 2 * overlap / (tf.reduce_sum(outputs**2) + tf.reduce_sum(targets**2))

    class Own(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = dice(data[1], self(data[0]))
            self.optimizer.apply(tape.gradient(loss, self.weights), self.weights)
            return {"loss": loss}

    def whole_loss():
        parts = [slice(start, start + 5) for start in range(0, len(X), 5)]
        return sum(len(X[i]) / len(X) * dice(Y[i], expected(X[i])) for i in parts)

    model = seeded((Own if in_a_step else keras.Sequential)([keras.Input((3,)), dense(1)]))
    expected = seeded(keras.Sequential([keras.Input((3,)), dense(1)]))
    model.compile(tf_optim.LBFGS(), dice)
    fit(model, 6, shuffle=False)
    tf_optim.LBFGS().minimize(whole_loss, expected, 6, verbose=False)
    assert_close(model.get_weights(), expected.get_weights())


@pytest.mark.full
def test_two_means_whose_lengths_vary_count_by_their_own_elements():
    def means(model, sources, targets):
        return tf.reduce_mean((model(sources) - 1) ** 2) + tf.reduce_mean((model(targets) + 2) ** 2)

    class Own(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = means(self, *data[0])
            self.optimizer.apply(tape.gradient(loss, self.weights), self.weights)
            return {"loss": loss}

    # Each batch has one example. The longest source goes with the shortest target.
    sources = np.split(X[None], [2, 7], axis=1)
    targets = np.split(X[None] ** 2, [15, 21], axis=1)
    sequences = tf.TensorSpec((None, None, 3), "float64")
    batches = tf.data.Dataset.from_generator(
        lambda: ((pair,) for pair in zip(sources, targets, strict=True)),
        output_signature=((sequences, sequences),),
    ).apply(tf.data.experimental.assert_cardinality(3))

    model = seeded(Own([keras.Input((None, 3)), dense(1)]))
    expected = seeded(Own([keras.Input((None, 3)), dense(1)]))
    model.compile(tf_optim.LBFGS())
    model.fit(batches, epochs=6, shuffle=False, verbose=0)
    tf_optim.LBFGS().minimize(
        lambda: means(expected, X[None], X[None] ** 2), expected, 6, verbose=False
    )
    assert_close(model.get_weights(), expected.get_weights())


@pytest.mark.full
def test_a_model_that_is_compiled_again_may_have_a_mean_in_place_of_a_sum():
    model = network(tf_optim.LBFGS(), 2, loss=[squared_error(), squared_error("sum")])
    fit(model, 1, y=[Y, Y])
    model.compile(model.optimizer, [squared_error(), squared_error("mean_with_sample_weight")])
    first, second = ((output - Y)[:, 0] ** 2 for output in model(X))
    expected = np.mean(first) + np.average(second, weights=WEIGHTS) + penalty(model)
    history = fit(model, 1, "two outputs")
    assert_close(history["loss"], [expected])


@pytest.mark.full
def test_a_model_in_the_old_h5_format_loads(tmp_path):
    model = network(tf_optim.LBFGS())
    fit(model, 3)
    model.save(tmp_path / "model.h5")
    assert_same(keras.models.load_model(tmp_path / "model.h5").get_weights(), model.get_weights())


@pytest.mark.parametrize(
    ("callback", "error", "text"),
    [
        (keras.callbacks.ReduceLROnPlateau, ValueError, "Remove ReduceLROnPlateau"),
        (tf_optim.callbacks.OptimizerMonitor, TypeError, "LBFGS has no averages or updates"),
    ],
)
def test_a_callback_that_cannot_work_is_refused_before_the_first_step(callback, error, text):
    model = network(tf_optim.LBFGS())
    with pytest.raises(error, match=text):
        fit(model, 3, callbacks=[callback()])
    assert model.optimizer.result is None


def test_mixed_precision_is_refused():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, dtype="mixed_float16")])
    with pytest.raises(ValueError, match="computes in float16"):
        model.compile(tf_optim.LBFGS(), "mse")


ON_REPLICAS = """
import tensorflow as tf
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
import keras, tf_optim
keras.config.set_floatx("float64")
from helpers import assert_close
from whole_losses import CASES, X, Y, fit, minimized

strategy = tf_optim.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
for case, (build, _, _) in CASES.items():
    with strategy.scope():
        model = build(tf_optim.LBFGS())
    fit(model, 8, case, batch_size=11)  # in the last batch, one replica has no example
    assert_close(model.get_weights(), minimized(case, 8).get_weights())
with strategy.scope():
    x = tf.Variable([3.0, 1.0])
    tf_optim.LBFGS().minimize(lambda: tf.reduce_sum((x - 2) ** 2), x, verbose=False)
    assert_close(strategy.experimental_local_results(x), [[2, 2], [2, 2]])

    norm = keras.layers.BatchNormalization()
    model = keras.Sequential([keras.Input((3,)), norm, keras.layers.Dense(1)])
    model.compile(tf_optim.LBFGS(), "mse")
model.fit(X, Y, batch_size=11, epochs=4, shuffle=False, verbose=0)
assert_close([norm.moving_mean], [X.mean(0)])
assert norm.momentum == 0.99
print("all agree")
"""


@pytest.mark.full
def test_two_replicas():
    assert "all agree" in run_python("-c", ON_REPLICAS)
