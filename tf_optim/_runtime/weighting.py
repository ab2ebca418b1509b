"""Weighs the micro-batches of an accumulation, so that together they give the whole batch's
gradient.

Micro-batch i has the loss S_i / n_i, and the whole batch has ΣS_i / Σn_i. So its gradient is
Σn_i·g_i / Σn_i. Each n_i is taken relative to the first, which keeps the accumulator in the range
of the gradients, and makes equal weights exactly the plain mean.

A loss may have further terms with other n_i, such as a second output with another mask. Their Σn_i
is unknown until the last micro-batch, so each waits in a sum of its own.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_optim._runtime import accumulation
from tf_optim._runtime.gradients import sum_over_replicas
from tf_optim._runtime.launch import run_on_tables_if
from tf_optim._runtime.replicas import Gradients, Replicas
from tf_optim._runtime.sparse import Gradient, map_values
from tf_optim._state.optimizer_state import OptimizerState
from tf_optim._state.parameter import Parameter
from tf_optim._state.parameter_state import ACCUMULATOR
from tf_optim.arguments import NON_NEGATIVE
from tf_optim.rule import Tensor


class LossTerms(NamedTuple):
    """What `fit` knows of one micro-batch's loss.

    Each replica's gradient already counts by its share.
    """

    weights: Sequence[Tensor]  # the n_i of each term, over all replicas
    gradients: Sequence[Mapping[int, Gradient]]  # of each term but the first, by the variable's key


def weighted(
    state: OptimizerState,
    gradients: Mapping[Parameter, Gradient],
    weight: Any,
    terms: LossTerms | None,
) -> tuple[list[Mapping[Parameter, Gradient]], list[Tensor]]:
    """Returns one replica's arguments for `accumulate`, given the `weight` of `apply`."""
    if weight is not None:
        weight = _checked_weight(weight)
        total = weight
        if (
            state.num_replicas > 1
            and tf.distribute.has_strategy()
            and not tf.distribute.in_cross_replica_context()
        ):
            total = tf.distribute.get_replica_context().all_reduce("SUM", weight)
        if terms is None:
            gradients = _times(tf.math.divide_no_nan(weight, total), gradients)
        return [gradients], [total]
    if state.accumulation_steps == 1:
        return [gradients], []
    if terms is None:
        return [gradients], [tf.ones([], tf.float64)]
    sets = [gradients]
    for by_key in terms.gradients:
        reached = [
            parameter
            for parameter in gradients
            if id(parameter.value) in by_key and not parameter.overwritten
        ]
        sets.append({parameter: by_key[id(parameter.value)] for parameter in reached})
    return sets, [tf.cast(weight, tf.float64) for weight in terms.weights]


def _checked_weight(weight: Any) -> Tensor:
    if not tf.is_tensor(weight) or tf.executing_eagerly():
        number = weight.numpy() if tf.is_tensor(weight) else weight
        return tf.constant(NON_NEGATIVE.check("weight", number), tf.float64)
    if not weight.shape.is_compatible_with(()):
        raise ValueError(f"`weight` must be one number; got a tensor of shape {weight.shape}.")
    weight = tf.cast(weight, tf.float64)
    is_valid = (weight >= 0) & tf.math.is_finite(weight)
    with tf.control_dependencies(
        [tf.debugging.Assert(is_valid, ["`weight` must be in [0, inf); got", weight])]
    ):
        return tf.ensure_shape(weight, ())


def _times(share: Tensor, gradients: Mapping[Parameter, Gradient]) -> dict[Parameter, Gradient]:
    """Scales the gradients. A share of 0 also removes the NaN that is the mean of no examples."""

    def scale(values: Tensor) -> Tensor:
        return tf.math.multiply_no_nan(values, tf.cast(share, values.dtype))

    return {
        parameter: g if parameter.overwritten else map_values(scale, g)
        for parameter, g in gradients.items()
    }


class Tally:
    """The weights of one term of the loss, up to and including the present micro-batch.

    Attributes:
        ratio: the present micro-batch's weight, in units of the first weight that was not 0.
        total: at the last micro-batch, the sum of all their ratios.
    """

    def __init__(
        self, state: OptimizerState, replicas: Replicas, term: int, weight: Tensor, due: Tensor
    ) -> None:
        self._replicas = replicas
        self._variable = state.window.tally(term, state.scalars)
        # `excess` is Σ(ratio - 1). So zeros stand for equal weights.
        unit, excess = tf.unstack(replicas.read(self._variable))
        unit = tf.where(unit > 0, unit, weight)
        # If no micro-batch has any weight, the last one still brings the regularizers' gradient.
        self.ratio = tf.where(unit > 0, weight / unit, tf.cast(due, tf.float64))
        excess += self.ratio - 1.0
        self.total = state.accumulation_steps + excess
        self._next = tf.stack([unit, excess]) * tf.cast(~due, tf.float64)

    def commit(self) -> None:
        self._replicas.assign(self._variable, self._next)


def accumulate(
    state: OptimizerState,
    replicas: Replicas,
    gradients: Sequence[Gradients],
    weights: Sequence[Tensor],
    unscale: Tensor,
    finite: Tensor | None,
    due: Tensor,
) -> Tensor:
    """Adds a micro-batch, and returns the factor that turns the accumulators into the gradient once
    it is `due`.

    Args:
        gradients: Those of the whole loss, and then those of each further term in it.
        weights: The n_i of the first term, and then of each further one.
    """
    main = Tally(state, replicas, 0, weights[0], due)

    def add() -> None:
        accumulation.add(state, replicas, gradients[0], unscale * main.ratio)
        main.commit()

    run_on_tables_if(finite, add)
    for term in range(1, len(weights)):
        tally = Tally(state, replicas, term, weights[term], due)
        _accumulate_apart(state, replicas, term, gradients[term], tally, main, unscale, finite, due)
    return 1.0 / main.total


def _accumulate_apart(
    state: OptimizerState,
    replicas: Replicas,
    term: int,
    gradients: Gradients,
    tally: Tally,
    main: Tally,
    unscale: Tensor,
    finite: Tensor | None,
    due: Tensor,
) -> None:
    """Moves a term's gradient out of the accumulators, and back in with its own weights when that
    is `due`.
    """
    sums = state.window.sums(term, list(gradients))
    # Each replica gets the sum over all of them, and their accumulators will be added up.
    summed = sum_over_replicas(state, replicas, gradients)

    def move_out() -> None:
        accumulation.add(state, replicas, summed, -unscale * main.ratio / state.num_replicas)
        accumulation.add(state, replicas, summed, unscale * tally.ratio, into=sums)
        tally.commit()

    def move_in() -> None:
        values = {
            parameter: accumulation.copies(replicas, variable)
            for parameter, variable in sums.items()
        }
        factor = main.total / tally.total / state.num_replicas
        accumulators = {
            parameter: parameter.state.accumulators[ACCUMULATOR].value for parameter in sums
        }
        accumulation.add(state, replicas, values, factor, into=accumulators)
        for variable in sums.values():
            replicas.assign(variable, tf.zeros(variable.shape, variable.dtype))

    run_on_tables_if(finite, move_out)
    run_on_tables_if(due, move_in)
