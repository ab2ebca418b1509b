"""Picks the fastest form of a kernel, counting the time that it takes to compile.

No form changes the maths.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_optim._runtime import budget, kernels, tiles
from tf_optim._runtime.launch import Body
from tf_optim._runtime.spec import Form, KernelSpec, Walk
from tf_optim._update.config import IN_CHUNKS_FROM, StaticConfig
from tf_optim._utils.mode import Mode

CHUNK_WEIGHTS = 1 << 15  # of a tensor with quantized state
# On a GPU a chunk costs launches, so the step's largest tensor has only so many. Their temporaries
# then take less memory than that tensor.
GPU_CHUNKS = 4
# How much of a table catches up at a time when all rows must. A step that XLA compiles whole
# allocates that pass's temporary memory whether it runs or not, and on a CPU a large allocation
# doubles the step's time.
CATCH_UP_ROWS = 1000
CATCH_UP_WEIGHTS = 1 << 18  # without XLA; the temporaries stay in the cache
# A table with fewer weights catches up eagerly between steps. TensorFlow would take a tenth of a
# second to optimize even a shared trace for its shape.
CATCH_UP_TRACED_FROM = 1 << 21

# Up to so many lazy tables of one width, joining their rows costs more than it saves.
FEW_TABLES = 8

# These run too seldom to repay a program.
_RARE = (kernels.evaluate, kernels.resume, kernels.refresh)


def for_pack(body: Body, spec: KernelSpec, blocks: int, packed_weights: int) -> KernelSpec:
    """Returns the spec for a pack of so many blocks, in a step with so many weights in
    all packs.
    """
    if body in _RARE and spec.mode.dynamic:
        return spec._replace(mode=spec.mode.uncompiled)
    if spec.config.quantized:  # too slow as plain operations, however small the step
        return spec._replace(mode=budget.within_budget(spec.mode, (body, spec), blocks))
    return spec._replace(mode=budget.for_pack(spec.mode, packed_weights, (body, spec), blocks))


def is_faster_one_by_one(spec: KernelSpec, tables: int) -> bool:
    """Returns whether tables that could share an update of rows should each use plain operations.

    Catching up and int8 state take hundreds of those, so they always share one.
    """
    is_short = spec.lazy and not spec.config.catch_up and not spec.config.quantized
    return is_short and tables <= FEW_TABLES


class Workload(NamedTuple):
    """What the choice for one variable must know about the others in its step."""

    largest_tiled: int = 0  # see `tiles.largest_tiled`
    large_shapes: int = 1  # how many different ones there are
    largest: int = 0  # weights

    @classmethod
    def of(cls, specs: Sequence[KernelSpec], packed_weights: int) -> Workload:
        """Sums up a step, given the specs of the variables with their own slots."""
        passes = [spec.config.size for spec in specs if spec.gradient in (Form.DENSE, Form.EMPTY)]
        shapes = {spec.config.shape for spec in specs if spec.config.size >= budget.SMALL}
        largest = max((spec.config.size for spec in specs), default=0)
        return cls(tiles.largest_tiled(packed_weights + sum(passes)), len(shapes), largest)


def for_variable(body: Body, spec: KernelSpec, workload: Workload) -> KernelSpec:
    """Returns the spec for a variable with its own slots."""
    if body is kernels.catch_up_all_rows:
        return _for_catching_up(spec, workload)
    spec = spec._replace(mode=_mode(body, spec, workload))
    if body is kernels.update:
        return _with_loops(spec, workload)
    return spec


def _for_catching_up(spec: KernelSpec, workload: Workload) -> KernelSpec:
    """Lets the pass over all rows take a chunk at a time, and on a CPU share one uncompiled trace
    with other tables.
    """
    config = spec.config
    if spec.mode.dynamic and tf.executing_eagerly() and config.size < CATCH_UP_TRACED_FROM:
        return spec._replace(mode=spec.mode.inline)
    if spec.mode.dynamic and not spec.sharded:
        chunk_rows = _rows_with(CATCH_UP_WEIGHTS, config)
        return spec._replace(config=config.for_any_table, mode=spec.mode.uncompiled).in_chunks_of(
            chunk_rows
        )
    spec = spec._replace(mode=_mode(kernels.catch_up_all_rows, spec, workload))
    if spec.may_use_chunks and config.shape[0] > CATCH_UP_ROWS:
        return spec.in_chunks_of(CATCH_UP_ROWS)
    return spec


def _mode(body: Body, spec: KernelSpec, workload: Workload) -> Mode:
    """Returns how a kernel runs on a variable with its own slots."""
    mode = spec.mode
    config = spec.config
    if spec.gradient is Form.ROWS:
        # On a CPU, the number of rows differs from step to step. Elsewhere, only XLA writes rows in
        # place.
        return mode.inline if mode.dynamic else mode
    if mode.dynamic and body in _RARE:
        return mode.uncompiled
    if config.quantized:  # its hundreds of operations are too slow one by one, at any size
        return budget.within_budget(mode, (body, config.family), spec, workload.large_shapes)
    return budget.for_tensor(mode, config.size, (body, config.family), spec, workload.large_shapes)


def _with_loops(spec: KernelSpec, workload: Workload) -> KernelSpec:
    """Lets an update share its trace with other shapes, and walk a large tensor in tiles
    or chunks.
    """
    config = spec.config
    if spec.mode.runs_as == "python" or spec.sharded:
        return spec
    # The monitor needs all the old weights beside the new ones.
    loops = spec.orders_writes and not spec.monitored
    treats_rows_alike = spec.gradient is Form.DENSE or (
        spec.gradient is Form.EMPTY and not spec.masks_rows
    )
    if config.for_any_shape and treats_rows_alike:
        spec = spec._replace(config=config.for_any_shape)
        may_tile = config.size <= workload.largest_tiled
        if loops and may_tile and tiles.tile_size(config.size) is not None:
            spec = spec._replace(walk=Walk.IN_TILES)
        return spec

    moves_all_rows = config.rowwise
    if spec.gradient is Form.ROWS:
        moves_all_rows = spec.by_rows and not spec.lazy
    large = config.quantized and config.size >= IN_CHUNKS_FROM
    if not (large and moves_all_rows) or spec.monitored:
        return spec
    if spec.mode.xla_on_gpu:
        chunks = math.ceil(config.size / max(workload.largest / GPU_CHUNKS, IN_CHUNKS_FROM))
        return spec.in_chunks_of(math.ceil(config.shape[0] / chunks)) if chunks > 1 else spec
    if spec.may_use_chunks:  # it comes last, because it may compile a probe
        return spec.in_chunks_of(_rows_with(CHUNK_WEIGHTS, config))
    return spec


def _rows_with(weights: int, config: StaticConfig) -> int:
    """Returns how many of the variable's rows hold about so many weights, and at least one."""
    return max(1, weights * config.shape[0] // config.size)
