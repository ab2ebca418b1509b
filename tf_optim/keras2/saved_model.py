"""An optimizer's state in a SavedModel, from which Keras 2 can load a model to train on.

A SavedModel holds only variables, so each of a checkpoint's tensors becomes one.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_optim._state.optimizer_state import OptimizerState
from tf_optim._state.variables import common_name
from tf_optim._utils.scopes import detached
from tf_optim.saving import loader, packing, saver, wrappers
from tf_optim.saving.checkpoint import CheckpointState

PREFIX = "state_"


def state_variables(state: OptimizerState) -> dict[str, Any]:
    """Returns a copy of the state, as the optimizer's children in a SavedModel."""

    def create() -> dict[str, Any]:
        tensors = packing.to_tensors(saver.save(state))
        with tf.device("CPU:0"), common_name():
            parts = {PREFIX + name: tf.Variable(x, trainable=False) for name, x in tensors.items()}
            # The object that Keras 2 makes of any saved optimizer must find its own variable.
            count = tf.Variable(state.calls, trainable=False, dtype=tf.int64)
        return {"_iterations": count, "_variables": tf.__internal__.tracking.wrap([count]), **parts}

    return detached(create)


class StateReader:
    """Collects those children as TensorFlow restores them, and loads them when it has all."""

    def __init__(self, state: OptimizerState) -> None:
        self._state = state
        self._tensors: dict[str, tf.Tensor] = {}

    def child(self, name: str) -> CheckpointState | None:
        """Returns the object that restores the child `name`, if that is a part of the state."""
        part = name.removeprefix(PREFIX)
        if not name.startswith(PREFIX) or part not in packing.placeholders():
            return None
        child = wrappers.checkpoint_scalar(
            part, lambda: packing.placeholders()[part], self._collect
        )
        self._state.checkpoint_children.append(child)
        return child

    def _collect(self, tensors: dict[str, Any]) -> None:
        self._tensors.update(tensors)
        if self._tensors.keys() == packing.placeholders().keys():
            saved = packing.from_tensors(self._tensors)
            self._tensors = {}
            loader.restore(self._state, saved)


def restore(optimizer: Any, loaded: Any) -> None:
    """Gives an optimizer the state of the object that `load_model` has made of its saved self.

    Keras 2 drops that object, and compiles the model with a new optimizer.
    """
    for name, variable in vars(loaded).items():
        is_state = name.startswith((PREFIX, "loss_scale_"))
        if is_state and (child := optimizer._lookup_dependency(name)):
            child._restore_from_tensors({"VARIABLE_VALUE": tf.convert_to_tensor(variable)})
