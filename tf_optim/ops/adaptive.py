"""The updates that scale each weight's step by its past gradients."""

from __future__ import annotations

from tf_optim.algorithms import adadelta, adagrad, adam, adamax, ftrl, proximal, rmsprop
from tf_optim.ops.shared import Grad, Jit, Scalar, Variable, run_rule
from tf_optim.rule import Result, Settings, State, Tensor


def apply_adam(
    var: Variable,
    m: Variable,
    v: Variable,
    grad: Grad,
    *,
    lr: Scalar,
    beta1_power: Scalar,
    beta2_power: Scalar,
    beta1: Scalar = 0.9,
    beta2: Scalar = 0.999,
    epsilon: Scalar = 1e-8,
    nesterov: bool = False,
    lazy: bool = False,
    jit_compile: Jit = "auto",
) -> None:
    """Takes one step of Adam, in place.

    It replaces MindSpore's `Adam` and `FusedSparseAdam` ops and, with `lazy=True`,
    `FusedSparseLazyAdam`. You count the steps, and pass the powers of the betas.

    Update rule:
        ```python
        m = beta1 * m + (1 - beta1) * grad
        v = beta2 * v + (1 - beta2) * grad**2
        u = beta1 * m + (1 - beta1) * grad if nesterov else m
        var = var - lr * sqrt(1 - beta2_power) / (1 - beta1_power) * u / (sqrt(v) + epsilon)
        ```

    Example:
        ```python
        var, grad = tf.Variable([1.0, 2.0]), tf.constant([0.5, -0.5])
        m, v = (tf.Variable(tf.zeros(2)) for _ in range(2))
        for t in (1, 2, 3):
            tf_optim.ops.apply_adam(
                var, m, v, grad, lr=0.1, beta1_power=0.9**t, beta2_power=0.999**t
            )
        ```

    Args:
        var: Variable. The weights to update.
        m: Variable. The moving average of the gradient.
        v: Variable. The moving average of the squared gradient.
        grad: Tensor, array or `tf.IndexedSlices`. The gradient. Rows that a sparse one repeats are
            summed, and `lazy` says what happens to those that it does not list.
        lr: Scalar. The learning rate.
        beta1_power: Scalar. `beta1**t`, where `t` is the number of this step from 1.
        beta2_power: Scalar. `beta2**t`, where `t` is the number of this step from 1.
        beta1: Scalar. The decay factor of `m`. Defaults to `0.9`.
        beta2: Scalar. The decay factor of `v`. Defaults to `0.999`.
        epsilon: Scalar. A small constant that keeps the denominator away from zero. Defaults to
            `1e-08`.
        nesterov: Boolean. Whether to use Nesterov momentum. Defaults to `False`.
        lazy: Boolean. Whether a sparse gradient updates only the rows that it lists. Otherwise the
            other rows are updated with a gradient of zero. Defaults to `False`.
        jit_compile: Boolean or `"auto"`. Whether XLA compiles the update. Defaults to `"auto"`,
            which uses it where it works.

    Raises:
        TypeError: If the variables and the gradient differ in type, or a setting has a wrong one.
        ValueError: If they differ in shape, or one variable is given twice.
    """
    slots = {"m": ("momentum", m), "v": ("velocity", v)}
    flags = {"nesterov": nesterov, "lazy": lazy, "epsilon_after_correction": False}
    betas = {"beta1": beta1, "beta2": beta2, "beta1_power": beta1_power, "beta2_power": beta2_power}
    run_rule(
        adam.adam, var, slots, grad, jit_compile, flags, lazy=lazy, lr=lr, epsilon=epsilon, **betas
    )


def apply_adamax(
    var: Variable,
    m: Variable,
    v: Variable,
    grad: Grad,
    *,
    lr: Scalar,
    beta1_power: Scalar,
    beta1: Scalar = 0.9,
    beta2: Scalar = 0.999,
    epsilon: Scalar = 1e-8,
    jit_compile: Jit = "auto",
) -> None:
    """Takes one step of Adamax, in place.

    It replaces MindSpore's `ApplyAdaMax`.

    Update rule:
        ```python
        m = beta1 * m + (1 - beta1) * grad
        v = maximum(beta2 * v, abs(grad))
        var = var - lr / (1 - beta1_power) * m / (v + epsilon)
        ```

    Example:
        ```python
        var, grad = tf.Variable([1.0, 2.0]), tf.constant([0.5, -0.5])
        m, v = (tf.Variable(tf.zeros(2)) for _ in range(2))
        tf_optim.ops.apply_adamax(var, m, v, grad, lr=0.1, beta1_power=0.9)
        ```

    Args:
        var: Variable. The weights to update.
        m: Variable. The moving average of the gradient.
        v: Variable. The decaying maximum of the gradient's absolute value.
        grad: Tensor, array or `tf.IndexedSlices`. A sparse gradient changes only its rows.
        lr: Scalar. The learning rate.
        beta1_power: Scalar. `beta1**t`, where `t` is the number of this step from 1.
        beta1: Scalar. The decay factor of `m`. Defaults to `0.9`.
        beta2: Scalar. The decay factor of `v`. Defaults to `0.999`.
        epsilon: Scalar. A small constant that keeps the denominator away from zero. Defaults to
            `1e-08`.
        jit_compile: Boolean or `"auto"`. Whether XLA compiles the update. Defaults to `"auto"`,
            which uses it where it works.

    Raises:
        TypeError: If the variables and the gradient differ in type, or a setting has a wrong one.
        ValueError: If they differ in shape, or one variable is given twice.
    """
    betas = {"beta1": beta1, "beta2": beta2, "beta1_power": beta1_power}
    run_rule(
        adamax.adamax,
        var,
        {"m": ("momentum", m), "v": ("norm", v)},
        grad,
        jit_compile,
        lr=lr,
        epsilon=epsilon,
        **betas,
    )


