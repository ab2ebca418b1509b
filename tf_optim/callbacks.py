"""Keras callbacks: validation on averaged weights, and a view of what the optimizer does."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

import keras

from tf_optim._keras.callback import Callback, Logs
from tf_optim._keras.fitting import current_fit
from tf_optim._keras.multi_optimizer import USE_GROUPS, is_multi_optimizer
from tf_optim._keras.optimizers import engine_of
from tf_optim._keras.serving import Serving
from tf_optim._keras_versions import is_a
from tf_optim._structure.layers import all_layers
from tf_optim.loss_scale import LossScaleOptimizer, unwrapped
from tf_optim.optimizer import Optimizer
from tf_optim.quasi_newton import QuasiNewton

__all__ = ["AveragedWeights", "OptimizerMonitor", "refresh_batch_norm"]


def _unwrapped(optimizer: Any, needs: str) -> Optimizer:
    optimizer = unwrapped(engine_of(optimizer))
    if isinstance(optimizer, Optimizer):
        return optimizer
    if isinstance(optimizer, QuasiNewton):
        raise TypeError(
            f"{type(optimizer).__name__} has no averages or updates for this callback. Its "
            "`result` tells how far it has come."
        )
    hint = USE_GROUPS if is_multi_optimizer(optimizer) else ""
    raise TypeError(f"{needs}; got {type(optimizer).__name__}. {hint}".strip())


class _OptimizerCallback(Callback):
    """Works on the optimizer that it is given, or else on the model's."""

    def __init__(self, optimizer: Any = None) -> None:
        super().__init__()
        if optimizer is not None:
            _unwrapped(optimizer, "`optimizer` must be a tf_optim optimizer")
        self._given_optimizer = engine_of(optimizer)

    @property
    def _outer_optimizer(self) -> Any:
        """The optimizer with its loss scale wrapper, which `compile` may have added."""
        compiled = engine_of(getattr(self.model, "optimizer", None))
        is_compiled = self._given_optimizer is None or self._given_optimizer is unwrapped(compiled)
        return compiled if is_compiled else self._given_optimizer

    @property
    def _unwrapped_optimizer(self) -> Optimizer:
        needs = (
            f"{type(self).__name__} needs a model compiled with a tf_optim optimizer, or one as "
            "`optimizer=`"
        )
        return _unwrapped(self._outer_optimizer, needs)


def _input_batches(data: Any, batch_size: int) -> Iterator[Any]:
    parts = keras.tree.flatten(data) if isinstance(data, list | tuple | dict) else [data]
    if all(hasattr(part, "shape") for part in parts):
        for start in range(0, len(parts[0]), batch_size):
            yield keras.tree.map_structure(
                lambda x, start=start: x[start : start + batch_size], data
            )
        return
    batches = (
        (data[i] for i in range(len(data))) if isinstance(data, keras.utils.PyDataset) else data
    )
    for batch in batches:
        yield batch[0] if isinstance(batch, tuple) else batch


def refresh_batch_norm(model: keras.Model, data: Any, batch_size: int = 32) -> None:
    """Recomputes BatchNormalization's statistics for the weights that the model holds, such as an
    average.

    Args:
        model: The model. Only its trainable BatchNormalization layers change.
        data: The model's input as arrays, or a finite dataset of batches, with or without targets.
        batch_size: The batch size, if `data` is arrays. Defaults to `32`.
    """
    layers = [layer for layer in all_layers(model) if is_a(layer, "layers.BatchNormalization")]
    layers = [layer for layer in layers if layer.trainable]
    if not layers:
        return
    momenta = [layer.momentum for layer in layers]
    seen = 0
    weights = set(map(id, model.weights))
    seeds = [(v, v.numpy()) for v in model.variables if id(v) not in weights]
    try:
        for batch in _input_batches(data, batch_size):
            size = len(keras.tree.flatten(batch)[0])
            for layer in layers:
                layer.momentum = seen / (seen + size)  # the mean over all examples so far
            model(batch, training=True)
            seen += size
    finally:
        for layer, momentum in zip(layers, momenta, strict=True):
            layer.momentum = momentum
        for variable, value in seeds:  # Dropout draws the same numbers afterwards as it would have
            variable.assign(value)
    if not seen:
        raise ValueError("`data` holds no batch.")


