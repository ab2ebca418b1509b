"""Reads the int8 state of format 2, whose codes spanned too narrow a range.

Its blocks and scales have today's shapes, and a state tree or a list of arrays has no version. The
codes themselves tell: a block's largest value had the code ±127, which no later format uses.

- With a positive scale s, the code q stood for s·q / (254 - |q|).
- With a negative one, it stood for |s|·((q + 128) / 255)².
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim._state.parameter_state import ParameterState
from tf_optim._update import quantization
from tf_optim._update.blocks import EvenLayout
from tf_optim._update.quantization import SCALES, is_quantized
from tf_optim._utils.devices import HOST
from tf_optim._utils.scopes import detached
from tf_optim.saving.snapshot import Snapshot

_MARK = 127


def _has_old_codes(codes: Any) -> bool:
    return bool((np.abs(np.asarray(codes)) == _MARK).any())


class _Decoded:
    """The values of old codes. Like any saved array, they are read only when they are needed."""

    dtype = "float32"
    has_negative = False  # spares `check_snapshot` a test that it makes of no int8 slot

    def __init__(self, codes: Any, scales: Any) -> None:
        self.codes = codes
        self.scales = scales
        self.shape = codes.shape

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        by_rows = len(self.scales.shape) == 2
        with tf.init_scope(), tf.device(HOST):
            codes = tf.cast(np.asarray(self.codes), tf.float32)
            layout = EvenLayout(tuple(codes.shape), by_rows)
            q = layout.arranged(codes)
            scales = layout.spread(np.asarray(self.scales, np.float32))
            fractions = tf.where(
                scales > 0, q / (254.0 - tf.abs(q)), tf.square((q + 128.0) / 255.0)
            )
            return np.array(layout.restored(tf.abs(scales) * fractions), dtype)


def decode_saved(snapshot: Snapshot) -> None:
    """Replaces old codes and their scales by the values that they stand for."""
    for record in snapshot.records:
        for name, codes in list(record.slots.items()):
            if is_quantized(codes) and _has_old_codes(codes):
                record.slots[name] = _Decoded(codes, record.slots.pop(name + SCALES))


def _pairs(state: ParameterState) -> Iterator[tuple[Any, Any]]:
    """Yields the variables of each quantized slot's codes and scales, shard by shard."""
    for variables in state.shards.values():
        for name, slot in state.specs.items():
            if slot.quantized:
                yield variables[name], variables[slot.scales]


def _recode(codes: tf.Variable, scales: tf.Variable) -> None:
    if _has_old_codes(codes.numpy()):
        values = np.asarray(_Decoded(codes.numpy(), scales.numpy()))
        with tf.device(HOST):
            new_codes, new_scales = quantization.encode(
                tf.constant(values), by_rows=len(scales.shape) == 2
            )
        codes.assign(new_codes)
        scales.assign(new_scales)


def upgrade_assigned(state: ParameterState) -> None:
    """Converts old codes that have been assigned to the slots' variables."""
    for codes, scales in _pairs(state):
        detached(_recode, codes.value, scales.value)


def upgrade_when_restored(state: ParameterState) -> None:
    """Prepares for a checkpoint of `optimizer.variables`, which restores codes and scales in any
    order.
    """
    for codes, scales in _pairs(state):
        recode = _RecodeSecond(codes.value, scales.value)
        codes.after_restore = recode
        scales.after_restore = recode


class _RecodeSecond:
    """A callback for both a slot's codes and its scales, which converts them when the second is
    restored.
    """

    def __init__(self, codes: tf.Variable, scales: tf.Variable) -> None:
        self.codes = codes
        self.scales = scales
        self.has_first = False

    def __call__(self) -> None:
        if self.has_first and tf.executing_eagerly():
            detached(_recode, self.codes, self.scales)
        self.has_first = not self.has_first
