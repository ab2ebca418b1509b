"""Joins a graph's layers into blocks, each of which is one depth for layer decay."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from tf_optim._keras_versions import is_a
from tf_optim._structure.depth_patterns import CONVOLUTIONS, Role, depth_lengths
from tf_optim._structure.graph import Node, downstream, upstream
from tf_optim._structure.layouts import DEPTHWISE, SEPARABLE
from tf_optim._structure.residuals import WHOLE_BLOCK, Residual, find_residuals


@dataclass(eq=False, repr=False)
class Block:
    """Nodes that go together: a layer, a residual block, or all of one depth, with its first part's
    role.
    """

    role: Role
    nodes: list[Node]
    fork: Node | None = None  # of a residual block
    sources: set[Block] = field(default_factory=set)
    # Its sources but for side inputs, as an encoder's to a decoder.
    trunk: set[Block] = field(default_factory=set)


def role_of(node: Node) -> Role:
    """Returns the role of a block that consists of this node."""
    tree = node.tree
    if tree is None:
        return Role.PLAIN
    if tree.attentions:
        return Role.TRANSFORMER if tree.is_transformer_block else Role.ATTENTION
    if tree.children:
        return Role.COMPOSITE

    layer = tree.layer
    window = getattr(layer, "kernel_size", None)
    if not isinstance(window, tuple):
        return Role.PLAIN
    has_a_group_for_each_filter = getattr(layer, "groups", 1) == getattr(layer, "filters", 0) > 1
    if is_a(layer, *DEPTHWISE) or has_a_group_for_each_filter:
        return Role.DEPTHWISE
    if math.prod(window) == 1 and not is_a(layer, *SEPARABLE):
        return Role.POINTWISE
    return Role.SPATIAL


def residual_blocks(
    nodes: Sequence[Node], layers: Collection[Node], tied: Collection[Node]
) -> list[Residual]:
    """Returns the forks and joins that are a network's building blocks.

    Args:
        nodes: All nodes, in order.
        layers: Those that count for a depth.
        tied: Those that use an earlier layer's matrix again.
    """
    hidden = {*layers, *downstream(nodes, layers)}

    def is_dense(residual: Residual) -> bool:
        return all(role_of(node) is Role.PLAIN for node in residual.nodes if node in layers)

    def is_two_towers(residual: Residual) -> bool:
        """Returns whether it is a wide and a deep part on the raw input, each of which has its own
        depths.
        """
        return bool(residual.shortcut) and residual.fork not in hidden and is_dense(residual)

    lengths = {node: _length(node) for node in layers}
    residuals = [
        residual for residual in find_residuals(nodes, lengths) if not is_two_towers(residual)
    ]
    followed = upstream(nodes, {*layers, *tied})
    after_a_block = downstream(nodes, {residual.nodes[-1] for residual in residuals})

    def makes_the_output(residual: Residual) -> bool:
        """Returns whether it is parallel heads, or a skip around the whole network."""
        if residual.nodes[-1] in followed or attends(residual.nodes):
            return False
        if not residual.shortcut:  # a backbone's last block has layers before it
            return residual.fork not in hidden
        return residual.nodes[0] not in after_a_block or is_dense(residual)

    return [residual for residual in residuals if not makes_the_output(residual)]


def _length(node: Node) -> int:
    """Returns how many layers in a row a node counts for."""
    if node.tree is None:
        return 1
    inner = [tree for tree in node.tree.walk() if tree.own and not tree.is_norm]
    return max(min(len(inner), WHOLE_BLOCK), 1)


def attends(nodes: Iterable[Node]) -> bool:
    """Returns whether any of the nodes is attention, as a layer or written out."""
    return any(
        (node.tree and node.tree.attentions) or re.search("attention|softmax", node.operation)
        for node in nodes
    )


def _residual_role(residual: Residual, layers: Collection[Node]) -> Role:
    roles = {role_of(node) for node in residual.nodes if node in layers}
    if Role.TRANSFORMER in roles:
        return Role.TRANSFORMER
    if residual.is_gate and not residual.shortcut:
        return Role.GATE
    if attends(residual.nodes) and roles.isdisjoint(CONVOLUTIONS):
        return Role.RESIDUAL_ATTENTION
    return Role.RESIDUAL


def find_blocks(
    nodes: Sequence[Node],
    layers: Collection[Node],
    residuals: Sequence[Residual],
    heads: Collection[Node],
) -> list[Block]:
    """Returns a block for each depth. Each comes after its sources."""
    block_of = {node: Block(role_of(node), [node]) for node in layers}
    for residual in residuals:
        block = Block(_residual_role(residual, layers), residual.nodes, residual.fork)
        block_of.update(dict.fromkeys(residual.nodes, block))
    for node in heads:
        block_of[node].role = Role.HEAD
    return _join_depths(_chains(_linked(nodes, block_of)))


def _chains(blocks: Sequence[Block]) -> list[list[Block]]:
    """Divides the blocks into runs in which each feeds only the next."""
    consumers = Counter(source for block in blocks for source in block.sources)
    chains: list[list[Block]] = []
    chain_of: dict[Block, list[Block]] = {}
    for block in blocks:
        source = next(iter(block.trunk), None)
        if source and len(block.trunk) == 1 and consumers[source] == 1:
            chain = chain_of[source]
        else:
            chain = []
            chains.append(chain)
        chain.append(block)
        chain_of[block] = chain
    return chains


def _join_depths(chains: Sequence[Sequence[Block]]) -> list[Block]:
    """Returns one block for each stretch of a chain that counts as one depth."""
    joined: dict[Block, Block] = {}
    for chain in chains:
        start = 0
        for length in depth_lengths([block.role for block in chain]):
            parts = chain[start : start + length]
            whole = Block(parts[0].role, [node for part in parts for node in part.nodes])
            joined.update(dict.fromkeys(parts, whole))
            start += length

    for part, whole in joined.items():
        whole.sources |= {joined[source] for source in part.sources} - {whole}
    return sorted(set(joined.values()), key=lambda block: block.nodes[-1].index)


def _linked(nodes: Sequence[Node], block_of: Mapping[Node, Block]) -> list[Block]:
    """Sets each block's sources, and returns the blocks in the order of their last nodes."""
    nearest: dict[Node, set[Block]] = {}
    for node in nodes:
        nearest[node] = set().union(*(nearest[source] for source in node.sources))
        if block := block_of.get(node):
            block.sources |= nearest[node] - {block}
            block.trunk = nearest[block.fork] if block.fork else block.sources
            nearest[node] = {block}
    return [
        block_of[node] for node in nodes if node in block_of and block_of[node].nodes[-1] is node
    ]
