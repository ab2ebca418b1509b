"""Gradient accumulation.

Each replica adds up its own gradients, so only update steps need an all-reduce.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import tensorflow as tf

from tf_optim._runtime import all_rows, budget, sparse
from tf_optim._runtime.gradients import sum_over_replicas
from tf_optim._runtime.launch import Job, launch, launch_all, read, run_on_tables_if, write
from tf_optim._runtime.replicas import Gradients, Replicas
from tf_optim._runtime.sparse import Masked, Rows
from tf_optim._state.listed_rows import LISTED
from tf_optim._state.optimizer_state import OptimizerState
from tf_optim._state.parameter import Parameter
from tf_optim._state.parameter_state import ACCUMULATOR
from tf_optim._update.stages import by_row
from tf_optim._utils.mode import Mode
from tf_optim._utils.ordering import depends_on
from tf_optim.rule import Shape, Tensor

# Under XLA, an update step has capacity for this many times the rows of its last micro-batch, for
# each micro-batch. XLA needs the bound before it sees the data; a step that exceeds it makes one
# pass over the whole table.
HEADROOM = 2

Static = tuple[Shape, tf.DType, Mode]


def is_last_micro_batch(state: OptimizerState, replicas: Replicas, finite: Tensor | None) -> Tensor:
    """Returns whether an update step is due. A micro-batch that is skipped does not count."""
    last = tf.equal(
        (replicas.read(state.scalars["iteration"].value) + 1) % state.accumulation_steps, 0
    )
    return last if finite is None else last & finite


def add(
    state: OptimizerState,
    replicas: Replicas,
    gradients: Gradients,
    scale: Tensor,
    into: Mapping[Parameter, tf.Variable] | None = None,
) -> None:
    """Adds the gradients times `scale` to the accumulators, or, without listing any row, `into`
    other variables.
    """
    dense = []
    rows = []
    for parameter, per_replica in gradients.items():
        variables = None if into is None else [into[parameter]]
        jobs = _jobs(
            state, replicas, parameter, variables, by_rows=isinstance(per_replica[0], Rows)
        )
        for job, g in zip(jobs, per_replica, strict=True):
            if isinstance(g, Rows):
                rows.append(replace(job, tensors=[scale, *g, *job.tensors]))
            else:
                dense.append(replace(job, tensors=[scale, g, *job.tensors]))
    launch_all(_add, dense)
    launch_all(_add_rows, rows)


def clear(state: OptimizerState, replicas: Replicas, parameters: Iterable[Parameter]) -> None:
    launch_all(
        _clear, [job for parameter in parameters for job in _jobs(state, replicas, parameter)]
    )


def update_and_clear(
    state: OptimizerState,
    replicas: Replicas,
    due: Tensor,
    last: Gradients,
    mean: Tensor,
    update: Callable[..., None],
) -> None:
    """If it is `due`, calls `update` with the accumulated gradients, summed over replicas, and
    clears them.

    It cannot return them instead, since a lazy table's come in one of two forms, which only the
    running step picks.

    Args:
        state: The optimizer's.
        replicas: Those that the step drives.
        due: Whether this is the last micro-batch.
        last: Its gradients, which have been added already.
        mean: The factor that `update` gets for the sums.
        update: Takes the sums, that factor, their norms or None, and the variables that are
            possibly unused.
    """
    # The tables that hand over only their listed rows.
    capacities = {}
    for parameter, per_replica in last.items():
        if isinstance(per_replica[0], Rows) and parameter.needs_listed_rows:
            capacities[parameter] = _capacities(state, replicas, parameter, per_replica)

    # A variable without a gradient in this micro-batch may have had one in an earlier one. A frozen
    # one's is dropped.
    absent = [
        parameter
        for parameter in state.parameters.values()
        if parameter not in last and not parameter.overwritten
    ]
    possibly_unused = dict.fromkeys(parameter for parameter in absent if parameter.trainable)
    lazy = set(capacities)
    for parameter in possibly_unused:
        if parameter.needs_listed_rows and LISTED in parameter.state.accumulators:
            lazy.add(parameter)

    def update_by_rows() -> None:
        local = {}
        for parameter in last:
            if parameter in capacities:
                local[parameter] = _drain_rows(state, replicas, parameter, capacities[parameter])
            else:
                local[parameter] = _read(replicas, parameter, ACCUMULATOR)
        gradients = sum_over_replicas(state, replicas, local)
        update(
            {**gradients, **_totals(replicas, possibly_unused, lazy)}, mean, None, possibly_unused
        )
        clear(
            state,
            replicas,
            [parameter for parameter in (*last, *absent) if parameter not in capacities],
        )

    def update_whole_tables() -> None:
        update(_totals(replicas, [*last, *possibly_unused], lazy), mean, None, possibly_unused)

    whole = [parameter for parameter in (*last, *possibly_unused) if parameter not in capacities]
    all_rows.catch_up(state, replicas, whole + all_rows.idle_averages(state, last), due)

    # Under XLA the capacities are fixed. A step with more rows falls back on a pass over the
    # tables.
    if not all(state.mode(parameter.value.device).dynamic for parameter in capacities):
        fit = replicas.everywhere(
            [_rows_fit(replicas, i, capacities, last) for i in range(len(replicas.local))]
        )
        overflows = due & ~fit
        all_rows.catch_up_if(overflows, state, replicas, capacities)
        updated = run_on_tables_if(overflows, update_whole_tables)
        run_on_tables_if(
            depends_on(overflows, updated), lambda: clear(state, replicas, [*last, *absent])
        )
        due &= fit
    run_on_tables_if(due, update_by_rows)


def _totals(
    replicas: Replicas, parameters: Collection[Parameter], lazy: Collection[Parameter]
) -> Gradients:
    """Returns whole accumulators, summed over replicas; for the `lazy` parameters, with the mask of
    their listed rows.
    """
    keys = [(parameter, ACCUMULATOR) for parameter in parameters]
    keys += [(parameter, LISTED) for parameter in parameters if parameter in lazy]
    sums = replicas.sum({key: _read(replicas, *key) for key in keys})

    totals = {}
    for parameter in parameters:
        totals[parameter] = sums[parameter, ACCUMULATOR]
        if parameter in lazy:
            totals[parameter] = list(map(Masked, sums[parameter, LISTED], totals[parameter]))
    return totals


def _capacities(
    state: OptimizerState, replicas: Replicas, parameter: Parameter, last: Sequence[sparse.Gradient]
) -> list[int | Tensor]:
    """Returns how many of its listed rows each replica can hand to the update step.

    Without XLA, that is all.
    """
    if state.mode(parameter.value.device).dynamic:
        return copies(replicas, parameter.state.accumulators[LISTED].count)
    return [_capacity(parameter, g, state.accumulation_steps) for g in last]


def _capacity(parameter: Parameter, last: sparse.Gradient, micro_batches: int) -> int | Tensor:
    size = HEADROOM * micro_batches * sparse.length(sparse.values_of(last))
    rows = parameter.info.shape[0]
    return min(size, rows) if isinstance(size, int) else tf.minimum(size, min(rows, tf.int32.max))


def _rows_fit(
    replicas: Replicas,
    replica: int,
    capacities: Mapping[Parameter, Sequence[int | Tensor]],
    last: Gradients,
) -> Tensor:
    """Returns whether the rows that the replica has listed are within its capacity, in
    all tables.
    """
    counts = [
        replicas.copies(table.state.accumulators[LISTED].count)[replica] for table in capacities
    ]
    with tf.device(counts[0].device):
        limits = tf.stack(
            [tf.cast(per_replica[replica], tf.int64) for per_replica in capacities.values()]
        )
        listed = tf.stack([read(count.handle, tf.int64, ()) for count in counts])
        # The pass over the tables that this answer may start must come after the model's lookups.
        gradients = [sparse.values_of(last[table][replica]) for table in capacities]
        return depends_on(tf.reduce_all(listed <= limits), *gradients)


def _drain_rows(
    state: OptimizerState,
    replicas: Replicas,
    parameter: Parameter,
    capacities: Sequence[int | Tensor],
) -> list[tf.IndexedSlices]:
    """Returns each replica's listed rows, and clears them."""
    drained = []
    jobs = _jobs(state, replicas, parameter, by_rows=True)
    for job, capacity in zip(jobs, capacities, strict=True):
        with tf.device(job.device):
            places = tf.cast(tf.range(capacity), tf.int64)
            ids, values = launch(_take_rows, job.static, [places, *job.tensors], job.mode)
            launch(_clear_rows, job.static, [ids, values, *job.tensors], job.mode)
            drained.append(
                tf.IndexedSlices(values, ids, tf.constant(parameter.info.shape, tf.int64))
            )
    return drained


