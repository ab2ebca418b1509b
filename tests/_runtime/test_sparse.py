"""Sparse gradients: repeats, bad rows, and staying sparse through every other feature."""

import os
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    MODES,
    TABLE,
    assert_close,
    assert_same,
    compiled,
    densified,
    fit,
    in_mode,
    make_variables,
    named,
    slices,
    slots,
    sparse_gradients,
    train,
    values,
)
from hypothesis import given
from hypothesis import strategies as st
from problems import embedding_model, id_data

import tf_optim

FEATURES = [
    {"loss_scale_factor": 8.0, "clipvalue": 0.1},
    {"clipnorm": 0.5, "weight_decay": 0.1, "weight_decay_mode": "l2"},
    {"global_clipnorm": 0.5, "weight_decay": 0.1, "skip_nonfinite": True},
    {"gradient_accumulation_steps": 2, "global_clipnorm": 0.5, "weight_decay": 0.1},
    {"state_dtype": "bfloat16"},
    {"jit_compile": False},
]
TOUCH_ALL_ROWS = [
    {"use_ema": True},
    {"lookahead_steps": 2},
    {"grad_centralization": True},
    {"cautious": True},
]


def ones(rows=3):
    return named("table/embeddings", np.ones((rows, 1)))


@pytest.mark.grid
@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_repeated_rows_are_summed_before_the_rule_and_the_clip(mode, lazy):
    twice, hundred = [[slices([0, 0], [[1], [1]])]], [[slices([0] * 100, np.ones((100, 1)))]]
    for steps in (twice, hundred):
        assert_close(
            train(tf_optim.Adam(0.1, lazy=lazy), [ones()], steps, mode), [[[0.9], [1], [1]]]
        )
    assert_close(
        train(tf_optim.SGD(1, clipnorm=1, lazy=lazy), [ones()], twice, mode), [[[0], [1], [1]]]
    )


def test_ftrl_keeps_rows_that_are_never_listed():
    assert_same([train(tf_optim.Ftrl(0.1), [ones()], [[slices([0], [[1]])]])[0][1:]], [[[1], [1]]])


def test_row_wise_adagrad_matches_numpy():
    (table,), optimizer = make_variables(TABLE), tf_optim.RowWiseAdagrad(0.1, 0.2, 0.01)
    w, a = table.numpy().astype(float), np.full(6, 0.2)
    for (g,) in (steps := sparse_gradients(5)):
        a += (densified(g) ** 2).mean(1)
        w -= 0.1 * densified(g) / np.sqrt(a + 0.01)[:, None]
    assert_close([*train(optimizer, [table], steps), slots(optimizer)[-1]], [w, a])


@pytest.mark.full
@pytest.mark.parametrize("mode", ["eager", "xla"])
@pytest.mark.parametrize("options", FEATURES + TOUCH_ALL_ROWS, ids="-".join)
@pytest.mark.filterwarnings("ignore:.*touches all its rows")
def test_features_give_the_dense_result_exactly_or_lazily(options, mode):
    steps = [[tf.IndexedSlices(g.values, tf.constant([3, 1, 3]))] for (g,) in sparse_gradients(6)]
    start = values(make_variables(TABLE))[0]
    (dense,) = train(
        tf_optim.Adam(0.1, **options), make_variables(TABLE), [[densified(g)] for (g,) in steps]
    )
    (exact,) = train(tf_optim.Adam(0.1, **options), make_variables(TABLE), steps, mode)
    (lazy,) = train(tf_optim.LazyAdam(0.1, **options), make_variables(TABLE), steps, mode)
    assert_close([exact], [dense])
    assert_same([lazy[[0, 2, 4, 5]]], [start[[0, 2, 4, 5]]])
    if "cautious" not in options:
        # Its scale counts the agreeing weights of all rows, and those differ here.
        assert_close([lazy[[1, 3]]], [dense[[1, 3]]])


@pytest.mark.full
@given(
    st.lists(st.lists(st.integers(0, 5), max_size=5), min_size=1, max_size=4),
    st.floats(0, 0.95),
    st.booleans(),
)
def test_lazy_momentum_matches_numpy_for_any_rows(batches, mu, lazy):
    (table,), rng = make_variables(TABLE), np.random.default_rng(0)
    optimizer, w, m = (
        tf_optim.Momentum(0.1, mu, weight_decay=0.2, lazy=lazy),
        table.numpy().astype(float),
        np.zeros((6, 3)),
    )
    for ids in batches:
        gradient, moving = (
            slices(ids, rng.normal(size=(len(ids), 3))),
            sorted(set(ids)) if lazy else slice(None),
        )
        optimizer.apply([gradient], [table])
        m[moving] = mu * m[moving] + densified(gradient)[moving]
        w[moving] = w[moving] * (1 - 0.02) - 0.1 * m[moving]
    assert_close([table], [w])


