"""`create_optimizer` and groups.

With momentum 0 and gradients of 1, a step shows each variable's rate.
"""

import gc
import json
import pickle
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    assert_close,
    compiled,
    fit,
    make_variables,
    named,
    seeded,
    small_model,
    train,
    values,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tf_optim
from tf_optim import create_optimizer

pytestmark = pytest.mark.core
layers = keras.layers

NAMES = ("first", "second", "head")


def plain_sgd(params, **options):
    return create_optimizer(params, "sgd", **{"lr": 0.1, "momentum": 0, **options})


def moves(optimizer, variables, gradient=1.0):
    before = values(variables)
    after = train(
        optimizer, variables, [[np.full(v.shape, gradient, "float32") for v in variables]]
    )
    return pytest.approx(
        [float((a - b).flat[0]) for a, b in zip(before, after, strict=True)], abs=1e-6
    )


def test_variables_layers_and_patterns_select_and_the_rest_is_default():
    model = small_model(NAMES)
    groups = [
        {"params": model.get_layer("first"), "lr": 0.3},
        {"params": [model.get_layer("second").bias.value], "lr": 0},
        {"params": "head/k*", "lr_scale": 5},
    ]
    assert moves(plain_sgd(model, groups=groups), model.trainable_variables) == [
        0.3,
        0.3,
        0.1,
        0,
        0.5,
        0.1,
    ]


@pytest.mark.parametrize(
    ("pattern", "hits"),
    [
        ("head/*", [1, 0, 0]),
        ("*head/*", [1, 1, 0]),
        ("head", [1, 0, 0]),
        ("net/*/kernel", [1, 1, 0]),
    ],
)
def test_a_pattern_starts_at_any_slash(pattern, hits):
    with keras.name_scope("net"):
        variables = [
            named(path, [1.0]) for path in ("head/kernel", "overhead/kernel", "x/head_bias")
        ]
    assert moves(tf_optim.SGD(0, groups=[{"params": pattern, "lr": 1}]), variables) == hits


def test_each_form_of_rate():
    schedule = keras.optimizers.schedules.ExponentialDecay(0.4, 1, 0.5)
    for rate in (
        [0.4, 0.2, 0.1],
        np.array([0.4, 0.2, 0.1]),
        schedule,
        lambda step: 0.4 / 2 ** float(step),
    ):
        a, b, c, d = variables = [named(name, [1.0]) for name in "abcd"]
        groups = [
            {"params": a, "lr": 0.7},
            {"params": b, "lr_scale": 2},
            {"params": c, "lr": [0.5, 0.6]},
        ]
        optimizer = plain_sgd([a, b, c, d], lr=rate, groups=groups)
        for own, listed in ((0.4, 0.5), (0.2, 0.6), (0.1, 0.6)):
            assert moves(optimizer, variables) == [0.7, 2 * own, listed, own]


def test_a_group_has_its_own_settings_and_one_norm_covers_all():
    variables = [named("a", [1.0]), named("b", [1.0])]
    optimizer = tf_optim.SGD(
        1.0, global_clipnorm=1.0, groups=[{"params": "a", "momentum": 0.5, "nesterov": True}]
    )
    assert_close(
        train(optimizer, variables, [[np.float32([3]), np.float32([4])]]),
        [[1 - 0.6 * 1.5], [1 - 0.8]],
    )


def test_the_filter_goes_by_rank_and_name_and_yields_to_a_group():
    shapes = {
        "a/kernel": (2, 2),
        "query/bias": (2, 2),
        "n/gamma": (2, 2),
        "n/scale": (2,),
        "beta_net/kernel": (2, 2),
        "own/bias": (2,),
    }
    variables = [named(path, np.ones(shape)) for path, shape in shapes.items()]
    groups = [{"params": "own", "weight_decay": 2.0}, {"params": "n", "lr_scale": 2}]
    assert moves(plain_sgd(variables, weight_decay=1.0, groups=groups), variables, 0) == [
        0.1,
        0,
        0,
        0,
        0.1,
        0.2,
    ]


def test_gradients_without_variables_follow_the_groups_or_order_params():
    for order, expected in (([], [[-1], [0]]), (["a", "b"], [[0], [-1]])):
        variables = {name: named(name, [1.0]) for name in "ab"}
        entries = [
            {"params": [variables["b"]]},
            {"params": [variables["a"]]},
            {"order_params": [variables[n] for n in order]},
        ]
        optimizer = plain_sgd(entries, lr=1)
        again = type(optimizer).from_config(optimizer.get_config())
        optimizer.apply([[1.0], [2.0]])
        assert_close(variables.values(), expected)
        copies = [named(name, [1.0]) for name in "ab"]
        again.build(copies)
        again.apply([[1.0], [2.0]])
        assert_close(copies, expected)


def test_a_list_bounds_what_may_be_trained():
    kernel, bias = make_variables()
    for params in ([kernel], [{"params": [kernel]}]):
        with pytest.raises(ValueError, match="dense/bias is not among"):
            plain_sgd(params).apply([tf.ones(3)], [bias])


