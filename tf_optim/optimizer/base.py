"""The base class: the surface that Keras and users see."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import keras
import tensorflow as tf

from tf_optim import registry
from tf_optim._groups import LayerDecay, ParameterGroups
from tf_optim._groups import config as group_configs
from tf_optim._keras_versions import has_keras_2
from tf_optim._runtime.checks import checked_gradients, checked_schedules
from tf_optim._runtime.frozen import replay_missed_steps
from tf_optim._runtime.loss_scaling import loss_scale_of
from tf_optim._runtime.progress import watch_first_step
from tf_optim._runtime.replicas import run_on_replicas
from tf_optim._runtime.step import apply_step
from tf_optim._runtime.weighting import LossTerms, weighted
from tf_optim._state.optimizer_state import OptimizerState
from tf_optim._state.settings import add_exclusions, change_settings, set_learning_rate
from tf_optim._state.variables import common_name
from tf_optim._structure.variables import key, path_of
from tf_optim._update.config import check_stages
from tf_optim._utils import devices, rates, scheduled
from tf_optim._utils.rate_variable import in_keras_s_type
from tf_optim._utils.scopes import detached
from tf_optim.arguments import COMMON, Range, docstrings
from tf_optim.arguments.common import DEFAULTS, POSITIONAL, RANGES, check_combination
from tf_optim.arguments.messages import for_keras_3, unknown
from tf_optim.optimizer import attributes, building
from tf_optim.optimizer.averages import AveragesWeights
from tf_optim.optimizer.inspection import Inspects
from tf_optim.optimizer.slots import ExposesSlots
from tf_optim.optimizer.subclassing import AddsVariables, atomic_build
from tf_optim.rule import Rule, Settings
from tf_optim.saving import migration
from tf_optim.saving.containers import SavesState
from tf_optim.saving.saver import PARTLY_RESTORED

# Programs written for Keras use these private attributes, so they lead to the live values.
KERAS_S_NAMES = ("_iterations", "_learning_rate")
_OF_THE_FACTORY = ("layer_decay", "blocks", "filter_bias_and_bn", "no_weight_decay")


class Optimizer(
    SavesState, AddsVariables, AveragesWeights, ExposesSlots, Inspects, keras.optimizers.Optimizer
):
    """The base class of all tf_optim optimizers: a Keras optimizer that runs its class's `rule`.

    Use one of its subclasses, such as `tf_optim.AdamW`, or `tf_optim.create_optimizer`. They all
    have the methods and take the arguments below. As in Keras, each setting is also an attribute
    that can be read and set. To write an algorithm of your own, subclass this and define `rule`;
    the manual's page on extending shows how.

    In each class's update rule, `w` is a variable, `g` its gradient after any clipping, `t` the
    number of its update from 1, and `lr` the learning rate. State starts at zero unless a comment
    says otherwise.

    Args:
        learning_rate: Float, a `keras.optimizers.schedules.LearningRateSchedule`, a callable that
            takes the step or no argument, a list with one value for each step (the last one
            holds), or a `tf.Variable` that the optimizer follows. The learning rate. A schedule,
            here or for another argument, is saved with the optimizer.
        **kwargs: The arguments of every optimizer, such as `clipnorm`, `groups` and `use_ema`.
    """

    rule: ClassVar[Rule]
    ranges: ClassVar[Mapping[str, Range]] = {}  # of the algorithm's own settings
    # For common arguments, where they differ from the usual.
    defaults: ClassVar[Mapping[str, Any]] = {}
    # The rule sizes its own steps, and a usual rate is near 1.
    rate_is_multiplier: ClassVar[bool] = False
    # The rule reads `ParameterInfo.head`, so the factory must find the output layer.
    needs_head: ClassVar[bool] = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "update_step" in vars(cls):
            raise TypeError(
                f"{cls.__name__}.update_step would never run: a tf_optim class defines a `rule`."
            )
        if cls.build is not Optimizer.build:
            cls.build = atomic_build(cls.build)  # type: ignore[method-assign]

    def __init__(self, learning_rate: Any, *args: Any, **kwargs: Any) -> None:
        # Check the arguments.
        arguments = self._by_keyword(args, kwargs)
        name = arguments.pop("name", None)
        if not isinstance(name, str | None):
            raise TypeError(f"`name` must be a string; got {name!r}.")
        groups = arguments.pop("groups", None)
        settings = self._checked_settings(arguments)
        rate = rates.checked_rate("learning_rate", learning_rate, self.rate_is_multiplier)
        groups = group_configs.parse(migration.upgrade_groups(groups, self, settings), self, rate)
        self._check_all(settings, groups)

        # Keras gets a callable so that it makes no rate variable: ours is float64.
        with common_name():
            super().__init__(learning_rate=lambda: 0.0, name=name)
        # `__getattr__` answers for these, from the state.
        for replaced in (*COMMON, *KERAS_S_NAMES):
            self.__dict__.pop(replaced, None)

        self._adopt_state(OptimizerState(self, settings, rate, groups))

    def _by_keyword(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the constructor's arguments by name. The positional ones are in Keras's order."""
        names = list(POSITIONAL)
        if "weight_decay" in self.defaults:  # as in AdamW, whose constructor has taken it already
            names.remove("weight_decay")
        positional = dict(zip(names, args, strict=False))
        if len(args) > len(names) or positional.keys() & kwargs.keys():
            raise TypeError(
                f"{type(self).__name__} got too many positional arguments, or one of them again by "
                "keyword."
            )
        return {**kwargs, **positional}

    def _checked_settings(self, given: dict[str, Any]) -> dict[str, Any]:
        """Returns all settings, each checked by itself, with defaults for those that are
        not given.
        """
        class_name = type(self).__name__
        ranges = self._all_ranges()
        if "decay" not in ranges and given.pop("decay", None) is not None:
            warnings.warn(
                "`decay` is ignored, as in Keras. Use a learning rate schedule.", stacklevel=4
            )
        for name in given:
            if name in _OF_THE_FACTORY and name not in ranges:
                raise ValueError(
                    f"`{name}` needs to know the model, so {class_name} does not take it. Use "
                    f'`tf_optim.create_optimizer(model, "{class_name}", {name}=...)`.'
                )
            if name not in ranges:
                known = ["learning_rate", *ranges, "groups", "name"]
                raise ValueError(unknown(f"argument of {class_name}:", name, known))

        settings = {}
        for name, value in {**DEFAULTS, **self.defaults, **given}.items():
            settings[name] = scheduled.checked_setting(name, ranges[name], value)
        if missing := [name for name in ranges if name not in settings]:
            raise TypeError(
                f"{class_name} has {missing} in its `ranges`, but its constructor passes on no "
                "value."
            )
        return settings

    @classmethod
    def _all_ranges(cls) -> dict[str, Range]:
        return {**RANGES, **cls.ranges}

    def check_settings(self, h: Settings) -> None:
        """Raises a `ValueError` for a combination that the algorithm cannot honour.

        A subclass may add its own checks.

        Args:
            h: The settings of the optimizer or of one of its groups, as attributes.
        """
        kind = type(self).__name__
        rule = self.rule
        check_stages(kind, rule, h)
        if h.lazy and rule.rowwise is False:
            raise ValueError(
                f"{kind} cannot be `lazy`: each row's update depends on the other rows."
            )
        if h.catch_up and rule.drift is None:
            raise ValueError(
                f"{kind} cannot `catch_up`: it has no closed form for the steps that a row has "
                "missed. Move `catch_up=True` to a group for the tables, whose `optimizer` is one "
                f"of {', '.join(registry.list_optimizers(catch_up=True))}."
            )
        if h.catch_up and h.weight_decay and h.weight_decay_mode == "l2":
            raise ValueError(
                "`catch_up` cannot make up for L2 decay: it gives every row a gradient in every "
                "step, so the missed steps have no closed form. Pass "
                '`weight_decay_mode="decoupled"`, or no `weight_decay`.'
            )
        if h.cautious and (rule.decays_inside or not rule.steps):
            raise ValueError(
                f"{kind} cannot be `cautious`: its update is not a step that could be masked."
            )
        if rule.evaluate and (h.use_ema or h.swa_start is not None or h.lookahead_steps):
            raise ValueError(
                f"{kind} averages by itself; it takes no `use_ema`, `swa_start` or "
                "`lookahead_steps`."
            )

    def _check_all(self, settings: Mapping[str, Any], groups: ParameterGroups) -> None:
        check_combination(settings)
        self.check_settings(Settings(**settings))
        groups.check_settings(settings, self.check_settings)

    # Settings are attributes, as in Keras. Setting one takes effect, also in a traced step, or
    # raises.

    def __getattr__(self, name: str) -> Any:
        """Reads a setting. As in Keras, each is an attribute."""
        state = self.__dict__.get("_opt_state")
        if state is None:  # Keras's constructor is still running
            return object.__getattribute__(self, name)
        if name == "lazy":
            return state.settings["lazy"] or state.settings["catch_up"]
        if name in state.settings:
            return in_keras_s_type(
                scheduled.value_at(state.settings[name], state.scalars["iteration"])
            )
        if name == "_iterations":
            return state.scalars["iteration"]
        if name == "_learning_rate":
            return state.rate if rates.is_schedule(state.rate) else self.learning_rate
        if name == "lr":
            raise AttributeError(attributes.no_such_setting(self, name))
        if name == "_weights" and has_keras_2():  # only Keras 2's `compile` asks for these
            raise TypeError(for_keras_3(type(self).__name__))
        if name == "_model_variables_moving_average":
            raise ValueError(
                "With a tf_optim optimizer, use tf_optim.callbacks.AveragedWeights for "
                "SwapEMAWeights."
            )
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """Changes a setting.

        That takes effect, also in a step that is already traced, or it raises.
        """
        state = self.__dict__.get("_opt_state")
        if state is None:
            super().__setattr__(name, value)
        elif name in ("learning_rate", "_learning_rate"):
            set_learning_rate(state, value)
        elif name == "_iterations":
            state.scalars["iteration"].assign(value)
        elif name in state.settings:
            settings = {
                **state.settings,
                name: scheduled.checked_setting(name, self._all_ranges()[name], value),
            }
            if name == "lazy" and settings["catch_up"] and not value:
                raise ValueError("`lazy` cannot be turned off while `catch_up` is on.")
            if settings != state.settings:
                self._check_all(settings, state.groups)
                change_settings(state, name, settings)
        else:
            attributes.check_new_attribute(self, name)
            super().__setattr__(name, value)

    def __dir__(self) -> Iterable[str]:
        return [*super().__dir__(), *self._opt_state.settings]

    @property
    def learning_rate(self) -> Any:
        """A variable, or the current value of the schedule or callable.

        As in Keras, it is float32.
        """
        state = self._opt_state
        return (
            state.rate_variable if state.rate_is_number else in_keras_s_type(state.learning_rate())
        )

    def _get_current_learning_rate(self) -> Any:
        return self.learning_rate

    @property
    def iterations(self) -> Any:
        """The update steps taken: skipped steps and unfinished accumulations do not count."""
        calls = self._opt_state.scalars["iteration"]
        accumulation = self._opt_state.accumulation_steps
        return calls if accumulation == 1 else tf.convert_to_tensor(calls) // accumulation

    @property
    def skipped_steps(self) -> keras.Variable:
        """The calls of `apply` that were skipped because a gradient was not finite."""
        return self._opt_state.scalars["skipped_steps"]

    # Training. AutoGraph would rewrite the whole package on a first call from the user's
    # `tf.function`.

    @tf.autograph.experimental.do_not_convert
    def build(self, variables: Iterable[Any]) -> None:
        """Creates the optimizer's state.

        The first step calls this, and it can be called again with more variables.

        Args:
            variables: The variables to train. Those that have state already keep it.
        """
        building.build(self._opt_state, list(variables))
        self.built = True

    @tf.autograph.experimental.do_not_convert
    def apply(
        self,
        grads: Sequence[Any],
        trainable_variables: Sequence[Any] | None = None,
        *,
        weight: Any = None,
    ) -> None:
        """Takes one step.

        Args:
            grads: A gradient for each variable: a tensor, an array, `tf.IndexedSlices`, or `None`
                to leave it alone.
            trainable_variables: The variables to update. Without them, those that the optimizer was
                built with.
            weight: The number of examples or tokens whose mean loss the gradients belong to. The
                update then has the weighted mean of the gradients over micro-batches and replicas.
                Without it, micro-batches count alike and replicas are added. `fit` needs none.
        """
        self._take_step(list(grads), trainable_variables, weight)

    def _take_step(
        self, grads: list[Any], variables: Any, weight: Any, terms: LossTerms | None = None
    ) -> None:
        """Does the work of `apply`.

        `fit` wraps this method to give it the `terms`, which a subclass's `apply` and Keras's
        wrappers would not pass on.
        """
        state = self._opt_state

        # Check the gradients.
        if variables is None and grads:
            variables = state.default_variables()
            if not variables:
                raise ValueError(
                    "`apply(grads)` needs variables: pass them too, or call `build(variables)` "
                    "first."
                )
        variables = [] if variables is None else list(variables)
        given, checks = checked_gradients(grads, variables)
        if not given:
            return
        if state.partly_restored:
            raise RuntimeError(PARTLY_RESTORED)

        # Give all variables their state.
        if not self.built:
            self.build(variables)  # a subclass's too, which Keras calls only once
        building.forget_resized(state, variables)
        if any(key(variable) not in state.parameters for variable in variables):
            building.build(state, variables)
        replay_missed_steps(state)
        self.built = True

        if len(given) < len(variables):
            missing = [path_of(variable) for variable in variables if key(variable) not in given]
            state.warn_once(
                f"Gradients do not exist for variables {missing}; they are not updated."
            )
        if not state.applied:
            watch_first_step(state, len(given))
        state.applied = True

        # An empty variable has nothing to update, and a mean over it would put NaN into its state.
        gradients = {}
        for variable_key, gradient in given.items():
            parameter = state.parameters[variable_key]
            if parameter.config.size:
                gradients[parameter] = gradient

        # Take the step, once for all replicas.
        lacks_float64 = not all(
            devices.has_float64(parameter.value.device) for parameter in gradients
        )
        with (
            devices.float64_on_host(lacks_float64),
            tf.control_dependencies(checks + checked_schedules(state)),
        ):
            loss_scale = loss_scale_of(state)
            if loss_scale:
                gradients = loss_scale.with_overflow(gradients)
            sets, weights = weighted(state, gradients, weight, terms)
            step = functools.partial(apply_step, state, state.learning_rates(), loss_scale, weights)
            run_on_replicas(state.strategy, sets, step)

    @tf.autograph.experimental.do_not_convert
    def apply_gradients(
        self, grads_and_vars: Iterable[tuple[Any, Any]], *, weight: Any = None
    ) -> keras.Variable:
        """Takes one step, as `apply` does.

        Args:
            grads_and_vars: Pairs of a gradient and its variable.
            weight: As for `apply`.

        Returns:
            The variable that counts the steps.
        """
        pairs = list(grads_and_vars)
        # A subclass's `apply` may not take it.
        options = {} if weight is None else {"weight": weight}
        self.apply(
            [gradient for gradient, _ in pairs], [variable for _, variable in pairs], **options
        )
        return self._opt_state.scalars["iteration"]

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        """Not supported: a tf_optim optimizer updates all variables of a step together.

        Use `apply`.

        Args:
            gradient: Unused.
            variable: Unused.
            learning_rate: Unused.
        """
        raise NotImplementedError(
            f"{type(self).__name__} has no `update_step` for a single variable. Use "
            "`apply([gradient], [variable])`; to write an algorithm, define a `rule` in a subclass "
            "of tf_optim.Optimizer."
        )

    def stateless_apply(
        self, optimizer_variables: Any, grads: Any, trainable_variables: Any
    ) -> Any:
        """Not supported, as by Keras's own optimizers on TensorFlow. Use `apply`.

        Args:
            optimizer_variables: Unused.
            grads: Unused.
            trainable_variables: Unused.
        """
        raise ValueError(
            "`stateless_apply` is not supported with the TensorFlow backend. Use `apply`."
        )

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        """Exempts variables from weight decay.

        Calls add up, and they take effect after `build` too.

        Args:
            var_list: Variables or layers.
            var_names: Regular expressions. Each is searched for in a variable's own name and in its
                layer's, and may also match the whole name of a layer further out.
        """
        add_exclusions(self._opt_state, var_list, var_names)

    def attach_model(
        self,
        model: Any,
        variables: Sequence[Any] | None,
        *,
        filter_bias_and_bn: bool,
        layer_decay: Any,
        blocks: Any,
        layer_decay_min_scale: float | None = None,
        no_weight_decay: Any = None,
        has_default_rate: bool = False,
    ) -> None:
        """Tells a new optimizer about its model.

        `create_optimizer` calls this, and describes the arguments in full.

        Args:
            model: A model or layer, or `None`.
            variables: The only variables that the optimizer may train, or `None`.
            filter_bias_and_bn: Whether biases, normalization layers and the like are exempt from
                weight decay.
            layer_decay: The factor between the learning rates of neighbouring depths, or `None`.
            blocks: The depths for `layer_decay`, or `None` to read them from the model.
            layer_decay_min_scale: A floor for layer decay's factor.
            no_weight_decay: Further variables without weight decay.
            has_default_rate: Whether no learning rate was given, so that a group with its own
                algorithm gets that algorithm's.
        """
        if self._opt_state.parameters:
            raise ValueError("A model can only be attached before the optimizer is built.")
        if has_default_rate:
            for group in self._opt_state.groups.groups:
                group.start_at_own_rate(self._opt_state.rate)
        decay = LayerDecay(layer_decay, layer_decay_min_scale, blocks)
        self._opt_state.groups.attach(model, variables, filter_bias_and_bn, decay, no_weight_decay)

    def reset_state(self) -> None:
        """Forgets all steps and loaded state, and goes back to the rate that was last given outside
        `fit`.
        """
        detached(self._opt_state.reset)

    def fresh_copy(self, learning_rate: float | None = None) -> Optimizer:
        """Returns a new optimizer with the same settings and groups, and no state.

        Args:
            learning_rate: If given, the copy has this rate, and every group's rate but 0 follows it
                when it changes.
        """
        config = self._config(plain=False)
        if learning_rate is not None:
            groups = config["groups"] and group_configs.following_the_rate(config["groups"])
            config.update(learning_rate=learning_rate, groups=groups)
        return type(self).from_config(config)

    # Saving

    def _config(self, plain: bool) -> dict[str, Any]:
        """Returns the config.

        Unless it is to be `plain` data, it holds schedules and functions as they are.
        """

        def serialize(rate: Any, name: str = "The learning rate") -> Any:
            return rates.serialize(rate, name) if plain else rate

        state = self._opt_state
        state.parameters.forget_dropped()
        if state.rate_is_number:
            rate = state.scalars.values()["learning_rate"]
        else:
            rate = serialize(state.rate)
        groups = group_configs.to_config(
            state.groups, serialize, restored=bool(state.deferred), plain=plain
        )
        settings = scheduled.to_config(state.settings, serialize)
        return {"name": state.name, "learning_rate": rate, **settings, "groups": groups}

    def get_config(self) -> dict[str, Any]:
        """Returns the settings, schedules and groups as plain data, from which `from_config` makes
        a new optimizer.
        """
        return self._config(plain=True)

    @classmethod
    def from_config(
        cls, config: Mapping[str, Any], custom_objects: dict[str, Any] | None = None
    ) -> Optimizer:
        """Creates an optimizer, without state, from a config.

        Args:
            config: A dict from `get_config`, of this or an earlier release.
            custom_objects: Your own classes and functions that the config names, such as schedules,
                by name.
        """
        try:
            config = dict(config)
            with keras.saving.custom_object_scope(custom_objects or {}):
                # A subclass's constructor must get schedules, not their configs.
                names = config.keys() & {"learning_rate", "weight_decay", *cls.ranges}
                config.update({name: rates.deserialize(config[name], name) for name in names})
                saved_class, config = migration.upgrade_config(cls, config)
                return saved_class(**config)
        except TypeError as error:
            raise ValueError(error) from error

    def __reduce__(self) -> tuple[Any, ...]:
        state: dict[str, Any] = {}
        self.save_own_variables(state)
        # Pickle takes schedules and functions as they are, whether or not Keras could serialize
        # them.
        return type(self).from_config, (self._config(plain=False),), state


docstrings.document_class(Optimizer, remarks={})
