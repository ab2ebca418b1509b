"""The variables that a subclass creates with Keras's `add_variable` and
`add_variable_from_reference`.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from tf_optim._structure.claims import Claim, claim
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
    """An added variable as it is saved.

    One from a reference is known by that variable's identity.
    """

    identity: Identity
    from_reference: bool
    value: Any


class AddedVariables:
    def __init__(self) -> None:
        self.live: list[AddedVariable] = []
        self.deferred: tuple[AddedRecord, ...] = ()  # restored, and not yet created
        self.restored = 0  # how many of `live` have had their turn at the restored values
        # The keys of the variables that the last `build` was given.
        self.built_for: set[int] = set()
        # During a `build`: those that earlier ones have created.
        self.reusable: list[AddedVariable] | None = None

    def records(self, fingerprints: bool) -> list[AddedRecord]:
        return [*_records(self.live, fingerprints), *self.deferred]

    def claim(self, saved: Sequence[AddedRecord], start: int = 0) -> Claim[AddedRecord]:
        """Finds the saved values of the `live` variables from the index `start` on.

        It changes nothing.
        """
        result: Claim[AddedRecord] = Claim({}, [])
        if not saved:
            return result

        current = _records(self.live, fingerprints=True)
        for from_reference, matcher in ((True, match), (False, _by_name_or_position)):
            indices = [
                i for i in range(start, len(current)) if current[i].from_reference == from_reference
            ]
            waiting = [record for record in saved if record.from_reference == from_reference]
            found = claim(waiting, [current[i].identity for i in indices], matcher=matcher)
            result.matched.update(
                {indices[place]: record for place, record in found.matched.items()}
            )
            result.left += found.left

        for index, record in result.matched.items():
            identity = current[index].identity
            if tuple(record.value.shape) != identity.shape:
                raise ValueError(
                    f"The variable {identity} does not match the saved {record.identity}."
                )
        return result

    def restore(self, saved: Claim[AddedRecord], start: int = 0) -> None:
        """Writes the claimed values.

        Variables without one start afresh, and the other values go on waiting.
        """

        def write() -> None:
            for index, added in enumerate(self.live[start:], start):
                variable = added.variable
                if index in saved.matched:
                    value = np.asarray(saved.matched[index].value)
                    variable.value.assign(value.astype(variable.value.dtype.as_numpy_dtype))
                elif not start:
                    variable.assign(added.initializer(variable.shape, dtype=variable.dtype))
            # The file that holds the values may be closed by the time that they are claimed.
            self.deferred = tuple(
                record._replace(value=np.array(record.value)) for record in saved.left
            )
            self.restored = len(self.live)

        detached(write)

    def reset(self) -> None:
        """Gives all variables their initial values, and forgets any saved ones."""
        self.restore(Claim({}, []))

    def claim_deferred(self) -> None:
        """Gives the restored values to the variables that were created since."""
        if self.deferred and self.restored < len(self.live):
            self.restore(self.claim(self.deferred, self.restored), self.restored)

    def warn_if_unclaimed(self) -> None:
        if left := [record.identity.path for record in self.deferred if not record.from_reference]:
            warnings.warn(
                f"The saved state has the variables {left}, which `build` has not added.",
                stacklevel=3,
            )


def _records(variables: Sequence[AddedVariable], fingerprints: bool) -> list[AddedRecord]:
    references = iter(
        identify(
            [added.reference for added in variables if added.reference is not None], fingerprints
        )
    )
    records = []
    for added in variables:
        identity = Identity(added.name, tuple(added.variable.shape), added.variable.dtype)
        if added.reference is not None:
            identity = next(references)
            identity = identity._replace(path=f"{identity.path}.{added.name}")
        records.append(AddedRecord(identity, added.reference is not None, added.variable.value))
    return records


def _by_name_or_position(saved: Sequence[Identity], current: Sequence[Identity]) -> dict[int, int]:
    """Pairs variables by name if the names all tell, and else by position, as Keras does.

    Names that were made from layers' automatic names may differ from one run to the next.
    """
    places = {identity.path: place for place, identity in enumerate(saved)}
    names = {identity.path for identity in current}
    are_unique = len(places) == len(saved) and len(names) == len(current)
    if are_unique and (names <= places.keys() or places.keys() <= names):
        return {
            i: places[identity.path]
            for i, identity in enumerate(current)
            if identity.path in places
        }
    return {i: i for i in range(min(len(saved), len(current)))}
