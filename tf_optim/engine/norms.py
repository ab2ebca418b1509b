"""The norms of a step's gradients, for clipping, skipping and the monitor."""

from __future__ import annotations

import tensorflow as tf

from ..rule import Tensor, norm64
from .descent import Gradients
from .launch import Job, launch_all
from .replicas import Replicas
from .rows import values_of
from .store import Store

# A CPU sums float32 squares in half the time of float64 ones, which repays a branch from this many weights on.
# On a GPU the branch would make the host wait.
QUICK_FROM = 1 << 16
QUICK_RANGE = (1e-10, 1e18)  # of norms whose float32 squares have neither overflowed nor lost a part that counts


def _gradient_norm(quick: bool, values: Tensor) -> Tensor:
    if not quick:
        return norm64(values)
    return tf.sqrt(tf.cast(tf.reduce_sum(tf.square(tf.cast(values, tf.float32))), tf.float64))


def _job(values: Tensor, device: str, weights: int) -> Job:
    on_cpu = tf.DeviceSpec.from_string(device).device_type == "CPU"
    quick = on_cpu and values.dtype != tf.float64 and (values.shape.num_elements() or 0) >= QUICK_FROM
    return Job(quick, [values], device, weights)


def norms_of(store: Store, replicas: Replicas, gradients: Gradients, replica: int = 0) -> Tensor:
    """The float64 norm of each gradient on one replica. It is finite exactly when the gradient is."""
    jobs = [
        _job(values_of(copies[replica]), replicas.copies(entry.value)[replica].device, entry.recipe.size)
        for entry, copies in gradients.items()
    ]
    if not jobs:
        return tf.zeros([0], tf.float64)
    norms = tf.stack(launch_all(_gradient_norm, jobs, store.mode))
    places = [place for place, job in enumerate(jobs) if job.static]
    if not places:
        return norms

    def again() -> Tensor:
        exact = launch_all(_gradient_norm, [jobs[place]._replace(static=False) for place in places], store.mode)
        return tf.tensor_scatter_nd_update(norms, [[place] for place in places], tf.stack(exact))

    quick, (low, high) = tf.gather(norms, places), QUICK_RANGE
    return tf.cond(tf.reduce_all((quick > low) & (quick < high)), lambda: norms, again)
