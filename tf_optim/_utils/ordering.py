"""Makes XLA compute one thing before another.

XLA orders operations only by their data. If nothing says that a variable's old value is read before
it is overwritten, XLA copies the variable to be safe, which costs a pass over a whole table.
TensorFlow's control dependencies do not reach XLA, so a dependency has to be put into the data.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_optim._utils import mode


def depends_on(value: tf.Tensor, *firsts: tf.Tensor) -> tf.Tensor:
    """Returns `value`, in a form that XLA cannot compute until it has all of `firsts`."""
    probe = tf.add_n([tf.reduce_max(tf.cast(first, tf.float32)) for first in firsts])
    never = (probe < 0) & (probe > 0)
    return tf.where(never, tf.zeros_like(value), value)


def finished(values: Any) -> Any:
    """Returns a structure of tensors, all of which a GPU has stored before it uses any.

    XLA would otherwise compute a cheap value again in each kernel that needs it, from inputs that
    may have been overwritten by then. Its CPU compiler ignores this barrier.
    """
    if not mode.current().xla_on_gpu:
        return values
    leaves = tf.nest.flatten(values)
    tensors = [x for x in leaves if x is not None]
    outputs = iter(_barrier(tensors))
    return tf.nest.pack_sequence_as(values, [None if x is None else next(outputs) for x in leaves])


def _barrier(tensors: list[tf.Tensor]) -> list[tf.Tensor]:
    """Adds XLA's optimization barrier, for which `tf.raw_ops` has no function."""
    types = tf.compat.v1.AttrValue()
    types.list.type.extend(x.dtype.as_datatype_enum for x in tensors)
    graph = tf.compat.v1.get_default_graph()
    barrier = graph.create_op("XlaOptimizationBarrier", tensors, attrs={"T": types})
    # It has no gradient, for which a tape that is open around `apply` would ask.
    return list(map(tf.stop_gradient, barrier.outputs))
