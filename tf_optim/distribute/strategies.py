"""The two strategies, and the calls of Keras's that they answer differently from TensorFlow's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_optim._keras.patching import Method, wrap
from tf_optim._keras.steps import CorrectsAnyOptimizer, corrected


@functools.cache
def _stop_tuning_device_iterators() -> None:
    """Turns autotuning off for the iterator that TensorFlow adds for each replica, which has
    nothing to tune.

    On a busy machine, the tuning thread can miss its signal to stop, and freeing the iterator then
    waits for up to a minute. No option of a dataset or a strategy reaches these iterators.
    """
    options = tf.data.Options()
    options.autotune.enabled = False

    def prefetch(method: Method, *args: Any, **kwargs: Any) -> tf.data.Dataset:
        dataset = method(*args, **kwargs)
        return dataset.with_options(options) if kwargs.get("name") == "device_prefetch" else dataset

    wrap(tf.data.Dataset, "prefetch", prefetch)


class _ForKeras(CorrectsAnyOptimizer, tf.distribute.Strategy):
    """What the two strategies share."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _stop_tuning_device_iterators()

    def experimental_distribute_dataset(
        self, dataset: tf.data.Dataset, options: tf.distribute.InputOptions | None = None
    ) -> tf.distribute.DistributedDataset:
        """Divides each batch of a dataset among the replicas, as TensorFlow's method does.

        Args:
            dataset: A `tf.data.Dataset` of global batches.
            options: A `tf.distribute.InputOptions`, or `None`.

        Returns:
            A `tf.distribute.DistributedDataset`.
        """
        # TensorFlow's iterator owns its dataset only if it has rewritten that, which Keras turns
        # off for arrays. Freeing the iterator in the middle of an epoch could then be a crash.
        rewriting = tf.data.Options()
        rewriting.experimental_optimization.noop_elimination = True
        return super().experimental_distribute_dataset(dataset.with_options(rewriting), options)

    def run(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        options: tf.distribute.RunOptions | None = None,
    ) -> Any:
        """Runs a function on each replica, as TensorFlow's method does.

        If `fn` is a Keras model's `train_step` or `test_step`, it is corrected as in `fit`.

        Args:
            fn: The function.
            args: Its positional arguments. Each replica gets its own part of a distributed value.
            kwargs: Its keyword arguments, or `None`.
            options: A `tf.distribute.RunOptions`, or `None`.

        Returns:
            What `fn` returns, with a value for each replica in place of each tensor.
        """
        model = getattr(fn, "__self__", None)
        name = getattr(fn, "__name__", "")
        if (
            isinstance(model, keras.Model)
            and name in ("train_step", "test_step")
            and len(args) == 1
            and not kwargs
        ):
            fn = corrected(model, name)
        return super().run(fn, args, kwargs, options)

    def reduce(self, reduce_op: Any, value: Any, axis: int | None = None) -> Any:
        """Combines the replicas' values, as TensorFlow's method does, but also in nested
        structures.

        Args:
            reduce_op: `"SUM"`, `"MEAN"` or a `tf.distribute.ReduceOp`.
            value: A result of `run`, or a nested structure of them.
            axis: An axis of each replica's tensor to reduce as well, or `None`. It is ignored for
                scalars.

        Returns:
            A structure like `value`, of plain tensors.
        """
        reduce = super().reduce

        def one(x: Any) -> Any:
            first = self.experimental_local_results(x)[0]
            if not tf.is_tensor(first):
                return reduce(reduce_op, tf.constant(x), None)
            return reduce(reduce_op, x, None if first.shape.rank == 0 else axis)

        return tf.nest.map_structure(one, value)


class MirroredStrategy(_ForKeras, tf.distribute.MirroredStrategy):
    """Synchronous training on several devices of one machine.

    It is `tf.distribute.MirroredStrategy` with corrections for Keras's `fit`, with any optimizer.
    Batches need not divide evenly, `steps_per_execution` works, and the moving statistics of
    `BatchNormalization` are averaged over the replicas in every step.

    Example:
        ```python
        strategy = tf_optim.distribute.MirroredStrategy()
        with strategy.scope():
            model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)])
            model.compile(optimizer=tf_optim.AdamW(1e-3, shard_state=True), loss="mse")
        model.fit(np.ones((61, 8)), np.ones((61, 1)), batch_size=8)
        ```

    Args:
        devices: List of device names, such as `["GPU:0", "GPU:1"]`. `None` is all GPUs, or the CPU
            if there is none.
        cross_device_ops: A `tf.distribute.CrossDeviceOps`, which sums values over the devices.
            `None` is `NcclAllReduce` among whole GPUs, and otherwise `ReductionToOneDevice`.
            TensorFlow's default, collective operations, fails in a function that is called from a
            loop.
    """

    def __init__(self, devices: Sequence[Any] | None = None, cross_device_ops: Any = None) -> None:
        if cross_device_ops is None:
            gpus = tf.config.list_logical_devices("GPU")
            whole = 1 < len(gpus) <= len(tf.config.get_visible_devices("GPU"))
            nccl = whole and all("GPU" in str(device).upper() for device in devices or gpus)
            cross_device_ops = (
                tf.distribute.NcclAllReduce() if nccl else tf.distribute.ReductionToOneDevice()
            )
        super().__init__(devices, cross_device_ops)


class MultiWorkerMirroredStrategy(_ForKeras, tf.distribute.MultiWorkerMirroredStrategy):
    """Synchronous training on several machines.

    It is `tf.distribute.MultiWorkerMirroredStrategy`, corrected so that Keras's `fit`, `evaluate`
    and `predict` work, with any optimizer. Create it before any other TensorFlow operation, and run
    the same program on all workers. Create metrics inside its scope, and leave
    `steps_per_execution` at 1.

    Example:
        ```python
        strategy = tf_optim.distribute.MultiWorkerMirroredStrategy()  # reads TF_CONFIG
        with strategy.scope():
            model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)])
            model.compile(optimizer=tf_optim.AdamW(1e-3), loss="mse")
        model.fit(np.ones((64, 8)), np.ones((64, 1)), batch_size=8)  # the global batch size
        ```

    Args:
        cluster_resolver: A `tf.distribute.cluster_resolver.ClusterResolver`, which says where the
            workers are. `None` reads the environment variable `TF_CONFIG`; without that, there is
            one worker.
        communication_options: A `tf.distribute.experimental.CommunicationOptions`, which chooses
            how the workers exchange values. `None` lets TensorFlow choose.
    """

    def __init__(self, cluster_resolver: Any = None, communication_options: Any = None) -> None:
        super().__init__(cluster_resolver, communication_options)
