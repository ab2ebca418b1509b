"""The update is compiled by XLA, once, in kernels that tensors, groups and optimizers share."""

import gc
import re
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    assert_close,
    compiled,
    fit,
    make_gradients,
    make_variables,
    slices,
    small_model,
    train,
)
from problems import NAMES, make
from programs import large_instructions, step_program

import tf_optim
from tf_optim._runtime import launch
from tf_optim.rule import Rule, keeps

pytestmark = pytest.mark.core


def xla_functions(function, *arguments):
    library = function.get_concrete_function(*arguments).graph.as_graph_def().library
    return [
        f for f in library.function if "_XlaMustCompile" in f.attr and f.attr["_XlaMustCompile"].b
    ]


@pytest.mark.parametrize("jit_compile", [True, False])
def test_large_weights_are_written_inside_xla_unless_it_is_off(jit_compile, monkeypatch):
    # Both are tiled, with different sizes.
    monkeypatch.setattr("tf_optim._utils.devices.cpu_threads", lambda: (1, 1))
    optimizer = tf_optim.AdamW(jit_compile=jit_compile)
    variables = make_variables({"a/kernel": (401, 409), "b/kernel": (3, 419, 421)})
    step = tf.function(lambda grads: optimizer.apply(grads, variables))
    kernels = xla_functions(step, [tf.ones(v.shape) for v in variables])
    writes = [sum(node.op == "AssignVariableOp" for node in kernel.node_def) for kernel in kernels]
    # The weights and two slots, in one trace for all shapes.
    assert writes.count(3) == (1 if jit_compile else 0)


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_steps_and_new_settings_trace_nothing(mode, traces):
    launch.traced.cache_clear()
    optimizer, variables = tf_optim.AdamW(0.1, global_clipnorm=1.0), make_variables()
    step = tf.function(lambda grads: optimizer.apply(grads, variables))
    run = step if mode == "graph" else step.python_function
    grads = [tf.ones(v.shape) for v in variables]
    run(grads)
    before = traces()
    assert before > 0
    for i in range(1, 4):
        optimizer.learning_rate, optimizer.beta_1, optimizer.global_clipnorm = (
            0.1 / i,
            0.9 / i,
            1 / i,
        )
        run(grads)
    assert (traces(), step.experimental_get_tracing_count()) == (before, int(mode == "graph"))


def test_fifty_groups_compile_no_more_than_one():
    def kernels(groups):
        variables = make_variables({f"layer_{i}/kernel": (60, 30) for i in range(50)})
        optimizer = tf_optim.AdamW(groups=groups)
        step = tf.function(lambda: optimizer.apply([tf.ones((60, 30))] * 50, variables))
        return {f.signature.name for f in xla_functions(step)}

    many = [
        {"params": f"layer_{i}/*", "lr": 0.01 * i, "weight_decay": i / 50, "beta_1": i / 60}
        for i in range(50)
    ]
    one = kernels([{"params": "*"}])
    assert kernels(many) == one
    assert 0 < len(one) <= 3


def test_tensors_and_optimizers_of_one_shape_keep_their_own_state():
    shapes = {f"layer_{i}/kernel": (6, 3) for i in range(17)}
    steps = make_gradients(3, shapes)
    together = train(tf_optim.Adam(0.1), make_variables(shapes), steps)
    optimizers, variables = [tf_optim.Adam(0.1) for _ in shapes], make_variables(shapes)
    for grads in steps:
        for optimizer, variable, grad in zip(optimizers, variables, grads, strict=True):
            optimizer.apply([grad], [variable])
    assert_close(together, variables, 1e-6)


@pytest.mark.full
def test_a_kernel_outlives_the_model_that_traced_it():
    results = []
    for _ in range(2):
        model = compiled(small_model(), tf_optim.Yogi(0.01, cautious=True))
        fit(model)
        results.append(model.get_weights())
        del model
        gc.collect()
    assert_close(*results, 0)


