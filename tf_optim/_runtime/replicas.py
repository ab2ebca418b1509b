"""How a step meets `tf.distribute`.

The rest of the runtime sees a list of local copies and a sum.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

import tensorflow as tf

from tf_optim._runtime.launch import read, write
from tf_optim._runtime.sparse import NO_ROW, Gradient, Summand, append_rows, length
from tf_optim._state.packs import PackedSlot
from tf_optim._state.parameter import Parameter
from tf_optim._structure.variables import shape_of
from tf_optim._update.precision import HALF
from tf_optim._utils.scopes import (
    Strategy,
    current_strategy,
    local_replicas,
    spans_workers,
    strategy_of,
)
from tf_optim.rule import Tensor

Key = TypeVar("Key")
# Each variable's gradient on each local replica.
Gradients: TypeAlias = Mapping[Parameter, Sequence[Gradient]]


class Replicas:
    """One device. Subclasses stand for more; lists hold one item for each copy that this code
    drives.
    """

    local = range(1)  # the numbers of the replicas that this code drives
    spans_workers = False

    def copies(self, variable: tf.Variable) -> Sequence[tf.Variable]:
        """Returns a variable's copy on each local replica.

        A counter that was in use before the optimizer met its model may be mirrored though the
        model is not.
        """
        if (
            isinstance(variable, tf.distribute.DistributedValues)
            and not tf.distribute.has_strategy()
        ):
            return all_replicas(strategy_of(variable)).copies(variable)
        return (variable,)

    def zeros_like(self, x: Summand, replica: int) -> Summand:
        """Returns zeros on the device of a local replica.

        Those of a sparse gradient list no row.
        """
        if isinstance(x, tf.IndexedSlices):
            values = tf.zeros((0, *x.values.shape[1:]), x.dtype)
            ids = tf.zeros([0], x.indices.dtype)
            return tf.IndexedSlices(values, ids, x.dense_shape)
        return tf.zeros(x.shape, x.dtype)

    def read(self, variable: tf.Variable) -> Tensor:
        """Returns the value of a variable whose copies are equal."""
        if isinstance(variable, PackedSlot):
            return variable.taken_from(self.read(variable.buffer))
        return read(self.copies(variable)[0].handle, variable.dtype, shape_of(variable))

    def assign(self, variable: tf.Variable, value: Tensor) -> None:
        if isinstance(variable, PackedSlot):
            self.assign(variable.buffer, variable.put_into(self.read(variable.buffer), value))
            return
        for copy in self.copies(variable):
            with tf.device(copy.device):
                write(copy.handle, value)

    def sum(self, values: Mapping[Key, Sequence[Summand]]) -> Mapping[Key, Sequence[Summand]]:
        """Returns for each key, the sum over all replicas, on each copy. Sparse stays sparse."""
        return values

    def everywhere(self, flags: Sequence[Tensor]) -> Tensor:
        """Returns whether the flag is set on all replicas."""
        return flags[0]

    def maximum(self, values: Sequence[Tensor]) -> Tensor:
        return values[0]


class _InReplica(Replicas):
    """The calling replica alone, for a step compiled whole by XLA on GPUs, where `merge_call` is
    barred.
    """

    def __init__(self, context: tf.distribute.ReplicaContext) -> None:
        self.context = context

    def assign(self, variable: tf.Variable, value: Tensor) -> None:
        if not isinstance(variable, tf.distribute.DistributedValues | PackedSlot):
            raise RuntimeError(
                "XLA compiles this step per replica, so create the optimizer in the strategy's "
                "scope."
            )
        super().assign(variable, value)

    def _stacked(self, x: Tensor) -> Tensor:
        """Returns every replica's `x`.

        It takes a sum, because `all_gather` always needs `merge_call`.
        """
        replica = self.context.replica_id_in_sync_group
        parts = [
            tf.where(tf.equal(replica, i), x, tf.zeros_like(x))
            for i in range(self.context.num_replicas_in_sync)
        ]
        return self.context.all_reduce("SUM", tf.stack(parts))

    def sum(self, values: Mapping[Key, Sequence[Summand]]) -> Mapping[Key, Sequence[Summand]]:
        def gathered(g: tf.IndexedSlices) -> tf.IndexedSlices:
            return tf.IndexedSlices(
                *(tf.concat(tf.unstack(self._stacked(x)), 0) for x in (g.values, g.indices))
            )

        dense = [g for (g,) in values.values() if not isinstance(g, tf.IndexedSlices)]
        totals = iter(self.context.all_reduce("SUM", dense) if dense else ())
        return {
            key: [gathered(g) if isinstance(g, tf.IndexedSlices) else next(totals)]
            for key, (g,) in values.items()
        }

    def everywhere(self, flags: Sequence[Tensor]) -> Tensor:
        return tf.equal(self.context.all_reduce("SUM", tf.cast(~flags[0], tf.float32)), 0.0)

    def maximum(self, values: Sequence[Tensor]) -> Tensor:
        return tf.reduce_max(self._stacked(values[0]), axis=0)


class _CrossReplica(Replicas):
    """All of this process's replicas, driven from the cross-replica context."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self.strategy = strategy
        self.local = local_replicas(strategy)
        self.spans_workers = spans_workers(strategy)

    def zeros_like(self, x: Summand, replica: int) -> Summand:
        with tf.device(self.strategy.extended.worker_devices[replica]):
            return super().zeros_like(x, replica)

    def copies(self, variable: tf.Variable) -> Sequence[tf.Variable]:
        return tuple(self.strategy.experimental_local_results(variable))

    def _per_replica(self, values: Sequence[Gradient]) -> tf.distribute.DistributedValues:
        placed = []
        for device, x in zip(self.strategy.extended.worker_devices, values, strict=True):
            with tf.device(device):  # collectives take their devices from their inputs
                sparse = isinstance(x, tf.IndexedSlices)
                placed.append(tf.nest.map_structure(tf.identity, x, expand_composites=sparse))
        return self.strategy.experimental_distribute_values_from_function(
            lambda context: placed[context.replica_id_in_sync_group % len(placed)]
        )

    def sum(self, values: Mapping[Key, Sequence[Summand]]) -> Mapping[Key, Sequence[Summand]]:
        # A collective operation packs tensors of one type.
        by_type: dict[tf.DType, list[Key]] = {}
        for key, copies in values.items():
            by_type.setdefault(copies[0].dtype, []).append(key)

        totals = {}
        for keys in by_type.values():
            pairs = []  # of a value and where its sum goes
            for key in keys:
                first, *others = values[key]
                distributed = self._per_replica([_not_empty(first), *others])
                pairs.append((distributed, distributed))
            sums = self.strategy.extended.batch_reduce_to("SUM", pairs)
            for key, total in zip(keys, sums, strict=True):
                totals[key] = self.strategy.experimental_local_results(total)
        return {key: totals[key] for key in values}

    def everywhere(self, flags: Sequence[Tensor]) -> Tensor:
        if not self.spans_workers:
            return functools.reduce(tf.logical_and, flags)
        return tf.equal(
            self.sum({"unset": [tf.cast(~flag, tf.float32) for flag in flags]})["unset"][0], 0.0
        )

    def maximum(self, values: Sequence[Tensor]) -> Tensor:
        return tf.reduce_max(
            self.strategy.gather(self._per_replica([x[None] for x in values]), axis=0), axis=0
        )


