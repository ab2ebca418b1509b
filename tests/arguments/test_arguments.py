"""Bad input is refused by name and changes nothing; settings that change later take effect or
raise.
"""

import warnings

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
    in_mode,
    make_gradients,
    make_variables,
    named,
    run_python,
    slices,
    small_data,
    small_model,
    train,
    values,
)

import tf_optim

ONE = [np.float32(1)]


@pytest.mark.parametrize(
    ("grads", "picks", "error", "message"),
    [
        ([(3,), (3,)], [1, 0], ValueError, r"dense/kernel has shape \(3,\), not \(6, 3\)"),
        ([(6, 3), (3,), (3,)], [0, 1], ValueError, "3 gradients for 2 variables"),
        ([(6, 3)], [0, 1], ValueError, "1 gradients for 2 variables"),
        ([(3,), (3,)], [1, 1], ValueError, "dense/bias is listed twice"),
        ([None, None], [0, 1], ValueError, "No gradients"),
        ([(6, 3), "text"], [0, 1], TypeError, "dense/bias"),
    ],
)
def test_a_rejected_apply_changes_nothing(grads, picks, error, message):
    optimizer, variables = tf_optim.Adam(), make_variables()
    train(optimizer, variables, make_gradients(1))
    before = values([*variables, *optimizer.variables])
    with pytest.raises(error, match=message):
        optimizer.apply(
            [tf.ones(g) if isinstance(g, tuple) else g for g in grads],
            [variables[i] for i in picks],
        )
    assert_same(values([*variables, *optimizer.variables]), before)


def test_a_shape_that_only_the_running_graph_knows_is_checked_before_any_write():
    optimizer, variables = tf_optim.SGD(), make_variables()
    before = values(variables)
    step = tf.function(
        lambda g: optimizer.apply([tf.ones((6, 3)), g], variables),
        input_signature=[tf.TensorSpec(None)],
    )
    with pytest.raises(tf.errors.InvalidArgumentError):
        step(tf.ones(1))
    assert_same([*variables, optimizer.iterations], [*before, 0])


@pytest.mark.parametrize("dtype", ["complex64", "int32"])
def test_other_types_of_variable_are_refused(dtype):
    with pytest.raises(TypeError, match=f"w has type {dtype}"):
        tf_optim.SGD().apply([tf.ones(2, dtype)], [tf.Variable(tf.ones(2, dtype), name="w")])


def test_variables_may_be_arguments_of_a_tf_function():
    optimizer, variable = tf_optim.SGD(0.5, 0.5), tf.Variable(1.0)
    step = tf.function(lambda v: optimizer.apply(ONE, [v]))
    step(variable)
    step(variable)
    assert float(variable) == -0.25


def test_apply_inside_a_persistent_tape():
    optimizer, w = tf_optim.SGD(0.25), tf.Variable(1.0)
    with tf.GradientTape(persistent=True) as tape:
        optimizer.apply([w * 2], [w])
        loss = w * w
    assert (float(w), float(tape.gradient(loss, w))) == (0.5, 1.0)


@pytest.mark.parametrize(
    "options",
    [
        {"beta_1": 1.0},
        {"loss_scale_factor": 0},
        {"clipnorm": 0},
        {"clipnorm": 1, "clipvalue": 1},
        {"gradient_accumulation_steps": 2.5},
        {"state_dtype": "float16"},
        {"swa_start": 3, "use_ema": True},
        {"ema_overwrite_frequency": 2},
        {"lookahead_alpha": 0.3},
    ],
    ids="-".join,
)
def test_values_at_the_edge_and_contradictions_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        tf_optim.Adam(**options)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "rate",
    [
        1,
        np.float32(1),
        np.int64(1),
        tf.constant(1.0),
        lambda step: step + 1,
        lambda step: 0.9**step,
        lambda: 1,
    ],
)
def test_any_kind_of_number_or_callable_is_a_rate(rate, mode):
    assert train(tf_optim.SGD(rate, momentum=0), [named("w", 1.0)], [ONE], mode) == [0]


@pytest.mark.parametrize("mode", MODES)
def test_numbers_set_after_tracing_take_effect(mode):
    optimizer, w = tf_optim.SGD(0.5, 0.5), named("w", 4.0)
    step = in_mode(lambda: optimizer.apply(ONE, [w]), mode)
    step()
    optimizer.weight_decay, optimizer.momentum, optimizer.learning_rate = 1.0, 0, 0.25
    step()
    assert float(w) == 3.5 * 0.75 - 0.25
    optimizer.exclude_from_weight_decay([w])
    optimizer.learning_rate.assign(1.0)
    step()
    assert float(w) == 3.5 * 0.75 - 1.25


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("momentum", 0.9),
        ("nesterov", True),
        ("clipnorm", 1.0),
        ("use_ema", True),
        ("skip_nonfinite", True),
        ("weight_decay", 0.1),
        ("loss_scale_factor", 2.0),
        ("gradient_accumulation_steps", 2),
        ("learning_rate", lambda: 0.1),
        ("learning_rate", -1),
    ],
)
def test_a_change_that_cannot_reach_a_traced_step_raises(name, value):
    optimizer, table = tf_optim.SGD(0.5), named("table", [[1.0]])
    step = tf.function(lambda: optimizer.apply([slices([0], [[1]])], [table]))
    step()
    before = optimizer.get_config()
    with pytest.raises(ValueError, match=name):
        setattr(optimizer, name, value)
    assert optimizer.get_config() == before


