"""State finds its own variable, or the load says why it cannot."""

import copy
import functools
import json
import pickle
import warnings

import keras
import numpy as np
import pytest
import saved_runs
import tensorflow as tf
from helpers import (
    assert_close,
    assert_same,
    compiled,
    fit,
    make_gradients,
    make_variables,
    named,
    slices,
    slots,
    small_model,
    train,
    values,
)

import tf_optim
from tf_optim._structure.identity import Identity
from tf_optim._structure.matching import match

pytestmark = pytest.mark.core

ONE = [np.float32(1)]
TWINS = {"a/kernel": (6, 3), "b/kernel": (6, 3)}
no_warnings = pytest.mark.filterwarnings("error::UserWarning")


def stored(optimizer):
    store = {}
    optimizer.save_own_variables(store)
    return store


def trained(shapes=TWINS, **options):
    optimizer, variables = tf_optim.Adam(0.1, **options), make_variables(shapes)
    train(optimizer, variables, make_gradients(2, shapes))
    return optimizer, variables


def zero_step(model):
    train(
        model.optimizer,
        model.trainable_variables,
        [[np.zeros(v.shape, "float32") for v in model.trainable_variables]],
    )


@no_warnings
@pytest.mark.parametrize("route", ["keras", "weights"])
def test_exclusions_add_up_take_layer_names_and_survive_a_reload(route, tmp_path):
    def new():
        model = compiled(
            small_model(("first", "second", "head")), tf_optim.AdamW(0.1, weight_decay=1)
        )
        model.set_weights([np.ones(w.shape) for w in model.weights])
        return model

    model = new()
    model.optimizer.exclude_from_weight_decay(var_names=["second"])
    model.optimizer.exclude_from_weight_decay([model.get_layer("head").bias])
    model.optimizer.build(model.trainable_variables)
    if route == "keras":
        model.save(tmp_path / "m.keras")
        model = keras.saving.load_model(tmp_path / "m.keras")
    else:
        model.save_weights(tmp_path / "m.weights.h5")
        (model := new()).load_weights(tmp_path / "m.weights.h5")
    zero_step(model)
    assert [w.flat[0] for w in model.get_weights()] == pytest.approx([0.9, 0.9, 1, 1, 0.9, 1])


@pytest.mark.parametrize("built", [False, True])
def test_loading_another_rate_warns_and_reset_starts_afresh(built, tmp_path):
    model = compiled(small_model(), tf_optim.Adam(0.1))
    fit(model)
    model.save_weights(tmp_path / "m.weights.h5")
    tuned, fresh = (compiled(small_model(), tf_optim.Adam(0.001)) for _ in range(2))
    if built:
        fit(tuned)
    with pytest.warns(UserWarning, match="0.001 with the saved 0.1"):
        tuned.load_weights(tmp_path / "m.weights.h5")
    assert_same(values(tuned.optimizer.variables), values(model.optimizer.variables))
    tuned.optimizer.reset_state()
    fresh.set_weights(model.get_weights())
    for each in (tuned, fresh):
        fit(each)
    assert_same(tuned.get_weights(), fresh.get_weights())


@pytest.mark.parametrize("other", [None, keras.optimizers.Adam, tf_optim.Lion])
def test_pretrained_weights_load_and_only_foreign_state_warns(other, tmp_path):
    source = small_model()
    if other:
        fit(compiled(source, other()))
    source.save_weights(tmp_path / "m.weights.h5")
    model = compiled(small_model(), tf_optim.Adam())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.load_weights(tmp_path / "m.weights.h5")
    assert ["another optimizer" in str(w.message) for w in caught if w.category is UserWarning] == [
        True
    ] * bool(other)
    assert_same([*model.get_weights(), model.optimizer.iterations], [*source.get_weights(), 0])


