"""Compiles functions of tensors once and calls them from any context: eager, graph or XLA.

Kernels take resource handles, never variables. A traced kernel therefore refers to no variable and
can serve every optimizer in the process, and `tf.function` cannot mistake one mirrored variable for
another.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import tensorflow as tf

from tf_optim._utils.devices import float64_on_host
from tf_optim._utils.mode import Mode, using
from tf_optim._utils.scopes import detached
from tf_optim.rule import Shape, Tensor

Body: TypeAlias = Callable[..., Any]  # (static, *tensors) -> tensors
Signature: TypeAlias = tuple[tuple[tf.DType, tuple[int | None, ...] | None], ...]


def read(handle: Tensor, dtype: tf.DType, shape: Shape | None) -> Tensor:
    value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
    value.set_shape(shape)
    return value


def write(handle: Tensor, value: Tensor) -> None:
    tf.raw_ops.AssignVariableOp(resource=handle, value=value)


def _signature(tensors: Sequence[Tensor], any_length: bool) -> Signature:
    def shape(x: Tensor) -> tuple[int | None, ...] | None:
        if x.dtype is tf.resource:  # some operations take a handle's shape for its variable's
            return None
        if any_length and x.shape.rank:
            return (None, *x.shape[1:])
        return tuple(x.shape)

    return tuple((x.dtype, shape(x)) for x in tensors)


@functools.lru_cache(maxsize=512)
def traced(
    body: Body, static: Hashable, signature: Signature, mode: Mode, as_one_call: bool = False
) -> Any:
    """Returns `body` as a concrete function of its tensors.

    TensorFlow copies a plain function into each caller and optimizes every copy, unless it is to
    stay `as_one_call`.
    """

    def kernel(*tensors: Tensor) -> Any:
        with using(mode), float64_on_host(not mode.float64):
            return body(static, *tensors)

    kernel.__name__ = f"tf_optim_{body.__name__.lstrip('_')}"
    function = tf.function(
        kernel,
        jit_compile=(mode.runs_as == "xla") or None,
        autograph=False,
        experimental_attributes={"_noinline": True} if as_one_call else None,
    )
    specs = [tf.TensorSpec(shape, dtype) for dtype, shape in signature]
    return detached(lambda: function.get_concrete_function(*specs))


def launch(
    body: Body, static: Hashable, tensors: Sequence[Tensor], mode: Mode, any_length: bool = False
) -> Any:
    """Returns `body(static, *tensors)`, which is traced once for each `static` and each set of
    shapes.

    Args:
        any_length: Whether one trace serves any length of each tensor's first axis.
    """
    if mode.runs_as == "python":
        with using(mode):
            return body(static, *tensors)
    return traced(body, static, _signature(tensors, any_length), mode)(*tensors)


@dataclass(frozen=True)
class Nest:
    """Stands for a body whose arguments are structures of tensors, and takes those as a
    flat list.
    """

    body: Body
    description: str  # of the structure, which is not hashable itself
    structure: Any = field(compare=False)

    @classmethod
    def of(cls, body: Body, arguments: Sequence[Any]) -> Nest:
        structure = tf.nest.map_structure(lambda _: 0, arguments)
        return cls(body, repr(structure), structure)

    @property
    def __name__(self) -> str:
        return self.body.__name__

    def __call__(self, static: Hashable, *tensors: Tensor) -> Any:
        return self.body(static, *tf.nest.pack_sequence_as(self.structure, tensors))


def launch_nested(
    body: Body, static: Hashable, arguments: Sequence[Any], mode: Mode, as_one_call: bool = False
) -> Any:
    """Does what `launch` does for structures of tensors, with one trace for any length of their
    first axes. `as_one_call` is as for `traced`.
    """
    if mode.runs_as == "python":
        with using(mode):
            return body(static, *arguments)
    tensors = tf.nest.flatten(arguments)
    signature = _signature(tensors, any_length=True)
    return traced(Nest.of(body, arguments), static, signature, mode, as_one_call)(*tensors)


@dataclass(frozen=True, eq=False)
class Job:
    """One launch of a kernel."""

    static: Hashable
    tensors: Sequence[Tensor]
    device: str
    size: int  # the weights that it works on
    mode: Mode
    owner: int | None = None  # of a shard: its replica, which may be another worker's
    any_shape: bool = False  # one trace serves all shapes of the last tensor
    any_length: bool = False  # as for `launch`

    @property
    def signature(self) -> Signature:
        *others, last = _signature(self.tensors, self.any_length)
        return (*others, (last[0], None) if self.any_shape else last)


def zero_outputs(body: Body, job: Job) -> Any:
    """Returns zeros in place of a job's result.

    An axis whose length only a run can tell is empty.
    """

    def zeros_like(output: Tensor | None) -> Tensor | None:
        if output is None:
            return None
        return tf.zeros([length or 0 for length in output.shape], output.dtype)

    kernel = traced(body, job.static, job.signature, job.mode._replace(runs_as="graph"))
    return tf.nest.map_structure(zeros_like, kernel.structured_outputs)


def launch_all(body: Body, jobs: Sequence[Job]) -> list[Any]:
    """Returns the result of `body` for each job.

    All jobs but those that run as Python are traced first, so an error in one leaves all unwritten.
    """
    kernels = {
        job: traced(body, job.static, job.signature, job.mode)
        for job in jobs
        if job.mode.runs_as != "python"
    }
    results = {}
    # The largest start first, so that no thread is left with a long one at the end.
    for job in sorted(jobs, key=lambda job: (job in kernels, -job.size)):
        with tf.device(job.device):
            if job in kernels:
                results[job] = kernels[job](*job.tensors)
            else:
                results[job] = launch(body, job.static, job.tensors, job.mode)
    return [results[job] for job in jobs]


def run_if(condition: Tensor | None, action: Callable[..., Any], *arguments: Any) -> None:
    """Calls `action` if `condition` holds or is None.

    To choose between old and new values with `tf.where` instead would make XLA copy the state.
    """

    def run() -> None:
        action(*arguments)

    if condition is None:
        run()
    else:
        tf.cond(condition, run, lambda: None)


def run_on_tables_if(condition: Tensor | None, action: Callable[[], Any]) -> Tensor:
    """Does what `run_if` does, for an action that writes to tables, in a loop of at most one turn.

    Where XLA copies a table for a branch, it does so even if the branch is not taken.

    Returns:
        A tensor that is computed after the action, for `depends_on`.
    """

    def turn(_: Tensor) -> list[Tensor]:
        action()
        return [tf.constant(False)]

    if condition is None:
        (done,) = turn(None)
    else:
        (done,) = tf.while_loop(tf.identity, turn, [condition])
    return done
