"""The kernels: read a variable and its slots, run a function of `update.stages` on all rows or on some, write back."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

from tf_optim._runtime import dataflow, sparse
from tf_optim._runtime.launch import read, when, write
from tf_optim._runtime.sparse import Rows
from tf_optim._runtime.spec import KernelInputs, KernelOutputs, KernelSpec
from tf_optim._runtime.views import View, viewing
from tf_optim._update import averaging, catch_up, coefficients, history, stages
from tf_optim._update.config import ANY_SIZE
from tf_optim._utils.mode import Mode
from tf_optim.rule import REFRESH_IN, Shape, Tensor


def update(spec: KernelSpec, *tensors: Tensor) -> KernelOutputs:
    """One update step of one variable, or of a pack."""
    inputs = KernelInputs.unflatten(spec, tensors)
    if spec.by_rows:
        return _catch_up_and_update(spec, inputs) if spec.config.catch_up else _update_by_rows(spec, inputs)
    if spec.chunk_rows:
        _update_all_in_chunks(spec, inputs, View.dense_gradient)
        return KernelOutputs([])
    with viewing(spec, tensors) as view:
        g, listed = view.dense_gradient()
        # In a step that XLA compiles whole, the writes must wait for the refresh, which reads the old slots.
        if g is not None and REFRESH_IN in view.slots and spec.orders_writes:
            g = tf.where(dataflow.never(view.c.t, [view.slots[REFRESH_IN]]), tf.zeros_like(g), g)
        w, changed = view.updated(g, listed)
        return KernelOutputs(view.store(*view.rounded(w, changed, listed)), view.squared_norms(w))


def _update_all_in_chunks(
    spec: KernelSpec, inputs: KernelInputs, gradient: Callable[[View], tuple[Tensor | None, Tensor | None]]
) -> None:
    """For quantized state, which XLA's CPU compiler would otherwise hold in float32 for the whole tensor."""
    assert spec.chunk_rows
    rows, size = spec.config.shape[0], spec.chunk_rows
    numbers = coefficients.unpack(spec.config, inputs.coefficients, spec.shared)

    def turn(start: Tensor) -> list[Tensor]:
        view = View(spec, inputs, sparse.within(start + tf.range(size), 0, rows), numbers)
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
    rows = View(spec, inputs, sparse.within(ids, *spec.span) if spec.span else ids)
    w, changed = rows.updated(g)
    new = rows.rounded(w, changed)

    def move_all_rows() -> None:
        if spec.chunk_rows:
            _update_all_in_chunks(spec, inputs, View.empty_gradient)
            return
        view = View(spec, inputs, numbers=(rows.c, rows.h))
        view.store(*view.rounded(*view.updated(*view.empty_gradient())))

    if not spec.lazy:
        # The listed rows are computed from the old values, all rows move, and the listed ones are replaced. Fused,
        # these steps need copies of the table. XLA fuses nothing across a branch, so the pass over the table is in
        # one. Its condition is always true; it reads the new rows only so that XLA computes them before the pass.
        when(~dataflow.never(rows.c.t, [x for x in (new[0], *new[1].values()) if x is not None]), move_all_rows)()
    return KernelOutputs(rows.store(*new), rows.squared_norms(w))


def _history(spec: KernelSpec, inputs: KernelInputs) -> history.History:
    slots = [slot for slot in spec.config.slots if slot.name in history.SLOTS and not slot.per_row]
    values = {slot.name: read(inputs.slots[slot.name], slot.dtype, slot.shape) for slot in slots}
    return history.History(spec.config.shape[0], values)


def _catch_up_and_update(spec: KernelSpec, inputs: KernelInputs) -> KernelOutputs:
    assert isinstance(inputs.gradient, Rows)
    config = spec.config
    past = _history(spec, inputs)
    (ids, g), swept = sparse.with_range(inputs.gradient, past.swept_rows(), config.shape[0])
    rows = View(spec, inputs, sparse.within(ids, *spec.span) if spec.span else ids)
    missed = catch_up.missed_numbers(config, past.since(history.places(rows.slots[history.VISITS])))
    step = catch_up.this_step(config, coefficients.in_float64(config, inputs.coefficients, spec.shared))
    w, changed = catch_up.update(config, rows.w, g, rows.slots, rows.c, rows.h, missed, step, past.ring, swept)
    changed = {**changed, **past.after(missed).with_step(step)}
    return KernelOutputs(rows.store(*rows.rounded(w, changed)), rows.squared_norms(w))


