"""Everything about a variable's update that is fixed when its kernel is compiled."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import tensorflow as tf

from tf_optim._update import averaging, blocks, history, lookahead, quantization
from tf_optim._update.algorithm import Algorithm
from tf_optim._update.precision import COMPENSATION, HALF, compute_dtype
from tf_optim._utils.segments import BLOCK
from tf_optim.rule import ParameterInfo, Rule, Settings, Shape, Slot

ANY_SHAPE: Any = None
ANY_SIZE: Any = None  # of an axis
NARROW_ROW = 4  # values; a scale for each row of so few costs as much as int8 saves over bfloat16
IN_CHUNKS_FROM = 1 << 18  # weights; a larger tensor is worth updating a few rows at a time
_COMPENSATION_SLOT = Slot(COMPENSATION, exact=True)


class SlotSpec(NamedTuple):
    """A slot with its shape and type settled."""

    name: str
    initial: float
    shape: Shape
    per_row: bool
    dtype: tf.DType

    @property
    def bytes(self) -> int:
        return int(math.prod(self.shape) * self.dtype.size)

    @property
    def quantized(self) -> bool:
        return quantization.is_quantized(self)

    @property
    def scales(self) -> str:
        """The name of the slot that goes with a `quantized` one."""
        return self.name + quantization.SCALES

    @property
    def stored(self) -> tuple[SlotSpec, ...]:
        """What holds it: itself, or its codes and their scales."""
        if not self.quantized:
            return (self,)
        code, scale = quantization.constant(self.initial)
        shape = blocks.scales_shape(self.shape, self.per_row)
        return self._replace(initial=code), SlotSpec(
            self.scales, scale, shape, self.per_row, tf.float32
        )


@dataclass(frozen=True)
class StaticConfig:
    """Variables with equal configs share their kernels.

    Learning rates and other numbers are not part of it.
    """

    algorithm: Algorithm
    static_settings: tuple[tuple[str, Any], ...]  # the Python values that the rule sees
    shape: Shape
    dtype: tf.DType
    rule_slots: tuple[SlotSpec, ...] = ()
    # The slots of the weight average, Lookahead, 16-bit weights and catch-up.
    other_slots: tuple[SlotSpec, ...] = ()
    rowwise: bool = False  # a row can be updated without looking at the others
    clip_value: bool = False
    adaptive_clip: bool = False
    l2: bool = False
    centralize: bool = False
    unit_axes: tuple[int, ...] = ()  # for adaptive clipping and centralization
    cautious: bool = False
    lookahead: bool = False
    average: bool = False
    swa: bool = False  # the average, where it is on, is SWA's
    ema_overwrite: bool = False
    catch_up: bool = False
    independent_decay: bool = False  # the learning rate does not scale it
    unlisted_rows: str = "update"  # as the argument; "update" too where `lazy` leaves them alone
    average_from_initial: bool = False  # it starts from the weights before the first step
    uneven_blocks: bool = False  # of a pack: the blocks of its int8 slots differ in size

    def __post_init__(self) -> None:
        blocks_span_rows = any(slot.quantized and not slot.per_row for slot in self.rule_slots)
        if blocks_span_rows or self.mixing_stages:
            object.__setattr__(self, "rowwise", False)

    @property
    def mixing_stages(self) -> list[str]:
        """The stages in use that make one weight's update depend on others.

        A variable with any is not updated by rows, in tiles or, as a rule, in a pack.
        """
        stages = {
            "grad_centralization": self.centralize,
            "adaptive_clip": self.adaptive_clip,
            "cautious": self.cautious,
        }
        return [name for name, is_used in stages.items() if is_used]

    @cached_property
    def _hash(self) -> int:
        return hash(tuple(getattr(self, name) for name in self.__dataclass_fields__))

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def slots(self) -> tuple[SlotSpec, ...]:
        """All slots as they are stored, so with the scales of int8 ones."""
        return tuple(part for slot in self.rule_slots for part in slot.stored) + self.other_slots

    @cached_property
    def quantized(self) -> tuple[SlotSpec, ...]:
        """The slots that hold int8 codes, and those of their scales."""
        return tuple(part for slot in self.rule_slots if slot.quantized for part in slot.stored)

    @cached_property
    def rule(self) -> Rule:
        return self.algorithm.rule

    @cached_property
    def compute_dtype(self) -> tf.DType:
        return compute_dtype(self.dtype)

    @cached_property
    def zero_gradient_is_noop(self) -> bool:
        """Whether, without weight decay, a zero gradient changes nothing in any stage."""
        if self.rule.rowwise is False or self.mixing_stages:
            return False
        return self.rule.zero_gradient_is_noop({slot.name for slot in self.rule_slots})

    @cached_property
    def is_elementwise(self) -> bool:
        """Whether the rule treats each weight of this variable alone."""
        return self.rule.is_elementwise or dict(self.static_settings).get("elementwise") is True

    def _reshaped(self, shape: Shape, slot_shape: Callable[[SlotSpec], Shape]) -> StaticConfig:
        rule_slots = tuple(slot._replace(shape=slot_shape(slot)) for slot in self.rule_slots)
        other_slots = tuple(slot._replace(shape=slot_shape(slot)) for slot in self.other_slots)
        return replace(self, shape=shape, rule_slots=rule_slots, other_slots=other_slots)

    @cached_property
    def shapeless(self) -> StaticConfig:
        """The same without its shapes, apart from those of scalars."""
        return self._reshaped(ANY_SHAPE, lambda slot: ANY_SHAPE if slot.shape else ())

    @cached_property
    def family(self) -> StaticConfig:
        """What is left without anything that may follow from a shape.

        It tells which programs are alike.
        """
        return replace(self.shapeless, static_settings=(), unit_axes=())

    @cached_property
    def for_any_shape(self) -> StaticConfig | None:
        """The `shapeless` config, if a dense step treats each weight alone.

        One trace then serves all shapes.
        """
        simple = all(slot.shape in (self.shape, ()) and slot.dtype.size >= 4 for slot in self.slots)
        if self.shape and simple and self.is_elementwise and not self.mixing_stages:
            return self.shapeless
        return None

    @cached_property
    def packed(self) -> StaticConfig | None:
        """The same for a pack with any number of blocks.

        None if a step needs the variable's shape.
        """
        # `cautious` takes its mean through `segments`, so it works in a pack.
        if not self.shape or self.catch_up or set(self.mixing_stages) - {"cautious"}:
            return None
        if not ((self.is_elementwise or self.rule.is_packable) and self.rule.others_are_packable):
            return None
        if self.quantized and not self.coded_width:
            return None
        for slot in (*self.rule_slots, *self.other_slots):
            # Such a slot is stored several times over, and stochastic rounding would make the
            # copies differ.
            if slot.shape != self.shape and (
                slot.dtype.size < 4 or not _broadcasts(slot.shape, self.shape)
            ):
                return None
        # What only tells how a variable treats its rows must not keep it from the others' pack.
        alike = replace(
            self,
            rule_slots=tuple(
                slot._replace(per_row=slot.per_row or slot.quantized) for slot in self.rule_slots
            ),
            rowwise=False,
            uneven_blocks=self.coded_width % blocks.SCALE_BLOCK > 0,
        )
        return alike._reshaped(
            (ANY_SIZE, BLOCK), lambda slot: (ANY_SIZE, BLOCK if slot.shape else 1)
        )

    @cached_property
    def coded_width(self) -> int:
        """The values that the int8 slots divide into blocks: a row's, or all.

        It is 0 if there is no such slot, or if a pack cannot hold them.
        """
        coded = [slot for slot in self.rule_slots if slot.quantized]
        widths = {blocks.width_of(slot.shape, slot.per_row) for slot in coded}
        # A narrower row has more scales than a pack has room for.
        if len(widths) != 1 or min(widths) < blocks.SCALE_BLOCK:
            return 0
        return min(widths)

    @cached_property
    def for_any_table(self) -> StaticConfig:
        """The same for any table of this width."""

        def slot_shape(slot: SlotSpec) -> Shape:
            if self.catch_up and slot.name in (history.PRODUCTS, history.SUMS):
                return (ANY_SIZE, ANY_SIZE, *slot.shape[2:])
            return (ANY_SIZE, *slot.shape[1:]) if slot.per_row else slot.shape

        return self._reshaped((ANY_SIZE, *self.shape[1:]), slot_shape)

    @cached_property
    def for_any_rows(self) -> StaticConfig:
        """The config `for_any_table` without the history, for a kernel that gets only some rows."""
        table = self.for_any_table
        slots = [
            slot for slot in table.other_slots if slot.per_row or slot.name not in history.SLOTS
        ]
        return replace(table, other_slots=tuple(slots))

    @property
    def touches_all_rows(self) -> list[str]:
        """The options in use that need all rows in a step, even with `catch_up`."""
        options = []
        if self.ema_overwrite:
            options.append("ema_overwrite_frequency")
        if self.lookahead:
            options.append("lookahead_steps")
        return options + self.mixing_stages


def _broadcasts(shape: Shape, to: Shape) -> bool:
    """Returns whether `shape` is a scalar's, or differs from `to` only by axes of size 1."""
    return not shape or (
        len(shape) == len(to)
        and all(size in (1, full) for size, full in zip(shape, to, strict=True))
    )


