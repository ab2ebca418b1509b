"""Reading and assigning an optimizer's attributes works as with Keras's, or raises.

It is never ignored.
"""

import copy
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_close, assert_same, compiled, fit, in_mode, named, small_model, train

import tf_optim

pytestmark = pytest.mark.core
WRAPPERS = pytest.mark.parametrize(
    "wrap", [lambda x: x, tf_optim.LossScaleOptimizer], ids=["plain", "loss_scale"]
)


@WRAPPERS
@pytest.mark.parametrize("rate", [0.1, [0.1, 0.2]], ids=["number", "schedule"])
@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
def test_the_learning_rate_computes_as_keras_s_does(rate, mode, wrap):
    def expressions(optimizer):
        lr, g = optimizer.learning_rate, tf.ones(2)
        return [
            *(0.5 * lr * g, lr * g, g * lr, -lr * g, tf.multiply(g, lr), lr**2 * g, (1 - lr) * g),
            *(
                tf.maximum(lr / 4, tf.constant(1e-5)),
                tf.where(g > 0, lr, 0.0),
                keras.ops.multiply(lr, g),
            ),
            tf.function(lambda x: 0 - x)(-lr),
        ]

    ours, theirs = wrap(tf_optim.SGD(rate)), keras.optimizers.SGD(0.1)
    got = in_mode(lambda: expressions(ours), mode)()
    assert {x.dtype for x in got} == {tf.float32}
    assert_same(got, expressions(theirs))


def test_a_scheduled_setting_computes_as_the_rate_does():
    optimizer = tf_optim.SGD(
        momentum=keras.optimizers.schedules.CosineDecay(0.5, 10), weight_decay=lambda step: 0.25
    )
    assert_same(
        [2 * optimizer.momentum * tf.ones(1), 2 * optimizer.weight_decay * tf.ones(1)], [[1], [0.5]]
    )


def test_a_small_rate_times_float16_and_a_rate_times_rows():
    assert float(tf_optim.SGD(1e-8).learning_rate * tf.constant(1e4, "float16")) == pytest.approx(
        1e-4, rel=1e-3
    )
    rows = tf_optim.SGD(0.5).learning_rate * tf.IndexedSlices(
        tf.ones((1, 2)), tf.constant([3]), tf.constant([9, 2])
    )
    assert_same([rows.indices, rows.values], [[3], [[0.5, 0.5]]])


def test_a_scheduled_rate_still_serves_as_a_number():
    lr = tf_optim.SGD([0.125]).learning_rate
    other = tf_optim.SGD(lr)
    other.learning_rate = other.learning_rate * 2
    assert [float(lr), lr.numpy(), np.asarray(lr), float(other.learning_rate) / 2] == [0.125] * 4
    assert f"{lr:.3f}" == "0.125"


def test_every_way_to_assign_the_rate_reaches_a_traced_step(tmp_path):
    optimizer, w = tf_optim.SGD(1.0), named("w", 0.0, "float64")
    rate = optimizer.learning_rate
    step = tf.function(lambda: optimizer.apply([tf.ones((), "float64")], [w]))
    checkpoint = tf.train.Checkpoint(rate=rate)
    path = checkpoint.write(str(tmp_path / "rate"), tf.train.CheckpointOptions(enable_async=True))
    checkpoint.sync()
    changes = [
        (lambda: rate.assign(0.1), 0.1),
        (lambda: rate.assign(np.float32(0.25)), 0.25),
        (lambda: rate.assign_add(0.25), 0.5),
        (tf.function(lambda: rate.assign(rate * 4)), 2.0),
        (lambda: setattr(optimizer, "_learning_rate", 0.3), 0.3),
        (lambda: checkpoint.read(path), 1.0),
    ]
    for change, expected in changes:
        w.assign(0.0)
        change()
        step()
        assert w.numpy() == -expected
    assert optimizer.learning_rate is rate is optimizer._learning_rate
    assert isinstance(rate, keras.Variable)
    assert (
        repr(rate)
        == f"<Variable path={optimizer.name}/learning_rate, shape=(), dtype=float32, value=1.0>"
    )
    assert [float(x) for x in (copy.deepcopy(rate), pickle.loads(pickle.dumps(rate)))] == [1, 1]


def test_a_saved_model_can_read_the_rate(tmp_path):
    module = tf.Module()
    module.optimizer = tf_optim.SGD(0.25)
    module.rate = module.optimizer.learning_rate
    module.read = tf.function(lambda: 2 * module.rate, input_signature=[])
    tf.saved_model.save(module, str(tmp_path))
    assert float(tf.saved_model.load(str(tmp_path)).read()) == 0.5


