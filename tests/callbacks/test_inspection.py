"""`OptimizerMonitor` and `find_learning_rate`."""

import csv

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    assert_close,
    assert_same,
    compiled,
    fit,
    seeded,
    small_data,
    small_model,
    values,
)
from problems import expected_logs, monitored_model
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tf_optim
from tf_optim.callbacks import OptimizerMonitor


def test_the_monitor_s_figures_reach_history_csv_and_tensorboard(tmp_path):
    model, expected = monitored_model(loss_scale_factor=8), expected_logs(1.5)
    loggers = [
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.TensorBoard(tmp_path),
    ]
    history = fit(model, callbacks=[OptimizerMonitor(), *loggers]).history
    assert 0 < expected["clipped_share"] < 1
    assert {key: history[key][0] for key in expected} == pytest.approx(expected, rel=1e-4)
    (row,) = csv.DictReader((tmp_path / "log.csv").read_text().splitlines())
    assert {key: float(row[key]) for key in expected} == pytest.approx(expected, rel=1e-4)
    assert (
        "epoch_top/update_ratio"
        in EventAccumulator(str(tmp_path / "train")).Reload().Tags()["tensors"]
    )


def operations_in_a_step(model):
    graph = (
        tf.function(model.train_step)
        .get_concrete_function(tuple(map(tf.constant, small_data())))
        .graph
    )
    graph = graph.as_graph_def()
    return len(graph.node) + sum(len(function.node_def) for function in graph.library.function)


def test_the_monitor_joins_a_traced_model_changes_nothing_and_leaves_no_cost():
    watched, plain = (
        compiled(small_model(), tf_optim.Adam(clipvalue=1e-6, skip_nonfinite=True))
        for _ in range(2)
    )
    x, y = small_data()
    y[0] = np.nan
    for model, callbacks in ((watched, [OptimizerMonitor()]), (plain, [])):
        fit(model)
        fit(model, data=(x, y), callbacks=callbacks)
    assert (watched.history.history["skipped_steps"], watched.history.history["clipped_share"]) == (
        [1],
        [1],
    )
    assert_close(watched.get_weights(), plain.get_weights(), 1e-7)
    assert operations_in_a_step(watched) == operations_in_a_step(plain)


@pytest.mark.grid
@pytest.mark.parametrize("per_execution", [1, 3])
def test_the_monitor_counts_the_steps_that_keras_s_wrapper_skips(per_execution):
    optimizer, (x, y) = keras.optimizers.LossScaleOptimizer(tf_optim.SGD()), small_data()
    y[[0, 15]] = np.nan  # in two of the four batches
    model = compiled(small_model(), optimizer, steps_per_execution=per_execution)
    assert fit(model, 2, (x, y), callbacks=[OptimizerMonitor()]).history["skipped_steps"] == [2, 4]
    with pytest.warns(UserWarning, match="nothing is being trained"):
        fit(model, data=(x, y * np.nan))


def test_a_skip_is_counted_where_it_undoes_the_scale_s_growth():
    optimizer, (x, y) = (
        keras.optimizers.LossScaleOptimizer(tf_optim.SGD(), dynamic_growth_steps=3),
        small_data(),
    )
    y[15] = np.nan  # the second execution doubles the scale and halves it
    model = compiled(small_model(), optimizer, steps_per_execution=2)
    assert fit(model, data=(x, y), callbacks=[OptimizerMonitor()]).history["skipped_steps"] == [1]


def test_skips_are_counted_after_the_scale_has_fallen_to_zero():
    optimizer, (x, y) = keras.optimizers.LossScaleOptimizer(tf_optim.SGD()), small_data(200)
    model = compiled(small_model(), optimizer)
    with pytest.warns(UserWarning, match="nothing is being trained"):
        history = fit(
            model, data=(x, y * np.nan), batch_size=1, callbacks=[OptimizerMonitor()]
        ).history
    assert (history["skipped_steps"], float(optimizer.dynamic_scale.numpy())) == ([200], 0)


def test_data_that_ends_within_an_execution_is_no_skip():
    model = compiled(
        small_model(), keras.optimizers.LossScaleOptimizer(tf_optim.SGD()), steps_per_execution=3
    )
    data = tf.data.Dataset.from_tensor_slices(small_data()).batch(4).filter(lambda x, y: True)
    assert model.fit(data, shuffle=False, verbose=0, callbacks=[OptimizerMonitor()]).history[
        "skipped_steps"
    ] == [0]


