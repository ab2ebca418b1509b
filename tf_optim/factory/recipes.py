"""The forms that `create_optimizer`'s keywords take when they come from a JSON or YAML file."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tf_optim.arguments.messages import EXPONENT_NOTATION

# A layer or a group may well be named "1e3".
_TEXT = ("name", "params", "order_params", "blocks", "no_weight_decay")


def with_numbers(value: Any) -> Any:
    """Returns `value` with floats in place of the strings such as "1e-3" that YAML has not read as
    numbers.
    """
    if isinstance(value, str):
        return float(value) if EXPONENT_NOTATION.fullmatch(value.strip()) else value
    if isinstance(value, Mapping):
        return {key: part if key in _TEXT else with_numbers(part) for key, part in value.items()}
    if isinstance(value, list | tuple) and any(
        isinstance(part, str | Mapping | list | tuple) for part in value
    ):
        return [with_numbers(part) for part in value]
    return value


def without_betas(settings: Mapping[str, Any], cls: Any) -> dict[str, Any]:
    """Returns `settings` for the class `cls`, with `beta_1`, `beta_2` and so on in place of torch's
    `betas`.
    """
    if "betas" in cls.ranges or "betas" not in settings:
        return dict(settings)
    betas = settings["betas"]
    others = {key: value for key, value in settings.items() if key != "betas"}
    if betas is None:
        return others
    names = [name for name in ("beta_1", "beta_2", "beta_3") if name in cls.ranges]
    if not names:
        raise ValueError(
            f"`betas` has no meaning for {cls.__name__}, which has no `beta_1` or `beta_2`."
        )
    message = (
        f"`betas` must be a list of {len(names)} for {cls.__name__}: [{', '.join(names)}]; got "
        f"{betas!r}."
    )
    if isinstance(betas, str):
        raise TypeError(f"{message} That is a string: in YAML, a list has square brackets.")
    if isinstance(betas, Mapping) or not hasattr(betas, "__len__"):
        raise TypeError(message)
    if len(betas) != len(names) and not (len(betas) == 2 and len(names) == 3):
        raise ValueError(message)
    given = dict(zip(names, betas, strict=False))
    if twice := sorted(given.keys() & others.keys()):
        raise ValueError(f"Give `betas` or `{twice[0]}`, not both.")
    return {**others, **given}
