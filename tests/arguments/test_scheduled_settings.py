"""Weight decay and an algorithm's numeric settings follow schedules; a variable can be the learning
rate.
"""

import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    MODES,
    TABLE,
    assert_close,
    assert_same,
    compiled,
    densified,
    fit,
    in_mode,
    make_gradients,
    make_variables,
    named,
    small_model,
    sparse_gradients,
    train,
    values,
)

import tf_optim
from tf_optim.arguments import Number
from tf_optim.registry import BUILT_IN

pytestmark = pytest.mark.core


def line(start, end, steps=6):
    return keras.optimizers.schedules.PolynomialDecay(start, steps, end)


def on_line(start, end, step, steps=6):
    return start + (end - start) * min(step, steps) / steps


def torch_adamw(w, gradients, lr, beta_1, beta_2, decay):
    """torch's AdamW when a scheduler rewrites the group before each step."""
    w, m, v = w.astype(np.float64), 0.0, 0.0
    for step, g in enumerate(gradients):
        b1, b2, t = beta_1(step), beta_2(step), step + 1
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g * g
        w = w * (1 - lr * decay(step)) - lr * m / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + 1e-8)
    return w


def scheduled_adamw(**options):
    schedules = {
        "weight_decay": line(0.0, 0.6),
        "beta_1": line(0.9, 0.5),
        "beta_2": line(0.8, 0.95),
    }
    return tf_optim.AdamW(0.1, epsilon=1e-8, epsilon_after_correction=True, **schedules, **options)


def expected_adamw(w, gradients, calls=lambda step: step):
    ends = ((0.9, 0.5), (0.8, 0.95), (0.0, 0.6))
    return torch_adamw(
        w, gradients, 0.1, *(lambda step, x=x: on_line(*x, calls(step)) for x in ends)
    )


@pytest.mark.parametrize("mode", MODES)
def test_adamw_follows_its_schedules(mode):
    variables, steps = make_variables(), make_gradients(8)
    expected = [
        expected_adamw(w, own)
        for w, own in zip(values(variables), zip(*steps, strict=True), strict=True)
    ]
    assert_close(train(scheduled_adamw(), variables, steps, mode), expected)


def test_with_accumulation_a_schedule_counts_batches():
    variables, steps = make_variables(), make_gradients(8)
    means = [(a[0] + b[0]) / 2 for a, b in zip(steps[::2], steps[1::2], strict=True)]
    expected = expected_adamw(values(variables)[0], means, calls=lambda step: 2 * step + 1)
    assert_close(
        train(scheduled_adamw(gradient_accumulation_steps=2), variables, steps, "graph")[:1],
        [expected],
    )


@pytest.mark.parametrize("catch_up", [False, True])
def test_rows_outside_the_batch_follow_the_schedules(catch_up):
    (table,), steps = make_variables(TABLE), sparse_gradients(8)
    w, a, gradients = table.numpy().astype(np.float64), 0.0, [densified(step[0]) for step in steps]
    for step, g in enumerate(gradients):
        a = on_line(0.0, 0.9, step) * a + g
        w = w * (1 - 0.1 * on_line(0.6, 0.1, step)) - 0.1 * a
    settings = {
        "momentum": line(0.0, 0.9),
        "weight_decay": line(0.6, 0.1),
        "weight_decay_mode": "decoupled",
    }
    optimizer = tf_optim.Momentum(0.1, catch_up=catch_up, **settings)
    train(optimizer, [table], steps, "graph")
    assert_close([optimizer.get_state(table)["momentum"]], [a])
    optimizer.finalize_variable_values([table])
    assert_close([table], [w])


def test_groups_have_their_own_schedules_and_exclusions_hold():
    variables = [named(f"{layer}/kernel", [[1.0]]) for layer in "abcd"]
    groups = [
        {"params": "a", "weight_decay": lambda step: 0.1 * tf.cast(step + 1, tf.float32)},
        {"params": "b", "optimizer": "Momentum", "momentum": line(0.0, 0.6), "weight_decay": 0.0},
    ]
    optimizer = tf_optim.SGD(1.0, weight_decay=line(0.5, 0.2), groups=groups)
    optimizer.exclude_from_weight_decay(variables[3:])
    zero, one = np.zeros((1, 1), "float32"), np.ones((1, 1), "float32")
    got = train(optimizer, variables, [[zero, one, zero, zero]] * 2, "graph")
    assert_close(got, [0.9 * 0.8, 1 - 1 - 1.1, 0.5 * 0.55, 1.0])
    assert [x["weight_decay"] for x in optimizer.plan()] == pytest.approx([0.3, 0.0, 0.4, 0.0])
    assert float(optimizer.weight_decay) == pytest.approx(0.4)


@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.full) for name in BUILT_IN])
def test_schedules_equal_setting_the_numbers_by_hand(name):
    cls, steps = BUILT_IN[name].cls, make_gradients(4)
    names = [
        key for key, kind in cls.ranges.items() if isinstance(kind, Number) and kind.takes_schedule
    ]
    starts = {key: float(getattr(cls(0.01), key) or 0.1) for key in (*names, "weight_decay")}
    starts = {key: value for key, value in starts.items() if value > 0}
    by_hand, variables = cls(0.01, **starts), make_variables()
    for step, gradients in enumerate(steps):
        for key, start in starts.items():
            setattr(by_hand, key, start * 0.9**step)
        expected = train(by_hand, variables, [gradients])
    schedules = {
        key: lambda t, x=x: x * np.float64(0.9) ** tf.cast(t, tf.float64)
        for key, x in starts.items()
    }
    assert_close(train(cls(0.01, **schedules), make_variables(), steps, "graph"), expected, 1e-6)


