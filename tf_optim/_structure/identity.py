"""What is saved of a variable so that it can be recognized in a rebuilt model."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
import tensorflow as tf

from tf_optim._structure.names import Layout
from tf_optim._structure.variables import is_trainable, path_of, shape_of, storage
from tf_optim._utils.schema import HIGHEST_RANK, Count, Flag, Name, SavedShape, Schema
from tf_optim.rule import Shape

SAMPLE = 32  # weights in a fingerprint


def fingerprint(value: tf.Variable) -> int | None:
    """Returns a cheap checksum of the weights, or None if they tell nothing."""
    try:
        with tf.init_scope():
            sample = tf.reshape(value, [-1])[:SAMPLE].numpy()
    except (
        tf.errors.FailedPreconditionError,
        tf.errors.NotFoundError,
    ):
        # The trace under way has created the variable.
        return None
    untrained = (sample == 0).all() or (sample == 1).all()  # as any new bias or scale is
    return None if untrained else zlib.crc32(sample.tobytes())


def checksum(value: tf.Variable) -> int:
    """Returns a hash of all the weights, short enough for JSON. It reads them once and makes no
    copy.
    """
    with tf.init_scope():
        digest = tf.fingerprint(tf.reshape(value, [1, -1])).numpy().tobytes()
    return int.from_bytes(digest[:6], "little")


class Identity(NamedTuple):
    path: str
    shape: Shape
    dtype: str
    trainable: bool = True
    # A checksum of the weights. It settles doubts where they have been loaded already.
    fingerprint: int | None = None

    def __str__(self) -> str:
        return f"{self.path} ({self.dtype}, shape {self.shape})"


class SavedIdentity(Schema):
    """An `Identity` in a manifest or a config."""

    path: Name
    shape: SavedShape
    dtype: Name
    trainable: Flag
    fingerprint: Count | None

    @property
    def identity(self) -> Identity:
        return Identity(self.path, tuple(self.shape), self.dtype, self.trainable, self.fingerprint)


class SavedLayout(SavedIdentity):
    """An `Identity` and a `Layout` in a manifest or a config."""

    kind: Literal["kernel", "head", "embedding", "position", "bias", "norm"]
    axes: Annotated[str, pydantic.Field(strict=True, pattern="^[sio]*$")]
    units: Annotated[list[Count], pydantic.Field(max_length=HIGHEST_RANK)] | None = None

    @pydantic.model_validator(mode="after")
    def _fits_the_shape(self) -> SavedLayout:
        rank = len(self.shape)
        if len(self.axes) != rank:
            raise ValueError("`axes` must have a letter for each axis")
        if self.units and self.units != sorted(set(self.units) & set(range(rank))):
            raise ValueError("`units` must list some of the axes, in order")
        return self

    @property
    def layout(self) -> Layout:
        units = None if self.units is None else tuple(self.units)
        return Layout(self.kind, self.axes, units)


def identify(variables: Sequence[Any], fingerprints: bool = False) -> list[Identity]:
    """Returns each variable's identity. Only with `fingerprints` does it read any weights."""
    identities = []
    for variable in variables:
        value = storage(variable)
        identity = Identity(
            path=path_of(variable),
            shape=shape_of(value),
            dtype=value.dtype.name,
            trainable=is_trainable(variable),
            fingerprint=fingerprint(value) if fingerprints else None,
        )
        identities.append(identity)
    return identities
