"""Each class through `fit`, against Keras 2's class of the same name."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from helpers import assert_close, run_python, seeded, small_data
from keras2_models import OwnStep, ids_and_targets, layers, table_model, train, trained

import tf_optim
from tf_optim import keras2

DROP_IN = tf_optim.list_optimizers(drop_in=True)
schedules = tf_keras.optimizers.schedules
callbacks = tf_keras.callbacks


def assert_same_run(name, *args, model=table_model, fit=dict, **arguments):
    runs = []
    for package in (tf_keras.optimizers, keras2):
        optimizer = getattr(package, name)(*args, **arguments)
        runs.append(trained(optimizer, model=model(), **fit()))
    theirs, ours = runs
    assert_close(ours.get_weights(), theirs.get_weights())
    assert int(ours.optimizer.iterations) == int(theirs.optimizer.iterations)
    return theirs, ours


def dense_model():
    hidden = [layers.Dense(5, "tanh"), layers.LayerNormalization(), layers.Dense(1)]
    return seeded(tf_keras.Sequential([tf_keras.Input((3,)), *hidden]))


def dense_fit():
    return {"data": small_data(62)}


@pytest.mark.parametrize("name", sorted(set(DROP_IN) - {"Nadam"}))
def test_dense(name):
    assert_same_run(
        name, 0.01, weight_decay=0.1, global_clipnorm=0.5, model=dense_model, fit=dense_fit
    )


@pytest.mark.parametrize("name", sorted(set(DROP_IN) - {"Ftrl", "Lion", "Nadam"}))
def test_sparse(name):
    assert_same_run(name, 0.01, weight_decay=0.1)


def test_nadam_is_keras_2_s_eager_one():
    """Keras 2 counts in Python whether it has updated its product of momenta in a step."""
    theirs = trained(tf_keras.optimizers.Nadam(0.01), compile_options={"run_eagerly": True})
    assert_close(trained(keras2.Nadam(0.01)).get_weights(), theirs.get_weights())


def test_sparse_lion_is_keras_2_s_dense_one():
    """A regularizer of 0 makes the table's gradient dense."""
    regularizer = tf_keras.regularizers.get(lambda table: 0 * tf.reduce_sum(table))
    theirs = trained(
        tf_keras.optimizers.Lion(0.01),
        model=table_model(embeddings_regularizer=regularizer),
    )
    assert_close(trained(keras2.Lion(0.01)).get_weights(), theirs.get_weights())


def test_ftrl_keeps_unused_rows_as_the_legacy_class_does():
    theirs = trained(tf_keras.optimizers.legacy.Ftrl(0.05))
    assert_close(trained(keras2.Ftrl(0.05)).get_weights(), theirs.get_weights())


@pytest.mark.parametrize(
    ("name", "args", "arguments"),
    [
        ("Adam", (0.01, 0.8, 0.9, 1e-3), {"amsgrad": True, "jit_compile": True}),
        ("Adam", (0.01, 0.8, 0.99, 1e-2, True), {}),
        ("SGD", (0.05, 0.9, True), {"clipvalue": 0.1}),
        ("RMSprop", (0.01,), {"momentum": 0.5, "centered": True, "clipnorm": 0.1}),
    ],
)
def test_arguments(name, args, arguments):
    assert_same_run(name, *args, **arguments, model=dense_model, fit=dense_fit)


def test_the_average_starts_one_step_later():
    """Keras 2's starts at the first weights. A first step of 0 makes the two the same."""
    rate = schedules.PiecewiseConstantDecay([0], [0.0, 0.01])
    assert_same_run("Adam", rate, use_ema=True, ema_momentum=0.8)


@pytest.mark.parametrize("options", [{"steps_per_execution": 3}, {"run_eagerly": True}])
def test_catch_up_in_a_step_of_the_user_s(options):
    theirs = trained(tf_keras.optimizers.AdamW(0.01), 2, OwnStep(), options)
    ours = trained(keras2.AdamW(0.01, catch_up=True), 2, OwnStep(), options)
    assert_close(ours.get_weights(), theirs.get_weights())
    assert ours.optimizer.plan()[0]["exact"]


def test_catch_up_validates_and_stops_early_on_finished_weights():
    def run(optimizer):
        ids, targets = ids_and_targets()
        stopping = callbacks.EarlyStopping(patience=1, restore_best_weights=True)
        options = {"validation_data": (ids, -targets), "callbacks": [stopping]}
        model = trained(optimizer, 5, compile_options={"jit_compile": True}, **options)
        assert stopping.stopped_epoch
        return [model.history.history["val_loss"], *model.get_weights()]

    assert_close(run(keras2.Adam(0.01, catch_up=True)), run(tf_keras.optimizers.Adam(0.01)))


