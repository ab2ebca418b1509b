"""The learning rate schedules that Keras lacks, and `create_schedule` for mindcv's names.

Steps count calls of `apply`, from 0, micro-batches included.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.optimizers.schedules import LearningRateSchedule as Schedule

from .arguments import COUNT, FLAG, FRACTION, NON_NEGATIVE, POSITIVE, STEPS, Choice, Number, unknown

__all__ = ["Cyclic", "OneCycle", "RateList", "WarmUp", "WarmupStableDecay", "create_schedule"]

_SHAPES: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {
    "linear": lambda x: x,
    "cosine": lambda x: (1 - tf.cos(math.pi * x)) / 2,
    "sqrt": tf.sqrt,
}
_register = keras.saving.register_keras_serializable("tf_optim")


def _glide(start: Any, end: Any, progress: tf.Tensor, shape: str = "linear") -> tf.Tensor:
    return start + (end - start) * _SHAPES[shape](tf.clip_by_value(progress, 0.0, 1.0))


def _choose(condition: tf.Tensor, *rates: Any) -> tf.Tensor:
    return tf.where(condition, *(tf.cast(tf.convert_to_tensor(x, dtype_hint=tf.float64), tf.float64) for x in rates))


class _Schedule(Schedule):
    """Computes in float64, and keeps its constructor's arguments as attributes of the same names."""

    def __call__(self, step: Any) -> tf.Tensor:
        return self.rate(tf.cast(tf.convert_to_tensor(step), tf.float64))

    def rate(self, step: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError

    def get_config(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}


@_register
class RateList(_Schedule):
    """One rate for each step; the last one holds."""

    def __init__(self, rates: Sequence[float]) -> None:
        self.rates = [NON_NEGATIVE.check("rates", rate) for rate in rates]
        if not self.rates:
            raise ValueError("`rates` is empty; it needs one rate for each step.")

    def rate(self, step: tf.Tensor) -> tf.Tensor:
        index = tf.cast(tf.clip_by_value(step, 0, len(self.rates) - 1), tf.int32)
        return tf.gather(tf.constant(self.rates, tf.float64), index)


@_register
class WarmUp(_Schedule):
    """Rises linearly from `start_rate` to the first rate of `schedule`, which then starts at its own step 0.

    `schedule` is any Keras schedule, or a number.
    """

    def __init__(self, schedule: Schedule | float, warmup_steps: int, start_rate: float = 0.0) -> None:
        self.schedule = schedule if isinstance(schedule, Schedule) else NON_NEGATIVE.check("schedule", schedule)
        self.warmup_steps = STEPS.check("warmup_steps", warmup_steps)
        self.start_rate = NON_NEGATIVE.check("start_rate", start_rate)

    def rate(self, step: tf.Tensor) -> tf.Tensor:
        later = self.schedule
        if isinstance(later, Schedule):
            later = tf.cast(later(tf.cast(tf.maximum(step - self.warmup_steps, 0), tf.int64)), tf.float64)
        rising = _glide(self.start_rate, later, step / max(self.warmup_steps, 1))
        return _choose(step < self.warmup_steps, rising, later)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "schedule": keras.saving.serialize_keras_object(self.schedule)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> WarmUp:
        return cls(**{**config, "schedule": keras.saving.deserialize_keras_object(config["schedule"])})


@_register
class WarmupStableDecay(_Schedule):
    """Rises linearly from 0 to `peak_rate`, holds it, and falls to `end_rate` in the last `decay_steps`.

    `decay` is the shape of the fall: "linear", "cosine" or "sqrt" (fast at first).
    """

    def __init__(
        self,
        peak_rate: float,
        total_steps: int,
        warmup_steps: int,
        decay_steps: int,
        end_rate: float = 0.0,
        decay: str = "linear",
    ) -> None:
        self.peak_rate = NON_NEGATIVE.check("peak_rate", peak_rate)
        self.total_steps = COUNT.check("total_steps", total_steps)
        self.warmup_steps = Number(0, total_steps, integer=True).check("warmup_steps", warmup_steps)
        self.decay_steps = Number(1, total_steps - warmup_steps, "[]", integer=True).check("decay_steps", decay_steps)
        self.end_rate = NON_NEGATIVE.check("end_rate", end_rate)
        self.decay = Choice(tuple(_SHAPES)).check("decay", decay)

    def rate(self, step: tf.Tensor) -> tf.Tensor:
        rising = _glide(0.0, self.peak_rate, step / max(self.warmup_steps, 1))
        falling = _glide(self.peak_rate, self.end_rate, (step - self.total_steps) / self.decay_steps + 1, self.decay)
        return _choose(step < self.warmup_steps, rising, falling)


@_register
class OneCycle(_Schedule):
    """Smith's one-cycle policy, with the rates of torch's two-phase `OneCycleLR`.

    Rises from `max_rate / div_factor` to `max_rate` in the first `pct_start` of the steps, then falls to the
    starting rate over `final_div_factor`. `anneal` is "cosine" or "linear".
    """

    def __init__(
        self,
        max_rate: float,
        total_steps: int,
        pct_start: float = 0.3,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        anneal: str = "cosine",
    ) -> None:
        self.max_rate = NON_NEGATIVE.check("max_rate", max_rate)
        self.total_steps = COUNT.check("total_steps", total_steps)
        self.pct_start = Number(0.0, 1.0).check("pct_start", pct_start)
        self.div_factor = POSITIVE.check("div_factor", div_factor)
        self.final_div_factor = POSITIVE.check("final_div_factor", final_div_factor)
        self.anneal = Choice(("cosine", "linear")).check("anneal", anneal)

    def rate(self, step: tf.Tensor) -> tf.Tensor:
        start, peak = self.max_rate / self.div_factor, self.pct_start * self.total_steps - 1
        rising = _glide(start, self.max_rate, step / (peak or 1), self.anneal)
        progress = (step - peak) / (self.total_steps - 1 - peak)
        return _choose(step < peak, rising, _glide(self.max_rate, start / self.final_div_factor, progress, self.anneal))


@_register
class Cyclic(_Schedule):
    """Smith's cyclical rates, as in torch's `CyclicLR`: up for `steps_up`, down for `steps_down`, again.

    `mode` is "triangular", "triangular2" (each cycle half as high) or "exp_range" (height times `gamma**step`).
    """

    def __init__(
        self,
        base_rate: float,
        max_rate: float,
        steps_up: int,
        steps_down: int | None = None,
        mode: str = "triangular",
        gamma: float = 1.0,
    ) -> None:
        self.base_rate = NON_NEGATIVE.check("base_rate", base_rate)
        self.max_rate = Number(self.base_rate).check("max_rate", max_rate)
        self.steps_up = COUNT.check("steps_up", steps_up)
        self.steps_down = COUNT.check("steps_down", steps_up if steps_down is None else steps_down)
        self.mode = Choice(("triangular", "triangular2", "exp_range")).check("mode", mode)
        self.gamma = Number(0.0, 1.0, "(]").check("gamma", gamma)
        if self.gamma != 1 and mode != "exp_range":
            raise ValueError(f"`gamma={gamma}` has no effect without `mode='exp_range'`.")

    def rate(self, step: tf.Tensor) -> tf.Tensor:
        period = self.steps_up + self.steps_down
        within = tf.math.floormod(step, period)
        height = tf.minimum(within / self.steps_up, (period - within) / self.steps_down)
        shrink = 0.5 ** tf.floor(step / period) if self.mode == "triangular2" else self.gamma**step
        return self.base_rate + (self.max_rate - self.base_rate) * height * shrink


class _Request:
    """The arguments of `create_schedule`. Lengths are read in steps, however they were given."""

    def __init__(self, steps_per_epoch: int | None, arguments: dict[str, Any]) -> None:
        self.steps_per_epoch, self.arguments = steps_per_epoch, arguments
        self.read: list[str] = []

    def get(self, name: str, default: Any) -> Any:
        self.read.append(name)
        return self.arguments.get(name, default)

    def in_steps(self, name: str, epochs: Any) -> int:
        if self.steps_per_epoch is None:
            raise ValueError(f"`{name}` is in epochs, so it needs `steps_per_epoch`.")
        return round(float(NON_NEGATIVE.check(name, epochs)) * self.steps_per_epoch)

    def length(self, steps: str, epochs: str, default: int | None = None) -> int | None:
        in_steps, in_epochs = self.get(steps, None), self.get(epochs, None)
        if in_steps is not None and in_epochs is not None:
            raise ValueError(f"Give `{steps}` or `{epochs}`, not both.")
        if in_epochs is not None:
            return self.in_steps(epochs, in_epochs)
        return default if in_steps is None else int(STEPS.check(steps, in_steps))

    def needed(self, steps: str, epochs: str, default: int | None = None) -> int:
        value = self.length(steps, epochs, default)
        if value is None or value < 1:
            raise ValueError(f"This schedule needs `{steps}` or `{epochs}`, at least one step long; got {value}.")
        return value


def _multi_step(lr: float, request: _Request) -> Schedule:
    milestones = request.get("milestones", None)
    if not isinstance(milestones, list | tuple) or not milestones:
        raise ValueError(f"`milestones` must be a list of epochs or steps; got {milestones!r}.")
    per_epoch = request.steps_per_epoch
    steps = sorted(request.in_steps("milestones", m) if per_epoch else STEPS.check("milestones", m) for m in milestones)
    factor = FRACTION.check("decay_rate", request.get("decay_rate", 0.9))
    # Keras's boundaries belong to the interval before them.
    return keras.optimizers.schedules.PiecewiseConstantDecay(
        [step - 1 for step in steps], [lr * factor**i for i in range(len(steps) + 1)]
    )


def _after_warmup(name: str, lr: float, request: _Request, warmup: int) -> Schedule:
    built_in = keras.optimizers.schedules
    total = request.length("total_steps", "num_epochs")
    rest = None if total is None else total - warmup
    if name == "constant":
        return RateList([lr])
    if name == "multi_step_decay":
        return _multi_step(lr, request)
    if name == "one_cycle":
        options = {k: request.get(k, v) for k, v in (("pct_start", 0.3), ("div_factor", 25.0), ("anneal", "cosine"))}
        floor = POSITIVE.check("min_lr", request.get("min_lr", lr / options["div_factor"] / 1e4))
        steps = request.needed("decay_steps", "decay_epochs", rest)
        return OneCycle(lr, steps, final_div_factor=lr / options["div_factor"] / floor, **options)
    if name in ("exponential_decay", "step_decay"):
        factor = FRACTION.check("decay_rate", request.get("decay_rate", 0.9))
        staircase = name == "step_decay" or FLAG.check("staircase", request.get("staircase", False))
        return built_in.ExponentialDecay(lr, request.needed("decay_steps", "decay_epochs"), factor, staircase)

    floor = Number(0.0, lr, "[]").check("min_lr", request.get("min_lr", 0.0))
    if name == "cyclic":
        half = max(1, request.needed("decay_steps", "decay_epochs", rest) // 2)
        return Cyclic(floor, lr, half, mode=request.get("mode", "triangular"), gamma=request.get("gamma", 1.0))
    steps = request.needed("decay_steps", "decay_epochs", rest)
    if name == "cosine_decay":
        return built_in.CosineDecay(lr, steps, alpha=floor / lr if lr else 0.0)
    if name == "polynomial_decay":
        return built_in.PolynomialDecay(lr, steps, floor, POSITIVE.check("power", request.get("power", 1.0)))
    whole = request.needed("total_steps", "num_epochs") - warmup
    return WarmupStableDecay(lr, whole, 0, steps, floor, request.get("decay", "linear"))


_NAMES = (
    "constant",
    "cosine_decay",
    "exponential_decay",
    "polynomial_decay",
    "step_decay",
    "multi_step_decay",
    "one_cycle",
    "cyclic",
    "warmup_stable_decay",
)


def create_schedule(name: str, lr: float = 0.01, *, steps_per_epoch: int | None = None, **arguments: Any) -> Schedule:
    """A schedule by name, with `lr` as its highest rate. Each length is given in steps or in epochs.

    Every name takes `total_steps` or `num_epochs`, `warmup_steps` or `warmup_epochs`, and `warmup_factor` (the
    first rate over `lr`; 0). The schedule proper starts when the warm-up ends. Its length, `decay_steps` or
    `decay_epochs`, is by default the rest of the run.

    | `name` | Further arguments |
    |---|---|
    | constant | |
    | cosine_decay | `min_lr` |
    | polynomial_decay | `min_lr`, `power` |
    | exponential_decay, step_decay | `decay_rate`, the factor for each `decay_steps`, which is required |
    | multi_step_decay | `decay_rate`, `milestones`: epochs if `steps_per_epoch` is given, else steps |
    | one_cycle | `min_lr`, `pct_start`, `div_factor`, `anneal` |
    | cyclic | `min_lr`, `mode`, `gamma`; `decay_steps` is one cycle |
    | warmup_stable_decay | `min_lr`, `decay`; `decay_steps` is the final fall |
    """
    key = str(name).strip().lower()
    if key not in _NAMES:
        raise ValueError(unknown("schedule", name, _NAMES))
    lr = NON_NEGATIVE.check("lr", lr)
    request = _Request(None if steps_per_epoch is None else COUNT.check("steps_per_epoch", steps_per_epoch), arguments)
    warmup = request.length("warmup_steps", "warmup_epochs") or 0
    start = lr * FRACTION.check("warmup_factor", request.get("warmup_factor", 0.0))
    schedule = _after_warmup(key, lr, request, warmup)
    for argument in arguments:
        if argument not in request.read:
            raise TypeError(unknown(f"argument of the schedule {key}:", argument, dict.fromkeys(request.read)))
    return WarmUp(schedule, warmup, start) if warmup else schedule
