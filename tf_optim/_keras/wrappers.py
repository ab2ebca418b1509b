"""Saves and loads Keras's `LossScaleOptimizer` and `MultiOptimizer` when they hold our optimizers.

They would save the variables of the optimizers inside them a second time, and load nothing unless
the number of those is the file's. Ours save their own state, and that number varies.
"""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from tf_optim._keras.optimizers import ours_in
from tf_optim._keras.patching import Method
from tf_optim.optimizer import Optimizer
from tf_optim.saving import wrappers

# The attribute that holds a loaded scale until `build` has made its variables.
_WAITING = "_tf_optim_scale"


def _own_variables(wrapper: Any) -> list[keras.Variable]:
    """Returns the wrapper's variables without those of the optimizers inside it."""
    return list(keras.optimizers.Optimizer.variables.fget(wrapper))


def _scale(wrapper: Any) -> wrappers.Scale:
    if wrapper.built:
        return {name: getattr(wrapper, name).numpy().item() for name in wrappers.SCALE}
    return {
        "step_counter": 0,
        "dynamic_scale": wrapper.initial_scale,
        **vars(wrapper).get(_WAITING, {}),
    }


def _assign_scale(wrapper: Any, scale: wrappers.Scale) -> None:
    if not wrapper.built:
        vars(wrapper)[_WAITING] = {**_scale(wrapper), **scale}
        return
    with tf.init_scope():
        for name, value in scale.items():
            getattr(wrapper, name).assign(value)


def build(method: Method, wrapper: Any, *args: Any, **kwargs: Any) -> None:
    method(wrapper, *args, **kwargs)
    if _WAITING in vars(wrapper):
        _assign_scale(wrapper, vars(wrapper).pop(_WAITING))


def scale_loss(method: Method, wrapper: Any, loss: Any) -> Any:
    """Scales by a loaded scale before the wrapper is built.

    Keras's first step would scale by `initial_scale`, and unscale by the variable.
    """
    if _WAITING not in vars(wrapper):
        return method(wrapper, loss)
    return keras.ops.multiply(loss, vars(wrapper)[_WAITING]["dynamic_scale"])


def save_own_variables(method: Method, wrapper: Any, store: Any) -> None:
    if not ours_in([wrapper]):
        method(wrapper, store)
    elif isinstance(getattr(wrapper, wrappers.INNER, None), Optimizer):
        scale = _scale(wrapper)
        # A run that has diverged halves Keras's scale to 0, and its file must still open.
        wrappers.write_scale(
            store, {**scale, "dynamic_scale": scale["dynamic_scale"] or wrapper.initial_scale}
        )
    else:
        for place, variable in enumerate(_own_variables(wrapper)):
            store[str(place)] = variable.numpy()


def load_own_variables(method: Method, wrapper: Any, store: Any) -> None:
    inner = getattr(wrapper, wrappers.INNER, None)
    if not ours_in([wrapper]):
        method(wrapper, store)
    elif isinstance(inner, Optimizer):
        wrappers.load(inner, store, _scale(wrapper), lambda scale: _assign_scale(wrapper, scale))
    elif inner is not None:
        _assign_scale(wrapper, wrappers.read_scale(store))
    else:
        for place, variable in enumerate(_own_variables(wrapper)):
            if str(place) in store.keys():  # noqa: SIM118  (not every store is a mapping)
                variable.assign(store[str(place)])


def set_weights(method: Method, wrapper: Any, weights: Any) -> None:
    inner = wrapper.inner_optimizer
    if not isinstance(inner, Optimizer):
        method(wrapper, weights)
        return
    inner_weights, scale = wrappers.split_list(inner.variables, weights)
    inner.set_weights(inner_weights)
    _assign_scale(wrapper, scale)


def lookup_dependency(method: Method, wrapper: Any, name: str, children: Any = None) -> Any:
    """Returns the object that restores a checkpoint's child, also one that the wrapper lacks until
    it is built.
    """
    child = method(wrapper, name, children)
    inner = vars(wrapper).get(wrappers.INNER)
    is_restoring = children is not None  # setting an attribute asks too, without them
    if (
        child is None
        and is_restoring
        and isinstance(inner, Optimizer)
        and name.endswith(("state", *wrappers.SCALE))
    ):
        return inner._checkpoint_child(name, lambda scale: _assign_scale(wrapper, scale))
    return child
