"""Lets a model train, and afterwards puts everything back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from tf_optim._structure.layers import all_layers, held_by
from tf_optim._structure.variables import storage
from tf_optim._utils.scopes import uninterrupted
from tf_optim.rate_finder.optimizers import fresh_copy

# With Keras's 0.99, moving statistics need more steps to settle than a trial has.
NORMALIZATION_MOMENTUM = 0.9
_ABSENT = object()


def _leaves(value: Any) -> list[Any]:
    """Flattens dicts and lists. `keras.tree` sorts keys, and fails on those that are layers."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [leaf for part in value for leaf in _leaves(part)]
    return [value]


def _replaced(value: Any, copies: Mapping[int, Any]) -> Any:
    """Returns `value` with the `copies` in place of the objects whose ids they are under."""
    if not any(id(leaf) in copies for leaf in _leaves(value)):
        return value
    if isinstance(value, Mapping):
        return {key: _replaced(part, copies) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_replaced(part, copies) for part in value]
    return copies[id(value)]


class Sandbox:
    """A context in which a model trains with copies of its optimizers (a GAN has several)."""

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        self.optimizers: list[Any] = []
        self._values: dict[int, tuple[tf.Variable, Any]] = {}
        self._attributes: list[tuple[dict[str, Any], str, Any]] = []

    def __enter__(self) -> Sandbox:
        self.remember_new_variables()
        try:
            self._swap_optimizers()
            self._swap_settings()
        except BaseException:
            uninterrupted(self._restore)
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        uninterrupted(self._restore)

    def remember_new_variables(self) -> None:
        """Records the value of each variable that has no record yet."""
        variables = [*self.model.variables, *self.model.metrics_variables]
        for value in self._held_by_layers():
            if isinstance(value, tf.Variable):
                variables.append(value)
            elif isinstance(value, tf.random.Generator):
                variables.append(value.state)
        strategy = self.model.distribute_strategy
        for variable in variables:
            # Each replica has its own statistics of BatchNormalization.
            for part in strategy.experimental_local_results(storage(variable)):
                if id(part) not in self._values:
                    self._values[id(part)] = (part, part.numpy())

    def restore_variables(self) -> None:
        """Gives the weights, statistics, seeds and metrics their recorded values."""
        self.model.reset_metrics()  # for those that have no record
        for variable, value in self._values.values():
            variable.assign(value)

    def _held_by_layers(self) -> list[Any]:
        return [value for layer in all_layers(self.model) for value in held_by(layer)]

    def _swap(self, layer: Any, name: str, value: Any) -> None:
        # Keras would start to track a value that is set as an attribute.
        attributes = vars(layer)
        self._attributes.append((attributes, name, attributes.get(name, _ABSENT)))
        attributes[name] = value

    def _swap_optimizers(self) -> None:
        copies = {}
        with self.model.distribute_strategy.scope():
            for value in self._held_by_layers():
                if isinstance(value, keras.optimizers.Optimizer) and id(value) not in copies:
                    copies[id(value)] = fresh_copy(
                        value,
                        settable_rate=value is self.model.optimizer,
                    )
        self.optimizers = list(copies.values())
        for layer in all_layers(self.model):
            for name, old in list(vars(layer).items()):
                new = _replaced(old, copies)
                if new is not old:
                    self._swap(layer, name, new)

    def _swap_settings(self) -> None:
        self._swap(self.model, "train_function", None)
        self._swap(self.model, "test_function", None)
        self._swap(self.model, "steps_per_execution", 1)
        self._swap(self.model, "history", None)
        self._swap(self.model, "stop_training", False)
        self._swap(self.model, "_initial_epoch", None)  # BackupAndRestore's would make `fit` skip
        for layer in all_layers(self.model):
            if isinstance(layer, keras.layers.BatchNormalization):
                self._swap(layer, "momentum", min(layer.momentum, NORMALIZATION_MOMENTUM))

    def _restore(self) -> None:
        for attributes, name, old in reversed(self._attributes):
            if old is _ABSENT:
                attributes.pop(name, None)
            else:
                attributes[name] = old
        self.restore_variables()
