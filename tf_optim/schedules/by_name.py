"""Schedules by the names and the arguments that mindcv gives them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import keras
from keras.optimizers.schedules import LearningRateSchedule as Schedule

from tf_optim.arguments import COUNT, FLAG, FRACTION, NON_NEGATIVE, POSITIVE, STEPS, Number
from tf_optim.arguments.messages import unknown
from tf_optim.schedules.classes import Cyclic, OneCycle, RateList, WarmUp, WarmupStableDecay

_Arguments = ParamSpec("_Arguments")

_EVERY_SCHEDULE = ("warmup_steps", "warmup_epochs", "warmup_factor", "total_steps", "num_epochs")
_LENGTH = ("decay_steps", "decay_epochs")
_OPTIONS = {
    "constant": (),
    "cosine_decay": ("min_lr", *_LENGTH),
    "exponential_decay": ("decay_rate", "staircase", *_LENGTH),
    "polynomial_decay": ("min_lr", *_LENGTH, "power"),
    "step_decay": ("decay_rate", *_LENGTH),
    "multi_step_decay": ("milestones", "decay_rate"),
    "one_cycle": ("pct_start", "div_factor", "anneal", "min_lr", *_LENGTH),
    "cyclic": ("min_lr", *_LENGTH, "mode", "gamma"),
    "warmup_stable_decay": ("min_lr", *_LENGTH, "decay"),
}


class _Request:
    """The arguments of `create_schedule`. Lengths are read in steps, however they were given."""

    def __init__(self, steps_per_epoch: int | None, arguments: dict[str, Any]) -> None:
        self.steps_per_epoch = steps_per_epoch
        self.arguments = arguments

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def in_steps(self, name: str, epochs: Any) -> int:
        if self.steps_per_epoch is None:
            raise ValueError(f"`{name}` is in epochs, so it needs `steps_per_epoch`.")
        return round(float(NON_NEGATIVE.check(name, epochs)) * self.steps_per_epoch)

    def length(self, steps: str, epochs: str) -> int | None:
        in_steps = self[steps]
        in_epochs = self[epochs]
        if in_steps is not None and in_epochs is not None:
            raise ValueError(f"Give `{steps}` or `{epochs}`, not both.")
        if in_epochs is not None:
            return self.in_steps(epochs, in_epochs)
        return None if in_steps is None else int(STEPS.check(steps, in_steps))

    def needed(self, steps: str, epochs: str) -> int:
        value = self.length(steps, epochs)
        if value is None or value < 1:
            raise ValueError(
                f"This schedule needs `{steps}` or `{epochs}`, at least one step long; got {value}."
            )
        return value

    def check_total(self) -> None:
        """Raises for a bad length of the run, also if the schedule does not need it."""
        self.length("total_steps", "num_epochs")

    def decay_length(self, warmup: int) -> int:
        """Returns the length of the decay, which by default is the rest of the run."""
        if self.length("decay_steps", "decay_epochs") is not None:
            return self.needed("decay_steps", "decay_epochs")
        total = self.needed("total_steps", "num_epochs")
        if total <= warmup:
            raise ValueError(
                f"The warm-up ({warmup} steps) must be shorter than the run ({total} steps)."
            )
        return total - warmup


def _multi_step(lr: float, request: _Request) -> Schedule:
    milestones = request["milestones"]
    if not isinstance(milestones, list | tuple) or not milestones:
        raise ValueError(f"`milestones` must be a list of epochs or steps; got {milestones!r}.")
    per_epoch = request.steps_per_epoch
    steps = sorted(
        request.in_steps("milestones", m) if per_epoch else STEPS.check("milestones", m)
        for m in milestones
    )
    factor = FRACTION.check("decay_rate", request["decay_rate"])
    # Keras's boundaries belong to the interval before them.
    return keras.optimizers.schedules.PiecewiseConstantDecay(
        [step - 1 for step in steps], [lr * factor**i for i in range(len(steps) + 1)]
    )


def _after_warmup(name: str, lr: float, request: _Request, warmup: int) -> Schedule:
    built_in = keras.optimizers.schedules
    request.check_total()
    min_lr = request["min_lr"]
    if name == "constant":
        return RateList([lr])
    if name == "multi_step_decay":
        return _multi_step(lr, request)
    if name == "one_cycle":
        options = {option: request[option] for option in ("pct_start", "div_factor", "anneal")}
        floor = POSITIVE.check(
            "min_lr", lr / options["div_factor"] / 1e4 if min_lr is None else min_lr
        )
        steps = request.decay_length(warmup)
        return OneCycle(lr, steps, final_div_factor=lr / options["div_factor"] / floor, **options)
    if name in ("exponential_decay", "step_decay"):
        factor = FRACTION.check("decay_rate", request["decay_rate"])
        staircase = name == "step_decay" or FLAG.check("staircase", request["staircase"])
        return built_in.ExponentialDecay(
            lr, request.needed("decay_steps", "decay_epochs"), factor, staircase
        )

    floor = Number(0.0, lr, "[]").check("min_lr", 0.0 if min_lr is None else min_lr)
    if name == "cyclic":
        half = max(1, request.decay_length(warmup) // 2)
        return Cyclic(floor, lr, half, mode=request["mode"], gamma=request["gamma"])
    steps = request.decay_length(warmup)
    if name == "cosine_decay":
        return built_in.CosineDecay(lr, steps, alpha=floor / lr if lr else 0.0)
    if name == "polynomial_decay":
        return built_in.PolynomialDecay(lr, steps, floor, POSITIVE.check("power", request["power"]))
    whole = request.needed("total_steps", "num_epochs") - warmup
    return WarmupStableDecay(lr, whole, 0, steps, floor, request["decay"])


def _key(name: Any) -> str:
    key = str(name).strip().lower()
    if key not in _OPTIONS:
        raise ValueError(unknown("schedule", name, _OPTIONS))
    return key


def _refuses_unused_options(
    create: Callable[_Arguments, Schedule],
) -> Callable[_Arguments, Schedule]:
    """Wraps a function so that it refuses the options that its schedule does not use.

    Only a wrapper can tell an option that was given its default value from one that was left out.
    """

    @functools.wraps(create)
    def checked(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Schedule:
        schedule = create(*args, **kwargs)
        key = _key(args[0] if args else kwargs["name"])
        known = (*_EVERY_SCHEDULE, *_OPTIONS[key])
        for option in kwargs:
            if option not in ("name", "lr", "steps_per_epoch", *known):
                raise TypeError(unknown(f"argument of the schedule {key}:", option, known))
        return schedule

    return checked


@_refuses_unused_options
def create_schedule(
    name: str,
    lr: float = 0.01,
    *,
    steps_per_epoch: int | None = None,
    total_steps: int | None = None,
    num_epochs: float | None = None,
    warmup_steps: int | None = None,
    warmup_epochs: float | None = None,
    warmup_factor: float = 0.0,
    decay_steps: int | None = None,
    decay_epochs: float | None = None,
    min_lr: float | None = None,
    decay_rate: float = 0.9,
    staircase: bool = False,
    milestones: Sequence[float] | None = None,
    power: float = 1.0,
    pct_start: float = 0.3,
    div_factor: float = 25.0,
    anneal: str = "cosine",
    mode: str = "triangular",
    gamma: float = 1.0,
    decay: str = "linear",
    **arguments: Any,
) -> Schedule:
    """Creates a learning rate schedule by name, with an optional warm-up.

    Give each length in steps, or in epochs together with `steps_per_epoch`. The named schedule
    starts when the warm-up ends. Every name takes the length of the run and the options of the
    warm-up, and the table shows its others. Where it has `decay_steps`, `decay_epochs` works too.

    | `name` | The learning rate | Further options |
    |---|---|---|
    | `"constant"` | stays at `lr` | |
    | `"cosine_decay"` | falls along half a cosine | `decay_steps`, `min_lr` |
    | `"polynomial_decay"` | falls along a polynomial | `decay_steps`, `min_lr`, `power` |
    | `"exponential_decay"` | falls by a factor | `decay_steps`, `decay_rate`, `staircase` |
    | `"step_decay"` | drops at equal intervals | `decay_steps`, `decay_rate` |
    | `"multi_step_decay"` | drops at given times | `milestones`, `decay_rate` |
    | `"one_cycle"` | up, then down | `decay_steps`, `min_lr`, `pct_start`, `div_factor`, `anneal` |
    | `"cyclic"` | rises and falls repeatedly | `decay_steps`, `min_lr`, `mode`, `gamma` |
    | `"warmup_stable_decay"` | holds, and falls at the end | `decay_steps`, `min_lr`, `decay` |

    Example:
        ```python
        schedule = tf_optim.schedules.create_schedule(
            "cosine_decay", 1e-3, steps_per_epoch=500, num_epochs=20, warmup_epochs=1, min_lr=1e-5
        )
        optimizer = tf_optim.AdamW(schedule)
        ```

    Args:
        name: String. A name from the table, in any letter case.
        lr: Float >= 0. The highest learning rate. Defaults to `0.01`.
        steps_per_epoch: Integer >= 1. The number of batches in an epoch. Lengths in epochs need it.
            Defaults to `None`.
        total_steps: Integer. The length of the run, with the warm-up. `"warmup_stable_decay"` needs
            it. Defaults to `None`.
        num_epochs: Float. The length of the run in epochs, instead of `total_steps`. Defaults to
            `None`.
        warmup_steps: Integer >= 0. The length of a linear warm-up. Defaults to `None`.
        warmup_epochs: Float >= 0. The length of the warm-up in epochs, instead of `warmup_steps`.
            Defaults to `None`.
        warmup_factor: Float in `[0, 1]`. The warm-up starts at this fraction of `lr`. Defaults to
            `0.0`.
        decay_steps: Integer >= 1. The length of the fall, or of one cycle. `None` is the rest of
            the run after the warm-up. `"exponential_decay"` and `"step_decay"` need it: there it is
            the number of steps for each factor of `decay_rate`. Defaults to `None`.
        decay_epochs: Float. That length in epochs, instead of `decay_steps`. Defaults to `None`.
        min_lr: Float in `[0, lr]`. The last learning rate, or the lowest of `"cyclic"`. `None` is
            0. For `"one_cycle"` it must be above 0, and `None` is `lr / div_factor / 1e4`. Defaults
            to `None`.
        decay_rate: Float in `[0, 1]`. The factor by which the learning rate falls. Defaults to
            `0.9`.
        staircase: Boolean. Whether `"exponential_decay"` drops at intervals, as `"step_decay"`
            does. Defaults to `False`.
        milestones: List. The times of the drops, counted from the end of the warm-up. They are
            epochs if `steps_per_epoch` is given, and otherwise steps. Defaults to `None`.
        power: Float > 0. The power of the polynomial. 1 gives a linear decay. Defaults to `1.0`.
        pct_start: Float in `[0, 1)`. The fraction of `"one_cycle"` in which the learning rate
            rises. Defaults to `0.3`.
        div_factor: Float > 0. `"one_cycle"` starts at `lr` divided by this. Defaults to `25.0`.
        anneal: `"cosine"` or `"linear"`. The shape of the rise and the fall of `"one_cycle"`.
            Defaults to `"cosine"`.
        mode: How the height of `"cyclic"` changes. `"triangular"` keeps it, `"triangular2"` halves
            it after each cycle, and `"exp_range"` multiplies it by `gamma**step`. Defaults to
            `"triangular"`.
        gamma: Float in `(0, 1]`. With `mode="exp_range"`, the factor for each step. Defaults to
            `1.0`.
        decay: `"linear"`, `"cosine"` or `"sqrt"`. The shape of the fall of `"warmup_stable_decay"`.
            Defaults to `"linear"`.
        **arguments: Any other keyword raises an error that names the nearest option.

    Returns:
        A `keras.optimizers.schedules.LearningRateSchedule`, which is saved with the optimizer.

    Raises:
        ValueError: If `name` is unknown, a value is out of range, or a length is missing or is
            given in both steps and epochs.
        TypeError: If the named schedule does not take an option, or a value has the wrong type.
    """
    options = dict(locals())
    key = _key(name)
    lr = NON_NEGATIVE.check("lr", lr)
    request = _Request(
        None if steps_per_epoch is None else COUNT.check("steps_per_epoch", steps_per_epoch),
        options,
    )
    warmup = request.length("warmup_steps", "warmup_epochs") or 0
    start = lr * FRACTION.check("warmup_factor", warmup_factor)
    schedule = _after_warmup(key, lr, request, warmup)
    return WarmUp(schedule, warmup, start) if warmup else schedule