@no_warnings
@pytest.mark.parametrize(
    "make",
    [small_model, lambda: saved_runs.new_model("Soap")],
    ids=["sequential", "renamed_on_load"],
)
@pytest.mark.cpu  # loading changes the packs, and with them the last bit on a GPU
def test_a_frozen_layer_keeps_its_state_through_two_saves(make, tmp_path):
    def step(model, seed):
        variables = model.trainable_variables
        train(
            model.optimizer,
            variables,
            make_gradients(1, dict(enumerate(v.shape for v in variables)), seed),
        )

    model = compiled(make(), tf_optim.Adam(0.1))
    step(model, 0)
    model.layers[1].trainable = False
    again = model
    for _ in range(2):
        compiled(again, again.optimizer).save(tmp_path / "m.keras")
        again = keras.saving.load_model(tmp_path / "m.keras")
    for each in (model, again):
        each.layers[1].trainable = False
        step(each, 1)
        each.layers[1].trainable = True
        step(each, 2)
    assert_same(again.get_weights(), model.get_weights())


def test_unfrozen_variables_start_at_their_own_first_step(tmp_path):
    model = small_model()
    model.layers[0].trainable = False
    fit(compiled(model, tf_optim.Adam(0.1)), 2)
    kept, model.layers[0].trainable = values(slots(model.optimizer)), True
    compiled(model, model.optimizer).optimizer.build(model.trainable_variables)
    assert_same(values(slots(model.optimizer)[4:]), kept)
    model.save(tmp_path / "m.keras")
    by_list = compiled(small_model(), tf_optim.Adam(0.1))
    by_list.optimizer.build(by_list.trainable_variables)
    by_list.optimizer.set_weights(list(model.optimizer.get_weights()))
    for each in (model, keras.saving.load_model(tmp_path / "m.keras"), by_list):
        bias = each.layers[0].bias
        bias.assign(np.ones(3))
        assert_close(train(each.optimizer, [bias], [[np.ones(3, "float32")]]), [[0.9] * 3])
    assert fit(model).history["loss"][0] > 0


@pytest.mark.parametrize("route", ["store", "list", "pickle", "checkpoint", "async_checkpoint"])
@pytest.mark.parametrize("plain", [False, True], ids=["named", "unnamed"])
def test_variables_built_in_another_order_get_their_own_state(plain, route, tmp_path):
    def new(arrays):
        return [
            tf.Variable(x) if plain else named(path, x)
            for path, x in zip(TWINS, arrays, strict=True)
        ]

    first, variables, steps = (
        tf_optim.Adam(0.1),
        new(values(make_variables(TWINS))),
        make_gradients(4, TWINS),
    )
    others = new(train(first, variables, steps[:2]))
    second = pickle.loads(pickle.dumps(first)) if route == "pickle" else tf_optim.Adam(0.1)
    second.build(others[::-1])
    if route == "store":
        second.load_own_variables(stored(first))
    elif route == "list":
        second.set_weights(first.get_weights())
    elif "checkpoint" in route:
        checkpoint = tf.train.Checkpoint(optimizer=first)
        path = checkpoint.save(
            str(tmp_path / "c"), tf.train.CheckpointOptions(enable_async=route != "checkpoint")
        )
        checkpoint.sync()
        tf.train.Checkpoint(optimizer=second).restore(path).assert_consumed()
    assert_same(train(second, others, steps[2:]), train(first, variables, steps[2:]))


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        (
            {"a/kernel": (6, 3), "b/kernel": (3,)},
            {},
            r"b/kernel \(float32, shape \(3,\)\) does not match",
        ),
        ({"a/kernel": (6, 3), "c/bias": (3,)}, {}, "c/bias.*no saved state"),
        (TWINS, {"amsgrad": True}, "a/kernel.*velocity_hat"),
        (TWINS, {"gradient_accumulation_steps": 2}, "gradient_accumulation_steps"),
    ],
)
def test_state_that_does_not_fit_raises_and_changes_nothing(shapes, options, message):
    optimizer, source = trained(shapes, **options)[0], trained()[0]
    source.learning_rate = 0.5
    before = values(optimizer.variables)
    with pytest.raises(ValueError, match=message):
        optimizer.load_own_variables(stored(source))
    assert_same(values(optimizer.variables), before)


def test_deferred_state_that_does_not_fit_raises_at_build_until_it_is_reset():
    optimizer, variables = copy.deepcopy(trained()[0]), make_variables()
    with pytest.raises(ValueError, match="reset_state"):
        optimizer.build(variables)
    optimizer.reset_state()
    assert_close(train(optimizer, [named("w", 1.0)], [ONE]), [0.9])


