"""Rectified Adam (Liu et al., 2020)."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_optim._utils.rates import Rate
from tf_optim.algorithms.adam import MOMENT_RANGES, moment_slots, moments, raw_epsilon, with_amsgrad
from tf_optim.arguments import FLAG, Number
from tf_optim.optimizer import Optimizer
from tf_optim.registry import register
from tf_optim.rule import Result, Rule, Settings, State, Tensor, elementwise

# The rectifier is the root of a negative number where rho is between 2 and 4.
THRESHOLD = Number(4.0, constant=True)


def rectifier(h: Settings) -> State:
    """Returns the factor on the adaptive step, or 0 while there is none."""
    limit = 2 / h.beta_2.rest - 1
    rho = limit - 2 * h.t * (h.beta_2.gain - 1)
    r = tf.sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
    return {"rectifier": tf.where(rho > h.rectify_threshold, r, 0.0)}


def rectified_step(m: Tensor, v: Tensor, epsilon: Tensor, h: Settings) -> Tensor:
    """Returns Adam's step times the rectifier, or a momentum step while the rectifier is 0."""
    adaptive = h.rectifier * h.beta_2.root / (tf.sqrt(v) + epsilon)
    return (h.lr * h.beta_1.gain) * m * tf.where(h.rectifier > 0, adaptive, 1.0)


@elementwise
def radam(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    m, v = moments(g, s, h)
    v, state = with_amsgrad(m, v, s)
    return w - rectified_step(m, v, raw_epsilon(h), h), state


@register("newer")
class RAdam(Optimizer):
    """Rectified Adam: Adam with a built-in warm-up.

    Early in a run, Adam's second moment rests on few gradients and is noisy. RAdam takes plain
    momentum steps at first, and then fades the adaptive steps in.

    Update rule:
        ```python
        m = beta_1 * m + (1 - beta_1) * g
        v = beta_2 * v + (1 - beta_2) * g**2
        v_max = maximum(v_max, v) if amsgrad else v
        limit = 2 / (1 - beta_2) - 1
        rho = limit - 2 * t * beta_2**t / (1 - beta_2**t)
        u = m / (1 - beta_1**t)
        if rho > rectify_threshold:
            r = sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
            c = sqrt(1 - beta_2**t)
            e = epsilon * c if epsilon_after_correction else epsilon
            u = u * r * c / (sqrt(v_max) + e)
        w = w - lr * u
        ```

    Where to start:
        Start at the learning rate that you use for Adam, without a warm-up. The built-in one lasts
        a few times `1 / (1 - beta_2)` steps, so lower `beta_2` for a short run.

    Other libraries:
        It follows `torch.optim.RAdam`, whose weight decay is `weight_decay_mode="l2"` by default.
        For the `RectifiedAdam` of TensorFlow Addons, pass `epsilon=1e-7`,
        `epsilon_after_correction=True` and `unlisted_rows="skip_weights"`. Keras has none.

    Example:
        ```python
        optimizer = tf_optim.RAdam(learning_rate=1e-3)
        model.compile(optimizer=optimizer, loss="mse")
        model.fit(x, y)
        ```

    Args:
        learning_rate: Float, schedule, callable, list or variable. The learning rate;
            `tf_optim.Optimizer` describes these forms. Defaults to `0.001`.
        beta_1: Float in `[0, 1)`, a schedule or a callable. The decay factor of the first moment,
            which is the moving average of the gradient. Defaults to `0.9`.
        beta_2: Float in `[0, 1)`, a schedule or a callable. The decay factor of the second moment,
            which is the moving average of the squared gradient. Defaults to `0.999`.
        epsilon: Float >= 0, a schedule or a callable. A small constant that keeps the denominator
            away from zero. Defaults to `1e-08`.
        amsgrad: Boolean. Whether to divide by the largest second moment so far (AMSGrad), which
            takes another slot of state. Defaults to `False`.
        epsilon_after_correction: Boolean. Whether `epsilon` is added after the bias correction of
            the second moment, as in TensorFlow Addons, or before it, as in torch. Defaults to
            `False`.
        rectify_threshold: Float >= 4. The value of `rho` above which the steps are adaptive.
            Defaults to `5.0`.
        **kwargs: The arguments of every optimizer, such as `clipnorm`, `groups` and `use_ema`.

    References:
        - Liu et al., 2020, "On the Variance of the Adaptive Learning Rate and Beyond".
          <https://arxiv.org/abs/1908.03265>
    """

    rule = Rule(radam, moment_slots, rectifier, rowwise=True)
    ranges = {
        **MOMENT_RANGES,
        "amsgrad": FLAG,
        "epsilon_after_correction": FLAG,
        "rectify_threshold": THRESHOLD,
    }

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: Rate = 0.9,
        beta_2: Rate = 0.999,
        epsilon: Rate = 1e-8,
        *,
        amsgrad: bool = False,
        epsilon_after_correction: bool = False,
        rectify_threshold: float = 5.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            learning_rate,
            beta_1=beta_1,
            beta_2=beta_2,
            epsilon=epsilon,
            amsgrad=amsgrad,
            epsilon_after_correction=epsilon_after_correction,
            rectify_threshold=rectify_threshold,
            **kwargs,
        )