def apply_adadelta(
    var: Variable,
    accum: Variable,
    accum_update: Variable,
    grad: Grad,
    *,
    lr: Scalar,
    rho: Scalar = 0.95,
    epsilon: Scalar = 1e-6,
    jit_compile: Jit = "auto",
) -> None:
    """Takes one step of Adadelta, in place.

    It replaces MindSpore's `ApplyAdadelta`.

    Update rule:
        ```python
        accum = rho * accum + (1 - rho) * grad**2
        d = grad * sqrt(accum_update + epsilon) / sqrt(accum + epsilon)
        accum_update = rho * accum_update + (1 - rho) * d**2
        var = var - lr * d
        ```

    Example:
        ```python
        var, grad = tf.Variable([1.0, 2.0]), tf.constant([0.5, -0.5])
        accum, accum_update = (tf.Variable(tf.zeros(2)) for _ in range(2))
        tf_optim.ops.apply_adadelta(var, accum, accum_update, grad, lr=1.0)
        ```

    Args:
        var: Variable. The weights to update.
        accum: Variable. The moving average of the squared gradient.
        accum_update: Variable. The moving average of the squared step.
        grad: Tensor, array or `tf.IndexedSlices`. A sparse gradient changes only its rows.
        lr: Scalar. The learning rate.
        rho: Scalar. The decay factor of both averages. Defaults to `0.95`.
        epsilon: Scalar. A small constant under both square roots. Defaults to `1e-06`.
        jit_compile: Boolean or `"auto"`. Whether XLA compiles the update. Defaults to `"auto"`,
            which uses it where it works.

    Raises:
        TypeError: If the variables and the gradient differ in type, or a setting has a wrong one.
        ValueError: If they differ in shape, or one variable is given twice.
    """
    slots = {
        "accum": ("accumulated_grad", accum),
        "accum_update": ("accumulated_delta", accum_update),
    }
    run_rule(adadelta.adadelta, var, slots, grad, jit_compile, lr=lr, rho=rho, epsilon=epsilon)


