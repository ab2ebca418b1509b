"""Given the same gradients, `catch_up` ends where a float64 NumPy statement of the dense
rule does.
"""

import os

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import slow_except
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import tf_optim

ROWS, WIDTH, IDS, STEPS = 600, 4, 6, 2500
HISTORY = 17**2  # the steps that a table of this size remembers
CASES = int(os.environ.get("CATCH_UP_CASES", 2))


def adam(w, g, s, lr, t, beta_1=0.9, beta_2=0.999, epsilon=1e-7, row_wise=False, **flags):
    m = s["m"] = beta_1 * s.get("m", 0) + (1 - beta_1) * g
    v = s["v"] = beta_2 * s.get("v", 0) + (1 - beta_2) * (
        (g**2).mean(1, keepdims=True) if row_wise else g**2
    )
    if flags.get("amsgrad"):
        v = s["top"] = np.maximum(s.get("top", 0), v)
    if flags.get("nesterov"):
        m = beta_1 * m + (1 - beta_1) * g
    if flags.get("epsilon_after_correction"):
        return w - lr * m / (1 - beta_1**t) / (np.sqrt(v / (1 - beta_2**t)) + epsilon)
    return w - lr * np.sqrt(1 - beta_2**t) / (1 - beta_1**t) * m / (np.sqrt(v) + epsilon)


def sgd(w, g, s, lr, t, momentum=0.0, nesterov=False):
    s["u"] = momentum * s.get("u", 0) - lr * g
    return w + (momentum * s["u"] - lr * g if nesterov else s["u"])


def torch_sgd(w, g, s, lr, t, momentum, nesterov=False, dampening=0.0):
    s["a"] = g if t == 1 else momentum * s["a"] + (1 - dampening) * g
    return w - lr * (g + momentum * s["a"] if nesterov else s["a"])


def rmsprop(w, g, s, lr, t, rho=0.9, momentum=0.0, centered=False):
    s["v"] = rho * s.get("v", 0) + (1 - rho) * g**2
    s["mean"] = rho * s.get("mean", 0) + (1 - rho) * g
    s["u"] = momentum * s.get("u", 0) + lr * g / np.sqrt(s["v"] - centered * s["mean"] ** 2 + 1e-7)
    return w - s["u"]


def adagrad(w, g, s, lr, t, row_wise=False):
    s["a"] = s.get("a", 0.1) + ((g**2).mean(1, keepdims=True) if row_wise else g**2)
    return w - lr * g / np.sqrt(s["a"] + 1e-7)


RULES = [
    ("Adam", adam, {}),
    ("Adam", adam, {"amsgrad": True, "beta_2": 0.9}),
    ("Adam", adam, {"nesterov": True, "beta_1": 0.99}),
    ("AdamW", adam, {"beta_2": 0.95, "epsilon": 1e-8, "epsilon_after_correction": True}),
    ("RowWiseAdam", adam, {}),
    ("SGD", sgd, {}),
    ("SGD", sgd, {"momentum": 0.9}),
    ("SGD", sgd, {"momentum": 0.995, "nesterov": True}),
    ("Momentum", torch_sgd, {"momentum": 0.9, "dampening": 0.5}),
    ("Momentum", torch_sgd, {"momentum": 0.9, "nesterov": True}),
    ("RMSprop", rmsprop, {}),
    ("RMSprop", rmsprop, {"momentum": 0.8, "centered": True}),
    ("Adagrad", adagrad, {}),
    ("RowWiseAdagrad", adagrad, {}),
]
# One case for each NumPy rule, since a later entry replaces an earlier one with the same key.
LAST_OF_EACH_RULE = {rule: (name, rule, settings) for name, rule, settings in RULES}.values()


class Rates(keras.optimizers.schedules.LearningRateSchedule):
    def __init__(self, rates):
        self.rates = rates

    def __call__(self, step):
        return tf.gather(self.rates, tf.minimum(step, STEPS - 1))


def problem(seed, largest, smallest):
    """Start, ids and gradients.

    A few rows come in most steps, and most after gaps that no history spans.
    """
    rng = np.random.default_rng(seed)
    shares = rng.permutation(1 / np.arange(1, ROWS + 1))
    ids = rng.choice(ROWS, (STEPS, IDS), p=shares / shares.sum())
    sizes = 10 ** rng.uniform(smallest, largest, (ROWS, WIDTH))
    gaps = [np.diff(np.flatnonzero((ids == row).any(1))).max(initial=0) for row in range(ROWS)]
    assert sum(gap > 2 * HISTORY for gap in gaps) > 100
    return (
        0.1 * sizes * rng.normal(size=sizes.shape),
        ids,
        sizes[ids] * rng.normal(0.3, size=(STEPS, IDS, WIDTH)),
    )


def errors(name, rule, own, decay, warm_up, dtype, seed, sizes):
    """The distance to the dense rule's weights over their movement: of the table, and of each row
    that has moved.
    """
    start, ids, gradients = (
        x.astype(dtype) if x.dtype == float else x for x in problem(seed, *sizes)
    )
    rates = (
        0.01
        * np.minimum(np.arange(1, STEPS + 1) / warm_up, 1)
        * (1.1 + np.cos(np.linspace(0, np.pi, STEPS)))
        / 2
    )
    rates, table = rates.astype("float32"), tf.Variable(start)
    optimizer = getattr(tf_optim, name)(Rates(rates), weight_decay=decay, catch_up=True, **own)
    optimizer.build([table])
    step = tf.function(lambda ids, g: optimizer.apply([tf.IndexedSlices(g, ids)], [table]))
    w, state, own = (
        start.astype(float),
        {},
        {**own, **({"row_wise": True} if "RowWise" in name else {})},
    )
    for t, (lr, rows, g) in enumerate(zip(rates.tolist(), ids, gradients, strict=True), 1):
        step(rows, g)
        dense = np.zeros_like(w)
        np.add.at(dense, rows, g)
        w = rule(w * (1 - lr * decay), dense, state, lr, t, **own)
    optimizer.finalize_variable_values([table])
    error, movement = (np.linalg.norm(x - w, axis=1) for x in (table.numpy(), start))
    assert not error[movement == 0].any()
    return np.linalg.norm(error) / np.linalg.norm(movement), error[movement > 0] / movement[
        movement > 0
    ]


@pytest.mark.full
@pytest.mark.parametrize(
    "case",
    slow_except(RULES, RULES[0], *LAST_OF_EACH_RULE),
    ids=lambda case: "-".join([case[0], *case[2]]),
)
def test_the_finalized_weights_are_the_dense_rule_s(case):
    name, rule, own = case

    @settings(max_examples=CASES, phases=[Phase.generate])
    @given(
        st.sampled_from([0.1, 0.0, 1.0]),
        st.sampled_from([400, 1, 30]),
        st.sampled_from(["float32", "float64"]),
        st.integers(0, 1000),
        st.sampled_from([(-5, -9), (0, -9), (0, -2)]),  # powers of ten; the first are all near ε
    )
    def check(decay, warm_up, dtype, seed, sizes):
        table, rows = errors(name, rule, own, decay, warm_up, dtype, seed, sizes)
        assert table < 1e-3
        # Where v fades fast, the closed form is an approximation for rows near ε: see
        # docs/embeddings.md.
        assert rows.max() < (1e-2 if own.get("beta_2") == 0.95 else 1e-3)

    check()
