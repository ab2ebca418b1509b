"""`catch_up`: a row makes up for the steps that it has missed, before its own update.

The model has read the row by then, so its gradient would be taken at old weights. Therefore an update also moves the
row in advance, for as many steps as it has just missed, and the next one takes that back.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import tensorflow as tf

from ..rule import Drift, Result, Settings, State, Tensor
from .config import StaticConfig
from .history import VISITS, History, Span, series_of
from .stages import by_row, decay_fraction, rule_state


class CatchUp:
    """For the rows of `slots`, which are some of the variable's or, with `all_rows`, a whole shard's."""

    def __init__(self, config: StaticConfig, slots: State, all_rows: bool = False) -> None:
        assert config.rule.drift
        self.config, self.slots, self.all_rows = config, slots, all_rows
        self.drift: Drift = config.rule.drift
        self.history = History(config.shape[0], slots)
        self.places, self.advance = tf.cast(slots[VISITS][:, 0], tf.int32), slots[VISITS][:, 1]

    def _prepared(self, sums: Tensor) -> Tensor:
        return tf.stack(list(self.drift.prepare(tf.unstack(sums, axis=-1))), -1)

    def _distance(self, state: State, numbers: Sequence[Tensor], w: Tensor) -> Tensor:
        return self.drift.distance(rule_state(self.config, state), [by_row(x, w) for x in numbers])

    @functools.cached_property
    def _missed(self) -> Tensor:
        """The numbers for `missed_steps`, by row. For all rows they go by place, of which there are far fewer."""
        span, one_step = self.history.since(tf.range(self.history.size.length) if self.all_rows else self.places)
        decays = span.products[:, 1 + one_step.shape[-1] :]
        numbers = tf.concat([1.0 - span.products[:, :1], self._prepared(span.sums), one_step, decays], 1)
        return tf.cast(numbers, self.config.compute_dtype)

    def missed_steps(self, w: Tensor) -> Result:
        """The weights and the rule's state, as if every step so far had updated these rows."""
        shrinkage, *rest = tf.unstack(tf.gather(self._missed, self.places) if self.all_rows else self._missed, axis=1)
        count = len(series_of(self.drift))
        moved, paid, decays = rest[:count], rest[count : 2 * count], rest[2 * count :]

        w = w - by_row(self.advance, w) * self._distance(self.slots, paid, w)
        w = w + (self._distance(self.slots, moved, w) - by_row(shrinkage, w) * w)
        decayed = zip(self.drift.decays, decays, strict=True)
        return w, {name: self.slots[name] * by_row(x, self.slots[name]) for name, x in decayed if name in self.slots}

    def _visits(self, place: Tensor, advance: Tensor) -> State:
        return {VISITS: tf.stack([tf.zeros_like(advance) + tf.cast(place, advance.dtype), advance], 1)}

    def up_to_date(self) -> State:
        """The record of rows that have missed nothing, and are not ahead."""
        return self._visits(self.history.now, tf.zeros_like(self.advance))

    def after_update(self, w: Tensor, state: State, h: Settings, swept: Tensor) -> Result:
        """Moves the rows in advance and records the step. `h` is in float64; `swept` marks rows not in the batch."""
        shrinkage = decay_fraction(self.config, h)
        if self.config.unlisted_rows == "skip_decay":
            shrinkage = tf.zeros_like(shrinkage)
        step = Span.of_step(self.drift, h, shrinkage)
        length = self.history.size.length
        advance = tf.zeros_like(self.advance)
        one_step = self._prepared(step.sums)
        if self.drift.series:
            missed, ratio = (tf.cast(x, w.dtype) for x in ((self.history.now - self.places) % length, step.ratios[0]))
            advance = tf.where(ratio < 1, (1.0 - ratio**missed) / (1.0 - ratio), missed)  # 1 + ratio + ratio² + …
            advance = tf.cast(tf.cast(tf.where(swept, self.advance, advance), tf.float32), w.dtype)  # as it is stored
            numbers = tf.unstack(tf.cast(one_step, w.dtype))
            w = w + by_row(advance, w) * self._distance({**self.slots, **state}, numbers, w)
        visits = self._visits((self.history.now + 1) % length, advance)
        return w, {**state, **visits, **self.history.after(self._missed).with_step(step, one_step)}
