"""Adam (Kingma and Ba, 2015), with decoupled decay, and for embedding tables."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_optim._utils.rates import Rate, value_after
from tf_optim.arguments import DECAY, FLAG, NON_NEGATIVE
from tf_optim.optimizer import Optimizer
from tf_optim.registry import register
from tf_optim.rule import Drift, Result, Rule, Settings, Shape, Slot, State, Tensor, elementwise


def moments(g: Tensor, s: State, h: Settings) -> tuple[Tensor, Tensor]:
    """Returns Adam's new m and v. Where v has one number a row, it takes the row's mean of g²."""
    axes = list(range(s["velocity"].shape.rank or 0, g.shape.rank or 0))
    squares = tf.reduce_mean(g * g, axes) if axes else g * g
    return h.beta_1.average(s["momentum"], g), h.beta_2.average(s["velocity"], squares)


def _root(v: Tensor, m: Tensor) -> Tensor:
    """Returns √v, shaped to broadcast against m."""
    extra = (m.shape.rank or 0) - (v.shape.rank or 0)
    return tf.sqrt(v)[(...,) + (None,) * extra] if extra else tf.sqrt(v)


def direction(m: Tensor, v: Tensor, h: Settings) -> Tensor:
    """Returns m̂ / (√v̂ + ε)."""
    return m * h.beta_1.gain / (tf.sqrt(v * h.beta_2.gain) + h.epsilon)


def with_amsgrad(m: Tensor, v: Tensor, s: State) -> tuple[Tensor, State]:
    """Returns the second moment to divide by, and the new slots.

    With AMSGrad, that is the largest second moment so far.
    """
    state = {"momentum": m, "velocity": v}
    if "velocity_hat" in s:
        v = tf.maximum(s["velocity_hat"], v)
        state["velocity_hat"] = v
    return v, state


@elementwise
def adam(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    m, v = moments(g, s, h)
    v, state = with_amsgrad(m, v, s)
    if getattr(h, "nesterov", False):
        m = h.beta_1.average(m, g)
    return w - step_size(h) * m / (_root(v, m) + raw_epsilon(h)), state


def step_size(h: Settings) -> Tensor:
    """Returns the learning rate times both bias corrections."""
    return h.lr * h.beta_1.gain * h.beta_2.root


def raw_epsilon(h: Settings) -> Tensor:
    """Returns the ε to add to the root of a second moment that has no bias correction."""
    return h.epsilon * h.beta_2.root if h.epsilon_after_correction else h.epsilon


# The j-th step without a gradient takes aⱼ·β₁ʲ·m / (bʲ·√v + εⱼ) from w, where a is `step_size` and
# b is √β₂. That is cⱼ·m / (√v + 1/zⱼ²), with cⱼ = aⱼ·(β₁/b)ʲ and zⱼ = √(bʲ/εⱼ). Gauss quadrature in
# z replaces all the steps by two, which it finds from the sums of cⱼ·zⱼᵏ for k = 0 to 3. It is
# exact for √v ≫ ε.
_TINY = 1e-30  # stands in for an ε of zero


def _drift_series(k: int, h: Settings) -> tuple[Tensor, Tensor]:
    b = tf.ones_like(h.lr) if h.amsgrad else tf.sqrt(h.beta_2.rate)
    gain = step_size(h) * (h.beta_1.rate if getattr(h, "nesterov", False) else 1.0)
    gain = gain * tf.maximum(raw_epsilon(h), _TINY) ** (-k / 2)
    ratio = tf.math.divide_no_nan(h.beta_1.rate, b) * b ** (k / 2)
    return gain, ratio


def _gauss_quadrature(sums: Sequence[Tensor]) -> list[Tensor]:
    """Returns the two steps' c, and their 1/z²."""
    total = sums[0]
    mean, second, third = (
        tf.where(tf.equal(total, 0), tf.ones_like(x), x / total) for x in sums[1:]
    )
    variance = second - mean * mean
    varies = variance > 1e-10 * second  # anything less is rounding, and the steps are alike
    shift = tf.where(
        varies, (third - mean * (3 * variance + mean * mean)) / (2 * variance), tf.zeros_like(mean)
    )
    spread = tf.where(varies, tf.sqrt(shift * shift + variance), 1e-9 * mean)
    # Long ago, the later sums may have underflowed.
    lower = total * (0.5 + tf.math.divide_no_nan(shift, 2 * spread))
    return [lower, total - lower, *(1.0 / tf.square(mean + shift + x) for x in (-spread, spread))]


