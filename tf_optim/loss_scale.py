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

from .arguments import COUNT, POSITIVE, Number
from .optimizer import Optimizer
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
    *("summary", "plan", "skipped_steps", "set_monitoring", "monitor_logs"),
    *("averaged_weights", "has_averaged_weights", "use_training_weights"),
    *("swap_in_averaged_weights", "swap_out_averaged_weights"),
)
_RANGES = {"step_counter": Number(0, LARGEST_COUNT, integer=True), "dynamic_scale": POSITIVE}
_STATE = tuple(_RANGES)
_NO_SCALE = "The file holds another optimizer's state; the loss scale was not loaded."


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
    """

    def __init__(
        self,
        inner_optimizer: Optimizer,
        initial_scale: float = 2.0**15,
        dynamic_growth_steps: int = 2000,
        name: str | None = None,
    ) -> None:
        if not isinstance(inner_optimizer, Optimizer):
            raise TypeError(
                f"`inner_optimizer` must be a tf_optim optimizer; got {type(inner_optimizer).__name__}. "
                "tf_optim.from_keras converts one of Keras's."
            )
        if inner_optimizer.loss_scale_factor is not None:
            raise ValueError("The inner optimizer has a fixed `loss_scale_factor`; a dynamic scale replaces it.")
        if type(inner_optimizer).apply is not Optimizer.apply:
            warnings.warn(
                f"{type(inner_optimizer).__name__}.apply will not run: tf_optim.LossScaleOptimizer unscales inside the "
                "step. keras.optimizers.LossScaleOptimizer calls it with unscaled gradients.",
                stacklevel=2,
            )
        initial_scale = POSITIVE.check("initial_scale", initial_scale)
        dynamic_growth_steps = COUNT.check("dynamic_growth_steps", dynamic_growth_steps)
        with common_name():
            super().__init__(inner_optimizer, initial_scale, dynamic_growth_steps, name=name)
        for setting in inner_optimizer._opt_state.settings:
            self.__dict__.pop(setting, None)
        scalars = Scalars(self.name, {"step_counter": 0, "dynamic_scale": initial_scale})
        self.__dict__.update(_scalars=scalars, _checkpoint_state=_in_a_checkpoint(scalars))

    def _is_inner_setting(self, name: str) -> bool:
        return "_scalars" in self.__dict__ and name in self.inner_optimizer._opt_state.settings

    def __getattr__(self, name: str) -> Any:
        if name in _STATE and "_scalars" in self.__dict__:
            return self._scalars[name]
        if name in _FORWARDED or self._is_inner_setting(name):
            return getattr(self.inner_optimizer, name)
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_scalars" in self.__dict__ and name in ("loss_scale_factor", "initial_scale", "dynamic_growth_steps"):
            raise ValueError(f"`{name}` cannot be set on a LossScaleOptimizer; create a new one.")
        if self._is_inner_setting(name):
            setattr(self.inner_optimizer, name, value)
        else:
            super().__setattr__(name, value)

    @property
    def iterations(self) -> Any:
        return self.inner_optimizer.iterations

    @property
    def variables(self) -> list[keras.Variable]:
        return [*self._scalars.variables.values(), *self.inner_optimizer.variables]

    @tf.autograph.experimental.do_not_convert
    def build(self, var_list: Iterable[Any]) -> None:
        self.inner_optimizer.build(var_list)
        scalars = self.inner_optimizer._opt_state.scalars
        self._scalars.move(scalars.strategy, scalars.device)
        self.built = True

    @tf.autograph.experimental.do_not_convert
    def scale_loss(self, loss: Any) -> Any:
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
        inner = self.inner_optimizer
        scale = DynamicLossScale(lambda replicas: replicas.read(self.dynamic_scale.value), self._adjust)
        if not self.built:
            trainable_variables = None if trainable_variables is None else list(trainable_variables)
            self.build(inner._opt_state.default_variables() if trainable_variables is None else trainable_variables)
        inner._apply_with_loss_scale(grads, trainable_variables, scale)

    @tf.autograph.experimental.do_not_convert
    def apply_gradients(self, grads_and_vars: Iterable[tuple[Any, Any]]) -> Any:
        pairs = list(grads_and_vars)
        self.apply([gradient for gradient, _ in pairs], [variable for _, variable in pairs])
        return self.iterations

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        self.inner_optimizer.exclude_from_weight_decay(var_list, var_names)

    def add_variable(self, *args: Any, **kwargs: Any) -> keras.Variable:
        """A subclass's variables are saved with the inner optimizer's state."""
        return self.inner_optimizer.add_variable(*args, **kwargs)

    def reset_state(self) -> None:
        self._scalars.assign(self._scalars.initial)
        self.inner_optimizer.reset_state()

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "inner_optimizer": keras.saving.serialize_keras_object(self.inner_optimizer),
            "initial_scale": self.initial_scale,
            "dynamic_growth_steps": self.dynamic_growth_steps,
        }

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: dict[str, Any] | None = None) -> LossScaleOptimizer:
        try:
            arguments = dict(config)
            inner = keras.saving.deserialize_keras_object(arguments.pop("inner_optimizer"), custom_objects)
            return cls(inner, **arguments)
        except (TypeError, AttributeError, ImportError, LookupError, RecursionError) as error:
            raise InvalidConfigError(f"The config of a LossScaleOptimizer cannot be read: {error!r}") from error

    def get_weights(self) -> list[Any]:
        """The inner optimizer's, then the count of good steps and the scale."""
        weights: list[Any] = self.inner_optimizer.get_weights()
        weights.extend(self._scalars[name].numpy() for name in _STATE)
        return weights

    def set_weights(self, weights: Sequence[Any]) -> None:
        inner = copy.copy(weights) if isinstance(weights, list) else list(weights)  # a copy keeps the manifest
        own = _checked(dict(zip(_STATE, inner[-len(_STATE) :], strict=False)))
        del inner[-len(_STATE) :]
        self.inner_optimizer.set_weights(inner)
        self._scalars.assign(own)

    def save_own_variables(self, store: Any) -> None:
        """Keras saves the inner optimizer by itself, as an attribute of this one."""
        store["format_version"] = np.array(FORMAT_VERSION)
        for name, value in self._scalars.values().items():
            store[name] = np.array(value)

    def load_own_variables(self, store: Any) -> None:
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
