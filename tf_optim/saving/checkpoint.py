"""State in a `tf.train.Checkpoint`.

A checkpoint matches variables by their place in the object graph, which would give state to the
wrong variable whenever the order differs. So an optimizer's state is one object, with the manifest
and one flat tensor for each type, and is restored through the same matching as in every other
container.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import tensorflow as tf

Tensors: TypeAlias = dict[str, tf.Tensor]


class CheckpointState(tf.Module):
    """Implements the hooks that TensorFlow's `Trackable` offers to its subclasses."""

    def __init__(self, save: Callable[[], Tensors], restore: Callable[[Tensors], None]) -> None:
        super().__init__(name="state")
        self._save = save
        self._restore = restore
        # A restore serializes too, only to learn the keys and types. While this is set, it stands
        # in for `save`.
        self.placeholders: Callable[[], Tensors] | None = None
        self.was_found = False  # in the checkpoint that is being restored

    def _serialize_to_tensors(self) -> Tensors:
        return (self.placeholders or self._save)()

    def _restore_from_tensors(self, restored: Tensors) -> None:
        self.placeholders = None
        if not tf.executing_eagerly():
            raise RuntimeError("Restore a tf_optim optimizer's checkpoint outside `tf.function`.")
        self._restore(restored)

    @tf.autograph.experimental.do_not_convert
    def _copy_trackable_to_cpu(self, object_map: dict[Any, Any]) -> None:
        """Gives an asynchronous checkpoint a stand-in that holds the present values.

        From the second save on, TensorFlow runs one trace of this. Python must run each time, since
        the state may have gained variables.
        """
        if self not in object_map:
            object_map[self] = CheckpointState(dict, self._restore)
        copy = object_map[self]

        def hold() -> None:
            copy._save = dict  # frees the last save's tensors
            copy._save = self._save().copy

        tf.py_function(hold, [], [])