def test_a_model_may_be_built_and_unfrozen_later():
    first, head = keras.layers.Dense(3, trainable=False), keras.layers.Dense(1)
    model = keras.Sequential([first, head])
    optimizer = plain_sgd(
        model, groups=[{"params": first, "lr": 0.3}, {"params": f"{head.name}/bias", "lr": 0.5}]
    )
    fit(compiled(model, optimizer))
    first.trainable = True
    assert moves(optimizer, model.trainable_variables) == [0.3, 0.3, 0.1, 0.5]


def test_the_model_is_held_weakly_and_not_pickled():
    model = keras.Sequential([keras.Input((500,)), keras.layers.Dense(500)])
    optimizer, reference = (
        plain_sgd(model, groups=[{"params": model}], layer_decay=0.5),
        weakref.ref(model),
    )
    assert len(pickle.dumps(optimizer)) < 10_000
    del model
    gc.collect()
    assert reference() is None


def test_rate_callbacks_keep_ratios_also_after_a_reload(tmp_path):
    model = small_model(NAMES)
    compiled(
        model,
        plain_sgd(
            model, groups=[{"params": "head", "lr": 0.3}, {"params": "first", "lr_scale": 0.5}]
        ),
    )
    scheduler = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
    fit(model, 2, callbacks=[scheduler, keras.callbacks.TensorBoard(tmp_path)])
    events = EventAccumulator(str(tmp_path / "train")).Reload()
    assert [
        tf.make_ndarray(e.tensor_proto) for e in events.Tensors("epoch_learning_rate")
    ] == pytest.approx([0.05, 0.025])
    model.save(tmp_path / "m.keras")
    for each in (model, keras.saving.load_model(tmp_path / "m.keras")):
        assert (
            moves(each.optimizer, each.trainable_variables)
            == [0.0125] * 2 + [0.025] * 2 + [0.075] * 2
        )


def test_loss_scale_cancels_in_fit():
    models = [small_model(), small_model()]
    for model, scale in zip(models, (1, 128), strict=True):
        fit(compiled(model, plain_sgd(model, loss_scale=scale)))
    assert_close(*(model.get_weights() for model in models))


def test_names_and_recipe_arguments():
    variables = make_variables()
    assert (
        type(create_optimizer(variables, " AdamW ", lr=1, momentum=0.9, nesterov=True))
        is tf_optim.AdamW
    )
    assert create_optimizer(variables, "nesterov").nesterov
    assert [
        create_optimizer(variables, name, eps=0.5).epsilon for name in ("adam", "adagrad", "lamb")
    ] == [0.5] * 3
    nadam = create_optimizer(variables, "nadam")
    assert (nadam.momentum_decay, nadam.epsilon, nadam.weight_decay_mode) == (0.004, 1e-8, "l2")


def test_plan_and_summary_show_what_the_patterns_caught():
    model = small_model(NAMES)
    optimizer = create_optimizer(
        model, "adamw", 0.01, 0.05, groups=[{"name": "top", "params": "head/*", "lr_scale": 10}]
    )
    plan, lines = optimizer.plan(), []
    assert not optimizer.built
    assert json.dumps(plan)
    assert [(line["group"], line["split"], line["bytes"]) for line in plan[3:5]] == [
        ("default", (1,), 24),
        ("top", (1, 1), 24),
    ]
    optimizer.summary(lines.append)
    (row,) = [line for line in lines[0].splitlines() if "head/kernel" in line]
    assert [cell.strip() for cell in row.split("│")][3:-1] == [
        "3",
        "AdamW",
        "10",
        "0.1",
        "0.05 decoupled",
        "24 B",
    ]
    assert "224 B" in lines[0].splitlines()[-1]


BAD = [
    ({"lr": -1}, ValueError, r"`lr` must be a number in \[0, inf\); got -1"),
    ({"lr": None}, TypeError, "`lr`"),
    ({"lr": []}, ValueError, "`lr`"),
    ({"lr": [0.1, -1]}, ValueError, r"`lr\[1\]`"),
    ({"momentum": -0.1, "opt": "adamw"}, ValueError, "`momentum`"),
    ({"nesterov": "yes"}, TypeError, "`nesterov`"),
    ({"opt": "sgd", "nesterov": True, "momentum": 0}, ValueError, "momentum"),
    ({"weight_decay": -1}, ValueError, "`weight_decay`"),
    ({"loss_scale": 0}, ValueError, "`loss_scale`"),
    ({"opt": "bdam"}, ValueError, "Did you mean 'adam'"),
    ({"opt": "lion", "eps": 0.1}, ValueError, "`eps"),
    ({"beta1": 0.5}, ValueError, "Did you mean 'beta_1'"),
    ({"learning_rate": 0.5}, TypeError, "`lr`"),
    ({"layer_decay": 1.5}, ValueError, "`layer_decay`"),
    ({"blocks": ["head"]}, ValueError, "`layer_decay`"),
    ({"groups": {"params": "head"}}, TypeError, "list of dicts"),
    ({"groups": [{"params": "head", "lr": -1}]}, ValueError, "group_0.*`lr`"),
    ({"groups": [{"params": "head", "weight_decay": -1}]}, ValueError, "`weight_decay`"),
    (
        {"groups": [{"params": "head", "grad_centralization": 1}]},
        TypeError,
        "`grad_centralization`",
    ),
    ({"groups": [{"params": "head", "lr": 1, "lr_scale": 1}]}, ValueError, "both"),
    ({"groups": [{"params": "head", "lr_scael": 1}]}, ValueError, "Did you mean 'lr_scale'"),
    ({"groups": [{"params": "head", "momentum": 0.5}]}, ValueError, "'momentum'"),
    ({"groups": [{"lr": 1}]}, ValueError, "no `params`"),
    ({"groups": [{"params": []}]}, ValueError, "empty"),
    ({"groups": [{"params": ["head", 3]}]}, TypeError, "got 3"),
    (
        {"groups": [{"params": "haed/*"}]},
        ValueError,
        "'haed/\\*'.*matches no variable.*head/kernel",
    ),
    (
        {"groups": [{"params": "head"}, {"params": "bias"}]},
        ValueError,
        "head/bias is in two groups",
    ),
    (
        {"groups": [{"params": "head"}, {"order_params": ["head/bias"]}]},
        ValueError,
        "lacks.*head/kernel",
    ),
    ({"groups": [{"params": "head"}, {"order_params": ["*"]}]}, ValueError, "first/kernel.*excess"),
    ({"groups": [{"params": "head", "order_params": ["head"]}]}, ValueError, "of its own"),
]


