"""A MirroredStrategy of $REPLICAS devices (GPUs if there are enough, else logical CPUs), and steps
under it.

The devices must be set up before any operation runs.
"""

import os

import numpy as np
import tensorflow as tf
from helpers import (
    SHAPES,
    assert_close,
    assert_same,
    make_gradients,
    make_variables,
    slices,
    train,
    values,
)

COUNT = int(os.environ["REPLICAS"])
KIND = "GPU" if len(tf.config.list_physical_devices("GPU")) >= COUNT else "CPU"
if KIND == "CPU":
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * COUNT
    )
strategy = tf.distribute.MirroredStrategy([f"{KIND}:{i}" for i in range(COUNT)])


def run_shares(optimizer, variables, steps, graph=True):
    """Each step is a list with every replica's gradients."""

    def step(shares):
        spread = strategy.experimental_distribute_values_from_function(
            lambda c: shares[c.replica_id_in_sync_group]
        )
        strategy.run(lambda grads: optimizer.apply(grads, variables), (spread,))

    step = tf.function(step, autograph=False) if graph else step
    for shares in steps:
        step(
            [
                [
                    g if isinstance(g, tf.IndexedSlices) else tf.constant(g, tf.float32)
                    for g in grads
                ]
                for grads in shares
            ]
        )
    return values(variables)


def assert_copies_identical(variables):
    for variable in variables:
        stored = getattr(variable.value, "buffer", variable.value)  # of a packed slot
        copies = values(strategy.experimental_local_results(stored))
        assert len(copies) == COUNT
        assert_same(copies, copies[:1] * COUNT)


def dense_steps(count, shapes=SHAPES):
    """Four parts of each step's gradient, dealt out to the replicas; and their sums."""
    parts = [make_gradients(count, shapes, seed) for seed in range(4)]

    def total(some):
        return [[sum(each) for each in zip(*step, strict=True)] for step in zip(*some, strict=True)]

    return list(zip(*(total(parts[i::COUNT]) for i in range(COUNT)), strict=True)), total(parts)


def sparse_steps(count, width=3):
    rng, shares, totals = np.random.default_rng(0), [], []
    for _ in range(count):
        ids, rows = rng.integers(5, size=(COUNT, 2)), rng.normal(size=(COUNT, 2, width))
        shares.append([[slices(*share)] for share in zip(ids, rows, strict=True)])
        totals.append([slices(ids.ravel(), rows.reshape(-1, width))])
    return shares, totals


def check_against_one_device(new, shapes, steps, constraint=None, graph=True):
    results = []
    for place, run, grads in (
        (strategy.scope(), lambda *a: run_shares(*a, graph), steps[0]),
        (tf.name_scope("one"), train, steps[1]),
    ):
        with place:
            optimizer, variables = new(), make_variables(shapes)
        variables[0].constraint = constraint
        weights = run(optimizer, variables, grads)
        optimizer.finalize_variable_values(variables)
        results.append([*weights, *values(variables)])
        if run is not train:
            assert_copies_identical(variables)
    assert_close(*results)
