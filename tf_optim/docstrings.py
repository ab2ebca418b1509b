"""Documentation that several classes or functions share. It is written once, and spliced into their docstrings.

A docstring lists only its own arguments under `Args:`. `register` completes that of each algorithm, and the decorator
`@docstrings.optimizer_class` that of the base class. Types and defaults come from the ranges and the signature.
"""

from __future__ import annotations

import inspect
import math
import re
import textwrap
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from .arguments import COMMON, POSITIONAL, Choice, Flag, Number, Range

Class = TypeVar("Class", bound=type[Any])
Function = TypeVar("Function", bound=Callable[..., Any])

WIDTH = 100
INDENT = "    "

COMMON_ARGUMENTS = {
    "learning_rate": """Float, a `keras.optimizers.schedules.LearningRateSchedule`, a callable that takes the step or
        no argument, a list with one value for each step (the last one holds), or a `tf.Variable` that the optimizer
        follows. The learning rate. A schedule, here or for another argument, is saved with the optimizer.""",
    "weight_decay": "The strength of the weight decay, which `weight_decay_mode` describes.",
    "clipnorm": """Clips each variable's gradient to this L2 norm. Only one of `clipnorm`, `clipvalue` and
        `global_clipnorm` can be set.""",
    "clipvalue": "Clips each element of the gradients to this absolute value.",
    "global_clipnorm": "Scales all gradients together, over all groups, so that their joint L2 norm is at most this.",
    "use_ema": """Whether to keep an exponential moving average (EMA) of the weights. `fit` leaves the average in the
        model when it ends; `tf_optim.callbacks.AveragedWeights` uses it for validation and checkpoints too.""",
    "ema_momentum": "With `use_ema`, the weight of the old average in each update of it.",
    "ema_overwrite_frequency": "With `use_ema`, replaces the weights by their average after every so many steps.",
    "loss_scale_factor": """A fixed loss scale for mixed precision: `fit` multiplies the loss by it, and the optimizer
        divides the gradients by it. `tf_optim.LossScaleOptimizer` has a dynamic one.""",
    "gradient_accumulation_steps": """Updates the weights once for this many batches, which `fit` weighs as one
        large batch. Schedules count batches, and `iterations` counts updates.""",
    "name": "String or `None`. The optimizer's name; `None` derives one from the class's.",
    "lazy": """Whether a sparse gradient, such as an embedding table's, updates only the rows that it lists. The other
        rows keep their weights and state and do not decay, so a step costs less but gives another result.""",
    "weight_decay_mode": """`"decoupled"` takes `lr * weight_decay * w` from the weights, as AdamW does, unless the
        update rule shows the decay in another place. `"l2"` adds `weight_decay * w` to the gradient instead.
        `"independent"` takes `weight_decay * w` from the weights, whatever the learning rate is, so
        it needs a much smaller `weight_decay`.""",
    "grad_centralization": """Whether to subtract from each output unit's gradient its mean (gradient centralization).
        Biases and normalization layers are left alone.""",
    "skip_nonfinite": """Whether a step with a NaN or infinite gradient is skipped, and counted in `skipped_steps`.
        Such steps are always skipped on several replicas and inside `tf_optim.LossScaleOptimizer`.""",
    "state_dtype": """The type that the optimizer's state is stored in; `None` is full precision. `"bfloat16"` halves
        the state and `"int8"` leaves about 28% of it, at some cost in time. Both round stochastically.""",
    "shard_state": """Whether to divide the optimizer's state among the replicas of a `tf.distribute` strategy (ZeRO
        stage 1), instead of keeping a copy on each.""",
    "jit_compile": """Whether XLA compiles the update. `"auto"` uses it on each device where it works, and `True` also
        warns where it does not. `False` runs plain TensorFlow operations, for debugging.""",
    "adaptive_clip": """Clips each output unit's gradient norm to this multiple of the norm of its weights (adaptive
        gradient clipping). Biases and normalization layers are left alone.""",
    "cautious": """Whether to drop the elements of a step that would go up the current gradient, and rescale the
        rest.""",
    "lookahead_steps": """Turns Lookahead on: after every so many steps, a slow copy of the weights moves towards the
        weights, and training goes on from that copy.""",
    "lookahead_alpha": "With `lookahead_steps`, the fraction of the way that the slow copy moves.",
    "swa_start": """Turns stochastic weight averaging on: an equally weighted average of the weights starts after this
        many steps. `fit` validates, saves and ends with it. It cannot be combined with `use_ema`.""",
    "swa_frequency": "With `swa_start`, the number of steps between the weights that enter the average.",
    "catch_up": """Whether a step on an embedding table costs only the rows in the batch, as with `lazy`, while each
        row makes up for the steps that it has missed when it is next used and when an epoch ends. For the same
        gradients, the result is that of updating all rows. A custom loop must end with
        `finalize_variable_values`.""",
    "unlisted_rows": """What a step does to the rows that a sparse gradient does not list, unless
        `lazy` leaves them alone. `"update"` gives them a zero gradient. `"skip_decay"` does so
        without weight decay. `"skip_weights"` keeps their weights, and only lets their state
        fade.""",
    "ema_start": """With `use_ema`, the average starts from the weights after this many steps, and
        equals the weights until then. With 0 it starts from the initial weights.""",
    "ema_warmup": """With `use_ema`, whether to limit `ema_momentum` to `(1 + n) / (10 + n)`, where
        `n` counts the average's earlier updates, so that it forgets its start sooner.""",
    "keep_training_weights": """With `use_ema` or `swa_start`, whether `fit` ends with the training
        weights in the model instead of their average. `swap_in_averaged_weights` puts the average
        there.""",
    "groups": """List of dicts, or `None`. Parameter groups, which give some variables their own settings. The key
        `"params"` selects them, by variables, layers, glob patterns on `variable.path` or predicates. Other keys are
        `"lr"`, `"lr_scale"`, `"weight_decay"`, `"optimizer"` for another algorithm, the algorithm's own arguments, and
        more that the manual lists. For example: `[{"params": "head/*", "lr_scale": 10}]`.""",
}

