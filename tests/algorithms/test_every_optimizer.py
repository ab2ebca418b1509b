"""What holds for every optimizer. A class gets these tests by being registered."""

import copy
import json
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    SHAPES,
    TABLE,
    assert_close,
    assert_same,
    densified,
    make_gradients,
    make_variables,
    named,
    sparse_gradients,
    train,
    values,
)
from problems import KERNEL, NAMES, make

import tf_optim
from tf_optim.arguments import COMMON, Number

LAZY = tf_optim.list_optimizers(lazy=True)


def every(names=NAMES):
    return pytest.mark.parametrize("name", names)


def test_the_registry_has_every_public_class():
    public = {name for name in tf_optim.__all__ if isinstance(getattr(tf_optim, name), type)}
    assert set(NAMES) == public - {"Optimizer", "LossScaleOptimizer", "LBFGS", "BFGS"}
    with pytest.raises(TypeError, match="fast"):
        tf_optim.list_optimizers(fast=True)


@pytest.mark.grid
@every()
def test_descends(name):
    variables, optimizer = make_variables(), make(name)
    targets = values(make_variables(seed=5))
    before = sum(np.sum((w - t) ** 2) for w, t in zip(values(variables), targets, strict=True))
    for _ in range(30):
        optimizer.apply([w - t for w, t in zip(values(variables), targets, strict=True)], variables)
    assert (
        sum(np.sum((w - t) ** 2) for w, t in zip(values(variables), targets, strict=True))
        < 0.95 * before
    )


@pytest.mark.full
@every()
def test_all_ways_of_running_agree(name):
    steps, options = make_gradients(12, KERNEL), {"weight_decay": 0.1, "global_clipnorm": 2.0}
    expected = train(make(name, jit_compile=False, **options), make_variables(KERNEL), steps)
    for mode in ("eager", "xla"):
        assert_close(train(make(name, **options), make_variables(KERNEL), steps, mode), expected)


@pytest.mark.full
@every()
def test_a_sparse_gradient_gives_what_its_dense_form_gives(name):
    steps, options = sparse_gradients(4), {"lazy": False, "weight_decay": 0.1, "clipnorm": 1.0}
    expected = train(
        make(name, **options), make_variables(TABLE), [[densified(g)] for (g,) in steps]
    )
    assert_close(train(make(name, **options), make_variables(TABLE), steps), expected)


@pytest.mark.full
@every(LAZY)
def test_lazy_moves_listed_rows_as_dense_does_and_no_others(name):
    steps = [[tf.IndexedSlices(g.values, tf.constant([2, 0, 2]))] for (g,) in sparse_gradients(4)]
    lazy, variables = make(name, lazy=True, weight_decay=0.1), make_variables(TABLE)
    lazy.build(variables)
    state = [variables[0], *(v for v in lazy.variables if len(v.shape))]
    before = values(state)
    (got,) = train(lazy, variables, steps)
    dense = [[densified(g)] for (g,) in steps]
    (expected,) = train(make(name, lazy=False, weight_decay=0.1), make_variables(KERNEL), dense)
    assert_close([got[[0, 2]]], [expected[[0, 2]]])
    assert_same([x[[1, 3, 4, 5]] for x in values(state)], [x[[1, 3, 4, 5]] for x in before])


@every(sorted(set(NAMES) - set(LAZY)))
def test_lazy_is_refused_where_rows_depend_on_each_other(name):
    with pytest.raises(ValueError, match="lazy"):
        make(name, lazy=True)
    with pytest.raises(ValueError, match="lazy"):
        make(name, groups=[{"params": "x", "lazy": True}])


@every(sorted(set(NAMES) - set(tf_optim.list_optimizers(cautious=True))))
def test_cautious_is_refused_where_there_is_no_step_to_mask(name):
    with pytest.raises(ValueError, match="cautious"):
        make(name, cautious=True)


