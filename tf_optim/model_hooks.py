"""Wraps two methods of `keras.Model`, in which Keras would lose data without asking the optimizer.

For a model that was not compiled with a tf_optim optimizer, they only call Keras's.
"""

from __future__ import annotations

import functools
import json
import warnings
from collections.abc import Mapping
from typing import Any

import keras

from . import state_tree as trees
from .optimizer import Optimizer

_save = keras.Model.save
_set_state_tree = keras.Model.set_state_tree


def _has_ours(model: keras.Model) -> bool:
    return any(isinstance(part, Optimizer) for part in trees.parts_of(getattr(model, "optimizer", None)))


@functools.wraps(_save)
def save(self: keras.Model, filepath: Any, *arguments: Any, **keywords: Any) -> Any:
    # Keras empties the old file before it asks for the config, which fails for some schedules and functions.
    if _has_ours(self) and str(filepath).endswith(".keras") and keywords.get("include_optimizer", True):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they come again in the real save
            json.dumps(keras.saving.serialize_keras_object(self.optimizer))
    return _save(self, filepath, *arguments, **keywords)


@functools.wraps(_set_state_tree)
def set_state_tree(self: keras.Model, state_tree: Mapping[str, Any]) -> None:
    if _has_ours(self) and "optimizer_variables" in state_tree:
        branches = trees.renamed(state_tree["optimizer_variables"], self.optimizer)
        state_tree = {**state_tree, "optimizer_variables": branches}
    _set_state_tree(self, state_tree)


keras.Model.save = save
keras.Model.set_state_tree = set_state_tree
