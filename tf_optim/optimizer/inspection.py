"""The methods of `Optimizer` that show what it does and holds."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_optim._runtime.frozen import replay_missed_steps
from tf_optim._state.listed_rows import LISTED
from tf_optim._state.optimizer_state import OptimizerState
from tf_optim._state.parameter import Parameter
from tf_optim._structure.layers import all_layers
from tf_optim._structure.variables import distinct, is_variable, key, path_of
from tf_optim._update import catch_up, history, storage
from tf_optim._utils import devices
from tf_optim.optimizer import building, plan, summary
from tf_optim.rule import State

_BOOKKEEPING = (LISTED, history.VISITS, history.CLOCK, history.PRODUCTS, history.SUMS)


def _full_precision_slots(parameter: Parameter) -> State:
    stored = {name: parameter.state.read(name) for name in parameter.state.specs}
    with tf.device(devices.HOST):  # the temporaries may not fit on an accelerator
        w, slots = storage.widened(parameter.config, tf.convert_to_tensor(parameter.value), stored)
        if parameter.config.catch_up:
            past = history.History(parameter.info.shape[0], slots)
            by_place = catch_up.missed_numbers(parameter.config, past.since_each_place())
            missed = tf.gather(by_place, history.places(slots[history.VISITS]))
            slots = {**slots, **catch_up.missed_steps(parameter.config, w, slots, missed)[1]}
    return {name: value for name, value in slots.items() if name not in _BOOKKEEPING}


def _notes(state: OptimizerState) -> Iterator[str]:
    """Yields a sentence for each thing that a reader of the summary could take for a mistake."""
    has_group_schedule = any(callable(group.lr) for group in state.groups.groups)
    if not state.rate_is_number or state.scheduled_settings or has_group_schedule:
        yield f"Scheduled values are those of step {int(state.scalars['iteration'])}."

    model = state.groups.model
    if model is None:
        return
    frozen = [
        layer
        for layer in all_layers(model)
        if isinstance(layer, keras.Layer) and not layer.trainable
    ]
    if any(key(variable) not in state.parameters for layer in frozen for variable in layer.weights):
        yield "Frozen layers are listed once they have been trained."


class Inspects:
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
        state = self._opt_state
        if not is_variable(variable):
            raise TypeError(
                f"`get_state` takes one variable, such as `layer.kernel`; got {variable!r}."
            )
        if not tf.executing_eagerly():
            raise ValueError(
                "`get_state` returns NumPy arrays, so it cannot be called inside a `tf.function`."
            )
        if key(variable) not in state.parameters and key(variable) in map(
            key, state.groups.known()
        ):
            building.claim_deferred(state, distinct([*state.default_variables(), variable]))
        if key(variable) not in state.parameters:
            raise ValueError(
                f"This optimizer has no state for {path_of(variable)}. It creates a variable's "
                "state in `build`, or in the first step that is given the variable."
            )
        replay_missed_steps(state)
        slots = _full_precision_slots(state.parameters[key(variable)])
        return {name: np.array(value.numpy()) for name, value in slots.items()}

    def plan(self) -> list[dict[str, Any]]:
        """Returns a dict for each variable, with its group, its settings, and how and where its
        state is kept.
        """
        return plan.describe(self._opt_state)

    def summary(self, print_fn: Callable[[str], Any] = print) -> None:
        """Prints `plan()` as a table, with one row for variables that are trained alike, and the
        totals by device.

        Args:
            print_fn: The function that is given each line of text.
        """
        state = self._opt_state
        summary.show(
            f"{type(self).__name__} ({state.name})", self.plan(), list(_notes(state)), print_fn
        )

    def set_monitoring(self, enabled: bool) -> None:
        """Turns the measurements for `monitor_logs` on or off.

        `callbacks.OptimizerMonitor` does this in `fit`.

        Args:
            enabled: Whether steps measure themselves. It reaches eager steps, and functions traced
                from now on.
        """
        self._opt_state.set_monitoring(enabled)

    def monitor_logs(self) -> dict[str, float]:
        """Returns the logs of `callbacks.OptimizerMonitor` for the steps since the last call; none
        if it is off.
        """
        state = self._opt_state
        if state.monitor is None:
            return {}
        logs = state.monitor.drain(
            sorted({parameter.options.group for parameter in state.parameters.values()})
        )
        return {**logs, "skipped_steps": state.scalars.values()["skipped_steps"]}
