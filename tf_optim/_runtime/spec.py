"""What a kernel is given and what it returns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

import tensorflow as tf

from tf_optim._runtime.sparse import Gradient, Masked, Rows
from tf_optim._update.config import StaticConfig
from tf_optim._utils import devices
from tf_optim._utils.mode import Mode
from tf_optim._utils.segments import Segments
from tf_optim.rule import Tensor


class KernelSpec(NamedTuple):
    """The static argument of a kernel."""

    config: StaticConfig
    mode: Mode
    # How it is stored: as a tensor, `Rows` or `Masked`. "empty" is a sparse one that lists no row.
    gradient: Literal["dense", "rows", "masked", "empty", None] = None
    lazy: bool = False  # the rows that it does not list stay as they are
    shared: tuple[str, ...] = ()  # the algorithm's scalars that follow the coefficients
    span: tuple[int, int] | None = None  # the rows that these slots belong to; None: all
    sharded: bool = False  # return the new weights, for all replicas, instead of writing them
    monitored: bool = False
    packed: Literal["all", "some", None] = None  # which variables of a pack it runs on
    tiled: bool = False  # walk the variable in tiles, if its update is elementwise
    chunk_rows: int | None = None  # how many to update at a time

    @property
    def orders_writes(self) -> bool:
        """XLA's CPU compiler needs that to write in place; see `dataflow`."""
        return self.mode.runs_as == "xla" and self.mode.cpu

    @property
    def may_use_chunks(self) -> bool:
        """Not where each chunk's write would convert the whole variable."""
        types = {self.config.dtype, *(slot.dtype for slot in self.config.slots)}
        return self.orders_writes and not self.sharded and (tf.bfloat16 not in types or devices.scatters_bfloat16())

    @property
    def masks_rows(self) -> bool:
        """Whether a pass over all rows must know which of them the gradient lists."""
        if self.config.unlisted_rows != "update":
            return True
        return self.lazy and not self.config.catch_up

    @property
    def by_rows(self) -> bool:
        """Whether a sparse gradient can stay sparse. Otherwise it is scattered into a dense one."""
        if self.gradient != "rows" or not self.config.rowwise:
            return False
        if self.lazy:
            return not self.config.lookahead
        return self.mode.cpu and not (self.sharded or self.monitored)  # moving the other rows is a second pass

    @property
    def is_batched(self) -> bool:
        """Whether its rows are updated together with those of other tables; see `tables`."""
        return self.by_rows and self.mode.dynamic and self.mode.runs_as != "python" and not self.sharded

    @property
    def number_type(self) -> tf.DType:
        """Of the coefficients."""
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
        optional = [part for part in tf.nest.flatten([self.segments, self.tile, self.gradient]) if part is not None]
        return [self.coefficients, self.weights, *self.slots.values(), *optional]

    @classmethod
    def unflatten(cls, spec: KernelSpec, tensors: Sequence[Tensor]) -> KernelInputs:
        row, weights, *rest = tensors
        slots = {slot.name: rest.pop(0) for slot in spec.config.slots}
        segments = None
        if spec.packed:
            firsts = rest.pop(0)
            counts = rest.pop(0)
            widths = rest.pop(0) if spec.config.uneven_blocks else None
            segments = Segments(firsts, counts, widths)
        tile = rest.pop(0) if spec.tiled else None
        gradient: Gradient | None = None
        if spec.gradient == "rows":
            gradient = Rows(*rest)
        elif spec.gradient == "masked":
            gradient = Masked(*rest)
        elif spec.gradient == "dense":
            (gradient,) = rest
        return cls(row, weights, slots, gradient, segments, tile)


class KernelOutputs(NamedTuple):
    # The new weights of a pack or a shard; a shard's follow the ids of their rows, if these are not all.
    weights: list[Tensor]
    # Sums over the variable, along the last axis: the terms of a global reduction, or, for the
    # monitor, the squared norms of the step and of the weights before it.
    sums: Tensor | None = None
