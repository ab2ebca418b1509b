"""Reads the int8 state of format 2, whose codes spanned too narrow a range.

Its blocks and scales have today's shapes, and a state tree or a list of arrays has no version. The codes
themselves tell: a block's largest value had the code ±127, which no later format uses.

- With a positive scale s, the code q stood for s·q / (254 - |q|).
- With a negative one, it stood for |s|·((q + 128) / 255)².
"""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from ..devices import HOST
from ..state.optimizer_state import OptimizerState
from ..update import quantization
from ..update.quantization import SCALES, is_quantized
from .conversion import converted
from .snapshot import Snapshot

_MARK = 127


def _has_old_codes(codes: Any) -> bool:
    return bool((np.abs(np.asarray(codes)) == _MARK).any())


class _Decoded:
    """The values of old codes. Like any saved array, they are read only when they are needed."""

    dtype = "float32"

    def __init__(self, codes: Any, scales: Any) -> None:
        self.codes = codes
        self.scales = scales
        self.shape = codes.shape

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        by_rows = len(self.scales.shape) == 2
        with tf.init_scope(), tf.device(HOST):
            codes = tf.cast(np.asarray(self.codes), tf.float32)
            q = quantization.to_blocks(codes, by_rows)
            scales = tf.reshape(np.asarray(self.scales, np.float32), (-1, self.scales.shape[-1], 1))
            fractions = tf.where(scales > 0, q / (254.0 - tf.abs(q)), tf.square((q + 128.0) / 255.0))
            return np.array(quantization.from_blocks(tf.abs(scales) * fractions, codes, by_rows), dtype)


def decode_saved(snapshot: Snapshot) -> None:
    """Replaces old codes and their scales by the values that they stand for."""
    for record in snapshot.records:
        for name, codes in list(record.slots.items()):
            if is_quantized(codes) and _has_old_codes(codes):
                record.slots[name] = _Decoded(codes, record.slots.pop(name + SCALES))


def recode_assigned(state: OptimizerState) -> None:
    """Converts old codes that have been assigned to the optimizer's variables. Call it detached."""
    for parameter in state.all_parameters:
        own = parameter.state
        for name, slot in own.specs.items():
            if slot.quantized and _has_old_codes(codes := own.read(name)):
                values = _Decoded(codes, own.read(slot.scales))
                for stored, value in converted({name: values}, name, own.specs).items():
                    own.write(stored, value)
