"""One parameter group, checked and reduced to plain data."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from .. import rates
from ..arguments import NON_NEGATIVE, Range, unknown
from .selection import Selection

ORDER = "order_params"


@dataclass
class Group:
    name: str
    params: Selection
    settings: dict[str, Any]
    lr: rates.Rate | None = None
    lr_scale: float | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any], index: int, ranges: Mapping[str, Range], saved: bool = False) -> Group:
        """`ranges` are the settings that a group may have. A `saved` group may have lost its `params`."""
        name = given.get("name", f"group_{index}")
        if not isinstance(name, str) or not name:
            raise TypeError(f"A group's `name` must be a non-empty string; got {name!r}.")
        known = ("params", "name", "lr", "lr_scale", *ranges)
        for key in given:
            if key not in known:
                raise ValueError(unknown(f"key of the group {name!r}:", key, known))
        if "params" not in given:
            raise ValueError(f"The group {name!r} has no `params`.")
        params = Selection(given["params"], f"`params` of the group {name!r}")
        unbuilt = any(not getattr(layer, "built", False) for layer in params.layers)
        if not (saved or unbuilt or params.patterns or params.pick()):
            raise ValueError(f"The group {name!r} is empty: its `params` hold no variable.")
        if "lr" in given and "lr_scale" in given:
            raise ValueError(f"The group {name!r} has both `lr` and `lr_scale`; give one.")
        try:
            return cls(
                name,
                params,
                {key: ranges[key].check(key, value) for key, value in given.items() if key in ranges},
                rates.checked_rate("lr", rates.deserialize(given["lr"])) if "lr" in given else None,
                NON_NEGATIVE.check("lr_scale", given["lr_scale"]) if "lr_scale" in given else None,
            )
        except (TypeError, ValueError) as error:
            raise type(error)(f"In the group {name!r}, {error}") from None

    def get_config(self, serialize: Callable[[rates.Rate], Any]) -> dict[str, Any]:
        config = {"name": self.name, "params": self.params.as_patterns(), **self.settings}
        if self.lr is not None:
            config["lr"] = serialize(self.lr)
        if self.lr_scale is not None:
            config["lr_scale"] = self.lr_scale
        return config


def parse_groups(given: Any, ranges: Mapping[str, Range]) -> tuple[list[Group], Selection | None]:
    """The groups in a user's list, and its `order_params` entry."""
    if not isinstance(given, list | tuple) or not all(isinstance(entry, Mapping) for entry in given):
        raise TypeError(f"`groups` must be a list of dicts, each with `params`; got {given!r}.")
    groups: list[Group] = []
    order = None
    for entry in given:
        if ORDER not in entry:
            groups.append(Group.parse(entry, len(groups), ranges))
        elif len(entry) > 1 or order is not None:
            raise ValueError(f"`{ORDER}` must be an entry of its own, given once; got the keys {list(entry)}.")
        else:
            order = Selection(entry[ORDER], f"`{ORDER}`")
            named = [id(item) for item in order.items]
            if len(set(named)) < len(named):
                raise ValueError(f"`{ORDER}` lists a variable twice.")
    names = [group.name for group in groups]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"Two groups are named {name!r}.")
    return groups, order if order and order.items else None
