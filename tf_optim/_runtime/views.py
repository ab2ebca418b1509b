"""A kernel's weights and slots, between the way they are stored and the values that a rule computes
with.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import tensorflow as tf

from tf_optim._runtime import dataflow, sparse, tiles
from tf_optim._runtime.launch import read, write
from tf_optim._runtime.sparse import Masked, Rows
from tf_optim._runtime.spec import Form, KernelInputs, KernelSpec, Walk
from tf_optim._update import blocks, coefficients, stages, storage
from tf_optim._update.config import SlotSpec, StaticConfig
from tf_optim._utils import segments
from tf_optim._utils.ordering import finished
from tf_optim.rule import Result, Settings, Shape, State, Tensor, norm64

WEIGHTS = ""  # their name beside the slots
Numbers: TypeAlias = tuple[coefficients.Coefficients, Settings]


class Values:
    """Stored weights and slots as values to compute with: the rows `ids`, counted from `start`, or
    all of them.
    """

    def __init__(
        self,
        config: StaticConfig,
        old: State,
        numbers: Numbers,
        ids: Tensor | None = None,
        start: int = 0,
    ) -> None:
        self.config = config
        self.old = old
        self.ids = ids
        self.start = start
        self.coefficients, self.settings = numbers
        stored = {name: x for name, x in old.items() if name != WEIGHTS}
        self.w, self.slots = storage.widened(config, old[WEIGHTS], stored)

    def updated(self, g: Tensor | None, listed: Tensor | None = None) -> Result:
        """Returns the new weights, and the slots that have changed."""
        return stages.update_parameter(
            self.config, self.w, g, self.slots, self.coefficients, self.settings, listed
        )

    def rounded(self, w: Tensor | None, changed: State, listed: Tensor | None = None) -> Result:
        """Returns new values in the types in which they are stored.

        Weights that are None or unchanged come back as None.

        `listed` is as for `updated`.
        """
        w, new = storage.rounded(
            self.config,
            None if w is self.w else w,
            changed,
            self._row_numbers(),
            self.coefficients.t,
        )
        if listed is None or self.config.unlisted_rows != "update":
            # The state of all rows has changed.
            return w, new
        # Encoding a block again could change it.
        kept = {}
        for slot in self.config.quantized:
            if slot.per_row and slot.name in new:
                kept[slot.name] = tf.where(
                    self._listed_in(slot, listed), new[slot.name], self.old[slot.name]
                )
        return w, {**new, **kept}

    def _row_numbers(self) -> tuple[Tensor | None, int]:
        """Returns the `rows` of `storage.rounded`."""
        return self.ids, self.start

    def _listed_in(self, slot: SlotSpec, listed: Tensor) -> Tensor:
        """Returns the mask of the codes or the scales that belong to listed rows."""
        return stages.by_row(listed, self.old[slot.name])


class View(Values):
    """The values behind a kernel's handles: the rows `ids` of its span, or all of it."""

    def __init__(
        self,
        spec: KernelSpec,
        inputs: KernelInputs,
        ids: Tensor | None = None,
        numbers: Numbers | None = None,  # if they are unpacked already
    ) -> None:
        self.spec = spec
        self.inputs = inputs
        config = spec.config
        start = spec.span[0] if spec.span else 0
        if ids is None:
            old = {WEIGHTS: self._in_span(self._read_weights())}
        else:
            old = {
                WEIGHTS: sparse.read_rows(
                    inputs.weights, config.dtype, config.shape, ids + start, spec.mode
                )
            }
        for slot in config.slots:
            handle = inputs.slots[slot.name]
            if slot.per_row and ids is not None:
                old[slot.name] = sparse.read_rows(
                    handle, slot.dtype, self._shape_of(slot), ids, spec.mode
                )
            else:
                old[slot.name] = read(handle, slot.dtype, self._shape_of(slot))
        numbers = numbers or coefficients.unpack(config, inputs.coefficients, spec.shared)
        super().__init__(config, old, numbers, ids, start)

    def _read_weights(self) -> Tensor:
        return read(self.inputs.weights, self.spec.config.dtype, self.spec.config.shape)

    def _shape_of(self, slot: SlotSpec) -> Shape:
        if slot.per_row and self.spec.span:
            return (self.spec.span[1] - self.spec.span[0], *slot.shape[1:])
        return slot.shape

    def _in_span(self, whole: Tensor) -> Tensor:
        return whole[slice(*self.spec.span)] if self.spec.span else whole

    def _own_rows(self, whole: Tensor) -> Tensor:
        if self.ids is None:
            return self._in_span(whole)
        return sparse.take(whole, self.ids + self.start)

    def dense_gradient(self) -> tuple[Tensor | None, Tensor | None]:
        """Returns the gradient of these rows, and the mask of those that it lists, if
        that matters.
        """
        if self.spec.gradient is Form.EMPTY:
            return self.empty_gradient()
        g = self.inputs.gradient
        listed = None
        if g is None:
            return None, None
        if isinstance(g, Rows):
            g = sparse.masked(g, self.config.shape, self.spec.mode)
        if isinstance(g, Masked):
            if self.spec.masks_rows:
                listed = self._own_rows(g.listed) > 0
            g = g.values
        return tf.cast(self._own_rows(g), self.config.compute_dtype), listed

    def empty_gradient(self) -> tuple[Tensor, Tensor | None]:
        """Returns what `dense_gradient` would for a sparse gradient that lists no row."""
        listed = None
        if self.spec.masks_rows:
            listed = tf.zeros([1], tf.bool)  # it broadcasts over the rows
        return tf.zeros_like(self.w), listed

    def _in_place(self, w: Tensor | None, changed: State) -> Result:
        """Returns the same values, computed so that XLA overwrites the old ones without copying
        them first.
        """
        new = dict(changed) if w is None else {WEIGHTS: w, **changed}
        # Codes that follow from their old values need not wait, since XLA keeps what it has
        # decoded. Waiting is slow.
        coded = [slot.name for slot in self.config.quantized]
        coded = [
            name
            for name in coded
            if name in new and self.old[name].name in dataflow.ancestors(new[name])
        ]
        old = {name: x for name, x in self.old.items() if x.shape.rank != 0 and name not in coded}
        large = {name: x for name, x in new.items() if name in old and x is not old[name]}
        in_tiles = None
        if self.spec.walk is Walk.IN_TILES and len(large) > 1:
            in_tiles = tiles.tiled(old, large, self.inputs.gradient, self.inputs.tile)
        new.update(in_tiles or dataflow.ordered(old, large, self.coefficients.t))
        return new.pop(WEIGHTS, None), new

    def store(self, w: Tensor | None, changed: State) -> list[Tensor]:
        """Writes `rounded` values, except the weights of a shard, which it returns."""
        spec = self.spec
        # `History` has put its writes in order.
        catches_up = self.config.catch_up and self.ids is not None
        if spec.orders_writes and not catches_up:
            w, changed = self._in_place(w, changed)
        for slot in self.config.slots:
            if slot.name not in changed:
                continue
            handle = self.inputs.slots[slot.name]
            if slot.per_row and self.ids is not None:
                sparse.write_rows(
                    handle, self._shape_of(slot), self.ids, changed[slot.name], spec.mode
                )
            else:
                write(handle, changed[slot.name])
        if w is None:
            return []
        if spec.sharded:
            if self.ids is None:
                return [w]
            ids_in_variable = tf.where(self.ids >= 0, self.ids + self.start, self.ids)
            return [ids_in_variable, w]
        if self.ids is None:
            write(self.inputs.weights, w)
        else:
            sparse.write_rows(self.inputs.weights, self.config.shape, self.ids, w, spec.mode)
        return []

    def squared_norms(self, w: Tensor) -> Tensor | None:
        """Returns for the monitor the squared norms of the step to `w`, and of the weights before
        it.
        """
        if not self.spec.monitored:
            return None
        parts = [w - self.w, self.w]
        if self.ids is not None:
            parts = [tf.where(stages.by_row(self.ids >= 0, x), x, 0.0) for x in parts]
        return tf.square(tf.stack([norm64(x) for x in parts], -1))


