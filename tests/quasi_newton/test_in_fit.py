"""In `fit`, against `minimize` on the whole loss."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_close, assert_same, run_python, small_data, small_model
from whole_losses import CASES, X, Y, dense, fit, minimized, network

import tf_optim


@pytest.fixture(autouse=True)
def float64():
    keras.config.set_floatx("float64")
    yield
    keras.config.set_floatx("float32")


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
from whole_losses import CASES, fit, minimized

strategy = tf_optim.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
for case, (build, _, _) in CASES.items():
    with strategy.scope():
        model = build(tf_optim.LBFGS())
    fit(model, 8, case, batch_size=11)  # in the last batch, one replica has no example
    assert_close(model.get_weights(), minimized(case, 8).get_weights())
print("all agree")
"""


@pytest.mark.full
def test_two_replicas():
    assert "all agree" in run_python("-c", ON_REPLICAS)