# For the built-in classes only: another class may mean something else by these names.
RECURRING_ARGUMENTS = {
    "beta_1": "The decay factor of the first moment, which is the moving average of the gradient.",
    "beta_2": "The decay factor of the second moment, which is the moving average of the squared gradient.",
    "epsilon": "A small constant that keeps the denominator away from zero.",
    "amsgrad": "Whether to divide by the largest second moment so far (AMSGrad), which takes another slot of state.",
    "epsilon_after_correction": """Whether `epsilon` is added after the bias correction of the second moment, as in
        torch and optax, or before it, as in Keras.""",
    "rectify_threshold": "The value of `rho` above which the steps are adaptive.",
    "nesterov": "Whether to use Nesterov momentum.",
    "initial_accumulator_value": "The value that the sum of squared gradients starts from.",
    "l1_regularization_strength": "The strength of the L1 penalty, which sets small weights to exactly zero.",
    "l2_regularization_strength": "The strength of the L2 penalty.",
    "input_axes": """How many leading axes of a kernel are its inputs, when it is viewed as a matrix. `None` infers
        the view. Set it in a group, for the kernels whose view is wrong.""",
}

NOTATION = """`w` is a variable, `g` its gradient after any clipping, `t` the number of its update from 1, and `lr` the
    learning rate. State starts at zero unless a comment says otherwise."""

_ARGS = re.compile(r"^Args:\n((?:(?: +.*)?(?:\n|\Z))*)", re.MULTILINE)
_ENTRY = re.compile(r"^ {4}(\*{0,2}\w+):(.*(?:\n+ {5}.*)*)", re.MULTILINE)
_AFTER_ARGS = re.compile(r"^(?=(?:Returns|Yields|Raises|References):$)|\Z", re.MULTILINE)
_FORMULA = re.compile(r"^Update rule:\n.*?^ {4}```\n", re.MULTILINE | re.DOTALL)

# Each completed class's entries without the remarks that hold for it alone, for its subclasses.
_heritable: weakref.WeakKeyDictionary[type[Any], dict[str, str]] = weakref.WeakKeyDictionary()


def entries(docstring: str | None) -> dict[str, str]:
    """The text of each entry under `Args:`, on one line."""
    section = _ARGS.search(inspect.cleandoc(docstring or ""))
    return {name: " ".join(text.split()) for name, text in _ENTRY.findall(section[1] if section else "")}


def full_signature(cls: type[Any]) -> inspect.Signature:
    """An optimizer class's own arguments with the common ones spelt out, for `help` and editors."""
    either, keyword = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    own = list(inspect.signature(cls.__init__).parameters.values())[1:]
    defaults = {**{name: default for name, (_, default) in COMMON.items()}, "name": None, "groups": None}
    common = {k: v for k, v in {**defaults, **cls.defaults}.items() if k not in {p.name for p in own}}

    def parameter(name: str, kind: Any) -> inspect.Parameter:
        return inspect.Parameter(name, kind, default=common[name], annotation=_annotation(name))

    return inspect.Signature(
        [
            *(p for p in own if p.kind is either),
            *(parameter(name, either) for name in POSITIONAL if name in common),
            *(p for p in own if p.kind is keyword),
            *(parameter(name, keyword) for name in common if name not in POSITIONAL),
        ]
    )


def optimizer_class(cls: Class, remarks: Mapping[str, str] | None = None, built_in: bool = False) -> Class:
    """Completes the docstring of an optimizer class, if it has one, with an entry for each common argument.

    Args:
        cls: The class. It also gets the entries of the class that it has its constructor from.
        remarks: A further sentence for some arguments, by name.
        built_in: Whether the class's own entries give only a meaning, to which the type and the default are added.
            Otherwise they stay as they are written.
    """
    if not cls.__doc__:
        return cls
    signature, own, remarks = full_signature(cls), entries(cls.__doc__), remarks or {}
    owner = next(base for base in cls.__mro__ if "__init__" in vars(base))
    inherited = {} if owner is cls else _heritable.get(owner) or entries(owner.__doc__)
    texts = {name: text for name, text in inherited.items() if name not in COMMON_ARGUMENTS}
    meanings = {**COMMON_ARGUMENTS, **RECURRING_ARGUMENTS, **own} if built_in else COMMON_ARGUMENTS
    for name, parameter in signature.parameters.items():
        if name in meanings and name not in texts:
            texts[name] = f"{_type(name, cls.ranges)} {meanings[name]} {_default(parameter)}"
    _heritable[cls] = texts = texts if built_in else {**texts, **own}
    docstring = inspect.cleandoc(cls.__doc__) + "\n"
    if built_in:
        docstring = _FORMULA.sub(lambda match: f"{match[0]}\n{_wrapped(NOTATION, INDENT)}", docstring)
    cls.__doc__ = _with_args(docstring, signature, {k: f"{text} {remarks.get(k, '')}" for k, text in texts.items()})
    return cls


