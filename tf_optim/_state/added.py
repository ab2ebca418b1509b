"""The variables that a subclass creates with Keras's `add_variable` and `add_variable_from_reference`."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from tf_optim._structure.identity import Identity, identify
from tf_optim._structure.matching import match
from tf_optim._structure.variables import key
from tf_optim._utils.scopes import detached


class AddedVariable(NamedTuple):
    variable: keras.Variable
    name: str  # as the subclass gave it; empty for none
    initializer: Any
    reference: Any  # the model's variable that it belongs to, or None

    @property
    def signature(self) -> tuple[Any, ...]:
        owner = None if self.reference is None else key(self.reference)
        return self.name, owner, tuple(self.variable.shape), self.variable.dtype


class AddedRecord(NamedTuple):
    """An added variable as it is saved. One from a reference is known by that variable's identity."""

    identity: Identity
    from_reference: bool
    value: Any

    def to_json(self) -> dict[str, Any]:
        return {**self.identity.to_json(), "from_reference": self.from_reference}


class AddedVariables:
    def __init__(self) -> None:
        self.live: list[AddedVariable] = []
        self.deferred: tuple[AddedRecord, ...] = ()  # restored, and not yet created
        self.restored = 0  # how many of `live` have had their turn at the restored values
        self.built_for: set[int] = set()  # the keys of the variables that the last `build` was given
        self.reusable: list[AddedVariable] | None = None  # during a `build`: those that earlier ones have created

    def records(self, fingerprints: bool) -> list[AddedRecord]:
        return [*_records(self.live, fingerprints), *self.deferred]

    def match(self, saved: Sequence[AddedRecord], start: int = 0) -> dict[int, int]:
        """For each index of `live`, from `start` on, that has one: its index in `saved`. Changes nothing."""
        current, pairs = _records(self.live, fingerprints=True) if saved else [], {}
        for from_reference, matcher in ((True, match), (False, _by_name_or_position)):
            now = [i for i, each in enumerate(current) if each.from_reference == from_reference and i >= start]
            then = [j for j, each in enumerate(saved) if each.from_reference == from_reference]
            found = matcher([saved[j].identity for j in then], [current[i].identity for i in now])
            pairs.update({now[i]: then[j] for i, j in found.items()})
        for i, j in pairs.items():
            if tuple(saved[j].value.shape) != current[i].identity.shape:
                raise ValueError(f"The variable {current[i].identity} does not match the saved {saved[j].identity}.")
        return pairs

    def restore(self, saved: Sequence[AddedRecord], pairs: dict[int, int], start: int = 0) -> None:
        """Variables without a saved value start afresh, and saved values without a variable wait for one."""

        def write() -> None:
            for i, each in list(enumerate(self.live))[start:]:
                variable = each.variable
                if i in pairs:
                    variable.value.assign(np.asarray(saved[pairs[i]].value).astype(variable.value.dtype.as_numpy_dtype))
                elif not start:
                    variable.assign(each.initializer(variable.shape, dtype=variable.dtype))
            taken = set(pairs.values())
            left = [x._replace(value=np.array(x.value)) for j, x in enumerate(saved) if j not in taken]
            vars(self).update(deferred=tuple(left), restored=len(self.live))

        detached(write)

    def claim_deferred(self) -> None:
        """Gives the restored values to the variables that were created since."""
        if self.deferred and self.restored < len(self.live):
            self.restore(self.deferred, self.match(self.deferred, self.restored), self.restored)

    def warn_if_unclaimed(self) -> None:
        if left := [each.identity.path for each in self.deferred if not each.from_reference]:
            warnings.warn(f"The saved state has the variables {left}, which `build` has not added.", stacklevel=3)


def _records(added: Sequence[AddedVariable], fingerprints: bool) -> list[AddedRecord]:
    references = iter(identify([each.reference for each in added if each.reference is not None], fingerprints))
    records = []
    for each in added:
        identity = Identity(each.name, tuple(each.variable.shape), each.variable.dtype)
        if each.reference is not None:
            identity = next(references)
            identity = identity._replace(path=f"{identity.path}.{each.name}")
        records.append(AddedRecord(identity, each.reference is not None, each.variable.value))
    return records


def _by_name_or_position(saved: Sequence[Identity], current: Sequence[Identity]) -> dict[int, int]:
    """Keras goes by position. Names do better where they all tell, which those made from layers' names may not."""
    places, names = {each.path: j for j, each in enumerate(saved)}, {each.path for each in current}
    if len(places) == len(saved) and len(names) == len(current) and (names <= places.keys() or places.keys() <= names):
        return {i: places[each.path] for i, each in enumerate(current) if each.path in places}
    return {i: i for i in range(min(len(saved), len(current)))}
