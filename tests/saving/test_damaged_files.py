"""Damaged state or a damaged config loads cleanly, or raises a ValueError that names the cause and
changes nothing.
"""

import copy
import json
import os
import random
import re
import time
import tracemalloc

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    assert_same,
    compiled,
    fit,
    make_gradients,
    make_variables,
    named,
    small_model,
    train,
    values,
)

import tf_optim

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("ignore::UserWarning")]
CASES = int(os.environ.get("FUZZ_CASES", 150))
# For one case: far above any clean load, and far below what a size in a file could claim.
SECONDS, MEGABYTES = (
    20,
    100,
)
STEP = make_gradients(1)
DEEP = json.loads("[" * 300 + "]" * 300)
JUNK = [
    *(
        None,
        True,
        False,
        0,
        1,
        2,
        -1,
        -7,
        1.5,
        10**6,
        2**53,
        2**64,
        10**400,
        float("nan"),
        float("inf"),
    ),
    *(
        "",
        "x",
        "(",
        "a/" * 900,
        "a/" * 10**5,
        "momentum",
        "weights",
        "Adam",
        "float32",
        "\0",
        "\ud800",
    ),
    *(
        [],
        [[]],
        [None],
        ["x"],
        [2**40, 2**40],
        [0, 2**53, 2**53],
        [1] * 100,
        DEEP,
        {},
        {"x": 1},
        {"class_name": "x"},
    ),
]
ARRAYS = [
    *(
        np.array(x)
        for x in ("x", b"x", None, 1j, -7, 0.5, np.nan, np.inf, True, 2**62, [], [1], [[1.0]])
    ),
    *(np.full((6, 3), x) for x in ("x", 1j, 1)),
    np.zeros(3, "datetime64[s]"),
    np.zeros((6, 3), ">f8"),
]


def new_optimizer():
    rate = tf_optim.schedules.WarmUp(0.1, 3)
    groups = [{"params": "*/bias", "optimizer": "Prodigy", "lr": rate}]
    optimizer = tf_optim.Adam(
        0.1, groups=groups, use_ema=True, gradient_accumulation_steps=2, jit_compile=False
    )
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    optimizer.add_variable((3,), name="own")
    return optimizer


def trained(steps=4):
    optimizer, variables = new_optimizer(), make_variables()
    train(optimizer, variables, make_gradients(steps))
    return optimizer, variables


def saved_store():
    """With a stash, since the model holds the average."""
    optimizer, store = trained()[0], {}
    with optimizer.averaged_weights():
        optimizer.save_own_variables(store)
    return store, json.loads(store["tf_optim"].tobytes())


def with_manifest(store, manifest):
    text = manifest if isinstance(manifest, bytes) else json.dumps(manifest).encode()
    return {**store, "tf_optim": np.frombuffer(text, np.uint8)}


def places(data):
    keys = data if isinstance(data, dict) else range(len(data)) if isinstance(data, list) else ()
    return [place for key in keys for place in [(data, key), *places(data[key])]]


def mutated(data, rng):
    root = [copy.deepcopy(data)]
    everywhere = places(root)
    for (parent, key), choice in (
        (each, rng.random()) for each in rng.sample(everywhere, rng.choice([1, 1, 2]))
    ):
        if choice < 0.15 and isinstance(parent, dict):
            del parent[key]
        elif choice < 0.25 and isinstance(parent, list):
            parent.append(parent[key])
        else:
            parent[key] = rng.choice(JUNK)
    return root[0]


def capped(function, *arguments):
    """The result, or the ValueError."""
    start = time.process_time()
    tracemalloc.start()
    try:
        return function(*arguments)
    except ValueError as error:
        assert type(error) is ValueError  # noqa: PT017
        assert len(re.findall(r"[A-Za-z]+", str(error))) > 4  # noqa: PT017
        return error
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < MEGABYTES << 20
        assert time.process_time() - start < SECONDS


