"""Small variables are updated together. That must change nothing but the time."""

import copy
import gc
import pickle
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    MODES,
    assert_close,
    assert_same,
    make_gradients,
    make_variables,
    slices,
    slots,
    train,
    values,
)
from problems import NAMES, make

import tf_optim
from tf_optim._state.packs import PackedSlot
from tf_optim.rule import Rule, elementwise, keeps, packable, rms

pytestmark = pytest.mark.core

# Some end inside a block and one at its edge. With `LARGER`, a step is large enough for XLA and for
# two packs.
SHAPES = {
    "a/kernel": (7, 37),
    "a/bias": (37,),
    "b/kernel": (2, 8, 8),
    "b/bias": (1,),
    "table/embeddings": (50, 3),
}
LARGER = {**SHAPES, **{f"wide_{i}/kernel": (200, 301 + i) for i in range(5)}}
GROUPS = [
    {"params": "*/bias", "weight_decay": 0.0, "lr_scale": 3.0},
    {"params": "b/kernel", "lr_scale": 0.1},
]


def is_packed(variable):
    return isinstance(variable.value, PackedSlot)


def irregular_steps(shapes):
    """One variable misses a step, another joins late, and the table's gradients are sparse."""
    steps = make_gradients(4, shapes)
    rng = np.random.default_rng(0)
    for step in steps:
        step[4] = slices(rng.integers(20, size=6), rng.normal(size=(6, 3)))
    steps[2][0] = None
    steps[0][2] = None
    return steps


def packed_and_alone(create, monkeypatch, shapes=SHAPES, dtype="float32", mode="eager"):
    """The weights and slots after the same steps, with packs and without."""
    results = []
    for packs in (True, False):
        if not packs:
            monkeypatch.setattr("tf_optim._runtime.packing.SMALL", 0)
        optimizer, variables = create(), make_variables(shapes, dtype)
        with pytest.warns(UserWarning, match="Gradients do not exist"):
            train(optimizer, variables, irregular_steps(shapes), mode)
        assert packs or not any(map(is_packed, slots(optimizer)))
        optimizer.finalize_variable_values(variables)
        results.append(values(variables) + values(slots(optimizer)))
    return results


@pytest.mark.grid
@pytest.mark.parametrize("name", NAMES)
def test_every_algorithm_gives_the_same_result_in_a_pack(name, monkeypatch):
    assert_close(
        *packed_and_alone(
            lambda: make(name, weight_decay=0.1, groups=GROUPS, clipnorm=4.0), monkeypatch
        )
    )


@pytest.mark.parametrize(
    "name", ["AdamW", "Lamb", "Lars", "Nadam", "Prodigy", "ScheduleFreeAdamW", "Muon", "Soap"]
)
def test_biases_are_packed(name):
    optimizer = make(name)
    optimizer.build(make_variables({"a/bias": (5,), "b/bias": (300,)}))
    packed = [is_packed(variable) for variable in optimizer.variables if variable.shape == (300,)]
    assert packed
    assert all(packed)


@pytest.mark.grid
@pytest.mark.parametrize(
    "shapes", [SHAPES, pytest.param(LARGER, marks=pytest.mark.full)], ids=["plain", "xla"]
)
@pytest.mark.parametrize(
    "options",
    [
        {"cautious": True, "global_clipnorm": 1.0},
        {"use_ema": True, "ema_momentum": 0.5, "lookahead_steps": 2},
        {"swa_start": 1, "clipvalue": 0.5, "weight_decay_mode": "l2"},
        {"unlisted_rows": "skip_weights"},
        {"unlisted_rows": "skip_decay"},
        {"gradient_accumulation_steps": 2, "skip_nonfinite": True},
    ],
    ids=",".join,
)
def test_every_stage_gives_the_same_result_in_a_pack(options, shapes, monkeypatch):
    assert_close(
        *packed_and_alone(
            lambda: tf_optim.AdamW(0.01, 0.1, groups=GROUPS, **options), monkeypatch, shapes
        )
    )


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_weight_is_rounded_with_the_same_noise_in_a_pack(dtype, monkeypatch):
    assert_same(
        *packed_and_alone(
            lambda: tf_optim.Lion(0.01, state_dtype="bfloat16"), monkeypatch, dtype=dtype
        )
    )


@elementwise
def running_sums(w, g, s, h):
    """It has no product that a compiler could fuse with a sum, so every form of it rounds alike."""
    return w - s["sum"], {"sum": s["sum"] + g, "sizes": s["sizes"] + tf.abs(g) + 0.125}


class RunningSums(tf_optim.Optimizer):
    rule = Rule(running_sums, keeps("sum", "sizes"), rowwise=True)


INT8_SHAPES = {
    "even": {
        "a/kernel": (3, 96),
        "a/bias": (160,),
        "b/kernel": (4, 8),
        "b/bias": (32,),
        "table/embeddings": (32, 3),
    },
    # The last blocks of the bias are empty, and a row of the first kernel is the largest block.
    "uneven": {
        **SHAPES,
        "a/kernel": (7, 63),
        "a/bias": (1250,),
        "b/kernel": (3, 5, 20),
        "b/bias": (33,),
    },
}


