"""The way that data takes through a model's layers, with nested models and stacks of blocks opened."""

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

from tf_optim._structure.layers import LayerTree, calls_of, creation_order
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
    """The nodes that come after any of `starts`."""
    found: set[Node] = set()
    for node in nodes:
        if any(source in starts or source in found for source in node.sources):
            found.add(node)
    return found


def upstream(nodes: Sequence[Node], ends: Collection[Node]) -> set[Node]:
    """The nodes that come before any of `ends`."""
    found: set[Node] = set()
    for node in reversed(nodes):
        if node in ends or node in found:
            found.update(node.sources)
    return found


class Graph:
    """Its `nodes` are in an order in which they could run."""

    def __init__(self, model: LayerTree, layouts: Mapping[int, Layout]) -> None:
        self.model, self.layouts = model, layouts
        self.nodes: list[Node] = []
        self._placed: set[int] = set()  # the keys of the variables in the nodes
        self.outputs = self._open(model, []) if model.children or isinstance(model.layer, keras.Model) else []
        if not self.nodes:
            self.outputs = self._call(model, [])
        for child in model.children:  # such as a GAN's discriminator, which only `train_step` calls
            if self._placed.isdisjoint(map(key, child.variables)):
                self.outputs += self._call(child, [])

    @cached_property
    def ages(self) -> dict[int, int]:
        return creation_order(self.model.variables)

    def _add(
        self, operation: str, sources: Iterable[Node], variables: Sequence[Any] = (), tree: LayerTree | None = None
    ) -> Node:
        self.nodes.append(Node(len(self.nodes), operation.lower(), list(dict.fromkeys(sources)), [*variables], tree))
        self._placed.update(map(key, variables))
        return self.nodes[-1]

    def _call(self, tree: LayerTree, sources: list[Node], reverse: bool = False) -> list[Node]:
        """The outputs of a call. An embedding that is called in `reverse` is an output layer."""
        if tree.is_container:
            return self._open(tree, sources)
        own_head = [x for x in tree.variables if self.layouts[key(x)].kind == HEAD]
        others = [x for x in tree.variables if self.layouts[key(x)].kind != HEAD]
        return [self._add(type(tree.layer).__name__, sources, (reverse and own_head) or others, tree)]

    def _open(self, tree: LayerTree, sources: list[Node]) -> list[Node]:
        layer = tree.layer
        if isinstance(layer, keras.Sequential):
            return self._chain([self.model.known[id(each)] for each in layer.layers], sources)
        if isinstance(layer, keras.Function):
            return self._functional(layer, [sources] * len(layer.inputs))
        # A trace takes far longer than anything else here, and a stack of transformer blocks needs none.
        blocks = all(child.is_norm or child.is_transformer_block for child in tree.children)
        if blocks and not tree.own:
            return self._in_creation_order(tree, sources)
        traced = trace(tree)
        if isinstance(traced, Trace) and (outputs := self._traced(tree, traced, sources)):
            return outputs
        if len(tree.children) > 1:
            cause = traced.cause if isinstance(traced, Failure) else "it shows no separate layers, as a loop may"
            warnings.warn(
                f"The depths and the output layer of {type(layer).__name__} are guessed from the order in which its "
                f"layers were built, because its trace failed: {cause.rstrip('.')}. Check `optimizer.summary()`, and "
                "correct them with `blocks`, or with a group's `depth` or `kind`.",
                stacklevel=2,
            )
        return self._in_creation_order(tree, sources)

    def _chain(self, trees: Sequence[LayerTree], sources: list[Node]) -> list[Node]:
        for tree in trees:
            sources = self._call(tree, sources)
        return sources

    def _in_creation_order(self, tree: LayerTree, sources: list[Node]) -> list[Node]:
        def age(child: LayerTree) -> int:
            return max(self.ages.get(key(variable), 0) for variable in child.variables)

        children = sorted(tree.children, key=age)
        while tree is self.model and tree.trainable and children and not children[-1].trainable:
            children.pop()  # most likely a teacher, or a network for the loss
        return self._chain(children, sources)

    def _functional(self, model: Any, inputs: Sequence[list[Node]]) -> list[Node]:
        """Returns a node for each of the model's outputs."""
        made = {id(x): [self._add("input", sources)] for x, sources in zip(model.inputs, inputs, strict=True)}
        for call in calls_of(model):
            layer, tree = call.operation, self.model.known.get(id(call.operation))
            if not all(id(x) in made for x in call.input_tensors):  # it comes before the model's inputs
                continue
            given = [made[id(x)] if "float" in x.dtype else [] for x in call.input_tensors]
            sources = [] if "StopGradient" in type(layer).__name__ else [node for each in given for node in each]
            if tree and isinstance(layer, keras.Function) and tree.variables:
                outputs = self._functional(layer, _by_input(layer, call, given) or [sources] * len(layer.inputs))
                each_own = len(outputs) == len(call.outputs)
                made.update((id(x), [outputs[i]] if each_own else outputs) for i, x in enumerate(call.outputs))
                continue
            reverse = call.arguments.kwargs.get("reverse") is True
            outputs = self._call(tree, sources, reverse) if tree else [self._add(type(layer).__name__, sources)]
            made.update(dict.fromkeys(map(id, call.outputs), outputs))
        return [self._add("output", made.get(id(x), ())) for x in model.outputs]

    def _traced(self, tree: LayerTree, traced: Trace, sources: list[Node]) -> list[Node]:
        """Nothing if one operation hides several layers, as a `tf.function` or a loop does."""
        owners, variables = dict(_owners(tree)), {key(variable): variable for variable in tree.variables}
        used: dict[Any, dict[int, LayerTree | None]] = defaultdict(dict)
        for use in traced.uses:
            used[use.operation][use.weight.key] = owners[use.weight.key]
        if not used or any(len({x for x in each.values() if x}) > 1 for each in used.values()):
            return []
        calls = {scope: x for op, each in used.items() for x in each.values() if x and (scope := _scope(op, x.layer))}
        steps: dict[Any, list[tf.Operation]] = {}  # the operations of one call of a layer make one node
        for operation in sorted(traced.sources, key=lambda x: x.type != "Placeholder"):
            parts = operation.name.split("/")
            scopes = ("/".join(parts[:length]) for length in range(1, len(parts)))
            steps.setdefault(next((x for x in scopes if x in calls), operation), []).append(operation)
        made: dict[tf.Operation, Node] = {}
        for step, operations in steps.items():
            before = [made[x] for operation in operations for x in traced.sources[operation] if x in made]
            read = {own: owner for operation in operations for own, owner in used.get(operation, {}).items()}
            owner = calls.get(step) or next((x for x in read.values() if x), None)
            if owner:
                node = self._call(owner, before, any(self.layouts[own].kind == HEAD for own in read))[0]
            else:
                named = f"{step.type} {step.name}" if "global_" in step.name else step.type
                node = self._add(named, sources if step.type == "Placeholder" else before, [variables[x] for x in read])
            made.update(dict.fromkeys(operations, node))
        return [self._add("output", (made[x.op] for x in traced.graph.outputs if x.op in made))]


