"""The calls that a functional model makes, in one form for both versions of Keras."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import keras

from tf_optim._keras_versions import is_from_keras_2


class Call(NamedTuple):
    """One call of a layer or an operation, on symbolic tensors."""

    operation: Any
    args: Any
    kwargs: Mapping[str, Any]
    input_tensors: list[Any]
    outputs: list[Any]

    def arguments_with(self, values: Mapping[int, Any]) -> Any:
        """Returns `args` and `kwargs` with a value in place of each tensor, by the tensor's id."""
        return keras.tree.map_structure(lambda x: values.get(id(x), x), (self.args, self.kwargs))


def operation_name(operation: Any) -> str:
    """Returns the name of its class, or of the TensorFlow function that Keras 2 has made it of."""
    if type(operation).__name__ == "TFOpLambda":
        return str(operation.symbol.rpartition(".")[2].replace("_", ""))
    return type(operation).__name__


def is_functional(layer: Any) -> bool:
    if is_from_keras_2(layer):
        return bool(getattr(layer, "_is_graph_network", False))
    return isinstance(layer, keras.Function)


def calls_of(model: Any) -> list[Call]:
    """Returns a functional model's calls, in an order in which they could run."""
    # Only a config shows them too, and KerasHub's models have other configs.
    by_depth = model._nodes_by_depth
    calls = [_call(node) for depth in sorted(by_depth, reverse=True) for node in by_depth[depth]]
    return [call for call in calls if call.input_tensors]


def _call(node: Any) -> Call:
    if is_from_keras_2(node):
        return Call(
            operation=node.layer,
            args=node.call_args,
            kwargs=node.call_kwargs,
            input_tensors=node.keras_inputs,
            outputs=keras.tree.flatten(node.outputs),
        )
    return Call(
        operation=node.operation,
        args=node.arguments.args,
        kwargs=node.arguments.kwargs,
        input_tensors=node.input_tensors,
        outputs=node.outputs,
    )
