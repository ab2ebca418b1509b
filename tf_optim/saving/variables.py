"""`optimizer.variables`: all that a resumed run needs, for Keras's state tree and for tools that
copy variables.

The counters and slots come first. What the optimizer keeps in Python follows, as variables that
pass on what is assigned to them.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_optim._state.optimizer_state import OptimizerState
from tf_optim._state.parameter import DeferredParameter, Parameter
from tf_optim._state.parameter_state import ParameterState
from tf_optim._state.variables import common_name, valid_name
from tf_optim._utils.scopes import detached, scope, spans_workers
from tf_optim.arguments import STEPS
from tf_optim.rule import Shape
from tf_optim.saving import extra_state, migration
from tf_optim.saving.order import leading_scalars, trailing_scalars

# Orbax sorts a state tree's keys, and this variable must be assigned after the slots, which it may
# update.
EXTRA_STATE = "~extra_state"


class _Proxy(keras.Variable):
    """A variable whose integers, of any shape, come from `read`. Assigning to it calls `write`."""

    def __init__(
        self,
        name: str,
        read: Callable[[], Any],
        write: Callable[..., None],
        shape: Callable[[], Shape] = tuple,
    ) -> None:
        with common_name():
            super().__init__(
                "zeros", (), "int64", trainable=False, aggregation="only_first_replica", name=name
            )
        self._read = read
        self._write = write
        self._read_shape = shape
        self._captured = None

    @property
    def value(self) -> tf.Variable:
        now = np.asarray(self._read(), np.int64)
        if now.shape:
            vector = detached(lambda: tf.Variable(now, trainable=False, name="optimizer_state"))
            if not tf.executing_eagerly():  # a trace does not keep it alive
                self._captured = vector
            return vector

        scalar = super().value
        with tf.init_scope():
            if scalar.numpy() != now:
                detached(scalar.assign, now)
        return scalar

    @property
    def shape(self) -> tf.TensorShape:
        return tf.TensorShape(self._read_shape())

    def numpy(self) -> Any:
        return np.asarray(self._read(), np.int64)[()]

    def __reduce__(self) -> tuple[Any, ...]:
        """Makes a copy or a pickle a plain variable."""
        create = functools.partial(
            keras.Variable, dtype="int64", trainable=False, name=self.name.lstrip("~")
        )
        return create, (self.numpy(),)

    def assign(self, value: Any) -> Any:
        if tf.is_symbolic_tensor(value) or (tf.is_tensor(value) and not tf.executing_eagerly()):
            tf.numpy_function(self._write, [value], [])
        else:
            self._write(np.asarray(value))
        return value

    def _restore_from_tensors(self, restored: dict[str, tf.Tensor]) -> None:
        (value,) = restored.values()
        self._write(np.asarray(value), in_order=False)  # a checkpoint has an order of its own


class VariableList:
    """Makes the list.

    It hands out the same objects each time, and creates those that only it needs when first asked.
    """

    def __init__(self, state: OptimizerState) -> None:
        self.state = state
        self._first_steps = weakref.WeakKeyDictionary[ParameterState, keras.Variable]()
        # The states that have been assigned since the extra state last was.
        self._assigned = weakref.WeakSet[ParameterState]()

    def __call__(self) -> list[keras.Variable]:
        state = self.state
        parameters = state.all_parameters
        if new := [
            parameter for parameter in parameters if parameter.state not in self._first_steps
        ]:
            self._add(new)
        return [
            *(state.scalars[name] for name in leading_scalars(state)),
            *(variable for parameter in parameters for variable in parameter.state.variables),
            *(state.scalars[name] for name in trailing_scalars(state)),
            *(self._first_steps[parameter.state] for parameter in parameters),
            *(added.variable for added in state.added.live),
            self._extra_state,
        ]

    def _add(self, parameters: Sequence[Parameter | DeferredParameter]) -> None:
        """Prepares parameters that the list has not had before."""
        created = self._created(lambda: [self._first_step(parameter) for parameter in parameters])
        for parameter, first_step in zip(parameters, created, strict=True):
            self._first_steps[parameter.state] = first_step
            migration.upgrade_when_restored(parameter.state)

    def _created(self, create: Callable[[], Any]) -> Any:
        def in_scope() -> Any:
            # Mirroring across workers needs all of them, and only one may be asking.
            strategy = None if spans_workers(self.state.strategy) else self.state.strategy
            with keras.name_scope(self.state.name), scope(strategy, "CPU:0"):
                return create()

        return detached(in_scope)

    @functools.cached_property
    def _extra_state(self) -> keras.Variable:
        def write(value: Any, in_order: bool = True) -> None:
            assigned = list(self._assigned) if in_order else None
            self._assigned.clear()
            extra_state.write(self.state, value, assigned)

        read = functools.partial(extra_state.read, self.state)
        shape = functools.partial(extra_state.shape, self.state)
        return self._created(lambda: _Proxy(EXTRA_STATE, read, write, shape))

    def _first_step(self, parameter: Parameter | DeferredParameter) -> keras.Variable:
        path = parameter.info.path if isinstance(parameter, Parameter) else parameter.identity.path
        state = self.state
        owner = weakref.ref(parameter.state)  # deferred state is dropped when it goes live

        def read() -> int:
            return min(getattr(owner(), "first_step", 0), state.steps)

        def write(value: Any, in_order: bool = True) -> None:
            try:
                step = STEPS.check(f"{path}_first_step", value)
            except (TypeError, ValueError) as error:
                state.partly_restored = True
                raise ValueError(error) from None
            if parameter_state := owner():
                state.set_first_step(parameter_state, step)
                self._assigned.add(parameter_state)

        # Slots that are split or quantized have other paths. This one then differs too, so that a
        # loss is noticed.
        shards = len(parameter.state.all_shards)
        name = path
        if shards > 1:
            name += f"_in_{shards}_shards"
        if any(slot.quantized for slot in parameter.state.specs.values()):
            name += "_in_int8"
        return _Proxy(valid_name(f"{name}_first_step"), read, write)
