"""What the functions share: their types, and the call of a rule."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import tensorflow as tf

from tf_optim._runtime.inplace import Update, run
from tf_optim.rule import Decay, Result, Settings, State, Tensor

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


def for_rule(h: Settings) -> Settings:
    """Returns the op's float64 scalars in the form and the type that rules read."""

    def cast(x: Any) -> Any:
        return tf.cast(x, h.dtype) if tf.is_tensor(x) else x

    values = dict(vars(h))
    for name in values.keys() & _DECAYS:
        power = values.get(f"{name}_power", tf.zeros_like(values[name]))
        values[name] = Decay.of(values[name], power)
    values = tf.nest.map_structure(cast, values)
    return Settings(**{_SPELLING.get(name, name): value for name, value in values.items()})


@functools.cache
def _adapt(rule: _Rule, slots: tuple[tuple[str, str], ...]) -> Update:
    def update(values: State, g: Tensor, h: Settings) -> State:
        w, state = rule(values["var"], g, {slot: values[name] for name, slot in slots}, for_rule(h))
        return {"var": w, **{name: state[slot] for name, slot in slots if slot in state}}

    return update


def run_rule(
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
    """Runs a rule on the caller's variables.

    `slots` maps each argument's name to the rule's name for it and its variable.
    """
    update = _adapt(rule, tuple((name, slot) for name, (slot, _) in slots.items()))
    variables = {"var": var, **{name: variable for name, (_, variable) in slots.items()}}
    run(update, variables, grad, settings, flags or {}, jit_compile, lazy)
