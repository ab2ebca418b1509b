"""A solver's state as named arrays, which may be loaded before its variables are known."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim._utils.versions import FORMAT_VERSION, check_version
from tf_optim.quasi_newton.result import Phase
from tf_optim.quasi_newton.solver import PROGRESS_LENGTH, VECTORS

Arrays = dict[str, Any]
VERSION = "format_version"
_TYPES = ("float32", "float64")


def slot_names(of_curvature: Iterable[str]) -> list[str]:
    return ["progress", *VECTORS, *of_curvature]


def write(store: Any, arrays: Arrays) -> None:
    store[VERSION] = np.array(FORMAT_VERSION)
    for name, value in arrays.items():
        store[name] = value


def read(store: Any, names: Iterable[str]) -> Arrays | None:
    """Returns the checked arrays, which are none before a first step, or None for another
    optimizer's state.
    """
    keys = set(store.keys()) - {VERSION}
    if keys and keys != set(names):
        return None
    if VERSION in store.keys():  # noqa: SIM118
        check_version(np.asarray(store[VERSION]).tolist(), "state")
    arrays = {name: np.asarray(store[name]) for name in keys}
    if arrays:
        progress = arrays["progress"]
        if progress.shape != (PROGRESS_LENGTH,) or progress[0] not in list(Phase):
            raise ValueError(f"The saved optimizer state is damaged: its progress is {progress}.")
    return arrays


def to_tensors(arrays: Arrays, names: Iterable[str]) -> dict[str, tf.Tensor]:
    """Returns the arrays for a checkpoint, whose keys and types must be known before it is read.

    So each name is there in both types, with a scalar for the type that it does not have.
    """
    tensors = {VERSION: tf.constant(FORMAT_VERSION)}
    with tf.device("CPU:0"):
        for name in names:
            tensors.update({f"{name}_{dtype}": tf.zeros([], dtype) for dtype in _TYPES})
        for name, value in arrays.items():
            tensors[f"{name}_{value.dtype.name}"] = tf.constant(value)
    return tensors


def from_tensors(tensors: Mapping[str, tf.Tensor]) -> Arrays:
    arrays = {name.rpartition("_")[0]: x.numpy() for name, x in tensors.items() if x.shape.rank}
    return {VERSION: tensors[VERSION].numpy(), **arrays}
