import copy

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    MODES,
    TESTS,
    assert_close,
    assert_same,
    compiled,
    fit,
    named,
    slices,
    small_data,
    small_model,
    train,
    values,
)
from problems import embedding_model, id_data

import tf_optim

pytestmark = pytest.mark.core


@pytest.fixture
def mixed():
    keras.mixed_precision.set_global_policy("mixed_float16")
    yield
    keras.mixed_precision.set_global_policy("float32")


def wrapped(**options):
    return tf_optim.LossScaleOptimizer(tf_optim.Adam(0.02, **options), 2.0**17, 3)


@pytest.mark.grid
@pytest.mark.parametrize("mode", MODES)
def test_the_scale_falls_on_overflow_and_grows_after_good_steps(mode):
    optimizer, table = (
        tf_optim.LossScaleOptimizer(tf_optim.SGD(1.0), 8, 2),
        named("table", [[1.0], [1.0]]),
    )
    scales = []
    for gradient in (8, np.inf, 4, 4, np.nan):
        train(optimizer, [table], [[slices([0], [[gradient]])]], mode)
        scales.append(float(optimizer.scale_loss(1.0)))
    assert scales == [8, 4, 4, 8, 4]
    assert_same([table, optimizer.skipped_steps, optimizer.iterations], [[[-2], [1]], 2, 3])


@pytest.mark.usefixtures("mixed")
def test_fit_matches_keras_s_wrapper_and_is_not_wrapped_again():
    theirs = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.02), 2.0**17, 3)
    models = [compiled(small_model(), optimizer) for optimizer in (wrapped(), theirs)]
    for model in models:
        fit(model, 3)
    assert type(models[0].optimizer) is tf_optim.LossScaleOptimizer
    assert int(models[0].optimizer.skipped_steps) > 0
    assert_close(*([*model.get_weights(), model.optimizer.dynamic_scale] for model in models))


@pytest.mark.full
@pytest.mark.usefixtures("mixed")
@pytest.mark.parametrize(
    "make", [lambda: wrapped(lazy=True), tf_optim.LazyAdam], ids=["ours", "added_by_compile"]
)
def test_a_table_stays_lazy(make):
    model = compiled(embedding_model(), make())
    before = model.get_weights()[0]
    fit(model, 3, id_data())
    changed = (model.get_weights()[0] != before).any(1)
    assert changed[:10].any()
    assert not changed[10:].any()


@pytest.mark.full
@pytest.mark.usefixtures("mixed")
@pytest.mark.parametrize("route", ["keras", "weights", "list", "copy"])
def test_the_scale_resumes(route, tmp_path):
    model, other = compiled(small_model(), wrapped()), compiled(small_model(), wrapped())
    fit(model, 2)
    if route == "keras":
        model.save(tmp_path / "m.keras")
        other = keras.saving.load_model(tmp_path / "m.keras")
    elif route == "weights":
        model.save_weights(tmp_path / "m.weights.h5")
        other.load_weights(tmp_path / "m.weights.h5")
    else:
        other.set_weights(model.get_weights())
        compiled(
            other, copy.deepcopy(model.optimizer)
        ) if route == "copy" else other.optimizer.set_weights(model.optimizer.get_weights())
    for each in (model, other):
        fit(each, 2)
    assert_same(
        *([*each.get_weights(), *values(each.optimizer.variables)] for each in (model, other))
    )


@pytest.mark.usefixtures("mixed")
@pytest.mark.parametrize(
    "wrap", [lambda x: x, tf_optim.LossScaleOptimizer], ids=["added_by_compile", "ours"]
)
def test_groups_keep_their_ratios_under_reduce_on_plateau(wrap):
    model = small_model(("a", "b", "head"))
    inner = tf_optim.create_optimizer(
        model, lr=0.01, groups=[{"params": "head", "lr": 0.05}, {"params": "a", "lr_scale": 0.1}]
    )
    fit(
        compiled(model, wrap(inner)),
        3,
        callbacks=[keras.callbacks.ReduceLROnPlateau("loss", 0.5, 1, min_delta=1e9)],
    )
    assert [line["learning_rate"] for line in inner.plan()[::2]] == pytest.approx(
        [0.00025, 0.0025, 0.0125]
    )


def test_bad_arguments():
    with pytest.raises(TypeError, match="from_keras"):
        tf_optim.LossScaleOptimizer(keras.optimizers.SGD())
    with pytest.raises(ValueError, match="initial_scale"):
        tf_optim.LossScaleOptimizer(tf_optim.SGD(), 0)


def test_settings_reach_the_inner_optimizer():
    optimizer = wrapped()
    optimizer.weight_decay, optimizer.beta_1, optimizer.learning_rate = 0.1, 0.5, 0.25
    inner = optimizer.inner_optimizer
    assert (
        inner.weight_decay,
        inner.beta_1,
        float(inner.learning_rate),
        optimizer.weight_decay,
    ) == (
        0.1,
        0.5,
        0.25,
        0.1,
    )
    with pytest.raises(ValueError, match="loss_scale_factor"):
        optimizer.loss_scale_factor = 2


