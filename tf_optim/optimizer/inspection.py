"""The methods of `Optimizer` that show what it does and holds."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from tf_optim._keras_versions import is_a
from tf_optim._state.optimizer_state import OptimizerState
from tf_optim._structure.layers import all_layers
from tf_optim._structure.variables import key, weights_of
from tf_optim.optimizer import plan, summary


def _notes(state: OptimizerState) -> Iterator[str]:
    """Yields a sentence for each thing that a reader of the summary could take for a mistake."""
    has_group_schedule = any(callable(group.lr) for group in state.groups.groups)
    if not state.rate_is_number or state.scheduled_settings or has_group_schedule:
        yield f"Scheduled values are those of step {int(state.scalars['iteration'])}."

    model = state.groups.model
    if model is None:
        return
    frozen = [
        layer for layer in all_layers(model) if is_a(layer, "layers.Layer") and not layer.trainable
    ]
    if any(
        key(variable) not in state.parameters for layer in frozen for variable in weights_of(layer)
    ):
        yield "Frozen layers are listed once they have been trained."


class Inspects:
    """Comes before Keras's optimizer among the bases of `Optimizer`."""

    _opt_state: OptimizerState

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
