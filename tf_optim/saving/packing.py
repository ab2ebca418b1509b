"""A snapshot as a few flat tensors, or as bytes: for containers that have a fixed set of keys."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim._utils.schema import Items, Name, SavedShape, Schema, validated
from tf_optim.saving.manifest import PACKED_TYPES, WHAT, PackedType, encode, parse, version_of
from tf_optim.saving.reading import SavedState
from tf_optim.saving.snapshot import Snapshot

# A checkpoint that lacks one of the keys cannot be read, so int8 has none: its bytes lead the int64
# tensor.
_KEYS = tuple(dtype for dtype in PACKED_TYPES if dtype != "int8")


class _Packed(Schema, extra="allow"):
    """The key that packing adds to a manifest of any format: each array's name, type and shape."""

    layout: Items[tuple[Name, PackedType, SavedShape]]

    @classmethod
    def parse(cls, text: bytes) -> _Packed:
        data = parse(text)
        version_of(data)  # a newer format may pack in another way
        return validated(cls, data, WHAT)

    def count(self, dtype: str) -> int:
        """Returns how many values of a type there are."""
        return sum(math.prod(shape) for _, its_dtype, shape in self.layout if its_dtype == dtype)


def _laid_out(snapshot: Snapshot) -> tuple[bytes, dict[str, tf.Tensor]]:
    """Returns the manifest with its `layout`, and the arrays in the types in which they
    are packed.
    """
    tensors = {}
    for name, value in snapshot.arrays().items():
        if not isinstance(value, tf.TensorSpec):  # which stands in where only the size is wanted
            value = tf.convert_to_tensor(value)
        if value.dtype.name not in PACKED_TYPES:
            value = tf.cast(value, tf.int64)
        tensors[name] = value
    layout = [[name, x.dtype.name, list(x.shape)] for name, x in tensors.items()]
    return encode({**snapshot.manifest(), "layout": layout}), tensors


def to_tensors(snapshot: Snapshot) -> dict[str, tf.Tensor]:
    """Returns the manifest, and one flat tensor for each type."""
    with tf.device("CPU:0"):
        manifest, tensors = _laid_out(snapshot)
        parts: dict[str, list[tf.Tensor]] = {dtype: [] for dtype in PACKED_TYPES}
        for x in tensors.values():
            parts[x.dtype.name].append(tf.reshape(x, [-1]))

        if codes := parts["int8"]:
            padding = tf.zeros([-sum(x.shape[0] for x in codes) % 8], tf.int8)
            by_word = tf.reshape(tf.concat([*codes, padding], 0), (-1, 8))
            parts["int64"].insert(0, tf.bitcast(by_word, tf.int64))

        packed = {"manifest": tf.constant(manifest)}
        for dtype in _KEYS:
            # MaxShardSizePolicy leaves out an empty tensor, and the checkpoint cannot then be read.
            packed[dtype] = tf.concat([*parts[dtype], tf.zeros([1], dtype)], 0)
    return packed


def placeholders() -> dict[str, tf.Tensor]:
    """Returns the keys and types of `to_tensors`."""
    with tf.device("CPU:0"):
        return {"manifest": tf.constant(""), **{dtype: tf.zeros([1], dtype) for dtype in _KEYS}}


def from_tensors(tensors: Mapping[str, tf.Tensor]) -> SavedState:
    """Reads what `to_tensors` has returned, without copying it."""
    text = tensors["manifest"].numpy()
    packed = _Packed.parse(text if isinstance(text, bytes) else b"")

    flat = {}
    for dtype in map(tf.as_dtype, _KEYS):
        # NumPy cannot share the memory of a bfloat16 tensor, but it can that of the same bits as
        # integers.
        bits = tf.bitcast(tensors[dtype.name], f"int{8 * dtype.size}")
        flat[dtype.name] = np.asarray(bits).view(dtype.as_numpy_dtype)

    codes = packed.count("int8")
    words, flat["int64"] = np.split(flat["int64"].reshape(-1), [(codes + 7) // 8])
    flat["int8"] = words.view(np.int8)[:codes]
    return _unpacked(packed, flat)


def byte_count(snapshot: Snapshot) -> int:
    """Returns the size of the buffer that `write_bytes` needs."""
    manifest, tensors = _laid_out(snapshot)
    return (
        len(manifest)
        + 1
        + sum(int(x.shape.num_elements() * x.dtype.size) for x in tensors.values())
    )


def write_bytes(snapshot: Snapshot, buffer: Any) -> None:
    """Fills an array of uint8: the manifest on a line of its own, then the arrays, type by type."""
    manifest, tensors = _laid_out(snapshot)
    arrays = (
        x.numpy() for dtype in PACKED_TYPES for x in tensors.values() if x.dtype.name == dtype
    )
    start = 0
    for array in itertools.chain([np.frombuffer(manifest + b"\n", np.uint8)], arrays):
        buffer[start : start + array.nbytes] = np.ravel(array).view(np.uint8)
        start += array.nbytes


def from_bytes(data: bytes) -> SavedState:
    """Reads what `write_bytes` has written."""
    text, _, rest = data.partition(b"\n")
    packed = _Packed.parse(text)
    flat = {}
    start = 0
    for dtype in map(tf.as_dtype, PACKED_TYPES):
        count = packed.count(dtype.name)
        if start + count * dtype.size > len(rest):
            raise ValueError(f"{WHAT} lists more {dtype.name} values than were saved.")
        flat[dtype.name] = np.frombuffer(rest, dtype.as_numpy_dtype, count, start)
        start += count * dtype.size
    return _unpacked(packed, flat)


def _unpacked(packed: _Packed, flat: Mapping[str, Any]) -> SavedState:
    """Cuts the `flat` arrays into views of the shapes that the layout gives."""
    arrays = {}
    used = dict.fromkeys(PACKED_TYPES, 0)
    for name, dtype, shape in packed.layout:
        start = used[dtype]
        used[dtype] += math.prod(shape)
        try:
            arrays[name] = flat[dtype].reshape(-1)[start : used[dtype]].reshape(shape)
        except ValueError:
            raise ValueError(
                f"{WHAT} gives {name!r} the shape {shape}, which the saved values do not fill."
            ) from None
    if longer := [dtype for dtype, count in used.items() if flat[dtype].size > count + 1]:
        raise ValueError(f"{WHAT} lists fewer {longer[0]} values than were saved.")
    return SavedState(packed.model_extra, arrays)
