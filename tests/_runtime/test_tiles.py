"""On a CPU, large tensors are walked in tiles. That must change nothing but the time."""

import dataclasses
import os
import re

import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    assert_close,
    assert_same,
    densified,
    in_mode,
    make_gradients,
    make_variables,
    slices,
    slots,
    train,
    values,
)
from problems import NAMES, make
from programs import step_program

import tf_optim
from tf_optim._runtime import launch, tiles
from tf_optim._runtime.tiles import tile_size
from tf_optim._utils import devices
from tf_optim.rule import Rule, elementwise, keeps

pytestmark = [pytest.mark.core, pytest.mark.cpu]

SHAPE = (3, 87, 520)  # its tiles end in the middle of rows
SHAPES = {"dense/kernel": SHAPE, "dense/bias": (520,)}
ELEMENTWISE = [
    name for name in NAMES if getattr(tf_optim, name).rule.is_elementwise and "RowWise" not in name
]
ALWAYS = ("AdamW", "Lion", "Momentum")


@pytest.fixture
def one_thread(monkeypatch):
    """With one thread, every large tensor is tiled, also eagerly and inside the caller's XLA
    function.
    """
    monkeypatch.setattr(devices, "cpu_threads", lambda: (1, 1))


def with_two_results(name, **options):
    own = {"SGD": {"momentum": 0.9}, "ProximalGradientDescent": {"use_ema": True}}.get(name, {})
    return make(name, **{**own, **options})


def assert_tiles_change_nothing(create):
    program = step_program(create(), SHAPE)
    size = tile_size(np.prod(SHAPE))
    kinds = re.findall(rf"\[{np.prod(SHAPE) // size},{size}\]\S* ([\w-]+)\(", program)
    assert "dynamic-update-slice" in kinds
    assert "copy" not in kinds  # it would be made for every tile
    steps, tiled, plain = (
        make_gradients(4, SHAPES, dtype="float64"),
        create(),
        create(jit_compile=False),
    )
    got, expected = (
        train(each, make_variables(SHAPES, "float64"), steps) for each in (tiled, plain)
    )
    assert_close(got + values(slots(tiled)), expected + values(slots(plain)), 1e-10)


@pytest.mark.grid
@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize(
    "name", [x if x in ALWAYS else pytest.param(x, marks=pytest.mark.full) for x in ELEMENTWISE]
)
def test_every_elementwise_rule_runs_in_tiles(name):
    assert_tiles_change_nothing(lambda **options: with_two_results(name, **options))


@pytest.mark.grid
@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize(
    "options",
    [
        {"global_clipnorm": 1.0, "use_ema": True, "ema_momentum": 0.5, "amsgrad": True},
        {"weight_decay_mode": "l2", "clipvalue": 0.5},
        {"lookahead_steps": 2, "swa_start": 1},
        {"gradient_accumulation_steps": 2, "skip_nonfinite": True, "use_ema": True},
    ],
    ids=lambda options: ",".join(options),
)
def test_the_stages_around_the_rule_run_in_its_tiles(options):
    assert_tiles_change_nothing(lambda **more: make("AdamW", weight_decay=0.3, **options, **more))


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
def test_tiled_adamw_follows_its_formula(mode):
    variables, steps = make_variables(SHAPES), make_gradients(3, SHAPES)
    w, m, v = values(variables)[0].astype("float64"), 0, 0
    for t, (g, _) in enumerate(steps, 1):
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        w = w * (1 - 0.1 * 0.2) - 0.1 * (1 - 0.999**t) ** 0.5 / (1 - 0.9**t) * m / (v**0.5 + 1e-7)
    assert_close(train(tf_optim.AdamW(0.1, weight_decay=0.2), variables, steps, mode)[:1], [w])


@pytest.mark.full
@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize("name", [*ALWAYS, "Adan", "AdaBelief"])
def test_the_pass_over_a_table_s_other_rows_runs_in_tiles(name, monkeypatch):
    loops, original = [], tiles.tiled
    monkeypatch.setattr(
        tiles, "tiled", lambda *arguments: loops.append(original(*arguments)) or loops[-1]
    )
    launch.traced.cache_clear()
    shapes = {"table/embeddings": (9001, 16)}
    steps = [
        *make_gradients(1, shapes, dtype="float64"),
        *[[slices([5, 7], np.ones((2, 16)), "float64")]] * 2,
    ]
    dense_steps = [steps[0], *([densified(g, (9001, 16))] for (g,) in steps[1:])]
    tiled = with_two_results(name, weight_decay=0.1, lazy=False)
    plain = with_two_results(name, weight_decay=0.1, lazy=False, jit_compile=False)
    got = train(tiled, make_variables(shapes, "float64"), steps)
    # The dense step's kernel, and the pass's.
    assert [loop is not None for loop in loops] == [
        True,
        True,
    ]
    expected = train(plain, make_variables(shapes, "float64"), dense_steps)
    assert_close(got + values(slots(tiled)), expected + values(slots(plain)), 1e-10)


def own_class(rule):
    return type("Own", (tf_optim.Optimizer,), {"rule": rule})


@pytest.mark.usefixtures("one_thread")
def test_a_rule_may_pass_values_on_as_they_are():
    @elementwise
    def shifting(w, g, s, h):
        m = 0.5 * s["m"] + g
        return w - h.lr * (m + s["older"]), {
            "m": m,
            "twin": m,
            "old": s["m"],
            "older": s["old"],
            "before": w,
        }

    rule = Rule(shifting, keeps("m", "twin", "old", "older", "before"), decays_inside=True)
    assert_tiles_change_nothing(lambda **options: own_class(rule)(0.1, **options))