@pytest.mark.grid
@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_any_number_of_ids_compiles_few_kernels_on_a_gpu(mode, monkeypatch):
    monkeypatch.setattr("tf_optim._utils.devices.is_cpu", lambda _: False)
    sizes = []

    def spy(w, g, s, h):
        tf.numpy_function(lambda rows: sizes.append(len(rows)), [g], [], stateful=True)
        return w - h.lr * g, {}

    class Watched(tf_optim.Optimizer):
        """XLA compiles for each number of rows that reaches the rule.

        It is off here, so that the rule can tell.
        """

        rule = Rule(spy, keeps())

    table, optimizer = tf.Variable(tf.zeros((7, 2))), Watched(1.0, lazy=True, jit_compile=False)
    step = lambda ids, rows: optimizer.apply([tf.IndexedSlices(rows, ids)], [table])  # noqa: E731
    if mode == "graph":
        step = tf.function(
            step, input_signature=[tf.TensorSpec([None], tf.int64), tf.TensorSpec([None, 2])]
        )
    for count in range(130):
        gradient = slices([3] * count, np.ones((count, 2)))
        step(gradient.indices, gradient.values)
    assert set(sizes) == {16, 32, 64, 128, 256}
    assert table[3, 0] == -sum(range(130))


def test_tensors_of_any_shape_share_an_elementwise_rule_s_trace(traces):
    optimizer = tf_optim.Yogi(clipvalue=1.0, weight_decay_mode="l2")
    for shape in ((3,), (140_001,)):
        optimizer.apply([tf.ones(shape)], [tf.Variable(tf.ones(shape))])
    before = traces()
    for shape in ((5,), (2, 7), (1, 3, 4), (401, 409)):
        optimizer.apply([tf.ones(shape)], [tf.Variable(tf.ones(shape))])
    assert traces() == before


COPIES_BFLOAT16 = tf.__version__.startswith(("2.18.", "2.19.", "2.20."))
SHAPE = (96, 160)
ROWWISE = [name for name in NAMES if getattr(tf_optim, name).rule.rowwise]
STAGES = {
    "plain": {},
    "bfloat16 state": {"state_dtype": "bfloat16"},
    "decay, clipping, average": {"weight_decay": 0.1, "global_clipnorm": 1.0, "use_ema": True},
    "L2 decay": {"weight_decay": 0.1, "weight_decay_mode": "l2"},
    "Lookahead": {"lookahead_steps": 3},
}


def assert_copies_no_slot(optimizer, dtype="float32"):
    with mock.patch("tf_optim._runtime.packing.SMALL", 0):  # the tensor stands for a large one
        program = step_program(optimizer, SHAPE, dtype)
    if optimizer.rule.refresh:
        # That runs in a branch, and outside XLA unless the caller compiles the whole step.
        program = program[program.index("\nENTRY") :]
    kinds = large_instructions(program, min(SHAPE) ** 2)
    assert "parameter" in kinds
    assert "copy" not in kinds


@pytest.mark.grid
@pytest.mark.cpu
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "stage", [x if x == "plain" else pytest.param(x, marks=pytest.mark.full) for x in STAGES]
)
def test_no_rule_makes_xla_copy_a_slot(name, stage, request):
    known = stage == "bfloat16 state" and name in (
        "AdaBelief",
        "Adadelta",
        "Adan",
        "ScheduleFreeAdamW",
    )
    if known and COPIES_BFLOAT16:
        request.applymarker(
            pytest.mark.xfail(reason="this TensorFlow makes a copy here", strict=True)
        )
    try:
        optimizer = make(name, **STAGES[stage])
    except ValueError as error:
        pytest.skip(str(error))
    assert_copies_no_slot(optimizer)


@pytest.mark.grid
@pytest.mark.cpu
@pytest.mark.parametrize(
    "options", [*STAGES.values(), {"use_ema": True, "ema_overwrite_frequency": 2}], ids=str
)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_no_stage_makes_xla_copy_a_slot(options, dtype):
    assert_copies_no_slot(tf_optim.AdamW(**options), dtype)


@pytest.mark.cpu
def test_a_new_rule_needs_no_ordering_of_its_own():
    def extrapolating(w, g, s, h):
        return w - h.lr * (2 * g - s["last"] + s["sum"]), {"last": g, "sum": s["sum"] + s["last"]}

    class Optimistic(tf_optim.Optimizer):
        rule = Rule(extrapolating, keeps("last", "sum"))

    assert_copies_no_slot(Optimistic(0.1))
    assert_close(
        train(Optimistic(1.0), [tf.Variable([0.0])], [[tf.constant([x])] for x in (1.0, 3.0, 5.0)]),
        [[-15.0]],
    )


