"""How a kernel runs, and what its device can do.

The few functions whose maths depends on that ask `current()`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Literal, NamedTuple


class Mode(NamedTuple):
    runs_as: Literal["xla", "graph", "python"]
    # A branch or an assert is cheap. Elsewhere it makes the host wait for the device.
    cpu: bool = True
    float64: bool = True
    tf32: bool = False  # the device rounds the factors of a float32 matrix product
    # The same inputs must give the same bits. XLA then turns most scatters on a GPU into loops.
    deterministic: bool = False
    in_callers_xla: bool = False  # XLA compiles the whole step, with the kernel in it

    @property
    def dynamic(self) -> bool:
        """Whether plain operations can run between programs, with sizes that depend on the data.

        On a GPU, such a size would make the host wait.
        """
        return self.cpu and not self.in_callers_xla

    @property
    def xla_on_gpu(self) -> bool:
        """Whether each of XLA's kernels costs a launch on the device."""
        return self.runs_as == "xla" and not self.cpu

    @property
    def inline(self) -> Mode:
        """The same, as plain operations in the caller's own graph, or eager ones.

        Nothing is traced or kept for a shape.
        """
        return self._replace(runs_as="python")

    @property
    def uncompiled(self) -> Mode:
        return self._replace(runs_as="graph") if self.runs_as == "xla" else self


_OUTSIDE_KERNELS = Mode("python")
_current = ContextVar("mode", default=_OUTSIDE_KERNELS)


def current() -> Mode:
    """Returns the mode of the kernel that is being traced or run."""
    return _current.get()


@contextlib.contextmanager
def using(mode: Mode) -> Iterator[None]:
    token = _current.set(mode)
    try:
        yield
    finally:
        _current.reset(token)
