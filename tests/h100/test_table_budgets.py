"""What a step on an embedding table may cost on an H100. `tox -e h100` runs this; see `h100`."""

import audit
import h100
import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_optim
from tf_optim._update.history import Size

EXAMPLES = 256
LENGTH = 16
IDS = EXAMPLES * LENGTH
# The rows are prime, so that only an array with an entry for each row has a multiple of them.
TABLES = [(200_003, 8), (200_003, 32), (200_003, 64), (50_021, 256), (2_000_003, 16)]


def fit_step(optimizer, rows=200_003, width=64):
    with audit.as_on_a_gpu():
        table = keras.layers.Embedding(rows, width, embeddings_initializer="ones")
        layers = [table, keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((LENGTH,), dtype="int32"), *layers])
        model.compile(optimizer, "mse")
        ids = np.ones((EXAMPLES, LENGTH), "int32")
        return h100.fit_step(model, ids, np.ones((EXAMPLES, 1), "float32"))


def replica_step(optimizer, rows, width):
    with audit.as_on_a_gpu():
        table = keras.Variable("ones", (rows, width), name="embeddings")
        optimizer.build([table])

    def apply(ids, values):
        optimizer.apply([tf.IndexedSlices(values, ids)], [table])

    return h100.on_a_replica(apply, tf.range(IDS), tf.ones([IDS, width]))


def assert_costs_only_the_batch(step, launches, rows=200_003, width=64, loops=0):
    history = np.prod(Size.of(rows).shape)
    assert step.passes(lambda size: size and (size % rows == 0 or size % history == 0)) == []
    assert step.launches <= launches
    assert step.loops == loops
    assert step.temporary_bytes <= 8 * IDS * 4 * width + 1e6


@pytest.mark.parametrize(("rows", "width"), TABLES)
@pytest.mark.parametrize("step_of", [fit_step, replica_step])
@pytest.mark.parametrize(("mode", "launches"), [("lazy", 55), ("catch_up", 72)])
def test_tables_of_several_shapes(mode, launches, step_of, rows, width):
    step = step_of(tf_optim.AdamW(**{mode: True}), rows, width)
    assert_costs_only_the_batch(step, launches, rows, width)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"catch_up": True, "use_ema": True, "global_clipnorm": 1.0}),
        ("AdamW", {"catch_up": True, "state_dtype": "int8"}),
        ("AdamW", {"catch_up": True, "state_dtype": "bfloat16"}),
        ("AdamW", {"catch_up": True, "skip_nonfinite": True}),
        ("AdamW", {"lazy": True, "state_dtype": "int8", "clipnorm": 1.0}),
        ("RowWiseAdam", {"catch_up": True}),
        ("RMSprop", {"catch_up": True}),
        ("SGD", {"catch_up": True, "momentum": 0.9}),
        ("SGD", {}),
        ("Adagrad", {}),
        ("RowWiseAdagrad", {}),
    ],
    ids=str,
)
def test_other_algorithms_and_options(name, options):
    assert_costs_only_the_batch(fit_step(getattr(tf_optim, name)(**options)), 66)


@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_the_paths_for_determinism_add_one_loop_over_the_batch(state_dtype):
    with audit.as_with_determinism():
        step = replica_step(tf_optim.AdamW(catch_up=True, state_dtype=state_dtype), 200_003, 64)
    assert_costs_only_the_batch(step, 95, loops=1)


@pytest.mark.parametrize("mode", ["lazy", "catch_up"])
def test_accumulation_copies_nothing_of_a_table_s_size(mode):
    # Its loops take a turn only in the last batch, and pass over all rows only if a list overflows.
    step = fit_step(tf_optim.AdamW(gradient_accumulation_steps=2, **{mode: True}))
    assert step.largest_copy <= 4 * IDS
    assert step.temporary_bytes <= 20 * IDS * 4 * 64


def test_the_default_mode_has_no_loop_and_half_of_keras_s_temporaries():
    step = fit_step(tf_optim.AdamW())
    assert step.loops == 0
    assert step.launches <= 22
    assert step.temporary_bytes <= 0.51 * fit_step(keras.optimizers.AdamW()).temporary_bytes


@pytest.mark.parametrize("tables", [8, 26])
def test_several_tables_need_no_more_launches_than_with_keras(tables):
    def launches(optimizer):
        with audit.as_on_a_gpu():
            ids = keras.Input((tables,), dtype="int32")
            rows = [
                keras.layers.Embedding(20_000 + 1000 * i, 16)(column)
                for i, column in enumerate(keras.ops.unstack(ids, axis=1))
            ]
            model = keras.Model(ids, keras.layers.Dense(1)(keras.layers.Concatenate()(rows)))
            model.compile(optimizer, "mse")
            x = np.ones((IDS, tables), "int32")
            return h100.fit_step(model, x, np.ones((IDS, 1), "float32")).launches

    assert launches(tf_optim.AdamW()) <= launches(keras.optimizers.AdamW())