@pytest.mark.parametrize(("options", "error", "message"), BAD)
def test_bad_input_is_refused_at_once(options, error, message):
    model = small_model(NAMES)
    with pytest.raises(error, match=message):
        create_optimizer(model, **options)


def test_a_bad_first_argument_is_refused():
    kernel, bias = make_variables()
    for params, error in (
        ([], ValueError),
        ([kernel, kernel], ValueError),
        ([kernel, 1.0], TypeError),
        ([kernel, {"params": [bias]}], TypeError),
        ("dense", TypeError),
    ):
        with pytest.raises(error, match="model_or_params"):
            create_optimizer(params)


def test_a_class_checks_its_patterns_when_it_is_built():
    optimizer = tf_optim.Adam(groups=[{"params": "haed/*"}])
    with pytest.raises(ValueError, match="dense/kernel"):
        optimizer.build(make_variables())


def test_a_layer_with_weights_that_do_not_train_can_be_a_group_of_a_list():
    model = keras.Sequential(
        [keras.Input((3,)), keras.layers.Dense(3), keras.layers.BatchNormalization()]
    )
    optimizer = plain_sgd(
        model.trainable_variables, groups=[{"params": model.layers[1], "lr": 0.3}]
    )
    assert moves(optimizer, model.trainable_variables) == [0.1, 0.1, 0.3, 0.3]


@pytest.mark.parametrize("trains_the_first", [False, True])
def test_layer_decay_follows_the_optimizer_to_a_model_that_is_built_again(trains_the_first):
    first = small_model()
    optimizer = tf_optim.create_optimizer(first, "sgd", 0.1, momentum=0, layer_decay=0.5)
    if trains_the_first:
        fit(compiled(first, optimizer))
    ours = compiled(small_model(), optimizer)
    plain = compiled(small_model(), keras.optimizers.SGD(0.1))
    start = plain.get_weights()
    for model in (ours, plain):
        fit(model, batch_size=16)
    scales = [0.25, 0.25, 0.5, 0.5, 1, 1]
    steps = zip(start, plain.get_weights(), scales, strict=True)
    assert_close(ours.get_weights(), [w + scale * (after - w) for w, after, scale in steps])


@pytest.mark.parametrize(("by_name", "text"), [(False, "another model"), (True, "matches no")])
def test_a_group_of_another_model_s_layers_is_refused(by_name, text):
    first = small_model()
    head = first.layers[-1]
    groups = [{"params": head.name if by_name else head, "lr_scale": 10}]
    optimizer = tf_optim.create_optimizer(first, groups=groups)
    with pytest.raises(ValueError, match=text):
        fit(compiled(small_model(), optimizer))


def test_a_backbone_keeps_its_group_under_a_new_head_once_the_first_model_is_freed():
    def with_head(backbone, name):
        return seeded(keras.Sequential([keras.Input((3,)), backbone, layers.Dense(1, name=name)]))

    backbone = layers.Dense(4, "tanh")
    first = with_head(backbone, "old_head")
    groups = [{"params": backbone, "lr_scale": 0.5}, {"params": "old_head", "lr_scale": 10}]
    optimizer = plain_sgd(first, groups=groups)
    reference = weakref.ref(first)
    del first
    gc.collect()
    assert reference() is None

    ours = compiled(with_head(backbone, "new_head"), optimizer)
    plain = compiled(with_head(layers.Dense(4, "tanh"), "new_head"), keras.optimizers.SGD(0.1))
    start = plain.get_weights()
    for model in (ours, plain):
        fit(model, batch_size=16)
    steps = zip(start, plain.get_weights(), [0.5, 0.5, 1, 1], strict=True)
    assert_close(ours.get_weights(), [w + scale * (after - w) for w, after, scale in steps])
