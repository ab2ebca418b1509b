"""`create_optimizer`: a name, a model and a recipe's numbers in, one optimizer out."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from tf_optim import algorithms  # noqa: F401  (fills the registry)
from tf_optim._keras import lookups
from tf_optim._structure.variables import distinct, is_layer, is_variable, path_of
from tf_optim._utils.rates import checked_rate
from tf_optim._utils.scheduled import checked_setting
from tf_optim.arguments import FLAG, FRACTION, NON_NEGATIVE, POSITIVE, Number
from tf_optim.arguments.messages import unknown
from tf_optim.factory.recipes import with_numbers, without_betas
from tf_optim.optimizer import Optimizer
from tf_optim.registry import BUILT_IN, REGISTRY, Registration, default_rate, is_built_in

# mindcv's "sgd" is torch's: the rate stays outside the buffer, unlike in the class SGD.
_ALIASES = {"sgd": "momentum", "nesterov": "momentum"}
_OWN_SPELLING = {"learning_rate": "lr", "loss_scale_factor": "loss_scale"}
# With these classes, an argument that is left out has mindcv's default, so that its recipes carry
# over.
_MINDCV_CLASSES = (
    "Momentum",
    "Adam",
    "AdamW",
    "Lion",
    "RMSprop",
    "Adagrad",
    "Lamb",
    "Nadam",
    "Adan",
)
_MINDCV_DEFAULTS = {"lr": 1e-3, "weight_decay": 0.0, "momentum": 0.9, "nesterov": False}


class _Omitted(enum.Enum):
    """Marks an argument that was left out. `None` cannot: as a learning rate it is a mistake."""

    DEFAULT = enum.auto()

    def __repr__(self) -> str:
        return "DEFAULT"


DEFAULT: Any = _Omitted.DEFAULT


def _split_params(given: Any, groups: Any) -> tuple[Any, list[Any] | None, Any]:
    """Returns the model, the list of variables that may be trained, and the groups."""
    if is_layer(given):
        return given, None, groups
    message = "`model_or_params` must be a model, a layer, a list of variables or a list of groups"
    if is_variable(given) or isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        raise TypeError(f"{message}; got {type(given).__name__}.")
    items = list(given)
    if not items:
        raise ValueError(
            f"{message}; got an empty list. For a model that is not built yet, pass the model."
        )
    if all(isinstance(item, Mapping) for item in items):
        if groups is not None:
            raise ValueError(
                "`model_or_params` is a list of groups already; `groups` cannot be given too."
            )
        return None, [], items
    for item in items:
        if not is_variable(item):
            raise TypeError(f"{message}; got {item!r} in a list of variables.")
    unique = distinct(items)
    if len(unique) < len(items):
        twice = next(item for i, item in enumerate(items) if len(distinct(items[: i + 1])) <= i)
        raise ValueError(f"`model_or_params` lists the variable {path_of(twice)} twice.")
    return None, items, groups


def _as_given(name: str, allowed: Number, value: Any) -> Any:
    """Returns a checked number or schedule.

    A subclass's constructor must get the schedule itself.
    """
    checked = checked_setting(name, allowed, value)
    return getattr(checked, "schedule", checked)


def _check_keywords(kwargs: Mapping[str, Any], cls: Any) -> None:
    """Refuses an unknown argument. The class would suggest only its own for a misspelt one."""
    names = [*inspect.signature(create_optimizer).parameters, *inspect.signature(cls).parameters]
    known = [name for name in names if name not in ("model_or_params", "kwargs", *_OWN_SPELLING)]
    for name in kwargs:
        if name not in (*known, "decay"):  # which the class ignores with a warning, as Keras does
            raise ValueError(unknown(f"argument of {cls.__name__}:", name, known))


def _algorithm_of(group: Mapping[str, Any]) -> Registration | None:
    chosen = group.get("optimizer")
    return REGISTRY.get(str(getattr(chosen, "__name__", chosen)).strip().lower())


def _from_recipe(groups: Any, cls: Any) -> Any:
    """Returns the groups with a recipe's numbers and `betas` converted.

    The class refuses what is malformed.
    """
    if not isinstance(groups, list | tuple):
        return groups
    converted = []
    for group in groups:
        if isinstance(group, Mapping):
            registration = _algorithm_of(group)
            group = without_betas(with_numbers(group), registration.cls if registration else cls)
        converted.append(group)
    return converted


def _with_defaults(cls: Any, **arguments: Any) -> dict[str, Any]:
    """Returns the arguments that were given, and the defaults that the class would not supply."""
    is_mindcv_s = is_built_in(cls) and cls.__name__ in _MINDCV_CLASSES
    defaults = _MINDCV_DEFAULTS if is_mindcv_s else {"lr": default_rate(cls)}
    given = {name: with_numbers(value) for name, value in arguments.items() if value is not DEFAULT}
    return {**defaults, **given}


def _momentum_arguments(name: str, cls: Any, recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Checks `momentum` and `nesterov`, and returns those that the class has."""
    arguments = {}
    if "momentum" in recipe:
        arguments["momentum"] = _as_given("momentum", FRACTION, recipe["momentum"])
    if "nesterov" in recipe:
        arguments["nesterov"] = FLAG.check("nesterov", recipe["nesterov"]) or name == "nesterov"
    if name == "sgd" and recipe["nesterov"] and not recipe["momentum"]:
        raise ValueError("`nesterov=True` needs a `momentum` above 0.")
    return {key: value for key, value in arguments.items() if key in cls.ranges}


