"""Passes over a step's gradients as a whole: merging repeated rows, and taking norms."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import tensorflow as tf

from tf_optim._runtime import budget, sparse
from tf_optim._runtime.launch import Job, launch, launch_all
from tf_optim._runtime.packs import Members
from tf_optim._runtime.replicas import Gradients, Replicas
from tf_optim._state.optimizer_state import OptimizerState
from tf_optim._state.packs import Pack
from tf_optim._state.parameter import Parameter
from tf_optim._utils import segments
from tf_optim._utils.mode import Mode
from tf_optim.rule import Tensor, norm64
from tf_optim.rule.norms import FLOAT32_NORM_FROM, fits_float32

# If all rows move anyway, a dense gradient costs less than gathering and scattering one row in so
# many.
DENSE_ROWS_FOR_EACH_ID = 16
LARGEST_STACKED = 1 << 20  # values; beside a larger gradient's norm, a GPU's launches count little


def sum_over_replicas(state: OptimizerState, replicas: Replicas, gradients: Gradients) -> Gradients:
    """Returns the sum of all replicas' gradients, with repeated rows merged, equal on each replica.

    A GPU merges rows fast only in no fixed order. So each merges its own before the exchange, and
    only one row from each replica is left to add in a fixed order.
    """
    local = dict(gradients)
    parts = {}
    for parameter, copies in gradients.items():
        mode = state.mode(parameter.value.device)
        is_sparse = isinstance(copies[0], tf.IndexedSlices)
        has_a_fixed_order = mode.cpu or mode.deterministic
        if state.num_replicas == 1 or has_a_fixed_order or not is_sparse:
            continue
        parts[parameter] = state.num_replicas
        config = parameter.config
        merged = []
        for weights, gradient in zip(replicas.copies(parameter.value), copies, strict=True):
            with tf.device(weights.device):
                merged.append(
                    sparse.without_repeats(gradient, config.shape, config.compute_dtype, mode)
                )
        local[parameter] = merged
    return merge_repeated_rows(state, replicas, replicas.sum(local), parts)


def merge_repeated_rows(
    state: OptimizerState,
    replicas: Replicas,
    gradients: Gradients,
    parts: Mapping[Parameter, int] | None = None,
) -> Gradients:
    """Turns each `tf.IndexedSlices` into `Rows`, or into a dense gradient where that is cheaper.

    `parts` says of how many pieces without repeats a gradient consists, where that is known.
    """

    def merge(parameter: Parameter, replica: int) -> sparse.Gradient:
        config = parameter.config
        gradient: tf.IndexedSlices = gradients[parameter][replica]
        device = replicas.copies(parameter.value)[replica].device
        mode = state.mode(device)
        with tf.device(device):
            count = parts.get(parameter) if parts else None
            may_scatter = sparse.may_scatter(mode, count)
            if may_scatter and _is_cheaper_dense(parameter, mode, state.accumulation_steps):
                return sparse.dense(
                    gradient, config.shape, config.compute_dtype, mode, parameter.most_ids
                )
            return sparse.merge(gradient, config.shape, config.compute_dtype, mode, count)

    merged = dict(gradients)
    for parameter, copies in gradients.items():
        if isinstance(copies[0], tf.IndexedSlices):
            parameter.had_sparse_gradient = True
            parameter.most_ids = max(parameter.most_ids, copies[0].indices.shape[0] or 0)
            merged[parameter] = [merge(parameter, replica) for replica in range(len(copies))]
    return merged


def _is_cheaper_dense(parameter: Parameter, mode: Mode, accumulation_steps: int) -> bool:
    """Returns whether to turn a sparse gradient into a dense one.

    It goes by the longest batch so far, so a shorter one keeps the route that is compiled already.
    """
    settings = parameter.options.settings
    config = parameter.config
    if settings["lazy"] or settings["catch_up"] or config.unlisted_rows != "update":
        return False
    if parameter.lazy and config.quantized:  # encoding a row again could change it
        return False
    if parameter.state.place:
        return True
    # A GPU's pass over all rows takes a dense gradient anyway, and this way spares it a sort.
    if not mode.cpu and not parameter.lazy and accumulation_steps == 1:
        return True
    # A variable is also `lazy` without the setting, if a zero gradient changes nothing.
    rows_for_each_id = 1 if parameter.lazy else DENSE_ROWS_FOR_EACH_ID
    return parameter.most_ids * rows_for_each_id >= config.shape[0]


def _gradient_norm(in_float32: bool, values: Tensor) -> Tensor:
    if not in_float32:
        return norm64(values)
    # TensorFlow's own operation takes one pass too, and needs no program for the shape.
    return tf.sqrt(2.0 * tf.cast(tf.nn.l2_loss(values), tf.float64))


def _pack_norms(_: None, values: Tensor, firsts: Tensor) -> Tensor:
    with segments.using(segments.Segments(firsts, None)):
        return norm64(values)


def gradient_norms(
    state: OptimizerState, replicas: Replicas, gradients: Gradients, replica: int = 0
) -> Tensor:
    """Returns the float64 norm of each gradient on one replica.

    It is finite exactly when the gradient is.
    """
    if not gradients:
        return tf.zeros([0], tf.float64)
    devices = {
        parameter: replicas.copies(parameter.value)[replica].device for parameter in gradients
    }
    packs: dict[Pack, dict[Parameter, Tensor]] = defaultdict(dict)
    jobs = {}
    for parameter, copies in gradients.items():
        if parameter.state.place and tf.is_tensor(copies[replica]):
            packs[parameter.state.place.pack][parameter] = copies[replica]
        else:
            jobs[parameter] = _norm_job(
                parameter, state.mode(devices[parameter]), copies[replica], devices[parameter]
            )

    order = list(jobs)
    packed_weights = sum(parameter.config.size for values in packs.values() for parameter in values)
    with tf.device(next(iter(devices.values()))):  # they leave the replica as one tensor
        parts = [_norms(list(jobs.values()))] if jobs else []
        for values in packs.values():
            members = Members(values)
            order += members.parameters
            device = devices[members.parameters[0]]
            with tf.device(device):
                parts.append(_norms_in_pack(members, values, state.mode(device), packed_weights))
        norms = tf.concat(parts, 0)
        if order == list(gradients):
            return norms
        places = {parameter: place for place, parameter in enumerate(order)}
        return tf.gather(norms, np.array([places[parameter] for parameter in gradients]))


def _norms_in_pack(
    members: Members, values: Mapping[Parameter, Tensor], mode: Mode, packed_weights: int
) -> Tensor:
    dtype = members.parameters[0].config.compute_dtype
    joined = members.joined_gradient([values[parameter] for parameter in members.parameters])
    mode = budget.for_pack(mode, packed_weights, (_pack_norms, dtype), members.pack.blocks)
    tensors = [joined, members.segments().firsts]
    return members.picked(launch(_pack_norms, None, tensors, mode, any_length=True))


def _norm_job(parameter: Parameter, mode: Mode, gradient: sparse.Gradient, device: str) -> Job:
    values = sparse.values_of(gradient)
    # Only the running step knows how many rows a table's gradient has.
    size = parameter.config.size if mode.dynamic else values.shape.num_elements() or 0
    in_float32 = mode.cpu and values.dtype == tf.float32 and size >= FLOAT32_NORM_FROM
    if mode.dynamic and (isinstance(gradient, sparse.Rows) or size < FLOAT32_NORM_FROM):
        return Job(in_float32, [values], device, size, mode.inline)
    mode = budget.for_tensor(mode, size, (_gradient_norm, values.dtype), tuple(values.shape))
    return Job(in_float32, [values], device, size, mode, any_shape=True)


def _norms(jobs: Sequence[Job]) -> Tensor:
    """Returns each job's norm.

    It takes large ones in float32, and compiles the programs for float64 only if that fails.
    """
    if any(job.mode.xla_on_gpu for job in jobs):
        return _norms_by_size(jobs)
    # A job's `static` is the `in_float32` of `_gradient_norm`.
    first_try = [replace(job, mode=job.mode.uncompiled) if job.static else job for job in jobs]
    norms = tf.stack(launch_all(_gradient_norm, first_try))
    places = [place for place, job in enumerate(jobs) if job.static]
    if not places:
        return norms

    def in_float64() -> Tensor:
        exact = launch_all(_gradient_norm, [replace(jobs[place], static=False) for place in places])
        return tf.tensor_scatter_nd_update(norms, [[place] for place in places], tf.stack(exact))

    return tf.cond(fits_float32(tf.gather(norms, places)), lambda: norms, in_float64)


def _stacked_norms(_: None, *values: Tensor) -> Tensor:
    return norm64(tf.stack([tf.reshape(x, [-1]) for x in values]), [1])[:, 0]


def _norms_by_size(jobs: Sequence[Job]) -> Tensor:
    """Returns each job's norm on a GPU, where gradients of one size can share their launches."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for place, job in enumerate(jobs):
        (values,) = job.tensors
        # For a table that is kept on the host, `size` is not that of the gradient.
        is_small = job.mode.xla_on_gpu and 0 < job.size <= LARGEST_STACKED
        groups[(job.size, values.dtype, job.device) if is_small else place].append(place)
    stacked = []
    for places in groups.values():
        tensors = [jobs[place].tensors[0] for place in places]
        first = jobs[places[0]]
        mode = first.mode if first.mode.xla_on_gpu else first.mode.uncompiled
        stacked.append(replace(first, static=None, tensors=tensors, mode=mode, any_shape=False))
    norms = tf.concat(launch_all(_stacked_norms, stacked), 0)
    return tf.gather(norms, np.argsort(np.concatenate(list(groups.values()))))
