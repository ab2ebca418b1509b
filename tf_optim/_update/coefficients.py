"""The numbers of a step.

They reach kernels as tensors, so that a new learning rate or group compiles nothing.

A table holds one row of hyperparameters for each variable. Once a step, a few float64 operations
turn it into one row of coefficients for each variable: first the `Coefficients` of the stages
around the rule, then the rule's own. The two have separate names, so a rule's setting cannot change
another stage by sharing a coefficient's name.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_optim._update import averaging, clipping, lookahead
from tf_optim._update.algorithm import Algorithm
from tf_optim._update.config import StaticConfig
from tf_optim.arguments import Number
from tf_optim.arguments.common import RANGES
from tf_optim.rule import Decay, Settings, Tensor


class Coefficients(NamedTuple):
    """What the stages around the rule need."""

    t: Tensor
    lr: Tensor
    unscale: Tensor  # undoes the loss scale, and turns an accumulated sum into a mean
    clip_factor: Tensor
    gradient_scale: Tensor  # the product of those two
    clipvalue: Tensor
    adaptive_clip: Tensor
    average_weight: Tensor
    ema_overwrite: Tensor
    lookahead_sync: Tensor
    lookahead_alpha: Tensor


# The table's columns are these, and then the algorithm's own numbers.
_OF_THE_VARIABLE = ("rate_index", "lr_scale", "first_step")

_COMMON_NUMBERS = tuple(name for name, allowed in RANGES.items() if isinstance(allowed, Number))

_COMMON_COLUMNS = _OF_THE_VARIABLE + _COMMON_NUMBERS


def column_names(algorithm: Algorithm) -> tuple[str | None, ...]:
    """Returns the setting that each column of the table holds, or None where it holds none."""
    no_settings = [None] * len(_OF_THE_VARIABLE)
    return (*no_settings, *_COMMON_NUMBERS, *algorithm.numbers, *algorithm.decays)


def table_row(
    algorithm: Algorithm,
    settings: Mapping[str, Any],
    rate_index: int,
    lr_scale: float,
    first_step: int,
) -> list[float]:
    """Returns one variable's hyperparameters. None and a schedule are stored as 0."""
    settings = {**settings, "loss_scale_factor": settings["loss_scale_factor"] or 1}
    row = [float(rate_index), float(lr_scale), float(first_step)]
    for name in (*_COMMON_NUMBERS, *algorithm.numbers, *algorithm.decays):
        value = settings[name]
        row.append(0.0 if value is None or callable(value) else float(value))
    return row


def _rule_columns(
    algorithm: Algorithm, t: Tensor, lr: Tensor, decay: Tensor, settings: Sequence[Tensor]
) -> dict[str, Any]:
    """Returns the rule's coefficients by name: its settings, the terms of each `Decay`, and what it
    derives.
    """
    columns = {"t": t, "lr": lr, "weight_decay": decay}
    columns.update(zip(algorithm.numbers + algorithm.decays, settings, strict=True))
    for name in algorithm.decays:
        rate = columns.pop(name)
        columns.update(
            {f"{name}.{field}": value for field, value in Decay.of(rate, rate**t)._asdict().items()}
        )
    if algorithm.rule.derive:
        columns.update(algorithm.rule.derive(_as_settings(algorithm, columns)))
    return columns


