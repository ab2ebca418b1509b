"""Norms that neither overflow nor depend on whether the variable is in a pack."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from tf_optim._utils import mode, segments
from tf_optim.rule.definition import Tensor

# A CPU sums float32 squares faster than float64 ones, which repays a branch from this many weights
# on. On a GPU the branch would make the host wait.
FLOAT32_NORM_FROM = 1 << 16


def norm64(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """Returns the L2 norm in float64. It is finite exactly when all of `x` is.

    Args:
        x: A tensor of any floating type.
        axes: The axes to sum over, which stay in the result with size 1. `None` gives a scalar.
    """
    if x.dtype != tf.float64 and mode.current().float64:
        return tf.sqrt(segments.reduce_sum(tf.square(tf.cast(x, tf.float64)), axes))
    if x.dtype != tf.float64:  # only the two factors of the norm go to the host
        x = tf.cast(x, tf.float32)
        unit = tf.clip_by_value(segments.reduce_max(tf.abs(x), axes), 1e-30, 1e30)
        return tf.cast(unit, tf.float64) * tf.cast(
            tf.sqrt(segments.reduce_sum(tf.square(x / unit), axes)), tf.float64
        )
    largest = tf.maximum(segments.reduce_max(tf.abs(x), axes), 1.0)
    unit = tf.minimum(largest, 1e300)  # its reciprocal stays a normal number
    return unit * tf.sqrt(segments.reduce_sum(tf.square(x / unit), axes))


def fits_float32(norms: Tensor) -> Tensor:
    """Returns whether the float32 squares behind these norms have neither overflowed nor lost a
    part that counts.
    """
    return tf.reduce_all((norms > 1e-10) & (norms < 1e18))


def norm(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """Returns the L2 norm in the type of `x`, without overflow in the squares.

    Args:
        x: A tensor of any floating type.
        axes: The axes to sum over, which stay in the result with size 1. `None` gives a scalar.
    """

    def exact() -> Tensor:
        return tf.cast(norm64(x, axes), x.dtype)

    now = mode.current()
    large = (x.shape.num_elements() or 0) >= FLOAT32_NORM_FROM
    if not (now.cpu and now.runs_as == "xla" and large and axes is None and x.dtype == tf.float32):
        return exact()
    rough = tf.sqrt(tf.reduce_sum(tf.square(x)))
    return tf.cond(fits_float32(rough), lambda: rough, exact)


def rms(x: Tensor) -> Tensor:
    """Returns the root mean square of all elements in the type of `x`, or 0 if it has none.

    Args:
        x: A tensor of any floating type, with a known shape.
    """
    if segments.current():
        return tf.cast(norm64(x) / norm64(tf.ones_like(x)), x.dtype)
    return tf.cast(norm64(x) / max(x.shape.num_elements(), 1) ** 0.5, x.dtype)
