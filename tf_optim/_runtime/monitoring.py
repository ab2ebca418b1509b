"""Adds an update step to the monitor's sums."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from tf_optim._runtime.sparse import values_of
from tf_optim._runtime.updates import UpdateStep
from tf_optim._state.monitor import GroupSums, Monitor
from tf_optim.rule import Tensor


def record(monitor: Monitor, step: UpdateStep) -> None:
    """Adds what the step has done to each group's sums."""
    parameters = list(step.gradients)
    if not parameters:
        return
    coefficients = step.numbers.coefficients(parameters)
    members = [parameter.options.group for parameter in parameters]
    groups = len(monitor.groups)

    def norm_by_group(squares: Tensor) -> Tensor:
        return tf.sqrt(tf.math.unsorted_segment_sum(squares, members, groups))

    clipped = tf.reduce_any(coefficients.clip_factor < 1.0)
    for place, parameter in enumerate(parameters):
        if parameter.config.clip_value:
            largest = tf.cast(
                tf.reduce_max(tf.abs(values_of(step.gradients[parameter][0]))), tf.float64
            )
            clipped |= largest * coefficients.unscale[place] > coefficients.clipvalue[place]

    # The kernels have returned the squared norms of each shard's step and weights.
    squares = []
    for parameter in parameters:
        shards = step.sums.get(parameter)
        squares.append(tf.add_n(shards) if shards else tf.zeros([2], tf.float64))
    step_norm, weight_norm = tf.unstack(norm_by_group(tf.stack(squares)), axis=1)

    present = tf.constant(np.bincount(members, minlength=groups) > 0)
    steps = tf.cast(present, tf.float64)
    highest_rate = tf.math.unsorted_segment_max(coefficients.lr, members, groups)
    old = GroupSums(*tf.unstack(step.replicas.read(monitor.sums.value), axis=1))
    new = GroupSums(
        steps=old.steps + steps,
        learning_rate=tf.where(present, highest_rate, old.learning_rate),
        gradient_norm=old.gradient_norm
        + norm_by_group(tf.square(step.norms * coefficients.unscale)),
        update_ratio=old.update_ratio + tf.math.divide_no_nan(step_norm, weight_norm),
        clipped=old.clipped + steps * tf.cast(clipped, tf.float64),
    )
    step.replicas.assign(monitor.sums.value, tf.stack(list(new), axis=1))
