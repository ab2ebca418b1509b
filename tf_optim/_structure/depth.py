"""How far each variable is from its model's output, and which variables are the output layer's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tf_optim._keras_versions import is_a
from tf_optim._structure.blocks import Block, attends, find_blocks, residual_blocks, role_of
from tf_optim._structure.depth_patterns import CONVOLUTIONS, Role
from tf_optim._structure.graph import Graph, Node, consumers_of, downstream, upstream
from tf_optim._structure.layers import LayerTree
from tf_optim._structure.residuals import Residual
from tf_optim._structure.tracing import Trace, trace
from tf_optim._structure.variables import is_trainable, key
from tf_optim.rule.parameter_info import BIAS, EMBEDDING, HEAD, KERNEL, POSITION


class Depths(NamedTuple):
    of: dict[int, int]  # by the variable's key: the most blocks on any way from it to an output
    head: set[int]  # the keys of the output layers' variables


def read_depths(graph: Graph) -> Depths:
    """Returns each variable's depth, and the variables of the output layers."""
    # Find the layers that count, and join them into blocks.
    nodes = _leading_to_outputs(graph)
    layers, tied = _layers(graph, nodes)
    residuals = residual_blocks(nodes, layers, tied)
    heads = _heads(graph, _last(nodes, layers, tied), residuals)
    blocks = find_blocks(nodes, layers, residuals, heads)

    # A block's depth is that of its longest way to an output.
    depths = dict.fromkeys(blocks, 0)
    for block in reversed(blocks):
        for source in block.sources:
            depths[source] = max(depths[source], depths[block] + 1)
    deepest = max(depths.values(), default=0)

    # A variable that several blocks use has the greatest of their depths.
    block_of = {node: block for block in blocks for node in block.nodes}
    by_key: dict[int, int] = {}
    for node, block in _with_neighbours(graph.nodes, block_of, depths).items():
        for variable_key in map(key, node.variables):
            by_key[variable_key] = max(by_key.get(variable_key, 0), depths[block])

    # What no call was seen to use is most likely an input, as a class token is, or the loss's, as a
    # temperature is.
    for variable in graph.model.variables:
        by_key.setdefault(key(variable), deepest if len(variable.shape) > 1 else 0)

    if not deepest:  # a model's only layer is no head
        later = downstream(nodes, {node for node in nodes if node.variables})
        heads = {node: variables for node, variables in heads.items() if node in later}
    in_heads = [key(variable) for variables in heads.values() for variable in variables]
    return Depths(by_key, {variable_key for variable_key in in_heads if by_key[variable_key] == 0})


def _heads(
    graph: Graph, last: Sequence[Node], residuals: Sequence[Residual]
) -> dict[Node, list[Any]]:
    """Returns those of the `last` nodes that have an output layer, each with that layer's
    variables.
    """
    in_a_block = set()
    for residual in residuals:
        if not residual.shortcut or attends(residual.nodes):
            in_a_block.update(residual.nodes)

    heads = {}
    for node in last:
        if node not in in_a_block and (variables := _head(graph, node)):
            heads[node] = variables
    return heads


def _leading_to_outputs(graph: Graph) -> list[Node]:
    live = set(graph.outputs)
    for node in reversed(graph.nodes):
        if node in live:
            live.update(node.sources)
    # A model that only adds losses returns nothing that was trained.
    if not any(node.variables for node in live):
        return graph.nodes
    return [node for node in graph.nodes if node in live]


def _matrices(graph: Graph, variables: Iterable[Any]) -> list[int]:
    """Returns the keys of the kernels and tables among `variables`."""
    return [key(x) for x in variables if graph.layouts[key(x)].kind in (KERNEL, HEAD, EMBEDDING)]


def _layers(graph: Graph, nodes: Sequence[Node]) -> tuple[dict[Node, None], set[Node]]:
    """Returns the nodes that count for a depth, in order, and those that use a matrix that the data
    has passed already.
    """
    # Each matrix that is used more than once gets a bit, so that a set of them is an integer.
    matrices = {node: _matrices(graph, node.variables) for node in nodes}
    uses = Counter(matrix for of_node in matrices.values() for matrix in of_node)
    reused = [matrix for matrix, count in uses.items() if count > 1]
    bits = {matrix: 1 << i for i, matrix in enumerate(reused)}

    layers: dict[Node, None] = {}
    tied = set()
    passed: dict[Node, int] = {}
    for node in nodes:
        before = 0
        for source in node.sources:
            before |= passed[source]
        again = [matrix for matrix in matrices[node] if bits.get(matrix, 0) & before]
        if len(again) < len(matrices[node]):
            layers[node] = None
        if again:
            tied.add(node)
        passed[node] = before | sum(bits.get(matrix, 0) for matrix in matrices[node])

    # A position table goes with the layer before it. Without one, it is an input like any other
    # table.
    later = downstream(nodes, layers)
    for node in nodes:
        kinds = [graph.layouts[key(variable)].kind for variable in node.variables]
        if node not in later and POSITION in kinds:
            layers[node] = None
    return layers, tied


