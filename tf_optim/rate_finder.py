"""`find_learning_rate`: Smith's range test, on a copy of the optimizer."""

from __future__ import annotations

import contextlib
import math
import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from .arguments import POSITIVE, Number
from .loss_scale import LossScaleOptimizer
from .multi_optimizer import USE_GROUPS, is_multi_optimizer
from .optimizer import Optimizer
from .structure.layers import all_layers
from .structure.variables import storage

SMOOTHING = 0.8
DIVERGED = 3.0  # the test ends when the loss has risen above its lowest by this many times its start
MARGIN = 10.0  # the suggestion is this far below the rate with the lowest loss, which is on the brink


@dataclass(frozen=True)
class RangeTest:
    """The result of `find_learning_rate`.

    Args:
        rates: The learning rates that were tried.
        losses: The loss of the batch at each of them.
        smoothed: A moving average of `losses`.
        suggestion: The rate to start from: a tenth of the one with the lowest smoothed loss.
    """

    rates: list[float]
    losses: list[float]
    smoothed: list[float]
    suggestion: float

    def __float__(self) -> float:
        return self.suggestion

    def __repr__(self) -> str:
        return f"RangeTest(suggestion={self.suggestion:.3g}, {len(self.rates)} rates tried)"

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Returns a matplotlib figure of the loss over the learning rate.

        Args:
            path: A file to save the figure to, or `None`.
        """
        try:
            from matplotlib.figure import Figure  # noqa: PLC0415
        except ImportError as error:
            raise ImportError("The plot needs matplotlib, which is in tf-optim's `plot` extra.") from error
        figure = Figure(figsize=(6, 4), layout="constrained")
        axes = figure.subplots()
        axes.semilogx(self.rates, self.losses, color="0.75", label="loss")
        axes.semilogx(self.rates, self.smoothed, label="smoothed")
        axes.axvline(self.suggestion, color="C1", linestyle="--", label=f"suggestion: {self.suggestion:.2g}")
        low, start = min(self.smoothed), self.smoothed[0]
        room = (start - low) or 1.0
        axes.set(xlabel="learning rate", ylabel="loss", ylim=(low - 0.2 * room, start + room))
        axes.legend()
        if path is not None:
            figure.savefig(path)
        return figure


class _Sweep(keras.callbacks.Callback):
    def __init__(self, rates: list[float], verbose: int) -> None:
        super().__init__()
        self.rates = rates
        self.bar = keras.utils.Progbar(len(rates), verbose=verbose, stateful_metrics=["rate", "loss"])
        self.losses: list[float] = []
        self.smoothed: list[float] = []
        self._mean = 0.0

    def on_train_batch_begin(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        self.model.reset_metrics()  # so that the logs hold this batch's loss, not the epoch's mean
        self.model.optimizer.learning_rate = self.rates[len(self.losses)]

    def on_train_batch_end(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        loss, done = float((logs or {})["loss"]), True
        if math.isfinite(loss):
            self.losses.append(loss)
            self._mean = SMOOTHING * self._mean + (1 - SMOOTHING) * loss
            self.smoothed.append(self._mean / (1 - SMOOTHING ** len(self.losses)))
            diverged = self.smoothed[-1] - min(self.smoothed) > DIVERGED * abs(self.smoothed[0])
            done = diverged or len(self.losses) == len(self.rates)
        count = len(self.losses)
        self.bar.update(count, [("rate", self.rates[max(count - 1, 0)]), ("loss", loss)], finalize=done)
        self.model.stop_training = done


def _fresh_copy(optimizer: Any, swept: bool) -> Any:
    """The same algorithm and groups, without state. If `swept`, every rate but 0 follows the optimizer's own."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        inner, scale = _fresh_copy(optimizer.inner_optimizer, swept), getattr(optimizer, "dynamic_scale", None)
        wrapper = LossScaleOptimizer if isinstance(inner, Optimizer) else type(optimizer)
        return wrapper(inner, optimizer.initial_scale if scale is None else float(scale.numpy()))
    if isinstance(optimizer, Optimizer):
        return optimizer.fresh_copy(1.0 if swept else None)
    return type(optimizer).from_config({**optimizer.get_config(), **({"learning_rate": 1.0} if swept else {})})


def _leaves(value: Any) -> list[Any]:
    """`keras.tree` sorts a dict's keys, and so fails on a model's own dicts, which have layers for keys."""
    if isinstance(value, Mapping | list | tuple):
        return [leaf for part in (value.values() if isinstance(value, Mapping) else value) for leaf in _leaves(part)]
    return [value]


def _replaced(value: Any, copies: Mapping[int, Any]) -> Any:
    """`value`, with the `copies` in place of the objects whose ids they are under."""
    if not any(id(leaf) in copies for leaf in _leaves(value)):
        return value
    if isinstance(value, Mapping):
        return {key: _replaced(part, copies) for key, part in value.items()}
    return [_replaced(part, copies) for part in value] if isinstance(value, list | tuple) else copies[id(value)]