@pytest.mark.full
@pytest.mark.parametrize("mode", ["eager", pytest.param("xla", marks=pytest.mark.full)])
@pytest.mark.parametrize("blocks", INT8_SHAPES)
def test_int8_state_has_the_same_codes_and_scales_in_a_pack(blocks, mode, monkeypatch):
    optimizer = RunningSums(1.0, state_dtype="int8")
    optimizer.build(make_variables(INT8_SHAPES[blocks]))
    assert all(map(is_packed, slots(optimizer)))
    assert_same(
        *packed_and_alone(
            lambda: RunningSums(1.0, state_dtype="int8"),
            monkeypatch,
            INT8_SHAPES[blocks],
            mode=mode,
        )
    )


@pytest.mark.grid
@pytest.mark.parametrize("width", [64, 75])
def test_int8_state_of_unlisted_rows_is_not_encoded_again_in_a_pack(width):
    optimizer = RunningSums(1.0, state_dtype="int8", lazy=True)
    shapes = {"a/kernel": (5, width)}
    variables = make_variables(shapes)
    train(optimizer, variables, make_gradients(1, shapes))
    before = values(slots(optimizer))
    train(optimizer, variables, [[slices([3], np.ones((1, width)))]])
    assert all(map(is_packed, slots(optimizer)))
    for old, new in zip(before, values(slots(optimizer)), strict=True):
        assert (old != new).any(1).tolist() == [False, False, False, True, False]


@pytest.mark.grid
@pytest.mark.parametrize("small", [0, 1000])
def test_unlisted_rows_fade_also_where_int8_blocks_span_rows(small, monkeypatch):
    monkeypatch.setattr("tf_optim._runtime.packing.SMALL", small)
    optimizer = tf_optim.AdaBelief(
        beta_2=0.5, epsilon=0.0, unlisted_rows="skip_weights", state_dtype="int8"
    )
    variables = make_variables({"a/kernel": (16, 4)})
    train(optimizer, variables, [[np.ones((16, 4), "float32")]])
    before = optimizer.get_state(variables[0])["velocity"]
    train(optimizer, variables, [[slices([0], np.ones((1, 4)))]] * 2)
    np.testing.assert_allclose(
        optimizer.get_state(variables[0])["velocity"][1:], before[1:] / 4, rtol=0.05
    )


@pytest.mark.grid
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("shapes", [SHAPES, LARGER], ids=["plain", "xla"])
def test_lamb_takes_each_variable_s_own_norms(shapes, mode):
    variables, steps = make_variables(shapes), make_gradients(2, shapes)
    expected = []
    for index, start in enumerate(values(variables)):
        w, m, v = start.astype("float64"), 0, 0
        for t, step in enumerate(steps, 1):
            g = step[index] * min(1, 5 / np.linalg.norm(step[index]))
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
            u = m / (1 - 0.9**t) / np.sqrt(v / (1 - 0.999**t)) + 0.2 * w
            w = w - 0.1 * np.linalg.norm(w) / np.linalg.norm(u) * u
        expected.append(w)
    # Without epsilon, the padding is 0 / 0.
    assert_close(
        train(
            tf_optim.Lamb(0.1, epsilon=0.0, weight_decay=0.2, clipnorm=5.0), variables, steps, mode
        ),
        expected,
    )


def test_a_nan_stays_in_its_variable():
    (clean,) = make_gradients(1, SHAPES)
    spoiled = [clean[0], clean[1] * np.nan, *clean[2:]]
    got, expected = (
        train(tf_optim.Lamb(clipnorm=1.0), make_variables(SHAPES), [g]) for g in (spoiled, clean)
    )
    assert np.isnan(got.pop(1)).all()
    assert_same(got, expected[:1] + expected[2:])


def test_a_lazy_kernel_keeps_the_rows_that_its_gradient_does_not_list():
    optimizer, variables = (
        tf_optim.Adam(0.1, lazy=True),
        make_variables({"a/kernel": (5, 3), "a/bias": (3,)}),
    )
    train(optimizer, variables, [[np.ones((5, 3), "float32"), np.ones(3, "float32")]])
    before = values([variables[0], *slots(optimizer)[:2]])
    train(optimizer, variables, [[slices([3], np.ones((1, 3))), np.ones(3, "float32")]])
    assert is_packed(slots(optimizer)[0])
    for old, new in zip(before, values([variables[0], *slots(optimizer)[:2]]), strict=True):
        assert (old != new).any(1).tolist() == [False, False, False, True, False]


