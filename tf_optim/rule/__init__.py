"""The interface for writing an algorithm: a pure function of tensors, and a description of its
state.

docs/extending.md has a whole example.
"""

from tf_optim.rule.definition import (
    REFRESH_IN,
    Decay,
    Drift,
    GlobalReduction,
    Result,
    Rule,
    Settings,
    Slot,
    State,
    Tensor,
    elementwise,
    keeps,
    packable,
    scalar_slot,
)
from tf_optim.rule.norms import norm, norm64, rms
from tf_optim.rule.parameter_info import MatrixView, ParameterInfo, Shape

__all__ = [
    "REFRESH_IN",
    "Decay",
    "Drift",
    "GlobalReduction",
    "MatrixView",
    "ParameterInfo",
    "Result",
    "Rule",
    "Settings",
    "Shape",
    "Slot",
    "State",
    "Tensor",
    "elementwise",
    "keeps",
    "norm",
    "norm64",
    "packable",
    "rms",
    "scalar_slot",
]
