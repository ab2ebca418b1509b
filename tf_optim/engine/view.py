"""What a kernel sees of one variable: its weights and slots as values, and the way to write them back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

import tensorflow as tf

from ..rule import Result, Settings, State, Tensor, norm64
from . import precision, rows, update
from .launch import read, write
from .recipe import COMPENSATION, Recipe, Stored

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


class View:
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
