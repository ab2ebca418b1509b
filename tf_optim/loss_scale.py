"""Dynamic loss scaling inside the optimizer's own step."""

from __future__ import annotations

import copy
import functools
import warnings
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from .arguments import COMMON, COUNT, POSITIONAL, POSITIVE, InvalidArgumentError, Number, unknown
from .attributes import check_new_attribute
from .optimizer import KERAS_S_NAMES, Optimizer
from .runtime.replicas import Replicas
from .runtime.skipping import DynamicLossScale
from .saving.checkpoint import CheckpointState
from .saving.loader import warn_of_other_state
from .schema import LARGEST_COUNT, InvalidConfigError
from .scopes import current_strategy
from .state.variables import Scalars, common_name, default_device
from .versions import FORMAT_VERSION, check_version

# The scale stays a normal float32, so that neither it nor its reciprocal can get stuck at 0 or infinity.
LOWEST_SCALE, HIGHEST_SCALE = 2.0**-24, 2.0**100
_FORWARDED = (
    *("summary", "plan", "get_state", "skipped_steps", "set_monitoring", "monitor_logs"),
    *("averaged_weights", "has_averaged_weights", "use_training_weights"),
    *("swap_in_averaged_weights", "swap_out_averaged_weights"),
)
_RANGES = {"step_counter": Number(0, LARGEST_COUNT, integer=True), "dynamic_scale": POSITIVE}
_STATE = tuple(_RANGES)
_NO_SCALE = "The file holds another optimizer's state; the loss scale was not loaded."

# Older versions of Keras put these into the wrapper's config. Any other value belongs to the inner optimizer.
_BASE_DEFAULTS = {name: COMMON[name][1] for name in POSITIONAL if name in COMMON}


