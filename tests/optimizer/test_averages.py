"""Weight averages, and the weights that the model holds when."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    MODES,
    assert_close,
    assert_same,
    compiled,
    fit,
    make_gradients,
    make_variables,
    named,
    slices,
    small_data,
    small_model,
    train,
    values,
)

import tf_optim
from tf_optim.callbacks import AveragedWeights, refresh_batch_norm

pytestmark = pytest.mark.core

ONE = [np.float32(1)]
AVERAGING = {
    "ema": lambda: tf_optim.Adam(0.05, use_ema=True, ema_momentum=0.8),
    "swa": lambda: tf_optim.SGD(0.05, 0.9, swa_start=2),
    "schedule_free": lambda: tf_optim.ScheduleFreeAdamW(0.05, warmup_steps=2),
}
each_average = pytest.mark.parametrize("make", AVERAGING.values(), ids=AVERAGING)


def average_after(optimizer, steps, mode="eager"):
    w = named("w", 0.0)
    train(optimizer, [w], [ONE] * steps, mode)
    optimizer.finalize_variable_values([w])
    return float(w)


def by_batches(make, epochs):
    """A model trained without `fit`, so that nothing has put the average into it."""
    model, (x, y) = compiled(small_model(), make()), small_data()
    for start in list(range(0, 16, 4)) * epochs:
        model.train_on_batch(x[start : start + 4], y[start : start + 4])
    return model


@pytest.mark.parametrize("mode", MODES)
def test_the_average_moves_once_an_update_step(mode):
    optimizer = tf_optim.SGD(1, use_ema=True, ema_momentum=0.5, gradient_accumulation_steps=2)
    assert average_after(optimizer, 6, mode) == -2.25


def test_stochastic_weight_averaging_is_the_mean_of_its_samples():
    assert average_after(tf_optim.SGD(1, swa_start=2, swa_frequency=3), 10) == pytest.approx(
        -(3 + 6 + 9) / 3
    )
    assert average_after(tf_optim.SGD(1, swa_start=20), 10) == -10


def test_the_average_is_of_constrained_weights():
    optimizer, w = tf_optim.SGD(1, use_ema=True, ema_momentum=0.5), named("w", 1.5)
    w.constraint = keras.constraints.NonNeg()
    train(optimizer, [w], [ONE] * 2)
    with optimizer.averaged_weights():
        assert float(w) == 0.25


@each_average
def test_a_fit_that_skips_every_step_leaves_the_weights(make):
    model, (x, y) = compiled(small_model(), make()), small_data()
    model.optimizer.skip_nonfinite = True
    with pytest.warns(UserWarning, match="skipped"):
        fit(model, data=(x, y * np.nan))
    assert_same(model.get_weights(), small_model().get_weights())


@each_average
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_context_manager_changes_nothing_in_the_run(make, dtype):
    steps, optimizer, variables = make_gradients(8), make(), make_variables(dtype=dtype)
    training = train(optimizer, variables, steps[:5])
    with optimizer.averaged_weights():
        inside = values(variables)
        with optimizer.averaged_weights():
            assert_same(values(variables), inside)
        assert_same(values(variables), inside)
    assert (inside[0] != training[0]).any()
    assert_same(
        train(optimizer, variables, steps[5:]), train(make(), make_variables(dtype=dtype), steps)
    )


@pytest.mark.full
@each_average
def test_validation_checkpoints_and_the_end_of_fit_have_the_average(make, tmp_path):
    expected, losses = [], []
    for epochs in (1, 2):
        reference = by_batches(make, epochs)
        with reference.optimizer.averaged_weights():
            expected.append(reference.get_weights())
            losses.append(reference.evaluate(*small_data(), verbose=0))
    model = compiled(small_model(), make())
    callbacks = [
        AveragedWeights(),
        keras.callbacks.ModelCheckpoint(str(tmp_path / "{epoch}.keras")),
    ]
    history = fit(model, 2, validation_data=small_data(), callbacks=callbacks).history
    assert_close([history["val_loss"]], [losses])
    assert_same(model.get_weights(), expected[1])

    resumed = keras.saving.load_model(tmp_path / "1.keras")
    assert_same(resumed.get_weights(), expected[0])
    fit(resumed, callbacks=[AveragedWeights()])
    assert_same(resumed.get_weights(), expected[1])


def test_schedule_free_goes_on_after_fit():
    make = AVERAGING["schedule_free"]
    unbroken, with_callback = (compiled(small_model(), make()) for _ in range(2))
    fit(unbroken, 2)
    fit(with_callback)
    fit(with_callback, callbacks=[AveragedWeights()])
    assert_close(with_callback.get_weights(), unbroken.get_weights())
    # Without the callback the step itself returns to the training point; given gradients, nothing
    # differs.
    steps, optimizer, variables = make_gradients(6), make(), make_variables()
    train(optimizer, variables, steps[:3])
    for _ in range(2):
        optimizer.finalize_variable_values(variables)
    assert_close(train(optimizer, variables, steps[3:]), train(make(), make_variables(), steps))


def test_keras_s_callback_points_to_ours_and_ours_needs_an_average():
    with pytest.raises(ValueError, match="AveragedWeights"):
        fit(
            compiled(small_model(), AVERAGING["ema"]()),
            callbacks=[keras.callbacks.SwapEMAWeights(True)],
        )
    with pytest.raises(ValueError, match="use_ema"):
        fit(compiled(small_model(), tf_optim.Adam()), callbacks=[AveragedWeights()])


def test_batch_norm_statistics_are_refreshed_for_the_average():
    dense, norm = keras.layers.Dense(3), keras.layers.BatchNormalization()
    model, (x, y) = (
        keras.Sequential(
            [keras.Input((3,)), dense, keras.Sequential([norm]), keras.layers.Dense(1)]
        ),
        small_data(),
    )
    fit(compiled(model, AVERAGING["swa"]()), 2, callbacks=[AveragedWeights(batch_norm_data=x)])
    hidden = dense(x).numpy()
    assert_close(
        [norm.moving_mean, norm.moving_variance, norm.momentum],
        [hidden.mean(0), hidden.var(0), 0.99],
    )
    refresh_batch_norm(model, tf.data.Dataset.from_tensor_slices((x[:7], y[:7])).batch(4))
    assert_close([norm.moving_mean], [hidden[:7].mean(0)])


@pytest.mark.parametrize(
    ("options", "expected"), [({"use_ema": True}, 3), ({"lookahead_steps": 2}, 3.5)]
)
def test_a_variable_that_joins_within_one_trace_starts_from_its_own_weights(options, expected):
    optimizer, a, b = tf_optim.SGD(1, **options), named("a", 4.0), named("b", 4.0)
    tf.function(lambda: [optimizer.apply(ONE, [v]) for v in (a, b)], autograph=False)()
    optimizer.finalize_variable_values([b])
    assert float(b) == expected


def test_averages_that_were_loaded_before_build_are_found(tmp_path):
    source = by_batches(AVERAGING["ema"], 1)
    source.save_weights(tmp_path / "m.weights.h5")
    model = compiled(small_model(), AVERAGING["ema"]())
    model.load_weights(tmp_path / "m.weights.h5")
    alone = AVERAGING["ema"]()
    alone.set_weights(source.optimizer.get_weights())
    with pytest.raises(ValueError, match="build"), alone.averaged_weights():
        pass
    with source.optimizer.averaged_weights():
        assert_close(
            [model.predict(small_data()[0], callbacks=[AveragedWeights()], verbose=0)],
            [source(small_data()[0])],
        )


def test_lazy_schedule_free_serves_an_unlisted_row_unchanged():
    optimizer, table, served = (
        tf_optim.ScheduleFreeAdamW(0.1, lazy=True),
        named("table", [[1.0], [1.0]]),
        [],
    )
    for rows in ([0, 1], [0]):
        train(optimizer, [table], [[slices(rows, np.ones((len(rows), 1)))]] * 4)
        optimizer.finalize_variable_values([table])
        served.append(table.numpy()[1])
    assert_same(served[:1], served[1:])


@pytest.mark.parametrize("kind", AVERAGING)
def test_a_frozen_layer_is_not_replaced_by_its_stale_average(kind):
    model = by_batches(AVERAGING[kind], 1)
    frozen = model.layers[0]
    frozen.set_weights(pretrained := [np.full(w.shape, 0.5) for w in frozen.weights])
    frozen.trainable = False
    fit(compiled(model, model.optimizer), callbacks=[AveragedWeights()])
    with model.optimizer.averaged_weights():
        assert_same(frozen.get_weights(), pretrained)
    assert_same(frozen.get_weights(), pretrained)


def test_a_model_that_is_frozen_for_serving_still_gets_its_average():
    optimizer, w = tf_optim.SGD(1.0, use_ema=True, ema_momentum=0.5), named("w", 4.0)
    train(optimizer, [w], [ONE] * 2)
    w.trainable = False
    with optimizer.averaged_weights():
        assert float(w) == 2.5
    assert float(w) == 2


@pytest.mark.parametrize("change", ["frozen", "replaced"])
@pytest.mark.parametrize("kind", AVERAGING)
def test_saved_training_weights_do_not_return_to_a_layer_that_the_user_has_changed(
    kind, change, tmp_path
):
    source, path = by_batches(AVERAGING[kind], 1), tmp_path / "m.keras"
    training = source.get_weights()
    with source.optimizer.averaged_weights():
        source.save(path)
    model = keras.saving.load_model(path)
    layer = model.layers[0]
    layer.trainable = change != "frozen"
    if change == "replaced":
        layer.set_weights([np.full(w.shape, 0.5) for w in layer.weights])
    chosen = layer.get_weights()
    model.optimizer.use_training_weights()
    assert_same(model.get_weights()[2:], training[2:])
    # Schedule-free weights train at a small offset from whatever average they are given.
    assert_close(
        layer.get_weights(), chosen, 0.1 if (kind, change) == ("schedule_free", "replaced") else 0
    )


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize("micro_batches", [[2.0, None], [None, 2.0]], ids=str)
def test_lookahead_syncs_once_wherever_the_missing_gradient_is(micro_batches):
    optimizer = tf_optim.SGD(1, lookahead_steps=2, gradient_accumulation_steps=2)
    weights = train(
        optimizer, [named("w", 0.0), named("other", 0.0)], [[g, 0.0] for g in micro_batches * 2]
    )
    assert_close(weights, [-1, 0])
