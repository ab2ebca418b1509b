"""One parameter group, checked and reduced to plain data."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tf_optim._groups.algorithm import GroupAlgorithm, find_class
from tf_optim._groups.overrides import Overrides
from tf_optim._groups.selection import Selection
from tf_optim._structure.variables import is_variable
from tf_optim._utils import rates, scheduled
from tf_optim._utils.rate_variable import is_an_optimizer_s_rate
from tf_optim.arguments import COMMON, NON_NEGATIVE, Range
from tf_optim.arguments.common import PER_GROUP, RANGES
from tf_optim.arguments.messages import unknown
from tf_optim.registry import OptimizerClass

ORDER = "order_params"
_RESERVED = ("params", "name", "lr", "lr_scale")  # these keys never mean an algorithm's setting
_KEYS = (*_RESERVED, "optimizer", *Overrides._fields)


@contextlib.contextmanager
def naming(group: str) -> Iterator[None]:
    """Puts the group's name in front of an error about its settings."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise type(error)(f"In the group {group!r}, {error}") from None


def _ranges(chosen: Any, own_algorithm: bool) -> dict[str, Range]:
    """The settings that a group may have. Those of a global reduction are the same for all of its variables."""
    shared = chosen.rule.reduction.settings if chosen.rule.reduction and not own_algorithm else ()
    ranges = {**{name: RANGES[name] for name in PER_GROUP}, **chosen.ranges}
    return {name: kind for name, kind in ranges.items() if name not in (*shared, *_RESERVED)}


@dataclass
class Group:
    name: str
    params: Selection
    settings: dict[str, Any]
    lr: rates.Rate | None = None
    lr_scale: float | None = None
    own: GroupAlgorithm | None = None  # None: it has the optimizer's algorithm
    overrides: Overrides = field(default_factory=Overrides)
    has_automatic_scale: bool = False

    @classmethod
    def parse(cls, given: Mapping[str, Any], index: int, owner: Any, saved: bool = False) -> Group:
        """`owner` is the optimizer. A `saved` group may have lost its `params`."""
        name = given.get("name", f"group_{index}")
        if not isinstance(name, str) or not name:
            raise TypeError(f"A group's `name` must be a non-empty string; got {name!r}.")
        names_algorithm = "optimizer" in given and "optimizer" not in owner.ranges  # a user's setting keeps that name
        with naming(name):
            chosen = find_class(given["optimizer"], saved) if names_algorithm else owner
        ranges = _ranges(chosen, names_algorithm)
        for key in given:
            if key not in (*_KEYS, *ranges):
                raise ValueError(
                    unknown(f"key of the group {name!r}:", key, (*_KEYS, *ranges))
                    + _why(key, chosen if names_algorithm else type(owner))
                )
        if "params" not in given:
            raise ValueError(f"The group {name!r} has no `params`.")
        params = Selection(given["params"], f"`params` of the group {name!r}")
        unbuilt = any(not getattr(layer, "built", False) for layer in params.layers)
        if not (saved or unbuilt or params.patterns or params.predicates or params.pick()):
            raise ValueError(f"The group {name!r} is empty: its `params` hold no variable.")
        if "lr" in given and "lr_scale" in given:
            raise ValueError(f"The group {name!r} has both `lr` and `lr_scale`; give one.")
        with naming(name):
            settings = {
                key: scheduled.checked_setting(key, ranges[key], value) for key, value in given.items() if key in ranges
            }
            if is_variable(given.get("lr")) and not is_an_optimizer_s_rate(given["lr"]):
                raise TypeError(
                    "`lr` cannot be a variable, because only the optimizer's own is saved and restored. Use "
                    "`lr_scale`, or pass `lambda: variable` and save the variable yourself."
                )
            own = GroupAlgorithm.of(chosen, settings, owner) if names_algorithm else None
            return cls(
                name,
                params,
                settings,
                rates.checked_rate("lr", given["lr"], chosen.rate_is_multiplier) if "lr" in given else None,
                NON_NEGATIVE.check("lr_scale", given["lr_scale"]) if "lr_scale" in given else None,
                own,
                Overrides.parse({key: value for key, value in given.items() if key not in ranges}),
            )

    def on_top_of(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The group's settings, given the optimizer's."""
        if self.own:
            settings = self.own.inherit(settings, self.settings)
        if self.settings.get("lazy") is False:  # which `catch_up` would imply
            settings = {**settings, "catch_up": False}
        return {**settings, **self.settings}

    def start_at_own_rate(self, rate: rates.Rate) -> None:
        """Gives a group without a rate its own algorithm's, in place of the optimizer's `rate`.

        It becomes an `lr_scale`, so that callbacks and layer decay still apply.
        """
        if self.own is None or self.lr is not None or self.lr_scale is not None:
            return
        if rates.is_schedule(rate) or not rates.first_value(rate):
            raise ValueError(
                f"The group {self.name!r} needs an `lr` or an `lr_scale`, because the optimizer's learning rate means "
                f"something else to {self.own.algorithm.label}, whose usual rate is {self.own.starting_rate:g}. "
                "To follow the optimizer's schedule, set `lr_scale` to that rate divided by the schedule's highest."
            )
        self.lr_scale = self.own.starting_rate / rates.first_value(rate)
        self.has_automatic_scale = self.lr_scale != 1

    def get_config(self, serialize: Callable[..., Any]) -> dict[str, Any]:
        """All but `params`."""
        config = {"name": self.name, **scheduled.to_config(self.settings, serialize), **self.overrides.get_config()}
        if self.own:
            config["optimizer"] = self.own.saved_name
        if self.lr is not None:
            config["lr"] = serialize(self.lr)
        if self.lr_scale is not None:
            config["lr_scale"] = self.lr_scale
        return config


def _why(key: str, cls: OptimizerClass) -> str:
    if key in COMMON or key in cls.ranges:
        return f" `{key}` holds for the whole optimizer, and goes to its constructor."
    return f" The group's algorithm is {cls.__name__}."


def parse_groups(given: Any, owner: Any, rate: rates.Rate) -> tuple[list[Group], Selection | None]:
    """The groups in a user's list, and its `order_params` entry."""
    if not isinstance(given, list | tuple) or not all(isinstance(entry, Mapping) for entry in given):
        raise TypeError(f"`groups` must be a list of dicts, each with `params`; got {given!r}.")
    groups: list[Group] = []
    order = None
    for entry in given:
        if ORDER not in entry:
            group = Group.parse(entry, len(groups), owner)
            if group.own and not group.own.inherits_rate:
                group.start_at_own_rate(rate)
            groups.append(group)
        elif len(entry) > 1 or order is not None:
            raise ValueError(f"`{ORDER}` must be an entry of its own, given once; got the keys {list(entry)}.")
        else:
            order = Selection(entry[ORDER], f"`{ORDER}`")
            named = [id(item) for item in order.items]
            if len(set(named)) < len(named):
                raise ValueError(f"`{ORDER}` lists a variable twice.")
    for name, count in Counter(group.name for group in groups).items():
        if count > 1:
            raise ValueError(f"Two groups are named {name!r}.")
    return groups, order if order and order.items else None
