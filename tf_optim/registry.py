"""The one table of optimizers.

It serves the factory, `list_optimizers`, serialization and the tests.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import keras

from tf_optim._utils.rates import first_value
from tf_optim.arguments import docstrings
from tf_optim.arguments.messages import unknown

OptimizerClass: TypeAlias = type[Any]  # a subclass of `Optimizer`, which imports this module
Class = TypeVar("Class", bound=OptimizerClass)


@dataclass(frozen=True)
class Registration:
    cls: OptimizerClass
    kind: str  # "drop-in", "classic", "embeddings" or "newer"
    # What `create_optimizer` passes by default.
    factory: Mapping[str, Any] = field(default_factory=dict)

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


# By the class's name in lower case. A user's class hides a built-in one of its name in `REGISTRY`
# alone.
REGISTRY: dict[str, Registration] = {}
BUILT_IN: dict[str, Registration] = {}
USUAL_RATE = 1e-3


def is_built_in(cls: OptimizerClass) -> bool:
    return cls.__module__.startswith("tf_optim.algorithms.")


def default_rate(cls: OptimizerClass) -> Any:
    """Returns the default of the constructor's first argument, or Keras's usual rate if it has
    none.
    """
    for base in cls.__mro__:
        if "__init__" not in vars(base):
            continue
        _, *arguments = inspect.signature(vars(base)["__init__"]).parameters.values()
        # A constructor that begins with `*args` leaves the default to its parent's.
        if arguments and (first := arguments[0]).kind is first.POSITIONAL_OR_KEYWORD:
            return USUAL_RATE if first.default is first.empty else first.default
    return USUAL_RATE


def starting_rate(cls: OptimizerClass) -> float:
    """Returns the rate for a group of this class that has none to inherit."""
    # Adadelta's default is Keras's, a thousandth of the paper's.
    return 1.0 if cls.rate_is_multiplier else first_value(default_rate(cls))


def _remarks(entry: Registration) -> dict[str, str]:
    """Returns what an argument's documentation says of this class alone."""
    refused = [name for name in ("lazy", "catch_up", "cautious") if not entry.capabilities[name]]
    refused += (
        [] if entry.capabilities["weight_averages"] else ["use_ema", "swa_start", "lookahead_steps"]
    )
    return {
        **{
            k: f"`create_optimizer` passes {docstrings.literal(v)} by default."
            for k, v in entry.factory.items()
        },
        **dict.fromkeys(refused, f"{entry.cls.__name__} does not support it."),
    }


def register(kind: str, **factory: Any) -> Callable[[Class], Class]:
    """Returns a class decorator that makes an optimizer class known by its name.

    `create_optimizer`, a group's `"optimizer"` key and `keras.saving.load_model` then find the
    class, and `list_optimizers` lists it. Its signature and, if it has one, its docstring gain the
    arguments that all optimizers share. A class with the name of a built-in one takes over that
    name, with a warning.

    Args:
        kind: String. A label: `"drop-in"` for a replacement of a Keras class, `"classic"`,
            `"embeddings"` or `"newer"`. Use `"newer"` for a class of your own.
        **factory: Arguments that `create_optimizer` passes by default, where they should differ
            from the class's own defaults.

    Returns:
        A decorator that returns the class it is given.
    """

    def enter(cls: Class) -> Class:
        name = cls.__name__.lower()
        package = "tf_optim"
        REGISTRY[name] = Registration(cls, kind, factory)
        if is_built_in(cls):
            BUILT_IN[name] = REGISTRY[name]
        elif name in BUILT_IN:
            if cls.__name__ == BUILT_IN[name].cls.__name__:  # in Keras's names, letter case counts
                package = "tf_optim.custom"
            warnings.warn(
                f"The name {name!r} now means {cls.__module__}.{cls.__name__}. Files that were "
                f"saved with tf_optim.{BUILT_IN[name].cls.__name__} still load as that class.",
                stacklevel=2,
            )
        cls.__signature__ = docstrings.full_signature(cls)
        docstrings.document_class(cls, _remarks(REGISTRY[name]) if hasattr(cls, "rule") else {})
        keras.saving.register_keras_serializable(package)(cls)
        return cls

    return enter


def list_optimizers(**capabilities: bool) -> list[str]:
    """Lists the names of the optimizer classes. `create_optimizer` takes them in any letter case.

    Args:
        **capabilities: Booleans that keep only the classes with, or without, a capability.
            `drop_in`: it replaces the Keras class of its name. `lazy`, `catch_up` and `cautious`:
            it supports that argument. `lazy_by_default`: `lazy` defaults to `True`.
            `weight_averages`: it supports `use_ema`, `swa_start` and `lookahead_steps`.

    Returns:
        The names in alphabetical order, with those of your own registered classes.

    Raises:
        TypeError: If a keyword is not a capability.

    Example:
        ```python
        assert "AdamW" in tf_optim.list_optimizers(drop_in=True, catch_up=True)
        ```
    """
    names = []
    for entry in REGISTRY.values():
        if extra := capabilities.keys() - entry.capabilities.keys():
            raise TypeError(unknown("capability", min(extra), entry.capabilities))
        if capabilities.items() <= entry.capabilities.items():
            names.append(entry.cls.__name__)
    return sorted(names, key=str.lower)
