"""The base class: the surface that Keras and users see."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import keras
import tensorflow as tf

from . import plan, rates
from .arguments import COMMON, PER_GROUP, POSITIONAL, Number, Range, check_combination, unknown
from .core import Core
from .engine import averages
from .engine.recipe import Algorithm
from .engine.variables import common_name
from .groups import Grouping
from .rule import Rule, Settings
from .saving import weights as weight_lists
from .saving.checkpoint import CheckpointState
from .saving.keeper import warn_of_other_state
from .saving.snapshot import MANIFEST, Snapshot


@functools.cache
def _algorithm(rule: Rule, ranges: tuple[tuple[str, Range], ...]) -> Algorithm:
    numbers = {name: kind for name, kind in ranges if isinstance(kind, Number) and not kind.static}
    return Algorithm(
        rule,
        numbers=tuple(name for name, kind in numbers.items() if not kind.decay),
        decays=tuple(name for name, kind in numbers.items() if kind.decay),
        options=tuple(name for name, _ in ranges if name not in numbers),
    )


class Optimizer(keras.optimizers.Optimizer):
    """A Keras optimizer that runs its class's `rule` on the engine.

    Every class takes Keras's base arguments (`weight_decay`, `clipnorm`, `clipvalue`, `global_clipnorm`,
    `use_ema`, `ema_momentum`, `ema_overwrite_frequency`, `loss_scale_factor`, `gradient_accumulation_steps`,
    `name`) and these:

    Args:
        groups: dicts that give some variables their own settings. `params` holds variables, layers or glob
            patterns on `variable.path`.
        lazy: rows that a sparse gradient does not list keep their weights and state.
        weight_decay_mode: "decoupled" shrinks the weights; "l2" adds `weight_decay * w` to the gradient.
        grad_centralization: subtracts each output unit's mean gradient.
        skip_nonfinite: a step with a NaN or infinite gradient changes nothing and counts in `skipped_steps`.
        state_dtype: "bfloat16" halves the state, with stochastic rounding.
        shard_state: under `MirroredStrategy`, keeps each piece of state on one replica only.
        jit_compile: False runs the update without XLA, for debugging.
        adaptive_clip: limits each unit's gradient norm to this multiple of its weights' norm.
        cautious: drops the parts of a step that go up the gradient.
        lookahead_steps, lookahead_alpha: Lookahead's period, and the step of its slow weights.
        swa_start, swa_frequency: keeps an equally weighted average of the weights after that many steps.
    """

    rule: ClassVar[Rule]
    ranges: ClassVar[Mapping[str, Range]] = {}  # of the algorithm's own settings
    defaults: ClassVar[Mapping[str, Any]] = {}  # for common arguments, where they differ from the usual

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "update_step" in vars(cls):
            raise TypeError(f"{cls.__name__}.update_step would never run: a tf_optim class defines a `rule`.")

    def __init__(self, learning_rate: Any, *args: Any, **kwargs: Any) -> None:
        kind = type(self).__name__
        positional = [name for name in POSITIONAL if name != "weight_decay" or "weight_decay" not in self.defaults]
        if len(args) > len(positional) or set(positional[: len(args)]) & set(kwargs):
            raise TypeError(f"{kind} got too many positional arguments, or one of them again by keyword.")
        kwargs.update(zip(positional, args, strict=False))
        name, groups = kwargs.pop("name", None), kwargs.pop("groups", None)
        ranges = self._all_ranges()
        for argument in kwargs:
            if argument not in ranges:
                known = ["learning_rate", *ranges, "groups", "name"]
                raise TypeError(unknown(f"argument of {kind}:", argument, known))
        given = {**{key: default for key, (_, default) in COMMON.items()}, **self.defaults, **kwargs}
        settings = {key: ranges[key].check(key, value) for key, value in given.items()}
        rate = rates.checked_rate("learning_rate", learning_rate)

        shared = self.rule.reduction.settings if self.rule.reduction else ()
        per_group = {key: ranges[key] for key in (*PER_GROUP, *self.ranges) if key not in shared}
        grouping = Grouping.parse(groups, per_group, rate)
        self._check_all(settings, grouping)
        with common_name():  # Keras gets a callable so that it makes no rate variable: ours is float64
            super().__init__(learning_rate=lambda: 0.0, name=name)
        algorithm = _algorithm(self.rule, tuple(self.ranges.items()))
        for key in COMMON:
            self.__dict__.pop(key, None)
        core = Core(self._registered_name(), self.name, algorithm, settings, rate, grouping)
        self.__dict__.update(core=core, _checkpoint_state=CheckpointState(core.snapshot, core.restore))

    core: Core

    @classmethod
    def _all_ranges(cls) -> dict[str, Range]:
        return {**{name: kind for name, (kind, _) in COMMON.items()}, **cls.ranges}

    @classmethod
    def _registered_name(cls) -> str:
        """The nearest class of this package, so that a user's subclass shares its saved state."""
        own = [c for c in cls.__mro__ if c.__module__.startswith("tf_optim.algorithms")]
        return (own[0] if own else cls).__name__

    def check_settings(self, h: Settings) -> None:
        """Raises for a combination that the algorithm cannot honour. Subclasses add their own."""
        kind, rule = type(self).__name__, self.rule
        if h.lazy and not rule.rowwise:
            raise ValueError(f"{kind} cannot be `lazy`: each row's update depends on the other rows.")
        if h.cautious and (rule.decays_inside or not rule.steps):
            raise ValueError(f"{kind} cannot be `cautious`: its update is not a step that could be masked.")
        if rule.evaluate and (h.use_ema or h.swa_start is not None or h.lookahead_steps):
            raise ValueError(f"{kind} averages by itself; it takes no `use_ema`, `swa_start` or `lookahead_steps`.")

    def _check_all(self, settings: Mapping[str, Any], grouping: Grouping) -> None:
        check_combination(settings)
        for overrides in ({}, *(group.settings for group in grouping.groups)):
            self.check_settings(Settings(**{**settings, **overrides}))

    # Settings are attributes, as in Keras. Setting one takes effect, also in a traced step, or raises.

    def __getattr__(self, name: str) -> Any:
        core = self.__dict__.get("core")
        if core is not None and name in core.store.settings:
            return core.store.settings[name]
        if name == "_model_variables_moving_average":
            raise ValueError("With a tf_optim optimizer, use tf_optim.callbacks.AveragedWeights for SwapEMAWeights.")
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        core = self.__dict__.get("core")
        if core is not None and name == "learning_rate":
            core.set_rate(value)
        elif core is not None and name in core.store.settings:
            settings = {**core.store.settings, name: self._all_ranges()[name].check(name, value)}
            if settings != core.store.settings:
                self._check_all(settings, core.grouping)
                core.configure(name, settings)
        else:
            super().__setattr__(name, value)

    def __dir__(self) -> Iterable[str]:
        return [*super().__dir__(), *self.core.store.settings]

    @property
    def learning_rate(self) -> Any:
        """A float64 variable, or the current value of the schedule or callable."""
        return self.core.current_rate()

    @property
    def iterations(self) -> Any:
        """The real steps taken: skipped steps and unfinished accumulations do not count."""
        calls, accumulation = self.core.store.scalars["iteration"], self.core.store.accumulation
        return calls if accumulation == 1 else calls.value // accumulation

    @property
    def skipped_steps(self) -> keras.Variable:
        """The calls of `apply` that were skipped because a gradient was not finite."""
        return self.core.store.scalars["skipped_steps"]

    @property
    def variables(self) -> list[keras.Variable]:
        """The step count, the rate if it is a number, then the state, variable by variable."""
        core = self.core
        names = ["iteration", *["learning_rate"] * core.fixed_rate, *core.store.pooled]
        scalars = [core.store.scalars[name] for name in names]
        return [*scalars, *core.store.slot_variables(), *core.keeper.waiting_variables()]

    # Training. AutoGraph would rewrite the whole engine on a first call from the user's `tf.function`.

    @tf.autograph.experimental.do_not_convert
    def build(self, variables: Iterable[Any]) -> None:
        """Creates state for those of `variables` that have none. It can be called again, with more."""
        self.core.build(list(variables))
        self.built = True

    @tf.autograph.experimental.do_not_convert
    def apply(self, grads: Sequence[Any], trainable_variables: Sequence[Any] | None = None) -> None:
        """One step. A gradient is a tensor, an array, `tf.IndexedSlices` or None."""
        self.core.apply(grads, trainable_variables)
        self.built = self.built or bool(self.core.store.entries)

    @tf.autograph.experimental.do_not_convert
    def apply_gradients(self, grads_and_vars: Iterable[tuple[Any, Any]]) -> keras.Variable:
        pairs = list(grads_and_vars)
        self.apply([gradient for gradient, _ in pairs], [variable for _, variable in pairs])
        return self.core.store.scalars["iteration"]

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        """Exempts variables or layers, and whatever a regular expression finds in a variable's or layer's name.

        Calls add up, and they take effect after `build` too.
        """
        self.core.grouping.exclude(var_list, var_names)
        self.core.refresh()

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        """Leaves the averaged weights, if there are any, in the variables. `fit` calls this when it ends."""
        self.core.finalize(var_list)

    @contextlib.contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """The model holds the averaged weights inside the block, and its training weights again after it."""
        averages.require(self.core.store)
        self.core.claim_loaded_state(self.core.default_variables())
        swapped = averages.swap_in(self.core.store)
        try:
            yield
        finally:
            if swapped:
                averages.swap_out(self.core.store)

    def use_training_weights(self) -> None:
        """Takes averaged weights out of the model again, where the training weights were kept or can be rebuilt.

        A custom loop calls this after loading a checkpoint that was saved with averaged weights in place.
        """
        self.core.claim_loaded_state(self.core.default_variables())
        averages.resume(self.core.store)

    def reset_state(self) -> None:
        """Forgets all steps and loaded state, and goes back to the rate that was last given to the optimizer."""
        self.core.reset()

    # Looking inside

    def plan(self) -> list[dict[str, Any]]:
        """For each variable, as plain data: its group, its settings, and how and where its state is kept."""
        return plan.describe(self.core)

    def summary(self, print_fn: Callable[[str], Any] = print) -> None:
        """Prints each group's variables, weights, rate, decay and state memory, and the totals by device."""
        print_fn(plan.render(f"{type(self).__name__} ({self.name})", self.plan()))

    # Saving

    def get_config(self) -> dict[str, Any]:
        return self.core.config(rates.serialize)

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: dict[str, Any] | None = None) -> Optimizer:
        config = dict(config)
        with keras.saving.custom_object_scope(custom_objects or {}):
            if "learning_rate" in config:
                config["learning_rate"] = rates.deserialize(config["learning_rate"])
            return cls(**config)

    def get_weights(self) -> list[Any]:
        """The state as arrays, in the order of `variables`, and the same for any number of replicas."""
        return weight_lists.to_weights(self.core.snapshot())

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Takes the list from `get_weights`, matched by variable; any other list is taken by position."""
        snapshot = weight_lists.from_weights(weights, self.core.keeper.take(self.core.fixed_rate))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Loading the optimizer's state replaced")
            self.core.restore(snapshot)

    def save_own_variables(self, store: Any) -> None:
        self.core.snapshot().write(store)

    def load_own_variables(self, store: Any) -> None:
        keys = list(store.keys())
        if MANIFEST in keys:
            self.core.restore(Snapshot.read(store))
        elif keys:
            warn_of_other_state(f"one with {len(keys)} variables", type(self).__name__)

    def __reduce__(self) -> tuple[Any, ...]:
        state: dict[str, Any] = {}
        self.save_own_variables(state)
        # Pickle takes schedules and functions as they are, whether or not Keras could serialize them.
        return type(self).from_config, (self.core.config(lambda rate: rate),), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.load_own_variables(state)

    def _lookup_dependency(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """TensorFlow asks for each object in a checkpoint by name, and would pass over Keras's in silence."""
        if "core" not in self.__dict__:  # Keras's constructor is tracking its own attributes
            return super()._lookup_dependency(name, *args, **kwargs)
        if other := {"_iterations": "one of Keras's", "loss_scale_dynamic_scale": "a LossScaleOptimizer"}.get(name):
            warn_of_other_state(other, type(self).__name__)
        return self._trackable_children().get(name)

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        """What TensorFlow saves: the matched state for a checkpoint, live variables for a SavedModel."""
        if save_type == "checkpoint":
            return {"state": self._checkpoint_state}
        store = self.core.store
        trained = [entry.variable for entry in store.entries.values()]
        live = [*store.scalars.variables.values(), *store.slot_variables(), *trained]
        return {f"variable_{i}": v for i, v in enumerate([*live, store.table]) if v is not None}
