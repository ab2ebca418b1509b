"""What the steps so far tell of the inverse Hessian H: as the last few of them, or as a matrix.

`s` is a step, `y` the change of the gradient over it, and `g` the gradient after it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import tensorflow as tf

from tf_optim._runtime import sparse
from tf_optim._runtime.launch import launch, read, write
from tf_optim._utils import devices
from tf_optim._utils.scopes import in_xla
from tf_optim.rule import Shape, Tensor

Variables = Mapping[str, tf.Variable]


class Pair(NamedTuple):
    """A step whose y·s is positive."""

    s: Tensor
    y: Tensor
    ys: Tensor  # y·s
    b: Tensor  # s·H⁻¹s / y·s, by which H has overestimated the curvature along the step
    number: Tensor  # of the pairs before it, in int32


class Curvature(Protocol):
    """A way to keep H. Its first pair starts from the identity, whatever the variables hold."""

    @property
    def is_scaled(self) -> bool:
        """Whether H has about the right size in directions that no step has taken."""

    def slots(self, size: int, dtype: tf.DType) -> dict[str, tuple[Shape, tf.DType]]:
        """Returns the variables that it needs for so many weights."""

    def times(self, slots: Variables, pairs: Tensor, g: Tensor) -> Tensor:
        """Returns H·g after so many pairs. Without any, the result means nothing."""

    def updated_times(self, slots: Variables, pair: Pair, g: Tensor) -> Tensor:
        """Adds a pair to H, and returns the new H·g."""


def dot(a: Tensor, b: Tensor) -> Tensor:
    return tf.reduce_sum(tf.cast(a, tf.float64) * tf.cast(b, tf.float64))


@dataclass(frozen=True)
class LastPairs:
    """L-BFGS, in the compact form of Byrd, Nocedal and Schnabel (1994).

    That takes two matrix products where the usual recursion takes four small operations for each
    pair. The slot `pairs` is a ring of steps and then one of changes, each pair scaled to y·s = 1.
    `products` has the product of each of its rows with each change that is no older.
    """

    length: int
    is_scaled = True

    def slots(self, size: int, dtype: tf.DType) -> dict[str, tuple[Shape, tf.DType]]:
        return {
            "pairs": ((2 * self.length, size), dtype),
            "products": ((self.length, 2 * self.length), tf.float64),
        }

    def times(self, slots: Variables, pairs: Tensor, g: Tensor) -> Tensor:
        with_g = tf.cast(tf.linalg.matvec(slots["pairs"], g), tf.float64)
        return self._combined(slots, pairs, g, with_g)

    def updated_times(self, slots: Variables, pair: Pair, g: Tensor) -> Tensor:
        place = pair.number % self.length
        scaled = tf.stack([pair.s, pair.y]) * tf.cast(tf.math.rsqrt(pair.ys), g.dtype)
        _write_rows(slots["pairs"], tf.stack([place, place + self.length]), scaled)

        both = tf.matmul(tf.stack([scaled[1], g]), slots["pairs"], transpose_b=True)
        with_y, with_g = tf.unstack(tf.cast(both, tf.float64))
        _write_rows(slots["products"], place[None], with_y[None])
        return self._combined(slots, pair.number + 1, g, with_g)

    def _combined(self, slots: Variables, pairs: Tensor, g: Tensor, with_g: Tensor) -> Tensor:
        """Returns H·g, given each row's product with g."""
        length = self.length

        # Take the pairs from the oldest to the newest, and leave out the places not yet filled.
        order = (pairs + tf.range(length)) % length
        is_filled = tf.range(length) >= length - pairs
        rows = tf.stack([order, order + length])
        sg, yg = tf.unstack(tf.gather(with_g, rows) * tf.cast(is_filled, tf.float64))
        products = tf.gather(tf.gather(slots["products"], order), rows, axis=1)
        products *= tf.cast(is_filled[:, None, None] & is_filled, tf.float64)
        ys, yy = (tf.linalg.band_part(x, -1, 0) for x in tf.unstack(products, axis=1))
        ys = tf.linalg.set_diag(ys, tf.ones([length], tf.float64))
        yy += tf.linalg.set_diag(tf.transpose(yy), tf.zeros([length], tf.float64))

        # Before the pairs, H is a multiple of the identity that fits the newest.
        scale = 1 / yy[-1, -1]
        u = tf.linalg.triangular_solve(ys, sg[:, None], adjoint=True)
        of_steps = tf.linalg.triangular_solve(ys, u + scale * (yy @ u - yg[:, None]))
        weights = tf.stack([of_steps[:, 0], -scale * u[:, 0]])
        weights = tf.gather(weights, (tf.range(length) - pairs) % length, axis=1)
        combined = tf.matmul(tf.cast(tf.reshape(weights, [1, -1]), g.dtype), slots["pairs"])
        return tf.cast(scale, g.dtype) * g + combined[0]


