"""`optimizer.variables` holds all that a resumed run needs, and the lists of the first release
still load.
"""

import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    TESTS,
    assert_close,
    assert_same,
    compiled,
    fit,
    make_gradients,
    make_variables,
    small_model,
    train,
    values,
)

import tf_optim

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("error::UserWarning")]


def new_model(frozen=()):
    model = small_model(("a", "b", "head"), "net")
    for name in frozen:
        model.get_layer(name).trainable = False
    return compiled(model, tf_optim.Adam(0.05, use_ema=True, ema_momentum=0.5, name="adam"))


def freeze(model, *names):
    for layer in model.layers:
        layer.trainable = layer.name not in names
    return compiled(model, model.optimizer)


def test_the_step_at_which_a_layer_joined_reaches_a_traced_step():
    unbroken, resumed = new_model(frozen=["a"]), new_model()
    fit(unbroken)
    fit(freeze(unbroken))
    fit(resumed)
    resumed.set_state_tree(unbroken.get_state_tree())
    for model in (unbroken, resumed):
        fit(model)
    assert_same(resumed.get_weights(), unbroken.get_weights())


def with_optimizer(optimizer):
    model = compiled(small_model(("a", "b", "head"), "net"), optimizer)
    optimizer.build(model.trainable_variables)
    return model


def two_adams():
    members = keras.optimizers.OptimizerMap(tf_optim.Adam(0.05), {".*head/.*": tf_optim.Adam(0.2)})
    return keras.optimizers.MultiOptimizer(members)


NAMED = {
    "automatic": [tf_optim.Adam] * 2,
    "given": [lambda: tf_optim.Adam(name="old"), lambda: tf_optim.Adam(name="new")],
    "automatic_to_given": [tf_optim.Adam, lambda: tf_optim.Adam(name="new")],
    "our_wrapper": [lambda: tf_optim.LossScaleOptimizer(tf_optim.Adam(), 4.0, 3)] * 2,
    "keras_s_wrapper": [lambda: keras.optimizers.LossScaleOptimizer(tf_optim.Adam(), 4.0, 3)] * 2,
    **({"members": [two_adams] * 2} if hasattr(keras.optimizers, "MultiOptimizer") else {}),
}


@pytest.mark.grid
@pytest.mark.parametrize("case", NAMED)
def test_a_tree_loads_into_an_optimizer_of_another_name(case):
    source, target = (with_optimizer(create()) for create in NAMED[case])
    fit(source)
    target.set_state_tree(source.get_state_tree("numpy_array"))
    assert source.optimizer.name != target.optimizer.name
    assert_same(values(target.optimizer.variables), values(source.optimizer.variables))
    assert int(target.optimizer.iterations) == 4


@pytest.mark.parametrize(
    "other", [tf_optim.Yogi, lambda: tf_optim.Lion(name="mine")], ids=["by name", "by slots"]
)
def test_another_algorithm_s_tree_is_not_loaded_and_keras_s_optimizers_are_left_alone(other):
    fit(source := with_optimizer(other()))
    target = with_optimizer(tf_optim.Adam())
    with pytest.warns(UserWarning, match=rf"another optimizer \({source.optimizer.name}"):
        target.set_state_tree(source.get_state_tree())
    assert_same(target.get_weights(), source.get_weights())
    fit(source := with_optimizer(keras.optimizers.Adam(name="adam")))
    (theirs := with_optimizer(keras.optimizers.Adam(name="adam_1"))).set_state_tree(
        source.get_state_tree()
    )
    assert int(target.optimizer.iterations) == int(theirs.optimizer.iterations) == 0


def test_an_unbuilt_optimizer_warns_that_it_has_not_taken_the_slots():
    fit(source := new_model())
    with pytest.warns(UserWarning, match=r"state for 6 variables, and only 0 .*optimizer\.build"):
        new_model().set_state_tree(source.get_state_tree())


@pytest.mark.full
@pytest.mark.parametrize("how", ["load_model", "load_weights"])
def test_orbax_with_a_late_layer_a_frozen_one_and_the_average_in_the_model(how, tmp_path):
    pytest.importorskip("orbax.checkpoint")

    def callbacks():
        return [tf_optim.callbacks.AveragedWeights()]

    def ending(model):
        fit(model, callbacks=callbacks())
        fit(freeze(model))
        return model.get_weights()

    def start():
        fit(model := new_model(frozen=["a"]))
        return freeze(model, "b")

    saving = keras.callbacks.OrbaxCheckpoint(str(tmp_path), save_on_background=False)
    fit(start(), callbacks=[*callbacks(), saving])
    if how == "load_model":
        resumed = keras.saving.load_model(str(tmp_path))
    else:
        resumed = new_model(frozen=["b"])
        resumed.optimizer.build(resumed.trainable_variables)
        resumed.load_weights(str(tmp_path))
    unbroken = start()
    fit(unbroken, 2, callbacks=callbacks())
    fit(freeze(unbroken))
    assert_same(ending(resumed), unbroken.get_weights())


def late_run(name):
    """The bias joins at the second of three steps."""
    optimizer, variables, steps = (
        getattr(tf_optim, name)(0.1, name="own"),
        make_variables(),
        make_gradients(3),
    )
    train(optimizer, variables[:1], [steps[0][:1]])
    train(optimizer, variables, steps[1:])
    return optimizer, variables


