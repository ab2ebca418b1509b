"""Small problems that many tests share. Few shapes are used, so that kernels are traced once."""

import contextlib
import itertools
import os
import subprocess
import sys
import threading
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

SUPPORT = Path(__file__).parent
TESTS = SUPPORT.parent
ROOT = TESTS.parent
SHAPES = {"dense/kernel": (6, 3), "dense/bias": (3,)}
TABLE = {"table/embeddings": (6, 3)}
MODES = ("eager", "graph", "xla")

# On a busy machine, freeing an autotuned `tf.data` iterator can stall for a minute
# (docs/architecture.md), and the tests free thousands. Options on a dataset do not reach the
# iterators that a strategy adds, but all of them prefetch.
_NO_AUTOTUNING, _prefetch = tf.data.Options(), tf.data.Dataset.prefetch
_NO_AUTOTUNING.autotune.enabled = False
tf.data.Dataset.prefetch = lambda *args, **kwargs: _prefetch(*args, **kwargs).with_options(
    _NO_AUTOTUNING
)


def named(path, value, dtype="float32"):
    layer, _, name = path.rpartition("/")
    value = tf.cast(np.asarray(value, np.float64), dtype)
    if not layer:
        return keras.Variable(value, name=name, dtype=dtype)
    with keras.name_scope(layer):
        return keras.Variable(value, name=name, dtype=dtype)


def make_variables(shapes=SHAPES, dtype="float32", seed=0):
    rng = np.random.default_rng(seed)
    return [named(path, rng.normal(size=shape), dtype) for path, shape in shapes.items()]


def make_gradients(steps, shapes=SHAPES, seed=1, dtype="float32"):
    rng = np.random.default_rng(seed)
    return [
        [rng.normal(size=shape).astype(dtype) for shape in shapes.values()] for _ in range(steps)
    ]


def slices(ids, values, dtype="float32", index_dtype="int64"):
    return tf.IndexedSlices(
        tf.cast(np.asarray(values, np.float64), dtype), tf.constant(ids, index_dtype)
    )


def sparse_gradients(steps, seed=2, rows=4, width=3):
    """For `TABLE`, with repeats; only the first `rows` rows are ever listed."""
    rng = np.random.default_rng(seed)
    return [[slices(rng.integers(rows, size=3), rng.normal(size=(3, width)))] for _ in range(steps)]


def densified(gradient, shape=(6, 3)):
    dense = np.zeros(shape, gradient.values.dtype.as_numpy_dtype)
    np.add.at(dense, gradient.indices.numpy(), gradient.values.numpy())
    return dense


def in_mode(function, mode):
    return (
        function
        if mode == "eager"
        else tf.function(function, jit_compile=mode == "xla", autograph=False)
    )


def train(optimizer, variables, steps, mode="eager"):
    """Applies each step's gradients and returns the weights."""
    step = in_mode(lambda grads: optimizer.apply(grads, variables), mode)
    for grads in steps:
        step([tf.constant(g) if isinstance(g, np.ndarray) else g for g in grads])
    return values(variables)


def values(variables):
    return [np.array(v.numpy()) for v in variables]


def slots(optimizer):
    """The optimizer's variables between its learning rate and its count of skipped steps."""
    variables = optimizer.variables
    return variables[2 : [variable.name for variable in variables].index("skipped_steps")]


def assert_close(got, expected, tolerance=1e-5):
    for a, b in zip(got, expected, strict=True):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=False)


def assert_same(got, expected):
    for a, b in zip(got, expected, strict=True):
        np.testing.assert_array_equal(np.asarray(a, np.float64), np.asarray(b, np.float64))


def seeded(model, seed=0):
    rng = np.random.default_rng(seed)
    for variable in model.trainable_weights:
        variable.assign(0.3 * rng.normal(size=variable.shape))
    return model


def small_model(names=(None, None, None), name=None):
    """Its two hidden layers have one shape, so state given to the wrong one goes unnoticed by shape
    checks.
    """
    layers = [keras.layers.Dense(3, "tanh", name=name) for name in names[:2]]
    return seeded(
        keras.Sequential(
            [keras.Input((3,)), *layers, keras.layers.Dense(1, name=names[2])], name=name
        )
    )


def small_data(count=16):
    x = np.random.default_rng(3).normal(size=(count, 3)).astype("float32")
    return x, x[:, :1] - x[:, 1:2] * x[:, 2:]


def fit(model, epochs=1, data=None, **options):
    return model.fit(
        *(data or small_data()),
        **{"batch_size": 4, "shuffle": False, "verbose": 0, **options},
        epochs=epochs,
    )


def compiled(model, optimizer, **options):
    model.compile(optimizer=optimizer, loss="mse", **options)
    return model


@contextlib.contextmanager
def interrupt_at(count, modules):
    """Raises KeyboardInterrupt before the `count`th line that runs in these modules, in
    any thread.
    """
    lines = itertools.count()
    names = {module.__name__ for module in modules}

    def on_line(frame, event, argument):
        if event == "line" and next(lines) == count:
            raise KeyboardInterrupt
        return on_line

    def on_call(frame, event, argument):
        ours = frame.f_globals.get("__name__") in names
        # A signal never reaches another thread. An error in its work can, but not in the lines that
        # start it.
        starts_a_thread = "detached" in frame.f_globals and frame.f_code.co_name == "run"
        return on_line if ours and not starts_a_thread else None

    sys.settrace(on_call)
    threading.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(None)
        threading.settrace(None)


def start_python(*arguments, cwd=None, **environment):
    paths = [str(SUPPORT), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(paths), **environment},
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, expect=0, timeout=1500):
    try:
        output = process.communicate(timeout=timeout)[0]
    finally:
        process.kill()
    assert process.returncode == expect, output[-8000:]
    return output


def slow_except(cases, *kept):
    """A test's cases, of which CI runs those that are `kept`, and `tox -e slow` the others."""
    return [case if case in kept else pytest.param(case, marks=pytest.mark.slow) for case in cases]


def run_python(*arguments, expect=0, **options):
    """The output of a new Python process, whose exit status must be `expect`."""
    return finish(start_python(*arguments, **options), expect)
