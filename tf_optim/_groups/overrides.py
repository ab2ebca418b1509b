"""A group's `kind`, `axes` and `depth`, which replace what was read from the model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from tf_optim._structure.names import Names, guess
from tf_optim.arguments import STEPS, Choice
from tf_optim.rule import ParameterInfo
from tf_optim.rule.parameter_info import AXES, HEAD, INPUT, KINDS, OUTPUT


class Overrides(NamedTuple):
    kind: str | None = None
    axes: str | None = None
    depth: int | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Overrides:
        kind, axes, depth = map(given.get, cls._fields)
        if axes is not None and not (isinstance(axes, str) and {INPUT, OUTPUT} <= set(axes) <= set(AXES)):
            raise ValueError(
                '`axes` must have a letter for each axis: "i" for inputs, "o" for outputs, and "s" for any along '
                f'which matrices are stacked, as in "sio"; got {axes!r}.'
            )
        return cls(
            None if kind is None else Choice(KINDS).check("kind", kind),
            axes,
            None if depth is None else STEPS.check("depth", depth),
        )

    def get_config(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None}

    def applied_to(self, info: ParameterInfo) -> ParameterInfo:
        """A group may name whole layers, so their biases and other vectors stay as they are."""
        if not (self.kind or self.axes) or len(info.shape) <= 1 or "bias" in Names(info.path).own:
            return info
        if info.kind is None:
            info = info._replace(**guess(info.path, info.shape)._asdict())
        if self.kind:
            info = info._replace(kind=self.kind, head=self.kind == HEAD)
        if not self.axes or info.is_bias_or_norm:
            return info
        if len(self.axes) != len(info.shape):
            raise ValueError(f"`axes={self.axes!r}` does not fit {info.path}, which has shape {info.shape}.")
        return info._replace(axes=self.axes)