def test_damaged_and_future_files_are_refused():
    optimizer = trained()[0]
    store = stored(optimizer)
    manifest = {**json.loads(store["tf_optim"].tobytes()), "format_version": 99}
    with pytest.raises(ValueError, match="version 99"):
        optimizer.load_own_variables(
            {**store, "tf_optim": np.frombuffer(json.dumps(manifest).encode(), np.uint8)}
        )
    del store["1.velocity"]
    with pytest.raises(ValueError, match=r"lacks '1\.velocity'"):
        optimizer.load_own_variables(store)
    with pytest.raises(ValueError, match="needs 6 arrays"):
        optimizer.set_weights(optimizer.get_weights()[:-1])


def identities(text):
    """Kernels of the named layers; a leading * marks a frozen one."""
    return [
        Identity(f"{name.strip('*')}/kernel", (3, 3), "float32", name[0] != "*")
        for name in text.split()
    ]


@pytest.mark.parametrize(
    ("saved", "current", "expected"),
    [
        ("dense dense_1", "dense_1 dense_2", [0, 1]),
        ("dense_9 dense_10", "dense_12 dense_11", [1, 0]),
        ("net/a/dense net/b/dense", "b/dense a/dense", [1, 0]),
        ("*dense dense_1 dense_2", "dense_4 dense_5", [1, 2]),
        ("dense dense_1 dense_2", "dense dense_2", [0, 2]),
        ("dense_1", "dense dense_1", [None, 0]),
        ("fc_2", "fc_1", [None]),
        ("old/dense net/dense_1", "net/dense net/dense_1", [0, 1]),
        ("dense/fc dense_1/fc", "dense_2/fc dense_1/fc", [1, 0]),
        ("head/dense body/dense_1", "body/dense_5 head/dense_6", [1, 0]),
        ("one/dense two/dense_1 three/dense_2", "two/dense_7", [1]),
        ("net/dense net/dense_1", "dense dense_1", [0, 1]),
        ("dense dense_1 dense_2", "dense_4 dense_5", "ambiguous"),
        ("*dense_1 dense_2 dense_3", "dense_1 dense_2", "ambiguous"),
    ],
)
def test_matching_by_changing_names(saved, current, expected):
    if expected == "ambiguous":
        with pytest.raises(ValueError, match="ambiguous"):
            match(identities(saved), identities(current))
    else:
        pairs = match(identities(saved), identities(current))
        assert [pairs.get(i) for i in range(len(expected))] == expected


def test_a_callable_rate_warns_when_saved_and_needs_unsafe_loading(tmp_path):
    rate = lambda step: 0.5  # noqa: E731
    model = compiled(small_model(), tf_optim.SGD(rate))
    with pytest.warns(UserWarning, match="safe_mode=False"):
        model.save(tmp_path / "m.keras")
    assert (
        keras.saving.load_model(tmp_path / "m.keras", safe_mode=False).optimizer.learning_rate
        == 0.5
    )
    assert copy.deepcopy(model.optimizer).learning_rate == 0.5


@no_warnings
def test_a_config_is_plain_json_and_round_trips():
    model = saved_runs.new_model("everything")
    config = model.optimizer.get_config()
    assert json.loads(json.dumps(config)) == config
    assert tf_optim.AdamW.from_config(config).get_config() == config


def test_a_config_of_patterns_serves_another_model():
    optimizer = tf_optim.SGD(0, groups=[{"params": "head*", "lr": 1}])
    optimizer.build([named("head/kernel", [1.0]), named("body/kernel", [1.0])])
    again = tf_optim.SGD.from_config(optimizer.get_config())
    assert train(again, [named("trunk/w", 1.0), named("head_b/w", 1.0)], [ONE * 2]) == [1, 0]


def test_keras_s_own_wrapper_resumes_too(tmp_path):
    model = compiled(small_model(), keras.optimizers.LossScaleOptimizer(tf_optim.Adam(0.05)))
    fit(model)
    model.save(tmp_path / "m.keras")
    models = [model, keras.saving.load_model(tmp_path / "m.keras")]
    for each in models:
        fit(each)
    assert_same(*(each.get_weights() for each in models))


