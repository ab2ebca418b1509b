"""Dynamic loss scaling inside the optimizer's own step."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import keras
import tensorflow as tf

from tf_optim._runtime.loss_scaling import DynamicLossScale, scaled_by
from tf_optim._runtime.replicas import Replicas
from tf_optim._runtime.sparse import map_values
from tf_optim._state.variables import Scalars, common_name, default_device
from tf_optim._structure.variables import is_overwritten
from tf_optim._utils.scopes import current_strategy
from tf_optim.arguments import COUNT, POSITIVE
from tf_optim.arguments.common import DEFAULTS, POSITIONAL
from tf_optim.arguments.messages import unknown
from tf_optim.optimizer import Optimizer
from tf_optim.optimizer.attributes import check_new_attribute
from tf_optim.optimizer.base import KERAS_S_NAMES
from tf_optim.saving import wrappers
from tf_optim.saving.checkpoint import CheckpointState

# The scale stays a normal float32, so that neither it nor its reciprocal can get stuck at 0 or
# infinity.
LOWEST_SCALE = 2.0**-24
HIGHEST_SCALE = 2.0**100
# These can be set until it is built.
_SETTINGS = {
    "initial_scale": POSITIVE,
    "dynamic_growth_steps": COUNT,
}
_FORWARDED = (
    *("summary", "plan", "get_state", "skipped_steps", "set_monitoring", "monitor_logs"),
    *("averaged_weights", "has_averaged_weights", "use_training_weights"),
    *("swap_in_averaged_weights", "swap_out_averaged_weights"),
)

# Older versions of Keras put these into the wrapper's config. Any other value belongs to the inner
# optimizer.
_BASE_DEFAULTS = {name: DEFAULTS[name] for name in POSITIONAL if name in DEFAULTS}


def unwrapped(optimizer: Any) -> Any:
    """Returns the optimizer inside a loss scale wrapper, ours or Keras's, or else the optimizer
    itself.
    """
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return optimizer.inner_optimizer
    return optimizer


def _check_keras_s_keywords(given: Mapping[str, Any]) -> None:
    for name, value in given.items():
        if name == "dynamic":
            if not value:
                raise ValueError(
                    "For `dynamic=False`, use the inner optimizer alone, with `loss_scale_factor`."
                )
        elif name not in _BASE_DEFAULTS:
            known = ("inner_optimizer", "initial_scale", "dynamic_growth_steps", "name")
            raise ValueError(unknown("argument of LossScaleOptimizer:", name, known))
        elif value != _BASE_DEFAULTS[name]:
            raise ValueError(
                f"LossScaleOptimizer does not support `{name}`. Set it on the `inner_optimizer`."
            )


def _in_a_checkpoint(scalars: Scalars) -> Mapping[str, CheckpointState]:
    """Returns the scalars as a checkpoint's children.

    They lack Keras's names, because its wrapper's have other types.
    """

    def state(name: str) -> CheckpointState:
        return wrappers.checkpoint_scalar(
            name,
            lambda: tf.convert_to_tensor(scalars[name]),
            lambda scale: scalars.assign(wrappers.checked_scale(scale)),
        )

    return MappingProxyType({f"loss_scale_{name}": state(name) for name in wrappers.SCALE})


@keras.saving.register_keras_serializable("tf_optim")
class LossScaleOptimizer(keras.optimizers.LossScaleOptimizer):
    """Scales the loss for float16 gradients.

    `compile` adds it under `mixed_float16`, in place of Keras's wrapper.

    Create one yourself for a custom loop, or to choose its settings.

    A step with a NaN or infinite gradient on any replica is skipped and halves the scale on all of
    them; `dynamic_growth_steps` good steps in a row double it. Sparse gradients stay sparse, and
    the scale and the inner optimizer's state resume exactly. Settings, `summary`, `plan`,
    `skipped_steps` and the averages are the inner optimizer's.

    Args:
        inner_optimizer: The tf_optim optimizer that updates the weights. If it has a fixed
            `loss_scale_factor`, that is set to `None`, as in Keras.
        initial_scale: Float > 0. The loss scale to start with. Defaults to `2**15`.
        dynamic_growth_steps: Integer >= 1. The number of finite steps in a row after which the
            scale doubles. Defaults to `2000`.
        name: String or `None`. The optimizer's name.
        **kwargs: Keras's base arguments, such as `clipnorm`, are accepted at their default values,
            so that Keras's configs load. Set them on the inner optimizer.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If an argument is unknown or out of range.

    Example:
        ```python
        optimizer = tf_optim.LossScaleOptimizer(tf_optim.AdamW(1e-3))
        model.compile(optimizer=optimizer, loss="mse")
        model.fit(x, y)
        ```
    """

    def __init__(
        self,
        inner_optimizer: Optimizer,
        initial_scale: float = 2.0**15,
        dynamic_growth_steps: int = 2000,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        _check_keras_s_keywords(kwargs)
        if not isinstance(inner_optimizer, Optimizer):
            raise TypeError(
                "`inner_optimizer` must be a tf_optim optimizer; got "
                f"{type(inner_optimizer).__name__}. tf_optim.from_keras converts one of Keras's."
            )
        initial_scale = POSITIVE.check("initial_scale", initial_scale)
        dynamic_growth_steps = COUNT.check("dynamic_growth_steps", dynamic_growth_steps)
        if not isinstance(name, str | None):
            raise TypeError(f"`name` must be a string; got {name!r}.")
        inner_optimizer.loss_scale_factor = None  # the dynamic scale replaces it
        with common_name():
            super().__init__(inner_optimizer, initial_scale, dynamic_growth_steps, name=name)
        for setting in (*inner_optimizer._opt_state.settings, *KERAS_S_NAMES):
            self.__dict__.pop(setting, None)
        scalars = Scalars(self.name, {"step_counter": 0, "dynamic_scale": initial_scale})
        self.__dict__.update(_scalars=scalars, _checkpoint_state=_in_a_checkpoint(scalars))

    def _is_inner_setting(self, name: str) -> bool:
        if "_scalars" not in self.__dict__:
            return False
        return name in KERAS_S_NAMES or name in self.inner_optimizer._opt_state.settings

    def __getattr__(self, name: str) -> Any:
        if name in wrappers.SCALE and "_scalars" in self.__dict__:
            return self._scalars[name]
        if name in (*_FORWARDED, "lr", "_weights") or self._is_inner_setting(name):
            return getattr(self.inner_optimizer, name)
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_scalars" not in self.__dict__:
            super().__setattr__(name, value)
        elif name == "loss_scale_factor" or (name in _SETTINGS and self.built):
            raise ValueError(
                f"`{name}` cannot be set on this LossScaleOptimizer; create a new one."
            )
        elif name in _SETTINGS:
            super().__setattr__(name, _SETTINGS[name].check(name, value))
            if name == "initial_scale":
                self._scalars.initial["dynamic_scale"] = self.initial_scale
                self._scalars.assign(self._scalars.initial)
        elif name in wrappers.SCALE:
            self._scalars.assign(wrappers.checked_scale({name: value}))
        elif self._is_inner_setting(name):
            setattr(self.inner_optimizer, name, value)
        else:
            check_new_attribute(self.inner_optimizer, name)
            super().__setattr__(name, value)

    @property
    def iterations(self) -> Any:
        """The inner optimizer's count of update steps. Skipped steps do not count."""
        return self.inner_optimizer.iterations

    @property
    def variables(self) -> list[keras.Variable]:
        """The count of good steps and the scale, then the inner optimizer's variables."""
        return [*self._scalars.variables.values(), *self.inner_optimizer.variables]

    @tf.autograph.experimental.do_not_convert
    def build(self, var_list: Iterable[Any]) -> None:
        """Creates the inner optimizer's state.

        Args:
            var_list: The variables to train.
        """
        self.inner_optimizer.build(var_list)
        scalars = self.inner_optimizer._opt_state.scalars
        self._scalars.move(scalars.strategy, scalars.device)
        self.built = True

    @tf.autograph.experimental.do_not_convert
    def scale_loss(self, loss: Any) -> Any:
        """Returns the loss times the current scale. A custom loop takes its gradients from this.

        Args:
            loss: The loss.
        """
        # A trace keeps the scale where it is, so this is the last chance to bring it to the step.
        if not self.built:
            self._scalars.move(current_strategy(), default_device())
        loss = tf.convert_to_tensor(loss)
        loss = tf.cast(loss, tf.float32) if loss.dtype == tf.float16 else loss
        return loss * tf.cast(tf.convert_to_tensor(self.dynamic_scale), loss.dtype)

    def _adjust(self, replicas: Replicas, finite: tf.Tensor) -> None:
        counter, scale = (replicas.read(self._scalars[name].value) for name in wrappers.SCALE)
        grow = finite & (counter + 1 >= self.dynamic_growth_steps)
        changed = tf.where(
            finite, tf.minimum(scale * 2, HIGHEST_SCALE), tf.maximum(scale / 2, LOWEST_SCALE)
        )
        replicas.assign(self.dynamic_scale.value, tf.where(grow | ~finite, changed, scale))
        replicas.assign(
            self.step_counter.value, tf.where(grow | ~finite, tf.zeros_like(counter), counter + 1)
        )

    @tf.autograph.experimental.do_not_convert
    def apply(
        self,
        grads: Sequence[Any],
        trainable_variables: Sequence[Any] | None = None,
        *,
        weight: Any = None,
    ) -> None:
        """Takes one step, unless a gradient is not finite, and adjusts the scale.

        Args:
            grads: The gradients of the scaled loss.
            trainable_variables: The variables to update. Without them, those that the optimizer was
                built with.
            weight: As for `Optimizer.apply`.
        """
        inner = self.inner_optimizer
        if trainable_variables is None:
            variables = inner._opt_state.default_variables()
        else:
            variables = list(trainable_variables)
        if not self.built:
            self.build(variables)
        if type(inner).apply is Optimizer.apply:
            scale = DynamicLossScale(
                lambda replicas: replicas.read(self.dynamic_scale.value), self._adjust
            )
            scaling = scaled_by(inner._opt_state, scale)
        else:
            grads, overflowed = self._unscaled(grads, variables)
            scaling = self._adjusting(overflowed)
        # A subclass's `apply` may not take it.
        options = {} if weight is None else {"weight": weight}
        with scaling:
            inner.apply(grads, None if trainable_variables is None else variables, **options)

    def _adjusting(self, overflowed: tf.Tensor | None = None) -> Any:
        """Returns a context in which a step takes unscaled gradients, and adjusts the scale."""
        scale = DynamicLossScale(lambda replicas: tf.ones([], tf.float64), self._adjust, overflowed)
        return scaled_by(self.inner_optimizer._opt_state, scale)

    def _unscaled(
        self, grads: Iterable[Any], variables: Sequence[Any]
    ) -> tuple[list[Any], tf.Tensor]:
        """Returns the gradients for a subclass's `apply`, with zeros if any has overflowed, and
        whether one has.
        """
        grads = list(grads)
        finite = [
            tf.reduce_all(tf.math.is_finite(getattr(g, "values", g)))
            for g in grads
            if g is not None
        ]
        overflowed = ~tf.reduce_all(finite)
        factor = tf.cast(~overflowed, tf.float64) / tf.convert_to_tensor(self.dynamic_scale)

        def unscale(values: tf.Tensor) -> tf.Tensor:
            return tf.math.multiply_no_nan(values, tf.cast(factor, values.dtype))

        for index, (gradient, variable) in enumerate(zip(grads, variables, strict=False)):
            if gradient is not None and not is_overwritten(variable):
                grads[index] = map_values(unscale, gradient)
        return grads, overflowed

    @tf.autograph.experimental.do_not_convert
    def apply_gradients(
        self, grads_and_vars: Iterable[tuple[Any, Any]], *, weight: Any = None
    ) -> Any:
        """Takes one step, as `apply` does, and returns `iterations`.

        Args:
            grads_and_vars: Pairs of a gradient of the scaled loss and its variable.
            weight: As for `Optimizer.apply`.
        """
        pairs = list(grads_and_vars)
        options = {} if weight is None else {"weight": weight}
        self.apply(
            [gradient for gradient, _ in pairs], [variable for _, variable in pairs], **options
        )
        return self.iterations

    # These only say what to use instead.
    update_step = Optimizer.update_step
    stateless_apply = Optimizer.stateless_apply

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        """Exempts variables from the inner optimizer's weight decay.

        Args:
            var_list: Variables or layers.
            var_names: Regular expressions for their names.
        """
        self.inner_optimizer.exclude_from_weight_decay(var_list, var_names)

    def add_variable(self, *args: Any, **kwargs: Any) -> keras.Variable:
        """Creates a variable for a subclass's own use.

        It is saved with the inner optimizer's state.

        Args:
            *args: As for `Optimizer.add_variable`.
            **kwargs: As for `Optimizer.add_variable`.
        """
        return self.inner_optimizer.add_variable(*args, **kwargs)

    def reset_state(self) -> None:
        """Forgets all steps, and goes back to `initial_scale`."""
        self._scalars.assign(self._scalars.initial)
        self.inner_optimizer.reset_state()

    def get_config(self) -> dict[str, Any]:
        """Returns the settings, with the inner optimizer's, as plain data."""
        return {
            "name": self.name,
            "inner_optimizer": keras.saving.serialize_keras_object(self.inner_optimizer),
            "initial_scale": self.initial_scale,
            "dynamic_growth_steps": self.dynamic_growth_steps,
        }

    @classmethod
    def from_config(
        cls, config: Mapping[str, Any], custom_objects: dict[str, Any] | None = None
    ) -> LossScaleOptimizer:
        """Creates an optimizer, without state, from a config.

        Args:
            config: A dict from `get_config`.
            custom_objects: Your own classes and functions that the config names, by name.
        """
        try:
            arguments = dict(config)
            inner = keras.saving.deserialize_keras_object(
                arguments.pop("inner_optimizer"), custom_objects
            )
            return cls(inner, **arguments)
        except (TypeError, AttributeError, ImportError, LookupError, RecursionError) as error:
            raise ValueError(
                f"The config of a LossScaleOptimizer cannot be read: {error!r}"
            ) from error

    def get_weights(self) -> list[Any]:
        """Returns the inner optimizer's arrays, then the count of good steps and the scale."""
        weights: list[Any] = self.inner_optimizer.get_weights()
        weights.extend(self._scalars[name].numpy() for name in wrappers.SCALE)
        return weights

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Replaces the inner optimizer's state and the scale.

        Args:
            weights: The list from `get_weights`, or the values of `variables`, with any wrapper or
                none.
        """
        inner_weights, scale = wrappers.split_list(self.inner_optimizer.variables, weights)
        self.inner_optimizer.set_weights(inner_weights)
        self._scalars.assign(scale)

    def save_own_variables(self, store: Any) -> None:
        """Writes the scale. Keras saves the inner optimizer by itself, as an attribute of this one.

        Args:
            store: A dict, or Keras's stand-in for one, that receives arrays by name.
        """
        wrappers.write_scale(store, self._scalars.values())

    def load_own_variables(self, store: Any) -> None:
        """Reads the scale. Keras loads the inner optimizer by itself.

        Args:
            store: The arrays that `save_own_variables` wrote, by name.
        """
        wrappers.load(self.inner_optimizer, store, self._scalars.values(), self._scalars.assign)

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = (self.inner_optimizer, self.initial_scale, self.dynamic_growth_steps, self.name)
        return type(self), arguments, self._scalars.values()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._scalars.assign(wrappers.checked_scale(state))

    def _lookup_dependency(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Returns the object that restores a checkpoint's child.

        The checkpoint may have another wrapper, or none.
        """
        if "_scalars" not in self.__dict__:  # Keras's constructor is tracking its own attributes
            return super()._lookup_dependency(name, *args, **kwargs)
        if name in self._trackable_children():
            return self._trackable_children()[name]
        return self.inner_optimizer._checkpoint_child(name, self._scalars.assign)

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        scalars = {
            f"loss_scale_{name}": variable for name, variable in self._scalars.variables.items()
        }
        return {
            "inner_optimizer": self.inner_optimizer,
            **(self._checkpoint_state if save_type == "checkpoint" else scalars),
        }
