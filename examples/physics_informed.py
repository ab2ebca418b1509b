"""Solves Burgers' equation with a physics-informed network, and plots the error against time for
Adam, Soap, L-BFGS and BFGS.

The equation is u_t + u·u_x = ν·u_xx for x in [-1, 1] and t in [0, 1], with ν = 0.01/π, u = -sin(πx)
at the start and u = 0 at both ends. Each optimizer gets the same number of seconds.
"""

from __future__ import annotations

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any

import keras
import matplotlib.pyplot as plt
import numpy as np
import scipy.stats
import tensorflow as tf

import tf_optim

VISCOSITY = 0.01 / np.pi
WARM_UP_STEPS = 500  # of Adam, before a quasi-Newton method
RESAMPLING = 200  # iterations; otherwise BFGS soon fits its points too closely


class Burgers:
    """A network of 921 weights, the points at which it must satisfy the equation, and its loss."""

    count = 4096

    def __init__(self, seed: int) -> None:
        keras.utils.set_random_seed(seed)
        hidden = [keras.layers.Dense(20, "tanh", dtype="float64") for _ in range(3)]
        layers = [keras.Input((2,), dtype="float64"), *hidden]
        self.network = keras.Sequential([*layers, keras.layers.Dense(1, dtype="float64")])
        self.variables = [variable.value for variable in self.network.trainable_variables]
        self._sampler = scipy.stats.qmc.Sobol(2, seed=seed)
        self.points = tf.Variable(self._sampler.random(self.count), trainable=False)

        x, t = np.meshgrid(np.linspace(-1, 1, 256), np.linspace(0.01, 1, 25))
        self._grid = (x.ravel(), t.ravel())
        self._exact = self.exact(*self._grid)

    def resample(self) -> None:
        self.points.assign(self._sampler.random(self.count))

    def solution(self, x: Any, t: Any) -> tf.Tensor:
        """The initial and boundary values are built in, so the loss needs no terms for them."""
        return -tf.sin(np.pi * x) + t * (1 - x**2) * self.network(tf.stack([x, t], 1))[:, 0]

    def derivatives(self, x: tf.Tensor, t: tf.Tensor) -> tuple[tf.Tensor, ...]:
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch([x, t])
                u = self.solution(x, t)
            u_x, u_t = inner.gradient(u, [x, t])
        return u, u_t, u_x, outer.gradient(u_x, x)

    def residual(self, x: tf.Tensor, t: tf.Tensor) -> tf.Tensor:
        u, u_t, u_x, u_xx = self.derivatives(x, t)
        return u_t + u * u_x - VISCOSITY * u_xx

    def loss(self) -> tf.Tensor:
        x, t = tf.unstack(self.points, axis=1)
        return tf.reduce_mean(self.residual(2 * x - 1, t) ** 2)

    @staticmethod
    def exact(x: Any, t: Any) -> Any:
        """Cole and Hopf's solution, by Gauss-Hermite quadrature."""
        nodes, weights = np.polynomial.hermite.hermgauss(200)
        shifted = x[:, None] - 2 * np.sqrt(VISCOSITY * t)[:, None] * nodes
        terms = weights * np.exp(-np.cos(np.pi * shifted) / (2 * np.pi * VISCOSITY))
        return -(np.sin(np.pi * shifted) * terms).sum(1) / terms.sum(1)

    def error(self) -> float:
        """Returns the relative error against the exact solution."""
        difference = self.solution(*self._grid).numpy() - self._exact
        return float(np.linalg.norm(difference) / np.linalg.norm(self._exact))


class Clock:
    """Counts a run's seconds, with its compiling, and notes its error now and then."""

    def __init__(self, problem: Burgers, seconds: float) -> None:
        self.curve: list[tuple[float, float]] = []
        self._problem = problem
        self._seconds = seconds
        self._start = time.perf_counter()

    def share(self) -> float:
        """Returns the share of the time that has passed."""
        now = time.perf_counter()
        share = (now - self._start) / self._seconds
        if share >= min((len(self.curve) + 1) / 20, 1):
            self.curve.append((now - self._start, self._problem.error()))
            self._start += time.perf_counter() - now
        return share


def stepper(problem: Burgers, optimizer: Any) -> Callable[[], None]:
    @tf.function(jit_compile=True)
    def gradients() -> Any:
        with tf.GradientTape() as tape:
            loss = problem.loss()
        return tape.gradient(loss, problem.variables)

    step: Callable[[], None] = tf.function(
        lambda: optimizer.apply(gradients(), problem.network.trainable_variables)
    )
    return step


def first_order(create: Any, rate: float, problem: Burgers, clock: Clock) -> None:
    """Trains with a rate that falls linearly to 0 at the end of the time."""
    optimizer = create(rate)
    step = stepper(problem, optimizer)
    while (share := clock.share()) < 1:
        optimizer.learning_rate = rate * (1 - share)
        for _ in range(10):
            step()
        problem.resample()


def warm_up(problem: Burgers) -> None:
    step = stepper(problem, tf_optim.Adam(0.01))
    for _ in range(WARM_UP_STEPS):
        step()


def quasi_newton(create: Any, problem: Burgers, clock: Clock) -> None:
    warm_up(problem)
    optimizer = create()

    def after_an_iteration(result: Any) -> bool:
        if result.iterations % RESAMPLING == 0:
            problem.resample()
            optimizer.restart()
        return clock.share() >= 1

    options = {"callback": after_an_iteration, "verbose": False, "jit_compile": True}
    optimizer.minimize(problem.loss, problem.variables, max_evaluations=10**9, **options)


soap = functools.partial(tf_optim.Soap, weight_decay=0.0, precondition_frequency=2)
METHODS: dict[str, Callable[[Burgers, Clock], None]] = {
    "Adam": functools.partial(first_order, tf_optim.Adam, 0.01),
    "Soap": functools.partial(first_order, soap, 0.01),
    "L-BFGS": functools.partial(quasi_newton, tf_optim.LBFGS),
    "BFGS": functools.partial(quasi_newton, tf_optim.BFGS),
    "self-scaled": functools.partial(quasi_newton, lambda: tf_optim.BFGS(self_scaled=True)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--plot", default="burgers.png", help="the file for the plot")
    arguments = parser.parse_args()

    for name in arguments.methods:
        problem = Burgers(seed=0)
        clock = Clock(problem, arguments.seconds)
        METHODS[name](problem, clock)
        print(f"{name:12} loss {problem.loss():.1e}, relative error {problem.error():.1e}")
        plt.semilogy(*np.transpose(clock.curve), label=name)
    plt.gca().set(xlabel="seconds", ylabel="relative error", title="Burgers' equation")
    plt.legend()
    plt.savefig(arguments.plot, dpi=100)


if __name__ == "__main__":
    main()
