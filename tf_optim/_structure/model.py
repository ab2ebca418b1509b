"""Reads a model once, and tells each variable's kind, axes and depth."""

from __future__ import annotations

from typing import Any, NamedTuple

from tf_optim._structure.depth import Depths, read_depths
from tf_optim._structure.graph import Graph
from tf_optim._structure.layers import LayerTree
from tf_optim._structure.layouts import read_layouts
from tf_optim._structure.lookups import read_lookups
from tf_optim._structure.names import Layout, guess
from tf_optim._structure.variables import key, path_of, shape_of
from tf_optim.rule.parameter_info import HEAD, KERNEL


class ModelStructure(NamedTuple):
    """What has been read of a model.

    It keeps no layer alive. Without a model it is empty, and goes by names.
    """

    variables: list[Any] = []  # keeps the keys valid
    layouts: dict[int, Layout] = {}
    depths: Depths = Depths({}, set())

    @classmethod
    def read(cls, model: Any, with_depths: bool) -> ModelStructure:
        """Reads a model.

        Depths are optional, since they need its graph, which a subclassed model shows only in a
        trace.
        """
        tree = LayerTree(model)
        layouts = read_layouts(tree)
        layouts.update(read_lookups(tree, layouts))
        depths = Depths({}, set())
        if with_depths and tree.variables:
            depths = read_depths(Graph(tree, layouts))
        tree.known.clear()  # a cycle, through which the model would outlive its last user
        return cls(tree.variables, layouts, depths)

    def layout(self, variable: Any, head: bool) -> Layout:
        layout = self.layouts.get(key(variable)) or guess(path_of(variable), shape_of(variable))
        return layout._replace(kind=HEAD) if head and layout.kind == KERNEL else layout
