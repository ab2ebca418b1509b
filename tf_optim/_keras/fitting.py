"""The callback that `fit` runs ahead of the user's, and what is undone when `fit` ends in
any way.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from tf_optim._keras import advice
from tf_optim._keras.callback import Callback, Logs
from tf_optim._keras.serving import Serving
from tf_optim._runtime import bad_rows
from tf_optim.optimizer import Optimizer

_running: list[Fit] = []


def current_fit(model: keras.Model) -> Fit | None:
    return next((fit for fit in reversed(_running) if fit.serving.model is model), None)


class Fit(Callback):
    """One call of `fit`.

    It has no `on_train_batch_end`, which would stop Keras from calling that asynchronously.
    """

    def __init__(self, model: keras.Model, optimizers: Sequence[Optimizer]) -> None:
        super().__init__()
        self.serving = Serving(model)
        self.cleanup = contextlib.ExitStack()
        self._optimizers = optimizers
        # It exists from the first batch on, when any backup has been loaded.
        self._progress: advice.Progress | None = None
        # What stands in for the model's `train_function`.
        self._step: Callable[[Any], Any] | None = None
        self._train_function: Any = None
        self._epoch = 0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self.cleanup:
            _running.append(self)
            self.cleanup.callback(_running.remove, self)
            self.cleanup.callback(self._unwrap_train_function)
            for optimizer in self._optimizers:
                state = optimizer._opt_state
                self.cleanup.callback(setattr, state, "in_fit", state.in_fit)
                state.in_fit = True
            self.cleanup.callback(self.serving.close)
            yield

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._epoch = epoch
        self._wrap_train_function()  # a user's `CallbackList` of Keras 2 may skip the next method

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._wrap_train_function()

    def _wrap_train_function(self) -> None:
        # Later callbacks may still read the weights, so the training weights return only in the
        # step itself. Any callback may also have had the function made anew.
        model = self.serving.model
        if model.train_function is not self._step:
            self._train_function = model.train_function
            self._step = self._run_step
            vars(model)["train_function"] = self._step

    def _run_step(self, iterator: Any) -> Any:
        if self._progress is not None:
            return self.serving.run_step(self._train_function, iterator)
        advice.warn_of_zero_lora_factors(self.serving.model)
        self._progress = advice.Progress(self._optimizers, self._epoch, self.params or {})
        logs = self.serving.run_step(self._train_function, iterator)
        # The first step has built the model and its optimizers.
        self.serving.watch_readers(self.cleanup)
        return logs

    def _unwrap_train_function(self) -> None:
        model = self.serving.model
        if self._step is not None and model.train_function is self._step:
            vars(model)["train_function"] = self._train_function

    def on_test_begin(self, logs: Logs = None) -> None:
        self._check_and_serve()

    def _check_and_serve(self) -> None:
        for optimizer in self._optimizers:
            bad_rows.check(optimizer._opt_state)
        self.serving.serve()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._check_and_serve()
        if self._progress:
            self._progress.end_epoch()

    def on_train_end(self, logs: Logs = None) -> None:
        self.serving.serve(final=True)
        if self._progress:
            self._progress.end_fit(self.serving.model)
