"""Turns the arguments and configs of Keras 2's optimizers into those of ours."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import tf_keras

from tf_optim._keras_versions import KERAS_2_MARK
from tf_optim.optimizer import Optimizer
from tf_optim.registry import is_built_in

_LEGACY = "It belongs to Keras 2's legacy classes."
_REFUSED = {
    "decay": f"{_LEGACY} Pass `learning_rate=InverseTimeDecay(learning_rate, 1, decay)`.",
    "gradient_aggregator": f"{_LEGACY} Override `aggregate_gradients` in a subclass.",
    "gradient_transformers": f"{_LEGACY} Override `apply_gradients` in a subclass.",
    "mesh": "DTensor is not supported. `shard_state=True` divides the state among replicas.",
}
FIXED_SCALE = (
    "A training step of Keras 2 does not apply a fixed loss scale that the optimizer holds. Wrap "
    "it in `keras2.LossScaleOptimizer(optimizer, dynamic=False, initial_scale=...)`."
)


def for_engine(
    cls: type[Optimizer], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Sequence[Any], dict[str, Any]]:
    """Returns the arguments for `cls` that mean what these mean to Keras 2."""
    kwargs = dict(kwargs)

    # A class of Keras 2 has its own order of arguments, and one other default.
    theirs = getattr(tf_keras.optimizers, cls.__name__, None) if is_built_in(cls) else None
    if theirs is not None:
        call = inspect.signature(theirs).bind(*args, **kwargs)
        call.apply_defaults()
        args = ()
        kwargs = {**call.arguments.pop("kwargs"), **call.arguments}
        if not kwargs["use_ema"]:
            del kwargs["ema_overwrite_frequency"]

    for name, advice in _REFUSED.items():
        if name not in cls.ranges and kwargs.pop(name, None):
            raise ValueError(f"{cls.__name__} does not take `{name}`. {advice}")
    kwargs.pop("is_legacy_optimizer", None)
    if kwargs.pop("adaptive_epsilon", False):
        kwargs["epsilon_after_correction"] = True
    if kwargs.get("jit_compile") is True:  # to Keras 2, that means where XLA works
        kwargs["jit_compile"] = "auto"
    return args, kwargs


def with_schedules(config: Any, custom_objects: dict[str, Any] | None) -> Any:
    """Returns a config with Keras 2's schedules as objects, at any depth."""
    if isinstance(config, list):
        return [with_schedules(item, custom_objects) for item in config]
    if not isinstance(config, Mapping):
        return config
    if KERAS_2_MARK not in config:
        return {name: with_schedules(item, custom_objects) for name, item in config.items()}

    schedule = tf_keras.optimizers.schedules.deserialize(dict(config), custom_objects)
    if not callable(schedule):  # Keras 2 returns the name of a class that it does not know
        raise ValueError(
            f"The schedule {config['class_name']} is unknown. Pass its class in `custom_objects`."
        )
    return schedule
