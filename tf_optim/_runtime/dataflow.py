"""Reads a kernel's traced graph, to order its writes so that XLA's CPU compiler makes them in place.

That compiler makes one loop for each result. If one loop reads the old value of what another overwrites, and neither
needs the other's result, it copies the old value first.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

import tensorflow as tf

from tf_optim.rule import State, Tensor


def ancestors(x: Tensor, stops: Collection[Tensor] = ()) -> dict[str, Tensor]:
    """`x` and all that it is computed from, by name, without looking behind the `stops`."""
    found, pending, ends = dict[str, Tensor](), [x], {stop.name for stop in stops}
    while pending:
        if (each := pending.pop()).name not in found:
            found[each.name] = each
            # Zeros take only the shape of their operand, and read none of its values.
            if each.name not in ends and each.op.type != "ZerosLike":
                pending += each.op.inputs
    return found


def readers(name: str, old: State, new: State, stored: Collection[str]) -> list[str]:
    """The other results that read `old[name]`, if they take the `stored` results as they are."""
    others = (other for other in new if other != name)
    return [x for x in others if old[name].name in ancestors(new[x], [new[each] for each in stored if each != x])]


def never(step: Tensor, firsts: Iterable[Tensor] = ()) -> Tensor:
    """False, which XLA cannot know until it has computed the `firsts`. `step` is any scalar that is not negative."""
    flag = step < 0
    for first in firsts:
        flag &= tf.reduce_any(tf.cast(tf.reshape(first, [-1])[:1], tf.float32) < 0)
    return flag


def _is_stored(x: Tensor) -> bool:
    """Whether XLA lets other loops read this result. It repeats in them an operation with only one large operand."""
    return len({operand.name for operand in x.op.inputs if operand.shape == x.shape and not _is_uniform(operand)}) > 1


def _is_uniform(x: Tensor) -> bool:
    """Whether `x` is one number to XLA, as all that follows from a gradient of zeros is."""
    if x.shape.rank == 0 or x.op.type in ("ZerosLike", "Fill", "Const"):
        return True
    return x.op.type != "ReadVariableOp" and bool(x.op.inputs) and all(map(_is_uniform, x.op.inputs))


def _go_between(x: Tensor, first: Tensor, old: Tensor, stops: Collection[Tensor]) -> Tensor | None:
    """A value on the way to both `x` and `first`, through which alone `x` reads `old`; the nearest to `x`."""
    common = ancestors(first, stops)
    shared = (each for each in ancestors(x, stops).values() if each.name in common and each.shape.rank != 0)
    return next((each for each in shared if _is_stored(each) and old.name not in ancestors(x, [*stops, each])), None)


def ordered(old: State, new: State, step: Tensor) -> Mapping[str, Tensor]:
    """The values of `new`, each made to wait for the results that read the old value which it replaces.

    Lion's new weights read the old momentum, so the new momentum waits for them. Adam's read only the new moments, so
    nothing waits. Of two that read each other's old value, the earlier in `new` is written first.
    """
    stored = {name for name, x in new.items() if _is_stored(x)}
    while waiting := {name for name in stored if readers(name, old, new, stored)}:
        stored -= waiting  # what others use of these is no longer the tensor that is written
    before = {name: readers(name, old, new, stored) for name in new}
    involved = {each for name, firsts in before.items() if firsts for each in (name, *firsts)} - stored
    results = {name: x for name, x in new.items() if name not in involved}

    def result(name: str, path: frozenset[str]) -> Tensor:
        if name not in results:
            firsts = [first for first in before[name] if first not in path]
            flag = never(step, [result(first, path | {name}) for first in firsts])
            # Where two read each other's old value, XLA keeps what they share if that is used after the first's write.
            for first in (first for first in firsts if name in before[first]):
                if (kept := _go_between(new[name], new[first], old[first], [new[x] for x in stored])) is not None:
                    flag = never(step, [tf.where(flag, kept, tf.zeros((), kept.dtype))])
            results[name] = tf.where(flag, old[name], new[name])
        return results[name]

    return {name: result(name, frozenset()) for name in reversed(list(new))}
