"""The kernels: read a variable and its slots, run a function of `_update.stages` on all rows or on
some, write back.
"""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

from tf_optim._runtime import sparse
from tf_optim._runtime.chunks import for_each_chunk
from tf_optim._runtime.launch import read, run_if, write
from tf_optim._runtime.sparse import Rows
from tf_optim._runtime.spec import KernelInputs, KernelOutputs, KernelSpec, Walk
from tf_optim._runtime.views import View, viewing
from tf_optim._update import averaging, catch_up, coefficients, history, stages
from tf_optim._update.config import ANY_SIZE
from tf_optim._utils.mode import Mode
from tf_optim._utils.ordering import depends_on, finished
from tf_optim.rule import REFRESH_IN, Shape, Tensor


def update(spec: KernelSpec, *tensors: Tensor) -> KernelOutputs:
    """Takes one update step of one variable, or of a pack."""
    inputs = KernelInputs.unflatten(spec, tensors)
    if spec.by_rows and spec.config.catch_up:
        return _catch_up_and_update(spec, inputs)
    if spec.by_rows:
        return _update_by_rows(spec, inputs)
    if spec.walk is Walk.IN_CHUNKS:
        _update_all_in_chunks(spec, inputs, View.dense_gradient)
        return KernelOutputs([])

    with viewing(spec, tensors) as view:
        g, listed = view.dense_gradient()
        # In a step that XLA compiles whole, the writes must wait for the refresh, which reads the
        # old slots.
        if g is not None and REFRESH_IN in view.slots and spec.orders_writes:
            g = depends_on(g, view.slots[REFRESH_IN])
        w, changed = view.updated(g, listed)
        weights = view.store(*view.rounded(w, changed, listed))
        return KernelOutputs(weights, view.squared_norms(w))


def _update_all_in_chunks(
    spec: KernelSpec,
    inputs: KernelInputs,
    gradient: Callable[[View], tuple[Tensor | None, Tensor | None]],
) -> None:
    """Updates all rows of a variable with int8 state, which XLA would otherwise decode all
    at once.
    """
    numbers = coefficients.unpack(spec.config, inputs.coefficients, spec.shared)

    def update_chunk(ids: Tensor, is_last: Tensor) -> list[Tensor]:
        view = View(spec, inputs, ids, numbers)
        g, listed = gradient(view)
        w, changed = finished(view.rounded(*view.updated(g, listed), listed))
        # Every chunk must see the old value of a slot that all rows share.
        changed = dict(changed)
        for slot in spec.config.slots:
            if slot.name in changed and not slot.per_row:
                changed[slot.name] = tf.where(is_last, changed[slot.name], view.old[slot.name])
        view.store(w, changed)
        return []

    for_each_chunk(spec.config.shape[0], spec.chunk_rows, spec.mode, update_chunk)


def _update_by_rows(spec: KernelSpec, inputs: KernelInputs) -> KernelOutputs:
    assert isinstance(inputs.gradient, Rows)
    ids, g = inputs.gradient
    rows = View(spec, inputs, sparse.within(ids, *spec.span) if spec.span else ids)
    w, changed = rows.updated(g)
    places, stored_w, stored_slots = finished((rows.ids, *rows.rounded(w, changed)))
    rows.ids = places

    def move_all_rows() -> None:
        if spec.walk is Walk.IN_CHUNKS:
            _update_all_in_chunks(spec, inputs, View.empty_gradient)
            return
        view = View(spec, inputs, numbers=(rows.coefficients, rows.settings))
        w, changed = view.updated(*view.empty_gradient())
        view.store(*view.rounded(w, changed))

    if not spec.lazy:
        # The listed rows are computed from the old values, all rows move, and the listed ones are
        # replaced. Fused, these steps need copies of the table. XLA fuses nothing across a branch,
        # so the pass over the table is in one that is always taken.
        new_rows = [x for x in (stored_w, *stored_slots.values()) if x is not None]
        run_if(depends_on(tf.constant(True), ids, *new_rows), move_all_rows)
    return KernelOutputs(rows.store(stored_w, stored_slots), rows.squared_norms(w))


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
    in_float64 = coefficients.in_float64(config, inputs.coefficients, spec.shared)
    step = catch_up.this_step(config, rows.slots, rows.coefficients, in_float64)
    w, changed = catch_up.update(
        config,
        rows.w,
        g,
        rows.slots,
        rows.coefficients,
        rows.settings,
        missed,
        step,
        past.ring,
        swept,
    )
    if spec.mode.cpu:
        past = past.after(missed)
    # Nothing is written until everything has been read.
    places, stored_w, changed, entries = finished(
        (rows.ids, *rows.rounded(w, changed), past.entries_after(step))
    )
    rows.ids = places
    changed = {**changed, **past.with_entries(*entries)}
    return KernelOutputs(rows.store(stored_w, changed), rows.squared_norms(w))


