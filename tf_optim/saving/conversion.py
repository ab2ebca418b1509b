"""Saved slots in the form that the receiving optimizer stores, whichever `state_dtype` they were
saved with.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tf_optim._update import quantization
from tf_optim._update.config import SlotSpec
from tf_optim._update.precision import COMPENSATION, round_stochastically
from tf_optim._update.quantization import SCALES, is_quantized
from tf_optim._utils.devices import HOST
from tf_optim.rule import Tensor


def converted(
    saved: Mapping[str, Any], name: str, specs: Mapping[str, SlotSpec]
) -> dict[str, Tensor]:
    """Returns the slot `name`, and its scales if it needs any.

    Codes in the same blocks stay as they are, bit for bit.
    """
    slot = specs[name]
    # TensorFlow copies a NumPy array before it makes a tensor of it, but not what `__array__`
    # gives.
    value = tf.convert_to_tensor(saved[name])
    with tf.device(HOST):  # the temporaries may not fit on an accelerator
        if is_quantized(value):
            scales = tf.cast(tf.convert_to_tensor(saved[name + SCALES]), tf.float32)
            if slot.quantized and scales.shape == specs[slot.scales].shape:
                return {name: value, slot.scales: scales}
            value = quantization.decode(value, scales)
        if slot.quantized:
            codes, scales = quantization.encode(value, slot.per_row)
            return {name: codes, slot.scales: scales}
        if name == COMPENSATION and slot.dtype == tf.bfloat16:
            # Toward zero: rounded up to halfway between two weights, it would be dropped. See
            # `precision.split`.
            value = round_stochastically(value, random=tf.zeros((), tf.uint32))
    return {name: value}
