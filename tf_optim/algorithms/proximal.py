"""Proximal steps (Duchi and Singer, 2009), whose L1 term sets weights to exactly zero."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ..arguments import NON_NEGATIVE, static
from ..optimizer import Optimizer
from ..registry import register
from ..rule import Result, Rule, Settings, State, Tensor, elementwise, keeps
from .adagrad import accumulator


def _proximal_step(w: Tensor, g: Tensor, rate: Tensor, h: Settings) -> Tensor:
    """p = w - η·g;  sign(p)·max(|p| - η·l1, 0) / (1 + η·l2)."""
    p = w - rate * g
    shrunk = tf.maximum(tf.abs(p) - rate * h.l1_regularization_strength, 0.0)
    return tf.sign(p) * shrunk / (1 + rate * h.l2_regularization_strength)


@elementwise
def proximal_gradient_descent(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    """The proximal step with η = lr."""
    return _proximal_step(w, g, h.lr, h), {}


@elementwise
def proximal_adagrad(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    """a ← a + g²; the proximal step with η = lr / √a, or none while a is 0."""
    a = s["accumulator"] + g * g
    return _proximal_step(w, g, tf.math.divide_no_nan(h.lr, tf.sqrt(a)), h), {"accumulator": a}


_PENALTIES = {"l1_regularization_strength": NON_NEGATIVE, "l2_regularization_strength": NON_NEGATIVE}


@register("classic")
class ProximalGradientDescent(Optimizer):
    """Gradient descent with L1 and L2 penalties in a proximal step. Lazy by default."""

    rule = Rule(proximal_gradient_descent, keeps(), steps=False, rowwise=True)
    ranges = _PENALTIES
    defaults = {"lazy": True}

    def __init__(
        self,
        learning_rate: Any = 0.01,
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            learning_rate,
            l1_regularization_strength=l1_regularization_strength,
            l2_regularization_strength=l2_regularization_strength,
            **kwargs,
        )


@register("classic")
class ProximalAdagrad(Optimizer):
    """Adagrad with L1 and L2 penalties in a proximal step. Lazy by default."""

    rule = Rule(proximal_adagrad, accumulator, steps=False, rowwise=True)
    ranges = {"initial_accumulator_value": static(NON_NEGATIVE), **_PENALTIES}
    defaults = {"lazy": True}

    def __init__(
        self,
        learning_rate: Any = 0.001,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            learning_rate,
            initial_accumulator_value=initial_accumulator_value,
            l1_regularization_strength=l1_regularization_strength,
            l2_regularization_strength=l2_regularization_strength,
            **kwargs,
        )