def _read(replicas: Replicas, parameter: Parameter, name: str) -> list[Tensor]:
    return copies(replicas, parameter.state.accumulators[name].value)


def copies(replicas: Replicas, variable: tf.Variable) -> list[Tensor]:
    """Reads each replica's copy of a variable, on its device."""
    values = []
    for copy in replicas.copies(variable):
        with tf.device(copy.device):
            values.append(read(copy.handle, variable.dtype, tuple(variable.shape)))
    return values


def _jobs(
    state: OptimizerState,
    replicas: Replicas,
    parameter: Parameter,
    variables: Sequence[tf.Variable] | None = None,
    by_rows: bool = False,
) -> list[Job]:
    """Returns a job for each replica on the handles of `variables`: by default its sum, and
    `_Listed` if it has one.
    """
    config = parameter.config
    jobs = []
    if variables is None:
        variables = [
            *(accumulator.value for accumulator in parameter.state.accumulators.values()),
            *parameter.state.unsaved_variables,
        ]
    for on_replica in zip(*map(replicas.copies, variables), strict=True):
        mode = state.mode(on_replica[0].device)
        if not by_rows:
            mode = budget.for_tensor(mode, config.size, (_add, config.compute_dtype), config.shape)
        if mode.dynamic and (by_rows or mode.runs_as != "xla"):
            # These few operations are not worth a trace.
            mode = mode.inline
        handles = [variable.handle for variable in on_replica]
        jobs.append(
            Job(
                (config.shape, config.compute_dtype, mode),
                handles,
                on_replica[0].device,
                config.size,
                mode,
            )
        )
    return jobs


