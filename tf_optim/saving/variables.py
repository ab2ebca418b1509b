"""`optimizer.variables`: all that a resumed run needs, for Keras's state tree and for tools that copy variables.

The counters and slots come first, as the first release listed them. What the optimizer keeps in Python follows, as
variables that pass on what is assigned to them.
"""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ..arguments import STEPS
from ..scopes import detached, scope, spans_workers
from ..state.optimizer_state import OptimizerState
from ..state.parameter import DeferredParameter, Parameter
from ..state.parameter_state import ParameterState
from ..state.variables import common_name, valid_name
from . import extra_state

# Orbax sorts a state tree's keys, and this variable must be assigned after the slots, which it may update.
EXTRA_STATE = "~extra_state"


class _View(keras.Variable):
    """Integers that come from `read`, in any shape. `assign` calls `write`."""

    def __init__(self, name: str, read: Callable[[], Any], write: Callable[[Any], None]) -> None:
        with common_name():
            super().__init__("zeros", (), "int64", trainable=False, aggregation="only_first_replica", name=name)
        self._read, self._write, self._vector = read, write, None

    @property
    def value(self) -> tf.Variable:
        now, scalar = np.asarray(self._read(), np.int64), super().value
        if now.shape:
            self._vector = detached(lambda: tf.Variable(now, trainable=False, name="optimizer_state"))
            return self._vector
        self._vector = None
        with tf.init_scope():
            if scalar.numpy() != now:
                detached(scalar.assign, now)
        return scalar

    @property
    def shape(self) -> tf.TensorShape:
        return tf.TensorShape(np.shape(self._read()))

    def assign(self, value: Any) -> Any:
        if tf.is_symbolic_tensor(value) or (tf.is_tensor(value) and not tf.executing_eagerly()):
            tf.numpy_function(self._write, [value], [])
        else:
            self._write(np.asarray(value))
        return value

    def _restore_from_tensors(self, restored: dict[str, tf.Tensor]) -> None:
        with warnings.catch_warnings():  # a checkpoint restores variables in an order of its own
            warnings.filterwarnings("ignore", extra_state.NOT_ALL_LOADED)
            self.assign(*restored.values())


class VariableList:
    """Hands out the same objects each time. Those that only this list needs are created when it is first read."""

    def __init__(self, state: OptimizerState) -> None:
        self.state = state
        self._first_steps = weakref.WeakKeyDictionary[ParameterState, keras.Variable]()
        self._assigned = weakref.WeakSet[ParameterState]()  # since the extra state was last assigned

    def __call__(self) -> list[keras.Variable]:
        state, parameters = self.state, self.state.all_parameters
        if new := [each for each in parameters if each.state not in self._first_steps]:
            self._first_steps.update(self._created(lambda: {each.state: self._first_step(each) for each in new}))
        leading, trailing = state.scalar_names
        return [
            *(state.scalars[name] for name in leading),
            *(variable for each in parameters for variable in each.state.variables),
            *(state.scalars[name] for name in trailing),
            *(self._first_steps[each.state] for each in parameters),
            *(each.variable for each in state.added.live),
            self._extra_state,
        ]

    def _created(self, create: Callable[[], Any]) -> Any:
        def in_scope() -> Any:
            # Mirroring across workers needs all of them, and only one may be asking.
            strategy = None if spans_workers(self.state.strategy) else self.state.strategy
            with keras.name_scope(self.state.name), scope(strategy, "CPU:0"):
                return create()

        return detached(in_scope)

    @functools.cached_property
    def _extra_state(self) -> keras.Variable:
        def write(value: Any) -> None:
            extra_state.write(self.state, value, list(self._assigned))
            self._assigned.clear()

        return self._created(lambda: _View(EXTRA_STATE, functools.partial(extra_state.read, self.state), write))

    def _first_step(self, parameter: Parameter | DeferredParameter) -> keras.Variable:
        path = parameter.info.path if isinstance(parameter, Parameter) else parameter.identity.path
        state, owner = self.state, weakref.ref(parameter.state)  # deferred state is dropped when it goes live

        def write(value: Any) -> None:
            step = STEPS.check(f"{path}_first_step", value)
            if own := owner():
                state.set_first_step(own, step)
                self._assigned.add(own)

        return _View(valid_name(f"{path}_first_step"), lambda: getattr(owner(), "first_step", 0), write)
