"""What an update step does to one tensor: the rule, and the stages before and after it."""

from __future__ import annotations

import tensorflow as tf

from tf_optim._update import averaging, clipping, lookahead, results
from tf_optim._update.coefficients import Coefficients
from tf_optim._update.config import StaticConfig
from tf_optim._utils import segments
from tf_optim.rule import Result, Settings, State, Tensor

CAUTIOUS_FLOOR = 1e-3


def update_parameter(
    config: StaticConfig,
    w: Tensor,
    g: Tensor | None,
    slots: State,
    coefficients: Coefficients,
    h: Settings,
    listed: Tensor | None = None,
) -> Result:
    """Takes one step on one tensor, and returns the new weights and the slots that have changed.

    Args:
        config: The variable's.
        w: Its weights, or some of their rows.
        g: Their gradient. Without one, only Lookahead and the average move.
        slots: Their state.
        coefficients: The numbers for the stages around the rule.
        h: The numbers for the rule.
        listed: For each row, whether the gradient lists it. None: it lists all. The others stay
            as they are, unless `config.unlisted_rows` skips only a part of their update.
    """
    before = w
    changed: dict[str, Tensor] = {}

    # Clipping, weight decay and the rule.
    if g is not None:
        g, h = prepare_gradient(config, w, g, coefficients, h)
        if not (config.l2 or config.rule.decays_inside):
            w = _decayed(config, w, h, listed)
        state = rule_state(config, slots)
        moved, new = results.checked(
            config.algorithm, "update", config.rule.update(w, g, state, h), w, state
        )
        w = _cautious(w, moved, g) if config.cautious else moved
        changed.update(new)

    # The rows that the gradient does not list take back what they should not have got.
    if listed is not None and config.unlisted_rows != "skip_decay":
        w = tf.where(by_row(listed, w), w, before)
        unlisted = _unlisted_state(config, slots, h)
        for slot in config.rule_slots:
            name = slot.name
            # Its blocks may span rows.
            has_rows = slot.per_row or (slot.quantized and slot.shape == config.shape)
            if has_rows and name in changed and name in unlisted:
                changed[name] = tf.where(by_row(listed, slots[name]), changed[name], unlisted[name])

    if config.lookahead:
        w, new = lookahead.update(
            before,
            w,
            slots,
            coefficients.lookahead_sync,
            coefficients.lookahead_alpha,
            coefficients.t,
        )
        changed.update(new)
    if config.average:
        w, new = _update_average(config, before, w, slots, coefficients)
        changed.update(new)
    return w, changed


def _update_average(
    config: StaticConfig, before: Tensor, w: Tensor, slots: State, coefficients: Coefficients
) -> Result:
    if config.swa:
        return averaging.update_swa(w, slots, coefficients.average_weight, coefficients.t)
    if config.average_from_initial:
        slots = {**slots, **averaging.start(before, slots)}
    overwrite = coefficients.ema_overwrite if config.ema_overwrite else None
    return averaging.update(w, slots, coefficients.average_weight, overwrite, coefficients.t)


def decay_fraction(config: StaticConfig, h: Settings) -> Tensor:
    """Returns the share of the weights that decay takes in a step, apart from the gradient."""
    if config.independent_decay:
        return h.weight_decay
    return h.weight_decay * h.lr


def _decayed(config: StaticConfig, w: Tensor, h: Settings, listed: Tensor | None) -> Tensor:
    decayed = w - w * decay_fraction(config, h)
    if listed is not None and config.unlisted_rows == "skip_decay":
        return tf.where(by_row(listed, w), decayed, w)
    return decayed


def _unlisted_state(config: StaticConfig, slots: State, h: Settings) -> State:
    """Returns the slots of rows whose weights stay, where they do not follow a zero gradient."""
    if config.unlisted_rows == "update":  # a lazy step
        return slots
    if config.rule.fade:
        return config.rule.fade(rule_state(config, slots), h)
    return {}


def prepare_gradient(
    config: StaticConfig, w: Tensor, g: Tensor, coefficients: Coefficients, h: Settings
) -> tuple[Tensor, Settings]:
    """Unscales and clips the gradient, adds L2 decay, centralizes.

    Also returns the settings for the rule.
    """
    g = g * coefficients.gradient_scale
    if config.clip_value:
        g = tf.clip_by_value(g, -coefficients.clipvalue, coefficients.clipvalue)
    if config.adaptive_clip:
        g = clipping.clip_adaptively(g, w, coefficients.adaptive_clip, config.unit_axes)
    if config.l2:
        g = g + h.weight_decay * w
        h = h.replace(weight_decay=tf.zeros_like(h.weight_decay))
    if config.centralize:
        g = g - tf.reduce_mean(g, config.unit_axes, keepdims=True)
    return g, h


def _cautious(w: Tensor, moved: Tensor, g: Tensor) -> Tensor:
    """Cautious updates (Liang et al., 2024): keeps the part of the step that goes against the
    gradient.
    """
    agrees = tf.cast(tf.sign(w - moved) * tf.sign(g) > 0, w.dtype)
    return w + (moved - w) * agrees / tf.maximum(segments.reduce_mean(agrees), CAUTIOUS_FLOOR)


def refresh(
    config: StaticConfig,
    w: Tensor,
    g: Tensor,
    slots: State,
    coefficients: Coefficients,
    h: Settings,
) -> State:
    """Returns the slots that the rule's occasional step changes."""
    assert config.rule.refresh
    g, h = prepare_gradient(config, w, g, coefficients, h)
    state = rule_state(config, slots)
    return results.checked_state(
        config.algorithm, "refresh", config.rule.refresh(g, state, h), state
    )


def measure(
    config: StaticConfig,
    w: Tensor,
    g: Tensor,
    slots: State,
    coefficients: Coefficients,
    h: Settings,
) -> Tensor:
    """Returns this variable's terms of the sums in the rule's global reduction."""
    assert config.rule.reduction
    g, h = prepare_gradient(config, w, g, coefficients, h)
    return tf.cast(
        tf.stack(config.rule.reduction.measure(w, g, rule_state(config, slots), h), -1), tf.float64
    )


def evaluate(config: StaticConfig, w: Tensor, slots: State, h: Settings) -> Result:
    """Returns the averaged weights: the rule's own, or else the weight average."""
    if not config.rule.evaluate:
        return averaging.evaluate(w, slots)
    state = rule_state(config, slots)
    return results.checked(
        config.algorithm, "evaluate", config.rule.evaluate(w, state, h), w, state
    )


def resume(config: StaticConfig, w: Tensor, slots: State, h: Settings) -> Result:
    """Undoes `evaluate`, for a rule that can."""
    assert config.rule.resume
    state = rule_state(config, slots)
    return results.checked(config.algorithm, "resume", config.rule.resume(w, state, h), w, state)


def rule_state(config: StaticConfig, slots: State) -> State:
    return {slot.name: slots[slot.name] for slot in config.rule_slots}


def by_row(flags: Tensor, like: Tensor) -> Tensor:
    """Returns one value for each row, shaped to broadcast against `like`.

    In a pack, there is one for each weight.
    """
    if flags.shape.rank == like.shape.rank:
        return flags
    return tf.reshape(flags, (-1, *[1] * (like.shape.rank - 1)))
