"""Neither memory nor the number of traces keeps growing."""

import gc
import os
import weakref
from pathlib import Path

import pytest
from helpers import in_mode, make_gradients, make_variables, slices, train

import tf_optim

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="needs /proc"),
]


def megabytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_ten_thousand_steps(mode, traces):
    optimizer, variables = (
        tf_optim.AdamW(lazy=True, global_clipnorm=1.0, skip_nonfinite=True),
        make_variables(),
    )
    grads = [slices([1, 1], [[1, 2, 3]] * 2), make_gradients(1)[0][1]]
    step = in_mode(lambda: optimizer.apply(grads, variables), mode)
    for i in range(11_000):
        if i == 1000:
            memory, count = megabytes(), traces()
        optimizer.learning_rate = 1 / (100 + i)
        step()
    assert traces() == count
    assert megabytes() - memory < 10  # a leak of 1 kB a step would show


def test_two_hundred_optimizers(traces):
    shapes, alive = {"dense/kernel": (512, 512)}, []
    steps = make_gradients(1, shapes)
    for i in range(240):
        if i == 40:
            memory, count = megabytes(), traces()
        optimizer = tf_optim.Adam(1 / (1 + i))
        train(optimizer, make_variables(shapes), steps, "graph" if i % 2 else "eager")
        alive.append(weakref.ref(optimizer))
    del optimizer
    assert megabytes() - memory < 40  # their state alone is 400 MB
    assert (traces(), sum(reference() is not None for reference in alive)) == (count, 0)


def test_the_names_of_new_optimizers_leave_nothing_behind():
    steps = make_gradients(1)
    for i in range(240):
        if i == 40:
            memory = megabytes()
        train(tf_optim.LossScaleOptimizer(tf_optim.Adam()), make_variables(), steps)
    assert megabytes() - memory < 5  # TensorFlow keeps 30 kB for each new name of a variable
