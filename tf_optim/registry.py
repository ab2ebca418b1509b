"""The one table of optimizers. It serves the factory, `list_optimizers`, serialization and the tests."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar, cast

import keras

from .arguments import COMMON, POSITIONAL, unknown
from .update.algorithm import CUSTOM, Algorithm

OptimizerClass: TypeAlias = type[Any]  # a subclass of `Optimizer`, which imports this module
Class = TypeVar("Class", bound=OptimizerClass)


@dataclass(frozen=True)
class Registration:
    cls: OptimizerClass
    kind: str  # "drop-in", "classic", "embeddings" or "newer"
    factory: Mapping[str, Any] = field(default_factory=dict)  # what `create_optimizer` passes by default

    @property
    def capabilities(self) -> dict[str, bool]:
        rule = self.cls.rule
        return {
            "drop_in": self.kind == "drop-in",
            "lazy": rule.rowwise is not False,
            "lazy_by_default": bool(self.cls.defaults.get("lazy")),
            "catch_up": rule.drift is not None,
            "cautious": rule.steps and not rule.decays_inside,
            "weight_averages": rule.evaluate is None,
        }


# By the class's name in lower case. A user's class hides a built-in one of its name in `REGISTRY` alone.
REGISTRY: dict[str, Registration] = {}
BUILT_IN: dict[str, Registration] = {}
_SINCE_FORMAT_2 = ("RowWiseAdam",)


def _is_built_in(cls: OptimizerClass) -> bool:
    return cls.__module__.startswith("tf_optim.algorithms.")


def _full_signature(cls: OptimizerClass) -> inspect.Signature:
    """The class's own arguments with the common ones spelt out, for `help` and editors."""
    parameter = inspect.Parameter
    own = list(inspect.signature(cls.__init__).parameters.values())[1:]
    defaults = {**{name: default for name, (_, default) in COMMON.items()}, "name": None, "groups": None}
    common = {k: v for k, v in {**defaults, **cls.defaults}.items() if k not in {p.name for p in own}}
    return inspect.Signature(
        [
            *(p for p in own if p.kind is p.POSITIONAL_OR_KEYWORD),
            *(parameter(k, parameter.POSITIONAL_OR_KEYWORD, default=common[k]) for k in POSITIONAL if k in common),
            *(p for p in own if p.kind is p.KEYWORD_ONLY),
            *(parameter(k, parameter.KEYWORD_ONLY, default=v) for k, v in common.items() if k not in POSITIONAL),
        ]
    )


def register(kind: str, **factory: Any) -> Callable[[Class], Class]:
    """Enters a class in the table. `factory` holds the defaults of `create_optimizer` that differ from its own."""

    def enter(cls: Class) -> Class:
        name, package = cls.__name__.lower(), "tf_optim"
        REGISTRY[name] = Registration(cls, kind, factory)
        if _is_built_in(cls):
            BUILT_IN[name] = REGISTRY[name]
        elif name in BUILT_IN:
            if cls.__name__ == BUILT_IN[name].cls.__name__:  # in Keras's names, letter case counts
                package = "tf_optim.custom"
            warnings.warn(
                f"The name {name!r} now means {cls.__module__}.{cls.__name__}. "
                f"Files that were saved with tf_optim.{BUILT_IN[name].cls.__name__} still load as that class.",
                stacklevel=2,
            )
        cls.__signature__ = _full_signature(cls)
        keras.saving.register_keras_serializable(package)(cls)
        return cls

    return enter


def algorithm_of(optimizer: Any) -> Algorithm:
    """A subclass shares the saved state of the class that it has its rule from."""
    cls, rule = type(optimizer), optimizer.rule
    ancestor: Any = next(filter(_is_built_in, cls.__mro__), None)
    if ancestor and ancestor.rule is rule:
        name = ancestor.__name__
    else:
        name = CUSTOM + next((c for c in reversed(cls.__mro__) if vars(c).get("rule") is rule), cls).__name__
    return Algorithm.of(name, (ancestor or cls).__name__, rule, optimizer.ranges)


def class_for_config(cls: Class, config: Mapping[str, Any]) -> Class:
    """Format 1 saved a user's class under the name of the built-in one that it hid. Only its settings can tell."""
    registration = REGISTRY.get(cls.__name__.lower())
    if not _is_built_in(cls) or registration is None or registration.cls.__name__ != cls.__name__:
        return cls
    if cls.__name__ in _SINCE_FORMAT_2 and "catch_up" not in config:  # which every later config has
        return cast(Class, registration.cls)
    own = config.keys() - {*COMMON, "name", "learning_rate", "groups"}
    return cast(Class, registration.cls) if own == registration.cls.ranges.keys() != cls.ranges.keys() else cls


def list_optimizers(**capabilities: bool) -> list[str]:
    """The names of the classes, which `create_optimizer` takes in any letter case.

    Keywords narrow the list: `drop_in`, `lazy`, `lazy_by_default`, `catch_up`, `cautious`, `weight_averages`.
    """
    names = []
    for entry in REGISTRY.values():
        if extra := capabilities.keys() - entry.capabilities.keys():
            raise TypeError(unknown("capability", min(extra), entry.capabilities))
        if capabilities.items() <= entry.capabilities.items():
            names.append(entry.cls.__name__)
    return sorted(names, key=str.lower)
