"""The base class: the surface that Keras and users see."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import keras
import tensorflow as tf

from . import building, devices, plan, rates, registry, scheduled, summary
from .arguments import COMMON, POSITIONAL, Range, check_combination, unknown
from .groups import LayerDecay, ParameterGroups
from .groups import config as group_configs
from .rule import Rule, Settings
from .runtime import bad_rows, evaluation
from .runtime.checks import checked_gradients, checked_schedules
from .runtime.frozen import replay_missed_steps
from .runtime.launch import in_branch
from .runtime.replicas import run_on_replicas
from .runtime.skipping import DynamicLossScale, warn_if_stuck
from .runtime.step import apply_step
from .saving.containers import SavesState
from .saving.saver import PARTLY_RESTORED
from .schema import InvalidConfigError
from .scopes import detached, warn_if_fit_cannot_work
from .state.optimizer_state import OptimizerState
from .state.settings import add_exclusions, change_settings, set_learning_rate
from .state.variables import common_name
from .structure.variables import key, path_of
from .subclassing import AddsVariables, atomic_build
from .weak_type import weakened


class Optimizer(SavesState, AddsVariables, keras.optimizers.Optimizer):
    """A Keras optimizer that runs its class's `rule`.

    Every class takes Keras's base arguments (`weight_decay`, `clipnorm`, `clipvalue`, `global_clipnorm`,
    `use_ema`, `ema_momentum`, `ema_overwrite_frequency`, `loss_scale_factor`, `gradient_accumulation_steps`,
    `name`) and these:

    Args:
        groups: dicts that give some variables their own settings. `params` holds variables, layers, glob
            patterns on `variable.path`, or predicates; `optimizer` names another algorithm for them.
        lazy: rows that a sparse gradient does not list keep their weights and state.
        catch_up: a step is `lazy`, but a row makes up for the steps that it has missed when it is next listed, and
            when `fit` ends. The result is that of updating all rows.
        weight_decay_mode: "decoupled" shrinks the weights; "l2" adds `weight_decay * w` to the gradient.
        grad_centralization: subtracts each output unit's mean gradient.
        skip_nonfinite: a step with a NaN or infinite gradient changes nothing and counts in `skipped_steps`.
        state_dtype: "bfloat16" halves the state, and "int8" leaves 28% of it. Both round stochastically.
        shard_state: keeps each shard of the state on one replica only, of all workers'.
        jit_compile: "auto" uses XLA on each device where it works; True also warns where it does not. False runs the
            update without it, for debugging.
        adaptive_clip: limits each unit's gradient norm to this multiple of its weights' norm.
        cautious: drops the parts of a step that go up the gradient.
        lookahead_steps, lookahead_alpha: Lookahead's period, and the step of its slow weights.
        swa_start, swa_frequency: keeps an equally weighted average of the weights after that many steps.
    """

    rule: ClassVar[Rule]
    ranges: ClassVar[Mapping[str, Range]] = {}  # of the algorithm's own settings
    defaults: ClassVar[Mapping[str, Any]] = {}  # for common arguments, where they differ from the usual
    needs_head: ClassVar[bool] = False  # the rule reads `ParameterInfo.head`, so the factory must find the output layer

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "update_step" in vars(cls):
            raise TypeError(f"{cls.__name__}.update_step would never run: a tf_optim class defines a `rule`.")
        if cls.build is not Optimizer.build:
            cls.build = atomic_build(cls.build)  # type: ignore[method-assign]

    def __init__(self, learning_rate: Any, *args: Any, **kwargs: Any) -> None:
        kind = type(self).__name__
        positional = [name for name in POSITIONAL if name != "weight_decay" or "weight_decay" not in self.defaults]
        if len(args) > len(positional) or set(positional[: len(args)]) & set(kwargs):
            raise TypeError(f"{kind} got too many positional arguments, or one of them again by keyword.")
        kwargs.update(zip(positional, args, strict=False))
        name, groups = kwargs.pop("name", None), kwargs.pop("groups", None)
        if not isinstance(name, str | None):
            raise TypeError(f"`name` must be a string; got {name!r}.")
        ranges = self._all_ranges()
        for argument in kwargs:
            if argument not in ranges:
                known = ["learning_rate", *ranges, "groups", "name"]
                raise TypeError(unknown(f"argument of {kind}:", argument, known))
        given = {**{setting: default for setting, (_, default) in COMMON.items()}, **self.defaults, **kwargs}
        settings = {name: scheduled.checked_setting(name, ranges[name], value) for name, value in given.items()}
        if missing := [setting for setting in ranges if setting not in settings]:
            raise TypeError(f"{kind} has {missing} in its `ranges`, but its constructor passes on no value.")
        rate = rates.checked_rate("learning_rate", learning_rate)

        groups = group_configs.parse(groups, self, rate)
        self._check_all(settings, groups)
        with common_name():  # Keras gets a callable so that it makes no rate variable: ours is float64
            super().__init__(learning_rate=lambda: 0.0, name=name)
        for setting in COMMON:
            self.__dict__.pop(setting, None)
        warn_if_fit_cannot_work()
        self._adopt_state(OptimizerState(self.name, registry.algorithm_of(self), settings, rate, groups))

    @classmethod
    def _all_ranges(cls) -> dict[str, Range]:
        return {**{name: kind for name, (kind, _) in COMMON.items()}, **cls.ranges}

    def check_settings(self, h: Settings) -> None:
        """Raises for a combination that the algorithm cannot honour. Subclasses add their own."""
        kind, rule = type(self).__name__, self.rule
        if h.lazy and rule.rowwise is False:
            raise ValueError(f"{kind} cannot be `lazy`: each row's update depends on the other rows.")
        if h.catch_up and rule.drift is None:
            raise ValueError(
                f"{kind} cannot `catch_up`: it has no closed form for the steps that a row has missed. Give the tables "
                f"a group whose `optimizer` is one of {', '.join(registry.list_optimizers(catch_up=True))}."
            )
        if h.catch_up and h.weight_decay and h.weight_decay_mode == "l2":
            raise ValueError(
                "`catch_up` cannot make up for L2 decay: it gives every row a gradient in every step, so the missed "
                'steps have no closed form. Pass `weight_decay_mode="decoupled"`, or no `weight_decay`.'
            )
        if h.cautious and (rule.decays_inside or not rule.steps):
            raise ValueError(f"{kind} cannot be `cautious`: its update is not a step that could be masked.")
        if rule.evaluate and (h.use_ema or h.swa_start is not None or h.lookahead_steps):
            raise ValueError(f"{kind} averages by itself; it takes no `use_ema`, `swa_start` or `lookahead_steps`.")

    def _check_all(self, settings: Mapping[str, Any], groups: ParameterGroups) -> None:
        check_combination(settings)
        self.check_settings(Settings(**settings))
        groups.check_settings(settings, self.check_settings)

    # Settings are attributes, as in Keras. Setting one takes effect, also in a traced step, or raises.

    def __getattr__(self, name: str) -> Any:
        state = self.__dict__.get("_opt_state")
        if state is not None and name in state.settings:
            value = weakened(scheduled.value_at(state.settings[name], state.scalars["iteration"]))
            return value or state.settings["catch_up"] if name == "lazy" else value
        if name == "_model_variables_moving_average":
            raise ValueError("With a tf_optim optimizer, use tf_optim.callbacks.AveragedWeights for SwapEMAWeights.")
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        state = self.__dict__.get("_opt_state")
        if state is not None and name == "learning_rate":
            set_learning_rate(state, value)
        elif state is not None and name in state.settings:
            settings = {**state.settings, name: scheduled.checked_setting(name, self._all_ranges()[name], value)}
            if name == "lazy" and settings["catch_up"] and not value:
                raise ValueError("`lazy` cannot be turned off while `catch_up` is on.")
            if settings != state.settings:
                self._check_all(settings, state.groups)
                change_settings(state, name, settings)
        else:
            super().__setattr__(name, value)

    def __dir__(self) -> Iterable[str]:
        return [*super().__dir__(), *self._opt_state.settings]

    @property
    def learning_rate(self) -> Any:
        """A float64 variable, or the current value of the schedule or callable.

        A float64 rate takes the type of the tensor that it is multiplied with.
        """
        return weakened(self._opt_state.learning_rate())

    @property
    def iterations(self) -> Any:
        """The update steps taken: skipped steps and unfinished accumulations do not count."""
        calls, accumulation = self._opt_state.scalars["iteration"], self._opt_state.accumulation_steps
        return calls if accumulation == 1 else tf.convert_to_tensor(calls) // accumulation

    @property
    def skipped_steps(self) -> keras.Variable:
        """The calls of `apply` that were skipped because a gradient was not finite."""
        return self._opt_state.scalars["skipped_steps"]

    # Training. AutoGraph would rewrite the whole package on a first call from the user's `tf.function`.

    @tf.autograph.experimental.do_not_convert
    def build(self, variables: Iterable[Any]) -> None:
        """Creates state for those of `variables` that have none. It can be called again, with more."""
        building.build(self._opt_state, list(variables))
        self.built = True

    @tf.autograph.experimental.do_not_convert
    def apply(self, grads: Sequence[Any], trainable_variables: Sequence[Any] | None = None) -> None:
        """One step. A gradient is a tensor, an array, `tf.IndexedSlices` or None."""
        self._apply_with_loss_scale(grads, trainable_variables)

    def _apply_with_loss_scale(
        self, grads: Iterable[Any], variables: Any, loss_scale: DynamicLossScale | None = None
    ) -> None:
        state, grads = self._opt_state, list(grads)
        if variables is None and grads and not (variables := state.default_variables()):
            raise ValueError("`apply(grads)` needs variables: pass them too, or call `build(variables)` first.")
        variables = [] if variables is None else list(variables)
        given, checks = checked_gradients(grads, variables)
        if not given:
            return
        if state.partly_restored:
            raise RuntimeError(PARTLY_RESTORED)
        if not self.built:
            self.build(variables)  # a subclass's too, which Keras calls only once
        if any(key(variable) not in state.parameters for variable in variables):
            building.build(state, variables)
        replay_missed_steps(state)
        if len(given) < len(variables):
            missing = [path_of(variable) for variable in variables if key(variable) not in given]
            state.warn_once(f"Gradients do not exist for variables {missing}; they are not updated.")
        self.built, state.applied, state.applied_in_branch = True, True, in_branch()
        # An empty variable has nothing to update, and a mean over it would put NaN into its state.
        gradients = {state.parameters[own]: g for own, g in given.items() if state.parameters[own].config.size}
        lacks_float64 = not all(devices.has_float64(parameter.value.device) for parameter in gradients)
        with devices.float64_on_host(lacks_float64), tf.control_dependencies(checks + checked_schedules(state)):
            step = functools.partial(apply_step, state, state.learning_rates(), loss_scale)
            run_on_replicas(state.strategy, gradients, step)

    @tf.autograph.experimental.do_not_convert
    def apply_gradients(self, grads_and_vars: Iterable[tuple[Any, Any]]) -> keras.Variable:
        pairs = list(grads_and_vars)
        self.apply([gradient for gradient, _ in pairs], [variable for _, variable in pairs])
        return self._opt_state.scalars["iteration"]

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        """Exempts variables or layers, and whatever a regular expression finds in a variable's or layer's name.

        Calls add up, and they take effect after `build` too.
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
    ) -> None:
        """Tells a new optimizer of its model, or of the only variables that it may train. See `create_optimizer`."""
        if self._opt_state.parameters:
            raise ValueError("A model can only be attached before the optimizer is built.")
        decay = LayerDecay(layer_decay, layer_decay_min_scale, blocks)
        self._opt_state.groups.attach(model, variables, filter_bias_and_bn, decay, no_weight_decay)

    def reset_state(self) -> None:
        """Forgets all steps and loaded state, and goes back to the rate that was last given to the optimizer."""
        detached(self._opt_state.reset)

    def fresh_copy(self, learning_rate: float | None = None) -> Optimizer:
        """The same settings and groups, without state.

        With `learning_rate`, the copy has that rate, and every group's rate but 0 follows it when it changes.
        """
        config = self._config(plain=False)
        if learning_rate is not None:
            groups = config["groups"] and group_configs.following_the_rate(config["groups"])
            config.update(learning_rate=learning_rate, groups=groups)
        return type(self).from_config(config)

    # Averaged weights

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        """Brings all rows up to date under `catch_up`, and leaves the averaged weights, if any, in the variables.

        `fit` calls this when it ends.
        """
        state = self._opt_state
        warn_if_stuck(state, finalizing=True)
        bad_rows.warn(state)
        if var_list:
            building.claim_deferred(state, var_list)
        evaluation.finalize(state, [state.parameters[key(v)] for v in var_list if key(v) in state.parameters])

    @contextlib.contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """The model holds the averaged weights inside the block, and its training weights again after it."""
        if self.has_averaged_weights:
            building.claim_deferred(self._opt_state, None)
        swapped_before = evaluation.is_swapped(self._opt_state)
        try:
            self.swap_in_averaged_weights()
            yield
            if not swapped_before:
                self.swap_out_averaged_weights()
        except BaseException:  # `finally` would miss an interrupt that comes as it begins
            if not swapped_before:
                self.swap_out_averaged_weights()
            raise

    @property
    def has_averaged_weights(self) -> bool:
        """Whether the optimizer keeps a weight average, or has an algorithm that does."""
        return evaluation.keeps_average(self._opt_state)

    def swap_in_averaged_weights(self, variables: Sequence[Any] | None = None) -> bool:
        """The start of an `averaged_weights` block. Returns False if the model held the averaged weights already.

        An optimizer whose state was loaded before `build` needs the `variables`, unless it comes from the factory.
        """
        if not self.has_averaged_weights:
            raise ValueError(evaluation.NO_AVERAGE)
        building.claim_deferred(self._opt_state, variables)
        return evaluation.swap_in(self._opt_state)

    def swap_out_averaged_weights(self) -> None:
        """The end of an `averaged_weights` block."""
        evaluation.swap_out(self._opt_state)

    def use_training_weights(self, variables: Sequence[Any] | None = None) -> None:
        """Takes averaged weights out of the model again, where the training weights were kept or can be rebuilt.

        A custom loop calls this after loading a checkpoint that was saved with averaged weights in place.
        `variables` are as for `swap_in_averaged_weights`.
        """
        building.claim_deferred(self._opt_state, variables)
        evaluation.resume(self._opt_state)

    # Looking inside

    def plan(self) -> list[dict[str, Any]]:
        """For each variable, as plain data: its group, its settings, and how and where its state is kept."""
        return plan.describe(self._opt_state)

    def summary(self, print_fn: Callable[[str], Any] = print) -> None:
        """Prints `plan()` as a table, with a row for the variables that are trained alike, and the totals by device."""
        summary.show(f"{type(self).__name__} ({self.name})", self.plan(), print_fn)

    def set_monitoring(self, enabled: bool) -> None:
        """Whether steps that are traced or run eagerly from now on measure themselves for `monitor_logs`."""
        self._opt_state.set_monitoring(enabled)

    def monitor_logs(self) -> dict[str, float]:
        """The logs of `callbacks.OptimizerMonitor` for the steps since the last call; none without monitoring."""
        state = self._opt_state
        if state.monitor is None:
            return {}
        logs = state.monitor.drain(sorted({parameter.options.group for parameter in state.parameters.values()}))
        return {**logs, "skipped_steps": state.scalars.values()["skipped_steps"]}

    # Saving

    def _config(self, plain: bool) -> dict[str, Any]:
        """Unless it is to be `plain` data, it holds schedules and functions as they are."""
        state = self._opt_state
        serialize: Callable[..., Any] = rates.serialize if plain else lambda rate, name=None: rate
        rate = state.scalars.values()["learning_rate"] if state.rate_is_number else serialize(state.rate)
        groups = group_configs.to_config(state.groups, serialize, restored=bool(state.deferred), plain=plain)
        settings = scheduled.to_config(state.settings, serialize)
        return {"name": state.name, "learning_rate": rate, **settings, "groups": groups}

    def get_config(self) -> dict[str, Any]:
        return self._config(plain=True)

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: dict[str, Any] | None = None) -> Optimizer:
        try:
            config = dict(config)
            with keras.saving.custom_object_scope(custom_objects or {}):
                # A subclass's constructor must get schedules, not their configs.
                names = config.keys() & {"learning_rate", "weight_decay", *cls.ranges}
                config.update({name: rates.deserialize(config[name], name) for name in names})
                return registry.class_for_config(cls, config)(**config)
        except TypeError as error:
            raise InvalidConfigError(error) from error

    def __reduce__(self) -> tuple[Any, ...]:
        state: dict[str, Any] = {}
        self.save_own_variables(state)
        # Pickle takes schedules and functions as they are, whether or not Keras could serialize them.
        return type(self).from_config, (self._config(plain=False),), state
