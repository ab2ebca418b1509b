"""`from_keras`: switches a run to tf_optim without losing its settings or state.

Keras has no public way to tell which variable a slot belongs to, or which variables do not decay, so this
module, and no other, reads attributes of its optimizers that begin with an underscore.
"""

from __future__ import annotations

import re
from typing import Any

import keras
import numpy as np

from .loss_scale import LossScaleOptimizer
from .optimizer import Optimizer
from .registry import BUILT_IN
from .state.listed_rows import LISTED
from .state.parameter_state import ACCUMULATOR
from .structure.variables import is_overwritten
from .update.averaging import AVERAGE, STARTED
from .update.quantization import SCALES

_ADAM = {"momentum": "_momentums", "velocity": "_velocities", "velocity_hat": "_velocity_hats"}
_SLOTS = {
    "SGD": {"momentum": "momentums"},
    "Adam": _ADAM,
    "AdamW": _ADAM,
    "Nadam": _ADAM,
    "Lion": _ADAM,
    "RMSprop": {**_ADAM, "average_gradient": "_average_gradients"},
    "Adamax": {"momentum": "_m", "norm": "_u"},
    "Adadelta": {"accumulated_grad": "_accumulated_grads", "accumulated_delta": "_accumulated_delta_vars"},
    "Adagrad": {"accumulator": "_accumulators"},
    "Ftrl": {"accumulator": "_accumulators", "linear": "_linears"},
    "Adafactor": {"rows": "_r", "columns": "_c", "velocity": "_v"},
}
_COMMON_SLOTS = {AVERAGE: "_model_variables_moving_average", ACCUMULATOR: "_accumulated_gradients"}


def _from_wrapper(wrapper: Any, overrides: dict[str, Any]) -> LossScaleOptimizer:
    inner = wrapper.inner_optimizer
    inner = inner if isinstance(inner, Optimizer) and not overrides else from_keras(inner, **overrides)
    ours = LossScaleOptimizer(inner, wrapper.initial_scale, wrapper.dynamic_growth_steps, wrapper.name)
    if wrapper.built:
        ours.build([])
        ours.step_counter.assign(wrapper.step_counter.numpy())
        ours.dynamic_scale.assign(float(wrapper.dynamic_scale.numpy()))
    return ours


def _carry_state(theirs: Any, ours: Optimizer) -> None:
    variables = list(theirs._trainable_variables)
    ours.build(variables)
    fresh, names = ours.get_weights(), [line["state"] for line in ours.plan()]
    scalars = len(ours._opt_state.scalar_names[0])
    calls, initial = theirs._iterations.numpy(), iter(fresh[scalars:])
    weights = [calls, *fresh[1:scalars]]
    attributes = {**_SLOTS[type(theirs).__name__], **_COMMON_SLOTS}
    for index, variable in enumerate(variables):
        slots = {name: next(initial) for name in names[index]}
        for name in names[index]:
            if name == "product":
                slots[name] = theirs._u_product.numpy()
            elif name == STARTED:
                slots[name] = np.float32(theirs.use_ema and calls >= (ours.gradient_accumulation_steps or 1))
            elif name in attributes and getattr(theirs, attributes[name], None):
                slots[name] = getattr(theirs, attributes[name])[index].numpy()
                slots.pop(name + SCALES, None)
        if ACCUMULATOR in slots and not is_overwritten(variable):
            # Keras divides by a fixed loss scale before it accumulates; tf_optim does so afterwards.
            slots[ACCUMULATOR] = slots[ACCUMULATOR] * (ours.loss_scale_factor or 1)
        if LISTED in slots:
            total = slots[ACCUMULATOR]
            slots[LISTED] = (total != 0).any(axis=tuple(range(1, total.ndim))).astype(np.float32)
        weights += slots.values()
    ours.set_weights(weights)


def from_keras(optimizer: Any, **overrides: Any) -> Any:
    """The tf_optim class of the same name, with `optimizer`'s settings, decay exclusions and state.

    `optimizer` is one of the eleven Keras classes that tf_optim stands in for, alone or in Keras's
    `LossScaleOptimizer`, and is left as it is. `overrides` are further constructor arguments, such as `lazy`.
    Compile the model with the result to go on training.
    """
    if type(optimizer) is keras.optimizers.LossScaleOptimizer:
        return _from_wrapper(optimizer, overrides)
    name = type(optimizer).__name__
    if name not in _SLOTS or type(optimizer) is not getattr(keras.optimizers, name):
        raise TypeError(
            f"`from_keras` takes an instance of Keras's {', '.join(_SLOTS)}; got {type(optimizer).__module__}.{name}."
        )
    config = optimizer.get_config()
    if not isinstance(optimizer._learning_rate, keras.Variable):
        config["learning_rate"] = optimizer._learning_rate
    # Keras reads 0 as "off", and ignores the overwrite frequency of an average that it does not keep.
    for key in ("clipnorm", "clipvalue", "global_clipnorm", "gradient_accumulation_steps", "ema_overwrite_frequency"):
        config[key] = config[key] or None
    if not config["use_ema"]:
        config["ema_overwrite_frequency"] = None
    if name == "Adafactor":
        config["relative_step"] = True  # what Keras computes, whatever the flag says
    ours = BUILT_IN[name.lower()].cls(**{**config, **overrides})

    listed = getattr(optimizer, "_exclude_from_weight_decay", ())
    pattern = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    if pattern is not None:
        # Keras searches the variable's own name only. An expression with flags cannot be wrapped to say so.
        plain = not pattern.flags & ~re.UNICODE
        ours.exclude_from_weight_decay(var_names=f"(?:{pattern.pattern})(?=[^/]*$)" if plain else pattern.pattern)
    if optimizer.built and ours.gradient_accumulation_steps != config["gradient_accumulation_steps"]:
        raise ValueError("`gradient_accumulation_steps` cannot change in the middle of a run.")
    if optimizer.built:
        variables = optimizer._trainable_variables
        ours.exclude_from_weight_decay([v for v in variables if not optimizer._use_weight_decay(v)])
        _carry_state(optimizer, ours)
    elif listed:
        raise ValueError("Build the Keras optimizer first: until then it cannot tell which variables it excludes.")
    return ours
