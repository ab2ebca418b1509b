"""The arguments that every optimizer has. Each is declared here, and nowhere else.

Constructors, signatures, docstrings, groups, configs and the table of hyperparameters all follow
from `COMMON`. docs/architecture.md says what else a new argument needs.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tf_optim.arguments.ranges import (
    COUNT,
    FLAG,
    FRACTION,
    NON_NEGATIVE,
    POSITIVE,
    STEPS,
    Choice,
    Flag,
    Number,
    Range,
    constant,
    optional,
)


class Fixed(enum.Enum):
    """What keeps an argument from changing during a run.

    Whatever this says, a change is refused if it needs other slots, or another `StaticConfig` in a
    step that is already traced.
    """

    NEVER = enum.auto()
    SWITCH_IN_TRACE = enum.auto()  # a traced step has built in whether it is at its default
    VALUE_IN_TRACE = enum.auto()  # a traced step has its value built in
    IN_STATE = enum.auto()  # the state is created for its value


@dataclass(frozen=True)
class Argument:
    """Declares one argument of every optimizer.

    Attributes:
        range: Its allowed values. A number takes a schedule unless its range is `constant`.
        default: Its default, unless the class's `defaults` has another.
        doc: What it means. The docstrings add its type and its default.
        per_group: Whether a parameter group can have a value of its own.
        fixed: What keeps it from changing during a run.
    """

    range: Range
    default: Any
    doc: str
    per_group: bool = False
    fixed: Fixed = Fixed.NEVER


_LIMIT = constant(optional(POSITIVE))

COMMON: Mapping[str, Argument] = {
    "weight_decay": Argument(
        optional(NON_NEGATIVE),
        default=None,
        doc="""The strength of the weight decay, which `weight_decay_mode` describes.""",
        per_group=True,
    ),
    "clipnorm": Argument(
        _LIMIT,
        default=None,
        doc="""Clips each variable's gradient to this L2 norm. Only one of `clipnorm`, `clipvalue`
        and `global_clipnorm` can be set.""",
        fixed=Fixed.SWITCH_IN_TRACE,
    ),
    "clipvalue": Argument(
        _LIMIT,
        default=None,
        doc="""Clips each element of the gradients to this absolute value.""",
    ),
    "global_clipnorm": Argument(
        _LIMIT,
        default=None,
        doc="""Scales all gradients together, over all groups, so that their joint L2 norm is at
        most this.""",
        fixed=Fixed.SWITCH_IN_TRACE,
    ),
    "use_ema": Argument(
        FLAG,
        default=False,
        doc="""Whether to keep an exponential moving average (EMA) of the weights. `fit` leaves the
        average in the model when it ends; `tf_optim.callbacks.AveragedWeights` uses it for
        validation and checkpoints too. In a group, `False` leaves the group out of this average, or
        out of that of `swa_start`.""",
    ),
    "ema_momentum": Argument(
        constant(FRACTION),
        default=0.99,
        doc="""With `use_ema`, the weight of the old average in each update of it.""",
    ),
    "ema_overwrite_frequency": Argument(
        optional(COUNT),
        default=None,
        doc="""With `use_ema`, replaces the weights by their average after every so many steps.""",
        fixed=Fixed.SWITCH_IN_TRACE,
    ),
    "loss_scale_factor": Argument(
        _LIMIT,
        default=None,
        doc="""A fixed loss scale for mixed precision: `fit` multiplies the loss by it, and the
        optimizer divides the gradients by it. `tf_optim.LossScaleOptimizer` has a dynamic one.""",
        fixed=Fixed.VALUE_IN_TRACE,  # `scale_loss` holds it as a constant
    ),
    "gradient_accumulation_steps": Argument(
        Number(2, integer=True, optional=True),
        default=None,
        doc="""Updates the weights once for this many batches, which `fit` weighs as one large
        batch. Schedules count batches, and `iterations` counts updates.""",
        fixed=Fixed.IN_STATE,
    ),
    "lazy": Argument(
        FLAG,
        default=False,
        doc="""Whether a sparse gradient, such as an embedding table's, updates only the rows that
        it lists. The other rows keep their weights and state and do not decay, so a step costs less
        but gives another result.""",
        per_group=True,
        fixed=Fixed.VALUE_IN_TRACE,
    ),
    "weight_decay_mode": Argument(
        Choice(("decoupled", "l2", "independent")),
        default="decoupled",
        doc="""`"decoupled"` takes `lr * weight_decay * w` from the weights, as AdamW does, unless
        the update rule shows the decay in another place. `"l2"` adds `weight_decay * w` to the
        gradient instead. `"independent"` takes `weight_decay * w` from the weights, whatever the
        learning rate is, so it needs a much smaller `weight_decay`.""",
        per_group=True,
    ),
    "grad_centralization": Argument(
        FLAG,
        default=False,
        doc="""Whether to subtract from each output unit's gradient its mean (gradient
        centralization). Biases and normalization layers are left alone.""",
        per_group=True,
    ),
    "skip_nonfinite": Argument(
        FLAG,
        default=False,
        doc="""Whether a step with a NaN or infinite gradient is skipped, and counted in
        `skipped_steps`. Such steps are always skipped on several replicas and inside
        `tf_optim.LossScaleOptimizer`.""",
        fixed=Fixed.VALUE_IN_TRACE,
    ),
    "state_dtype": Argument(
        Choice((None, "float32", "bfloat16", "int8")),
        default=None,
        doc="""The type that the optimizer's state is stored in; `None` is full precision.
        `"bfloat16"` halves the state and `"int8"` leaves about 28% of it, at some cost in time.
        Both round stochastically.""",
        per_group=True,
    ),
    "shard_state": Argument(
        FLAG,
        default=False,
        doc="""Whether to divide the optimizer's state among the replicas of a `tf.distribute`
        strategy (ZeRO stage 1), instead of keeping a copy on each.""",
        fixed=Fixed.IN_STATE,
    ),
    "jit_compile": Argument(
        Flag(auto=True),
        default="auto",
        doc="""Whether XLA compiles the update. `"auto"` uses it on each device where it works, and
        `True` raises an error where it does not. `False` runs plain TensorFlow operations, for
        debugging.""",
        fixed=Fixed.VALUE_IN_TRACE,
    ),
    "adaptive_clip": Argument(
        _LIMIT,
        default=None,
        doc="""Clips each output unit's gradient norm to this multiple of the norm of its weights
        (adaptive gradient clipping). Biases and normalization layers are left alone.""",
        per_group=True,
    ),
    "cautious": Argument(
        FLAG,
        default=False,
        doc="""Whether to drop the elements of a step that would go up the current gradient, and
        rescale the rest.""",
        per_group=True,
    ),
    "lookahead_steps": Argument(
        optional(COUNT),
        default=None,
        doc="""Turns Lookahead on: after every so many steps, a slow copy of the weights moves
        towards the weights, and training goes on from that copy.""",
        fixed=Fixed.SWITCH_IN_TRACE,
    ),
    "lookahead_alpha": Argument(
        Number(0.0, 1.0, "(]", constant=True),
        default=0.5,
        doc="""With `lookahead_steps`, the fraction of the way that the slow copy moves.""",
    ),
    "swa_start": Argument(
        optional(STEPS),
        default=None,
        doc="""Turns stochastic weight averaging on: an equally weighted average of the weights
        starts after this many steps. `fit` validates, saves and ends with it. It cannot be combined
        with `use_ema`.""",
        fixed=Fixed.SWITCH_IN_TRACE,
    ),
    "swa_frequency": Argument(
        COUNT,
        default=1,
        doc="""With `swa_start`, the number of steps between the weights that enter the average.""",
    ),
    "catch_up": Argument(
        FLAG,
        default=False,
        doc="""Whether a step on an embedding table costs only the rows in the batch, as with
        `lazy`, while each row makes up for the steps that it has missed when it is next used and
        when an epoch ends. With an `Embedding` layer, the result is that of updating all rows. A
        custom loop must end with `finalize_variable_values`.""",
        per_group=True,
    ),
    "unlisted_rows": Argument(
        Choice(("update", "skip_decay", "skip_weights")),
        default="update",
        doc="""What a step does to the rows that a sparse gradient does not list, unless `lazy`
        leaves them alone. `"update"` gives them a zero gradient. `"skip_decay"` does so without
        weight decay. `"skip_weights"` keeps their weights, and only lets their state fade.""",
        per_group=True,
    ),
    "ema_start": Argument(
        STEPS,
        default=1,
        doc="""With `use_ema`, the average starts from the weights after this many steps, and equals
        the weights until then. With 0 it starts from the initial weights.""",
        fixed=Fixed.SWITCH_IN_TRACE,
    ),
    "ema_warmup": Argument(
        FLAG,
        default=False,
        doc="""With `use_ema`, whether to limit `ema_momentum` to `(1 + n) / (10 + n)`, where `n`
        counts the average's earlier updates, so that it forgets its start sooner.""",
        fixed=Fixed.SWITCH_IN_TRACE,
    ),
    "keep_training_weights": Argument(
        FLAG,
        default=False,
        doc="""With `use_ema` or `swa_start`, whether `fit` ends with the training weights in the
        model instead of their average. `swap_in_averaged_weights` puts the average there.""",
    ),
}

