"""Traces a layer's `call`, to see what it does with its variables.

Nothing runs, and the layer stays as it was.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_optim._keras_versions import is_a, is_from_keras_2
from tf_optim._structure.layers import LayerTree, all_layers, handles
from tf_optim._structure.variables import key, shape_of, weights_of
from tf_optim._utils.scopes import detached
from tf_optim.rule import Shape

_STOP_GRADIENTS = ("StopGradient", "ZerosLike", "OnesLike")
LOOKUPS = ("ResourceGather", "GatherV2")
_USE_WITHOUT_DATA = (*LOOKUPS, "Tile", "BroadcastTo")
# For each axis of a tensor, the variable's axes that it runs over.
Axes = tuple[tuple[int, ...], ...]


class Weight(NamedTuple):
    """A tensor that comes from one variable and no data."""

    key: int
    shape: Shape  # the variable's
    axes: Axes | None  # None if they have been mixed


class Use(NamedTuple):
    """An operation where a variable meets data."""

    operation: tf.Operation
    operand: int
    weight: Weight


class Trace(NamedTuple):
    graph: Any  # a FuncGraph
    uses: list[Use]
    # For each operation on data, those that its gradient reaches.
    sources: dict[tf.Operation, list[tf.Operation]]


class Failure(NamedTuple):
    """Why a layer could not be traced."""

    cause: str


def trace(tree: LayerTree) -> Trace | Failure:
    """Traces a layer from the shapes that it was built with, once for all who ask."""
    if tree.traced is None:
        tree.traced = _trace_from_shapes(tree.layer)
    result: Trace | Failure = tree.traced
    return result


def _trace_from_shapes(layer: Any) -> Trace | Failure:
    if is_from_keras_2(layer) and layer._saved_model_inputs_spec is not None:
        # Keras 2 has kept the types of the first call too.

        def call(arguments: Any) -> Any:
            args, kwargs = arguments
            return layer(*args, **kwargs)

        specs = layer._get_save_spec(dynamic_batch=False, inputs_only=False)
        return trace_graph(layer, functools.partial(graph_of, call, specs))

    config = (layer.get_build_config() if is_a(layer, "layers.Layer") else None) or {}
    shapes = config.get("shapes_dict") or {"": config.get("input_shape")}
    if shapes == {"": None}:
        return Failure("it does not know the shapes of its inputs")
    causes = []
    for dtype in (tf.float32, tf.int32):  # Keras keeps no types
        result = trace_graph(layer, functools.partial(_graph, layer, shapes, dtype))
        if isinstance(result, Trace):
            return result
        causes.append(result.cause)
    return Failure("; and with integer inputs, ".join(dict.fromkeys(causes)))


def trace_graph(layer: Any, make_graph: Callable[[], Any]) -> Trace | Failure:
    """Follows the variables of `layer` through the graph that `make_graph` traces."""
    try:
        with _restoring(layer):
            return _follow(detached(make_graph), weights_of(layer))
    except Exception as error:  # `call` is the user's code, and may raise anything
        # Keras puts its own lines around the message, which it sets in bold.
        bold = re.findall(r"\x1b\[1m(.*?)(?:\x1b\[0m|$)", str(error), re.MULTILINE)
        message = bold[-1] if bold else str(error).partition("\n")[0]
        return Failure(f"{type(error).__name__}: {message}")


def graph_of(call: Callable[[Any], Any], specs: Any) -> Any:
    """Returns the graph of a function of one argument, which may create no variable."""

    def tensors(arguments: Any) -> list[Any]:
        with tf.variable_creator_scope(_no_new_variables):
            return [
                output for output in keras.tree.flatten(call(arguments)) if tf.is_tensor(output)
            ]

    return tf.function(tensors, autograph=False).get_concrete_function(specs).graph


@contextlib.contextmanager
def _restoring(layer: Any) -> Iterator[None]:
    """Puts back what a traced `call` changes in the layers: their losses, attributes, lists and
    dicts.
    """
    containers: list[Any] = [vars(sublayer) for sublayer in all_layers(layer)]
    seen = set(map(id, containers))
    for container in containers:
        members = container.values() if isinstance(container, dict) else container
        for item in members:
            if isinstance(item, dict | list | tuple) and id(item) not in seen:
                seen.add(id(item))
                containers.append(item)
    dicts = [(x, dict(x)) for x in containers if isinstance(x, dict)]
    lists = [(x, list(x)) for x in containers if isinstance(x, list)]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        for now, before in dicts:
            for name in (
                name for name, value in before.items() if name not in now or now[name] is not value
            ):
                now[name] = before[name]
            for name in now.keys() - before.keys():
                del now[name]
        for items, contents in lists:
            if list(map(id, items)) != list(map(id, contents)):
                items[:] = contents


def _no_new_variables(*args: Any, **kwargs: Any) -> None:
    raise ValueError("The layer is not fully built.")


def _specs(shapes: Any, dtype: tf.DType) -> Any:
    if isinstance(shapes, dict):
        return {name: _specs(shape, dtype) for name, shape in shapes.items()}
    if all(size is None or isinstance(size, int) for size in shapes):
        return tf.TensorSpec(list(shapes), dtype)
    return [_specs(shape, dtype) for shape in shapes]


def _graph(layer: Any, shapes: dict[str, Any], dtype: tf.DType) -> Any:
    def call(arguments: dict[str, Any]) -> Any:
        named = {name.removesuffix("_shape"): value for name, value in arguments.items()}
        return layer(*named.values()) if len(named) == 1 else layer(**named)

    return graph_of(call, {name or "input": _specs(shape, dtype) for name, shape in shapes.items()})


def _follow(graph: Any, variables: list[Any]) -> Trace:
    """Follows each variable from its handle to where it meets data."""
    owners = {id(handle): variable for variable in variables for handle in handles(variable)}
    weights: dict[str, list[Weight]] = {
        inside.name: [_whole(variable)]
        for outside, inside in graph.captures
        if (variable := owners.get(id(outside))) is not None
    }
    captured = {inside.name for _, inside in graph.captures}
    result = Trace(graph, [], {x.op: [] for x in graph.inputs if x.name not in captured})
    for operation in graph.get_operations():
        if operation.type in _STOP_GRADIENTS:
            result.sources[operation] = []
            continue
        read = [
            Use(operation, i, weight)
            for i, x in enumerate(operation.inputs)
            for weight in weights.get(x.name, ())
        ]
        data = [x for x in operation.inputs if x.op in result.sources]
        floats = [
            x.op
            for x in data
            if not (x.dtype.is_integer or x.dtype.is_bool or x.dtype == tf.string)
        ]
        if read and not floats and operation.type not in _USE_WITHOUT_DATA:
            for output in (x for x in operation.outputs if not x.dtype.is_integer):
                weights[output.name] = list(dict.fromkeys(_carried(use, output) for use in read))
        elif read or data:
            result.sources[operation] = list(dict.fromkeys(floats))
            result.uses.extend(read)
    return result


def _whole(variable: Any) -> Weight:
    shape = shape_of(variable)
    return Weight(key(variable), shape, tuple((axis,) for axis in range(len(shape))))


def _carried(use: Use, output: tf.Tensor) -> Weight:
    """Returns what becomes of a weight in an operation that meets no data."""
    operation = use.operation
    weight = use.weight
    given = use.operation.inputs[use.operand]
    if weight.axes is None or given.dtype == tf.resource or output.shape.rank is None:
        return weight
    if operation.type == "Transpose":
        order = tf.get_static_value(operation.inputs[1])
        return weight._replace(axes=None if order is None else tuple(weight.axes[i] for i in order))
    if given.shape.rank == output.shape.rank and (
        operation.type != "Reshape" or given.shape == output.shape
    ):
        return weight
    if given.shape.rank and given.shape[1:] == output.shape:  # one matrix of a stack
        return weight._replace(axes=weight.axes[1:])
    return weight._replace(axes=_merged(weight.axes, weight.shape, output.shape.as_list()))


def _merged(axes: Axes, shape: Shape, sizes: list[int | None]) -> Axes | None:
    """Returns the axes after a reshape to `sizes`, or None if that does more than merge axes."""
    left = [axis for of_variable in axes for axis in of_variable if shape[axis] > 1]
    merged = []
    for size in sizes:
        products = list(
            itertools.accumulate((shape[axis] for axis in left), operator.mul, initial=1)
        )
        if size not in products:
            return None
        merged.append(tuple(left[: products.index(size)]))
        del left[: products.index(size)]
    return None if left else tuple(merged)
