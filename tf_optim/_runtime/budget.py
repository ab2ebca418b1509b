"""Decides which kernels XLA compiles.

Compiling takes a tenth of a second or more for each shape, and TensorFlow never frees a program.
Each holds memory and some twenty memory maps, of which Linux allows 65,530.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from tf_optim._utils.mode import Mode

SMALL = 1 << 16  # weights; a smaller tensor costs less to copy into a pack than to launch by itself
# Weights in a step's packs, or in its tables of one width; fewer do not repay a launch.
COMPILED_FROM = 1 << 15

# Once a kernel has been compiled for so many shapes, further ones run as plain operations.
# Otherwise a search over widths would never stop. One model with more shapes gets them all.
MOST_SHAPES = 64
MOST_PROGRAMS = 2000

_shapes: dict[Hashable, set[Hashable]] = defaultdict(set)


def programs() -> int:
    """Returns how many programs the process has been allowed so far."""
    return sum(map(len, list(_shapes.values())))


def within_budget(mode: Mode, kernel: Hashable, shape: Hashable, shapes_in_step: int = 1) -> Mode:
    """Returns `mode`, without XLA if that would take one program too many.

    Args:
        kernel: says what is computed, and is the same for all shapes.
        shape: all else that needs another program.
        shapes_in_step: how many programs the present step needs of this kernel, at most.
    """
    if mode.runs_as != "xla" or mode.in_callers_xla:
        return mode
    shapes = _shapes[kernel]
    if shape not in shapes:
        if len(shapes) >= max(MOST_SHAPES, shapes_in_step) or programs() >= MOST_PROGRAMS:
            return mode.uncompiled
        shapes.add(shape)
    return mode


def for_tensor(
    mode: Mode, size: int, kernel: Hashable, shape: Hashable, shapes_in_step: int = 1
) -> Mode:
    """Returns the mode for a kernel on one tensor. On a CPU, a small one is not worth a program."""
    if size < SMALL and mode.dynamic:
        return mode.uncompiled
    return within_budget(mode, kernel, shape, shapes_in_step)


def for_pack(mode: Mode, packed_weights: int, kernel: Hashable, blocks: int) -> Mode:
    """Returns the mode for a kernel on a pack, in a step with so many weights in all packs.

    The pack's own size does not decide. A resumed run may divide its variables otherwise, and must
    round the same way.
    """
    if packed_weights < COMPILED_FROM and mode.dynamic:
        return mode.uncompiled
    return within_budget(mode, kernel, blocks)