def _write_rows(variable: tf.Variable, ids: Tensor, rows: Tensor) -> None:
    if in_xla():
        variable.assign(tf.tensor_scatter_nd_update(variable, ids[:, None], rows))
    else:
        sparse.scatter_rows(variable.handle, ids, rows)


@dataclass(frozen=True)
class Matrix:
    """BFGS, or the self-scaled Broyden method of Urbán, Stefanou and Pons (arXiv 2405.04230)."""

    self_scaled: bool

    @property
    def is_scaled(self) -> bool:
        return self.self_scaled

    def slots(self, size: int, dtype: tf.DType) -> dict[str, tuple[Shape, tf.DType]]:
        # In float32, H would soon stop being positive definite.
        return {"inverse_hessian": ((size, size), tf.float64)}

    def times(self, slots: Variables, pairs: Tensor, g: Tensor) -> Tensor:
        product = tf.linalg.matvec(slots["inverse_hessian"], tf.cast(g, tf.float64))
        return tf.cast(product, g.dtype)

    def updated_times(self, slots: Variables, pair: Pair, g: Tensor) -> Tensor:
        matrix = slots["inverse_hessian"]
        s, y, wide_g = (tf.cast(x, tf.float64) for x in (pair.s, pair.y, g))
        is_first = tf.equal(pair.number, 0)
        vectors = tf.stack([y, wide_g])
        hy, hg = tf.unstack(tf.where(is_first, vectors, tf.matmul(vectors, matrix)))
        yhy = dot(y, hy)

        phi = tau = tf.ones([], tf.float64)
        if self.self_scaled:
            phi, tau = _self_scaling(yhy / pair.ys, pair.b, is_first, s.shape[0])

        # H ← H/τ + Σ factor·vector·vectorᵀ
        vectors = tf.stack([hy, s / pair.ys - hy / yhy, s])
        factors = tf.stack([-1 / (yhy * tau), phi * yhy / tau, 1 / pair.ys])
        mode = devices.mode_of("auto", matrix.device)
        launch(_update_matrix, None, [matrix.handle, is_first, tau, factors, vectors], mode)
        terms = tf.linalg.matvec(vectors, factors * tf.linalg.matvec(vectors, wide_g), True)
        return tf.cast(hg / tau + terms, g.dtype)


def _self_scaling(h: Tensor, b: Tensor, is_first: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Returns φ and τ, in the paper's letters."""
    # It is 0 where the step was along an eigenvector, and the update is then the same for any θ.
    a = tf.maximum(b * h - 1, 1e-300)
    r = tf.minimum(h * (1 - tf.sqrt(a / (1 + a))), 1.0)
    theta = tf.maximum((r - 1) / a, tf.minimum(1 / r, (1 - b) / b))
    sigma = 1 + a * theta
    z = tf.abs(sigma) ** (1 / min(1 - size, -1))
    k = tf.minimum(1 / b, 1.0)
    tau = tf.where(theta <= 0, tf.minimum(k * z, sigma), k * tf.minimum(z, 1 / theta))
    return (1 - theta) / sigma, tf.where(is_first, h / sigma, tau)


def _update_matrix(
    _: None, handle: Tensor, is_first: Tensor, tau: Tensor, factors: Tensor, vectors: Tensor
) -> None:
    """XLA does this in place and in one pass."""
    size = vectors.shape[1]
    places = tf.range(size)
    identity = tf.cast(tf.equal(places[:, None], places), tf.float64)
    new = tf.where(is_first, identity, read(handle, tf.float64, (size, size))) * (1 / tau)
    for factor, vector in zip(tf.unstack(factors), tf.unstack(vectors), strict=True):
        new += factor * (vector[:, None] * vector)  # in this order, H stays exactly symmetric
    write(handle, new)