@pytest.mark.full
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("first", [[0, 7], list(range(70))], ids=["few", "more_than_the_room"])
def test_a_row_counts_as_listed_if_any_micro_batch_listed_it(first, mode):
    steps = [
        [slices(first, np.zeros((len(first), 1)))],
        [slices([80], [[2]])],
        [slices([81], [[2]])],
        [slices([81], [[2]])],
    ]
    optimizer = tf_optim.SGD(0.5, weight_decay=1, lazy=True, gradient_accumulation_steps=2)
    expected = np.ones((90, 1))
    expected[first], expected[80], expected[81] = 0.5, 0, -0.5
    assert_same(train(optimizer, [ones(90)], steps, mode), [expected])


@pytest.mark.grid
@pytest.mark.parametrize("row", [3, -1, 2**32])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("lazy", [False, True])
def test_a_row_out_of_range_fails_before_any_write_or_is_ignored_under_xla(lazy, mode, row):
    variables, optimizer = [named("bias", [1.0]), ones()], tf_optim.Adam(0.1, lazy=lazy)
    steps = [[np.float32([1]), slices([1, row], [[1], [1]])]]
    if mode == "xla":
        assert_close(train(optimizer, variables, steps, mode), [[0.9], [[1], [0.9], [1]]])
        return
    with pytest.raises(
        tf.errors.InvalidArgumentError, match="table/embeddings lists a row out of range"
    ):
        train(optimizer, variables, steps, mode)
    assert_same([*variables, optimizer.iterations], [[1], np.ones((3, 1)), 0])


@pytest.mark.grid
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("lazy", [False, True])
def test_nan_stays_in_its_row_and_no_rows_change_nothing(lazy, mode):
    steps = [[slices([], np.zeros((0, 1)))], [slices([0, 2, 0], [[np.nan], [1], [1]])]]
    assert_same(
        train(tf_optim.SGD(0.5, 0.5, lazy=lazy), [ones()], steps, mode), [[[np.nan], [1], [0.5]]]
    )


@pytest.mark.parametrize(
    ("gradient", "error"),
    [
        (lambda: slices([0, 1], [[1]]), ValueError),
        (lambda: slices([0], [[1, 1]]), ValueError),
        (lambda: slices([0.0], [[1]], index_dtype="float32"), TypeError),
        (
            lambda: tf.IndexedSlices(tf.ones((1, 1)), tf.constant([0]), tf.constant([4, 1])),
            ValueError,
        ),
    ],
)
def test_malformed_slices_name_their_variable(gradient, error):
    with pytest.raises(error, match="table/embeddings"):
        tf_optim.Adam().apply([gradient()], [ones()])


def test_slices_of_a_size_that_only_xla_s_runtime_knows():
    table, optimizer = ones(5), tf_optim.LazyAdam(0.1)

    def step(ids):
        kept = tf.boolean_mask(ids, ids < 4)
        optimizer.apply([tf.IndexedSlices(tf.ones_like(kept, tf.float32)[:, None], kept)], [table])

    in_mode(step, "xla")(tf.constant([4, 1, 1, 3, 4]))
    assert_close([table], [[[1], [0.9], [1], [0.9], [1]]])


def table_sized_results(optimizer, rows=1009):
    """The types of the operations that compute a table-sized tensor in a step, outside the writes
    of rows.
    """
    table = named("table/embeddings", np.ones((rows, 3)))
    graph = tf.function(lambda g: optimizer.apply([g], [table])).get_concrete_function(
        slices([1], np.ones((1, 3)))
    )
    graph = graph.graph.as_graph_def(add_shapes=True)
    nodes = [
        *graph.node,
        *(node for function in graph.library.function for node in function.node_def),
    ]
    shapes = (
        (node.op, shape) for node in nodes for shape in node.attr["_output_shapes"].list.shape
    )
    writes = {"ReadVariableOp", "TensorScatterUpdate"}
    if os.environ.get("TF_DETERMINISTIC_OPS"):  # see `sparse.put`
        writes = {*writes, "Bitcast", "TensorScatterMin", "TensorScatterMax"}
    return {op for op, shape in shapes if [d.size for d in shape.dim] == [rows, 3]} - writes


