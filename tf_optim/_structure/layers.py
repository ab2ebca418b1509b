"""A model's layers as a tree, each with the variables that are its own."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import tensorflow as tf

from tf_optim._keras_versions import is_a
from tf_optim._structure.variables import is_layer, is_trainable, key, path_of, storage, weights_of
from tf_optim._utils.scopes import detached


def held_by(layer: Any) -> list[Any]:
    """Returns a layer's attributes and whatever its lists, tuples and dicts hold, each
    object once.
    """
    seen: dict[int, Any] = {}
    values = list(vars(layer).values())
    for value in values:
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, Mapping):
            values.extend(value.values())
        elif isinstance(value, list | tuple):
            values.extend(value)  # `+=` would let TensorFlow's wrapper make another list
    return list(seen.values())


def sublayers(layer: Any) -> list[Any]:
    """Returns the layers that `layer` holds directly."""
    if is_a(layer, "Model"):
        return list(layer.layers)
    return [
        x
        for x in held_by(layer)
        if is_layer(x) and x is not layer and not is_a(x, "metrics.Metric")
    ]


def all_layers(layer: Any) -> list[Any]:
    """Returns `layer` and every layer inside it, each once."""
    layers = [layer]
    seen = {id(layer)}
    for outer in layers:
        inner = [sublayer for sublayer in sublayers(outer) if id(sublayer) not in seen]
        seen.update(map(id, inner))
        layers += inner
    return layers


class LayerTree:
    """A layer and the layers with weights inside it.

    A layer that several others hold has one tree.
    """

    def __init__(self, layer: Any, known: dict[int, LayerTree] | None = None) -> None:
        self.layer = layer
        self.variables = weights_of(layer)
        self.known = {} if known is None else known  # all trees of the model, by their layer's id
        self.known[id(layer)] = self
        self.traced: Any = None  # what `tracing.trace` has found
        inner = [self.known.get(id(x)) or LayerTree(x, self.known) for x in sublayers(layer)]
        # One that is still being read is a layer further out, which this one refers back to.
        self.children: list[LayerTree] = [
            child for child in inner if child.variables and hasattr(child, "own")
        ]
        held = {key(variable) for child in self.children for variable in child.variables}
        self.own = [variable for variable in self.variables if key(variable) not in held]

    def walk(self) -> Iterator[LayerTree]:
        yield self
        for child in self.children:
            yield from child.walk()

    @property
    def trainable(self) -> bool:
        return any(map(is_trainable, self.variables))

    @cached_property
    def is_norm(self) -> bool:
        """Whether it is a normalization.

        Keras's share no base class, and other libraries have their own.
        """
        named = any(
            re.search("Norm(alization)?(?![a-z])", cls.__name__) for cls in type(self.layer).__mro__
        )
        usual = "gamma|beta|scale|bias|mean|variance"

        def is_matrix(variable: Any) -> bool:
            name = path_of(variable).rpartition("/")[2]
            return "kernel" in name or (len(variable.shape) > 1 and not re.search(usual, name))

        return named and not self.children and not any(map(is_matrix, self.own))

    @cached_property
    def attentions(self) -> int:
        """The attention layers in it, itself included."""
        inner = sum(child.attentions for child in self.children)
        return inner or int("Attention" in type(self.layer).__name__)

    @property
    def is_transformer_block(self) -> bool:
        """Whether it holds attention and more. A stack of such blocks counts as one, too."""
        return any(child.attentions for child in self.children) and len(self.children) > 1

    @cached_property
    def is_container(self) -> bool:
        """Whether it may have several depths. Any other layer has one at most."""
        children = self.children
        if is_a(self.layer, "Model") or any(child.is_container for child in children):
            return True
        if self.attentions:  # a decoder block has two attention layers
            tables = any(is_a(child.layer, "layers.Embedding") for child in children)
            nested = any(child.is_transformer_block for child in children)
            return (
                self.attentions > 2
                or nested
                or (tables and any(child.attentions for child in children))
            )
        classes = Counter(type(child.layer) for child in children if child.children)
        return any(count > 1 for count in classes.values()) and not is_a(
            self.layer, "layers.Bidirectional"
        )


def creation_order(variables: Sequence[Any]) -> dict[int, int]:
    """Returns the rank of each float variable, by its key.

    Layers create their variables when they are first called.
    """

    def watched() -> Sequence[Any]:
        with tf.GradientTape() as tape:  # it sorts what it watches by age
            tape.watch([value for value in map(storage, variables) if value.dtype.is_floating])
        return list(tape.watched_variables())

    by_handle = {id(handles(value)[0]): rank for rank, value in enumerate(detached(watched))}
    ranks = {}
    for variable in variables:
        handle = handles(variable)[0]
        if id(handle) in by_handle:
            ranks[key(variable)] = by_handle[id(handle)]
    return ranks


def handles(variable: Any) -> list[tf.Tensor]:
    """Returns the resource handle of each replica's copy of a variable."""
    value = storage(variable)
    strategy = getattr(value, "distribute_strategy", None)
    return [
        copy.handle
        for copy in (strategy.experimental_local_results(value) if strategy else [value])
    ]
