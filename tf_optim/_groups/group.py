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
from tf_optim._utils.schema import Schema
from tf_optim.arguments import COMMON, NON_NEGATIVE, Range
from tf_optim.arguments.common import PER_GROUP, RANGES
from tf_optim.arguments.messages import unknown
from tf_optim.registry import OptimizerClass

ORDER = "order_params"

# Any other key of a group is a setting of its algorithm.
GROUP_KEYS = ("params", "name", "lr", "lr_scale", "optimizer", *Overrides._fields)


class SavedGroup(Schema):
    """A group in a config. `Group.parse` checks the values, as it does a user's."""

    name: Any
    params: Any
    optimizer: Any
    lr: Any
    lr_scale: Any
    kind: Any
    axes: Any
    depth: Any
    settings: dict[str, Any]


@contextlib.contextmanager
def naming(group: str) -> Iterator[None]:
    """Puts the group's name in front of an error about its settings."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise type(error)(f"In the group {group!r}, {error}") from None


@dataclass
class Group:
    """Some variables, and the settings in which they differ from the optimizer's."""

    name: str
    params: Selection
    settings: dict[str, Any]
    lr: rates.Rate | None = None
    lr_scale: float | None = None
    own: GroupAlgorithm | None = None  # None: it has the optimizer's algorithm
    overrides: Overrides = field(default_factory=Overrides)
    has_automatic_scale: bool = False

    @classmethod
    def parse(
        cls, keys: Mapping[str, Any], settings: Mapping[str, Any], owner: Any, saved: bool = False
    ) -> Group:
        """Checks a group, and returns it.

        Args:
            keys: Its values for `name` and for some of the other `GROUP_KEYS`.
            settings: Its other keys.
            owner: The optimizer.
            saved: Whether it comes from a config, where it may have lost its `params`.
        """
        name = keys.get("name")
        if not isinstance(name, str) or not name:
            raise TypeError(f"A group's `name` must be a non-empty string; got {name!r}.")

        # Which algorithm, and so which settings?
        own_class = None
        if "optimizer" in keys:
            with naming(name):
                own_class = find_class(keys["optimizer"], saved)
        ranges = _ranges(owner, own_class)
        _check_names(name, settings, ranges, own_class or type(owner))

        # Which variables?
        if "params" not in keys:
            raise ValueError(f"The group {name!r} has no `params`.")
        params = Selection(keys["params"], f"`params` of the group {name!r}")
        if not saved and params.is_always_empty():
            raise ValueError(f"The group {name!r} is empty: its `params` hold no variable.")

        # Which values?
        if "lr" in keys and "lr_scale" in keys:
            raise ValueError(f"The group {name!r} has both `lr` and `lr_scale`; give one.")
        group = cls(name, params, settings={})
        with naming(name):
            for key, value in settings.items():
                group.settings[key] = scheduled.checked_setting(key, ranges[key], value)
            if own_class:
                group.own = GroupAlgorithm.of(own_class, group.settings, owner)
            if "lr" in keys:
                group.lr = _checked_rate(keys["lr"], (own_class or owner).rate_is_multiplier)
            if "lr_scale" in keys:
                group.lr_scale = NON_NEGATIVE.check("lr_scale", keys["lr_scale"])
            group.overrides = Overrides.parse(keys)
        return group

    @classmethod
    def from_saved(cls, saved: SavedGroup, owner: Any) -> Group:
        """Checks a group of a config, and returns it. `owner` is the optimizer."""
        keys = {key: value for key, value in saved if key in GROUP_KEYS and value is not None}
        return cls.parse(keys, saved.settings, owner, saved=True)

    def to_saved(self, params: list[Any], serialize: Callable[..., Any]) -> SavedGroup:
        """Returns the group for a config, with `params` in place of its selection."""
        return SavedGroup(
            name=self.name,
            params=params,
            optimizer=self.own.saved_name if self.own else None,
            lr=None if self.lr is None else serialize(self.lr),
            lr_scale=self.lr_scale,
            **self.overrides._asdict(),
            settings=scheduled.to_config(self.settings, serialize),
        )

    def on_top_of(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the group's settings, given the optimizer's."""
        if self.own:
            settings = self.own.inherit(settings, self.settings)
        if self.settings.get("lazy") is False:  # which `catch_up` would imply
            settings = {**settings, "catch_up": False}
        if self.settings.get("use_ema") is False:
            settings = {**settings, "swa_start": None}
        return {**settings, **self.settings}

    def start_at_own_rate(self, rate: rates.Rate) -> None:
        """Gives a group without a rate its own algorithm's, in place of the optimizer's `rate`.

        It becomes an `lr_scale`, so that callbacks and layer decay still apply.
        """
        if self.own is None or self.lr is not None or self.lr_scale is not None:
            return
        if rates.is_schedule(rate) or not rates.first_value(rate):
            raise ValueError(
                f"The group {self.name!r} needs an `lr` or an `lr_scale`, because the optimizer's "
                f"learning rate means something else to {self.own.algorithm.label}, whose usual "
                f"rate is {self.own.starting_rate:g}. To follow the optimizer's schedule, set "
                "`lr_scale` to that rate divided by the schedule's highest."
            )
        self.lr_scale = self.own.starting_rate / rates.first_value(rate)
        self.has_automatic_scale = self.lr_scale != 1


def _ranges(owner: Any, own_class: OptimizerClass | None) -> dict[str, Range]:
    """Returns the settings that a group may have, with a class of its own or with
    the optimizer's.
    """
    # The average is the whole optimizer's, but a group can stay out of it.
    ranges = {name: RANGES[name] for name in (*PER_GROUP, "use_ema")}
    ranges.update((own_class or owner).ranges)
    if own_class is None and owner.rule.reduction:  # all its variables must share these
        for name in owner.rule.reduction.settings:
            ranges.pop(name, None)
    return ranges


def _check_names(
    group: str, settings: Mapping[str, Any], ranges: Mapping[str, Range], cls: OptimizerClass
) -> None:
    """Refuses a key that is no setting of the group's class, or that only a whole optimizer can
    have.
    """
    for key in settings:
        if key in ranges:
            continue
        if key in COMMON or key in cls.ranges:
            why = f"`{key}` holds for the whole optimizer, and goes to its constructor."
        else:
            why = f"The group's algorithm is {cls.__name__}."
        message = unknown(f"key of the group {group!r}:", key, (*GROUP_KEYS, *ranges))
        raise ValueError(f"{message} {why}")


def _checked_rate(value: Any, is_multiplier: bool) -> rates.Rate:
    if is_variable(value) and not is_an_optimizer_s_rate(value):
        raise TypeError(
            "`lr` cannot be a variable, because only the optimizer's own is saved and restored. "
            "Use `lr_scale`, or pass `lambda: variable` and save the variable yourself."
        )
    return rates.checked_rate("lr", value, is_multiplier)


def parse_groups(given: Any, owner: Any, rate: rates.Rate) -> tuple[list[Group], Selection | None]:
    """Returns the groups in a user's list, and its `order_params` entry if it has one."""
    if not isinstance(given, list | tuple) or not all(
        isinstance(entry, Mapping) for entry in given
    ):
        raise TypeError(f"`groups` must be a list of dicts, each with `params`; got {given!r}.")

    groups: list[Group] = []
    order = None
    for entry in given:
        if ORDER in entry:
            if len(entry) > 1 or order is not None:
                raise ValueError(
                    f"`{ORDER}` must be an entry of its own, given once; got the keys "
                    f"{list(entry)}."
                )
            order = _parse_order(entry[ORDER])
            continue
        keys = {key: value for key, value in entry.items() if key in GROUP_KEYS}
        keys.setdefault("name", f"group_{len(groups)}")
        settings = {key: value for key, value in entry.items() if key not in GROUP_KEYS}
        group = Group.parse(keys, settings, owner)
        if group.own and not group.own.inherits_rate:
            group.start_at_own_rate(rate)
        groups.append(group)

    for name, count in Counter(group.name for group in groups).items():
        if count > 1:
            raise ValueError(f"Two groups are named {name!r}.")
    if order is None or not order.items:
        return groups, None
    return groups, order


def _parse_order(params: Any) -> Selection:
    order = Selection(params, f"`{ORDER}`")
    if len(set(map(id, order.items))) < len(order.items):
        raise ValueError(f"`{ORDER}` lists a variable twice.")
    return order
