"""What a step does only with several workers: handing on the results of shards, and checking that
all are in step.
"""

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
    "The workers' optimizers have taken different numbers of steps, so they did not load the same "
    "state. If a worker stopped before it had saved, copy another's backup or checkpoint to it. "
    "Steps on this worker:"
)


def assert_in_step(replicas: Replicas, iteration: tf.Variable, count: int) -> None:
    """Fails if the workers' step counts differ.

    They would take different branches, and wait for each other for ever.
    """
    if replicas.spans_workers:
        calls = replicas.read(iteration)
        total = replicas.sum({"steps": [calls] * len(replicas.local)})["steps"][0]
        tf.debugging.Assert(tf.equal(total, calls * count), [OUT_OF_STEP, tf.cast(calls, tf.int32)])


def launch_everywhere(body: Body, jobs: Sequence[Job], replicas: Replicas) -> list[Any]:
    """Returns the result of each job, as `launch_all` does, though other workers may own some."""
    if not replicas.spans_workers:
        return launch_all(body, jobs)

    # Run the jobs of this worker, and take zeros for the others.
    local_jobs = [job for job in jobs if job.owner is None or job.owner in replicas.local]
    local = dict(zip(local_jobs, launch_all(body, local_jobs), strict=True))
    results = [local[job] if job in local else zero_outputs(body, job) for job in jobs]

    # A sum over all replicas then gives each the owner's result.
    shards = {i: _with_slices(results[i]) for i, job in enumerate(jobs) if job.owner is not None}
    summands = {}
    for i, result in shards.items():
        for j, part in enumerate(tf.nest.flatten(result)):
            if part is not None:
                summands[i, j] = _summands(part, jobs[i].owner, replicas)
    sums = replicas.sum(summands)

    for i, result in shards.items():
        parts = tf.nest.flatten(result)
        for j, part in enumerate(parts):
            if part is not None:
                parts[j] = _cast(sums[i, j][0], part.dtype)
        results[i] = _without_slices(tf.nest.pack_sequence_as(result, parts))
    return results


def _summands(x: Summand, owner: int | None, replicas: Replicas) -> list[Summand]:
    x = _cast(x, compute_dtype(x.dtype))
    return [
        x if replica == owner else replicas.zeros_like(x, place)
        for place, replica in enumerate(replicas.local)
    ]


def _cast(x: Summand, dtype: tf.DType) -> Summand:
    if isinstance(x, tf.IndexedSlices):
        return tf.IndexedSlices(tf.cast(x.values, dtype), x.indices, x.dense_shape)
    return tf.cast(x, dtype)


def _with_slices(result: Any) -> Any:
    """Returns a result with its rows as `tf.IndexedSlices`, whose sum need not know how many the
    owner has updated.
    """
    if isinstance(result, KernelOutputs) and len(result.weights) > 1:
        ids, rows = result.weights
        return result._replace(weights=[tf.IndexedSlices(rows, tf.cast(ids, tf.int64))])
    return result


def _without_slices(result: Any) -> Any:
    if (
        isinstance(result, KernelOutputs)
        and result.weights
        and isinstance(result.weights[0], tf.IndexedSlices)
    ):
        return result._replace(weights=[result.weights[0].indices, result.weights[0].values])
    return result
