"""What Keras documents of an optimizer works, or raises a message that says what to use."""

import keras
import pytest
import tensorflow as tf
from helpers import (
    assert_close,
    assert_same,
    compiled,
    fit,
    make_gradients,
    make_variables,
    slices,
    small_data,
    small_model,
    train,
    values,
)

import tf_optim
from tf_optim.callbacks import AveragedWeights, OptimizerMonitor

pytestmark = pytest.mark.core
has_multi = pytest.mark.skipif(
    not hasattr(keras.optimizers, "MultiOptimizer"), reason="this Keras lacks the class"
)


def stepped(optimizer, variables):
    optimizer.apply_gradients(zip(map(tf.constant, make_gradients(1)[0]), variables, strict=True))
    return values(variables)


def stepped_as_built(optimizer, variables):
    """An older Keras's wrapper forgets the variables it was built with, and would update none."""
    forgets = type(optimizer) is keras.optimizers.LossScaleOptimizer
    optimizer.apply(list(map(tf.constant, make_gradients(1)[0])), variables if forgets else None)
    return [optimizer.built, *values(variables)]


def assigning(method):
    def use(optimizer, variables):
        getattr(optimizer, method)(variables[0], tf.ones((6, 3)))
        getattr(optimizer, method)(variables[0], slices([1], [[1, 2, 3]]))
        return values(variables)

    return use


def copied_by(copy):
    def use(optimizer, variables):
        other = type(optimizer).from_config(optimizer.get_config())
        other.build(variables), stepped(optimizer, variables), copy(optimizer, other)
        return stepped(other, variables)

    return use


def through_a_store(source, target):
    for a, b in {
        (source, target),
        tuple(getattr(x, "inner_optimizer", x) for x in (source, target)),
    }:
        a.save_own_variables(store := {}), b.load_own_variables(store)


def new_variables(create):
    """Keras locks an optimizer when it is built."""

    def use(optimizer, variables):
        return [
            x.numpy()
            for x in keras.tree.flatten(
                create(type(optimizer).from_config(optimizer.get_config()), variables)
            )
        ]

    return use


def excluding(optimizer, variables):
    other = type(optimizer).from_config(optimizer.get_config())
    # Keras's wrapper does not pass exclusions on.
    (
        other
        if type(other).__module__.startswith("tf_optim")
        else getattr(other, "inner_optimizer", other)
    ).exclude_from_weight_decay(var_names=["bias"])
    return stepped(other, variables)


def counting(optimizer):
    """An older Keras's wrapper leaves the count to its inner optimizer."""
    return (
        optimizer.inner_optimizer
        if type(optimizer) is keras.optimizers.LossScaleOptimizer
        else optimizer
    )


def assign_each(source, target):
    for a, b in zip(source.variables, target.variables, strict=True):
        b.assign(a)


# Each uses a built optimizer, and returns numbers that must equal Keras's.
USES = {
    "add_optimizer_variables": new_variables(
        lambda o, v: o.add_optimizer_variables(v, ["a", "b"], ["ones", "zeros"])
    ),
    "add_variable": new_variables(lambda o, v: o.add_variable((2,), "ones", name="own")),
    "add_variable_from_reference": new_variables(
        lambda o, v: o.add_variable_from_reference(v[0], "own", "ones")
    ),
    "apply": lambda o, v: train(o, v, make_gradients(2)),
    "apply_gradients": stepped,
    **{name: assigning(name) for name in ("assign", "assign_add", "assign_sub")},
    "build": stepped_as_built,
    "exclude_from_weight_decay": excluding,
    "finalize_variable_values": lambda o, v: (
        stepped(o, v),
        stepped(o, v),
        o.finalize_variable_values(v),
        values(v),
    )[3],
    **dict.fromkeys(
        ("from_config", "get_config"), lambda o, v: stepped(type(o).from_config(o.get_config()), v)
    ),
    "iterations": lambda o, v: (stepped(o, v), stepped(o, v), [counting(o).iterations.numpy()])[2],
    "learning_rate": lambda o, v: (
        setattr(o, "learning_rate", 0.5),
        [float(o.learning_rate), *stepped(o, v)],
    )[1],
    **dict.fromkeys(("load_own_variables", "save_own_variables"), copied_by(through_a_store)),
    "scale_loss": lambda o, v: [o.scale_loss(tf.constant(3.0))],
    "set_weights": copied_by(
        lambda a, b: (
            b.set_weights([x.numpy() for x in a.variables])
            if isinstance(b, tf_optim.Optimizer | tf_optim.LossScaleOptimizer)
            else assign_each(a, b)
        )
    ),
    "variables": copied_by(assign_each),
}
REFUSED = {"update_step": NotImplementedError, "stateless_apply": ValueError}
MEMBERS = [name for name in dir(keras.optimizers.Optimizer) if not name.startswith("_")]


