"""Keras 2's interface around one of our optimizers, its engine, which does all the work."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import tensorflow as tf
import tf_keras

from tf_optim import optimizer as engines
from tf_optim._keras.optimizers import Adapter
from tf_optim._keras_versions import KERAS_2_MARK
from tf_optim._runtime.sparse import map_values
from tf_optim._utils.scopes import detached
from tf_optim.keras2 import arguments, saved_model
from tf_optim.keras2.rate import FollowedRate
from tf_optim.loss_scale import unwrapped
from tf_optim.optimizer.attributes import check_new_attribute
from tf_optim.optimizer.base import KERAS_S_NAMES
from tf_optim.registry import is_built_in
from tf_optim.saving import loader, packing, saver, wrappers
from tf_optim.saving.weights import Weights

Self = TypeVar("Self", bound="Optimizer")


class _CallableList(list[Any]):
    """Keras 2 allows both `optimizer.variables` and `optimizer.variables()`."""

    def __call__(self) -> list[Any]:
        return self


class _StandIn(tf_keras.layers.Layer):
    """As `wrappers.StandIn`, which Keras 2 would not walk into."""

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(name=wrappers.INNER)
        self._load = weakref.WeakMethod(optimizer.load_own_variables)

    def load_own_variables(self, store: Any) -> None:
        if load := self._load():
            load(store)


class Optimizer(Adapter, tf_keras.optimizers.Optimizer):
    """The base class of the optimizers for Keras 2.

    Each has Keras 2's methods, such as `minimize`, and also the arguments, settings and methods of
    the `tf_optim` class of its name.
    """

    engine_class: ClassVar[type[engines.Optimizer]]

    # Keras 2's methods read these. Its constructor is not called, since it creates a step count.
    _mesh = None
    _run_with_dtensor = False
    _built = False

    _inner: Any  # the engine, without a loss scale wrapper
    _is_traced_outside_fit = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "update_step" in vars(cls):
            raise TypeError(
                f"{cls.__name__}.update_step would never run. Register a subclass of "
                "tf_optim.Optimizer with a `rule`, and `keras2` has it under the same name."
            )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if not tf.compat.v1.executing_eagerly_outside_functions():
            raise RuntimeError("tf_optim needs eager execution, which TensorFlow 1's mode lacks.")
        engine_args, engine_kwargs = arguments.for_engine(self.engine_class, args, kwargs)
        self._adopt(self.engine_class(*engine_args, **engine_kwargs))

    @classmethod
    def around(cls: type[Self], engine: Any) -> Self:
        """Returns the Keras 2 form of a `tf_optim` optimizer, with which it shares all state."""
        optimizer = cls.__new__(cls)
        optimizer._adopt(engine)
        return optimizer

    def _adopt(self, engine: Any) -> None:
        inner = unwrapped(engine)
        if inner.loss_scale_factor:
            raise ValueError(arguments.FIXED_SCALE)
        # TensorFlow would track attributes, and save these a second time.
        self.__dict__.update(_engine=engine, _inner=inner)
        self._reader = saved_model.StateReader(
            packing.placeholders,
            lambda tensors: loader.restore(inner._opt_state, packing.from_tensors(tensors)),
        )

    # Settings are the engine's. Any other attribute, such as a subclass's, is this object's.

    def __getattr__(self, name: str) -> Any:
        is_forwarded = not name.startswith("_") or name in KERAS_S_NAMES
        if is_forwarded and "_engine" in vars(self):
            return getattr(self._engine, name)
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "iterations":
            raise ValueError(
                "The step count is a part of the optimizer's state, so it cannot be another "
                "variable. Use `optimizer.iterations` as your global step, or call its `assign`."
            )
        if name == "loss_scale_factor" and value:
            raise ValueError(arguments.FIXED_SCALE)
        if "_engine" not in vars(self):
            super().__setattr__(name, value)
        elif name in ("lr", "learning_rate", "_learning_rate"):
            self._inner.learning_rate = value
        elif name in self._inner._opt_state.settings:
            setattr(self._inner, name, value)
        else:
            if type(self).__module__.startswith("tf_optim."):
                check_new_attribute(self._inner, name)
            super().__setattr__(name, value)

    def __dir__(self) -> Iterable[str]:
        return [*super().__dir__(), *self._inner._opt_state.settings]

    @functools.cached_property
    def learning_rate(self) -> Any:
        """The learning rate as a variable, also if it follows a schedule. `lr` is the same."""
        return detached(FollowedRate, self._inner)

    @property
    def iterations(self) -> tf.Variable:
        """The calls of `apply_gradients` that were not skipped, which a schedule is given."""
        return self._inner._iterations.value

    # Training

    def build(self, var_list: Iterable[Any]) -> None:
        """Creates the state for these variables. The first step calls this."""
        self._engine.build(var_list)
        self._built = True

    @tf.autograph.experimental.do_not_convert
    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Any]],
        name: str | None = None,
        skip_gradients_aggregation: bool = False,
        experimental_aggregate_gradients: bool = True,
        **options: Any,
    ) -> tf.Variable:
        """Takes one step, and returns `iterations`.

        Args:
            grads_and_vars: Pairs of a gradient and its variable.
            name: Unused.
            skip_gradients_aggregation: Whether the gradients are already summed over the replicas.
            experimental_aggregate_gradients: The opposite, under its older name.
            **options: `weight`, as for `tf_optim.Optimizer.apply`.
        """
        pairs = list(grads_and_vars)
        self._build_once(pairs)
        is_summed = skip_gradients_aggregation or not experimental_aggregate_gradients
        # The step makes the usual sum itself, after it has accumulated.
        if not is_summed and type(self).aggregate_gradients is not Optimizer.aggregate_gradients:
            pairs = list(self.aggregate_gradients(pairs))
            is_summed = True
        if is_summed:
            pairs = [(_on_first_replica(gradient), variable) for gradient, variable in pairs]

        self._note_trace()
        self._inner.apply_gradients(pairs, **options)
        return self.iterations

    def _build_once(self, pairs: Sequence[tuple[Any, Any]]) -> None:
        if pairs and not self._built:
            with tf.init_scope():
                self.build([variable for _, variable in pairs])

    def _note_trace(self) -> None:
        if not tf.executing_eagerly() and not self._inner._opt_state.in_fit:
            self._is_traced_outside_fit = True

    def update_step(self, gradient: Any, variable: Any) -> None:
        """Not supported: a step updates all variables together. Use `apply_gradients`."""
        self._inner.update_step(gradient, variable, None)

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        """Leaves the averaged weights, if any, in the variables, and brings all rows up to date."""
        self._inner.finalize_variable_values(var_list)

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        """Exempts variables or layers, and those whose names match, from weight decay."""
        self._inner.exclude_from_weight_decay(var_list, var_names)

    def add_variable(
        self, shape: Any, dtype: Any = None, initializer: Any = "zeros", name: str | None = None
    ) -> Any:
        """Creates a variable for a subclass's own use, which is saved with the state."""
        initializer = tf_keras.initializers.get(initializer)
        return self._inner.add_variable(shape or (), initializer, dtype, name=name)

    def add_variable_from_reference(self, model_variable: Any, variable_name: str) -> Any:
        """Creates zeros like a model's variable, which are saved with the state."""
        return self._inner.add_variable_from_reference(model_variable, variable_name)

    def fresh_copy(self, learning_rate: float | None = None) -> Optimizer:
        """Returns a new optimizer with the same settings and groups, and no state."""
        return self.around(self._engine.fresh_copy(learning_rate))

    # Saving

    @property
    def variables(self) -> _CallableList:
        """The step count and the state, as variables.

        As in Keras 2, whose users set these to zero for a fresh start, the learning rate and a loss
        scale are not among them.
        """
        rate = self._inner._opt_state.scalars["learning_rate"]
        return _CallableList(variable for variable in self._inner.variables if variable is not rate)

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Replaces the state by the list from `get_weights`, or by the values of `variables`."""
        state = self._inner._opt_state
        lacks_rate = len(weights) == len(self.variables) < len(self._inner.variables)
        if lacks_rate and not isinstance(weights, Weights):
            weights = [weights[0], state.scalars["learning_rate"].numpy(), *weights[1:]]
        self._engine.set_weights(weights)

    def get_config(self) -> dict[str, Any]:
        """Returns the settings, schedules and groups as plain data."""
        config: dict[str, Any] = self._engine.get_config()
        return config

    @classmethod
    def from_config(
        cls: type[Self], config: Mapping[str, Any], custom_objects: dict[str, Any] | None = None
    ) -> Self:
        """Creates an optimizer, without state, from its own config or that of Keras 2's class."""
        config = dict(config)
        if "is_legacy_optimizer" in config and isinstance(config.get("learning_rate"), dict):
            config["learning_rate"] = {**config["learning_rate"], KERAS_2_MARK: True}
        return cls(**arguments.with_schedules(config, custom_objects))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).around, (self._engine,)

    def save_own_variables(self, store: Any) -> None:
        """Writes the state. Keras calls this when it saves a model."""
        self._engine.save_own_variables(store)

    def load_own_variables(self, store: Any) -> None:
        """Reads the state. Keras calls this when it loads a model."""
        self.__dict__.pop(wrappers.INNER, None)
        self._engine.load_own_variables(store)
        # The file is a loss scale wrapper's, and has the state one level down.
        if isinstance(vars(self._engine).get(wrappers.INNER), wrappers.StandIn):
            self.__dict__[wrappers.INNER] = _StandIn(self)

    def _lookup_dependency(self, name: str, *args: Any, **kwargs: Any) -> Any:
        child = self._tracked_attributes().get(name)
        if child is not None or "_reader" not in vars(self):
            return child
        child = self._reader.child(name)
        if child is None:
            return self._engine._lookup_dependency(name)
        self._inner._checkpoint_state.was_found = True
        return child

    def _tracked_attributes(self) -> dict[str, Any]:
        return dict(tf.__internal__.tracking.Trackable._trackable_children(self))

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        attributes = self._tracked_attributes()
        children: dict[str, Any] = self._engine._trackable_children(save_type, **kwargs)
        if save_type == "checkpoint":
            return {**attributes, **children}

        # The live slots would double the file, and only a step that is exported too needs them. A
        # model may read the step count or the rate.
        state = self._inner._opt_state
        if not self._is_traced_outside_fit:
            children = {name: x for name, x in children.items() if name.startswith("loss_scale_")}
            children.update({f"live_{name}": x for name, x in state.scalars.variables.items()})
        copies = saved_model.state_variables(
            lambda: packing.to_tensors(saver.save(state)), lambda: state.calls
        )
        return {**attributes, **children, **copies}


def _on_first_replica(gradient: Any) -> Any:
    """Returns zeros on all replicas but the first, so that a sum counts the gradient once."""
    context = tf.distribute.get_replica_context()
    if gradient is None or context is None or context.num_replicas_in_sync == 1:
        return gradient
    is_first = tf.equal(context.replica_id_in_sync_group, 0)
    return map_values(lambda values: values * tf.cast(is_first, values.dtype), gradient)


@functools.cache
def adapter_class(engine_class: type[engines.Optimizer]) -> type[Optimizer]:
    """Returns the Keras 2 form of an optimizer class, which Keras 2 can then load."""
    attributes = {
        "engine_class": engine_class,
        "__module__": "tf_optim.keras2",
        "__doc__": engine_class.__doc__,
        "__signature__": inspect.signature(engine_class),
    }
    cls: type[Optimizer] = type(engine_class.__name__, (Optimizer,), attributes)
    package = "tf_optim" if is_built_in(engine_class) else "tf_optim.custom"
    tf_keras.saving.register_keras_serializable(package)(cls)
    return cls
