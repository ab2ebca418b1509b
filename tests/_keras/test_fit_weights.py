"""Which weights a model holds during and after `fit`: the ones to serve for readers, the training
ones for steps.
"""

import functools
import pickle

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
from keras.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint

import tf_optim
from tf_optim.callbacks import AveragedWeights

pytestmark = pytest.mark.core
ROWS, BATCHES = 600, 4  # more rows than a step sweeps
LAGGING = {
    "catch_up": lambda: tf_optim.AdamW(0.05, 0.1, catch_up=True),
    "schedule_free": lambda: tf_optim.ScheduleFreeAdamW(0.05),
    "swa": lambda: tf_optim.SGD(0.05, 0.9, swa_start=1),
}
each_lagging = pytest.mark.parametrize("make", LAGGING.values(), ids=LAGGING)


def table_model(kind=keras.Model):
    ids = keras.Input((1,), dtype="int32")
    rows = keras.layers.Flatten()(keras.layers.Embedding(ROWS, 3, name="table")(ids))
    return seeded(kind(ids, keras.layers.Dense(1, name="head")(rows)))


def table_data():
    rng = np.random.default_rng(0)
    return np.arange(4 * BATCHES, dtype="int32")[:, None], rng.normal(size=(4 * BATCHES, 1)).astype(
        "f"
    )


@functools.cache
def finished(make, batches):
    """The weights to serve after some batches, from a custom loop."""
    model, optimizer, (x, y) = table_model(), make(), table_data()
    model.compile(optimizer)
    for start in range(0, 4 * batches, 4):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(
                (model(x[start : start + 4], training=True) - y[start : start + 4]) ** 2
            )
        optimizer.apply(tape.gradient(loss, model.weights), model.weights)
    training = model.get_weights()
    optimizer.finalize_variable_values(model.weights)
    assert np.abs(training[0] - model.get_weights()[0]).max() > 1e-3
    return model.get_weights()


def with_weights(weights):
    model = table_model()
    model.set_weights(weights)
    return model


def at_batch(number, action):
    return LambdaCallback(
        on_train_batch_end=lambda batch, logs: action() if batch == number else None
    )


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.full
@each_lagging
def test_validation_and_a_checkpoint_at_the_end_of_an_epoch(make, tmp_path):
    model, (x, y), expected = compiled(table_model(), make()), table_data(), finished(make, BATCHES)
    checkpoint = ModelCheckpoint(str(tmp_path / "{epoch}.keras"))
    history = fit(model, 2, (x, y), validation_data=(x, y), callbacks=[checkpoint]).history
    assert history["val_loss"][0] == pytest.approx(
        np.mean((with_weights(expected)(x) - y) ** 2), 1e-5
    )
    resumed = keras.saving.load_model(tmp_path / "1.keras")
    assert_close(resumed.get_weights(), expected)
    fit(resumed, 1, (x, y))
    assert_same(resumed.get_weights(), model.get_weights())


@pytest.mark.full
def test_a_checkpoint_of_catch_up_has_the_table_that_keras_s_adamw_has(tmp_path):
    """With a loss that is linear in the table, the gradients do not depend on rows that lag."""
    for name, optimizer in {
        "ours": LAGGING["catch_up"](),
        "keras": keras.optimizers.AdamW(0.05, 0.1),
    }.items():
        model = seeded(
            keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding(ROWS, 1)])
        )
        model.compile(optimizer, lambda y, y_pred: y * y_pred)
        x, y = table_data()
        fit(model, 2, (x[:, 0], y), callbacks=[ModelCheckpoint(str(tmp_path / f"{name}.keras"))])
    assert_close(
        *(keras.saving.load_model(path, compile=False).get_weights() for path in tmp_path.iterdir())
    )


@each_lagging
def test_early_stopping_restores_the_weights_to_serve(make):
    model = compiled(table_model(), make())
    stopping = EarlyStopping("loss", min_delta=1e9, patience=1, restore_best_weights=True)
    assert len(fit(model, 5, table_data(), callbacks=[stopping]).epoch) == 2
    assert_close(model.get_weights(), finished(make, BATCHES))
    model.optimizer.finalize_variable_values(model.weights)
    assert_close(model.get_weights(), finished(make, BATCHES))


def read_file(model, folder):
    keras.saving.save_model(model, folder / "m.keras")
    return keras.saving.load_model(folder / "m.keras").get_weights()


def read_checkpoint(model, folder):
    path = tf.train.Checkpoint(model=model).write(str(folder / "c"))
    tf.train.Checkpoint(model=(other := table_model())).read(path).expect_partial()
    return other.get_weights()


def read_export(model, folder):
    model.export(str(folder / "served"), verbose=False)
    return values(tf.saved_model.load(str(folder / "served")).trainable_variables)