@contextlib.contextmanager
def _restored_afterwards(model: keras.Model) -> Iterator[None]:
    """Inside, the model trains with copies of its optimizers (a GAN has several). Afterwards all is as it was."""
    holders = [vars(layer) for layer in all_layers(model)]
    held = [leaf for attributes in holders for leaf in _leaves(attributes)]
    variables = [*model.variables, *model.metrics_variables, *(x for x in held if isinstance(x, tf.Variable))]
    parts = model.distribute_strategy.experimental_local_results  # each replica has BatchNormalization's statistics
    variables = [part for variable in variables for part in parts(storage(variable))]
    values = [variable.numpy() for variable in variables]
    with model.distribute_strategy.scope():
        optimizers = {id(x): x for x in held if isinstance(x, keras.optimizers.Optimizer)}
        copies = {key: _fresh_copy(x, swept=x is model.optimizer) for key, x in optimizers.items()}
    own = vars(model)
    changes = [(own, "train_function", None), (own, "steps_per_execution", 1)]
    changes += [(own, "history", None), (own, "stop_training", False)]
    for attributes in holders:
        changes += [(attributes, k, new) for k, old in attributes.items() if (new := _replaced(old, copies)) is not old]
    before = [{name: attributes[name]} if name in attributes else {} for attributes, name, _ in changes]
    try:
        for attributes, name, new in changes:
            attributes[name] = new
        yield
    finally:
        model.reset_metrics()
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
        for (attributes, name, _), old in zip(changes, before, strict=True):
            attributes.pop(name, None)
            attributes.update(old)


def find_learning_rate(
    model: keras.Model,
    data: Any,
    y: Any = None,
    *,
    min_lr: float = 1e-6,
    max_lr: float = 10.0,
    steps: int = 100,
    batch_size: int | None = None,
    verbose: int = 1,
) -> RangeTest:
    """Trains for up to `steps` batches at geometrically rising rates, then puts everything back.

    The model's weights, random state, metrics and history, and its optimizers, are afterwards as they were.
    Only the rate of `model.optimizer` is swept.

    Args:
        model: A compiled model.
        data: What `fit` takes as `x`, or a pair of arrays `(x, y)`. It is repeated if it is too short.
        y: The targets, if `data` is arrays.
        min_lr: The first learning rate. Defaults to `1e-6`.
        max_lr: The last learning rate, unless the loss diverges before. Defaults to `10.0`.
        steps: The number of rates to try, with one batch each. Defaults to `100`.
        batch_size: The batch size, if `data` is arrays. `None` is 32, as in `fit`.
        verbose: `0` hides the progress bar. Defaults to `1`.

    Returns:
        An object with the rate to start from as `suggestion`, the curve as `rates`, `losses` and `smoothed`, and a
        method `plot(path=None)`.

    Example:
        ```python
        model.compile(optimizer=tf_optim.AdamW(), loss="mse")
        model.optimizer.learning_rate = tf_optim.find_learning_rate(model, x, y, steps=30).suggestion
        ```
    """
    if getattr(model, "optimizer", None) is None:
        raise ValueError("`find_learning_rate` needs a compiled model.")
    if is_multi_optimizer(getattr(model.optimizer, "inner_optimizer", model.optimizer)):
        raise ValueError(f"`find_learning_rate` needs an optimizer with one learning rate. {USE_GROUPS}")
    low = POSITIVE.check("min_lr", min_lr)
    high, steps = Number(low, ends="()").check("max_lr", max_lr), Number(2, integer=True).check("steps", steps)
    if y is None and isinstance(data, tuple) and len(data) == 2:
        data, y = data
    if not model.built:  # there must be weights to put back
        model.evaluate(data, y, batch_size=batch_size, steps=1, verbose=0)
    sweep = _Sweep(np.geomspace(low, high, steps).tolist(), verbose)
    with _restored_afterwards(model), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The last steps .* were skipped")
        shuffle = hasattr(keras.tree.flatten(data)[0], "shape")
        model.fit(data, y, batch_size=batch_size, epochs=steps, shuffle=shuffle, callbacks=[sweep], verbose=0)
    if not sweep.losses:
        raise ValueError("The loss of the very first batch is not finite, so no rate can be tested.")
    # A batch's loss is measured before its step, so it speaks of the rate before.
    best = max(int(np.argmin(sweep.smoothed)) - 1, 0)
    if best < steps // 4:
        warnings.warn(
            f"The loss was lowest at a rate of {sweep.rates[best]:.2g}, early in the range test, so the suggestion may "
            "be far too low. The test needs a model that has not been trained yet; or else lower `min_lr`.",
            stacklevel=2,
        )
    rates = sweep.rates[: len(sweep.losses)]
    return RangeTest(rates, sweep.losses, sweep.smoothed, max(rates[best] / MARGIN, low))
