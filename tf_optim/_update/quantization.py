"""Eight-bit state: an int8 code for each value, and a float32 scale for each block of values.

A code is a small float, so a small value keeps its own precision beside a large one. Each block has
as many mantissa bits, k, as the range of its values leaves. With n = 2ᵏ, the level q stands for the
magnitude s·f(q) / f(Q):

    f(q) = 2^(q div n - 1) · (1 + (q mod n) / n)       from n on
    f(q) = q / n                                       from 1 to n
    f(q) = 2^(q - 1) / n                               below 1

The scale holds the block's largest magnitude s, with k in its 3 lowest bits. Its sign tells how
levels are stored, so a rule need not say what a slot holds:

- Negative, for a block without a negative value, such as a mean square. The code is q - 126, and Q
  is at most 252. Zero has the level 0, and anything else at least 1, since rules divide by such
  values.
- Positive, for any other. The code is q + 14 with the value's sign, Q is at most 112, and zero has
  the code 0. Signed values pass through zero, so k goes by their typical size, and the few far
  below that get the coarse levels below 1.

The top level Q is the highest whose mantissa is 1.75. The levels for one k then include the upper
ones for a lower k, so a block that goes back and forth between the two does not add noise to a slow
average each time.

With 2 bits, a signed block spans 2⁴² and another 2⁶⁴. A momentum and a second moment then both
cover gradients that are 10⁹ times apart.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_optim._update.blocks import layout_of
from tf_optim._utils import mode
from tf_optim.rule import Tensor

LARGEST_CODE = 126  # ±127 are reserved; see `saving.migration.int8`
FEWEST_BITS = 2
_BITS_MASK = 0b111  # of a scale
_COARSE_LEVELS = 14
# A block can have 3, 4, ... mantissa bits while its values lie at most so many powers of two below
# its largest. That is their mean distance in a signed block, where normally distributed values have
# 2.1, and else the greatest.
_SIGNED_DISTANCES = (10.0, 5.0, 4.0, 3.5, -math.inf)
_UNSIGNED_DISTANCES = (31.75, 16.75, 8.75, 4.75, 2.75)
_MANTISSA = 23  # the bits of a float32's
_COUNT_UNIT = 2.0**14  # more than the exponents of a block add up to
_TOP = 1.75
_TOP_BITS = 0x3FE00000  # of that float32
_SMALLEST = 2.0**-125  # between these, a scale and its reciprocal are normal numbers
_LARGEST = 2.0**126
SCALES = "_block_scales"  # follows a slot's name
# A value that already has a code must keep it, so the noise stays further from 0 and 1 than
# float32's errors reach.
NOISE_BITS = 12


def is_quantized(slot: Any) -> bool:
    """Returns whether an array, a tensor or the spec of one holds int8 codes."""
    return bool(tf.as_dtype(slot.dtype) == tf.int8)


def without_scales(slots: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the slots that a rule knows of."""
    scales = {name + SCALES for name, slot in slots.items() if is_quantized(slot)}
    return {name: slot for name, slot in slots.items() if name not in scales}


def constant(value: float) -> tuple[int, float]:
    """Returns the code and the scale of a block whose values are all equal."""
    bits = np.array(abs(value), np.float32).view(np.int32) & ~_BITS_MASK | 4
    scale = float(np.array(bits, np.int32).view(np.float32)) if value else 0.0
    # With 4 mantissa bits, the top level is 252, or 108 in a signed block.
    return (LARGEST_CODE, -scale) if value >= 0 else (-108 - _COARSE_LEVELS, scale)


class _Run(NamedTuple):
    """A run of levels with one number of mantissa bits.

    Here levels count from zero's, and end at the value 1.75.

    Read as integers, such floats are evenly spaced, so a shift converts between them and levels.
    """

    top: Tensor  # its highest level
    top_bits: Tensor  # that level's value, read as an integer
    shift: Tensor
    bottom: Tensor  # the lowest power of two, which starts here, is stretched to start at 0

    def values(self, levels: Tensor) -> Tensor:
        value = _as_float(self.top_bits - tf.bitwise.left_shift(self.top - levels, self.shift))
        return tf.minimum(value, 2.0 * (value - self.bottom))

    def round(self, values: Tensor, noise: Tensor) -> Tensor:
        """Returns one of the two levels around each value. `noise` has `NOISE_BITS` + 1 bits."""
        distance = self.top_bits - _as_integer(tf.maximum(values, 0.5 * values + self.bottom))
        distance += tf.bitwise.left_shift(noise, self.shift - NOISE_BITS - 1)
        below_top = tf.bitwise.right_shift(tf.maximum(distance, 0), self.shift)
        return tf.maximum(self.top - below_top, 0)  # a NaN gets a valid level too

    def where(self, condition: Tensor, other: _Run) -> _Run:
        return _Run(
            *(tf.where(condition, first, second) for first, second in zip(self, other, strict=True))
        )


def _as_float(bits: Tensor) -> Tensor:
    return tf.bitcast(bits, tf.float32)


def _as_integer(x: Tensor) -> Tensor:
    return tf.bitcast(x, tf.int32)