@pytest.mark.parametrize(
    "make",
    [
        lambda: tf_optim.AdamW(
            lazy=True, global_clipnorm=1.0, loss_scale_factor=2.0, skip_nonfinite=True
        ),
        lambda: tf_optim.LossScaleOptimizer(tf_optim.RowWiseAdagrad(clipnorm=1.0)),
        lambda: tf_optim.Adam(groups=[{"params": "table", "lazy": True}], clipvalue=1.0),
        tf_optim.SGD,
        tf_optim.Adagrad,
    ],
)
def test_the_row_path_computes_nothing_of_the_table_s_size(make):
    assert table_sized_results(make()) == set()
    # Under determinism, a dense gradient is written into zeros instead of being summed.
    makes_dense = "Fill" if os.environ.get("TF_DETERMINISTIC_OPS") else "UnsortedSegmentSum"
    assert makes_dense in table_sized_results(tf_optim.Adam())


@pytest.mark.full
@pytest.mark.parametrize(
    "options",
    [{"jit_compile": True}, {"steps_per_execution": 3}, {"run_eagerly": True}],
    ids="-".join,
)
@pytest.mark.parametrize("accumulation", [None, 2])
def test_fit_gives_one_answer_however_it_runs(accumulation, options):
    def run(**options):
        optimizer = tf_optim.AdamW(
            0.05, 0.1, lazy=True, global_clipnorm=1.0, gradient_accumulation_steps=accumulation
        )
        model = compiled(embedding_model(), optimizer, **options)
        fit(model, 2, id_data())
        return model.get_weights()

    got = run(**options)
    assert_close(got, run())
    assert_same([got[0][10:]], [embedding_model().get_weights()[0][10:]])


def test_fit_with_an_embedding_matches_keras_on_dense_gradients():
    class Dense(keras.optimizers.Adam):
        def apply(self, grads, variables):
            super().apply([tf.convert_to_tensor(g) for g in grads], variables)

    models = [
        compiled(embedding_model(), kind(0.05, loss_scale_factor=4.0))
        for kind in (tf_optim.Adam, Dense)
    ]
    for model in models:
        fit(model, 3, id_data())
    assert_close(*(model.get_weights() for model in models))


@pytest.mark.parametrize(
    ("layer", "options", "cause"),
    [
        ({"embeddings_regularizer": "l2"}, {}, "gradient is dense"),
        ({"embeddings_constraint": "non_neg"}, {}, "constraint"),
        ({}, {"use_ema": True}, "weight average"),
        ({}, {}, None),
    ],
)
def test_what_defeats_lazy_warns_once(layer, options, cause):
    model = compiled(embedding_model(**layer), tf_optim.LazyAdam(**options), run_eagerly=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(model, 1, id_data())
    messages = [str(w.message) for w in caught if "touches all" in str(w.message)]
    assert [cause in message for message in messages] == [True] * bool(cause)


@pytest.mark.parametrize("route", ["variables", "checkpoint", "set_weights"])
def test_restored_state_replaces_the_rows_of_a_pending_accumulation(route, tmp_path):
    source, target = (
        tf_optim.SGD(1.0, gradient_accumulation_steps=2, name="own") for _ in range(2)
    )
    train(source, [ones()], [[slices([0], [[2]])]])
    train(target, table := [ones()], [[slices([1], [[4]])]])
    if route == "variables":
        for new, old in zip(target.variables, source.variables, strict=True):
            new.assign(old)
    elif route == "checkpoint":
        path = tf.train.Checkpoint(state=source.variables).write(str(tmp_path / "c"))
        tf.train.Checkpoint(state=target.variables).read(path)
    else:
        target.set_weights(source.get_weights())
    assert_same(train(target, table, [[slices([2], [[6]])]] * 3), [[[0], [1], [-8]]])


@pytest.mark.grid
@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
@pytest.mark.parametrize("distinct", [1, 256, 257, 700, 2048])
def test_a_lazy_step_reaches_every_row_of_a_large_batch(distinct, mode):
    rng = np.random.default_rng(distinct)
    ids, rows = np.resize(rng.permutation(3000)[:distinct], 2048), rng.normal(size=(2048, 3))
    g = densified(slices(ids, rows, "float64"), (3000, 3))
    table, optimizer = (
        tf.Variable(tf.zeros((3000, 3), tf.float64)),
        tf_optim.SGD(0.5, 0.9, lazy=True),
    )
    got = train(optimizer, [table], [[slices(ids, rows, "float64")]] * 2, mode)
    assert_close(got, [-0.5 * (1 + 1.9) * g], 1e-10)


def test_a_lazy_rule_knows_its_number_of_rows_where_the_batch_does():
    def update(w, g, s, h):
        return w - h.lr * tf.reshape(g, (g.shape[0], -1)) + tf.zeros(g.shape), {}

    class Own(tf_optim.Optimizer):
        rule = tf_optim.rule.Rule(update, tf_optim.rule.keeps())

    got = train(
        Own(1.0, lazy=True),
        [tf.Variable(tf.zeros((2, 3)))],
        [[slices([1] * 600, np.ones((600, 3)))]],
    )
    assert_close(got, [[[0] * 3, [-600] * 3]])
