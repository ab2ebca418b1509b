"""Lets state move between an optimizer alone, in our loss scale wrapper, and in Keras's.

Each has its own layout in a container:

| | Keras's files | `tf.train.Checkpoint` |
|---|---|---|
| Alone | the state | the child `state` |
| Our wrapper | `SCALE`, then `inner_optimizer` | `loss_scale_*` and `inner_optimizer` |
| Keras's | numbered arrays, then `inner_optimizer` | `SCALE` and `inner_optimizer` |

Without a saved scale, a wrapper keeps its own. Without a wrapper, a saved scale is not needed.
"""

from __future__ import annotations

import copy
import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from tf_optim._utils.schema import LARGEST_COUNT
from tf_optim._utils.versions import FORMAT_VERSION, check_version
from tf_optim.arguments import POSITIVE, Number
from tf_optim.saving.checkpoint import CheckpointState
from tf_optim.saving.weights import Weights

SCALE = ("step_counter", "dynamic_scale")
INNER = "inner_optimizer"
_RANGES = {"step_counter": Number(0, LARGEST_COUNT, integer=True), "dynamic_scale": POSITIVE}
# The variables of Keras's wrapper, which come before the inner optimizer's.
_KERAS_S_VARIABLES = (
    "iteration",
    "learning_rate",
    *SCALE,
)
_CHECKPOINT_TYPES = {
    "loss_scale_step_counter": tf.int64,
    "loss_scale_dynamic_scale": tf.float64,
    "step_counter": tf.int64,
    "dynamic_scale": tf.float32,
}

Scale: TypeAlias = dict[str, Any]  # values for some of `SCALE`


def checked_scale(values: Mapping[str, Any]) -> Scale:
    try:
        return {
            name: _RANGES[name].check(name, np.asarray(value)) for name, value in values.items()
        }
    except (TypeError, ValueError) as error:
        raise ValueError(f"The saved loss scale is damaged: {error}") from None


def _are_counters_and_floats(values: Sequence[Any]) -> bool:
    """Returns whether scalars alternate between integer and float, as a wrapper's own
    variables do.
    """
    kinds = [np.asarray(value).dtype.kind if np.ndim(value) == 0 else "?" for value in values]
    return kinds in (["i", "f"], ["i", "f", "i", "f"])


# Keras's files


def write_scale(store: Any, scale: Scale) -> None:
    store["format_version"] = np.array(FORMAT_VERSION)
    for name, value in scale.items():
        store[name] = np.array(value)


def read_scale(store: Any) -> Scale:
    """Returns what either wrapper has saved, or nothing if the store is no wrapper's."""
    keys = set(store.keys())
    if keys >= {"format_version", *SCALE}:
        check_version(np.asarray(store["format_version"]).tolist(), "state")
        return checked_scale({name: store[name] for name in SCALE})
    places = {name: str(place) for place, name in enumerate(_KERAS_S_VARIABLES)}
    if keys >= set(places.values()) and _are_counters_and_floats(
        [store[place] for place in places.values()]
    ):
        return _from_keras({name: store[places[name]] for name in SCALE})
    return {}


def _from_keras(values: Mapping[str, Any]) -> Scale:
    """Checks a scale from Keras's wrapper.

    It drops one that a diverged run has halved to 0, which is no damage.
    """
    return checked_scale(
        {name: value for name, value in values.items() if name != "dynamic_scale" or value != 0}
    )


def load(inner: Any, store: Any, present: Scale, assign: Callable[[Scale], None]) -> None:
    """Loads a wrapper's part of a file.

    Keras then offers `inner` the part under `inner_optimizer`, if there is one.
    """
    if scale := read_scale(store):
        assign(scale)
        inner._opt_state.undo_wrapper_load = functools.partial(assign, present)
    else:
        inner.load_own_variables(store)


class StandIn(keras.Layer):
    """The `inner_optimizer` of an optimizer without a wrapper, while that loads a wrapper's file or
    checkpoint.
    """

    def __init__(self, optimizer: Any) -> None:
        super().__init__(name=INNER)
        self._optimizer = weakref.ref(optimizer)  # Keras would walk into a plain attribute

    def load_own_variables(self, store: Any) -> None:
        if optimizer := self._optimizer():
            optimizer.load_own_variables(store)

    def _lookup_dependency(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if "_optimizer" in vars(self) and (optimizer := self._optimizer()):
            return optimizer._lookup_dependency(name)
        return super()._lookup_dependency(name, *args, **kwargs)


# Checkpoints


def checkpoint_scalar(
    name: str, read: Callable[[], tf.Tensor], assign: Callable[[Scale], None]
) -> CheckpointState:
    """Returns an object that a checkpoint takes for a variable of the type that `read` gives."""
    return CheckpointState(
        lambda: {"VARIABLE_VALUE": read()},
        lambda restored: assign({name: restored["VARIABLE_VALUE"]}),
    )


def scale_in_checkpoint(child: str, assign: Callable[[Scale], None]) -> CheckpointState | None:
    """Returns the object that restores a part of the scale, if `child` is either wrapper's name for
    one.
    """
    if child not in _CHECKPOINT_TYPES:
        return None
    check = _from_keras if child in SCALE else checked_scale
    return checkpoint_scalar(
        child.removeprefix("loss_scale_"),
        lambda: tf.zeros([], _CHECKPOINT_TYPES[child]),
        lambda scale: assign(check(scale)),
    )


# Lists


def _leading_scalars(shapes: Iterable[Sequence[int]]) -> int:
    return len(list(itertools.takewhile(lambda shape: len(shape) == 0, shapes)))


def split_list(variables: Sequence[Any], weights: Sequence[Any]) -> tuple[Sequence[Any], Scale]:
    """Returns the inner optimizer's arrays and the scale, if any.

    `variables` are the inner optimizer's.
    """
    # A copy keeps the manifest.
    inner = copy.copy(weights) if isinstance(weights, list) else list(weights)
    count = len(SCALE)
    if len(inner) > count and _are_counters_and_floats(inner[-count:]):
        # The list is from our wrapper's `get_weights`.
        scale = checked_scale(dict(zip(SCALE, inner[-count:], strict=True)))
        del inner[-count:]
        return inner, scale
    if isinstance(inner, Weights):
        return inner, {}
    # In `variables`, a wrapper's scalars come first. The last entry may or may not be a scalar.
    given_scalars = _leading_scalars(np.shape(value) for value in inner[:-1])
    surplus = given_scalars - _leading_scalars(variable.shape for variable in variables[:-1])
    for names in (SCALE, _KERAS_S_VARIABLES):
        if surplus == len(names) and _are_counters_and_floats(inner[:surplus]):
            return inner[surplus:], checked_scale(
                dict(zip(SCALE, inner[surplus - count :], strict=False))
            )
    return inner, {}
