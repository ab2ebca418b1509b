"""A snapshot as a few flat tensors, or as bytes: for containers that have a fixed set of keys."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim.saving.manifest import PACKED_TYPES, WHAT, Manifest, parse
from tf_optim.saving.snapshot import SavedState, Snapshot

# A checkpoint that lacks one of the keys cannot be read, so int8 has none: its bytes lead the int64 tensor.
_KEYS = tuple(dtype for dtype in PACKED_TYPES if dtype != "int8")


def _laid_out(snapshot: Snapshot) -> tuple[bytes, dict[str, tf.Tensor]]:
    """The manifest with its `layout`, and the arrays in the types in which they are packed."""
    tensors = {
        name: x if isinstance(x, tf.TensorSpec) else tf.convert_to_tensor(x) for name, x in snapshot.arrays().items()
    }
    tensors = {name: x if x.dtype.name in PACKED_TYPES else tf.cast(x, tf.int64) for name, x in tensors.items()}
    layout = [[name, x.dtype.name, list(x.shape)] for name, x in tensors.items()]
    return json.dumps({**snapshot.manifest(), "layout": layout}).encode(), tensors


def to_tensors(snapshot: Snapshot) -> dict[str, tf.Tensor]:
    """The manifest, and one flat tensor for each type."""
    with tf.device("CPU:0"):
        manifest, tensors = _laid_out(snapshot)
        packed = {"manifest": tf.constant(manifest)}
        parts = {key: [tf.reshape(x, [-1]) for x in tensors.values() if x.dtype.name == key] for key in PACKED_TYPES}
        if parts["int8"]:
            padding = tf.zeros([-sum(x.shape[0] for x in parts["int8"]) % 8], tf.int8)
            parts["int64"].insert(0, tf.bitcast(tf.reshape(tf.concat([*parts["int8"], padding], 0), (-1, 8)), tf.int64))
        for dtype in _KEYS:
            # MaxShardSizePolicy leaves out an empty tensor, and the checkpoint cannot then be read.
            packed[dtype] = tf.concat([*parts[dtype], tf.zeros([1], dtype)], 0)
    return packed


def placeholders() -> dict[str, tf.Tensor]:
    """The keys and types of `to_tensors`."""
    with tf.device("CPU:0"):
        return {"manifest": tf.constant(""), **{dtype: tf.zeros([1], dtype) for dtype in _KEYS}}


def from_tensors(tensors: Mapping[str, tf.Tensor]) -> SavedState:
    text = tensors["manifest"].numpy()
    # NumPy cannot share the memory of a bfloat16 tensor, but it can that of the same bits as integers.
    bits = {dtype: tf.bitcast(tensors[dtype], f"int{8 * tf.as_dtype(dtype).size}") for dtype in _KEYS}
    flat = {dtype: np.asarray(x).view(tf.as_dtype(dtype).as_numpy_dtype) for dtype, x in bits.items()}
    manifest = parse(text if isinstance(text, bytes) else b"")
    codes = _count(manifest, "int8")
    words, flat["int64"] = np.split(flat["int64"].reshape(-1), [(codes + 7) // 8])
    return _unpacked(manifest, {**flat, "int8": words.view(np.int8)[:codes]})


def _count(manifest: Manifest, dtype: str) -> int:
    return sum(math.prod(shape) for _, own, shape in manifest.layout if own == dtype)


def byte_count(snapshot: Snapshot) -> int:
    """What `write_bytes` needs."""
    manifest, tensors = _laid_out(snapshot)
    return len(manifest) + 1 + sum(int(x.shape.num_elements() * x.dtype.size) for x in tensors.values())


def write_bytes(snapshot: Snapshot, buffer: Any) -> None:
    """Into an array of uint8: the manifest on a line of its own, then the arrays, type by type."""
    manifest, tensors = _laid_out(snapshot)
    arrays = (x.numpy() for dtype in PACKED_TYPES for x in tensors.values() if x.dtype.name == dtype)
    start = 0
    for array in itertools.chain([np.frombuffer(manifest + b"\n", np.uint8)], arrays):
        buffer[start : start + array.nbytes] = np.ravel(array).view(np.uint8)
        start += array.nbytes


def from_bytes(data: bytes) -> SavedState:
    text, _, rest = data.partition(b"\n")
    manifest, flat, start = parse(text), {}, 0
    for dtype in map(tf.as_dtype, PACKED_TYPES):
        count = _count(manifest, dtype.name)
        if start + count * dtype.size > len(rest):
            raise ValueError(f"{WHAT} lists more {dtype.name} values than were saved.")
        flat[dtype.name] = np.frombuffer(rest, dtype.as_numpy_dtype, count, start)
        start += count * dtype.size
    return _unpacked(manifest, flat)


def _unpacked(manifest: Manifest, flat: Mapping[str, Any]) -> SavedState:
    """The arrays are views of the `flat` ones."""
    arrays, used = {}, dict.fromkeys(PACKED_TYPES, 0)
    for name, dtype, shape in manifest.layout:
        start, used[dtype] = used[dtype], used[dtype] + math.prod(shape)
        try:
            arrays[name] = flat[dtype].reshape(-1)[start : used[dtype]].reshape(shape)
        except ValueError:
            raise ValueError(f"{WHAT} gives {name!r} the shape {shape}, which the saved values do not fill.") from None
    if longer := [dtype for dtype, count in used.items() if flat[dtype].size > count + 1]:
        raise ValueError(f"{WHAT} lists fewer {longer[0]} values than were saved.")
    return SavedState(manifest, arrays)
