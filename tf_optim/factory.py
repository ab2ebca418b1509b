"""`create_optimizer`: a name, a model and a recipe's numbers in, one optimizer out."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from . import algorithms  # noqa: F401  (fills the registry)
from .arguments import FLAG, FRACTION, NON_NEGATIVE, POSITIVE, unknown
from .optimizer import Optimizer
from .rates import checked_rate
from .registry import BUILT_IN, REGISTRY
from .structure.variables import distinct, is_layer, is_variable, path_of

# mindcv's "sgd" is torch's: the rate stays outside the buffer, unlike in the class SGD.
_ALIASES = {"sgd": "momentum", "nesterov": "momentum"}
_OWN_SPELLING = {"learning_rate": "lr", "loss_scale_factor": "loss_scale"}


def _split_params(given: Any, groups: Any) -> tuple[Any, list[Any] | None, Any]:
    """The model, the list of variables that may be trained, and the groups."""
    if is_layer(given):
        return given, None, groups
    message = "`model_or_params` must be a model, a layer, a list of variables or a list of groups"
    if is_variable(given) or isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        raise TypeError(f"{message}; got {type(given).__name__}.")
    items = list(given)
    if not items:
        raise ValueError(f"{message}; got an empty list. For a model that is not built yet, pass the model.")
    if all(isinstance(item, Mapping) for item in items):
        if groups is not None:
            raise ValueError("`model_or_params` is a list of groups already; `groups` cannot be given too.")
        return None, [], items
    for item in items:
        if not is_variable(item):
            raise TypeError(f"{message}; got {item!r} in a list of variables.")
    unique = distinct(items)
    if len(unique) < len(items):
        twice = next(item for i, item in enumerate(items) if len(distinct(items[: i + 1])) <= i)
        raise ValueError(f"`model_or_params` lists the variable {path_of(twice)} twice.")
    return None, items, groups


def _warn_of_inherited_l2(opt: str, weight_decay: float, groups: Any) -> None:
    for group in groups if isinstance(groups, list | tuple) else ():
        chosen = group.get("optimizer")
        registration = REGISTRY.get(str(getattr(chosen, "__name__", chosen)).strip().lower())
        inherits = "weight_decay_mode" not in group and group.get("weight_decay", weight_decay)
        if registration and inherits and registration.factory.get("weight_decay_mode") != "l2":
            warnings.warn(
                f"The group with {registration.cls.__name__} inherits L2 weight decay from {opt!r}. Give it a "
                '`weight_decay_mode`: "decoupled" is usual for that algorithm.',
                stacklevel=3,
            )


def create_optimizer(
    model_or_params: Any,
    opt: str = "adam",
    lr: Any = 1e-3,
    weight_decay: float = 0.0,
    momentum: float = 0.9,
    nesterov: bool = False,
    filter_bias_and_bn: bool = True,
    loss_scale: float = 1.0,
    *,
    groups: Any = None,
    layer_decay: float | None = None,
    blocks: Any = None,
    eps: float | None = None,
    layer_decay_min_scale: float | None = None,
    no_weight_decay: Any = None,
    **kwargs: Any,
) -> Optimizer:
    """Creates an optimizer by name.

    The names sgd, momentum, nesterov, adam, adamw, lion, rmsprop, adagrad and lamb give mindcv's numbers, which
    are not always those of the Keras class of the same name: see docs/groups.md.

    Args:
        model_or_params: a model or layer, which is held weakly and may be built or unfrozen later; or a list of
            variables or of groups, beyond which nothing may be trained.
        opt: a name from `list_optimizers()` in any letter case, or "nesterov".
        lr: a number, a schedule, a callable, or a list with one rate for each step.
        weight_decay: L2 or decoupled as is usual for `opt`; `weight_decay_mode` overrides that.
        momentum: for the optimizers that have one.
        nesterov: for the optimizers that have it.
        filter_bias_and_bn: no decay for biases, norms, position tables, class tokens and whatever has rank 0 or 1.
        loss_scale: a fixed factor by which `fit` multiplies the loss and `apply` divides the gradient.
        groups: dicts that give some variables their own settings.
        layer_decay: each depth's rate is this times that of the next one toward the head.
        blocks: the depths for `layer_decay`, from the input to the head, each given like a group's `params`.
        eps: the optimizer's ε.
        layer_decay_min_scale: a floor for layer decay's factor. Without one, a factor below 1e-4 warns.
        no_weight_decay: further variables without decay, given like a group's `params`.
        **kwargs: go to the class.
    """
    if not isinstance(opt, str):
        raise TypeError(f"`opt` must be an optimizer's name; got {opt!r}.")
    name = opt.strip().lower()
    if name not in REGISTRY and name not in _ALIASES:
        raise ValueError(unknown("`opt`", opt, sorted({*REGISTRY, *_ALIASES})))
    registration = BUILT_IN[_ALIASES[name]] if name in _ALIASES else REGISTRY[name]
    cls = registration.cls
    for theirs, ours in _OWN_SPELLING.items():
        if theirs in kwargs:
            raise TypeError(f"`create_optimizer` takes `{theirs}` as `{ours}`.")

    recipe = {
        "momentum": FRACTION.check("momentum", momentum),
        "nesterov": FLAG.check("nesterov", nesterov) or name == "nesterov",
    }
    if name == "sgd" and nesterov and not momentum:
        raise ValueError("`nesterov=True` needs a `momentum` above 0.")
    arguments = {**registration.factory, **{key: value for key, value in recipe.items() if key in cls.ranges}}
    if eps is not None:
        spelling = next((key for key in ("epsilon", "epsilon_1") if key in cls.ranges), None)
        if spelling is None:
            raise ValueError(f"`eps={eps!r}` has no meaning for {name}, which has no ε.")
        if spelling in kwargs:
            raise ValueError(f"Give `eps` or `{spelling}`, not both.")
        arguments[spelling] = NON_NEGATIVE.check("eps", eps)
    if POSITIVE.check("loss_scale", loss_scale) != 1:
        arguments["loss_scale_factor"] = loss_scale

    model, listed, groups = _split_params(model_or_params, groups)
    optimizer: Optimizer = cls(
        checked_rate("lr", lr), weight_decay=weight_decay, groups=groups, **{**arguments, **kwargs}
    )
    if arguments.get("weight_decay_mode") == "l2" and "weight_decay_mode" not in kwargs:
        _warn_of_inherited_l2(name, weight_decay, groups)
    optimizer.attach_model(
        model,
        listed,
        filter_bias_and_bn=filter_bias_and_bn,
        layer_decay=layer_decay,
        blocks=blocks,
        layer_decay_min_scale=layer_decay_min_scale,
        no_weight_decay=no_weight_decay,
    )
    return optimizer