def _drift_distance(s: State, numbers: Sequence[Tensor]) -> Tensor:
    root = _root(s.get("velocity_hat", s["velocity"]), s["momentum"])
    (c1, c2) = numbers[:2]
    epsilon1, epsilon2 = (tf.maximum(x, _TINY) for x in numbers[2:])
    return -s["momentum"] * (c1 / (root + epsilon1) + c2 / (root + epsilon2))


_DRIFT = Drift(
    decays={"momentum": "beta_1", "velocity": "beta_2"},
    series=[functools.partial(_drift_series, k) for k in range(4)],
    prepare=_gauss_quadrature,
    distance=_drift_distance,
)


def _check_catch_up(h: Settings) -> None:
    """Schedules are sampled up to step 2²⁴, at steps that are 19% apart."""
    if not h.catch_up or h.amsgrad:
        return
    scheduled = callable(h.beta_1) or callable(h.beta_2)
    for step in sorted({0, *(round(2 ** (i / 4)) for i in range(97 * scheduled))}):
        if (beta_2 := value_after(h.beta_2, step)) < (beta_1 := value_after(h.beta_1, step)):
            raise ValueError(
                f"`catch_up` needs `beta_2` ≥ `beta_1`; got {beta_2} and "
                f"{beta_1}{f' at step {step}' * scheduled}. Otherwise v fades so fast that the "
                "missed steps have no accurate closed form."
            )


def moment_slots(h: Settings, shape: Shape) -> list[Slot]:
    """Returns Adam's slots. `shape` is that of the second moments."""
    slots = [Slot("momentum"), Slot("velocity", shape=shape)]
    if h.amsgrad:
        slots.append(Slot("velocity_hat", shape=shape))
    return slots


MOMENT_RANGES = {"beta_1": DECAY, "beta_2": DECAY, "epsilon": NON_NEGATIVE}


@register("drop-in", epsilon=1e-8, weight_decay_mode="l2")
class Adam(Optimizer):
    """The Adam optimizer.

    Adam moves each weight along an average of its recent gradients, divided by their typical size.
    It suits most models and needs little tuning. For weight decay, `AdamW` is the usual choice.

    Update rule:
        ```python
        m = beta_1 * m + (1 - beta_1) * g
        v = beta_2 * v + (1 - beta_2) * g**2
        v_max = maximum(v_max, v) if amsgrad else v
        u = beta_1 * m + (1 - beta_1) * g if nesterov else m
        c = sqrt(1 - beta_2**t)
        e = epsilon * c if epsilon_after_correction else epsilon
        w = w - lr * c / (1 - beta_1**t) * u / (sqrt(v_max) + e)
        ```

    Where to start:
        Try a learning rate of 1e-3, and tune it before the other arguments.
        `tf_optim.find_learning_rate` suggests a value for your model. If the model has a large
        embedding table, add `catch_up=True`.

    Other libraries:
        It has the arguments and the update of `keras.optimizers.Adam`. For the Adam of torch or
        optax, pass `epsilon=1e-8` and `epsilon_after_correction=True`; the `weight_decay` of
        `torch.optim.Adam` is `weight_decay_mode="l2"`. `nesterov` follows TensorFlow's kernel.

    Example:
        ```python
        optimizer = tf_optim.Adam(learning_rate=1e-3, global_clipnorm=1.0)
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
            away from zero. Defaults to `1e-07`. `create_optimizer` passes `1e-08` by default.
        amsgrad: Boolean. Whether to divide by the largest second moment so far (AMSGrad), which
            takes another slot of state. Defaults to `False`.
        nesterov: Boolean. Whether to use Nesterov momentum. Defaults to `False`.
        epsilon_after_correction: Boolean. Whether `epsilon` is added after the bias correction of
            the second moment, as in torch and optax, or before it, as in Keras. Defaults to
            `False`.
        **kwargs: The arguments of every optimizer, such as `clipnorm`, `groups` and `use_ema`.

    References:
        - Kingma and Ba, 2015, "Adam: A Method for Stochastic Optimization".
          <https://arxiv.org/abs/1412.6980>
        - Reddi, Kale and Kumar, 2018, "On the Convergence of Adam and Beyond".
          <https://arxiv.org/abs/1904.09237>
    """

    rule = Rule(adam, moment_slots, rowwise=True, drift=_DRIFT)
    ranges = {**MOMENT_RANGES, "amsgrad": FLAG, "nesterov": FLAG, "epsilon_after_correction": FLAG}

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: Rate = 0.9,
        beta_2: Rate = 0.999,
        epsilon: Rate = 1e-7,
        amsgrad: bool = False,
        *args: Any,
        nesterov: bool = False,
        epsilon_after_correction: bool = False,
        **kwargs: Any,
    ) -> None:
        kwargs.update(
            amsgrad=amsgrad, nesterov=nesterov, epsilon_after_correction=epsilon_after_correction
        )
        super().__init__(
            learning_rate, *args, beta_1=beta_1, beta_2=beta_2, epsilon=epsilon, **kwargs
        )

    def check_settings(self, h: Settings) -> None:
        super().check_settings(h)
        _check_catch_up(h)