def check_stages(name: str, rule: Rule, h: Settings) -> None:
    """Refuses a `weight_decay_mode` or `unlisted_rows` that the class `name` cannot honour."""
    if h.weight_decay and h.weight_decay_mode == "independent" and rule.decays_inside:
        refusal = f'{name} cannot have `weight_decay_mode="independent"`'
        raise ValueError(f"{refusal}: its update rule decays the weights itself.")
    if h.lazy and not h.catch_up:
        return
    if h.unlisted_rows == "skip_decay" and h.weight_decay:
        refusal = f'{name} cannot have `unlisted_rows="skip_decay"`'
        if h.weight_decay_mode == "l2":
            raise ValueError(f"{refusal} with L2 decay, which is a part of the gradient.")
        if rule.decays_inside:
            raise ValueError(f"{refusal}: its update rule decays the weights itself.")
    if h.unlisted_rows == "skip_weights":
        refusal = f'{name} cannot have `unlisted_rows="skip_weights"`'
        if rule.rowwise is False:
            raise ValueError(f"{refusal}: each row's update depends on the other rows.")
        if rule.evaluate:
            raise ValueError(f"{refusal}: its own average assumes that the weights have moved.")
        if h.catch_up:
            raise ValueError(f"{refusal} with `catch_up`, which moves the weights of those rows.")


