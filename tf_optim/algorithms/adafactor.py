"""Adafactor (Shazeer and Stern, 2018)."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_optim._utils.rates import Rate
from tf_optim.arguments import FLAG, NON_NEGATIVE, NON_POSITIVE, POSITIVE
from tf_optim.optimizer import Optimizer
from tf_optim.registry import register
from tf_optim.rule import Decay, Result, Rule, Settings, Shape, Slot, State, Tensor, rms


def adafactor(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    beta_2 = Decay(1 - h.fresh, h.fresh, None, None)
    square = g * g + h.epsilon_1
    if "velocity" in s:
        state = {"velocity": beta_2.average(s["velocity"], square)}
        u = g * tf.math.rsqrt(state["velocity"])
    else:
        rows = beta_2.average(s["rows"], tf.reduce_mean(square, -1))
        columns = beta_2.average(s["columns"], tf.reduce_mean(square, -2))
        state = {"rows": rows, "columns": columns}
        # Two roots, because the product underflows for a row and a column that have had no
        # gradient.
        shares = rows / tf.reduce_mean(rows, -1, keepdims=True)
        u = (
            g
            * tf.math.rsqrt(tf.maximum(shares, 1e-37))[..., None]
            * tf.math.rsqrt(columns)[..., None, :]
        )
    rate = tf.minimum(h.lr, tf.math.rsqrt(h.t)) if h.relative_step else h.lr
    return w - tf.maximum(h.epsilon_2, rms(w)) * rate / tf.maximum(
        rms(u) / h.clip_threshold, 1.0
    ) * u, state


def _slots(h: Settings, shape: Shape) -> list[Slot]:
    if len(shape) < 2:
        return [Slot("velocity")]
    return [
        Slot("rows", shape=shape[:-1]),
        Slot("columns", shape=(*shape[:-2], shape[-1]), per_row=False),
    ]


@register("drop-in")
class Adafactor(Optimizer):
    """An adaptive optimizer with very little state.

    For a matrix it keeps one number for each row and each column, and no momentum. Use it when
    Adam's state does not fit in memory. Its steps are relative to the size of the weights.

    Update rule:
        ```python
        b = 1 - t**beta_2_decay
        if w.ndim >= 2:  # rows and columns are those of the last two axes
            r = b * r + (1 - b) * row_means(g**2 + epsilon_1)
            c = b * c + (1 - b) * column_means(g**2 + epsilon_1)
            v = r * c / mean(r)
        else:
            v = b * v + (1 - b) * (g**2 + epsilon_1)
        u = g / sqrt(v)
        size = min(lr, 1 / sqrt(t)) if relative_step else lr
        w = w - size * max(epsilon_2, rms(w)) * u / max(1, rms(u) / clip_threshold)
        ```

    Where to start:
        The learning rate is a fraction of the weights' root mean square, so Adam's does not carry
        over. The paper uses 1e-2. To save memory and keep your Adam recipe, try
        `AdamW(state_dtype="int8")` instead.

    Other libraries:
        It has the arguments and the update of `keras.optimizers.Adafactor`. Keras 3.16 ignores
        `relative_step=False`, which works here.

    Example:
        ```python
        optimizer = tf_optim.Adafactor(learning_rate=1e-2)
        model.compile(optimizer=optimizer, loss="mse")
        model.fit(x, y)
        ```

    Args:
        learning_rate: Float, schedule, callable, list or variable. The learning rate;
            `tf_optim.Optimizer` describes these forms. Defaults to `0.001`.
        beta_2_decay: Float <= 0, a schedule or a callable. The exponent by which the second
            moment's decay factor rises towards 1. Defaults to `-0.8`.
        epsilon_1: Float >= 0, a schedule or a callable. A small constant that is added to the
            squared gradient. Defaults to `1e-30`.
        epsilon_2: Float >= 0, a schedule or a callable. The least size assumed for the weights, so
            that those which start at zero can move. Defaults to `0.001`.
        clip_threshold: Float > 0, a schedule or a callable. The limit on the root mean square of
            the scaled gradient. Defaults to `1.0`.
        relative_step: Boolean. Whether to cap the learning rate at `1 / sqrt(t)`. Defaults to
            `True`.
        **kwargs: The arguments of every optimizer, such as `clipnorm`, `groups` and `use_ema`.

    References:
        - Shazeer and Stern, 2018, "Adafactor: Adaptive Learning Rates with Sublinear Memory Cost".
          <https://arxiv.org/abs/1804.04235>
    """

    rule = Rule(adafactor, _slots, derive=lambda h: {"fresh": h.t**h.beta_2_decay}, rowwise=False)
    ranges = {
        "beta_2_decay": NON_POSITIVE,
        "epsilon_1": NON_NEGATIVE,
        "epsilon_2": NON_NEGATIVE,
        "clip_threshold": POSITIVE,
        "relative_step": FLAG,
    }

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_2_decay: Rate = -0.8,
        epsilon_1: Rate = 1e-30,
        epsilon_2: Rate = 1e-3,
        clip_threshold: Rate = 1.0,
        relative_step: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        kwargs.update(
            beta_2_decay=beta_2_decay, clip_threshold=clip_threshold, relative_step=relative_step
        )
        super().__init__(learning_rate, *args, epsilon_1=epsilon_1, epsilon_2=epsilon_2, **kwargs)
