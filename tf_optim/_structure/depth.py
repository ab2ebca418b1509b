"""How far each variable is from its model's output, and which variables are the output layer's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import keras

from tf_optim._structure.blocks import CONVOLUTIONS, Block, attends, find_blocks, layer_letter, residual_blocks
from tf_optim._structure.graph import Graph, Node, consumers_of, downstream, upstream
from tf_optim._structure.layers import LayerTree
from tf_optim._structure.tracing import Trace, trace
from tf_optim._structure.variables import key
from tf_optim.rule.parameter_info import BIAS, EMBEDDING, HEAD, KERNEL, POSITION


class Depths(NamedTuple):
    of: dict[int, int]  # by the variable's key: the most blocks on any way from it to an output
    head: set[int]  # the keys of the output layers' variables


def read_depths(graph: Graph) -> Depths:
    nodes = _leading_to_outputs(graph)
    layers, tied = _layers(graph, nodes)
    residuals = residual_blocks(nodes, layers, tied)
    hidden = {node for found in residuals if not found.shortcut or attends(found.nodes) for node in found.nodes}
    heads = {node: own for node in _last(nodes, layers, tied) if node not in hidden and (own := _head(graph, node))}
    blocks = find_blocks(nodes, layers, residuals, heads)

    depths = dict.fromkeys(blocks, 0)
    for block in reversed(blocks):
        for source in block.sources:
            depths[source] = max(depths[source], depths[block] + 1)
    block_of = {node: block for block in blocks for node in block.nodes}
    found: dict[int, int] = {}
    for node, block in _with_neighbours(graph.nodes, block_of, depths).items():
        found.update({x: max(found.get(x, 0), depths[block]) for x in map(key, node.variables)})
    deepest = max(depths.values(), default=0)
    # What no call was seen to use is most likely an input, as a class token is, or the loss's, as a temperature is.
    of = {**{key(x): deepest if len(x.shape) > 1 else 0 for x in graph.model.variables}, **found}
    if not deepest:  # a model's only layer is no head
        later = downstream(nodes, {node for node in nodes if node.variables})
        heads = {node: own for node, own in heads.items() if node in later}
    return Depths(of, {key(x) for own in heads.values() for x in own if not of[key(x)]})


def _leading_to_outputs(graph: Graph) -> list[Node]:
    live = set(graph.outputs)
    for node in reversed(graph.nodes):
        if node in live:
            live.update(node.sources)
    # A model that only adds losses returns nothing that was trained.
    return [node for node in graph.nodes if node in live] if any(x.variables for x in live) else graph.nodes


def _matrices(graph: Graph, variables: Iterable[Any]) -> list[int]:
    return [key(x) for x in variables if graph.layouts[key(x)].kind in (KERNEL, HEAD, EMBEDDING)]


def _layers(graph: Graph, nodes: Sequence[Node]) -> tuple[dict[Node, None], set[Node]]:
    """The nodes that count for a depth, and those that use a matrix again that the data has passed already."""
    matrices = {node: _matrices(graph, node.variables) for node in nodes}
    calls = Counter(own for each in matrices.values() for own in each)
    bits = {own: 1 << i for i, own in enumerate(own for own, count in calls.items() if count > 1)}
    passed: dict[Node, int] = {}  # a set of `bits`
    layers, tied = dict[Node, None](), set()
    for node in nodes:
        before = 0
        for source in node.sources:
            before |= passed[source]
        again = [own for own in matrices[node] if bits.get(own, 0) & before]
        if len(again) < len(matrices[node]):
            layers[node] = None
        if again:
            tied.add(node)
        passed[node] = before | sum(bits.get(own, 0) for own in matrices[node])
    # A position table goes with the layer before it. Without one, it is an input like any other table.
    later = downstream(nodes, layers)
    tables = (x for x in nodes if x not in later and any(graph.layouts[key(v)].kind == POSITION for v in x.variables))
    return {**layers, **dict.fromkeys(tables)}, tied


def _last(nodes: Sequence[Node], layers: Collection[Node], tied: Collection[Node]) -> list[Node]:
    """The layers that no other follows. A convolution with a normalization after it ends a backbone, not a head."""
    followed = upstream(nodes, {*layers, *tied})
    normalized = upstream(nodes, {node for node in nodes if node.tree and node.tree.is_norm})
    last = [node for node in layers if node not in followed and node not in tied]
    return [node for node in last if not (node in normalized and layer_letter(node) in CONVOLUTIONS)]


def _head(graph: Graph, node: Node) -> list[Any]:
    """The variables of the output layer in one of the last nodes, if it has one."""
    tree, last = node.tree, [node.variables]
    if tree and (tree.children or tree.attentions):
        last = [part.own for part in _last_parts(graph, tree)]
    kinds = [{graph.layouts[own].kind for own in _matrices(graph, variables)} for variables in last]
    return [x for variables, own in zip(last, kinds, strict=True) if own and EMBEDDING not in own for x in variables]


def _last_parts(graph: Graph, tree: LayerTree) -> list[LayerTree]:
    """The last layers inside a custom one: those whose result it returns and, without attention, the one built last."""
    if isinstance(tree.layer, keras.layers.Bidirectional):
        return [part for child in tree.children for part in _last_parts(graph, child)]
    inside = {id(part) for child in tree.walk() if child.attentions and child is not tree for part in child.walk()}
    if tree.attentions and not inside:
        return []
    parts = [x for x in tree.walk() if id(x) not in inside and (x.is_norm or _matrices(graph, x.own))]
    parts = [x for x in parts if any(variable.trainable for variable in x.own)] or parts
    returned = _returned_matrices(graph, tree) if inside or len(parts) > 1 else set()
    youngest = [] if inside else [max(parts, key=lambda x: graph.ages.get(key(x.own[0]), 0))]
    return [x for x in parts if x in youngest or not returned.isdisjoint(map(key, x.own))]


def _returned_matrices(graph: Graph, tree: LayerTree) -> set[int]:
    """Those from which the data goes to the layer's outputs without meeting other data, or a normalization."""
    traced = trace(tree)
    if not isinstance(traced, Trace):
        return set()
    used = {use.operation: use.weight.key for use in traced.uses if graph.layouts[use.weight.key].kind != BIAS}
    found = set()
    for operation in (x.op for x in traced.graph.outputs):
        while operation not in used and len(traced.sources.get(operation, ())) == 1:
            operation = traced.sources[operation][0]
        found |= {used[operation]} if operation in used else set()
    return found


