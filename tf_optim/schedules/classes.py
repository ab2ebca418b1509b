"""The schedules that Keras lacks."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import keras
import tensorflow as tf
from keras.optimizers.schedules import LearningRateSchedule as Schedule

from tf_optim._keras_versions import is_schedule_object, serialized
from tf_optim.arguments import COUNT, NON_NEGATIVE, POSITIVE, STEPS, Choice, Number

_SHAPES: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {
    "linear": lambda x: x,
    "cosine": lambda x: (1 - tf.cos(math.pi * x)) / 2,
    "sqrt": tf.sqrt,
}
_Class = TypeVar("_Class", bound=type)


def _register(cls: _Class) -> _Class:
    cls.__module__ = "tf_optim.schedules"  # what saved files name
    keras.saving.register_keras_serializable("tf_optim")(cls)
    return cls


def _glide(start: Any, end: Any, progress: tf.Tensor, shape: str = "linear") -> tf.Tensor:
    return start + (end - start) * _SHAPES[shape](tf.clip_by_value(progress, 0.0, 1.0))


def _choose(condition: tf.Tensor, *rates: Any) -> tf.Tensor:
    return tf.where(
        condition,
        *(tf.cast(tf.convert_to_tensor(x, dtype_hint=tf.float64), tf.float64) for x in rates),
    )


class _Schedule(Schedule):
    """Computes in float64, and keeps its constructor's arguments as attributes of the
    same names.
    """

    def __call__(self, step: Any) -> tf.Tensor:
        return self.rate(tf.cast(tf.convert_to_tensor(step), tf.float64))

    def rate(self, step: tf.Tensor) -> tf.Tensor:
        """Computes the learning rate. Calling the schedule does the same for a step of any type.

        Args:
            step: Float64 scalar tensor. The step, from 0.
        """
        raise NotImplementedError

    def get_config(self) -> dict[str, Any]:
        """Returns the constructor's arguments, from which `from_config` makes an equal schedule."""
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}


@_register
class RateList(_Schedule):
    """A schedule with one learning rate for each step. The last one holds from then on.

    An optimizer makes one from a list that is given as its `learning_rate`.

    Example:
        ```python
        schedule = tf_optim.schedules.RateList([0.5, 0.25])
        assert [float(schedule(step)) for step in range(3)] == [0.5, 0.25, 0.25]
        ```

    Args:
        rates: Sequence of floats >= 0. The learning rates of steps 0, 1 and so on.

    Raises:
        ValueError: If `rates` is empty, or has a negative value.
    """

    def __init__(self, rates: Sequence[float]) -> None:
        self.rates = [NON_NEGATIVE.check("rates", rate) for rate in rates]
        if not self.rates:
            raise ValueError("`rates` is empty; it needs one rate for each step.")

    def rate(self, step: tf.Tensor) -> tf.Tensor:
        index = tf.cast(tf.clip_by_value(step, 0, len(self.rates) - 1), tf.int32)
        return tf.gather(tf.constant(self.rates, tf.float64), index)


@_register
class WarmUp(_Schedule):
    """Puts a linear warm-up before any schedule.

    The learning rate rises from `start_rate` to the first value of `schedule`, which then starts at
    its own step 0. So the whole is `warmup_steps` longer than `schedule`.

    Example:
        ```python
        decay = keras.optimizers.schedules.CosineDecay(1e-3, decay_steps=900)
        optimizer = tf_optim.AdamW(tf_optim.schedules.WarmUp(decay, warmup_steps=100))
        ```

    Args:
        schedule: A `keras.optimizers.schedules.LearningRateSchedule`, or a float for a constant
            learning rate after the warm-up.
        warmup_steps: Integer >= 0. The length of the warm-up.
        start_rate: Float >= 0. The learning rate of step 0. Defaults to `0.0`.
    """

    def __init__(
        self, schedule: Schedule | float, warmup_steps: int, start_rate: float = 0.0
    ) -> None:
        self.schedule: Any = schedule
        if not is_schedule_object(schedule):
            self.schedule = NON_NEGATIVE.check("schedule", schedule)
        self.warmup_steps = STEPS.check("warmup_steps", warmup_steps)
        self.start_rate = NON_NEGATIVE.check("start_rate", start_rate)

    def rate(self, step: tf.Tensor) -> tf.Tensor:
        later = self.schedule
        if is_schedule_object(later):
            later = tf.cast(
                later(tf.cast(tf.maximum(step - self.warmup_steps, 0), tf.int64)), tf.float64
            )
        rising = _glide(self.start_rate, later, step / max(self.warmup_steps, 1))
        return _choose(step < self.warmup_steps, rising, later)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "schedule": serialized(self.schedule)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> WarmUp:
        schedule = config["schedule"]
        if isinstance(schedule, dict):
            schedule = keras.saving.deserialize_keras_object(schedule)
        return cls(**{**config, "schedule": schedule})


