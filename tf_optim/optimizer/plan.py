"""What an optimizer does with each variable, as plain data."""

from __future__ import annotations

from collections import Counter
from typing import Any

import tensorflow as tf

from tf_optim._runtime.sharding import shard_bytes
from tf_optim._state.listed_rows import ID_BYTES, LISTED
from tf_optim._state.optimizer_state import OptimizerState
from tf_optim._state.parameter import Parameter
from tf_optim._utils.scheduled import value_at
from tf_optim._utils.scopes import local_replicas
from tf_optim.optimizer import building
from tf_optim.rule import MatrixView


def _short(device: str) -> str:
    spec = tf.DeviceSpec.from_string(device)
    return f"{spec.device_type}:{spec.device_index}"


def _bytes_by_device(parameter: Parameter) -> dict[str, int]:
    strategy = parameter.strategy
    devices = [_short(d) for d in (strategy.extended.worker_devices if strategy else [parameter.value.device])]
    accumulators = sum(
        slot.bytes + ID_BYTES * slot.shape[0] if slot.name == LISTED else slot.bytes
        for slot in parameter.accumulator_specs
    )
    sizes = Counter(dict.fromkeys(devices, accumulators))
    for replica, device in zip(local_replicas(strategy), devices, strict=True):
        own = (shard for shard in parameter.shards if shard.owner in (None, replica))
        sizes[device] += sum(shard_bytes(parameter.config, shard) for shard in own)
    return {device: size for device, size in sizes.items() if size or not parameter.sharded}


def describe(state: OptimizerState) -> list[dict[str, Any]]:
    """Before `build`, this describes the variables that the optimizer knows of, and creates nothing."""
    parameters = list(state.parameters.values())
    if not parameters:
        variables = state.default_variables()
        if not variables:
            raise ValueError("The optimizer knows no variables yet: call `build(model.trainable_variables)` first.")
        parameters = building.preview(state, variables)
    rates, names = state.learning_rates().numpy().tolist(), state.groups.names
    lines = []
    for parameter in parameters:
        options, shape, sizes = parameter.options, parameter.info.shape, _bytes_by_device(parameter)
        static = dict(parameter.config.static_settings)
        absolute = options.group < len(state.groups.groups) and state.groups.groups[options.group].lr is not None
        lines.append(
            {
                "path": parameter.info.path,
                "shape": shape,
                "dtype": parameter.value.dtype.name,
                "weights": parameter.config.size,
                "group": names[options.group],
                "rule": static.get("rule", options.algorithm.label),
                "kind": parameter.info.kind,
                "matrix": view.sizes if isinstance(view := static.get("matrix"), MatrixView) else None,
                "depth": options.depth,
                "lr_scale": 1.0 if absolute else options.lr_scale,
                "learning_rate": rates[options.rate_index] * options.lr_scale,
                "weight_decay": float(value_at(options.settings["weight_decay"], state.scalars["iteration"]) or 0.0),
                "weight_decay_mode": options.settings["weight_decay_mode"],
                "lazy": parameter.is_set_lazy,
                "catch_up": parameter.config.catch_up,
                "unlisted_rows": parameter.config.unlisted_rows,
                "state": [slot.name for slot in parameter.specs],
                "split": (len(parameter.shards), *[1] * (len(shape) - 1))[: len(shape)],
                "devices": list(sizes),
                "bytes": sum(sizes.values()),
                "bytes_by_device": sizes,
            }
        )
    return lines
