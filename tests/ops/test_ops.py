"""`tf_optim.ops` against TensorFlow's kernels and NumPy, and its checks and side effects."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_close, assert_same, densified, in_mode, slices, values
from hypothesis import given
from hypothesis import strategies as st

from tf_optim import SGD, ops

ADAM = {
    "lr": 0.1,
    "beta1": 0.8,
    "beta2": 0.9,
    "epsilon": 0.01,
    "beta1_power": 0.64,
    "beta2_power": 0.81,
}
RMS = {"lr": 0.1, "decay": 0.8, "momentum": 0.5, "epsilon": 0.01}
FTRL = {"lr": 0.1, "l1": 0.3, "l2": 0.2, "lr_power": -0.4}
MOMENTUM = {"lr": 0.1, "momentum": 0.8}
# function, TensorFlow's kernel, its names for the slots, settings
KERNELS = [
    ("adam", "Adam", "m v", ADAM),
    ("adam", "Adam", "m v", {**ADAM, "nesterov": True}),
    ("adamax", "AdaMax", "m v", {k: v for k, v in ADAM.items() if k != "beta2_power"}),
    ("adadelta", "Adadelta", "accum accum_update", {"lr": 0.5, "rho": 0.8, "epsilon": 0.01}),
    ("adagrad", "Adagrad", "accum", {"lr": 0.1}),
    ("adagrad", "AdagradV2", "accum", {"lr": 0.1, "epsilon": 0.1, "update_slots": False}),
    ("add_sign", "AddSign", "m", {"lr": 0.1, "alpha": 0.7, "sign_decay": 0.9, "beta": 0.8}),
    ("power_sign", "PowerSign", "m", {"lr": 0.1, "logbase": 0.7, "sign_decay": 0.9, "beta": 0.8}),
    ("rmsprop", "RMSProp", "ms mom", RMS),
    ("centered_rmsprop", "CenteredRMSProp", "mg ms mom", RMS),
    ("ftrl", "Ftrl", "accum linear", FTRL),
    ("ftrl", "FtrlV2", "accum linear", {**FTRL, "l2_shrinkage": 0.2}),
    ("gradient_descent", "GradientDescent", "", {"lr": 0.1}),
    ("proximal_gradient_descent", "ProximalGradientDescent", "", {"lr": 0.1, "l1": 2.0, "l2": 0.3}),
    ("proximal_adagrad", "ProximalAdagrad", "accum", {"lr": 0.1, "l1": 2.0, "l2": 0.3}),
    ("momentum", "Momentum", "accum", MOMENTUM),
    ("momentum", "Momentum", "accum", {**MOMENTUM, "nesterov": True}),
    ("momentum_sgd", "KerasMomentum", "accum", MOMENTUM),
    ("momentum_sgd", "KerasMomentum", "accum", {**MOMENTUM, "nesterov": True}),
]
FUNCTIONS = {name: (len(slots.split()), settings) for name, _, slots, settings in KERNELS}
FUNCTIONS["sgd"] = (2, {**MOMENTUM, "dampening": 0.1, "weight_decay": 0.1})


def start(count, shape, seed=0):
    """Later slots are larger, which keeps a mean square above the square of the mean before it."""
    rng = np.random.default_rng(seed)
    return [
        rng.normal(size=shape),
        *(rng.uniform(i + 0.1, i + 0.9, size=shape) for i in range(count)),
    ]


def variables_of(arrays, dtype="float32"):
    return [tf.Variable(tf.cast(x, dtype)) for x in arrays]


def call(name, variables, grad, **changes):
    lazy = {"lazy": True} if name == "adam" else {}
    return getattr(ops, f"apply_{name}")(
        *variables, grad, **{**FUNCTIONS[name][1], **lazy, **changes}
    )


def test_every_function_is_tested():
    assert {f"apply_{name}" for name in FUNCTIONS} == set(ops.__all__)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-12)])
@pytest.mark.parametrize(
    ("name", "kernel", "slots", "settings"), KERNELS, ids=[k[1] for k in KERNELS]
)
def test_matches_tensorflows_kernel(name, kernel, slots, settings, dtype, tolerance):
    shape, signs = (
        ((6, 3) if dtype == "float32" else ()),
        [1, -1] if name == "momentum_sgd" else [1] * 4,
    )
    arrays = start(len(slots.split()), shape)
    ours, theirs = (
        variables_of(arrays, dtype),
        variables_of([x * s for x, s in zip(arrays, signs, strict=False)], dtype),
    )
    spelling = {"nesterov": "use_nesterov", "decay": "rho", "grad": "grad"}
    if "GradientDescent" in kernel:
        spelling.update(lr="alpha", grad="delta")
    for grad in np.random.default_rng(1).normal(size=(3, *shape)):
        getattr(ops, f"apply_{name}")(*ours, tf.constant(grad, dtype), **settings)
        arguments = {
            spelling.get(k, k): v if isinstance(v, bool) else tf.constant(v, dtype)
            for k, v in {**settings, "grad": grad}.items()
        }
        handles = {key: v.handle for key, v in zip(["var", *slots.split()], theirs, strict=True)}
        getattr(tf.raw_ops, f"ResourceApply{kernel}")(**handles, **arguments)
    assert_close(
        values(ours), [x * s for x, s in zip(values(theirs), signs, strict=False)], tolerance
    )


@pytest.mark.full
@pytest.mark.parametrize(("dtype", "ulp"), [("float16", 2**-10), ("bfloat16", 2**-7)])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_half_precision_is_float32_rounded_once(name, dtype, ulp):
    half = variables_of(start(FUNCTIONS[name][0], (6, 3)), dtype)
    full, grad = (
        variables_of(values(half)),
        slices([4, 1, 4], np.arange(9).reshape(3, 3) - 4, dtype, "int32"),
    )
    call(name, half, grad)
    call(name, full, tf.IndexedSlices(tf.cast(grad.values, tf.float32), grad.indices))
    assert_close(values(half), values(full), ulp)


@st.composite
def sparse_problems(draw):
    shape = draw(st.sampled_from([(6, 3), (6, 3), (5,), (4, 2, 2)]))
    ids = draw(st.lists(st.integers(0, shape[0] - 1), max_size=9))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    index_dtype, rate = draw(st.sampled_from(["int32", "int64"])), draw(st.floats(0.001, 0.5))
    # Eighths add exactly, so that no sign rule sees a sum that is zero in one order only.
    return shape, ids, rng.integers(-16, 16, size=(len(ids), *shape[1:])) / 8, index_dtype, rate


@pytest.mark.full
@pytest.mark.parametrize("name", FUNCTIONS)
@given(problem=sparse_problems(), data=st.data())
def test_rows_equal_dense_in_any_order_and_leave_the_rest(name, problem, data):
    shape, ids, rows, index_dtype, rate = problem
    arrays = start(FUNCTIONS[name][0], shape)
    sparse, dense, shuffled = (variables_of(arrays) for _ in range(3))
    before, grad = values(sparse), slices(ids, rows, index_dtype=index_dtype)
    call(name, sparse, grad, lr=rate)
    call(name, dense, densified(grad, shape), lr=rate)
    order = data.draw(st.permutations(range(2 * len(ids))))
    call(
        name,
        shuffled,
        slices([(ids * 2)[i] for i in order], np.concatenate([rows * 0.25, rows * 0.75])[order]),
        lr=rate,
    )
    listed = np.isin(np.arange(shape[0]), ids)
    assert_close([x[listed] for x in values(sparse)], [x[listed] for x in values(dense)])
    assert_same([x[~listed] for x in values(sparse)], [x[~listed] for x in before])
    assert_same(values(shuffled), values(sparse))


@given(problem=sparse_problems(), nesterov=st.booleans())
def test_adam_that_is_not_lazy_equals_dense_on_all_rows(problem, nesterov):
    shape, ids, rows, index_dtype, rate = problem
    sparse, dense, grad = (
        *(variables_of(start(2, shape)) for _ in range(2)),
        slices(ids, rows, index_dtype=index_dtype),
    )
    call("adam", sparse, grad, lr=rate, lazy=False, nesterov=nesterov)
    call("adam", dense, densified(grad, shape), lr=rate, nesterov=nesterov)
    assert_close(values(sparse), values(dense))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 2**-10)])
@given(
    shape=st.sampled_from([(), (6, 3)]),
    rate=st.floats(0, 1),
    mu=st.floats(0, 1),
    nesterov=st.booleans(),
    seed=st.integers(0, 99),
)
def test_caffe2_momentum_matches_numpy(dtype, tolerance, shape, rate, mu, nesterov, seed):
    w, m, g = (x.astype(dtype).astype(float) for x in map(np.asarray, start(2, shape, seed)))
    new = mu * m + rate * g
    adjusted = (1 + mu) * new - mu * m if nesterov else new
    variables = variables_of([w, m], dtype)
    result = ops.apply_momentum_sgd(
        *variables, tf.constant(g, dtype), lr=rate, momentum=mu, nesterov=nesterov
    )
    assert_close([*values(variables), result], [w - adjusted, new, adjusted], tolerance)


def test_sparse_caffe2_momentum_returns_each_row_once():
    moment = tf.Variable(tf.ones((6, 3)))
    result = ops.apply_momentum_sgd(
        None, moment, slices([4, 1, 4], np.ones((3, 3))), lr=0.5, momentum=0.25
    )
    assert_same([result.indices, result.values], [[1, 4], [[0.75] * 3, [1.25] * 3]])


def test_gradient_scale_divides_and_settings_may_be_tensors():
    var, accum = keras.Variable(np.ones(2, "float32")), keras.Variable(np.zeros(2, "float32"))
    ops.apply_momentum(
        var,
        accum,
        [8.0, 4.0],
        lr=tf.constant([0.5]),
        momentum=np.float32(0.9),
        gradient_scale=tf.Variable(4),
    )
    assert_same([var, accum], [[0.0, 0.5], [2.0, 1.0]])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"v": lambda: tf.Variable(tf.zeros(3))}, ValueError, r"`v` has shape \(3,\)"),
        (
            {"m": lambda: tf.Variable(tf.zeros((6, 3), tf.float64))},
            TypeError,
            "`m` has type float64",
        ),
        ({"m": lambda: tf.zeros((6, 3))}, TypeError, "`m` must be"),
        ({"grad": lambda: tf.zeros(3)}, ValueError, "`grad`.* has shape"),
        ({"grad": lambda: tf.zeros((6, 3), tf.float16)}, TypeError, "`grad` has type float16"),
        (
            {"grad": lambda: slices([0, 6], np.ones((2, 3)))},
            tf.errors.InvalidArgumentError,
            "out of range",
        ),
        ({"beta1": lambda: tf.zeros(2)}, ValueError, "`beta1`"),
        ({"lr": lambda: "0.1"}, TypeError, "`lr`"),
        ({"nesterov": lambda: 1}, TypeError, "`nesterov`"),
    ],
)
def test_bad_input_is_named_before_any_write(change, error, message):
    variables = variables_of(start(2, (6, 3)))
    before, good = (
        values(variables),
        {**dict(zip(["var", "m", "v"], variables, strict=True)), "grad": tf.ones((6, 3)), **ADAM},
    )
    with pytest.raises(error, match=message):
        ops.apply_adam(**{**good, **{key: make() for key, make in change.items()}})
    assert_same(values(variables), before)


def test_nesterov_with_dampening_is_refused():
    with pytest.raises(ValueError, match="dampening"):
        call("sgd", variables_of(start(2, (6, 3))), tf.ones((6, 3)), nesterov=True)


@pytest.mark.grid
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("mode", ["graph", "xla"])
@pytest.mark.parametrize("through", ["op", "class"])
def test_side_effects_are_ordered(through, mode, sparse):
    var, optimizer = tf.Variable(tf.ones((6, 3))), SGD(0.25)

    def update():
        grad = slices(list(range(6)), np.ones((6, 3))) if sparse else tf.ones((6, 3))
        ops.apply_gradient_descent(var, grad, lr=0.25) if through == "op" else optimizer.apply(
            [grad], [var]
        )

    def constant_result():
        update()
        return 7

    def around():
        old, doubled = var.read_value(), var * 2
        update()
        between = var.read_value()
        update()
        return old, doubled, between, var.read_value()

    assert int(in_mode(constant_result, mode)()) == 7
    assert_same([x[0, 0] for x in in_mode(around, mode)()], [0.75, 1.5, 0.5, 0.25])
