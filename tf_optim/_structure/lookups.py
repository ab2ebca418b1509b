"""Tells a table of positions from a table of features, by where its ids come from.

A name cannot: `job_position` is a feature, and the position table of Keras's tutorials is
`embedding_1`. Positions are counted from the input's shape or its mask, while a feature's ids are
the input's values. Constant ids are positions if the rows are added to the data; a recommender
multiplies by all its items.
"""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_optim._keras_versions import is_a, is_from_keras_2, keras_of
from tf_optim._structure.calls import Call, calls_of, is_functional
from tf_optim._structure.layers import LayerTree
from tf_optim._structure.names import Layout
from tf_optim._structure.tracing import LOOKUPS, Failure, Trace, graph_of, trace, trace_graph
from tf_optim._structure.variables import key, path_of, weights_of
from tf_optim.rule.parameter_info import EMBEDDING, POSITION

_COUNTING = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike", "Cumsum")
_MASKING = ("Mul", "SelectV2")
_ADDING = ("AddV2", "AddN")
# A model may take its positions as an input, as BERT's `position_ids`. Only this name then tells.
_PLAIN_NAME = re.compile(r"(^|/)position(al|s)?_embeddings?(_\d+)?/[^/]*$")


def read_lookups(model: LayerTree, layouts: Mapping[int, Layout]) -> dict[int, Layout]:
    """Returns the layouts of the tables whose lookups can be followed, by their keys."""
    tables = _tables(model, layouts)
    if not tables:
        return {}
    features = _are_features(model, tables)
    if isinstance(features, Failure):
        if unsure := [path for table, path in tables.items() if _is_unsure(path, layouts[table])]:
            warnings.warn(
                f"{unsure[0]} is taken for a position table because of its name, since the model "
                f"cannot be traced: {features.cause.rstrip('.')}. Set `kind` in a group to "
                '"embedding" if it holds a feature.',
                stacklevel=2,
            )
        return {}
    found = {}
    for table, is_feature in features.items():
        is_feature = is_feature and not _PLAIN_NAME.search(tables[table])
        found[table] = layouts[table]._replace(kind=EMBEDDING if is_feature else POSITION)
    return found


def _is_unsure(path: str, layout: Layout) -> bool:
    return layout.kind == POSITION and not _PLAIN_NAME.search(path)


def _tables(model: LayerTree, layouts: Mapping[int, Layout]) -> dict[int, str]:
    """Returns the paths of the `Embedding` layers' tables, and of other matrices named for
    positions.
    """
    tables = {}
    for tree in model.known.values():
        is_embedding = is_a(tree.layer, "layers.Embedding")
        for variable in tree.own:
            kind, axes, _ = layouts[key(variable)]
            if len(axes) == 2 and (kind == POSITION or (kind == EMBEDDING and is_embedding)):
                tables[key(variable)] = path_of(variable)
    return tables


def _are_features(model: LayerTree, tables: Collection[int]) -> dict[int, bool] | Failure:
    """Returns for each table whose lookups tell whether it is a feature's."""
    functional = _functional(model.layer)
    if functional is None:
        traced = trace(model)
    else:
        calls = _calls_up_to(functional, tables)
        if all(_passes_values_on(call.operation) for call in calls):
            # A recommender's many tables need no trace.
            looked_up = (key(variable) for call in calls for variable in _weights(call.operation))
            return {table: True for table in looked_up if table in tables}
        specs = [_spec(tensor) for tensor in functional.inputs]
        run = functools.partial(_run_up_to, functional, tables)
        traced = trace_graph(model.layer, functools.partial(graph_of, run, specs))
    if isinstance(traced, Failure):
        return traced
    values, counts = _follow_inputs(traced)
    found: dict[int, bool] = {}
    for operation, operand, weight in traced.uses:
        if weight.key not in tables or operation.type not in LOOKUPS or operand:
            continue
        ids = operation.inputs[1].op
        if ids in values:
            found[weight.key] = True
        elif ids in counts or _is_added_to(values, operation):
            found.setdefault(weight.key, False)
    return found


