"""How a step meets `tf.distribute`. The rest of the engine sees a list of local copies and a sum."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import tensorflow as tf

from ..rule import Tensor
from ..scopes import Strategy, current_strategy, spans_workers
from .launch import read, write

Raw: TypeAlias = Tensor | tf.IndexedSlices


class Replicas:
    """One device. Subclasses stand for more; lists hold one item for each copy that this code drives."""

    def copies(self, variable: tf.Variable) -> Sequence[tf.Variable]:
        return (variable,)

    def read(self, variable: tf.Variable) -> Tensor:
        """The value of a variable whose copies are equal."""
        return read(self.copies(variable)[0].handle, variable.dtype, tuple(variable.shape))

    def assign(self, variable: tf.Variable, value: Tensor) -> None:
        for copy in self.copies(variable):
            with tf.device(copy.device):
                write(copy.handle, value)

    def sum(self, gradients: Sequence[Sequence[Raw]]) -> list[Sequence[Raw]]:
        """For each variable, the sum of all replicas' gradients, on each copy. Sparse stays sparse."""
        return list(gradients)

    def everywhere(self, flags: Sequence[Tensor]) -> Tensor:
        """Whether the flag is set on all replicas."""
        return flags[0]

    def maximum(self, values: Sequence[Tensor]) -> Tensor:
        return values[0]


class _InReplica(Replicas):
    """The calling replica alone, for a step compiled whole by XLA on GPUs, where `merge_call` is barred."""

    def __init__(self, context: tf.distribute.ReplicaContext) -> None:
        self.context = context

    def _stacked(self, x: Tensor) -> Tensor:
        """Every replica's `x`, by a sum: `all_gather` always needs `merge_call`."""
        own = self.context.replica_id_in_sync_group
        parts = [tf.where(tf.equal(own, i), x, tf.zeros_like(x)) for i in range(self.context.num_replicas_in_sync)]
        return self.context.all_reduce("SUM", tf.stack(parts))

    def sum(self, gradients: Sequence[Sequence[Raw]]) -> list[Sequence[Raw]]:
        def gathered(g: tf.IndexedSlices) -> tf.IndexedSlices:
            return tf.IndexedSlices(*(tf.concat(tf.unstack(self._stacked(x)), 0) for x in (g.values, g.indices)))

        dense = [g for (g,) in gradients if not isinstance(g, tf.IndexedSlices)]
        totals = iter(self.context.all_reduce("SUM", dense) if dense else ())
        return [[gathered(g) if isinstance(g, tf.IndexedSlices) else next(totals)] for (g,) in gradients]

    def everywhere(self, flags: Sequence[Tensor]) -> Tensor:
        return tf.equal(self.context.all_reduce("SUM", tf.cast(~flags[0], tf.float32)), 0.0)

    def maximum(self, values: Sequence[Tensor]) -> Tensor:
        return tf.reduce_max(self._stacked(values[0]), axis=0)


class CrossReplica(Replicas):
    """All of this process's replicas, driven from the cross-replica context."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self.strategy = strategy

    def copies(self, variable: tf.Variable) -> Sequence[tf.Variable]:
        return tuple(self.strategy.experimental_local_results(variable))

    def _spread(self, values: Sequence[Raw]) -> Any:
        placed = []
        for device, x in zip(self.strategy.extended.worker_devices, values, strict=True):
            with tf.device(device):  # collectives take their devices from their inputs
                sparse = isinstance(x, tf.IndexedSlices)
                placed.append(tf.nest.map_structure(tf.identity, x, expand_composites=sparse))
        return self.strategy.experimental_distribute_values_from_function(
            lambda context: placed[context.replica_id_in_sync_group % len(placed)]
        )

    def sum(self, gradients: Sequence[Sequence[Raw]]) -> list[Sequence[Raw]]:
        if not gradients:
            return []
        values = [self._spread(shares) for shares in gradients]
        totals = self.strategy.extended.batch_reduce_to("SUM", [(x, x) for x in values])
        return [self.strategy.experimental_local_results(total) for total in totals]

    def everywhere(self, flags: Sequence[Tensor]) -> Tensor:
        if not spans_workers(self.strategy):
            return functools.reduce(tf.logical_and, flags)
        return tf.equal(self.sum([[tf.cast(~flag, tf.float32) for flag in flags]])[0][0], 0.0)

    def maximum(self, values: Sequence[Tensor]) -> Tensor:
        return tf.reduce_max(self.strategy.gather(self._spread([x[None] for x in values]), axis=0), axis=0)


@dataclass(eq=False)
class _Share:
    """One replica's argument, opaque to `merge_call`."""

    value: Any


def drive(strategy: Strategy, share: Any, idle: Callable[[], Any], step: Callable[[Replicas, list[Any]], None]) -> None:
    """Calls `step` once for this process, with the `share` of each local replica.

    Outside `strategy.run`, `share` stands for the sum, and the other replicas get `idle()`.
    """
    current = current_strategy()
    if current is not None and current is not strategy and (strategy or current.num_replicas_in_sync > 1):
        raise ValueError(
            "The variables were not created under the strategy that runs this step. "
            "Create the model inside `with strategy.scope():`."
        )
    if strategy is None:
        return step(Replicas(), [share])
    if current is None or tf.distribute.in_cross_replica_context():
        if spans_workers(strategy):
            raise RuntimeError("With several workers, call `apply` inside `strategy.run`.")
        with strategy.scope():
            return step(CrossReplica(strategy), [share, *(idle() for _ in strategy.extended.worker_devices[1:])])
    if strategy.num_replicas_in_sync == 1:
        return step(Replicas(), [share])

    merged = False

    def across(strategy: tf.distribute.Strategy, shares: Any) -> None:
        nonlocal merged
        merged = True
        step(CrossReplica(strategy), [each.value for each in strategy.experimental_local_results(shares)])

    context = tf.distribute.get_replica_context()
    try:
        context.merge_call(across, args=(_Share(share),))
    except RuntimeError as error:
        if merged or "merge_call" not in str(error):
            raise
        step(_InReplica(context), [share])
    return None
