"""Muon (Jordan et al., 2024): orthogonalized momentum for hidden matrices, AdamW for the rest."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ..arguments import COUNT, DECAY, FLAG, Choice, Flag, optional, static
from ..optimizer import Optimizer
from ..registry import register
from ..rule import ParameterInfo, Result, Rule, Settings, Slot, State, Tensor, norm
from .adam import MOMENT_RANGES, adam

QUINTIC = (3.4445, -4.775, 2.0315)


def orthogonalize(x: Tensor, steps: int) -> Tensor:
    """Newton-Schulz iterations that bring all singular values near 1: x ← ax + (bA + cA²)x, with A = xxᵀ.

    `x` is a matrix or a stack of them.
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
    """b ← μb + (1-μ)g;  w ← w - lr·k·orthogonalize(b), or of μb + (1-μ)g with Nesterov.

    k is 0.2·√max(in, out) for "match_adamw", which gives AdamW's step size, and √max(1, out/in) for "aspect".
    """
    if h.matrix is None:
        return adam(w, g, s, h.replace(nesterov=False, epsilon_after_correction=True))
    b = h.momentum.average(s["momentum"], g)
    x = h.matrix.apply(h.momentum.average(b, g) if h.nesterov else b)
    inputs, outputs = h.matrix.sides
    k = 0.2 * max(inputs, outputs) ** 0.5 if h.scaling == "match_adamw" else max(1, outputs / inputs) ** 0.5
    return w - (h.lr * k) * h.matrix.undo(orthogonalize(x, h.ns_steps)), {"momentum": b}


def _choose(h: Settings, info: ParameterInfo) -> dict[str, Any]:
    hidden = not (info.is_embedding or info.head) if h.use_muon is None else h.use_muon
    if hidden and not info.is_bias_or_norm and all(info.shape):
        return {"matrix": info.matrix(h.input_axes), "rule": "Muon"}
    return {"matrix": None, "rule": "AdamW"}


@register("newer")
class Muon(Optimizer):
    """Muon for a whole model. Embeddings, biases and norms fall to AdamW, with `beta_1`, `beta_2` and `epsilon`.

    So does the output head, where the optimizer comes from `create_optimizer(model, "muon")`; otherwise every
    kernel counts as hidden. Each matrix of a stack is orthogonalized on its own. In a group, `use_muon` overrides
    the choice for its matrices, and `axes` or `input_axes` (a number of leading axes) their view.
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
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_steps: int = 5,
        scaling: str = "match_adamw",
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        use_muon: bool | None = None,
        input_axes: int | None = None,
        **kwargs: Any,
    ) -> None:
        kwargs.update(momentum=momentum, nesterov=nesterov, ns_steps=ns_steps, scaling=scaling)
        kwargs.update(use_muon=use_muon, input_axes=input_axes)
        super().__init__(learning_rate, beta_1=beta_1, beta_2=beta_2, epsilon=epsilon, **kwargs)