def branching(w, g, s, h):
    m, step = tf.cond(h.first, lambda: (g, 2 * g), lambda: (0.9 * s["m"] + g, s["m"] + 2 * g))
    return w - h.lr * step, {"m": m}


def stacking(w, g, s, h):
    m, v = tf.unstack(0.9 * tf.stack([s["m"], s["v"]]) + tf.stack([g, g * g]), 2)
    return w - h.lr * m / (v + 1), {"m": m, "v": v}


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize("update", [branching, stacking])
def test_an_elementwise_rule_may_use_operations_that_tiles_cannot(update):
    cls, steps = own_class(Rule(elementwise(update), keeps("m", "v"))), make_gradients(3, SHAPES)
    assert_close(
        *(train(cls(0.1, jit_compile=jit), make_variables(SHAPES), steps) for jit in (True, False))
    )


def test_an_elementwise_rule_that_returns_a_scalar_is_told_so():
    cls = own_class(Rule(elementwise(lambda w, g, s, h: (w, {"m": 0.0})), keeps("m")))
    with pytest.raises(ValueError, match="for the 'm' of the variable's shape"):
        cls(0.1).apply([tf.ones([3])], [tf.Variable(tf.ones([3]))])


@pytest.mark.usefixtures("one_thread")
def test_a_rule_derived_from_an_elementwise_one_sees_whole_tensors():
    def centered(w, g, s, h):
        return w - h.lr * (g - tf.reduce_mean(g, -1, keepdims=True)) / w.shape[0], {
            "accumulator": g
        }

    class Centered(tf_optim.Adagrad):
        rule = dataclasses.replace(tf_optim.Adagrad.rule, update=centered)

    w, g = tf.Variable(tf.zeros(SHAPE)), make_gradients(1, SHAPES)[0][0]
    assert_close(train(Centered(3.0), [w], [[g]]), [g.mean(-1, keepdims=True) - g])


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize(
    "options",
    [
        {"use_ema": True, "ema_overwrite_frequency": 2},
        {"cautious": True},
        {"grad_centralization": True},
    ],
    ids=str,
)
def test_options_that_need_whole_tensors_get_them(options):
    steps = make_gradients(3, SHAPES, dtype="float64")
    got, expected = (
        train(make("Adam", jit_compile=jit, **options), make_variables(SHAPES, "float64"), steps)
        for jit in (True, False)
    )
    assert_close(got, expected, 1e-10)


@pytest.mark.usefixtures("one_thread")
def test_a_tiled_run_resumes_bit_for_bit():
    steps, unbroken, first, second = (
        make_gradients(4, SHAPES),
        *(make("AdamW", use_ema=True) for _ in range(3)),
    )
    variables = make_variables(SHAPES)
    train(first, variables, steps[:2], "graph")
    second.build(variables)
    second.set_weights(first.get_weights())
    assert_same(
        train(second, variables, steps[2:], "graph"),
        train(unbroken, make_variables(SHAPES), steps, "graph"),
    )


def tiled_tensors(sizes, mode="graph"):
    """How many launches of a step have a loop.

    Each of these tensors is large enough for a launch of its own.
    """
    optimizer, variables = tf_optim.Adam(), [tf.Variable(tf.zeros([size])) for size in sizes]
    step = in_mode(lambda: optimizer.apply([tf.ones_like(v) for v in variables], variables), mode)
    graph = step.get_concrete_function().graph.as_graph_def()
    looping = {
        f.signature.name
        for f in graph.library.function
        if any("While" in node.op for node in f.node_def)
    }
    return sum(node.attr["f"].func.name in looping for node in graph.node if "f" in node.attr)


@pytest.mark.grid
@pytest.mark.parametrize(
    ("cores", "inter", "intra", "tiled"),
    [
        (2, "", "", 16),
        (16, "", "", 0),
        (16, "", "4", 16),
        (16, "2", "4", 0),
        (16, "", "1", 17),
        (1, "", "", 17),
    ],
)
def test_no_tiled_tensor_is_more_than_one_thread_s_share(cores, inter, intra, tiled, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores), raising=False)
    monkeypatch.setenv("TF_NUM_INTEROP_THREADS", inter)
    monkeypatch.setenv("TF_NUM_INTRAOP_THREADS", intra)
    sizes = [1 << 23, *[1 << 18] * 16] if cores < 16 or intra else [1 << 18] * 15
    assert tiled_tensors(sizes) == tiled


def test_there_are_no_tiles_where_launches_would_not_run_side_by_side(monkeypatch):
    monkeypatch.setattr(devices, "cpu_threads", lambda: (2, 2))
    assert (tiled_tensors([1 << 18] * 4), tiled_tensors([1 << 18] * 4, "xla")) == (4, 0)


@pytest.mark.usefixtures("one_thread")
def test_there_are_no_tiles_on_other_devices_or_without_a_fitting_divisor(monkeypatch):
    assert tiled_tensors([(1 << 19) - 1, 1 << 18]) == 1  # a prime
    monkeypatch.setattr(devices, "is_cpu", lambda device: False)
    monkeypatch.setattr(devices, "has_float64", lambda device: True)
    assert tiled_tensors([1 << 18]) == 0