def assert_loads_or_refuses(optimizer, variables, load):
    """A clean load leaves an optimizer that trains and whose own file loads.

    Returns whether it was one.
    """
    before, config = values(optimizer.variables), optimizer.get_config()
    if isinstance(capped(load), ValueError):
        assert_same(values(optimizer.variables), before)
        assert optimizer.get_config() == config
        return False
    if not isinstance(capped(optimizer.build, variables), ValueError):
        optimizer.use_training_weights(variables)
        train(optimizer, variables, STEP)
        optimizer.set_weights(optimizer.get_weights())
    return True


@pytest.mark.full
@pytest.mark.parametrize("built", [True, False])
def test_fuzzed_stores(built):
    (store, manifest), rng, clean = saved_store(), random.Random(built), []
    for _ in range(CASES):
        choice = rng.random()
        if choice < 0.6:
            damaged = with_manifest(store, mutated(manifest, rng))
        elif choice < 0.7:
            text = bytearray(store["tf_optim"].tobytes())
            text[(place := rng.randrange(len(text))) : place + rng.choice([1, 9, 9999])] = (
                rng.randbytes(1)
            )
            damaged = with_manifest(store, bytes(text))
        else:
            damaged = {**store, rng.choice(list(store)): rng.choice(ARRAYS)}
        if not clean or clean[-1]:
            optimizer, variables = trained(1) if built else (new_optimizer(), make_variables())
        clean.append(
            assert_loads_or_refuses(
                optimizer,
                variables,
                lambda: optimizer.load_own_variables(damaged),  # noqa: B023
            )
        )
    assert 0 < sum(clean) < CASES / 2


