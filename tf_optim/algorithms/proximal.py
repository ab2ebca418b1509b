"""Proximal steps (Duchi and Singer, 2009), whose L1 term sets weights to exactly zero."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_optim._utils.rates import Rate
from tf_optim.algorithms.adagrad import accumulator
from tf_optim.arguments import NON_NEGATIVE, static
from tf_optim.optimizer import Optimizer
from tf_optim.registry import register
from tf_optim.rule import Result, Rule, Settings, State, Tensor, elementwise, keeps


def penalized(p: Tensor, rate: Tensor, h: Settings) -> Tensor:
    """Applies the L1 and L2 penalties to the weights `p`, which a step of size `rate` has left."""
    shrunk = tf.maximum(tf.abs(p) - rate * h.l1_regularization_strength, 0.0)
    return tf.sign(p) * shrunk / (1 + rate * h.l2_regularization_strength)


@elementwise
def proximal_gradient_descent(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    return penalized(w - h.lr * g, h.lr, h), {}


@elementwise
def proximal_adagrad(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    a = s["accumulator"] + g * g
    rate = tf.math.divide_no_nan(h.lr, tf.sqrt(a))
    return penalized(w - rate * g, rate, h), {"accumulator": a}


PENALTIES = {"l1_regularization_strength": NON_NEGATIVE, "l2_regularization_strength": NON_NEGATIVE}


@register("classic")
class ProximalGradientDescent(Optimizer):
    """Gradient descent with L1 and L2 penalties in a proximal step.

    The L1 penalty sets small weights to exactly zero, which a penalty in the loss does not. By
    default, a sparse gradient updates and penalizes only the rows that it lists.

    Update rule:
        ```python
        p = w - lr * g
        p = sign(p) * maximum(abs(p) - lr * l1_regularization_strength, 0)
        w = p / (1 + lr * l2_regularization_strength)
        ```

    Where to start:
        Tune the learning rate as for `SGD` without momentum, from 0.01. Then raise
        `l1_regularization_strength` until the model is as sparse as you want.

    Other libraries:
        It has the update of the `ApplyProximalGradientDescent` kernels of TensorFlow and MindSpore.
        Keras and `torch.optim` have none.

    Example:
        ```python
        optimizer = tf_optim.ProximalGradientDescent(0.01, l1_regularization_strength=1e-3)
        model.compile(optimizer=optimizer, loss="mse")
        model.fit(x, y)
        ```

    Args:
        learning_rate: Float, schedule, callable, list or variable. The learning rate;
            `tf_optim.Optimizer` describes these forms. Defaults to `0.01`.
        l1_regularization_strength: Float >= 0, a schedule or a callable. The strength of the L1
            penalty, which sets small weights to exactly zero. Defaults to `0.0`.
        l2_regularization_strength: Float >= 0, a schedule or a callable. The strength of the L2
            penalty. Defaults to `0.0`.
        **kwargs: The arguments of every optimizer, such as `clipnorm`, `groups` and `use_ema`.

    References:
        - Duchi and Singer, 2009, "Efficient Online and Batch Learning Using Forward Backward
          Splitting", JMLR 10.
    """

    rule = Rule(proximal_gradient_descent, keeps(), steps=False, rowwise=True)
    ranges = PENALTIES
    defaults = {"lazy": True}

    def __init__(
        self,
        learning_rate: Any = 0.01,
        l1_regularization_strength: Rate = 0.0,
        l2_regularization_strength: Rate = 0.0,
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
    """Adagrad with L1 and L2 penalties in a proximal step.

    It suits models with sparse features whose weights should be sparse too: the L1 penalty sets
    small weights to exactly zero. By default, a sparse gradient updates and penalizes only the rows
    that it lists.

    Update rule:
        ```python
        # a starts at initial_accumulator_value
        a = a + g**2
        size = lr / sqrt(a)  # or 0 while a is 0
        p = w - size * g
        p = sign(p) * maximum(abs(p) - size * l1_regularization_strength, 0)
        w = p / (1 + size * l2_regularization_strength)
        ```

    Where to start:
        Like Adagrad, it needs a higher learning rate than Adam: try 0.01 to 0.1. Then raise
        `l1_regularization_strength` until the model is as sparse as you want.

    Other libraries:
        It has the update of the `ApplyProximalAdagrad` kernels of TensorFlow and MindSpore, and
        takes the place of TensorFlow Addons' class. Keras and `torch.optim` have none.

    Example:
        ```python
        optimizer = tf_optim.ProximalAdagrad(0.05, l1_regularization_strength=1e-3)
        model.compile(optimizer=optimizer, loss="mse")
        model.fit(x, y)
        ```

    Args:
        learning_rate: Float, schedule, callable, list or variable. The learning rate;
            `tf_optim.Optimizer` describes these forms. Defaults to `0.001`.
        initial_accumulator_value: Float >= 0. The value that the sum of squared gradients starts
            from. Defaults to `0.1`.
        l1_regularization_strength: Float >= 0, a schedule or a callable. The strength of the L1
            penalty, which sets small weights to exactly zero. Defaults to `0.0`.
        l2_regularization_strength: Float >= 0, a schedule or a callable. The strength of the L2
            penalty. Defaults to `0.0`.
        **kwargs: The arguments of every optimizer, such as `clipnorm`, `groups` and `use_ema`.

    References:
        - Duchi and Singer, 2009, "Efficient Online and Batch Learning Using Forward Backward
          Splitting", JMLR 10.
        - Duchi, Hazan and Singer, 2011, "Adaptive Subgradient Methods for Online Learning and
          Stochastic Optimization", JMLR 12.
    """

    rule = Rule(proximal_adagrad, accumulator, steps=False, rowwise=True)
    ranges = {"initial_accumulator_value": static(NON_NEGATIVE), **PENALTIES}
    defaults = {"lazy": True}

    def __init__(
        self,
        learning_rate: Any = 0.001,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: Rate = 0.0,
        l2_regularization_strength: Rate = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            learning_rate,
            initial_accumulator_value=initial_accumulator_value,
            l1_regularization_strength=l1_regularization_strength,
            l2_regularization_strength=l2_regularization_strength,
            **kwargs,
        )
