"""Reductions over one variable, also where a tensor holds the weights of several.

A pack is a matrix whose rows, called blocks, each belong to one variable. While a kernel runs on
one, a reduction over "all axes" gives each block the result for its own variable, as a column.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import NamedTuple

import tensorflow as tf

from tf_optim._utils import mode

BLOCK = 128  # weights


class Segments(NamedTuple):
    """Describes a pack, with one int32 for each block."""

    firsts: tf.Tensor  # the first block of the same variable
    # The weights in the block; 0 if its variable takes no part in this step. None if the padding is
    # zero anyway.
    counts: tf.Tensor | None
    widths: tf.Tensor | None = None  # the variable's `coded_width`, in a pack with `uneven_blocks`


_current = ContextVar[Segments | None]("segments", default=None)


@contextlib.contextmanager
def using(segments: Segments | None) -> Iterator[None]:
    token = _current.set(segments)
    try:
        yield
    finally:
        _current.reset(token)


def current() -> Segments | None:
    """Returns those of the pack whose kernel is being traced or run."""
    return _current.get()


def reduce_sum(x: tf.Tensor, axes: Sequence[int] | None = None) -> tf.Tensor:
    """Sums over `axes`, which stay with size 1, or else over each variable."""
    return _reduce(tf.reduce_sum, tf.math.unsorted_segment_sum, x, axes)


def reduce_max(x: tf.Tensor, axes: Sequence[int] | None = None) -> tf.Tensor:
    """Takes the maximum of values that are not negative, over the same axes as `reduce_sum`."""
    return _reduce(tf.reduce_max, tf.math.unsorted_segment_max, x, axes)


def reduce_mean(x: tf.Tensor) -> tf.Tensor:
    """Returns the mean over each variable."""
    if current() is None:
        return tf.reduce_mean(x)
    return reduce_sum(x) / reduce_sum(tf.ones_like(x))


def _reduce(
    along: Callable[..., tf.Tensor],
    by_segment: Callable[..., tf.Tensor],
    x: tf.Tensor,
    axes: Sequence[int] | None,
) -> tf.Tensor:
    segments = current()
    if segments is None or axes is not None:
        return along(x, axes, keepdims=axes is not None)

    zero = tf.zeros((), x.dtype)
    if segments.counts is not None:
        x = tf.where(tf.range(BLOCK) < segments.counts[:, None], x, zero)
    of_blocks = along(x, 1)
    firsts = segments.firsts
    if mode.current().cpu:
        return tf.gather(by_segment(of_blocks, firsts, tf.size(firsts)), firsts[:, None])
    # A GPU adds a segment in no fixed order, and replicas must get the same bits.
    same_variable = tf.equal(firsts[:, None], firsts)
    return along(tf.where(same_variable, of_blocks, zero), 1, keepdims=True)
