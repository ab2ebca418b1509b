"""Adagrad (Duchi et al., 2011), with one accumulator for each weight or for each row."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ..arguments import FLAG, NON_NEGATIVE, static
from ..optimizer import Optimizer
from ..registry import register
from ..rule import Drift, Result, Rule, Settings, Shape, Slot, State, Tensor, elementwise


def adagrad_step(w: Tensor, g: Tensor, a: Tensor, h: Settings) -> Tensor:
    """w - lr·g / √(a + ε), or with `epsilon_outside_root` w - lr·g / (√a + ε). 0/0 counts as 0."""
    root = tf.sqrt(a) + h.epsilon if h.epsilon_outside_root else tf.sqrt(a + h.epsilon)
    return w - tf.math.divide_no_nan(h.lr * g, root)


@elementwise
def adagrad(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    """a ← a + g², then `adagrad_step`."""
    a = s["accumulator"] + g * g
    return adagrad_step(w, g, a, h), {"accumulator": a}


def row_wise_adagrad(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    """a ← a + the mean of g² over the row, then `adagrad_step`."""
    axes = list(range(1, g.shape.rank))
    a = s["accumulator"] + tf.reduce_mean(g * g, axes)
    return adagrad_step(w, g, a[(..., *[None] * len(axes))], h), {"accumulator": a}


def accumulator(h: Settings, shape: Shape) -> list[Slot]:
    return [Slot("accumulator", h.initial_accumulator_value)]


@register("drop-in", epsilon=0.0, epsilon_outside_root=True, weight_decay_mode="l2")
class Adagrad(Optimizer):
    """Keras's Adagrad. `epsilon_outside_root=True` puts ε where torch and TensorFlow's kernel have it."""

    rule = Rule(adagrad, accumulator, zero_gradient_is_noop=lambda slots: True, rowwise=True, drift=Drift())
    ranges = {"initial_accumulator_value": static(NON_NEGATIVE), "epsilon": NON_NEGATIVE, "epsilon_outside_root": FLAG}

    def __init__(
        self,
        learning_rate: Any = 0.001,
        initial_accumulator_value: float = 0.1,
        epsilon: float = 1e-7,
        *args: Any,
        epsilon_outside_root: bool = False,
        **kwargs: Any,
    ) -> None:
        kwargs.update(initial_accumulator_value=initial_accumulator_value, epsilon_outside_root=epsilon_outside_root)
        super().__init__(learning_rate, *args, epsilon=epsilon, **kwargs)


@register("embeddings")
class RowWiseAdagrad(Adagrad):
    """Adagrad with one float of state for each row (axis 0), and Adagrad's arguments. Lazy by default."""

    rule = Rule(
        row_wise_adagrad,
        lambda h, shape: [Slot("accumulator", h.initial_accumulator_value, shape[:1])],
        rowwise=True,
        zero_gradient_is_noop=lambda slots: True,
        drift=Drift(),
    )
    defaults = {"lazy": True}
