"""The kernels: read a variable and its state, run the pure update on all rows or on some, write back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

import tensorflow as tf

from . import precision, rows, update
from .launch import Mode, read, when, write
from .recipe import COMPENSATION, Recipe, Stored
from .rule import Result, Settings, Shape, State, Tensor, after, norm64
from .scalars import unpack

# How a kernel takes its gradient:
#   dense   a tensor
#   rows    ids and values; other rows keep their weights and state
#   exact   ids and values; other rows move as a zero gradient moves them
#   spread  ids and values, made dense for a rule that needs all rows at once
#   frozen  like spread, but other rows keep their weights and state
#   masked  a dense tensor and a mask; rows outside the mask keep their weights and state
#   none    no gradient
Form: TypeAlias = Literal["dense", "rows", "exact", "spread", "frozen", "masked", "none"]


class Task(NamedTuple):
    """The static argument of a kernel. Its tensors are coefficients, weights, slots, gradient."""

    recipe: Recipe
    form: Form
    pooled: tuple[str, ...] = ()
    span: tuple[int, int] | None = None  # the rows that these slots belong to; None: all
    hand_over: bool = False  # return the new weights, for all replicas, instead of writing them
    averaging: bool = True  # update the weight average too
    looking_ahead: bool = True
    monitored: bool = False


class _View:
    """A variable and its slots as values to compute with: the rows `ids` of the span, or all of it."""

    def __init__(self, task: Task, handles: Sequence[Tensor], h: Settings, ids: Tensor | None = None) -> None:
        self.task, self.recipe, self.h, self.ids = task, task.recipe, h, ids
        self.weights, self.handles = handles[0], dict(zip(self.recipe.names, handles[1:], strict=True))
        self.start, self.stop = task.span or (0, self.recipe.shape[0] if self.recipe.shape else 1)
        stored = self._weights()
        stored = self.cut(stored) if ids is None else rows.take(stored, ids + self.start)
        self.state = {}
        for slot in self.recipe.slots:
            value = self._slot(slot)
            value = rows.take(value, ids) if slot.per_row and ids is not None else value
            self.state[slot.name] = tf.cast(value, self.recipe.compute)
        lost = self.state.pop(COMPENSATION, None)
        self.w = stored if lost is None else precision.join(stored, lost)

    def _weights(self) -> Tensor:
        return read(self.weights, self.recipe.dtype, self.recipe.shape)

    def _slot(self, slot: Stored) -> Tensor:
        shape = (self.stop - self.start, *slot.shape[1:]) if slot.per_row else slot.shape
        return read(self.handles[slot.name], slot.dtype, shape)

    def cut(self, whole: Tensor) -> Tensor:
        return whole[self.start : self.stop] if self.task.span else whole

    def narrow(self, w: Tensor, changed: State) -> Result:
        """New values in the types in which they are stored."""
        changed = dict(changed)
        if COMPENSATION in self.handles:
            w, changed[COMPENSATION] = precision.split(w, self.recipe.dtype)
        for stream, slot in enumerate(self.recipe.slots):
            if slot.name not in changed:
                continue
            value = changed[slot.name]
            if slot.dtype == tf.bfloat16:
                places = tf.range(value.shape[0] if value.shape.rank else 1) if self.ids is None else self.ids
                value = precision.round_stochastically(value, places + self.start, self.h.step, stream)
            changed[slot.name] = tf.cast(value, slot.dtype)
        return w, changed

    def store_slots(self, changed: State) -> None:
        for slot in self.recipe.slots:
            if slot.name in changed:
                value = changed[slot.name]
                if slot.per_row and self.ids is not None:
                    value = rows.put(self._slot(slot), self.ids, value, self.recipe.mode)
                write(self.handles[slot.name], value)

    def store(self, w: Tensor, changed: State) -> list[Tensor]:
        """Writes narrowed values. Returns what is to be handed over."""
        self.store_slots(changed)
        if self.task.hand_over:
            return [w] if self.ids is None else [tf.where(self.ids >= 0, self.ids + self.start, self.ids), w]
        if self.ids is not None:
            w = rows.put(self._weights(), self.ids, w, self.recipe.mode)
        write(self.weights, w)
        return []

    def finish(self, w: Tensor, changed: State) -> Result:
        """The stages after the rule."""
        changed = dict(changed)
        if self.task.looking_ahead:
            w, slow = update.look_ahead(self.w, w, self.state, self.h)
            changed.update(slow)
        if self.task.averaging:
            w, mean = update.average(self.recipe, w, self.state, self.h)
            changed.update(mean)
        return w, changed

    def movement(self, w: Tensor) -> Tensor | None:
        """For the monitor: the squared norms of the step and of the weights before it."""
        if not self.task.monitored:
            return None
        parts = [w - self.w, self.w]
        if self.ids is not None:
            parts = [tf.where(rows.by_row(self.ids >= 0, x), x, 0.0) for x in parts]
        return tf.square(tf.stack([norm64(x) for x in parts]))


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
    view = _View(task, handles, h)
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
    view = _View(task, handles, h, rows.within(ids, *task.span) if task.span else ids)
    w, changed = view.finish(*update.descend(task.recipe, view.w, values, view.state, h))
    movement = view.movement(w)
    new = view.narrow(w, changed)
    if task.form == "rows":
        return Outcome(view.store(*new), movement)

    def move_all() -> None:
        every = _View(task, handles, h)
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


def _prepared(task: Task, tensors: Sequence[Tensor]) -> tuple[_View, Tensor, Settings]:
    h, handles, gradient = _open(task, tensors)
    view = _View(task, handles, h)
    return view, *update.prepare(task.recipe, view.w, _dense_gradient(task, gradient)[0], h)


def measure(task: Task, *tensors: Tensor) -> Tensor:
    """This variable's terms of the sums that the rule's pool needs."""
    assert task.recipe.rule.pool
    view, g, h = _prepared(task, tensors)
    return tf.cast(tf.stack(task.recipe.rule.pool.measure(view.w, g, view.state, h)), tf.float64)


def refresh(task: Task, *tensors: Tensor) -> None:
    """The rule's occasional matrix step."""
    assert task.recipe.rule.refresh
    view, g, h = _prepared(task, tensors)
    changed = dict(view.narrow(view.w, task.recipe.rule.refresh(g, view.state, h))[1])
    changed.pop(COMPENSATION, None)
    view.store_slots(changed)


def _convert(task: Task, tensors: Sequence[Tensor], how: Callable[[Tensor, State, Settings], Result]) -> Outcome:
    h, handles, _ = _open(task, tensors)
    view = _View(task, handles, h)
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


def gradient_norm(_: None, values: Tensor) -> Tensor:
    return norm64(values)
