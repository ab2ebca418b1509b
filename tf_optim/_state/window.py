"""What an unfinished accumulation holds beside each variable's accumulator.

See `_runtime/weighting.py`.
"""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from tf_optim._state.added import AddedVariable, AddedVariables
from tf_optim._state.parameter import Parameter
from tf_optim._state.variables import Scalars, new_variable, without_broadcast
from tf_optim._structure.variables import key
from tf_optim._utils.scopes import Strategy, detached, scope
from tf_optim.rule import Shape


class Window(AddedVariables):
    """The variables of an unfinished accumulation.

    Each is created when a step first needs it, and is 0 between accumulations.
    """

    def tally(self, term: int, beside: Scalars) -> tf.Variable:
        """Returns the two numbers that sum up the weights of one term of the loss."""
        variable = self._variable(
            f"tally_{term}", None, (2,), tf.float64, beside.strategy, beside.device
        )
        self.claim_deferred()
        return variable

    def __init__(self) -> None:
        super().__init__()
        # The live variables, by name and by the key of their reference.
        self._variables: dict[tuple[str, int | None], tf.Variable] = {}

    def sums(self, term: int, parameters: list[Parameter]) -> dict[Parameter, tf.Variable]:
        """Returns each parameter's sum of the gradients of one term of the loss."""
        sums = {}
        for parameter in parameters:
            sums[parameter] = self._variable(
                name=f"sum_{term}",
                reference=parameter.variable,
                shape=parameter.config.shape,
                dtype=parameter.config.compute_dtype,
                strategy=parameter.strategy,
                device=parameter.value.device,
            )
        self.claim_deferred()
        return sums

    def clear_sums_of(self, variable: Any) -> None:
        for added in self.live:
            if added.reference is variable:
                added.variable.assign(tf.zeros_like(added.variable))

    def _variable(
        self,
        name: str,
        reference: Any,
        shape: Shape,
        dtype: tf.DType,
        strategy: Strategy,
        device: str,
    ) -> tf.Variable:
        """Returns the variable of this name and reference, which it creates if there is none."""

        def create() -> keras.Variable:
            with without_broadcast(), scope(strategy, device):
                return new_variable(name, shape, dtype, 0.0)

        label = (name, None if reference is None else key(reference))
        if label not in self._variables:
            variable = detached(create)
            self.live.append(AddedVariable(variable, name, keras.initializers.Zeros(), reference))
            self._variables[label] = variable.value
        return self._variables[label]
