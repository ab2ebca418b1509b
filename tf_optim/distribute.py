"""TensorFlow's mirrored strategies, made to work under Keras's `fit`, `evaluate` and `predict` with any optimizer."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from .rule import Tensor

__all__ = ["MirroredStrategy", "MultiWorkerMirroredStrategy"]

_SUMS = ("sum", "none", None)  # the reductions of a loss that do not divide by the size of the batch


def _has_mean_losses(model: keras.Model) -> bool:
    return all(getattr(each, "reduction", "mean") not in _SUMS for each in keras.tree.flatten(model.loss))


def _relative_size(batch: Any) -> Tensor:
    """The number of this replica's examples, over the mean of all replicas'."""
    first = next(x for x in keras.tree.flatten(batch) if x is not None)
    own = tf.cast(keras.ops.shape(first)[0], tf.float32)
    context = tf.distribute.get_replica_context()
    return tf.math.divide_no_nan(own * context.num_replicas_in_sync, context.all_reduce("SUM", own))


@contextlib.contextmanager
def _then(owner: Any, name: str, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Inside, the result of the method `name` of `owner` passes through `change`."""
    method, attributes = getattr(owner, name), vars(owner)
    own = {name: method} if name in attributes else {}
    attributes[name] = lambda *arguments, **keywords: change(tf.convert_to_tensor(method(*arguments, **keywords)))
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(own)


def _with_gradient_times(factor: Tensor, loss: Tensor) -> Tensor:
    """The value, which is logged, stays as it is."""
    return tf.custom_gradient(lambda x: (tf.identity(x), lambda g: g * tf.cast(factor, g.dtype)))(loss)


def _on_all_replicas(flag: Tensor) -> Tensor:
    return tf.equal(tf.distribute.get_replica_context().all_reduce("SUM", tf.cast(~flag, tf.float32)), 0.0)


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
        """As TensorFlow's, but a model's `train_step` gives the result of one device on the whole batch.

        Keras weights all replicas alike, whatever their number of examples. Its loss scaling looks at each worker's
        first replica only, so workers that disagreed would wait for each other for ever.
        """
        model = getattr(fn, "__self__", None)
        if not isinstance(model, keras.Model) or self.num_replicas_in_sync == 1:
            return super().run(fn, args, kwargs, options)
        self._check(model)
        if fn != model.train_step or len(args) != 1 or kwargs:
            return super().run(fn, args, kwargs, options)
        sizes, replica = dict[tf.distribute.ReplicaContext, Tensor](), tf.distribute.get_replica_context

        def step(batch: Any) -> Any:
            sizes[replica()] = _relative_size(batch)
            return fn(batch)

        with contextlib.ExitStack() as stack:
            if _has_mean_losses(model):
                stack.enter_context(_then(model, "compute_loss", lambda x: _with_gradient_times(sizes[replica()], x)))
            if isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer):
                stack.enter_context(_then(model.optimizer, "check_finite", _on_all_replicas))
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
