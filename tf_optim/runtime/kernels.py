"""The kernels: read a variable and its slots, run a function of `update.stages` on all rows or on some, write back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import tensorflow as tf

from .. import devices
from ..mode import Mode
from ..rule import REFRESH_IN, Result, Settings, Shape, State, Tensor, norm64
from ..update import averaging, coefficients, history, stages, storage
from ..update.catch_up import CatchUp
from ..update.config import SlotSpec, StaticConfig
from . import dataflow, sparse, tiles
from .launch import read, when, write
from .sparse import Gradient, Masked, Rows

# The rows that catch up at a time when all must. A step that XLA compiles whole allocates that pass's temporary memory
# whether it runs or not, and on a CPU a large allocation doubles the step's time.
CATCH_UP_ROWS = 1000
WEIGHTS = ""  # their name beside the slots


class KernelSpec(NamedTuple):
    """The static argument of a kernel."""

    config: StaticConfig
    mode: Mode
    gradient: Literal["dense", "rows", "masked", None] = None  # how it is stored: as a tensor, `Rows` or `Masked`
    lazy: bool = False  # the rows that it does not list stay as they are
    shared: tuple[str, ...] = ()  # the algorithm's scalars that follow the coefficients
    span: tuple[int, int] | None = None  # the rows that these slots belong to; None: all
    sharded: bool = False  # return the new weights, for all replicas, instead of writing them
    monitored: bool = False
    listed_in_chunks: bool = False  # update the listed rows a part at a time, and stop at the padding
    tile: int | None = None  # the size of the tiles in which to walk the variable, if its update is elementwise
    chunk_rows: int | None = None  # how many to update at a time when all move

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
        """Whether a sparse gradient can stay sparse. Otherwise the kernel scatters it into a dense one."""
        if self.gradient != "rows" or not self.config.rowwise:
            return False
        if self.lazy:
            return not self.config.lookahead
        return self.mode.cpu and not (self.sharded or self.monitored)  # moving the other rows takes a branch


class KernelInputs(NamedTuple):
    """The tensors of a kernel. A traced function takes them as a flat list."""

    coefficients: Tensor
    weights: Tensor  # a resource handle
    slots: dict[str, Tensor]  # handles, in the order of the config's slots
    gradient: Gradient | None

    def flatten(self) -> list[Tensor]:
        parts = self.gradient if isinstance(self.gradient, Rows | Masked) else [self.gradient]
        return [self.coefficients, self.weights, *self.slots.values(), *(x for x in parts if x is not None)]

    @classmethod
    def unflatten(cls, spec: KernelSpec, tensors: Sequence[Tensor]) -> KernelInputs:
        row, weights, *rest = tensors
        slots = {slot.name: rest.pop(0) for slot in spec.config.slots}
        if spec.gradient in ("rows", "masked"):
            return cls(row, weights, slots, Rows(*rest) if spec.gradient == "rows" else Masked(*rest))
        return cls(row, weights, slots, rest[0] if rest else None)


class KernelOutputs(NamedTuple):
    weights: list[Tensor]  # of a shard: its new weights, after the ids of their rows if these are not all
    squared_norms: Tensor | None = None  # for the monitor: of the step, and of the weights before it


class _View:
    """A variable and its slots as values to compute with: the rows `ids` of the span, or all of it."""

    def __init__(
        self,
        spec: KernelSpec,
        inputs: KernelInputs,
        ids: Tensor | None = None,
        numbers: tuple[coefficients.Coefficients, Settings] | None = None,  # if they are unpacked already
    ) -> None:
        self.spec, self.config, self.inputs, self.ids = spec, spec.config, inputs, ids
        self.c, self.h = numbers or coefficients.unpack(spec.config, inputs.coefficients, spec.shared)
        self.start, self.stop = spec.span or (0, self.config.shape[0] if self.config.shape else 1)
        w, stored = self._own_rows(self._read_weights()), {}
        for slot in self.config.slots:
            value = self._read_slot(slot)
            stored[slot.name] = sparse.take(value, ids) if slot.per_row and ids is not None else value
        self.old = {WEIGHTS: w, **stored}
        self.w, self.slots = storage.widened(self.config, w, stored)

    def _read_weights(self) -> Tensor:
        return read(self.inputs.weights, self.config.dtype, self.config.shape)

    def _read_slot(self, slot: SlotSpec) -> Tensor:
        shape = (self.stop - self.start, *slot.shape[1:]) if slot.per_row and self.spec.span else slot.shape
        return read(self.inputs.slots[slot.name], slot.dtype, shape)

    def _own_rows(self, whole: Tensor) -> Tensor:
        if self.ids is not None:
            return sparse.take(whole, self.ids + self.start)
        return whole[self.start : self.stop] if self.spec.span else whole

    def dense_gradient(self) -> tuple[Tensor | None, Tensor | None]:
        """The gradient of these rows, and the mask of those that it lists, if that matters."""
        g, listed = self.inputs.gradient, None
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

    def updated(self, g: Tensor | None, listed: Tensor | None = None) -> Result:
        """The new weights, and the slots that have changed."""
        return stages.update_parameter(self.config, self.w, g, self.slots, self.c, self.h, listed)

    def rounded(self, w: Tensor | None, changed: State, listed: Tensor | None = None) -> Result:
        """New values in the types in which they are stored. Weights that are None or unchanged come back as None.

        `listed` is as for `updated`.
        """
        w, new = storage.rounded(self.config, None if w is self.w else w, changed, (self.ids, self.start), self.c.t)
        if self.config.unlisted_rows != "update":  # the state of all rows has changed
            return w, new
        # Encoding a block again could change it.
        coded = [x.name for x in self.config.quantized if x.per_row and x.name in new and listed is not None]
        return w, {**new, **{x: tf.where(stages.by_row(listed, new[x]), new[x], self.old[x]) for x in coded}}

    def _in_place(self, w: Tensor | None, changed: State) -> Result:
        """The same values, computed so that XLA overwrites the old ones without copying them first."""
        new = {**({} if w is None else {WEIGHTS: w}), **changed}
        # Codes that follow from their old values need not wait, since XLA keeps what it has decoded. Waiting is slow.
        coded = [slot.name for slot in self.config.quantized]
        coded = [name for name in coded if name in new and self.old[name].name in dataflow.ancestors(new[name])]
        old = {name: x for name, x in self.old.items() if x.shape.rank != 0 and name not in coded}
        large = {name: x for name, x in new.items() if name in old and x is not old[name]}
        in_tiles = self.spec.tile and len(large) > 1 and tiles.tiled(old, large, self.inputs.gradient, self.spec.tile)
        new.update(in_tiles or dataflow.ordered(old, large, self.c.t))
        return new.pop(WEIGHTS, None), new

    def store(self, w: Tensor | None, changed: State) -> list[Tensor]:
        """Writes `rounded` values, except the weights of a shard, which it returns."""
        catches_up = self.config.catch_up and self.ids is not None  # `CatchUp` has put its writes in order
        if self.spec.orders_writes and not catches_up:
            w, changed = self._in_place(w, changed)
        for slot in self.config.slots:
            if slot.name in changed:
                value = changed[slot.name]
                if slot.per_row and self.ids is not None:
                    value = sparse.put(self._read_slot(slot), self.ids, value, self.spec.mode)
                write(self.inputs.slots[slot.name], value)
        if w is None:
            return []
        if self.spec.sharded:
            return [w] if self.ids is None else [tf.where(self.ids >= 0, self.ids + self.start, self.ids), w]
        if self.ids is not None:
            w = sparse.put(self._read_weights(), self.ids, w, self.spec.mode)
        write(self.inputs.weights, w)
        return []

    def squared_norms(self, w: Tensor) -> Tensor | None:
        if not self.spec.monitored:
            return None
        parts = [w - self.w, self.w]
        if self.ids is not None:
            parts = [tf.where(stages.by_row(self.ids >= 0, x), x, 0.0) for x in parts]
        return tf.square(tf.stack([norm64(x) for x in parts]))


def update(spec: KernelSpec, *tensors: Tensor) -> KernelOutputs:
    """One update step of one variable."""
    inputs = KernelInputs.unflatten(spec, tensors)
    if spec.listed_in_chunks:
        assert isinstance(inputs.gradient, Rows)
        sparse.for_each_chunk(
            inputs.gradient, spec.config.shape, lambda rows: _update_by_rows(spec, inputs._replace(gradient=rows))
        )
        return KernelOutputs([])
    if spec.by_rows:
        return _catch_up_and_update(spec, inputs) if spec.config.catch_up else _update_by_rows(spec, inputs)
    if spec.chunk_rows:
        _update_all_in_chunks(spec, inputs, _View.dense_gradient)
        return KernelOutputs([])
    view = _View(spec, inputs)
    g, listed = view.dense_gradient()
    # In a step that XLA compiles whole, the writes must wait for the refresh, which reads the old slots.
    if g is not None and REFRESH_IN in view.slots and spec.orders_writes:
        g = tf.where(dataflow.never(view.c.t, [view.slots[REFRESH_IN]]), tf.zeros_like(g), g)
    w, changed = view.updated(g, listed)
    return KernelOutputs(view.store(*view.rounded(w, changed, listed)), view.squared_norms(w))


def _update_all_in_chunks(
    spec: KernelSpec, inputs: KernelInputs, gradient: Callable[[_View], tuple[Tensor | None, Tensor | None]]
) -> None:
    """For quantized state, which XLA's CPU compiler would otherwise hold in float32 for the whole tensor."""
    assert spec.chunk_rows
    rows, size = spec.config.shape[0], spec.chunk_rows
    numbers = coefficients.unpack(spec.config, inputs.coefficients, spec.shared)

    def turn(start: Tensor) -> list[Tensor]:
        view = _View(spec, inputs, sparse.within(start + tf.range(size), 0, rows), numbers)
        g, listed = gradient(view)
        w, changed = view.rounded(*view.updated(g, listed), listed)
        shared = [slot.name for slot in spec.config.slots if slot.name in changed and not slot.per_row]
        in_last_chunk = {name: tf.where(start + size >= rows, changed[name], view.old[name]) for name in shared}
        view.store(w, {**changed, **in_last_chunk})
        return [start + size]

    tf.while_loop(lambda start: start < rows, turn, [0])


