"""The methods through which Keras, pickle and TensorFlow save and restore an optimizer's state."""

from __future__ import annotations

import inspect
import itertools
import traceback
import types
from collections.abc import Sequence
from typing import Any

import keras

from ..state.optimizer_state import OptimizerState
from . import loader, packing, saver
from . import weights as weight_lists
from .checkpoint import CheckpointState
from .loader import warn_of_other_state
from .snapshot import MANIFEST, SavedState
from .variables import VariableList


def _wrapper_s_frame() -> types.FrameType | None:
    """That of one of Keras's wrappers, if it is asking for our `variables` in order to save or load its own.

    Keras's LossScaleOptimizer saves them beside its scale, and loads nothing unless their number is the file's. It
    must therefore see the first release's list, and only the call stack tells this use from a state tree's.
    """
    callers = [frame for frame, _ in itertools.islice(traceback.walk_stack(inspect.currentframe()), 2, 4)]
    names = [frame.f_code.co_name for frame in callers]
    return callers[1] if names in (["variables", f"{x}_own_variables"] for x in ("save", "load")) else None


def _placeholders(loading: types.FrameType, count: int) -> list[Any]:
    """As many as the wrapper's file has of our variables. Our own part of the file has them too.

    A MultiOptimizer's file does not tell how many are each member's, so it gets the `count` that we have now.
    """
    wrapper = loading.f_locals["self"]
    if isinstance(wrapper, keras.optimizers.LossScaleOptimizer):
        count = len(loading.f_locals["store"].keys()) - len(keras.optimizers.Optimizer.variables.fget(wrapper))
    return [types.SimpleNamespace(assign=lambda value: None)] * count


class SavesState:
    """Comes before Keras's optimizer among the bases of `Optimizer`."""

    _opt_state: OptimizerState
    _checkpoint_state: CheckpointState
    _variable_list: VariableList

    def _adopt_state(self, state: OptimizerState) -> None:
        """Past `__setattr__`, through which Keras and TensorFlow would track these."""
        checkpoint = CheckpointState(
            lambda: packing.to_tensors(saver.save(state)), lambda x: loader.restore(state, packing.from_tensors(x))
        )
        vars(self).update(_opt_state=state, _checkpoint_state=checkpoint, _variable_list=VariableList(state))

    @property
    def variables(self) -> list[keras.Variable]:
        """All that a resumed run needs: the step count, a numeric learning rate, the slots, and then the rest."""
        if (frame := _wrapper_s_frame()) is None:
            return self._variable_list()
        # The saved slots may have other shapes, and another number: other shards, frozen layers, another matrix view.
        loading = frame.f_code.co_name == "load_own_variables"
        released = self._variable_list.released()
        return _placeholders(frame, len(released)) if loading and self._opt_state.parameters else released

    def get_weights(self) -> list[Any]:
        """Returns the state as arrays, in the order of `variables`, and the same for any number of replicas."""
        return weight_lists.get_weights(self._opt_state)

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Replaces the optimizer's state.

        Args:
            weights: The list from `get_weights`, which is matched to the variables in any order. Any other list of
                arrays is taken by position, and needs a built optimizer.
        """
        weight_lists.set_weights(self._opt_state, weights)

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
        undo, self._opt_state.undo_wrapper_load = self._opt_state.undo_wrapper_load, None
        if MANIFEST in keys:
            try:
                loader.restore(self._opt_state, SavedState.read(store))
            except ValueError:
                if undo:
                    undo()
                raise
        elif keys:
            warn_of_other_state(f"one with {len(keys)} variables", type(self).__name__)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.load_own_variables(state)

    def _lookup_dependency(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """A restore asks for each object in a checkpoint by name, and would pass over Keras's in silence."""
        if "_opt_state" not in self.__dict__:  # Keras's constructor is tracking its own attributes
            return super()._lookup_dependency(name, *args, **kwargs)  # type: ignore[misc]
        if other := {"_iterations": "one of Keras's", "loss_scale_dynamic_scale": "a LossScaleOptimizer"}.get(name):
            warn_of_other_state(other, type(self).__name__)
        if name != "state":
            return None
        self._checkpoint_state.placeholders = packing.placeholders
        return self._checkpoint_state

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        """What TensorFlow saves: the matched state for a checkpoint, live variables for a SavedModel."""
        if save_type == "checkpoint":
            self._checkpoint_state.placeholders = None  # every save comes through here first
            return {"state": self._checkpoint_state}
        state = self._opt_state
        slots = [
            v for each in state.parameters.values() for v in (*each.state.variables, *each.state.unsaved_variables)
        ]
        trained = [parameter.variable for parameter in state.parameters.values()]
        added = [each.variable for each in state.added.live]
        live = [*state.scalars.variables.values(), *slots, *trained, *state.tables.values(), *added]
        live += [state.table_with_bad_rows()] if state.table_numbers else []
        return {f"variable_{i}": variable for i, variable in enumerate(live)}