@pytest.mark.grid
@pytest.mark.parametrize("container", ["keras", "pickle"])
def test_schedules_are_saved(container, tmp_path):
    groups = [{"params": "head", "optimizer": "SGD", "momentum": line(0.5, 0.9), "lr": 0.01}]
    model = compiled(
        small_model((None, None, "head")), scheduled_adamw(groups=groups, use_ema=True)
    )
    fit(model)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    if container == "pickle":
        compiled(loaded, pickle.loads(pickle.dumps(model.optimizer)))
    fit(model), fit(loaded)
    assert_same(loaded.get_weights(), model.get_weights())
    assert float(loaded.optimizer.beta_1) == pytest.approx(0.5)


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_schedule_that_leaves_the_range_stops_before_the_step(mode):
    optimizer, w = tf_optim.Adam(0.1, beta_1=line(0.5, 3.5)), named("w", 1.0)
    with pytest.raises(tf.errors.InvalidArgumentError, match="`beta_1` must be"):
        train(optimizer, [w], [[1.0]] * 2, mode)
    assert (int(optimizer.iterations), float(w)) == (1, pytest.approx(0.9, abs=1e-5))


def test_bad_schedules_are_refused():
    with pytest.raises(ValueError, match="`beta_1` fails at step 0"):
        tf_optim.Adam(beta_1=line(2.0, 0.5))
    for create in (lambda x: tf_optim.Adam(clipnorm=x), lambda x: tf_optim.Muon(ns_steps=x)):
        with pytest.raises(TypeError, match="takes no schedule"):
            create(line(5.0, 1.0))


def test_what_would_silently_go_wrong_is_refused():
    with pytest.raises(ValueError, match=r"`beta_2` ≥ `beta_1`.* at step 27"):
        tf_optim.Adam(beta_1=line(0.85, 0.95, 50), beta_2=0.9, catch_up=True)
    with pytest.raises(TypeError, match="`lr` cannot be a variable"):
        tf_optim.Adam(groups=[{"params": "head", "lr": tf.Variable(0.1)}])


def test_a_schedule_can_be_set_unless_a_traced_step_would_miss_it():
    optimizer, w = tf_optim.SGD(1.0, weight_decay=0.5), named("w", 1.0)
    train(optimizer, [w], [[0.0]])
    optimizer.weight_decay = line(0.0, 0.6)
    step = tf.function(lambda: optimizer.apply([tf.zeros(())], [w]))
    step()
    assert float(w) == pytest.approx(0.5 * 0.9)
    with pytest.raises(ValueError, match="already traced"):
        optimizer.weight_decay = 0.0


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("create", [tf.Variable, keras.Variable])
def test_a_variable_is_followed_as_the_learning_rate(create, mode):
    rate, w = create(1.0), named("w", 0.0)
    optimizer = tf_optim.SGD(rate)
    step = in_mode(lambda: optimizer.apply([tf.ones(())], [w]), mode)
    for change in (
        lambda: None,
        lambda: rate.assign(0.5),
        lambda: setattr(optimizer, "learning_rate", 0.25),
    ):
        change()
        step()
    optimizer.learning_rate.assign(0.125)
    assert (float(w), float(rate.numpy()), optimizer.get_config()["learning_rate"]) == (
        -1.75,
        0.125,
        0.125,
    )


def test_a_variable_rate_works_with_callbacks_and_is_saved(tmp_path):
    model = compiled(small_model(), tf_optim.Adam(rate := tf.Variable(0.5)))
    fit(model, callbacks=[keras.callbacks.LearningRateScheduler(lambda epoch, lr: lr / 4)])
    model.save(tmp_path / "model.keras"), model.save_weights(tmp_path / "model.weights.h5")
    path, weights = (
        tf.train.Checkpoint(o=model.optimizer).save(tmp_path / "c"),
        model.optimizer.get_weights(),
    )
    assert float(keras.saving.load_model(tmp_path / "model.keras").optimizer.learning_rate) == 0.125
    assert float(pickle.loads(pickle.dumps(model.optimizer)).learning_rate) == 0.125
    for load in (
        lambda: model.load_weights(tmp_path / "model.weights.h5"),
        lambda: tf.train.Checkpoint(o=model.optimizer).restore(path),
    ):
        rate.assign(1.0)
        with pytest.warns(UserWarning, match="replaced its learning rate"):
            load()
        assert float(rate) == 0.125
    rate.assign(1.0)
    model.optimizer.set_weights(weights)
    assert float(rate) == 0.125
    tree = model.get_state_tree("numpy_array")
    for load in (
        lambda: model.optimizer.set_weights(list(weights)),
        lambda: model.set_state_tree(tree),
    ):
        rate.assign(1.0)
        load()
        assert float(rate) == 0.125
