"""Groups with an algorithm of their own."""

import copy
import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    TABLE,
    assert_close,
    assert_same,
    compiled,
    fit,
    make_gradients,
    make_variables,
    named,
    small_data,
    small_model,
    sparse_gradients,
    train,
    values,
)
from problems import (
    KERNEL,
    PAIRS,
    TWO,
    embedding_model,
    id_data,
    mixed,
    separately,
    train_and_finalize,
)

import tf_optim
from tf_optim.rule import Rule, keeps

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("ignore:.*touches all its rows")]


def gradients(steps, sparse):
    tables = sparse_gradients(steps) if sparse else make_gradients(steps, TABLE, seed=5)
    return [
        [*kernel, *table]
        for kernel, table in zip(make_gradients(steps, KERNEL), tables, strict=True)
    ]


@pytest.mark.full
@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
@pytest.mark.parametrize(("own", "other"), PAIRS)
def test_it_equals_separate_optimizers(own, other, sparse):
    steps = gradients(7, sparse)
    got = train_and_finalize(mixed(own, other), make_variables(TWO), steps)
    assert_same(got, separately(own, other, steps))


@pytest.mark.grid
@pytest.mark.parametrize(
    "options",
    [
        {"use_ema": True, "ema_momentum": 0.5, "ema_overwrite_frequency": 3, "clipnorm": 1.0},
        {"gradient_accumulation_steps": 2, "swa_start": 1, "loss_scale_factor": 4.0},
        {"lookahead_steps": 2, "state_dtype": "bfloat16", "clipvalue": 0.5},
    ],
    ids=lambda options: next(iter(options)),
)
@pytest.mark.parametrize("mode", ["eager", pytest.param("xla", marks=pytest.mark.full)])
def test_the_whole_optimizer_s_options_reach_every_algorithm(options, mode):
    steps, optimizer = gradients(7, sparse=True), mixed("AdamW", "RowWiseAdagrad", **options)
    got = train_and_finalize(
        optimizer, make_variables(TWO), steps, lambda *arguments: train(*arguments, mode)
    )
    assert_close(got, separately("AdamW", "RowWiseAdagrad", steps, **options), 1e-6)


def two_rules(rate=1, **options):
    """Without a momentum, Momentum takes SGD's step."""
    optimizer = tf_optim.SGD(
        rate, groups=[{"params": "b", "optimizer": "Momentum", "momentum": 0.0}], **options
    )
    return optimizer, [named("a", 0.0), named("b", 0.0)]


def test_there_is_one_global_norm():
    assert_close(train(*two_rules(global_clipnorm=1), [[3.0, 4.0]]), [-0.6, -0.8], 1e-7)


def test_there_is_one_schedule_and_one_rate():
    assert train(*two_rules([1.0, 0.5, 0.25]), [[1.0, 2.0]] * 3) == [-1.75, -3.5]
    optimizer, variables = two_rules()
    step = tf.function(lambda: optimizer.apply([1.0, 2.0], variables))
    step()
    optimizer.learning_rate = 0.5
    step()
    assert values(variables) == [-1.5, -3]


@pytest.mark.parametrize("overflow", [[np.inf, 4.0], [4.0, np.nan]], ids=str)
def test_there_is_one_skip_decision_and_one_loss_scale(overflow):
    inner, variables = two_rules()
    optimizer = tf_optim.LossScaleOptimizer(inner, 4.0)
    assert train(optimizer, variables, [overflow]) == [0, 0]
    assert train(optimizer, variables, [[2.0, 4.0]]) == [-1, -2]
    assert (
        int(inner.skipped_steps),
        int(inner.iterations),
        float(optimizer.dynamic_scale.numpy()),
    ) == (1, 1, 2)


def test_groups_of_prodigy_share_one_estimate_that_sees_no_other_variable():
    shapes = {**TWO, "other/kernel": (6, 3)}
    groups = [
        {"params": name, "optimizer": "Prodigy", "lr": 1.0, "d0": 0.01}
        for name in ("dense", "table")
    ]
    steps = make_gradients(1, shapes) * 8
    got = train(tf_optim.SGD(1.0, groups=groups), make_variables(shapes), steps)
    alone = tf_optim.Prodigy(d0=0.01)
    assert_same(got[:2], train(alone, make_variables(TWO), [grads[:2] for grads in steps]))
    assert alone.d.numpy() > 0.02


