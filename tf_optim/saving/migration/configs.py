"""Upgrades an optimizer's config, apart from its groups.

A config has no version of its own, but its arguments tell: format 2 added `catch_up`, and format 3
`unlisted_rows`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar, cast

from tf_optim.arguments import COMMON
from tf_optim.registry import REGISTRY, OptimizerClass, is_built_in

Class = TypeVar("Class", bound=OptimizerClass)

_CLASSES_SINCE_FORMAT_2 = ("RowWiseAdam",)


def upgrade_config(cls: Class, config: Mapping[str, Any]) -> tuple[Class, dict[str, Any]]:
    """Returns the class that a config for `cls` was saved by, and the arguments for it."""
    arguments = dict(config)
    if "unlisted_rows" not in config and config.get("jit_compile") is True:
        # Until format 3, True fell back on plain operations as "auto" does. It now raises instead.
        arguments["jit_compile"] = "auto"
    if "catch_up" not in config:
        cls = _class_of_format_1(cls, config)
    return cls, arguments


def _class_of_format_1(cls: Class, config: Mapping[str, Any]) -> Class:
    """Returns the user's class that hides the built-in `cls`, if the config is its.

    Format 1 gave both one name.
    """
    registration = REGISTRY.get(cls.__name__.lower())
    if not is_built_in(cls) or registration is None or registration.cls.__name__ != cls.__name__:
        return cls
    hiding = cast(Class, registration.cls)
    if cls.__name__ in _CLASSES_SINCE_FORMAT_2:
        return hiding

    settings = config.keys() - {*COMMON, "name", "learning_rate", "groups"}
    if settings == hiding.ranges.keys() and settings != cls.ranges.keys():
        return hiding
    return cls