def test_a_group_may_be_named_default():
    optimizer = tf_optim.SGD(0.25, groups=[{"name": "default", "params": "head", "lr_scale": 2}])
    history = fit(
        compiled(small_model(("a", "b", "head")), optimizer), callbacks=[OptimizerMonitor()]
    ).history
    assert (history["default/learning_rate"], history["default_rest/learning_rate"]) == (
        [0.5],
        [0.25],
    )


@pytest.mark.full
def test_the_range_test_finds_a_stable_rate_of_a_quadratic(tmp_path, capsys):
    x = np.random.default_rng(0).normal(size=(256, 3)).astype("float32")
    model = compiled(
        seeded(keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])), tf_optim.SGD()
    )
    result = tf_optim.find_learning_rate(
        model, (x, x @ np.float32([[1], [-2], [3]])), batch_size=64, max_lr=1e3
    )
    assert 0.01 < result.suggestion < 1  # the curvature is 2, so descent diverges above 1
    assert 1 < result.rates[-1] < 1e3
    assert "rate" in capsys.readouterr().out
    result.plot(tmp_path / "curve.png")
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.full
@pytest.mark.parametrize(
    "make",
    [
        lambda model: tf_optim.create_optimizer(
            model, lr=[0.1, 0.05], layer_decay=0.5, groups=[{"params": "bias", "lr": 0.1}]
        ),
        lambda model: tf_optim.LossScaleOptimizer(tf_optim.Adam(use_ema=True)),
        lambda model: keras.optimizers.Adam(),
    ],
    ids=["groups", "scaled", "keras"],
)
def test_the_range_test_leaves_everything_as_it_was(make):
    def run(test):
        layers = [
            keras.layers.Dense(3),
            keras.layers.BatchNormalization(),
            keras.layers.Dropout(0.3, seed=1),
        ]
        model = seeded(keras.Sequential([keras.Input((3,)), *layers, keras.layers.Dense(1)]))
        optimizer = make(model)
        history = fit(compiled(model, optimizer))
        if test:
            tf_optim.find_learning_rate(
                model,
                tf.data.Dataset.from_tensor_slices(small_data()).batch(4),
                steps=10,
                verbose=0,
            )
        assert (model.optimizer, model.history) == (optimizer, history)
        fit(model)
        return values([*model.variables, *optimizer.variables])

    assert_same(run(True), run(False))


class TwoOptimizers(keras.Model):
    def __init__(self):
        super().__init__()
        self.net, self.calls = small_model(), tf.Variable(0, trainable=False)
        self.second, self.others = tf_optim.Adam(0.1), {"third": keras.optimizers.Adam(0.1)}

    def call(self, x):
        return self.net(x)

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self(data[0]) - data[1]) ** 2)
        optimizers = (self.optimizer, self.second, self.others["third"])
        grads = tape.gradient(loss, [layer.weights for layer in self.net.layers])
        for optimizer, layer, own in zip(optimizers, self.net.layers, grads, strict=True):
            optimizer.apply(own, layer.weights)
        self.calls.assign_add(1)
        return {"loss": loss}


@pytest.mark.full
def test_the_range_test_spares_a_model_s_other_optimizers_and_plain_variables():
    def run(test):
        fit(model := compiled(TwoOptimizers(), tf_optim.SGD()))
        if test:
            tf_optim.find_learning_rate(model, small_data(), steps=5, verbose=0)
        fit(model)
        return values(
            [
                *model.net.weights,
                model.calls,
                model.second.iterations,
                model.others["third"].iterations,
            ]
        )

    assert_same(run(True), run(False))


def test_the_range_test_does_not_train_a_group_whose_rate_is_zero():
    optimizer = tf_optim.SGD([0.1, 0.05], groups=[{"params": "*", "lr": 0.0}])
    losses = tf_optim.find_learning_rate(
        compiled(small_model(), optimizer), small_data(), steps=5, verbose=0
    ).losses
    assert losses == pytest.approx(losses[:1] * 5)


def test_bad_input():
    with pytest.raises(ValueError, match="compiled"):
        tf_optim.find_learning_rate(small_model(), small_data())
    with pytest.raises(ValueError, match="max_lr"):
        tf_optim.find_learning_rate(monitored_model(), small_data(), min_lr=1, max_lr=0.1)
    with pytest.raises(TypeError, match="tf_optim optimizer"):
        fit(compiled(small_model(), "sgd"), callbacks=[OptimizerMonitor()])


def test_the_summary_says_what_it_leaves_out():
    model, printed = small_model(), []
    tf_optim.create_optimizer(model).summary(printed.append)
    model.layers[0].trainable = False
    tf_optim.create_optimizer(model, lr=[0.0, 0.1]).summary(printed.append)
    assert [("Frozen layers" in text, "of step 0" in text) for text in printed] == [
        (False, False),
        (True, True),
    ]
