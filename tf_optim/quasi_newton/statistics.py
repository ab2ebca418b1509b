"""Keeps BatchNormalization's moving statistics at those of the best point.

A moving average would mix in rejected trials, and `fit` may converge long before it has settled.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_optim._utils.scopes import detached
from tf_optim.quasi_newton.vector import Vector
from tf_optim.rule import Tensor


class Statistics:
    """The means and variances of some layers, and their sums over the batches of an evaluation."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self.layers = list(layers)
        variables = [x for layer in layers for x in (layer.moving_mean, layer.moving_variance)]
        self._vector = detached(Vector, variables)
        self._of_best = self._vector.zeros(self._vector.size)
        self.sums = self._vector.zeros(1 + self._vector.size)  # the examples come first

    @contextlib.contextmanager
    def of_a_batch(self, momentums: Sequence[float]) -> Iterator[None]:
        """Inside, the layers store each batch's own statistics. Then they get their `momentums`."""
        for layer in self.layers:
            layer.momentum = 0.0
        try:
            yield
        finally:
            for layer, momentum in zip(self.layers, momentums, strict=True):
                layer.momentum = momentum

    def amount(self, examples: Tensor) -> Tensor:
        """Returns what this replica's part of a batch adds to the `sums`."""
        values = tf.cast(self._vector.joined(self._vector.values), tf.float64)
        return tf.math.multiply_no_nan(tf.concat([[1], values], 0), tf.cast(examples, tf.float64))

    def set_aside(self) -> None:
        """Keeps the layers' values, which a batch is about to overwrite."""
        self._of_best.assign(tf.cast(self._vector.read(), tf.float64))

    def end_evaluation(self, is_best: Tensor) -> None:
        self._of_best.assign(tf.where(is_best, self.sums[1:] / self.sums[0], self._of_best))

    def put_best(self) -> None:
        self._vector.write(tf.convert_to_tensor(self._of_best))
