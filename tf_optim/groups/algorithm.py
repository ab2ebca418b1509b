"""A group's `optimizer` key: an algorithm of its own, with settings that start from that class's defaults."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras

from ..arguments import COMMON, unknown
from ..registry import REGISTRY, OptimizerClass, algorithm_of
from ..rule import Rule, Settings
from ..scheduled import scheduled_in
from ..update.algorithm import Algorithm


class GroupAlgorithm(NamedTuple):
    saved_name: str  # under which Keras finds the class
    algorithm: Algorithm
    defaults: Mapping[str, Any]  # the algorithm's own settings, `lazy` and `catch_up`
    check_settings: Callable[[Settings], None]
    needs_head: bool

    @classmethod
    def of(cls, optimizer_class: OptimizerClass, settings: Mapping[str, Any]) -> GroupAlgorithm:
        """Only its constructor knows a class's defaults, so this makes an instance, which is never built."""
        own = [name for name in optimizer_class.ranges if name not in COMMON]
        given = {name: settings[name] for name in own if name in settings}
        given.update({name: each.schedule for name, each in scheduled_in(given).items()})
        instance = optimizer_class(learning_rate=1.0, name="group", **given)
        return cls(
            keras.saving.get_registered_name(optimizer_class),
            algorithm_of(instance),
            {**{name: instance._opt_state.settings[name] for name in (*own, "catch_up")}, "lazy": instance.lazy},
            instance.check_settings,
            instance.needs_head,
        )


def find_class(given: Any, saved: bool) -> OptimizerClass:
    """The class must be registered, or a saved model could not find it again."""
    if isinstance(given, str) and saved:
        if found := keras.saving.get_registered_object(given):
            return find_class(found, saved=False)
        raise ValueError(f"the optimizer {given!r} is not registered. Import its module before loading.")
    if isinstance(given, str):
        if registration := REGISTRY.get(given.strip().lower()):
            return registration.cls
        message = unknown(
            "`optimizer`", given, sorted((each.cls.__name__ for each in REGISTRY.values()), key=str.lower)
        )
        raise ValueError(message.replace("Unknown", "unknown", 1))
    cls: OptimizerClass = given
    if not isinstance(cls, type) or not isinstance(getattr(given, "rule", None), Rule):
        raise TypeError(
            f"`optimizer` must be a tf_optim class or its name, with the settings as further keys; got {given!r}."
        )
    if keras.saving.get_registered_object(keras.saving.get_registered_name(given)) is not given:
        raise ValueError(f"{given.__name__} is not registered. Decorate it with `tf_optim.registry.register`.")
    return cls
