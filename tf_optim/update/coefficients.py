"""The numbers of a step. They reach kernels as tensors, so that a new learning rate or group compiles nothing.

A table holds one row of hyperparameters for each variable. Once a step, a few float64 operations turn it into one
row of coefficients for each variable: first the `Coefficients` of the stages around the rule, then the rule's own.
The two have separate names, so a rule's setting cannot change another stage by sharing a coefficient's name.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from ..rule import Decay, Settings, Tensor
from . import averaging, clipping, lookahead
from .algorithm import Algorithm
from .config import StaticConfig

_COMMON = (
    "rate_index",
    "lr_scale",
    "first_step",
    "weight_decay",
    "loss_scale_factor",
    "clip_limit",
    "clipvalue",
    "adaptive_clip",
    *averaging.HYPERPARAMETERS,
    *lookahead.HYPERPARAMETERS,
)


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


class Features(NamedTuple):
    """The optional features that an optimizer uses. The coefficients of the others are not computed."""

    clipnorm: bool = False
    global_clipnorm: bool = False
    swa: bool = False
    ema_overwrite: bool = False
    lookahead: bool = False
    ema_start: bool = False
    ema_warmup: bool = False

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Features:
        return cls(
            clipnorm=bool(settings["clipnorm"]),
            global_clipnorm=bool(settings["global_clipnorm"]),
            swa=settings["swa_start"] is not None,
            ema_overwrite=bool(settings["ema_overwrite_frequency"]),
            lookahead=bool(settings["lookahead_steps"]),
            ema_start=settings["ema_start"] != 1,
            ema_warmup=settings["ema_warmup"],
        )


def column_names(algorithm: Algorithm) -> tuple[str, ...]:
    return _COMMON + algorithm.numbers + algorithm.decays


def table_row(
    algorithm: Algorithm, settings: Mapping[str, Any], rate_index: int, lr_scale: float, first_step: int
) -> list[float]:
    """One variable's hyperparameters. None and a schedule are stored as 0, and a missing loss scale as 1."""
    common = {
        **settings,
        "rate_index": rate_index,
        "lr_scale": lr_scale,
        "first_step": first_step,
        "loss_scale_factor": settings["loss_scale_factor"] or 1,
        "clip_limit": settings["clipnorm"] or settings["global_clipnorm"],
    }
    values = [*(common[name] for name in _COMMON), *(settings[name] for name in algorithm.numbers + algorithm.decays)]
    return [0.0 if callable(value) else float(value or 0) for value in values]


def _rule_columns(algorithm: Algorithm, t: Tensor, lr: Tensor, decay: Tensor, own: Sequence[Tensor]) -> dict[str, Any]:
    columns = {"t": t, "lr": lr, "weight_decay": decay}
    columns.update(zip(algorithm.numbers + algorithm.decays, own, strict=True))
    for name in algorithm.decays:
        rate = columns.pop(name)
        columns.update({f"{name}.{field}": value for field, value in Decay.of(rate, rate**t)._asdict().items()})
    if algorithm.rule.derive:
        columns.update(algorithm.rule.derive(_as_settings(algorithm, columns)))
    return columns


def compute(
    static: tuple[Algorithm, Features], table: Tensor, rates: Tensor, steps: Tensor, unscale: Tensor, norms: Tensor
) -> Tensor:
    """A row of coefficients for each row of hyperparameters.

    Args:
        static: the algorithm of all these rows, and the optimizer's features.
        table: rows from `table_row`.
        rates: the learning rates that `rate_index` picks from.
        steps: the update steps taken so far.
        unscale: a factor for all gradients.
        norms: what clipping goes by, before that factor: each gradient's norm, or the one global norm.
    """
    algorithm, features = static
    columns = tf.unstack(table, axis=1)
    h = Settings(**dict(zip(_COMMON, columns, strict=False)))
    one = tf.ones(table.shape[:1], tf.float64)
    step = tf.cast(steps, tf.float64) + 1.0
    t = tf.maximum(step - h.first_step, 1.0)
    lr = tf.gather(rates, tf.cast(h.rate_index, tf.int32)) * h.lr_scale
    unscale /= h.loss_scale_factor
    clips = features.clipnorm or features.global_clipnorm
    clip_factor = clipping.clip_factor(norms * unscale, h.clip_limit) if clips else one
    if features.ema_start or features.ema_warmup:
        average_weight = averaging.delayed_ema_weight(features.ema_warmup, h, step)
    else:
        average_weight = averaging.sample_weight(features.swa, h, step)
    common = Coefficients(
        t=t,
        lr=lr,
        unscale=unscale,
        clip_factor=clip_factor,
        gradient_scale=unscale * clip_factor if clips else unscale,
        clipvalue=h.clipvalue,
        adaptive_clip=h.adaptive_clip,
        average_weight=average_weight,
        ema_overwrite=averaging.overwrite_due(h, step) if features.ema_overwrite else one,
        lookahead_sync=lookahead.sync_due(h, t) if features.lookahead else one,
        lookahead_alpha=h.lookahead_alpha,
    )
    own = _rule_columns(algorithm, t, lr, h.weight_decay, columns[len(_COMMON) :])
    return tf.stack([*common, *own.values()], axis=1)


@functools.cache
def _rule_names(algorithm: Algorithm) -> tuple[str, ...]:
    """Only a call can tell which coefficients a rule derives."""
    with tf.init_scope():
        one = tf.ones([1], tf.float64)
        return tuple(_rule_columns(algorithm, one, one, one, [one] * len(algorithm.numbers + algorithm.decays)))


def row_length(algorithm: Algorithm) -> int:
    """Returns the number of coefficients in a row from `compute`."""
    return len(Coefficients._fields) + len(_rule_names(algorithm))


def _as_settings(algorithm: Algorithm, columns: Mapping[str, Tensor]) -> Settings:
    values: dict[str, Any] = dict(columns, first=columns["t"] <= 1.0)
    for name in algorithm.decays:
        values[name] = Decay(*(values.pop(f"{name}.{field}") for field in Decay._fields))
    return Settings(**values)


def split(algorithm: Algorithm, row: Tensor, shared: tuple[str, ...]) -> tuple[Coefficients, Settings]:
    """Names the numbers in a row from `compute` that has the algorithm's `shared` scalars appended."""
    values, count = tf.unstack(row, axis=-1), len(Coefficients._fields)
    own = dict(zip(_rule_names(algorithm) + shared, values[count:], strict=True))
    return Coefficients(*values[:count]), _as_settings(algorithm, own)


def in_float64(config: StaticConfig, row: Tensor, shared: tuple[str, ...]) -> Settings:
    """All that the rule sees, at full precision."""
    return Settings.replace(split(config.algorithm, row, shared)[1], **dict(config.static_settings))


def unpack(config: StaticConfig, row: Tensor, shared: tuple[str, ...]) -> tuple[Coefficients, Settings]:
    """`split` in the type of the arithmetic, and with the static settings. `Coefficients.t` stays exact."""
    common, h = split(config.algorithm, tf.cast(row, config.compute_dtype), shared)
    return common._replace(t=tf.cast(row[..., 0], tf.int64)), Settings.replace(h, **dict(config.static_settings))
