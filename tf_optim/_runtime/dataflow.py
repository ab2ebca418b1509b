"""Reads a kernel's traced graph, to order its writes so that XLA's CPU compiler makes them in
place.

That compiler makes one loop for each result. If one loop reads the old value of what another
overwrites, and neither needs the other's result, it copies the old value first.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

import tensorflow as tf

from tf_optim.rule import State, Tensor


def ancestors(x: Tensor, stops: Collection[Tensor] = ()) -> dict[str, Tensor]:
    """Returns `x` and all that it is computed from, by name, without looking behind the `stops`."""
    ends = {stop.name for stop in stops}
    found: dict[str, Tensor] = {}
    pending = [x]
    while pending:
        tensor = pending.pop()
        if tensor.name in found:
            continue
        found[tensor.name] = tensor
        # Zeros take only the shape of their operand, and read none of its values.
        if tensor.name not in ends and tensor.op.type != "ZerosLike":
            pending += tensor.op.inputs
    return found


def readers(name: str, old: State, new: State, stored: Collection[str]) -> list[str]:
    """Returns the other results that read `old[name]`, if they take the `stored` results as they
    are.
    """
    found = []
    for other, value in new.items():
        stops = [new[result] for result in stored if result != other]
        if other != name and old[name].name in ancestors(value, stops):
            found.append(other)
    return found


def _never(step: Tensor, firsts: Iterable[Tensor]) -> Tensor:
    """Returns False, which XLA cannot know until it has computed the `firsts`.

    It relies on `step` not being negative. Unlike `depends_on` it reads only one element of each,
    which is enough for a result that is stored, and saves a pass over it.
    """
    flag = step < 0
    for first in firsts:
        flag &= tf.reduce_any(tf.cast(tf.reshape(first, [-1])[:1], tf.float32) < 0)
    return flag


def _is_stored(x: Tensor) -> bool:
    """Returns whether XLA lets other loops read this result.

    It repeats in them an operation with only one large operand.
    """
    operands = [operand for operand in x.op.inputs if operand.shape == x.shape]
    large = {operand.name for operand in operands if not _is_uniform(operand)}
    return len(large) > 1


def _is_uniform(x: Tensor) -> bool:
    """Returns whether `x` is one number to XLA, as all that follows from a gradient of zeros is."""
    if x.shape.rank == 0 or x.op.type in ("ZerosLike", "Fill", "Const"):
        return True
    return (
        x.op.type != "ReadVariableOp" and bool(x.op.inputs) and all(map(_is_uniform, x.op.inputs))
    )


def _go_between(x: Tensor, first: Tensor, old: Tensor, stops: Collection[Tensor]) -> Tensor | None:
    """Finds an intermediate value that `x` shares with `first`, and that XLA could keep.

    It is the nearest to `x` that lies on every way from `old` to `x`, or None if there is none.
    """
    of_first = ancestors(first, stops)
    for tensor in ancestors(x, stops).values():
        is_shared = tensor.name in of_first and tensor.shape.rank != 0
        if is_shared and _is_stored(tensor) and old.name not in ancestors(x, [*stops, tensor]):
            return tensor
    return None


def ordered(old: State, new: State, step: Tensor) -> Mapping[str, Tensor]:
    """Returns the values of `new`, each made to wait for the results that read the old value which
    it replaces.

    Lion's new weights read the old momentum, so the new momentum waits for them. Adam's read only
    the new moments, so nothing waits. Of two that read each other's old value, the earlier in `new`
    is written first.
    """
    # A result that has to wait becomes another tensor, so the others can no longer take it as
    # stored.
    stored = {name for name, x in new.items() if _is_stored(x)}
    while waiting := {name for name in stored if readers(name, old, new, stored)}:
        stored -= waiting

    # The results that neither wait nor are waited for stay as they are.
    waits_for = {name: readers(name, old, new, stored) for name in new}
    involved = set()
    for name, firsts in waits_for.items():
        if firsts:
            involved.update([name, *firsts])
    results = {name: x for name, x in new.items() if name in stored or name not in involved}

    def result(name: str, path: frozenset[str]) -> Tensor:
        """Returns one result. `path` has those that wait for it, which breaks cycles."""
        if name in results:
            return results[name]
        firsts = [first for first in waits_for[name] if first not in path]
        flag = _never(step, [result(first, path | {name}) for first in firsts])
        for first in firsts:
            if name not in waits_for[first]:
                continue
            # Where two read each other's old value, XLA keeps what they share if that is used after
            # the first's write.
            kept = _go_between(new[name], new[first], old[first], [new[x] for x in stored])
            if kept is not None:
                flag = _never(step, [tf.where(flag, kept, tf.zeros((), kept.dtype))])
        results[name] = tf.where(flag, old[name], new[name])
        return results[name]

    return {name: result(name, frozenset()) for name in reversed(list(new))}