@pytest.mark.parametrize("library", [tf_optim, keras.optimizers], ids=["ours", "keras"])
def test_another_optimizer_s_rate_is_copied(library):
    other, variables = library.Adam(0.25), [named("a", 0.0), named("b", 0.0)]
    groups = [{"params": "b", "lr": other.learning_rate}]
    copies = [
        tf_optim.SGD(other.learning_rate, groups=groups),
        tf_optim.create_optimizer(variables, "sgd", other.learning_rate),
    ]
    for optimizer in copies:
        optimizer.learning_rate = 0.5
    assert float(other.learning_rate) == 0.25
    other.learning_rate = 4.0
    assert train(copies[0], variables, [[1.0, 1.0]]) == [-0.5, -0.5]


@WRAPPERS
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("lr", "Use `learning_rate`"),
        ("learning_rat", "Use `learning_rate`"),
        ("LR", "Use `learning_rate`"),
        ("beta1", "Use `beta_1`"),
        ("betas", "Use `beta_1` and `beta_2`"),
        ("eps", "Use `epsilon`"),
        ("clip_norm", "Use `clipnorm`"),
        ("weightdecay", "Use `weight_decay`"),
        ("momentum", "Its settings are: .*beta_1"),
        ("groups", "no setting `groups`"),
    ],
)
def test_a_name_that_is_no_setting_is_refused(name, message, wrap):
    optimizer = wrap(tf_optim.Adam())
    with pytest.raises(AttributeError, match=message):
        setattr(optimizer, name, 0.25)
    assert not hasattr(optimizer, name)


def test_programs_and_subclasses_keep_attributes_of_their_own():
    class Own(tf_optim.Adam):
        def __init__(self, rate=0.1, **kwargs):
            super().__init__(rate, **kwargs)
            self.lr, self.momentum, self.beta_3 = rate, 1, 2

    class Plain(tf_optim.Adam):
        pass

    optimizer, own = tf_optim.Adam(), Own()
    optimizer.run_id = optimizer.max_learning_rate = optimizer.old_weight_decay = 7
    assert (optimizer.run_id, own.lr, own.momentum, own.beta_3) == (7, 0.1, 1, 2)
    for name, real in (("lr", "learning_rate"), ("beta1", "beta_1")):
        with pytest.raises(AttributeError, match=real):
            setattr(Plain(), name, 0.5)


def test_the_loss_scale_can_be_assigned():
    optimizer = tf_optim.LossScaleOptimizer(tf_optim.SGD(), 8.0)
    optimizer.dynamic_scale = 2.0
    assert float(optimizer.scale_loss(1.0)) == float(optimizer.dynamic_scale) == 2


@pytest.mark.grid
@WRAPPERS
def test_keras_s_private_count_and_schedule_are_live(wrap):
    schedule = keras.optimizers.schedules.PolynomialDecay(0.1, 100, 0.0)
    ours = compiled(small_model(), wrap(tf_optim.SGD(schedule, gradient_accumulation_steps=2)))
    theirs = compiled(small_model(), keras.optimizers.SGD(schedule, gradient_accumulation_steps=2))
    for model in (ours, theirs):
        fit(model)
        assert int(model.optimizer._iterations) == 4
        model.optimizer._iterations.assign(50)
        fit(model)
        assert int(model.optimizer.iterations) == 27
        assert model.optimizer._learning_rate is schedule
    assert_close(ours.get_weights(), theirs.get_weights())


@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize(("name", "expected"), [("Adamax", 0.01), ("RAdam", 0.003)])
def test_a_variable_that_joined_late_counts_on_after_the_steps_are_set_back(name, expected, mode):
    optimizer, variables = getattr(tf_optim, name)(0.01), [named("early", 0.0), named("late", 0.0)]
    train(optimizer, variables[:1], [[5.0]] * 300, "graph")
    step = tf.function(lambda: optimizer.apply([tf.constant(5.0)] * 2, variables))
    step()
    in_mode(lambda: optimizer.iterations.assign(0), mode)()
    path = [(step(), float(variables[1]))[1] for _ in range(400)]
    sizes = -np.diff(path)
    assert sizes[198] == pytest.approx(expected, rel=0.1)
    assert sizes[250:].max() < 0.0101  # also where the count passes the step at which it joined
