"""Puts the hooks of `_keras` around the methods of Keras 2, once, on import."""

from __future__ import annotations

import weakref
from typing import Any

import tensorflow as tf
import tf_keras

from tf_optim._keras import evaluations, hooks, lookups
from tf_optim._keras.optimizers import Adapter, all_optimizers, engine_of, quasi_newton_of
from tf_optim._keras.patching import Method, wrap
from tf_optim.keras2 import saved_model, weighing
from tf_optim.keras2.loss_scale import LossScaleOptimizer
from tf_optim.keras2.optimizer import Optimizer
from tf_optim.quasi_newton import QuasiNewton
from tf_optim.saving.validation import WARM_START

# The graphs of each model's training steps.
_graphs = weakref.WeakKeyDictionary[Any, weakref.WeakSet[tf.Graph]]()


def _compile(method: Method, model: Any, *args: Any, **kwargs: Any) -> None:
    """Wraps `compile`: introduces the model, and keeps the state that a SavedModel had."""
    previous = model.optimizer
    # Keras 2 keeps the graphs of the steps that it drops here, which would still fix the settings.
    for optimizer in all_optimizers(model):
        optimizer._opt_state.forget_traces(_graphs.get(model, ()))
    given = engine_of(args[0] if args else kwargs.get("optimizer"))
    if isinstance(given, QuasiNewton):
        evaluations.check_precision(model, given)
    method(model, *args, **kwargs)
    hooks.introduce(model, trains=bool(args) or "optimizer" in kwargs)
    is_loading = kwargs.get("from_serialized") and previous is not None
    if is_loading and isinstance(model.optimizer, Adapter):
        saved_model.restore(model.optimizer, previous)


def _make_train_function(method: Method, model: Any, *args: Any, **kwargs: Any) -> Any:
    is_made = model.train_function is not None and not (args or kwargs)
    if not is_made and (all_optimizers(model) or quasi_newton_of(model)):
        graphs = _graphs.setdefault(model, weakref.WeakSet())
        corrected = hooks.step_of(model, "train_step", weighing.weigh)

        def step(batch: Any) -> Any:
            if not tf.executing_eagerly():
                graphs.add(tf.compat.v1.get_default_graph())
            return corrected(batch)

        model = hooks.with_step(model, "train_step", step)
    return method(model, *args, **kwargs)


def _initial_counters(method: Method, model: Any, *args: Any, **kwargs: Any) -> tuple[int, int]:
    """Wraps the method that tells `fit` the epoch and the batch at which a backup goes on.

    An evaluation of L-BFGS or BFGS that was under way starts again, and so must its epoch.
    """
    epoch, batch = method(model, *args, **kwargs)
    if quasi_newton_of(model):
        batch = 0
    return epoch, batch


def _load_weights(method: Method, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Adds the advice for a table of another size to the error from a checkpoint too."""
    try:
        return hooks.load_weights(method, model, *args, **kwargs)
    except ValueError as error:
        text = str(error)
        is_table = "incompatible tensor" in text and "embeddings" in text
        if is_table and (model.optimizer is None or all_optimizers(model)):
            raise ValueError(f"{text}\n{WARM_START}") from None
        raise


def _new_wrapper(method: Method, cls: type, inner_optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps the call with which Keras 2 chooses a loss scale wrapper's class.

    Its own would count a skipped step without telling the optimizer, and update in a branch.
    """
    if cls is tf_keras.mixed_precision.LossScaleOptimizer and isinstance(
        inner_optimizer, Optimizer
    ):
        cls = LossScaleOptimizer
    return method(cls, inner_optimizer, *args, **kwargs)


wrap(tf_keras.Model, "compile", _compile)
wrap(tf_keras.Model, "fit", hooks.fit)
wrap(tf_keras.Model, "make_train_function", _make_train_function)
wrap(tf_keras.Model, "_maybe_load_initial_counters_from_ckpt", _initial_counters)
wrap(tf_keras.Model, "train_on_batch", hooks.train_on_batch)
wrap(tf_keras.Model, "save", hooks.save)
wrap(tf_keras.Model, "load_weights", _load_weights)
wrap(tf_keras.layers.Embedding, "call", lookups.call)
wrap(type(tf_keras.mixed_precision.LossScaleOptimizer), "__call__", _new_wrapper)