def _runs(scales: Tensor) -> tuple[Tensor, _Run, _Run]:
    """Returns whether each block is signed, its fine levels, and the coarse ones below them, which
    only a signed block uses.
    """
    signed = scales > 0
    bits = tf.maximum(tf.bitwise.bitwise_and(_as_integer(scales), _BITS_MASK), FEWEST_BITS)
    shift = _MANTISSA - bits
    quarter = tf.bitwise.left_shift(1, bits - 2)
    limit = tf.where(signed, LARGEST_CODE - _COARSE_LEVELS, 2 * LARGEST_CODE)
    count = tf.bitwise.bitwise_and(limit + quarter, -4 * quarter) - quarter
    bottom = _TOP_BITS - tf.bitwise.left_shift(count, shift)
    fine = _Run(count + tf.where(signed, _COARSE_LEVELS, 0), _TOP_BITS, shift, _as_float(bottom))

    # They end at the first fine level, whose value is 2·bottom / n.
    top = _COARSE_LEVELS + 1
    top_bits = bottom + tf.bitwise.left_shift(1 - bits, _MANTISSA)
    return signed, fine, _Run(top, top_bits, _MANTISSA, _as_float(top_bits - (top << _MANTISSA)))


def _for_each_value(scales: Tensor, never: Tensor) -> Tensor:
    """Returns the scales, which on a GPU seem to differ within a block.

    XLA would launch further kernels there for what follows from each block's scale. `never` is
    false for each value, which XLA cannot tell.
    """
    return tf.where(never, 0.0, scales) if mode.current().xla_on_gpu else scales


def decode(codes: Tensor, scales: Tensor) -> Tensor:
    """Returns the values, in float32."""
    layout = layout_of(codes, by_rows=scales.shape.rank == 2)
    q = layout.arranged(tf.cast(codes, tf.int32))
    scales = _for_each_value(layout.spread(scales), never=q < -LARGEST_CODE - 1)
    signed, fine, coarse = _runs(scales)
    levels = tf.where(signed, tf.abs(q), q + LARGEST_CODE)
    sizes = coarse.where(signed & (levels <= _COARSE_LEVELS), fine).values(levels)
    # XLA keeps the result of a division by a tensor of this size. After a product it would decode
    # again for each use.
    divisor = _TOP / tf.abs(scales)
    return layout.restored(sizes / tf.where(signed & (q < 0), -divisor, divisor))


def encode(
    x: Tensor, by_rows: bool, random_bits: Tensor | None = None, scales: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the codes and the scales.

    With a uint32 of `random_bits` for each value it rounds stochastically. `scales` is the result
    of `scales_for`, if the caller has it already.
    """
    layout = layout_of(x, by_rows)
    values = layout.arranged(_finite(x))
    noise = tf.constant(1 << NOISE_BITS)
    if random_bits is not None:
        draws = _as_integer(tf.bitwise.right_shift(random_bits, 31 - NOISE_BITS))
        noise = layout.arranged(tf.bitwise.bitwise_or(draws, 1))

    if scales is None:
        (scales,) = scales_for([x], by_rows)
    spread = _for_each_value(layout.spread(scales), never=tf.equal(noise, 0))
    signed, fine, coarse = _runs(spread)
    sizes = tf.abs(values) * tf.math.divide_no_nan(_TOP, tf.abs(spread))
    levels = coarse.where(signed & (sizes < _as_float(coarse.top_bits)), fine).round(sizes, noise)
    signed_codes = tf.where(values < 0, -levels, levels)
    unsigned_codes = tf.where(values > 0, tf.maximum(levels, 1), 0) - LARGEST_CODE
    codes = tf.cast(tf.where(signed, signed_codes, unsigned_codes), tf.int8)
    return layout.restored(codes), scales


def _finite(x: Tensor) -> Tensor:
    """Returns `x` in float32 and without infinities, which would make their whole block NaN."""
    return tf.clip_by_value(tf.cast(x, tf.float32), -_LARGEST, _LARGEST)


def scales_for(slots: Sequence[Tensor], by_rows: bool) -> list[Tensor]:
    """Returns the scales for the values of some slots of one shape."""
    layout = layout_of(slots[0], by_rows)
    blocks = tf.stack([layout.by_block(layout.arranged(_finite(x))) for x in slots])
    nonzero = tf.not_equal(blocks, 0.0)
    largest = tf.reduce_max(tf.abs(blocks), -1)
    lowest = tf.reduce_min(tf.where(nonzero, blocks, _LARGEST), -1)
    # One sum gives both the number of nonzero values and the total of their exponents.
    exponents = tf.cast(tf.bitwise.right_shift(_as_integer(tf.abs(blocks)), _MANTISSA), tf.float32)
    total = tf.reduce_sum(tf.where(nonzero, exponents + _COUNT_UNIT, 0.0), -1)
    summaries = zip(*map(tf.unstack, (largest, lowest, total)), strict=True)
    scales = [_scales(*summary) for summary in summaries]
    return scales if by_rows else [x[0] for x in scales]


def _scales(largest: Tensor, lowest: Tensor, total: Tensor) -> Tensor:
    """Returns each block's scale, given its largest size and its lowest nonzero value.

    `total` is the sum of its nonzero values' exponents, each with `_COUNT_UNIT` added.
    """
    signed = lowest < 0
    mean_exponent = total / tf.maximum(tf.floor(total / _COUNT_UNIT), 1.0) - _COUNT_UNIT
    distance = _log2(largest) - tf.where(signed, mean_exponent + 0.5, _log2(lowest))

    bits = FEWEST_BITS
    for limits in zip(_SIGNED_DISTANCES, _UNSIGNED_DISTANCES, strict=True):
        bits += tf.cast(distance <= tf.where(signed, *limits), tf.int32)
    scales = _as_float(tf.bitwise.bitwise_and(_as_integer(largest), ~_BITS_MASK) + bits)
    scales = tf.where(largest >= _SMALLEST, scales, 0.0)
    return tf.where(signed, scales, -scales)


def _log2(x: Tensor) -> Tensor:
    """Returns roughly the logarithm of `x`, with the offset that a float32's exponent has."""
    return tf.cast(_as_integer(x), tf.float32) * 2.0**-_MANTISSA
