"""Format 1 saved no layouts.

Its release guessed them from names, and its runs go on with those guesses.
"""

from __future__ import annotations

from typing import Any

from tf_optim._structure.names import Layout
from tf_optim._utils.schema import Name, SavedShape, Schema
from tf_optim.rule.parameter_info import BIAS, EMBEDDING, KERNEL, outputs_last


class OldVariable(Schema, extra="allow"):
    """What must be sound in a variable's entry of format 1 or 2 before it can be upgraded."""

    path: Name
    shape: SavedShape
    kind: Any = None
    axes: Any = None

    def with_layout(self) -> dict[str, Any]:
        """Returns the entry as a dict, with the layout of format 1 if it has none."""
        if self.kind is None and self.axes is None:
            return {**dict(self), **format_1_layout(self.path, len(self.shape))._asdict()}
        return dict(self)


def format_1_layout(path: str, rank: int) -> Layout:
    """Returns the layout under which a variable is treated as release 0.1.0 treated it."""
    layer, name = ["", *path.split("/")][-2:]
    words = set(name.replace(".", "_").split("_"))
    if rank <= 1 or words & {"bias", "gamma", "beta"}:
        kind = BIAS
    elif "embedding" in name.lower():
        kind = EMBEDDING
    else:
        kind = KERNEL

    axes = outputs_last(rank)
    if rank == 3 and layer.startswith(("query", "key", "value")):
        axes = "ioo"

    # Clipping and centralization took each index of the last axis for a unit, whatever the variable
    # was.
    units = tuple(range(rank - 1)) if rank > 1 else None
    return Layout(kind, axes, units)
