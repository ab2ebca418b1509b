"""`catch_up`: a row makes up for the steps that it has missed, before its own update.

An `Embedding` sees the result of those steps already; see `_runtime.lookups`. A table that is read
in another way would give a gradient at old weights. Therefore an update also moves the row in
advance, for as many steps as it has just missed, and the next one takes that back.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_optim._update import averaging, history
from tf_optim._update.averaging import AVERAGE, STARTED
from tf_optim._update.coefficients import Coefficients
from tf_optim._update.config import StaticConfig
from tf_optim._update.history import VISITS, Ring, Since, Span, Step
from tf_optim._update.stages import by_row, decay_fraction, rule_state, update_parameter
from tf_optim.rule import Drift, Result, Settings, State, Tensor


def _drift(config: StaticConfig) -> Drift:
    assert config.rule.drift
    return config.rule.drift


def _prepared(config: StaticConfig, sums: Tensor) -> Tensor:
    return tf.stack(list(_drift(config).prepare(tf.unstack(sums, axis=-1))), -1)


def _distance(config: StaticConfig, slots: State, numbers: Sequence[Tensor], w: Tensor) -> Tensor:
    if not _drift(config).series:  # a lookup has then not read the state
        return tf.zeros((), w.dtype)
    return _drift(config).distance(rule_state(config, slots), [by_row(x, w) for x in numbers])


class _Missed(NamedTuple):
    """What each row's missed steps come to. Every tensor has one number for each row."""

    shrinkage: Tensor  # by weight decay
    moved: Sequence[Tensor]  # for `Drift.distance`
    one_step: Sequence[Tensor]  # likewise, for each step that the row was moved in advance
    decays: dict[str, Tensor]  # by slot
    # With a weight average: the share that the steps replace, then its `shrinkage` and `moved`.
    of_average: Sequence[Tensor]

    @classmethod
    def of(cls, config: StaticConfig, missed: Tensor) -> _Missed:
        """Names the columns from `missed_numbers`."""
        drift = _drift(config)
        columns = iter(tf.unstack(missed, axis=1))
        series = history.series_of(drift)
        return cls(
            shrinkage=next(columns),
            moved=[next(columns) for _ in series],
            one_step=[next(columns) for _ in series],
            decays={name: next(columns) for name in drift.decays},
            of_average=list(columns),
        )


def missed_numbers(config: StaticConfig, since: Since) -> Tensor:
    """Returns a row of numbers for `missed_steps` for each place."""
    span = since.span
    one_step = since.one_step
    shrinkage = 1.0 - span.products[:, :1]
    first_decay = 1 + one_step.shape[-1]
    decays = span.products[:, first_decay : first_decay + len(_drift(config).decays)]
    numbers = [shrinkage, _prepared(config, span.sums), one_step, decays]
    if span.has_average:
        numbers += [1.0 - span.products[:, -2:], _prepared(config, span.averaged)]
    return tf.cast(tf.concat(numbers, 1), config.compute_dtype)


def _before_the_advance(config: StaticConfig, w: Tensor, slots: State, missed: _Missed) -> Tensor:
    return w - by_row(slots[VISITS][:, 1], w) * _distance(config, slots, missed.one_step, w)


def _movement(
    config: StaticConfig, w: Tensor, slots: State, moved: Sequence[Tensor], shrinkage: Tensor
) -> Tensor:
    return _distance(config, slots, moved, w) - by_row(shrinkage, w) * w


def missed_weights(config: StaticConfig, w: Tensor, slots: State, numbers: Tensor) -> Tensor:
    """Returns the weights, as if every step so far had updated these rows."""
    missed = _Missed.of(config, numbers)
    w = _before_the_advance(config, w, slots, missed)
    return w + _movement(config, w, slots, missed.moved, missed.shrinkage)


def missed_steps(
    config: StaticConfig, w: Tensor, slots: State, numbers: Tensor, t: Tensor
) -> Result:
    """Returns the weights and the state, as if every step so far had updated these rows.

    `t` is the present step, by which the average is rounded.
    """
    missed = _Missed.of(config, numbers)
    state = {}
    for name, decay in missed.decays.items():
        if name in slots:
            state[name] = slots[name] * by_row(decay, slots[name])

    w = _before_the_advance(config, w, slots, missed)
    if config.average:
        weight, shrinkage, *moved = missed.of_average
        movement = _movement(config, w, slots, moved, shrinkage)
        state[AVERAGE] = averaging.moved(slots[AVERAGE], w, by_row(weight, w), t, movement)
    return w + _movement(config, w, slots, missed.moved, missed.shrinkage), state


def this_step(config: StaticConfig, slots: State, coefficients: Coefficients, h: Settings) -> Step:
    """Returns what the present step does to a row without a gradient. `h` is in float64."""
    shrinkage = decay_fraction(config, h)
    if config.unlisted_rows == "skip_decay":
        shrinkage = tf.zeros_like(shrinkage)
    span = Span.of_step(_drift(config), h, shrinkage)
    if config.average:
        span = span.with_average(*_shares_in_average(config, slots, coefficients))
    return Step(span, _prepared(config, span.sums))


def _shares_in_average(
    config: StaticConfig, slots: State, coefficients: Coefficients
) -> tuple[Tensor, Tensor]:
    """Returns the shares of the old average and of this step's weights in the new average."""
    weight = coefficients.average_weight
    if config.swa:
        weight, _ = averaging.since_restart(slots[STARTED], weight)
    weight = tf.cast(weight, tf.float64)
    has_started = slots[STARTED] > 0
    kept = tf.where(has_started, 1.0 - weight, tf.zeros_like(weight))
    return kept, weight if config.average_from_initial else 1.0 - kept


def update(
    config: StaticConfig,
    w: Tensor,
    g: Tensor,
    slots: State,
    coefficients: Coefficients,
    h: Settings,
    missed: Tensor,
    step: Step,
    ring: Ring,
    swept: Tensor,
) -> Result:
    """Makes up for the steps that some rows have missed, updates them, and moves them in advance.

    `swept` marks the rows that are not in the batch.
    """
    w, state = missed_steps(config, w, slots, missed, coefficients.t)
    listed = None if config.unlisted_rows == "update" else ~swept
    w, changed = update_parameter(config, w, g, {**slots, **state}, coefficients, h, listed)
    changed = {**state, **changed}

    advance = tf.zeros_like(slots[VISITS][:, 1])
    if _drift(config).series:
        gap = tf.cast((ring.now - history.places(slots[VISITS])) % ring.length, w.dtype)
        ratio = tf.cast(step.span.ratios[0], w.dtype)
        # 1 + ratio + ratio² + …
        advance = tf.where(ratio < 1, (1.0 - ratio**gap) / (1.0 - ratio), gap)
        advance = tf.where(swept, slots[VISITS][:, 1], advance)
        advance = tf.cast(tf.cast(advance, tf.float32), w.dtype)  # as it is stored
        numbers = tf.unstack(tf.cast(step.one_step, w.dtype))
        w = w + by_row(advance, w) * _distance(config, {**slots, **changed}, numbers, w)
    return w, {**changed, VISITS: history.visits(ring.next, advance)}
