"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of Shampoo's preconditioner."""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf

from tf_optim._utils.rates import Rate
from tf_optim.algorithms import linalg
from tf_optim.algorithms.adam import MOMENT_RANGES, direction, moments
from tf_optim.arguments import COUNT, FRACTION, optional, static
from tf_optim.optimizer import Optimizer
from tf_optim.registry import register
from tf_optim.rule import (
    REFRESH_IN,
    ParameterInfo,
    Result,
    Rule,
    Settings,
    Shape,
    Slot,
    State,
    Tensor,
    scalar_slot,
)

SIDES = ("left", "right")
MATRIX_AXES = (-2, -1)  # an axis in front of these is a stack
# Where a factor is singular its eigenvectors are arbitrary, and rounding would pick them. These
# small terms, relative to the factor's trace, make the choice continuous, so that runs agree across
# devices.
NEGLIGIBLE = 1e-9
DAMPING = 0.1  # times `noise_floor`


def _gram(g: Tensor, side: str) -> Tensor:
    return linalg.product(g, g, transpose_a=side == "right", transpose_b=side == "left")


def _rotate(x: Tensor, s: State, back: bool = False) -> Tensor:
    """Returns Q_Lᵀ·x·Q_R, or its inverse. A side without a basis is left alone."""
    product = tf.matmul if back else linalg.product  # nothing magnifies the error of the way back
    if "left_basis" in s:
        x = product(s["left_basis"], x, transpose_a=not back)
    return product(x, s["right_basis"], transpose_b=back) if "right_basis" in s else x