def create(library, wrapped):
    """A wrapper drops the inner optimizer's fixed scale.

    An older Keras's does not, so Keras's gets none.
    """
    factor = None if wrapped and library is not tf_optim else 2.0
    inner = library.AdamW(0.1, 0.5, use_ema=True, ema_momentum=0.5, loss_scale_factor=factor)
    return library.LossScaleOptimizer(inner, 4.0) if wrapped else inner


@pytest.mark.grid
@pytest.mark.parametrize("wrapped", [False, True], ids=["plain", "loss_scale"])
@pytest.mark.parametrize("member", MEMBERS)
def test_each_public_member_works_as_keras_s_or_says_what_to_use(member, wrapped):
    if member in REFUSED:
        with pytest.raises(REFUSED[member], match="Use `apply"):
            getattr(create(tf_optim, wrapped), member)(None, None, None)
        return
    results = []
    for library in (tf_optim, keras.optimizers):
        optimizer, variables = create(library, wrapped), make_variables()
        optimizer.build(variables)
        results.append(USES[member](optimizer, variables))
    assert_close(*results)


def test_each_public_attribute_has_keras_s_value():
    ours, theirs = create(tf_optim, False), create(keras.optimizers, False)
    for name, value in vars(theirs).items():
        if not name.startswith("_") and name != "name":
            assert getattr(ours, name) == value, name


def test_unknown_and_retired_arguments_are_treated_as_in_keras():
    with pytest.raises(ValueError, match="clipnorm"):
        tf_optim.Adam(clip_norm=1)
    with pytest.warns(UserWarning, match="`decay` is ignored"):
        assert "decay" not in tf_optim.SGD(decay=1e-6).get_config()


@pytest.mark.parametrize(
    ("error", "arguments", "cause"),
    [
        (ValueError, {"clipnorm": 1.0}, "`clipnorm`.*inner_optimizer"),
        (ValueError, {"dynamic": False}, "loss_scale_factor"),
        (ValueError, {"initial_scal": 2}, "initial_scale"),
        (TypeError, {"initial_scale": "high"}, "initial_scale"),
        (TypeError, {"inner_optimizer": "adam"}, "tf_optim optimizer"),
    ],
)
def test_a_loss_scale_s_bad_arguments(error, arguments, cause):
    with pytest.raises(error, match=cause):
        tf_optim.LossScaleOptimizer(**{"inner_optimizer": tf_optim.SGD(), **arguments})


def test_a_loss_scale_takes_a_config_with_keras_s_base_keys():
    base = keras.optimizers.Optimizer.get_config(keras.optimizers.SGD())
    del base["learning_rate"]
    config = {**base, "dynamic": True, **create(tf_optim, True).get_config()}
    assert tf_optim.LossScaleOptimizer.from_config(config).initial_scale == 4


def multi_model():
    inner = tf_optim.Adam(0.01, use_ema=True)
    members = keras.optimizers.OptimizerMap(inner, {".*head/.*": tf_optim.SGD(0.1)})
    return compiled(
        small_model((None, None, "head")), keras.optimizers.MultiOptimizer(members)
    ), inner


