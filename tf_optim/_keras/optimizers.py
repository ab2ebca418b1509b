"""Finds the tf_optim optimizers of a model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import keras

from tf_optim._keras.multi_optimizer import is_multi_optimizer
from tf_optim._keras.patching import overrides
from tf_optim._keras_versions import is_a, is_from_keras_2
from tf_optim._structure.layers import all_layers, held_by
from tf_optim.loss_scale import unwrapped
from tf_optim.optimizer import Optimizer
from tf_optim.quasi_newton import QuasiNewton


class Adapter:
    """The base of our optimizers for Keras 2. Each stands for one of Keras 3, its engine."""

    _engine: Any


def engine_of(optimizer: Any) -> Any:
    return optimizer._engine if isinstance(optimizer, Adapter) else optimizer


def parts_of(optimizer: Any) -> Iterator[Any]:
    """Yields an optimizer and those inside it, with each adapter's engine in its place."""
    optimizer = engine_of(optimizer)
    yield optimizer
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        yield from parts_of(optimizer.inner_optimizer)
    elif is_multi_optimizer(optimizer):
        for member in optimizer.optimizers:
            yield from parts_of(member)
    elif isinstance(optimizer, list | tuple) or _is_keras_2_optimizer(optimizer):
        # Keras 2 compiles lists too, and its libraries have wrappers of their own.
        held = optimizer if isinstance(optimizer, list | tuple) else held_by(optimizer)
        for member in filter(_is_keras_2_optimizer, held):
            if member is not optimizer:
                yield from parts_of(member)


def _is_keras_2_optimizer(x: Any) -> bool:
    return is_from_keras_2(x) and is_a(x, "optimizers.Optimizer", "optimizers.legacy.Optimizer")


def is_alone(optimizer: Any) -> bool:
    """Returns whether it is one tf_optim optimizer, with or without a loss scale wrapper."""
    return isinstance(unwrapped(engine_of(optimizer)), Optimizer)


def ours_in(values: Iterable[Any]) -> list[Optimizer]:
    """Returns the tf_optim optimizers among `values` and inside them, each once."""
    parts = (part for value in values for part in parts_of(value))
    return list(dict.fromkeys(part for part in parts if isinstance(part, Optimizer)))


def compiled_optimizers(model: Any) -> list[Optimizer]:
    """Returns those in the optimizer that `compile` was given."""
    return ours_in([getattr(model, "optimizer", None)])


def quasi_newton_of(model: Any) -> QuasiNewton | None:
    """Returns the compiled one, or one that a step of the user's finds as an attribute."""
    candidates = [getattr(model, "optimizer", None)]
    if overrides(model, "train_step"):
        candidates += vars(model).values()
    engines = map(engine_of, candidates)
    return next((engine for engine in engines if isinstance(engine, QuasiNewton)), None)


def all_optimizers(model: keras.Model) -> list[Optimizer]:
    """Returns those that a training step may use.

    One of the user's may use any that a layer holds.
    """
    if not overrides(model, "train_step") and not overrides(model, "make_train_function"):
        return compiled_optimizers(model)
    held = [value for layer in all_layers(model) for value in held_by(layer)]
    return ours_in([getattr(model, "optimizer", None), *held])
