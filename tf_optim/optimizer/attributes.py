"""Catches attributes that look like settings but are none, which an optimizer would ignore."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Collection
from typing import Any

from tf_optim.registry import BUILT_IN, is_built_in

# The names that Keras 2, torch, optax and MindSpore have for our settings.
_OTHER_NAMES = {
    "lr": ("learning_rate",),
    "eps": ("epsilon", "epsilon_1"),
    "betas": ("beta_1", "beta_2"),
    "b1": ("beta_1",),
    "b2": ("beta_2",),
    "wd": ("weight_decay",),
    "decay": ("weight_decay",),
    "ema_decay": ("ema_momentum",),
    "use_nesterov": ("nesterov",),
    "max_grad_norm": ("global_clipnorm",),
    "loss_scale": ("loss_scale_factor",),
}
_MISSPELT_FROM = 0.85  # difflib's similarity, of which "learning_curve" has 0.81


def check_new_attribute(optimizer: Any, name: str) -> None:
    """Raises if `name` is meant for a setting. A program may attach any other attribute."""
    cls = type(optimizer)
    if name.startswith("_") or name in vars(optimizer) or hasattr(cls, name):
        return
    settings = optimizer._opt_state.settings
    if is_built_in(cls):
        is_a_mistake = _is_any_optimizer_s(name) or bool(_real_names(name, settings))
    else:
        # A subclass has attributes of its own, so only an unmistakable name is refused.
        spellings = {setting.replace("_", "") for setting in ("lr", "learning_rate", *settings)}
        is_a_mistake = name.replace("_", "") in spellings and not _is_used_by(cls, name)
    if is_a_mistake:
        raise AttributeError(no_such_setting(optimizer, name))


def no_such_setting(optimizer: Any, name: str) -> str:
    """Returns the message for an attribute that is none of the optimizer's settings."""
    settings = optimizer._opt_state.settings
    message = f"{type(optimizer).__name__} has no setting `{name}`."
    if meant := _real_names(name, settings):
        return f"{message} Use `{'` and `'.join(meant)}`."
    return f"{message} Its settings are: learning_rate, {', '.join(settings)}."


def _real_names(name: str, settings: Collection[str]) -> list[str]:
    """Returns the settings that someone who writes `name` may mean."""
    known = ["learning_rate", *settings]
    name = name.lower()
    if name in _OTHER_NAMES:
        return [setting for setting in _OTHER_NAMES[name] if setting in known]
    # `max_learning_rate` and `learning_rates` are a program's own, and no misspellings.
    candidates = [setting for setting in known if setting == name or setting not in name]
    return difflib.get_close_matches(name, candidates, n=1, cutoff=_MISSPELT_FROM)


def _is_any_optimizer_s(name: str) -> bool:
    if name in _OTHER_NAMES or name == "groups":
        return True
    return any(name in entry.cls.ranges for entry in BUILT_IN.values())


def _is_used_by(cls: type[Any], name: str) -> bool:
    """Returns whether the code of a user's subclass names such an attribute."""
    own_classes = [
        base for base in cls.__mro__ if not base.__module__.startswith(("tf_optim.", "keras."))
    ]
    methods = [
        inspect.unwrap(x)
        for base in own_classes
        for x in vars(base).values()
        if inspect.isfunction(x)
    ]
    return any(name in method.__code__.co_names for method in methods)
