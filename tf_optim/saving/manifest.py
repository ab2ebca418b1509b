"""The one description of saved state: its manifest, its counters, and the types of its arrays. See docs/saving.md."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeAlias, get_args

import pydantic_core
from pydantic import Field

from tf_optim._structure.identity import SavedIdentity, SavedLayout
from tf_optim._utils.rate_variable import ROUNDING
from tf_optim._utils.schema import LARGEST_COUNT, Count, Flag, Items, Name, SavedShape, Schema, validated
from tf_optim._utils.versions import check_version

LARGEST_MANIFEST = 32 << 20  # bytes; a variable takes about 350
WHAT = "The manifest of the saved optimizer state"

PackedType: TypeAlias = Literal["int64", "float16", "bfloat16", "float32", "float64", "int8"]
PACKED_TYPES: tuple[str, ...] = get_args(PackedType)
INTEGER_TYPES = ("bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
ARRAY_TYPES = (*PACKED_TYPES, *INTEGER_TYPES)


class SavedVariable(SavedLayout):
    algorithm: Name | None = None  # from format 2, as is `last_step`
    first_step: Count
    last_step: Count | None = None
    excluded: Flag
    slots: Items[Name]
    stash: Items[Name]
    checksum: Count | None = None  # from format 3, as is `stash_checksum`
    stash_checksum: Count | None = None


class SavedAddedVariable(SavedIdentity):
    from_reference: Flag


class Manifest(Schema):
    format_version: Count
    optimizer: Name
    accumulation: Annotated[Count, Field(ge=1)]
    groups: Items[Annotated[str, Field(strict=True)]]
    scalars: Items[Name]
    variables: Items[SavedVariable]
    added: Items[SavedAddedVariable] = []
    window: Items[SavedAddedVariable] = []
    layout: Items[tuple[Name, PackedType, SavedShape]] = []  # where the arrays are packed


# A list of arrays may hold a count as a float, so these are not strict.
_Counter: TypeAlias = Annotated[int, Field(ge=0, le=LARGEST_COUNT)]


class Counters(Schema, extra="allow"):
    """The other scalars are the algorithms'."""

    iteration: _Counter
    learning_rate: Annotated[float, Field(ge=-ROUNDING, allow_inf_nan=False)] = 0.0  # absent for a schedule
    skipped_steps: _Counter = 0
    skipped_in_a_row: _Counter = 0


def parse(given: bytes | Mapping[str, Any]) -> Manifest:
    """From JSON, or from the data that it stands for."""
    data: Any = given
    if isinstance(given, bytes):
        if len(given) > LARGEST_MANIFEST:
            raise ValueError(f"{WHAT} has {len(given):,} bytes; the limit is {LARGEST_MANIFEST:,}.")
        try:
            data = pydantic_core.from_json(given)
        except ValueError as error:
            raise ValueError(f"{WHAT} is damaged: {error}.") from None
    if isinstance(data, Mapping):  # a newer format may have any other keys
        check_version(data.get("format_version"), "state")
    return validated(Manifest, data, WHAT)
