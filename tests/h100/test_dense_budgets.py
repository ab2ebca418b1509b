"""What a dense step may cost on an H100. `tox -e h100` runs this; see `h100`."""

import functools
import math
from typing import NamedTuple

import audit
import h100
import keras
import pytest
import tensorflow as tf
from helpers import named

import tf_optim

WIDTH = 256
BLOCK = [
    *[(WIDTH, WIDTH), (WIDTH,)] * 4,
    *[(WIDTH, 4 * WIDTH), (4 * WIDTH,), (4 * WIDTH, WIDTH), (WIDTH,)],
    *[(WIDTH,)] * 4,
]
SMALL_MODEL = ((1024, WIDTH), *BLOCK)  # 17 tensors
MODEL = ((4096, WIDTH), *BLOCK * 4)  # 65 tensors, 4.2 M weights
CLIPPED_AND_AVERAGED = {"global_clipnorm": 1.0, "use_ema": True}


def largest_bytes(shapes):
    return 4 * max(map(math.prod, shapes))


@functools.cache
def step_of(create, shapes=SMALL_MODEL, where=h100.on_one_gpu, **options):
    with audit.as_on_a_gpu():
        variables = [named(f"layer_{i}/kernel", tf.ones(x).numpy()) for i, x in enumerate(shapes)]
        optimizer = create(**options)
        optimizer.build(variables)

    def apply(*gradients):
        optimizer.apply(list(gradients), variables)

    return where(apply, *map(tf.ones, shapes))


class Budget(NamedTuple):
    """For SMALL_MODEL."""

    launches: int
    on_a_replica: int
    largest_copy: int  # in values
    temporaries: float  # as a multiple of the largest tensor


ELEMENTWISE = Budget(15, 66, 1, 0.1)
BUDGETS = {
    "Adafactor": Budget(80, 92, 256, 3.1),
    "Adan": Budget(18, 55, 1024 * WIDTH, 3.1),  # it copies the previous gradient
    # XLA copies some moments, to compute the direction twice.
    "Lamb": Budget(36, 68, WIDTH**2, 1.6),
    "Lars": Budget(38, 60, 1, 0.1),
    "Muon": Budget(200, 245, WIDTH**2, 38),  # 32 of them are cuBLAS's workspace
    "Prodigy": Budget(66, 138, 1024 * WIDTH, 2.1),
    "ScheduleFreeAdamW": Budget(16, 58, 26 * 128, 0.1),  # one slot of a pack
}


@pytest.mark.parametrize("name", sorted(set(tf_optim.list_optimizers()) - {"Soap"}))
def test_every_algorithm(name):
    launches, on_a_replica, largest_copy, temporaries = BUDGETS.get(name, ELEMENTWISE)
    step = step_of(getattr(tf_optim, name))
    replica = step_of(getattr(tf_optim, name), where=h100.on_a_replica)
    assert step.launches <= launches
    assert replica.launches <= on_a_replica
    for found in (step, replica):
        assert found.loops == 0
        assert found.largest_copy <= largest_copy
        assert found.temporary_bytes <= temporaries * largest_bytes(SMALL_MODEL)


def test_soap_between_its_decompositions():
    # `compile` does not let XLA compile the whole step.
    programs = step_of(tf_optim.Soap, where=h100.on_a_replica).programs
    step = h100.Step(programs)
    assert step.launches <= 200
    assert step.loops == 0


@pytest.mark.parametrize("options", [{}, CLIPPED_AND_AVERAGED], ids=["plain", "clipped, averaged"])
@pytest.mark.parametrize(
    "name", [name for name in tf_optim.list_optimizers() if hasattr(keras.optimizers, name)]
)
def test_no_more_launches_than_keras(name, options):
    if name == "ScheduleFreeAdamW" and options:  # it averages by itself
        options = {"global_clipnorm": 1.0}
    ours = step_of(getattr(tf_optim, name), **options)
    assert ours.launches <= step_of(getattr(keras.optimizers, name), **options).launches


@pytest.mark.parametrize(
    ("options", "launches", "on_a_replica"),
    [
        ({}, 12, 60),
        ({"use_ema": True}, 18, 112),
        ({"global_clipnorm": 1.0}, 21, 82),
        ({"clipnorm": 1.0, "swa_start": 2}, 26, 142),
        ({"lookahead_steps": 5}, 18, 115),
        ({"state_dtype": "bfloat16"}, 13, 60),
    ],
    ids=str,
)
def test_options_cost_a_few_launches_for_65_tensors(options, launches, on_a_replica):
    step = step_of(tf_optim.AdamW, MODEL, **options)
    replica = step_of(tf_optim.AdamW, MODEL, h100.on_a_replica, **options)
    assert step.launches <= launches
    assert replica.launches <= on_a_replica
    for found in (step, replica):
        assert found.loops == 0
        assert found.largest_copy < WIDTH**2
        assert found.temporary_bytes <= 0.1 * largest_bytes(MODEL)


def test_int8_state_keeps_its_saving():
    step = step_of(tf_optim.AdamW, MODEL, state_dtype="int8")
    assert step.launches <= 1.5 * step_of(keras.optimizers.AdamW, MODEL).launches
    replica = step_of(tf_optim.AdamW, MODEL, h100.on_a_replica, state_dtype="int8")
    for found in (step, replica):
        assert found.loops == 1  # over the quarters of the largest tensor
        assert found.largest_copy < WIDTH**2
        assert found.temporary_bytes <= largest_bytes(MODEL)