class PackView(View):
    """The values of a pack.

    The weights come and go as a tensor, because each variable has its own storage.
    """

    def __init__(self, spec: KernelSpec, inputs: KernelInputs) -> None:
        super().__init__(spec, inputs)
        assert inputs.segments
        self.segments = inputs.segments

    def _read_weights(self) -> Tensor:
        return self.inputs.weights

    def _row_numbers(self) -> tuple[Tensor | None, int]:
        # Blocks count from their variable's first, so a weight gets the same noise as it would
        # outside a pack.
        firsts = self.segments.firsts
        return tf.range(tf.size(firsts)) - firsts, 0

    def _listed_in(self, slot: SlotSpec, listed: Tensor) -> Tensor:
        layout = blocks.layout_of(listed, by_rows=True)
        values = layout.arranged(listed)
        by_block = tf.reduce_any(layout.by_block(values), -1)
        if not slot.quantized:
            return by_block
        return layout.restored(values | layout.spread(by_block))

    def store(self, w: Tensor | None, changed: State) -> list[Tensor]:
        if self.spec.walk is Walk.PART_OF_PACK:
            assert self.segments.counts is not None
            takes_part = self.segments.counts[:, None] > 0
            changed = {name: tf.where(takes_part, x, self.old[name]) for name, x in changed.items()}
        if self.spec.orders_writes:
            w, changed = self._in_place(w, changed)
        for name, value in changed.items():
            write(self.inputs.slots[name], value)
        # XLA would compute each variable's part from the old weights of all, and so copy them.
        return [] if w is None else [finished(w)]


@contextlib.contextmanager
def viewing(spec: KernelSpec, tensors: Sequence[Tensor]) -> Iterator[View]:
    """Gives the view of a whole variable, shard or pack.

    Inside, norms are those of each variable.
    """
    inputs = KernelInputs.unflatten(spec, tensors)
    with segments.using(inputs.segments):
        yield PackView(spec, inputs) if spec.is_packed else View(spec, inputs)
