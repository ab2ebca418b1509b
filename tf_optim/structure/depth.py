"""How far each variable of a model is from its output, for layer decay.

A depth is a layer with weights, or a transformer block. A normalization shares its neighbour's depth, and a
nested model or a stack of blocks counts for as many depths as it has.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from ..scopes import detached
from .variables import key, storage, weights_of

Heights = dict[int, int]  # by variable key; 0 is the head


def _is_norm(layer: Any) -> bool:
    return "Norm" in type(layer).__name__ and not _children(layer)


def _children(layer: Any) -> list[Any]:
    """The layers with weights that `layer` holds directly."""
    if isinstance(layer, keras.Model):
        return [child for child in layer.layers if child.weights]
    found: dict[int, Any] = {}
    for value in vars(layer).values():
        for item in keras.tree.flatten(value) if isinstance(value, list | tuple | dict) else [value]:
            if isinstance(item, keras.Layer | tf.Module) and item is not layer and weights_of(item):
                found[id(item)] = item
    return list(found.values())


def all_layers(layer: Any) -> list[Any]:
    """`layer` and every layer with weights inside it, each once."""
    found = {id(inner): inner for child in _children(layer) for inner in all_layers(child)}
    return [layer, *found.values()]


def _attentions(layer: Any) -> int:
    inner = sum(map(_attentions, _children(layer)))
    return inner or int("Attention" in type(layer).__name__)


def _is_stack(layer: Any) -> bool:
    """Whether a nested layer counts for more than one depth."""
    children, attentions = _children(layer), _attentions(layer)
    if any(isinstance(child, keras.layers.Embedding) for child in children) and attentions:
        return True
    if attentions:
        # A decoder block has two attention layers; a stack has blocks, which hold more than attention.
        return attentions > 2 or (attentions == 2 and any(_is_block(c) or _is_stack(c) for c in children))
    kinds = Counter(type(child) for child in children if _children(child))
    repeats = any(count > 1 for count in kinds.values()) and not isinstance(layer, keras.layers.Bidirectional)
    return isinstance(layer, keras.Model) or repeats or any(isinstance(child, keras.Model) for child in children)


def _is_block(layer: Any) -> bool:
    return any(map(_attentions, _children(layer)))


def _mentions(config: Any) -> Iterator[str]:
    if isinstance(config, dict) and "keras_history" in config:
        yield config["keras_history"][0]
    elif isinstance(config, dict | list | tuple):
        for item in config.values() if isinstance(config, dict) else config:
            yield from _mentions(item)


def _consumers(model: Any) -> dict[str, set[str]] | None:
    """For a functional model, the operations that read each operation's output, by name."""
    if isinstance(model, keras.Sequential) or not hasattr(model, "operations"):
        return None
    try:
        nodes = model.get_config()["layers"]
    except (NotImplementedError, KeyError):  # a layer without a config, or a subclass with its own
        return None
    consumers: dict[str, set[str]] = {node["name"]: set() for node in nodes}
    for node in nodes:
        for source in _mentions(node["inbound_nodes"]):
            consumers.setdefault(source, set()).add(node["name"])
    return consumers


def _in_running_order(layers: list[Any]) -> list[Any]:
    """A subclassed model lists its layers as they were assigned, but builds them as it first calls them."""
    firsts = [storage(weights_of(layer)[0]) for layer in layers]

    def in_order_of_creation() -> Sequence[Any]:
        with tf.GradientTape() as tape:
            tape.watch([value for value in firsts if value.dtype.is_floating])
        return list(tape.watched_variables())

    created = {id(value): rank for rank, value in enumerate(detached(in_order_of_creation))}
    if not all(id(value) in created for value in firsts):
        return layers
    ranks = {id(layer): created[id(value)] for layer, value in zip(layers, firsts, strict=True)}
    return sorted(layers, key=lambda layer: ranks[id(layer)])


def _blocks(layers: list[Any], consumers: dict[str, set[str]] | None) -> list[list[Any]]:
    """Joins the bare layers of each transformer block, and each normalization with its neighbour."""
    bare = [i for i, layer in enumerate(layers) if _attentions(layer) and not _is_block(layer)]
    joined = {i for i, layer in enumerate(layers) if i and _is_norm(layer)}  # with the layer before
    for start, following in zip(bare, [*bare[1:], len(layers)], strict=False):
        if start and _is_norm(layers[start - 1]):
            # A norm in front of attention opens the block, unless its output is also the residual stream.
            readers = consumers[layers[start - 1].name] if consumers else ()
            opens = len(readers) == 1 if consumers else _is_norm(layers[max(bare[0] - 1, 0)])
            if opens:
                joined = (joined - {start - 1}) | {start}
        feed_forward = [i for i in range(start + 1, following) if not _is_norm(layers[i])]
        if following < len(layers):
            taken = len(feed_forward)
        elif len(bare) > 1:
            taken = sum(not _is_norm(layer) for layer in layers[bare[-2] + 1 : start])
        else:
            taken = 1 if feed_forward and _children(layers[feed_forward[0]]) else 2
            taken = taken if len(feed_forward) > taken else 0  # the last layer is the head
        joined.update(feed_forward[:taken])
    blocks: list[list[Any]] = []
    for i, layer in enumerate(layers):
        source = _source(layer, layers, consumers) if consumers and _is_norm(layer) and i in joined else None
        owner = next((block for block in blocks if any(x is source for x in block)), None)
        if i in joined:
            (owner if owner is not None and not bare else blocks[-1]).append(layer)
        else:
            blocks.append([layer])
    return blocks


def _source(layer: Any, layers: Sequence[Any], consumers: dict[str, set[str]]) -> Any:
    return next((other for other in layers if layer.name in consumers.get(other.name, ())), None)


def heights(model: Any) -> Heights:
    """For each variable of `model`, the number of depths between it and the output."""
    consumers, layers = _consumers(model), _children(model)
    if not isinstance(model, keras.Sequential) and not hasattr(model, "operations"):
        layers = _in_running_order(layers)
    blocks = _blocks(layers, consumers)
    block_of = {layer.name: index for index, block in enumerate(blocks) for layer in block}
    tops: dict[int, int] = {}  # for each block, the height of whatever feeds it
    result: Heights = {}
    for index, block in reversed(list(enumerate(blocks))):
        after = _next_blocks(block, block_of, consumers) if consumers else {index + 1}
        base = max((tops[other] for other in after if other in tops), default=0)
        inner = heights(block[0]) if _is_stack(block[0]) else {}
        for layer in block:
            for variable in weights_of(layer):
                height = base + inner.get(key(variable), 0)
                result[key(variable)] = max(result.get(key(variable), 0), height)
        tops[index] = base + max(inner.values(), default=0) + 1
    # A model's own variables, such as a class token or positions, belong to its input.
    deepest = max(result.values(), default=0)
    return {key(variable): result.get(key(variable), deepest) for variable in weights_of(model)}


def _next_blocks(block: list[Any], block_of: dict[str, int], consumers: dict[str, set[str]]) -> set[int]:
    own, found = block_of[block[0].name], set()
    open_names = [layer.name for layer in block]
    seen = set(open_names)
    while open_names:
        for name in consumers.get(open_names.pop(), set()) - seen:
            seen.add(name)
            if block_of.get(name, own) == own:
                open_names.append(name)
            else:
                found.add(block_of[name])
    return found
