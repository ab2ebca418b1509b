"""Decides which replica holds which shard of the state (ZeRO stage 1)."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tf_optim._state.parameter import Parameter
from tf_optim._state.parameter_state import Shard
from tf_optim._update.config import StaticConfig

# A tensor is split when it is more than this share of what one replica should hold. Whole tensors
# are dealt out largest first, so no replica exceeds an even share by more than that.
DOMINANT = 0.2


def shard_bytes(config: StaticConfig, shard: Shard) -> int:
    """Returns the size of a shard's slots."""
    return sum(slot._replace(shape=shard.shape_of(slot)).bytes for slot in config.slots)


def assign_shards(new: Sequence[Parameter], existing: Iterable[Parameter]) -> None:
    """Sets the `shards` of the `new` parameters, given what the `existing` ones hold on each
    replica.
    """
    strategy = new[0].strategy
    if strategy is None or strategy.num_replicas_in_sync == 1:
        return
    count = strategy.num_replicas_in_sync
    loads = [0] * count

    def add_load(parameter: Parameter) -> None:
        for shard in parameter.shards:
            if shard.owner is not None:
                loads[shard.owner] += shard_bytes(parameter.config, shard)

    for parameter in existing:
        add_load(parameter)
    sizes = {parameter: shard_bytes(parameter.config, Shard()) for parameter in new}
    even_share = (sum(sizes.values()) + sum(loads)) / count
    for parameter, size in sorted(sizes.items(), key=lambda item: -item[1]):
        config = parameter.config
        # A global reduction measures each variable in one kernel, which needs all of its slots.
        if (
            size > DOMINANT * even_share
            and config.rowwise
            and not config.rule.reduction
            and config.shape[0] >= count
        ):
            edges = [config.shape[0] * i // count for i in range(count + 1)]
            parameter.shards = [Shard(i, (edges[i], edges[i + 1])) for i in range(count)]
        elif size:  # a variable without slots is updated everywhere
            parameter.shards = [Shard(loads.index(min(loads)))]
        add_load(parameter)