@_register
class WarmupStableDecay(_Schedule):
    """A linear warm-up, a constant learning rate, and a decay at the end of the run.

    Until the decay begins, the learning rate does not depend on `total_steps`. So a checkpoint from
    before then can be continued to a run of any length.

    Example:
        ```python
        schedule = tf_optim.schedules.WarmupStableDecay(
            1.0, 1000, warmup_steps=100, decay_steps=200
        )
        assert [float(schedule(step)) for step in (50, 500, 900, 1000)] == [0.5, 1.0, 0.5, 0.0]
        ```

    Args:
        peak_rate: Float >= 0. The learning rate between the warm-up and the decay.
        total_steps: Integer >= 1. The length of the run, with the warm-up and the decay.
        warmup_steps: Integer >= 0. The number of steps over which the learning rate rises from 0.
        decay_steps: Integer >= 1. The number of last steps over which it falls to `end_rate`.
        end_rate: Float >= 0. The learning rate from `total_steps` on. Defaults to `0.0`.
        decay: The shape of the fall: `"linear"`, `"cosine"`, or `"sqrt"`, which is fast at first.
            Defaults to `"linear"`.

    Raises:
        ValueError: If the warm-up and the decay together are longer than `total_steps`.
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
        self.decay_steps = Number(1, total_steps - warmup_steps, "[]", integer=True).check(
            "decay_steps", decay_steps
        )
        self.end_rate = NON_NEGATIVE.check("end_rate", end_rate)
        self.decay = Choice(tuple(_SHAPES)).check("decay", decay)

    def rate(self, step: tf.Tensor) -> tf.Tensor:
        rising = _glide(0.0, self.peak_rate, step / max(self.warmup_steps, 1))
        falling = _glide(
            self.peak_rate,
            self.end_rate,
            (step - self.total_steps) / self.decay_steps + 1,
            self.decay,
        )
        return _choose(step < self.warmup_steps, rising, falling)


@_register
class OneCycle(_Schedule):
    """The one-cycle policy: the learning rate rises once, and then falls far below its start.

    It gives the learning rates of torch's two-phase `OneCycleLR`. Unlike that class, it leaves the
    momentum alone.

    Example:
        ```python
        optimizer = tf_optim.Momentum(tf_optim.schedules.OneCycle(0.1, total_steps=1000))
        ```

    Args:
        max_rate: Float >= 0. The highest learning rate.
        total_steps: Integer >= 1. The length of the cycle. The last learning rate holds after it.
        pct_start: Float in `[0, 1)`. The fraction of the steps in which the learning rate rises.
            Defaults to `0.3`.
        div_factor: Float > 0. The first learning rate is `max_rate` divided by this. Defaults to
            `25.0`.
        final_div_factor: Float > 0. The last learning rate is the first one divided by this.
            Defaults to `1e4`.
        anneal: The shape of the rise and the fall: `"cosine"` or `"linear"`. Defaults to
            `"cosine"`.

    References:
        - Smith and Topin, 2017, "Super-Convergence: Very Fast Training of Neural Networks Using
          Large Learning Rates". <https://arxiv.org/abs/1708.07120>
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
        start = self.max_rate / self.div_factor
        peak = self.pct_start * self.total_steps - 1
        rising = _glide(start, self.max_rate, step / (peak or 1), self.anneal)
        progress = (step - peak) / (self.total_steps - 1 - peak)
        return _choose(
            step < peak,
            rising,
            _glide(self.max_rate, start / self.final_div_factor, progress, self.anneal),
        )


@_register
class Cyclic(_Schedule):
    """A learning rate that rises and falls linearly, again and again.

    It gives the learning rates of torch's `CyclicLR`, and leaves the momentum alone.

    Example:
        ```python
        optimizer = tf_optim.Momentum(tf_optim.schedules.Cyclic(0.001, 0.1, steps_up=500))
        ```

    Args:
        base_rate: Float >= 0. The learning rate at the start and the end of each cycle.
        max_rate: Float >= `base_rate`. The learning rate at the peak, before `mode` lowers it.
        steps_up: Integer >= 1. The length of the rise.
        steps_down: Integer >= 1, or `None` for `steps_up`. The length of the fall. Defaults to
            `None`.
        mode: How the height above `base_rate` changes. `"triangular"` keeps it, `"triangular2"`
            halves it after each cycle, and `"exp_range"` multiplies it by `gamma**step`. Defaults
            to `"triangular"`.
        gamma: Float in `(0, 1]`. With `mode="exp_range"`, the factor for each step. Defaults to
            `1.0`.

    Raises:
        ValueError: If `gamma` is set with another `mode`.

    References:
        - Smith, 2017, "Cyclical Learning Rates for Training Neural Networks".
          <https://arxiv.org/abs/1506.01186>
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
