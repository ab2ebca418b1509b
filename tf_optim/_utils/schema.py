"""What the descriptions of saved manifests and configs share. pydantic checks data against them."""

from __future__ import annotations

import reprlib
from typing import Annotated, Any, TypeAlias, TypeVar

import pydantic
from pydantic import FailFast, Field

T = TypeVar("T")
Model = TypeVar("Model", bound=pydantic.BaseModel)

LARGEST_COUNT = 2**53  # steps are computed with in float64
LONGEST_NAME = 2048
HIGHEST_RANK = 32

Items: TypeAlias = Annotated[list[T], FailFast()]
Count: TypeAlias = Annotated[int, Field(strict=True, ge=0, le=LARGEST_COUNT)]
Name: TypeAlias = Annotated[str, Field(strict=True, max_length=LONGEST_NAME)]
Flag: TypeAlias = Annotated[bool, Field(strict=True)]
SavedShape: TypeAlias = Annotated[list[Count], Field(max_length=HIGHEST_RANK), FailFast()]


class Schema(pydantic.BaseModel, extra="forbid", defer_build=True):
    pass


def validated(schema: type[Model], data: Any, what: str) -> Model:
    """Raises a ValueError that names the first place in `what` that is wrong."""
    try:
        return schema.model_validate(data)
    except pydantic.ValidationError as error:
        first = error.errors(include_url=False)[0]
        place = ".".join(map(str, first["loc"]))[:200]
        got = "" if first["type"] == "missing" else f"; got {reprlib.repr(first['input'])}"
        raise ValueError(
            f"{what} is damaged{place and f' at `{place}`'}: {first['msg']}{got}."
        ) from None
