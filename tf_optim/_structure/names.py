"""A variable's kind and axes from its name and shape alone, for where its layer is unknown or tells
nothing.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from tf_optim.rule import Shape
from tf_optim.rule.parameter_info import BIAS, EMBEDDING, HEAD, KERNEL, NORM, POSITION, outputs_last

_POSITION = {"position", "positions", "positional"}
_TO_HEADS = {"query", "key", "value", "q", "k", "v"}


class Layout(NamedTuple):
    """What a variable is, and what its axes mean. The fields are those of `ParameterInfo`."""

    kind: str
    axes: str
    units: tuple[int, ...] | None = None


class Names:
    """The words in a variable's name, and in that of its layer."""

    def __init__(self, path: str) -> None:
        layer, name = ["", *path.lower().split("/")][-2:]
        self.own = set(re.findall("[a-z]+", name))
        self.layer = set(re.findall("[a-z]+", layer))
        self.both = self.own | self.layer
        self.experts = bool({"expert", "experts"} & self.both)
        self.to_heads = bool(_TO_HEADS & self.both) or layer.startswith(("query", "key", "value"))
        # "pos" on an Embedding layer may mean parts of speech.
        self.position = bool(
            _POSITION & self.own or (_POSITION & self.layer and "token" not in self.layer)
        )
        self.norm = bool({"gamma", "beta", "scale"} & self.own) or "norm" in layer


def guess(path: str, shape: Shape) -> Layout:
    names = Names(path)
    axes = outputs_last(len(shape))
    if (
        len(shape) <= 1
        or {"bias", "gamma", "beta"} & names.own
        or (names.norm and "scale" in names.own)
    ):
        return Layout(NORM if names.norm and "bias" not in names.own else BIAS, axes)
    if {"reverse", "embeddings"} <= names.own:
        return Layout(HEAD, axes)
    if "kernel" not in names.own:
        if names.position or {"pos", "cls"} & names.own or (len(shape) == 3 and shape[0] == 1):
            return Layout(POSITION, axes)
        if any("embedding" in word for word in names.own):
            return Layout(EMBEDDING, axes)
    return Layout(KERNEL, _kernel_axes(names, shape))


def _kernel_axes(names: Names, shape: Shape) -> str:
    rank = len(shape)
    if rank == 2:
        return "io"
    if rank == 3 and names.experts:
        return "sio"
    if rank == 3 and names.to_heads and "conv" not in names.both:
        # The model's width is above the number of heads.
        return "oio" if shape[1] > shape[0] else "ioo"
    if "pointwise" not in names.own and (
        {"depthwise", "dw", "dwconv"} & names.both and shape[-2] > 1
    ):
        return "i" * (rank - 2) + "oo"
    if rank == 4 and "conv" not in names.layer:
        height, width, channels, multiplier = shape
        if height == width > 1 and channels > 1 and multiplier == 1:
            # A depthwise kernel without that name.
            return "iioo"
    if {"transpose", "deconv"} & names.layer:
        return "i" * (rank - 2) + "oi"
    return outputs_last(rank)