@pytest.mark.parametrize("shapes", [SHAPES, LARGER], ids=["plain", "xla"])
def test_a_run_resumes_bit_for_bit_in_other_packs(shapes):
    steps = make_gradients(4, shapes)
    optimizer, variables = tf_optim.AdamW(0.01), make_variables(shapes)
    optimizer.build(variables[:2])  # these have a pack to themselves, but not after the load
    train(optimizer, variables, steps[:2])
    resumed, others = pickle.loads(pickle.dumps(optimizer)), make_variables(shapes)
    for other, variable in zip(others, variables, strict=True):
        other.assign(variable)
    assert_same(train(resumed, others, steps[2:]), train(optimizer, variables, steps[2:]))


def test_a_setting_that_needs_the_shape_takes_effect_after_the_build(monkeypatch):
    results = []
    for small in (1 << 17, 0):
        monkeypatch.setattr("tf_optim._runtime.packing.SMALL", small)
        optimizer, variables, steps = (
            tf_optim.Adam(0.1),
            make_variables(SHAPES),
            make_gradients(4, SHAPES),
        )
        train(optimizer, variables, steps[:2])
        held = slots(optimizer)
        optimizer.grad_centralization = True
        results.append(train(optimizer, variables, steps[2:]) + values(held))
    assert_close(*results)


def test_an_elementwise_rule_may_branch_on_a_setting():
    @elementwise
    def first_counts_twice(w, g, s, h):
        return w - tf.cond(h.first, lambda: 2 * h.lr, lambda: h.lr) * g, {"last": g}

    class Eager(tf_optim.Optimizer):
        rule = Rule(first_counts_twice, keeps("last"))

    variables = [tf.Variable(tf.zeros([size])) for size in (2, 200)]
    steps = [[np.ones(size, "float32") for size in (2, 200)]] * 2
    assert_close(train(Eager(1.0), variables, steps), [np.full(2, -3), np.full(200, -3)])


def test_a_packable_rule_gets_each_variable_s_rms():
    @packable
    def normalized(w, g, s, h):
        return w - h.lr * g / rms(g), {"last": g}

    class Normalized(tf_optim.Optimizer):
        rule = Rule(normalized, keeps("last"))

    optimizer, variables, (step,) = (
        Normalized(1.0),
        make_variables(SHAPES),
        make_gradients(1, SHAPES),
    )
    expected = [
        w - g / np.sqrt(np.mean(g**2)) for w, g in zip(values(variables), step, strict=True)
    ]
    assert_close(train(optimizer, variables, [step]), expected)
    assert all(map(is_packed, slots(optimizer)))


@pytest.fixture
def trained():
    optimizer = tf_optim.ScheduleFreeAdamW(0.1)  # it has slots of three shapes
    train(optimizer, make_variables(SHAPES), make_gradients(2, SHAPES))
    return slots(optimizer)


@pytest.mark.parametrize("mode", MODES)
def test_assigning_a_slot_changes_no_other(trained, mode):
    rng = np.random.default_rng(0)
    expected = values(trained)
    for index in range(5):
        expected[index] = rng.random(trained[index].shape, np.float32)

    def assign():
        for variable, value in zip(trained[:5], expected, strict=False):
            variable.assign(value)

    (
        assign
        if mode == "eager"
        else tf.function(assign, jit_compile=mode == "xla", autograph=False)
    )()
    assert_same(values(trained), expected)


def test_a_slot_computes_and_copies_as_a_keras_variable(trained):
    slot = trained[0]
    value = slot.numpy()
    assert isinstance(slot, keras.Variable)
    assert_same(
        [slot * 2, -slot, slot[1], np.array(slot), keras.ops.abs(slot)],
        [value * 2, -value, value[1], value, value],
    )
    copies = [copy.deepcopy(slot), pickle.loads(pickle.dumps(slot))]
    slot.assign_add(np.ones_like(value))
    assert_same(values([slot, *copies]), [value + 1, value, value])
    with pytest.raises(ValueError, match="shape"):
        slot.assign(value[0])


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_checkpoint_of_the_slots_restores_them(trained, asynchronous, tmp_path):
    checkpoint = tf.train.Checkpoint(slots=trained)
    options = tf.train.CheckpointOptions(enable_async=asynchronous)
    for _ in range(2):
        trained[0].assign(trained[0] + 1)
        path = checkpoint.write(str(tmp_path / "slots"), options=options)
        checkpoint.sync()
    expected = values(trained)
    for slot in trained:
        slot.assign(tf.zeros(slot.shape))
    checkpoint.read(path).assert_consumed()
    assert_same(values(trained), expected)


def test_a_saved_model_holds_the_slots_that_it_is_given(trained, tmp_path):
    module = tf.Module()
    module.slots = trained
    tf.saved_model.save(module, tmp_path)
    assert_same(values(tf.saved_model.load(tmp_path).slots), values(trained))


@pytest.mark.full
def test_a_pack_is_freed_with_its_model():
    optimizer, first = tf_optim.Adam(), make_variables(SHAPES)
    train(optimizer, first, make_gradients(1, SHAPES))
    buffer = weakref.ref(slots(optimizer)[0].value.buffer)
    train(optimizer, make_variables(SHAPES), make_gradients(1, SHAPES))
    del first
    for _ in range(3):
        gc.collect()
    assert buffer() is None