def _last(nodes: Sequence[Node], layers: Collection[Node], tied: Collection[Node]) -> list[Node]:
    """Returns the layers that no other follows.

    A convolution with a normalization after it ends a backbone, not a head.
    """
    followed = upstream(nodes, {*layers, *tied})
    normalized = upstream(nodes, {node for node in nodes if node.tree and node.tree.is_norm})
    last = [node for node in layers if node not in followed and node not in tied]
    return [node for node in last if not (node in normalized and role_of(node) in CONVOLUTIONS)]


def _head(graph: Graph, node: Node) -> list[Any]:
    """Returns the variables of the output layer in one of the last nodes, if it has one."""
    tree = node.tree
    candidates = [node.variables]
    if tree and (tree.children or tree.attentions):
        candidates = [part.own for part in _last_parts(graph, tree)]

    head = []
    for variables in candidates:
        kinds = {graph.layouts[matrix].kind for matrix in _matrices(graph, variables)}
        if kinds and EMBEDDING not in kinds:
            head += variables
    return head


def _last_parts(graph: Graph, tree: LayerTree) -> list[LayerTree]:
    """Returns the last layers inside a custom one: those whose result it returns and, without
    attention, the one built last.
    """
    if is_a(tree.layer, "layers.Bidirectional"):
        return [part for child in tree.children for part in _last_parts(graph, child)]

    # Attention's own output projection is no head.
    in_attention: set[LayerTree] = set()
    for child in tree.walk():
        if child.attentions and child is not tree:
            in_attention.update(child.walk())
    if tree.attentions and not in_attention:
        return []

    parts = [
        part
        for part in tree.walk()
        if part not in in_attention and (part.is_norm or _matrices(graph, part.own))
    ]
    parts = [part for part in parts if any(map(is_trainable, part.own))] or parts
    returned = set()
    if in_attention or len(parts) > 1:
        returned = _returned_matrices(graph, tree)
    youngest = None
    if not in_attention:
        youngest = max(parts, key=lambda part: graph.ages.get(key(part.own[0]), 0))
    return [
        part for part in parts if part is youngest or not returned.isdisjoint(map(key, part.own))
    ]


def _returned_matrices(graph: Graph, tree: LayerTree) -> set[int]:
    """Returns the matrices from which the data goes to the layer's outputs without meeting other
    data, or a normalization.
    """
    traced = trace(tree)
    if not isinstance(traced, Trace):
        return set()
    used = {
        use.operation: use.weight.key
        for use in traced.uses
        if graph.layouts[use.weight.key].kind != BIAS
    }
    found = set()
    for operation in (x.op for x in traced.graph.outputs):
        while operation not in used and len(traced.sources.get(operation, ())) == 1:
            operation = traced.sources[operation][0]
        if operation in used:
            found.add(used[operation])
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
            found[node] = _Neighbours(
                frozenset([block]), frozenset(["join"] if len(node.sources) > 1 else [])
            )
            continue
        near = [found[other] for other in beside(node)]
        passes = {word for word in ("pool", "global") if word in node.operation}
        blocks = frozenset(block for neighbours in near for block in neighbours.blocks)
        found[node] = _Neighbours(
            blocks, frozenset(passes.union(*(neighbours.between for neighbours in near)))
        )
    return found


def _with_neighbours(
    nodes: Sequence[Node], block_of: Mapping[Node, Block], depths: Mapping[Block, int]
) -> dict[Node, Block]:
    """Returns `block_of`, with a block for each normalization, position table or unused layer that
    lies outside all.
    """
    before = _neighbours(nodes, lambda node: node.sources, block_of)
    after = _neighbours(reversed(nodes), consumers_of(nodes).__getitem__, block_of)
    result = dict(block_of)
    for node in (node for node in nodes if node.variables and node not in block_of):
        earlier = before[node]
        later = after[node].blocks
        if later and (not earlier.blocks or _opens(earlier.between, later)):
            result[node] = max(later, key=depths.__getitem__)
        elif earlier.blocks:
            result[node] = min(earlier.blocks, key=depths.__getitem__)
    return result


def _opens(passed: Collection[str], later: Collection[Block]) -> bool:
    """Returns whether a normalization belongs to the block after it: a head's, or a convolution's
    pre-activation.
    """
    if "global" in passed:
        return True
    block, *others = later
    if (
        others
        or block.role is Role.HEAD
        or not any(role_of(node) in CONVOLUTIONS for node in block.nodes)
    ):
        return False
    return "join" in passed or ("pool" in passed and block.role is Role.RESIDUAL)