def test_such_a_change_works_once_the_traced_step_is_dropped():
    model = compiled(small_model(), tf_optim.SGD(0.1))
    fit(model)
    compiled(model, model.optimizer).optimizer.learning_rate = tf_optim.schedules.RateList([0.0])
    before = model.get_weights()
    fit(model)
    assert_same(model.get_weights(), before)


@pytest.mark.parametrize(("relative", "second_rate"), [(True, 2**-0.5), (False, 0.9)])
def test_adafactor_s_relative_step_caps_the_rate(relative, second_rate):
    # With |w| below ε₂ = 10 and a constant gradient, each step is 10 times the rate.
    optimizer = tf_optim.Adafactor(0.9, epsilon_2=10.0, relative_step=relative)
    assert_close(train(optimizer, [named("w", 1.0)], [ONE] * 2), [1 - 9 - 10 * second_rate])


@pytest.mark.parametrize("mode", MODES)
def test_a_bad_micro_batch_is_left_out_of_the_accumulation(mode):
    optimizer = tf_optim.SGD(1, skip_nonfinite=True, gradient_accumulation_steps=2)
    assert train(
        optimizer, [named("w", 0.0)], [[tf.constant(g)] for g in (1.0, np.nan, 3.0)], mode
    ) == [-2]
    assert int(optimizer.skipped_steps) == 1


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_a_gradient_from_an_earlier_micro_batch_is_not_lost():
    optimizer = tf_optim.SGD(1, weight_decay=0.5, gradient_accumulation_steps=2)
    steps = [[*ONE, *ONE, None], [*ONE, None, None]]
    assert train(optimizer, [named(name, 1.0) for name in "abc"], steps) == [-0.5, 0, 1]


def test_a_run_that_skips_every_step_is_noticed():
    optimizer, w, bad = tf_optim.SGD(skip_nonfinite=True), named("w", 1.0), [[tf.constant(np.nan)]]
    with pytest.warns(UserWarning, match="25 steps in a row"):
        train(optimizer, [w], bad * 25)
    with pytest.raises(tf.errors.InvalidArgumentError, match="1000 steps in a row"):
        train(optimizer, [w], bad * 975, "graph")
    model, (x, y) = compiled(small_model(), tf_optim.SGD(skip_nonfinite=True)), small_data()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        fit(model)
    with pytest.warns(UserWarning, match="skipped"):
        fit(model, data=(x, y * np.nan))


def test_a_subclass_with_update_step_is_refused():
    with pytest.raises(TypeError, match="update_step"):
        type("Mine", (tf_optim.SGD,), {"update_step": lambda *_: None})


def test_another_backend_is_refused_plainly():
    assert "needs Keras's TensorFlow backend" in run_python(
        "-c", "import tf_optim", KERAS_BACKEND="jax", expect=1
    )


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_one_norm_and_one_average_cover_a_gradient_from_an_earlier_micro_batch():
    optimizer = tf_optim.SGD(
        1, global_clipnorm=1, gradient_accumulation_steps=2, use_ema=True, ema_momentum=0.5
    )
    variables = [named("a", 0.0), named("b", 0.0)]
    assert_close(train(optimizer, variables, [[6.0, 8.0], [0.0, None]] * 2), [-1.2, -1.6])
    optimizer.finalize_variable_values(variables)
    assert_close(variables, [-0.9, -1.2])


@pytest.mark.parametrize("mode", MODES)
def test_scalar_and_empty_variables(mode):
    variables = [named("scalar", 1.0), named("empty", np.ones((0, 3)))]
    got = train(
        tf_optim.Adam(0.1, global_clipnorm=1.0),
        variables,
        [[tf.constant(2.0), tf.ones((0, 3))]],
        mode,
    )
    assert_close(got, [0.9, np.ones((0, 3))])


@pytest.mark.parametrize(
    ("create", "error", "text"),
    [
        (lambda: tf_optim.Adam(lr=0.1), ValueError, "Did you mean 'learning_rate'"),
        (
            lambda: tf_optim.Adam(groups=[{"params": "head", "learning_rate": 0.1}]),
            ValueError,
            "Did you mean 'lr'",
        ),
        (lambda: tf_optim.AdamW(layer_decay=0.75), ValueError, 'create_optimizer.model, "AdamW"'),
        (lambda: tf_optim.AdamW([keras.Variable([1.0])], 1e-3), TypeError, "a model's variables"),
        (lambda: tf_optim.LBFGS(max_iter=10), ValueError, "max_evaluations"),
    ],
)
def test_a_habit_from_another_library_is_answered_with_our_way(create, error, text):
    with pytest.raises(error, match=text):
        create()
