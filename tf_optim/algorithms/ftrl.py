"""Follow the regularized leader (McMahan et al., 2013)."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_optim._utils.rates import Rate
from tf_optim.arguments import NON_NEGATIVE, NON_POSITIVE, constant, static
from tf_optim.optimizer import Optimizer
from tf_optim.registry import register
from tf_optim.rule import Result, Rule, Settings, Slot, State, Tensor, elementwise


@elementwise
def ftrl(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    a = s["accumulator"]
    z = s["linear"]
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
    """Follow the regularized leader (FTRL-Proximal).

    It is meant for wide, shallow models with many sparse features, such as those that predict
    clicks. Its L1 penalty sets weights to exactly zero. It computes each weight anew from its
    state, so it overwrites initial weights, and refuses a `state_dtype` of `"bfloat16"` or
    `"int8"`.

    Update rule:
        ```python
        # a starts at initial_accumulator_value
        p, l1, l2 = -learning_rate_power, l1_regularization_strength, l2_regularization_strength
        z = z + g + 2 * l2_shrinkage_regularization_strength * w - w * ((a + g**2)**p - a**p) / lr
        a = a + g**2
        w = (clip(z, -l1, l1) - z) / ((a**p + beta) / lr + 2 * l2)
        ```

        `z` and `w` stay as they are where the learning rate or the last denominator is 0.

    Where to start:
        Like Adagrad, it needs a higher learning rate than Adam: try 0.01 to 0.1. Then raise
        `l1_regularization_strength` until the model is as sparse as you want.

    Other libraries:
        It has the arguments and the update of `keras.optimizers.Ftrl`. But it is `lazy` by default:
        rows that a sparse gradient does not list are kept, where Keras recomputes them, and so sets
        rows that were never listed to zero.

    Example:
        ```python
        optimizer = tf_optim.Ftrl(learning_rate=0.05, l1_regularization_strength=1e-3)
        model.compile(optimizer=optimizer, loss="mse")
        model.fit(x, y)
        ```

    Args:
        learning_rate: Float, schedule, callable, list or variable. The learning rate;
            `tf_optim.Optimizer` describes these forms. Defaults to `0.001`.
        learning_rate_power: Float <= 0. The power of the accumulator by which each weight's
            learning rate falls. 0 keeps it fixed. Defaults to `-0.5`.
        initial_accumulator_value: Float >= 0. The value that the sum of squared gradients starts
            from. Defaults to `0.1`.
        l1_regularization_strength: Float >= 0, a schedule or a callable. The strength of the L1
            penalty, which sets small weights to exactly zero. Defaults to `0.0`.
        l2_regularization_strength: Float >= 0, a schedule or a callable. The strength of the L2
            penalty in the denominator, which stabilizes the weights. Defaults to `0.0`.
        l2_shrinkage_regularization_strength: Float >= 0, a schedule or a callable. The strength of
            an L2 penalty that is added to the gradient, and so shrinks the weights. Defaults to
            `0.0`.
        beta: Float >= 0, a schedule or a callable. The paper's beta, which limits the first steps.
            Defaults to `0.0`.
        **kwargs: The arguments of every optimizer, such as `clipnorm`, `groups` and `use_ema`.

    References:
        - McMahan et al., 2013, "Ad Click Prediction: a View from the Trenches", KDD.
    """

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
        l1_regularization_strength: Rate = 0.0,
        l2_regularization_strength: Rate = 0.0,
        l2_shrinkage_regularization_strength: Rate = 0.0,
        beta: Rate = 0.0,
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
                f"Ftrl cannot take `state_dtype={h.state_dtype!r}`: its weights are computed from "
                "its state."
            )
