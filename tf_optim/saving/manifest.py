"""The schema of saved state in the current format: its manifest, its counters and its arrays'
types.

docs/architecture.md describes each field.
"""

from __future__ import annotations

import json
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeAlias, get_args

import pydantic_core
from pydantic import Field

from tf_optim._structure.identity import SavedIdentity, SavedLayout
from tf_optim._utils.rate_variable import ROUNDING
from tf_optim._utils.schema import LARGEST_COUNT, Count, Flag, Items, Name, Schema
from tf_optim._utils.versions import check_version

LARGEST_MANIFEST = 32 << 20  # bytes; a variable takes about 300
WHAT = "The manifest of the saved optimizer state"

PackedType: TypeAlias = Literal["int64", "float16", "bfloat16", "float32", "float64", "int8"]
PACKED_TYPES: tuple[str, ...] = get_args(PackedType)
INTEGER_TYPES = ("bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
ARRAY_TYPES = (*PACKED_TYPES, *INTEGER_TYPES)


class SavedVariable(SavedLayout):
    algorithm: Name
    head: Flag | None = None
    first_step: Count
    last_step: Count | None = None
    excluded: Flag
    slots: Items[Name]
    stash: Items[Name]
    checksum: Count | None = None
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
    added: Items[SavedAddedVariable]
    window: Items[SavedAddedVariable]


# A list of arrays may hold a count as a float, so these are not strict.
_Counter: TypeAlias = Annotated[int, Field(ge=0, le=LARGEST_COUNT)]


class Counters(Schema, extra="allow"):
    """The scalars that every optimizer has. Any others are its algorithms'."""

    iteration: _Counter
    # A schedule saves no rate.
    learning_rate: Annotated[float, Field(ge=-ROUNDING, allow_inf_nan=False)] = 0.0
    skipped_steps: _Counter = 0
    skipped_in_a_row: _Counter = 0


def parse(text: bytes) -> Any:
    """Returns the data of a manifest in any format, without checking it."""
    if len(text) > LARGEST_MANIFEST:
        raise ValueError(f"{WHAT} has {len(text):,} bytes; the limit is {LARGEST_MANIFEST:,}.")
    try:
        return pydantic_core.from_json(text)
    except ValueError as error:
        raise ValueError(f"{WHAT} is damaged: {error}.") from None


def version_of(manifest: Any) -> int:
    """Returns the format of a manifest, if this release can read it.

    A newer one may have any keys.
    """
    if not isinstance(manifest, Mapping):
        raise ValueError(f"{WHAT} is damaged: it is no dictionary; got {reprlib.repr(manifest)}.")
    return check_version(manifest.get("format_version"), "state")


def encode(manifest: Mapping[str, Any]) -> bytes:
    """Returns a manifest as compact JSON, since Keras must fit it into one shard of a file."""
    return json.dumps(manifest, separators=(",", ":")).encode()