@register("drop-in", epsilon=1e-8, epsilon_after_correction=True)
class AdamW(Optimizer):
    """Adam with decoupled weight decay.

    The weights shrink directly, and not through the gradient, so Adam's scaling does not weaken the
    decay of weights with large gradients. It is a safe default for most models.

    Update rule:
        ```python
        w = w - lr * weight_decay * w
        # Then the step of Adam, which shows `amsgrad` and `epsilon_after_correction` too:
        m = beta_1 * m + (1 - beta_1) * g
        v = beta_2 * v + (1 - beta_2) * g**2
        w = w - lr * sqrt(1 - beta_2**t) / (1 - beta_1**t) * m / (sqrt(v) + epsilon)
        ```

    Where to start:
        Try a learning rate of 3e-3 for a small model, with a warm-up and a decay at the end. Large
        and pretrained models need less. A weight decay of 0.01 to 0.1 is usual.
        `tf_optim.create_optimizer` exempts biases and normalization layers from it; this class
        alone does not.

    Other libraries:
        It has the arguments and the update of `keras.optimizers.AdamW`. For the AdamW of torch or
        optax, pass `epsilon=1e-8`, `epsilon_after_correction=True` and their `weight_decay`. For
        that of TensorFlow Addons, pass `weight_decay_mode="independent"` and
        `unlisted_rows="skip_decay"`; it took `weight_decay` as its first argument.

    Example:
        ```python
        schedule = tf_optim.schedules.WarmupStableDecay(
            3e-3, 1000, warmup_steps=50, decay_steps=200
        )
        optimizer = tf_optim.AdamW(schedule, weight_decay=0.05)
        optimizer.exclude_from_weight_decay(var_names=["bias"])
        model.compile(optimizer=optimizer, loss="mse")
        model.fit(x, y)
        ```

    Args:
        learning_rate: Float, schedule, callable, list or variable. The learning rate;
            `tf_optim.Optimizer` describes these forms. Defaults to `0.001`.
        weight_decay: Float >= 0, a schedule, a callable or `None`. The strength of the weight
            decay, which `weight_decay_mode` describes. Defaults to `0.004`.
        beta_1: Float in `[0, 1)`, a schedule or a callable. The decay factor of the first moment,
            which is the moving average of the gradient. Defaults to `0.9`.
        beta_2: Float in `[0, 1)`, a schedule or a callable. The decay factor of the second moment,
            which is the moving average of the squared gradient. Defaults to `0.999`.
        epsilon: Float >= 0, a schedule or a callable. A small constant that keeps the denominator
            away from zero. Defaults to `1e-07`. `create_optimizer` passes `1e-08` by default.
        amsgrad: Boolean. Whether to divide by the largest second moment so far (AMSGrad), which
            takes another slot of state. Defaults to `False`.
        epsilon_after_correction: Boolean. Whether `epsilon` is added after the bias correction of
            the second moment, as in torch and optax, or before it, as in Keras. Defaults to
            `False`. `create_optimizer` passes `True` by default.
        **kwargs: The arguments of every optimizer, such as `clipnorm`, `groups` and `use_ema`.

    References:
        - Loshchilov and Hutter, 2019, "Decoupled Weight Decay Regularization".
          <https://arxiv.org/abs/1711.05101>
        - Kingma and Ba, 2015, "Adam: A Method for Stochastic Optimization".
          <https://arxiv.org/abs/1412.6980>
    """

    rule = Adam.rule
    ranges = {**MOMENT_RANGES, "amsgrad": FLAG, "epsilon_after_correction": FLAG}
    defaults = {"weight_decay": 0.004}

    def __init__(
        self,
        learning_rate: Any = 0.001,
        weight_decay: Rate = 0.004,
        beta_1: Rate = 0.9,
        beta_2: Rate = 0.999,
        epsilon: Rate = 1e-7,
        amsgrad: bool = False,
        *args: Any,
        epsilon_after_correction: bool = False,
        **kwargs: Any,
    ) -> None:
        if weight_decay is None:
            raise ValueError("`weight_decay` of AdamW must be a number in [0, inf); got None.")
        kwargs.update(
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            epsilon_after_correction=epsilon_after_correction,
        )
        super().__init__(
            learning_rate, *args, beta_1=beta_1, beta_2=beta_2, epsilon=epsilon, **kwargs
        )

    def check_settings(self, h: Settings) -> None:
        super().check_settings(h)
        _check_catch_up(h)


