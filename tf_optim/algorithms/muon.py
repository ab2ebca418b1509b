"""Muon (Jordan et al., 2024): orthogonalized momentum for hidden matrices, AdamW for the rest."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_optim._utils.rates import Rate
from tf_optim.algorithms.adam import MOMENT_RANGES, adam
from tf_optim.arguments import COUNT, DECAY, FLAG, Choice, Flag, optional, static
from tf_optim.optimizer import Optimizer
from tf_optim.registry import register
from tf_optim.rule import ParameterInfo, Result, Rule, Settings, Slot, State, Tensor, norm

QUINTIC = (3.4445, -4.775, 2.0315)


def orthogonalize(x: Tensor, steps: int) -> Tensor:
    """Brings all singular values of a matrix, or of a stack of them, near 1, by Newton-Schulz
    iterations.
    """
    a, b, c = QUINTIC
    tall = x.shape[-2] > x.shape[-1]
    x = x / tf.maximum(norm(x, (-2, -1)), 1e-30)
    for _ in range(steps):
        gram = tf.matmul(x, x, transpose_a=tall, transpose_b=not tall)
        factor = b * gram + c * (gram @ gram)
        x = a * x + (x @ factor if tall else factor @ x)
    return x


def muon(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    if h.matrix is None:
        return adam(w, g, s, h.replace(nesterov=False, epsilon_after_correction=True))
    b = h.momentum.average(s["momentum"], g)
    x = h.matrix.apply(h.momentum.average(b, g) if h.nesterov else b)
    inputs, outputs = h.matrix.sides
    if h.scaling == "match_adamw":
        k = 0.2 * max(inputs, outputs) ** 0.5
    else:
        k = max(1, outputs / inputs) ** 0.5
    return w - (h.lr * k) * h.matrix.undo(orthogonalize(x, h.ns_steps)), {"momentum": b}


def _choose(h: Settings, info: ParameterInfo) -> dict[str, Any]:
    hidden = not (info.is_embedding or info.head) if h.use_muon is None else h.use_muon
    if hidden and not info.is_bias_or_norm and all(info.shape):
        return {"matrix": info.matrix(h.input_axes), "rule": "Muon"}
    return {"matrix": None, "rule": "AdamW", "elementwise": True}


@register("newer")
class Muon(Optimizer):
    """Orthogonalized momentum for hidden matrices, and AdamW for the other variables.

    Muon brings all singular values of a matrix's momentum near 1, so that a few directions do not
    dominate the step. On a transformer it can reach AdamW's loss in fewer steps, with one slot of
    state for each matrix.

    One optimizer trains the whole model. Embeddings, biases and normalization layers get AdamW. So
    does the output layer if you use `tf_optim.create_optimizer(model, "muon")`; otherwise every
    kernel counts as hidden. `summary()` shows which variables get which algorithm.

    Update rule:
        ```python
        # For a hidden kernel, viewed as a matrix of inputs by outputs:
        inputs, outputs = w.shape
        m = momentum * m + (1 - momentum) * g
        u = momentum * m + (1 - momentum) * g if nesterov else m
        u = u / norm(u)
        for _ in range(ns_steps):  # Newton-Schulz iterations
            a = u @ u.T
            u = 3.4445 * u + (-4.775 * a + 2.0315 * a @ a) @ u
        if scaling == "match_adamw":
            w = w - lr * 0.2 * sqrt(max(inputs, outputs)) * u
        else:
            w = w - lr * sqrt(max(1, outputs / inputs)) * u
        ```

        Each matrix of a stack is orthogonalized on its own.

    Where to start:
        Try 4 to 8 times the learning rate of AdamW, and tune it and `momentum` first. A momentum of
        0.7 suited runs of a few hundred steps, and 0.95 is usual for long ones. The matrix products
        cost the same at any batch size, so small batches on a wide model can use up the gain.

    Other libraries:
        It follows `torch.optim.Muon`, which takes only matrices and iterates in bfloat16; here the
        iterations are in float32. torch's default scaling is `"aspect"`. It is not a drop-in for
        `keras.optimizers.Muon`.

    Example:
        ```python
        optimizer = tf_optim.create_optimizer(model, "muon", lr=0.01)
        model.compile(optimizer=optimizer, loss="mse")
        model.fit(x, y)
        ```

    Args:
        learning_rate: Float, schedule, callable, list or variable. The learning rate;
            `tf_optim.Optimizer` describes these forms. Defaults to `0.001`.
        momentum: Float in `[0, 1)`, a schedule or a callable. The decay factor of the hidden
            matrices' momentum. Defaults to `0.95`.
        nesterov: Boolean. Whether the hidden matrices use Nesterov momentum. Defaults to `True`.
        ns_steps: Integer >= 1. The number of Newton-Schulz iterations. Defaults to `5`.
        scaling: `"match_adamw"` or `"aspect"`. How the step depends on the shape of the matrix.
            `"match_adamw"` gives it about the size of an AdamW step, so that one learning rate
            serves the whole model. `"aspect"` is the original scaling. Defaults to `"match_adamw"`.
        beta_1: Float in `[0, 1)`, a schedule or a callable. The decay factor of the first moment,
            for the variables that get AdamW. Defaults to `0.9`.
        beta_2: Float in `[0, 1)`, a schedule or a callable. The decay factor of the second moment,
            for the variables that get AdamW. Defaults to `0.999`.
        epsilon: Float >= 0, a schedule or a callable. AdamW's small constant, which is added after
            the bias correction. Defaults to `1e-08`.
        use_muon: Boolean or `None`. Set it in a group: `True` gives that group's matrices Muon, and
            `False` gives them AdamW. `None` gives Muon to hidden matrices. Defaults to `None`.
        input_axes: Integer >= 1 or `None`. How many leading axes of a kernel are its inputs, when
            it is viewed as a matrix. `None` infers the view. Set it in a group, for the kernels
            whose view is wrong. Defaults to `None`.
        **kwargs: The arguments of every optimizer, such as `clipnorm`, `groups` and `use_ema`.

    References:
        - Jordan et al., 2024, "Muon: An optimizer for hidden layers in neural networks".
          <https://kellerjordan.github.io/posts/muon/>
        - Liu et al., 2025, "Muon is Scalable for LLM Training". <https://arxiv.org/abs/2502.16982>
    """

    rule = Rule(
        muon,
        lambda h, shape: [Slot("momentum")] if h.matrix else [Slot("momentum"), Slot("velocity")],
        specialize=_choose,
        rowwise=False,
    )
    needs_head = True
    ranges = {
        "momentum": DECAY,
        "nesterov": FLAG,
        "ns_steps": static(COUNT),
        "scaling": Choice(("match_adamw", "aspect")),
        **MOMENT_RANGES,
        "use_muon": Flag(optional=True),
        "input_axes": static(optional(COUNT)),
    }

    def __init__(
        self,
        learning_rate: Any = 0.001,
        momentum: Rate = 0.95,
        nesterov: bool = True,
        ns_steps: int = 5,
        scaling: str = "match_adamw",
        beta_1: Rate = 0.9,
        beta_2: Rate = 0.999,
        epsilon: Rate = 1e-8,
        use_muon: bool | None = None,
        input_axes: int | None = None,
        **kwargs: Any,
    ) -> None:
        kwargs.update(momentum=momentum, nesterov=nesterov, ns_steps=ns_steps, scaling=scaling)
        kwargs.update(use_muon=use_muon, input_axes=input_axes)
        super().__init__(learning_rate, beta_1=beta_1, beta_2=beta_2, epsilon=epsilon, **kwargs)
