"""Between the types in which weights and slots are stored, and the type in which a
rule computes.
"""

from __future__ import annotations

import tensorflow as tf

from tf_optim._update import precision, quantization
from tf_optim._update.config import StaticConfig
from tf_optim._update.precision import COMPENSATION, HALF
from tf_optim._utils import mode
from tf_optim.rule import Result, State, Tensor


def widened(config: StaticConfig, w: Tensor, stored: State) -> Result:
    """Returns the weights and the slots in the type of the arithmetic."""
    slots = quantization.without_scales(stored)
    for name, value in slots.items():
        if quantization.is_quantized(value):
            value = quantization.decode(value, stored[name + quantization.SCALES])
        slots[name] = value if value.dtype == tf.float64 else tf.cast(value, config.compute_dtype)
    if config.dtype in HALF:
        w = precision.join(w, slots[COMPENSATION])
    return w, slots


def _scales_at_once(config: StaticConfig, changed: State) -> State:
    """Returns the new scales of int8 slots that can share the launches for them, on a GPU."""
    slots = [slot for slot in config.rule_slots if slot.quantized and slot.name in changed]
    is_alike = len({(slot.shape, slot.per_row) for slot in slots}) == 1
    if not (is_alike and mode.current().xla_on_gpu):
        return {}
    scales = quantization.scales_for([changed[slot.name] for slot in slots], slots[0].per_row)
    return {slot.name: x for slot, x in zip(slots, scales, strict=True)}


def rounded(
    config: StaticConfig,
    w: Tensor | None,
    changed: State,
    rows: tuple[Tensor | None, int],
    step: Tensor,
) -> Result:
    """Returns new values in the types in which they are stored, undoing `widened`.

    Args:
        config: The variable's.
        w: The new weights, or None if they have not changed.
        changed: The slots that have changed.
        rows: The ids of these rows, or None if they are consecutive; and the row that they count
            from.
        step: With the rows, it seeds the noise of stochastic rounding.
    """
    ids, start = rows

    def noise(x: Tensor, stream: int) -> Tensor:
        numbers = ids
        if numbers is None:
            numbers = tf.range(x.shape[0] if x.shape.rank else 1)
        return precision.random_bits(x, numbers + start, step, stream)

    scales = _scales_at_once(config, changed)
    stored = dict(changed)  # in the rule's order, which is that of the passes over tiles
    for stream, slot in enumerate(config.slots):
        name = slot.name
        value = changed.get(name)
        if name == COMPENSATION and config.dtype in HALF and w is not None:
            random = noise(w, stream) if slot.dtype == tf.bfloat16 else None
            w, stored[name] = precision.split(w, config.dtype, random)
        elif value is None:
            continue
        elif slot.quantized:
            stored[name], stored[slot.scales] = quantization.encode(
                value, slot.per_row, noise(value, stream), scales.get(name)
            )
        elif slot.dtype == tf.bfloat16:
            stored[name] = precision.round_stochastically(value, noise(value, stream))
        else:
            stored[name] = tf.cast(value, slot.dtype)
    return w, stored
