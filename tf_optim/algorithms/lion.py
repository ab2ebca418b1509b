"""Lion (Chen et al., 2023)."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ..arguments import DECAY, Number
from ..optimizer import Optimizer
from ..registry import register
from ..rule import Result, Rule, Settings, State, Tensor, elementwise, keeps


@elementwise
def lion(w: Tensor, g: Tensor, s: State, h: Settings) -> Result:
    """w ← w - lr·sign(β₁m + (1-β₁)g);  m ← β₂m + (1-β₂)g."""
    m = s["momentum"]
    w = w - h.lr * tf.sign(h.beta_1.average(m, g))
    return w, {"momentum": h.beta_2.average(m, g)}


@register("drop-in")
class Lion(Optimizer):
    """Keras's Lion. It wants a rate 3 to 10 times below AdamW's, and a decay as much higher."""

    rule = Rule(lion, keeps("momentum"), rowwise=True)
    ranges = {"beta_1": Number(0.0, 1.0, "[]", decay=True), "beta_2": DECAY}

    def __init__(
        self, learning_rate: Any = 0.001, beta_1: float = 0.9, beta_2: float = 0.99, *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(learning_rate, *args, beta_1=beta_1, beta_2=beta_2, **kwargs)
