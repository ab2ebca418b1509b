"""Eight-bit state: an int8 code for each value, and a float32 scale for each block of values.

The code is logarithmic, so that a small value keeps its own precision beside a large one. Each block spreads its
codes over just the range that its values have. A value's magnitude is s·f(q) / f(Q), for a level q from 0 to Q:

    f(q) = 2^(q div n) · (1 + (q mod n) / n) - 1

That is a float with n steps in each power of two, shifted so that f(0) = 0. The scale holds the block's largest
magnitude s, with n in its 7 lowest bits. Its sign tells how levels are stored, so a rule need not say what a slot
holds:

- Positive, for a block with a negative value: Q is 126, and the code is q with the value's sign.
- Negative, for any other, such as a mean square: Q is 252, and the code is q - 126. A positive value gets a q of at
  least 1, since rules divide by such values.

With the fewest steps, a signed block spans 2³³ and another 2⁶⁵: a momentum and a second moment then both cover
gradients that are 10⁹ times apart.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from ..rule import Shape, Tensor

BLOCK = 32
LARGEST_CODE = 126  # the codes ±127 mark the encoding of saved format 2
FEWEST_STEPS = 4
STEP_BITS = 0x7F  # of a scale; it is also the most steps
_SMALLEST = 2.0**-125
_LARGEST = 2.0**127
_ONE = 0x3F800000  # the bits of 1.0
_OCTAVE = 2.0**23  # by which the bits of a float32 grow when it doubles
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
    bits = np.array(abs(value), np.float32).view(np.int32) | np.int32(STEP_BITS)
    scale = float(bits.view(np.float32)) if value else 0.0
    return (LARGEST_CODE, -scale) if value >= 0 else (-LARGEST_CODE, scale)


def to_blocks(x: Tensor, by_rows: bool) -> Tensor:
    width = math.prod(x.shape[int(by_rows) :])
    (count,) = scales_shape((width,), by_rows=False)
    size, x = math.ceil(width / count), tf.reshape(x, (-1, width))
    x = tf.pad(x, [[0, 0], [0, count * size - width]]) if count * size > width else x
    return tf.reshape(x, (-1, count, size))


def from_blocks(blocks: Tensor, like: Tensor, by_rows: bool) -> Tensor:
    width, padded = math.prod(like.shape[int(by_rows) :]), math.prod(blocks.shape[1:])
    x = tf.reshape(blocks, (-1, padded))[:, :width] if padded > width else blocks
    return tf.reshape(x, (-1, *like.shape[1:]))


def _magnitude(level: Tensor, steps: Tensor) -> Tensor:
    """f(level). Read as an integer, a float grows by the same amount in each power of two."""
    return tf.bitcast(tf.cast(level * (_OCTAVE / steps), tf.int32) + _ONE, tf.float32) - 1.0


def _octaves(magnitude: Tensor) -> Tensor:
    """The inverse of `_magnitude`, for one step in each power of two."""
    return tf.cast(tf.bitcast(magnitude + 1.0, tf.int32) - _ONE, tf.float32) * (1 / _OCTAVE)


def _top_level(signed: Tensor) -> Tensor:
    return tf.where(signed, float(LARGEST_CODE), 2.0 * LARGEST_CODE)


def decode(codes: Tensor, scales: Tensor) -> Tensor:
    """The values, in float32."""
    by_rows = scales.shape.rank == 2
    q = to_blocks(tf.cast(codes, tf.float32), by_rows)
    scales = tf.reshape(scales, (-1, scales.shape[-1], 1))
    signed = scales > 0
    steps = tf.cast(
        tf.maximum(tf.bitwise.bitwise_and(tf.bitcast(scales, tf.int32), STEP_BITS), FEWEST_STEPS), tf.float32
    )
    levels = tf.where(signed, tf.abs(q), q + LARGEST_CODE)
    fractions = _magnitude(levels, steps) * (1.0 / _magnitude(_top_level(signed), steps))
    return from_blocks(tf.abs(scales) * tf.where(signed & (q < 0), -fractions, fractions), codes, by_rows)


def encode(x: Tensor, by_rows: bool, random_bits: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The codes and the scales. With a uint32 of `random_bits` for each value it rounds stochastically."""
    finite = tf.clip_by_value(tf.cast(x, tf.float32), -_LARGEST, _LARGEST)  # or the whole block is NaN
    blocks = to_blocks(finite, by_rows)
    noise = 0.5
    if random_bits is not None:
        draws = tf.bitcast(tf.bitwise.right_shift(random_bits, 32 - NOISE_BITS), tf.int32)
        noise = to_blocks((tf.cast(draws, tf.float32) + 0.5) * 2.0**-NOISE_BITS, by_rows)

    # Choose each block's levels.
    sizes = tf.abs(blocks)
    signed = tf.reduce_min(blocks, -1, keepdims=True) < 0
    largest = tf.reduce_max(sizes, -1, keepdims=True)
    smallest = tf.reduce_min(tf.where(sizes > 0, sizes, _LARGEST), -1, keepdims=True)
    top = _top_level(signed)
    steps = _steps(largest / smallest, signed)
    scales = _scale(largest, steps)

    # Round each value to one of the two levels around it.
    levels = _octaves(tf.math.divide_no_nan(sizes, scales) * _magnitude(top, steps)) * steps
    signed_codes = tf.where(blocks < 0, -levels, levels)
    unsigned_codes = tf.where(sizes > 0, tf.maximum(levels, 1.0), 0.0) - LARGEST_CODE
    q = tf.floor(tf.where(signed, signed_codes, unsigned_codes) + noise)
    q = tf.clip_by_value(q, -LARGEST_CODE, LARGEST_CODE)
    # A float's cast saturates, which is slow on a CPU. The low bits of this sum are q in two's complement.
    codes = tf.cast(tf.bitcast(q + 1.5 * 2**23, tf.int32), tf.int8)
    scales = tf.where(signed, scales, -scales)
    return from_blocks(codes, x, by_rows), scales[:, :, 0] if by_rows else scales[0, :, 0]


def _steps(spread: Tensor, signed: Tensor) -> Tensor:
    """The most steps in a power of two with which the levels reach from a block's largest value to its smallest."""
    steps = _top_level(signed) / _octaves(spread)
    # Signed values pass through zero, so the smallest is usually small by chance. It is enough if it reaches the
    # first level, which is `steps` times lower than the first power of two. That leaves finer steps for the others.
    for _ in range(3):
        steps = tf.where(signed, LARGEST_CODE / _octaves(spread / tf.maximum(steps, 1.0)), steps)
    return tf.clip_by_value(tf.floor(steps), FEWEST_STEPS, STEP_BITS)


def _scale(largest: Tensor, steps: Tensor) -> Tensor:
    """The float with `steps` in its lowest bits that is nearest to `largest`. It is 0 for 0."""
    steps = tf.cast(steps, tf.int32)
    high_bits = tf.bitwise.bitwise_and(tf.bitcast(largest, tf.int32) - steps + STEP_BITS // 2, ~STEP_BITS)
    return tf.where(largest >= _SMALLEST, tf.bitcast(high_bits + steps, tf.float32), 0.0)
