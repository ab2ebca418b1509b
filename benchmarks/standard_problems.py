"""Standard problems for unconstrained minimization, as functions of a float64 vector.

The sums of squares are those of Moré, Garbow and Hillstrom (1981), with their starting points.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize
import sklearn.datasets
import tensorflow as tf


class Problem(NamedTuple):
    loss: Callable[[tf.Tensor], tf.Tensor]
    start: Any


def squares(*residuals: Any) -> tf.Tensor:
    return tf.add_n([tf.reduce_sum(tf.square(residual)) for residual in residuals])


def rosenbrock(x: tf.Tensor) -> tf.Tensor:
    return squares(10 * (x[1:] - x[:-1] ** 2), 1 - x[:-1])


def powell(x: tf.Tensor) -> tf.Tensor:
    a, b, c, d = tf.unstack(tf.reshape(x, [-1, 4]), axis=1)
    return squares(a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2)


def wood(x: tf.Tensor) -> tf.Tensor:
    a, b, c, d = tf.unstack(x)
    valleys = (10 * (b - a**2), 1 - a, 90**0.5 * (d - c**2), 1 - c)
    return squares(*valleys, 10**0.5 * (b + d - 2), (b - d) / 10**0.5)


def beale(x: tf.Tensor) -> tf.Tensor:
    return squares(*(y - x[0] * (1 - x[1] ** i) for i, y in ((1, 1.5), (2, 2.25), (3, 2.625))))


def helical_valley(x: tf.Tensor) -> tf.Tensor:
    turns = tf.atan(x[1] / x[0]) / (2 * np.pi) + 0.5 * tf.cast(x[0] < 0, x.dtype)
    return squares(10 * (x[2] - 10 * turns), 10 * (tf.norm(x[:2]) - 1), x[2])


def box(x: tf.Tensor) -> tf.Tensor:
    t = np.arange(1, 11) / 10
    return squares(tf.exp(-x[0] * t) - tf.exp(-x[1] * t) - x[2] * (np.exp(-t) - np.exp(-10 * t)))


def brown_badly_scaled(x: tf.Tensor) -> tf.Tensor:
    return squares(x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2)


def variably_dimensioned(x: tf.Tensor) -> tf.Tensor:
    total = tf.reduce_sum((x - 1) * np.arange(1.0, x.shape[0] + 1))
    return squares(x - 1, total, total**2)


def broyden_tridiagonal(x: tf.Tensor) -> tf.Tensor:
    padded = tf.pad(x, [[1, 1]])
    return squares((3 - 2 * x) * x - padded[:-2] - 2 * padded[2:] + 1)


def quadratic(size: int, condition: float) -> Problem:
    rng = np.random.default_rng(0)
    rotation, _ = np.linalg.qr(rng.normal(size=(size, size)))
    root = np.geomspace(1, condition, size)[:, None] ** 0.5 * rotation
    return Problem(lambda x: squares(tf.linalg.matvec(root, x - 1)), np.zeros(size))


def logistic_regression() -> Problem:
    """On scikit-learn's breast cancer data, with an L2 penalty."""
    features, labels = sklearn.datasets.load_breast_cancer(return_X_y=True)
    signed = (2 * labels[:, None] - 1) * (features - features.mean(0)) / features.std(0)

    def loss(x: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(tf.nn.softplus(-tf.linalg.matvec(signed, x))) + 1e-4 * squares(x)

    return Problem(loss, np.zeros(30))


PROBLEMS = {
    "Rosenbrock": Problem(rosenbrock, [-1.2, 1.0]),
    "Rosenbrock, 30": Problem(rosenbrock, np.zeros(30)),
    "Powell": Problem(powell, [3.0, -1.0, 0.0, 1.0]),
    "Powell, 40": Problem(powell, [3.0, -1.0, 0.0, 1.0] * 10),
    "Wood": Problem(wood, [-3.0, -1.0, -3.0, -1.0]),
    "Beale": Problem(beale, [1.0, 1.0]),
    "helical valley": Problem(helical_valley, [-1.0, 0.0, 0.0]),
    "Box": Problem(box, [0.0, 10.0, 20.0]),
    "Brown, badly scaled": Problem(brown_badly_scaled, [1.0, 1.0]),
    "variably dimensioned, 10": Problem(variably_dimensioned, 1 - np.arange(1, 11) / 10),
    "Broyden tridiagonal, 50": Problem(broyden_tridiagonal, -np.ones(50)),
    "quadratic, 50, condition 1e3": quadratic(50, 1e3),
    "quadratic, 20, condition 1e6": quadratic(20, 1e6),
    "logistic regression, 30": logistic_regression(),
}


def with_scipy(problem: Problem, method: str) -> Any:
    """Returns SciPy's result, with its default settings."""

    @tf.function
    def evaluate(x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        loss = problem.loss(x)
        return loss, tf.convert_to_tensor(tf.gradients(loss, x)[0])

    def for_scipy(x: Any) -> list[Any]:
        return [value.numpy() for value in evaluate(tf.constant(x))]

    return scipy.optimize.minimize(for_scipy, np.array(problem.start), method=method, jac=True)


def with_ours(problem: Problem, optimizer: Any) -> Any:
    x = tf.Variable(np.array(problem.start))
    return optimizer.minimize(lambda: problem.loss(tf.convert_to_tensor(x)), x, verbose=False)
