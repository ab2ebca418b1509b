"""The tf_optim class and arguments that compute what a Keras optimizer does."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras

from tf_optim._keras.convert.state import SLOTS, calls_of
from tf_optim._keras.multi_optimizer import GROUPS_EXAMPLE
from tf_optim._structure.names import guess
from tf_optim._structure.variables import path_of
from tf_optim.algorithms.muon import QUINTIC
from tf_optim.arguments import COMMON
from tf_optim.arguments.common import DEFAULTS, PER_GROUP
from tf_optim.optimizer import Optimizer
from tf_optim.registry import BUILT_IN, OptimizerClass, Registration
from tf_optim.rule import ParameterInfo

Predicate = Callable[[Any], bool]

_WHOLE_OPTIMIZER = [name for name in COMMON if name not in PER_GROUP]
_SPARSE = ("lazy", "catch_up")
_MUON_RMS = 0.2  # of a step with `scaling="match_adamw"`


@dataclass
class Call:
    """A constructor call. Each group's `params` is a predicate."""

    cls: OptimizerClass
    arguments: dict[str, Any]
    groups: list[dict[str, Any]] | None = None  # None: all variables are trained alike
    all_grouped: bool = False  # no variable is left to the default group

    def create(self, variables: Sequence[Any] | None, overrides: Mapping[str, Any]) -> Optimizer:
        """Creates the optimizer.

        With groups and `variables` it trains no others, since those would not know their place.
        """
        groups = [{**group, **self._overrides_for(group, overrides)} for group in self.groups or ()]
        if variables is not None:
            listed = [
                {**group, "params": list(filter(group["params"], variables))} for group in groups
            ]
            groups = [group for group in listed if group["params"]]
        if self.groups and "groups" in overrides:
            raise ValueError(
                "`groups` cannot be overridden, because this optimizer is converted to groups."
            )
        taken = {key for key in _SPARSE if any(group.get(key) for group in groups)}
        for_optimizer = {
            key: value
            for key, value in overrides.items()
            if key not in taken or _supports(self.cls, key)
        }
        optimizer: Optimizer = self.cls(
            **{**self.arguments, **({"groups": groups} if groups else {}), **for_optimizer}
        )
        if self.groups is not None and variables is not None:
            optimizer.attach_model(
                None, variables, filter_bias_and_bn=False, layer_decay=None, blocks=None
            )
        return optimizer

    def _overrides_for(
        self, group: Mapping[str, Any], overrides: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Returns the overrides that a group gets: all that groups can have, but a sparse one only
        where it is supported.
        """
        cls = group.get("optimizer", self.cls)
        given = {key: overrides[key] for key in PER_GROUP if key in overrides}
        return {
            key: value and _supports(cls, key) if key in _SPARSE else value
            for key, value in given.items()
        }


def _supports(cls: OptimizerClass, sparse_option: str) -> bool:
    return Registration(cls, kind="").capabilities[sparse_option]


def _source(name: str, config: Mapping[str, Any], *keys: str) -> str:
    """Returns a call as a user would type it."""
    arguments = []
    for key in keys:
        value = config[key] or 0
        arguments.append(f"{key}=schedule" if callable(value) else f"{key}={value:.6g}")
    return f"`tf_optim.{name}({', '.join(arguments)})`"


def _config(theirs: Any) -> dict[str, Any]:
    config: dict[str, Any] = theirs.get_config()
    if not isinstance(theirs._learning_rate, keras.Variable):
        config["learning_rate"] = theirs._learning_rate
    # Keras reads 0 as "off", and ignores the overwrite frequency of an average that it does not
    # keep.
    for key in (
        "clipnorm",
        "clipvalue",
        "global_clipnorm",
        "gradient_accumulation_steps",
        "ema_overwrite_frequency",
    ):
        config[key] = config[key] or None
    if not config["use_ema"]:
        config["ema_overwrite_frequency"] = None
    return config


def call_for(theirs: Any, overrides: Mapping[str, Any]) -> Call:
    """Returns the call for an optimizer that has a single algorithm, as Keras sees it."""
    name = type(theirs).__name__
    if name not in (*SLOTS, "ScheduleFreeAdamW") or type(theirs) is not getattr(
        keras.optimizers, name, None
    ):
        raise TypeError(
            f"`from_keras` takes an instance of Keras 3's {', '.join(SLOTS)} or MultiOptimizer; "
            f"got {type(theirs).__module__}.{name}."
        )
    config = _config(theirs)
    moments = ("learning_rate", "beta_1", "beta_2", "epsilon", "weight_decay")
    if name == "ScheduleFreeAdamW":
        raise ValueError(
            "Keras's ScheduleFreeAdamW averages and decays the weights in another way than the "
            "paper, which tf_optim follows, so a run cannot be carried over. The nearest is "
            f"{_source(name, config, *moments, 'warmup_steps')}."
        )
    if name == "Lamb" and config["weight_decay"] and "weight_decay" not in overrides:
        raise ValueError(
            "Keras's Lamb decays the weights separately, and tf_optim's inside the trust ratio, as "
            f"the paper does. The nearest is {_source(name, config, *moments)}; to get that with "
            "the state carried over, call `from_keras(optimizer, "
            f"weight_decay={config['weight_decay']})`."
        )
    if name == "Adafactor":
        config["relative_step"] = True  # what Keras computes, whatever the flag says
    return _muon(theirs, config) if name == "Muon" else Call(BUILT_IN[name.lower()].cls, config)


def _muon(theirs: Any, config: Mapping[str, Any]) -> Call:
    """Returns the call for Keras's Muon.

    Its rate ratios leave the weight decay alone, which a group's `lr_scale` does not.
    """

    def differs(how: str) -> ValueError:
        nearest = _source("Muon", config, "learning_rate", "momentum", "weight_decay")
        return ValueError(
            f"This Muon of Keras's {how}, so it cannot be carried over. The nearest is {nearest}."
        )

    if (config["muon_a"], config["muon_b"], config["muon_c"]) != QUINTIC:
        raise differs("has other Newton-Schulz coefficients than tf_optim's")
    if not config.get("rms_rate") or not config["adam_lr_ratio"]:
        raise differs("has no `rms_rate` or no `adam_lr_ratio`")
    if theirs.built and not hasattr(theirs, "momentums"):
        raise differs("is from a version that keeps its state in another way")

    def is_matrix(variable: Any) -> bool:
        if theirs._should_use_adamw(variable):
            return False
        path = path_of(variable)
        shape = tuple(variable.shape)
        if ParameterInfo(path, shape, kind=guess(path, shape).kind).is_bias_or_norm:
            raise differs(
                f"orthogonalizes {path}, where tf_optim's gives AdamW to all biases and norms"
            )
        return True

    def scaled(scale: float, decay: float | None) -> dict[str, Any]:
        return {"lr_scale": scale, "weight_decay": (decay or 0.0) / scale}

    kept = ("name", "learning_rate", *COMMON, "momentum", "nesterov", "ns_steps")
    arguments = {
        **{key: config[key] for key in kept if key in config},
        "use_muon": True,
        "input_axes": 1,
    }
    adamw = {
        "name": "adamw",
        "params": lambda variable: not is_matrix(variable),
        "optimizer": BUILT_IN["adamw"].cls,
    }
    adamw.update(
        beta_1=config["adam_beta_1"], beta_2=config["adam_beta_2"], epsilon=config["epsilon"]
    )
    groups = [{**adamw, **scaled(config["adam_lr_ratio"], config["adam_weight_decay"])}]
    if rescaled := config["rms_rate"] != _MUON_RMS:
        groups += [
            {
                "name": "muon",
                "params": is_matrix,
                **scaled(config["rms_rate"] / _MUON_RMS, config["weight_decay"]),
            }
        ]
    return Call(BUILT_IN["muon"].cls, arguments, groups, all_grouped=rescaled)


def _cannot_merge(why: str) -> ValueError:
    return ValueError(
        f"This MultiOptimizer cannot become one optimizer: {why}. The nearest is one with "
        f"parameter groups, as in {GROUPS_EXAMPLE}."
    )


def _call_for_member(member: Any, overrides: Mapping[str, Any]) -> Call:
    if not isinstance(member, Optimizer):
        return call_for(member, overrides)
    groups = member._opt_state.groups
    if groups.groups or groups.layer_decay or member.catch_up or member.rule.reduction:
        raise _cannot_merge(
            f"{member.name} has groups, layer decay, `catch_up` or state that its variables share"
        )
    reads_layouts = member.rule.specialize or member.grad_centralization or member.adaptive_clip
    if reads_layouts and groups.model is not None:
        raise _cannot_merge(
            f"{member.name} depends on what `create_optimizer` has read from the model"
        )
    return Call(
        type(member),
        {key: value for key, value in member._config(plain=False).items() if key != "groups"},
    )


def _as_groups(call: Call, name: str, owns: Predicate) -> list[dict[str, Any]]:
    """Groups that train the variables which it `owns` as the `call` would."""
    rate = call.arguments["learning_rate"]
    shared = {
        "weight_decay": None,
        **{key: call.arguments[key] for key in PER_GROUP if key in call.arguments},
    }
    algorithm = {
        "optimizer": call.cls,
        **{key: call.arguments[key] for key in call.cls.ranges if key in call.arguments},
    }
    inner = call.groups or []
    rest = {"params": lambda variable: not any(group["params"](variable) for group in inner)}
    groups = []
    parts = inner if call.all_grouped else [*inner, rest]
    for group in parts:
        settings = {**shared, **({} if "optimizer" in group else algorithm), **group}
        scale = settings.pop("lr_scale", 1)
        if callable(rate) and scale != 1:
            raise _cannot_merge(f"{name} scales its schedule for some variables")
        settings.update(
            name="_".join(filter(None, [name, group.get("name")])),
            lr=rate if scale == 1 else rate * scale,
        )
        groups.append({**settings, "params": lambda x, picks=group["params"]: owns(x) and picks(x)})
    return groups


def call_for_multi(theirs: Any, overrides: Mapping[str, Any]) -> Call:
    """Returns the call for a `MultiOptimizer`.

    Its default optimizer becomes the optimizer, and each of the others a group.
    """
    owner_of = theirs._optimizer_map
    members = [member for member in theirs.optimizers if member.built or not theirs.built]
    if not members:
        raise ValueError(
            "Build the MultiOptimizer first: until then it cannot tell which optimizers it has."
        )
    members.sort(key=lambda member: member is not getattr(owner_of, "default_optimizer", None))
    if len(steps := {int(calls_of(member)) for member in members}) > 1:
        raise _cannot_merge(f"its members have taken different numbers of steps, {sorted(steps)}")
    main, *others = calls = [_call_for_member(member, overrides) for member in members]
    for key in _WHOLE_OPTIMIZER:
        values = [call.arguments.get(key, DEFAULTS[key]) for call in calls]
        if len(set(values)) > 1 and key not in overrides:
            raise _cannot_merge(
                f"`{key}` holds for a whole optimizer, and its members have the values {values}"
            )
    if others and main.arguments["global_clipnorm"] and "global_clipnorm" not in overrides:
        raise _cannot_merge(
            "`global_clipnorm` takes one norm over all groups, and its members each take their own"
        )

    def owns(member: Any) -> Predicate:
        return lambda variable: owner_of(variable) is member

    groups = [
        {**x, "params": lambda v, picks=x["params"]: owns(members[0])(v) and picks(v)}
        for x in main.groups or ()
    ]
    defaults = {
        key: DEFAULTS[key] for key in PER_GROUP if key != "weight_decay" and key in main.arguments
    }
    for index, (member, call) in enumerate(zip(members[1:], others, strict=True)):
        groups += [
            {**defaults, **group}
            for group in _as_groups(call, f"{member.name}_{index}", owns(member))
        ]
    return Call(main.cls, main.arguments, groups)