READERS = {
    "get_weights": lambda model, _: model.get_weights(),
    "layers": lambda model, _: [
        weights for layer in model.layers for weights in layer.get_weights()
    ],
    "pickle": lambda model, _: pickle.loads(pickle.dumps(model)).get_weights(),
    "predict": lambda model, _: (
        model.predict(np.zeros((1, 1), "int32"), verbose=0),
        values(model.weights),
    )[1],
    "file": read_file,
    "checkpoint": read_checkpoint,
    "export": read_export,
}


@pytest.mark.grid
@pytest.mark.parametrize("make", [LAGGING["catch_up"], LAGGING["swa"]], ids=["catch_up", "swa"])
@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_a_callback_that_reads_between_two_batches(make, read, tmp_path):
    model, seen = compiled(table_model(), make()), []
    fit(model, 1, table_data(), callbacks=[at_batch(2, lambda: seen.extend(read(model, tmp_path)))])
    assert_close(seen, finished(make, 3))
    assert_close(model.get_weights(), finished(make, BATCHES))
    assert not {"get_weights", "save", "_trackable_children"} & vars(model).keys()


@pytest.mark.grid
@each_lagging
def test_a_checkpoint_at_a_batch_is_finished_and_resumes(make, tmp_path):
    model, (x, y), path = (
        compiled(table_model(), make()),
        table_data(),
        str(tmp_path / "m.weights.h5"),
    )
    fit(model, 1, (x, y), callbacks=[ModelCheckpoint(path, save_weights_only=True, save_freq=3)])
    resumed = compiled(table_model(), make())
    resumed.load_weights(path)
    assert_close(resumed.get_weights(), finished(make, 3))
    fit(resumed, 1, (x[12:], y[12:]))
    assert_same(resumed.get_weights(), model.get_weights())


@pytest.mark.grid
@each_lagging
def test_an_interrupted_fit_leaves_the_weights_to_serve_and_goes_on(make):
    model, (x, y) = compiled(table_model(), make()), table_data()
    with pytest.raises(KeyboardInterrupt):
        fit(model, 1, (x, y), callbacks=[at_batch(2, interrupt)])
    assert_close(values(model.weights), finished(make, 3))
    model.train_on_batch(x[12:], y[12:])
    model.optimizer.finalize_variable_values(model.weights)
    assert_close(model.get_weights(), finished(make, BATCHES))


@each_lagging
def test_weights_that_are_loaded_after_an_interrupt_stay(make, tmp_path):
    table_model().save_weights(tmp_path / "alone.weights.h5")
    model = compiled(table_model(), make())
    with pytest.raises(KeyboardInterrupt):
        fit(model, 1, table_data(), callbacks=[at_batch(2, interrupt)])
    model.load_weights(tmp_path / "alone.weights.h5")
    model.optimizer.finalize_variable_values(model.weights)
    assert_same(model.get_weights(), table_model().get_weights())


class TwoOptimizers(keras.Model):
    """`compile` gets Keras's default optimizer, which is never used."""

    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self(x) - y) ** 2)
        gradients = tape.gradient(loss, self.weights)
        self.for_table.apply(gradients[:1], self.weights[:1])
        self.others["head"].apply(gradients[1:], self.weights[1:])
        return {"loss": loss}


@pytest.mark.full
@each_lagging
def test_optimizers_that_are_attributes(make):
    def new():
        model = compiled(table_model(TwoOptimizers), "sgd")
        model.for_table, model.others = make(), {"head": make()}
        return model

    model, unbroken = new(), new()
    fit(model, 1, table_data())
    assert_close(model.get_weights(), finished(make, BATCHES))
    fit(model, 1, table_data())
    fit(unbroken, 2, table_data())
    assert_same(model.get_weights(), unbroken.get_weights())


def test_a_finished_model_inside_another_keeps_its_weights():
    class Student(keras.Model):
        def train_step(self, data):
            return super().train_step((data[0], self.teacher(data[0])))

    teacher, student = compiled(table_model(), LAGGING["swa"]()), table_model(Student)
    fit(teacher, 1, table_data())
    student.teacher, seen = teacher, []
    fit(
        compiled(student, tf_optim.SGD(0.0)),
        1,
        table_data(),
        callbacks=[at_batch(1, lambda: seen.extend(values(teacher.weights)))],
    )
    assert_close(seen, finished(LAGGING["swa"], BATCHES))


def test_use_ema_alone_is_as_in_keras():
    results = []
    for library in (keras.optimizers, tf_optim):
        model = compiled(small_model(), library.Adam(0.05, use_ema=True, ema_momentum=0.8))
        losses = [fit(model, 2, validation_data=small_data()).history["val_loss"] for _ in range(2)]
        results.append([*model.get_weights(), *losses])
    assert_close(*results)


SEVERAL = {
    "swa": (lambda: tf_optim.SGD(0.05, swa_start=2), False),
    "schedule_free": (lambda: tf_optim.ScheduleFreeAdamW(0.05), False),
    "ema": (lambda: tf_optim.Adam(0.05, use_ema=True, ema_momentum=0.8), True),
    "kept": (lambda: tf_optim.Adam(0.05, use_ema=True, keep_training_weights=True), True),
    "unfinished": (
        lambda: tf_optim.SGD(0.05, swa_start=0, lookahead_steps=3, gradient_accumulation_steps=3),
        False,
    ),
}


