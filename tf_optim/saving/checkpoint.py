"""An optimizer's state in a `tf.train.Checkpoint`.

A checkpoint matches variables by their place in the object graph, which would give state to the wrong
variable whenever the order differs. So the state is one object, with the manifest and one flat tensor for
each type, and is restored through the same matching as in every other container.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from .snapshot import SavedState, Snapshot

_TYPES = ("int64", "float16", "bfloat16", "float32", "float64")


class CheckpointState(tf.Module):
    """Implements the hooks that TensorFlow's `Trackable` offers to its subclasses."""

    def __init__(self, take: Callable[[], Snapshot], restore: Callable[[SavedState], None]) -> None:
        super().__init__(name="state")
        self._take, self._restore = take, restore

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        snapshot = self._take()
        with tf.device("CPU:0"):
            tensors = {name: tf.convert_to_tensor(value) for name, value in snapshot.arrays().items()}
            layout = [[name, x.dtype.name, list(x.shape)] for name, x in tensors.items()]
            packed = {"manifest": tf.constant(json.dumps({**snapshot.manifest(), "layout": layout}))}
            for dtype in _TYPES:
                parts = [tf.reshape(x, [-1]) for x in tensors.values() if x.dtype.name == dtype]
                packed[dtype] = tf.concat([tf.zeros([0], dtype), *parts], 0)
        return packed

    def _restore_from_tensors(self, restored: dict[str, tf.Tensor]) -> None:
        if not tf.executing_eagerly():
            raise RuntimeError("Restore a tf_optim optimizer's checkpoint outside `tf.function`.")
        manifest = json.loads(restored["manifest"].numpy())
        flat, used = {dtype: np.asarray(restored[dtype]) for dtype in _TYPES}, dict.fromkeys(_TYPES, 0)
        arrays = {}
        for name, dtype, shape in manifest.get("layout", ()):
            start, used[dtype] = used[dtype], used[dtype] + math.prod(shape)
            arrays[name] = flat[dtype][start : used[dtype]].reshape(shape)
        self._restore(SavedState(manifest, arrays.__getitem__))

    def _copy_trackable_to_cpu(self, object_map: dict[Any, Any]) -> None:
        """For asynchronous checkpoints: a stand-in that holds the present values."""
        held = self._take().copy()
        copy = object_map.get(self) or CheckpointState(self._take, self._restore)
        copy._take = lambda: held
        object_map[self] = copy