def _update_by_rows(spec: KernelSpec, inputs: KernelInputs) -> KernelOutputs:
    assert isinstance(inputs.gradient, Rows)
    ids, g = inputs.gradient
    rows = _View(spec, inputs, sparse.within(ids, *spec.span) if spec.span else ids)
    w, changed = rows.updated(g)
    new = rows.rounded(w, changed)

    def move_all_rows() -> None:
        if spec.chunk_rows:
            _update_all_in_chunks(spec, inputs, _View.empty_gradient)
            return
        view = _View(spec, inputs, numbers=(rows.c, rows.h))
        view.store(*view.rounded(*view.updated(*view.empty_gradient())))

    if not spec.lazy:
        # The listed rows are computed from the old values, all rows move, and the listed ones are replaced. Fused,
        # these steps need copies of the table. XLA fuses nothing across a branch, so the pass over the table is in
        # one. Its condition is always true; it reads the new rows only so that XLA computes them before the pass.
        when(~dataflow.never(rows.c.t, [x for x in (new[0], *new[1].values()) if x is not None]), move_all_rows)()
    return KernelOutputs(rows.store(*new), rows.squared_norms(w))


def _catch_up_and_update(spec: KernelSpec, inputs: KernelInputs) -> KernelOutputs:
    assert isinstance(inputs.gradient, Rows)
    config, clock = spec.config, read(inputs.slots[history.CLOCK], tf.float64, ())
    turn = history.History(config.shape[0], {history.CLOCK: clock}).swept_rows()
    (ids, g), swept = sparse.with_range(inputs.gradient, turn, config.shape[0])
    rows = _View(spec, inputs, sparse.within(ids, *spec.span) if spec.span else ids)
    catch_up, h = CatchUp(config, rows.slots), coefficients.in_float64(config, inputs.coefficients, spec.shared)
    w, state = catch_up.missed_steps(rows.w)
    slots = {**rows.slots, **state}
    listed = ~swept if spec.masks_rows else None
    w, changed = stages.update_parameter(config, w, g, slots, rows.c, rows.h, listed)
    w, changed = catch_up.after_update(w, {**state, **changed}, h, swept)
    return KernelOutputs(rows.store(*rows.rounded(w, changed)), rows.squared_norms(w))


