"""The numbers of a step. They reach kernels as tensors, so that a new rate or group compiles nothing.

A table holds one row of settings for each variable. Once a step, one small float64 program turns it into
each variable's coefficients: its rate, its clipping factor, its bias corrections.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from .launch import detached
from .recipe import Algorithm, Recipe
from .rule import Decay, Settings, Tensor, norm64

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
    """A setting that is None is stored as 0."""
    return [float(settings[name] or 0) for name in table_columns(algorithm)]


def _every(period: Tensor, count: Tensor) -> Tensor:
    return tf.cast(tf.equal(tf.math.floormod(count, tf.maximum(period, 1.0)), 0.0), tf.float64)


def _columns(
    algorithm: Algorithm, table: Tensor, rates: Tensor, steps: Tensor, unscale: Tensor, norms: Tensor
) -> dict[str, Tensor]:
    row = Settings(**dict(zip(table_columns(algorithm), tf.unstack(table, axis=1), strict=True)))
    step = tf.cast(steps, tf.float64) + 1.0
    t = tf.maximum(step - row.first_step, 1.0)
    unscale /= tf.where(row.loss_scale_factor > 0, row.loss_scale_factor, 1.0)
    limit = row.clipnorm + row.global_clipnorm
    length = tf.where(row.global_clipnorm > 0, norm64(norms), norms) * unscale
    clipping = tf.where(limit > 0, limit / tf.where(length <= limit, limit, length), 1.0)

    # Stochastic weight averaging samples step swa_start + 1 and every swa_frequency-th after it.
    since = step - tf.maximum(row.swa_start, row.first_step) - 1.0
    samples = tf.floor(since / tf.maximum(row.swa_frequency, 1.0)) + 1.0
    columns = {
        "t": t,
        "lr": tf.gather(rates, tf.cast(row.rate_source, tf.int32)) * row.lr_scale,
        "weight_decay": row.weight_decay,
        "unscale": unscale,
        "clipping": clipping,
        "gradient_scale": unscale * clipping,
        "clipvalue": row.clipvalue,
        "adaptive_clip": row.adaptive_clip,
        "ema_weight": 1.0 - row.ema_momentum,
        "ema_overwrite": _every(row.ema_overwrite_frequency, step),
        "swa_weight": tf.where(since > 0, _every(row.swa_frequency, since) / samples, 1.0),
        "lookahead_sync": _every(row.lookahead_steps, t),
        "lookahead_alpha": row.lookahead_alpha,
    }
    columns.update({name: getattr(row, name) for name in algorithm.numbers})
    for name in algorithm.decays:
        rate = getattr(row, name)
        decay = Decay(rate, 1.0 - rate, 1.0 / (1.0 - rate**t))
        columns.update({f"{name}.{field}": value for field, value in decay._asdict().items()})
    if algorithm.rule.derive:
        columns.update(algorithm.rule.derive(as_settings(algorithm, columns)))
    return columns


def coefficients(algorithm: Algorithm, *tensors: Tensor) -> Tensor:
    """One row of `coefficient_names` for each row of the table.

    Args:
        tensors: the table's rows; the rates that `rate_source` picks from; the steps taken so far; a factor
            for all gradients; and the norm of each gradient before that factor.
    """
    return tf.stack(list(_columns(algorithm, *tensors).values()), axis=1)


@functools.cache
def coefficient_names(algorithm: Algorithm) -> tuple[str, ...]:
    def probe() -> tuple[str, ...]:
        one = tf.ones([1], tf.float64)
        table = tf.zeros([1, len(table_columns(algorithm))], tf.float64)
        return tuple(_columns(algorithm, table, one, one[0], one[0], one))

    return detached(probe)


def as_settings(algorithm: Algorithm, columns: Mapping[str, Tensor]) -> Settings:
    values: dict[str, Any] = dict(columns, first=columns["t"] <= 1.0)
    for name in algorithm.decays:
        values[name] = Decay(*(values.pop(f"{name}.{field}") for field in Decay._fields))
    return Settings(**values)


def unpack(recipe: Recipe, row: Tensor, pooled: tuple[str, ...]) -> Settings:
    """A variable's row of coefficients, followed by the `pooled` scalars, as its rule reads them."""
    names = coefficient_names(recipe.algorithm) + pooled
    columns = dict(zip(names, tf.unstack(tf.cast(row, recipe.compute)), strict=True))
    step = tf.cast(row[0], tf.int64)
    return as_settings(recipe.algorithm, columns).replace(step=step, **dict(recipe.options))
