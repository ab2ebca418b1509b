"""Tables of one width share their arithmetic, whatever their sizes, settings and numbers of ids."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_close, densified, make_variables, slices, slots, train, values

import tf_optim

pytestmark = pytest.mark.core

# The last two have histories of their own size, and only the first is small enough for a pack.
ROWS = (7, 33_000, 90_001, 140_000)
SHAPES = {f"table_{i}/embeddings": (rows, 4) for i, rows in enumerate(ROWS)}
RATES = (0.1, 0.1, 0.03, 0.1)  # so the tables form three runs
GROUPS = [{"params": "table_2", "lr": 0.03}]


def batches(count):
    """Ids of both types, with repeats. A table may get none, or more than a chunk holds."""
    rng = np.random.default_rng(0)
    steps = []
    for step in range(count):
        sizes = np.roll([5, 0, 5000, 40], step)
        ids = [
            rng.integers(min(rows, 9000), size=size) for rows, size in zip(ROWS, sizes, strict=True)
        ]
        types = ("int32", "int64") * 2
        steps.append(
            [
                slices(x, rng.normal(size=(len(x), 4)), index_dtype=t)
                for x, t in zip(ids, types, strict=True)
            ]
        )
    return steps


def adam(w, gradients, rate, lazy, clipnorm):
    w = w.astype("float64")
    m, v = np.zeros_like(w), np.zeros_like(w)
    for t, gradient in enumerate(gradients, 1):
        g = densified(gradient, w.shape).astype("float64")
        g *= min(1, (clipnorm or np.inf) / max(np.linalg.norm(g), 1e-30))
        rows = np.unique(gradient.indices) if lazy else slice(None)
        m[rows] = 0.9 * m[rows] + 0.1 * g[rows]
        v[rows] = 0.999 * v[rows] + 0.001 * g[rows] ** 2
        w[rows] -= rate * np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m[rows] / (np.sqrt(v[rows]) + 1e-7)
    return w


@pytest.mark.grid
@pytest.mark.parametrize("clipnorm", [None, 2.0])
@pytest.mark.parametrize("mode", ["exact", "lazy", "catch_up"])
def test_each_table_follows_adam_s_formula(mode, clipnorm):
    options = {} if mode == "exact" else {mode: True}
    optimizer = tf_optim.Adam(0.1, groups=GROUPS, clipnorm=clipnorm, **options)
    variables, steps = make_variables(SHAPES), batches(6)
    expected = [
        adam(w, gradients, rate, mode == "lazy", clipnorm)
        for w, gradients, rate in zip(
            values(variables), zip(*steps, strict=True), RATES, strict=True
        )
    ]
    train(optimizer, variables, steps)
    optimizer.finalize_variable_values(variables)
    assert_close(values(variables), expected)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Nadam", {"lazy": True}),  # it has a number for each table
        ("RowWiseAdam", {"catch_up": True}),
        ("SGD", {"catch_up": True, "momentum": 0.9, "weight_decay": 0.1}),
        ("Adagrad", {"gradient_accumulation_steps": 2}),
        ("Adam", {"lookahead_steps": 2, "use_ema": True}),
    ],
)
def test_tables_together_give_what_each_gives_alone_without_xla(name, options):
    steps = batches(4)
    optimizer, together = getattr(tf_optim, name)(0.1, **options), make_variables(SHAPES)
    train(optimizer, together, steps)
    alone, state = make_variables(SHAPES), []
    for index, table in enumerate(alone):
        single = getattr(tf_optim, name)(0.1, jit_compile=False, **options)
        train(single, [table], [[step[index]] for step in steps])
        state += values(slots(single))
    assert_close(values(together) + values(slots(optimizer)), values(alone) + state)


def test_the_error_names_the_table_and_the_row_that_is_out_of_range():
    variables, (step,) = make_variables(SHAPES), batches(1)
    step[2] = slices([3, 90_001], np.ones((2, 4)))
    with pytest.raises(
        tf.errors.InvalidArgumentError, match=r"(?s)table_2/embeddings.*\[0, 90001\).*90001"
    ):
        tf_optim.Adam().apply(step, variables)


@pytest.mark.parametrize("name", ["SGD", "Adam"])
def test_more_ids_than_rows_give_keras_s_result_for_the_dense_gradient(name):
    shape = {"table/embeddings": (1100, 128)}
    rng = np.random.default_rng(0)
    steps = [
        [slices(rng.integers(1000, size=count), rng.normal(size=(count, 128)))]
        for count in (9000, 9000, 10)
    ]
    dense = [[densified(g, (1100, 128))] for (g,) in steps]
    optimizer, variables = getattr(tf_optim, name)(0.01), make_variables(shape)
    got = train(optimizer, variables, steps)
    assert_close(got, train(getattr(keras.optimizers, name)(0.01), make_variables(shape), dense))
    graph = (
        tf.function(lambda g: optimizer.apply(g, variables)).get_concrete_function(steps[-1]).graph
    )
    assert "Unique" not in {operation.type for operation in graph.get_operations()}


@pytest.mark.grid
@pytest.mark.cpu  # it compares addresses on the host
@pytest.mark.parametrize("options", [{"lazy": True}, {"catch_up": True}, {}], ids=str)
def test_neither_a_step_nor_the_next_lookup_copies_the_table(options):
    layer = keras.layers.Embedding(50_000, 16)
    model = keras.Sequential([keras.Input((64,), dtype="int32"), layer, keras.layers.Dense(1)])
    model.compile(optimizer=tf_optim.Adam(**options), loss="mse")
    ids = np.random.default_rng(0).integers(50_000, size=(128, 64))

    def address():
        """Two reads that are alive at once have one address only if reading copies nothing."""
        reads = [np.asarray(memoryview(layer.embeddings.value.read_value())) for _ in range(2)]
        assert reads[0].ctypes.data == reads[1].ctypes.data
        return reads[0].ctypes.data

    addresses = set()
    for _ in range(12):
        model.train_on_batch(ids, np.ones((128, 64, 1)))
        addresses.add(address())
    assert len(addresses) == 1
