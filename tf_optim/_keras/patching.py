"""Puts a wrapper around a method, for good or for a while. A wrapper gets the real method first."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import tensorflow as tf

from tf_optim._keras_versions import keras_of

Method: TypeAlias = Callable[..., Any]


def defining_class(cls: type, name: str) -> type:
    """Returns the base of `cls` that defines a method.

    That is the one to patch. Keras compares a model's `compile` with that base's, and
    `load_model` does not compile a model for which they differ.
    """
    return next(base for base in cls.__mro__ if name in vars(base))


def overrides(model: Any, name: str) -> bool:
    """Returns whether the model has a method of its own in place of Keras's."""
    usual = getattr(keras_of(model).Model, name)
    return name in vars(model) or getattr(type(model), name) is not usual


def _wrapped(method: Method, wrapper: Method) -> Method:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(method, *args, **kwargs)

    return call


def wrap(cls: type, name: str, wrapper: Method) -> None:
    """Wraps a method of a class for good."""
    method = getattr(cls, name)
    wrapped: Any = _wrapped(method, wrapper)
    wrapped.__signature__ = inspect.signature(method)  # Keras 2 does not follow `__wrapped__`
    # AutoGraph leaves Keras's code alone, and would otherwise rewrite ours.
    setattr(cls, name, tf.autograph.experimental.do_not_convert(wrapped))


@dataclass
class _Patch:
    replaced: dict[str, Any]  # the owner's own attribute, if it had one
    users: int = 0


_patches: dict[tuple[int, str], _Patch] = {}
_lock = threading.Lock()


@contextlib.contextmanager
def patched(owner: Any, name: str, wrapper: Method) -> Iterator[None]:
    """Wraps a method of an object or a class, or a function of a module, inside the context.

    Replicas enter and leave in any order. The first one's wrapper stays until the last has left.
    """
    key = id(owner), name
    with _lock:
        if key not in _patches:
            attributes = vars(owner)
            _patches[key] = _Patch({name: attributes[name]} if name in attributes else {})
            _set(owner, name, _wrapped(getattr(owner, name), wrapper))
        patch = _patches[key]
        patch.users += 1
    try:
        yield
    finally:
        with _lock:
            patch.users -= 1
            if not patch.users:
                del _patches[key]
                _set(owner, name, patch.replaced.get(name))


def _set(owner: Any, name: str, value: Any) -> None:
    """Sets an attribute, or removes it for `None`, without Keras's and TensorFlow's tracking."""
    if isinstance(owner, type) and value is None:
        delattr(owner, name)
    elif isinstance(owner, type):
        setattr(owner, name, value)
    elif value is None:
        vars(owner).pop(name, None)
    else:
        vars(owner)[name] = value
