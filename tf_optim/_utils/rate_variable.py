"""`optimizer.learning_rate`, and the other numbers that a program reads from an optimizer."""

from __future__ import annotations

import math
from typing import Any

import keras
import tensorflow as tf

ROUNDING = 1e-6  # by which a rate that was decayed to 0 with `assign` may end below it


def _float_type() -> str:
    """Returns Keras's default float type, but never one of 16 bits, which would round a small rate
    to 0.
    """
    return "float64" if keras.config.floatx() == "float64" else "float32"


def in_keras_s_type(value: Any) -> Any:
    """Returns a tensor in the type that Keras gives a rate. Anything else stays as it is."""
    if not isinstance(value, tf.Tensor):
        return value
    return tf.cast(value, _float_type())


class RateVariable(keras.Variable):
    """The learning rate in Keras's float type, so that a program can compute with it as with
    Keras's.

    It has no storage of its own. It reads and assigns the float64 variable that steps use, which
    keeps the rate exact for float64 weights.
    """

    def __init__(self, exact: keras.Variable) -> None:
        self.exact = exact
        with keras.name_scope(exact.path.rpartition("/")[0]):
            super().__init__(
                "zeros",
                shape=(),
                dtype=_float_type(),
                trainable=False,
                autocast=False,
                aggregation=exact.aggregation,
                name=exact.name,
            )

    def _initialize(self, value: Any) -> None:
        self._value = None

    @property
    def value(self) -> tf.Tensor:
        return tf.cast(tf.convert_to_tensor(self.exact), self.dtype)

    def assign(self, value: Any) -> tf.Tensor:
        if isinstance(value, RateVariable):
            value = value.exact
        value = tf.convert_to_tensor(value, dtype_hint=tf.float64)
        if tf.executing_eagerly() and not -ROUNDING <= float(value) < math.inf:
            # A saved file would be refused.
            raise ValueError(f"`learning_rate` must be a number in [0, inf); got {float(value)}.")
        self.exact.assign(tf.cast(value, tf.float64))
        return tf.cast(value, self.dtype)

    def __float__(self) -> float:
        return float(self.exact)

    def __repr__(self) -> str:
        value = f", value={self.numpy()!s}" if tf.executing_eagerly() else ""
        return f"<Variable path={self.path}, shape=(), dtype={self.dtype}{value}>"

    # A checkpoint or a SavedModel that is given this variable holds the exact one.

    @property
    def _shared_name(self) -> Any:
        return self.exact._shared_name

    def _serialize_to_tensors(self) -> Any:
        return self.exact._serialize_to_tensors()

    def _restore_from_tensors(self, restored: dict[str, tf.Tensor]) -> Any:
        return self.exact._restore_from_tensors(restored)

    def _export_to_saved_model_graph(
        self, object_map: Any, *arguments: Any, **keywords: Any
    ) -> Any:
        resources = self.exact._export_to_saved_model_graph(object_map, *arguments, **keywords)
        object_map[self] = object_map[self.exact]
        return resources

    def _copy_trackable_to_cpu(self, object_map: Any) -> None:
        self.exact.value._copy_trackable_to_cpu(object_map)
        object_map[self] = object_map[self.exact.value]

    def _write_object_proto(self, proto: Any, options: Any) -> Any:
        return self.exact._write_object_proto(proto, options)


def is_an_optimizer_s_rate(value: Any) -> bool:
    """Returns whether `value` is the `learning_rate` of an optimizer, ours or Keras's."""
    if not isinstance(value, keras.Variable):
        return False
    # Keras marks its optimizers' variables in no other way.
    return bool(value.path.endswith("/learning_rate") and value.aggregation == "only_first_replica")
