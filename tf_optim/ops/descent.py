"""Gradient descent, with momentum, penalties or the agreement of signs."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_optim._runtime.inplace import RESULT, run
from tf_optim.algorithms import proximal, sgd, sign
from tf_optim.ops.shared import Grad, Jit, Scalar, Variable, for_rule, run_rule
from tf_optim.rule import Result, Settings, State, Tensor


def apply_gradient_descent(
    var: Variable, grad: Grad, *, lr: Scalar, jit_compile: Jit = "auto"
) -> None:
    """Takes one step of plain gradient descent, in place.

    It replaces MindSpore's `ApplyGradientDescent`.

    Update rule:
        ```python
        var = var - lr * grad
        ```

    Example:
        ```python
        var, grad = tf.Variable([1.0, 2.0]), tf.constant([0.5, -0.5])
        tf_optim.ops.apply_gradient_descent(var, grad, lr=0.5)
        assert var.numpy().tolist() == [0.75, 2.25]
        ```

    Args:
        var: Variable. The weights to update.
        grad: Tensor, array or `tf.IndexedSlices`. A sparse gradient changes only its rows.
        lr: Scalar. The learning rate.
        jit_compile: Boolean or `"auto"`. Whether XLA compiles the update. Defaults to `"auto"`,
            which uses it where it works.

    Raises:
        TypeError: If the variables and the gradient differ in type, or a setting has a wrong one.
        ValueError: If they differ in shape, or one variable is given twice.
    """
    run_rule(sgd.sgd, var, {}, grad, jit_compile, lr=lr)


def apply_proximal_gradient_descent(
    var: Variable,
    grad: Grad,
    *,
    lr: Scalar,
    l1: Scalar = 0.0,
    l2: Scalar = 0.0,
    jit_compile: Jit = "auto",
) -> None:
    """Takes one step of gradient descent with L1 and L2 penalties, in place.

    It replaces MindSpore's `ApplyProximalGradientDescent`.

    Update rule:
        ```python
        p = var - lr * grad
        var = sign(p) * maximum(abs(p) - lr * l1, 0) / (1 + lr * l2)
        ```

    Example:
        ```python
        var, grad = tf.Variable([1.0, 2.0]), tf.constant([0.5, -0.5])
        tf_optim.ops.apply_proximal_gradient_descent(var, grad, lr=0.1, l1=0.01)
        ```

    Args:
        var: Variable. The weights to update.
        grad: Tensor, array or `tf.IndexedSlices`. A sparse gradient changes only its rows.
        lr: Scalar. The learning rate.
        l1: Scalar. The strength of the L1 penalty, which sets small weights to exactly zero.
            Defaults to `0.0`.
        l2: Scalar. The strength of the L2 penalty. Defaults to `0.0`.
        jit_compile: Boolean or `"auto"`. Whether XLA compiles the update. Defaults to `"auto"`,
            which uses it where it works.

    Raises:
        TypeError: If the variables and the gradient differ in type, or a setting has a wrong one.
        ValueError: If they differ in shape, or one variable is given twice.
    """
    run_rule(proximal.proximal_gradient_descent, var, {}, grad, jit_compile, lr=lr, l1=l1, l2=l2)


def _scaled_momentum(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    return sgd.momentum(w, g / h.gradient_scale, s, h)


def apply_momentum(
    var: Variable,
    accum: Variable,
    grad: Grad,
    *,
    lr: Scalar,
    momentum: Scalar = 0.9,
    nesterov: bool = False,
    gradient_scale: Scalar = 1.0,
    jit_compile: Jit = "auto",
) -> None:
    """Takes one step of gradient descent with momentum, in place.

    It replaces MindSpore's `ApplyMomentum`.

    Update rule:
        ```python
        g = grad / gradient_scale
        accum = momentum * accum + g
        var = var - lr * (g + momentum * accum if nesterov else accum)
        ```

    Example:
        ```python
        var, grad = tf.Variable([1.0, 2.0]), tf.constant([0.5, -0.5])
        accum = tf.Variable(tf.zeros(2))
        tf_optim.ops.apply_momentum(var, accum, grad, lr=0.1)
        ```

    Args:
        var: Variable. The weights to update.
        accum: Variable. The momentum buffer, which holds gradients without the learning rate.
        grad: Tensor, array or `tf.IndexedSlices`. A sparse gradient changes only its rows.
        lr: Scalar. The learning rate.
        momentum: Scalar. The decay factor of the momentum buffer. Defaults to `0.9`.
        nesterov: Boolean. Whether to use Nesterov momentum. Defaults to `False`.
        gradient_scale: Scalar. The gradient is divided by it first, for example to undo a loss
            scale. Defaults to `1.0`.
        jit_compile: Boolean or `"auto"`. Whether XLA compiles the update. Defaults to `"auto"`,
            which uses it where it works.

    Raises:
        TypeError: If the variables and the gradient differ in type, or a setting has a wrong one.
        ValueError: If they differ in shape, or one variable is given twice.
    """
    settings = {"lr": lr, "momentum": momentum, "dampening": 0.0, "gradient_scale": gradient_scale}
    flags = {"nesterov": nesterov, "first": False}
    run_rule(
        _scaled_momentum, var, {"accum": ("momentum", accum)}, grad, jit_compile, flags, **settings
    )


def _flagged_momentum(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    fresh = s["stat"] > 0
    active = h.momentum > 0
    start = {"momentum": tf.where(fresh | ~active, 0.0 * h.lr, s["momentum"])}
    w, state = sgd.momentum(w, g + h.weight_decay * w, start, h.replace(first=fresh))
    stat = tf.where(fresh & active, tf.zeros_like(w), s["stat"])
    return w, {"momentum": tf.where(active, state["momentum"], s["momentum"]), "stat": stat}


def apply_sgd(
    var: Variable,
    accum: Variable,
    stat: Variable,
    grad: Grad,
    *,
    lr: Scalar,
    momentum: Scalar = 0.0,
    dampening: Scalar = 0.0,
    weight_decay: Scalar = 0.0,
    nesterov: bool = False,
    jit_compile: Jit = "auto",
) -> None:
    """Takes one step of gradient descent with momentum, dampening and L2 decay, in place.

    It replaces MindSpore's `SGD` op. With a `momentum` of 0, `accum` and `stat` stay as they are.

    Update rule:
        ```python
        g = grad + weight_decay * var
        if momentum > 0:
            accum = where(stat > 0, g, momentum * accum + (1 - dampening) * g)
            stat = minimum(stat, 0)
            g = g + momentum * accum if nesterov else accum
        var = var - lr * g
        ```

    Example:
        ```python
        var, grad = tf.Variable([1.0, 2.0]), tf.constant([0.5, -0.5])
        accum, stat = tf.Variable(tf.zeros(2)), tf.Variable(tf.ones(2))
        tf_optim.ops.apply_sgd(var, accum, stat, grad, lr=0.1, momentum=0.9, weight_decay=1e-4)
        ```

    Args:
        var: Variable. The weights to update.
        accum: Variable. The momentum buffer, which holds gradients without the learning rate.
        stat: Variable. Where it is positive, `accum` restarts from the gradient. Start it at 1.
        grad: Tensor, array or `tf.IndexedSlices`. A sparse gradient changes only its rows.
        lr: Scalar. The learning rate.
        momentum: Scalar. The decay factor of the momentum buffer. Defaults to `0.0`.
        dampening: Scalar. The fraction of each new gradient that is left out of the buffer.
            Defaults to `0.0`.
        weight_decay: Scalar. The multiple of the weights that is added to the gradient. Defaults to
            `0.0`.
        nesterov: Boolean. Whether to use Nesterov momentum. It needs `dampening=0`. Defaults to
            `False`.
        jit_compile: Boolean or `"auto"`. Whether XLA compiles the update. Defaults to `"auto"`,
            which uses it where it works.

    Raises:
        TypeError: If the variables and the gradient differ in type, or a setting has a wrong one.
        ValueError: If they differ in shape, or one variable is given twice.
    """
    known = tf.get_static_value(dampening)
    if nesterov and known is not None and known != 0:
        raise ValueError(f"`nesterov=True` needs `dampening=0`; got {dampening}.")
    settings = {
        "lr": lr,
        "momentum": momentum,
        "dampening": dampening,
        "weight_decay": weight_decay,
    }
    slots = {"accum": ("momentum", accum), "stat": ("stat", stat)}
    run_rule(_flagged_momentum, var, slots, grad, jit_compile, {"nesterov": nesterov}, **settings)


def _caffe2_momentum(values: State, g: Tensor, h: Settings) -> State:
    """Runs Keras's SGD, whose velocity and step are Caffe2's buffer and adjusted gradient with the
    sign reversed.
    """
    step, velocity = sgd.velocity_step(g, -values["moment"], for_rule(h))
    return {
        "moment": -velocity,
        RESULT: -step,
        **({"var": values["var"] + step} if "var" in values else {}),
    }


def apply_momentum_sgd(
    var: Variable | None,
    moment: Variable,
    grad: Grad,
    *,
    lr: Scalar,
    momentum: Scalar = 0.9,
    nesterov: bool = False,
    jit_compile: Jit = "auto",
) -> Any:
    """Takes one step of Caffe2's gradient descent with momentum, in place.

    It replaces `MomentumSGDUpdate` with its sparse and FP16 forms and, where `var` is `None`,
    `MomentumSGD`.

    Update rule:
        ```python
        moment = momentum * moment + lr * grad
        adjusted = momentum * moment + lr * grad if nesterov else moment
        var = var - adjusted
        ```

    Example:
        ```python
        var, grad = tf.Variable([1.0, 2.0]), tf.constant([0.5, -0.5])
        moment = tf.Variable(tf.zeros(2))
        adjusted = tf_optim.ops.apply_momentum_sgd(var, moment, grad, lr=0.5)
        assert adjusted.numpy().tolist() == [0.25, -0.25]
        ```

    Args:
        var: Variable or `None`. The weights to update. With `None`, only `moment` changes.
        moment: Variable. The momentum buffer, which holds past steps with their learning rates.
        grad: Tensor, array or `tf.IndexedSlices`. A sparse gradient changes only its rows.
        lr: Scalar. The learning rate.
        momentum: Scalar. The decay factor of the momentum buffer. Defaults to `0.9`.
        nesterov: Boolean. Whether to use Nesterov momentum. Defaults to `False`.
        jit_compile: Boolean or `"auto"`. Whether XLA compiles the update. Defaults to `"auto"`,
            which uses it where it works.

    Returns:
        The adjusted gradient, which is what `var` loses. For a sparse `grad` it is
        `tf.IndexedSlices` with each listed row once, in rising order.

    Raises:
        TypeError: If the variables and the gradient differ in type, or a setting has a wrong one.
        ValueError: If they differ in shape, or one variable is given twice.
    """
    variables = {"moment": moment} if var is None else {"var": var, "moment": moment}
    return run(
        _caffe2_momentum,
        variables,
        grad,
        {"lr": lr, "momentum": momentum},
        {"nesterov": nesterov},
        jit_compile,
    )


def apply_add_sign(
    var: Variable,
    m: Variable,
    grad: Grad,
    *,
    lr: Scalar,
    alpha: Scalar = 1.0,
    sign_decay: Scalar = 1.0,
    beta: Scalar = 0.9,
    jit_compile: Jit = "auto",
) -> None:
    """Takes one step of AddSign, in place.

    It replaces MindSpore's `ApplyAddSign`.

    Update rule:
        ```python
        m = beta * m + (1 - beta) * grad
        var = var - lr * grad * (alpha + sign_decay * sign(grad) * sign(m))
        ```

    Example:
        ```python
        var, grad = tf.Variable([1.0, 2.0]), tf.constant([0.5, -0.5])
        m = tf.Variable(tf.zeros(2))
        tf_optim.ops.apply_add_sign(var, m, grad, lr=0.1)
        ```

    Args:
        var: Variable. The weights to update.
        m: Variable. The moving average of the gradient.
        grad: Tensor, array or `tf.IndexedSlices`. A sparse gradient changes only its rows.
        lr: Scalar. The learning rate.
        alpha: Scalar. The factor on the gradient before the agreement of the signs is added.
            Defaults to `1.0`.
        sign_decay: Scalar. How much the agreement of the signs of `grad` and `m` counts. Defaults
            to `1.0`.
        beta: Scalar. The decay factor of `m`. Defaults to `0.9`.
        jit_compile: Boolean or `"auto"`. Whether XLA compiles the update. Defaults to `"auto"`,
            which uses it where it works.

    Raises:
        TypeError: If the variables and the gradient differ in type, or a setting has a wrong one.
        ValueError: If they differ in shape, or one variable is given twice.
    """
    settings = {"lr": lr, "alpha": alpha, "sign_decay": sign_decay, "beta": beta}
    run_rule(sign.add_sign, var, {"m": ("momentum", m)}, grad, jit_compile, **settings)


def apply_power_sign(
    var: Variable,
    m: Variable,
    grad: Grad,
    *,
    lr: Scalar,
    logbase: Scalar = 1.0,
    sign_decay: Scalar = 1.0,
    beta: Scalar = 0.9,
    jit_compile: Jit = "auto",
) -> None:
    """Takes one step of PowerSign, in place.

    It replaces MindSpore's `ApplyPowerSign`.

    Update rule:
        ```python
        m = beta * m + (1 - beta) * grad
        var = var - lr * grad * exp(logbase * sign_decay * sign(grad) * sign(m))
        ```

    Example:
        ```python
        var, grad = tf.Variable([1.0, 2.0]), tf.constant([0.5, -0.5])
        m = tf.Variable(tf.zeros(2))
        tf_optim.ops.apply_power_sign(var, m, grad, lr=0.1)
        ```

    Args:
        var: Variable. The weights to update.
        m: Variable. The moving average of the gradient.
        grad: Tensor, array or `tf.IndexedSlices`. A sparse gradient changes only its rows.
        lr: Scalar. The learning rate.
        logbase: Scalar. The natural logarithm of the base: 1 for e. Defaults to `1.0`.
        sign_decay: Scalar. How much the agreement of the signs of `grad` and `m` counts. Defaults
            to `1.0`.
        beta: Scalar. The decay factor of `m`. Defaults to `0.9`.
        jit_compile: Boolean or `"auto"`. Whether XLA compiles the update. Defaults to `"auto"`,
            which uses it where it works.

    Raises:
        TypeError: If the variables and the gradient differ in type, or a setting has a wrong one.
        ValueError: If they differ in shape, or one variable is given twice.
    """
    settings = {"lr": lr, "logbase": logbase, "sign_decay": sign_decay, "beta": beta}
    run_rule(sign.power_sign, var, {"m": ("momentum", m)}, grad, jit_compile, **settings)
