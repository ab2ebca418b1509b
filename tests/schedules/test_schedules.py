import json

import keras
import pytest
import tensorflow as tf
from helpers import named, train

import tf_optim
from tf_optim.schedules import (
    Cyclic,
    OneCycle,
    RateList,
    WarmUp,
    WarmupStableDecay,
    create_schedule,
)

# From torch 2.13's OneCycleLR(max_lr=1, total_steps=10) and CyclicLR(0.1, 1, step_size_up=2,
# step_size_down=3).
ONE_CYCLE = [
    0.04,
    0.52,
    1.0,
    0.9504846,
    0.8117457,
    0.611262,
    0.388742,
    0.1882583,
    0.04951937,
    4e-06,
]
TRIANGULAR_2 = [0.1, 0.55, 1.0, 0.7, 0.4, 0.1, 0.325, 0.55, 0.4]
EXP_RANGE = [0.1, 0.505, 0.829, 0.5374, 0.29683, 0.1, 0.3391485, 0.5304672, 0.3582803]
CASES = {
    "list": (RateList([0.3, 0.1]), [0.3, 0.1, 0.1]),
    "warm_up": (
        WarmUp(keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5), 2, 0.2),
        [0.2, 0.6, 1, 0.5, 0.25],
    ),
    "warm_up_to_a_number": (WarmUp(0.4, 2), [0, 0.2, 0.4, 0.4]),
    "wsd": (WarmupStableDecay(1.0, 8, 2, 4, 0.2), [0, 0.5, 1, 1, 1, 0.8, 0.6, 0.4, 0.2, 0.2]),
    "wsd_sqrt": (WarmupStableDecay(1.0, 4, 0, 4, decay="sqrt"), [1, 0.5, 1 - 0.5**0.5]),
    "one_cycle": (OneCycle(1.0, 10), ONE_CYCLE),
    "triangular2": (Cyclic(0.1, 1.0, 2, 3, "triangular2"), TRIANGULAR_2),
    "exp_range": (Cyclic(0.1, 1.0, 2, 3, "exp_range", 0.9), EXP_RANGE),
    "constant": (
        create_schedule("constant", 1, warmup_steps=2, warmup_factor=0.5),
        [0.5, 0.75, 1, 1],
    ),
    "cosine_decay": (
        create_schedule(
            "cosine_decay", 1, steps_per_epoch=2, num_epochs=2.5, warmup_epochs=1, min_lr=0.2
        ),
        [0, 0.5, 1, 0.8, 0.4, 0.2, 0.2],
    ),
    "exponential_decay": (
        create_schedule("exponential_decay", 1, decay_steps=2, decay_rate=0.25),
        [1, 0.5, 0.25],
    ),
    "step_decay": (
        create_schedule("step_decay", 1, steps_per_epoch=2, decay_epochs=1, decay_rate=0.5),
        [1, 1, 0.5, 0.5, 0.25],
    ),
    "polynomial_decay": (
        create_schedule("polynomial_decay", 1, total_steps=2, power=2),
        [1, 0.25, 0, 0],
    ),
    "multi_step_decay": (
        create_schedule(
            "multi_step_decay", 1, steps_per_epoch=2, milestones=[1, 2], decay_rate=0.5
        ),
        [1, 1, 0.5, 0.5, 0.25, 0.25],
    ),
    "named_one_cycle": (create_schedule("one_cycle", 1, total_steps=10), ONE_CYCLE),
    "cyclic": (create_schedule("cyclic", 1, decay_steps=4), [0, 0.5, 1, 0.5, 0, 0.5]),
    "warmup_stable_decay": (
        create_schedule("warmup_stable_decay", 1, total_steps=5, warmup_steps=1, decay_steps=2),
        [0, 1, 1, 1, 0.5, 0],
    ),
}


@pytest.mark.parametrize(("schedule", "expected"), CASES.values(), ids=CASES)
def test_rates_also_from_json_and_under_xla(schedule, expected):
    config = json.loads(json.dumps(keras.optimizers.schedules.serialize(schedule)))
    again = tf.function(keras.optimizers.schedules.deserialize(config).__call__, jit_compile=True)
    assert [float(schedule(i)) for i in range(len(expected))] == pytest.approx(expected, abs=1e-6)
    assert [float(again(tf.constant(i, tf.int64))) for i in range(len(expected))] == pytest.approx(
        expected, abs=1e-6
    )


@pytest.mark.parametrize("module", [tf_optim, keras.optimizers])
def test_schedules_count_micro_batches_and_serve_keras_s_optimizers_too(module):
    optimizer = module.SGD(RateList([8, 0.5, 8, 0.25]), gradient_accumulation_steps=2)
    assert train(optimizer, [named("w", 1.0)], [[tf.constant(1.0)]] * 4) == [0.25]


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("cosin", {}, ValueError, "Did you mean 'cosine_decay'"),
        ("cosine_decay", {}, ValueError, "total_steps"),
        ("cosine_decay", {"num_epochs": 3}, ValueError, "steps_per_epoch"),
        ("cosine_decay", {"total_steps": 3, "warmup_steps": 5}, ValueError, "shorter than the run"),
        ("cosine_decay", {"total_steps": 3, "power": 2}, TypeError, "'power'"),
        ("cosine_decay", {"total_steps": 3, "min_lr": 2}, ValueError, "min_lr"),
        ("multi_step_decay", {}, ValueError, "milestones"),
    ],
)
def test_bad_input(name, options, error, message):
    with pytest.raises(error, match=message):
        create_schedule(name, 1, **options)
