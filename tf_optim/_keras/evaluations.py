"""Lets `fit` drive a quasi-Newton optimizer: its batches add up to the whole loss."""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_optim._keras import steps
from tf_optim._keras.autodiff import current_graph, trace_again
from tf_optim._keras.backward import WeighedTerm
from tf_optim._keras.callback import Callback, Logs
from tf_optim._keras.inlining import call_inlined
from tf_optim._keras.patching import Method, overrides, patched
from tf_optim._keras.weigher import Weigher
from tf_optim._keras_versions import is_a
from tf_optim._structure.layers import all_layers
from tf_optim._structure.variables import trainable_weights_of
from tf_optim._utils.scopes import detached
from tf_optim.quasi_newton import QuasiNewton
from tf_optim.quasi_newton.batches import Batches, Part
from tf_optim.quasi_newton.randomness import may_be_random
from tf_optim.quasi_newton.result import ERRORS, FIRST_STOP
from tf_optim.quasi_newton.solver import Solver
from tf_optim.quasi_newton.statistics import Statistics
from tf_optim.quasi_newton.vector import Vector
from tf_optim.rule import Tensor

_traced_with: weakref.WeakKeyDictionary[keras.Model, Solver | None] = weakref.WeakKeyDictionary()


def check_precision(model: keras.Model, optimizer: QuasiNewton) -> None:
    for layer in all_layers(model):
        if getattr(layer, "compute_dtype", None) in ("float16", "bfloat16"):
            raise ValueError(
                f"{layer.name} computes in {layer.compute_dtype}, whose rounding errors would hide "
                f"the small changes that {type(optimizer).__name__} measures. Use float32 or "
                "float64."
            )


def check_callbacks(callbacks: Any, optimizer: QuasiNewton) -> None:
    """Refuses a callback that would set the learning rate, which it may do only hours later."""
    for callback in keras.tree.flatten(getattr(callbacks, "callbacks", callbacks)):
        for name in ("ReduceLROnPlateau", "LearningRateScheduler"):
            if is_a(callback, f"callbacks.{name}"):
                raise ValueError(
                    f"Remove {name} from the callbacks. {optimizer._refusal('learning_rate')}"
                )


def forget_outdated_step(model: keras.Model, optimizer: QuasiNewton) -> None:
    """Has Keras trace its step again if the optimizer has since been built for other variables."""
    if _traced_with.get(model, optimizer._solver) is not optimizer._solver:
        model.train_function = None


def evaluating(
    model: keras.Model, optimizer: QuasiNewton, weigh: steps.Weigh
) -> Callable[[Any], Any]:
    """Returns the function that each replica runs in place of the model's `train_step`."""
    step = model.train_step

    def take_gradients(_: Method, grads: list[Any], variables: Any) -> None:
        weigher = steps.current_weigher.get()
        assert weigher
        weigher.recorder.stop()
        if variables is not None:
            _build_in_a_step(optimizer, variables)
        parts = _parts(weigher, optimizer._solver.vector, grads)
        is_random = bool(_normalizations(model)) or (
            not tf.executing_eagerly() and may_be_random(current_graph())
        )
        optimizer._batches.add(parts, weigher.batch.examples, weigher.batch.checksum(), is_random)

    def run(batch: Any) -> Any:
        if trainable_weights_of(model) and not overrides(model, "train_step") and model.built:
            optimizer.build(trainable_weights_of(model))
        with contextlib.ExitStack() as stack:
            if optimizer._batches:
                stack.enter_context(_in_a_batch(model, optimizer._batches))
            weigher = weigh(stack, model, "train_step", batch, {1})
            weigher.remainders.in_any_loss = True
            stack.enter_context(patched(optimizer, "_take_gradients", take_gradients))
            logs = call_inlined(step, batch)
        if optimizer._batches:
            optimizer._batches.end()
        _traced_with[model] = optimizer._solver
        return _without_nan(logs, optimizer)

    unconverted: Callable[[Any], Any] = tf.autograph.experimental.do_not_convert(run)
    return unconverted


def _build_in_a_step(optimizer: QuasiNewton, variables: Sequence[Any]) -> None:
    """Builds for the variables that a step turns out to train, too late for this trace's start."""
    before = optimizer._solver
    optimizer.build(variables)
    if optimizer._solver is before:
        return
    if tf.executing_eagerly():
        optimizer._batches.begin()
    else:
        trace_again()


def _normalizations(model: keras.Model) -> list[Any]:
    layers = [layer for layer in all_layers(model) if is_a(layer, "layers.BatchNormalization")]
    return [layer for layer in layers if layer.trainable and layer.built]


def _in_a_batch(model: keras.Model, batches: Batches) -> contextlib.AbstractContextManager[None]:
    """Puts the trial point into the model, and returns the context for the forward pass."""
    layers = _normalizations(model)
    if layers != (batches.statistics.layers if batches.statistics else []):
        batches.statistics = Statistics(layers) if layers else None
    momentums = [layer.momentum for layer in layers]
    batches.begin()  # no replica goes on until all have read the momentums
    if batches.statistics:
        return batches.statistics.of_a_batch(momentums)
    return contextlib.nullcontext()