@pytest.mark.usefixtures("mixed")
def test_compile_adds_our_wrapper_so_settings_take_effect():
    model = compiled(small_model(("a", "b", "head")), tf_optim.SGD(0.1))
    wrapper, before = model.optimizer, model.get_weights()
    assert type(wrapper) is tf_optim.LossScaleOptimizer
    wrapper.initial_scale = 256
    assert float(wrapper.scale_loss(1.0)) == 256
    wrapper.weight_decay = 0.5
    wrapper.exclude_from_weight_decay(var_names=["head"])
    wrapper.apply([np.zeros_like(w) for w in before], model.weights)
    assert_close(model.get_weights(), [*(0.95 * w for w in before[:4]), *before[4:]])
    with pytest.raises(AttributeError, match="learning_rate"):
        wrapper.lr = 1.0
    assert compiled(model, wrapper.inner_optimizer).optimizer is wrapper
    assert type(compiled(model, tf_optim.SGD(), auto_scale_loss=False).optimizer) is tf_optim.SGD
    assert type(compiled(model, "sgd").optimizer) is keras.optimizers.LossScaleOptimizer


@pytest.mark.usefixtures("mixed")
def test_compile_and_then_load_weights_keeps_the_scale(tmp_path):
    x, y = small_data()
    model, other = (compiled(small_model(), tf_optim.Adam(0.02)) for _ in range(2))
    fit(model, 3, (x, 100 * y))
    assert float(model.optimizer.dynamic_scale) < 2**10
    model.save_weights(tmp_path / "m.weights.h5")
    other.load_weights(tmp_path / "m.weights.h5")
    for each in (model, other):
        fit(each, 3, (x, 100 * y))
    assert_same(*([*each.get_weights(), each.optimizer.skipped_steps] for each in (model, other)))


WRAPPERS = {
    "none": lambda inner, scale: inner,
    "ours": tf_optim.LossScaleOptimizer,
    "keras": keras.optimizers.LossScaleOptimizer,
}


def move(source, target, route, folder):
    if route.endswith("weights"):
        source.save_weights(folder / "m.weights.h5")
        target.load_weights(folder / "m.weights.h5")
    elif route.endswith("checkpoint"):
        tf.train.Checkpoint(model=target).read(
            tf.train.Checkpoint(model=source).write(str(folder / "c"))
        ).expect_partial()
    elif route == "built_state_tree":
        target.set_state_tree(source.get_state_tree("numpy_array"))
    else:
        target.set_weights(source.get_weights())
        optimizer = source.optimizer
        has_list = route != "built_variables" and hasattr(optimizer, "get_weights")
        arrays = optimizer.get_weights() if has_list else values(optimizer.variables)
        target.optimizer.set_weights(list(arrays) if route == "built_plain_list" else arrays)


@pytest.mark.grid
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "route",
    [
        *("weights", "built_weights", "checkpoint", "built_checkpoint", "built_state_tree"),
        *("built_list", "built_plain_list", "built_variables"),
    ],
)
@pytest.mark.parametrize("saving", WRAPPERS)
def test_state_moves_between_wrappers(saving, route, tmp_path):
    def new(wrapper, scale):
        return compiled(
            small_model(("a", "b", "head"), "net"), WRAPPERS[wrapper](tf_optim.Adam(0.05), scale)
        )

    def step(model):
        scale = model.optimizer.scale_loss(tf.constant(1.0))
        model.optimizer.apply([scale * w for w in model.weights], model.weights)
        return float(scale)

    source = new(saving, 4.0)
    for _ in range(3):
        step(source)
    targets = {loading: new(loading, 16.0) for loading in WRAPPERS}
    for target in targets.values():
        if route.startswith("built"):
            target.optimizer.build(target.trainable_variables)
        move(source, target, route, tmp_path)
    step(source)
    for loading, target in targets.items():
        assert step(target) == (1 if loading == "none" else 16 if saving == "none" else 4), loading
        assert_same(
            [*target.get_weights(), target.optimizer.iterations], [*source.get_weights(), 4]
        )
        if loading != "none":
            assert int(target.optimizer.step_counter.numpy()) == (1 if saving == "none" else 4)


@pytest.mark.usefixtures("mixed")
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("file", ["model.keras", "model.weights.h5", "checkpoint"])
def test_files_that_a_release_wrote_under_keras_s_wrapper_open_with_their_scale(file):
    folder = TESTS / "data" / "keras_wrapper_format_2"
    if file == "model.keras":
        model = keras.saving.load_model(folder / file)
    else:
        model = compiled(small_model(), tf_optim.Adam(0.02))
    if file == "checkpoint":
        tf.train.Checkpoint(model=model).read(str(folder / file)).expect_partial()
    elif file == "model.weights.h5":
        model.load_weights(folder / file)
    optimizer, expected = model.optimizer, np.load(folder / "expected.npz")
    assert type(optimizer) is tf_optim.LossScaleOptimizer
    assert_same(
        [[optimizer.dynamic_scale, optimizer.step_counter, optimizer.iterations]],
        [expected["counters"]],
    )
    assert_same([optimizer.get_state(model.weights[0])["momentum"]], [expected["momentum"]])