class _OutsideRun(_CrossReplica):
    """The replicas for a call outside `strategy.run`.

    The first has the caller's values, and the others have zeros.
    """

    def maximum(self, values: Sequence[Tensor]) -> Tensor:
        return values[0]


def all_replicas(strategy: Strategy) -> Replicas:
    """Returns the replicas for work between steps. Use them inside the strategy's scope."""
    return _CrossReplica(strategy) if strategy else Replicas()


def _summable(parameter: Parameter, gradient: Tensor | tf.IndexedSlices) -> Gradient:
    """Returns a gradient in the form for a sum across replicas, which needs one type and must not
    overflow 16 bits.
    """
    dtype = parameter.config.compute_dtype
    if isinstance(gradient, tf.IndexedSlices):
        values = tf.cast(gradient.values, dtype)
        ids = tf.cast(gradient.indices, tf.int64)
        return tf.IndexedSlices(values, ids, tf.constant(parameter.info.shape, tf.int64))
    return tf.cast(gradient, dtype) if gradient.dtype in HALF else gradient


def _not_empty(gradient: Gradient) -> Gradient:
    """Pads an empty sparse gradient with one row.

    TensorFlow crashes in a sum of several that are all empty.
    """
    if not isinstance(gradient, tf.IndexedSlices) or gradient.indices.shape[0]:
        return gradient
    missing = tf.maximum(1 - length(gradient.indices), 0)
    values = append_rows(gradient.values, missing)
    values.set_shape((None, *gradient.values.shape[1:]))
    ids = tf.concat(
        [gradient.indices, tf.fill([missing], tf.cast(NO_ROW, gradient.indices.dtype))], 0
    )
    return tf.IndexedSlices(values, ids, gradient.dense_shape)


