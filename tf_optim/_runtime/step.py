"""One call of `apply`, from checked gradients to counters."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import tensorflow as tf

from tf_optim._runtime import (
    accumulation,
    all_rows,
    bad_rows,
    monitoring,
    overwrite,
    skipping,
    weighting,
    workers,
)
from tf_optim._runtime.gradients import gradient_norms, merge_repeated_rows, sum_over_replicas
from tf_optim._runtime.launch import run_if
from tf_optim._runtime.loss_scaling import DynamicLossScale
from tf_optim._runtime.replicas import Gradients, Replicas
from tf_optim._runtime.sparse import Rows
from tf_optim._runtime.step_numbers import StepNumbers
from tf_optim._runtime.updates import UpdateStep
from tf_optim._state.optimizer_state import OptimizerState
from tf_optim._state.parameter import Parameter
from tf_optim.rule import Tensor


def apply_step(
    state: OptimizerState,
    rates: Tensor,
    loss_scale: DynamicLossScale | None,
    weights: Sequence[Tensor],
    replicas: Replicas,
    gradients: Gradients,
    *terms: Gradients,
) -> None:
    """Runs the stages of a step, in order.

    `_update.stages.update_parameter` is what a kernel then does to one tensor. `weights` and
    `terms` are for an accumulation, and described in `weighting`.
    """
    state.note_trace()
    settings = state.settings
    accumulating = state.accumulation_steps > 1
    guarded = bool(settings["skip_nonfinite"] or loss_scale or state.num_replicas > 1)
    needs_norms = bool(settings["clipnorm"] or settings["global_clipnorm"] or state.monitor)

    # 1. Check what only a running step can tell, and set aside the variables that are overwritten
    # instead of trained.
    workers.assert_in_step(replicas, state.scalars["iteration"].value, state.num_replicas)
    bad_rows.record(state, replicas, gradients)
    gradients, new_values = overwrite.separate(replicas, gradients)
    for table in all_rows.tables_in(gradients):
        table.lookups.note_step(gradients[table])

    # 2. Sum across replicas, which an accumulation leaves to its last micro-batch, and merge
    # repeated rows.
    if accumulating:
        gradients = merge_repeated_rows(state, replicas, gradients)
    else:
        gradients = sum_over_replicas(state, replicas, gradients)

    # 3. Decide whether to skip, once for all variables and replicas.
    unscale = 1.0 / loss_scale.read(replicas) if loss_scale else tf.ones([], tf.float64)
    norms = None
    finite = None  # None: the step is never skipped
    if guarded:
        if not accumulating:
            norms = gradient_norms(state, replicas, gradients)
        finite = skipping.all_finite(
            state, replicas, gradients, norms, unscale, new_values.values()
        )

    # 4. Update, or accumulate and update at the last micro-batch.
    def update(
        gradients: Gradients,
        unscale: Tensor,
        norms: Tensor | None = None,
        possibly_unused: Collection[Parameter] = (),
    ) -> None:
        if norms is None and (needs_norms or possibly_unused):
            norms = gradient_norms(state, replicas, gradients)
        # Learning rates, clipping factors and bias corrections.
        numbers = StepNumbers(state, replicas, list(gradients), rates, unscale, norms)
        step = UpdateStep(state, replicas, gradients, numbers, norms, possibly_unused)
        step.reduce_globally()  # Prodigy's estimate
        step.refresh_preconditioners()  # Soap's bases
        # Clip, decay, the rule, Lookahead, and the weight average where it can be fused.
        step.update_weights()
        step.apply_constraints()
        step.update_other_averages()
        if state.monitor:
            monitoring.record(state.monitor, step)

    due = None
    if accumulating:
        due = accumulation.is_last_micro_batch(state, replicas, finite)
        mean = weighting.accumulate(
            state, replicas, [gradients, *terms], weights, unscale, finite, due
        )
        accumulation.update_and_clear(state, replicas, due, gradients, mean, update)
    else:
        dense = [
            parameter for parameter, copies in gradients.items() if not isinstance(copies[0], Rows)
        ]
        whole = dense + all_rows.idle_averages(state, gradients)
        all_rows.catch_up(state, replicas, whole, True if finite is None else finite)
        run_if(finite, update, gradients, unscale, norms)
    overwrite.assign(state, replicas, new_values, finite, due)

    # 5. Count the step or the skip, and adjust the loss scale.
    iteration = state.scalars["iteration"].value
    taken = 1 if finite is None else tf.cast(finite, tf.int64)
    replicas.assign(iteration, replicas.read(iteration) + taken)
    if finite is not None:
        skipping.count(state, replicas, finite, loss_scale)
