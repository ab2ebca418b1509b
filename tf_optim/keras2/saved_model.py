"""An optimizer's state in a SavedModel, from which Keras 2 can load a model to train on.

A SavedModel holds only variables, so each of a checkpoint's tensors becomes one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_optim._state.variables import common_name
from tf_optim._utils.scopes import detached
from tf_optim.saving import wrappers
from tf_optim.saving.checkpoint import CheckpointState, Tensors

PREFIX = "state_"


def state_variables(save: Callable[[], Tensors], steps: Callable[[], Any]) -> dict[str, Any]:
    """Returns a copy of the state, as the optimizer's children in a SavedModel."""

    def create() -> dict[str, Any]:
        tensors = save()
        with tf.device("CPU:0"), common_name():
            parts = {PREFIX + name: tf.Variable(x, trainable=False) for name, x in tensors.items()}
            # The object that Keras 2 makes of any saved optimizer must find its own variable.
            count = tf.Variable(steps(), trainable=False, dtype=tf.int64)
        return {"_iterations": count, "_variables": tf.__internal__.tracking.wrap([count]), **parts}

    return detached(create)


class StateReader:
    """Collects those children as TensorFlow restores them, and loads them when it has all.

    `placeholders` returns a tensor of the right type for each.
    """

    def __init__(
        self, placeholders: Callable[[], Tensors], load: Callable[[Tensors], None]
    ) -> None:
        self._placeholders = placeholders
        self._load = load
        self._tensors: Tensors = {}
        self._children: dict[str, CheckpointState] = {}  # a restore holds them only weakly

    def child(self, name: str) -> CheckpointState | None:
        """Returns the object that restores the child `name`, if that is a part of the state."""
        part = name.removeprefix(PREFIX)
        if not name.startswith(PREFIX) or part not in self._placeholders():
            return None
        self._children[part] = wrappers.checkpoint_scalar(
            part, lambda: self._placeholders()[part], self._collect
        )
        return self._children[part]

    def _collect(self, tensors: dict[str, Any]) -> None:
        self._tensors.update(tensors)
        if self._tensors.keys() == self._placeholders().keys():
            complete = self._tensors
            self._tensors = {}
            self._load(complete)


def restore(optimizer: Any, loaded: Any) -> None:
    """Gives an optimizer the state of the object that `load_model` has made of its saved self.

    Keras 2 drops that object, and compiles the model with a new optimizer.
    """
    for name, variable in vars(loaded).items():
        is_state = name.startswith((PREFIX, "loss_scale_"))
        if is_state and (child := optimizer._lookup_dependency(name)):
            child._restore_from_tensors({"VARIABLE_VALUE": tf.convert_to_tensor(variable)})
