"""Runs a rule on variables that the caller owns, for `tf_optim.ops`: no groups, clipping or saved
state.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from tf_optim._runtime import budget, sparse
from tf_optim._runtime.checks import check_trainable, checked_gradient
from tf_optim._runtime.launch import launch, read, write
from tf_optim._structure.variables import shape_of, storage
from tf_optim._update.precision import compute_dtype
from tf_optim._utils import devices
from tf_optim._utils.mode import Mode
from tf_optim._utils.scopes import in_xla
from tf_optim.arguments.common import RANGES
from tf_optim.rule import Settings, Shape, State, Tensor

# `(values, g, h) -> new values`, by argument name. `RESULT` among the new values is returned to the
# caller.
Update: TypeAlias = Callable[[State, Tensor, Settings], State]
RESULT = "result"


class _Call(NamedTuple):
    update: Update
    variables: tuple[str, ...]
    numbers: tuple[str, ...]
    flags: tuple[tuple[str, bool], ...]
    shape: Shape
    dtype: tf.DType
    is_sparse: bool
    lazy: bool
    mode: Mode


def _kernel(call: _Call, scalars: Tensor, *tensors: Tensor) -> Tensor | None:
    """Reads the variables, runs the update and writes them.

    `tensors` are their handles, and then the gradient.
    """
    dtype = compute_dtype(call.dtype)
    handles = dict(zip(call.variables, tensors, strict=False))
    settings = dict(zip(call.numbers, tf.unstack(scalars), strict=True))
    h = Settings(**settings, **dict(call.flags), dtype=dtype)

    ids = None  # None: all rows
    g = tensors[-1]
    if call.is_sparse and call.lazy:
        ids = tensors[-2]
    elif call.is_sparse:
        g = sparse.masked(sparse.Rows(*tensors[-2:]), call.shape, call.mode).values

    values = {}
    for name, handle in handles.items():
        if ids is None:
            stored = read(handle, call.dtype, call.shape)
        else:
            stored = sparse.read_rows(handle, call.dtype, call.shape, ids, call.mode)
        values[name] = tf.cast(stored, dtype)

    new = {
        name: tf.cast(x, call.dtype)
        for name, x in call.update(values, tf.cast(g, dtype), h).items()
    }
    result = new.pop(RESULT, None)
    for name, value in new.items():
        if ids is None:
            write(handles[name], value)
        else:
            sparse.write_rows(handles[name], call.shape, ids, value, call.mode)
    return result


def _ascending(rows: sparse.Rows) -> sparse.Rows:
    """Returns the rows sorted by id, so that not even a result's last bit depends on
    their order.
    """
    order = tf.argsort(rows.ids)
    return sparse.Rows(tf.gather(rows.ids, order), tf.gather(rows.values, order))


def _scalar(name: str, value: Any) -> Tensor:
    message = f"`{name}` must be a real number, or a tensor of shape () or (1,); got {value!r}."
    if isinstance(value, bool) or not (
        isinstance(value, numbers.Real | np.ndarray | np.generic) or tf.is_tensor(value)
    ):
        raise TypeError(message)
    x = tf.convert_to_tensor(value, dtype_hint=tf.float64)
    if not (x.dtype.is_floating or x.dtype.is_integer):
        raise TypeError(message)
    if not (x.shape.is_compatible_with(()) or x.shape.is_compatible_with((1,))):
        raise ValueError(message)
    return tf.reshape(tf.cast(x, tf.float64), [])


def _checked_variables(variables: Mapping[str, Any]) -> dict[str, tf.Variable]:
    """Returns each argument's `tf.Variable`.

    They must be distinct, and have the first one's type and shape.
    """
    held = {name: storage(variable, f"`{name}`") for name, variable in variables.items()}
    for name, value in held.items():
        if isinstance(value, tf.distribute.DistributedValues):
            raise TypeError(
                f"`{name}` is distributed. Pass one replica's own variables, or use an optimizer "
                "class."
            )

    (first, weights), *others = held.items()
    check_trainable(weights, f"`{first}`")
    shape = shape_of(weights)
    names = {id(weights): first}
    for name, value in others:
        if value.dtype != weights.dtype:
            raise TypeError(
                f"`{name}` has type {value.dtype.name}, but `{first}` has type "
                f"{weights.dtype.name}."
            )
        if shape_of(value) != shape:
            raise ValueError(
                f"`{name}` has shape {shape_of(value)}, but `{first}` has shape {shape}."
            )
        if names.setdefault(id(value), name) != name:
            raise ValueError(f"`{name}` and `{names[id(value)]}` are the same variable.")
    return held


def _checked_grad(grad: Any, name: str, weights: tf.Variable, mode: Mode) -> tuple[Any, list[Any]]:
    """Returns the gradient of the argument `name`, and the checks that are left to the graph."""
    shape = shape_of(weights)
    checks: list[Any] = []
    gradient = checked_gradient(grad, shape, weights.dtype, f"`{name}` (`grad`)", checks)
    is_sparse = isinstance(gradient, tf.IndexedSlices)

    given = grad.values if is_sparse else grad
    if tf.is_tensor(given) and tf.as_dtype(given.dtype) != weights.dtype:
        raise TypeError(
            f"`grad` has type {tf.as_dtype(given.dtype).name}, but `{name}` has type "
            f"{weights.dtype.name}."
        )
    if is_sparse and not mode.in_callers_xla:
        checks.append(sparse.assert_in_range([gradient.indices], shape[:1], [f"`{name}`"]))
    return gradient, [check for check in checks if check is not None]


@tf.autograph.experimental.do_not_convert
def run(
    update: Update,
    variables: Mapping[str, Any],
    grad: Any,
    settings: Mapping[str, Any],
    flags: Mapping[str, Any],
    jit_compile: bool | str,
    lazy: bool = True,
) -> Any:
    """Updates `variables` in one kernel, and returns the update's `RESULT` if it has one.

    The first variable holds the weights. With `lazy`, a sparse gradient changes only its rows.
    """
    # Check everything before anything is written.
    held = _checked_variables(variables)
    first, weights = next(iter(held.items()))
    shape = shape_of(weights)
    for name, flag in flags.items():
        if not isinstance(flag, bool | np.bool_):
            raise TypeError(f"`{name}` must be True or False; got {flag!r}.")
    mode = devices.mode_of(RANGES["jit_compile"].check("jit_compile", jit_compile), weights.device)
    mode = mode._replace(in_callers_xla=in_xla())
    with devices.float64_on_host(not mode.float64):
        scalars = tf.stack([_scalar(name, value) for name, value in settings.items()])
    gradient, checks = _checked_grad(grad, first, weights, mode)
    is_sparse = isinstance(gradient, tf.IndexedSlices)
    if is_sparse and not shape[0]:
        return gradient

    # On a CPU, nothing may be compiled for the number of ids.
    dtype = compute_dtype(weights.dtype)
    if mode.dynamic and is_sparse and not lazy:
        with tf.control_dependencies(checks), tf.device(weights.device):
            gradient = sparse.dense(gradient, shape, dtype, mode, most_ids=0)
        is_sparse = False
    if not is_sparse:
        mode = budget.for_tensor(
            mode, math.prod(shape), (update, weights.dtype, tuple(flags.items())), shape
        )
    elif mode.dynamic:
        mode = mode.inline

    call = _Call(
        update=update,
        variables=tuple(held),
        numbers=tuple(settings),
        flags=tuple(flags.items()),
        shape=shape,
        dtype=weights.dtype,
        is_sparse=is_sparse,
        lazy=lazy,
        mode=mode,
    )
    handles = [variable.handle for variable in held.values()]
    with tf.control_dependencies(checks), tf.device(weights.device):
        if not is_sparse:
            return launch(_kernel, call, [scalars, *handles, gradient], mode)
        rows = _ascending(sparse.merge(gradient, shape, dtype, mode))
        result = launch(_kernel, call, [scalars, *handles, *rows], mode)
    if result is None:
        return None
    listed = tf.where(rows.ids >= 0)[:, 0]
    return tf.IndexedSlices(
        tf.gather(result, listed), tf.gather(rows.ids, listed), tf.constant(shape)
    )
