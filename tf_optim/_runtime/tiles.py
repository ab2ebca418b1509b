"""Runs an elementwise update tile by tile, so that a CPU moves each tensor through memory once.

XLA's CPU compiler makes one pass for each result. Here the passes take turns in a loop over tiles that fit in the
cache, each one tile behind the last. The first does the rule's slow arithmetic while memory is being fetched, and the
others find their operands in the cache.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import tensorflow as tf

from tf_optim._runtime.dataflow import ancestors, readers
from tf_optim._utils import devices
from tf_optim._utils.scopes import in_xla
from tf_optim.rule import State, Tensor

TILE = 2048  # weights; four times as many take 4% longer
TILED_FROM = 1 << 17  # smaller tensors stay in the cache between the passes anyway

# An update with any other operation on its large tensors, such as a branch, is not tiled.
ELEMENTWISE = frozenset(
    {"Add", "AddV2", "Sub", "Mul", "RealDiv", "DivNoNan", "Neg", "Reciprocal", "Square", "SquaredDifference", "Pow"}
    | {"Sqrt", "Rsqrt", "Exp", "Expm1", "Log", "Log1p", "Tanh", "Sigmoid", "Atan2", "Abs", "Sign", "Maximum", "Minimum"}
    | {"Less", "LessEqual", "Greater", "GreaterEqual", "Equal", "NotEqual", "LogicalAnd", "LogicalOr", "LogicalNot"}
    | {"SelectV2", "IsFinite", "IsNan", "Identity", "ZerosLike", "Cast", "Bitcast", "BitwiseAnd"}
)


def largest_tiled(weights: int) -> int:
    """The size up to which a step over that many weights should tile its tensors.

    A loop over tiles has one thread, where XLA splits a whole pass between all. So tiles need as many tensors to run
    side by side, and none may be more than one thread's share of the step.
    """
    operations, threads = devices.cpu_threads()
    if tf.executing_eagerly() or in_xla():  # there the loops run one after the other
        operations = 1
    return weights // threads if operations >= threads else 0


@functools.cache
def tile_size(weights: int) -> int | None:
    """The divisor of `weights` that is nearest to `TILE`. None if that is far off, or the tensor is small."""
    if weights < TILED_FROM:
        return None
    divisors = [size for size in range(TILE // 16, TILE * 16) if weights % size == 0]
    return min(divisors, key=lambda size: max(size / TILE, TILE / size), default=None)


def _pass_order(old: State, new: State) -> list[str] | None:
    """An order in which no result needs an old value that an earlier one has replaced; `new`'s own where possible."""
    order = list[str]()
    while rest := [name for name in new if name not in order]:
        free = [name for name in rest if not set(readers(name, old, new, [*order, name])) & set(rest)]
        if not free:
            return None
        order.append(free[0])
    return order


def _can_replay(x: Tensor, operands: Sequence[Tensor]) -> bool:
    scalars = [each for each in ancestors(x, operands).values() if each.shape.rank == 0]
    given = {each.name for each in (*operands, *scalars)}
    return all(
        name in given or each.op.type in ELEMENTWISE for name, each in ancestors(x, [*operands, *scalars]).items()
    )


def _replay(x: Tensor, known: dict[str, Tensor]) -> Tensor:
    """`x` again, computed from the `known` values in place of the tensors with their names."""
    if x.op.type == "ZerosLike":  # it has the whole tensor's shape, and a scalar broadcasts against a tile
        return tf.zeros((), x.dtype)
    if x.shape.rank != 0 and x.name not in known:
        inputs = [_replay(each, known) for each in x.op.inputs]
        op = tf.compat.v1.get_default_graph().create_op(x.op.type, inputs, attrs=dict(x.op.node_def.attr))
        known[x.name] = op.outputs[0]
    return known.get(x.name, x)


def _take(tiles: Tensor, index: Tensor) -> Tensor:
    return tf.slice(tiles, [index, 0], [1, tf.shape(tiles)[1]])


def _put(tiles: Tensor, index: Tensor, tile: Tensor) -> Tensor:
    """Of TensorFlow's operations, only those of lists become a plain dynamic-update-slice."""
    shape = tf.shape(tiles)[1:]
    items = tf.raw_ops.TensorListFromTensor(tensor=tiles, element_shape=shape)
    items = tf.raw_ops.TensorListSetItem(input_handle=items, index=index, item=tf.reshape(tile, shape))
    tiles = tf.raw_ops.TensorListStack(input_handle=items, element_shape=shape, element_dtype=tiles.dtype)
    tiles.set_shape((None, None))
    return tiles


def tiled(old: State, new: State, gradient: Tensor | None, size: Tensor) -> Mapping[str, Tensor] | None:
    """The values of `new`, from a loop over tiles. None if they are not elementwise, or need each other's old value.

    Args:
        old: the stored weights and slots of their shape.
        new: the traced results that replace some of them, the weights first.
        gradient: as the kernel gets it.
        size: of a tile. XLA compiles a program for each value, but one trace serves all.
    """
    order, operands = _pass_order(old, new), [*old.values(), *([] if gradient is None else [gradient])]
    if not order or not all(_can_replay(x, operands) for x in new.values()):
        return None
    given, count = {x.name: tf.reshape(x, (-1, size)) for x in operands}, tf.size(operands[0]) // size

    def turn(index: Tensor, buffers: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        buffers, begun = dict(buffers), set[str]()

        def run_pass(name: str) -> None:
            """The passes work on different tiles, so their order within a turn is free. In this one, whatever reads a
            buffer either takes its result or leads up to it. XLA would otherwise copy the buffer for every tile."""
            begun.add(name)
            lag = order.index(name)
            place = index - lag  # there, the buffers of the earlier passes hold their new values
            sources = {(new if i < lag else old)[each].name: each for i, each in enumerate(order)}
            read = ancestors(new[name], [*operands, *(new[each] for each in order[:lag])])
            for other in (sources[x] for x in read if x in sources):
                if other not in begun:
                    run_pass(other)
            tiles = {**given, **{x: buffers[each] for x, each in sources.items()}}
            known = {x: _take(tiles[x], place) for x in (old[name].name, *read) if x in tiles}
            # XLA moves a place that is out of range to the nearest tile, which must then stay as it is.
            tile = tf.where((place >= 0) & (place < count), _replay(new[name], known), known[old[name].name])
            buffers[name] = _put(buffers[name], place, tile)

        for name in order:
            if name not in begun:
                run_pass(name)
        return index + 1, buffers

    start = {name: given[old[name].name] for name in order}
    buffers = tf.while_loop(lambda index, _: index < count + len(order) - 1, turn, (0, start))[1]
    return {name: tf.reshape(x, tf.shape(old[name])) for name, x in buffers.items()}
