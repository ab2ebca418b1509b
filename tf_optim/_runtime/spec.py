"""What a kernel is given and what it returns."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_optim._runtime.sparse import Gradient, Masked, Rows
from tf_optim._update.config import StaticConfig
from tf_optim._utils import devices
from tf_optim._utils.mode import Mode
from tf_optim._utils.segments import Segments
from tf_optim.rule import Tensor


class Form(enum.Enum):
    """The form in which a kernel gets its gradient."""

    NONE = enum.auto()
    DENSE = enum.auto()  # a tensor
    ROWS = enum.auto()  # `Rows`
    MASKED = enum.auto()  # `Masked`
    EMPTY = enum.auto()  # a sparse gradient that lists no row, for which no tensor is passed


class Walk(enum.Enum):
    """How a kernel goes through the weights."""

    AT_ONCE = enum.auto()
    IN_TILES = enum.auto()  # if the update is elementwise; see `tiles`
    IN_CHUNKS = enum.auto()  # of `chunk_rows` rows
    WHOLE_PACK = enum.auto()  # all variables of a pack
    PART_OF_PACK = enum.auto()  # some of them, while the others' state stays as it is


class KernelSpec(NamedTuple):
    """The static argument of a kernel."""

    config: StaticConfig
    mode: Mode
    gradient: Form = Form.NONE
    walk: Walk = Walk.AT_ONCE
    chunk_rows: int = 0
    lazy: bool = False  # the rows that the gradient does not list stay as they are
    shared: tuple[str, ...] = ()  # the algorithm's scalars that follow the coefficients
    span: tuple[int, int] | None = None  # the rows that these slots belong to; None: all
    sharded: bool = False  # return the new weights, for all replicas, instead of writing them
    monitored: bool = False

    def in_chunks_of(self, rows: int) -> KernelSpec:
        return self._replace(walk=Walk.IN_CHUNKS, chunk_rows=rows)

    @property
    def is_packed(self) -> bool:
        return self.walk in (Walk.WHOLE_PACK, Walk.PART_OF_PACK)

    @property
    def orders_writes(self) -> bool:
        """Whether the writes must be put in order, as XLA's CPU compiler needs to make them in
        place.
        """
        return self.mode.runs_as == "xla" and self.mode.cpu

    @property
    def may_use_chunks(self) -> bool:
        """Whether XLA can write a chunk of rows in place."""
        if not self.orders_writes or self.sharded:
            return False
        types = {self.config.dtype, *(slot.dtype for slot in self.config.slots)}
        return tf.bfloat16 not in types or devices.scatters_bfloat16()

    @property
    def masks_rows(self) -> bool:
        """Whether a pass over all rows must know which of them the gradient lists."""
        if self.config.unlisted_rows != "update":
            return True
        return self.lazy and not self.config.catch_up

    @property
    def by_rows(self) -> bool:
        """Whether a sparse gradient can stay sparse. Otherwise it is scattered into a dense one."""
        if self.gradient is not Form.ROWS or not self.config.rowwise:
            return False
        if self.lazy:
            return not self.config.lookahead
        # Moving the other rows is a second pass.
        return self.mode.cpu and not (self.sharded or self.monitored)

    @property
    def is_batched(self) -> bool:
        """Whether its rows are updated together with those of other tables; see `tables`."""
        return (
            self.by_rows
            and self.mode.dynamic
            and self.mode.runs_as != "python"
            and not self.sharded
        )

    @property
    def number_type(self) -> tf.DType:
        """The type of the coefficients."""
        return tf.float64 if self.mode.float64 or self.config.catch_up else tf.float32


class KernelInputs(NamedTuple):
    """The tensors of a kernel. A traced function takes them as a flat list."""

    coefficients: Tensor  # a row; in a pack, one for each block
    weights: Tensor  # a resource handle; in a pack, the values
    slots: dict[str, Tensor]  # handles, in the order of the config's slots
    gradient: Gradient | None
    segments: Segments | None = None  # of a pack
    tile: Tensor | None = None  # the size of the tiles

    def flatten(self) -> list[Tensor]:
        optional = [
            part
            for part in tf.nest.flatten([self.segments, self.tile, self.gradient])
            if part is not None
        ]
        return [self.coefficients, self.weights, *self.slots.values(), *optional]

    @classmethod
    def unflatten(cls, spec: KernelSpec, tensors: Sequence[Tensor]) -> KernelInputs:
        row, weights, *rest = tensors
        slots = {slot.name: rest.pop(0) for slot in spec.config.slots}
        segments = None
        if spec.is_packed:
            firsts = rest.pop(0)
            counts = rest.pop(0)
            widths = rest.pop(0) if spec.config.uneven_blocks else None
            segments = Segments(firsts, counts, widths)
        tile = rest.pop(0) if spec.walk is Walk.IN_TILES else None
        gradient: Gradient | None = None
        if spec.gradient is Form.ROWS:
            gradient = Rows(*rest)
        elif spec.gradient is Form.MASKED:
            gradient = Masked(*rest)
        elif spec.gradient is Form.DENSE:
            (gradient,) = rest
        return cls(row, weights, slots, gradient, segments, tile)


class KernelOutputs(NamedTuple):
    # The new weights of a pack or a shard; a shard's follow the ids of their rows, if these are not
    # all.
    weights: list[Tensor]
    # Sums over the variable, along the last axis: the terms of a global reduction, or, for the
    # monitor, the squared norms of the step and of the weights before it.
    sums: Tensor | None = None