def create_optimizer(
    model_or_params: Any,
    opt: str = "adam",
    lr: Any = DEFAULT,
    weight_decay: Any = DEFAULT,
    momentum: Any = DEFAULT,
    nesterov: bool = DEFAULT,
    filter_bias_and_bn: bool = True,
    loss_scale: float = 1.0,
    *,
    groups: Any = None,
    layer_decay: float | None = None,
    blocks: Any = None,
    eps: float | None = None,
    layer_decay_min_scale: float | None = None,
    no_weight_decay: Any = None,
    betas: Any = None,
    **kwargs: Any,
) -> Optimizer:
    """Creates an optimizer by name, and reads from the model which variables should not decay.

    Apart from the model, every argument can be plain data, so a whole recipe can come from a JSON
    or YAML file: `create_optimizer(model, **recipe)`. Numbers that YAML reads as strings, such as
    `1e-3`, are converted.

    The names sgd, momentum, nesterov, adam, adamw, lion, rmsprop, adagrad and lamb give the results
    of mindcv's `create_optimizer`, which are not always those of the Keras class of the same name.
    For example, "adam" has L2 weight decay. The manual's page on parameter groups lists the
    differences. With these names, nadam and adan, an argument that is left out has mindcv's
    default. With any other name it has the class's.

    Args:
        model_or_params: A model or layer, which may be built or unfrozen later. Or a list of
            variables or of groups; then no other variable may be trained.
        opt: A name from `list_optimizers()` in any letter case, or `"nesterov"`. Defaults to
            `"adam"`.
        lr: The learning rate: a number, a schedule, a callable, or a list with one rate for each
            step. A dict describes a schedule, by the keywords of `schedules.create_schedule` or in
            Keras's serialized form. mindcv's default is `0.001`.
        weight_decay: A number, or a schedule in any of these forms but the list. The decay is L2 or
            decoupled, as is usual for `opt`, unless you pass `weight_decay_mode`. mindcv's default
            is `0.0`.
        momentum: A number or a schedule. Algorithms without a `momentum` ignore it. mindcv's
            default is `0.9`.
        nesterov: Whether to use Nesterov momentum. Algorithms without it ignore this. mindcv's
            default is `False`.
        filter_bias_and_bn: Whether biases, normalization layers, position tables, class tokens and
            other variables of rank 0 or 1 are exempt from weight decay. Defaults to `True`.
        loss_scale: A fixed factor by which `fit` multiplies the loss and the optimizer divides the
            gradients. Defaults to `1.0`.
        groups: A list of dicts that give some variables their own settings. The key `"params"`
            selects them, by variables, layers, glob patterns on `variable.path` or predicates.
            Other keys are `"lr"`, `"lr_scale"`, `"weight_decay"`, `"optimizer"` for another
            algorithm by name, and the algorithm's own arguments.
        layer_decay: Layer-wise learning rate decay, for fine-tuning. The output layer has the full
            rate, and each block of the model has this factor times the rate of the block after it.
        blocks: The blocks for `layer_decay`, from the input to the output, each given like a
            group's `"params"`. By default they are read from the model.
        eps: The algorithm's `epsilon`. `None` keeps its default.
        layer_decay_min_scale: A floor for layer decay's factor. Without one, a factor below 1e-4
            gives a warning.
        no_weight_decay: Further variables without weight decay, given like a group's `"params"`.
        betas: `beta_1` and `beta_2` as a pair, as torch takes them, and `beta_3` too where there is
            one. A group can have this key as well.
        **kwargs: Further arguments of the algorithm's class, such as `global_clipnorm` or
            `catch_up`.

    Returns:
        An optimizer for `model.compile` or a custom loop. It does not keep the model alive.

    Example:
        ```python
        length = {"steps_per_epoch": 100, "num_epochs": 10, "decay_epochs": 10}
        optimizer = tf_optim.create_optimizer(
            model,
            "adamw",
            lr={"name": "cosine_decay", "lr": 1e-3, **length},
            weight_decay=0.05,
            betas=(0.9, 0.95),
            groups=[{"params": "head/*", "lr_scale": 10}],
        )
        optimizer.summary()
        model.compile(optimizer=optimizer, loss="mse")
        ```
    """
    if not isinstance(opt, str):
        raise TypeError(f"`opt` must be an optimizer's name; got {opt!r}.")
    name = opt.strip().lower()
    if name not in REGISTRY and name.replace("-", "") in ("lbfgs", "bfgs"):
        raise ValueError(
            f"{opt!r} has no rate, decay or groups for the factory to set. Use `tf_optim.LBFGS()` "
            "or `tf_optim.BFGS()`."
        )
    if name not in REGISTRY and name not in _ALIASES:
        raise ValueError(unknown("`opt`", opt, sorted({*REGISTRY, *_ALIASES})))
    registration = BUILT_IN[_ALIASES[name]] if name in _ALIASES else REGISTRY[name]
    cls = registration.cls
    for theirs, ours in _OWN_SPELLING.items():
        if theirs in kwargs:
            raise TypeError(f"`create_optimizer` takes `{theirs}` as `{ours}`.")
    recipe = _with_defaults(
        cls, lr=lr, weight_decay=weight_decay, momentum=momentum, nesterov=nesterov
    )
    loss_scale = with_numbers(loss_scale)
    eps = with_numbers(eps)
    layer_decay = with_numbers(layer_decay)
    layer_decay_min_scale = with_numbers(layer_decay_min_scale)
    kwargs = with_numbers(kwargs if betas is None else {**kwargs, "betas": betas})
    if "betas" not in inspect.signature(cls).parameters:
        kwargs = without_betas(kwargs, cls)
    if is_built_in(cls):
        _check_keywords(kwargs, cls)

    arguments = {**registration.factory, **_momentum_arguments(name, cls, recipe)}
    if "weight_decay" in recipe:
        arguments["weight_decay"] = recipe["weight_decay"]
    if eps is not None:
        spelling = next((key for key in ("epsilon", "epsilon_1") if key in cls.ranges), None)
        if spelling is None:
            raise ValueError(f"`eps={eps!r}` has no meaning for {name}, which has no ε.")
        if spelling in kwargs:
            raise ValueError(f"Give `eps` or `{spelling}`, not both.")
        arguments[spelling] = _as_given("eps", NON_NEGATIVE, eps)
    if POSITIVE.check("loss_scale", loss_scale) != 1:
        arguments["loss_scale_factor"] = loss_scale

    model, listed, groups = _split_params(model_or_params, groups)
    groups = _from_recipe(groups, cls)
    rate = checked_rate("lr", recipe["lr"], cls.rate_is_multiplier)
    optimizer: Optimizer = cls(rate, groups=groups, **{**arguments, **kwargs})
    optimizer.attach_model(
        model,
        listed,
        filter_bias_and_bn=filter_bias_and_bn,
        layer_decay=layer_decay,
        blocks=blocks,
        layer_decay_min_scale=layer_decay_min_scale,
        no_weight_decay=no_weight_decay,
        has_default_rate=lr is DEFAULT,
    )
    if model is not None:
        lookups.introduce(model, [optimizer])
    return optimizer
