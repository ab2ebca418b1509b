"""Yogi (Zaheer et al., 2018)."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_optim._utils.rates import Rate
from tf_optim.algorithms.adam import MOMENT_RANGES, direction, raw_epsilon, step_size
from tf_optim.algorithms.proximal import PENALTIES, penalized
from tf_optim.arguments import FLAG, NON_NEGATIVE, Choice, static
from tf_optim.optimizer import Optimizer
from tf_optim.registry import register
from tf_optim.rule import (
    ParameterInfo,
    Result,
    Rule,
    Settings,
    Shape,
    Slot,
    State,
    Tensor,
    elementwise,
)


@elementwise
def yogi(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    m = h.beta_1.average(s["momentum"], g)
    excess = s["velocity"] - g * g
    sign = tf.sign(excess) if h.activation == "sign" else tf.tanh(10 * excess)
    v = s["velocity"] - h.beta_2.rest * sign * (g * g)
    state = {"momentum": m, "velocity": v}
    if h.epsilon_after_correction and not h.has_penalty:
        # The same step as below, but rounded as the other rules that follow optax round it.
        return w - h.lr * direction(m, v, h), state
    rate = step_size(h) / (tf.sqrt(v) + raw_epsilon(h))
    w = w - rate * m
    if h.has_penalty:
        w = penalized(w, rate, h)
    return w, state


def _slots(h: Settings, shape: Shape) -> list[Slot]:
    return [Slot("momentum", h.initial_momentum), Slot("velocity", h.initial_accumulator_value)]


def _has_penalty(h: Settings) -> bool:
    return bool(h.l1_regularization_strength or h.l2_regularization_strength)


def _specialize(h: Settings, info: ParameterInfo) -> dict[str, bool]:
    """Leaves the proximal step out of the kernel where it would change nothing."""
    return {"has_penalty": _has_penalty(h)}


@register("newer")
class Yogi(Optimizer):
    """Adam whose second moment changes additively.

    When gradients become small, Adam's second moment falls quickly and its steps can jump. Yogi's
    moves by an amount that depends only on the new gradient, so the step size rises slowly.

    Update rule:
        ```python
        # m starts at initial_momentum
        # v starts at initial_accumulator_value
        m = beta_1 * m + (1 - beta_1) * g
        s = sign(v - g**2) if activation == "sign" else tanh(10 * (v - g**2))
        v = v - (1 - beta_2) * s * g**2
        c = sqrt(1 - beta_2**t)
        e = epsilon * c if epsilon_after_correction else epsilon
        size = lr * c / (1 - beta_1**t) / (sqrt(v) + e)
        p = w - size * m
        p = sign(p) * maximum(abs(p) - size * l1_regularization_strength, 0)
        w = p / (1 + size * l2_regularization_strength)
        ```

    Where to start:
        Start with the defaults. Both the learning rate and `epsilon` are much higher than Adam's,
        as in the paper, so do not copy Adam's values.

    Other libraries:
        It follows optax's `yogi`. For the class of TensorFlow Addons, pass
        `epsilon_after_correction=False`, `initial_momentum=0.0` and `unlisted_rows="skip_weights"`.
        Keras and `torch.optim` have none.

    Example:
        ```python
        optimizer = tf_optim.Yogi(learning_rate=1e-2)
        model.compile(optimizer=optimizer, loss="mse")
        model.fit(x, y)
        ```

    Args:
        learning_rate: Float, schedule, callable, list or variable. The learning rate;
            `tf_optim.Optimizer` describes these forms. Defaults to `0.01`.
        beta_1: Float in `[0, 1)`, a schedule or a callable. The decay factor of the first moment,
            which is the moving average of the gradient. Defaults to `0.9`.
        beta_2: Float in `[0, 1)`, a schedule or a callable. How slowly the second moment changes:
            it moves by `1 - beta_2` times the squared gradient. Defaults to `0.999`.
        epsilon: Float >= 0, a schedule or a callable. A small constant that keeps the denominator
            away from zero. Defaults to `0.001`.
        epsilon_after_correction: Boolean. Whether `epsilon` is added after the bias correction of
            the second moment, as in optax, or before it, as in TensorFlow Addons. Defaults to
            `True`.
        initial_momentum: Float >= 0. The value that the first moment starts from. Defaults to
            `1e-06`.
        initial_accumulator_value: Float >= 0. The value that the second moment starts from.
            Defaults to `1e-06`.
        l1_regularization_strength: Float >= 0, a schedule or a callable. The strength of the L1
            penalty, which sets small weights to exactly zero. Defaults to `0.0`.
        l2_regularization_strength: Float >= 0, a schedule or a callable. The strength of the L2
            penalty. Defaults to `0.0`.
        activation: `"sign"` or `"tanh"`. The function that tells whether the second moment rises or
            falls. `"tanh"` is a smooth form of `"sign"`. Defaults to `"sign"`.
        **kwargs: The arguments of every optimizer, such as `clipnorm`, `groups` and `use_ema`.

    References:
        - Zaheer, Reddi, Sachan, Kale and Kumar, 2018, "Adaptive Methods for Nonconvex
          Optimization", NeurIPS.
    """

    rule = Rule(yogi, _slots, specialize=_specialize, rowwise=True)
    ranges = {
        **MOMENT_RANGES,
        "epsilon_after_correction": FLAG,
        "initial_momentum": static(NON_NEGATIVE),
        "initial_accumulator_value": static(NON_NEGATIVE),
        **PENALTIES,
        "activation": Choice(("sign", "tanh")),
    }

    def __init__(
        self,
        learning_rate: Any = 0.01,
        beta_1: Rate = 0.9,
        beta_2: Rate = 0.999,
        epsilon: Rate = 1e-3,
        *,
        epsilon_after_correction: bool = True,
        initial_momentum: float = 1e-6,
        initial_accumulator_value: float = 1e-6,
        l1_regularization_strength: Rate = 0.0,
        l2_regularization_strength: Rate = 0.0,
        activation: str = "sign",
        **kwargs: Any,
    ) -> None:
        super().__init__(
            learning_rate,
            beta_1=beta_1,
            beta_2=beta_2,
            epsilon=epsilon,
            epsilon_after_correction=epsilon_after_correction,
            initial_momentum=initial_momentum,
            initial_accumulator_value=initial_accumulator_value,
            l1_regularization_strength=l1_regularization_strength,
            l2_regularization_strength=l2_regularization_strength,
            activation=activation,
            **kwargs,
        )

    def check_settings(self, h: Settings) -> None:
        super().check_settings(h)
        if h.cautious and _has_penalty(h):
            raise ValueError(
                "Yogi cannot be `cautious` with an L1 or L2 penalty: its update is then not a step "
                "that could be masked."
            )