@pytest.mark.grid
@every()
def test_resumes_bit_for_bit(name):
    steps, options = (
        make_gradients(8),
        {"weight_decay": 0.1, "groups": [{"params": "bias", "lr_scale": 0.5}]},
    )
    expected = train(make(name, **options), make_variables(), steps)
    first, variables = make(name, **options), make_variables()
    halfway = train(first, variables, steps[:4])

    def by_config():
        second = keras.optimizers.deserialize(
            json.loads(json.dumps(keras.optimizers.serialize(first)))
        )
        second.set_weights(first.get_weights())
        return second

    for second in (by_config(), pickle.loads(pickle.dumps(first)), copy.deepcopy(first)):
        assert type(second) is type(first)
        assert_same(values(second.variables), values(first.variables))
        again = [named(path, value) for path, value in zip(SHAPES, halfway, strict=True)]
        assert_same(train(second, again, steps[4:]), expected)


@every()
def test_a_step_that_is_not_finite_changes_nothing(name):
    optimizer, variables = make(name, skip_nonfinite=True), make_variables()
    good = make_gradients(3)
    bad = [[good[0][0], np.float32([1, bad_value, 1])] for bad_value in (np.nan, np.inf)]
    assert_same(
        train(optimizer, variables, [bad[0], *good[:2], bad[1], good[2]]),
        train(make(name), make_variables(), good),
    )
    assert (int(optimizer.skipped_steps), int(optimizer.iterations)) == (2, 3)


@every()
def test_reset_starts_afresh_and_a_rate_of_zero_stays_still(name):
    optimizer, variables, steps = make(name), make_variables(), make_gradients(3)
    start, first = values(variables), train(optimizer, variables, steps)
    optimizer.reset_state()
    for variable, value in zip(variables, start, strict=True):
        variable.assign(value)
    assert_same(train(optimizer, variables, steps), first)
    assert_same(train(make(name, 0.0, weight_decay=0.1), make_variables(), steps), start)


@every()
def test_zero_gradients_stay_finite(name):
    steps = [[np.zeros_like(g) for g in grads] for grads in make_gradients(2)] + make_gradients(2)
    assert all(np.isfinite(w).all() for w in train(make(name), make_variables(), steps))


@pytest.mark.slow
@every()
def test_scalar_empty_and_other_types_of_variable(name):
    shapes = {"a/scalar": (), "a/empty": (0, 3)}
    variables = [*make_variables(shapes, "float64"), *make_variables(KERNEL, "bfloat16")]
    steps = make_gradients(3, {**shapes, **KERNEL})
    got = train(optimizer := make(name), variables, steps)
    assert all(np.isfinite(np.asarray(x, np.float64)).all() for x in values(optimizer.variables))
    start = [
        np.asarray(x, np.float64)
        for x in values([*make_variables(shapes), *make_variables(KERNEL, "bfloat16")])
    ]
    plain = [
        named(path, value)
        for path, value in zip(["a/scalar", "dense/kernel"], start[::2], strict=True)
    ]
    expected = train(make(name, jit_compile=False), plain, [grads[::2] for grads in steps])
    assert_close(got[:1], expected[:1])
    assert_close(got[2:], expected[1:], 2**-8)
    assert got[1].shape == (0, 3)


@every()
def test_every_number_is_checked(name):
    cls = getattr(tf_optim, name)
    ranges = {
        **{key: argument.range for key, argument in COMMON.items()},
        **cls.ranges,
        "learning_rate": Number(),
    }
    for key, kind in ranges.items():
        outside = (
            [float("nan"), float("inf"), 1 if kind.low < 0 else -1]
            if isinstance(kind, Number)
            else []
        )
        for bad in [*outside, "wrong"]:
            with pytest.raises((ValueError, TypeError), match=key):
                cls(**{key: bad})
    with pytest.raises(ValueError, match="Did you mean 'weight_decay'"):
        cls(weight_decy=0.1)


@every()
def test_the_factory_knows_it(name):
    expected = tf_optim.Momentum if name == "SGD" else getattr(tf_optim, name)
    assert type(tf_optim.create_optimizer(make_variables(), name.upper())) is expected
