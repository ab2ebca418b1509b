"""AdEMAMix (Pagliardini et al., 2024)."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ..arguments import DECAY, NON_NEGATIVE, STEPS
from ..optimizer import Optimizer
from ..registry import register
from ..rule import Result, Rule, Settings, State, Tensor, elementwise, keeps
from .adam import MOMENT_RANGES, direction, moments


def _warm_up(h: Settings) -> State:
    """α rises linearly from 0, and the slow average's half-life linearly from that of β₁."""
    alpha, share = (tf.minimum(h.t / tf.maximum(n, 1.0), 1.0) for n in (h.alpha_warmup_steps, h.beta_3_warmup_steps))
    start, end = (-1 / tf.math.log(beta.rate) for beta in (h.beta_1, h.beta_3))
    rest = tf.where(share < 1, -tf.math.expm1(-1 / (start + share * (end - start))), h.beta_3.rest)
    return {"mix": alpha * h.alpha, "slow_rest": rest}


@elementwise
def ademamix(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    """m₂ ← β₃m₂ + (1-β₃)g;  w ← w - lr·(m̂ + α·m₂) / (√v̂ + ε). m₂ is not bias-corrected."""
    m, v = moments(g, s, h)
    slow = s["slow_momentum"] + h.slow_rest * (g - s["slow_momentum"])
    w = w - h.lr * direction(m + (h.mix / h.beta_1.gain) * slow, v, h)
    return w, {"momentum": m, "velocity": v, "slow_momentum": slow}


@register("newer")
class AdEMAMix(Optimizer):
    """AdamW with a second, very slow momentum. The paper warms α and β₃ up over the whole run."""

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
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        beta_3: float = 0.9999,
        alpha: float = 5.0,
        epsilon: float = 1e-8,
        alpha_warmup_steps: int = 0,
        beta_3_warmup_steps: int = 0,
        **kwargs: Any,
    ) -> None:
        kwargs.update(alpha=alpha, alpha_warmup_steps=alpha_warmup_steps, beta_3_warmup_steps=beta_3_warmup_steps)
        super().__init__(learning_rate, beta_1=beta_1, beta_2=beta_2, beta_3=beta_3, epsilon=epsilon, **kwargs)
