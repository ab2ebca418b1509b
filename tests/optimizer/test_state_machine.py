"""Any sequence of steps, bad steps, new rates, reloads and unfreezing agrees with a NumPy model of
AdamW.
"""

import pickle

import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_close, densified, make_variables, named, slices
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

import tf_optim

SHAPES = {"table/embeddings": (6, 3), "dense/kernel": (6, 3), "late/kernel": (6, 3)}
SEEDS = st.integers(0, 99)


class Run(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        groups = [{"params": "table", "lazy": True, "lr": 0.2}]
        self.optimizer = tf_optim.AdamW(
            0.1, 0.1, epsilon=1e-3, skip_nonfinite=True, global_clipnorm=3.0, groups=groups
        )
        self.variables, self.live, self.rate, self.skips = make_variables(SHAPES), 2, 0.1, 0
        self.w = [v.numpy().astype(float) for v in self.variables]
        self.m, self.v, self.t = np.zeros((3, 6, 3)), np.zeros((3, 6, 3)), [0, 0, 0]

    def gradients(self, seed):
        return list(np.random.default_rng(seed).normal(size=(self.live, 6, 3)).astype("float32"))

    def advance(self, grads, dense, listed):
        self.optimizer.apply(grads, self.variables[: self.live])
        scale = min(1, 3 / np.sqrt(np.sum(np.square(dense))))
        for i, g in enumerate(dense):
            rows, rate = (listed, 2 * self.rate) if i == 0 else (slice(None), self.rate)
            t = self.t[i] = self.t[i] + 1
            m = self.m[i][rows] = 0.9 * self.m[i][rows] + 0.1 * scale * g[rows]
            v = self.v[i][rows] = 0.999 * self.v[i][rows] + 0.001 * (scale * g[rows]) ** 2
            step = np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m / (np.sqrt(v) + 1e-3)
            self.w[i][rows] = self.w[i][rows] * (1 - 0.1 * rate) - rate * step

    @rule(seed=SEEDS)
    def step(self, seed):
        self.advance(self.gradients(seed), self.gradients(seed), slice(None))

    @rule(seed=SEEDS, ids=st.lists(st.integers(0, 5), max_size=6))
    def sparse_step(self, seed, ids):
        table, *others = self.gradients(seed)
        sparse = slices(ids, table[: len(ids)])
        self.advance([sparse, *others], [densified(sparse), *others], sorted(set(ids)))

    @rule(seed=SEEDS, bad_value=st.sampled_from([np.nan, np.inf]))
    def skipped_step(self, seed, bad_value):
        grads = self.gradients(seed)
        grads[seed % self.live][1, 1] = bad_value
        self.optimizer.apply(grads, self.variables[: self.live])
        self.skips += 1

    @rule(seed=SEEDS)
    def rejected_step(self, seed):
        with pytest.raises(tf.errors.InvalidArgumentError):
            self.optimizer.apply(
                [slices([6], np.ones((1, 3))), *self.gradients(seed)[1:]],
                self.variables[: self.live],
            )

    @rule(rate=st.floats(0, 0.2))
    def change_the_rate(self, rate):
        self.optimizer.learning_rate = self.rate = rate

    @rule()
    def save_and_load(self):
        self.optimizer = pickle.loads(pickle.dumps(self.optimizer))
        self.variables = [named(v.path, v.numpy()) for v in self.variables]

    @rule()
    def unfreeze(self):
        self.live = 3

    @invariant()
    def agrees(self):
        assert_close([*self.variables, self.optimizer.skipped_steps], [*self.w, self.skips])


TestRun = Run.TestCase
TestRun.settings = settings(settings.get_profile("seeded"), stateful_step_count=25)
pytestmark = pytest.mark.filterwarnings("ignore:.*touches all its rows")
