"""The two strategies, and the calls of Keras's that they answer differently from TensorFlow's."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from .steps import corrected


class _ForKeras(tf.distribute.Strategy):
    """What the two strategies share."""

    def _check(self, model: keras.Model) -> None:
        """Raises if Keras cannot run the model's steps under this strategy."""

    def run(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        options: tf.distribute.RunOptions | None = None,
    ) -> Any:
        """As TensorFlow's, but a model's `train_step` and `test_step` are right for batches that divide unevenly."""
        model = getattr(fn, "__self__", None)
        if not isinstance(model, keras.Model) or self.num_replicas_in_sync == 1:
            return super().run(fn, args, kwargs, options)
        self._check(model)
        if fn not in (model.train_step, model.test_step) or len(args) != 1 or kwargs:
            return super().run(fn, args, kwargs, options)
        with corrected(model, fn, training=fn == model.train_step) as step:
            return super().run(step, args, None, options)

    def reduce(self, reduce_op: Any, value: Any, axis: int | None = None) -> Any:
        """As TensorFlow's, but `value` may be nested, and `axis` is ignored for scalars."""
        frame = inspect.currentframe()
        from_keras = frame and frame.f_back and frame.f_back.f_globals.get("__name__", "").startswith("keras.")
        if from_keras and axis is None and tf.executing_eagerly():
            # Keras takes the mean of a batch only to learn its shapes and types. Strings have none, nor uneven shares.
            return tf.nest.map_structure(lambda x: self.experimental_local_results(x)[0], value)
        reduce = super().reduce

        def one(x: Any) -> Any:
            first = self.experimental_local_results(x)[0]
            if not tf.is_tensor(first):
                return reduce(reduce_op, tf.constant(x), None)
            return reduce(reduce_op, x, None if first.shape.rank == 0 else axis)

        return tf.nest.map_structure(one, value)


class MirroredStrategy(_ForKeras, tf.distribute.MirroredStrategy):
    """`tf.distribute.MirroredStrategy`, under which batches need not divide evenly and `steps_per_execution` works.

    Args:
        devices: as for TensorFlow's class.
        cross_device_ops: by default `NcclAllReduce` among whole GPUs, and otherwise `ReductionToOneDevice`.
            TensorFlow's default, collective operations, fails in a function that is called from a loop.
    """

    def __init__(self, devices: Sequence[Any] | None = None, cross_device_ops: Any = None) -> None:
        if cross_device_ops is None:
            gpus = tf.config.list_logical_devices("GPU")
            whole = 1 < len(gpus) <= len(tf.config.get_visible_devices("GPU"))
            nccl = whole and all("GPU" in str(device).upper() for device in devices or gpus)
            cross_device_ops = tf.distribute.NcclAllReduce() if nccl else tf.distribute.ReductionToOneDevice()
        super().__init__(devices, cross_device_ops)


class MultiWorkerMirroredStrategy(_ForKeras, tf.distribute.MultiWorkerMirroredStrategy):
    """`tf.distribute.MultiWorkerMirroredStrategy`, under which `fit`, `evaluate` and `predict` work.

    Create it before any other TensorFlow operation, and run the same program on all workers.
    """

    def _check(self, model: keras.Model) -> None:
        if model.steps_per_execution > 1 and not tf.executing_eagerly():
            raise ValueError(
                f"`steps_per_execution={model.steps_per_execution}` does not work on several workers, because "
                "TensorFlow's collective operations fail in Keras's loop over steps. Compile with 1."
            )
        for metric in model.metrics:
            if not all(self.extended.variable_created_in_scope(x.value) for x in metric.variables):
                raise ValueError(
                    "A metric was created outside `strategy.scope()`, so each worker would log its own figures, and "
                    "callbacks would stop them at different times. Call `compile` inside the scope, and create its "
                    "metrics there too."
                )
