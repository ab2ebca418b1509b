"""The methods through which Keras, pickle and TensorFlow save and restore an optimizer's state."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_optim._state.optimizer_state import OptimizerState
from tf_optim.saving import loader, packing, saver, wrappers
from tf_optim.saving import weights as weight_lists
from tf_optim.saving.checkpoint import CheckpointState
from tf_optim.saving.loader import warn_of_other_state
from tf_optim.saving.reading import SavedState
from tf_optim.saving.snapshot import MANIFEST
from tf_optim.saving.variables import VariableList


class SavesState:
    """Comes before Keras's optimizer among the bases of `Optimizer`."""

    _opt_state: OptimizerState
    _checkpoint_state: CheckpointState
    _variable_list: VariableList

    def _adopt_state(self, state: OptimizerState) -> None:
        """Attaches the state without `__setattr__`, through which Keras and TensorFlow would track
        it.
        """
        checkpoint = CheckpointState(
            save=lambda: packing.to_tensors(saver.save(state)),
            restore=lambda tensors: loader.restore(state, packing.from_tensors(tensors)),
        )
        vars(self).update(
            _opt_state=state, _checkpoint_state=checkpoint, _variable_list=VariableList(state)
        )

    @property
    def variables(self) -> list[keras.Variable]:
        """All that a resumed run needs: the step count, a numeric learning rate, the slots, and
        then the rest.
        """
        return self._variable_list()

    def get_weights(self) -> list[Any]:
        """Returns the state as arrays, in the order of `variables`, and the same for any number of
        replicas.
        """
        return weight_lists.get_weights(self._opt_state)

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Replaces the optimizer's state.

        Args:
            weights: The list from `get_weights`, which is matched to the variables in any order.
                Any other list of arrays is taken by position, and needs a built optimizer.
        """
        without_scale, _ = wrappers.split_list(self.variables, weights)
        weight_lists.set_weights(self._opt_state, without_scale)

    def save_own_variables(self, store: Any) -> None:
        """Writes the state. Keras calls this when it saves a model.

        Args:
            store: A dict, or Keras's stand-in for one, that receives arrays by name.
        """
        saver.save(self._opt_state).write(store)

    def load_own_variables(self, store: Any) -> None:
        """Reads the state, before or after `build`. Keras calls this when it loads a model.

        Args:
            store: The arrays that `save_own_variables` wrote, by name.
        """
        keys = list(store.keys())
        vars(self).pop(wrappers.INNER, None)
        undo = self._opt_state.undo_wrapper_load
        self._opt_state.undo_wrapper_load = None
        if MANIFEST in keys:
            try:
                loader.restore(self._opt_state, SavedState.read(store))
            except ValueError:
                if undo:
                    undo()
                raise
        elif wrappers.read_scale(store):
            # Keras goes on to this object's attributes, and gives each the part of the file that
            # has its name.
            vars(self)[wrappers.INNER] = wrappers.StandIn(self)
        elif keys:
            warn_of_other_state(f"one with {len(keys)} variables", type(self).__name__)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.load_own_variables(state)

    def _lookup_dependency(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Returns the object that restores a checkpoint's child.

        TensorFlow asks for each by name.
        """
        if "_opt_state" not in self.__dict__:  # Keras's constructor is tracking its own attributes
            return super()._lookup_dependency(name, *args, **kwargs)  # type: ignore[misc]
        return self._checkpoint_child(name, lambda scale: None)

    def _checkpoint_child(self, name: str, assign_scale: Callable[[wrappers.Scale], None]) -> Any:
        """Returns the object that restores the child `name` of an optimizer with any wrapper, or
        with none.
        """
        if name == "state":
            self._checkpoint_state.placeholders = packing.placeholders
            self._checkpoint_state.was_found = True
            return self._checkpoint_state
        child: Any = wrappers.scale_in_checkpoint(name, assign_scale)
        if name == wrappers.INNER:
            child = wrappers.StandIn(self)
        elif name == "_iterations":
            # All of Keras's optimizers have this, and so does its wrapper. Values come after all
            # names.
            self._checkpoint_state.was_found = False
            child = wrappers.checkpoint_scalar(
                name, lambda: tf.zeros([], tf.int64), self._warn_unless_found
            )
        if child is not None:
            self._opt_state.checkpoint_children.append(child)
        return child

    def _warn_unless_found(self, _: Any) -> None:
        if not self._checkpoint_state.was_found:
            self._checkpoint_state.was_found = True  # once is enough
            warn_of_other_state("one of Keras's", type(self).__name__)

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        """Returns what TensorFlow saves: the matched state for a checkpoint, live variables for a
        SavedModel.
        """
        if save_type == "checkpoint":
            self._checkpoint_state.placeholders = None  # every save comes through here first
            return {"state": self._checkpoint_state}

        # A SavedModel must track every variable that a traced step has captured.
        state = self._opt_state
        parameters = state.parameters.values()
        slots = {id(slot): slot for parameter in parameters for slot in parameter.state.storage}
        live = [
            *state.scalars.variables.values(),
            *slots.values(),
            *(parameter.variable for parameter in parameters),
            *state.tables.values(),
            *(added.variable for added in (*state.added.live, *state.window.live)),
        ]
        if state.table_numbers:
            live.append(state.table_with_bad_rows())
        return {f"variable_{i}": variable for i, variable in enumerate(live)}
