"""What the classes of TensorFlow Addons 0.23 compute, in NumPy, with their names and defaults.

A gradient is an array or `Sparse`. `check_addons_rules.py` compares these with the real classes.
"""

import re
from typing import NamedTuple

import numpy as np


class Sparse(NamedTuple):
    ids: np.ndarray
    values: np.ndarray


def _at(setting, step):
    return setting(step) if callable(setting) else setting


def _matches(path, patterns):
    return any(re.search(pattern, path) for pattern in patterns or ())


class _Optimizer:
    """A subclass's `update` changes `w` and its slots in place. `rows` are the listed ones."""

    def __init__(self, learning_rate, decay=0.0):
        self.learning_rate = learning_rate
        self.decay = decay
        self.t = 0
        self.slots = {}

    def apply(self, gradients, weights):
        """Takes one step. Both arguments are dicts by the variable's path."""
        self.lr = _at(self.learning_rate, self.t) / (1 + self.decay * self.t)
        self.t += 1
        for path, g in gradients.items():
            self.path = path
            self.is_sparse = isinstance(g, Sparse)
            w = weights[path]
            if self.is_sparse:
                total = np.zeros_like(w)
                np.add.at(total, g.ids, g.values)
                self.update(w, total, np.unique(g.ids))
            else:
                self.update(w, g, np.arange(len(w)))

    def slot(self, name, like, initial=0.0):
        return self.slots.setdefault((self.path, name), np.full_like(like, initial))


class Adam(_Optimizer):
    """Keras 2's."""

    def __init__(
        self,
        learning_rate=0.001,
        beta_1=0.9,
        beta_2=0.999,
        epsilon=1e-7,
        amsgrad=False,
        **kwargs,
    ):
        super().__init__(learning_rate, **kwargs)
        self.beta_1 = beta_1
        self.beta_2 = beta_2
        self.epsilon = epsilon
        self.amsgrad = amsgrad

    def moments(self, g, rows=slice(None)):
        m = self.slot("m", g)
        v = self.slot("v", g)
        m[rows] += (1 - self.beta_1) * (g - m)[rows]
        v[rows] += (1 - self.beta_2) * (g**2 - v)[rows]
        return m, v

    def largest(self, v):
        if not self.amsgrad:
            return v
        v_max = self.slot("v_max", v)
        return np.maximum(v_max, v, out=v_max)

    def corrected(self, m, v):
        return m / (1 - self.beta_1**self.t), v / (1 - self.beta_2**self.t)

    def rates(self, v):
        size = self.lr * np.sqrt(1 - self.beta_2**self.t) / (1 - self.beta_1**self.t)
        return size / (np.sqrt(v) + self.epsilon)

    def update(self, w, g, rows):
        m, v = self.moments(g)
        w -= self.rates(self.largest(v)) * m


class LazyAdam(Adam):
    def update(self, w, g, rows):
        m, v = self.moments(g, rows)
        if not self.is_sparse:
            v = self.largest(v)
        w[rows] -= (self.rates(v) * m)[rows]


class _SGD(_Optimizer):
    def __init__(self, learning_rate=0.001, momentum=0.0, nesterov=False, **kwargs):
        super().__init__(learning_rate, **kwargs)
        self.momentum = momentum
        self.nesterov = nesterov

    def update(self, w, g, rows):
        v = self.slot("v", w)
        v[rows] = (self.momentum * v - self.lr * g)[rows]
        step = self.momentum * v - self.lr * g if self.nesterov else v
        w[rows] += step[rows]


def extend_with_decoupled_weight_decay(base):
    class Decaying(base):
        def __init__(self, weight_decay, *args, exclude_from_weight_decay=None, **kwargs):
            super().__init__(*args, **kwargs)
            self.weight_decay = weight_decay
            self.excluded = exclude_from_weight_decay

        def update(self, w, g, rows):
            # Keras 2's plain SGD has a short cut for sparse gradients that passes the decay by.
            bypassed = base is _SGD and self.is_sparse and not self.momentum
            if not bypassed and not _matches(self.path, self.excluded):
                w[rows] *= 1 - _at(self.weight_decay, self.t - 1)
            super().update(w, g, rows)

    return Decaying


