"""Finds the tf_optim optimizers of a model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import keras

from tf_optim._keras.multi_optimizer import is_multi_optimizer
from tf_optim._keras.patching import overrides
from tf_optim._structure.layers import all_layers, held_by
from tf_optim.optimizer import Optimizer


def parts_of(optimizer: Any) -> Iterator[Any]:
    """Yields an optimizer and those inside it."""
    yield optimizer
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        yield from parts_of(optimizer.inner_optimizer)
    elif is_multi_optimizer(optimizer):
        for member in optimizer.optimizers:
            yield from parts_of(member)


def ours_in(values: Iterable[Any]) -> list[Optimizer]:
    """Returns the tf_optim optimizers among `values` and inside them, each once."""
    parts = (part for value in values for part in parts_of(value))
    return list(dict.fromkeys(part for part in parts if isinstance(part, Optimizer)))


def compiled_optimizers(model: Any) -> list[Optimizer]:
    """Returns those in the optimizer that `compile` was given."""
    return ours_in([getattr(model, "optimizer", None)])


def all_optimizers(model: keras.Model) -> list[Optimizer]:
    """Returns those that a training step may use.

    One of the user's may use any that a layer holds.
    """
    if not overrides(model, "train_step") and not overrides(model, "make_train_function"):
        return compiled_optimizers(model)
    held = [value for layer in all_layers(model) for value in held_by(layer)]
    return ours_in([getattr(model, "optimizer", None), *held])
