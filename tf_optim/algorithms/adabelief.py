"""AdaBelief (Zhuang et al., 2020)."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_optim._utils.rates import Rate
from tf_optim.algorithms.adam import MOMENT_RANGES, direction, moment_slots, with_amsgrad
from tf_optim.algorithms.radam import THRESHOLD, rectified_step, rectifier
from tf_optim.arguments import FLAG
from tf_optim.optimizer import Optimizer
from tf_optim.registry import register
from tf_optim.rule import Result, Rule, Settings, State, Tensor, elementwise


@elementwise
def adabelief(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    m = h.beta_1.average(s["momentum"], g)
    v = h.beta_2.average(s["velocity"], tf.square(g - m)) + h.epsilon
    v, state = with_amsgrad(m, v, s)
    if h.rectify:
        return w - rectified_step(m, v, h.epsilon * h.beta_2.root, h), state
    return w - h.lr * direction(m, v, h), state


def _fade(s: State, h: Settings) -> State:
    """Shrinks the second moment. A zero gradient would count as a deviation, and raise it."""
    m = h.beta_1.rate * s["momentum"]
    v = h.beta_2.rate * s["velocity"]
    return {**s, "momentum": m, "velocity": v}


@register("newer")
class AdaBelief(Optimizer):
    """Adam that divides by the gradient's spread about its average.

    Steps are large where successive gradients agree, and small where they scatter. It has as much
    state as Adam.

    Update rule:
        ```python
        m = beta_1 * m + (1 - beta_1) * g
        v = beta_2 * v + (1 - beta_2) * (g - m)**2 + epsilon
        v_max = maximum(v_max, v) if amsgrad else v
        m_hat, v_hat = m / (1 - beta_1**t), v_max / (1 - beta_2**t)
        u = m_hat / (sqrt(v_hat) + epsilon)
        if rectify:
            limit = 2 / (1 - beta_2) - 1
            rho = limit - 2 * t * beta_2**t / (1 - beta_2**t)
            if rho > rectify_threshold:
                u = u * sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
            else:
                u = m_hat
        w = w - lr * u
        ```

    Where to start:
        Start at the learning rate that you use for Adam. `epsilon` also adds up in `v`, so it has
        far more effect than Adam's: do not copy Adam's value.

    Other libraries:
        It follows optax's `adabelief` and timm's. For the class of TensorFlow Addons, pass
        `epsilon=1e-14`, `rectify=True` and `unlisted_rows="skip_weights"`. Keras and `torch.optim`
        have none.

    Example:
        ```python
        optimizer = tf_optim.AdaBelief(learning_rate=1e-3)
        model.compile(optimizer=optimizer, loss="mse")
        model.fit(x, y)
        ```

    Args:
        learning_rate: Float, schedule, callable, list or variable. The learning rate;
            `tf_optim.Optimizer` describes these forms. Defaults to `0.001`.
        beta_1: Float in `[0, 1)`, a schedule or a callable. The decay factor of the first moment,
            which is the moving average of the gradient. Defaults to `0.9`.
        beta_2: Float in `[0, 1)`, a schedule or a callable. The decay factor of the moving average
            of the gradient's squared deviation from the first moment. Defaults to `0.999`.
        epsilon: Float >= 0, a schedule or a callable. A small constant that is added to the second
            moment in each step, and to the denominator. Defaults to `1e-16`.
        amsgrad: Boolean. Whether to divide by the largest second moment so far (AMSGrad), which
            takes another slot of state. Defaults to `False`.
        rectify: Boolean. Whether to start with momentum steps and fade the adaptive ones in, as
            `RAdam` does. Defaults to `False`.
        rectify_threshold: Float >= 4. With `rectify`, the value of `rho` above which the steps are
            adaptive. Defaults to `5.0`.
        **kwargs: The arguments of every optimizer, such as `clipnorm`, `groups` and `use_ema`.

    References:
        - Zhuang et al., 2020, "AdaBelief Optimizer: Adapting Stepsizes by the Belief in Observed
          Gradients". <https://arxiv.org/abs/2010.07468>
    """

    rule = Rule(adabelief, moment_slots, rectifier, rowwise=True, fade=_fade)
    ranges = {**MOMENT_RANGES, "amsgrad": FLAG, "rectify": FLAG, "rectify_threshold": THRESHOLD}

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: Rate = 0.9,
        beta_2: Rate = 0.999,
        epsilon: Rate = 1e-16,
        *,
        amsgrad: bool = False,
        rectify: bool = False,
        rectify_threshold: float = 5.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            learning_rate,
            beta_1=beta_1,
            beta_2=beta_2,
            epsilon=epsilon,
            amsgrad=amsgrad,
            rectify=rectify,
            rectify_threshold=rectify_threshold,
            **kwargs,
        )
