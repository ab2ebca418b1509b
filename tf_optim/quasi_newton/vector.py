"""Some variables as one vector."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim._runtime.checks import check_distinct
from tf_optim._runtime.replicas import all_replicas
from tf_optim._structure.variables import key, path_of, shape_of, storage
from tf_optim._utils.scopes import detached, local_copies, strategy_of
from tf_optim.rule import Tensor


class Vector:
    """Reads and writes the variables, on all replicas.

    Attributes:
        dtype: The widest of their types.
        epsilon: The precision of the narrowest.
    """

    def __init__(self, variables: Sequence[Any]) -> None:
        self.values = [storage(variable) for variable in variables]
        check_distinct(variables)
        for variable, value in zip(variables, self.values, strict=True):
            _check(variable, value)

        self.keys = list(map(key, variables))
        self.shapes = list(map(shape_of, variables))
        self.sizes = list(map(math.prod, self.shapes))
        self.size = sum(self.sizes)
        types = sorted({value.dtype for value in self.values}, key=lambda dtype: dtype.size)
        self.dtype = types[-1]
        self.epsilon = float(np.finfo(types[0].as_numpy_dtype).eps)
        self.strategy = strategy_of(self.values[0])
        self.first_copies = [local_copies(value, self.strategy)[0] for value in self.values]
        self.device = self.first_copies[0].device
        devices = {
            copy.device for value in self.values for copy in local_copies(value, self.strategy)
        }
        self.is_on_one_device = len(devices) == 1
        self._replicas = all_replicas(self.strategy)

    def zeros(self, size: int) -> tf.Variable:
        """Returns a new float64 variable on the first variable's device."""

        def create() -> tf.Variable:
            with tf.device(self.device):
                zeros = tf.zeros([size], tf.float64)
                return tf.Variable(zeros, trainable=False, name="optimizer_state")

        return detached(create)

    def joined(self, parts: Sequence[Any]) -> Tensor:
        """Returns a tensor for each variable as one. `None` stands for zeros."""
        flat = []
        for part, size in zip(parts, self.sizes, strict=True):
            if part is None:
                flat.append(tf.zeros([size], self.dtype))
            else:
                flat.append(tf.cast(tf.reshape(tf.convert_to_tensor(part), [size]), self.dtype))
        return tf.concat(flat, 0)

    def read(self) -> Tensor:
        return self.joined([self._replicas.read(value) for value in self.values])

    def _parts(self, vector: Tensor) -> list[Tensor]:
        parts = zip(tf.split(vector, self.sizes), self.values, self.shapes, strict=True)
        return [tf.cast(tf.reshape(part, shape), value.dtype) for part, value, shape in parts]

    def write(self, vector: Tensor) -> None:
        for value, part in zip(self.values, self._parts(vector), strict=True):
            self._replicas.assign(value, part)

    def rounded(self, vector: Tensor) -> Tensor:
        """Returns what `read` would give after `write`."""
        if all(value.dtype == self.dtype for value in self.values):
            return vector
        return self.joined(self._parts(vector))


def _check(variable: Any, value: tf.Variable) -> None:
    path = path_of(variable)
    if value.dtype not in (tf.float32, tf.float64):
        raise TypeError(
            f"{path} has type {value.dtype.name}, but a line search needs float32 or float64."
        )
    if getattr(variable, "constraint", None) is not None:
        raise ValueError(
            f"{path} has a constraint, which would move it off the line that is searched. Express "
            "it through a free variable instead, as with `softplus` for a positive one."
        )
