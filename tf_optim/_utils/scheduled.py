"""Weight decay, or a numeric setting of an algorithm, that follows a schedule."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tf_optim._keras_versions import is_schedule_object, serialized
from tf_optim._utils import rates
from tf_optim.arguments import Number, Range


@dataclass(frozen=True, eq=False, repr=False)
class ScheduledSetting:
    """A schedule in the place of a number.

    It is truthy, so state that a nonzero value needs is kept.
    """

    name: str
    allowed: Number
    schedule: Callable[..., Any]

    def __call__(self, step: Any) -> tf.Tensor:
        """Returns the float64 value after `step` calls of `apply`."""
        return rates.as_float64(rates.evaluate(self.schedule, step))

    def __repr__(self) -> str:
        return repr(self.schedule)

    def __eq__(self, other: object) -> bool:
        """Compares schedules by their configs, since loading makes two objects of one that two
        groups have shared.
        """
        if not isinstance(other, ScheduledSetting):
            return False
        if self.schedule is other.schedule:
            return True
        if not is_schedule_object(self.schedule) or not is_schedule_object(other.schedule):
            return False
        try:
            return bool(serialized(self.schedule) == serialized(other.schedule))
        except NotImplementedError:  # a schedule without `get_config`
            return False

    def __hash__(self) -> int:
        return hash(self.name)

    def assert_in_range(self, step: Any) -> Any:
        value = self(step)
        message = (
            f"`{self.name}` must be {self.allowed}, but its schedule gives this value at this step:"
        )
        return tf.debugging.Assert(
            self.allowed.holds(value), [message, value, tf.convert_to_tensor(step)]
        )


def checked_setting(name: str, allowed: Range, value: Any) -> Any:
    """Checks a setting's value, and returns it.

    A schedule, a callable or a dict that describes one becomes a `ScheduledSetting`.
    """
    value = value.schedule if isinstance(value, ScheduledSetting) else value
    if not isinstance(allowed, Number) or not (callable(value) or isinstance(value, Mapping)):
        return allowed.check(name, value)
    if not allowed.takes_schedule:
        raise TypeError(f"`{name}` takes no schedule; it must be {allowed}. Got {value!r}.")
    value = rates.deserialize(value, name)
    if not callable(value):
        return allowed.check(name, value)
    try:
        allowed.check(name, rates.first_value(value))
    except (TypeError, ValueError, tf.errors.OpError) as error:
        raise ValueError(f"The schedule for `{name}` fails at step 0: {error}") from error
    return ScheduledSetting(name, allowed, value)


def scheduled_in(settings: Mapping[str, Any]) -> dict[str, ScheduledSetting]:
    return {name: value for name, value in settings.items() if isinstance(value, ScheduledSetting)}


def to_config(settings: Mapping[str, Any], serialize: Callable[..., Any]) -> dict[str, Any]:
    """Returns settings for a config.

    `serialize` takes a schedule and its name, as `rates.serialize` does.
    """
    config = dict(settings)
    for name, setting in scheduled_in(settings).items():
        config[name] = serialize(setting.schedule, f"`{name}`")
    return config


def value_at(setting: Any, step: Any) -> Any:
    return setting(step) if isinstance(setting, ScheduledSetting) else setting
