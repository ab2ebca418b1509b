"""Adagrad (Duchi et al., 2011), with one accumulator for each weight or for each row."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_optim._utils.rates import Rate
from tf_optim.arguments import FLAG, NON_NEGATIVE, static
from tf_optim.optimizer import Optimizer
from tf_optim.registry import register
from tf_optim.rule import Drift, Result, Rule, Settings, Shape, Slot, State, Tensor, elementwise


def adagrad_step(w: Tensor, g: Tensor, a: Tensor, h: Settings) -> Tensor:
    """Returns the new weights, given the accumulator. 0/0 counts as 0."""
    root = tf.sqrt(a) + h.epsilon if h.epsilon_outside_root else tf.sqrt(a + h.epsilon)
    return w - tf.math.divide_no_nan(h.lr * g, root)


@elementwise
def adagrad(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    a = s["accumulator"] + g * g
    return adagrad_step(w, g, a, h), {"accumulator": a}


def row_wise_adagrad(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    axes = list(range(1, g.shape.rank))
    a = s["accumulator"] + tf.reduce_mean(g * g, axes)
    return adagrad_step(w, g, a[(...,) + (None,) * len(axes)], h), {"accumulator": a}


def accumulator(h: Settings, shape: Shape) -> list[Slot]:
    return [Slot("accumulator", h.initial_accumulator_value)]


@register("drop-in", epsilon=0.0, epsilon_outside_root=True, weight_decay_mode="l2")
class Adagrad(Optimizer):
    """The Adagrad optimizer.

    It divides each weight's step by the root of the sum of all its squared gradients, so weights
    that are rarely updated keep taking large steps. That suits sparse features. Without weight
    decay, a sparse gradient costs only the rows that it lists.

    Update rule:
        ```python
        # a starts at initial_accumulator_value
        a = a + g**2
        w = w - lr * g / (sqrt(a) + epsilon if epsilon_outside_root else sqrt(a + epsilon))
        ```

        0 / 0 counts as 0.

    Where to start:
        Steps only shrink, so it needs a higher learning rate than Adam: try 0.01 to 0.1. Lower
        `initial_accumulator_value` if the squared gradients are far below it, since it then hides
        them.

    Other libraries:
        It has the arguments and the update of `keras.optimizers.Adagrad`. For
        `torch.optim.Adagrad`, pass `initial_accumulator_value=0.0`, `epsilon=1e-10` and
        `epsilon_outside_root=True`.

    Example:
        ```python
        optimizer = tf_optim.Adagrad(learning_rate=0.05)
        model.compile(optimizer=optimizer, loss="mse")
        model.fit(x, y)
        ```

    Args:
        learning_rate: Float, schedule, callable, list or variable. The learning rate;
            `tf_optim.Optimizer` describes these forms. Defaults to `0.001`.
        initial_accumulator_value: Float >= 0. The value that the sum of squared gradients starts
            from. Defaults to `0.1`.
        epsilon: Float >= 0, a schedule or a callable. A small constant that keeps the denominator
            away from zero. Defaults to `1e-07`. `create_optimizer` passes `0.0` by default.
        epsilon_outside_root: Boolean. Whether `epsilon` is added after the square root, as in torch
            and TensorFlow's kernel, or under it, as in Keras. Defaults to `False`.
            `create_optimizer` passes `True` by default.
        **kwargs: The arguments of every optimizer, such as `clipnorm`, `groups` and `use_ema`.

    References:
        - Duchi, Hazan and Singer, 2011, "Adaptive Subgradient Methods for Online Learning and
          Stochastic Optimization", JMLR 12.
    """

    rule = Rule(
        adagrad, accumulator, zero_gradient_is_noop=lambda slots: True, rowwise=True, drift=Drift()
    )
    ranges = {
        "initial_accumulator_value": static(NON_NEGATIVE),
        "epsilon": NON_NEGATIVE,
        "epsilon_outside_root": FLAG,
    }

    def __init__(
        self,
        learning_rate: Any = 0.001,
        initial_accumulator_value: float = 0.1,
        epsilon: Rate = 1e-7,
        *args: Any,
        epsilon_outside_root: bool = False,
        **kwargs: Any,
    ) -> None:
        kwargs.update(
            initial_accumulator_value=initial_accumulator_value,
            epsilon_outside_root=epsilon_outside_root,
        )
        super().__init__(learning_rate, *args, epsilon=epsilon, **kwargs)


@register("embeddings")
class RowWiseAdagrad(Adagrad):
    """Adagrad with one accumulator for each row, for embedding tables.

    Its state is one float for each row, which is an index along the first axis. By default it
    updates only the rows in the batch. Recommenders often train their tables with it, and the rest
    of the model with AdamW.

    Update rule:
        ```python
        # a starts at initial_accumulator_value
        a = a + row_means(g**2)
        w = w - lr * g / (sqrt(a) + epsilon if epsilon_outside_root else sqrt(a + epsilon))
        ```

        0 / 0 counts as 0.

    Where to start:
        Give it to the tables only, in a group with a learning rate of its own: try 0.02 to 0.1. A
        table's gradients are often tiny, and the default `initial_accumulator_value` and `epsilon`
        then hide them. Set those to 0 and 1e-12.

    Other libraries:
        FBGEMM and TorchRec have an optimizer of this name. Keras, `torch.optim` and optax have
        none.

    Example:
        ```python
        tables = {"params": "table", "optimizer": tf_optim.RowWiseAdagrad, "lr": 0.05}
        tables.update(weight_decay=0, initial_accumulator_value=0.0, epsilon=1e-12)
        optimizer = tf_optim.AdamW(1e-3, groups=[tables])  # "table" is an Embedding layer's name
        model.compile(optimizer=optimizer, loss="mse")
        model.fit(x, y)
        ```

    Args:
        learning_rate: Float, schedule, callable, list or variable. The learning rate;
            `tf_optim.Optimizer` describes these forms. Defaults to `0.001`.
        initial_accumulator_value: Float >= 0. The value that the sum of squared gradients starts
            from. Defaults to `0.1`.
        epsilon: Float >= 0, a schedule or a callable. A small constant that keeps the denominator
            away from zero. Defaults to `1e-07`.
        epsilon_outside_root: Boolean. Whether `epsilon` is added after the square root, as in torch
            and TensorFlow's kernel, or under it, as in Keras. Defaults to `False`.
        **kwargs: The arguments of every optimizer, such as `clipnorm`, `groups` and `use_ema`.

    References:
        - Duchi, Hazan and Singer, 2011, "Adaptive Subgradient Methods for Online Learning and
          Stochastic Optimization", JMLR 12.
    """

    rule = Rule(
        row_wise_adagrad,
        lambda h, shape: [Slot("accumulator", h.initial_accumulator_value, shape[:1])],
        rowwise=True,
        zero_gradient_is_noop=lambda slots: True,
        drift=Drift(),
    )
    defaults = {"lazy": True}