class _Neighbours(NamedTuple):
    """The nearest blocks on one side of a node, and what lies between."""

    blocks: frozenset[Block] = frozenset()
    between: frozenset[str] = frozenset()


def _neighbours(
    nodes: Iterable[Node], beside: Callable[[Node], Sequence[Node]], block_of: Mapping[Node, Block]
) -> dict[Node, _Neighbours]:
    found: dict[Node, _Neighbours] = {}
    for node in nodes:
        if node in block_of:
            block = block_of[node]
            found[node] = _Neighbours(frozenset([block]), frozenset(["join"] if len(node.sources) > 1 else []))
            continue
        near = [found[other] for other in beside(node)]
        passes = {"pool"} if "pool" in node.operation else set()
        passes |= {"global"} if "global" in node.operation else set()
        blocks = frozenset(block for each in near for block in each.blocks)
        found[node] = _Neighbours(blocks, frozenset(passes.union(*(each.between for each in near))))
    return found


def _with_neighbours(
    nodes: Sequence[Node], block_of: Mapping[Node, Block], depths: Mapping[Block, int]
) -> dict[Node, Block]:
    """`block_of`, and the block of each normalization, position table or unused layer that lies outside them."""
    before = _neighbours(nodes, lambda node: node.sources, block_of)
    after = _neighbours(reversed(nodes), consumers_of(nodes).__getitem__, block_of)
    result = dict(block_of)
    for node in (node for node in nodes if node.variables and node not in block_of):
        earlier, later = before[node], after[node].blocks
        if later and (not earlier.blocks or _opens(earlier.between, later)):
            result[node] = max(later, key=depths.__getitem__)
        elif earlier.blocks:
            result[node] = min(earlier.blocks, key=depths.__getitem__)
    return result


def _opens(passed: Collection[str], later: Collection[Block]) -> bool:
    """Whether a normalization belongs to the block after it: a head's, or a convolution's pre-activation."""
    block = next(iter(later))
    convolves = len(later) == 1 and block.letter != "H" and any(layer_letter(x) in CONVOLUTIONS for x in block.nodes)
    return "global" in passed or (convolves and ("join" in passed or ("pool" in passed and block.letter[0] == "R")))
