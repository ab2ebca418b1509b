"""Tells from a trace whether its result may differ from one run to the next."""

from __future__ import annotations

import re

import tensorflow as tf

_RANDOM = re.compile("Random|Rng|TruncatedNormal|Multinomial|PyFunc")


def may_be_random(graph: tf.Graph | None) -> bool:
    """Returns whether the graph, or a function in it, draws numbers or calls Python.

    Eager code, which has no graph, may do either.
    """
    if graph is None:
        return True
    definition = graph.as_graph_def()
    nodes = [*definition.node]
    for function in definition.library.function:
        nodes += function.node_def
    return any(_RANDOM.search(node.op) for node in nodes)
