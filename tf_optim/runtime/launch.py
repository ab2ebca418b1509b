"""Compiles functions of tensors once and calls them from any context: eager, graph or XLA.

Kernels take resource handles, never variables. A traced kernel therefore refers to no variable and can
serve every optimizer in the process, and `tf.function` cannot mistake one mirrored variable for another.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import tensorflow as tf

from ..devices import float64_on_host
from ..mode import Mode, using
from ..rule import Shape, Tensor
from ..scopes import detached

Body: TypeAlias = Callable[..., Any]  # (static, *tensors) -> tensors
Signature: TypeAlias = tuple[tuple[tf.DType, tuple[int | None, ...] | None], ...]

# A launch costs as much as updating some 20,000 weights, so small tensors share one. Compile time grows
# with the tensors in a launch, hence the second limit.
LAUNCH_WEIGHTS = 1 << 18
LAUNCH_TENSORS = 16


def read(handle: Tensor, dtype: tf.DType, shape: Shape | None) -> Tensor:
    value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
    value.set_shape(shape)
    return value


def write(handle: Tensor, value: Tensor) -> None:
    tf.raw_ops.AssignVariableOp(resource=handle, value=value)


def when(condition: Tensor | None, action: Callable[..., Any]) -> Callable[..., Any]:
    """`action`, made to run only if `condition` holds or is None.

    Choosing between old and new values with `tf.where` instead makes XLA copy the state.
    """

    def guarded(*arguments: Any) -> None:
        def run() -> None:
            action(*arguments)

        tf.cond(condition, run, lambda: None)

    return action if condition is None else guarded


def once_if(condition: Tensor | None, action: Callable[[], Any]) -> Tensor:
    """Runs `action`, which writes to tables, if `condition` holds or is None. Returns False, but only afterwards.

    It is a loop of at most one turn. Where XLA copies a table for a branch, it does so even if the branch is not taken.
    """

    def turn(_: Tensor) -> list[Tensor]:
        action()
        return [tf.constant(False)]

    return (turn(None) if condition is None else tf.while_loop(tf.identity, turn, [condition]))[0]


def in_xla() -> bool:
    """Whether the caller is being traced for a function that XLA compiles whole."""
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def _signature(tensors: Sequence[Tensor]) -> Signature:
    return tuple((x.dtype, () if x.dtype is tf.resource else tuple(x.shape)) for x in tensors)


@functools.lru_cache(maxsize=2048)
def _traced(body: Body, static: Hashable, signature: Signature, mode: Mode) -> Any:
    def kernel(*tensors: Tensor) -> Any:
        with using(mode), float64_on_host(not mode.float64):
            return body(static, *tensors)

    kernel.__name__ = f"tf_optim_{body.__name__.lstrip('_')}"
    function = tf.function(kernel, jit_compile=(mode.runs_as == "xla") or None, autograph=False)
    specs = [tf.TensorSpec(shape, dtype) for dtype, shape in signature]
    return detached(lambda: function.get_concrete_function(*specs))


def launch(body: Body, static: Hashable, tensors: Sequence[Tensor], mode: Mode) -> Any:
    """`body(static, *tensors)`, traced once for each `static` and each set of shapes."""
    if mode.runs_as == "python":
        with using(mode):
            return body(static, *tensors)
    return _traced(body, static, _signature(tensors), mode)(*tensors)


@dataclass(frozen=True, eq=False)
class Job:
    """One tensor's share of a launch."""

    static: Hashable
    tensors: Sequence[Tensor]
    device: str
    size: int  # of the variable
    mode: Mode
    owner: int | None = None  # of a shard: its replica, which may be another worker's
    any_shape: bool = False  # one trace serves all shapes of the last tensor

    @functools.cached_property
    def exact_signature(self) -> Signature:
        return _signature(self.tensors)

    @property
    def signature(self) -> Signature:
        *others, last = self.exact_signature
        return (*others, (last[0], None) if self.any_shape else last)


def zero_outputs(body: Body, job: Job) -> Any:
    """What the job would return, as zeros. An axis whose length only a run can tell is empty."""
    outputs = _traced(body, job.static, job.signature, job.mode._replace(runs_as="graph")).structured_outputs
    return tf.nest.map_structure(lambda x: x if x is None else tf.zeros([n or 0 for n in x.shape], x.dtype), outputs)


def _several(static: tuple[Body, tuple[tuple[Hashable, Signature], ...], Mode], *tensors: Tensor) -> list[Any]:
    body, parts, mode = static
    rest = iter(tensors)
    return [_traced(body, inner, own, mode)(*itertools.islice(rest, len(own))) for inner, own in parts]


def _launch_size(count: int, weights: int) -> int:
    """How many of `count` like tensors go in one launch; a divisor spares a kernel for the remainder."""
    most = max(1, min(LAUNCH_TENSORS, LAUNCH_WEIGHTS // max(weights, 1)))
    return next((size for size in range(most, most // 2, -1) if count % size == 0), most)


def _launches(jobs: Sequence[Job]) -> list[list[int]]:
    """Like jobs fill launches that share one kernel. What is left over goes in mixed ones."""
    kinds: dict[Hashable, list[int]] = defaultdict(list)
    for index, job in enumerate(jobs):
        kinds[job.static, job.device, job.exact_signature].append(index)
    launches: list[list[int]] = []
    filling: dict[str, list[int]] = {}
    for indices in kinds.values():
        size = _launch_size(len(indices), jobs[indices[0]].size)
        whole = len(indices) // size * size
        launches += [indices[start : start + size] for start in range(0, whole, size)]
        for index in indices[whole:]:
            mixed = filling.get(jobs[index].device)
            if not mixed or len(mixed) == LAUNCH_TENSORS or sum(jobs[i].size for i in mixed) > LAUNCH_WEIGHTS:
                mixed = filling[jobs[index].device] = []
                launches.append(mixed)
            mixed.append(index)
    return launches


def launch_all(body: Body, jobs: Sequence[Job]) -> list[Any]:
    """The result of `body` for each job. Unless in Python, all are traced first: an error then leaves all unwritten."""
    results: list[Any] = [None] * len(jobs)
    if jobs and jobs[0].mode.runs_as == "python":
        for index, job in enumerate(jobs):
            with tf.device(job.device):
                results[index] = launch(body, job.static, job.tensors, job.mode)
        return results
    launches = []
    for indices in sorted(_launches(jobs), key=lambda each: -jobs[each[0]].size):  # no long one starts last
        chosen = [jobs[index] for index in indices]
        tensors, mode = [x for job in chosen for x in job.tensors], chosen[0].mode
        if len(chosen) == 1:
            kernel = _traced(body, chosen[0].static, chosen[0].signature, mode)
        else:
            parts = tuple((job.static, job.signature) for job in chosen)
            kernel = _traced(_several, (body, parts, mode), tuple(x for _, own in parts for x in own), mode)
        launches.append((indices, kernel, tensors))
    for indices, kernel, tensors in launches:
        with tf.device(jobs[indices[0]].device):
            outputs = kernel(*tensors)
        for index, output in zip(indices, outputs if len(indices) > 1 else [outputs], strict=True):
            results[index] = output
    return results
