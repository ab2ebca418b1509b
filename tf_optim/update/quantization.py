"""Eight-bit state: an int8 code for each value, and a float32 scale for each block of values.

The two encodings are FlashOptim's. A block picks one by its own signs, so a rule need not say what its slots hold.

- With a negative value, the scale is s = max|x|, the code is q = 254·x / (s + |x|), and x = s·q / (254 - |q|).
- With none, as in a mean square, the scale is -s, the code is q - 128 for q = 255·√(x/s), and x = s·(q/255)².
  A positive value gets a q of at least 1, since rules divide by such values.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from ..rule import Shape, Tensor

BLOCK = 32
LARGEST_CODE = 127
SCALES = "_block_scales"  # follows a slot's name
# A value that already has a code must keep it, so the noise stays further from 0 and 1 than float32's errors reach.
NOISE_BITS = 12


def is_quantized(slot: Any) -> bool:
    """Of an array, a tensor or the spec of one."""
    return bool(tf.as_dtype(slot.dtype) == tf.int8)


def without_scales(slots: Mapping[str, Any]) -> dict[str, Any]:
    """The slots that a rule knows of."""
    scales = {name + SCALES for name, slot in slots.items() if is_quantized(slot)}
    return {name: slot for name, slot in slots.items() if name not in scales}


def scales_shape(shape: Shape, by_rows: bool) -> Shape:
    """Blocks `by_rows` never span two rows. Values that `BLOCK` does not divide go in larger blocks, not in more."""
    return (*shape[:by_rows], max(1, math.prod(shape[by_rows:]) // BLOCK))


def constant(value: float) -> tuple[int, float]:
    """The code and the scale of a block whose values are all equal."""
    return LARGEST_CODE if value >= 0 else -LARGEST_CODE, 0.0 - value


def _to_blocks(x: Tensor, by_rows: bool) -> Tensor:
    width = math.prod(x.shape[int(by_rows) :])
    (count,) = scales_shape((width,), by_rows=False)
    size, x = math.ceil(width / count), tf.reshape(x, (-1, width))
    x = tf.pad(x, [[0, 0], [0, count * size - width]]) if count * size > width else x
    return tf.reshape(x, (-1, count, size))


def _from_blocks(blocks: Tensor, like: Tensor, by_rows: bool) -> Tensor:
    width, padded = math.prod(like.shape[int(by_rows) :]), math.prod(blocks.shape[1:])
    x = tf.reshape(blocks, (-1, padded))[:, :width] if padded > width else blocks
    return tf.reshape(x, (-1, *like.shape[1:]))


def decode(codes: Tensor, scales: Tensor) -> Tensor:
    """The values, in float32."""
    by_rows = scales.shape.rank == 2
    q, s = _to_blocks(tf.cast(codes, tf.float32), by_rows), tf.reshape(scales, (-1, scales.shape[-1], 1))
    fractions = tf.where(s > 0, q / (254.0 - tf.abs(q)), tf.square((q + 128.0) * (1 / 255)))
    return _from_blocks(tf.abs(s) * fractions, codes, by_rows)


def encode(x: Tensor, by_rows: bool, random_bits: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The codes and the scales. With a uint32 of `random_bits` for each value it rounds stochastically."""
    finite = tf.clip_by_value(tf.cast(x, tf.float32), tf.float32.min, tf.float32.max)  # or the whole block is NaN
    blocks, noise = _to_blocks(finite, by_rows), 0.5
    if random_bits is not None:
        steps = tf.bitcast(tf.bitwise.right_shift(random_bits, 32 - NOISE_BITS), tf.int32)
        noise = _to_blocks((tf.cast(steps, tf.float32) + 0.5) * 2.0**-NOISE_BITS, by_rows)
    low, high = tf.reduce_min(blocks, -1, keepdims=True), tf.reduce_max(blocks, -1, keepdims=True)
    s = tf.where(low < 0, tf.maximum(high, -low), 0.0 - high)
    t = tf.math.divide_no_nan(blocks, tf.abs(s))
    roots = tf.where(blocks > 0, tf.maximum(255.0 * tf.sqrt(t), 1.0), 0.0)
    q = tf.floor(tf.where(s > 0, 254.0 * t / (1.0 + tf.abs(t)), roots - 128.0) + noise)
    # A float's cast saturates, which is slow on a CPU. The low bits of this sum are q in two's complement.
    codes = tf.cast(tf.bitcast(q + 1.5 * 2**23, tf.int32), tf.int8)
    return _from_blocks(codes, x, by_rows), s[:, :, 0] if by_rows else s[0, :, 0]