def unwrapped(optimizer: Any) -> Any:
    """Returns the optimizer inside a loss scale wrapper, ours or Keras's, or else the optimizer itself."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def _check_keras_s_keywords(given: Mapping[str, Any]) -> None:
    for name, value in given.items():
        if name == "dynamic":
            if not value:
                raise InvalidArgumentError(
                    "For `dynamic=False`, use the inner optimizer alone, with `loss_scale_factor`."
                )
        elif name not in _BASE_DEFAULTS:
            known = ("inner_optimizer", "initial_scale", "dynamic_growth_steps", "name")
            raise InvalidArgumentError(unknown("argument of LossScaleOptimizer:", name, known))
        elif value != _BASE_DEFAULTS[name]:
            raise InvalidArgumentError(
                f"LossScaleOptimizer does not support `{name}`. Set it on the `inner_optimizer`."
            )


def _checked(values: Mapping[str, Any]) -> dict[str, Any]:
    """Saved values of some of the scalars."""
    try:
        return {name: _RANGES[name].check(name, np.asarray(value)) for name, value in values.items()}
    except (TypeError, ValueError) as error:
        raise ValueError(f"The saved loss scale is damaged: {error}") from None


def _in_a_checkpoint(scalars: Scalars) -> Mapping[str, CheckpointState]:
    """They are saved as variables are, but not under Keras's names, because its wrapper's have other types."""

    def state(name: str) -> CheckpointState:
        return CheckpointState(
            lambda: {"VARIABLE_VALUE": tf.convert_to_tensor(scalars[name])},
            lambda restored: scalars.assign(_checked({name: restored["VARIABLE_VALUE"]})),
        )

    return MappingProxyType({f"loss_scale_{name}": state(name) for name in _STATE})


@keras.saving.register_keras_serializable("tf_optim")
class LossScaleOptimizer(keras.optimizers.LossScaleOptimizer):
    """Scales the loss for float16 gradients; `compile` takes it in place of Keras's wrapper.

    A step with a NaN or infinite gradient on any replica is skipped and halves the scale on all of them;
    `dynamic_growth_steps` good steps in a row double it. Sparse gradients stay sparse, and the scale and the
    inner optimizer's state resume exactly. Settings, `summary`, `plan`, `skipped_steps` and the averages are
    the inner optimizer's.

    Args:
        inner_optimizer: The tf_optim optimizer that updates the weights. If it has a fixed `loss_scale_factor`, that is
            set to `None`, as in Keras.
        initial_scale: Float > 0. The loss scale to start with. Defaults to `2**15`.
        dynamic_growth_steps: Integer >= 1. The number of finite steps in a row after which the scale doubles. Defaults
            to `2000`.
        name: String or `None`. The optimizer's name.
        **kwargs: Keras's base arguments, such as `clipnorm`, are accepted at their default values, so that Keras's
            configs load. Set them on the inner optimizer.

    Raises:
        ValueError: For a bad argument.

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
            raise InvalidArgumentError(
                f"`inner_optimizer` must be a tf_optim optimizer; got {type(inner_optimizer).__name__}. "
                "tf_optim.from_keras converts one of Keras's."
            )
        if type(inner_optimizer).apply is not Optimizer.apply:
            warnings.warn(
                f"{type(inner_optimizer).__name__}.apply will not run: tf_optim.LossScaleOptimizer unscales inside the "
                "step. keras.optimizers.LossScaleOptimizer calls it with unscaled gradients.",
                stacklevel=2,
            )
        try:
            initial_scale = POSITIVE.check("initial_scale", initial_scale)
            dynamic_growth_steps = COUNT.check("dynamic_growth_steps", dynamic_growth_steps)
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(error) from None
        if not isinstance(name, str | None):
            raise InvalidArgumentError(f"`name` must be a string; got {name!r}.")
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
        if name in _STATE and "_scalars" in self.__dict__:
            return self._scalars[name]
        if name in _FORWARDED or self._is_inner_setting(name):
            return getattr(self.inner_optimizer, name)
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_scalars" not in self.__dict__:
            super().__setattr__(name, value)
        elif name in ("loss_scale_factor", "initial_scale", "dynamic_growth_steps"):
            raise ValueError(f"`{name}` cannot be set on a LossScaleOptimizer; create a new one.")
        elif name in _STATE:
            self._scalars.assign(_checked({name: value}))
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
        if not self.built:  # a trace keeps the scale where it is, so this is the last chance to bring it to the step
            self._scalars.move(current_strategy(), default_device())
        loss = tf.convert_to_tensor(loss)
        loss = tf.cast(loss, tf.float32) if loss.dtype == tf.float16 else loss
        return loss * tf.cast(tf.convert_to_tensor(self.dynamic_scale), loss.dtype)

    def _adjust(self, replicas: Replicas, finite: tf.Tensor) -> None:
        counter, scale = (replicas.read(self._scalars[name].value) for name in _STATE)
        grow = finite & (counter + 1 >= self.dynamic_growth_steps)
        changed = tf.where(finite, tf.minimum(scale * 2, HIGHEST_SCALE), tf.maximum(scale / 2, LOWEST_SCALE))
        replicas.assign(self.dynamic_scale.value, tf.where(grow | ~finite, changed, scale))
        replicas.assign(self.step_counter.value, tf.where(grow | ~finite, tf.zeros_like(counter), counter + 1))

    @tf.autograph.experimental.do_not_convert
    def apply(self, grads: Sequence[Any], trainable_variables: Sequence[Any] | None = None) -> None:
        """Takes one step, unless a gradient is not finite, and adjusts the scale.

        Args:
            grads: The gradients of the scaled loss.
            trainable_variables: The variables to update. Without them, those that the optimizer was built with.
        """
        inner = self.inner_optimizer
        scale = DynamicLossScale(lambda replicas: replicas.read(self.dynamic_scale.value), self._adjust)
        if not self.built:
            trainable_variables = None if trainable_variables is None else list(trainable_variables)
            self.build(inner._opt_state.default_variables() if trainable_variables is None else trainable_variables)
        inner._apply_with_loss_scale(grads, trainable_variables, scale)

    @tf.autograph.experimental.do_not_convert
    def apply_gradients(self, grads_and_vars: Iterable[tuple[Any, Any]]) -> Any:
        """Takes one step, as `apply` does, and returns `iterations`.

        Args:
            grads_and_vars: Pairs of a gradient of the scaled loss and its variable.
        """
        pairs = list(grads_and_vars)
        self.apply([gradient for gradient, _ in pairs], [variable for _, variable in pairs])
        return self.iterations

    # These only say what to use instead.
    update_step, stateless_apply, __str__ = Optimizer.update_step, Optimizer.stateless_apply, Optimizer.__str__

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        """Exempts variables from the inner optimizer's weight decay.

        Args:
            var_list: Variables or layers.
            var_names: Regular expressions for their names.
        """
        self.inner_optimizer.exclude_from_weight_decay(var_list, var_names)

    def add_variable(self, *args: Any, **kwargs: Any) -> keras.Variable:
        """Creates a variable for a subclass's own use. It is saved with the inner optimizer's state.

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
    def from_config(cls, config: Mapping[str, Any], custom_objects: dict[str, Any] | None = None) -> LossScaleOptimizer:
        """Creates an optimizer, without state, from a config.

        Args:
            config: A dict from `get_config`.
            custom_objects: Your own classes and functions that the config names, by name.
        """
        try:
            arguments = dict(config)
            inner = keras.saving.deserialize_keras_object(arguments.pop("inner_optimizer"), custom_objects)
            return cls(inner, **arguments)
        except (TypeError, AttributeError, ImportError, LookupError, RecursionError) as error:
            raise InvalidConfigError(f"The config of a LossScaleOptimizer cannot be read: {error!r}") from error

    def get_weights(self) -> list[Any]:
        """Returns the inner optimizer's arrays, then the count of good steps and the scale."""
        weights: list[Any] = self.inner_optimizer.get_weights()
        weights.extend(self._scalars[name].numpy() for name in _STATE)
        return weights

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Replaces the inner optimizer's state and the scale.

        Args:
            weights: The list from `get_weights`, or the values of `variables`.
        """
        inner = copy.copy(weights) if isinstance(weights, list) else list(weights)  # a copy keeps the manifest
        if inner and getattr(inner[-1], "dtype", None) == np.int64:  # no scale, so the order is that of `variables`
            inner = [*inner[len(_STATE) :], *inner[: len(_STATE)]]
        own = _checked(dict(zip(_STATE, inner[-len(_STATE) :], strict=False)))
        del inner[-len(_STATE) :]
        self.inner_optimizer.set_weights(inner)
        self._scalars.assign(own)

    def save_own_variables(self, store: Any) -> None:
        """Writes the scale. Keras saves the inner optimizer by itself, as an attribute of this one.

        Args:
            store: A dict, or Keras's stand-in for one, that receives arrays by name.
        """
        store["format_version"] = np.array(FORMAT_VERSION)
        for name, value in self._scalars.values().items():
            store[name] = np.array(value)

    def load_own_variables(self, store: Any) -> None:
        """Reads the scale. Keras loads the inner optimizer by itself.

        Args:
            store: The arrays that `save_own_variables` wrote, by name.
        """
        keys = set(store.keys())
        if keys >= {"format_version", *_STATE}:
            check_version(np.asarray(store["format_version"]).tolist(), "state")
            before = self._scalars.values()
            self._scalars.assign(_checked({name: store[name] for name in _STATE}))
            self.inner_optimizer._opt_state.undo_wrapper_load = functools.partial(self._scalars.assign, before)
        elif keys:
            warnings.warn(_NO_SCALE, stacklevel=2)

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = (self.inner_optimizer, self.initial_scale, self.dynamic_growth_steps, self.name)
        return type(self), arguments, self._scalars.values()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._scalars.assign(_checked(state))

    def _lookup_dependency(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """TensorFlow asks for each object in a checkpoint by name, and would pass over another's in silence."""
        if "_scalars" not in self.__dict__:  # Keras's constructor is tracking its own attributes
            return super()._lookup_dependency(name, *args, **kwargs)
        if name == "state":
            warn_of_other_state("one without a loss scale", type(self).__name__)
        elif name == "_iterations":
            warnings.warn(_NO_SCALE, stacklevel=2)
        return self._trackable_children().get(name)

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        scalars = {f"loss_scale_{name}": variable for name, variable in self._scalars.variables.items()}
        return {
            "inner_optimizer": self.inner_optimizer,
            **(self._checkpoint_state if save_type == "checkpoint" else scalars),
        }
