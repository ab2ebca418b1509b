"""Lets an `Embedding` see up-to-date rows while an optimizer with `catch_up` trains its table.

Only a lookup that is part of a training step does. Any other trace may be exported, and must not
hold the optimizer's state. That includes a `tf.function` inside the model, whose traces are reused.
"""

from __future__ import annotations

import contextlib
import contextvars
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_optim._keras.autodiff import current_graph, trace_again
from tf_optim._keras.optimizers import compiled_optimizers, is_alone
from tf_optim._keras.patching import Method, overrides
from tf_optim._keras_versions import is_a, is_from_keras_2, keras_of
from tf_optim._runtime.lookups import can_look_up, missed_changes
from tf_optim._state.optimizer_state import OptimizerState
from tf_optim._state.parameter import Parameter
from tf_optim._structure.layers import all_layers
from tf_optim._structure.variables import is_trainable, is_variable, key, trainable_weights_of
from tf_optim._utils.scopes import detached
from tf_optim.optimizer import Optimizer, building
from tf_optim.rule import Tensor


class _Step(NamedTuple):
    """A model's `train_step` that is running."""

    model: keras.Model
    optimizers: Sequence[Optimizer]  # those with `catch_up`
    graph: tf.Graph | None


# For custom loops: the optimizers that were last given a model with this layer.
_trainers = weakref.WeakKeyDictionary[keras.Layer, list[weakref.ref[Optimizer]]]()
_step = contextvars.ContextVar[_Step | None]("step", default=None)
# For each open `GradientTape`, the graph that it records, or None for an eager one.
_tapes = contextvars.ContextVar[tuple[tf.Graph | None, ...]]("tapes", default=())


def introduce(model: Any, optimizers: Sequence[Optimizer]) -> None:
    """Notes that these optimizers, and no earlier ones, now train the model's tables."""
    references = [weakref.ref(x) for x in optimizers if x._opt_state.may_catch_up]
    if not references and not _trainers:
        return
    for layer in all_layers(model):
        if is_a(layer, "layers.Embedding"):
            _trainers[layer] = references


@contextlib.contextmanager
def in_train_step(model: keras.Model, optimizers: Sequence[Optimizer]) -> Iterator[None]:
    catching_up = [x for x in optimizers if x._opt_state.may_catch_up]
    token = _step.set(_Step(model, catching_up, current_graph()))
    try:
        yield
    finally:
        _step.reset(token)


def enter_tape(method: Method, tape: tf.GradientTape) -> Any:
    """Wraps `GradientTape.__enter__`. TensorFlow has no public way to tell that a tape records."""
    result = method(tape)
    _tapes.set((*_tapes.get(), current_graph()))
    return result


def exit_tape(method: Method, tape: tf.GradientTape, *error: Any) -> Any:
    _tapes.set(_tapes.get()[:-1])
    return method(tape, *error)


def call(method: Method, layer: keras.layers.Embedding, inputs: Any) -> Any:
    """Wraps `Embedding.call`: adds the missed steps to its rows, and keeps its gradient."""
    outputs = method(layer, inputs)
    found = _table_of(layer)
    if found is None or isinstance(outputs, tf.SparseTensor):
        return outputs

    if isinstance(inputs, tf.RaggedTensor):
        return outputs.with_flat_values(
            _up_to_date(*found, inputs.flat_values, outputs.flat_values)
        )
    if isinstance(inputs, tf.SparseTensor):  # Keras gives row 0 for a missing id
        inputs = tf.raw_ops.SparseToDense(
            sparse_indices=inputs.indices,
            output_shape=inputs.dense_shape,
            sparse_values=inputs.values,
            default_value=tf.zeros((), inputs.dtype),
            validate_indices=False,
        )
        if is_from_keras_2(layer):  # which takes a negative id for a missing one
            inputs = tf.maximum(inputs, 0)
    return _up_to_date(*found, inputs, outputs)


