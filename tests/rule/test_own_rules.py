"""Algorithms that users write."""

import copy
import dataclasses
import warnings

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
    make_variables,
    named,
    slices,
    slots,
    small_model,
    train,
)

import tf_optim
from tf_optim import registry
from tf_optim.arguments import DECAY, POSITIVE
from tf_optim.rule import GlobalReduction, Rule, Slot, keeps, norm, rms, scalar_slot

pytestmark = pytest.mark.core


def optimizer_class(update, slots=None, ranges=None, **hooks):
    attributes = {"rule": Rule(update, slots or keeps(), **hooks), "ranges": ranges or {}}
    return type("Mine", (tf_optim.Optimizer,), attributes)


def descend(w, g, s, h):
    return w - h.lr * g, {}


@pytest.fixture
def own_registry():
    """Takes back what a test registers."""
    before = dict(registry.REGISTRY)
    yield
    registry.REGISTRY.clear()
    registry.REGISTRY.update(before)


@pytest.mark.parametrize(("size", "expected"), [(norm, 5.0), (rms, 5 / 18**0.5)])
@pytest.mark.parametrize("noop", [False, True])
def test_a_rule_that_says_nothing_of_rows_gets_the_dense_result(size, expected, noop):
    cls = optimizer_class(
        lambda w, g, s, h: (w - g / size(g), {}), zero_gradient_is_noop=lambda slots: noop
    )
    table = named("table", np.ones((6, 3)))
    dense = np.zeros((6, 3))
    dense[1, 0], dense[4, 2] = 3, 4
    assert_close(
        train(cls(1.0), [table], [[slices([1, 4], dense[[1, 4]])]]), [1 - dense / expected]
    )


def test_lazy_is_the_user_s_word_that_rows_are_independent():
    seen = []

    def drift(w, g, s, h):
        seen.append(w.shape[0])
        return w - g - 1, {"count": s["count"] + 1}

    optimizer = optimizer_class(drift, lambda h, shape: [Slot("count", shape=())])(1.0, lazy=True)
    (weights,) = train(optimizer, [named("table", np.zeros((100, 1)))], [[slices([2], [[3]])]])
    assert weights.ravel().tolist() == [0, 0, -4, *[0] * 97]
    assert max(seen) < 100
    assert float(slots(optimizer)[-1]) == 1
    with pytest.raises(ValueError, match="cannot be `lazy`"):
        optimizer_class(descend, rowwise=False)(1.0, lazy=True)


@pytest.mark.parametrize("jit_compile", [True, False])
@pytest.mark.parametrize(
    ("update", "error", "message"),
    [
        (
            lambda w, g, s, h: (w - g, {"momentun": g}),
            ValueError,
            "Mine: 'momentun'. Did you mean 'momentum'",
        ),
        (lambda w, g, s, h: (w - g, {"average": g}), ValueError, "`update` of Mine: 'average'"),
        (
            lambda w, g, s, h: (w - g, {"momentum": g[0]}),
            ValueError,
            r"shape \(3,\) for the 'momentum' of shape",
        ),
        (
            lambda w, g, s, h: (w[None] - g, {}),
            ValueError,
            r"shape \(1, 6, 3\) for the weights of shape \(6, 3\)",
        ),
        (
            lambda w, g, s, h: (tf.cast(w, tf.float64), {}),
            TypeError,
            "float64 weights, but was given float32",
        ),
        (lambda w, g, s, h: w - g, TypeError, "the weights and a dict of state"),
        (lambda w, g, s, h: (w - g, g), TypeError, "state as a dict"),
    ],
)
def test_a_wrong_result_is_named_and_nothing_is_written(update, error, message, jit_compile):
    optimizer = optimizer_class(update, keeps("momentum"))(
        1.0, use_ema=True, jit_compile=jit_compile
    )
    variables = make_variables(TABLE)
    with pytest.raises(error, match=message):
        train(optimizer, variables, [[np.ones((6, 3), "float32")]])
    assert_same(variables, make_variables(TABLE))
    assert int(optimizer.iterations) == 0


