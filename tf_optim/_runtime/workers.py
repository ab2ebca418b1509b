"""What a step does only with several workers: handing on the results of shards, and checking that all are in step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_optim._runtime.launch import Body, Job, launch_all, zero_outputs
from tf_optim._runtime.replicas import Replicas
from tf_optim._runtime.sparse import Summand
from tf_optim._runtime.spec import KernelOutputs
from tf_optim._update.precision import compute_dtype

OUT_OF_STEP = (
    "The workers' optimizers have taken different numbers of steps, so they did not load the same state. If a worker "
    "stopped before it had saved, copy another's backup or checkpoint to it. Steps on this worker:"
)


def assert_in_step(replicas: Replicas, iteration: tf.Variable, count: int) -> None:
    """Workers that differ would take different branches, and then wait for each other for ever."""
    if replicas.spans_workers:
        own = replicas.read(iteration)
        total = replicas.sum({"steps": [own] * len(replicas.local)})["steps"][0]
        tf.debugging.Assert(tf.equal(total, own * count), [OUT_OF_STEP, tf.cast(own, tf.int32)])


def launch_everywhere(body: Body, jobs: Sequence[Job], replicas: Replicas) -> list[Any]:
    """`launch_all` for jobs of which other workers own some. An owner adds its result to the others' zeros."""
    if not replicas.spans_workers:
        return launch_all(body, jobs)
    here = [job.owner is None or job.owner in replicas.local for job in jobs]
    own = iter(launch_all(body, [job for job, is_here in zip(jobs, here, strict=True) if is_here]))
    results = [next(own) if is_here else zero_outputs(body, job) for job, is_here in zip(jobs, here, strict=True)]
    shards = {i: _with_slices(results[i]) for i, job in enumerate(jobs) if job.owner is not None}
    summands = {
        (i, j): _summands(x, jobs[i].owner, replicas)
        for i, result in shards.items()
        for j, x in enumerate(tf.nest.flatten(result))
        if x is not None
    }
    sums = replicas.sum(summands)
    for i, result in shards.items():
        parts = [x if x is None else _cast(sums[i, j][0], x.dtype) for j, x in enumerate(tf.nest.flatten(result))]
        results[i] = _without_slices(tf.nest.pack_sequence_as(result, parts))
    return results


def _summands(x: Summand, owner: int | None, replicas: Replicas) -> list[Summand]:
    x = _cast(x, compute_dtype(x.dtype))
    return [x if replica == owner else replicas.zeros_like(x, place) for place, replica in enumerate(replicas.local)]


def _cast(x: Summand, dtype: tf.DType) -> Summand:
    if isinstance(x, tf.IndexedSlices):
        return tf.IndexedSlices(tf.cast(x.values, dtype), x.indices, x.dense_shape)
    return tf.cast(x, dtype)


def _with_slices(result: Any) -> Any:
    """Only the owner knows how many rows it has updated. A sum of `tf.IndexedSlices` does not need to."""
    if isinstance(result, KernelOutputs) and len(result.weights) > 1:
        ids, rows = result.weights
        return result._replace(weights=[tf.IndexedSlices(rows, tf.cast(ids, tf.int64))])
    return result


def _without_slices(result: Any) -> Any:
    if isinstance(result, KernelOutputs) and result.weights and isinstance(result.weights[0], tf.IndexedSlices):
        return result._replace(weights=[result.weights[0].indices, result.weights[0].values])
    return result
