"""Optimizers for TensorFlow and Keras: fused by XLA, sparse-aware, grouped, and safe to resume."""

from tf_optim._keras import backend as _backend  # noqa: F401  (first, so that its message comes before any other failure)

# isort: split
from tf_optim import algorithms, callbacks, distribute, ops, schedules
from tf_optim._keras import hooks as _hooks  # noqa: F401  (they install themselves)
from tf_optim._keras.convert import from_keras
from tf_optim.algorithms import *  # noqa: F403
from tf_optim.factory import create_optimizer
from tf_optim.loss_scale import LossScaleOptimizer
from tf_optim.optimizer import Optimizer
from tf_optim.quasi_newton import BFGS, LBFGS
from tf_optim.rate_finder import find_learning_rate
from tf_optim.registry import list_optimizers
from tf_optim.warm_starting import warm_start

__version__ = "0.3.0"

__all__ = [
    "BFGS",
    "LBFGS",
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
    "warm_start",
]
__all__ += algorithms.__all__
