"""Copies, resets and reads optimizers: tf_optim's, Keras's, and the loss scale wrappers of both."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras

from tf_optim.loss_scale import LossScaleOptimizer, unwrapped
from tf_optim.optimizer import Optimizer


def default_rate(optimizer: Any) -> float | None:
    """Returns the default rate of the optimizer's class, or of its nearest base that has one."""
    for cls in type(optimizer).__mro__:
        parameter = inspect.signature(cls.__init__).parameters.get("learning_rate")  # type: ignore[misc]
        if parameter is not None and isinstance(parameter.default, int | float):
            return float(parameter.default)
    return None


def fresh_copy(optimizer: Any, settable_rate: bool) -> Any:
    """Returns an optimizer with the same algorithm and groups, but no state.

    With `settable_rate`, a number replaces any schedule, and every group's rate but 0 follows it.
    """
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        inner = fresh_copy(optimizer.inner_optimizer, settable_rate)
        scale = optimizer.initial_scale
        if getattr(optimizer, "dynamic_scale", None) is not None:
            scale = float(optimizer.dynamic_scale.numpy())
        wrapper = LossScaleOptimizer if isinstance(inner, Optimizer) else type(optimizer)
        return wrapper(inner, scale, optimizer.dynamic_growth_steps)
    if isinstance(optimizer, Optimizer):
        return optimizer.fresh_copy(1.0 if settable_rate else None)
    config = optimizer.get_config()
    if settable_rate:
        config["learning_rate"] = 1.0
    copy = type(optimizer).from_config(config)
    for name, value in vars(optimizer).items():
        if name.startswith("_exclude_from_weight_decay"):  # Keras's configs leave these out
            vars(copy)[name] = value
    return copy


def resetter(optimizer: Any) -> Callable[[], None]:
    """Returns a function that takes a built optimizer back to its first step, in place.

    A new optimizer for each trial would have the training step traced and compiled again.
    """
    if isinstance(optimizer, Optimizer | LossScaleOptimizer):
        return optimizer.reset_state
    if not optimizer.built:
        return lambda: None
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        reset_inner = resetter(optimizer.inner_optimizer)

        def reset_wrapper() -> None:
            optimizer.step_counter.assign(0)
            optimizer.dynamic_scale.assign(optimizer.initial_scale)
            reset_inner()

        return reset_wrapper

    # Keras's optimizers cannot reset themselves, and not all of their state starts at zero.
    twin = fresh_copy(optimizer, settable_rate=False)
    twin.build(optimizer._trainable_variables)
    values = [variable.numpy() for variable in twin.variables]

    def reset() -> None:
        for variable, value in zip(optimizer.variables, values, strict=True):
            variable.assign(value)

    return reset


@contextlib.contextmanager
def final_weights(model: keras.Model) -> Iterator[None]:
    """Gives the model, for a while, the weights that `fit` would leave if it ended now."""
    optimizer = unwrapped(model.optimizer)
    variables = model.trainable_weights
    is_ours = isinstance(optimizer, Optimizer)
    if is_ours and optimizer.has_averaged_weights and not optimizer.keep_training_weights:
        with optimizer.averaged_weights():
            yield
    elif optimizer.use_ema and not is_ours:  # Keras's average overwrites the training weights
        values = [variable.numpy() for variable in variables]
        optimizer.finalize_variable_values(variables)
        yield
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
    else:
        optimizer.finalize_variable_values(variables)  # under `catch_up`, rows are behind
        yield
