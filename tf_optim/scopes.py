"""Entering and leaving TensorFlow's scopes: traces, devices and distribution strategies."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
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
    """
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


def _mirroring(strategy: Strategy) -> Strategy:
    if strategy is not None and not isinstance(strategy, _SUPPORTED):
        raise ValueError(
            f"tf_optim does not support {type(strategy).__name__}. Use MirroredStrategy, "
            "MultiWorkerMirroredStrategy or OneDeviceStrategy."
        )
    return None if isinstance(strategy, tf.distribute.OneDeviceStrategy) else strategy


def current_strategy() -> Strategy:
    """The strategy in scope, or None if there is none that mirrors variables."""
    return _mirroring(tf.distribute.get_strategy() if tf.distribute.has_strategy() else None)


def strategy_of(variable: tf.Variable) -> Strategy:
    return _mirroring(getattr(variable, "distribute_strategy", None))


def scope(strategy: Strategy, device: str = "") -> contextlib.AbstractContextManager[Any]:
    """Where new variables are mirrored by `strategy`, or, without one, placed on `device`."""
    placing: contextlib.AbstractContextManager[Any] = strategy.scope() if strategy else tf.device(device)
    return placing


def spans_workers(strategy: Strategy) -> bool:
    return strategy is not None and strategy.num_replicas_in_sync > len(strategy.extended.worker_devices)
