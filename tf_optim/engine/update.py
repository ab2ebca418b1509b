"""What happens to one tensor in a step, around its rule. Pure functions, in the type of the arithmetic."""

from __future__ import annotations

import tensorflow as tf

from ..rule import Result, Settings, State, Tensor
from .recipe import AVERAGE, SLOW, STARTED, Recipe

ADAPTIVE_CLIP_FLOOR = 1e-3  # lets weights that start at zero move
CAUTIOUS_FLOOR = 1e-3


def _inputs_axes(x: Tensor) -> list[int]:
    """Keras kernels are `[..., in, out]`: a unit's weights span all axes but the last."""
    return list(range(x.shape.rank - 1))


def _unit_norms(x: Tensor) -> Tensor:
    return tf.sqrt(tf.reduce_sum(tf.square(tf.cast(x, tf.float64)), _inputs_axes(x), keepdims=True))


def prepare(recipe: Recipe, w: Tensor, g: Tensor, h: Settings) -> tuple[Tensor, Settings]:
    """Unscales and clips the gradient, adds L2 decay, centralizes. Also returns the settings for the rule."""
    g = g * h.gradient_scale
    if recipe.clip_value:
        g = tf.clip_by_value(g, -h.clipvalue, h.clipvalue)
    if recipe.adaptive_clip:
        limit = tf.cast(h.adaptive_clip, tf.float64) * tf.maximum(_unit_norms(w), ADAPTIVE_CLIP_FLOOR)
        g = g * tf.cast(limit / tf.maximum(_unit_norms(g), limit), g.dtype)
    if recipe.l2:
        g = g + h.weight_decay * w
        h = h.replace(weight_decay=tf.zeros_like(h.weight_decay))
    if recipe.centralize:
        g = g - tf.reduce_mean(g, _inputs_axes(g), keepdims=True)
    return g, h


def descend(recipe: Recipe, w: Tensor, g: Tensor, state: State, h: Settings) -> Result:
    """Decoupled decay, then the rule. Returns only the state that has changed."""
    g, h = prepare(recipe, w, g, h)
    if not (recipe.l2 or recipe.rule.decays_inside):
        w = w - w * (h.weight_decay * h.lr)
    if not recipe.cautious:
        return recipe.rule.update(w, g, state, h)
    # Cautious updates (Liang et al., 2024): keep the part of the step that goes against the gradient.
    moved, changed = recipe.rule.update(w, g, state, h)
    agrees = tf.cast(tf.sign(w - moved) * tf.sign(g) > 0, w.dtype)
    return w + (moved - w) * agrees / tf.maximum(tf.reduce_mean(agrees), CAUTIOUS_FLOOR), changed


def look_ahead(before: Tensor, w: Tensor, state: State, h: Settings) -> Result:
    """Lookahead (Zhang et al., 2019): every k steps, slow += α(w - slow) and w = slow."""
    if SLOW not in state:
        return w, {}
    slow = tf.where(state[STARTED[SLOW]] > 0, state[SLOW], before)
    slow = tf.where(h.lookahead_sync > 0, slow + h.lookahead_alpha * (w - slow), slow)
    return tf.where(h.lookahead_sync > 0, slow, w), {SLOW: slow, STARTED[SLOW]: tf.ones_like(h.t)}


def average(recipe: Recipe, w: Tensor, state: State, h: Settings) -> Result:
    """Moves the exponential or the equally weighted average toward `w`."""
    if AVERAGE not in state:
        return w, {}
    weight = h.average_weight
    mean = tf.where((weight < 1) & (state[STARTED[AVERAGE]] > 0), state[AVERAGE] + weight * (w - state[AVERAGE]), w)
    w = tf.where(h.ema_overwrite > 0, mean, w) if recipe.overwrite else w
    return w, {AVERAGE: mean, STARTED[AVERAGE]: tf.ones_like(h.t)}


def averaged(w: Tensor, state: State, h: Settings) -> Result:
    """The average in place of the weights."""
    return tf.where(state[STARTED[AVERAGE]] > 0, state[AVERAGE], w), {}
