"""A process that meets ever new shapes compiles only so much, and a slow first step says so."""

import logging
import sys
import threading
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_close, in_mode, make_gradients, make_variables, slices, train, values

import tf_optim
from tf_optim._runtime import budget

pytestmark = pytest.mark.cpu
counts_programs = pytest.mark.skipif(
    sys.platform != "linux",
    reason="it reads a CPU's code in /proc",
)


def compiled_code():
    """Linux's count of the executable memory maps that belong to no file.

    Each of XLA's programs adds some.
    """
    maps = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    return sum(
        fields[1] == "r-xp" and (len(fields) == 5 or "memfd" in fields[5]) for fields in maps
    )


def one_step(optimizer, shapes):
    return train(optimizer, make_variables(shapes), make_gradients(1, shapes))


@pytest.mark.grid
@counts_programs
@pytest.mark.parametrize("name", ["AdamW", "Lamb", "Adafactor", "Muon", "RowWiseAdagrad"])
def test_small_tensors_of_new_shapes_compile_nothing(name):
    def trial(width):
        optimizer = getattr(tf_optim, name)(
            global_clipnorm=1.0, gradient_accumulation_steps=2, use_ema=True
        )
        shapes = {"a/kernel": (9, width), "a/bias": (width,)}
        variables = make_variables(shapes)
        train(optimizer, variables, make_gradients(2, shapes))
        optimizer.finalize_variable_values(variables)

    trial(10)
    before = compiled_code()
    for width in range(11, 15):
        trial(width)
    assert compiled_code() <= before


@counts_programs
@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_packs_of_about_one_size_share_a_program(state_dtype):
    one_step(tf_optim.Adamax(state_dtype=state_dtype), {"a/kernel": (200, 200)})
    before = compiled_code()
    for width in range(201, 205):
        one_step(
            tf_optim.Adamax(state_dtype=state_dtype),
            {"a/kernel": (width, width), "a/bias": (width,)},
        )
    assert compiled_code() == before


@pytest.mark.full
@counts_programs
@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize("options", [{"lazy": True}, {"catch_up": True}, {}], ids=str)
def test_other_numbers_of_ids_and_finalizing_compile_nothing(options, mode):
    def steps(optimizer, tables, counts):
        step = in_mode(lambda gradients: optimizer.apply(gradients, tables), mode)
        for count in counts:
            step([slices(np.arange(count), np.ones((count, 24)))] * len(tables))

    optimizer = tf_optim.Adam(global_clipnorm=1.0, **options)
    tables = make_variables({f"table_{rows}/embeddings": (rows, 24) for rows in (90_001, 400_001)})
    steps(optimizer, tables, [300])
    before = compiled_code()
    steps(optimizer, tables, [1, 5000])
    optimizer.finalize_variable_values(tables)
    if options:  # and neither do other tables of that width
        others = make_variables(
            {f"table_{rows}/embeddings": (rows, 24) for rows in (11, 8000, 90_000)}
        )
        steps(tf_optim.Adam(global_clipnorm=1.0, **options), others, [10])
    assert compiled_code() == before


@counts_programs
def test_a_short_batch_compiles_nothing_after_one_with_more_ids_than_rows():
    optimizer, tables = tf_optim.SGD(1.0), [tf.Variable(tf.zeros((1500, 100)))]
    step = tf.function(
        lambda ids: optimizer.apply(
            [tf.IndexedSlices(tf.ones_like(tf.gather(tables[0], ids)), ids)], tables
        )
    )
    step(tf.zeros([11_000], tf.int32))
    before = compiled_code()
    any_count = step.get_concrete_function(tf.TensorSpec([None], tf.int32))
    any_count(tf.fill([7], 1))
    assert compiled_code() == before
    any_count(tf.fill([12_000], 2))
    assert tables[0].numpy()[:4, 0].tolist() == [-11_000, -7, -12_000, 0]


@counts_programs
def test_large_tensors_are_compiled_up_to_a_limit_and_stay_right_after_it(monkeypatch):
    monkeypatch.setattr(budget, "MOST_SHAPES", 2)
    monkeypatch.setattr(budget, "_shapes", defaultdict(set))
    levels = [compiled_code()]
    for rows in (1031, 1033, 1039, 1049, 1031):
        shapes = {"a/kernel": (rows, 131)}
        (w,), ((g,),) = values(make_variables(shapes)), make_gradients(1, shapes)
        assert_close(one_step(tf_optim.Lion(0.1), shapes), [w - 0.1 * np.sign(g)])
        levels.append(compiled_code())
    assert (np.diff(levels) > 0).tolist() == [True, True, False, False, False]


@counts_programs
def test_one_model_with_more_shapes_than_the_limit_gets_a_program_for_each(monkeypatch):
    monkeypatch.setattr(budget, "MOST_SHAPES", 2)
    monkeypatch.setattr(budget, "_shapes", defaultdict(set))
    for first in (1051, 1061):
        one_step(tf_optim.Lion(), {f"layer_{i}/kernel": (first + i, 67) for i in range(3)})
        assert budget.programs() == 3


@pytest.mark.parametrize("runs", [False, True])
def test_a_first_step_says_what_it_is_doing_if_it_is_not_done_in_time(runs, monkeypatch, caplog):
    timers = []
    monkeypatch.setattr(threading.Timer, "start", lambda timer: timers.append(timer))
    optimizer, variables = tf_optim.Adam(), make_variables()
    step = tf.function(lambda: optimizer.apply([tf.ones(v.shape) for v in variables], variables))
    concrete = step.get_concrete_function()
    if runs:
        concrete()
    (timer,) = timers
    caplog.clear()
    with caplog.at_level(logging.WARNING, "tf_optim"):
        timer.function()
    assert (
        "still preparing the first step" in caplog.text and "2 variables" in caplog.text
    ) != runs