def catch_up_all_rows(spec: KernelSpec, *tensors: Tensor) -> KernelOutputs:
    inputs, rows = KernelInputs.unflatten(spec, tensors), spec.config.shape[0]

    def catch_up(ids: Tensor | None) -> tuple[list[Tensor], Tensor]:
        view = _View(spec, inputs, ids)
        w, state = CatchUp(spec.config, view.slots, ids is None).missed_steps(view.w)
        return view.store(*view.rounded(w, state)), tf.reshape(w, [-1])[0]

    def chunk(start: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        ids = sparse.within(start + tf.range(CATCH_UP_ROWS, dtype=tf.int64), 0, rows)
        return start + CATCH_UP_ROWS, catch_up(ids)[1]

    if not spec.may_use_chunks or rows <= CATCH_UP_ROWS:
        weights, done = catch_up(None)
    else:
        first = tf.zeros((), tf.int64), tf.zeros((), spec.config.compute_dtype)
        weights, done = [], tf.while_loop(lambda start, _: start < rows, chunk, first)[1]
    view = _View(spec, inputs)
    visits = CatchUp(spec.config, view.slots).up_to_date()
    early = dataflow.never(view.c.t, [done])
    view.store(*view.rounded(None, {name: tf.where(early, view.slots[name], x) for name, x in visits.items()}))
    return KernelOutputs(weights)


def start_average(spec: KernelSpec, *tensors: Tensor) -> KernelOutputs:
    """Sets the weight average to the weights, unless it has started already."""
    view = _View(spec, KernelInputs.unflatten(spec, tensors))
    changed = averaging.start(view.w, view.slots)
    return KernelOutputs(view.store(*view.rounded(None, changed)))


def measure(spec: KernelSpec, *tensors: Tensor) -> Tensor:
    view = _View(spec, KernelInputs.unflatten(spec, tensors))
    return stages.measure(spec.config, view.w, view.dense_gradient()[0], view.slots, view.c, view.h)


def refresh(spec: KernelSpec, *tensors: Tensor) -> None:
    view = _View(spec, KernelInputs.unflatten(spec, tensors))
    changed = stages.refresh(spec.config, view.w, view.dense_gradient()[0], view.slots, view.c, view.h)
    view.store(*view.rounded(None, changed))


def evaluate(spec: KernelSpec, *tensors: Tensor) -> KernelOutputs:
    view = _View(spec, KernelInputs.unflatten(spec, tensors))
    return KernelOutputs(view.store(*view.rounded(*stages.evaluate(spec.config, view.w, view.slots, view.h))))


def resume(spec: KernelSpec, *tensors: Tensor) -> KernelOutputs:
    view = _View(spec, KernelInputs.unflatten(spec, tensors))
    return KernelOutputs(view.store(*view.rounded(*stages.resume(spec.config, view.w, view.slots, view.h))))


def receive_rows(static: tuple[Shape, Mode], handle: Tensor, ids: Tensor, values: Tensor) -> None:
    """Writes rows that another replica has computed."""
    shape, mode = static
    write(handle, sparse.put(read(handle, values.dtype, shape), ids, values, mode))
