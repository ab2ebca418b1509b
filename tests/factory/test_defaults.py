"""An argument that is left out means the class's default, in the factory and in a group too."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    assert_close,
    assert_same,
    compiled,
    fit,
    make_gradients,
    make_variables,
    named,
    slow_except,
    train,
)
from problems import NAMES, TWO, embedding_model, id_data
from sklearn.datasets import load_digits

import tf_optim
from tf_optim import registry

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
MINDCV = ("SGD", "Momentum", "Adam", "AdamW", "Lion", "RMSprop", "Adagrad", "Lamb", "Nadam", "Adan")
MULTIPLIERS = ("Prodigy", "Lars", "Adadelta")


def settings(optimizer):
    return {
        key: value for key, value in optimizer.get_config().items() if key not in ("name", "groups")
    }


def column(optimizer, key, shapes=TWO):
    optimizer.build(make_variables(shapes))
    return [line[key] for line in optimizer.plan()]


def table_with(name, **keys):
    return [{"params": "table", "optimizer": name, **keys}]


@pytest.mark.parametrize("name", sorted(set(NAMES) - set(MINDCV)))
def test_the_factory_leaves_a_class_its_defaults(name):
    assert settings(tf_optim.create_optimizer(make_variables(), name)) == settings(
        getattr(tf_optim, name)()
    )


@pytest.mark.parametrize("name", [*MINDCV, "nesterov"])
def test_mindcv_s_names_keep_mindcv_s_defaults(name):
    got = settings(tf_optim.create_optimizer(make_variables(), name))
    expected = {
        "learning_rate": 1e-3,
        "weight_decay": 0,
        "momentum": 0.9,
        "nesterov": name == "nesterov",
    }
    assert {key: got[key] for key in expected if key in got} == {
        k: x for k, x in expected.items() if k in got
    }


def test_what_is_given_to_the_factory_holds_even_if_it_is_mindcv_s_default():
    muon = tf_optim.create_optimizer(make_variables(), "muon")
    assert (muon.momentum, muon.nesterov) == (0.95, True)
    muon = tf_optim.create_optimizer(make_variables(), "muon", 0.5, 0.0, 0.9, False)
    assert (float(muon.learning_rate), muon.weight_decay, muon.momentum, muon.nesterov) == (
        0.5,
        0,
        0.9,
        False,
    )


def test_a_user_s_class_keeps_its_defaults_in_the_factory_and_in_a_group(monkeypatch):
    monkeypatch.setitem(registry.REGISTRY, "heavy", None)  # so that it is removed again

    @registry.register("newer")
    class Heavy(tf_optim.Momentum):
        defaults = {"weight_decay": 0.25, "weight_decay_mode": "l2", "cautious": True}

        def __init__(self, learning_rate=0.5, momentum=0.75, **kwargs):
            super().__init__(learning_rate, momentum, **kwargs)

    assert settings(tf_optim.create_optimizer(make_variables(), "heavy")) == settings(Heavy())
    steps = make_gradients(3, TWO)
    got = train(tf_optim.SGD(0.5, groups=table_with("heavy")), make_variables(TWO), steps)
    assert_same(got[1:], train(Heavy(), make_variables(TWO), steps)[1:])


@pytest.mark.full
@pytest.mark.parametrize("name", ["prodigy", "lars"])
def test_the_factory_s_prodigy_and_lars_fit_a_line_as_their_classes_do(name):
    x = np.random.default_rng(0).normal(size=(256, 4)).astype("float32")
    data, losses = (x, x @ np.float32([[1], [-2], [0.5], [1]])), []
    for create in (
        lambda model: tf_optim.create_optimizer(model, name),
        lambda _: getattr(tf_optim, name.title())(),
    ):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        losses.append(fit(compiled(model, create(model)), 8, data).history["loss"])
    assert losses[0] == losses[1]
    assert losses[0][-1] < 0.01 * losses[0][0]


def test_a_recipe_s_schedule_without_a_peak_peaks_at_1_for_a_multiplier():
    optimizer = tf_optim.create_optimizer(
        make_variables(), "prodigy", {"name": "cosine_decay", "total_steps": 9}
    )
    assert float(optimizer.learning_rate) == 1


# Groups with their own algorithm


@pytest.mark.parametrize(
    "create",
    [
        lambda variables, **keys: tf_optim.create_optimizer(variables, "adam", **keys),
        lambda variables, **keys: tf_optim.create_optimizer(variables, "sgd", **keys),
        lambda variables, **keys: tf_optim.Adam(weight_decay_mode="l2", **keys),
    ],
    ids=["adam", "sgd", "class"],
)
def test_a_group_s_class_decides_its_mode_of_decay(create):
    variables = [named(path, np.full(shape, 0.1)) for path, shape in TWO.items()]
    optimizer = create(variables, weight_decay=0.1, groups=table_with("AdamW"))
    table = train(optimizer, variables, [[np.zeros((6, 3), "float32")] * 2] * 100, "graph")[1]
    assert_close([table / 0.1], [np.full((6, 3), (1 - 1e-3 * 0.1) ** 100)])
    assert [line["weight_decay_mode"] for line in optimizer.plan()] == ["l2", "decoupled"]


def test_a_group_has_its_class_s_decay_unless_one_was_given():
    assert column(tf_optim.Adam(groups=table_with("AdamW")), "weight_decay") == [0, 0.004]
    assert column(tf_optim.Adam(weight_decay=0.5, groups=table_with("AdamW")), "weight_decay") == [
        0.5,
        0.5,
    ]
    assert column(tf_optim.Adam(weight_decay=0, groups=table_with("AdamW")), "weight_decay") == [
        0,
        0,
    ]
    assert (
        column(
            tf_optim.Adam(groups=table_with("AdamW", weight_decay_mode="l2")), "weight_decay_mode"
        )[1]
        == "l2"
    )


@pytest.mark.parametrize("name", NAMES)
def test_a_group_inherits_catch_up_and_lazy_where_its_class_has_them(name):
    catches_up = name in tf_optim.list_optimizers(catch_up=True)
    assert column(tf_optim.AdamW(catch_up=True, groups=table_with(name)), "catch_up") == [
        False,
        catches_up,
    ]
    is_lazy = name in tf_optim.list_optimizers(lazy=True)
    assert column(tf_optim.AdamW(lazy=True, groups=table_with(name)), "lazy") == [True, is_lazy]


@pytest.mark.parametrize(
    "keys", [{"catch_up": False}, {"lazy": True}, {"lazy": False}, {"weight_decay_mode": "l2"}]
)
def test_a_group_can_decline_catch_up(keys):
    assert column(tf_optim.AdamW(catch_up=True, groups=table_with("Adam", **keys)), "catch_up") == [
        False,
        False,
    ]


@pytest.mark.full
@pytest.mark.parametrize("name", ["RowWiseAdam", "Adam"])
def test_a_group_that_inherits_catch_up_fits_as_one_that_asks_for_it(name):
    inherits = tf_optim.AdamW(0.05, catch_up=True, groups=table_with(name))
    asks = tf_optim.AdamW(0.05, groups=table_with(name, catch_up=True))
    models = [compiled(embedding_model(), optimizer) for optimizer in (inherits, asks)]
    for model in models:
        fit(model, data=id_data())
    assert_same(*(model.get_weights() for model in models))


@pytest.mark.parametrize(
    ("name", "expected"), [("SGD", 0.01), ("AddSign", 0.1), ("Adamax", 1e-3), ("Adadelta", 1)]
)
def test_without_any_rate_the_factory_gives_a_group_its_class_s(name, expected):
    def rates(*rate):
        optimizer = tf_optim.create_optimizer(
            make_variables(TWO), "adamw", *rate, groups=table_with(name)
        )
        return [line["learning_rate"] for line in optimizer.plan()]

    assert rates() == pytest.approx([1e-3, expected])
    assert rates(1e-3) == pytest.approx([1e-3, 1 if name in MULTIPLIERS else 1e-3])


@pytest.mark.parametrize("name", MULTIPLIERS)
def test_a_multiplier_and_a_step_size_do_not_inherit_each_other_s_rate(name):
    cls = getattr(tf_optim, name)
    assert column(tf_optim.Adam(3e-4, groups=table_with(name)), "learning_rate") == pytest.approx(
        [3e-4, 1]
    )
    assert column(cls(2.0, groups=table_with("SGD")), "learning_rate") == pytest.approx([2, 0.01])
    assert column(cls(2.0, groups=table_with(name)), "learning_rate") == [2, 2]
    assert column(cls(2.0, groups=table_with("SGD", lr_scale=1)), "learning_rate") == [2, 2]
    optimizer = tf_optim.Adam.from_config(tf_optim.Adam(0.5, groups=table_with(name)).get_config())
    optimizer.learning_rate = 0.125  # as a callback does
    assert column(optimizer, "learning_rate") == [0.125, 0.25]
    for rate in (keras.optimizers.schedules.CosineDecay(1e-3, 100), 0):
        with pytest.raises(
            ValueError, match=f"needs an `lr` or an `lr_scale`.*something else to {name}"
        ):
            tf_optim.Adam(rate, groups=table_with(name))


@pytest.mark.parametrize(
    ("options", "name", "key", "expected"),
    [
        ({"weight_decay": 0.1, "weight_decay_mode": "l2"}, "AdamW", "weight_decay_mode", "l2"),
        ({}, "AdamW", "weight_decay", 0),
        ({"catch_up": True}, "RowWiseAdam", "catch_up", False),
        ({"lazy": True}, "Adam", "lazy", False),
        ({}, "Prodigy", "learning_rate", 1e-3),
    ],
)
def test_a_group_that_format_2_saved_goes_on_as_it_was(options, name, key, expected):
    config = tf_optim.Adam(**options, groups=table_with(name, lr_scale=1)).get_config()
    config["groups"].update(
        format_version=2,
        groups=[{"name": "a", "params": ["table"], "optimizer": f"tf_optim>{name}"}],
    )
    loaded = tf_optim.Adam.from_config(config)
    saved_again = tf_optim.Adam.from_config(json.loads(json.dumps(loaded.get_config())))
    assert [column(optimizer, key)[1] for optimizer in (loaded, saved_again)] == [expected] * 2


def test_state_of_format_2_warns_where_a_group_s_rate_is_another_now():
    source = tf_optim.Adam(groups=table_with("Prodigy", lr_scale=1))
    source.build(make_variables(TWO))
    weights = source.get_weights()
    weights.manifest["format_version"] = 2
    source.set_weights(weights)
    with pytest.warns(UserWarning, match='give them `"lr_scale": 1`'):
        tf_optim.Adam(groups=table_with("Prodigy")).set_weights(weights)


# A real task


WAYS = {
    "class": lambda model, name: getattr(tf_optim, name)(),
    "factory": lambda model, name: tf_optim.create_optimizer(model, name),
    "group": lambda model, name: tf_optim.create_optimizer(
        model, groups=[{"params": "*", "optimizer": name}]
    ),
}


@pytest.mark.full
@pytest.mark.parametrize("name", slow_except(NAMES, "Adam", "Lars", "Muon", "Prodigy"))
def test_every_name_learns_the_digits_with_no_other_argument(name):
    digits = load_digits()
    x, y = tf.constant(digits.data / 16, tf.float32), tf.constant(digits.target)
    # These have Keras's default rate of 0.001, with which they need many steps there too.
    steps = {"Adadelta": 100_000, "Ftrl": 20_000}.get(name, 8000 if "Adagrad" in name else 3000)
    losses = {}
    for way, create in WAYS.items():
        keras.utils.set_random_seed(0)
        model = keras.Sequential(
            [keras.Input((64,)), keras.layers.Dense(32, "relu"), keras.layers.Dense(10)]
        )
        optimizer = create(model, name)
        optimizer.build(model.trainable_variables)

        def loss(rows, model=model):
            logits = model(tf.gather(x, rows))
            return tf.reduce_mean(
                tf.nn.sparse_softmax_cross_entropy_with_logits(tf.gather(y, rows), logits)
            )

        @tf.function(jit_compile=name != "Soap")
        def run(model=model, optimizer=optimizer, loss=loss):
            for step in tf.range(steps):
                with tf.GradientTape() as tape:
                    value = loss((32 * step + tf.range(32)) % 1500)
                optimizer.apply(
                    tape.gradient(value, model.trainable_variables), model.trainable_variables
                )

        run()
        optimizer.finalize_variable_values(model.trainable_variables)
        losses[way] = float(loss(tf.range(1500, 1797)))
    assert max(losses.values()) < 0.8 * np.log(10), losses  # a guess has the loss log(10)