def _frozen_adagrad(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    return adagrad.adagrad_step(w, g, s["accumulator"], h), {}


def apply_adagrad(
    var: Variable,
    accum: Variable,
    grad: Grad,
    *,
    lr: Scalar,
    epsilon: Scalar = 0.0,
    update_slots: bool = True,
    jit_compile: Jit = "auto",
) -> None:
    """Takes one step of Adagrad, in place.

    It replaces MindSpore's `ApplyAdagrad` and `SparseApplyAdagrad` and, with `epsilon`, their V2
    forms. 0 / 0 counts as 0.

    Update rule:
        ```python
        accum = accum + grad**2 if update_slots else accum
        var = var - lr * grad / (sqrt(accum) + epsilon)
        ```

    Example:
        ```python
        var, grad = tf.Variable([1.0, 2.0]), tf.constant([0.5, -0.5])
        accum = tf.Variable([0.1, 0.1])
        tf_optim.ops.apply_adagrad(var, accum, grad, lr=0.1)
        ```

    Args:
        var: Variable. The weights to update.
        accum: Variable. The sum of squared gradients.
        grad: Tensor, array or `tf.IndexedSlices`. A sparse gradient changes only its rows.
        lr: Scalar. The learning rate.
        epsilon: Scalar. A small constant that keeps the denominator away from zero. Defaults to
            `0.0`.
        update_slots: Boolean. Whether `accum` is updated, or only read. Defaults to `True`.
        jit_compile: Boolean or `"auto"`. Whether XLA compiles the update. Defaults to `"auto"`,
            which uses it where it works.

    Raises:
        TypeError: If the variables and the gradient differ in type, or a setting has a wrong one.
        ValueError: If they differ in shape, or one variable is given twice.
    """
    rule = adagrad.adagrad if update_slots else _frozen_adagrad
    flags = {"update_slots": update_slots, "epsilon_outside_root": True}
    run_rule(
        rule,
        var,
        {"accum": ("accumulator", accum)},
        grad,
        jit_compile,
        flags,
        lr=lr,
        epsilon=epsilon,
    )


def apply_proximal_adagrad(
    var: Variable,
    accum: Variable,
    grad: Grad,
    *,
    lr: Scalar,
    l1: Scalar = 0.0,
    l2: Scalar = 0.0,
    jit_compile: Jit = "auto",
) -> None:
    """Takes one step of Adagrad with L1 and L2 penalties, in place.

    It replaces MindSpore's `ApplyProximalAdagrad`, `FusedSparseProximalAdagrad` and
    `SparseApplyProximalAdagrad`.

    Update rule:
        ```python
        accum = accum + grad**2
        size = lr / sqrt(accum)  # or 0 while accum is 0
        p = var - size * grad
        var = sign(p) * maximum(abs(p) - size * l1, 0) / (1 + size * l2)
        ```

    Example:
        ```python
        var, grad = tf.Variable([1.0, 2.0]), tf.constant([0.5, -0.5])
        accum = tf.Variable([0.1, 0.1])
        tf_optim.ops.apply_proximal_adagrad(var, accum, grad, lr=0.1, l1=0.01)
        ```

    Args:
        var: Variable. The weights to update.
        accum: Variable. The sum of squared gradients.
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
    run_rule(
        proximal.proximal_adagrad,
        var,
        {"accum": ("accumulator", accum)},
        grad,
        jit_compile,
        lr=lr,
        l1=l1,
        l2=l2,
    )


def apply_rmsprop(
    var: Variable,
    mean_square: Variable,
    moment: Variable,
    grad: Grad,
    *,
    lr: Scalar,
    decay: Scalar = 0.9,
    momentum: Scalar = 0.0,
    epsilon: Scalar = 1e-10,
    jit_compile: Jit = "auto",
) -> None:
    """Takes one step of RMSprop, in place.

    It replaces MindSpore's `ApplyRMSProp`.

    Update rule:
        ```python
        mean_square = decay * mean_square + (1 - decay) * grad**2
        moment = momentum * moment + lr * grad / sqrt(mean_square + epsilon)
        var = var - moment
        ```

    Example:
        ```python
        var, grad = tf.Variable([1.0, 2.0]), tf.constant([0.5, -0.5])
        mean_square, moment = (tf.Variable(tf.zeros(2)) for _ in range(2))
        tf_optim.ops.apply_rmsprop(var, mean_square, moment, grad, lr=0.01)
        ```

    Args:
        var: Variable. The weights to update.
        mean_square: Variable. The moving average of the squared gradient.
        moment: Variable. The momentum buffer, which holds past steps with their learning rates.
        grad: Tensor, array or `tf.IndexedSlices`. A sparse gradient changes only its rows.
        lr: Scalar. The learning rate.
        decay: Scalar. The decay factor of `mean_square`. Defaults to `0.9`.
        momentum: Scalar. The decay factor of the momentum buffer. Defaults to `0.0`.
        epsilon: Scalar. A small constant that keeps the denominator away from zero. Defaults to
            `1e-10`.
        jit_compile: Boolean or `"auto"`. Whether XLA compiles the update. Defaults to `"auto"`,
            which uses it where it works.

    Raises:
        TypeError: If the variables and the gradient differ in type, or a setting has a wrong one.
        ValueError: If they differ in shape, or one variable is given twice.
    """
    slots = {"mean_square": ("velocity", mean_square), "moment": ("momentum", moment)}
    run_rule(
        rmsprop.rmsprop,
        var,
        slots,
        grad,
        jit_compile,
        lr=lr,
        decay=decay,
        momentum=momentum,
        epsilon=epsilon,
    )


def apply_centered_rmsprop(
    var: Variable,
    mean_grad: Variable,
    mean_square: Variable,
    moment: Variable,
    grad: Grad,
    *,
    lr: Scalar,
    decay: Scalar = 0.9,
    momentum: Scalar = 0.0,
    epsilon: Scalar = 1e-10,
    jit_compile: Jit = "auto",
) -> None:
    """Takes one step of centered RMSprop, in place.

    It divides by the gradient's standard deviation, and replaces MindSpore's
    `ApplyCenteredRMSProp`.

    Update rule:
        ```python
        mean_grad = decay * mean_grad + (1 - decay) * grad
        mean_square = decay * mean_square + (1 - decay) * grad**2
        variance = maximum(mean_square - mean_grad**2, 0)
        moment = momentum * moment + lr * grad / sqrt(variance + epsilon)
        var = var - moment
        ```

    Example:
        ```python
        var, grad = tf.Variable([1.0, 2.0]), tf.constant([0.5, -0.5])
        mean_grad, mean_square, moment = (tf.Variable(tf.zeros(2)) for _ in range(3))
        tf_optim.ops.apply_centered_rmsprop(var, mean_grad, mean_square, moment, grad, lr=0.01)
        ```

    Args:
        var: Variable. The weights to update.
        mean_grad: Variable. The moving average of the gradient.
        mean_square: Variable. The moving average of the squared gradient.
        moment: Variable. The momentum buffer, which holds past steps with their learning rates.
        grad: Tensor, array or `tf.IndexedSlices`. A sparse gradient changes only its rows.
        lr: Scalar. The learning rate.
        decay: Scalar. The decay factor of `mean_grad` and `mean_square`. Defaults to `0.9`.
        momentum: Scalar. The decay factor of the momentum buffer. Defaults to `0.0`.
        epsilon: Scalar. A small constant that keeps the denominator away from zero. Defaults to
            `1e-10`.
        jit_compile: Boolean or `"auto"`. Whether XLA compiles the update. Defaults to `"auto"`,
            which uses it where it works.

    Raises:
        TypeError: If the variables and the gradient differ in type, or a setting has a wrong one.
        ValueError: If they differ in shape, or one variable is given twice.
    """
    slots = {
        "mean_grad": ("average_gradient", mean_grad),
        "mean_square": ("velocity", mean_square),
        "moment": ("momentum", moment),
    }
    run_rule(
        rmsprop.rmsprop,
        var,
        slots,
        grad,
        jit_compile,
        lr=lr,
        decay=decay,
        momentum=momentum,
        epsilon=epsilon,
    )


def apply_ftrl(
    var: Variable,
    accum: Variable,
    linear: Variable,
    grad: Grad,
    *,
    lr: Scalar,
    l1: Scalar = 0.0,
    l2: Scalar = 0.0,
    lr_power: Scalar = -0.5,
    l2_shrinkage: Scalar = 0.0,
    jit_compile: Jit = "auto",
) -> None:
    """Takes one step of FTRL-Proximal, in place.

    It replaces MindSpore's `ApplyFtrl`, `FusedSparseFtrl` and `SparseApplyFtrl` and, with
    `l2_shrinkage`, `SparseApplyFtrlV2`. `var` and `linear` stay as they are where the learning rate
    or the last denominator is 0.

    Update rule:
        ```python
        change = (accum + grad**2)**-lr_power - accum**-lr_power
        linear = linear + grad + 2 * l2_shrinkage * var - change / lr * var
        accum = accum + grad**2
        var = (clip(linear, -l1, l1) - linear) / (accum**-lr_power / lr + 2 * l2)
        ```

    Example:
        ```python
        var, grad = tf.Variable([1.0, 2.0]), tf.constant([0.5, -0.5])
        accum, linear = tf.Variable([0.1, 0.1]), tf.Variable(tf.zeros(2))
        tf_optim.ops.apply_ftrl(var, accum, linear, grad, lr=0.1, l1=0.01)
        ```

    Args:
        var: Variable. The weights to update.
        accum: Variable. The sum of squared gradients.
        linear: Variable. The sum of corrected gradients, from which the weights are computed.
        grad: Tensor, array or `tf.IndexedSlices`. A sparse gradient changes only its rows.
        lr: Scalar. The learning rate.
        l1: Scalar. The strength of the L1 penalty, which sets small weights to exactly zero.
            Defaults to `0.0`.
        l2: Scalar. The strength of the L2 penalty. Defaults to `0.0`.
        lr_power: Scalar. The power of `accum` by which each weight's learning rate falls. 0 keeps
            it fixed. Defaults to `-0.5`.
        l2_shrinkage: Scalar. The strength of an L2 penalty that is added to the gradient. Defaults
            to `0.0`.
        jit_compile: Boolean or `"auto"`. Whether XLA compiles the update. Defaults to `"auto"`,
            which uses it where it works.

    Raises:
        TypeError: If the variables and the gradient differ in type, or a setting has a wrong one.
        ValueError: If they differ in shape, or one variable is given twice.
    """
    slots = {"accum": ("accumulator", accum), "linear": ("linear", linear)}
    flags = {"square_root": isinstance(lr_power, float) and lr_power == -0.5}
    settings = {"l2_shrinkage": l2_shrinkage, "lr_power": lr_power, "ftrl_beta": 0.0}
    run_rule(ftrl.ftrl, var, slots, grad, jit_compile, flags, lr=lr, l1=l1, l2=l2, **settings)