def soap(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    if not h.refreshes:
        m, v = moments(g, s, h)
        return w - h.lr * direction(m, v, h), {"momentum": m, "velocity": v}
    m = h.beta_1.average(s["momentum"], g)
    view = h.matrix
    g = h.matrix.apply(g)
    v = h.beta_2.average(view.apply(s["velocity"]), tf.square(_rotate(g, s)))
    floor = tf.square(h.noise_floor) * tf.reduce_mean(v, MATRIX_AXES, keepdims=True)
    step = _rotate(direction(_rotate(view.apply(m), s), tf.maximum(v, floor), h), s, back=True)
    factors = {side: h.beta_2.average(s[side], _gram(g, side)) for side in SIDES if side in s}
    state = {"momentum": m, "velocity": view.undo(v), **factors, REFRESH_IN: s[REFRESH_IN] - 1}
    return w - h.lr * view.undo(step), state


def _unit_trace(x: Tensor) -> Tensor:
    return tf.math.divide_no_nan(x, tf.linalg.trace(x)[..., None, None])


def _reordered(x: Tensor, order: Tensor, axis: int) -> Tensor:
    """Returns each matrix's rows (-2) or columns (-1), in its own order."""
    return tf.gather(x, order, axis=x.shape.rank + axis, batch_dims=x.shape.rank - 2)


def _eigenvectors(factor: Tensor) -> Tensor:
    """Returns the eigenvectors by falling eigenvalue.

    The null space gets distinct negative ones, which fix its basis.
    """
    size = factor.shape[-1]
    # The solvers raise on NaN. It reaches the weights through the moments, as with any other rule.
    factor = tf.where(
        tf.reduce_all(tf.math.is_finite(factor), MATRIX_AXES, keepdims=True), factor, 0
    )
    tiny = NEGLIGIBLE * tf.eye(size, batch_shape=factor.shape[:-2], dtype=factor.dtype)
    null = tf.linalg.cholesky_solve(tf.linalg.cholesky(factor + tiny), tiny)
    ramp = tf.range(1, size + 1, dtype=factor.dtype) / size
    return linalg.eigenvectors(factor - (null * ramp) @ null)[..., ::-1]


def _iterate(factor: Tensor, basis: Tensor, h: Settings) -> tuple[Tensor, Tensor]:
    """Returns one power iteration and a QR decomposition, of the columns sorted by falling
    eigenvalue; and their order.
    """
    product = linalg.product(_unit_trace(factor), basis)
    # Differences as small as rounding must not decide the order.
    eigenvalues = tf.maximum(tf.reduce_sum(basis * product, -2), tf.square(h.noise_floor))
    order = tf.argsort(
        tf.where(eigenvalues > 0, eigenvalues, 0.0), direction="DESCENDING", stable=True
    )
    return tf.linalg.qr(_reordered(product + DAMPING * h.noise_floor * basis, order, -1))[0], order


def _refresh(g: Tensor, s: State, h: Settings) -> State:
    """Returns the eigenvectors of the first gradient's factors; later, one iteration, in which v
    follows its columns.
    """
    state = {REFRESH_IN: h.precondition_frequency}
    v = h.matrix.apply(s["velocity"])
    for side in (side for side in SIDES if side in s):
        basis = s[f"{side}_basis"]

        def decompose(side: str = side) -> tuple[Tensor, Tensor]:
            factor = _unit_trace(_gram(tf.cast(h.matrix.apply(g), tf.float64), side))
            unchanged = tf.broadcast_to(tf.range(factor.shape[-1]), factor.shape[:-1])
            return tf.cast(_eigenvectors(factor), g.dtype), unchanged

        iterate = functools.partial(_iterate, s[side], basis, h)
        state[f"{side}_basis"], order = tf.cond(
            tf.reduce_any(tf.not_equal(basis, 0)), iterate, decompose
        )
        v = _reordered(v, order, MATRIX_AXES[SIDES.index(side)])
    return {**state, "velocity": h.matrix.undo(v)}


def _move_rows(s: State, rows: Tensor, h: Settings) -> State:
    """Gives each new row a direction of its own, after the old ones.

    A basis would not stay orthogonal if it lost a row, or had one twice.
    """
    if "left" not in s or h.matrix.order != (0, 1):
        return {}
    count = h.matrix.sides[0]
    is_new = rows < 0
    if sorted(rows[~is_new].numpy()) != list(range(count)):
        return {}

    added = len(rows) - count
    places = tf.where(is_new, count - 1 + tf.cumsum(tf.cast(is_new, rows.dtype)), rows)
    factor = tf.pad(s["left"], [[0, added], [0, added]])
    basis = tf.pad(s["left_basis"], [[0, added], [0, added]])
    if tf.reduce_any(basis != 0):  # zeros stand for no basis yet
        basis += tf.linalg.diag(tf.cast(tf.range(len(rows)) >= count, basis.dtype))
    return {
        "left": tf.gather(tf.gather(factor, places), places, axis=1),
        "left_basis": tf.gather(basis, places),
        "velocity": tf.pad(s["velocity"], [[0, added], [0, 0]]),  # its rows are the directions'
    }


def _choose(h: Settings, info: ParameterInfo) -> dict[str, Any]:
    if not (info.is_bias_or_norm or info.is_position) and all(info.shape):
        matrix = info.matrix(h.input_axes)
        if min(matrix.sides) <= h.max_precondition_dim:
            return {"matrix": matrix, "refreshes": True, "rule": "Soap"}
    return {"matrix": None, "refreshes": False, "rule": "AdamW", "elementwise": True}


def _slots(h: Settings, shape: Shape) -> list[Slot]:
    # Rotated, the momentum's rounding errors would land in the weak directions, where the step
    # magnifies them.
    slots = [Slot("momentum", exact=h.refreshes), Slot("velocity")]
    if h.matrix is None:
        return slots
    for side, size in zip(SIDES, h.matrix.sides, strict=True):
        if size <= h.max_precondition_dim:
            square = (*h.matrix.stack_shape, size, size)
            for name in (side, f"{side}_basis"):
                slots.append(Slot(name, shape=square, per_row=False, exact=True))
    return [*slots, scalar_slot(REFRESH_IN)]


@register("newer")
class Soap(Optimizer):
    """SOAP: Adam in the eigenbasis of Shampoo's preconditioner.

    It rotates each matrix's gradient into a basis in which its elements are less correlated, and
    runs Adam there. It can need fewer steps than AdamW, but each takes longer, and it keeps more
    state. Use it where the model's own step is expensive anyway.

    Biases, normalization layers and position tables get AdamW, and so does a matrix whose sides are
    both longer than `max_precondition_dim`.

    Update rule:
        ```python
        # For a kernel, viewed as a matrix:
        if t == 1:
            QL, QR = eigenvectors(g @ g.T), eigenvectors(g.T @ g)
        m = beta_1 * m + (1 - beta_1) * g
        v = beta_2 * v + (1 - beta_2) * (QL.T @ g @ QR)**2
        m_hat, v_hat = m / (1 - beta_1**t), v / (1 - beta_2**t)
        root = sqrt(maximum(v_hat, noise_floor**2 * mean(v_hat)))
        w = w - lr * QL @ (QL.T @ m_hat @ QR / (root + epsilon)) @ QR.T
        L = beta_2 * L + (1 - beta_2) * g @ g.T
        R = beta_2 * R + (1 - beta_2) * g.T @ g
        ```

        Every `precondition_frequency` steps, one power iteration and a QR decomposition move `QL`
        and `QR` towards the eigenvectors of `L` and `R`. Each matrix of a stack has its own bases.

    Where to start:
        Try twice the learning rate of AdamW. On a CPU, lower `max_precondition_dim`, for example to
        512. A lower `precondition_frequency` saves steps and makes them slower.

    Other libraries:
        It follows the paper, and sorts the bases as the authors' code does. `noise_floor` is an
        addition. Keras and `torch.optim` have none.

    Example:
        ```python
        optimizer = tf_optim.Soap(learning_rate=3e-3, max_precondition_dim=512)
        model.compile(optimizer=optimizer, loss="mse")
        model.fit(x, y)
        ```

    Args:
        learning_rate: Float, schedule, callable, list or variable. The learning rate;
            `tf_optim.Optimizer` describes these forms. Defaults to `0.003`.
        beta_1: Float in `[0, 1)`, a schedule or a callable. The decay factor of the first moment,
            which is the moving average of the gradient. Defaults to `0.95`.
        beta_2: Float in `[0, 1)`, a schedule or a callable. The decay factor of the second moment
            and of the preconditioners `L` and `R`. Defaults to `0.95`.
        epsilon: Float >= 0, a schedule or a callable. A small constant that keeps the denominator
            away from zero. Defaults to `1e-08`.
        precondition_frequency: Integer >= 1. The number of steps between refreshes of the bases.
            Defaults to `10`.
        max_precondition_dim: Integer >= 1. The longest side of a matrix that is rotated. A side of
            length `n` takes `2 * n**2` floats of state. Defaults to `2048`.
        noise_floor: Float in `[0, 1]`, a schedule or a callable. Directions whose gradient is below
            this fraction of the typical one hold only rounding noise, and are not amplified to a
            full step. 0 gives the paper's rule. Defaults to `0.001`.
        input_axes: Integer >= 1 or `None`. How many leading axes of a kernel are its inputs, when
            it is viewed as a matrix. `None` infers the view. Set it in a group, for the kernels
            whose view is wrong. Defaults to `None`.
        **kwargs: The arguments of every optimizer, such as `clipnorm`, `groups` and `use_ema`.

    References:
        - Vyas et al., 2024, "SOAP: Improving and Stabilizing Shampoo using Adam".
          <https://arxiv.org/abs/2409.11321>
    """

    rule = Rule(
        soap, _slots, specialize=_choose, rowwise=False, refresh=_refresh, move_rows=_move_rows
    )
    ranges = {
        **MOMENT_RANGES,
        "precondition_frequency": COUNT,
        "max_precondition_dim": static(COUNT),
        "noise_floor": FRACTION,
        "input_axes": static(optional(COUNT)),
    }

    def __init__(
        self,
        learning_rate: Any = 0.003,
        beta_1: Rate = 0.95,
        beta_2: Rate = 0.95,
        epsilon: Rate = 1e-8,
        precondition_frequency: int = 10,
        max_precondition_dim: int = 2048,
        noise_floor: Rate = 1e-3,
        input_axes: int | None = None,
        **kwargs: Any,
    ) -> None:
        kwargs.update(
            precondition_frequency=precondition_frequency, max_precondition_dim=max_precondition_dim
        )
        kwargs.update(noise_floor=noise_floor, input_axes=input_axes)
        super().__init__(learning_rate, beta_1=beta_1, beta_2=beta_2, epsilon=epsilon, **kwargs)
