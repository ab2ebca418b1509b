"""Writes the small slots of large variables together, in a step that XLA compiles whole for a GPU.

A scalar such as "the average has started" is read by its variable's kernel and written by another.
XLA would launch a copy of the old value and a kernel for the new one, for each variable.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import tensorflow as tf

from tf_optim._runtime.launch import Job, read, write
from tf_optim._runtime.spec import Form, KernelInputs, KernelSpec
from tf_optim._update.config import SlotSpec
from tf_optim._utils.mode import using
from tf_optim._utils.ordering import depends_on, finished

MOST_VALUES = 4096


def write_together(jobs: Sequence[Job]) -> None:
    """Reads what these updates have written, and writes it again after all their weights."""
    weights = []
    slots = []
    for job in jobs:
        spec = job.static
        assert isinstance(spec, KernelSpec)
        if small := _small_slots(spec):
            inputs = KernelInputs.unflatten(spec, job.tensors)
            weights.append((inputs.weights, spec.config.dtype))
            slots += [(inputs.slots[slot.name], slot.shape) for slot in small]
    if len(weights) <= 1:
        return

    values = [tf.reshape(read(handle, tf.float32, shape), [-1]) for handle, shape in slots]
    new_weights = [read(handle, dtype, None) for handle, dtype in weights]
    with using(jobs[0].mode._replace(runs_as="xla")):
        new_weights, joined = finished((new_weights, tf.concat(values, 0)))

    for (handle, _), w in zip(weights, new_weights, strict=True):
        write(handle, w)
    parts = tf.split(joined, [x.shape[0] for x in values])
    for (handle, shape), part in zip(slots, parts, strict=True):
        # XLA joins kernels that read the same element, but not plain slices.
        write(handle, tf.reshape(depends_on(part, joined[0]), shape))


def _small_slots(spec: KernelSpec) -> list[SlotSpec]:
    config = spec.config
    is_whole_step = spec.mode.xla_on_gpu and spec.mode.in_callers_xla
    if not is_whole_step or spec.gradient is not Form.DENSE or spec.is_packed or config.catch_up:
        return []
    unlike_weights = [slot for slot in config.slots if slot.shape != config.shape]
    return [
        slot
        for slot in unlike_weights
        if slot.dtype == tf.float32
        and slot not in config.quantized
        and math.prod(slot.shape) <= MOST_VALUES
    ]