def test_settings_start_from_the_class_s_defaults_in_the_factory_too():
    """The factory's own Adagrad has ε = 0 outside the root, and its Adam's β₁ and ε are not for the
    group.
    """
    model = small_model(("a", "b", "c"))
    groups = [
        {"params": "a", "optimizer": "ADAGRAD", "epsilon": 0.9},
        {"params": "b", "optimizer": tf_optim.Adamax},
    ]
    optimizer = tf_optim.create_optimizer(model, "adamw", 0.1, beta_1=0.1, eps=0.5, groups=groups)
    steps = make_gradients(3, dict(enumerate(v.shape for v in model.weights)))
    expected = small_model().weights
    for part, theirs in (
        (slice(2), keras.optimizers.Adagrad(0.1, epsilon=0.9)),
        (slice(2, 4), keras.optimizers.Adamax(0.1)),
    ):
        train(theirs, expected[part], [grads[part] for grads in steps])
    assert_close(train(optimizer, model.weights, steps)[:4], values(expected[:4]))


def test_the_plan_shows_each_variable_s_algorithm_and_what_it_inherits():
    model, lines = embedding_model(), []
    groups = [{"params": "table", "optimizer": "RowWiseAdagrad", "lr_scale": 5}]
    optimizer = tf_optim.create_optimizer(model, "adamw", 0.01, 0.1, groups=groups)
    keys = ("rule", "lazy", "learning_rate", "weight_decay", "state", "bytes")
    assert [tuple(line[key] for key in keys) for line in optimizer.plan()[:2]] == [
        ("RowWiseAdagrad", True, 0.05, 0.1, ["accumulator"], 20 * 4),
        ("AdamW", False, 0.01, 0.1, ["momentum", "velocity"], 6 * 8),
    ]
    optimizer.summary(lines.append)
    assert "RowWiseAdagrad, lazy" in lines[0]
    optimizer = tf_optim.create_optimizer(
        model, "lazyadam", groups=[{"params": "table", "optimizer": "Adam"}]
    )
    assert [line["lazy"] for line in optimizer.plan()] == [False, True, True]


def test_setting_an_attribute_leaves_another_algorithm_s_setting_of_that_name():
    optimizer, variables = two_rules(momentum=0.9)
    train(optimizer, variables, [[1.0, 1.0]])
    optimizer.momentum = 0.5
    assert train(optimizer, variables, [[1.0, 1.0]]) == [-2.5, -2]


def test_the_monitor_measures_each_algorithm_s_step():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.set_weights([np.full((1, 1), 2.0), np.full(1, 4.0)])
    groups = [{"name": "bias", "params": "bias", "optimizer": "Lion", "lr": 0.5}]
    compiled(model, tf_optim.SGD(0.01, groups=groups))
    data = np.full((1, 1), 3, "float32"), np.zeros((1, 1), "float32")  # the gradients are 60 and 20
    history = fit(model, data=data, callbacks=[tf_optim.callbacks.OptimizerMonitor()]).history
    expected = {"default/gradient_norm": 60, "default/update_ratio": 0.3, "bias/gradient_norm": 20}
    expected.update({"bias/update_ratio": 0.125, "bias/learning_rate": 0.5})
    assert {key: history[key][0] for key in expected} == pytest.approx(expected)


def test_the_range_test_runs_each_group_s_algorithm():
    def losses(optimizer):
        return tf_optim.find_learning_rate(
            compiled(small_model(), optimizer), small_data(), steps=8, verbose=0
        ).losses

    assert_close(
        losses(tf_optim.SGD(groups=[{"params": "*", "optimizer": "Adam"}])), losses(tf_optim.Adam())
    )


def test_a_group_s_own_average_is_swapped_in_and_out():
    steps, variables = gradients(4, sparse=False), make_variables(TWO)
    optimizer = mixed("Adam", "ScheduleFreeAdamW")
    expected = separately("Adam", "ScheduleFreeAdamW", steps)
    train(optimizer, variables, steps)
    with optimizer.averaged_weights():
        assert_same(variables, expected[2:])
    assert_same(variables, expected[:2])
    assert not np.allclose(expected[1], expected[3])


def test_fit_equals_a_loop_with_two_optimizers():
    model, twin, (x, y) = embedding_model(), embedding_model(), id_data(16)
    groups = [{"params": "table", "optimizer": "RowWiseAdagrad", "lr": 0.1, "weight_decay": 0}]
    fit(compiled(model, tf_optim.AdamW(0.05, 0.1, groups=groups)), data=(x, y))
    tables, rest = tf_optim.RowWiseAdagrad(0.1), keras.optimizers.AdamW(0.05, 0.1)
    for start in range(0, 16, 4):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((twin(x[start : start + 4]) - y[start : start + 4]) ** 2)
        grads = tape.gradient(loss, twin.weights)
        tables.apply(grads[:1], twin.weights[:1])
        rest.apply(grads[1:], twin.weights[1:])
    assert_close(model.get_weights(), twin.get_weights())


