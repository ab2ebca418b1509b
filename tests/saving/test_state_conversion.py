"""State that was saved with one `state_dtype` resumes exactly in the same, and loads into any
other.
"""

import itertools

import keras
import numpy as np
import pytest
import routes
import tensorflow as tf
from helpers import (
    assert_close,
    assert_same,
    make_gradients,
    make_variables,
    named,
    slots,
    train,
    values,
)
from problems import length

import tf_optim
from tf_optim.rule import Slot

WIDTH = 45
SHAPES = routes.shapes(WIDTH)
STEPS = make_gradients(8, SHAPES)
TYPES = ("float32", "bfloat16", "int8")


def adam(state_dtype, **options):
    return tf_optim.Adam(0.1, state_dtype=state_dtype, name="own", **options)


def halfway(optimizer, **options):
    model = routes.holder(optimizer, width=WIDTH, **options)
    train(optimizer, model.held, STEPS[:4])
    return model


def assert_near_keras_s_run(got):
    start, expected = (
        make_variables(SHAPES),
        train(keras.optimizers.Adam(0.1), make_variables(SHAPES), STEPS),
    )
    for a, b, w in zip(got, expected, values(start), strict=True):
        # Without its state, a run is off by half its distance.
        assert length([a - b]) < 0.02 * length([b - w])


@pytest.mark.grid
@pytest.mark.parametrize("route", routes.ROUTES)
@pytest.mark.parametrize(
    "weight_type", ["float32", pytest.param("bfloat16", marks=pytest.mark.full)]
)
def test_int8_state_resumes_bit_for_bit_with_a_frozen_layer(route, weight_type, tmp_path):
    model = halfway(adam("int8"), weight_type=weight_type)
    model.parts[0].trainable = False
    train(model.optimizer, model.held[1:], [STEPS[4][1:]])
    results = []
    for each in (routes.resumed(model, lambda: adam("int8"), route, tmp_path), model):
        each.parts[0].trainable = True
        results.append(train(each.optimizer, each.held, STEPS[5:]))
    assert_same(*results)


def cases():
    # These bring their settings.
    others = set(routes.ROUTES) - {
        "keras",
        "pickle",
        "state_tree",
        "built_weights",
    }
    for route, (saved, loaded) in itertools.product(
        sorted(others), itertools.permutations(TYPES, 2)
    ):
        usual = "bfloat16" not in (saved, loaded) and route in (
            "weights",
            "checkpoint",
            "plain_list",
        )
        yield pytest.param(route, saved, loaded, marks=() if usual else pytest.mark.full)


@pytest.mark.parametrize(("route", "saved", "loaded"), list(cases()))
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_run_changes_its_state_dtype_midway(route, saved, loaded, tmp_path):
    model = routes.resumed(halfway(adam(saved)), lambda: adam(loaded), route, tmp_path)
    assert_near_keras_s_run(train(model.optimizer, model.held, STEPS[4:]))
    assert slots(model.optimizer)[0].dtype == loaded


def test_codes_are_made_anew_where_the_blocks_differ():
    """A lazy table's blocks keep to its rows. Otherwise narrow rows share them."""
    shapes = {"table/embeddings": (30, 8)}
    variables, shared, by_rows, wide = (
        make_variables(shapes),
        adam("int8"),
        adam("int8", lazy=True),
        adam("float32"),
    )
    ((g,),) = steps = make_gradients(1, shapes)
    train(shared, variables, steps)
    for source, target in itertools.pairwise((shared, by_rows, wide)):
        target.build(variables)
        target.set_weights(source.get_weights())
    assert slots(shared)[1].shape != slots(by_rows)[1].shape
    assert_close([slots(wide)[0]], [0.1 * g], 0.005)


def test_a_compensation_that_is_narrowed_is_not_dropped():
    """Just under halfway to the next weight, it must not be rounded to halfway, where the sum would
    round away.
    """
    w, wide, narrow = (
        named("w", np.full(64, 1 + 2**-7), "bfloat16"),
        *(tf_optim.SGD(state_dtype=x) for x in TYPES[::2]),
    )
    wide.build([w]), narrow.build([w])
    slots(wide)[0].assign(np.full(64, 0.9999 * 2**-8, "float32"))
    narrow.set_weights(wide.get_weights())
    train(narrow, [w], [[np.zeros(64, "float32")]])
    assert_close(
        [w.numpy().astype(float) + slots(narrow)[0].numpy().astype(float)],
        [1 + 2**-7 + 2**-8],
        1e-4,
    )


