"""Between the types in which weights and slots are stored, and the type in which a rule computes."""

from __future__ import annotations

import tensorflow as tf

from tf_optim._update import precision, quantization
from tf_optim._update.config import StaticConfig
from tf_optim._update.precision import COMPENSATION, HALF
from tf_optim.rule import Result, State, Tensor


def widened(config: StaticConfig, w: Tensor, stored: State) -> Result:
    """The weights and the slots to compute with."""
    slots = quantization.without_scales(stored)
    for name, value in slots.items():
        if quantization.is_quantized(value):
            value = quantization.decode(value, stored[name + quantization.SCALES])
        slots[name] = value if value.dtype == tf.float64 else tf.cast(value, config.compute_dtype)
    return precision.join(w, slots[COMPENSATION]) if config.dtype in HALF else w, slots


def rounded(
    config: StaticConfig, w: Tensor | None, changed: State, rows: tuple[Tensor | None, int], step: Tensor
) -> Result:
    """The inverse of `widened`, for the slots that have changed, and for the weights unless they are None.

    Args:
        rows: the ids of these rows, or None if they are consecutive; and the row that they count from.
        step: with the rows, it seeds the noise of stochastic rounding.
    """
    (ids, start), stored = rows, dict[str, Tensor]()

    def noise(x: Tensor, stream: int) -> Tensor:
        own = tf.range(x.shape[0] if x.shape.rank else 1) if ids is None else ids
        return precision.random_bits(x, own + start, step, stream)

    for stream, slot in enumerate(config.slots):
        name, value = slot.name, changed.get(slot.name)
        if name == COMPENSATION and config.dtype in HALF and w is not None:
            w, stored[name] = precision.split(w, config.dtype, noise(w, stream) if slot.dtype == tf.bfloat16 else None)
        elif value is None:
            continue
        elif slot.quantized:
            stored[name], stored[slot.scales] = quantization.encode(value, slot.per_row, noise(value, stream))
        elif slot.dtype == tf.bfloat16:
            stored[name] = precision.round_stochastically(value, noise(value, stream))
        else:
            stored[name] = tf.cast(value, slot.dtype)
    return w, {**changed, **stored}  # in the rule's order, which is that of the passes over tiles
