"""Parameter groups: which algorithm and settings each variable gets."""

from tf_optim._groups.assignment import Assignment, Assignments
from tf_optim._groups.layer_decay import LayerDecay
from tf_optim._groups.parameter_groups import ParameterGroups, ParameterOptions

__all__ = ["Assignment", "Assignments", "LayerDecay", "ParameterGroups", "ParameterOptions"]
