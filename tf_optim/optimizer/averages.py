"""The methods of `Optimizer` that put averaged weights into a model, and take them out again."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from tf_optim._runtime import bad_rows, evaluation
from tf_optim._runtime.skipping import warn_if_stuck
from tf_optim._state.optimizer_state import OptimizerState
from tf_optim._structure.variables import key
from tf_optim.optimizer import building


class AveragesWeights:
    """The part of `Optimizer` for averaged weights.

    It comes before Keras's optimizer among the bases.
    """

    _opt_state: OptimizerState

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        """Leaves the averaged weights, if any, in the variables, and brings all rows up to date
        under `catch_up`.

        `fit` calls this when it ends. A custom loop calls it before it evaluates or exports the
        model.

        Args:
            var_list: The variables to finalize, usually `model.trainable_variables`.
        """
        state = self._opt_state
        warn_if_stuck(state, finalizing=True)
        bad_rows.warn(state)
        if var_list:
            building.claim_deferred(state, var_list)
        evaluation.finalize(
            state, [state.parameters[key(v)] for v in var_list if key(v) in state.parameters]
        )

    @contextlib.contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """A context in which the model holds the averaged weights.

        It has its training weights again afterwards.

        Example:
            ```python
            optimizer = tf_optim.Adam(use_ema=True)
            model.compile(optimizer=optimizer, loss="mse")
            model.train_on_batch(x, y)
            with optimizer.averaged_weights():
                model.evaluate(x, y)
            ```
        """
        if self.has_averaged_weights:
            building.claim_deferred(self._opt_state, None)
        swapped_before = evaluation.is_swapped(self._opt_state)
        try:
            self.swap_in_averaged_weights()
            yield
            if not swapped_before:
                self.swap_out_averaged_weights()
        except BaseException:  # `finally` would miss an interrupt that comes as it begins
            if not swapped_before:
                self.swap_out_averaged_weights()
            raise

    @property
    def has_averaged_weights(self) -> bool:
        """Whether the optimizer keeps a weight average, or has an algorithm that does."""
        return evaluation.keeps_average(self._opt_state)

    def swap_in_averaged_weights(self, variables: Sequence[Any] | None = None) -> bool:
        """Puts the averaged weights into the model, as the start of an `averaged_weights` block
        does.

        Args:
            variables: The model's trainable variables. They are needed only if the optimizer's
                state was loaded before `build`, and the optimizer does not come from
                `create_optimizer`.

        Returns:
            `False` if the model held the averaged weights already.

        Raises:
            ValueError: If the optimizer keeps no average.
        """
        if not self.has_averaged_weights:
            raise ValueError(evaluation.NO_AVERAGE)
        building.claim_deferred(self._opt_state, variables)
        return evaluation.swap_in(self._opt_state)

    def swap_out_averaged_weights(self) -> None:
        """Puts the training weights back, as the end of an `averaged_weights` block does."""
        evaluation.swap_out(self._opt_state)

    def use_training_weights(self, variables: Sequence[Any] | None = None) -> None:
        """Takes averaged weights out of the model again, where the training weights were kept or
        can be rebuilt.

        A custom loop calls this before it goes on from a `fit`, or from a file that was saved with
        averaged weights in place. Weights that have been replaced since then stay, and their
        average starts again.

        Args:
            variables: The model's trainable variables. They are needed only if the optimizer's
                state was loaded before `build`, and the optimizer does not come from
                `create_optimizer`.
        """
        building.claim_deferred(self._opt_state, variables)
        evaluation.resume(self._opt_state, self._opt_state.parameters.values(), with_average=True)
