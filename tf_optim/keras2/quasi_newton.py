"""Keras 2's interface around `LBFGS` and `BFGS`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import tensorflow as tf
import tf_keras

from tf_optim import quasi_newton
from tf_optim._keras.optimizers import Adapter
from tf_optim.keras2 import saved_model


class _QuasiNewton(Adapter, tf_keras.optimizers.Optimizer):
    """Forwards to its engine. Keras 2's constructor is not called, as in `keras2.Optimizer`."""

    engine_class: ClassVar[type[quasi_newton.QuasiNewton]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._adopt(self.engine_class(*args, **kwargs))

    def _adopt(self, engine: quasi_newton.QuasiNewton) -> None:
        reader = saved_model.StateReader(engine._placeholders, engine._from_tensors)
        self.__dict__.update(_engine=engine, _reader=reader)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_"):
            return getattr(self._engine, name)
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            object.__setattr__(self, name, value)
        else:
            setattr(self._engine, name, value)

    @property
    def iterations(self) -> tf.Variable:
        """A copy of the count of accepted steps. Keras 2's TensorBoard needs a variable."""
        with tf.init_scope():
            return tf.Variable(self._engine.iterations, trainable=False)

    @property
    def learning_rate(self) -> Any:
        """Refuses the callbacks that would change it."""
        raise ValueError(self._engine._refusal("learning_rate"))

    lr = learning_rate

    @property
    def variables(self) -> list[Any]:
        return list(self._engine.variables)

    def minimize(
        self, loss: Any, var_list: Any, *args: Any, tape: Any = None, **kwargs: Any
    ) -> Any:
        """Is the engine's method, except that Keras 2's `train_step` calls it with a tape."""
        if tape is None:
            return self._engine.minimize(loss, var_list, *args, **kwargs)
        return self.apply_gradients(self.compute_gradients(loss, var_list, tape))

    def apply_gradients(self, grads_and_vars: Iterable[tuple[Any, Any]], **options: Any) -> None:
        self._engine.apply_gradients(grads_and_vars)

    def build(self, var_list: Iterable[Any]) -> None:
        self._engine.build(var_list)

    def set_weights(self, weights: Sequence[Any]) -> None:
        self._engine.set_weights(weights)

    def get_config(self) -> dict[str, Any]:
        return dict(self._engine.get_config())

    def save_own_variables(self, store: Any) -> None:
        self._engine.save_own_variables(store)

    def load_own_variables(self, store: Any) -> None:
        self._engine.load_own_variables(store)

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (type(self),), {"_engine": self._engine}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._adopt(state["_engine"])

    def _lookup_dependency(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return self._reader.child(name) or self._engine._lookup_dependency(name)

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        if save_type == "checkpoint":
            return dict(self._engine._trackable_children())
        return saved_model.state_variables(
            self._engine._to_tensors, lambda: self._engine.iterations
        )


@tf_keras.saving.register_keras_serializable("tf_optim")
class LBFGS(_QuasiNewton):
    """`tf_optim.LBFGS`, for a model of Keras 2."""

    engine_class = quasi_newton.LBFGS


@tf_keras.saving.register_keras_serializable("tf_optim")
class BFGS(_QuasiNewton):
    """`tf_optim.BFGS`, for a model of Keras 2."""

    engine_class = quasi_newton.BFGS
