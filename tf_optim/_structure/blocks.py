"""Joins a graph's layers into blocks, each of which is one depth for layer decay.

The blocks are those of timm's `group_matcher`s, found by their structure.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from tf_optim._structure.graph import Node, downstream, upstream
from tf_optim._structure.layouts import DEPTHWISE, SEPARABLE
from tf_optim._structure.residuals import WHOLE_BLOCK, Residual, find_residuals

# Blocks in a row are spelled with a letter each:
#   S, P, D  a spatial, pointwise or depthwise convolution     L  another layer that holds no layers
#   R, G     a residual block; a multiplicative gate           C  a layer that holds layers
#   a, A     attention; attention with a residual connection   T  a whole transformer block        H  the head
_ONE_DEPTH = re.compile(
    r"""(?:
        [Aa]{1,2}R | a(?:LL|C)   # attention, then the feed-forward part
      | P?D(?:[GR]?P)?           # an inverted bottleneck without a shortcut, or a separable convolution
      | SP(?!D)                  # a fused inverted bottleneck without a shortcut
      | (?<=R)[SP]R              # a transition, with the first block of its stage
      | ^S{2,3}(?=[RAT])         # a deep stem
      | [^H]
    ) G? (?:P(?=[LH]|$))?        # and a gate after it, or the last expansion before the classifier
    | H""",
    re.VERBOSE,
)
CONVOLUTIONS = "SPD"


@dataclass(eq=False, repr=False)
class Block:
    letter: str
    nodes: list[Node]
    fork: Node | None = None  # of a residual block
    sources: set[Block] = field(default_factory=set)
    trunk: set[Block] = field(default_factory=set)  # its sources but for side inputs, as an encoder's to a decoder


def layer_letter(node: Node) -> str:
    tree = node.tree
    if tree and tree.attentions:
        return "T" if tree.is_transformer_block else "a"
    if tree and tree.children:
        return "C"
    window = getattr(tree and tree.layer, "kernel_size", None)
    if not tree or not isinstance(window, tuple):
        return "L"
    if isinstance(tree.layer, DEPTHWISE) or getattr(tree.layer, "groups", 1) == getattr(tree.layer, "filters", 0) > 1:
        return "D"
    return "P" if math.prod(window) == 1 and not isinstance(tree.layer, SEPARABLE) else "S"


def residual_blocks(nodes: Sequence[Node], layers: Collection[Node], tied: Collection[Node]) -> list[Residual]:
    """`layers` are the nodes that count for a depth, and the `tied` ones use an earlier layer's matrix again."""

    def length(node: Node) -> int:
        inner = [x for x in node.tree.walk() if x.own and not x.is_norm] if node.tree else [node]
        return max(min(len(inner), WHOLE_BLOCK), 1)

    hidden = {*layers, *downstream(nodes, layers)}

    def is_dense(found: Residual) -> bool:
        return all(layer_letter(node) == "L" for node in found.nodes if node in layers)

    def is_two_towers(found: Residual) -> bool:
        """A wide and a deep part on the raw input, each of which has its own depths."""
        return bool(found.shortcut) and found.fork not in hidden and is_dense(found)

    residuals = [x for x in find_residuals(nodes, {node: length(node) for node in layers}) if not is_two_towers(x)]
    followed, after_a_block = upstream(nodes, {*layers, *tied}), downstream(nodes, {x.nodes[-1] for x in residuals})

    def makes_the_output(found: Residual) -> bool:
        """Parallel heads, or a skip around the whole network. A backbone's last block has layers before it."""
        if found.nodes[-1] in followed or attends(found.nodes):
            return False
        if not found.shortcut:
            return found.fork not in hidden
        return found.nodes[0] not in after_a_block or is_dense(found)

    return [x for x in residuals if not makes_the_output(x)]


def attends(nodes: Iterable[Node]) -> bool:
    return any((x.tree and x.tree.attentions) or re.search("attention|softmax", x.operation) for x in nodes)


def _residual_letter(found: Residual, layers: Collection[Node]) -> str:
    letters = {layer_letter(node) for node in found.nodes if node in layers}
    if "T" in letters:
        return "T"
    if found.is_gate and not found.shortcut:
        return "G"
    return "A" if attends(found.nodes) and letters.isdisjoint(CONVOLUTIONS) else "R"


def find_blocks(
    nodes: Sequence[Node], layers: Collection[Node], residuals: Sequence[Residual], heads: Collection[Node]
) -> list[Block]:
    """Each comes after its sources."""
    block_of = {node: Block(layer_letter(node), [node]) for node in layers}
    for found in residuals:
        block_of.update(dict.fromkeys(found.nodes, Block(_residual_letter(found, layers), found.nodes, found.fork)))
    for node in heads:
        block_of[node].letter = "H"
    return _join_chains(_linked(nodes, block_of))


def _linked(nodes: Sequence[Node], block_of: Mapping[Node, Block]) -> list[Block]:
    nearest: dict[Node, set[Block]] = {}
    for node in nodes:
        nearest[node] = set().union(*(nearest[source] for source in node.sources))
        if block := block_of.get(node):
            block.sources |= nearest[node] - {block}
            block.trunk = nearest[block.fork] if block.fork else block.sources
            nearest[node] = {block}
    return [block_of[node] for node in nodes if node in block_of and block_of[node].nodes[-1] is node]


def _join_chains(blocks: Sequence[Block]) -> list[Block]:
    consumers = Counter(source for block in blocks for source in block.sources)
    chains: list[list[Block]] = []
    chain_of: dict[Block, list[Block]] = {}
    for block in blocks:
        source = next(iter(block.trunk)) if len(block.trunk) == 1 else None
        if source and consumers[source] == 1:
            chain_of[block] = chain_of[source]
            chain_of[block].append(block)
        else:
            chain_of[block] = [block]
            chains.append(chain_of[block])
    joined: dict[Block, Block] = {}
    for chain in chains:
        for found in _ONE_DEPTH.finditer("".join(block.letter for block in chain)):
            parts = chain[found.start() : found.end()]
            whole = Block(found.group(), [node for part in parts for node in part.nodes])
            joined.update(dict.fromkeys(parts, whole))
    for part, whole in joined.items():
        whole.sources |= {joined[source] for source in part.sources} - {whole}
    return sorted(set(joined.values()), key=lambda block: block.nodes[-1].index)