def _by_input(model: Any, call: Any, given: list[list[Node]]) -> list[list[Node]] | None:
    """What feeds each input of a nested functional model, in the order of its `inputs`."""
    if not call.arguments.args:
        return None
    by_tensor = dict(zip(map(id, call.input_tensors), given, strict=True))
    tensors = keras.tree.flatten(call.arguments.args[0])
    return [by_tensor.get(id(x), []) for x in tensors] if len(tensors) == len(model.inputs) else None


def _owners(container: LayerTree) -> Iterable[tuple[int, LayerTree | None]]:
    """For each variable's key the layer of one depth that holds it, or None if it is a container's own.

    Where several hold it, the smallest comes last.
    """
    pairs: list[tuple[int, LayerTree | None]] = [(key(variable), None) for variable in container.own]
    for child in container.children:
        pairs += _owners(child) if child.is_container else [(key(variable), child) for variable in child.variables]
    return sorted(pairs, key=lambda pair: -len(pair[1].variables) if pair[1] else 0)


def _scope(operation: tf.Operation, layer: Any) -> str | None:
    """The name scope of the call of `layer` in which the operation lies. TensorFlow numbers repeated scopes."""
    found = re.match(rf"(.*/)?{re.escape(layer.name)}(_\d+)*(?=/)", operation.name)
    return found and found.group()