@pytest.mark.grid
@pytest.mark.parametrize(("make", "has_callback"), SEVERAL.values(), ids=SEVERAL)
def test_several_fits_equal_one(make, has_callback):
    one, several = (compiled(small_model(), make()) for _ in range(2))
    fit(one, 4, callbacks=[AveragedWeights()] * has_callback)
    for _ in range(4):
        fit(several, callbacks=[AveragedWeights()] * has_callback)
    assert_same(several.get_weights(), one.get_weights())


def one_weight(optimizer):
    """Its gradient is the input."""
    model = keras.Sequential(
        [keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")]
    )
    model.compile(optimizer, lambda y, y_pred: y_pred[:, 0])
    return model


def descend(model, gradients, **options):
    x = np.array(gradients, "f")[:, None]
    fit(model, data=(x, x), batch_size=1, **options)
    return float(model.weights[0].numpy()[0, 0])


PULLING = {
    "lookahead": lambda: tf_optim.SGD(1.0, lookahead_steps=2),
    "swa": lambda: tf_optim.SGD(1.0, swa_start=0),
    "accumulation": lambda: tf_optim.SGD(1.0, gradient_accumulation_steps=2),
    "schedule_free": lambda: tf_optim.ScheduleFreeAdamW(1.0),
}


@pytest.mark.grid
@pytest.mark.parametrize("make", PULLING.values(), ids=PULLING)
@pytest.mark.parametrize("gradient", [0, 1])
@pytest.mark.parametrize("reloaded", [False, True])
def test_replaced_weights_stay_replaced(make, gradient, reloaded, tmp_path):
    model = one_weight(make())
    descend(model, [gradient] * 3)
    if reloaded:
        model.save_weights(tmp_path / "m.weights.h5")
        model = one_weight(make())
        model.load_weights(tmp_path / "m.weights.h5")
    model.set_weights([np.full((1, 1), 10.0)])
    assert descend(model, [0] * 3) == 10


def test_weights_that_a_callback_replaces_stay_replaced():
    model = one_weight(PULLING["swa"]())
    replace = LambdaCallback(on_epoch_end=lambda *_: model.weights[0].assign([[10.0]]))
    assert descend(model, [1] * 3, callbacks=[replace]) == 10
    assert descend(model, [1] * 3) == pytest.approx((9 + 8 + 7) / 3)  # the average starts again


@pytest.mark.full
@pytest.mark.parametrize(
    "make", [LAGGING["swa"], LAGGING["schedule_free"]], ids=["swa", "schedule_free"]
)
def test_a_callback_that_edits_one_row_leaves_the_run_of_the_others(make):
    def prune(*_):
        model.weights[0].value[500].assign([0, 0, 0])  # a row that no batch has

    model, unedited = (compiled(table_model(), make()) for _ in range(2))
    fit(model, 2, table_data(), callbacks=[LambdaCallback(on_epoch_end=prune)])
    fit(model, 1, table_data())
    fit(unedited, 3, table_data())
    expected = unedited.get_weights()
    expected[0][500] = 0
    assert_same(model.get_weights(), expected)


def test_the_optimizer_of_an_inner_model_that_the_step_uses_is_resumed():
    class Outer(keras.Model):
        def train_step(self, data):
            return self.net.train_step(data)

    outer, unbroken = compiled(Outer(), "sgd"), compiled(table_model(), LAGGING["swa"]())
    outer.net = compiled(table_model(), LAGGING["swa"]())
    for model in (outer.net, outer):
        fit(model, 1, table_data())
    fit(unbroken, 2, table_data())
    assert_same(outer.net.get_weights(), unbroken.get_weights())


def test_one_replaced_row_of_a_table_stays_after_loading(tmp_path):
    fit(model := compiled(table_model(), tf_optim.SGD(0.05, swa_start=1)), 1, table_data())
    model.save(tmp_path / "m.keras")
    model = keras.saving.load_model(tmp_path / "m.keras")
    table = model.get_weights()[0]
    table[500] = 7
    model.weights[0].assign(table)
    fit(model, 1, table_data())
    assert_close([model.get_weights()[0][500]], [[7] * 3])


def test_the_average_is_served_in_any_order_of_callbacks_and_from_a_callback_list(tmp_path):
    def make():
        return tf_optim.Adam(0.05, use_ema=True, ema_momentum=0.8)

    model = compiled(table_model(), make())
    given = [ModelCheckpoint(str(tmp_path / "m.keras")), AveragedWeights()]
    callbacks = keras.callbacks.CallbackList(list(given), add_history=True, model=model)
    fit(model, 1, table_data(), callbacks=callbacks)
    assert_close(
        keras.saving.load_model(tmp_path / "m.keras").get_weights(), finished(make, BATCHES)
    )
    assert callbacks.callbacks == [*given, model.history]
