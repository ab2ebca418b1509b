"""A set of variables, named by variables, layers and glob patterns."""

from __future__ import annotations

import glob
import weakref
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import tensorflow as tf

from ..structure.variables import distinct, is_layer, is_variable, path_of, weights_of


def matches(pattern: str, path: str) -> bool:
    """A pattern may start at any `/` of the path, and may name a layer instead of its variables."""
    return any(fnmatchcase(f"/{path}", f"*/{pattern.removeprefix('/')}{end}") for end in ("", "/*"))


class Selection:
    """Holds layers weakly, and reads their variables when asked, so that they may be built later."""

    def __init__(self, params: Any, where: str) -> None:
        self.where = where
        single = isinstance(params, str) or is_variable(params) or is_layer(params)
        if not single and (not isinstance(params, Iterable) or isinstance(params, dict | tf.Tensor)):
            raise TypeError(f"{where} must hold variables, layers or glob patterns; got {params!r}.")
        self.items: list[Any] = []
        for item in [params] if single else params:
            if not (isinstance(item, str) or is_variable(item) or is_layer(item)):
                raise TypeError(f"{where} must hold variables, layers or glob patterns; got {item!r} among them.")
            self.items.append(weakref.ref(item) if is_layer(item) else item)

    @property
    def patterns(self) -> list[str]:
        return [item for item in self.items if isinstance(item, str)]

    @property
    def layers(self) -> list[Any]:
        alive = (item() for item in self.items if isinstance(item, weakref.ref))
        return [layer for layer in alive if layer is not None]

    def as_patterns(self) -> list[str]:
        """What can be saved as text: patterns, and the names of layers that have no variables yet."""
        return self.patterns + [f"{glob.escape(x.name)}/*" for x in self.layers if not weights_of(x)]

    def pick(self, among: Sequence[Any] = (), trainable_only: bool = False) -> list[Any]:
        """The variables named directly or by layer, and those `among` that a pattern matches, in order."""
        picked = []
        for item in self.items:
            if isinstance(item, str):
                found = [variable for variable in among if matches(item, path_of(variable))]
            elif isinstance(item, weakref.ref):
                found = [] if item() is None else weights_of(item())
            else:
                picked.append(item)
                continue
            picked += [variable for variable in found if variable.trainable or not trainable_only]
        return distinct(picked)

    def check(self, paths: Sequence[str]) -> None:
        """Raises if a pattern matches none of the variables' `paths`."""
        for pattern in self.patterns:
            if not any(matches(pattern, path) for path in paths):
                sample = paths if len(paths) <= 8 else [*paths[:4], "...", *paths[-4:]]
                raise ValueError(
                    f"The pattern {pattern!r} in {self.where} matches no variable. "
                    f"The variables' paths are: {', '.join(sample)}."
                )
