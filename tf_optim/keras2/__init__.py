"""The optimizers for Keras 2 (`tf_keras`), on which TensorFlow Recommenders and TF-GNN run.

Every class of `tf_optim`, and `create_optimizer`, is here under the same name.
"""

from __future__ import annotations

import functools
from typing import Any

try:
    import tf_keras  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'tf_optim.keras2 needs Keras 2: `pip install "tf-optim[keras2]"`. For a model of Keras 3, '
        "use the classes of `tf_optim` itself."
    ) from error

from tf_optim import algorithms, factory
from tf_optim.keras2 import hooks as _hooks  # noqa: F401  (they install themselves)
from tf_optim.keras2.loss_scale import LossScaleOptimizer
from tf_optim.keras2.optimizer import Optimizer, adapter_class
from tf_optim.keras2.quasi_newton import BFGS, LBFGS
from tf_optim.registry import REGISTRY


@functools.wraps(factory.create_optimizer, assigned=["__doc__"])
def create_optimizer(*args: Any, **kwargs: Any) -> Optimizer:
    engine = factory.create_optimizer(*args, **kwargs)
    cls: Any = type(engine)
    return adapter_class(cls).around(engine)


def __getattr__(name: str) -> Any:
    """Returns the Keras 2 form of a class that a user has registered."""
    registration = REGISTRY.get(name.lower())
    if registration is None or registration.cls.__name__ != name:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    cls: Any = registration.cls
    return adapter_class(cls)


globals().update({name: adapter_class(getattr(algorithms, name)) for name in algorithms.__all__})

__all__ = ["BFGS", "LBFGS", "LossScaleOptimizer", "Optimizer", "create_optimizer"]
__all__ += algorithms.__all__
