"""Each variable's kind and axes: from its layer's class and config, or from what a custom layer
does with it.
"""

from __future__ import annotations

from types import FunctionType
from typing import Any

from tf_optim._keras_versions import is_a
from tf_optim._structure.layers import LayerTree
from tf_optim._structure.names import Layout, Names, guess
from tf_optim._structure.tracing import LOOKUPS, Trace, Use, trace
from tf_optim._structure.variables import is_trainable, key, path_of, shape_of
from tf_optim.rule import Shape
from tf_optim.rule.parameter_info import (
    BIAS,
    EMBEDDING,
    HEAD,
    INPUT,
    KERNEL,
    NORM,
    OUTPUT,
    POSITION,
    STACKED,
    outputs_last,
)

DEPTHWISE = ("layers.DepthwiseConv1D", "layers.DepthwiseConv2D")
SEPARABLE = ("layers.SeparableConv1D", "layers.SeparableConv2D")
_PLAIN = ("layers.Conv1D", "layers.Conv2D", "layers.Conv3D")
_TRANSPOSED = ("layers.Conv1DTranspose", "layers.Conv2DTranspose", "layers.Conv3DTranspose")
_CELLS = ("layers.SimpleRNNCell", "layers.GRUCell", "layers.LSTMCell")
_OUTPUTS_LAST = ("layers.Dense", *_PLAIN, *SEPARABLE, *_CELLS)
_CONVOLUTION_AXES = {
    "Conv2D": "iiio",
    "DepthwiseConv2dNative": "iioo",
    "Conv2DBackpropInput": "iioi",
}


def read_layouts(model: LayerTree) -> dict[int, Layout]:
    """Returns the layout of each of the model's variables, by its key."""
    found: dict[int, Layout] = {}
    owners = [tree for tree in model.known.values() if tree.own]
    for tree in owners:
        found.update(
            (key(x), layout) for x in tree.own if (layout := _by_class(tree, x)) is not None
        )
    # The blocks of a model are alike, so one trace serves them all.
    traced: dict[Any, list[Layout]] = {}
    for tree in owners:
        if unknown := [x for x in tree.own if key(x) not in found]:
            alike = (type(tree.layer), *_switches(tree.layer), *map(_name_and_shape, unknown))
            if alike not in traced:
                traced[alike] = _by_trace(tree, unknown)
            found.update(zip(map(key, unknown), traced[alike], strict=True))
    return found


def _name_and_shape(variable: Any) -> tuple[str, Shape]:
    """Returns a variable's own name, without an automatic number, and its shape."""
    name = path_of(variable).rsplit("/", 1)[-1]
    return name.rstrip("_0123456789"), shape_of(variable)


def _switches(layer: Any) -> list[Any]:
    """Returns the attributes that may make two layers of one class use their
    variables differently.
    """
    public = [
        value for name, value in vars(layer).items() if not name.startswith("_") and name != "name"
    ]
    return [getattr(x, "__code__", x) for x in public if isinstance(x, bool | str | FunctionType)]


def _by_class(tree: LayerTree, variable: Any) -> Layout | None:
    """Returns a variable's layout if its layer's class tells it."""
    layer = tree.layer
    path = path_of(variable)
    rank = len(shape_of(variable))
    names = Names(path)
    usual = outputs_last(rank)
    if tree.is_norm or is_a(layer, "layers.PReLU"):
        return Layout(NORM, usual)
    if rank <= 1 or "bias" in names.own:
        return guess(path, shape_of(variable))
    if is_a(layer, "layers.Embedding") and "embeddings" in names.own:
        if "reverse" in names.own:
            return Layout(HEAD, usual)
        return Layout(POSITION if names.position else EMBEDDING, usual)
    if "kernel" not in names.own:
        return None
    if {"lora", "b"} <= names.own and rank == 2:  # the other factor has the kernel's axes
        return Layout(KERNEL, usual)
    if is_a(layer, "layers.EinsumDense"):
        axes = _einsum_axes(layer.equation, 1)
        return _kernel("sio" if axes == "oio" and names.experts else axes, rank)
    if is_a(layer, *DEPTHWISE) or (is_a(layer, *SEPARABLE) and "depthwise" in names.own):
        return Layout(KERNEL, usual[:-2] + "oo")  # each channel has its own filters
    if is_a(layer, *_TRANSPOSED):
        return Layout(KERNEL, usual[:-2] + "oi")
    return Layout(KERNEL, usual) if is_a(layer, *_OUTPUTS_LAST) else None


