"""`tf_optim.rule`, under the path and the names that release 0.1.0 gave it."""

from ..rule import *  # noqa: F403
from ..rule import GlobalReduction, ParameterInfo

Pool = GlobalReduction
Role = ParameterInfo
