"""Schedule-free AdamW (Defazio et al., 2024).

The algorithm has three sequences: z takes the steps, x is its weighted average and is the model to
serve, and gradients are taken at y = β₁x + (1-β₁)z. The variable holds y, or x when it is
`serving`. The state is the lead z - y.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_optim._update.precision import add_unbiased
from tf_optim._utils.rates import Rate
from tf_optim.algorithms.adam import MOMENT_RANGES
from tf_optim.arguments import STEPS, Number
from tf_optim.optimizer import Optimizer
from tf_optim.registry import register
from tf_optim.rule import Result, Rule, Settings, Shape, Slot, State, Tensor, packable, scalar_slot


def _gap(s: State, h: Settings) -> Tensor:
    """Returns y - x."""
    return h.beta_1.rest / h.beta_1.rate * s["lead"]


@packable
def serve(w: Tensor, s: State, h: Settings) -> Result:
    return w - (1 - s["serving"]) * _gap(s, h), {"serving": tf.ones_like(s["serving"])}


@packable
def train(w: Tensor, s: State, h: Settings) -> Result:
    return w + s["serving"] * _gap(s, h), {"serving": tf.zeros_like(s["serving"])}


@packable
def schedule_free_adamw(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    y, state = train(w, s, h)
    rate = h.lr * tf.minimum(h.t / tf.maximum(h.warmup_steps, 1.0), 1.0)
    peak = tf.maximum(s["peak_rate"], rate)
    # Σγ²/γ², the number of steps that the average is worth, keeps its precision where Σγ² would
    # not.
    worth = 1 + s["worth"] * tf.square(tf.math.divide_no_nan(s["peak_rate"], peak))
    v = h.beta_2.average(s["velocity"], g * g)
    step = -rate * (g / (tf.sqrt(v * h.beta_2.gain) + h.epsilon) + h.weight_decay * y)
    c = tf.math.reciprocal(worth)
    move = c * s["lead"] + (h.beta_1.rest + c * h.beta_1.rate) * step
    w = add_unbiased(y, move, h.t)
    return w, {
        **state,
        "velocity": v,
        "lead": s["lead"] + step - move,
        "peak_rate": peak,
        "worth": worth,
    }


def _slots(h: Settings, shape: Shape) -> list[Slot]:
    # Each row knows whether it is serving, since a lazy step brings back only the rows that it
    # lists.
    serving = Slot("serving", shape=(*shape[:1], *[1] * (len(shape) - 1)), exact=True)
    return [Slot("velocity"), Slot("lead"), serving, scalar_slot("peak_rate"), scalar_slot("worth")]


@register("newer")
class ScheduleFreeAdamW(Optimizer):
    """AdamW that needs no decay of the learning rate.

    It averages the weights instead, so you need not know the length of the run in advance. The
    model holds one point for training and another, the average, for evaluation.

    `fit` validates, saves and ends with the average. In a custom loop, evaluate inside
    `with optimizer.averaged_weights():`.

    Update rule:
        ```python
        # z starts at w
        # average starts at w
        size = lr * min(t / max(warmup_steps, 1), 1)
        peak = max(peak, size)
        total = total + peak**2
        v = beta_2 * v + (1 - beta_2) * g**2
        z = z - size * (g / (sqrt(v / (1 - beta_2**t)) + epsilon) + weight_decay * w)
        average = average + peak**2 / total * (z - average)
        w = beta_1 * average + (1 - beta_1) * z
        ```

        Only `v` and `z - w` are stored; the average is computed from the latter.

    Where to start:
        Try a constant learning rate of 2 to 4 times AdamW's, and set `warmup_steps`.
        BatchNormalization's statistics are gathered at the training point;
        `AveragedWeights(batch_norm_data=x)` recomputes them for the average when `fit` ends.

    Other libraries:
        It follows `optax.contrib.schedule_free_adamw`. The authors' torch version needs calls of
        `train()` and `eval()`, which `fit` makes needless.

    Example:
        ```python
        optimizer = tf_optim.ScheduleFreeAdamW(learning_rate=5e-3, warmup_steps=100)
        model.compile(optimizer=optimizer, loss="mse")
        model.fit(x, y, validation_split=0.25)
        ```

    Args:
        learning_rate: Float, schedule, callable, list or variable. The learning rate;
            `tf_optim.Optimizer` describes these forms. Defaults to `0.0025`.
        beta_1: Float in `(0, 1)`. The weight of the average in the point where gradients are taken.
            It plays the part of momentum. Defaults to `0.9`.
        beta_2: Float in `[0, 1)`, a schedule or a callable. The decay factor of the second moment,
            which is the moving average of the squared gradient. Defaults to `0.999`.
        epsilon: Float >= 0, a schedule or a callable. A small constant that keeps the denominator
            away from zero. Defaults to `1e-08`.
        warmup_steps: Integer >= 0. The number of steps over which the learning rate rises linearly
            from 0. Defaults to `0`.
        **kwargs: The arguments of every optimizer, such as `clipnorm`, `groups` and `use_ema`.

    References:
        - Defazio et al., 2024, "The Road Less Scheduled". <https://arxiv.org/abs/2405.15682>
    """

    rule = Rule(
        schedule_free_adamw,
        _slots,
        rowwise=True,
        decays_inside=True,
        evaluate=serve,
        evaluate_writes=("serving",),
        resume=train,
        offsets=("lead",),
        restarts=("lead", "serving", "worth"),
    )
    ranges = {
        **MOMENT_RANGES,
        "beta_1": Number(0.0, 1.0, "()", decay=True, constant=True),
        "warmup_steps": STEPS,
    }

    def __init__(
        self,
        learning_rate: Any = 0.0025,
        beta_1: float = 0.9,
        beta_2: Rate = 0.999,
        epsilon: Rate = 1e-8,
        warmup_steps: int = 0,
        **kwargs: Any,
    ) -> None:
        kwargs.update(warmup_steps=warmup_steps)
        super().__init__(learning_rate, beta_1=beta_1, beta_2=beta_2, epsilon=epsilon, **kwargs)