@register("embeddings")
class LazyAdam(Adam):
    """Adam that updates only the embedding rows in the batch.

    This is `Adam` with `lazy=True`. The other rows of a table keep their weights and moments, so
    the cost of a step does not grow with the table. Variables with dense gradients get ordinary
    Adam.

    Update rule:
        ```python
        # Only in the rows that a sparse gradient lists; `Adam` shows the other options.
        m = beta_1 * m + (1 - beta_1) * g
        v = beta_2 * v + (1 - beta_2) * g**2
        w = w - lr * sqrt(1 - beta_2**t) / (1 - beta_1**t) * m / (sqrt(v) + epsilon)
        ```

        The bias correction counts all of the table's steps, and not only those that list the row.

    Where to start:
        Use it for a recipe that was tuned with a lazy Adam, at that recipe's learning rate, or else
        try 1e-3. If your recipe was tuned with ordinary Adam, `Adam(catch_up=True)` also costs only
        the rows in the batch, and keeps Adam's behaviour.

    Other libraries:
        It takes the place of TensorFlow Addons' `LazyAdam`, MindSpore's `LazyAdam` and
        `torch.optim.SparseAdam`. Keras has none.

    Example:
        ```python
        optimizer = tf_optim.LazyAdam(learning_rate=1e-3)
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
            away from zero. Defaults to `1e-07`.
        amsgrad: Boolean. Whether to divide by the largest second moment so far (AMSGrad), which
            takes another slot of state. Defaults to `False`.
        nesterov: Boolean. Whether to use Nesterov momentum. Defaults to `False`.
        epsilon_after_correction: Boolean. Whether `epsilon` is added after the bias correction of
            the second moment, as in torch and optax, or before it, as in Keras. Defaults to
            `False`.
        **kwargs: The arguments of every optimizer, such as `clipnorm`, `groups` and `use_ema`.

    References:
        - Kingma and Ba, 2015, "Adam: A Method for Stochastic Optimization".
          <https://arxiv.org/abs/1412.6980>
    """

    defaults = {"lazy": True}


@register("embeddings")
class RowWiseAdam(Adam):
    """Adam with one second moment for each row, for embedding tables.

    It keeps about half of Adam's state. A row is an index along the first axis. Like `LazyAdam`, it
    updates only the rows in the batch, unless you pass `catch_up=True` or `lazy=False`.

    Update rule:
        ```python
        # v has one number for each row; `Adam` shows the other options.
        m = beta_1 * m + (1 - beta_1) * g
        v = beta_2 * v + (1 - beta_2) * row_means(g**2)
        w = w - lr * sqrt(1 - beta_2**t) / (1 - beta_1**t) * m / (sqrt(v) + epsilon)
        ```

    Where to start:
        Give it to the tables only, in a group, and start at the learning rate that you use for
        Adam.

    Other libraries:
        FBGEMM and TorchRec call this idea partial row-wise Adam. Keras, `torch.optim` and optax
        have none.

    Example:
        ```python
        tables = {"params": "table", "optimizer": tf_optim.RowWiseAdam, "catch_up": True}
        optimizer = tf_optim.AdamW(1e-3, groups=[tables])  # "table" is an Embedding layer's name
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
            away from zero. Defaults to `1e-07`.
        amsgrad: Boolean. Whether to divide by the largest second moment so far (AMSGrad), which
            takes another slot of state. Defaults to `False`.
        nesterov: Boolean. Whether to use Nesterov momentum. Defaults to `False`.
        epsilon_after_correction: Boolean. Whether `epsilon` is added after the bias correction of
            the second moment, as in torch and optax, or before it, as in Keras. Defaults to
            `False`.
        **kwargs: The arguments of every optimizer, such as `clipnorm`, `groups` and `use_ema`.

    References:
        - Kingma and Ba, 2015, "Adam: A Method for Stochastic Optimization".
          <https://arxiv.org/abs/1412.6980>
    """

    rule = Rule(adam, lambda h, shape: moment_slots(h, shape[:1]), rowwise=True, drift=_DRIFT)
    defaults = {"lazy": True}