# The kernels.


class _Listed(NamedTuple):
    """The handles of a `ListedRows`."""

    mask: Tensor
    ids: Tensor
    length: Tensor


def _add(static: Static, scale: Tensor, g: Tensor, total: Tensor, *handles: Tensor) -> None:
    shape, dtype, _ = static
    write(total, read(total, dtype, shape) + tf.cast(g, dtype) * tf.cast(scale, dtype))
    if handles:
        listed = _Listed(*handles)
        rows = tf.constant(shape[0], tf.int64)
        write(listed.mask, tf.ones(shape[:1]))
        write(listed.ids, tf.range(rows))
        write(listed.length, rows)


def _add_rows(
    static: Static, scale: Tensor, ids: Tensor, values: Tensor, total: Tensor, *handles: Tensor
) -> None:
    shape, dtype, mode = static
    sums = sparse.read_rows(total, dtype, shape, ids, mode) + values * tf.cast(scale, dtype)
    sparse.write_rows(total, shape, ids, sums, mode)
    if not handles:
        return

    # Append the rows that are not in the mask yet to the list of ids.
    listed = _Listed(*handles)
    ids = tf.cast(ids, tf.int64)
    length = read(listed.length, tf.int64, ())
    is_new = (ids >= 0) & (sparse.read_rows(listed.mask, tf.float32, shape[:1], ids, mode) <= 0)
    ends = length + tf.cumsum(tf.cast(is_new, tf.int64))
    places = tf.where(is_new, ends - 1, tf.cast(sparse.NO_ROW, tf.int64))
    sparse.write_rows(listed.ids, shape[:1], places, ids, mode)
    write(listed.length, tf.concat([[length], ends], 0)[-1])

    ones = depends_on(tf.ones_like(ids, tf.float32), ends, places)
    sparse.write_rows(listed.mask, shape[:1], ids, ones, mode)


def _clear(static: Static, total: Tensor, *handles: Tensor) -> None:
    shape, dtype, _ = static
    write(total, tf.zeros(shape, dtype))
    if handles:
        write(_Listed(*handles).mask, tf.zeros(shape[:1]))
        write(_Listed(*handles).length, tf.zeros((), tf.int64))


def _take_rows(static: Static, places: Tensor, total: Tensor, *handles: Tensor) -> Rows:
    shape, dtype, mode = static
    listed = _Listed(*handles)
    ids = sparse.read_rows(listed.ids, tf.int64, shape[:1], places, mode)
    ids = tf.where(
        places < read(listed.length, tf.int64, ()), ids, tf.cast(sparse.NO_ROW, tf.int64)
    )
    values = sparse.read_rows(total, dtype, shape, ids, mode)
    return Rows(ids, tf.where(by_row(ids >= 0, values), values, 0.0))


def _clear_rows(
    static: Static, ids: Tensor, values: Tensor, total: Tensor, *handles: Tensor
) -> None:
    """Clears the rows that `_take_rows` has returned as `ids` and `values`."""
    shape, _, mode = static
    listed = _Listed(*handles)
    sparse.write_rows(total, shape, depends_on(ids, values), tf.zeros_like(values), mode)
    sparse.write_rows(listed.mask, shape[:1], ids, tf.zeros_like(ids, tf.float32), mode)
    write(listed.length, tf.zeros((), tf.int64))
