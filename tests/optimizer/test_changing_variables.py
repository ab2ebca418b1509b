"""An optimizer that goes on to other models, and variables without a fixed shape."""

import gc
import pickle
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_close, assert_same, compiled, fit, in_mode, named, small_model, train

import tf_optim

pytestmark = pytest.mark.core


def collect():
    for _ in range(3):
        gc.collect()


@pytest.mark.full
@pytest.mark.parametrize(
    "options", [{}, {"use_ema": True, "groups": [{"params": "bias", "lr_scale": 2}]}], ids=str
)
def test_dropped_models_leave_memory_and_saved_files(options):
    optimizer, alone = tf_optim.Adam(**options), tf_optim.Adam(**options)
    models = [small_model() for _ in range(30)]
    for model in models:
        optimizer.apply([tf.ones_like(v) for v in model.weights], model.weights)
    alone.build(model.weights)
    weights = [weakref.ref(v.value) for model in models[:-1] for v in model.weights]
    slots = [weakref.ref(v) for v in optimizer.variables if "momentum" in v.name][:-6]
    assert len(slots) == 29 * 6
    del models
    assert len(optimizer.get_weights()) == len(alone.get_weights())
    assert len(pickle.dumps(optimizer)) < 1.2 * len(pickle.dumps(alone))
    assert [reference for reference in (*weights, *slots) if reference() is not None] == []


@pytest.mark.full
def test_models_that_were_fitted_in_turn_are_freed_and_each_trains_as_with_its_own_optimizer(
    tmp_path,
):
    optimizer, references = tf_optim.Adam(0.05, groups=[{"params": "bias", "lr_scale": 2}]), []
    fit(
        expected := compiled(
            small_model(), tf_optim.Adam(0.05, groups=[{"params": "bias", "lr_scale": 2}])
        )
    )
    for _ in range(4):
        fit(model := compiled(small_model(), optimizer))
        assert_same(model.get_weights(), expected.get_weights())
        # An earlier one may be frozen, as an ensemble's members are.
        model.trainable = len(references) == 3
        references.append(weakref.ref(model.weights[0].value))
        collect()
    model.save(tmp_path / "model.keras")
    assert [reference() is not None for reference in references] == [False, False, False, True]
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert len(loaded.optimizer.variables) == len(expected.optimizer.variables)
    for run in (loaded, expected):
        fit(run)
    assert_same(loaded.get_weights(), expected.get_weights())


@pytest.mark.full
def test_a_model_that_is_kept_keeps_its_state_and_its_traced_step():
    optimizer, twin = (
        tf_optim.Adam(0.1, groups=[{"params": "kept", "lr_scale": 2}]) for _ in range(2)
    )

    def run(own, others):
        kept = named("kept", 0.0)
        own.build([named("first", 0.0), kept])
        step = tf.function(lambda g: own.apply([g], [kept]))
        step(tf.constant(1.0))
        for _ in range(others):
            own.build([named("other", 0.0)])
            collect()
        step(tf.constant(-3.0))
        return [kept.numpy(), *own.get_state(kept).values()], len(own.plan())

    (got, count), (expected, _) = run(optimizer, 3), run(twin, 0)
    assert_same(got, expected)
    assert count == 2


def test_an_optimizer_that_outlives_its_model_keeps_its_state():
    fit(model := compiled(small_model(), tf_optim.Adam()))
    optimizer, expected = model.optimizer, model.optimizer.get_weights()
    del model
    collect()
    assert_same(optimizer.get_weights(), expected)


def test_a_variable_does_not_keep_a_dropped_optimizer_s_state():
    optimizer, first, second = tf_optim.Adam(), named("a", 0.0), named("b", 0.0)
    for variable in (first, second):
        optimizer.apply([1.0], [variable])
    slot = weakref.ref(optimizer.variables[2])
    del optimizer
    collect()
    assert slot() is None


@pytest.mark.parametrize("shape", [[None], tf.TensorShape(None)], ids=["size", "rank"])
@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_variable_without_a_fixed_shape_trains_as_under_keras(shape, mode):
    optimizer, w = tf_optim.SGD(0.1), tf.Variable([1.0, 2.0], shape=shape)

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(w)
        optimizer.apply(tape.gradient(loss, [w]), [w])

    in_mode(step, mode)()
    assert_close([w], [[0.9, 1.9]])
    w.assign([1.0, 2.0, 3.0])
    in_mode(step, mode)()
    assert_close([w], [[0.9, 1.9, 2.9]])


def test_such_a_variable_has_state_until_its_shape_changes():
    w, fixed = tf.Variable([[1.0, 2.0]], shape=[None, 2]), tf.Variable([[1.0, 2.0]])
    steps = [
        [np.float32([[1, -2]])],
        [tf.IndexedSlices(tf.constant([[3.0, 1.0]]), tf.constant([0]), tf.constant([1, 2]))],
    ]
    optimizer = tf_optim.create_optimizer([w], "adamax", 0.1)
    train(optimizer, [w], steps[:1])
    optimizer = pickle.loads(pickle.dumps(optimizer))
    assert_close(
        train(optimizer, [w], steps[1:]), train(keras.optimizers.Adamax(0.1), [fixed], steps)
    )
    w.assign(np.ones((2, 2), "float32"))
    with pytest.raises(
        ValueError, match=r"now has shape \(2, 2\), but its optimizer state has shape \(1, 2\)"
    ):
        optimizer.apply([tf.ones((2, 2))], [w])


def test_an_update_function_takes_such_a_variable():
    w = tf.Variable([1.0, 2.0], shape=[None])
    tf_optim.ops.apply_gradient_descent(w, tf.ones(2), lr=0.1)
    assert_close([w], [[0.9, 1.9]])
