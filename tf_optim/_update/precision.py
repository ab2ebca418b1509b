"""Rounding that loses nothing in the long run: of 16-bit weights and state, and of float32 running
means.
"""

from __future__ import annotations

import math

import tensorflow as tf

from tf_optim.rule import Tensor

HALF = (tf.float16, tf.bfloat16)
FLOATS = (*HALF, tf.float32, tf.float64)
COMPENSATION = "compensation"  # the slot that keeps what rounding has lost of 16-bit weights
# Relative to a value. Rounding to nearest changes a larger increment by under 0.03%.
SMALL_INCREMENT = 2.0**-12


def compute_dtype(dtype: tf.DType) -> tf.DType:
    return tf.float32 if dtype in HALF else dtype


def _round(x: Tensor, dtype: tf.DType) -> Tensor:
    """Rounds `x` to a 16-bit type.

    It passes through integer arithmetic, since XLA may drop a cast that is undone.
    """
    bits = tf.bitcast(tf.cast(x, dtype), tf.uint16)
    # The minimum only turns one NaN into another.
    return tf.bitcast(tf.minimum(bits, tf.constant(0xFFFE, tf.uint16)), dtype)


def join(stored: Tensor, compensation: Tensor) -> Tensor:
    """Returns a 16-bit weight plus what rounding has lost of it so far (Kahan summation).

    The compensation is dropped where it cannot belong to this value: someone has assigned the
    weight.
    """
    wide = tf.cast(stored, tf.float32)
    exact = wide + compensation
    return tf.where(tf.equal(tf.cast(_round(exact, stored.dtype), tf.float32), wide), exact, wide)


def split(exact: Tensor, dtype: tf.DType, random: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Returns a 16-bit weight and its compensation, undoing `join`.

    Given `random_bits`, the compensation is bfloat16.

    It is the sum that is then rounded, to 16 significant bits. A compensation that was rounded
    itself could reach halfway to the next weight, and `join` would drop it.
    """
    if random is not None:
        exact = tf.bitcast(tf.bitwise.left_shift(_high_bits(exact, random, 8), 8), tf.float32)
    stored = _round(exact, dtype)
    rest = exact - tf.cast(stored, tf.float32)
    if random is not None:
        rest = _as_bfloat16(tf.bitwise.right_shift(tf.bitcast(rest, tf.uint32), 16))
    return stored, rest


def _as_bfloat16(bits: Tensor) -> Tensor:
    return tf.bitcast(tf.cast(bits, tf.uint16), tf.bfloat16)


def add_unbiased(x: Tensor, increment: Tensor, step: Tensor) -> Tensor:
    """Returns `x + increment` for a running mean, whose increments fall below what float32 can add
    to it.

    A small increment is dithered by up to half a unit in the last place, so that the sum rounds up
    or down in the right share of steps. The dither is the golden-ratio sequence of the `step`: it
    needs no state, and its errors cancel.
    """
    if x.dtype != tf.float32:
        return x + increment
    phase = tf.cast(tf.cast(step, tf.int64), tf.uint32) * tf.constant(0x9E3779B9, tf.uint32)
    dither = (tf.cast(tf.bitwise.right_shift(phase, 8), tf.float32) * 2.0**-24 - 0.5) * 2.0**-23
    power_of_two = tf.bitcast(
        tf.bitwise.bitwise_and(tf.bitcast(x, tf.int32), 0x7F800000), tf.float32
    )
    small = tf.not_equal(increment, 0.0) & (tf.abs(increment) < SMALL_INCREMENT * power_of_two)
    return x + tf.where(small, increment + dither * power_of_two, increment)


def _mix(x: Tensor) -> Tensor:
    """Hashes a uint32, so that every input bit reaches every output bit
    (MurmurHash3's finalizer).
    """
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = tf.bitwise.bitwise_xor(x, tf.bitwise.right_shift(x, shift)) * tf.constant(
            factor, tf.uint32
        )
    return tf.bitwise.bitwise_xor(x, tf.bitwise.right_shift(x, 16))


def random_bits(x: Tensor, rows: Tensor, step: Tensor, stream: int) -> Tensor:
    """Returns a uint32 for each element of `x`, whose rows are numbered by `rows`.

    It is a hash of the element's place, the step and `stream`. It needs no state, so it is the same
    on every replica, after a resume, and for a row updated alone.
    """
    tail = tuple(x.shape[1:])
    width = math.prod(tail)
    starts = tf.reshape(tf.cast(rows, tf.uint32), (-1, *[1] * len(tail)) if x.shape.rank else ())
    seed = _mix(tf.cast(step, tf.uint32) * 16 + stream)
    # The seed goes in first, or the compiler keeps all the places as a constant, twice the size of
    # the result.
    return _mix(
        seed
        + starts * tf.constant(width, tf.uint32)
        + tf.cast(tf.reshape(tf.range(width), tail), tf.uint32)
    )


def _high_bits(x: Tensor, random: Tensor, dropped: int) -> Tensor:
    """Returns the high bits of float32 `x`, rounded up or down so that the expected value
    is `x`.
    """
    noise = tf.where(
        tf.math.is_finite(x),
        tf.bitwise.right_shift(random, 32 - dropped),
        tf.constant(0, tf.uint32),
    )
    return tf.bitwise.right_shift(tf.bitcast(x, tf.uint32) + noise, dropped)


def round_stochastically(x: Tensor, random: Tensor) -> Tensor:
    """Rounds `x` to bfloat16, by the noise of `random_bits`."""
    return _as_bfloat16(_high_bits(tf.cast(x, tf.float32), random, 16))
