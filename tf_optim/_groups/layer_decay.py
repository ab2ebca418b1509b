"""Layer decay: a factor for the learning rate that falls with a variable's depth."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from tf_optim._groups.selection import Candidates, Selection
from tf_optim._structure.depth import Depths
from tf_optim._structure.variables import key, path_of
from tf_optim.arguments import Number

NEGLIGIBLE_SCALE = 1e-4


class LayerDecay:
    """The settings of layer decay.

    `blocks` are the depths, from the input to the head, where the user names them.
    """

    def __init__(self, factor: Any, min_scale: Any = None, blocks: Any = None) -> None:
        self.factor: float | None = Number(0.0, 1.0, "(]", optional=True).check(
            "layer_decay", factor
        )
        self.min_scale: float | None = Number(0.0, 1.0, "[]", optional=True).check(
            "layer_decay_min_scale", min_scale
        )
        if min_scale is not None and factor is None:
            raise ValueError("`layer_decay_min_scale` needs `layer_decay`.")
        if blocks is not None and (
            factor is None or not isinstance(blocks, list | tuple) or not blocks
        ):
            raise ValueError(
                "`blocks` must be a list, from the input to the head, and needs `layer_decay`."
            )
        self.blocks = [Selection(block, f"`blocks[{i}]`") for i, block in enumerate(blocks or ())]
        self._warned = False

    def __bool__(self) -> bool:
        return self.factor is not None

    def scale(self, depth: int) -> float:
        return max((self.factor or 1.0) ** depth, self.min_scale or 0.0)

    def named_depths(self, among: Candidates) -> Depths:
        """Returns the depths that `blocks` gives.

        The last of several blocks is taken for the head.
        """
        depths: dict[int, int] = {}
        for depth, block in enumerate(reversed(self.blocks)):
            for variable in block.pick(among):
                if depths.setdefault(key(variable), depth) != depth:
                    raise ValueError(f"The variable {path_of(variable)} is in two of the `blocks`.")
        if not any(depths.values()):
            return Depths(depths, head=set())
        return Depths(
            depths, head={variable_key for variable_key, depth in depths.items() if depth == 0}
        )

    def warn_of_negligible_scales(self, depths: Sequence[tuple[Any, int]]) -> None:
        variable, depth = max(depths, key=lambda pair: pair[1], default=(None, 0))
        if self.min_scale is None and self.scale(depth) < NEGLIGIBLE_SCALE and not self._warned:
            warnings.warn(
                f"`layer_decay={self.factor:g}` leaves {path_of(variable)}, at depth {depth}, "
                f"{self.scale(depth):.1e} of the learning rate, so it will hardly train. Raise "
                "`layer_decay`, or set `layer_decay_min_scale` (to 0 if this is what you want).",
                stacklevel=2,
            )
            self._warned = True
