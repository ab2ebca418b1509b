"""Linear algebra that stays precise under TF32 and inside XLA. Soap would blow small errors up to
full steps.
"""

from __future__ import annotations

import tensorflow as tf

from tf_optim._utils import mode
from tf_optim.rule import Tensor

TF32_BITS = -(1 << 13)  # a mask: the sign, the exponent and 10 bits
OFF_DIAGONAL = 1e-12
MOST_SWEEPS = 10


def product(a: Tensor, b: Tensor, **transposes: bool) -> Tensor:
    """Returns a matrix product to float32's precision. Under TF32 that takes three products."""
    if a.dtype != tf.float32 or not mode.current().tf32:
        return tf.matmul(a, b, **transposes)
    a_high, b_high = (tf.bitcast(tf.bitcast(x, tf.int32) & TF32_BITS, tf.float32) for x in (a, b))
    low = tf.matmul(a - a_high, b, **transposes) + tf.matmul(a_high, b - b_high, **transposes)
    return tf.matmul(a_high, b_high, **transposes) + low


def eigenvectors(matrix: Tensor) -> Tensor:
    """Returns those of symmetric float64 matrices whose eigenvalues are at most about 1, by rising
    eigenvalue.

    XLA's solver stops at an error of 1e-6, and a trace cannot tell whether a caller will compile
    it. So rounds of Jacobi rotations follow while an error is left. After TensorFlow's own solver
    there is none.
    """
    size = matrix.shape[-1]
    places = tf.range(size)
    off_diagonal = 1 - tf.eye(size, dtype=matrix.dtype)

    def unfinished(turn: Tensor, rotated: Tensor, _: Tensor) -> Tensor:
        return (turn < MOST_SWEEPS * size) & (
            tf.reduce_max(tf.abs(rotated) * off_diagonal) > OFF_DIAGONAL
        )

    def rotate_pairs(
        turn: Tensor, rotated: Tensor, vectors: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        partners = (turn - places) % size

        def of_partners(x: Tensor, axis: int = -1) -> Tensor:
            return tf.gather(x, partners, axis=x.shape.rank + axis)

        diagonal = tf.linalg.diag_part(rotated)
        between = tf.linalg.diag_part(of_partners(rotated))
        gaps = diagonal - of_partners(diagonal)
        signs = tf.where(
            tf.equal(gaps, 0), tf.cast(tf.sign(places - partners), gaps.dtype), tf.sign(gaps)
        )
        angles = signs * tf.atan2(between + of_partners(between), tf.abs(gaps)) / 2
        cos = tf.cos(angles)
        sin = tf.sin(angles)
        rotated, vectors = (
            cos[..., None, :] * x + sin[..., None, :] * of_partners(x) for x in (rotated, vectors)
        )
        return (
            turn + 1,
            cos[..., None] * rotated + sin[..., None] * of_partners(rotated, -2),
            vectors,
        )

    vectors = tf.linalg.eigh(matrix)[1]
    return tf.while_loop(
        unfinished, rotate_pairs, (0, tf.matmul(vectors, matrix @ vectors, True), vectors)
    )[2]