@pytest.mark.parametrize("name", ["Adam", "Prodigy"])
def test_a_positional_list_of_the_first_release(name):
    saved = np.load(TESTS / "data" / "lists_format_1" / f"{name}.npz")
    optimizer = tf_optim.Prodigy(0.1, d0=0.1) if name == "Prodigy" else tf_optim.Adam(0.1)
    variables = make_variables()
    for variable, value in zip(variables, (saved["kernel"], saved["bias"]), strict=True):
        variable.assign(value)
    optimizer.build(variables)
    optimizer.set_weights([saved[key] for key in saved if key.startswith("arr_")])
    assert_close(
        train(optimizer, variables, make_gradients(2, seed=5)),
        [saved["last_kernel"], saved["last_bias"]],
        1e-6,
    )


@pytest.mark.parametrize("how", ["assign", "assign_in_a_function", "set_weights"])
def test_tools_that_copy_the_variables_by_position(how):
    (source, trained), (optimizer, variables) = (
        late_run("Prodigy"),
        (tf_optim.Prodigy(0.1), make_variables()),
    )
    optimizer.build(variables)
    assert_same(source.get_weights(), values(source.variables))

    def assign():
        for own, other in zip(
            [*variables, *optimizer.variables], [*trained, *source.variables], strict=True
        ):
            own.assign(tf.identity(other))

    (tf.function(assign) if how == "assign_in_a_function" else assign)()
    if how == "set_weights":
        optimizer.reset_state()
        optimizer.set_weights(values(source.variables))
    steps = make_gradients(2, seed=5)
    assert_same(train(optimizer, variables, steps), train(source, trained, steps))
    assert_same(values(optimizer.variables), values(source.variables))


def test_zeros_in_the_shapes_of_the_variables_start_afresh():
    (optimizer, variables), fresh = late_run("Adam"), tf_optim.Adam(0.1)
    optimizer.set_weights([np.zeros(v.shape) for v in optimizer.variables])
    optimizer.learning_rate = 0.1
    steps, others = make_gradients(2), make_variables()
    for variable, value in zip(variables, others, strict=True):
        variable.assign(value)
    assert_same(train(optimizer, variables, steps), train(fresh, others, steps))


def test_a_run_whose_step_count_was_set_back_still_loads():
    optimizer = late_run("Adam")[0]
    optimizer.iterations.assign(0)
    weights = optimizer.get_weights()
    (other := tf_optim.Adam(0.1)).set_weights(weights)
    assert_same(other.get_weights(), weights)
    # As that format had it.
    weights.manifest["format_version"], weights.manifest["variables"][1]["first_step"] = (
        1,
        1,
    )
    other.set_weights(weights)
    assert [line["first_step"] for line in other.get_weights().manifest["variables"]] == [0, 0]


def test_keras_s_wrapper_keeps_the_scale_that_it_saved_with_the_first_release():
    model = compiled(small_model(), keras.optimizers.LossScaleOptimizer(tf_optim.Adam(0.05)))
    model.optimizer.build(model.trainable_variables)
    model.load_weights(TESTS / "data" / "lists_format_1" / "keras_wrapper.weights.h5")
    wrapper = model.optimizer
    assert values(
        [wrapper.dynamic_scale, wrapper.step_counter, wrapper.inner_optimizer.iterations]
    ) == [8, 1, 4]
    assert model.optimizer.variables[-1].name == "~extra_state"


def test_rolling_back_to_before_a_layer_joined():
    fit(model := new_model(frozen=["a"]))
    tree = model.get_state_tree("numpy_array")
    fit(freeze(model))
    expected = model.get_weights()
    freeze(model, "a").set_state_tree(tree)
    fit(freeze(model))
    assert_same(model.get_weights(), expected)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("iteration", -7),
        ("learning_rate", np.nan),
        ("net_a_bias_first_step", 99),
        ("~extra_state", [6, 1]),
    ],
)
def test_a_damaged_tree_raises_and_nothing_trains_until_a_good_one_is_loaded(name, value):
    (model := new_model()).optimizer.build(model.trainable_variables)
    good, damaged = (model.get_state_tree("numpy_array") for _ in range(2))
    damaged["optimizer_variables"]["adam"][name] = value
    with pytest.raises(ValueError, match="damaged"):
        model.set_state_tree(damaged)
    zeros = [tf.zeros_like(v) for v in model.trainable_variables]
    with pytest.raises(RuntimeError, match="Load again"):
        model.optimizer.apply(zeros)
    model.set_state_tree(good)
    model.optimizer.apply(zeros)
    assert int(model.optimizer.iterations) == 1


def test_the_variables_can_be_pickled_and_know_their_shapes_with_a_frozen_layer():
    optimizer, variables = late_run("Adam")
    variables[0].trainable = False
    assert_same(
        values(pickle.loads(pickle.dumps(optimizer.variables))), values(optimizer.variables)
    )
    assert [tuple(v.shape) for v in optimizer.variables] == [
        v.value.numpy().shape for v in optimizer.variables
    ]


def test_variables_that_format_2_pickled_open():
    saved, expected = pickle.loads(
        (TESTS / "data" / "lists_format_2" / "variables.pickle").read_bytes()
    )
    assert_same(values(saved), expected)
