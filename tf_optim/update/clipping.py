"""Gradient clipping: by a variable's norm, by the global norm, and by each unit's norm."""

from __future__ import annotations

import tensorflow as tf

from ..rule import Tensor, norm64

ADAPTIVE_CLIP_FLOOR = 1e-3  # lets weights that start at zero move


def global_norm(norms: Tensor) -> Tensor:
    """The norm of all gradients as one vector, from the norm of each."""
    return norm64(norms)


def clip_factor(norm: Tensor, limit: Tensor) -> Tensor:
    """min(1, limit / norm), and NaN for a norm of NaN."""
    return limit / tf.where(norm <= limit, limit, norm)


def input_axes(x: Tensor) -> list[int]:
    """Keras kernels are `[..., in, out]`: a unit's weights span all axes but the last."""
    return list(range(x.shape.rank - 1))


def _unit_norms(x: Tensor) -> Tensor:
    return tf.sqrt(tf.reduce_sum(tf.square(tf.cast(x, tf.float64)), input_axes(x), keepdims=True))


def clip_adaptively(g: Tensor, w: Tensor, ratio: Tensor) -> Tensor:
    """Limits each unit's gradient norm to `ratio` times the norm of its weights (Brock et al., 2021)."""
    limit = tf.cast(ratio, tf.float64) * tf.maximum(_unit_norms(w), ADAPTIVE_CLIP_FLOOR)
    return g * tf.cast(limit / tf.maximum(_unit_norms(g), limit), g.dtype)
