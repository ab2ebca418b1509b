"""Runs a rule on variables that the caller owns, for `tf_optim.ops`: no groups, clipping or saved state."""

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

# `(values, g, h) -> new values`, by argument name. `RESULT` among the new values is returned to the caller.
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
    dtype = compute_dtype(call.dtype)
    handles = dict(zip(call.variables, tensors, strict=False))
    h = Settings(**dict(zip(call.numbers, tf.unstack(scalars), strict=True)), **dict(call.flags), dtype=dtype)
    g, ids = tensors[-1], tensors[-2] if call.is_sparse and call.lazy else None
    if call.is_sparse and not call.lazy:
        g = sparse.masked(sparse.Rows(*tensors[-2:]), call.shape, call.mode).values
    if ids is None:
        stored = {name: read(handle, call.dtype, call.shape) for name, handle in handles.items()}
    else:
        stored = {name: sparse.read_rows(x, call.dtype, call.shape, ids, call.mode) for name, x in handles.items()}
    values = {name: tf.cast(x, dtype) for name, x in stored.items()}
    new = {name: tf.cast(x, call.dtype) for name, x in call.update(values, tf.cast(g, dtype), h).items()}
    result = new.pop(RESULT, None)
    for name, value in new.items():
        if ids is None:
            write(handles[name], value)
        else:
            sparse.write_rows(handles[name], call.shape, ids, value, call.mode)
    return result


def _ascending(rows: sparse.Rows) -> sparse.Rows:
    """A result then does not depend on the order of the ids, not even in its last bit."""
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
    """Checks everything, then updates `variables` in one kernel. With `lazy`, sparse means listed rows only."""
    held = {name: storage(variable, f"`{name}`") for name, variable in variables.items()}
    for name, value in held.items():
        if isinstance(value, tf.distribute.DistributedValues):
            raise TypeError(f"`{name}` is distributed. Pass one replica's own variables, or use an optimizer class.")
    (first, model), *others = held.items()
    check_trainable(model, f"`{first}`")
    shape, seen = shape_of(model), {id(model): first}
    for name, value in others:
        if value.dtype != model.dtype:
            raise TypeError(f"`{name}` has type {value.dtype.name}, but `{first}` has type {model.dtype.name}.")
        if shape_of(value) != shape:
            raise ValueError(f"`{name}` has shape {shape_of(value)}, but `{first}` has shape {shape}.")
        if seen.setdefault(id(value), name) != name:
            raise ValueError(f"`{name}` and `{seen[id(value)]}` are the same variable.")
    for name, flag in flags.items():
        if not isinstance(flag, bool | np.bool_):
            raise TypeError(f"`{name}` must be True or False; got {flag!r}.")
    mode = devices.mode_of(RANGES["jit_compile"].check("jit_compile", jit_compile), model.device)
    mode = mode._replace(in_callers_xla=in_xla())
    with devices.float64_on_host(not mode.float64):
        scalars = tf.stack([_scalar(name, value) for name, value in settings.items()])

    checks: list[Any] = []
    gradient = checked_gradient(grad, shape, model.dtype, f"`{first}` (`grad`)", checks)
    is_sparse = isinstance(gradient, tf.IndexedSlices)
    given = grad.values if is_sparse else grad
    if tf.is_tensor(given) and tf.as_dtype(given.dtype) != model.dtype:
        raise TypeError(f"`grad` has type {tf.as_dtype(given.dtype).name}, but `{first}` has type {model.dtype.name}.")
    if is_sparse and not mode.in_callers_xla:
        checks.append(sparse.assert_in_range([gradient.indices], shape[:1], [f"`{first}`"]))
    if is_sparse and not shape[0]:
        return gradient
    checks = [check for check in checks if check is not None]
    if mode.dynamic and is_sparse and not lazy:  # the pass over all rows is then the same for any number of ids
        with tf.control_dependencies(checks), tf.device(model.device):
            gradient = sparse.dense(gradient, shape, compute_dtype(model.dtype), mode, most_ids=0)
        is_sparse = False
    if mode.dynamic and is_sparse:
        mode = mode.inline
    elif not is_sparse:
        mode = budget.for_tensor(mode, math.prod(shape), (update, model.dtype, tuple(flags.items())), shape)
    call = _Call(update, tuple(held), tuple(settings), tuple(flags.items()), shape, model.dtype, is_sparse, lazy, mode)
    with tf.control_dependencies(checks), tf.device(model.device):
        parts = _ascending(sparse.merge(gradient, shape, compute_dtype(model.dtype), mode)) if is_sparse else [gradient]
        result = launch(_kernel, call, [scalars, *(value.handle for value in held.values()), *parts], mode)
    if result is None or not is_sparse:
        return result
    listed = tf.where(parts[0] >= 0)[:, 0]
    return tf.IndexedSlices(tf.gather(result, listed), tf.gather(parts[0], listed), tf.constant(shape))
