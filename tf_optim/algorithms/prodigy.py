"""Prodigy (Mishchenko and Defazio, 2024): Adam that estimates its own learning rate."""

from __future__ import annotations

import math
from typing import Any

import tensorflow as tf

from tf_optim._utils.rates import Rate
from tf_optim._utils.segments import reduce_sum
from tf_optim.algorithms.adam import MOMENT_RANGES, moments
from tf_optim.arguments import FLAG, NON_NEGATIVE, POSITIVE, Number, constant
from tf_optim.optimizer import Optimizer
from tf_optim.registry import register
from tf_optim.rule import (
    GlobalReduction,
    Result,
    Rule,
    Settings,
    Slot,
    State,
    Tensor,
    elementwise,
    packable,
    scalar_slot,
)


def _derive(h: Settings) -> State:
    return {
        "corrected_lr": h.lr * h.beta_1.gain * h.beta_2.root,
        "beta_3": tf.sqrt(h.beta_2.rate),
        # The rate without the schedule that groups share.
        "relative_lr": tf.math.divide_no_nan(h.lr, tf.reduce_max(h.lr)),
    }


def _rate(h: Settings) -> Tensor:
    """Returns the factor that turns the estimate d into this step's size."""
    if h.use_bias_correction:
        return h.corrected_lr
    return h.lr


def _missed_decay(s: State, h: Settings) -> Tensor:
    """Returns β₃ to the power of the steps that have passed without a gradient.

    `started` is 0 before the first gradient. From 2 on, it is the step after the latest one.
    """
    return h.beta_3 ** tf.where(s["started"] > 1, tf.maximum(h.t - s["started"], 0.0), 0.0)


def _gradient_sum(g: Tensor, s: State, h: Settings) -> Tensor:
    """s ← β₃s + k·d·g/d₀. With `safeguard_warmup`, k is d times this variable's share of the
    highest lr.
    """
    k = h.d * (h.relative_lr if h.safeguard_warmup else _rate(h))
    return (h.beta_3 * _missed_decay(s, h)) * s["gradient_sum"] + (k * h.d / h.d0) * g


def _origin(w: Tensor, s: State) -> Tensor:
    """Returns w₀, the weights before the first step."""
    return tf.where(s["started"] > 0, s["origin"], w)


@packable
def _measure(w: Tensor, g: Tensor, s: State, h: Settings) -> list[Tensor]:
    return [
        _rate(h) * reduce_sum(g * (_origin(w, s) - w)),
        _missed_decay(s, h) * reduce_sum(tf.abs(s["gradient_sum"])),
        reduce_sum(tf.abs(_gradient_sum(g, s, h))),
    ]


def _combine(totals: Any, h: Settings) -> State:
    """r ← β₃r + (d/d₀)·k·⟨g, w₀ - w⟩;  d ← max(d, d_coef·r/‖s‖₁), both sums over all variables.

    A variable without a gradient still has its share in r, so it keeps its share in ‖s‖₁, and both
    decay.
    """
    progress, old_norm, new_norm = totals
    r = h.beta_3 * h.r + h.d * h.d / h.d0 * progress
    s_norm = new_norm + h.beta_3 * tf.maximum(h.s_norm - old_norm, 0.0)
    return {
        "d": tf.maximum(h.d, tf.math.divide_no_nan(h.d_coef * r, s_norm)),
        "r": r,
        "s_norm": s_norm,
    }


