"""The way that data takes through a model's layers, with nested models and stacks of
blocks opened.
"""

from __future__ import annotations

import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import keras
import tensorflow as tf

from tf_optim._keras_versions import is_a
from tf_optim._structure.calls import Call, calls_of, is_functional, operation_name
from tf_optim._structure.layers import LayerTree, creation_order
from tf_optim._structure.names import Layout
from tf_optim._structure.tracing import Failure, Trace, trace
from tf_optim._structure.variables import key
from tf_optim.rule.parameter_info import HEAD


@dataclass(eq=False, repr=False)
class Node:
    """One call of a layer, or one operation."""

    index: int  # in the graph, after all of its sources
    operation: str  # the name of its class, or TensorFlow's name for it, in lower case
    sources: list[Node]  # those that its gradient reaches
    variables: list[Any] = field(default_factory=list)
    tree: LayerTree | None = None  # None for a bare operation


def consumers_of(nodes: Sequence[Node]) -> dict[Node, list[Node]]:
    consumers: dict[Node, list[Node]] = {node: [] for node in nodes}
    for node in nodes:
        for source in node.sources:
            consumers[source].append(node)
    return consumers


def downstream(nodes: Sequence[Node], starts: Collection[Node]) -> set[Node]:
    """Returns the nodes that come after any of `starts`."""
    found: set[Node] = set()
    for node in nodes:
        if any(source in starts or source in found for source in node.sources):
            found.add(node)
    return found


def upstream(nodes: Sequence[Node], ends: Collection[Node]) -> set[Node]:
    """Returns the nodes that come before any of `ends`."""
    found: set[Node] = set()
    for node in reversed(nodes):
        if node in ends or node in found:
            found.update(node.sources)
    return found


