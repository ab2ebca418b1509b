"""Creates the variables that hold state."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_optim._utils import devices
from tf_optim._utils.scopes import Strategy, current_strategy, detached, local_copies, scope
from tf_optim.rule import Shape


class Movable(keras.Variable):
    """A small variable that is made before the model is known, and can then move to the model's
    devices.

    It stays the same object. Once a trace or a caller has its `tf.Variable`, that stays too, where
    it is.
    """

    def __init__(
        self, initial: Any, name: str, owner: str, strategy: Strategy, device: str
    ) -> None:
        self.owner = owner
        self.place = (strategy, device)
        self.pinned = False
        with keras.name_scope(owner), scope(strategy, device), common_name():
            super().__init__(
                lambda shape, dtype: tf.constant(initial),
                initial.shape,
                initial.dtype.name,
                trainable=False,
                autocast=False,
                aggregation="only_first_replica",
                name=valid_name(name),
            )
        self.pinned = False

    def move(self, strategy: Strategy, device: str) -> None:
        if not self.pinned and (
            strategy is not self.place[0] or (strategy is None and device != self.place[1])
        ):
            detached(
                lambda: Movable.__init__(
                    self, np.asarray(self.numpy()), self.name, self.owner, strategy, device
                )
            )

    @property
    def value(self) -> tf.Variable:
        self.pinned = True
        return super().value

    def _without_pinning(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Calls a method that uses the `tf.Variable` but hands it to nobody, unless a trace
        captures it.
        """
        pinned = self.pinned
        result = method(*arguments, **keywords)
        self.pinned = pinned or not tf.executing_eagerly()
        return result

    def assign(self, value: Any) -> Any:
        return self._without_pinning(super().assign, value)

    def numpy(self) -> Any:
        return self._without_pinning(super().numpy)

    def __array__(self, *arguments: Any, **keywords: Any) -> Any:
        return np.array(self.numpy(), *arguments, **keywords)

    def __tf_tensor__(self, *arguments: Any, **keywords: Any) -> tf.Tensor:
        return self._without_pinning(super().__tf_tensor__, *arguments, **keywords)


class StateScalar(keras.Variable):
    """A slot without axes. `int` and `float` of a plain Keras variable fail when it is mirrored."""

    def __int__(self) -> int:
        return int(self.numpy())

    def __float__(self) -> float:
        return float(self.numpy())


class StateArray(keras.Variable):
    """A slot with at least one axis."""

    after_restore: Callable[[], None] | None = None

    def _restore_from_tensors(self, restored: dict[str, tf.Tensor]) -> Any:
        result = self._write_restored(restored)
        if self.after_restore:
            self.after_restore()
        return result

    def _write_restored(self, restored: dict[str, tf.Tensor]) -> Any:
        return super()._restore_from_tensors(restored)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "after_restore": None}


class MovableScalar(Movable, StateScalar):
    """A counter, the learning rate, or a number that an algorithm's variables share."""

    after_assign: Callable[[tf.Tensor], None] | None = None

    def assign(self, value: Any) -> Any:
        value = super().assign(value)
        if self.after_assign:
            self.after_assign(value)
        return value

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the callback, since a copy no longer belongs to the optimizer."""
        return {**vars(self), "after_assign": None}


def common_name() -> Any:
    """Returns a scope in which all `tf.Variable`s get one name; Keras's names and paths stay as
    they are.

    TensorFlow keeps some 30 kB for good for each new name, and a search makes optimizers by the
    thousand.
    """
    return tf.variable_creator_scope(
        lambda create, **arguments: create(**{**arguments, "name": "optimizer_state/"})
    )


def without_broadcast() -> Any:
    """Returns a context in which `new_variable`s start from their constant on each worker.

    Enter it before a strategy's scope.

    Otherwise the first worker broadcasts the initial value, which TensorFlow cannot do for int8 or
    bfloat16.
    """

    def create_locally(
        create: Callable[..., tf.Variable], constant: Any = None, **arguments: Any
    ) -> tf.Variable:
        return create(**{**arguments, "initial_value": constant or arguments["initial_value"]})

    return tf.variable_creator_scope(create_locally)


def valid_name(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name, flags=re.ASCII).lstrip("_-")


def new_variable(name: str, shape: Shape, dtype: tf.DType, initial: Any) -> keras.Variable:
    """Creates a variable for state, filled with a number or sharing the memory of a tensor.

    Call it detached, so that no trace owns it and no scope of the caller's places it.
    """
    kind = StateArray if shape else StateScalar

    def constant() -> tf.Tensor:
        if isinstance(initial, tf.Tensor):
            return initial
        return tf.fill(shape, tf.constant(initial, dtype))

    with (
        common_name(),
        tf.variable_creator_scope(
            lambda create, **arguments: create(**arguments, constant=constant)
        ),
    ):
        return kind(
            lambda shape, dtype: constant(),
            shape=shape,
            dtype=dtype.name,
            trainable=False,
            autocast=False,
            aggregation="only_first_replica",
            name=valid_name(name),
        )


def separate_copies(variable: tf.Variable, strategy: Strategy) -> None:
    """Gives each replica on a logical CPU its own memory.

    They start out sharing it, and would all copy it in their first step.
    """
    for copy in local_copies(variable, strategy)[1:]:
        if tf.DeviceSpec.from_string(copy.device).device_type == "CPU":
            with tf.device(copy.device):
                value = tf.raw_ops.DeepCopy(
                    x=tf.raw_ops.ReadVariableOp(resource=copy.handle, dtype=copy.dtype)
                )
                tf.raw_ops.AssignVariableOp(resource=copy.handle, value=value)


def default_device() -> str:
    """Returns where a variable that the caller creates would be."""
    with tf.init_scope():
        return str(tf.identity(tf.zeros([])).device)


class Scalars:
    """Named scalar variables.

    `strategy` and `device` are those of the variables that they serve, once known.
    """

    def __init__(self, owner: str, values: Mapping[str, int | float]) -> None:
        self.initial = dict(values)
        self.strategy = current_strategy()
        self.device = devices.for_float64(detached(default_device))

        def create(name: str, value: float) -> MovableScalar:
            dtype = np.int64 if isinstance(value, int) else np.float64
            return MovableScalar(np.array(value, dtype), name, owner, self.strategy, self.device)

        self.variables = detached(
            lambda: {name: create(name, value) for name, value in values.items()}
        )

    def __getitem__(self, name: str) -> MovableScalar:
        return self.variables[name]

    def values(self) -> dict[str, Any]:
        with tf.init_scope():  # not `detached`: Python 3.12 starts no thread for a save at exit
            return {name: variable.numpy().item() for name, variable in self.variables.items()}

    def assign(self, values: Mapping[str, Any]) -> None:
        def write() -> None:
            for name, value in values.items():
                self[name].assign(tf.constant(value, self[name].dtype))

        detached(write)

    def move(self, strategy: Strategy, device: str) -> None:
        """Brings the scalars to a model's device, since a step that XLA compiles whole needs all
        its variables on one.
        """
        device = devices.for_float64(device)
        for variable in self.variables.values():
            variable.move(strategy, device)
        vars(self).update(strategy=strategy, device=device)
