"""The two-dimensional view, inputs by outputs, that matrix rules take of a Keras kernel."""

from __future__ import annotations

import math

from ..rule import ParameterInfo

_PROJECTS_TO_HEADS = ("query", "key", "value")


def matrix_shape(info: ParameterInfo, input_axes: int | None) -> tuple[int, int]:
    """The first `input_axes` axes are the inputs, the others the outputs.

    By default only the last axis is an output, as in dense and convolution kernels and in attention's
    `(heads, size, model)` output kernel; its query, key and value kernels are `(model, heads, size)`.
    """
    shape = info.shape
    if input_axes is None:
        layer = ["", *info.path.split("/")][-2]
        input_axes = 1 if len(shape) == 3 and layer.startswith(_PROJECTS_TO_HEADS) else len(shape) - 1
    if not 0 < input_axes < len(shape):
        raise ValueError(f"`input_axes={input_axes}` leaves no matrix of {info.path}, which has shape {shape}.")
    return math.prod(shape[:input_axes]), math.prod(shape[input_axes:])