def catch_up_all_rows(spec: KernelSpec, *tensors: Tensor) -> KernelOutputs:
    """Brings every row of a table up to date."""
    inputs = KernelInputs.unflatten(spec, tensors)
    config = spec.config
    past = _history(spec, inputs)
    numbers = coefficients.unpack(config, inputs.coefficients, spec.shared)
    by_place = catch_up.missed_numbers(config, past.since_each_place())

    def catch_up_rows(ids: Tensor | None) -> tuple[list[Tensor], Tensor]:
        view = View(spec, inputs, ids, numbers)
        missed = tf.gather(by_place, history.places(view.slots[history.VISITS]))
        w, state = catch_up.missed_steps(config, view.w, view.slots, missed)
        return view.store(*view.rounded(w, state)), tf.reshape(w, [-1])[0]

    visits = read(inputs.slots[history.VISITS], tf.float32, (ANY_SIZE, 2))
    rows = config.shape[0]
    if rows is ANY_SIZE:
        rows = tf.shape(visits, tf.int64)[0]

    def chunk(start: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        if spec.mode.runs_as == "xla":
            ids = sparse.within(start + tf.range(spec.chunk_rows, dtype=tf.int64), 0, rows)
        else:
            ids = tf.range(start, tf.minimum(start + spec.chunk_rows, rows))
        return start + spec.chunk_rows, catch_up_rows(ids)[1]

    if spec.chunk_rows:
        first = tf.zeros((), tf.int64), tf.zeros((), config.compute_dtype)
        weights: list[Tensor] = []
        done = tf.while_loop(lambda start, _: start < rows, chunk, first)[1]
    else:
        weights, done = catch_up_rows(None)

    # XLA would copy the visits if it could overwrite them before the rows have read them.
    up_to_date = history.visits(past.ring.now, tf.zeros_like(visits[:, 1]))
    write(inputs.slots[history.VISITS], tf.where(dataflow.never(numbers[0].t, [done]), visits, up_to_date))
    return KernelOutputs(weights)


def start_average(spec: KernelSpec, *tensors: Tensor) -> KernelOutputs:
    """Sets the weight average to the weights, unless it has started already."""
    with viewing(spec, tensors) as view:
        return KernelOutputs(view.store(*view.rounded(None, averaging.start(view.w, view.slots))))


def measure(spec: KernelSpec, *tensors: Tensor) -> KernelOutputs:
    with viewing(spec, tensors) as view:
        g = view.dense_gradient()[0]
        return KernelOutputs([], stages.measure(spec.config, view.w, g, view.slots, view.c, view.h))


def refresh(spec: KernelSpec, *tensors: Tensor) -> None:
    with viewing(spec, tensors) as view:
        changed = stages.refresh(spec.config, view.w, view.dense_gradient()[0], view.slots, view.c, view.h)
        view.store(*view.rounded(None, changed))


def evaluate(spec: KernelSpec, *tensors: Tensor) -> KernelOutputs:
    with viewing(spec, tensors) as view:
        return KernelOutputs(view.store(*view.rounded(*stages.evaluate(spec.config, view.w, view.slots, view.h))))


def resume(spec: KernelSpec, *tensors: Tensor) -> KernelOutputs:
    with viewing(spec, tensors) as view:
        return KernelOutputs(view.store(*view.rounded(*stages.resume(spec.config, view.w, view.slots, view.h))))


def receive_rows(static: tuple[Shape, Mode], handle: Tensor, ids: Tensor, values: Tensor) -> None:
    """Writes rows that another replica has computed."""
    shape, mode = static
    sparse.write_rows(handle, shape, ids, values, mode)