AdamW = extend_with_decoupled_weight_decay(Adam)
SGDW = extend_with_decoupled_weight_decay(_SGD)


class LAMB(Adam):
    def __init__(
        self,
        learning_rate=0.001,
        epsilon=1e-6,
        weight_decay=0.0,
        exclude_from_weight_decay=None,
        exclude_from_layer_adaptation=None,
        **kwargs,
    ):
        super().__init__(learning_rate, epsilon=epsilon, **kwargs)
        self.weight_decay = weight_decay
        self.without_decay = exclude_from_weight_decay
        self.without_ratio = exclude_from_layer_adaptation or exclude_from_weight_decay

    def update(self, w, g, rows):
        m, v = self.corrected(*self.moments(g))
        u = m / (np.sqrt(v) + self.epsilon)
        if not _matches(self.path, self.without_decay):
            u += self.weight_decay * w
        if not _matches(self.path, self.without_ratio) and w.any() and u.any():
            u *= np.linalg.norm(w) / np.linalg.norm(u)
        w -= self.lr * u


class RectifiedAdam(Adam):
    rectify = True

    def __init__(
        self,
        learning_rate=0.001,
        weight_decay=0.0,
        sma_threshold=5.0,
        total_steps=0,
        warmup_proportion=0.1,
        min_lr=0.0,
        **kwargs,
    ):
        super().__init__(learning_rate, **kwargs)
        self.weight_decay = weight_decay
        self.threshold = sma_threshold
        self.total = total_steps
        self.warmup = total_steps * warmup_proportion
        self.min_lr = min_lr

    def scheduled_rate(self):
        if not self.total:
            return self.lr
        if self.t <= self.warmup:
            return self.lr * self.t / self.warmup
        progress = min((self.t - self.warmup) / max(self.total - self.warmup, 1), 1)
        return self.lr + progress * (self.min_lr - self.lr)

    def new_moments(self, g, rows):
        return self.moments(g)

    def update(self, w, g, rows):
        m, v = self.new_moments(g, rows)
        m, v = self.corrected(m, self.largest(v))
        u = m / (np.sqrt(v) + self.epsilon)
        longest = 2 / (1 - self.beta_2) - 1
        length = longest - 2 * self.t / (self.beta_2**-self.t - 1)
        if self.rectify and length < self.threshold:
            u = m
        elif self.rectify:
            now, limit = ((x - 4) * (x - 2) / x for x in (length, longest))
            u *= np.sqrt(now / limit)
        u = u + _at(self.weight_decay, self.t - 1) * w
        w[rows] -= self.scheduled_rate() * u[rows]


class AdaBelief(RectifiedAdam):
    def __init__(self, learning_rate=0.001, epsilon=1e-14, rectify=True, **kwargs):
        super().__init__(learning_rate, epsilon=epsilon, **kwargs)
        self.rectify = rectify

    def new_moments(self, g, rows):
        m = self.slot("m", g)
        v = self.slot("v", g)
        m += (1 - self.beta_1) * (g - m)
        v *= self.beta_2
        v[rows] += (1 - self.beta_2) * (g - m)[rows] ** 2 + self.epsilon
        return m, v


class Yogi(Adam):
    def __init__(
        self,
        learning_rate=0.01,
        beta1=0.9,
        beta2=0.999,
        epsilon=1e-3,
        l1_regularization_strength=0.0,
        l2_regularization_strength=0.0,
        initial_accumulator_value=1e-6,
        activation="sign",
        **kwargs,
    ):
        super().__init__(learning_rate, beta1, beta2, epsilon, **kwargs)
        self.penalties = l1_regularization_strength, l2_regularization_strength
        self.initial = initial_accumulator_value
        self.activation = activation

    def update(self, w, g, rows):
        m = self.slot("m", g)
        v = self.slot("v", g, self.initial)
        m += (1 - self.beta_1) * (g - m)
        rise = np.sign(g**2 - v) if self.activation == "sign" else np.tanh(10 * (g**2 - v))
        v += (1 - self.beta_2) * rise * g**2
        w[rows] = _proximal(w, m, self.rates(v), *self.penalties)[rows]


