"""Makes XLA compute one thing before another.

XLA orders operations only by their data. If nothing says that a variable's old value is read before
it is overwritten, XLA copies the variable to be safe, which costs a pass over a whole table.
TensorFlow's control dependencies do not reach XLA, so a dependency has to be put into the data.
"""

from __future__ import annotations

import tensorflow as tf


def depends_on(value: tf.Tensor, *firsts: tf.Tensor) -> tf.Tensor:
    """Returns `value`, in a form that XLA cannot compute until it has all of `firsts`."""
    probe = tf.add_n([tf.reduce_max(tf.cast(first, tf.float32)) for first in firsts])
    never = (probe < 0) & (probe > 0)
    return tf.where(never, tf.zeros_like(value), value)
