"""The base class of all optimizers. `base` has its surface, and the other modules serve it."""

from tf_optim.optimizer.base import Optimizer

__all__ = ["Optimizer"]
