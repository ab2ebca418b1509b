"""LAMB (You et al., 2020) and LARS (You et al., 2017): each tensor's step is sized by its norm."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_optim._utils.rates import Rate
from tf_optim.algorithms.adam import MOMENT_RANGES, direction, moments
from tf_optim.algorithms.sgd import momentum
from tf_optim.arguments import FLAG, FRACTION, NON_NEGATIVE, POSITIVE
from tf_optim.optimizer import Optimizer
from tf_optim.registry import register
from tf_optim.rule import Result, Rule, Settings, State, Tensor, keeps, norm, packable


@packable
def lamb(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    m, v = moments(g, s, h)
    u = direction(m, v, h) + h.weight_decay * w
    if not h.trust_ratio:
        return w - h.lr * u, {"momentum": m, "velocity": v}
    size = norm(w)
    length = norm(u)
    trust = tf.where((size > 0) & (length > 0), size / length, 1.0)
    return w - (h.lr * trust) * u, {"momentum": m, "velocity": v}


@packable
def lars(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    size = norm(w)
    length = norm(g)
    ratio = h.trust_coefficient * size / (length + h.weight_decay * size + h.epsilon)
    trust = tf.where((size > 0) & (length > 0), ratio, 1.0)
    return momentum(
        w, trust * (g + h.weight_decay * w), s, h.replace(dampening=tf.zeros_like(h.lr))
    )


@register("newer")
class Lamb(Optimizer):
    """LAMB: Adam with a step size for each layer, for large batches.

    Each variable's step is scaled to a fixed fraction of that variable's norm. It was designed to
    train transformers with batches of many thousands of examples.

    Update rule:
        ```python
        m = beta_1 * m + (1 - beta_1) * g
        v = beta_2 * v + (1 - beta_2) * g**2
        m_hat, v_hat = m / (1 - beta_1**t), v / (1 - beta_2**t)
        u = m_hat / (sqrt(v_hat) + epsilon) + weight_decay * w
        trust = norm(w) / norm(u) if trust_ratio and norm(w) > 0 and norm(u) > 0 else 1
        w = w - lr * trust * u
        ```

    Where to start:
        The learning rate is the fraction by which each variable changes in a step. Try 1e-3 to 1e-2
        with a warm-up. The paper scales it with the square root of the batch size.

    Other libraries:
        It follows optax's `lamb`, with the weight decay inside the trust ratio. It is not a drop-in
        for `keras.optimizers.Lamb`, which decays the weights separately. It is the `LAMB` of
        TensorFlow Addons, where `exclude_from_weight_decay` also turns the trust ratio off; here a
        group does both, with `"weight_decay": 0.0` and `"trust_ratio": False`.

    Example:
        ```python
        optimizer = tf_optim.Lamb(learning_rate=2e-3, weight_decay=0.01)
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
            away from zero. Defaults to `1e-06`.
        trust_ratio: Boolean. Whether to scale the step to the variable's norm. Without that, it is
            AdamW's step. Turn it off in a group, for biases and normalization layers. Defaults to
            `True`.
        **kwargs: The arguments of every optimizer, such as `clipnorm`, `groups` and `use_ema`.

    References:
        - You et al., 2020, "Large Batch Optimization for Deep Learning: Training BERT in 76
          minutes".
          <https://arxiv.org/abs/1904.00962>
    """

    rule = Rule(lamb, keeps("momentum", "velocity"), rowwise=False, decays_inside=True)
    ranges = {**MOMENT_RANGES, "trust_ratio": FLAG}

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: Rate = 0.9,
        beta_2: Rate = 0.999,
        epsilon: Rate = 1e-6,
        *,
        trust_ratio: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            learning_rate,
            beta_1=beta_1,
            beta_2=beta_2,
            epsilon=epsilon,
            trust_ratio=trust_ratio,
            **kwargs,
        )


@register("newer")
class Lars(Optimizer):
    """LARS: momentum with a step size for each layer, for large batches.

    Each variable's gradient is scaled to a fixed fraction of that variable's norm. It was designed
    to train convolutional networks with batches of many thousands of examples.

    Update rule:
        ```python
        trust = 1
        if norm(w) > 0 and norm(g) > 0:
            trust = trust_coefficient * norm(w) / (norm(g) + weight_decay * norm(w) + epsilon)
        d = trust * (g + weight_decay * w)
        a = momentum * a + d
        w = w - lr * (d + momentum * a if nesterov else a)
        ```

    Where to start:
        The learning rate is multiplied by `trust_coefficient`, so it is far higher than SGD's.
        Start at 1 with a warm-up, and raise it with the batch size. Many recipes train biases and
        normalization layers without the scaling: give those a group whose `"optimizer"` is
        `Momentum`, with an `"lr_scale"` of 1.

    Other libraries:
        It follows timm's `Lars` with `always_adapt=True`. Keras and `torch.optim` have none.

    Example:
        ```python
        optimizer = tf_optim.Lars(learning_rate=1.0, weight_decay=1e-4)
        model.compile(optimizer=optimizer, loss="mse")
        model.fit(x, y)
        ```

    Args:
        learning_rate: Float, schedule, callable, list or variable. The learning rate;
            `tf_optim.Optimizer` describes these forms. Defaults to `1.0`.
        momentum: Float in `[0, 1]`, a schedule or a callable. The decay factor of the momentum
            buffer. Defaults to `0.9`.
        nesterov: Boolean. Whether to use Nesterov momentum. Defaults to `False`.
        trust_coefficient: Float > 0, a schedule or a callable. The norm of the scaled gradient, as
            a fraction of the variable's norm. Defaults to `0.001`.
        epsilon: Float >= 0, a schedule or a callable. A small constant that keeps the denominator
            away from zero. Defaults to `1e-08`.
        **kwargs: The arguments of every optimizer, such as `clipnorm`, `groups` and `use_ema`.

    References:
        - You, Gitman and Ginsburg, 2017, "Large Batch Training of Convolutional Networks".
          <https://arxiv.org/abs/1708.03888>
    """

    rule = Rule(lars, keeps("momentum"), rowwise=False, decays_inside=True)
    rate_is_multiplier = True
    ranges = {
        "momentum": FRACTION,
        "nesterov": FLAG,
        "trust_coefficient": POSITIVE,
        "epsilon": NON_NEGATIVE,
    }

    def __init__(
        self,
        learning_rate: Any = 1.0,
        momentum: Rate = 0.9,
        nesterov: bool = False,
        trust_coefficient: Rate = 0.001,
        epsilon: Rate = 1e-8,
        **kwargs: Any,
    ) -> None:
        kwargs.update(trust_coefficient=trust_coefficient, epsilon=epsilon)
        super().__init__(learning_rate, momentum=momentum, nesterov=nesterov, **kwargs)
