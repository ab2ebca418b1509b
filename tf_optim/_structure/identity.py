"""What is saved of a variable so that it can be recognized in a rebuilt model."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
import tensorflow as tf

from tf_optim._structure.variables import path_of, shape_of, storage
from tf_optim._utils.schema import Count, Flag, Name, SavedShape, Schema
from tf_optim.rule import Shape

SAMPLE = 32  # weights in a fingerprint


def fingerprint(value: tf.Variable) -> int | None:
    """A cheap checksum of the weights, or None if they tell nothing."""
    try:
        with tf.init_scope():
            sample = tf.reshape(value, [-1])[:SAMPLE].numpy()
    except (tf.errors.FailedPreconditionError, tf.errors.NotFoundError):  # created by the trace under way
        return None
    untrained = (sample == 0).all() or (sample == 1).all()  # as any new bias or scale is
    return None if untrained else zlib.crc32(sample.tobytes())


def checksum(value: tf.Variable) -> int:
    """Returns a hash of all the weights, short enough for JSON. It reads them once and makes no copy."""
    with tf.init_scope():
        digest = tf.fingerprint(tf.reshape(value, [1, -1])).numpy().tobytes()
    return int.from_bytes(digest[:6], "little")


class Identity(NamedTuple):
    path: str
    shape: Shape
    dtype: str
    trainable: bool = True
    fingerprint: int | None = None  # of the weights: it settles doubts where they have been loaded already

    def __str__(self) -> str:
        return f"{self.path} ({self.dtype}, shape {self.shape})"

    def to_json(self) -> dict[str, Any]:
        return {**self._asdict(), "shape": list(self.shape)}


class SavedIdentity(Schema):
    """What `Identity.to_json` gives."""

    path: Name
    shape: SavedShape
    dtype: Name
    trainable: Flag
    fingerprint: Count | None

    @property
    def identity(self) -> Identity:
        return Identity(self.path, tuple(self.shape), self.dtype, self.trainable, self.fingerprint)


class SavedLayout(SavedIdentity):
    """With the variable's kind and axes, which format 1 lacks."""

    kind: Literal["kernel", "head", "embedding", "position", "bias", "norm"] | None = None
    axes: Annotated[str, pydantic.Field(strict=True, pattern="^[sio]*$")] | None = None

    @pydantic.model_validator(mode="after")
    def _fits_the_shape(self) -> SavedLayout:
        if (self.kind is None) != (self.axes is None) or (self.axes is not None and len(self.axes) != len(self.shape)):
            raise ValueError("`kind` and `axes` go together, and `axes` has a letter for each axis")
        return self


def identify(variables: Sequence[Any], fingerprints: bool = False) -> list[Identity]:
    values = [storage(variable) for variable in variables]
    prints = [fingerprint(value) if fingerprints else None for value in values]
    return [
        Identity(path_of(variable), shape_of(value), value.dtype.name, bool(variable.trainable), mark)
        for variable, value, mark in zip(variables, values, prints, strict=True)
    ]
