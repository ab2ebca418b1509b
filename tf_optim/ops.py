"""In-place updates for those who hold their own state, with the rules of MindSpore's and Caffe2's ops.

Each function takes `var`, its slots and `grad`, then settings by keyword, and runs the same rule as the class.
Variables are float16, bfloat16, float32 or float64, all of one type and shape; 16-bit ones are computed in
float32. `grad` may be `tf.IndexedSlices`: repeated rows are summed, and only listed rows change, except in
`apply_adam` without `lazy=True`. A setting is a number, or a tensor of shape () or (1,). Shapes and types are
checked before anything is written; the ranges of settings are not. `jit_compile` is as for the classes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import tensorflow as tf

from .algorithms import adadelta, adagrad, adam, adamax, ftrl, proximal, rmsprop, sgd, sign
from .rule import Decay, Result, Settings, State, Tensor
from .runtime.inplace import RESULT, Update, run

__all__ = [
    "apply_adadelta",
    "apply_adagrad",
    "apply_adam",
    "apply_adamax",
    "apply_add_sign",
    "apply_centered_rmsprop",
    "apply_ftrl",
    "apply_gradient_descent",
    "apply_momentum",
    "apply_momentum_sgd",
    "apply_power_sign",
    "apply_proximal_adagrad",
    "apply_proximal_gradient_descent",
    "apply_rmsprop",
    "apply_sgd",
]

Variable: TypeAlias = Any  # keras.Variable or tf.Variable
Grad: TypeAlias = Any  # a tensor, an array or tf.IndexedSlices
Scalar: TypeAlias = Any  # a number, or a tensor of shape () or (1,)
Jit: TypeAlias = bool | Literal["auto"]
_Rule: TypeAlias = Callable[[Tensor, Tensor, State, Settings], Result]

# The rules' names for the settings that the ops spell differently.
_SPELLING = {
    "beta1": "beta_1",
    "beta2": "beta_2",
    "decay": "rho",
    "lr_power": "learning_rate_power",
    "l1": "l1_regularization_strength",
    "l2": "l2_regularization_strength",
    "l2_shrinkage": "l2_shrinkage_regularization_strength",
    "ftrl_beta": "beta",
}
_DECAYS = ("beta1", "beta2", "beta", "rho", "decay")


def _for_rule(h: Settings) -> Settings:
    """The op's float64 scalars in the form and the type that rules read."""
    values = dict(vars(h))
    for name in values.keys() & _DECAYS:
        values[name] = Decay.of(values[name], values.get(f"{name}_power", tf.zeros_like(values[name])))
    cast = functools.partial(tf.nest.map_structure, lambda x: tf.cast(x, h.dtype) if tf.is_tensor(x) else x)
    return Settings(**{_SPELLING.get(name, name): cast(value) for name, value in values.items()})


@functools.cache
def _adapt(rule: _Rule, slots: tuple[tuple[str, str], ...]) -> Update:
    def update(values: State, g: Tensor, h: Settings) -> State:
        w, state = rule(values["var"], g, {slot: values[name] for name, slot in slots}, _for_rule(h))
        return {"var": w, **{name: state[slot] for name, slot in slots if slot in state}}

    return update