def test_a_config_is_plain_json_and_round_trips():
    optimizer, steps = mixed("Adam", "Prodigy"), gradients(3, sparse=False)
    again = tf_optim.Adam.from_config(json.loads(json.dumps(optimizer.get_config())))
    assert again.get_config() == optimizer.get_config()
    assert_same(*(train(each, make_variables(TWO), steps) for each in (again, optimizer)))


@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize(("saved", "loading"), [("Adam", "Yogi"), ("Yogi", "Adam")])
def test_adam_s_state_never_loads_into_yogi(saved, loading, built):
    source, target, variables = mixed("Adam", saved), mixed("Adam", loading), make_variables(TWO)
    train(source, make_variables(TWO), gradients(2, sparse=False))
    if built:
        target.build(variables)

    def load():
        target.set_weights(source.get_weights())
        target.build(variables)

    with pytest.raises(ValueError, match=f"{saved}'s state for table/embeddings"):
        load()
    assert not built or int(target.iterations) == 0


def test_a_group_that_is_unfrozen_later_starts_its_algorithm_then():
    (kernel, table), steps = make_variables(TWO), gradients(6, sparse=False)
    optimizer = tf_optim.SGD(
        0.02, weight_decay=0.1, groups=[{"params": table, "optimizer": "Adam"}]
    )
    table.trainable = False

    train(optimizer, [kernel], [grads[:1] for grads in steps[:3]])
    optimizer = copy.deepcopy(optimizer)
    table.trainable = True
    assert_same(
        train(optimizer, [kernel, table], steps[3:])[1:], separately("SGD", "Adam", steps[3:])[1:2]
    )


class Unregistered(tf_optim.Optimizer):
    rule = Rule(lambda w, g, s, h: (w - g, {}), keeps())


@pytest.mark.parametrize(
    ("group", "options", "error", "message"),
    [
        ({"optimizer": "Adagrad", "beta_1": 0.5}, {}, ValueError, "'beta_1'.*algorithm is Adagrad"),
        ({"initial_accumulator_value": 0.5}, {}, ValueError, "algorithm is Adam"),
        (
            {"optimizer": "Adagrad", "global_clipnorm": 1},
            {},
            ValueError,
            "holds for the whole optimizer",
        ),
        ({"optimizer": "Adagrad", "epsilon": -1}, {}, ValueError, "group 'group_0'.*epsilon"),
        ({"optimizer": "RowwiseAdagard"}, {}, ValueError, "Did you mean 'RowWiseAdagrad'"),
        ({"optimizer": Unregistered}, {}, ValueError, "Unregistered is not registered"),
        ({"optimizer": keras.optimizers.Adagrad}, {}, TypeError, "tf_optim class or its name"),
        ({"optimizer": tf_optim.Adagrad()}, {}, TypeError, "settings as further keys"),
        ({"optimizer": "Lamb", "lazy": True}, {}, ValueError, "Lamb cannot be `lazy`"),
        ({"optimizer": "Ftrl"}, {"cautious": True}, ValueError, "Ftrl cannot be `cautious`"),
        ({"optimizer": "Ftrl"}, {"state_dtype": "bfloat16"}, ValueError, "group 'group_0'.*Ftrl"),
        ({"optimizer": "ScheduleFreeAdamW"}, {"use_ema": True}, ValueError, "averages by itself"),
    ],
)
def test_what_cannot_work_is_refused_at_construction(group, options, error, message):
    with pytest.raises(error, match=message):
        tf_optim.Adam(groups=[{"params": "*", **group}], **options)


def test_groups_of_prodigy_must_agree_on_its_estimate():
    with pytest.raises(
        ValueError, match="the optimizer and the group 'group_0' must have the same `d0`"
    ):
        tf_optim.Prodigy(groups=[{"params": "*", "optimizer": "Prodigy", "d0": 0.1}])


def test_a_later_setting_that_a_group_cannot_honour_is_refused():
    optimizer = mixed("Adam", "ScheduleFreeAdamW")
    with pytest.raises(ValueError, match="averages by itself"):
        optimizer.use_ema = True
    assert not optimizer.use_ema
