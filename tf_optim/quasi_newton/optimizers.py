"""The two public classes."""

from __future__ import annotations

from typing import Any

import keras

from tf_optim.arguments import COUNT, FLAG, POSITIVE
from tf_optim.quasi_newton.base import QuasiNewton
from tf_optim.quasi_newton.curvature import LastPairs, Matrix


@keras.saving.register_keras_serializable("tf_optim")
class LBFGS(QuasiNewton):
    """Limited-memory BFGS with a strong Wolfe line search, for a smooth loss without noise.

    It keeps two vectors of all weights for each step in its history.

    Args:
        *args: None is taken, since there is no learning rate.
        history_size: Integer >= 1. The latest steps from which it estimates the curvature.
        **kwargs: The arguments of `QuasiNewton`, such as `gradient_tolerance`.

    Example:
        ```python
        model.compile(optimizer=tf_optim.LBFGS(), loss="mse")
        model.fit(x, y, batch_size=len(x), epochs=20)
        ```

    References:
        Liu and Nocedal, "On the limited memory BFGS method for large scale optimization", 1989.
    """

    def __init__(self, *args: Any, history_size: int = 50, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.__dict__["history_size"] = COUNT.check("history_size", history_size)

    def _curvature(self) -> LastPairs:
        return LastPairs(self.history_size)


@keras.saving.register_keras_serializable("tf_optim")
class BFGS(QuasiNewton):
    """BFGS with a strong Wolfe line search, for a smooth loss of up to some thousand weights.

    It keeps the whole inverse Hessian, which takes 8N² bytes for N weights.

    Args:
        *args: None is taken, since there is no learning rate.
        self_scaled: Boolean. Whether to use the self-scaled Broyden update, which often reaches a
            far lower loss in a physics-informed network.
        max_memory: The most bytes that the matrix may take. Defaults to 2 GiB, or 16,384 weights.
        **kwargs: The arguments of `QuasiNewton`, such as `gradient_tolerance`.

    Example:
        ```python
        optimizer = tf_optim.BFGS(self_scaled=True)
        result = optimizer.minimize(lambda: tf.reduce_mean((model(x) - y) ** 2), model, 100)
        print(result.loss, result.message)
        ```

    References:
        Nocedal and Wright, "Numerical Optimization", 2006. Urbán, Stefanou and Pons,
        https://arxiv.org/abs/2405.04230, for the self-scaled update.
    """

    def __init__(
        self, *args: Any, self_scaled: bool = False, max_memory: float = 2**31, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.__dict__["self_scaled"] = FLAG.check("self_scaled", self_scaled)
        self.__dict__["max_memory"] = POSITIVE.check("max_memory", max_memory)

    def _curvature(self) -> Matrix:
        return Matrix(self.self_scaled)

    def _check_size(self, weights: int) -> None:
        needed = 8 * weights**2
        if needed > self.max_memory:
            raise ValueError(
                f"BFGS's matrix for {weights:,} weights would take {needed / 1e9:,.1f} GB, and "
                f"`max_memory` allows {self.max_memory / 1e9:,.1f} GB. Use `tf_optim.LBFGS`, whose "
                "memory is linear in the weights."
            )