def _up_to_date(state: OptimizerState, table: Parameter, ids: Tensor, outputs: Tensor) -> Tensor:
    ids = tf.convert_to_tensor(ids)
    if ids.dtype not in (tf.int32, tf.int64):
        ids = tf.cast(ids, tf.int32)
    ids %= table.info.shape[0]  # as in Keras 3, a negative id counts from the end

    rows = outputs
    if outputs.dtype != table.value.dtype:  # mixed precision must round the sum, not its terms
        # Read it as its layer does: after the other way, TensorFlow would copy the table.
        is_keras_3 = isinstance(table.variable, keras.Variable)
        rows = tf.gather(tf.convert_to_tensor(table.value) if is_keras_3 else table.value, ids)
    changes = missed_changes(state, table, ids, rows)
    changes.set_shape(rows.shape)
    return tf.cast(tf.add_n([rows, changes]), outputs.dtype)


def _table_of(layer: keras.layers.Embedding) -> tuple[OptimizerState, Parameter] | None:
    """Returns the layer's table and its optimizer's state, if this lookup is to catch up."""
    step = _step.get()
    if step:
        optimizers = step.optimizers
    else:
        optimizers = [x for reference in _trainers.get(layer, ()) if (x := reference())]
    if not optimizers or not _is_for_training(layer, step):
        return None

    # With LoRA, the layer reads a sum that it has computed.
    variable = None if getattr(layer, "lora_enabled", False) else layer.embeddings
    if not is_variable(variable):
        return None
    value: Any = variable
    if isinstance(variable, keras.Variable):
        # Its `value` may be a cast. One that a layer has just declared has none yet.
        value = variable._value
    if value is None:
        return None

    for optimizer in optimizers:
        state = optimizer._opt_state
        if key(value) not in state.parameters and is_trainable(variable):
            _get_state_in_time(optimizer, step.model if step else state.groups.model)
        if key(value) in state.parameters:
            table = state.parameters[key(value)]
            return (state, table) if table.config.catch_up and can_look_up(table) else None
    return None


def _is_for_training(layer: keras.Layer, step: _Step | None) -> bool:
    """Returns whether a lookup belongs to a training step alone.

    Outside `fit`, that takes a tape and `training=True`: a model may be exported with either.
    """
    graphs: list[Any] = [current_graph()]
    while getattr(graphs[-1], "is_control_flow_graph", False):  # of a branch or a loop
        graphs.append(graphs[-1].outer_graph)
    is_on_the_first_tape = any(graph in graphs for graph in _tapes.get()[:1])
    if step:
        return step.graph in graphs or is_on_the_first_tape
    if not is_on_the_first_tape:
        return False

    if is_from_keras_2(layer):
        return keras_of(layer).backend.in_train_phase(lambda: True, lambda: False) is True
    context = layer._get_call_context()
    if not hasattr(context, "training"):  # `call` was called directly, so there was no context
        layer._maybe_reset_call_context()
    return context.get_value("training") is True


def _get_state_in_time(optimizer: Optimizer, model: Any) -> None:
    """Lets the first step's lookups see the state, which `apply` would create only after them."""
    if model is None:
        return
    state = optimizer._opt_state
    if _trains_all_of(optimizer, model):
        detached(building.build, state, trainable_weights_of(model))
    elif tf.executing_eagerly():  # only loaded state can have rows that lag
        detached(building.claim_deferred, state, trainable_weights_of(model))
    else:
        trace_again()


def _trains_all_of(optimizer: Optimizer, model: Any) -> bool:
    """Returns whether the model has all its variables, and the optimizer is going to train them."""
    groups = optimizer._opt_state.groups
    if compiled_optimizers(model) and not is_alone(model.optimizer):
        return False
    if groups.has_model_from_factory:
        is_given_all = groups.model is model
    else:
        is_given_all = optimizer in compiled_optimizers(model) and not overrides(
            model, "train_step"
        )

    # Under a strategy, Keras 3 builds a model before its first step.
    if tf.distribute.has_strategy() and not is_from_keras_2(model):
        return bool(is_given_all)
    layers = [layer for layer in all_layers(model) if is_a(layer, "layers.Layer")]
    return is_given_all and all(layer.built for layer in layers)
