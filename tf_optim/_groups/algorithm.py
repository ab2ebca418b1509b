"""A group's `optimizer` key: an algorithm of its own, with settings that start from that class's
defaults.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras

from tf_optim._update.algorithm import Algorithm, algorithm_of
from tf_optim._utils.scheduled import scheduled_in
from tf_optim.arguments import COMMON
from tf_optim.arguments.common import DEFAULTS, PER_GROUP
from tf_optim.arguments.messages import unknown
from tf_optim.registry import REGISTRY, OptimizerClass, starting_rate
from tf_optim.rule import Rule, Settings


class GroupAlgorithm(NamedTuple):
    """What a group needs to know of the class that its `optimizer` key names."""

    saved_name: str  # under which Keras finds the class
    algorithm: Algorithm
    defaults: Mapping[str, Any]  # the class's: its own settings, and those that any group can have
    check_settings: Callable[[Settings], None]
    needs_head: bool
    starting_rate: float
    inherits_rate: bool
    inherits_lazy: bool

    @classmethod
    def of(
        cls, optimizer_class: OptimizerClass, settings: Mapping[str, Any], owner: Any
    ) -> GroupAlgorithm:
        """Describes a group's class.

        Only its constructor knows its defaults, so this makes an instance, which is never built.
        """
        names = [name for name in optimizer_class.ranges if name not in COMMON]
        given = {name: settings[name] for name in names if name in settings}
        given.update({name: setting.schedule for name, setting in scheduled_in(given).items()})
        instance = optimizer_class(learning_rate=1.0, name="group", **given)
        defaults = {name: instance._opt_state.settings[name] for name in (*names, *PER_GROUP)}
        return cls(
            saved_name=keras.saving.get_registered_name(optimizer_class),
            algorithm=algorithm_of(instance),
            defaults={**defaults, "lazy": instance.lazy},
            check_settings=instance.check_settings,
            needs_head=instance.needs_head,
            starting_rate=starting_rate(optimizer_class),
            # Adam's 0.001 would stop Prodigy, and Prodigy's 1 would wreck Adam.
            inherits_rate=instance.rule is owner.rule
            or not (instance.rate_is_multiplier or owner.rate_is_multiplier),
            # A LazyAdam is lazy by itself, which says nothing of what its user wants for another
            # class.
            inherits_lazy=instance.rule.rowwise is not False and not owner.defaults.get("lazy"),
        )

    def inherit(self, optimizer: Mapping[str, Any], group: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the settings that hold where the group sets none.

        Args:
            optimizer: The optimizer's settings. The common ones are inherited if they were set.
            group: The group's own settings.
        """
        chosen = {
            name: optimizer[name]
            for name, default in DEFAULTS.items()
            if optimizer[name] != default
        }
        # How weights decay is a part of the algorithm: it is all that sets AdamW apart from Adam.
        chosen.pop("weight_decay_mode", None)
        if not self.inherits_lazy:
            chosen.pop("lazy", None)
        has_l2 = group.get("weight_decay_mode", self.defaults["weight_decay_mode"]) == "l2"
        if self.algorithm.rule.drift is None or has_l2 or "lazy" in group:
            chosen.pop("catch_up", None)
        return {**{name: optimizer[name] for name in COMMON}, **self.defaults, **chosen}


def find_class(given: Any, saved: bool) -> OptimizerClass:
    """Returns the class that a group's `optimizer` names.

    It must be registered, or a saved model could not find it again.
    """
    if isinstance(given, str) and saved:
        if found := keras.saving.get_registered_object(given):
            return find_class(found, saved=False)
        raise ValueError(
            f"the optimizer {given!r} is not registered. Import its module before loading."
        )
    if isinstance(given, str):
        if registration := REGISTRY.get(given.strip().lower()):
            return registration.cls
        message = unknown(
            "`optimizer`",
            given,
            sorted((entry.cls.__name__ for entry in REGISTRY.values()), key=str.lower),
        )
        raise ValueError(message.replace("Unknown", "unknown", 1))
    cls: OptimizerClass = given
    if not isinstance(cls, type) or not isinstance(getattr(given, "rule", None), Rule):
        raise TypeError(
            "`optimizer` must be a tf_optim class or its name, with the settings as further keys; "
            f"got {given!r}."
        )
    if keras.saving.get_registered_object(keras.saving.get_registered_name(given)) is not given:
        raise ValueError(
            f"{given.__name__} is not registered. Decorate it with `tf_optim.registry.register`."
        )
    return cls
