"""Warnings for a `fit` that runs as Keras's would, but hardly as its user meant."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_optim._keras.optimizers import compiled_optimizers
from tf_optim._runtime import skipping
from tf_optim._state.optimizer_state import OptimizerState
from tf_optim._structure.layers import all_layers
from tf_optim._utils import rates
from tf_optim._utils.scopes import spans_workers
from tf_optim.optimizer import Optimizer

_LORA_FACTORS = (("lora_kernel_a", "lora_kernel_b"), ("lora_embeddings_a", "lora_embeddings_b"))
_DECAYED = 0.1  # of its highest value: a schedule that stays at or below this has ended
_SAMPLES = 8


def warn_if_fit_cannot_work(model: keras.Model) -> None:
    """Warns of a strategy under which Keras 3's `fit` fails before it calls the optimizer."""
    strategy = model.distribute_strategy
    if type(strategy) is tf.distribute.MultiWorkerMirroredStrategy and spans_workers(strategy):
        warnings.warn(
            "Keras's `fit` fails under tf.distribute.MultiWorkerMirroredStrategy, though a custom "
            "loop works. Both work under tf_optim.distribute.MultiWorkerMirroredStrategy.",
            stacklevel=2,
        )


def warn_of_zero_lora_factors(model: keras.Model) -> None:
    """Warns if both LoRA factors of a layer are zero.

    Each one's gradient is a product with the other.
    """
    for layer in all_layers(model):
        if not getattr(layer, "lora_enabled", False) or not layer.trainable:
            continue
        for names in _LORA_FACTORS:
            factors = [getattr(layer, name) for name in names if hasattr(layer, name)]
            if factors and not any(tf.reduce_any(factor.value != 0) for factor in factors):
                warnings.warn(
                    f"Both LoRA factors of {layer.path} are zero, so they get no gradient. "
                    "Keras's files merge the factors into the weights, and load them as zeros. To "
                    "resume a run, save it in a `tf.train.Checkpoint`. To go on from the merged "
                    f"weights, give `{names[0]}` of each layer random values and call "
                    "`optimizer.reset_state()`.",
                    stacklevel=2,
                )
                return


class Progress:
    """Follows the step counts of a model's optimizers through one `fit`, from its first batch."""

    def __init__(
        self, optimizers: Sequence[Optimizer], epoch: int, params: Mapping[str, Any]
    ) -> None:
        self._first_calls = {
            optimizer._opt_state: optimizer._opt_state.calls for optimizer in optimizers
        }
        self._epochs = params.get("epochs", 1) - epoch
        self._has_checked_schedules = bool(params.get("steps"))
        if self._has_checked_schedules:
            for state, first in self._first_calls.items():
                _warn_of_short_schedules(state, first, first + self._epochs * params["steps"])

    def end_epoch(self) -> None:
        if not self._has_checked_schedules:  # the length of an epoch was unknown until now
            for state, first in self._first_calls.items():
                _warn_of_short_schedules(state, first, first + self._epochs * (state.calls - first))
        self._has_checked_schedules = True

    def end_fit(self, model: keras.Model) -> None:
        compiled = [optimizer._opt_state for optimizer in compiled_optimizers(model)]
        for state, first in self._first_calls.items():
            batches = state.calls - first
            size = state.accumulation_steps
            if state not in compiled:  # Keras has finalized those, which warns
                skipping.warn_if_stuck(state, finalizing=True)
            elif (
                first
                and not batches
                and state.applied
                and not int(state.scalars["skipped_in_a_row"])
            ):
                # Keras's loss scale wrapper skips steps without telling the optimizer.
                warnings.warn(
                    f"No step was taken in this `fit`: all were skipped {skipping.CAUSE}",
                    stacklevel=2,
                )
            if batches > 0 and state.steps == first // size:
                state.warn_once(
                    "This `fit` has not changed the weights: `gradient_accumulation_steps` is "
                    f"{size}, and it had only {batches} batches. Their gradients wait for the next "
                    "`fit`."
                )


def _warn_of_short_schedules(state: OptimizerState, first: int, end: int) -> None:
    """Warns of a schedule that seems to be written in update steps: it ends after 1/k of the
    batches.
    """
    size = state.accumulation_steps
    updates = math.ceil(end / size) + 1
    if size == 1 or not first < updates < end - 1:
        return
    schedules: list[Any] = [
        rate for rate in (state.rate, *state.group_rates) if rates.is_schedule(rate)
    ]
    for schedule in schedules:
        highest = max(
            float(schedule(tf.constant(updates * i // _SAMPLES, tf.int64))) for i in range(_SAMPLES)
        )
        later = {
            float(schedule(tf.constant(step, tf.int64)))
            for step in (updates, (updates + end) // 2, end - 1)
        }
        if len(later) == 1 and highest > 0 and min(later) <= _DECAYED * highest:
            state.warn_once(
                f"The learning rate schedule has reached its last value, {min(later):g}, by batch "
                f"{updates} of {end}. As in Keras, a schedule counts batches, not updates. With "
                f"`gradient_accumulation_steps={size}`, multiply its lengths by {size}."
            )
