import json

import keras
import numpy as np
import pytest
from helpers import assert_close, make_gradients, make_variables, named, small_model, train, values
from problems import DROP_INS, OWN

import tf_optim

pytestmark = pytest.mark.core


def assert_goes_on_like(theirs, exclude=False):
    steps, variables = make_gradients(10), make_variables()
    if exclude:
        theirs.exclude_from_weight_decay(var_names=["bias"])
    halfway = train(theirs, variables, steps[:5])
    ours, results = tf_optim.from_keras(theirs), []
    assert type(ours) is getattr(tf_optim, type(theirs).__name__)
    for optimizer in (ours, theirs):
        for variable, value in zip(variables, halfway, strict=True):
            variable.assign(value)
        results.append(train(optimizer, variables, steps[5:]))
    assert_close(*results)
    return ours, variables


@pytest.mark.grid
@pytest.mark.parametrize("name", DROP_INS)
def test_the_next_steps_equal_keras_s(name):
    schedule = keras.optimizers.schedules.ExponentialDecay(0.05, 3, 0.5)
    options = {
        "learning_rate": schedule,
        "weight_decay": 0.2,
        "gradient_accumulation_steps": 2,
        **OWN[name][-1],
    }
    assert_goes_on_like(getattr(keras.optimizers, name)(**options), exclude=True)


def test_the_average_is_carried_over():
    theirs, results = keras.optimizers.Adam(0.05, use_ema=True, ema_momentum=0.9), []
    ours, variables = assert_goes_on_like(theirs)
    for optimizer in (ours, theirs):
        optimizer.finalize_variable_values(variables)
        results.append(values(variables))
    assert_close(*results)


def test_the_loss_scale_is_carried_over():
    theirs = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.5, 0.9), 2.0, 3)
    assert float(assert_goes_on_like(theirs)[0].dynamic_scale) == float(theirs.dynamic_scale) == 16


def test_an_unbuilt_optimizer_gives_its_settings():
    theirs = keras.optimizers.AdamW(0.1, 1.0)
    theirs.exclude_from_weight_decay(var_names=["bias"])
    ours = tf_optim.from_keras(theirs, lazy=True)
    assert_close(train(ours, [named("kernel", 1.0), named("bias", 1.0)], [[0.0, 0.0]]), [0.9, 1])
    assert ours.lazy


def test_other_classes_are_refused():
    for other in ("adam", tf_optim.Adam(), type("Adam", (keras.optimizers.Adam,), {})()):
        with pytest.raises(TypeError, match="takes an instance of Keras 3's"):
            tf_optim.from_keras(other)


def test_an_average_added_on_the_way_starts_from_the_weights():
    theirs, w = keras.optimizers.SGD(1.0), named("w", 8.0)
    train(theirs, [w], [[np.ones((), "float32")]] * 2)
    ours = tf_optim.from_keras(theirs, use_ema=True)
    train(ours, [w], [[1.0]])
    ours.finalize_variable_values([w])
    assert float(w) == 5
    with pytest.raises(ValueError, match="gradient_accumulation_steps"):
        tf_optim.from_keras(theirs, gradient_accumulation_steps=2)


def test_a_half_finished_accumulation_under_a_fixed_loss_scale():
    assert_goes_on_like(
        keras.optimizers.SGD(0.5, gradient_accumulation_steps=2, loss_scale_factor=8.0)
    )


NET = {
    "hidden/kernel": (6, 3),
    "hidden/bias": (3,),
    "head/kernel": (3, 6),
    "embedding/embeddings": (6, 3),
}
newer_keras = pytest.mark.skipif(
    not hasattr(keras.optimizers, "MultiOptimizer"), reason="this Keras lacks the class"
)


def assert_converts(create, after):
    """Converted after that many steps, and saved and loaded two steps later, it ends where
    `create()` does alone.
    """
    steps, variables, theirs = make_gradients(9, NET), make_variables(NET), create()
    expected = train(create(), make_variables(NET), steps)
    train(theirs, variables, steps[:after])
    ours = tf_optim.from_keras(theirs)
    train(ours, variables, steps[after : after + 2])
    loaded = type(ours).from_config(json.loads(json.dumps(ours.get_config())))
    loaded.set_weights(ours.get_weights())
    assert_close(train(loaded, variables, steps[after + 2 :]), expected)
    return ours


def multi(default, **by_layer):
    by_pattern = {f"{layer}/.*": optimizer for layer, optimizer in by_layer.items()}
    return keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(default, by_pattern))


@pytest.mark.parametrize("after", [0, 3])
def test_lamb_is_carried_over(after):
    assert (
        type(assert_converts(lambda: keras.optimizers.Lamb(0.05, beta_1=0.8, clipnorm=2.0), after))
        is tf_optim.Lamb
    )


@pytest.mark.grid
@newer_keras
@pytest.mark.parametrize("after", [0, 3])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {
            "weight_decay": 0.3,
            "adam_weight_decay": 0.2,
            "adam_lr_ratio": 0.5,
            "rms_rate": 0.4,
            "epsilon": 0.01,
        },
        {
            "exclude_layers": ["head"],
            "exclude_embeddings": False,
            "nesterov": False,
            "gradient_accumulation_steps": 2,
        },
    ],
)
def test_muon_is_carried_over(options, after):
    assert (
        type(assert_converts(lambda: keras.optimizers.Muon(0.05, **options), after))
        is tf_optim.Muon
    )