def test_a_schedule_and_tensorboard(tmp_path):
    def fit():
        return {"callbacks": [callbacks.TensorBoard(tmp_path)], "validation_split": 0.1}

    schedule = schedules.CosineDecay(0.02, 20)
    _, ours = assert_same_run("Adam", schedule, fit=fit)
    assert ours.optimizer._learning_rate is schedule
    assert float(ours.optimizer.lr) == pytest.approx(float(schedule(14)))
    with pytest.raises(TypeError, match="is a schedule"):
        train(ours, callbacks=[callbacks.LearningRateScheduler(lambda epoch: 0.1)])


def test_rate_callbacks():
    def fit():
        scheduler = callbacks.LearningRateScheduler(lambda epoch, rate: rate * tf.exp(-0.1))
        plateau = callbacks.ReduceLROnPlateau("loss", 0.5, patience=1, min_delta=10)
        return {"epochs": 3, "callbacks": [scheduler, plateau]}

    theirs, ours = assert_same_run("Adam", 0.01, fit=fit)
    assert_close([ours.history.history["lr"]], [theirs.history.history["lr"]], 1e-8)
    assert ours.optimizer.lr.numpy() == pytest.approx(0.01 * np.exp(-0.3) / 4)
    ours.optimizer.lr = 0.5
    assert tf_keras.backend.get_value(ours.optimizer.learning_rate) == 0.5


@pytest.mark.parametrize("traced", [False, True])
def test_minimize_in_a_custom_loop(traced):
    def run(create):
        model = table_model()
        optimizer = create(model)

        def step(ids, targets):
            def loss():
                return tf.reduce_mean((model(ids, training=True) - targets) ** 2)

            optimizer.minimize(loss, model.trainable_variables)

        step = tf.function(step) if traced else step
        for batch in tf.data.Dataset.from_tensor_slices(ids_and_targets()).batch(4):
            step(*batch)
        optimizer.finalize_variable_values(model.trainable_variables)
        return model.get_weights()

    ours = run(lambda model: keras2.create_optimizer(model, "adam", 0.01, eps=1e-7, catch_up=True))
    assert_close(ours, run(lambda model: tf_keras.optimizers.Adam(0.01)))


def test_every_class_is_there_and_trains():
    assert set(keras2.__all__) >= set(tf_optim.list_optimizers())
    for name in set(tf_optim.list_optimizers()) - set(DROP_IN):
        engine = getattr(tf_optim, name)()
        adapter = getattr(keras2, name)()
        assert adapter.get_config() == {**engine.get_config(), "name": adapter.name}
    history = train(trained(keras2.Soap(0.01)), 3).history["loss"]
    assert history[-1] < history[0]


def test_each_version_names_the_import_for_its_models():
    import keras  # noqa: PLC0415

    for optimizer in (tf_optim.Adam(), tf_optim.LossScaleOptimizer(tf_optim.Adam())):
        with pytest.raises(TypeError, match=r"from tf_optim import keras2.*keras2\.Adam"):
            table_model().compile(optimizer, "mse")
    with pytest.raises(TypeError, match=r"import tf_optim.*tf_optim\.Adam"):
        keras.Sequential([keras.layers.Dense(1)]).compile(keras2.Adam(), "mse")


def test_keras_3_users_do_not_import_keras_2():
    program = "import sys, tf_optim; tf_optim.Adam(); print('tf_keras' in sys.modules)"
    assert run_python("-c", program, TF_USE_LEGACY_KERAS="0").split()[-1] == "False"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: keras2.SGD(decay=0.1), ValueError, "InverseTimeDecay"),
        (lambda: keras2.Adam(lr=0.1), ValueError, "learning_rate"),
        (lambda: keras2.Adam(mesh=object()), ValueError, "DTensor"),
        (lambda: keras2.Adam(loss_scale_factor=8), ValueError, "dynamic=False"),
        (lambda: setattr(keras2.Adam(), "iterations", tf.Variable(0)), ValueError, "global step"),
        (lambda: setattr(keras2.Adam(), "beta1", 0.5), AttributeError, "beta_1"),
        (lambda: type("Mine", (keras2.SGD,), {"update_step": None}), TypeError, "rule"),
        (lambda: tf_optim.find_learning_rate(table_model(), None), TypeError, "Keras 3"),
    ],
)
def test_what_cannot_work_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_zeroing_the_variables_and_a_new_schedule_after_compile():
    def run(optimizer):
        model = trained(optimizer)
        for variable in optimizer.variables():
            variable.assign(tf.zeros_like(variable))
        train(model)
        model.compile(optimizer, "mse")
        optimizer.learning_rate = schedules.CosineDecay(0.02, 50)
        train(model)
        return model.get_weights()

    assert_close(run(keras2.Adam(0.01)), run(tf_keras.optimizers.Adam(0.01)))