DEFAULTS: Mapping[str, Any] = {name: argument.default for name, argument in COMMON.items()}
RANGES: Mapping[str, Range] = {name: argument.range for name, argument in COMMON.items()}
PER_GROUP = tuple(name for name, argument in COMMON.items() if argument.per_group)

# Keras's arguments, in its positional order.
POSITIONAL = (
    "weight_decay",
    "clipnorm",
    "clipvalue",
    "global_clipnorm",
    "use_ema",
    "ema_momentum",
    "ema_overwrite_frequency",
    "loss_scale_factor",
    "gradient_accumulation_steps",
    "name",
)


def names_fixed(fixed: Fixed) -> list[str]:
    """Returns the names of the arguments that are fixed in this way."""
    return [name for name, argument in COMMON.items() if argument.fixed is fixed]


def switched_on(settings: Mapping[str, Any]) -> frozenset[str]:
    """Returns the arguments that add a part to the step, because they are not at their default."""
    switches = names_fixed(Fixed.SWITCH_IN_TRACE)
    return frozenset(name for name in switches if settings[name] != DEFAULTS[name])


def check_combination(settings: Mapping[str, Any]) -> None:
    """Refuses common arguments that contradict each other, or that would have no effect."""
    clips = [
        name for name in ("clipnorm", "clipvalue", "global_clipnorm") if settings[name] is not None
    ]
    if len(clips) > 1:
        raise ValueError(
            f"Only one of `clipnorm`, `clipvalue` and `global_clipnorm` can be set; got {clips}."
        )
    has_ema = settings["use_ema"]
    has_swa = settings["swa_start"] is not None
    if has_ema and has_swa:
        raise ValueError("`use_ema` and `swa_start` each ask for a weight average; choose one.")

    for name, needs, is_present in (
        ("ema_start", "`use_ema=True`", has_ema),
        ("ema_warmup", "`use_ema=True`", has_ema),
        ("keep_training_weights", "`use_ema=True` or `swa_start`", has_ema or has_swa),
        ("ema_overwrite_frequency", "`use_ema=True`", has_ema),
        ("lookahead_alpha", "`lookahead_steps`", settings["lookahead_steps"]),
        ("swa_frequency", "`swa_start`", has_swa),
    ):
        if not is_present and settings[name] != DEFAULTS[name]:
            raise ValueError(f"`{name}={settings[name]}` has no effect without {needs}.")