@pytest.mark.full
@pytest.mark.parametrize("route", routes.ROUTES)
@pytest.mark.filterwarnings("error::UserWarning")
def test_soap_s_momentum_loads_from_bfloat16_as_the_first_release_kept_it(
    route, tmp_path, monkeypatch
):
    def soap():
        return tf_optim.Soap(state_dtype="bfloat16", name="own")

    def inexact_momentum(name, exact=False, **options):
        return Slot(name, exact=exact and name != "momentum", **options)

    with monkeypatch.context() as release:
        release.setattr("tf_optim.algorithms.soap.Slot", inexact_momentum)
        source = halfway(soap())
    target = routes.resumed(source, soap, route, tmp_path)
    target.optimizer.build(target.held)
    saved, loaded = slots(source.optimizer), slots(target.optimizer)
    assert (saved[0].dtype, loaded[0].dtype) == ("bfloat16", "float32")
    assert_same(*([x.astype(float) for x in values(each)] for each in (saved, loaded)))


def test_a_keras_run_goes_on_in_int8():
    theirs, variables = keras.optimizers.Adam(0.1), make_variables(SHAPES)
    train(theirs, variables, STEPS[:4])
    assert_near_keras_s_run(
        train(tf_optim.from_keras(theirs, state_dtype="int8"), variables, STEPS[4:])
    )


@pytest.mark.parametrize(("saved", "loaded"), [("float32", "int8"), ("int8", "float32")])
def test_a_state_tree_never_takes_values_for_codes(saved, loaded):
    source, target = halfway(adam(saved)), routes.holder(adam(loaded), width=WIDTH)
    target.optimizer.build(target.held)
    before = values(slots(target.optimizer))
    with pytest.warns(UserWarning, match="the same `state_dtype`"):
        target.set_state_tree(source.get_state_tree("numpy_array"))
    assert_same(values(slots(target.optimizer)), before)


@pytest.mark.parametrize(
    "scales", [np.ones(5, "float32"), np.ones((6, 1), "int32")], ids=["shape", "type"]
)
def test_damaged_scales_are_refused(scales):
    optimizer, store = halfway(adam("int8")).optimizer, {}
    optimizer.save_own_variables(store)
    before = values(slots(optimizer))
    with pytest.raises(ValueError, match="'momentum_block_scales', of floats in the shape"):
        optimizer.load_own_variables({**store, "0.momentum_block_scales": scales})
    assert_same(values(slots(optimizer)), before)


def format_2_state(model):
    """Replaces the int8 arrays in the model's state tree by seeded ones of format 2.

    Returns their values too.
    """
    tree, rng, expected = model.get_state_tree("numpy_array"), np.random.default_rng(0), {}
    arrays = tree["optimizer_variables"]["own"]
    for name in [name.removesuffix("_codes") for name in arrays if name.endswith("_codes")]:
        q = rng.integers(-127, 128, arrays[f"{name}_codes"].shape).astype(float)
        q[..., 0], s = 127, rng.uniform(1, 2, arrays[f"{name}_block_scales"].shape)
        signed = name.endswith("momentum")
        arrays[f"{name}_codes"], arrays[f"{name}_block_scales"] = (
            q.astype("int8"),
            np.float32(s if signed else -s),
        )
        expected[name] = s * q / (254 - abs(q)) if signed else s * ((q + 128) / 255) ** 2
    return tree, expected


@pytest.mark.parametrize(
    "route", ["state_tree", "checkpoint_of_variables", "plain_list", "into_float32"]
)
def test_int8_codes_of_format_2_load_from_containers_that_have_no_version(route, tmp_path):
    source = halfway(adam("int8"))
    tree, expected = format_2_state(source)
    arrays = [tree["optimizer_variables"]["own"][v.name] for v in source.optimizer.variables]
    target = routes.holder(adam("float32" if route == "into_float32" else "int8"), width=WIDTH)
    target.optimizer.build(target.held)
    if route == "state_tree":
        target.set_state_tree(tree)
    elif route == "checkpoint_of_variables":
        path = tf.train.Checkpoint(state=[tf.Variable(x) for x in arrays]).write(
            str(tmp_path / "c")
        )
        tf.train.Checkpoint(state=target.optimizer.variables).read(path)
    else:
        target.optimizer.set_weights(arrays)
    for variable in target.held:
        for slot, got in target.optimizer.get_state(variable).items():
            exact = expected[f"{variable.path.replace('/', '_')}_{slot}"]
            assert length([got - exact]) < (1e-6 if route == "into_float32" else 0.015) * length(
                [exact]
            )
