"""Gradients of a loss's terms, beside the gradient that the training step takes with its
own tape.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_optim.rule import Tensor

_BRANCH_OPS = ("If", "StatelessIf", "Case", "StatelessCase")


def current_graph() -> tf.Graph | None:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


def is_at_hand(x: Any) -> bool:
    """Returns whether `x` is a tensor of the current graph, or an eager one in eager code."""
    graph = x.graph if tf.is_symbolic_tensor(x) else None
    return isinstance(x, tf.Tensor) and graph is current_graph()


def with_gradients(
    value: Tensor,
    pairs: Sequence[tuple[Tensor, Any]],
    report: Callable[[Tensor], None],
) -> Tensor:
    """Returns `value`, whose gradient is Σ factor·∇x for the pairs of x and factor.

    A backward pass that reaches it calls `report` with the gradient so far.
    """

    @tf.custom_gradient
    def combine(value: Tensor, *tensors: Tensor) -> tuple[Tensor, Callable[..., Any]]:
        def gradient(upstream: Tensor) -> list[Tensor | None]:
            report(upstream)
            return [
                None,
                *(tf.cast(upstream, x.dtype) * tf.cast(factor, x.dtype) for x, factor in pairs),
            ]

        return tf.identity(value), gradient

    return combine(tf.stop_gradient(value), *(x for x, _ in pairs))


class Recorder:
    """Takes gradients from the traced graph.

    Eager operations leave none, so it records those on a tape.

    Attributes:
        has_outdated_tapes: Whether a gradient has added outputs to a branch. A tape that recorded
            the branch before that fails on it.
    """

    def __init__(self) -> None:
        self.is_eager = tf.executing_eagerly()
        self.has_outdated_tapes = False
        self._tape = tf.GradientTape(persistent=True)
        self._recording = contextlib.ExitStack()
        self._is_recording = False

    def start(self) -> None:
        self.stop()
        if self.is_eager:
            self._recording.enter_context(self._tape)
            self._is_recording = True

    def stop(self) -> None:
        self._recording.close()
        self._is_recording = False

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        was_recording = self._is_recording
        self.stop()
        yield
        if was_recording:
            self.start()

    def watch(self, tensor: Tensor) -> None:
        if self.is_eager:
            self._tape.watch(tensor)

    def gradients(self, ys: Sequence[Tensor], xs: Sequence[Any], upstream: Any = None) -> list[Any]:
        """Returns the gradient of Σ upstream·y for each x, or `None` where there is none."""
        if self.is_eager:
            with self._paused():
                return list(self._tape.gradient(list(ys), list(xs), upstream))
        return self.from_graph(ys, xs, grad_ys=upstream)

    def has_gradient(self, ys: Sequence[Tensor], xs: Sequence[Any]) -> bool:
        """Returns whether any y has a gradient for any x."""
        if not ys or not xs:
            return False
        return any(gradient is not None for gradient in self.gradients(ys, xs))

    def partial_derivatives(self, y: Tensor, xs: Sequence[Tensor]) -> list[Tensor | None]:
        """Returns the derivative of `y` by each tensor, which is taken to be independent of the
        others.
        """
        if self.is_eager:
            return self.gradients([y], xs)
        return self.from_graph([y], xs, stop_gradients=list(xs))

    def from_graph(self, ys: Sequence[Tensor], xs: Sequence[Any], **options: Any) -> list[Any]:
        """Returns `tf.gradients`, and notes whether that has changed a branch."""
        operations = tf.compat.v1.get_default_graph().get_operations()
        outputs = {op: len(op.outputs) for op in operations if op.type in _BRANCH_OPS}
        gradients = list(tf.gradients(list(ys), list(xs), **options))
        self.has_outdated_tapes |= any(len(op.outputs) != count for op, count in outputs.items())
        return gradients


def trace_again() -> None:
    """Creates a variable, after which `tf.function` repeats a first trace."""

    def from_zero(create: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
        return create(**{**arguments, "initial_value": 0.0})

    # A strategy starts each copy from the first. The function would then run inside a branch, which
    # fails for a distributed iterator. So this goes between its creator (100) and the function's.
    scope = tf.compat.v1.get_default_graph()._variable_creator_scope(from_zero, priority=75)
    # In a later trace, the first replica gets a `ValueError`, and the others a `RuntimeError`.
    with scope, contextlib.suppress(ValueError, RuntimeError):
        tf.Variable(0.0, trainable=False, name="optimizer_state")