@has_multi
def test_our_classes_train_inside_a_multi_optimizer(tmp_path):
    (model, inner), theirs = multi_model(), small_model((None, None, "head"))
    members = keras.optimizers.OptimizerMap(
        keras.optimizers.Adam(0.01, use_ema=True), {".*head/.*": keras.optimizers.SGD(0.1)}
    )
    fit(compiled(theirs, keras.optimizers.MultiOptimizer(members)))
    history = fit(model, callbacks=[AveragedWeights(optimizer=inner), OptimizerMonitor(inner)])
    assert_close(model.get_weights(), theirs.get_weights())
    assert history.history["default/learning_rate"] == [0.01]
    model.save(tmp_path / "model.keras")
    fit(loaded := keras.saving.load_model(tmp_path / "model.keras")), fit(theirs)
    assert_close(loaded.get_weights(), theirs.get_weights())
    assert int(loaded.optimizer.iterations) == 8


@has_multi
def test_the_tools_point_from_a_multi_optimizer_to_groups():
    model, _ = multi_model()
    with pytest.raises(ValueError, match="groups="):
        tf_optim.find_learning_rate(model, *small_data())
    for callback in (AveragedWeights(), OptimizerMonitor()):
        with pytest.raises(TypeError, match=r"optimizer=.*groups="):
            fit(model, callbacks=[callback])


class TwoPlayers(keras.Model):
    """Like a GAN, it holds an optimizer for each part, and leaves `compile` its default."""

    def __init__(self, **options):
        super().__init__()
        self.parts = [small_model("abc", name) for name in ("generator", "critic")]
        self.first, self.second = (
            tf_optim.Adam(0.1, name="first", **options),
            tf_optim.SGD(0.2, name="second"),
        )
        self.compile(loss="mse")
        self(small_data()[0])

    def call(self, x):
        return self.parts[0](x)

    def train_step(self, data):
        for part, optimizer in zip(self.parts, (self.first, self.second), strict=True):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((part(data[0]) - data[1]) ** 2)
            optimizer.apply(tape.gradient(loss, part.trainable_variables), part.trainable_variables)
        return {"loss": loss}


def test_callbacks_take_one_of_several_optimizers():
    model, alone = (
        TwoPlayers(use_ema=True),
        compiled(small_model(), tf_optim.Adam(0.1, use_ema=True)),
    )
    monitors = [
        OptimizerMonitor(optimizer=model.first),
        OptimizerMonitor(optimizer=model.second),
        OptimizerMonitor(model.second, "d/"),
    ]
    got = fit(
        model,
        2,
        validation_data=small_data(),
        callbacks=[AveragedWeights(optimizer=model.first), *monitors[:2]],
    ).history
    expected = fit(
        alone, 2, validation_data=small_data(), callbacks=[AveragedWeights(), OptimizerMonitor()]
    ).history
    for name in ("val_loss", "default/gradient_norm"):
        assert got[name] == pytest.approx(expected[name], rel=1e-5)
    assert got["second/default/learning_rate"] == [0.2, 0.2]
    assert_close(model.parts[0].get_weights(), alone.get_weights())
    assert fit(model, callbacks=monitors[2:]).history["d/default/learning_rate"] == [0.2]


@pytest.mark.parametrize("compiled_with_one", [False, True])
def test_a_model_with_several_optimizers_resumes_from_averaged_weights(compiled_with_one, tmp_path):
    def run(epochs, load=None):
        model = TwoPlayers(use_ema=True)
        if compiled_with_one:
            model.compile(model.first)
        if load:
            model.load_weights(load)
        saving = keras.callbacks.ModelCheckpoint(
            f"{tmp_path}/{epochs}_{{epoch}}.weights.h5", save_weights_only=True
        )
        fit(model, epochs, callbacks=[AveragedWeights(optimizer=model.first), saving])
        return model

    unbroken, resumed = run(2), run(1, tmp_path / "2_1.weights.h5")
    assert_same(resumed.get_weights(), unbroken.get_weights())
    assert len(resumed.first.plan()) == len(resumed.parts[0].weights)


def test_callbacks_say_which_optimizer_they_need():
    with pytest.raises(TypeError, match="`optimizer=`; got RMSprop"):
        fit(TwoPlayers(), callbacks=[OptimizerMonitor()])
    with pytest.raises(TypeError, match="`optimizer` must be a tf_optim optimizer"):
        AveragedWeights(optimizer=keras.optimizers.Adam())