@pytest.mark.grid
@newer_keras
@pytest.mark.parametrize("after", [0, 3])
@pytest.mark.parametrize("library", [keras.optimizers, tf_optim], ids=["keras", "tf_optim"])
def test_a_multi_optimizer_becomes_groups(library, after):
    def create():
        rate = keras.optimizers.schedules.ExponentialDecay(0.05, 3, 0.5)
        default = library.AdamW(0.02, 0.5, beta_1=0.7)
        if after:
            default.exclude_from_weight_decay(var_names=["bias"])
        return multi(
            default,
            head=library.SGD(rate, 0.9),
            embedding=keras.optimizers.Adagrad(0.1, weight_decay=0.1),
        )

    assert [line["rule"] for line in assert_converts(create, after).plan()] == [
        "AdamW",
        "AdamW",
        "SGD",
        "Adagrad",
    ]


@newer_keras
@pytest.mark.parametrize("muon_is_the_default", [False, True])
def test_muon_inside_a_multi_optimizer(muon_is_the_default):
    def create():
        muon, adam = (
            keras.optimizers.Muon(0.05, adam_lr_ratio=0.5, adam_weight_decay=0.3),
            keras.optimizers.Adam(0.01),
        )
        return multi(muon, head=adam) if muon_is_the_default else multi(adam, hidden=muon)

    assert_converts(create, 3)


@newer_keras
@pytest.mark.parametrize(
    ("create", "cause"),
    [
        (
            lambda k: k.Lamb(0.5, weight_decay=0.1),
            r"trust ratio.*tf_optim.Lamb\(learning_rate=0.5, .*decay=0.1\)",
        ),
        (
            lambda k: k.ScheduleFreeAdamW(0.5, warmup_steps=7),
            r"tf_optim.ScheduleFreeAdamW\(.*warmup_steps=7\)",
        ),
        (lambda k: k.Muon(muon_a=3.0), r"coefficients.*tf_optim.Muon\("),
        (lambda k: k.Muon(rms_rate=None), r"rms_rate.*tf_optim.Muon\("),
        (lambda k: multi(k.Adam(clipnorm=1.0), head=k.SGD()), "`clipnorm`.*groups="),
        (
            lambda k: multi(k.Adam(global_clipnorm=1.0), head=k.SGD(global_clipnorm=1.0)),
            "one norm.*groups=",
        ),
    ],
)
def test_other_maths_is_refused_with_the_nearest_call(create, cause):
    with pytest.raises(ValueError, match=cause):
        tf_optim.from_keras(create(keras.optimizers))


@newer_keras
def test_a_bias_that_keras_s_muon_orthogonalizes_is_named():
    theirs = keras.optimizers.Muon()
    theirs.build(make_variables({"query/bias": (6, 3)}))
    with pytest.raises(ValueError, match=r"query/bias.*tf_optim.Muon\("):
        tf_optim.from_keras(theirs)


def test_lamb_s_state_is_carried_over_when_the_other_decay_is_asked_for():
    theirs, variables = keras.optimizers.Lamb(weight_decay=0.1), make_variables()
    train(theirs, variables, gradients := make_gradients(1))
    ours = tf_optim.from_keras(theirs, weight_decay=0.1)
    assert_close([ours.get_state(variables[0])["momentum"]], [0.1 * gradients[0][0]])


@newer_keras
@pytest.mark.parametrize("option", ["lazy", "catch_up"])
@pytest.mark.parametrize("kind", ["muon", "multi"])
def test_overrides_reach_the_groups(kind, option):
    theirs = (
        keras.optimizers.Muon()
        if kind == "muon"
        else multi(keras.optimizers.SGD(), embedding=keras.optimizers.Adam())
    )
    theirs.build(make_variables(NET))
    table = tf_optim.from_keras(theirs, weight_decay=0.25, **{option: True}).plan()[-1]
    assert (table[option], table["weight_decay"]) == (True, 0.25)


@newer_keras
def test_a_variable_that_the_groups_do_not_know_is_refused():
    theirs, variables = (
        multi(keras.optimizers.Adam(), head=keras.optimizers.SGD()),
        make_variables(NET),
    )
    theirs.build(variables[:2] + variables[3:])
    with pytest.raises(ValueError, match="head/kernel is not among"):
        tf_optim.from_keras(theirs).build(variables)


@newer_keras
def test_members_that_one_optimizer_cannot_stand_for_are_refused():
    warmed_up, variables = keras.optimizers.SGD(), make_variables(NET)
    train(warmed_up, variables[2:3], [make_gradients(1, NET)[0][2:3]])
    (theirs := multi(keras.optimizers.Adam(), head=warmed_up)).build(variables)
    with pytest.raises(ValueError, match=r"numbers of steps, \[0, 1\]"):
        tf_optim.from_keras(theirs)
    model = small_model()
    with pytest.raises(ValueError, match="read from the model"):
        tf_optim.from_keras(multi(tf_optim.create_optimizer(model, "muon"), head=tf_optim.SGD()))