@packable
@elementwise
def prodigy(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    m, v = moments(h.d * g, s, h)
    step = (h.d * _rate(h)) * (m / (tf.sqrt(v) + h.next_d * h.epsilon) + h.weight_decay * w)
    state = {"momentum": m, "velocity": v, "gradient_sum": _gradient_sum(g, s, h)}
    return w - step, {**state, "origin": _origin(w, s), "started": h.t + 1}


@register("newer")
class Prodigy(Optimizer):
    """Adam that estimates its own learning rate.

    It estimates the distance from the initial weights to a solution, and sizes its steps by that
    estimate, `d`. Use it when you cannot afford to tune a learning rate. It keeps four slots of
    state, twice as many as Adam.

    Update rule:
        ```python
        # d starts at d0
        # w0 starts at w
        c = sqrt(1 - beta_2**t) / (1 - beta_1**t) if use_bias_correction else 1
        k = d * lr * c
        m = beta_1 * m + (1 - beta_1) * d * g
        v = beta_2 * v + (1 - beta_2) * (d * g)**2
        s = sqrt(beta_2) * s + (d if safeguard_warmup else k) * d / d0 * g
        r = sqrt(beta_2) * r + k * d / d0 * sum(g * (w0 - w))
        d = max(d, d_coef * r / sum(abs(s)))
        w = w - k * (m / (sqrt(v) + d * epsilon) + weight_decay * w)
        ```

        The sums run over all variables, which share `r` and `d`. So all groups must have the same
        `beta_2`, `d0` and `d_coef`. With `safeguard_warmup`, a variable's term in `s` is weighted
        by its share of the highest learning rate.

    Where to start:
        Leave the learning rate at 1: it multiplies the estimate. A schedule that decays from 1 ends
        lower still. Set `safeguard_warmup=True` if it has a warm-up. To make the steps larger or
        smaller, change `d_coef`.

        Expect a slow start. The weights hardly move in the first 20 steps or so, while `d` grows
        from `d0`. The loss that `fit` shows is the epoch's mean, which includes those steps, so
        judge a short run by `evaluate`. After 300 steps on a character transformer with two blocks,
        `fit` showed 2.68 for Prodigy and 2.63 for Adam, but the validation losses were 2.26 and
        2.32. With `d0=1e-4` the slow start is about half as long: `fit` showed 2.56, and the run
        ended at 2.26.

    Other libraries:
        It follows `optax.contrib.prodigy`. The authors' `prodigyopt` has the same rule, but its
        default is `use_bias_correction=False`. Keras and `torch.optim` have none.

    Example:
        ```python
        optimizer = tf_optim.Prodigy(learning_rate=1.0)
        model.compile(optimizer=optimizer, loss="mse")
        model.fit(x, y)
        print(float(optimizer.d))  # the estimate so far
        ```

    Args:
        learning_rate: Float, schedule, callable, list or variable. The learning rate;
            `tf_optim.Optimizer` describes these forms. Defaults to `1.0`.
        beta_1: Float in `[0, 1)`, a schedule or a callable. The decay factor of the first moment,
            which is the moving average of the gradient. Defaults to `0.9`.
        beta_2: Float in `[0, 1)`, a schedule or a callable. The decay factor of the second moment,
            which is the moving average of the squared gradient. Defaults to `0.999`.
        epsilon: Float >= 0, a schedule or a callable. A small constant that keeps the denominator
            away from zero. Defaults to `1e-08`.
        d0: Float > 0. The first estimate. It should be too small, since the estimate can only grow.
            Defaults to `1e-06`.
        d_coef: Float > 0, a schedule or a callable. A factor on the estimate. Defaults to `1.0`.
        safeguard_warmup: Boolean. Whether to keep the learning rate out of the estimate's
            denominator, so that a warm-up does not inflate the estimate. Defaults to `False`.
        use_bias_correction: Boolean. Whether to correct the moments for their start at zero, as
            Adam does. Without it the first steps are larger, and `d` tends to settle lower.
            Defaults to `True`.
        **kwargs: The arguments of every optimizer, such as `clipnorm`, `groups` and `use_ema`.

    References:
        - Mishchenko and Defazio, 2024, "Prodigy: An Expeditiously Adaptive Parameter-Free Learner".
          <https://arxiv.org/abs/2306.06101>
    """

    rule = Rule(
        prodigy,
        lambda h, shape: [
            *map(Slot, ("momentum", "velocity", "gradient_sum")),
            Slot("origin", exact=True),
            scalar_slot("started"),
        ],
        _derive,
        rowwise=False,
        decays_inside=True,
        restarts=("started",),
        weight_copies=("origin",),
        reduction=GlobalReduction(
            lambda h: {"d": h.d0, "r": 0.0, "s_norm": 0.0},
            _measure,
            _combine,
            settings=("beta_2", "d0", "d_coef"),
            ranges={"d": POSITIVE, "r": Number(-math.inf, math.inf, "()"), "s_norm": NON_NEGATIVE},
        ),
    )
    rate_is_multiplier = True
    ranges = {
        **MOMENT_RANGES,
        "d0": constant(POSITIVE),
        "d_coef": POSITIVE,
        "safeguard_warmup": FLAG,
        "use_bias_correction": FLAG,
    }

    def __init__(
        self,
        learning_rate: Any = 1.0,
        beta_1: Rate = 0.9,
        beta_2: Rate = 0.999,
        epsilon: Rate = 1e-8,
        d0: float = 1e-6,
        d_coef: Rate = 1.0,
        safeguard_warmup: bool = False,
        *,
        use_bias_correction: bool = True,
        **kwargs: Any,
    ) -> None:
        kwargs.update(
            d0=d0,
            d_coef=d_coef,
            safeguard_warmup=safeguard_warmup,
            use_bias_correction=use_bias_correction,
        )
        super().__init__(learning_rate, beta_1=beta_1, beta_2=beta_2, epsilon=epsilon, **kwargs)

    @property
    def d(self) -> Any:
        """The current estimate, as a variable.

        The size of a step is `d` times the learning rate.
        """
        return self._opt_state.scalars["d"]
