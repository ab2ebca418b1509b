"""Passes over a step's gradients as a whole: merging repeated rows, and taking norms."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import tensorflow as tf

from ..rule import FLOAT32_NORM_FROM, Tensor, fits_float32, norm64
from ..state.optimizer_state import OptimizerState
from ..state.parameter import Parameter
from . import sparse
from .launch import Job, launch_all
from .replicas import Gradients, Replicas


def merge_repeated_rows(state: OptimizerState, replicas: Replicas, gradients: Gradients) -> Gradients:
    """Turns each `tf.IndexedSlices` into `Rows`. The order of the sums is fixed, so equal copies stay equal."""

    def merge(parameter: Parameter, replica: int) -> sparse.Rows:
        config, device = parameter.config, replicas.copies(parameter.value)[replica].device
        with tf.device(device):
            return sparse.merge(gradients[parameter][replica], config.shape, config.compute_dtype, state.mode(device))

    merged = dict(gradients)
    for parameter, copies in gradients.items():
        if isinstance(copies[0], tf.IndexedSlices):
            parameter.had_sparse_gradient = True
            merged[parameter] = [merge(parameter, replica) for replica in range(len(copies))]
    return merged


def _gradient_norm(in_float32: bool, values: Tensor) -> Tensor:
    if not in_float32:
        return norm64(values)
    return tf.sqrt(tf.cast(tf.reduce_sum(tf.square(tf.cast(values, tf.float32))), tf.float64))


def _norm_job(state: OptimizerState, values: Tensor, device: str, weights: int) -> Job:
    mode = state.mode(device)
    in_float32 = mode.cpu and values.dtype != tf.float64 and (values.shape.num_elements() or 0) >= FLOAT32_NORM_FROM
    return Job(in_float32, [values], device, weights, mode)


def gradient_norms(state: OptimizerState, replicas: Replicas, gradients: Gradients, replica: int = 0) -> Tensor:
    """The float64 norm of each gradient on one replica. It is finite exactly when the gradient is."""
    jobs = [
        _norm_job(
            state, sparse.values_of(copies[replica]), replicas.copies(each.value)[replica].device, each.config.size
        )
        for each, copies in gradients.items()
    ]
    if not jobs:
        return tf.zeros([0], tf.float64)
    with tf.device(jobs[0].device):  # they leave the replica as one tensor
        return _norms(jobs)


def _norms(jobs: Sequence[Job]) -> Tensor:
    norms = tf.stack(launch_all(_gradient_norm, jobs))
    places = [place for place, job in enumerate(jobs) if job.static]
    if not places:
        return norms

    def in_float64() -> Tensor:
        exact = launch_all(_gradient_norm, [replace(jobs[place], static=False) for place in places])
        return tf.tensor_scatter_nd_update(norms, [[place] for place in places], tf.stack(exact))

    return tf.cond(fits_float32(tf.gather(norms, places)), lambda: norms, in_float64)