def _proximal(w, g, rates, l1, l2):
    free = w - rates * g
    return (free - np.clip(free, -rates * l1, rates * l1)) / (1 + rates * l2)


class ProximalAdagrad(_Optimizer):
    def __init__(
        self,
        learning_rate=0.001,
        initial_accumulator_value=0.1,
        l1_regularization_strength=0.0,
        l2_regularization_strength=0.0,
        **kwargs,
    ):
        super().__init__(learning_rate, **kwargs)
        self.initial = initial_accumulator_value
        self.penalties = l1_regularization_strength, l2_regularization_strength

    def update(self, w, g, rows):
        squares = self.slot("squares", g, self.initial)
        squares += g**2
        w[rows] = _proximal(w, g, self.lr / np.sqrt(squares), *self.penalties)[rows]


class MultiOptimizer:
    """A layer is a list of paths here."""

    def __init__(self, optimizers_and_layers):
        self.pairs = optimizers_and_layers

    def apply(self, gradients, weights):
        for optimizer, paths in self.pairs:
            optimizer.apply({path: gradients[path] for path in paths}, weights)


class _Wrapper:
    """Keeps a copy of the weights, which `follow` moves after each step."""

    def __init__(self, optimizer):
        self.optimizer = optimizer
        self.step = 0
        self.copies = {}

    def apply(self, gradients, weights):
        for path in gradients:
            self.copies.setdefault(path, weights[path].copy())
        self.optimizer.apply(gradients, weights)
        for path in gradients:
            self.follow(self.copies[path], weights[path])
        self.step += 1


class Lookahead(_Wrapper):
    def __init__(self, optimizer, sync_period=6, slow_step_size=0.5):
        super().__init__(optimizer)
        self.period = sync_period
        self.alpha = slow_step_size

    def follow(self, slow, w):
        if (self.step + 1) % self.period == 0:
            slow += self.alpha * (w - slow)
            w[...] = slow


class _Average(_Wrapper):
    def assign_average_vars(self, weights):
        for path, w in weights.items():
            w[...] = self.copies[path]


class MovingAverage(_Average):
    def __init__(
        self,
        optimizer,
        average_decay=0.99,
        num_updates=None,
        start_step=0,
        dynamic_decay=False,
    ):
        super().__init__(optimizer)
        self.decay = average_decay
        if num_updates is not None:
            self.decay = min(average_decay, (1 + num_updates) / (10 + num_updates))
        self.start = start_step
        self.dynamic = dynamic_decay

    def follow(self, average, w):
        count = self.step - self.start
        decay = self.decay
        if count < 0:
            decay = 0.0
        elif self.dynamic:
            decay = min(decay, (1 + count) / (10 + count))
        average[...] = decay * average + (1 - decay) * w


class SWA(_Average):
    def __init__(self, optimizer, start_averaging=0, average_period=10):
        super().__init__(optimizer)
        self.start = start_averaging
        self.period = average_period

    def follow(self, average, w):
        samples, rest = divmod(self.step - self.start, self.period)
        if samples >= 0 and rest == 0:
            average[...] = (samples * average + w) / (samples + 1)


def _cyclical(low, high, size, scale):
    def rate(step):
        cycle, within = divmod(step, 2 * size)
        return low + (high - low) * (1 - abs(within / size - 1)) * scale(step, cycle)

    return rate


def TriangularCyclicalLearningRate(low, high, size):
    return _cyclical(low, high, size, lambda step, cycle: 1.0)


def Triangular2CyclicalLearningRate(low, high, size):
    return _cyclical(low, high, size, lambda step, cycle: 0.5**cycle)


def ExponentialCyclicalLearningRate(low, high, size, gamma=1.0):
    return _cyclical(low, high, size, lambda step, cycle: gamma**step)
