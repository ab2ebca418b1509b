import copy

import keras
import numpy as np
import pytest
from helpers import MODES, assert_close, assert_same, compiled, fit, named, slices, small_model, train, values
from problems import embedding_model, id_data

import tf_optim


@pytest.fixture
def mixed():
    keras.mixed_precision.set_global_policy("mixed_float16")
    yield
    keras.mixed_precision.set_global_policy("float32")


def wrapped(**options):
    return tf_optim.LossScaleOptimizer(tf_optim.Adam(0.02, **options), 2.0**17, 3)


@pytest.mark.parametrize("mode", MODES)
def test_the_scale_falls_on_overflow_and_grows_after_good_steps(mode):
    optimizer, table = tf_optim.LossScaleOptimizer(tf_optim.SGD(1.0), 8, 2), named("table", [[1.0], [1.0]])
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
@pytest.mark.parametrize("make", [lambda: wrapped(lazy=True), tf_optim.LazyAdam], ids=["ours", "added_by_compile"])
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
        compiled(other, copy.deepcopy(model.optimizer)) if route == "copy" else other.optimizer.set_weights(
            model.optimizer.get_weights()
        )
    for each in (model, other):
        fit(each, 2)
    assert_same(*([*each.get_weights(), *values(each.optimizer.variables)] for each in (model, other)))


@pytest.mark.usefixtures("mixed")
@pytest.mark.parametrize("wrap", [lambda x: x, tf_optim.LossScaleOptimizer], ids=["added_by_compile", "ours"])
def test_groups_keep_their_ratios_under_reduce_on_plateau(wrap):
    model = small_model(("a", "b", "head"))
    inner = tf_optim.create_optimizer(
        model, lr=0.01, groups=[{"params": "head", "lr": 0.05}, {"params": "a", "lr_scale": 0.1}]
    )
    fit(compiled(model, wrap(inner)), 3, callbacks=[keras.callbacks.ReduceLROnPlateau("loss", 0.5, 1, min_delta=1e9)])
    assert [line["learning_rate"] for line in inner.plan()[::2]] == pytest.approx([0.00025, 0.0025, 0.0125])


def test_bad_arguments():
    with pytest.raises(TypeError, match="from_keras"):
        tf_optim.LossScaleOptimizer(keras.optimizers.SGD())
    with pytest.raises(ValueError, match="initial_scale"):
        tf_optim.LossScaleOptimizer(tf_optim.SGD(), 0)


def test_settings_reach_the_inner_optimizer():
    optimizer = wrapped()
    optimizer.weight_decay, optimizer.beta_1, optimizer.learning_rate = 0.1, 0.5, 0.25
    inner = optimizer.inner_optimizer
    assert (inner.weight_decay, inner.beta_1, float(inner.learning_rate), optimizer.weight_decay) == (
        0.1,
        0.5,
        0.25,
        0.1,
    )
    with pytest.raises(ValueError, match="loss_scale_factor"):
        optimizer.loss_scale_factor = 2
