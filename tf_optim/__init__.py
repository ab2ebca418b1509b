"""Optimizers for TensorFlow and Keras: fused by XLA, sparse-aware, grouped, and safe to resume."""

from . import _backend  # noqa: F401  (first, so that its message comes before any other failure)

# isort: split
from . import algorithms, callbacks, distribute, ops, schedules
from ._keras import hooks as _hooks  # noqa: F401  (they install themselves)
from .algorithms import *  # noqa: F403
from .convert import from_keras
from .factory import create_optimizer
from .loss_scale import LossScaleOptimizer
from .optimizer import Optimizer
from .rate_finder import find_learning_rate
from .registry import list_optimizers

__version__ = "0.2.0"

__all__ = [
    "LossScaleOptimizer",
    "Optimizer",
    "callbacks",
    "create_optimizer",
    "distribute",
    "find_learning_rate",
    "from_keras",
    "list_optimizers",
    "ops",
    "schedules",
]
__all__ += algorithms.__all__
