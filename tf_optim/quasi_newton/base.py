"""The base class of `LBFGS` and `BFGS`: the surface that Keras and users see."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_optim._keras_versions import has_keras_2
from tf_optim._state.variables import common_name
from tf_optim._structure.variables import is_layer, is_variable, key, trainable_weights_of
from tf_optim._utils.scopes import detached
from tf_optim.arguments import COMMON, COUNT, FLAG, NON_NEGATIVE, Number
from tf_optim.arguments.messages import for_keras_3, unknown
from tf_optim.quasi_newton import minimizing, saving
from tf_optim.quasi_newton.batches import Batches
from tf_optim.quasi_newton.curvature import Curvature
from tf_optim.quasi_newton.result import Result
from tf_optim.quasi_newton.solver import Solver, Tolerances
from tf_optim.quasi_newton.vector import Vector
from tf_optim.saving.checkpoint import CheckpointState

_NO_RATE = "its line search chooses the length of each step"
_NO_LIMIT = "pass `epochs` to `fit`, or `max_evaluations` to `minimize`"
_REASONS = {
    "learning_rate": _NO_RATE,
    "lr": _NO_RATE,
    "max_iter": _NO_LIMIT,
    "max_eval": _NO_LIMIT,
    "maxiter": _NO_LIMIT,
    "weight_decay": "it minimizes one loss. Add a penalty to that, as with `kernel_regularizer`",
    "groups": "it treats all weights as one vector. Freeze those that are not to change",
}
_EXACT = "its line search needs the exact loss and gradient, and it keeps the best weights itself"
# Keras's class reads these, and would ignore a change.
_FIXED = ("gradient_tolerance", "loss_tolerance", "history_size", "self_scaled", "max_memory")


class QuasiNewton(keras.optimizers.Optimizer):
    """The base class of `LBFGS` and `BFGS`.

    Give one to `compile`, or call its `minimize`. In `fit`, an epoch is one evaluation of the whole
    loss, the model always holds the best weights so far, and training stops when it has converged.

    Args:
        *args: None is taken, since there is no learning rate.
        gradient_tolerance: Float >= 0. It has converged when no element of the gradient is larger.
            If the first gradient is below 1, the tolerance is relative to that.
        loss_tolerance: Float >= 0. It has converged when a step lowers the loss by no more than
            this share of it.
        gradient_accumulation_steps: Integer >= 1 or `None`. In `fit`, so many batches are one
            evaluation, instead of an epoch. They must hold the same examples each time.
        name: String or `None`. The optimizer's name.
        **kwargs: The arguments of other optimizers, such as `use_ema`, raise an error.
    """

    def __init__(
        self,
        *args: Any,
        gradient_tolerance: float = 1e-7,
        loss_tolerance: float = 1e-10,
        gradient_accumulation_steps: int | None = None,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        for argument in ["learning_rate"] if args else kwargs:
            raise ValueError(self._refusal(argument))
        if gradient_accumulation_steps is not None:
            COUNT.check("gradient_accumulation_steps", gradient_accumulation_steps)
        with common_name():
            super().__init__(learning_rate=1.0, name=name)

        # `__setattr__` refuses these, and Keras and TensorFlow must not track the last.
        self.__dict__.update(
            gradient_tolerance=NON_NEGATIVE.check("gradient_tolerance", gradient_tolerance),
            loss_tolerance=NON_NEGATIVE.check("loss_tolerance", loss_tolerance),
            gradient_accumulation_steps=gradient_accumulation_steps,
            _solver=None,
            _batches=None,
            _loaded={},  # state that waits for its variables
            _checkpoint_state=CheckpointState(self._to_tensors, self._from_tensors),
        )

    def _refusal(self, argument: str) -> str:
        name = type(self).__name__
        if argument in _REASONS or argument in COMMON:
            return f"{name} takes no `{argument}`: {_REASONS.get(argument, _EXACT)}."
        return unknown(f"argument of {name}:", argument, [*_FIXED, "gradient_accumulation_steps"])

    def __setattr__(self, name: str, value: Any) -> None:
        if "_solver" in vars(self) and name in (*_FIXED, "gradient_accumulation_steps"):
            raise ValueError(f"`{name}` cannot change. Pass it to a new {type(self).__name__}.")
        if "_solver" in vars(self) and (name in _REASONS or name in COMMON):
            raise ValueError(self._refusal(name))
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        if name == "_weights" and has_keras_2():  # only Keras 2's `compile` asks for these
            raise TypeError(for_keras_3(type(self).__name__))
        return object.__getattribute__(self, name)

    def _curvature(self) -> Curvature:
        raise NotImplementedError("Use `tf_optim.LBFGS` or `tf_optim.BFGS`.")

    def _check_size(self, weights: int) -> None:
        """Raises if the state for so many weights would be too large."""

    # Training

    def build(self, variables: Iterable[Any]) -> None:
        """Creates the state. For other variables than before, it starts afresh.

        Args:
            variables: The variables to train.
        """
        variables = list(variables)
        if not variables or (
            self._solver and self._solver.vector.keys == list(map(key, variables))
        ):
            return
        vector = detached(Vector, variables)
        self._check_size(vector.size)
        tolerances = Tolerances(self.gradient_tolerance, self.loss_tolerance)
        solver = Solver(self.name, vector, self._curvature(), tolerances)
        batches = Batches(solver, self.gradient_accumulation_steps)

        loaded = self._loaded
        self.__dict__.update(_solver=solver, _batches=batches, _loaded={})
        self.built = True
        self._assign(loaded)

    def minimize(
        self,
        loss_fn: Callable[[], Any],
        variables: Any,
        max_evaluations: int = 10_000,
        *,
        callback: Callable[[Result], Any] | None = None,
        verbose: bool = True,
        jit_compile: bool = False,
    ) -> Result:
        """Minimizes a function of some variables, and leaves the best point in them.

        A second call goes on with the curvature that the first has found, also if the function has
        changed a little, as it does when points are resampled.

        Args:
            loss_fn: A function that takes no argument and returns a scalar. It runs eagerly if it
                cannot be traced.
            variables: A list of variables, one variable, or a model for its trainable ones.
            max_evaluations: Integer >= 2. The most evaluations of the loss and its gradient in this
                call. The first is at the starting point.
            callback: A function that is given a `Result` after each iteration, while the variables
                hold the best point. If it returns a true value, the call ends.
            verbose: Whether to show a progress bar.
            jit_compile: Whether XLA compiles the loss and its gradient, and with few weights the
                whole loop.

        Returns:
            A `Result`, with the loss, the counts, and why it has stopped.

        Example:
            ```python
            point = tf.Variable([-1.2, 1.0], dtype="float64")


            def rosenbrock():
                return 100 * (point[1] - point[0] ** 2) ** 2 + (1 - point[0]) ** 2


            result = tf_optim.BFGS().minimize(rosenbrock, [point])
            assert result.converged
            ```
        """
        if not callable(loss_fn):
            raise TypeError(f"`loss_fn` must be a function that returns the loss; got {loss_fn!r}.")
        if callback is not None and not callable(callback):
            raise TypeError(f"`callback` must be a function or None; got {callback!r}.")
        if not tf.executing_eagerly():
            raise RuntimeError("Call `minimize` outside `tf.function`. It traces its own loop.")
        max_evaluations = Number(2, integer=True).check("max_evaluations", max_evaluations)
        FLAG.check("jit_compile", jit_compile)
        if is_layer(variables):
            variables = trainable_weights_of(variables)
        variables = [variables] if is_variable(variables) else list(variables)
        if not variables:
            raise ValueError("There is no variable to train. Is the model built, and not frozen?")
        self.build(variables)
        return minimizing.minimize(
            self._solver, loss_fn, max_evaluations, callback, bool(verbose), jit_compile
        )

    def restart(self) -> None:
        """Tells the optimizer that the loss has changed, as when you have resampled its points.

        It evaluates the best weights again, and goes on with the curvature that it has. Call this
        from a callback. New data for `fit`, and a new call of `minimize`, are noticed without it.
        """
        if self._solver:
            detached(self._solver.restart)
            detached(self._batches.clear)

    def reset_state(self) -> None:
        """Forgets all evaluations and the curvature."""
        self.__dict__["_loaded"] = {}
        for variable in self.variables:
            detached(variable.assign, tf.zeros(variable.shape, variable.dtype))

    @property
    def result(self) -> Result | None:
        """Where all calls of `fit` and `minimize` together have led, or `None` before the first."""
        if not self._solver or not self._solver.progress().evaluations:
            return None
        return minimizing.result_of(self._solver.progress())

    @property
    def iterations(self) -> tf.Tensor:
        """The steps that the line search has accepted."""
        count = self._solver.progress().iterations if self._solver else 0
        return tf.cast(count, tf.int64)

    @tf.autograph.experimental.do_not_convert
    def apply(self, grads: Sequence[Any], trainable_variables: Sequence[Any] | None = None) -> None:
        """Takes a batch's gradients in a model's `train_step`. Outside `fit`, use `minimize`.

        Args:
            grads: The gradients from a `tf.GradientTape`, unchanged.
            trainable_variables: Their variables.
        """
        self._take_gradients(list(grads), trainable_variables)

    def apply_gradients(self, grads_and_vars: Iterable[tuple[Any, Any]]) -> None:
        """Does what `apply` does.

        Args:
            grads_and_vars: Pairs of a gradient and its variable.
        """
        pairs = list(grads_and_vars)
        self.apply([gradient for gradient, _ in pairs], [variable for _, variable in pairs])

    def _take_gradients(self, grads: list[Any], variables: Any) -> None:
        """`fit` replaces this method while it runs a step, since only it knows the loss."""
        raise RuntimeError(
            f"{type(self).__name__} needs the loss as well as its gradient, several times for each "
            "step. Use `optimizer.minimize(loss_fn, variables)`, or `compile` and `fit`."
        )

    # Saving

    @property
    def variables(self) -> list[keras.Variable]:
        """All that a resumed run needs, once the optimizer is built."""
        return list(self._solver.variables.values()) if self._solver else []

    def _slot_names(self) -> list[str]:
        return saving.slot_names(self._curvature().slots(1, tf.float32))

    def _arrays(self) -> saving.Arrays:
        if not self._solver:
            return dict(self._loaded)
        return {name: variable.numpy() for name, variable in self._solver.slots.items()}

    def _assign(self, arrays: saving.Arrays) -> None:
        slots = self._solver.slots
        misfits = [name for name, value in arrays.items() if value.shape != slots[name].shape]
        if misfits:
            warnings.warn(
                f"{type(self).__name__} starts afresh, because its saved state is for other "
                f"variables or settings: {misfits[0]!r} has shape {arrays[misfits[0]].shape}, not "
                f"{slots[misfits[0]].shape}.",
                stacklevel=3,
            )
            return
        for name, value in arrays.items():
            detached(slots[name].assign, value.astype(slots[name].dtype.name))

    def get_weights(self) -> list[Any]:
        """Returns the state as arrays, in the order of `variables`."""
        arrays = self._arrays()
        return [arrays[name] for name in self._slot_names() if name in arrays]

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Replaces the state.

        Args:
            weights: The list from `get_weights`.
        """
        names = self._slot_names() if len(weights) else []
        if len(weights) != len(names):
            raise ValueError(f"`set_weights` needs {len(names)} arrays; got {len(weights)}.")
        self.load_own_variables(dict(zip(names, weights, strict=True)))

    def save_own_variables(self, store: Any) -> None:
        """Writes the state. Keras calls this when it saves a model.

        Args:
            store: A dict, or Keras's stand-in for one, that receives arrays by name.
        """
        saving.write(store, self._arrays())

    def load_own_variables(self, store: Any) -> None:
        """Reads the state, before or after `build`. Keras calls this when it loads a model.

        Args:
            store: The arrays that `save_own_variables` wrote, by name.
        """
        arrays = saving.read(store, self._slot_names())
        if arrays is None:
            warnings.warn(
                f"The file holds the state of another optimizer, so {type(self).__name__} starts "
                "from its weights alone.",
                stacklevel=2,
            )
        self.reset_state()
        if self._solver:
            self._assign(arrays or {})
        else:
            self.__dict__["_loaded"] = arrays or {}

    def _to_tensors(self) -> dict[str, tf.Tensor]:
        return saving.to_tensors(self._arrays(), self._slot_names())

    def _placeholders(self) -> dict[str, tf.Tensor]:
        return saving.to_tensors({}, self._slot_names())

    def _from_tensors(self, tensors: Mapping[str, tf.Tensor]) -> None:
        self.load_own_variables(saving.from_tensors(tensors))

    def _lookup_dependency(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Returns the object that restores a checkpoint's child. Another class's has none."""
        if "_solver" not in vars(self):  # Keras's constructor is tracking its own attributes
            return super()._lookup_dependency(name, *args, **kwargs)
        if name not in self._trackable_children():
            return None
        self._checkpoint_state.placeholders = self._placeholders
        return self._checkpoint_state

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        if save_type != "checkpoint":
            return {}
        self._checkpoint_state.placeholders = None  # every save comes through here first
        return {self._slot_names()[-1]: self._checkpoint_state}

    def get_config(self) -> dict[str, Any]:
        """Returns the settings as plain data."""
        names = [*_FIXED, "gradient_accumulation_steps", "name"]
        return {name: vars(self)[name] for name in names if name in vars(self)}

    def __reduce__(self) -> tuple[Any, ...]:
        state: dict[str, Any] = {}
        self.save_own_variables(state)
        return type(self).from_config, (self.get_config(),), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.load_own_variables(state)