@pytest.mark.parametrize(
    "hooks",
    [
        {"refresh": lambda g, s, h: {"basis": g}},
        {"evaluate": lambda w, s, h: (w, {"basis": w})},
        {"evaluate": lambda w, s, h: (w, {}), "resume": lambda w, s, h: (w, {"basis": w})},
        {
            "reduction": GlobalReduction(
                lambda h: {"d": 0.0}, lambda w, g, s, h: [g], lambda sums, h: {"basis": h.d}
            )
        },
    ],
    ids=lambda hooks: list(hooks)[-1],
)
def test_unknown_state_from_any_other_function_is_named(hooks):
    optimizer = optimizer_class(descend, lambda h, shape: [scalar_slot("refresh_in")], **hooks)(1.0)
    variables = [named("w", 1.0)]

    def run():
        train(optimizer, variables, [[1.0]])
        optimizer.finalize_variable_values(variables)
        optimizer.use_training_weights()

    with pytest.raises(ValueError, match=r"Unknown state from `\w+` of Mine: 'basis'"):
        run()


@pytest.mark.parametrize(
    "name", ["gradient_scale", "unscale", "clip_limit", "rate_index", "lr_scale", "first_step"]
)
def test_a_setting_s_name_changes_no_other_stage(name):
    cls = optimizer_class(
        lambda w, g, s, h: (w - h.lr * g + getattr(h, name), {}), ranges={name: POSITIVE}
    )
    assert_close(
        train(cls(1.0, clipnorm=1.0, **{name: 7.0}), [named("w", 0.0)], [[100.0]]), [7 - 1]
    )


@pytest.mark.parametrize("name", ["lr", "t", "first", "replace"])
def test_a_setting_cannot_hide_what_every_rule_is_given(name):
    with pytest.raises(ValueError, match=f"cannot be named '{name}'"):
        optimizer_class(descend, ranges={name: POSITIVE})(1.0, **{name: 1.0})


@pytest.mark.parametrize("name", ["iteration", "learning_rate", "skipped_steps", "lr", "beta"])
def test_a_shared_scalar_cannot_hide_a_counter_or_a_setting(name):
    reduction = GlobalReduction(lambda h: {name: 0.0}, lambda w, g, s, h: [g], lambda sums, h: {})
    with pytest.raises(ValueError, match=f"cannot be named '{name}'"):
        optimizer_class(descend, ranges={"beta": DECAY}, reduction=reduction)(1.0, beta=0.5)


def test_a_setting_without_a_value_is_named():
    with pytest.raises(TypeError, match=r"\['beta'\] in its `ranges`"):
        optimizer_class(descend, ranges={"beta": DECAY})(1.0)


@pytest.mark.parametrize(
    ("slots", "options"),
    [
        (("m", "m"), {}),
        (("average",), {"use_ema": True}),
        (("gradient_accumulator",), {"gradient_accumulation_steps": 2}),
    ],
)
def test_two_slots_cannot_share_a_name(slots, options):
    with pytest.raises(ValueError, match=f"two slots named '{slots[0]}'"):
        optimizer_class(descend, keeps(*slots))(1.0, **options).build(make_variables())


def test_a_class_with_a_built_in_s_name_leaves_that_one_s_files_alone(own_registry, tmp_path):
    model = compiled(small_model(), tf_optim.Lion(0.01))
    fit(model)
    model.save(tmp_path / "built_in.keras")

    class Lion(tf_optim.Optimizer):
        rule = Rule(lambda w, g, s, h: (w - h.lr * g, {"momentum": g}), keeps("momentum"))

    with pytest.warns(UserWarning, match="'lion' now means"):
        registry.register("newer")(Lion)
    loaded = keras.saving.load_model(tmp_path / "built_in.keras").optimizer
    assert type(loaded) is tf_optim.Lion
    assert_same(loaded.get_weights(), model.optimizer.get_weights())
    assert type(tf_optim.from_keras(keras.optimizers.Lion())) is tf_optim.Lion

    model = small_model()
    fit(compiled(model, tf_optim.create_optimizer(model, "lion", 0.01)))
    model.save(tmp_path / "own.keras")
    own = keras.saving.load_model(tmp_path / "own.keras").optimizer
    assert (type(own), int(own.iterations)) == (Lion, 4)
    with pytest.warns(UserWarning, match="another optimizer"):
        tf_optim.Lion().set_weights(own.get_weights())