def test_a_checkpoint_of_a_keras_optimizer_warns(tmp_path):
    theirs = keras.optimizers.Adam()
    train(theirs, make_variables(), make_gradients(1))
    path = tf.train.Checkpoint(optimizer=theirs).write(str(tmp_path / "c"))
    with pytest.warns(UserWarning, match="another optimizer"):
        tf.train.Checkpoint(optimizer=tf_optim.Adam()).read(path).expect_partial()


def test_rates_that_keras_cannot_serialize_can_be_pickled():
    optimizer = tf_optim.SGD(functools.partial(float, 0.5))
    assert pickle.loads(pickle.dumps(optimizer)).learning_rate == 0.5


def test_a_restored_list_keeps_its_order_and_takes_new_exclusions():
    def new():
        return [named("a", 1.0), named("b", 1.0)]

    first = tf_optim.create_optimizer(
        new(), "sgd", 1, 1.0, 0, False, False, groups=[{"params": "b", "lr_scale": 2}]
    )
    first.exclude_from_weight_decay([named("elsewhere", 1.0)])
    second, variables = copy.deepcopy(first), new()
    second.exclude_from_weight_decay(var_names=["(?i)A"])
    second.build(variables)
    second.apply([1.0, 3.0])
    assert values(variables) == [0, -7]


def test_weights_that_were_loaded_overrule_names():
    first, variables = trained({"dense/kernel": (6, 3), "dense_1/kernel": (6, 3)})
    swapped = [
        named("dense_1/kernel", variables[0].numpy()),
        named("dense/kernel", variables[1].numpy()),
    ]
    second, steps = copy.deepcopy(first), make_gradients(1, TWINS)
    assert_same(train(second, swapped, steps), train(first, variables, steps))


def test_a_new_head_needs_the_saved_state_to_be_reset(tmp_path):
    fit(source := compiled(small_model(("a", "b", "head")), tf_optim.Adam()))
    source.save_weights(tmp_path / "m.weights.h5")
    layers = [
        keras.layers.Dense(units, name=name) for units, name in ((3, "a"), (3, "b"), (2, "head"))
    ]
    model = compiled(keras.Sequential([keras.Input((3,)), *layers]), tf_optim.Adam())
    with pytest.warns(UserWarning, match="could not be loaded"):
        model.load_weights(tmp_path / "m.weights.h5", skip_mismatch=True)
    with pytest.raises(ValueError, match=r"head/kernel.*reset_state"):
        fit(model)
    model.optimizer.reset_state()
    fit(model)
    assert int(model.optimizer.iterations) == 4


@pytest.mark.full
@pytest.mark.parametrize("how", ["excluding", "loading"])
def test_an_exclusion_that_cannot_reach_a_traced_step_changes_nothing(how):
    """Without decay, Adagrad's sparse step is another kernel."""
    table, (source, optimizer) = (
        named("table", np.ones((6, 3))),
        (tf_optim.Adagrad(weight_decay=0.1) for _ in range(2)),
    )
    source.exclude_from_weight_decay([table])
    source.build([table])
    step = tf.function(lambda: optimizer.apply([slices([1], np.ones((1, 3)))], [table]))
    step()
    before = optimizer.get_config(), optimizer.get_weights()
    with pytest.raises(ValueError, match="already traced"):
        optimizer.set_weights(
            source.get_weights()
        ) if how == "loading" else optimizer.exclude_from_weight_decay([table])
    assert optimizer.get_config() == before[0]
    assert_same(optimizer.get_weights(), before[1])
    optimizer.epsilon = 1e-5
    assert optimizer.plan()[0]["weight_decay"] == 0.1


def test_a_step_count_that_no_load_accepts_does_not_cost_the_weights(tmp_path):
    fit(model := compiled(small_model(), tf_optim.Adam()))
    model.optimizer.iterations.assign(-1)
    model.save_weights(tmp_path / "m.weights.h5")
    (other := small_model()).load_weights(tmp_path / "m.weights.h5")
    assert_same(other.get_weights(), model.get_weights())
