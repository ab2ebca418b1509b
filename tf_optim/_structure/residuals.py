"""Finds the short stretches of a graph where the data forks and joins again: residual blocks and
gates.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from tf_optim._structure.graph import Node, consumers_of

LONGEST_BLOCK = 6  # layers in a row; an inverted bottleneck with squeeze-and-excitation has 5
# What a residual block counts for inside another stretch, so that two of them never pass for one.
WHOLE_BLOCK = 4


class Residual(NamedTuple):
    fork: Node
    nodes: list[Node]  # those after the fork, up to the join, which is the last
    shortcut: int  # the layers on its shortest branch

    @property
    def is_gate(self) -> bool:
        return self.nodes[-1].operation.startswith("mul")


def find_residuals(nodes: Sequence[Node], lengths: Mapping[Node, int]) -> list[Residual]:
    """Returns the residual blocks and gates. Inner ones come before those around them.

    Args:
        nodes: All nodes, in order.
        lengths: For each layer's node, how many layers in a row it counts for.
    """
    consumers = consumers_of(nodes)
    padded = dict(lengths)  # with each block so far counted as `WHOLE_BLOCK`
    found = []
    for join in nodes:
        if len(join.sources) < 2 or join in lengths:
            continue
        fork = _nearest_fork(join, padded)
        if fork is None:
            continue

        # Count the layers on the longest and the shortest way from the fork to each node.
        inside = _between(fork, join, consumers)
        longest = {fork: 0}
        shortest = {fork: 0}
        for node in inside:
            sources = [source for source in node.sources if source in longest]
            longest[node] = padded.get(node, 0) + max(longest[source] for source in sources)
            shortest[node] = lengths.get(node, 0) + min(shortest[source] for source in sources)

        # Data may leave a block only through its join.
        is_closed = all(consumer in longest for node in inside[:-1] for consumer in consumers[node])
        if is_closed and 0 < longest[join] <= LONGEST_BLOCK and shortest[join] <= 1:
            residual = Residual(fork, inside, shortcut=shortest[join])
            found.append(residual)
            if not residual.shortcut and not residual.is_gate:
                padded[join] = max(WHOLE_BLOCK - longest[join], 0)
    return found


def _between(fork: Node, join: Node, consumers: Mapping[Node, Sequence[Node]]) -> list[Node]:
    """Returns the nodes on any way from the fork to the join, in order and with the join."""

    def reachable(start: Node, beside: Callable[[Node], Iterable[Node]]) -> set[Node]:
        found = {start}
        queue = [start]
        for node in queue:
            new = [x for x in beside(node) if fork.index < x.index <= join.index and x not in found]
            found.update(new)
            queue += new
        return found

    both = reachable(fork, consumers.__getitem__) & reachable(join, lambda node: node.sources)
    return sorted(both, key=lambda node: node.index)


def _nearest_fork(join: Node, lengths: Mapping[Node, int]) -> Node | None:
    """Returns the latest node that leads to as many of the join's sources as any nearby does.

    The search ends after a block's length, so its cost does not grow with the model.
    """
    reaches = {source: {source} for source in join.sources}
    distance = dict.fromkeys(join.sources, 0)
    queue = sorted((-source.index, source) for source in join.sources)
    nearest = None
    most = 1
    while queue and most < len(join.sources):
        _, node = heapq.heappop(queue)
        if len(reaches[node]) > most:
            nearest = node
            most = len(reaches[node])
        further = distance[node] + lengths.get(node, 0)
        if further > LONGEST_BLOCK:
            continue
        for source in node.sources:
            if source not in reaches:
                heapq.heappush(queue, (-source.index, source))
            reaches.setdefault(source, set()).update(reaches[node])
            distance[source] = max(distance.get(source, 0), further)
    return nearest