def _einsum_axes(equation: str, operand: int) -> str:
    """Returns the axes of an einsum's operand."""
    operands, result = equation.replace(" ", "").split("->")
    terms = operands.split(",")
    letters = terms.pop(operand)
    of_data = "".join(terms)

    axes = ""
    for letter in letters:
        if letter not in result:  # it is summed over
            axes += INPUT
        elif letter in of_data:
            axes += STACKED
        else:
            axes += OUTPUT
    return axes


def _kernel(axes: str, rank: int) -> Layout | None:
    if len(axes) != rank:
        return None
    # Without both inputs and outputs it only scales or weighs what it meets.
    return (
        Layout(KERNEL, axes) if {INPUT, OUTPUT} <= set(axes) else Layout(NORM, outputs_last(rank))
    )


def _by_trace(tree: LayerTree, variables: list[Any]) -> list[Layout]:
    """Returns the layouts of a custom layer's variables, from their first use in its `call`, or
    else from their names.
    """
    traced = trace(tree) if any(map(is_trainable, variables)) or not tree.trainable else None
    first = (
        {use.weight.key: use for use in reversed(traced.uses)} if isinstance(traced, Trace) else {}
    )
    layouts = []
    for variable in variables:
        path = path_of(variable)
        shape = shape_of(variable)
        use = first.get(key(variable))
        layout = _by_use(use, Names(path), shape) if use else None
        layouts.append(layout or guess(path, shape))
    return layouts


def _by_use(use: Use, names: Names, shape: Shape) -> Layout | None:
    """Returns a variable's layout if the operation in which it meets the data tells it."""
    operation = use.operation.type
    usual = outputs_last(len(shape))
    if operation in LOOKUPS and len(shape) == 2:
        return Layout(POSITION if names.position or "pos" in names.own else EMBEDDING, usual)
    if "kernel" not in names.own:
        if operation in ("ConcatV2", "Tile", "BroadcastTo"):
            return Layout(POSITION, usual)
        if operation in ("AddV2", "Sub"):
            return Layout(
                POSITION if names.position or sum(size > 1 for size in shape) > 1 else BIAS, usual
            )
        if operation in ("Mul", "RealDiv"):
            return Layout(NORM, usual)
    letters = _operand_axes(use)
    if use.weight.axes is None or len(letters) != len(use.weight.axes):
        return None
    by_axis = {
        axis: letter
        for merged, letter in zip(use.weight.axes, letters, strict=True)
        for axis in merged
    }
    axes = "".join(
        by_axis.get(axis, STACKED if size > 1 else OUTPUT) for axis, size in enumerate(shape)
    )
    # Experts that all get the same input look like attention heads, but heads divide the model's
    # width among them.
    if axes == "oio" and (names.experts or not (names.to_heads or shape[0] * shape[2] == shape[1])):
        axes = "sio"
    return _kernel(axes, len(shape))


def _operand_axes(use: Use) -> str:
    """Returns the axes of a weight in a product or a convolution, or nothing for
    another operation.
    """
    operation = use.operation
    left = use.operand == 0
    if operation.type == "Einsum":
        return _einsum_axes(operation.get_attr("equation").decode(), use.operand)
    if operation.type == "MatMul" or operation.type.startswith("BatchMatMul"):
        flags = ("transpose_a", "transpose_b") if operation.type == "MatMul" else ("adj_x", "adj_y")
        matrix = "oi" if left != operation.get_attr(flags[use.operand]) else "io"
        return STACKED * (len(use.weight.axes or ()) - 2) + matrix
    return _CONVOLUTION_AXES.get(operation.type, "")
