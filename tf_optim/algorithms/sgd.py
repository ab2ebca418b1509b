"""Gradient descent with momentum, with the learning rate inside the buffer or outside it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_optim._utils.rates import Rate
from tf_optim.arguments import FLAG, FRACTION
from tf_optim.optimizer import Optimizer
from tf_optim.registry import register
from tf_optim.rule import Drift, Result, Rule, Settings, Shape, Slot, State, Tensor, elementwise


def velocity_step(g: Tensor, velocity: Tensor, h: Settings) -> tuple[Tensor, Tensor]:
    """Returns the step of `SGD`, and its new buffer."""
    velocity = h.momentum * velocity - h.lr * g
    return h.momentum * velocity - h.lr * g if h.nesterov else velocity, velocity


@elementwise
def sgd(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    if "momentum" not in s:
        return w - h.lr * g, {}
    step, velocity = velocity_step(g, s["momentum"], h)
    return w + step, {"momentum": velocity}


@elementwise
def momentum(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    if "momentum" not in s:
        return sgd(w, g, s, h)
    undamped = h.first | tf.equal(h.momentum, 0)
    a = (
        h.momentum * s["momentum"]
        + tf.where(undamped, tf.ones_like(h.dampening), 1 - h.dampening) * g
    )
    return w - h.lr * (g + h.momentum * a if h.nesterov else a), {"momentum": a}


def buffer_drift(gain: Callable[[Settings], Tensor], **decays: str) -> Drift:
    """Returns the drift of a buffer that shrinks by μ in each step, after which `gain` times it is
    added to w.
    """
    return Drift(
        decays={"momentum": "momentum", **decays},
        series=[lambda h: (gain(h), h.momentum)],
        distance=lambda s, sums: sums[0] * s.get("momentum", 0.0),
    )


def _look_ahead(h: Settings) -> Tensor:
    return h.momentum if h.nesterov else tf.ones_like(h.momentum)


def _buffer(h: Settings, shape: Shape) -> list[Slot]:
    return [Slot("momentum")] if h.momentum else []


@register("drop-in")
class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum.

    Without momentum it keeps no state. The momentum buffer holds past steps, each with the learning
    rate of its time, so a new learning rate takes effect gradually.

    Update rule:
        ```python
        v = momentum * v - lr * g
        w = w + (momentum * v - lr * g if nesterov else v)
        ```

    Where to start:
        Try a learning rate of 0.01 to 0.1 with a momentum of 0.9, and decay it during the run. The
        best value depends on the model much more than Adam's does. `tf_optim.find_learning_rate`
        suggests a value for your model.

    Other libraries:
        It has the arguments and the update of `keras.optimizers.SGD`. That is also Caffe2's. For
        the SGD of torch, optax and MindSpore, use `Momentum`, which differs when the learning rate
        changes. `create_optimizer(model, "sgd")` returns a `Momentum`. For the `SGDW` of TensorFlow
        Addons, pass `weight_decay_mode="independent"` and `lazy=True`.

    Example:
        ```python
        optimizer = tf_optim.SGD(learning_rate=0.01, momentum=0.9)
        model.compile(optimizer=optimizer, loss="mse")
        model.fit(x, y)
        ```

    Args:
        learning_rate: Float, schedule, callable, list or variable. The learning rate;
            `tf_optim.Optimizer` describes these forms. Defaults to `0.01`.
        momentum: Float in `[0, 1]`, a schedule or a callable. The decay factor of the momentum
            buffer. With 0 there is no buffer. Defaults to `0.0`.
        nesterov: Boolean. Whether to use Nesterov momentum. Defaults to `False`.
        **kwargs: The arguments of every optimizer, such as `clipnorm`, `groups` and `use_ema`.

    References:
        - Sutskever, Martens, Dahl and Hinton, 2013, "On the Importance of Initialization and
          Momentum in Deep Learning", ICML.
    """

    rule = Rule(
        sgd,
        _buffer,
        zero_gradient_is_noop=lambda slots: not slots,
        rowwise=True,
        drift=buffer_drift(_look_ahead),
    )
    ranges = {"momentum": FRACTION, "nesterov": FLAG}

    def __init__(
        self,
        learning_rate: Any = 0.01,
        momentum: Rate = 0.0,
        nesterov: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, *args, momentum=momentum, nesterov=nesterov, **kwargs)


@register("classic", weight_decay_mode="l2")
class Momentum(Optimizer):
    """Stochastic gradient descent with momentum, as in torch and MindSpore.

    The momentum buffer holds past gradients, without the learning rate, so a new learning rate
    takes full effect at once. Use it to reproduce a recipe from those libraries.

    Update rule:
        ```python
        a = momentum * a + (1 - dampening if t > 1 and momentum > 0 else 1) * g
        w = w - lr * (g + momentum * a if nesterov else a)
        ```

    Where to start:
        Try a learning rate of 0.01 to 0.1, and decay it during the run.
        `tf_optim.find_learning_rate` suggests a value for your model.

    Other libraries:
        It has the update of `torch.optim.SGD`, whose weight decay is `weight_decay_mode="l2"`. At a
        constant learning rate and without dampening, it equals `SGD`, which is Keras's form.

    Example:
        ```python
        optimizer = tf_optim.Momentum(
            0.05, nesterov=True, weight_decay=1e-4, weight_decay_mode="l2"
        )
        model.compile(optimizer=optimizer, loss="mse")
        model.fit(x, y)
        ```

    Args:
        learning_rate: Float, schedule, callable, list or variable. The learning rate;
            `tf_optim.Optimizer` describes these forms. Defaults to `0.01`.
        momentum: Float in `[0, 1]`, a schedule or a callable. The decay factor of the momentum
            buffer. With 0 there is no buffer. Defaults to `0.9`.
        nesterov: Boolean. Whether to use Nesterov momentum. It needs `dampening=0`. Defaults to
            `False`.
        dampening: Float in `[0, 1]`, a schedule or a callable. The fraction of each new gradient
            that is left out of the buffer. Defaults to `0.0`.
        **kwargs: The arguments of every optimizer, such as `clipnorm`, `groups` and `use_ema`.

    References:
        - Polyak, 1964, "Some Methods of Speeding Up the Convergence of Iteration Methods".
        - Sutskever, Martens, Dahl and Hinton, 2013, "On the Importance of Initialization and
          Momentum in Deep Learning", ICML.
    """

    rule = Rule(
        momentum,
        _buffer,
        zero_gradient_is_noop=lambda slots: not slots,
        rowwise=True,
        drift=buffer_drift(lambda h: -h.lr * _look_ahead(h)),
    )
    ranges = {"momentum": FRACTION, "nesterov": FLAG, "dampening": FRACTION}

    def __init__(
        self,
        learning_rate: Any = 0.01,
        momentum: Rate = 0.9,
        nesterov: bool = False,
        dampening: Rate = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            learning_rate, momentum=momentum, nesterov=nesterov, dampening=dampening, **kwargs
        )

    def check_settings(self, h: Settings) -> None:
        super().check_settings(h)
        if h.nesterov and h.dampening:
            raise ValueError(f"`nesterov=True` needs `dampening=0`; got {h.dampening}.")