def _run(
    rule: _Rule,
    var: Variable,
    slots: dict[str, tuple[str, Variable]],
    grad: Grad,
    jit_compile: Jit,
    flags: dict[str, bool] | None = None,
    *,
    lazy: bool = True,
    **settings: Scalar,
) -> None:
    """`slots` maps each argument's name to the rule's name for it and its variable."""
    update = _adapt(rule, tuple((name, slot) for name, (slot, _) in slots.items()))
    variables = {"var": var, **{name: variable for name, (_, variable) in slots.items()}}
    run(update, variables, grad, settings, flags or {}, jit_compile, lazy)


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
    """Adam, FusedSparseAdam and, with `lazy`, FusedSparseLazyAdam. The powers are β₁ᵗ and β₂ᵗ; ε is added to √v."""
    slots = {"m": ("momentum", m), "v": ("velocity", v)}
    flags = {"nesterov": nesterov, "lazy": lazy, "epsilon_after_correction": False}
    betas = {"beta1": beta1, "beta2": beta2, "beta1_power": beta1_power, "beta2_power": beta2_power}
    _run(adam.adam, var, slots, grad, jit_compile, flags, lazy=lazy, lr=lr, epsilon=epsilon, **betas)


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
    """ApplyAdaMax."""
    betas = {"beta1": beta1, "beta2": beta2, "beta1_power": beta1_power}
    _run(
        adamax.adamax, var, {"m": ("momentum", m), "v": ("norm", v)}, grad, jit_compile, lr=lr, epsilon=epsilon, **betas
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
    """ApplyAdadelta."""
    slots = {"accum": ("accumulated_grad", accum), "accum_update": ("accumulated_delta", accum_update)}
    _run(adadelta.adadelta, var, slots, grad, jit_compile, lr=lr, rho=rho, epsilon=epsilon)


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
    """ApplyAdagrad and SparseApplyAdagrad; with `epsilon`, which is added to √accum, their V2 forms."""
    rule = adagrad.adagrad if update_slots else _frozen_adagrad
    flags = {"update_slots": update_slots, "epsilon_outside_root": True}
    _run(rule, var, {"accum": ("accumulator", accum)}, grad, jit_compile, flags, lr=lr, epsilon=epsilon)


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
    """ApplyAddSign."""
    settings = {"lr": lr, "alpha": alpha, "sign_decay": sign_decay, "beta": beta}
    _run(sign.add_sign, var, {"m": ("momentum", m)}, grad, jit_compile, **settings)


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
    """ApplyPowerSign. `logbase` is a logarithm already: 1 for the base e."""
    settings = {"lr": lr, "logbase": logbase, "sign_decay": sign_decay, "beta": beta}
    _run(sign.power_sign, var, {"m": ("momentum", m)}, grad, jit_compile, **settings)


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
    """ApplyRMSProp: ε is under the root, and the rate inside `moment`."""
    slots = {"mean_square": ("velocity", mean_square), "moment": ("momentum", moment)}
    _run(rmsprop.rmsprop, var, slots, grad, jit_compile, lr=lr, decay=decay, momentum=momentum, epsilon=epsilon)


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
    """ApplyCenteredRMSProp."""
    slots = {
        "mean_grad": ("average_gradient", mean_grad),
        "mean_square": ("velocity", mean_square),
        "moment": ("momentum", moment),
    }
    _run(rmsprop.rmsprop, var, slots, grad, jit_compile, lr=lr, decay=decay, momentum=momentum, epsilon=epsilon)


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
    """ApplyFtrl, FusedSparseFtrl, SparseApplyFtrl and, with `l2_shrinkage`, SparseApplyFtrlV2."""
    slots = {"accum": ("accumulator", accum), "linear": ("linear", linear)}
    flags = {"square_root": isinstance(lr_power, float) and lr_power == -0.5}
    settings = {"l2_shrinkage": l2_shrinkage, "lr_power": lr_power, "ftrl_beta": 0.0}
    _run(ftrl.ftrl, var, slots, grad, jit_compile, flags, lr=lr, l1=l1, l2=l2, **settings)


def apply_gradient_descent(var: Variable, grad: Grad, *, lr: Scalar, jit_compile: Jit = "auto") -> None:
    """ApplyGradientDescent."""
    _run(sgd.sgd, var, {}, grad, jit_compile, lr=lr)


def apply_proximal_gradient_descent(
    var: Variable, grad: Grad, *, lr: Scalar, l1: Scalar = 0.0, l2: Scalar = 0.0, jit_compile: Jit = "auto"
) -> None:
    """ApplyProximalGradientDescent."""
    _run(proximal.proximal_gradient_descent, var, {}, grad, jit_compile, lr=lr, l1=l1, l2=l2)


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
    """ApplyProximalAdagrad, FusedSparseProximalAdagrad and SparseApplyProximalAdagrad."""
    _run(proximal.proximal_adagrad, var, {"accum": ("accumulator", accum)}, grad, jit_compile, lr=lr, l1=l1, l2=l2)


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
    """ApplyMomentum: the rate is outside `accum`. The gradient is divided by `gradient_scale` first."""
    settings = {"lr": lr, "momentum": momentum, "dampening": 0.0, "gradient_scale": gradient_scale}
    flags = {"nesterov": nesterov, "first": False}
    _run(_scaled_momentum, var, {"accum": ("momentum", accum)}, grad, jit_compile, flags, **settings)


def _flagged_momentum(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    fresh, active = s["stat"] > 0, h.momentum > 0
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
    """MindSpore's SGD, with L2 decay. Where `stat` is positive `accum` restarts from the gradient: start it at 1."""
    known = tf.get_static_value(dampening)
    if nesterov and known is not None and known != 0:
        raise ValueError(f"`nesterov=True` needs `dampening=0`; got {dampening}.")
    settings = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
    slots = {"accum": ("momentum", accum), "stat": ("stat", stat)}
    _run(_flagged_momentum, var, slots, grad, jit_compile, {"nesterov": nesterov}, **settings)


def _caffe2_momentum(values: State, g: Tensor, h: Settings) -> State:
    """Caffe2's buffer and adjusted gradient are Keras's velocity and step with the sign reversed."""
    step, velocity = sgd.velocity_step(g, -values["moment"], _for_rule(h))
    return {"moment": -velocity, RESULT: -step, **({"var": values["var"] + step} if "var" in values else {})}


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
    """Caffe2's MomentumSGDUpdate, its sparse and FP16 forms, and, where `var` is None, MomentumSGD.

    Returns the adjusted gradient, which is what `var` loses. For a sparse `grad` it is `tf.IndexedSlices` with
    each listed row once, in rising order.
    """
    variables = {"moment": moment} if var is None else {"var": var, "moment": moment}
    return run(_caffe2_momentum, variables, grad, {"lr": lr, "momentum": momentum}, {"nesterov": nesterov}, jit_compile)
