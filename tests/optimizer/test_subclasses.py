"""A subclass that follows Keras's contract: it overrides `build`, and adds variables."""

import keras
import numpy as np
import pytest
import routes
import saved_runs
import tensorflow as tf
from helpers import (
    MODES,
    assert_same,
    compiled,
    fit,
    make_gradients,
    make_variables,
    named,
    small_model,
    train,
    values,
)

import tf_optim

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("error::UserWarning")]


@keras.saving.register_keras_serializable("tests")
class Tracking(tf_optim.Adam):
    """Counts its calls from 7, and adds up each variable's gradients."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.flag = self.add_variable((2,), "ones", "bool")

    def build(self, variables):
        super().build(variables)
        self.calls = self.add_variable((), dtype="int32", aggregation="only_first_replica")
        if not self.calls.numpy():
            self.calls.assign(7)
        self.sums = {v.path: self.add_variable_from_reference(v, "sum") for v in variables}

    def apply(self, grads, trainable_variables=None):
        super().apply(grads, trainable_variables)
        self.calls.assign_add(1)
        self.flag.assign([True, False])
        for g, v in zip(grads, trainable_variables, strict=True):
            self.sums[v.path].assign_add(tf.convert_to_tensor(g))


def ones(model, factors=(1, 2, 3)):
    pairs = [
        (factor * tf.ones_like(v), v)
        for factor, v in zip(factors, model.held, strict=True)
        if v.trainable
    ]
    model.optimizer.apply_gradients(pairs)


@pytest.mark.parametrize("mode", MODES)
def test_apply_calls_its_build_once(mode):
    optimizer, variables, steps = Tracking(0.1), make_variables(), make_gradients(3)
    assert_same(
        train(optimizer, variables, steps, mode),
        train(tf_optim.Adam(0.1), make_variables(), steps, mode),
    )
    assert int(optimizer.calls.numpy()) == 10
    assert_same([optimizer.sums["dense/bias"]], [steps[0][1] + steps[1][1] + steps[2][1]])
    assert sum(v is optimizer.calls for v in optimizer.variables) == 1


@pytest.mark.parametrize("route", routes.ROUTES)
def test_its_variables_are_saved_also_those_of_a_frozen_layer(route, tmp_path):
    ones(model := routes.holder(Tracking(name="own")))
    model.parts[0].trainable = False
    ones(model)
    model = routes.resumed(model, lambda: Tracking(name="own"), route, tmp_path)
    ones(model)
    model.parts[0].trainable = True
    model.optimizer.build(model.trainable_variables)
    ones(model)
    assert int(model.optimizer.calls.numpy()) == 11
    assert [float(np.mean(x)) for x in values(model.optimizer.sums.values())] == [2, 8, 12]


def test_they_follow_layers_that_get_other_automatic_names(tmp_path):
    fit(model := compiled(saved_runs.new_net(), Tracking()), data=(np.arange(4), np.ones((4, 3))))
    model.save_weights(tmp_path / "m.weights.h5")
    other = compiled(saved_runs.new_net(), Tracking())
    other.load_weights(tmp_path / "m.weights.h5")
    assert other.optimizer.flag.numpy().tolist() == [True, False]
    other.optimizer.build(other.trainable_variables[::-1])
    assert_same(values(other.optimizer.sums.values())[::-1], values(model.optimizer.sums.values()))


@pytest.mark.parametrize("wrap", [tf_optim.LossScaleOptimizer, keras.optimizers.LossScaleOptimizer])
def test_inside_a_wrapper_and_after_a_reset(wrap):
    class Seven(tf_optim.SGD):
        def build(self, variables):
            if not self.built:
                super().build(variables)
                self.own = self.add_variable((), keras.initializers.Constant(7.0), name="own")

    fit(compiled(small_model(), wrap(inner := Seven())))
    inner.own.assign(8)
    (other := Seven()).set_weights(inner.get_weights())
    other.build(small_model().trainable_variables)
    inner.reset_state()
    assert values([other.own, inner.own]) == [8, 7]


def test_saved_variables_that_do_not_fit_or_find_no_place():
    def sized(shape):
        optimizer = tf_optim.Adam()
        optimizer.add_variable(shape, name="own")
        return optimizer

    with pytest.raises(ValueError, match=r"own \(float32, shape \(3,\)\) does not match"):
        sized((3,)).set_weights(sized((2,)).get_weights())
    (optimizer := Tracking()).build(make_variables())
    optimizer.add_variable((), name="other")
    (other := Tracking()).set_weights(optimizer.get_weights())
    with pytest.warns(UserWarning, match=r"\['other'\], which `build` has not added"):
        other.build(make_variables())


def test_a_second_build_never_hands_one_variable_to_two_weights():
    class Unreferenced(tf_optim.SGD):
        def build(self, variables):
            super().build(variables)
            self.latest = [self.add_variable(v.shape) for v in variables]

    a, b = make_variables({"a": (3,), "b": (3,)})
    (optimizer := Unreferenced()).build([a])
    (first,) = optimizer.latest
    optimizer.build([b])
    assert optimizer.latest[0] is not first
    (optimizer := Unreferenced()).build([b])
    for _ in range(2):
        with pytest.raises(ValueError, match="add_variable_from_reference"):
            optimizer.build([a, b])


@pytest.mark.parametrize("mode", MODES)
def test_our_wrapper_calls_apply_with_unscaled_gradients_and_zeros_for_an_overflow(mode):
    optimizer, w = tf_optim.LossScaleOptimizer(Tracking(0.1), 8.0), named("w", [0.0, 0.0])
    train(optimizer, [w], [[np.float32(g)] for g in ([8, 16], [np.inf, 8], [4, 4])], mode)
    assert_same(
        [optimizer.inner_optimizer.sums["w"], optimizer.dynamic_scale, optimizer.skipped_steps],
        [[2, 3], 4, 1],
    )
    assert_same(
        [w],
        train(
            tf_optim.Adam(0.1),
            [named("w", [0.0, 0.0])],
            [[np.float32(g)] for g in ([1, 2], [1, 1])],
        ),
    )
