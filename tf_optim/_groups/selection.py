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

from tf_optim._structure.variables import (
    distinct,
    is_layer,
    is_trainable,
    is_variable,
    path_of,
    weights_of,
)


class Candidates:
    """Variables to select from, and the paths of further ones that are known only by name."""

    def __init__(self, variables: Sequence[Any] = (), further_paths: Sequence[str] = ()) -> None:
        self.variables = variables
        self.paths = [*map(path_of, variables), *further_paths]
        self._text = "".join(f"/{path}/\n" for path in self.paths)
        self._ends = list(itertools.accumulate(len(path) + 3 for path in self.paths))
        self._matches: dict[str, list[int]] = {}

    def matching(self, pattern: str) -> list[int]:
        """Returns the places in `paths` that a pattern matches.

        It may start at any `/`, and may name a layer instead of its variables.
        """
        if pattern not in self._matches:
            whole = f"*/{pattern.removeprefix('/')}/*"
            # A search in the joined text is far faster than a match with every path.
            plain_pieces = filter(None, re.split(r"[*?]|\[.*\]", whole))
            rarest = min(plain_pieces, key=self._text.count)
            starts = (found.start() for found in re.finditer(re.escape(rarest), self._text))
            places = dict.fromkeys(bisect.bisect(self._ends, start) for start in starts)
            self._matches[pattern] = [i for i in places if fnmatchcase(f"/{self.paths[i]}/", whole)]
        return self._matches[pattern]

    def variables_matching(self, pattern: str) -> list[Any]:
        """Returns the variables that a pattern matches. The further paths have none."""
        return [self.variables[i] for i in self.matching(pattern) if i < len(self.variables)]


def _is_predicate(item: Any) -> bool:
    return callable(item) and not (is_layer(item) or isinstance(item, type | weakref.ref))


def _is_item(item: Any) -> bool:
    return isinstance(item, str) or is_variable(item) or is_layer(item) or _is_predicate(item)


class Selection:
    """Some variables.

    It holds layers weakly and reads their variables when asked, so they may be built later.
    """

    def __init__(self, params: Any, where: str) -> None:
        """Checks `params`. `where` names that argument in error messages."""
        self.where = where
        message = (
            f"{where} must hold variables, layers or glob patterns, or functions of a variable"
        )
        if _is_item(params):
            params = [params]
        elif not isinstance(params, Iterable) or isinstance(params, dict | tf.Tensor):
            raise TypeError(f"{message}; got {params!r}.")

        self.items: list[Any] = []
        for item in params:
            if not _is_item(item):
                raise TypeError(f"{message}; got {item!r} among them.")
            self.items.append(weakref.ref(item) if is_layer(item) else item)

    def is_always_empty(self) -> bool:
        """Returns whether it has no variable, and cannot get one when the model is built."""
        may_be_built_later = any(not getattr(layer, "built", False) for layer in self.layers)
        return not (may_be_built_later or self.patterns or self.predicates or self.pick())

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
    def names_objects(self) -> bool:
        """Whether it holds layers or variables, which are those of one model."""
        return len(self.patterns) + len(self.predicates) < len(self.items)

    @property
    def is_text(self) -> bool:
        return len(self.patterns) == len(self.items)

    def as_patterns(self) -> list[str]:
        """Returns what can be saved as text: patterns, and the names of layers that have no
        variables yet.
        """
        unbuilt = [layer for layer in self.layers if not weights_of(layer)]
        return self.patterns + [f"{glob.escape(layer.name)}/*" for layer in unbuilt]

    def pick(self, among: Candidates | None = None, trainable_only: bool = False) -> list[Any]:
        """Returns the selected variables, in order.

        Args:
            among: The variables that patterns and predicates choose from. Without any, they choose
                none.
            trainable_only: Whether to leave out frozen variables, unless they are named one by one.
        """
        among = among or Candidates()
        picked = []
        for item in self.items:
            if isinstance(item, str):
                found = among.variables_matching(item)
            elif isinstance(item, weakref.ref):
                layer = item()
                found = [] if layer is None else weights_of(layer)
            elif _is_predicate(item):
                found = list(filter(item, among.variables))
            else:
                picked.append(item)
                continue
            picked += [
                variable for variable in found if is_trainable(variable) or not trainable_only
            ]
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
