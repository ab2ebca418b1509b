"""Gradient clipping: by a variable's norm, by the global norm, and by each unit's norm."""

from __future__ import annotations

import tensorflow as tf

from tf_optim.rule import Tensor, norm64

ADAPTIVE_CLIP_FLOOR = 1e-3  # lets weights that start at zero move


def global_norm(norms: Tensor, of_float64: bool) -> Tensor:
    """Returns the norm of all gradients as one vector, from the float64 norm of each.

    Only the norm `of_float64` gradients can be too large to square.
    """
    if of_float64:
        return norm64(norms)
    return tf.sqrt(2.0 * tf.nn.l2_loss(norms))  # half the sum of squares, in one operation


def clip_factor(norm: Tensor, limit: Tensor) -> Tensor:
    """Returns min(1, limit / norm), and NaN for a norm of NaN."""
    return limit / tf.where(norm <= limit, limit, norm)


def clip_adaptively(g: Tensor, w: Tensor, ratio: Tensor, unit_axes: tuple[int, ...]) -> Tensor:
    """Limits each unit's gradient norm to `ratio` times the norm of its weights (Brock et al.,
    2021).
    """
    limit = tf.cast(ratio, tf.float64) * tf.maximum(norm64(w, unit_axes), ADAPTIVE_CLIP_FLOOR)
    return g * tf.cast(limit / tf.maximum(norm64(g, unit_axes), limit), g.dtype)
