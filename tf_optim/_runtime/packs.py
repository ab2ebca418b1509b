"""Moves weights and gradients between their own tensors and the matrix that a pack's kernel works
on.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

import numpy as np
import tensorflow as tf

from tf_optim._runtime.sparse import Masked, values_of
from tf_optim._state.packs import Place
from tf_optim._state.parameter import Parameter
from tf_optim._update.stages import by_row
from tf_optim._utils.segments import BLOCK, Segments
from tf_optim.rule import Tensor


class Members:
    """The variables of one pack that take part in a launch.

    The other blocks are filled with zeros.
    """

    def __init__(self, parameters: Iterable[Parameter]) -> None:
        places = {
            parameter: parameter.state.place for parameter in parameters if parameter.state.place
        }
        self.parameters = sorted(places, key=lambda parameter: places[parameter].first)
        self.places: list[Place] = [places[parameter] for parameter in self.parameters]
        self.pack = self.places[0].pack

        # The flat matrix is a gap, then each variable followed by another gap.
        edges = [0]
        for place in self.places:
            edges += [place.first * BLOCK, place.first * BLOCK + place.size]
        self._lengths: list[int] = np.diff([*edges, self.pack.blocks * BLOCK]).tolist()

    @property
    def are_all(self) -> bool:
        return len(self.places) == self.pack.variables

    def by_block(self, numbers: Sequence[int]) -> np.ndarray:
        """Repeats each member's number for all its blocks. Other blocks get 0."""
        result = np.zeros(self.pack.blocks, np.int32)
        for place, number in zip(self.places, numbers, strict=True):
            result[place.first : place.stop] = number
        return result

    def segments(self) -> Segments:
        firsts = self.by_block([place.first for place in self.places])
        sizes = self.by_block([place.size for place in self.places])
        counts = np.clip(sizes - (np.arange(self.pack.blocks) - firsts) * BLOCK, 0, BLOCK)
        configs = [parameter.config for parameter in self.parameters]
        widths = None
        if configs[0].packed and configs[0].packed.uneven_blocks:
            widths = tf.constant(self.by_block([config.coded_width for config in configs]))
        return Segments(tf.constant(firsts), tf.constant(counts, tf.int32), widths)

    def joined(self, values: Sequence[Tensor]) -> Tensor:
        """Returns the matrix for one value of each member's shape."""
        flat = tf.constant([-1])
        zeros = functools.cache(lambda length: tf.zeros([length], values[0].dtype))
        parts = []
        for index, length in enumerate(self._lengths):
            if index % 2:
                parts.append(_reshaped(values[index // 2], flat))
            elif length:
                parts.append(zeros(length))
        return tf.reshape(tf.concat(parts, 0), [-1, BLOCK])

    def joined_gradient(self, gradients: Sequence[Tensor | Masked]) -> Tensor | Masked:
        """Returns the members' gradients as one, in the type of the arithmetic.

        A mask gets an entry for each weight.
        """
        dtype = self.parameters[0].config.compute_dtype
        values = [values_of(g) for g in gradients]
        joined = self.joined([x if x.dtype == dtype else tf.cast(x, dtype) for x in values])
        if not isinstance(gradients[0], Masked):
            return joined
        masks = [tf.broadcast_to(by_row(g.listed, g.values), g.values.shape) for g in gradients]
        return Masked(self.joined(masks), joined)

    def split(self, matrix: Tensor) -> list[Tensor]:
        """Returns each member's value in a matrix, undoing `joined`."""
        parts = tf.split(tf.reshape(matrix, [-1]), self._lengths)[1::2]
        # A tuple takes long to convert.
        shapes = [np.array(place.shape, np.int32) for place in self.places]
        return [_reshaped(part, shape) for part, shape in zip(parts, shapes, strict=True)]

    def picked(self, column: Tensor) -> Tensor:
        """Returns each member's entry of a column that has it for all the member's blocks."""
        return tf.gather_nd(column, [[place.first, 0] for place in self.places])


def _reshaped(x: Tensor, shape: Tensor | np.ndarray) -> Tensor:
    """Returns `x` in a shape.

    It adds no operation for a vector, since a small step costs as much as it has operations.
    """
    if x.shape.rank == shape.shape[0] == 1:
        return x
    return tf.raw_ops.Reshape(tensor=x, shape=shape)