def _follow_inputs(traced: Trace) -> tuple[set[tf.Operation], set[tf.Operation]]:
    """Returns the operations that depend on the inputs' values, and those that only count along the
    inputs.
    """
    values = {operation for operation in traced.sources if operation.type == "Placeholder"}
    counts: set[tf.Operation] = set()
    for operation in traced.graph.get_operations():
        sources = {tensor.op for tensor in operation.inputs}
        masks_a_sum = operation.type in _MASKING and any(map(_is_running_sum, sources))
        if not values.isdisjoint(sources) and operation.type not in _COUNTING and not masks_a_sum:
            values.add(operation)
        elif not (values.isdisjoint(sources) and counts.isdisjoint(sources)):
            counts.add(operation)
    return values, counts


def _is_running_sum(operation: tf.Operation) -> bool:
    """Returns whether an operation is a cumulative sum, perhaps with another type or an offset."""
    if operation.type in ("Cast", "AddV2", "Sub"):
        return _is_running_sum(operation.inputs[0].op)
    return bool(operation.type == "Cumsum")


def _is_added_to(values: Collection[tf.Operation], lookup: tf.Operation) -> bool:
    """Returns whether the rows meet the data in a sum, and in no other way."""
    reached = [lookup]
    meetings = set()
    seen = {lookup}
    for operation in reached:
        for consumer in (
            consumer for output in operation.outputs for consumer in output.consumers()
        ):
            if consumer in values:
                meetings.add(consumer.type)
            elif consumer not in seen:
                seen.add(consumer)
                reached.append(consumer)
    return bool(meetings) and meetings <= set(_ADDING)


# A functional model is traced only as far as its tables, which is a small part of a large one.


def _functional(layer: Any) -> Any:
    """Returns the functional model that `layer` is or runs, or None."""
    if isinstance(layer, keras.Sequential):
        return layer._functional
    return layer if is_functional(layer) else None


def _weights(operation: Any) -> list[Any]:
    return weights_of(operation) if is_a(operation, "layers.Layer") else []


def _passes_values_on(operation: Any) -> bool:
    """Returns whether it is one of Keras's plain layers, none of which turns its input into
    positions.
    """
    cls = type(operation)
    is_keras_s = getattr(keras_of(operation).layers, cls.__name__, None) is cls
    return is_keras_s and not is_a(operation, "layers.Lambda", "layers.Wrapper", "layers.RNN")


def _calls_up_to(model: Any, tables: Collection[int]) -> list[Call]:
    """Returns the calls of the layers that hold the tables, and the calls that feed those, in
    order.
    """
    needed: set[int] = set()
    calls = []
    for call in reversed(calls_of(model)):
        looks_up = any(key(variable) in tables for variable in _weights(call.operation))
        is_output_layer = call.kwargs.get("reverse") is True
        if (looks_up and not is_output_layer) or not needed.isdisjoint(map(id, call.outputs)):
            needed.update(map(id, call.input_tensors))
            calls.append(call)
    return calls[::-1]


def _spec(tensor: Any) -> Any:
    if is_from_keras_2(tensor):
        return tensor.type_spec
    if getattr(tensor, "ragged", False):
        return tf.RaggedTensorSpec(tensor.shape, tensor.dtype)
    return tf.TensorSpec(tensor.shape, tensor.dtype)


def _run_up_to(model: Any, tables: Collection[int], inputs: Sequence[Any]) -> None:
    """Runs a functional model's calls as far as its tables, and those of nested models likewise."""
    values = dict(zip(map(id, model.inputs), inputs, strict=True))
    calls = _calls_up_to(model, tables)
    needed = {id(tensor) for call in calls for tensor in call.input_tensors}
    for call in calls:
        if not all(id(tensor) in values for tensor in call.input_tensors):
            # It comes before the model's inputs.
            continue
        arguments, keywords = call.arguments_with(values)
        nested = _functional(call.operation)
        if nested is not None and arguments and needed.isdisjoint(map(id, call.outputs)):
            _run_up_to(nested, tables, keras.tree.flatten(arguments[0]))
        else:
            outputs = keras.tree.flatten(call.operation(*arguments, **keywords))
            values.update(zip(map(id, call.outputs), outputs, strict=True))
