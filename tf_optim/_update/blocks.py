"""Divides the values of an int8 slot into the blocks that share a scale.

A block has 32 values. Where 32 does not divide a row, or the whole slot, blocks are larger instead
of more, and the last ones are filled up with zeros.
"""

from __future__ import annotations

import math

import tensorflow as tf

from tf_optim._utils import mode, segments
from tf_optim.rule import Shape, Tensor

SCALE_BLOCK = 32
_LARGEST_BLOCK = 2 * SCALE_BLOCK
_IN_PACK_ROW = segments.BLOCK // SCALE_BLOCK


def width_of(shape: Shape, by_rows: bool) -> int:
    """Returns the number of values that are divided into blocks: those of one row, or all."""
    return math.prod(shape[1:] if by_rows else shape)


def _count(width: int) -> int:
    return max(1, width // SCALE_BLOCK)


def scales_shape(shape: Shape, by_rows: bool) -> Shape:
    """Returns the shape of a slot's scales. Blocks `by_rows` never span two rows."""
    count = _count(width_of(shape, by_rows))
    return (shape[0], count) if by_rows else (count,)


def layout_of(x: Tensor, by_rows: bool) -> EvenLayout | UnevenLayout:
    """Returns the blocks of a slot, or of the pack whose kernel is being traced or run."""
    pack = segments.current()
    if pack and pack.widths is not None:
        return UnevenLayout(pack.firsts, pack.widths)
    return EvenLayout(tuple(x.shape), by_rows)


class EvenLayout:
    """Blocks of one size.

    The values are arranged by row and block, and a block's number broadcasts against them.
    """

    def __init__(self, shape: Shape, by_rows: bool) -> None:
        self._shape = shape
        self._width = width_of(shape, by_rows)
        self._count = _count(self._width)
        self._size = math.ceil(self._width / self._count)
        self._padding = self._count * self._size - self._width

    def arranged(self, x: Tensor) -> Tensor:
        """Returns the values in the form in which they are encoded and decoded."""
        x = tf.reshape(x, (-1, self._width))
        if self._padding:
            x = tf.pad(x, [[0, 0], [0, self._padding]])
        return tf.reshape(x, (-1, self._count, self._size))

    def restored(self, values: Tensor) -> Tensor:
        """Returns `arranged` values in the slot's shape again."""
        if self._padding:
            values = tf.reshape(values, (-1, self._width + self._padding))[:, : self._width]
        return tf.reshape(values, (-1, *self._shape[1:]))

    def by_block(self, values: Tensor) -> Tensor:
        """Returns `arranged` values with each block along the last axis."""
        return values

    def spread(self, numbers: Tensor) -> Tensor:
        """Returns a number for each block in a shape that broadcasts against `arranged` values."""
        return tf.reshape(numbers, (-1, self._count, 1))


class UnevenLayout:
    """The blocks of a pack whose variables have blocks of different sizes.

    It has the methods of `EvenLayout`, but the values stay where they are.

    A variable keeps the blocks that it would have by itself, so saved state does not depend on
    packs. Its scales follow one another from its first row of the pack, each of which holds four.

    Args:
        firsts: for each row of the pack, its variable's first row.
        widths: for each row, its variable's `coded_width`, or 0 if it is unused.
    """

    def __init__(self, firsts: Tensor, widths: Tensor) -> None:
        self._first = firsts[:, None]
        self._row = tf.range(tf.size(firsts))[:, None] - self._first
        self._width = tf.maximum(widths[:, None], SCALE_BLOCK)
        self._count = self._width // SCALE_BLOCK
        self._size = (self._width + self._count - 1) // self._count

    def arranged(self, x: Tensor) -> Tensor:
        return x

    def restored(self, values: Tensor) -> Tensor:
        return values

    def by_block(self, values: Tensor) -> Tensor:
        block = self._row * _IN_PACK_ROW + tf.range(_IN_PACK_ROW)
        offset = block % self._count * self._size
        start = self._first * segments.BLOCK + block // self._count * self._width + offset
        length = tf.minimum(self._size, self._width - offset)
        places = tf.range(_LARGEST_BLOCK)
        taken = _take(values, start[..., None] + places)
        return tf.where(places < length[..., None], taken, tf.zeros((), values.dtype))

    def spread(self, numbers: Tensor) -> Tensor:
        place = self._row * segments.BLOCK + tf.range(segments.BLOCK)
        widths_before = _quotient(place, self._width)
        in_width = _quotient(place - widths_before * self._width, self._size)
        return _take(numbers, self._first * _IN_PACK_ROW + widths_before * self._count + in_width)


def _quotient(x: Tensor, divisor: Tensor) -> Tensor:
    """Returns `x // divisor` for integers below 2²⁰. A CPU has vector instructions only
    for floats.
    """
    return tf.cast((tf.cast(x, tf.float32) + 0.5) / tf.cast(divisor, tf.float32), tf.int32)


def _take(x: Tensor, indices: Tensor) -> Tensor:
    """Gathers from the flat `x`.

    Only padding has indices beyond it, and any value will do there.
    """
    indices = tf.minimum(indices, tf.size(x) - 1)

    def take() -> Tensor:
        return tf.gather(tf.reshape(x, [-1]), indices)

    now = mode.current()
    if not (now.cpu and now.runs_as == "xla"):
        return take()
    # A loop with a gather in it is not vectorized. XLA fuses nothing across a branch; this one is
    # always taken.
    return tf.cond(tf.reshape(indices, [-1])[0] >= 0, take, lambda: tf.zeros_like(indices, x.dtype))