class Graph:
    """The calls that a model makes. Its `nodes` are in an order in which they could run."""

    def __init__(self, model: LayerTree, layouts: Mapping[int, Layout]) -> None:
        self.model = model
        self.layouts = layouts
        self.nodes: list[Node] = []
        self._placed: set[int] = set()  # the keys of the variables in the nodes
        self.outputs = self._open(model, []) if model.children or is_a(model.layer, "Model") else []
        if not self.nodes:
            self.outputs = self._call(model, [])
        for child in model.children:  # such as a GAN's discriminator, which only `train_step` calls
            if self._placed.isdisjoint(map(key, child.variables)):
                self.outputs += self._call(child, [])

    @cached_property
    def ages(self) -> dict[int, int]:
        return creation_order(self.model.variables)

    def _add(
        self,
        operation: str,
        sources: Iterable[Node],
        variables: Sequence[Any] = (),
        tree: LayerTree | None = None,
    ) -> Node:
        self.nodes.append(
            Node(
                len(self.nodes), operation.lower(), list(dict.fromkeys(sources)), [*variables], tree
            )
        )
        self._placed.update(map(key, variables))
        return self.nodes[-1]

    def _call(self, tree: LayerTree, sources: list[Node], reverse: bool = False) -> list[Node]:
        """Returns the outputs of a call.

        An embedding that is called in `reverse` is an output layer.
        """
        if tree.is_container:
            return self._open(tree, sources)
        own_head = [x for x in tree.variables if self.layouts[key(x)].kind == HEAD]
        others = [x for x in tree.variables if self.layouts[key(x)].kind != HEAD]
        return [
            self._add(operation_name(tree.layer), sources, (reverse and own_head) or others, tree)
        ]

    def _open(self, tree: LayerTree, sources: list[Node]) -> list[Node]:
        """Adds the nodes inside a container, and returns its outputs."""
        layer = tree.layer
        if is_a(layer, "Sequential"):
            return self._chain([self.model.known[id(inner)] for inner in layer.layers], sources)
        if is_functional(layer):
            return self._functional(layer, [sources] * len(layer.inputs))
        # A trace takes far longer than anything else here, and a stack of transformer blocks needs
        # none.
        blocks = all(child.is_norm or child.is_transformer_block for child in tree.children)
        if blocks and not tree.own:
            return self._in_creation_order(tree, sources)
        traced = trace(tree)
        if isinstance(traced, Trace) and (outputs := self._traced(tree, traced, sources)):
            return outputs
        if len(tree.children) > 1:
            cause = "it shows no separate layers, as a loop may"
            if isinstance(traced, Failure):
                cause = traced.cause
            warnings.warn(
                f"The depths and the output layer of {type(layer).__name__} are guessed from the "
                "order in which its layers were built, because its trace failed: "
                f"{cause.rstrip('.')}. Check `optimizer.summary()`, and correct them with "
                "`blocks`, or with a group's `depth` or `kind`.",
                stacklevel=2,
            )
        return self._in_creation_order(tree, sources)

    def _chain(self, trees: Sequence[LayerTree], sources: list[Node]) -> list[Node]:
        for tree in trees:
            sources = self._call(tree, sources)
        return sources

    def _in_creation_order(self, tree: LayerTree, sources: list[Node]) -> list[Node]:
        """Chains a container's layers in the order in which they were built, which is that of their
        first calls.
        """

        def age(child: LayerTree) -> int:
            return max(self.ages.get(key(variable), 0) for variable in child.variables)

        children = sorted(tree.children, key=age)
        while tree is self.model and tree.trainable and children and not children[-1].trainable:
            children.pop()  # most likely a teacher, or a network for the loss
        return self._chain(children, sources)

    def _functional(self, model: Any, inputs: Sequence[list[Node]]) -> list[Node]:
        """Adds the nodes of a functional model, and returns one for each of its outputs."""
        # The nodes that each Keras tensor comes from, by its id.
        made = {}
        for tensor, sources in zip(model.inputs, inputs, strict=True):
            made[id(tensor)] = [self._add("input", sources)]

        for call in calls_of(model):
            if not all(id(tensor) in made for tensor in call.input_tensors):
                continue  # it comes before the model's inputs
            layer = call.operation
            tree = self.model.known.get(id(layer))

            # No gradient goes back through integers.
            given = [
                made[id(tensor)] if "float" in str(tensor.dtype) else []
                for tensor in call.input_tensors
            ]
            sources = [node for nodes in given for node in nodes]
            if "stopgradient" in operation_name(layer).lower():
                sources = []

            if tree is None:
                outputs = [self._add(operation_name(layer), sources)]
            elif is_functional(layer) and tree.variables:
                by_input = _by_input(layer, call, given) or [sources] * len(layer.inputs)
                outputs = self._functional(layer, by_input)
                if len(outputs) == len(call.outputs):
                    for tensor, node in zip(call.outputs, outputs, strict=True):
                        made[id(tensor)] = [node]
                    continue
            else:
                outputs = self._call(tree, sources, reverse=call.kwargs.get("reverse") is True)
            made.update(dict.fromkeys(map(id, call.outputs), outputs))
        return [self._add("output", made.get(id(tensor), ())) for tensor in model.outputs]

    def _traced(self, tree: LayerTree, traced: Trace, sources: list[Node]) -> list[Node]:
        """Adds the nodes in a container's trace, and returns its outputs.

        It adds none if one operation hides several layers, as a `tf.function` or a loop does.
        """
        # For each operation, the variables that it uses and the layers that hold them.
        owners = dict(_owners(tree))
        used: dict[tf.Operation, dict[int, LayerTree | None]] = defaultdict(dict)
        for use in traced.uses:
            used[use.operation][use.weight.key] = owners[use.weight.key]
        if not used or any(
            len(set(filter(None, holders.values()))) > 1 for holders in used.values()
        ):
            return []

        # The operations of one call of a layer share its name scope, and make one node.
        calls: dict[Any, LayerTree] = {}
        for operation, holders in used.items():
            for holder in filter(None, holders.values()):
                if scope := _scope(operation, holder.layer):
                    calls[scope] = holder
        steps: dict[Any, list[tf.Operation]] = {}
        for operation in sorted(
            traced.sources, key=lambda operation: operation.type != "Placeholder"
        ):
            parts = operation.name.split("/")
            scopes = ("/".join(parts[:length]) for length in range(1, len(parts)))
            step = next((scope for scope in scopes if scope in calls), operation)
            steps.setdefault(step, []).append(operation)

        variables = {key(variable): variable for variable in tree.variables}
        made: dict[tf.Operation, Node] = {}
        for step, operations in steps.items():
            before = []
            read: dict[int, LayerTree | None] = {}
            for operation in operations:
                before += [made[source] for source in traced.sources[operation] if source in made]
                read.update(used.get(operation, {}))
            layer = calls.get(step) or next(filter(None, read.values()), None)
            if layer:
                reverse = any(self.layouts[variable_key].kind == HEAD for variable_key in read)
                node = self._call(layer, before, reverse)[0]
            else:
                # Only its scope tells a global pooling.
                name = f"{step.type} {step.name}" if "global_" in step.name else step.type
                node = self._add(
                    name,
                    sources if step.type == "Placeholder" else before,
                    [variables[variable_key] for variable_key in read],
                )
            made.update(dict.fromkeys(operations, node))

        outputs = [made[tensor.op] for tensor in traced.graph.outputs if tensor.op in made]
        return [self._add("output", outputs)]


def _by_input(model: Any, call: Call, given: list[list[Node]]) -> list[list[Node]] | None:
    """Returns what feeds each input of a nested functional model, in the order of its `inputs`."""
    if not call.args:
        return None
    by_tensor = dict(zip(map(id, call.input_tensors), given, strict=True))
    tensors = keras.tree.flatten(call.args[0])
    return (
        [by_tensor.get(id(x), []) for x in tensors] if len(tensors) == len(model.inputs) else None
    )


def _owners(container: LayerTree) -> Iterable[tuple[int, LayerTree | None]]:
    """Returns pairs of a variable's key and the layer of one depth that holds the variable.

    The layer is None for a container's own variable. Where several hold it, the smallest comes
    last.
    """
    pairs: list[tuple[int, LayerTree | None]] = [
        (key(variable), None) for variable in container.own
    ]
    for child in container.children:
        if child.is_container:
            pairs += _owners(child)
        else:
            pairs += [(key(variable), child) for variable in child.variables]
    return sorted(pairs, key=lambda pair: -len(pair[1].variables) if pair[1] else 0)


def _scope(operation: tf.Operation, layer: Any) -> str | None:
    """Returns the name scope of the call of `layer` in which the operation lies.

    TensorFlow numbers repeated scopes.
    """
    found = re.match(rf"(.*/)?{re.escape(layer.name)}(_\d+)*(?=/)", operation.name)
    return found and found.group()
