"""Keras's `MultiOptimizer`, which older versions of Keras do not have.

Parameter groups do its job here.
"""

from __future__ import annotations

from typing import Any

import keras

MULTI_OPTIMIZER = getattr(keras.optimizers, "MultiOptimizer", None)
GROUPS_EXAMPLE = '`tf_optim.Adam(groups=[{"params": "head/*", "optimizer": "SGD", "lr": 0.1}])`'
USE_GROUPS = (
    "Instead of a MultiOptimizer, use one optimizer with parameter groups, as in "
    f"{GROUPS_EXAMPLE}. `tf_optim.from_keras` converts it."
)


def is_multi_optimizer(optimizer: Any) -> bool:
    return MULTI_OPTIMIZER is not None and isinstance(optimizer, MULTI_OPTIMIZER)
