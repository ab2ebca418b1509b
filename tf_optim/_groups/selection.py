"""A set of variables, named by variables, layers, glob patterns and predicates."""

from __future__ import annotations

import bisect
import glob
import itertools
import re
import weakref
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import tensorflow as tf

from tf_optim._structure.variables import distinct, is_layer, is_variable, path_of, weights_of


class Candidates:
    """Variables to select from. A pattern is tried only on the paths that hold its rarest piece of plain text."""

    def __init__(self, variables: Sequence[Any] = (), further_paths: Sequence[str] = ()) -> None:
        self.variables, self.paths = variables, [*map(path_of, variables), *further_paths]
        self._text = "".join(f"/{path}/\n" for path in self.paths)
        self._ends = list(itertools.accumulate(len(path) + 3 for path in self.paths))
        self._matches: dict[str, list[int]] = {}

    def matching(self, pattern: str) -> list[int]:
        """Places in `paths`. A pattern may start at any `/`, and may name a layer instead of its variables."""
        if pattern not in self._matches:
            whole = f"*/{pattern.removeprefix('/')}/*"
            rarest = min(filter(None, re.split(r"[*?]|\[.*\]", whole)), key=self._text.count)
            places = (bisect.bisect(self._ends, x.start()) for x in re.finditer(re.escape(rarest), self._text))
            self._matches[pattern] = [i for i in dict.fromkeys(places) if fnmatchcase(f"/{self.paths[i]}/", whole)]
        return self._matches[pattern]


def _is_predicate(item: Any) -> bool:
    return callable(item) and not (is_layer(item) or isinstance(item, type | weakref.ref))


def _is_item(item: Any) -> bool:
    return isinstance(item, str) or is_variable(item) or is_layer(item) or _is_predicate(item)


class Selection:
    """Holds layers weakly, and reads their variables when asked, so that they may be built later."""

    def __init__(self, params: Any, where: str) -> None:
        self.where, message = where, f"{where} must hold variables, layers or glob patterns, or functions of a variable"
        if not _is_item(params) and (not isinstance(params, Iterable) or isinstance(params, dict | tf.Tensor)):
            raise TypeError(f"{message}; got {params!r}.")
        self.items: list[Any] = []
        for item in [params] if _is_item(params) else params:
            if not _is_item(item):
                raise TypeError(f"{message}; got {item!r} among them.")
            self.items.append(weakref.ref(item) if is_layer(item) else item)

    @property
    def patterns(self) -> list[str]:
        return [item for item in self.items if isinstance(item, str)]

    @property
    def predicates(self) -> list[Callable[[Any], Any]]:
        return list(filter(_is_predicate, self.items))

    @property
    def layers(self) -> list[Any]:
        alive = (item() for item in self.items if isinstance(item, weakref.ref))
        return [layer for layer in alive if layer is not None]

    @property
    def is_text(self) -> bool:
        return len(self.patterns) == len(self.items)

    def as_patterns(self) -> list[str]:
        """What can be saved as text: patterns, and the names of layers that have no variables yet."""
        return self.patterns + [f"{glob.escape(x.name)}/*" for x in self.layers if not weights_of(x)]

    def pick(self, among: Candidates | None = None, trainable_only: bool = False) -> list[Any]:
        """The variables named directly or by layer, and those `among` that a pattern or predicate takes, in order."""
        picked, variables = [], among.variables if among else ()
        for item in self.items:
            if isinstance(item, str):
                found = [variables[i] for i in among.matching(item) if i < len(variables)] if among else []
            elif isinstance(item, weakref.ref):
                found = [] if item() is None else weights_of(item())
            elif _is_predicate(item):
                found = list(filter(item, variables))
            else:
                picked.append(item)
                continue
            picked += [variable for variable in found if variable.trainable or not trainable_only]
        return distinct(picked)

    def check(self, among: Candidates) -> None:
        """Raises if a pattern matches none of the paths."""
        for pattern in self.patterns:
            if not among.matching(pattern):
                paths = among.paths
                sample = paths if len(paths) <= 8 else [*paths[:4], "...", *paths[-4:]]
                raise ValueError(
                    f"The pattern {pattern!r} in {self.where} matches no variable. "
                    f"The variables' paths are: {', '.join(sample)}."
                )