def _without_nan(logs: Any, optimizer: QuasiNewton) -> Any:
    """Logs the best loss for a trial whose loss is not finite, which is no reason to stop."""
    if not isinstance(logs, dict) or "loss" not in logs or not optimizer._solver:
        return logs
    loss = tf.convert_to_tensor(logs["loss"])
    best = tf.cast(optimizer._solver.progress().best_loss, loss.dtype)
    return {**logs, "loss": tf.where(tf.math.is_finite(loss), loss, best)}


def _parts(weigher: Weigher, vector: Vector, grads: Sequence[Any]) -> list[Part]:
    """Divides a batch's loss and gradient into parts that each have one count."""
    differentiated = weigher.backward.loss_for(grads)
    if differentiated is None:
        raise ValueError("`train_step` must take the gradients from a `tf.GradientTape`.")
    loss = differentiated.share_of_loss()
    # Without examples, the gradient of a factor of a mean is NaN, as that mean is.
    has_examples = tf.cast(weigher.batch.examples > 0, vector.dtype)
    gradient = tf.math.multiply_no_nan(vector.joined(grads), has_examples)

    families: dict[Hashable, list[WeighedTerm]] = {}
    for weighed in differentiated.terms:
        families.setdefault(weighed.term.family, []).append(weighed)
    means = [family for family, terms in families.items() if terms[0].term.count is not None]
    # The first mean stays with what does not depend on the batch, such as a regularizer. Each
    # other family takes a backward pass of its own.
    count = _count(weigher, vector, families.pop(means[0])[0]) if means else weigher.all_examples
    others = [_part(weigher, vector, terms) for terms in families.values()]
    for other in others:
        loss -= other.loss
        gradient -= other.gradient
    return [Part(loss, gradient, count), *others]


def _part(weigher: Weigher, vector: Vector, terms: Sequence[WeighedTerm]) -> Part:
    values = [weighed.term.value for weighed in terms]
    factors = [tf.cast(weighed.factor, weighed.term.value.dtype) for weighed in terms]
    gradients = weigher.recorder.gradients(values, vector.values, factors)
    losses: list[Tensor] = [
        tf.cast(tf.math.multiply_no_nan(value, factor), tf.float64)
        for value, factor in zip(values, factors, strict=True)
    ]
    return Part(tf.add_n(losses), vector.joined(gradients), _count(weigher, vector, terms[0]))


def _count(weigher: Weigher, vector: Vector, weighed: WeighedTerm) -> Tensor | None:
    """Returns what a batch's term counts by, or None for a sum."""
    count = weighed.term.count
    if count is None:
        return None
    # A denominator that depends on the weights, as in a Dice loss, would give the whole loss
    # another gradient than the batches' have.
    if not weigher.recorder.is_eager and weigher.recorder.has_gradient([count], vector.values):
        return weigher.all_examples
    return weighed.count


def finish(optimizer: QuasiNewton) -> bool:
    """Ends an evaluation, and returns whether the optimizer has stopped. Raises if it failed."""
    if not optimizer._solver:
        return False
    detached(optimizer._batches.finish)
    phase = optimizer._solver.progress().phase
    if phase in ERRORS:
        result = optimizer.result
        assert result
        optimizer.restart()
        raise ValueError(f"{type(optimizer).__name__} cannot go on. {result.message}")
    return bool(phase >= FIRST_STOP)


class Evaluations(Callback):
    """Ends an evaluation with each epoch, and `fit` when the optimizer has stopped."""

    def __init__(self, model: keras.Model, optimizer: QuasiNewton) -> None:
        super().__init__()
        self._trained = model
        self._optimizer = optimizer
        self._has_stopped = False
        self._best_logs: dict[str, Any] = {}

    def _forget_batches(self) -> None:
        if self._optimizer._batches:
            detached(self._optimizer._batches.clear)

    def _finish(self) -> None:
        if self._trained.stop_training:  # a callback has cut the epoch short
            self._forget_batches()
        self._has_stopped = finish(self._optimizer)

    def on_train_begin(self, logs: Logs = None) -> None:
        self._forget_batches()
        solver = self._optimizer._solver
        if solver and solver.progress().phase in ERRORS:  # `minimize` has reported it
            self._optimizer.restart()

    def on_test_begin(self, logs: Logs = None) -> None:
        self._finish()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._finish()
        result = self._optimizer.result
        if logs is not None and result:
            # The logs are to describe the weights that the model holds, and not a rejected trial.
            if self._best_logs.get("loss") != result.loss:
                self._best_logs = {
                    name: x for name, x in logs.items() if not name.startswith("val_")
                }
                self._best_logs["loss"] = result.loss
            logs.update(self._best_logs)
        if self._has_stopped:
            self._trained.stop_training = True

    def on_train_end(self, logs: Logs = None) -> None:
        self._forget_batches()
        result = self._optimizer.result
        if not self._has_stopped or not result:
            return
        if not result.converged:
            warnings.warn(result.message, stacklevel=2)
        elif (self.params or {}).get("verbose"):
            print(result.message)
