"""Runs a model's own training and test steps on single batches, and goes back to the start."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from tf_optim._keras.patching import overrides
from tf_optim.loss_scale import unwrapped
from tf_optim.rate_finder.optimizers import resetter
from tf_optim.rate_finder.sandbox import Sandbox


class Runner:
    """Traces each step once, for all runs, and shows their progress."""

    def __init__(self, sandbox: Sandbox, budget: int, verbose: int) -> None:
        model = sandbox.model
        self.model = model
        # Keras's `test_step` knows nothing of the loss that another `train_step` minimizes.
        self.can_evaluate = overrides(model, "test_step") or not overrides(model, "train_step")
        self._sandbox = sandbox
        self._resetters: list[Callable[[], None]] = []
        self._bar = keras.utils.Progbar(budget, verbose=verbose, stateful_metrics=["rate", "loss"])
        self._steps = 0
        self._rate = math.nan
        model.make_train_function()
        model.make_test_function()
        self._train_function = model.train_function
        self._test_function = model.test_function

    def build(self, batch: Any) -> None:
        """Takes one step, in which the model and its optimizers create what variables they lack."""
        has_loss = self.can_evaluate or self.model.loss is not None
        if not self.model.built and has_loss:
            self._test_function(iter([batch]))  # so that the weights are recorded before they move
        self._remember_new_variables()  # under a strategy, `fit` has built the model
        self._train_function(iter([batch]))
        self._remember_new_variables()
        with self.model.distribute_strategy.scope():
            self._resetters = [resetter(optimizer) for optimizer in self._sandbox.optimizers]

    def restart(self) -> None:
        """Goes back to the first weights and seeds, and to optimizers without state."""
        for reset in self._resetters:
            reset()
        self._sandbox.restore_variables()

    def set_rate(self, rate: float) -> None:
        unwrapped(self.model.optimizer).learning_rate = rate
        self._rate = rate

    def train(self, batch: Any) -> float:
        """Trains on a batch, and returns its loss from before the update."""
        loss = self._loss(self._train_function, batch)
        self._steps += 1
        self._bar.update(self._steps, [("rate", self._rate), ("loss", loss)], finalize=False)
        return loss

    def evaluate(self, batch: Any) -> float:
        return self._loss(self._test_function, batch)

    def finish(self, rate: float, loss: float) -> None:
        """Ends the progress bar, which seldom needs the whole budget, on the result."""
        self._bar.target = self._steps
        self._bar.update(self._steps, [("rate", rate), ("loss", loss)], finalize=True)

    def _remember_new_variables(self) -> None:
        self.model.reset_metrics()
        self._sandbox.remember_new_variables()

    def _loss(self, function: Callable[[Any], Any], batch: Any) -> float:
        self.model.reset_metrics()  # so that the logs hold this batch's loss, not a running mean
        logs = function(iter([batch]))
        if "loss" not in logs:
            raise ValueError(
                f'`find_learning_rate` needs a "loss" in the logs of a step; got {list(logs)}.',
            )
        return float(np.mean(logs["loss"]))