@pytest.mark.full
def test_fuzzed_checkpoints(tmp_path):
    reader = tf.train.load_checkpoint(
        tf.train.Checkpoint(optimizer=trained()[0]).write(str(tmp_path / "c"))
    )
    tensors = {key: reader.get_tensor(key) for key in reader.get_variable_to_shape_map()}
    (key,), rng, (optimizer, variables) = (
        [key for key in tensors if key.endswith("manifest")],
        random.Random(0),
        trained(1),
    )
    manifest, path, clean = json.loads(tensors[key]), str(tmp_path / "damaged"), []
    for _ in range(CASES // 3):
        damaged = {
            **tensors,
            key: json.dumps({**manifest, "layout": mutated(manifest["layout"], rng)}),
        }
        tf.raw_ops.SaveV2(
            prefix=path,
            tensor_names=list(damaged),
            shape_and_slices=[""] * len(damaged),
            tensors=[tf.constant(x) for x in damaged.values()],
        )
        restore = tf.train.Checkpoint(optimizer=optimizer).read
        clean.append(
            assert_loads_or_refuses(optimizer, variables, lambda: restore(path).expect_partial())  # noqa: B023
        )
    assert sum(clean) < len(clean) / 2


@pytest.mark.grid
@pytest.mark.parametrize("wrapped", [False, True])
def test_fuzzed_configs(wrapped):
    source, rng, clean = trained()[0], random.Random(wrapped), 0
    source = tf_optim.LossScaleOptimizer(source) if wrapped else source
    config = source.get_config()
    for _ in range(CASES):
        optimizer = capped(type(source).from_config, mutated(config, rng))
        if not isinstance(optimizer, ValueError):
            clean += 1
            capped(optimizer.build, make_variables())
            assert type(optimizer).from_config(optimizer.get_config()).name == optimizer.name
    assert 0 < clean < CASES / 2


@pytest.mark.parametrize(
    ("arrays", "line", "message"),
    [
        ({"1.momentum": np.full(3, "x")}, {}, r"'1\.momentum' must hold real numbers"),
        ({"scalar.iteration": np.array(-7)}, {}, "`iteration`.*greater than or equal to 0; got -7"),
        ({"scalar.iteration": np.array(1.5)}, {}, "`iteration`.*got 1.5"),
        ({"scalar.learning_rate": np.array(np.nan)}, {}, "`learning_rate`.*finite"),
        ({"scalar.skipped_steps": np.zeros(2)}, {}, r"'skipped_steps' has the shape \(2,\)"),
        (
            {"0.velocity": np.full((6, 3), -1.0)},
            {},
            "'velocity' of dense/kernel has a negative value",
        ),
        ({"1.started": np.array(np.nan)}, {}, "'started' of dense/bias is not finite"),
        ({"1.stash.weights": np.zeros(4)}, {}, "`stash` of dense/bias"),
        ({}, {"first_step": "x"}, r"`variables\.1\.first_step`.*got 'x'"),
        ({}, {"first_step": 3}, "`first_step` of dense/bias is 3, after 2 steps"),
        ({}, {"shape": DEEP}, "recursion limit"),
        ({}, {"path": "a" * 2049}, "at most 2048 characters"),
    ],
)
def test_the_cause_is_named(arrays, line, message):
    (store, manifest), optimizer = saved_store(), trained(1)[0]
    manifest["variables"][1].update(line)
    before = values(optimizer.variables)
    with pytest.raises(ValueError, match=message):
        optimizer.load_own_variables(with_manifest({**store, **arrays}, manifest))
    assert_same(values(optimizer.variables), before)


def test_unknown_and_missing_scalars_and_too_long_a_manifest():
    (store, manifest), optimizer = saved_store(), new_optimizer()
    for scalars, message in (
        ([*manifest["scalars"], "foo"], r"scalars \['foo'\]"),
        (["iteration"], "lacks the scalars"),
    ):
        with pytest.raises(ValueError, match=message):
            optimizer.load_own_variables(
                with_manifest({**store, "scalar.foo": 1}, {**manifest, "scalars": scalars})
            )
    with pytest.raises(ValueError, match="the limit is 33,554,432"):
        optimizer.load_own_variables(
            with_manifest(store, b" " * (1 << 25) + json.dumps(manifest).encode())
        )


@pytest.mark.parametrize(
    ("name", "value"), [("dynamic_scale", np.nan), ("dynamic_scale", 0), ("step_counter", "x")]
)
def test_a_damaged_loss_scale(name, value):
    optimizer, store = tf_optim.LossScaleOptimizer(tf_optim.SGD(), 8.0), {}
    tf_optim.LossScaleOptimizer(tf_optim.SGD(), 2.0).save_own_variables(store)
    with pytest.raises(ValueError, match=name):
        optimizer.load_own_variables({**store, name: np.array(value)})
    assert float(optimizer.dynamic_scale) == 8


def test_a_refused_load_leaves_the_loss_scale(tmp_path):
    fit(source := compiled(small_model(), tf_optim.LossScaleOptimizer(tf_optim.Adam(), 2.0)))
    source.save_weights(tmp_path / "m.weights.h5")
    model = compiled(small_model(), tf_optim.LossScaleOptimizer(tf_optim.Adam(amsgrad=True), 8.0))
    model.optimizer.build(model.trainable_variables)
    with pytest.raises(ValueError, match="does not fit"):
        model.load_weights(tmp_path / "m.weights.h5")
    assert values(model.optimizer.variables[:2]) == [0, 8]


@pytest.mark.parametrize(
    "pattern", ["(a+)+b", "(a|a)*b", "(a|aa)+b", "(.*a){30}b", "a*" * 30 + "b", "a?" * 60 + "b"]
)
def test_an_exclusion_pattern_that_backtracks_takes_no_time_and_still_matches(pattern):
    """Python's `re` would not end in a lifetime."""
    source = tf_optim.SGD(1.0, weight_decay=0.5)
    source.exclude_from_weight_decay(var_names=[pattern])
    optimizer = tf_optim.SGD.from_config(source.get_config())
    variables = [named("a" * 200 + "/kernel", 1.0), named("a" * 200 + "b/kernel", 1.0)]
    assert train(optimizer, variables, [[0.0, 0.0]]) == [0.5, 1]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [("(?=a)(a|aa)+[bc]", "takes too long"), ("(?=a)(a{9999}){9999}", "too many repeats")],
)
def test_one_that_no_engine_can_match_in_time_is_refused(pattern, message):
    source = tf_optim.SGD()
    source.exclude_from_weight_decay(var_names=["bias"])
    config = source.get_config()
    config["groups"]["excluded_names"] = [pattern]
    with pytest.raises(ValueError, match=message):
        tf_optim.SGD.from_config(config).build([named("a" * 200, 1.0)])


