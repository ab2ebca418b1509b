"""Checks what a rule's functions return.

This happens when a kernel is traced, so it costs a step nothing.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_optim._update.algorithm import Algorithm
from tf_optim.arguments.messages import unknown
from tf_optim.rule import Result, State, Tensor


def checked(algorithm: Algorithm, function: str, result: Any, w: Tensor, state: State) -> Result:
    """Returns a rule's `result`, which must be new values for `w` and for some of the `state`."""
    if not isinstance(result, Sequence) or len(result) != 2:
        raise TypeError(
            f"`{function}` of {algorithm.label} must return the weights and a dict of state, as a "
            "pair."
        )
    _check_shape(algorithm, function, "weights", result[0], w)
    if tf.is_tensor(result[0]) and result[0].dtype != w.dtype:
        raise TypeError(
            f"`{function}` of {algorithm.label} returns {result[0].dtype.name} weights, but was "
            f"given {w.dtype.name}."
        )
    return result[0], checked_state(algorithm, function, result[1], state)


def checked_state(algorithm: Algorithm, function: str, new: Any, state: State) -> State:
    if not isinstance(new, Mapping):
        raise TypeError(
            f"`{function}` of {algorithm.label} must return its state as a dict; got "
            f"{type(new).__name__}."
        )
    for name, value in new.items():
        if name not in state:
            raise ValueError(unknown(f"state from `{function}` of {algorithm.label}:", name, state))
        _check_shape(algorithm, function, repr(name), value, state[name])
    return new


def _check_shape(algorithm: Algorithm, function: str, what: str, new: Any, old: Tensor) -> None:
    shape = tf.TensorShape(getattr(new, "shape", ()))
    if (
        new is None
        or not shape.is_compatible_with(old.shape)
        or (shape.rank == 0 and old.shape.rank is None)
    ):
        got = "None" if new is None else f"shape {shape}"
        wanted = "the variable's shape" if old.shape.rank is None else f"shape {old.shape}"
        raise ValueError(
            f"`{function}` of {algorithm.label} returns {got} for the {what} of {wanted}."
        )
