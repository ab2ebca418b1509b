"""Parameter groups: which algorithm and settings each variable gets."""

from .assignment import Assignment, Assignments
from .layer_decay import LayerDecay
from .parameter_groups import ParameterGroups, ParameterOptions

__all__ = ["Assignment", "Assignments", "LayerDecay", "ParameterGroups", "ParameterOptions"]
