"""Creates the variables that hold state."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from ..rule import Shape
from ..scopes import Strategy, current_strategy, detached, scope
from ..weak_type import WeaklyTyped


class _Scalar(keras.Variable):
    """`int` and `float` of a plain Keras variable fail when it is mirrored."""

    def __int__(self) -> int:
        return int(self.numpy())

    def __float__(self) -> float:
        return float(self.numpy())


class _Float64(WeaklyTyped, _Scalar):
    """Such as the learning rate, which users multiply with their own tensors."""


def common_name() -> Any:
    """A scope in which all `tf.Variable`s get one name; Keras's names and paths stay as they are.

    TensorFlow keeps some 30 kB for good for each new name, and a search makes optimizers by the thousand.
    """
    return tf.variable_creator_scope(lambda create, **arguments: create(**{**arguments, "name": "optimizer_state/"}))


def valid_name(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name, flags=re.ASCII).lstrip("_-")


def new_variable(name: str, shape: Shape, dtype: tf.DType, initial: float) -> keras.Variable:
    """State is created detached, so that no trace owns it and no scope of the caller's places it."""
    kind = keras.Variable if shape else _Float64 if dtype == tf.float64 else _Scalar
    with common_name():
        return kind(
            lambda shape, dtype: tf.fill(shape, tf.constant(initial, dtype)),
            shape=shape,
            dtype=dtype.name,
            trainable=False,
            autocast=False,
            aggregation="only_first_replica",
            name=valid_name(name),
        )


def separate_copies(variable: tf.Variable, strategy: Strategy) -> None:
    """Replicas on logical CPUs start out sharing one buffer, which all of them would copy in their first step."""
    for copy in strategy.experimental_local_results(variable)[1:] if strategy else ():
        if tf.DeviceSpec.from_string(copy.device).device_type == "CPU":
            with tf.device(copy.device):
                value = tf.raw_ops.DeepCopy(x=tf.raw_ops.ReadVariableOp(resource=copy.handle, dtype=copy.dtype))
                tf.raw_ops.AssignVariableOp(resource=copy.handle, value=value)


class Scalars:
    """Named scalar variables that can move under the strategy of the variables that they serve."""

    def __init__(self, owner: str, values: Mapping[str, int | float]) -> None:
        self.owner, self.initial = owner, dict(values)
        self.variables: dict[str, keras.Variable] = {}
        self.strategy: Strategy = None
        self._create(values, current_strategy())

    def _create(self, values: Mapping[str, int | float], strategy: Strategy, device: str = "") -> None:
        def create() -> dict[str, keras.Variable]:
            with keras.name_scope(self.owner), scope(strategy, device):
                return {
                    name: new_variable(name, (), tf.int64 if isinstance(value, int) else tf.float64, value)
                    for name, value in values.items()
                }

        vars(self).update(variables=detached(create), strategy=strategy)  # at once, whatever interrupts

    def __getitem__(self, name: str) -> keras.Variable:
        return self.variables[name]

    def values(self) -> dict[str, Any]:
        with tf.init_scope():  # not `detached`: Python 3.12 starts no thread for a save at exit
            return {name: variable.numpy().item() for name, variable in self.variables.items()}

    def assign(self, values: Mapping[str, Any]) -> None:
        detached(lambda: [self[name].value.assign(value) for name, value in values.items()])

    @property
    def device(self) -> str:
        return str(detached(lambda: next(iter(self.variables.values())).value.device))

    def move(self, strategy: Strategy, device: str = "") -> None:
        """An XLA step needs all its variables on one device."""
        if strategy is not self.strategy or (strategy is None and device != self.device):
            self._create(self.values(), strategy, device)
