"""A variable of any type and rank, with state of any type, resumes by every route."""

import functools
import itertools

import keras
import numpy as np
import pytest
import routes
from helpers import assert_same, compiled, fit, make_gradients, small_data, small_model, train

import tf_optim

WEIGHT_TYPES = ("float32", "bfloat16", "float16", "float64")
STATE_TYPES = (None, "bfloat16", "int8")


def cases():
    for weight_type, state_type in itertools.product(WEIGHT_TYPES, STATE_TYPES):
        usual = (weight_type, state_type) in (("float32", "bfloat16"), ("bfloat16", "int8"))
        yield pytest.param(weight_type, state_type, marks=() if usual else pytest.mark.full)


@pytest.mark.full
@pytest.mark.parametrize(
    "frozen", [False, True], ids=["trainable", "frozen, beside an empty tensor"]
)
@pytest.mark.parametrize(("weight_type", "state_type"), list(cases()))
def test_a_scalar_resumes_by_every_route(weight_type, state_type, frozen, tmp_path):
    sizes = {"table": (), "dense": (2, 1, 4, 5), "shift": (0, 3) if frozen else (1,)}
    steps = make_gradients(5, sizes)

    def new_optimizer():
        return tf_optim.Adam(
            0.1, state_dtype=state_type, use_ema=True, name="own", jit_compile=False
        )

    def halfway():
        model = routes.holder(new_optimizer(), weight_type=weight_type, sizes=sizes)
        train(model.optimizer, model.held, steps[:3])
        model.optimizer.swap_in_averaged_weights()  # so that the training weights are saved too
        model.parts[0].trainable = not frozen
        return model

    def ending(model):
        model.parts[0].trainable = True
        model.optimizer.use_training_weights(model.held)
        return train(model.optimizer, model.held, steps[3:])

    expected, saved = ending(halfway()), halfway()
    for route in routes.ROUTES:
        if route == "sharded_checkpoint" and (frozen or weight_type == "float16"):
            continue  # TensorFlow cannot restore the model's own empty or float16 weights from one
        (tmp_path / route).mkdir()
        resumed = routes.resumed(saved, new_optimizer, route, tmp_path / route)
        assert_same(ending(resumed), expected)
        state = resumed.optimizer.get_state(resumed.held[0])
        assert state["momentum"].shape == ()


@keras.saving.register_keras_serializable("tests")
class Temperature(keras.Layer):
    def build(self, shape):
        self.temperature = self.add_weight(shape=(), initializer="ones")

    def call(self, x):
        return x / self.temperature


def test_a_learned_temperature_with_bfloat16_state_saves_over_a_good_file(tmp_path):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1), Temperature()])
    compiled(model, tf_optim.Adam(0.1, state_dtype="bfloat16"))
    model.save(tmp_path / "model.keras")
    fit(model)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for run in (model, loaded):
        fit(run, data=small_data())
    assert_same(loaded.get_weights(), model.get_weights())
    assert_same([np.asarray(x) for x in loaded.optimizer.variables], model.optimizer.get_weights())


class WithoutConfig(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.1


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"learning_rate": functools.partial(float, 0.1)}, TypeError),
        ({"weight_decay": WithoutConfig()}, NotImplementedError),
    ],
    ids=["partial", "schedule"],
)
def test_a_config_that_cannot_be_saved_leaves_the_old_file(options, error, tmp_path):
    path = tmp_path / "model.keras"
    compiled(small_model(), tf_optim.Adam()).save(path)
    before = path.read_bytes()
    with pytest.raises(error):
        compiled(small_model(), tf_optim.Adam(**options)).save(path)
    assert path.read_bytes() == before


def test_a_group_s_predicate_is_saved_before_the_first_step(tmp_path):
    optimizer = tf_optim.SGD(
        0.1, groups=[{"params": lambda variable: variable.name == "bias", "lr_scale": 2}]
    )
    compiled(small_model(), optimizer).save(tmp_path / "model.keras")
    plan = keras.saving.load_model(tmp_path / "model.keras").optimizer.plan()
    assert [line["learning_rate"] for line in plan] == [0.1, 0.2] * 3
