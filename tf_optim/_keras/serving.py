"""Gives a model the weights to serve whenever they are read during `fit`, and its training weights
for each step.

The two differ under `catch_up`, whose rows lag, and with an average that is meant to be served.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_optim._keras.optimizers import all_optimizers, compiled_optimizers
from tf_optim._keras.patching import Method, patched
from tf_optim._keras_versions import is_a
from tf_optim._runtime import all_rows, evaluation
from tf_optim._state.optimizer_state import OptimizerState
from tf_optim._state.parameter import Parameter
from tf_optim._structure.layers import all_layers
from tf_optim._structure.variables import key, trainable_weights_of, weights_of
from tf_optim._utils.scopes import detached, spans_workers
from tf_optim.optimizer import Optimizer, building

# The methods of a layer or a model that read or replace its weights. Serving costs a pass over
# them, so between two batches it waits for one of these. All of Keras 3's files go through
# `*_own_variables`, and TensorFlow's through `_trackable_children`.
_READERS = (
    *(
        "get_weights",
        "set_weights",
        "save_own_variables",
        "load_own_variables",
        "_trackable_children",
    ),
    *("save", "save_weights", "load_weights", "export", "get_state_tree", "set_state_tree"),
    *("evaluate", "predict", "test_on_batch", "predict_on_batch"),
)

# The optimizers that have taken steps in a model's fits.
_trained = weakref.WeakKeyDictionary[keras.Model, weakref.WeakSet[Optimizer]]()
# The models whose rows may lag since their last `train_on_batch`.
_lagging = weakref.WeakSet[keras.Model]()


def _parameters(state: OptimizerState, model: keras.Model) -> list[Parameter]:
    """Returns the parameters of this model.

    An optimizer may also have state for others, which stay as they are.
    """
    return [
        state.parameters[key(variable)]
        for variable in weights_of(model)
        if key(variable) in state.parameters
    ]


def resume(model: keras.Model, optimizer: Optimizer, with_average: bool) -> None:
    """Gives the model the training weights of one optimizer, if it may hold others."""
    state = optimizer._opt_state
    if not state.needs_resume:
        return
    has_marks = any(deferred.state.mark for deferred in state.deferred)
    variables = trainable_weights_of(model)
    if variables and (has_marks or evaluation.keeps_average(state)):
        building.claim_deferred(state, variables)
    evaluation.resume(state, _parameters(state, model), with_average)


def catch_up_shared_tables(model: keras.Model) -> None:
    """Applies the missed steps that other models' optimizers owe to this one's tables."""
    own_optimizers = compiled_optimizers(model)
    for other in list(_lagging):
        for optimizer in compiled_optimizers(other):
            if optimizer not in own_optimizers:
                state = optimizer._opt_state
                evaluation.catch_up(state, _parameters(state, model))


def before_a_batch(model: keras.Model) -> None:
    """Gives a model its training weights for `train_on_batch`."""
    catch_up_shared_tables(model)
    if any(optimizer._opt_state.may_catch_up for optimizer in compiled_optimizers(model)):
        _lagging.add(model)
    for optimizer in dict.fromkeys([*compiled_optimizers(model), *_trained.get(model, ())]):
        resume(model, optimizer, evaluation.serves_average(optimizer._opt_state))


class Serving:
    """Switches one model between the two kinds of weights, for the length of one `fit`."""

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        self.asked_for_average: list[Optimizer] = []  # by `AveragedWeights`
        self.is_finished = False
        self._is_training = False
        self._is_in_step = False
        self._first_calls: dict[Optimizer, int] = {}
        self._resumed: set[Optimizer] = set()
        # The optimizers of models inside this one, such as a teacher.
        self._maybe_finished: list[Optimizer] = []

    def resume(self) -> None:
        """Gives the model its training weights."""
        if self._is_training:
            return
        self._is_training = True
        inner = {
            optimizer
            for layer in all_layers(self.model)[1:]
            for optimizer in compiled_optimizers(layer)
        }
        inner -= {*compiled_optimizers(self.model), *_trained.get(self.model, ())}
        for optimizer in dict.fromkeys([*all_optimizers(self.model), *self.asked_for_average]):
            self._first_calls.setdefault(optimizer, optimizer._opt_state.calls)
            if optimizer in inner:
                self._maybe_finished.append(optimizer)
            else:
                self._resume(optimizer)

    def _resume(self, optimizer: Optimizer) -> None:
        if optimizer._opt_state.needs_resume:
            self._resumed.add(optimizer)
            resume(self.model, optimizer, self._wants_average(optimizer, final=False))

    def serve(self, final: bool = False) -> None:
        """Gives the model the weights to serve. After the `final` call, it does nothing."""
        if self.is_finished or self._is_in_step or not (self._is_training or final):
            return
        for optimizer in self.used_optimizers():
            _trained.setdefault(self.model, weakref.WeakSet()).add(optimizer)
            state = optimizer._opt_state
            parameters = _parameters(state, self.model)
            if final and state.settings["keep_training_weights"]:
                evaluation.resume(state, parameters, self._wants_average(optimizer, final=False))
            evaluation.serve(state, parameters, self._wants_average(optimizer, final), final)
        self._is_training = False
        self.is_finished = final

    def close(self) -> None:
        """Serves the weights, if an error or an interrupt has kept `fit` from doing so."""
        states = [optimizer._opt_state for optimizer in self._first_calls]
        # Sharded state takes all workers to read, and the others may never come.
        if not any(
            state.settings["shard_state"] and spans_workers(state.strategy) for state in states
        ):
            self.serve(final=True)
        self.is_finished = True

    def used_optimizers(self) -> list[Optimizer]:
        """Returns those that have been resumed or have taken a batch.

        Another's average may be out of date.
        """
        return [
            optimizer
            for optimizer, first in self._first_calls.items()
            if optimizer in self._resumed or optimizer._opt_state.calls != first
        ]

    def _wants_average(self, optimizer: Optimizer, final: bool) -> bool:
        state = optimizer._opt_state
        if final and state.settings["keep_training_weights"]:
            return False
        return optimizer in self.asked_for_average or evaluation.serves_average(state)

    def run_step(self, train_function: Callable[[Any], Any], iterator: Any) -> Any:
        self.resume()
        self._is_in_step = True  # an eager `train_step` may itself read weights
        try:
            if self._maybe_finished:
                return self._run_and_resume_on_use(train_function, iterator)
            return train_function(iterator)
        finally:
            self._is_in_step = False

    def _run_and_resume_on_use(self, train_function: Callable[[Any], Any], iterator: Any) -> Any:
        """Runs a step, and resumes an inner model's optimizer only if the step calls it.

        A trace makes that call before anything runs.
        """

        def apply(optimizer: Optimizer, method: Method, *args: Any, **kwargs: Any) -> Any:
            detached(self._resume, optimizer)
            return method(*args, **kwargs)

        with contextlib.ExitStack() as stack:
            while self._maybe_finished:
                optimizer = self._maybe_finished.pop()
                stack.enter_context(
                    patched(optimizer, "apply", functools.partial(apply, optimizer))
                )
            return train_function(iterator)

    def watch_readers(self, until: contextlib.ExitStack) -> None:
        """Makes the methods that read weights serve them first, if that can make a difference."""

        def read(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if tf.executing_eagerly():
                self.serve()
            return method(*args, **kwargs)

        optimizers = list(self._first_calls)
        has_tables = any(
            all_rows.tables_in(optimizer._opt_state.parameters.values()) for optimizer in optimizers
        )
        if not has_tables and not any(
            self._wants_average(optimizer, final=False) for optimizer in optimizers
        ):
            return
        for layer in all_layers(self.model):
            if is_a(layer, "layers.Layer") and weights_of(layer):
                for name in _READERS:
                    if hasattr(type(layer), name):
                        until.enter_context(patched(layer, name, read))
