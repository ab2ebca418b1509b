"""Follow the regularized leader (McMahan et al., 2013)."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ..arguments import NON_NEGATIVE, NON_POSITIVE, constant, static
from ..optimizer import Optimizer
from ..registry import register
from ..rule import Result, Rule, Settings, Slot, State, Tensor, elementwise


@elementwise
def ftrl(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    """With p = -learning_rate_power and a' = a + g²:

    z ← z + g + 2·shrinkage·w - w·(a'ᵖ - aᵖ) / lr;  w ← (clip(z, ±l1) - z) / ((a'ᵖ + β) / lr + 2·l2).

    At a rate of 0, and for a weight whose accumulator is still 0, z and w stay.
    """
    a, z = s["accumulator"], s["linear"]
    grown = a + g * g
    before, after = (tf.sqrt(x) if h.square_root else x**-h.learning_rate_power for x in (a, grown))
    l1 = h.l1_regularization_strength
    linear = z + g + 2 * h.l2_shrinkage_regularization_strength * w - (after - before) / h.lr * w
    quadratic = (after + h.beta) / h.lr + 2 * h.l2_regularization_strength
    moves = tf.not_equal(h.lr, 0) & tf.not_equal(quadratic, 0)
    linear = tf.where(moves, linear, z)
    w = tf.where(moves, (tf.maximum(tf.minimum(linear, l1), -l1) - linear) / quadratic, w)
    return w, {"accumulator": grown, "linear": linear}


@register("drop-in")
class Ftrl(Optimizer):
    """Keras's Ftrl, but lazy by default: it recomputes each weight that it touches, so it leaves the others."""

    rule = Rule(
        ftrl,
        lambda h, shape: [Slot("accumulator", h.initial_accumulator_value), Slot("linear")],
        specialize=lambda h, info: {"square_root": h.learning_rate_power == -0.5},
        rowwise=True,
        steps=False,
    )
    ranges = {
        "learning_rate_power": constant(NON_POSITIVE),
        "initial_accumulator_value": static(NON_NEGATIVE),
        "l1_regularization_strength": NON_NEGATIVE,
        "l2_regularization_strength": NON_NEGATIVE,
        "l2_shrinkage_regularization_strength": NON_NEGATIVE,
        "beta": NON_NEGATIVE,
    }
    defaults = {"lazy": True}

    def __init__(
        self,
        learning_rate: Any = 0.001,
        learning_rate_power: float = -0.5,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
        l2_shrinkage_regularization_strength: float = 0.0,
        beta: float = 0.0,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            learning_rate,
            *args,
            learning_rate_power=learning_rate_power,
            initial_accumulator_value=initial_accumulator_value,
            l1_regularization_strength=l1_regularization_strength,
            l2_regularization_strength=l2_regularization_strength,
            l2_shrinkage_regularization_strength=l2_shrinkage_regularization_strength,
            beta=beta,
            **kwargs,
        )

    def check_settings(self, h: Settings) -> None:
        super().check_settings(h)
        if h.state_dtype in ("bfloat16", "int8"):
            raise ValueError(
                f"Ftrl cannot take `state_dtype={h.state_dtype!r}`: its weights are computed from its state."
            )
