"""The numbers of a step. They reach kernels as tensors, so that a new rate or group compiles nothing.

A table holds one row of settings for each variable. Once a step, a few float64 operations turn it into
each variable's coefficients: its rate, its clipping factor, its bias corrections.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from ..rule import Decay, Settings, Tensor, norm64
from ..scopes import detached
from .recipe import Algorithm, Recipe

_COMMON = (
    "rate_source",
    "lr_scale",
    "first_step",
    "weight_decay",
    "loss_scale_factor",
    "clipnorm",
    "global_clipnorm",
    "clipvalue",
    "adaptive_clip",
    "ema_momentum",
    "ema_overwrite_frequency",
    "swa_start",
    "swa_frequency",
    "lookahead_steps",
    "lookahead_alpha",
)


def table_columns(algorithm: Algorithm) -> tuple[str, ...]:
    return (*_COMMON, *algorithm.numbers, *algorithm.decays)


def table_row(algorithm: Algorithm, settings: Mapping[str, Any]) -> list[float]:
    """A setting that is None is stored as 0, and a missing loss scale as 1."""
    settings = {**settings, "loss_scale_factor": settings["loss_scale_factor"] or 1}
    return [float(settings[name] or 0) for name in table_columns(algorithm)]


def _every(period: Tensor, count: Tensor) -> Tensor:
    return tf.cast(tf.equal(tf.math.floormod(count, period), 0.0), tf.float64)


class Stages(NamedTuple):
    """The optional stages that an optimizer uses. The coefficients of the others are not computed."""

    clipping: bool = False
    swa: bool = False
    overwrite: bool = False
    lookahead: bool = False

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Stages:
        return cls(
            clipping=bool(settings["clipnorm"] or settings["global_clipnorm"]),
            swa=settings["swa_start"] is not None,
            overwrite=bool(settings["ema_overwrite_frequency"]),
            lookahead=bool(settings["lookahead_steps"]),
        )


def _clipping(row: Settings, norms: Tensor, unscale: Tensor) -> Tensor:
    limit = row.clipnorm + row.global_clipnorm
    length = tf.where(row.global_clipnorm > 0, norm64(norms), norms) * unscale
    return limit / tf.where(length <= limit, limit, length)


def _swa_weight(row: Settings, step: Tensor) -> Tensor:
    """Stochastic weight averaging samples step `swa_start` + 1 and every `swa_frequency`-th after it."""
    since = step - tf.maximum(row.swa_start, row.first_step) - 1.0
    samples = tf.floor(since / row.swa_frequency) + 1.0
    return tf.where(since > 0, _every(row.swa_frequency, since) / samples, 1.0)


def _columns(algorithm: Algorithm, stages: Stages, *tensors: Tensor) -> dict[str, Tensor]:
    table, rates, steps, unscale, norms = tensors
    row = Settings(**dict(zip(table_columns(algorithm), tf.unstack(table, axis=1), strict=True)))
    one = tf.ones(table.shape[:1], tf.float64)
    step = tf.cast(steps, tf.float64) + 1.0
    t = tf.maximum(step - row.first_step, 1.0)
    unscale /= row.loss_scale_factor
    clipping = _clipping(row, norms, unscale) if stages.clipping else one
    columns = {
        "t": t,
        "lr": tf.gather(rates, tf.cast(row.rate_source, tf.int32)) * row.lr_scale,
        "weight_decay": row.weight_decay,
        "unscale": unscale,
        "clipping": clipping,
        "gradient_scale": unscale * clipping if stages.clipping else unscale,
        "clipvalue": row.clipvalue,
        "adaptive_clip": row.adaptive_clip,
        "average_weight": _swa_weight(row, step) if stages.swa else 1.0 - row.ema_momentum,
        "ema_overwrite": _every(row.ema_overwrite_frequency, step) if stages.overwrite else one,
        "lookahead_sync": _every(row.lookahead_steps, t) if stages.lookahead else one,
        "lookahead_alpha": row.lookahead_alpha,
    }
    columns.update({name: getattr(row, name) for name in algorithm.numbers})
    for name in algorithm.decays:
        rate = getattr(row, name)
        decay = Decay.of(rate, rate**t)
        columns.update({f"{name}.{field}": value for field, value in decay._asdict().items()})
    if algorithm.rule.derive:
        columns.update(algorithm.rule.derive(as_settings(algorithm, columns)))
    return columns


def compute(static: tuple[Algorithm, Stages], *tensors: Tensor) -> Tensor:
    """One row of `names` for each row of the table.

    Args:
        tensors: the table's rows; the rates that `rate_source` picks from; the steps taken so far; a factor
            for all gradients; and the norm of each gradient before that factor.
    """
    return tf.stack(list(_columns(*static, *tensors).values()), axis=1)


@functools.cache
def names(algorithm: Algorithm) -> tuple[str, ...]:
    def probe() -> tuple[str, ...]:
        one = tf.ones([1], tf.float64)
        table = tf.zeros([1, len(table_columns(algorithm))], tf.float64)
        return tuple(_columns(algorithm, Stages(), table, one, one[0], one[0], one))

    return detached(probe)


def as_settings(algorithm: Algorithm, columns: Mapping[str, Tensor]) -> Settings:
    values: dict[str, Any] = dict(columns, first=columns["t"] <= 1.0)
    for name in algorithm.decays:
        values[name] = Decay(*(values.pop(f"{name}.{field}") for field in Decay._fields))
    return Settings(**values)


def unpack(recipe: Recipe, row: Tensor, pooled: tuple[str, ...]) -> Settings:
    """A variable's row of coefficients, followed by the `pooled` scalars, as its rule reads them."""
    columns = dict(zip(names(recipe.algorithm) + pooled, tf.unstack(tf.cast(row, recipe.compute)), strict=True))
    step = tf.cast(row[0], tf.int64)
    return as_settings(recipe.algorithm, columns).replace(step=step, **dict(recipe.options))