class AveragedWeights(_OptimizerCallback):
    """Validation, prediction and end-of-epoch checkpoints use the optimizer's averaged weights.

    Use it with `use_ema`, whose average `fit` otherwise puts into the model only when it ends, as
    in Keras. With `swa_start` and ScheduleFreeAdamW, `fit` does all this by itself. Training goes
    on from the training weights, bit for bit, also in a later `fit` or from a checkpoint.

    Args:
        batch_norm_data: Inputs from which `refresh_batch_norm` recomputes the statistics when `fit`
            ends. `None` leaves them as they are.
        optimizer: The optimizer that keeps the average, for a model that holds several, such as a
            GAN. `None` is the one that was given to `compile`.

    Example:
        ```python
        model.compile(optimizer=tf_optim.AdamW(use_ema=True), loss="mse")
        model.fit(x, y, validation_data=(x, y), callbacks=[tf_optim.callbacks.AveragedWeights()])
        ```
    """

    def __init__(self, batch_norm_data: Iterable[Any] | None = None, optimizer: Any = None) -> None:
        super().__init__(optimizer)
        self.batch_norm_data = batch_norm_data
        self._swapped = False
        self._serving: Serving | None = None  # during training

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_serving"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        AveragedWeights.__init__(self)  # for the attributes that the pickle lacks
        self.__dict__.update(state)

    def on_train_begin(self, logs: Logs = None) -> None:
        if not self._unwrapped_optimizer.has_averaged_weights:
            raise ValueError(
                "AveragedWeights needs an optimizer with an average: give it `use_ema=True` or "
                "`swa_start`."
            )
        fit = current_fit(self.model)
        self._serving = fit.serving if fit else Serving(self.model)
        self._serving.asked_for_average.append(self._unwrapped_optimizer)

    # `fit` makes the next three calls too. A loop that drives the callbacks itself does not.

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if self._serving:
            self._serving.resume()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if self._serving:
            self._serving.serve()

    def on_train_end(self, logs: Logs = None) -> None:
        if self._serving:
            self._serving.serve(final=True)
        self._serving = None
        if self.batch_norm_data is not None:
            refresh_batch_norm(self.model, self.batch_norm_data)

    def on_test_begin(self, logs: Logs = None) -> None:
        if self._serving and not self._serving.is_finished:
            self._serving.serve()
            return
        # All are frozen in a model for serving.
        variables = self.model.trainable_variables or self.model.weights
        # An interrupted call may have left them in.
        self._swapped = (
            self._unwrapped_optimizer.swap_in_averaged_weights(variables) or self._swapped
        )

    def on_test_end(self, logs: Logs = None) -> None:
        if self._swapped:
            self._unwrapped_optimizer.swap_out_averaged_weights()
            self._swapped = False

    on_predict_begin = on_test_begin
    on_predict_end = on_test_end


class _UnseenSkips:
    """Counts the steps that Keras's LossScaleOptimizer skips.

    They never reach ours, but each halves the scale.
    """

    def __init__(self, wrapper: Any) -> None:
        self.wrapper = wrapper
        self.total = 0
        self.begin()

    def begin(self) -> None:
        wrapper = self.wrapper
        self.scale = float(
            wrapper.dynamic_scale.numpy() if wrapper.built else wrapper.initial_scale
        )
        self.good_steps = int(wrapper.step_counter.numpy()) if wrapper.built else 0

    def count(self, steps: int) -> None:
        """Adds the skips of one execution of at most `steps` steps."""
        scale = self.scale
        good_steps = self.good_steps
        self.begin()
        if not self.scale:  # halved to nothing
            self.total += 0 if self.good_steps else steps
        elif self.scale < scale:
            self.total += round(math.log2(scale / self.scale))
        elif self.scale == scale and self.good_steps < good_steps:  # doubled and halved
            self.total += 1


class OptimizerMonitor(_OptimizerCallback):
    """Adds what the optimizer did to each epoch's logs.

    List it before `CSVLogger` and `TensorBoard`.

    For each group, with "default" for the variables in none:

    - `<group>/learning_rate`: at the last step; with layer decay, the group's highest.
    - `<group>/gradient_norm`: the mean norm of its gradient, unscaled and before clipping.
    - `<group>/update_ratio`: the mean of ‖step‖ / ‖weights‖; for a lazy table, over the rows in the
      batch. With `catch_up` it includes the steps that are made up for, also by the rows that are
      updated in turn.

    And `clipped_share`, the share of steps that `clipnorm`, `global_clipnorm` or `clipvalue`
    changed, and `skipped_steps`, the number so far. Without this callback a step computes none of
    them.

    Args:
        optimizer: The optimizer to watch, for a model that holds several, such as a GAN. `None` is
            the one that was given to `compile`.
        prefix: A string to put before each name in the logs, such as `"generator/"`. If another
            monitor has already used the names, the optimizer's name is put before them too.

    Example:
        ```python
        model.compile(optimizer=tf_optim.AdamW(global_clipnorm=1.0), loss="mse")
        history = model.fit(x, y, callbacks=[tf_optim.callbacks.OptimizerMonitor()])
        print(history.history["default/gradient_norm"])
        ```
    """

    def __init__(self, optimizer: Any = None, prefix: str = "") -> None:
        super().__init__(optimizer)
        self._log_prefix = prefix
        self._unseen: _UnseenSkips | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        OptimizerMonitor.__init__(self)  # for the attributes that the pickle lacks
        self.__dict__.update(state)

    def on_train_begin(self, logs: Logs = None) -> None:
        self._unwrapped_optimizer.set_monitoring(True)
        self.model.make_train_function(force=True)
        if fit := current_fit(self.model):
            fit.cleanup.callback(self.on_train_end)  # Keras does not call it after an interrupt
        outer = self._outer_optimizer
        self._unseen = None
        inner: Any = getattr(self.model.optimizer, "inner_optimizer", None)
        if is_multi_optimizer(inner) and outer in inner.optimizers:
            outer = self.model.optimizer
        if not isinstance(outer, Optimizer | LossScaleOptimizer):
            self._unseen = _UnseenSkips(outer)

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        if self._unseen:
            self._unseen.begin()  # a backup may have been loaded

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if self._unseen:
            self._unseen.count(self.model.steps_per_execution)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        measured = self._unwrapped_optimizer.monitor_logs()
        if logs is not None and measured:
            measured["skipped_steps"] += self._unseen.total if self._unseen else 0
            prefix = self._log_prefix
            while f"{prefix}clipped_share" in logs:
                prefix = f"{self._unwrapped_optimizer.name}/{prefix}"
            logs.update({prefix + name: value for name, value in measured.items()})

    def on_train_end(self, logs: Logs = None) -> None:
        self._unwrapped_optimizer.set_monitoring(False)
        self.model.make_train_function(force=True)
