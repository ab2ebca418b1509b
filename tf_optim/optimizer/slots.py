"""The methods of `Optimizer` that read and write one variable's state."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim._runtime import evaluation
from tf_optim._runtime.frozen import replay_missed_steps
from tf_optim._state.listed_rows import LISTED
from tf_optim._state.optimizer_state import OptimizerState
from tf_optim._state.parameter import Parameter
from tf_optim._state.parameter_state import ACCUMULATOR
from tf_optim._structure.variables import distinct, is_variable, key, path_of
from tf_optim._update import averaging, catch_up, history, lookahead, storage
from tf_optim._update.quantization import without_scales
from tf_optim._utils import devices
from tf_optim._utils.scopes import detached
from tf_optim.arguments.messages import unknown
from tf_optim.optimizer import building
from tf_optim.rule import State
from tf_optim.saving.conversion import converted
from tf_optim.saving.reading import StoredArray
from tf_optim.saving.validation import fault_of_slot

# Until its flag is set, the next step would replace such a slot with the weights.
_FLAGS = {averaging.AVERAGE: averaging.STARTED, lookahead.SLOW: lookahead.STARTED}
_BOOKKEEPING = (LISTED, history.VISITS, history.CLOCK, history.PRODUCTS, history.SUMS)


def _full_precision_slots(parameter: Parameter) -> State:
    stored = {name: parameter.state.read(name) for name in parameter.state.specs}
    with tf.device(devices.HOST):  # the temporaries may not fit on an accelerator
        w, slots = storage.widened(parameter.config, tf.convert_to_tensor(parameter.value), stored)
        if parameter.config.catch_up:
            past = history.History(parameter.info.shape[0], slots)
            by_place = catch_up.missed_numbers(parameter.config, past.since_each_place())
            missed = tf.gather(by_place, history.places(slots[history.VISITS]))
            _, changed = catch_up.missed_steps(parameter.config, w, slots, missed, t=0)
            slots = {**slots, **changed}
    return {name: value for name, value in slots.items() if name not in _BOOKKEEPING}


def _parameter(state: OptimizerState, method: str, variable: Any) -> Parameter:
    """Returns a variable's parameter, with any loaded state that has been waiting for it."""
    if not is_variable(variable):
        raise TypeError(f"`{method}` takes one variable, such as `layer.kernel`; got {variable!r}.")
    if not tf.executing_eagerly():
        raise ValueError(
            f"`{method}` works with NumPy arrays, so it cannot be called inside a `tf.function`."
        )
    if key(variable) not in state.parameters and key(variable) in map(key, state.groups.known()):
        building.claim_deferred(state, distinct([*state.default_variables(), variable]))
    if key(variable) not in state.parameters:
        raise ValueError(
            f"This optimizer has no state for {path_of(variable)}. It creates a variable's "
            "state in `build`, or in the first step that is given the variable."
        )
    replay_missed_steps(state)
    return state.parameters[key(variable)]


def _checked_slots(parameter: Parameter, given: Any) -> dict[str, Any]:
    """Returns the values for `set_state` in full precision, or raises if one does not fit."""
    path = parameter.info.path
    if not isinstance(given, Mapping):
        raise TypeError(f"`set_state` takes a dict from slot name to array; got {type(given)}.")
    specs = without_scales(parameter.state.specs)
    names = [name for name in specs if name not in _BOOKKEEPING]

    values = {}
    for name, value in given.items():
        if name not in names:
            raise ValueError(unknown(f"slot of {path}:", name, names))
        try:
            array = StoredArray(given, name)
        except ValueError:
            raise TypeError(
                f"The slot {name!r} of {path} must be an array of real numbers; got {value!r}."
            ) from None
        if array.shape != specs[name].shape:
            raise ValueError(
                f"The slot {name!r} of {path} has shape {specs[name].shape}; got {array.shape}."
            )
        with np.errstate(over="ignore"):
            numbers = np.asarray(array, parameter.config.compute_dtype.name)
        if not np.isfinite(numbers).all():
            raise ValueError(f"The value for the slot {name!r} of {path} is not finite.")
        array = StoredArray({name: numbers}, name)
        if fault := fault_of_slot(parameter.config.algorithm.name, name, array):
            raise ValueError(f"The value for the slot {name!r} of {path} {fault}.")
        values[name] = array
    return values


def _write(parameter: Parameter, values: Mapping[str, Any]) -> None:
    """Writes slots, and what must agree with them. Call it detached."""
    slots = parameter.state
    for name in values:
        for stored, value in converted(values, name, slots.specs).items():
            slots.write(stored, value)

    for name, flag in _FLAGS.items():
        if name in values and flag not in values and not slots.read(flag):
            slots.write(flag, 1.0)
    if ACCUMULATOR in values and LISTED in slots.specs:
        total = np.asarray(values[ACCUMULATOR])
        has_gradient = (total != 0).any(axis=tuple(range(1, total.ndim)))
        slots.write(LISTED, np.maximum(slots.read(LISTED), has_gradient))


class ExposesSlots:
    """Comes before Keras's optimizer among the bases of `Optimizer`."""

    _opt_state: OptimizerState

    def get_state(self, variable: Any) -> dict[str, np.ndarray[Any, Any]]:
        """Returns a copy of one variable's optimizer state, like `optimizer.state[p]` in torch.

        The result does not depend on how the state is stored. Shards are joined, `"bfloat16"` and
        `"int8"` state is converted to full precision, and under `catch_up` all rows are shown up to
        date. With sharded or accumulated state on several machines, every worker must call this.

        Args:
            variable: A variable that this optimizer trains.

        Returns:
            A dict from slot name, such as `"momentum"` or `"velocity"`, to a NumPy array. Weight
            averages and the sum of accumulated gradients are among the slots. Changing the arrays
            does not change the optimizer.

        Raises:
            ValueError: If the optimizer has not been built for the variable.

        Example:
            ```python
            model.compile(optimizer=tf_optim.Adam(), loss="mse")
            model.fit(x, y)
            momentum = model.optimizer.get_state(model.trainable_variables[-1])["momentum"]
            ```
        """
        slots = _full_precision_slots(_parameter(self._opt_state, "get_state", variable))
        return {name: np.array(value.numpy()) for name, value in slots.items()}

    def set_state(self, variable: Any, slots: Mapping[str, Any]) -> None:
        """Replaces some of one variable's optimizer state. It is the inverse of `get_state`.

        The other slots and the step count stay as they are. It takes effect in a step that is
        already traced too. With state on several machines, every worker must call this.

        Args:
            variable: A variable that this optimizer trains. Unless the optimizer knows its model,
                it must have been built for it.
            slots: A dict from slot name to an array, with names and shapes as from `get_state`.

        Raises:
            ValueError: For an unknown slot, another shape, a value that is not finite, or a
                negative second moment. Nothing has been changed then.

        Example:
            ```python
            model.compile(optimizer=tf_optim.Adam(), loss="mse")
            model.fit(x, y)
            kernel = model.trainable_variables[0]
            momentum = model.optimizer.get_state(kernel)["momentum"]
            model.optimizer.set_state(kernel, {"momentum": 0.5 * momentum})
            ```
        """
        state = self._opt_state
        if not state.parameters and is_variable(variable):
            expected = state.default_variables()
            if key(variable) in map(key, expected):
                building.build(state, expected)
        parameter = _parameter(state, "set_state", variable)
        values = _checked_slots(parameter, slots)

        # The steps that rows have missed belong to the old state.
        evaluation.catch_up(state, [parameter])
        detached(_write, parameter, values)