def shared_arguments(shared: Mapping[str, str], raises: str = "") -> Callable[[Function], Function]:
    """A decorator that gives a function the entries of `shared` that it lacks, and adds the default to each entry.

    Args:
        shared: The text of arguments, by name.
        raises: The lines of a `Raises:` section to end the docstring with.
    """

    def complete(function: Function) -> Function:
        if function.__doc__:
            signature, meanings = inspect.signature(function), {**shared, **entries(function.__doc__)}
            labels = {label(parameter): parameter for parameter in signature.parameters.values()}
            texts = {k: f"{meanings[k]} {_default(p)}" for k, p in labels.items() if k in meanings}
            function.__doc__ = _with_args(inspect.cleandoc(function.__doc__) + "\n", signature, texts)
            function.__doc__ += f"\nRaises:\n{textwrap.indent(raises, INDENT)}\n" if raises else ""
        return function

    return complete


def label(parameter: inspect.Parameter) -> str:
    """The name of an argument's entry, with the stars of `*args` or `**kwargs`."""
    return str(parameter.replace(annotation=parameter.empty, default=parameter.empty))


def literal(value: Any) -> str:
    """A value as inline code."""
    return f'`"{value}"`' if isinstance(value, str) else f"`{value!r}`"


def _with_args(docstring: str, signature: inspect.Signature, texts: Mapping[str, str]) -> str:
    """`docstring` with one `Args:` section, of `texts` in the order of the signature."""
    found = _ARGS.search(docstring)
    if found and not _ENTRY.match(found[1]):  # a user's section in another style
        return docstring
    names = dict.fromkeys([*(name for name in signature.parameters if name in texts), *texts])
    section = "Args:\n" + "".join(_wrapped(f"{name}: {texts[name]}", 2 * INDENT) for name in names)
    place = found or next(_AFTER_ARGS.finditer(docstring))
    return f"{docstring[: place.start()].rstrip()}\n\n{section}\n{docstring[place.end() :]}".rstrip() + "\n"


def _wrapped(text: str, hanging: str) -> str:
    wrapper = textwrap.TextWrapper(WIDTH, INDENT, hanging, break_long_words=False, break_on_hyphens=False)
    # Inline code stays on one line.
    unbroken = re.sub(r"`[^`]*`", lambda code: code[0].replace(" ", "\0"), " ".join(text.split()))
    return wrapper.fill(unbroken).replace("\0", " ") + "\n"


def _default(parameter: inspect.Parameter) -> str:
    return "" if parameter.default is parameter.empty else f"Defaults to {literal(parameter.default)}."


def _type(name: str, ranges: Mapping[str, Range]) -> str:
    """The sentence that says what an argument takes. It is empty for one without a range."""
    kind = ranges.get(name) or COMMON.get(name, (None,))[0]
    if isinstance(kind, Number):
        forms = [f"{'Integer' if kind.integer else 'Float'} {_interval(kind)}"]
        forms += ["a schedule", "a callable"] * (kind.takes_schedule and (name in ranges or name == "weight_decay"))
        forms += ["`None`"] * kind.optional
    elif isinstance(kind, Flag):
        forms = ["Boolean", *['`"auto"`'] * kind.auto, *["`None`"] * kind.optional]
    elif isinstance(kind, Choice):
        forms = [literal(choice) for choice in kind.choices]
    else:
        return ""
    return " or ".join(filter(None, [", ".join(forms[:-1]), forms[-1]])) + "."


def _interval(number: Number) -> str:
    if number.high == math.inf:
        return f"{'>=' if number.ends[0] == '[' else '>'} {number.low:g}"
    if number.low == -math.inf:
        return f"{'<=' if number.ends[1] == ']' else '<'} {number.high:g}"
    return f"in `{number.ends[0]}{number.low:g}, {number.high:g}{number.ends[1]}`"


def _annotation(name: str) -> str:
    """Of a common argument, as source text."""
    kind = COMMON.get(name, (None,))[0]
    if isinstance(kind, Number):
        return ("Rate" if name == "weight_decay" else "int" if kind.integer else "float") + " | None" * kind.optional
    if isinstance(kind, Flag):
        return "bool" + " | str" * kind.auto
    if isinstance(kind, Choice):
        return "str" + " | None" * (None in kind.choices)
    return {"name": "str | None", "groups": "list[dict] | None"}.get(name, "Any")
