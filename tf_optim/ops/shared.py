"""What the functions share: their types, the text of their common arguments, and the call of a rule."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import tensorflow as tf

from .. import docstrings
from ..rule import Decay, Result, Settings, State, Tensor
from ..runtime.inplace import Update, run

Variable: TypeAlias = Any  # keras.Variable or tf.Variable
Grad: TypeAlias = Any  # a tensor, an array or tf.IndexedSlices
Scalar: TypeAlias = Any  # a number, or a tensor of shape () or (1,)
Jit: TypeAlias = bool | Literal["auto"]
_Rule: TypeAlias = Callable[[Tensor, Tensor, State, Settings], Result]

documented = docstrings.shared_arguments(
    {
        "var": """`tf.Variable` or `keras.Variable`. The weights to update. The other variables must have its shape
            and type.""",
        "grad": """Tensor, array or `tf.IndexedSlices`. The gradient. A sparse one changes only the rows that it lists,
            and rows that it repeats are summed.""",
        "m": "Variable. The moving average of the gradient.",
        "mean_square": "Variable. The moving average of the squared gradient.",
        "moment": "Variable. The momentum buffer, which holds past steps with their learning rates.",
        "lr": "Scalar. The learning rate. A scalar is a number, or a tensor of shape `()` or `(1,)`.",
        "beta": "Scalar. The decay factor of `m`.",
        "beta1": "Scalar. The decay factor of `m`.",
        "beta1_power": "Scalar. `beta1**t`, where `t` is the number of this step from 1.",
        "epsilon": "Scalar. A small constant that keeps the denominator away from zero.",
        "momentum": "Scalar. The decay factor of the momentum buffer.",
        "nesterov": "Boolean. Whether to use Nesterov momentum.",
        "sign_decay": "Scalar. How much the agreement of the signs of `grad` and `m` counts.",
        "l1": "Scalar. The strength of the L1 penalty, which sets small weights to exactly zero.",
        "l2": "Scalar. The strength of the L2 penalty.",
        "jit_compile": f'Boolean or `"auto"`. {docstrings.COMMON_ARGUMENTS["jit_compile"]}',
    },
    raises="""TypeError: If the variables and the gradient differ in type, or a setting has the wrong type.
ValueError: If they differ in shape, or one variable is given twice.""",
)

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
    """The op's float64 scalars in the form and the type that rules read."""
    values = dict(vars(h))
    for name in values.keys() & _DECAYS:
        values[name] = Decay.of(values[name], values.get(f"{name}_power", tf.zeros_like(values[name])))
    cast = functools.partial(tf.nest.map_structure, lambda x: tf.cast(x, h.dtype) if tf.is_tensor(x) else x)
    return Settings(**{_SPELLING.get(name, name): cast(value) for name, value in values.items()})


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
    """`slots` maps each argument's name to the rule's name for it and its variable."""
    update = _adapt(rule, tuple((name, slot) for name, (slot, _) in slots.items()))
    variables = {"var": var, **{name: variable for name, (_, variable) in slots.items()}}
    run(update, variables, grad, settings, flags or {}, jit_compile, lazy)
