"""Runs an elementwise update tile by tile, so that a CPU moves each tensor through memory once.

XLA's CPU compiler makes one pass for each result. Here the passes take turns in a loop over tiles
that fit in the cache, each one tile behind the last. The first does the rule's slow arithmetic
while memory is being fetched, and the others find their operands in the cache.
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
    {
        "Add",
        "AddV2",
        "Sub",
        "Mul",
        "RealDiv",
        "DivNoNan",
        "Neg",
        "Reciprocal",
        "Square",
        "SquaredDifference",
        "Pow",
    }
    | {
        "Sqrt",
        "Rsqrt",
        "Exp",
        "Expm1",
        "Log",
        "Log1p",
        "Tanh",
        "Sigmoid",
        "Atan2",
        "Abs",
        "Sign",
        "Maximum",
        "Minimum",
    }
    | {
        "Less",
        "LessEqual",
        "Greater",
        "GreaterEqual",
        "Equal",
        "NotEqual",
        "LogicalAnd",
        "LogicalOr",
        "LogicalNot",
    }
    | {"SelectV2", "IsFinite", "IsNan", "Identity", "ZerosLike", "Cast", "Bitcast", "BitwiseAnd"}
)


def largest_tiled(weights: int) -> int:
    """Returns the size up to which a step over that many weights should tile its tensors.

    A loop over tiles has one thread, where XLA splits a whole pass between all. So tiles need as
    many tensors to run side by side, and none may be more than one thread's share of the step.
    """
    operations, threads = devices.cpu_threads()
    if tf.executing_eagerly() or in_xla():  # there the loops run one after the other
        operations = 1
    return weights // threads if operations >= threads else 0


@functools.cache
def tile_size(weights: int) -> int | None:
    """Returns the divisor of `weights` that is nearest to `TILE`.

    None if that is far off, or the tensor is small.
    """
    if weights < TILED_FROM:
        return None
    divisors = [size for size in range(TILE // 16, TILE * 16) if weights % size == 0]
    return min(divisors, key=lambda size: max(size / TILE, TILE / size), default=None)


def _pass_order(old: State, new: State) -> list[str] | None:
    """Returns an order in which no result needs an old value that an earlier one has replaced;
    `new`'s own where possible.
    """
    order = list[str]()
    while rest := [name for name in new if name not in order]:
        free = [
            name for name in rest if not set(readers(name, old, new, [*order, name])) & set(rest)
        ]
        if not free:
            return None
        order.append(free[0])
    return order


def _can_replay(x: Tensor, operands: Sequence[Tensor]) -> bool:
    """Returns whether `x` follows from the `operands` and from scalars by elementwise operations
    alone.
    """
    scalars = [tensor for tensor in ancestors(x, operands).values() if tensor.shape.rank == 0]
    given = [*operands, *scalars]
    given_names = {tensor.name for tensor in given}
    computed = [tensor for name, tensor in ancestors(x, given).items() if name not in given_names]
    return all(tensor.op.type in ELEMENTWISE for tensor in computed)


def _replay(x: Tensor, known: dict[str, Tensor]) -> Tensor:
    """Computes `x` again, from the `known` values in place of the tensors with their names."""
    if x.op.type == "ZerosLike":
        # It has the whole tensor's shape, and a scalar broadcasts against a tile.
        return tf.zeros((), x.dtype)
    if x.shape.rank != 0 and x.name not in known:
        inputs = [_replay(operand, known) for operand in x.op.inputs]
        op = tf.compat.v1.get_default_graph().create_op(
            x.op.type, inputs, attrs=dict(x.op.node_def.attr)
        )
        known[x.name] = op.outputs[0]
    return known.get(x.name, x)


def _take(tiles: Tensor, index: Tensor) -> Tensor:
    return tf.slice(tiles, [index, 0], [1, tf.shape(tiles)[1]])


def _put(tiles: Tensor, index: Tensor, tile: Tensor) -> Tensor:
    """Returns `tiles` with one replaced.

    Of TensorFlow's operations, only those of lists become a plain dynamic-update-slice.
    """
    shape = tf.shape(tiles)[1:]
    items = tf.raw_ops.TensorListFromTensor(tensor=tiles, element_shape=shape)
    items = tf.raw_ops.TensorListSetItem(
        input_handle=items, index=index, item=tf.reshape(tile, shape)
    )
    tiles = tf.raw_ops.TensorListStack(
        input_handle=items, element_shape=shape, element_dtype=tiles.dtype
    )
    tiles.set_shape((None, None))
    return tiles


def tiled(
    old: State, new: State, gradient: Tensor | None, size: Tensor
) -> Mapping[str, Tensor] | None:
    """Returns the values of `new` from a loop over tiles, or None if they are not elementwise or
    need each other's old value.

    Args:
        old: The stored weights and slots of their shape.
        new: The traced results that replace some of them, the weights first.
        gradient: As the kernel gets it.
        size: Of a tile. XLA compiles a program for each value, but one trace serves all.
    """
    operands = list(old.values())
    if gradient is not None:
        operands.append(gradient)
    order = _pass_order(old, new)
    if not order or not all(_can_replay(x, operands) for x in new.values()):
        return None
    given = {x.name: tf.reshape(x, (-1, size)) for x in operands}
    count = tf.size(operands[0]) // size

    def turn(index: Tensor, buffers: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        buffers = dict(buffers)
        begun = set()

        def run_pass(name: str) -> None:
            """Computes one tile of one result."""
            begun.add(name)
            lag = order.index(name)
            place = index - lag

            # At that place the earlier passes' buffers hold their new values, and the others their
            # old ones.
            earlier = order[:lag]
            buffer_of = {new[other].name: other for other in earlier}
            buffer_of.update({old[other].name: other for other in order[lag:]})
            needed = ancestors(new[name], [*operands, *(new[other] for other in earlier)])

            # The passes work on different tiles, so their order within a turn is free. In this one,
            # whatever reads a buffer either takes its result or leads up to it. XLA would otherwise
            # copy the buffer for every tile.
            for tensor in needed:
                if tensor in buffer_of and buffer_of[tensor] not in begun:
                    run_pass(buffer_of[tensor])

            tiles = {**given, **{tensor: buffers[other] for tensor, other in buffer_of.items()}}
            known = {
                tensor: _take(tiles[tensor], place)
                for tensor in (old[name].name, *needed)
                if tensor in tiles
            }
            # XLA moves a place that is out of range to the nearest tile, which must then stay as it
            # is.
            in_range = (place >= 0) & (place < count)
            tile = tf.where(in_range, _replay(new[name], known), known[old[name].name])
            buffers[name] = _put(buffers[name], place, tile)

        for name in order:
            if name not in begun:
                run_pass(name)
        return index + 1, buffers

    start = {name: given[old[name].name] for name in order}
    turns = count + len(order) - 1
    _, buffers = tf.while_loop(lambda index, _: index < turns, turn, (0, start))
    return {name: tf.reshape(x, tf.shape(old[name])) for name, x in buffers.items()}
