"""Corrects a model's `train_step` and `test_step` for several replicas and for gradient
accumulation.

`weigher` weighs the loss. Beyond that, Keras lets each replica keep its own moving statistics, draw
the same random numbers as the others, and decide alone whether to skip a step.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_optim._keras import lookups
from tf_optim._keras.inlining import call_inlined
from tf_optim._keras.listener import Listener, current_listener
from tf_optim._keras.optimizers import all_optimizers, quasi_newton_of
from tf_optim._keras.patching import Method, defining_class, patched
from tf_optim._keras.weigher import Weigher
from tf_optim._structure.layers import all_layers
from tf_optim._utils.scopes import spans_workers
from tf_optim.optimizer import Optimizer
from tf_optim.rule import Tensor

# The step between replicas' seeds is far from the small differences between the seeds that users
# give.
_SEED_STRIDE = 0x3C6EF372

# Patches are seen by all threads, and each replica runs in a thread of its own.
current_weigher = contextvars.ContextVar[Weigher | None]("weigher", default=None)
_repeating = weakref.WeakSet[keras.Model]()

# Starts to weigh a step. It takes the model, the step's name, its batch and the accumulation sizes.
Weigh = Callable[[contextlib.ExitStack, Any, str, Any, Collection[int]], Weigher]


class CorrectsAnyOptimizer:
    """A base for the strategies under which models with Keras's own optimizers are
    corrected too.
    """


def needs_corrections(model: keras.Model) -> bool:
    has_ours = all_optimizers(model) or quasi_newton_of(model)
    return isinstance(model.distribute_strategy, CorrectsAnyOptimizer) or bool(has_ours)


@contextlib.contextmanager
def repeating_the_batch(model: keras.Model) -> Iterator[None]:
    """A context in which all replicas of a worker get the same batch, as in `train_on_batch`."""
    _repeating.add(model)
    try:
        yield
    finally:
        _repeating.discard(model)


def corrected(model: keras.Model, name: str, weigh: Weigh | None = None) -> Callable[[Any], Any]:
    """Returns the function that each replica runs in place of the model's `train_step` or
    `test_step`.

    `weigh` is given for a model of Keras 2.
    """
    step = getattr(model, name)
    strategy = model.distribute_strategy
    # By replica, since Keras's loss scale wrapper goes on in other threads.
    weighers: dict[int, Weigher] = {}

    def take_step(method: Method, grads: Any, variables: Any, weight: Any) -> None:
        weigher = weighers[_replica_number()]
        weigher.recorder.stop()
        method(grads, variables, weight, weigher.backward.terms_for(grads))

    def run(batch: Any) -> Any:
        if name != "train_step":
            return weigh_and_run(batch, [])
        optimizers = all_optimizers(model)
        with lookups.in_train_step(model, optimizers):
            return weigh_and_run(batch, optimizers)

    def weigh_and_run(batch: Any, optimizers: Sequence[Optimizer]) -> Any:
        sizes = {optimizer._opt_state.accumulation_steps for optimizer in optimizers}
        if strategy.num_replicas_in_sync == 1 and sizes <= {1}:
            return step(batch)
        with contextlib.ExitStack() as stack:
            weighers[_replica_number()] = (weigh or weigh_keras_3)(stack, model, name, batch, sizes)
            stack.callback(weighers.pop, _replica_number())
            for optimizer in optimizers:
                stack.enter_context(patched(optimizer, "_take_step", take_step))
            return call_inlined(step, batch)

    return run


def _replica_number() -> int:
    context = tf.distribute.get_replica_context()
    return int(tf.get_static_value(context.replica_id_in_sync_group)) if context else 0


def _check_workers(model: keras.Model) -> None:
    if model.steps_per_execution > 1 and not tf.executing_eagerly():
        raise ValueError(
            f"`steps_per_execution={model.steps_per_execution}` does not work on several workers, "
            "because TensorFlow's collective operations fail in Keras's loop over steps. Compile "
            "with 1."
        )
    for metric in model.metrics:
        if not all(
            model.distribute_strategy.extended.variable_created_in_scope(x.value)
            for x in metric.variables
        ):
            raise ValueError(
                "A metric was created outside `strategy.scope()`, so each worker would log its own "
                "figures, and callbacks would stop them at different times. Call `compile` inside "
                "the scope, and create its metrics there too."
            )


def start_weighing(stack: contextlib.ExitStack, weigher: Weigher) -> Callable[..., None]:
    """Makes `weigher` this replica's, and lets it follow the tapes, until `stack` closes.

    It returns a function that wraps a method as long, with a method of a weigher or a listener.
    """

    def patch(owner: Any, name: str, current: contextvars.ContextVar[Any], wrapper: Method) -> None:
        def call(method: Method, *args: Any, **kwargs: Any) -> Any:
            if current.get() is None:
                return method(*args, **kwargs)
            return wrapper(current.get(), method, *args, **kwargs)

        stack.enter_context(patched(owner, name, call))

    stack.callback(current_weigher.reset, current_weigher.set(weigher))
    patch(tf.GradientTape, "gradient", current_weigher, Weigher.gradient)
    patch(tf.nn, "compute_average_loss", current_weigher, Weigher.compute_average_loss)
    patch(tf.nn, "scale_regularization_loss", current_weigher, Weigher.scale_regularization_loss)
    weigher.recorder.start()
    stack.callback(weigher.recorder.stop)
    return patch


def weigh_keras_3(
    stack: contextlib.ExitStack, model: keras.Model, name: str, batch: Any, sizes: Collection[int]
) -> Weigher:
    """Routes every way of computing a loss through a new weigher, until `stack` closes."""
    strategy = model.distribute_strategy
    has_replicas = strategy.num_replicas_in_sync > 1
    if has_replicas and spans_workers(strategy):
        _check_workers(model)
    copies = 1
    if has_replicas and model in _repeating:
        copies = len(strategy.extended.worker_devices)
    weigher = Weigher(model, name, batch, copies, sizes)

    patch = start_weighing(stack, weigher)
    trainer = defining_class(keras.Model, "compute_loss")
    patch(trainer, "compute_loss", current_listener, Listener.keras_compute_loss)
    patch(keras.metrics.Mean, "update_state", current_listener, Listener.update_mean)
    patch(defining_class(keras.Model, name), name, current_weigher, Weigher.keras_step)
    patch(model, "compute_loss", current_weigher, Weigher.compute_loss)
    patch(keras.Loss, "__call__", current_weigher, Weigher.call_loss)

    if weigher.replicas > 1:
        stack.enter_context(patched(keras.random.SeedGenerator, "next", _replica_s_seed))
    if weigher.replicas > 1 and name == "train_step":
        _keep_replicas_together(stack, model, weigher)
    return weigher


def _replica_s_seed(method: Method, *args: Any, **kwargs: Any) -> Any:
    """Gives each replica other random numbers, from a state that stays the same on all."""
    seed = method(*args, **kwargs)
    if current_weigher.get() is None:
        return seed
    return tf.bitwise.bitwise_xor(
        seed, tf.constant([_replica_number() * _SEED_STRIDE % 2**31, 0], seed.dtype)
    )


def _keep_replicas_together(
    stack: contextlib.ExitStack, model: keras.Model, weigher: Weigher
) -> None:
    """Makes the replicas agree on skipped steps and on batch normalization's statistics, until
    `stack` closes.
    """
    norms = [
        layer for layer in all_layers(model) if isinstance(layer, keras.layers.BatchNormalization)
    ]
    norms = [layer for layer in norms if layer.trainable and not layer.synchronized]

    def apply(
        method: Method, grads: Sequence[Any], trainable_variables: Any = None, **options: Any
    ) -> Any:
        current = current_weigher.get()
        scales = {id(layer.gamma) for layer in norms}
        grads = list(grads)
        for i, variable in enumerate(trainable_variables or ()):
            if current and id(variable) in scales and grads[i] is not None:
                # Without examples this gradient is NaN, as their variance is.
                finite = tf.where(current.batch.examples == 0, tf.zeros_like(grads[i]), grads[i])
                current.backward.accept(finite, instead_of=grads[i])
                grads[i] = finite
        return method(grads, trainable_variables, **options)

    if norms and model.optimizer is not None:
        stack.enter_context(patched(model.optimizer, "apply", apply))
    if isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer):
        stack.enter_context(patched(model.optimizer, "check_finite", _on_all_replicas))
    if norms:
        statistics = [variable for layer in norms for variable in layer.non_trainable_weights]
        stack.enter_context(_averaged(statistics, weigher.example_share))


def _on_all_replicas(check: Callable[[Any], Tensor], grads: Any) -> Tensor:
    """Returns whether the gradients are finite on all replicas.

    Workers that disagreed about a skip would wait for ever.
    """
    return tf.equal(
        tf.distribute.get_replica_context().all_reduce("SUM", tf.cast(~check(grads), tf.float32)),
        0.0,
    )


@contextlib.contextmanager
def _averaged(variables: Sequence[keras.Variable], share: Tensor) -> Iterator[None]:
    """Replaces what each replica adds to `variables` inside by the replicas' mean, each weighted by
    its `share`.
    """

    def read() -> Tensor:
        return tf.concat([tf.cast(tf.reshape(x.value, [-1]), dtype) for x in variables], 0)

    dtype = functools.reduce(keras.backend.result_type, {x.dtype for x in variables}, "float32")
    before = read()
    yield
    change = tf.math.multiply_no_nan(read() - before, tf.cast(share, dtype))
    after = before + tf.distribute.get_replica_context().all_reduce("SUM", change)
    for variable, values in zip(
        variables, tf.split(after, [x.value.shape.num_elements() for x in variables]), strict=True
    ):
        variable.assign(tf.reshape(tf.cast(values, variable.dtype), variable.shape))
