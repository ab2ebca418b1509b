"""`from_keras`: switches a run to tf_optim without losing its settings or state.

Keras has no public way to tell which variable a slot belongs to, or which variables do not decay,
so this package, and no other, reads attributes of its optimizers that begin with an underscore.
"""

from __future__ import annotations

import re
from typing import Any

import keras

from tf_optim._keras.convert.settings import call_for, call_for_multi
from tf_optim._keras.convert.state import carry_state
from tf_optim._keras.multi_optimizer import is_multi_optimizer
from tf_optim._structure.variables import key
from tf_optim.loss_scale import LossScaleOptimizer
from tf_optim.optimizer import Optimizer

_BUILD_FIRST = (
    "Build the Keras optimizer first: until then it cannot tell which variables it excludes."
)


def _from_wrapper(wrapper: Any, overrides: dict[str, Any]) -> LossScaleOptimizer:
    inner = wrapper.inner_optimizer
    inner = (
        inner if isinstance(inner, Optimizer) and not overrides else from_keras(inner, **overrides)
    )
    ours = LossScaleOptimizer(
        inner, wrapper.initial_scale, wrapper.dynamic_growth_steps, wrapper.name
    )
    if wrapper.built:
        ours.build([])
        ours.step_counter.assign(wrapper.step_counter.numpy())
        ours.dynamic_scale.assign(float(wrapper.dynamic_scale.numpy()))
    return ours


def _excluded_names(theirs: Any) -> str | None:
    pattern = getattr(theirs, "_exclude_from_weight_decay_pattern", None)
    if pattern is None:
        return None
    # Keras searches the variable's own name only. An expression with flags cannot be wrapped to say
    # so.
    return str(
        pattern.pattern if pattern.flags & ~re.UNICODE else f"(?:{pattern.pattern})(?=[^/]*$)"
    )


def _has_exclusions(member: Any) -> bool:
    if isinstance(member, Optimizer):
        return bool(
            member._opt_state.groups.exclusions or member._opt_state.groups.filter_bias_and_bn
        )
    return bool(getattr(member, "_exclude_from_weight_decay", ()) or _excluded_names(member))


def _is_excluded(theirs: Any, variable: Any) -> bool:
    if isinstance(theirs, Optimizer):
        state = theirs._opt_state
        return bool(
            state.parameters[key(variable)].options.settings["weight_decay"]
            != state.settings["weight_decay"]
        )
    return not theirs._use_weight_decay(variable)


def from_keras(optimizer: Any, **overrides: Any) -> Any:
    """Converts a Keras optimizer, with its settings, its weight decay exclusions and, if it is
    built, its state.

    Compile the model with the result to go on training where Keras's optimizer stopped. That one is
    left as it is.

    Args:
        optimizer: One of the eleven Keras classes that tf_optim replaces, or Keras's `Lamb`, `Muon`
            or `MultiOptimizer`; alone or in Keras's `LossScaleOptimizer`. `Muon` and
            `MultiOptimizer` become one optimizer with parameter groups, which, like theirs, trains
            no further variables once it is built.
        **overrides: Arguments for the new optimizer's constructor that add to the converted ones or
            replace them, such as `catch_up=True`. One that a group can have goes to each group too;
            `lazy` and `catch_up` go to those whose algorithm supports them.

    Returns:
        A tf_optim optimizer that computes the same updates, in a `tf_optim.LossScaleOptimizer` if
        Keras's was in one.

    Raises:
        TypeError: If `optimizer` is not an instance of one of these classes.
        ValueError: If tf_optim has no optimizer with the same updates, as for `ScheduleFreeAdamW`,
            or for `Lamb` with weight decay. The message gives the nearest call.

    Example:
        ```python
        model.compile(optimizer=keras.optimizers.AdamW(1e-3), loss="mse")
        model.fit(x, y)
        model.compile(optimizer=tf_optim.from_keras(model.optimizer), loss="mse")
        model.fit(x, y)
        ```
    """
    if type(optimizer) is keras.optimizers.LossScaleOptimizer:
        return _from_wrapper(optimizer, overrides)
    is_multi = is_multi_optimizer(optimizer)
    call = call_for_multi(optimizer, overrides) if is_multi else call_for(optimizer, overrides)
    variables = list(optimizer._trainable_variables) if optimizer.built else None
    ours = call.create(variables, overrides)
    if not is_multi:
        ours.exclude_from_weight_decay(var_names=_excluded_names(optimizer))
    if variables is None:
        listed = getattr(optimizer, "_exclude_from_weight_decay", ())
        if listed or (is_multi and any(map(_has_exclusions, optimizer.optimizers))):
            raise ValueError(_BUILD_FIRST)
        return ours
    if ours.gradient_accumulation_steps != call.arguments["gradient_accumulation_steps"]:
        raise ValueError("`gradient_accumulation_steps` cannot change in the middle of a run.")
    owner_of = optimizer._optimizer_map if is_multi else lambda variable: optimizer
    ours.exclude_from_weight_decay(
        [variable for variable in variables if _is_excluded(owner_of(variable), variable)]
    )
    carry_state(variables, owner_of, ours)
    return ours
