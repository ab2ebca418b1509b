"""Keras 2's interface for loss scaling, around ours."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf
import tf_keras

from tf_optim import loss_scale
from tf_optim._runtime.sparse import map_values
from tf_optim.arguments import FLAG, POSITIVE
from tf_optim.keras2.optimizer import Optimizer


@tf_keras.saving.register_keras_serializable("tf_optim")
class LossScaleOptimizer(Optimizer, tf_keras.mixed_precision.LossScaleOptimizer):
    """Scales the loss for float16 gradients.

    `compile` adds it under `mixed_float16`, and Keras 2's class of this name returns it for an
    optimizer of ours. As in Keras 2, `apply_gradients` takes gradients that are unscaled again.

    Args:
        inner_optimizer: An optimizer from `tf_optim.keras2`.
        dynamic: Whether a step with a gradient that is not finite is skipped and halves the scale.
        initial_scale: The scale to start with. Defaults to `2**15` if it is dynamic.
        dynamic_growth_steps: The number of finite steps in a row after which the scale doubles.
            Defaults to `2000`.
    """

    def __init__(
        self,
        inner_optimizer: Optimizer,
        dynamic: bool = True,
        initial_scale: float | None = None,
        dynamic_growth_steps: int | None = None,
    ) -> None:
        is_wrapper = isinstance(inner_optimizer, LossScaleOptimizer)
        if is_wrapper or not isinstance(inner_optimizer, Optimizer):
            raise TypeError(
                "`inner_optimizer` must be an optimizer from tf_optim.keras2, without a wrapper; "
                f"got {inner_optimizer!r}."
            )
        engine = inner_optimizer._engine
        self._fixed_scale = None
        if FLAG.check("dynamic", dynamic):
            given = {"initial_scale": initial_scale, "dynamic_growth_steps": dynamic_growth_steps}
            settings: Any = {name: value for name, value in given.items() if value is not None}
            engine = loss_scale.LossScaleOptimizer(engine, **settings)
        elif dynamic_growth_steps is not None:
            raise ValueError("With `dynamic=False`, `dynamic_growth_steps` must be None.")
        else:
            self._fixed_scale = POSITIVE.check("initial_scale", initial_scale)
        # Keras 2 saves an attribute under the last of its names, which must be `inner_optimizer`.
        self.__dict__["_given_optimizer"] = inner_optimizer
        self._adopt(engine)

    @property
    def inner_optimizer(self) -> Optimizer:
        """The optimizer that updates the weights."""
        optimizer: Optimizer = self._given_optimizer
        return optimizer

    @property
    def dynamic(self) -> bool:
        """Whether the scale follows the gradients."""
        return self._fixed_scale is None

    @property
    def loss_scale(self) -> tf.Tensor:
        """The present scale."""
        scale = self._fixed_scale or self._engine.dynamic_scale
        return tf.cast(tf.convert_to_tensor(scale), tf.float32)

    @property
    def dynamic_counter(self) -> Any:
        """The finite steps since the scale last changed, or `None` for a fixed scale."""
        return self._engine.step_counter if self.dynamic else None

    @property
    def initial_scale(self) -> float:
        """The scale at the start."""
        return float(self._fixed_scale or self._engine.initial_scale)

    @property
    def dynamic_growth_steps(self) -> int | None:
        """The finite steps in a row that double the scale, or `None` for a fixed scale."""
        return self._engine.dynamic_growth_steps if self.dynamic else None

    def build(self, var_list: Iterable[Any]) -> None:
        """Creates the inner optimizer's state for these variables."""
        variables = list(var_list)
        self.inner_optimizer.build(variables)
        super().build(variables)

    def get_scaled_loss(self, loss: Any) -> Any:
        """Returns the loss times the scale, or a function that does if `loss` is a function."""
        if callable(loss):
            return lambda: self.get_scaled_loss(loss())
        if self.dynamic:
            return self._engine.scale_loss(loss)
        return loss * tf.cast(self.loss_scale, loss.dtype)

    def get_unscaled_gradients(self, grads: Sequence[Any]) -> list[Any]:
        """Returns the gradients divided by the scale. Sparse ones stay sparse."""
        factor = 1 / self.loss_scale

        def unscale(values: tf.Tensor) -> tf.Tensor:
            return values * tf.cast(factor, values.dtype)

        return [None if gradient is None else map_values(unscale, gradient) for gradient in grads]

    def compute_gradients(self, loss: Any, var_list: Any, tape: Any = None) -> list[Any]:
        """Returns pairs of a gradient and its variable, by way of the scaled loss."""
        with tape or contextlib.nullcontext():
            loss = self.get_scaled_loss(loss)
        pairs = self.inner_optimizer.compute_gradients(loss, var_list, tape)
        gradients = self.get_unscaled_gradients([gradient for gradient, _ in pairs])
        return list(zip(gradients, [variable for _, variable in pairs], strict=True))

    @tf.autograph.experimental.do_not_convert
    def apply_gradients(
        self, grads_and_vars: Iterable[tuple[Any, Any]], *args: Any, **kwargs: Any
    ) -> tf.Variable:
        """Takes one step with unscaled gradients, unless one is not finite, and adjusts the scale.

        The arguments are those of the inner optimizer's method.
        """
        pairs = list(grads_and_vars)
        self._note_trace()
        self._build_once(pairs)
        with self._engine._adjusting() if self.dynamic else contextlib.nullcontext():
            return self.inner_optimizer.apply_gradients(pairs, *args, **kwargs)

    def fresh_copy(self, learning_rate: float | None = None) -> Optimizer:
        """Returns a new wrapper with the same settings around a new inner optimizer."""
        return type(self)(self.inner_optimizer.fresh_copy(learning_rate), **self._settings())

    def _settings(self) -> dict[str, Any]:
        return {
            "dynamic": self.dynamic,
            "initial_scale": self.initial_scale,
            "dynamic_growth_steps": self.dynamic_growth_steps,
        }

    def get_config(self) -> dict[str, Any]:
        """Returns the settings, with the inner optimizer's, as plain data."""
        inner = {
            # With the bare name, Keras 2 would load an HDF5 file's as its own class.
            "class_name": tf_keras.saving.get_registered_name(type(self.inner_optimizer)),
            "config": self.inner_optimizer.get_config(),
        }
        return {"inner_optimizer": inner, **self._settings()}

    @classmethod
    def from_config(
        cls, config: Mapping[str, Any], custom_objects: dict[str, Any] | None = None
    ) -> LossScaleOptimizer:
        """Creates a wrapper and its inner optimizer, without state, from a config."""
        inner = config["inner_optimizer"]
        inner_class = tf_keras.saving.get_registered_object(inner["class_name"], custom_objects)
        if inner_class is None:
            raise ValueError(
                f"The optimizer {inner['class_name']} is unknown. Pass it in `custom_objects`."
            )
        inner = inner_class.from_config(inner["config"], custom_objects)
        return cls(**{**config, "inner_optimizer": inner})

    def __reduce__(self) -> tuple[Any, ...]:
        scale: dict[str, Any] = {}
        if self.dynamic:
            self.save_own_variables(scale)
        return type(self), (self.inner_optimizer, *self._settings().values()), scale or None

    def __setstate__(self, scale: dict[str, Any]) -> None:
        self.load_own_variables(scale)

    def _lookup_dependency(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return self._inner_attributes().get(name, super()._lookup_dependency(name))

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        return {**self._inner_attributes(), **super()._trackable_children(save_type, **kwargs)}

    def _inner_attributes(self) -> dict[str, Any]:
        """Returns what a subclass inside tracks. The engine has the rest of its state."""
        inner = vars(self).get("_given_optimizer")
        return {} if inner is None else inner._tracked_attributes()

    def save_own_variables(self, store: Any) -> None:
        """Writes a dynamic scale. Keras saves the inner optimizer by itself."""
        if self.dynamic:
            super().save_own_variables(store)
