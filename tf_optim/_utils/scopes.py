"""Entering and leaving TensorFlow's scopes: traces, devices and distribution strategies."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeAlias, TypeVar

import tensorflow as tf

T = TypeVar("T")
Strategy: TypeAlias = tf.distribute.Strategy | None

_SUPPORTED = (
    tf.distribute.MirroredStrategy,
    tf.distribute.MultiWorkerMirroredStrategy,
    tf.distribute.OneDeviceStrategy,
)


def detached(function: Callable[..., T], *arguments: Any) -> T:
    """Runs `function` eagerly, outside the caller's trace and its device, name and strategy scopes.

    All of those belong to a thread, and a strategy's scope cannot be left by any other means.
    Ctrl-C goes to the main thread, which lets `function` finish before it passes the interrupt on.
    """
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function(*arguments))
            except BaseException as error:
                future.set_exception(error)

    try:
        # An executor refuses work once the main thread has ended.
        threading.Thread(target=run).start()
        return future.result()
    except BaseException:
        if not future.cancel():
            wait([future])
        raise


def uninterrupted(function: Callable[..., T], *arguments: Any) -> T:
    """Runs `function` to its end, even on Ctrl-C. In a trace it only adds operations, so it is
    simply called.
    """
    return detached(function, *arguments) if tf.executing_eagerly() else function(*arguments)


def in_xla() -> bool:
    """Returns whether the caller is being traced for a function that XLA compiles whole."""
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def _mirroring(strategy: Strategy) -> Strategy:
    if strategy is not None and not isinstance(strategy, _SUPPORTED):
        raise ValueError(
            f"tf_optim does not support {type(strategy).__name__}: a step needs all variables on "
            "each replica, and one step count for all. Use MirroredStrategy, "
            "MultiWorkerMirroredStrategy or OneDeviceStrategy."
        )
    return None if isinstance(strategy, tf.distribute.OneDeviceStrategy) else strategy


def current_strategy() -> Strategy:
    """Returns the strategy in scope, or None if there is none that mirrors variables."""
    return _mirroring(tf.distribute.get_strategy() if tf.distribute.has_strategy() else None)


def strategy_of(variable: tf.Variable) -> Strategy:
    return _mirroring(getattr(variable, "distribute_strategy", None))


def scope(strategy: Strategy, device: str = "") -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which new variables are mirrored by `strategy`, or, without one, placed
    on `device`.
    """
    placing: contextlib.AbstractContextManager[Any] = (
        strategy.scope() if strategy else tf.device(device)
    )
    return placing


def local_replicas(strategy: Strategy) -> range:
    """Returns the numbers of this worker's replicas among all workers'."""
    if strategy is None:
        return range(1)
    numbers = strategy.experimental_distribute_values_from_function(
        lambda context: context.replica_id_in_sync_group
    )
    local = strategy.experimental_local_results(numbers)
    return range(local[0], local[-1] + 1)


def spans_workers(strategy: Strategy) -> bool:
    return strategy is not None and strategy.num_replicas_in_sync > len(
        strategy.extended.worker_devices
    )


def local_copies(variable: tf.Variable, strategy: Strategy) -> list[tf.Variable]:
    """Returns a variable's copy on each of this worker's replicas."""
    if strategy is None:
        return [variable]
    return list(strategy.experimental_local_results(variable))