def _can_centralize(info: ParameterInfo) -> bool:
    if info.units:
        return True
    # A unit of one weight would lose all of its gradient.
    return not info.is_bias_or_norm and math.prod(info.shape[axis] for axis in info.unit_axes) > 1


def _in_eight_bits(slot: SlotSpec, quantizable: bool, info: ParameterInfo, lazy: bool) -> SlotSpec:
    """Returns how `state_dtype="int8"` stores a slot.

    One that is much smaller than its variable, or than a block, saves nothing and stays as it is.
    """
    size = math.prod(slot.shape)
    width = math.prod(slot.shape[1:])
    if size < max(blocks.SCALE_BLOCK, math.prod(info.shape)):
        return slot
    # Rows that are narrower than a block share one, unless they must be updated apart.
    by_rows = slot.per_row and (
        lazy or width >= blocks.SCALE_BLOCK or (size >= IN_CHUNKS_FROM and width > NARROW_ROW)
    )
    if not quantizable or (by_rows and width <= NARROW_ROW):
        return slot._replace(dtype=tf.bfloat16)
    return slot._replace(dtype=tf.int8, per_row=by_rows)


def make_config(
    algorithm: Algorithm,
    settings: Mapping[str, Any],
    info: ParameterInfo,
    dtype: tf.DType,
    constrained: bool = False,
) -> StaticConfig:
    """Returns a variable's config, given its settings.

    `constrained` says whether it has a constraint.
    """
    rule = algorithm.rule
    h = Settings(**settings)
    static = {name: settings[name] for name in algorithm.static}
    if rule.specialize:
        static.update(rule.specialize(h, info))

    rule_slots = rule.slots(Settings(**{**settings, **static}), info.shape)
    lazy = h.lazy or h.catch_up or rule.zero_gradient_is_noop({slot.name for slot in rule_slots})

    def settled(slot: Slot) -> SlotSpec:
        shape = info.shape if slot.shape is None else tuple(slot.shape)
        per_row = slot.per_row and bool(shape) and shape[:1] == info.shape[:1]
        spec = SlotSpec(slot.name, slot.initial, shape, per_row, compute_dtype(dtype))
        if h.state_dtype == "int8" and slot is _COMPENSATION_SLOT:
            return spec._replace(dtype=tf.bfloat16)
        if slot.exact or not h.state_dtype:
            return spec
        if h.state_dtype == "int8":
            # Offsets are added to the weights, and what `evaluate` writes holds them.
            quantizable = slot.quantizable and slot.name not in (
                *rule.offsets,
                *rule.evaluate_writes,
            )
            return _in_eight_bits(spec, quantizable, info, lazy)
        return spec._replace(dtype=tf.as_dtype(h.state_dtype))

    average = averaging.is_on(settings)
    other_slots: list[Slot] = []
    if average:
        other_slots += averaging.SLOTS
    if h.lookahead_steps:
        other_slots += lookahead.SLOTS
    if dtype in HALF:
        other_slots.append(_COMPENSATION_SLOT)

    adaptive_clip = h.adaptive_clip is not None and not info.is_bias_or_norm
    centralize = h.grad_centralization and _can_centralize(info)
    rowwise = rule.rowwise
    if rowwise is None:  # the rule does not say, so `lazy` is the user's word for it
        rowwise = h.lazy or h.catch_up
    only_listed_rows = h.lazy and not h.catch_up
    config = StaticConfig(
        algorithm=algorithm,
        static_settings=tuple(sorted(static.items())),
        shape=info.shape,
        dtype=dtype,
        rule_slots=tuple(map(settled, rule_slots)),
        other_slots=tuple(map(settled, other_slots)),
        rowwise=bool(info.shape) and rowwise,
        clip_value=h.clipvalue is not None,
        adaptive_clip=adaptive_clip,
        l2=h.weight_decay_mode == "l2",
        centralize=centralize,
        unit_axes=info.unit_axes if adaptive_clip or centralize else (),
        cautious=h.cautious,
        lookahead=bool(h.lookahead_steps),
        average=average,
        swa=h.swa_start is not None,
        ema_overwrite=bool(h.use_ema and h.ema_overwrite_frequency),
        independent_decay=h.weight_decay_mode == "independent",
        unlisted_rows="update" if only_listed_rows else h.unlisted_rows,
        average_from_initial=average and h.ema_start == 0,
    )
    # What must see every row in every step gets the exact path, whose result is the one that
    # catch-up stands for.
    if (
        h.catch_up
        and info.may_be_table
        and config.rowwise
        and not (config.touches_all_rows or constrained)
    ):
        return replace(
            config,
            catch_up=True,
            other_slots=config.other_slots + _catch_up_slots(rule, info.shape[0], average),
        )
    return config


def _catch_up_slots(rule: Rule, rows: int, average: bool) -> tuple[SlotSpec, ...]:
    assert rule.drift
    series = len(history.series_of(rule.drift))
    products = 1 + series + len(rule.drift.decays)
    sums = 2
    if average:
        products += 2
        sums += 1
    entries = history.Size.of(rows).shape
    return (
        SlotSpec(history.VISITS, 0.0, (rows, 2), True, tf.float32),
        SlotSpec(history.CLOCK, 0.0, (), False, tf.float64),
        SlotSpec(history.PRODUCTS, 1.0, (*entries, products), False, tf.float64),
        SlotSpec(history.SUMS, 0.0, (*entries, sums, series), False, tf.float64),
    )
