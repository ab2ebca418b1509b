"""Finds each weight's counterpart in the source model, and which of its rows go where."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tf_optim._structure.identity import Identity
from tf_optim._structure.matching import match
from tf_optim._structure.names import guess
from tf_optim._structure.variables import key, path_of, shape_of, weights_of
from tf_optim.rule import ParameterInfo

NEW_ROW = -1


class Pair(NamedTuple):
    """A variable of the new model, and the source's that it continues."""

    new: Any
    old: Any
    rows: Any  # for each new row, its old row or `NEW_ROW`; None if all stay where they are

    def carried(self, old: Any, fresh: Any) -> Any:
        """Returns values with the old rows in their new places, and `fresh` in the new rows.

        `fresh` is a number, or has a value for every row of the result.
        """
        old = np.asarray(old)
        if self.rows is None:
            return old
        values = np.empty((len(self.rows), *old.shape[1:]), old.dtype)
        values[...] = fresh
        is_old = self.rows != NEW_ROW
        values[is_old] = old[self.rows[is_old]]
        return values


def pair_weights(model: Any, source: Any, given: Mapping[int, Any]) -> list[Pair]:
    """Returns a pair for each of the model's weights, or raises if one cannot be carried over.

    `given` has the user's old rows, by the key of the new variable.
    """
    weights = weights_of(model)
    pairs = []
    for new, old in zip(weights, _counterparts(weights, weights_of(source)), strict=True):
        _check_pair(new, old, is_named=key(new) in given)
        pairs.append(Pair(new, old, _old_rows(new, old, given.get(key(new)))))
    return pairs


def _stem(variable: Any) -> str:
    """Returns a variable's own and its layer's name, without the numbers that Keras may add."""
    names = path_of(variable).split("/")[-2:]
    return "/".join(re.sub(r"_\d+$", "", name) for name in names)


def _counterparts(new: Sequence[Any], old: Sequence[Any]) -> list[Any]:
    """Returns `old` in the order of `new`: by name as far as that tells, and then by position."""

    def names(variables: Sequence[Any]) -> list[Identity]:
        return [Identity(path_of(variable), shape=(), dtype="") for variable in variables]

    if len(new) > len(old):
        raise ValueError(
            f"`source` has no counterpart of {_surplus(new, old)}: it has {len(old)} weights, and "
            f"`model` has {len(new)}."
        )
    if len(new) < len(old):
        raise ValueError(
            f"`model` has no counterpart of {_surplus(old, new)}: it has {len(new)} weights, and "
            f"`source` has {len(old)}."
        )

    try:
        places = match(names(old), names(new))
    except ValueError:
        places = {}
    taken = set(places.values())
    new_left = [index for index in range(len(new)) if index not in places]
    old_left = [index for index in range(len(old)) if index not in taken]
    places.update(zip(new_left, old_left, strict=True))
    return [old[places[index]] for index in range(len(new))]


def _surplus(more: Sequence[Any], fewer: Sequence[Any]) -> str:
    """Returns the path of the last variable with a name of which `more` has more."""
    stems = Counter(map(_stem, more)) - Counter(map(_stem, fewer))
    return [path_of(variable) for variable in more if _stem(variable) in stems][-1]


def _check_pair(new: Any, old: Any, is_named: bool) -> None:
    path = path_of(new)
    shape = shape_of(new)
    old_shape = shape_of(old)
    if new.dtype != old.dtype:
        raise ValueError(f"{path} has type {new.dtype}, but {old.dtype} in `source`.")

    refusal = f"{path} has shape {shape}, but {old_shape} in `source`."
    if len(shape) != len(old_shape) or shape[1:] != old_shape[1:]:
        raise ValueError(f"{refusal} Only the number of rows can change.")
    info = ParameterInfo(path=path, shape=shape, **guess(path, shape)._asdict())
    if shape != old_shape and not is_named and not info.may_be_table:
        raise ValueError(f"{refusal} It is no table. If its rows are to move, name it in `rows`.")
    if info.is_embedding and not is_named and _stem(new) != _stem(old):
        raise ValueError(
            f"`source` has no table named like {path}. If it goes on from {path_of(old)}, name it "
            "in `rows`. There, -1 for every row makes it start afresh."
        )


def _old_rows(new: Any, old: Any, given: Any) -> Any:
    """Returns `Pair.rows`, after checking what the user has `given` for them."""
    path = path_of(new)
    shape = shape_of(new)
    if given is None and shape == shape_of(old):
        return None
    if not shape:
        raise ValueError(f"`rows` selects {path}, which is a scalar.")

    old_count = shape_of(old)[0]
    if given is None:
        same = np.arange(shape[0])
        return np.where(same < old_count, same, NEW_ROW)
    if given.dtype.kind not in "iu":
        raise TypeError(f"The `rows` of {path} must be integers; got {given.dtype}.")
    if given.shape != shape[:1]:
        raise ValueError(
            f"The `rows` of {path} must have an entry for each of its {shape[0]} rows; got shape "
            f"{given.shape}."
        )
    outside = np.flatnonzero((given >= old_count) | (given.astype(np.int64) < NEW_ROW))
    if outside.size:
        raise ValueError(
            f"The `rows` of {path} give row {outside[0]} the old row {given[outside[0]]}, which is "
            f"out of range: `source` has {old_count} rows, and -1 stands for a new one."
        )
    return given.astype(np.int64)
