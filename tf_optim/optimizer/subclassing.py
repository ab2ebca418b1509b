"""Keras's contract with a subclass: it may override `build`, and add variables, which are then
saved.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_optim._state.added import AddedVariable
from tf_optim._state.optimizer_state import OptimizerState
from tf_optim._structure.variables import key, path_of, shape_of, storage
from tf_optim._utils.scopes import current_strategy, detached, scope, strategy_of
from tf_optim.saving.manifest import ARRAY_TYPES


def atomic_build(build: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a subclass's `build` so that it runs outside any trace.

    If it fails or is interrupted, `built` is put back as it was.
    """

    @functools.wraps(build)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        added = self._opt_state.added
        if added.reusable is not None:  # a subclass calls its parent's
            return build(self, *args, **kwargs)
        was_built = self.built
        try:
            result = _build_with_reuse(self, build, args, kwargs)
            added.reusable = None
        except BaseException:
            added.reusable = None
            self.built = was_built
            raise
        return result

    unconverted: Callable[..., Any] = tf.autograph.experimental.do_not_convert(wrapper)
    return unconverted


def _build_with_reuse(
    optimizer: Any, build: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Calls `build`, and hands it back the variables that an earlier call has added.

    It always gets those that were added from a reference. It gets the others too, unless it is for
    other variables than before, to which they may belong.
    """
    added = optimizer._opt_state.added
    was_built = optimizer.built
    variables = next(iter([*args, *kwargs.values()]), None)
    keys = set(map(key, variables)) if isinstance(variables, Sequence) else set()
    if keys >= added.built_for:
        added.reusable = list(added.live)
    else:
        added.reusable = [variable for variable in added.live if variable.reference is not None]

    offered = _count_unreferenced(added.reusable)
    earlier = len(added.live)
    with tf.init_scope():
        result = build(optimizer, *args, **kwargs)

    has_reused = _count_unreferenced(added.reusable) < offered
    if was_built and has_reused and _count_unreferenced(added.live[earlier:]):
        del added.live[earlier:]
        raise ValueError(
            f"{type(optimizer).__name__}.build adds more variables than it did before, and nothing "
            "tells which were the earlier ones. Create those that belong to a variable with "
            "`add_variable_from_reference`."
        )
    added.built_for = keys
    added.claim_deferred()
    added.warn_if_unclaimed()
    return result


def _count_unreferenced(variables: Sequence[AddedVariable]) -> int:
    return sum(variable.reference is None for variable in variables)


class AddsVariables:
    """The methods of `Optimizer` that create a subclass's own variables."""

    _opt_state: OptimizerState

    def add_variable(
        self,
        shape: Sequence[int],
        initializer: Any = "zeros",
        dtype: Any = None,
        aggregation: str | None = "none",
        layout: Any = None,
        name: str | None = None,
    ) -> keras.Variable:
        """Creates a variable for a subclass's own use.

        It is saved and restored with the optimizer's state.

        Args:
            shape: Its shape.
            initializer: A Keras initializer, or the name of one.
            dtype: Its type. `None` is Keras's default float type.
            aggregation: How updates from several replicas are combined, as for `keras.Variable`.
            layout: Ignored, because the TensorFlow backend has no layouts.
            name: Its name.
        """
        return _add(
            self._opt_state, name or "", None, initializer, tuple(shape), dtype, aggregation
        )

    def add_variable_from_reference(
        self, reference_variable: Any, name: str | None = None, initializer: Any = "zeros"
    ) -> keras.Variable:
        """Creates a variable like one of the model's.

        When state is loaded, it is matched by that one, as a slot is.

        Args:
            reference_variable: The variable whose shape, type and device it gets.
            name: The end of its name.
            initializer: A Keras initializer, or the name of one.
        """
        value = storage(reference_variable)
        return _add(
            self._opt_state,
            name or "var",
            reference_variable,
            initializer,
            shape_of(value),
            value.dtype,
        )


def _add(
    state: OptimizerState,
    name: str,
    reference: Any,
    initializer: Any,
    shape: tuple[int, ...],
    dtype: Any,
    aggregation: str | None = "none",
) -> keras.Variable:
    """Returns a variable for a subclass: one that its `build` has added before, or else a
    new one.
    """
    added = state.added
    initializer = keras.initializers.get(initializer)
    dtype = keras.backend.standardize_dtype(dtype)
    if dtype not in ARRAY_TYPES:
        raise TypeError(
            f"An optimizer's variable must hold floats, integers or booleans; got {dtype}."
        )
    signature = name, None if reference is None else key(reference), shape, dtype
    reusable = added.reusable or []
    for index, earlier in enumerate(reusable):
        if earlier.signature == signature:
            return reusable.pop(index).variable
    if reference is None:
        unnamed = sum(not earlier.name for earlier in added.live)  # Keras's own count is per thread
        own_name = name or (f"variable_{unnamed}" if unnamed else "variable")
        strategy = current_strategy() or state.strategy
        device = state.scalars.device
    else:
        own_name = f"{path_of(reference).replace('/', '_')}_{name}"
        strategy = strategy_of(storage(reference))
        device = storage(reference).device

    def create() -> keras.Variable:
        with keras.name_scope(state.name), scope(strategy, device):
            return keras.Variable(
                initializer, shape, dtype, trainable=False, aggregation=aggregation, name=own_name
            )

    variable = detached(create)
    added.live.append(AddedVariable(variable, name, initializer, reference))
    if added.reusable is None:
        added.claim_deferred()
    return variable
