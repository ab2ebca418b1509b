"""A group's `kind`, `axes` and `depth`, which replace what was read from the model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from tf_optim._structure.names import Names
from tf_optim.arguments import STEPS, Choice
from tf_optim.rule import ParameterInfo
from tf_optim.rule.parameter_info import AXES, HEAD, INPUT, KINDS, OUTPUT


class Overrides(NamedTuple):
    kind: str | None = None
    axes: str | None = None
    depth: int | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Overrides:
        """Checks and returns the overrides among a group's keys."""
        kind = given.get("kind")
        if kind is not None:
            kind = Choice(KINDS).check("kind", kind)

        axes = given.get("axes")
        is_valid = isinstance(axes, str) and {INPUT, OUTPUT} <= set(axes) <= set(AXES)
        if axes is not None and not is_valid:
            raise ValueError(
                '`axes` must have a letter for each axis: "i" for inputs, "o" for outputs, and "s" '
                f'for any along which matrices are stacked, as in "sio"; got {axes!r}.'
            )

        depth = given.get("depth")
        if depth is not None:
            depth = STEPS.check("depth", depth)
        return cls(kind, axes, depth)

    def applied_to(self, info: ParameterInfo) -> ParameterInfo:
        """Returns `info` with the group's kind and axes.

        A group may name whole layers, so their biases and other vectors stay as they are.
        """
        if not (self.kind or self.axes) or len(info.shape) <= 1 or "bias" in Names(info.path).own:
            return info
        info = info._replace(units=None)
        if self.kind:
            info = info._replace(kind=self.kind, head=self.kind == HEAD)
        if not self.axes or info.is_bias_or_norm:
            return info
        if len(self.axes) != len(info.shape):
            raise ValueError(
                f"`axes={self.axes!r}` does not fit {info.path}, which has shape {info.shape}."
            )
        return info._replace(axes=self.axes)
