"""The kernels: read a variable and its state, run the pure update on all rows or on some, write back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from ..rule import Result, Settings, Shape, State, Tensor, after
from . import rows, update
from .coefficients import unpack
from .launch import Mode, read, when, write
from .recipe import COMPENSATION
from .view import Task, View


class Outcome(NamedTuple):
    handed: list[Tensor]
    movement: Tensor | None


def _open(task: Task, tensors: Sequence[Tensor]) -> tuple[Settings, Sequence[Tensor], Sequence[Tensor]]:
    end = 2 + len(task.recipe.slots)
    return unpack(task.recipe, tensors[0], task.pooled), tensors[1:end], tensors[end:]


def _dense_gradient(task: Task, gradient: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
    """The gradient of all rows, and the mask of those that may change, if not all may."""
    listed = None
    if task.form == "dense":
        (values,) = gradient
    elif task.form == "masked":
        listed, values = gradient
    else:
        listed, values = rows.masked(rows.Rows(*gradient), task.recipe.shape, task.recipe.mode)
    return tf.cast(values, task.recipe.compute), listed if task.form in ("masked", "frozen") else None


def _update_all(task: Task, h: Settings, handles: Sequence[Tensor], gradient: Sequence[Tensor]) -> Outcome:
    view = View(task, handles, h)
    w, changed = view.w, dict[str, Tensor]()
    if task.form != "none":
        g, listed = _dense_gradient(task, gradient)
        w, new = update.descend(task.recipe, w, view.cut(g), view.state, h)
        changed.update(new)
        if listed is not None:
            listed = view.cut(listed) > 0
            w = tf.where(rows.by_row(listed, w), w, view.w)
            for slot in task.recipe.slots:
                if slot.per_row and slot.name in changed:
                    old = view.state[slot.name]
                    changed[slot.name] = tf.where(rows.by_row(listed, old), changed[slot.name], old)
    w, final = view.finish(w, changed)
    return Outcome(view.store(*view.narrow(w, final)), view.movement(w))


def _update_rows(task: Task, h: Settings, handles: Sequence[Tensor], gradient: Sequence[Tensor]) -> Outcome:
    ids, values = gradient
    view = View(task, handles, h, rows.within(ids, *task.span) if task.span else ids)
    w, changed = view.finish(*update.descend(task.recipe, view.w, values, view.state, h))
    movement = view.movement(w)
    new = view.narrow(w, changed)
    if task.form == "rows":
        return Outcome(view.store(*new), movement)

    def move_all() -> None:
        every = View(task, handles, h)
        w, changed = update.descend(task.recipe, every.w, tf.zeros_like(every.w), every.state, h)
        # With no gradient to read, XLA computes the new weights from the old state, so they must go first.
        changed = {name: after(w, x, h) if x.shape == w.shape else x for name, x in changed.items()}
        every.store(*every.narrow(*every.finish(w, changed)))

    # The listed rows are computed from the old values, all rows move, and the listed ones are replaced. Fused,
    # these steps need copies of the table. XLA fuses nothing across a branch, so the pass over the table is in
    # one, whose condition always holds but waits for the rows.
    waits = [tf.math.is_nan(tf.reshape(x, [-1])[0]) for x in (new[0], *new[1].values())]
    when((h.t > 0) | tf.reduce_any(waits), move_all)
    view.store(*new)
    return Outcome([], movement)


def apply(task: Task, *tensors: Tensor) -> Outcome:
    """One step of one variable."""
    return (_update_rows if task.form in ("rows", "exact") else _update_all)(task, *_open(task, tensors))


def _prepared(task: Task, tensors: Sequence[Tensor]) -> tuple[View, Tensor, Settings]:
    h, handles, gradient = _open(task, tensors)
    view = View(task, handles, h)
    return view, *update.prepare(task.recipe, view.w, _dense_gradient(task, gradient)[0], h)


def measure(task: Task, *tensors: Tensor) -> Tensor:
    """This variable's terms of the sums that the rule's pool needs."""
    assert task.recipe.rule.reduction
    view, g, h = _prepared(task, tensors)
    return tf.cast(tf.stack(task.recipe.rule.reduction.measure(view.w, g, view.state, h)), tf.float64)


def refresh(task: Task, *tensors: Tensor) -> None:
    """The rule's occasional matrix step."""
    assert task.recipe.rule.refresh
    view, g, h = _prepared(task, tensors)
    changed = dict(view.narrow(view.w, task.recipe.rule.refresh(g, view.state, h))[1])
    changed.pop(COMPENSATION, None)
    view.store_slots(changed)


def _convert(task: Task, tensors: Sequence[Tensor], how: Callable[[Tensor, State, Settings], Result]) -> Outcome:
    h, handles, _ = _open(task, tensors)
    view = View(task, handles, h)
    return Outcome(view.store(*view.narrow(*how(view.w, view.state, h))), None)


def evaluate(task: Task, *tensors: Tensor) -> Outcome:
    """Replaces the training weights with the averaged ones."""
    return _convert(task, tensors, task.recipe.rule.evaluate or update.averaged)


def resume(task: Task, *tensors: Tensor) -> Outcome:
    """Undoes `evaluate` for a rule that can."""
    assert task.recipe.rule.resume
    return _convert(task, tensors, task.recipe.rule.resume)


def receive_rows(static: tuple[Shape, Mode], handle: Tensor, ids: Tensor, values: Tensor) -> None:
    """Writes rows that another replica has computed."""
    shape, mode = static
    write(handle, rows.put(read(handle, values.dtype, shape), ids, values, mode))
