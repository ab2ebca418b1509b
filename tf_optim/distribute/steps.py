"""Corrections to a Keras model's `train_step` and `test_step` on several replicas.

Keras weights all replicas alike, whatever their number of examples, and a short last batch leaves some with none.
It also lets each replica keep its own moving statistics, and decide alone whether to skip a step.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from ..rule import Tensor
from ..structure.layers import all_layers

_SUMS = ("sum", "none", None)  # the reductions of a loss that do not divide by the size of the batch


@contextlib.contextmanager
def corrected(model: keras.Model, step: Callable[[Any], Any], training: bool) -> Iterator[Callable[[Any], Any]]:
    """Gives the function that each replica should run in place of `step`. The model is changed only inside."""
    replica = tf.distribute.get_replica_context
    sizes, shares = dict[Any, Tensor](), dict[Any, Tensor]()
    norms = _unsynchronized_norms(model) if training else []
    statistics = [variable for layer in norms for variable in layer.non_trainable_weights]

    def run(batch: Any) -> Any:
        first = next(x for x in keras.tree.flatten(batch) if x is not None)
        size = sizes[replica()] = tf.cast(keras.ops.shape(first)[0], tf.float32)
        if training:
            shares[replica()] = tf.math.divide_no_nan(size, replica().all_reduce("SUM", size))
        with _averaged(statistics, shares[replica()]) if statistics else contextlib.nullcontext():
            return step(batch)

    def compute_loss(method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        loss = method(*arguments, **keywords)
        if not tf.is_tensor(loss):
            return loss
        if training and _has_mean_losses(model):
            loss = _with_gradient_times(shares[replica()] * replica().num_replicas_in_sync, loss)
        # The mean of no examples is NaN, which would stay in the logs for the rest of the epoch.
        return tf.where((sizes[replica()] == 0) & tf.math.is_nan(loss), tf.zeros_like(loss), loss)

    def apply(method: Callable[..., Any], grads: Sequence[Any], trainable_variables: Any = None) -> Any:
        scales, grads = {id(layer.gamma) for layer in norms}, list(grads)
        for i, variable in enumerate(trainable_variables or ()):
            if id(variable) in scales and grads[i] is not None:  # NaN, as the variance of no examples is
                grads[i] = tf.where(sizes[replica()] == 0, tf.zeros_like(grads[i]), grads[i])
        return method(grads, trainable_variables)

    with contextlib.ExitStack() as stack:
        stack.enter_context(_wrapped(model, "compute_loss", compute_loss))
        if norms and model.optimizer is not None:
            stack.enter_context(_wrapped(model.optimizer, "apply", apply))
        if isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer):
            stack.enter_context(_wrapped(model.optimizer, "check_finite", _on_all_replicas))
        yield run


@contextlib.contextmanager
def _wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Inside, the method `name` of `owner` is `wrapper`, which is given the real method first."""
    method, attributes = getattr(owner, name), vars(owner)
    own = {name: method} if name in attributes else {}
    attributes[name] = functools.partial(wrapper, method)
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(own)


def _has_mean_losses(model: keras.Model) -> bool:
    if model.loss is None:  # a `compute_loss` of the user's may well divide by the global batch already
        return type(model).compute_loss is keras.Model.compute_loss
    return all(getattr(each, "reduction", "mean") not in _SUMS for each in keras.tree.flatten(model.loss))


def _with_gradient_times(factor: Tensor, loss: Tensor) -> Tensor:
    """The value, which is logged, stays as it is."""
    return tf.custom_gradient(lambda x: (tf.identity(x), lambda g: g * tf.cast(factor, g.dtype)))(loss)


def _on_all_replicas(check: Callable[[Any], Tensor], grads: Any) -> Tensor:
    """Workers that disagreed about a skip would wait for each other for ever."""
    return tf.equal(tf.distribute.get_replica_context().all_reduce("SUM", tf.cast(~check(grads), tf.float32)), 0.0)


def _unsynchronized_norms(model: keras.Model) -> list[Any]:
    norms = [layer for layer in all_layers(model) if isinstance(layer, keras.layers.BatchNormalization)]
    return [layer for layer in norms if layer.trainable and not layer.synchronized]


@contextlib.contextmanager
def _averaged(variables: Sequence[keras.Variable], share: Tensor) -> Iterator[None]:
    """What a replica adds to `variables` inside is replaced by the replicas' mean, each weighted by its `share`."""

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
