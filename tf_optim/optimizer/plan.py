"""What an optimizer does with each variable, as plain data."""

from __future__ import annotations

from collections import Counter
from typing import Any

import tensorflow as tf

from tf_optim._keras_versions import is_a
from tf_optim._runtime.sharding import shard_bytes
from tf_optim._state.listed_rows import ID_BYTES, LISTED
from tf_optim._state.optimizer_state import OptimizerState
from tf_optim._state.parameter import Parameter
from tf_optim._structure.layers import all_layers
from tf_optim._structure.variables import key, weights_of
from tf_optim._utils.scheduled import value_at
from tf_optim._utils.scopes import local_replicas
from tf_optim.optimizer import building
from tf_optim.rule import MatrixView


def _short(device: str) -> str:
    spec = tf.DeviceSpec.from_string(device)
    return f"{spec.device_type}:{spec.device_index}"


def _bytes_by_device(parameter: Parameter) -> dict[str, int]:
    strategy = parameter.strategy
    devices = strategy.extended.worker_devices if strategy else [parameter.value.device]

    # Every replica has its own accumulators.
    accumulators = 0
    for slot in parameter.accumulator_specs:
        accumulators += slot.bytes
        if slot.name == LISTED:
            accumulators += ID_BYTES * slot.shape[0]

    sizes = Counter(dict.fromkeys(map(_short, devices), accumulators))
    for replica, device in zip(local_replicas(strategy), devices, strict=True):
        for shard in parameter.shards:
            if shard.owner in (None, replica):
                sizes[_short(device)] += shard_bytes(parameter.config, shard)
    return {device: size for device, size in sizes.items() if size or not parameter.sharded}


def describe(state: OptimizerState) -> list[dict[str, Any]]:
    """Returns a line for each variable.

    Before `build`, it takes those that the optimizer knows of, and creates nothing.
    """
    parameters = state.parameters.values()
    if not parameters:
        variables = state.default_variables()
        if not variables:
            raise ValueError(
                "The optimizer knows no variables yet: call `build(model.trainable_variables)` "
                "first."
            )
        parameters = building.preview(state, variables)
    rates = state.learning_rates().numpy().tolist()
    names = state.groups.names
    in_embeddings = _in_embeddings(state.groups.model)
    return [_line(state, parameter, rates, names, in_embeddings) for parameter in parameters]


def _in_embeddings(model: Any) -> set[int]:
    """Returns the keys of the variables of a model's `Embedding` layers."""
    layers = [] if model is None else all_layers(model)
    embeddings = [layer for layer in layers if is_a(layer, "layers.Embedding")]
    return {key(variable) for layer in embeddings for variable in weights_of(layer)}


def _is_exact(parameter: Parameter, in_embeddings: set[int]) -> bool:
    """Returns whether a variable gets the result of the default mode.

    With `catch_up`, that depends on how it is read, which only a step tells for certain.
    """
    if not parameter.config.catch_up:
        return not parameter.is_set_lazy
    if parameter.lookups.are_exact is None:
        return key(parameter.variable) in in_embeddings or parameter.info.is_position
    return parameter.lookups.are_exact


def _line(
    state: OptimizerState,
    parameter: Parameter,
    rates: list[float],
    group_names: list[str],
    in_embeddings: set[int],
) -> dict[str, Any]:
    options = parameter.options
    groups = state.groups.groups
    has_own_rate = options.group < len(groups) and groups[options.group].lr is not None
    weight_decay = value_at(options.settings["weight_decay"], state.scalars["iteration"])
    static = dict(parameter.config.static_settings)
    view = static.get("matrix")
    sizes = _bytes_by_device(parameter)

    # Only the first axis is ever split.
    split = [1] * len(parameter.info.shape)
    if split:
        split[0] = len(parameter.shards)

    return {
        "path": parameter.info.path,
        "shape": parameter.info.shape,
        "dtype": parameter.value.dtype.name,
        "weights": parameter.config.size,
        "group": group_names[options.group],
        "rule": static.get("rule", options.algorithm.label),
        "kind": parameter.info.kind,
        "matrix": view.sizes if isinstance(view, MatrixView) else None,
        "depth": options.depth,
        "lr_scale": 1.0 if has_own_rate else options.lr_scale,
        "learning_rate": rates[options.rate_index] * options.lr_scale,
        "weight_decay": float(weight_decay or 0.0),
        "weight_decay_mode": options.settings["weight_decay_mode"],
        "lazy": parameter.is_set_lazy,
        "catch_up": parameter.config.catch_up,
        "exact": _is_exact(parameter, in_embeddings),
        "unlisted_rows": parameter.config.unlisted_rows,
        "state": [slot.name for slot in parameter.specs],
        "split": tuple(split),
        "devices": list(sizes),
        "bytes": sum(sizes.values()),
        "bytes_by_device": sizes,
    }