def compute(
    static: tuple[Algorithm, frozenset[str]],
    table: Tensor,
    rates: Tensor,
    steps: Tensor,
    unscale: Tensor,
    norms: Tensor,
) -> Tensor:
    """Returns a row of coefficients for each row of hyperparameters.

    Args:
        static: The algorithm of all these rows, and the arguments that are `switched_on`. The
            coefficients of the others are not computed.
        table: Rows from `table_row`.
        rates: The learning rates that `rate_index` picks from.
        steps: The update steps taken so far.
        unscale: A factor for all gradients.
        norms: What clipping goes by, before that factor: each gradient's norm, or the global norm.
    """
    algorithm, switches = static
    columns = tf.unstack(table, axis=1)
    h = Settings(**dict(zip(_COMMON_COLUMNS, columns, strict=False)))
    one = tf.ones(table.shape[:1], tf.float64)

    step = tf.cast(steps, tf.float64) + 1.0
    t = tf.maximum(step - h.first_step, 1.0)
    lr = tf.gather(rates, tf.cast(h.rate_index, tf.int32)) * h.lr_scale
    unscale /= h.loss_scale_factor

    clip_factor = one
    gradient_scale = unscale
    if switches & {"clipnorm", "global_clipnorm"}:
        limit = h.clipnorm if "clipnorm" in switches else h.global_clipnorm
        clip_factor = clipping.clip_factor(norms * unscale, limit)
        gradient_scale = unscale * clip_factor

    if switches & {"ema_start", "ema_warmup"}:
        average_weight = averaging.delayed_ema_weight("ema_warmup" in switches, h, step)
    else:
        average_weight = averaging.sample_weight("swa_start" in switches, h, step)

    ema_overwrite = one
    if "ema_overwrite_frequency" in switches:
        ema_overwrite = averaging.overwrite_due(h, step)

    lookahead_sync = one
    if "lookahead_steps" in switches:
        lookahead_sync = lookahead.sync_due(h, t)

    common = Coefficients(
        t=t,
        lr=lr,
        unscale=unscale,
        clip_factor=clip_factor,
        gradient_scale=gradient_scale,
        clipvalue=h.clipvalue,
        adaptive_clip=h.adaptive_clip,
        average_weight=average_weight,
        ema_overwrite=ema_overwrite,
        lookahead_sync=lookahead_sync,
        lookahead_alpha=h.lookahead_alpha,
    )
    of_rule = _rule_columns(algorithm, t, lr, h.weight_decay, columns[len(_COMMON_COLUMNS) :])
    return tf.stack([*common, *of_rule.values()], axis=1)


@functools.cache
def _rule_names(algorithm: Algorithm) -> tuple[str, ...]:
    """Returns the names of a rule's coefficients. Only a call can tell which it derives."""
    with tf.init_scope():
        one = tf.ones([1], tf.float64)
        return tuple(
            _rule_columns(
                algorithm, one, one, one, [one] * len(algorithm.numbers + algorithm.decays)
            )
        )


def row_length(algorithm: Algorithm) -> int:
    """Returns the number of coefficients in a row from `compute`."""
    return len(Coefficients._fields) + len(_rule_names(algorithm))


def _as_settings(algorithm: Algorithm, columns: Mapping[str, Tensor]) -> Settings:
    values: dict[str, Any] = dict(columns, first=columns["t"] <= 1.0)
    for name in algorithm.decays:
        values[name] = Decay(*(values.pop(f"{name}.{field}") for field in Decay._fields))
    return Settings(**values)


def split(
    algorithm: Algorithm, row: Tensor, shared: tuple[str, ...]
) -> tuple[Coefficients, Settings]:
    """Returns the numbers in a row from `compute` by name.

    The algorithm's `shared` scalars have been appended to it.
    """
    values = tf.unstack(row, axis=-1)
    count = len(Coefficients._fields)
    of_rule = dict(zip(_rule_names(algorithm) + shared, values[count:], strict=True))
    return Coefficients(*values[:count]), _as_settings(algorithm, of_rule)


def in_float64(config: StaticConfig, row: Tensor, shared: tuple[str, ...]) -> Settings:
    """Returns all that the rule sees, at full precision."""
    _, h = split(config.algorithm, row, shared)
    return h.replace(**dict(config.static_settings))


def unpack(
    config: StaticConfig, row: Tensor, shared: tuple[str, ...]
) -> tuple[Coefficients, Settings]:
    """Returns `split` in the type of the arithmetic, and with the static settings."""
    common, h = split(config.algorithm, tf.cast(row, config.compute_dtype), shared)
    exact_step = tf.cast(row[..., 0], tf.int64)  # float32 counts only to 2²⁴
    return common._replace(t=exact_step), h.replace(**dict(config.static_settings))