def test_a_subclass_with_another_rule_has_state_of_its_own():
    class Halved(tf_optim.Adam):
        rule = dataclasses.replace(
            tf_optim.Adam.rule, update=lambda w, g, s, h: (w - g / 2, {"momentum": g})
        )

    class Slower(Halved):
        pass

    halved, adam, slower = Halved(), tf_optim.Adam(), Slower()
    train(halved, [named("w", 1.0)], [[tf.constant(1.0)]])
    with pytest.warns(UserWarning, match=r"another optimizer \(.*Halved\)"):
        adam.set_weights(halved.get_weights())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        slower.set_weights(halved.get_weights())
    assert (int(adam.iterations), int(slower.iterations), halved.plan()[0]["rule"]) == (
        0,
        1,
        "Halved",
    )


def test_a_group_s_class_may_preset_settings_or_have_one_named_like_a_group_s_key(own_registry):
    @registry.register("newer")
    class Preset(tf_optim.Optimizer):
        rule = Rule(lambda w, g, s, h: (w - h.lr * h.lr_scale * g, {}), keeps())
        ranges = {"lr_scale": POSITIVE}

        def __init__(self, learning_rate=1.0, **kwargs):
            super().__init__(learning_rate, lr_scale=0.25, **kwargs)

    optimizer = tf_optim.SGD(1.0, groups=[{"params": "w", "optimizer": Preset, "lr_scale": 2}])
    assert [
        train(each, [named("w", 0.0)], [[1.0]]) for each in (copy.deepcopy(optimizer), optimizer)
    ] == [[-0.5]] * 2


def test_a_name_that_differs_from_a_built_in_s_in_case_keeps_its_place_in_files(own_registry):
    with pytest.warns(UserWarning, match="'lamb' now means"):
        cls = registry.register("newer")(type("LAMB", (tf_optim.SGD,), {}))
    assert keras.saving.get_registered_object("tf_optim>LAMB") is cls
    assert keras.saving.get_registered_object("tf_optim>Lamb") is tf_optim.Lamb


def test_a_subclass_of_muon_with_its_own_rule_still_knows_the_head(own_registry):
    rule = tf_optim.Muon.rule
    attributes = {"rule": Rule(rule.update, rule.slots, specialize=rule.specialize, rowwise=False)}
    registry.register("newer")(type("MyMuon", (tf_optim.Muon,), attributes))
    model = small_model()
    assert [line["rule"] for line in tf_optim.create_optimizer(model, "mymuon").plan()[::2]] == [
        "Muon",
        "Muon",
        "AdamW",
    ]


def test_a_subclass_may_compute_its_rule_and_have_private_names_of_its_own():
    rule = Rule(descend, keeps())

    class Mine(tf_optim.Optimizer):
        rule, _apply = property(lambda self: rule), None

    optimizer = Mine(0.5)
    optimizer._state = "warm-up"
    assert train(optimizer, [named("w", 0.0)], [[1.0]]) == [-0.5]


def test_a_group_of_format_2_keeps_a_setting_that_is_named_like_one_of_its_keys():
    cls = optimizer_class(lambda w, g, s, h: (w - h.depth * g, {}), ranges={"depth": POSITIVE})
    config = cls(1.0, depth=1.0, groups=[{"params": "w"}]).get_config()
    config["groups"].update(format_version=2, groups=[{"name": "a", "params": ["w"], "depth": 3.0}])
    loaded = cls.from_config(config)
    for optimizer in (cls.from_config(loaded.get_config()), loaded):
        assert train(optimizer, [named("w", 0.0)], [[1.0]]) == [-3]


def test_a_scalar_that_is_named_like_one_of_prodigy_s_comes_before_the_slots():
    reduction = GlobalReduction(
        lambda h: {"s_norm": 0.0}, lambda w, g, s, h: [g], lambda sums, h: {}
    )
    optimizer, w = optimizer_class(descend, keeps("m"), reduction=reduction)(1.0), named("w", 0.0)
    optimizer.build([w])
    optimizer.set_weights([np.array(x) for x in (4, 0.5, 9.0, 3.0)])
    assert optimizer.get_state(w)["m"] == 3
    assert optimizer.variables[2].numpy() == 9
