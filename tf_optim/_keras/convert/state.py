"""Copies the slots and the step count of Keras's optimizers into a tf_optim one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tf_optim._state.listed_rows import LISTED
from tf_optim._state.parameter_state import ACCUMULATOR
from tf_optim._structure.variables import is_overwritten
from tf_optim._update.averaging import AVERAGE, STARTED
from tf_optim._update.quantization import SCALES
from tf_optim.optimizer import Optimizer
from tf_optim.saving.order import leading_scalars

_ADAM = {"momentum": "_momentums", "velocity": "_velocities", "velocity_hat": "_velocity_hats"}
SLOTS = {  # for each Keras class, the attribute that holds each of our slots
    "SGD": {"momentum": "momentums"},
    "Adam": _ADAM,
    "AdamW": _ADAM,
    "Nadam": _ADAM,
    "Lion": _ADAM,
    "RMSprop": {**_ADAM, "average_gradient": "_average_gradients"},
    "Adamax": {"momentum": "_m", "norm": "_u"},
    "Adadelta": {
        "accumulated_grad": "_accumulated_grads",
        "accumulated_delta": "_accumulated_delta_vars",
    },
    "Adagrad": {"accumulator": "_accumulators"},
    "Ftrl": {"accumulator": "_accumulators", "linear": "_linears"},
    "Adafactor": {"rows": "_r", "columns": "_c", "velocity": "_v"},
    "Lamb": _ADAM,
    "Muon": {"momentum": "momentums", "velocity": "adam_velocities"},
}
_COMMON_SLOTS = {AVERAGE: "_model_variables_moving_average", ACCUMULATOR: "_accumulated_gradients"}


def calls_of(theirs: Any) -> Any:
    """Returns how often an optimizer, Keras's or ours, has been called."""
    return theirs._iterations.numpy()


def _keras_s_slots(
    theirs: Any, variable: Any, names: Sequence[str], ours: Optimizer
) -> dict[str, Any]:
    index = theirs._get_variable_index(variable)
    kind = type(theirs).__name__
    attributes = {**SLOTS[kind], **_COMMON_SLOTS}
    slots = {}
    for name in names:
        if name == "product":
            slots[name] = theirs._u_product.numpy()
        elif name == STARTED:
            slots[name] = np.float32(
                theirs.use_ema and calls_of(theirs) >= (ours.gradient_accumulation_steps or 1)
            )
        elif (
            name in attributes
            and (held := getattr(theirs, attributes[name], None))
            and held[index] is not None
        ):
            slots[name] = held[index].numpy()
    if kind == "Muon" and "momentum" in slots and "velocity" not in slots:
        # Keras keeps a sum, and we an average.
        slots["momentum"] = slots["momentum"] * (1 - theirs.momentum)
    if ACCUMULATOR in slots and not is_overwritten(variable):
        # Keras divides by a fixed loss scale before it accumulates; tf_optim does so afterwards.
        slots[ACCUMULATOR] = slots[ACCUMULATOR] * (ours.loss_scale_factor or 1)
    return slots


def carry_state(variables: Sequence[Any], owner_of: Callable[[Any], Any], ours: Optimizer) -> None:
    """Builds `ours`, with each variable's state from the optimizer that has trained it."""
    ours.build(variables)
    if not variables:
        return
    fresh = ours.get_weights()
    scalars = len(leading_scalars(ours._opt_state))
    weights = [calls_of(owner_of(variables[0])), *fresh[1:scalars]]
    initial = iter(fresh[scalars:])
    for variable, line in zip(variables, ours.plan(), strict=True):
        slots = {name: next(initial) for name in line["state"]}
        theirs = owner_of(variable)
        if isinstance(theirs, Optimizer):
            carried = theirs.get_state(variable)
        else:
            carried = _keras_s_slots(theirs, variable, list(slots), ours)
        for name in carried.keys() & slots.keys():
            slots[name] = carried[name]
            slots.pop(name + SCALES, None)
        if LISTED in slots:
            total = slots[ACCUMULATOR]
            slots[LISTED] = (total != 0).any(axis=tuple(range(1, total.ndim))).astype(np.float32)
        weights += slots.values()
    ours.set_weights(weights)