def catch_up_all_rows(spec: KernelSpec, *tensors: Tensor) -> KernelOutputs:
    """Brings every row of a table up to date."""
    inputs = KernelInputs.unflatten(spec, tensors)
    config = spec.config
    past = _history(spec, inputs)
    numbers = coefficients.unpack(config, inputs.coefficients, spec.shared)
    by_place = catch_up.missed_numbers(config, past.since_each_place())
    visits = read(inputs.slots[history.VISITS], tf.float32, (ANY_SIZE, 2))

    def catch_up_rows(ids: Tensor | None) -> tuple[list[Tensor], Tensor]:
        """Returns the weights of a shard, and one new weight that later writes can wait for."""
        view = View(spec, inputs, ids, numbers)
        missed = tf.gather(by_place, history.places(view.slots[history.VISITS]))
        w, state = catch_up.missed_steps(config, view.w, view.slots, missed, view.coefficients.t)
        return view.store(*view.rounded(w, state)), tf.reshape(w, [-1])[0]

    def catch_up_chunk(ids: Tensor, is_last: Tensor) -> list[Tensor]:
        _, done = catch_up_rows(ids)
        return [done]

    if spec.walk is Walk.IN_CHUNKS:
        rows = tf.shape(visits, tf.int64)[0] if config.shape[0] is ANY_SIZE else config.shape[0]
        initial = [tf.zeros((), config.compute_dtype)]
        (done,) = for_each_chunk(rows, spec.chunk_rows, spec.mode, catch_up_chunk, initial)
        weights: list[Tensor] = []
    else:
        weights, done = catch_up_rows(None)

    # The rows must have read the visits before those are overwritten.
    up_to_date = history.visits(past.ring.now, tf.zeros_like(visits[:, 1]))
    write(inputs.slots[history.VISITS], depends_on(up_to_date, done))
    return KernelOutputs(weights)


def start_average(spec: KernelSpec, *tensors: Tensor) -> KernelOutputs:
    """Sets the weight average to the weights, unless it has started already."""
    with viewing(spec, tensors) as view:
        return KernelOutputs(view.store(*view.rounded(None, averaging.start(view.w, view.slots))))


def measure(spec: KernelSpec, *tensors: Tensor) -> KernelOutputs:
    """Returns a variable's terms of the sums in its rule's global reduction."""
    with viewing(spec, tensors) as view:
        g, _ = view.dense_gradient()
        sums = stages.measure(spec.config, view.w, g, view.slots, view.coefficients, view.settings)
        return KernelOutputs([], sums)


def refresh(spec: KernelSpec, *tensors: Tensor) -> None:
    """Takes the rule's occasional step."""
    with viewing(spec, tensors) as view:
        g, _ = view.dense_gradient()
        changed = stages.refresh(
            spec.config, view.w, g, view.slots, view.coefficients, view.settings
        )
        view.store(*view.rounded(None, changed))


def evaluate(spec: KernelSpec, *tensors: Tensor) -> KernelOutputs:
    """Puts the averaged weights in place of the training weights."""
    with viewing(spec, tensors) as view:
        w, changed = stages.evaluate(spec.config, view.w, view.slots, view.settings)
        return KernelOutputs(view.store(*view.rounded(w, changed)))


def resume(spec: KernelSpec, *tensors: Tensor) -> KernelOutputs:
    """Undoes `evaluate`, for a rule that can."""
    with viewing(spec, tensors) as view:
        w, changed = stages.resume(spec.config, view.w, view.slots, view.settings)
        return KernelOutputs(view.store(*view.rounded(w, changed)))


def receive_rows(static: tuple[Shape, Mode], handle: Tensor, ids: Tensor, values: Tensor) -> None:
    """Writes rows that another replica has computed."""
    shape, mode = static
    sparse.write_rows(handle, shape, ids, values, mode)
