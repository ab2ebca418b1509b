"""Finds the short stretches of a graph where the data forks and joins again: residual blocks and gates."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from tf_optim._structure.graph import Node, consumers_of

LONGEST_BLOCK = 6  # layers in a row; an inverted bottleneck with squeeze-and-excitation has 5
WHOLE_BLOCK = 4  # what a residual block counts for inside another stretch, so that two of them never pass for one


class Residual(NamedTuple):
    fork: Node
    nodes: list[Node]  # those after the fork, up to the join, which is the last
    shortcut: int  # the layers on its shortest branch

    @property
    def is_gate(self) -> bool:
        return self.nodes[-1].operation.startswith("mul")


def find_residuals(nodes: Sequence[Node], lengths: Mapping[Node, int]) -> list[Residual]:
    """Inner ones come before those around them. `lengths` has the number of layers in a row for each layer's node."""
    consumers = consumers_of(nodes)
    found, padded = [], dict(lengths)
    for join in (node for node in nodes if len(node.sources) > 1 and node not in lengths):
        if (fork := _nearest_fork(join, padded)) is None:
            continue
        inside, longest, shortest = _between(fork, join, consumers), {fork: 0}, {fork: 0}
        for node in inside:
            sources = [source for source in node.sources if source in longest]
            longest[node] = padded.get(node, 0) + max(longest[source] for source in sources)
            shortest[node] = lengths.get(node, 0) + min(shortest[source] for source in sources)
        closed = all(consumer in longest for node in inside[:-1] for consumer in consumers[node])
        if closed and 0 < longest[join] <= LONGEST_BLOCK and shortest[join] <= 1:
            found.append(Residual(fork, inside, shortest[join]))
            if not shortest[join] and not found[-1].is_gate:
                padded[join] = max(WHOLE_BLOCK - longest[join], 0)
    return found


def _between(fork: Node, join: Node, consumers: Mapping[Node, Sequence[Node]]) -> list[Node]:
    """The nodes on any way from the fork to the join, in order and with the join."""

    def reachable(start: Node, beside: Callable[[Node], Iterable[Node]]) -> set[Node]:
        found, queue = {start}, [start]
        for node in queue:
            new = [x for x in beside(node) if fork.index < x.index <= join.index and x not in found]
            found.update(new)
            queue += new
        return found

    both = reachable(fork, consumers.__getitem__) & reachable(join, lambda node: node.sources)
    return sorted(both, key=lambda node: node.index)


def _nearest_fork(join: Node, lengths: Mapping[Node, int]) -> Node | None:
    """The latest node that leads to as many of the join's sources as any nearby does.

    The search ends after a block's length, so its cost does not grow with the model.
    """
    reaches = {source: {source} for source in join.sources}
    distance = dict.fromkeys(join.sources, 0)
    queue = sorted((-source.index, source) for source in join.sources)
    nearest, most = None, 1
    while queue and most < len(join.sources):
        _, node = heapq.heappop(queue)
        if len(reaches[node]) > most:
            nearest, most = node, len(reaches[node])
        further = distance[node] + lengths.get(node, 0)
        for source in node.sources if further <= LONGEST_BLOCK else ():
            if source not in reaches:
                heapq.heappush(queue, (-source.index, source))
            reaches.setdefault(source, set()).update(reaches[node])
            distance[source] = max(distance.get(source, 0), further)
    return nearest