@dataclass(eq=False)
class _Opaque:
    """One replica's gradients, which `merge_call` must not look into."""

    sets: Sequence[Mapping[Parameter, Gradient]]


def _by_parameter(local: Sequence[Sequence[Mapping[Parameter, Gradient]]]) -> list[Gradients]:
    """Turns each replica's sets of gradients into sets that have a list for each parameter."""
    sets: list[Gradients] = []
    for per_replica in zip(*local, strict=True):
        merged = {}
        for parameter in per_replica[0]:
            merged[parameter] = [gradients[parameter] for gradients in per_replica]
        sets.append(merged)
    return sets


def run_on_replicas(
    strategy: Strategy, sets: Sequence[Mapping[Parameter, Gradient]], step: Callable[..., None]
) -> None:
    """Calls `step(replicas, *sets)` once for this process, with the gradients that each local
    replica has given.

    Outside `strategy.run`, the gradients stand for the sum.
    """
    current = current_strategy()
    if (
        current is not None
        and current is not strategy
        and (strategy or current.num_replicas_in_sync > 1)
    ):
        raise ValueError(
            "The variables were not created under the strategy that runs this step. "
            "Create the model inside `with strategy.scope():`."
        )
    if strategy is None:
        step(Replicas(), *_by_parameter([sets]))
        return

    sets = [
        {parameter: _summable(parameter, g) for parameter, g in gradients.items()}
        for gradients in sets
    ]
    if current is None or tf.distribute.in_cross_replica_context():
        _run_outside(strategy, sets, step)
    elif strategy.num_replicas_in_sync == 1:
        step(Replicas(), *_by_parameter([sets]))
    else:
        _run_merged(sets, step)


def _run_outside(
    strategy: tf.distribute.Strategy,
    sets: Sequence[Mapping[Parameter, Gradient]],
    step: Callable[..., None],
) -> None:
    """Runs a step that was called outside `strategy.run`, with zeros for all replicas but the
    first.
    """
    if spans_workers(strategy):
        raise RuntimeError("With several workers, call `apply` inside `strategy.run`.")
    with strategy.scope():
        replicas = _OutsideRun(strategy)
        local = [sets]
        for replica in range(1, len(replicas.local)):
            zeros = []
            for gradients in sets:
                zeros.append(
                    {
                        parameter: replicas.zeros_like(g, replica)
                        for parameter, g in gradients.items()
                    }
                )
            local.append(zeros)
        step(replicas, *_by_parameter(local))


def _run_merged(sets: Sequence[Mapping[Parameter, Gradient]], step: Callable[..., None]) -> None:
    """Runs a step once all replicas have come here, or else in each replica, where TensorFlow bars
    that.
    """
    has_merged = False

    def across(strategy: tf.distribute.Strategy, given: tf.distribute.DistributedValues) -> None:
        nonlocal has_merged
        has_merged = True
        local = [opaque.sets for opaque in strategy.experimental_local_results(given)]
        step(_CrossReplica(strategy), *_by_parameter(local))

    context = tf.distribute.get_replica_context()
    try:
        context.merge_call(across, args=(_Opaque(sets),))
    except RuntimeError as error:
        if has_merged or "merge_call" not in str(error):
            raise
        step(_InReplica(context), *_by_parameter([sets]))
