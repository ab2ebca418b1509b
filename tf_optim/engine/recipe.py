"""Everything about a variable's update that is fixed when its kernel is compiled."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import tensorflow as tf

from ..rule import ParameterInfo, Rule, Settings, Shape, Slot, scalar_slot
from .launch import Mode
from .precision import HALF, compute_dtype

# State that the engine keeps beside the rule's.
AVERAGE = "average"
SLOW = "slow_weights"
COMPENSATION = "compensation"
# 0 until the slot has been set from the weights. The step count cannot tell: a variable may join mid-trace.
STARTED = {AVERAGE: "average_started", SLOW: "slow_weights_started"}


class Algorithm(NamedTuple):
    """A rule, and how each of its settings reaches it."""

    rule: Rule
    numbers: tuple[str, ...]
    decays: tuple[str, ...]
    options: tuple[str, ...]


class Stored(NamedTuple):
    """A slot with its shape and type settled."""

    name: str
    initial: float
    shape: Shape
    per_row: bool
    dtype: tf.DType

    @property
    def bytes(self) -> int:
        return int(math.prod(self.shape) * self.dtype.size)


@dataclass(frozen=True)
class Recipe:
    """Variables with equal recipes share their kernels. Rates and other numbers are not part of it."""

    algorithm: Algorithm
    options: tuple[tuple[str, Any], ...]
    shape: Shape
    dtype: tf.DType
    slots: tuple[Stored, ...]
    mode: Mode
    clip_value: bool
    adaptive_clip: bool
    l2: bool
    centralize: bool
    cautious: bool
    overwrite: bool  # the average replaces the weights from time to time

    @cached_property
    def _hash(self) -> int:
        return hash(tuple(getattr(self, name) for name in self.__dataclass_fields__))

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(slot.name for slot in self.slots)

    @property
    def rule(self) -> Rule:
        return self.algorithm.rule

    @property
    def compute(self) -> tf.DType:
        return compute_dtype(self.dtype)

    @property
    def rowwise(self) -> bool:
        """Whether a row can be updated without looking at the others."""
        return bool(self.shape) and self.rule.rowwise and not self.coupled_by

    @property
    def coupled_by(self) -> str | None:
        """The add-on, if any, that makes each row's update depend on all rows."""
        for name, used in (
            ("grad_centralization", self.centralize),
            ("adaptive_clip", self.adaptive_clip),
            ("cautious", self.cautious),
        ):
            if used:
                return name
        return None

    @property
    def rests(self) -> bool:
        """Whether, without weight decay, rows with a zero gradient stay as they are."""
        return self.rowwise and self.rule.zero_gradient_is_noop(
            set(self.names) - {*STARTED, *STARTED.values(), COMPENSATION}
        )


def make_recipe(algorithm: Algorithm, settings: Mapping[str, Any], role: ParameterInfo, dtype: tf.DType) -> Recipe:
    rule, h = algorithm.rule, Settings(**settings)
    options = {name: settings[name] for name in algorithm.options}
    if rule.specialize:
        options.update(rule.specialize(h, role))

    slots = list(rule.slots(h.replace(**options), role.shape))
    if h.use_ema or h.swa_start is not None:
        slots += [Slot(AVERAGE, exact=True), scalar_slot(STARTED[AVERAGE])]
    if h.lookahead_steps:
        slots += [Slot(SLOW, exact=True), scalar_slot(STARTED[SLOW])]
    if dtype in HALF:
        slots.append(Slot(COMPENSATION, exact=True))

    def settle(slot: Slot) -> Stored:
        kept = compute_dtype(dtype) if slot.exact or not h.state_dtype else tf.as_dtype(h.state_dtype)
        shape = role.shape if slot.shape is None else slot.shape
        return Stored(slot.name, slot.initial, shape, slot.per_row and bool(role.shape), kept)

    return Recipe(
        algorithm=algorithm,
        options=tuple(sorted(options.items())),
        shape=role.shape,
        dtype=dtype,
        slots=tuple(map(settle, slots)),
        mode="xla" if h.jit_compile else "python",
        clip_value=h.clipvalue is not None,
        adaptive_clip=h.adaptive_clip is not None and not role.is_bias_or_norm,
        l2=h.weight_decay_mode == "l2",
        centralize=h.grad_centralization and len(role.shape) > 1,
        cautious=h.cautious,
        overwrite=bool(h.use_ema and h.ema_overwrite_frequency),
    )