@pytest.mark.cpu
def test_rounding_state_to_bfloat16_keeps_no_table_of_places():
    kinds = large_instructions(
        step_program(tf_optim.AdamW(state_dtype="bfloat16"), SHAPE), np.prod(SHAPE)
    )
    assert "parameter" in kinds
    assert "constant" not in kinds


@pytest.mark.grid
@pytest.mark.cpu
@pytest.mark.parametrize(
    "name", [x if x == "AdamW" else pytest.param(x, marks=pytest.mark.full) for x in ROWWISE]
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_int8_state_of_a_large_tensor_is_never_copied_or_decoded_whole(name, dtype):
    # Weights, or a slot.
    has_bfloat16 = dtype == "bfloat16" or name in (
        "Adadelta",
        "Adamax",
        "ScheduleFreeAdamW",
    )
    if has_bfloat16 and COPIES_BFLOAT16:
        pytest.skip("this TensorFlow updates bfloat16 variables whole")
    try:
        optimizer = make(name, state_dtype="int8")
    except ValueError as error:
        pytest.skip(str(error))
    program = step_program(optimizer, (1009, 320), dtype)
    assert "parameter" in large_instructions(program, 1009 * 320)
    assert "copy" not in large_instructions(program, 1009 * 320)
    assert "[1009,10,32]" not in program  # all the blocks
    assert (
        dtype == "float32"
        or "f32[1009,320]" not in program
        or "int8" not in {x.dtype for x in optimizer.variables}
    )


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"catch_up": True}),
        ("AdamW", {"catch_up": True, "state_dtype": "int8"}),
        ("AdamW", {"lazy": True, "state_dtype": "int8"}),
        ("AdamW", {"lazy": True, "gradient_accumulation_steps": 2}),
        ("AdamW", {"catch_up": True, "gradient_accumulation_steps": 2, "skip_nonfinite": True}),
        ("SGD", {"catch_up": True, "momentum": 0.9, "gradient_accumulation_steps": 2}),
        ("RowWiseAdam", {"catch_up": True}),
        ("RowWiseAdagrad", {"gradient_accumulation_steps": 2}),
    ],
)
@pytest.mark.cpu
def test_a_step_by_rows_copies_neither_a_table_nor_the_history(name, options):
    optimizer, w = (
        getattr(tf_optim, name)(global_clipnorm=1.0, **options),
        tf.Variable(tf.ones((1009, 8))),
    )
    optimizer.build([w])

    @tf.function(jit_compile=True)
    def step(ids, targets):
        errors = tf.gather(w, ids) - targets  # the model's lookup reads the table too
        optimizer.apply([tf.IndexedSlices(errors, ids)], [w])
        return tf.reduce_sum(errors**2)

    program = step.experimental_get_compiler_ir(tf.zeros([16], tf.int32), tf.ones((16, 8)))(
        "optimized_hlo"
    )
    assert re.search(r"f32\[1009,8\]\S* (scatter|dynamic-update-slice)\(", program)
    # The step's first loop is the pass over the table after too many rows. It may copy one float a
    # row.
    for part in program.split("\n\n"):
        copies = set(re.findall(r"= \w+\[((?:1009|18,17)[\d,]*)\]\S* copy\(", part))
        assert copies <= (
            {"1009"} if part.startswith("%while_body_") and "catch_up" not in options else set()
        )


@pytest.mark.cpu
@pytest.mark.parametrize(
    "name", [x if x == "Adan" else pytest.param(x, marks=pytest.mark.full) for x in ROWWISE]
)
def test_no_lazy_rule_copies_a_table(name):
    optimizer, w = make(name, lazy=True), tf.Variable(tf.ones((5003, 8)))
    optimizer.build([w])
    step = tf.function(
        lambda ids, rows: optimizer.apply([tf.IndexedSlices(rows, ids)], [w]), jit_compile=True
    )
    program = step.experimental_get_compiler_ir(tf.zeros([512], tf.int32), tf.ones((512, 8)))(
        "optimized_hlo"
    )
    kinds = large_instructions(program, 5003)
    assert "parameter" in kinds
    assert "copy" not in kinds
