"""AdEMAMix (Pagliardini et al., 2024)."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_optim._utils.rates import Rate
from tf_optim.algorithms.adam import MOMENT_RANGES, direction, moments
from tf_optim.arguments import DECAY, NON_NEGATIVE, STEPS
from tf_optim.optimizer import Optimizer
from tf_optim.registry import register
from tf_optim.rule import Result, Rule, Settings, State, Tensor, elementwise, keeps


def _warm_up(h: Settings) -> State:
    """Returns the settings in a warm-up: α rises linearly from 0, and the slow average's half-life
    from that of β₁.
    """
    alpha, share = (
        tf.minimum(h.t / tf.maximum(n, 1.0), 1.0)
        for n in (h.alpha_warmup_steps, h.beta_3_warmup_steps)
    )
    start, end = (-1 / tf.math.log(beta.rate) for beta in (h.beta_1, h.beta_3))
    rest = tf.where(share < 1, -tf.math.expm1(-1 / (start + share * (end - start))), h.beta_3.rest)
    return {"mix": alpha * h.alpha, "slow_rest": rest}


@elementwise
def ademamix(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    m, v = moments(g, s, h)
    slow = s["slow_momentum"] + h.slow_rest * (g - s["slow_momentum"])
    w = w - h.lr * direction(m + (h.mix / h.beta_1.gain) * slow, v, h)
    return w, {"momentum": m, "velocity": v, "slow_momentum": slow}


@register("newer")
class AdEMAMix(Optimizer):
    """Adam with a second, very slow momentum.

    The slow average keeps using gradients from thousands of steps ago. It is meant for long runs,
    such as pretraining a language model, and takes one more slot of state than Adam.

    Update rule:
        ```python
        a = alpha * min(t / max(alpha_warmup_steps, 1), 1)
        f = min(t / max(beta_3_warmup_steps, 1), 1)
        b = exp(1 / ((1 - f) / log(beta_1) + f / log(beta_3)))  # rises from beta_1 to beta_3
        m = beta_1 * m + (1 - beta_1) * g
        slow = b * slow + (1 - b) * g
        v = beta_2 * v + (1 - beta_2) * g**2
        m_hat, v_hat = m / (1 - beta_1**t), v / (1 - beta_2**t)
        w = w - lr * (m_hat + a * slow) / (sqrt(v_hat) + epsilon)
        ```

    Where to start:
        Keep the learning rate and weight decay of your AdamW recipe, and set both warm-ups to the
        length of the run, as the paper does. The slow average spans about `1 / (1 - beta_3)` steps,
        so lower `beta_3` to 0.999 for a short run.

    Other libraries:
        It follows `optax.contrib.ademamix`. Keras and `torch.optim` have none.

    Example:
        ```python
        steps = 100_000
        optimizer = tf_optim.AdEMAMix(1e-3, alpha_warmup_steps=steps, beta_3_warmup_steps=steps)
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
        beta_3: Float in `[0, 1)`, a schedule or a callable. The decay factor of the slow momentum.
            Defaults to `0.9999`.
        alpha: Float >= 0, a schedule or a callable. The weight of the slow momentum in the step.
            Defaults to `5.0`.
        epsilon: Float >= 0, a schedule or a callable. A small constant that keeps the denominator
            away from zero. Defaults to `1e-08`.
        alpha_warmup_steps: Integer >= 0. The number of steps over which that weight rises linearly
            from 0 to `alpha`. Defaults to `0`.
        beta_3_warmup_steps: Integer >= 0. The number of steps over which the slow momentum's
            half-life rises linearly, from that of `beta_1` to that of `beta_3`. Defaults to `0`.
        **kwargs: The arguments of every optimizer, such as `clipnorm`, `groups` and `use_ema`.

    References:
        - Pagliardini, Ablin and Grangier, 2024, "The AdEMAMix Optimizer: Better, Faster, Older".
          <https://arxiv.org/abs/2409.03137>
    """

    rule = Rule(ademamix, keeps("momentum", "velocity", "slow_momentum"), _warm_up, rowwise=True)
    ranges = {
        **MOMENT_RANGES,
        "beta_3": DECAY,
        "alpha": NON_NEGATIVE,
        "alpha_warmup_steps": STEPS,
        "beta_3_warmup_steps": STEPS,
    }

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: Rate = 0.9,
        beta_2: Rate = 0.999,
        beta_3: Rate = 0.9999,
        alpha: Rate = 5.0,
        epsilon: Rate = 1e-8,
        alpha_warmup_steps: int = 0,
        beta_3_warmup_steps: int = 0,
        **kwargs: Any,
    ) -> None:
        kwargs.update(
            alpha=alpha,
            alpha_warmup_steps=alpha_warmup_steps,
            beta_3_warmup_steps=beta_3_warmup_steps,
        )
        super().__init__(
            learning_rate, beta_1=beta_1, beta_2=beta_2, beta_3=beta_3, epsilon=epsilon, **kwargs
        )