@pytest.mark.parametrize(
    "pattern",
    [
        *(
            r"dense_\d+/b",
            r"^(?!.*kernel).*",
            r"(?i)BIAS$",
            r"n{,2}el\Z",
            r"(.)\1",
            r"[*+(]?bias|.*_1[0-9]*",
        ),
        *(r"^((?!kernel|gamma).)*$", r"^(?!.*kernel)(\w+/)*\w+$"),
        r"(?:.*bias.*|.*gamma.*|.*beta.*)(?=[^/]*$)",  # as `from_keras` writes it
    ],
)
def test_an_ordinary_pattern_means_what_it_does_in_python(pattern):
    paths = ["dense_11/bias", "dense/kernel", "norm/gamma"]
    optimizer = tf_optim.SGD(1.0, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_names=[pattern])
    texts = [(path, path.split("/")[1]) for path in paths]
    found = [
        any(re.search(pattern, x) for x in own) or re.fullmatch(pattern, own[0].split("/")[0])
        for own in texts
    ]
    got = train(optimizer, [named(path, 1.0) for path in paths], [[0.0] * 3])
    assert got == [1 if excluded else 0.5 for excluded in found]


@pytest.mark.grid
@pytest.mark.parametrize(
    ("name", "value"),
    [("d", -1), ("d", 0), ("d", np.nan), ("d", np.inf), ("r", np.nan), ("s_norm", -1)],
)
@pytest.mark.parametrize("in_a_group", [False, True])
def test_a_damaged_estimate_of_prodigy_is_refused_by_every_route(name, value, in_a_group):
    def new():
        return (
            tf_optim.SGD(groups=[{"params": "*", "optimizer": "Prodigy"}])
            if in_a_group
            else tf_optim.Prodigy()
        )

    model, store, name = (
        compiled(small_model(), new()),
        {},
        f"Prodigy.{name}" if in_a_group else name,
    )
    optimizer = model.optimizer
    optimizer.build(model.trainable_variables)
    optimizer.save_own_variables(store)
    before, tree = values(optimizer.variables), model.get_state_tree("numpy_array")
    listed = [np.array(value) if v.name == name else v.numpy() for v in optimizer.variables]
    tree["optimizer_variables"][optimizer.name][name] = value
    for load in (
        lambda: optimizer.load_own_variables({**store, f"scalar.{name}": np.array(value)}),
        lambda: optimizer.set_weights(listed),
        lambda: model.set_state_tree(tree),
    ):
        assert_same(values(optimizer.variables), before)
        with pytest.raises(ValueError, match=f"damaged: `{name}` must be"):
            load()


def test_a_prodigy_run_that_has_diverged_still_opens(tmp_path):
    x = np.ones((8, 3), "float32")
    fit(model := compiled(small_model(), tf_optim.Prodigy()), data=(x, x[:, :1] * np.nan))
    model.save(tmp_path / "model.keras")
    model.set_state_tree(model.get_state_tree("numpy_array"))
    assert int(keras.saving.load_model(tmp_path / "model.keras").optimizer.iterations) == 2


@pytest.mark.parametrize("rate", [np.nan, -0.1])
def test_a_rate_that_no_file_could_hold_cannot_be_assigned(rate):
    optimizer = tf_optim.SGD(0.5)
    with pytest.raises(ValueError, match="`learning_rate` must be"):
        optimizer.learning_rate.assign(rate)
    assert float(optimizer.learning_rate) == 0.5
