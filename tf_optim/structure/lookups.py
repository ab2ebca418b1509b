"""Tells a table of positions from a table of features, by where its ids come from.

A name cannot: `job_position` is a feature, and the position table of Keras's tutorials is `embedding_1`.
Positions are counted from the input's shape or its mask, while a feature's ids are the input's values.
"""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from ..parameter_info import EMBEDDING, POSITION
from .layers import LayerTree, calls_of
from .names import Layout
from .tracing import LOOKUPS, Failure, Trace, graph_of, trace, trace_graph
from .variables import key, path_of, weights_of

_IGNORE_VALUES = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike", "Cumsum")
# A model may take its positions as an input, as BERT's `position_ids`. Only this name then tells.
_PLAIN_NAME = re.compile(r"(^|/)position(al|s)?_embeddings?(_\d+)?/[^/]*$")


def read_lookups(model: LayerTree, layouts: Mapping[int, Layout]) -> dict[int, Layout]:
    """Returns the layouts of the tables whose lookups can be followed, by their keys."""
    tables = _tables(model, layouts)
    if not tables:
        return {}
    from_values = _ids_from_values(model, tables)
    if isinstance(from_values, Failure):
        if unsure := [path for own, path in tables.items() if _is_unsure(path, layouts[own])]:
            warnings.warn(
                f"{unsure[0]} is taken for a position table because of its name, since the model cannot be traced: "
                f'{from_values.cause.rstrip(".")}. Set `kind` in a group to "embedding" if it holds a feature.',
                stacklevel=2,
            )
        return {}
    found = {}
    for own, is_feature in from_values.items():
        is_feature = is_feature and not _PLAIN_NAME.search(tables[own])
        found[own] = layouts[own]._replace(kind=EMBEDDING if is_feature else POSITION)
    return found


def _is_unsure(path: str, layout: Layout) -> bool:
    return layout.kind == POSITION and not _PLAIN_NAME.search(path)


def _tables(model: LayerTree, layouts: Mapping[int, Layout]) -> dict[int, str]:
    """Returns the paths of the `Embedding` layers' tables, and of other matrices named for positions."""
    tables = {}
    for tree in model.known.values():
        is_embedding = isinstance(tree.layer, keras.layers.Embedding)
        for variable in tree.own:
            kind, axes = layouts[key(variable)]
            if len(axes) == 2 and (kind == POSITION or (kind == EMBEDDING and is_embedding)):
                tables[key(variable)] = path_of(variable)
    return tables


def _ids_from_values(model: LayerTree, tables: Collection[int]) -> dict[int, bool] | Failure:
    """For each table that is looked up, whether any of its ids depend on the input's values."""
    functional = _functional(model.layer)
    if functional is None:
        traced = trace(model)
    else:
        calls = _calls_up_to(functional, tables)
        if all(_passes_values_on(call.operation) for call in calls):  # a recommender's many tables need no trace
            looked_up = (key(variable) for call in calls for variable in _weights(call.operation))
            return {own: True for own in looked_up if own in tables}
        specs = [_spec(tensor) for tensor in functional.inputs]
        run = functools.partial(_run_up_to, functional, tables)
        traced = trace_graph(model.layer, functools.partial(graph_of, run, specs))
    if isinstance(traced, Failure):
        return traced
    dependent = _depend_on_values(traced)
    found: dict[int, bool] = {}
    for operation, operand, weight in traced.uses:
        if weight.key in tables and operation.type in LOOKUPS and operand == 0:
            found[weight.key] = found.get(weight.key, False) or operation.inputs[1].op in dependent
    return found


def _depend_on_values(traced: Trace) -> set[tf.Operation]:
    dependent = {operation for operation in traced.sources if operation.type == "Placeholder"}
    for operation in traced.graph.get_operations():
        if operation.type not in _IGNORE_VALUES and any(tensor.op in dependent for tensor in operation.inputs):
            dependent.add(operation)
    return dependent


# A functional model is traced only as far as its tables, which is a small part of a large one.


def _functional(layer: Any) -> Any:
    """Returns the functional model that `layer` is or runs, or None."""
    if isinstance(layer, keras.Sequential):
        return layer._functional
    return layer if isinstance(layer, keras.Function) else None


def _weights(operation: Any) -> list[Any]:
    return weights_of(operation) if isinstance(operation, keras.Layer) else []


def _passes_values_on(operation: Any) -> bool:
    """Whether it is one of Keras's plain layers, none of which turns its input into positions."""
    is_keras_s = getattr(keras.layers, type(operation).__name__, None) is type(operation)
    return is_keras_s and not isinstance(operation, keras.layers.Lambda | keras.layers.Wrapper | keras.layers.RNN)


def _calls_up_to(model: Any, tables: Collection[int]) -> list[Any]:
    """Returns the calls of the layers that hold the tables, and the calls that feed those, in order."""
    needed: set[int] = set()
    calls = []
    for call in reversed(calls_of(model)):
        looks_up = any(key(variable) in tables for variable in _weights(call.operation))
        is_output_layer = call.arguments.kwargs.get("reverse") is True
        if (looks_up and not is_output_layer) or not needed.isdisjoint(map(id, call.outputs)):
            needed.update(map(id, call.input_tensors))
            calls.append(call)
    return calls[::-1]


def _spec(tensor: Any) -> Any:
    if getattr(tensor, "ragged", False):
        return tf.RaggedTensorSpec(tensor.shape, tensor.dtype)
    return tf.TensorSpec(tensor.shape, tensor.dtype)


def _run_up_to(model: Any, tables: Collection[int], inputs: Sequence[Any]) -> None:
    values = dict(zip(map(id, model.inputs), inputs, strict=True))
    calls = _calls_up_to(model, tables)
    needed = {id(tensor) for call in calls for tensor in call.input_tensors}
    for call in calls:
        if not all(id(tensor) in values for tensor in call.input_tensors):  # it comes before the model's inputs
            continue
        arguments, keywords = call.arguments.fill_in(values)
        nested = _functional(call.operation)
        if nested is not None and arguments and needed.isdisjoint(map(id, call.outputs)):
            _run_up_to(nested, tables, keras.tree.flatten(arguments[0]))
        else:
            outputs = keras.tree.flatten(call.operation(*arguments, **keywords))
            values.update(zip(map(id, call.outputs), outputs, strict=True))
