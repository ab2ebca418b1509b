"""What a rule may know of a variable: its kind, and which of its axes are inputs and outputs."""

from __future__ import annotations

import math
from typing import NamedTuple, TypeAlias

import tensorflow as tf

Shape: TypeAlias = tuple[int, ...]
"""The shape of a variable or a slot."""


KERNEL = "kernel"

HEAD = "head"

EMBEDDING = "embedding"

POSITION = "position"

BIAS = "bias"

NORM = "norm"
KINDS = (KERNEL, HEAD, EMBEDDING, POSITION, BIAS, NORM)

STACKED = "s"
INPUT = "i"
OUTPUT = "o"
AXES = (STACKED, INPUT, OUTPUT)


def outputs_last(rank: int) -> str:
    """Returns the axes of a dense or convolution kernel."""
    return (INPUT * (rank - 1) + OUTPUT)[:rank]


class MatrixView(NamedTuple):
    """A tensor as a stack of matrices of inputs by outputs. `ParameterInfo.matrix` returns one.

    Example:
        ```python
        view = tf_optim.rule.MatrixView.of((3, 3, 8, 16), "iiio")  # a convolution's kernel
        assert view.apply(tf.ones((3, 3, 8, 16))).shape == (72, 16)
        ```

    Args:
        shape: The shape of the tensor.
        order: Its axes: the stacked ones, then the inputs, then the outputs.
        sizes: The number of matrices, and each one's numbers of inputs and outputs.
    """

    shape: Shape
    order: tuple[int, ...]
    sizes: tuple[int, int, int]

    @classmethod
    def of(cls, shape: Shape, axes: str) -> MatrixView:
        """Returns the view of a tensor whose axes have the given roles.

        Args:
            shape: The shape of the tensor.
            axes: A letter for each axis: `"s"` for the stack, `"i"` for inputs, `"o"` for outputs.
        """
        order: list[int] = []
        sizes = []
        for role in AXES:
            indices = [i for i, letter in enumerate(axes) if letter == role]
            order += indices
            sizes.append(math.prod(shape[i] for i in indices))
        count, rows, columns = sizes
        return cls(shape, tuple(order), (count, rows, columns))

    @property
    def stack_shape(self) -> Shape:
        """`(count,)` for several matrices, and `()` for one."""
        return self.sizes[:1] if self.sizes[0] > 1 else ()

    @property
    def sides(self) -> tuple[int, int]:
        """Each matrix's numbers of inputs and outputs."""
        return self.sizes[1:]

    def apply(self, x: tf.Tensor) -> tf.Tensor:
        """Returns the matrices of a tensor, in the shape `stack_shape + sides`.

        Args:
            x: A tensor of the view's `shape`, such as the variable's gradient.
        """
        return tf.reshape(_transposed(x, self.order), self.stack_shape + self.sides)

    def undo(self, x: tf.Tensor) -> tf.Tensor:
        """Returns matrices as a tensor of the view's `shape`. It is the inverse of `apply`.

        Args:
            x: A tensor of the shape `stack_shape + sides`.
        """
        x = tf.reshape(x, [self.shape[axis] for axis in self.order])
        return _transposed(x, tuple(map(self.order.index, range(len(self.order)))))


def _transposed(x: tf.Tensor, order: tuple[int, ...]) -> tf.Tensor:
    return x if list(order) == sorted(order) else tf.transpose(x, order)


class ParameterInfo(NamedTuple):
    """What is known of a variable's place in its model. A rule's `specialize` gets one.

    Args:
        path: The variable's path.
        shape: Its shape.
        head: Whether it belongs to the output layer.
        kind: `"kernel"`, `"head"` (the output layer's kernel), `"embedding"`, `"position"` (a
            position table or a class token), `"bias"` or `"norm"`.
        axes: A letter for each axis: `"s"` for a stack of matrices, `"i"` for inputs, `"o"` for
            outputs. If it is empty, the last axis has the outputs and the others the inputs.
        units: The `unit_axes`, if a resumed run has others than those that `kind` and `axes` give.
    """

    path: str
    shape: Shape
    head: bool = False
    kind: str = KERNEL
    axes: str = ""
    units: tuple[int, ...] | None = None

    @property
    def is_bias_or_norm(self) -> bool:
        """Whether it is a bias, belongs to a normalization layer, or has fewer than two axes."""
        return len(self.shape) <= 1 or self.kind in (BIAS, NORM)

    @property
    def is_embedding(self) -> bool:
        """Whether it is an embedding table. Position tables and class tokens count too."""
        return self.kind in (EMBEDDING, POSITION)

    @property
    def may_be_table(self) -> bool:
        """Whether rows may be looked up in it.

        Only the names that Keras gives its dense weights rule that out.
        """
        name = self.path.rsplit("/", 1)[-1]
        is_dense = name.endswith("kernel") or name in ("bias", "gamma", "beta")
        return bool(self.shape) and (self.is_embedding or not is_dense)

    @property
    def is_position(self) -> bool:
        """Whether it is a position table or a class token."""
        return self.kind == POSITION

    @property
    def unit_axes(self) -> tuple[int, ...]:
        """The axes that one unit's weights span: a kernel's inputs, or a row of a table."""
        if self.units is not None:
            return self.units
        if self.is_embedding and self.shape:
            return (len(self.shape) - 1,)
        axes = self.axes or outputs_last(len(self.shape))
        return tuple(i for i, letter in enumerate(axes) if letter == INPUT)

    def matrix(self, input_axes: int | None = None) -> MatrixView:
        """Returns the variable's `MatrixView`, which is the one that Muon and Soap use.

        Args:
            input_axes: How many leading axes are the inputs; the others are the outputs. `None`
                goes by `axes`.

        Raises:
            ValueError: If `input_axes` leaves no axis for the inputs or for the outputs.
        """
        rank = len(self.shape)
        axes = self.axes or outputs_last(rank)
        if input_axes is not None:
            if not 0 < input_axes < rank:
                raise ValueError(
                    f"`input_axes={input_axes}` leaves no matrix of {self.path}, which has shape "
                    f"{self.shape}."
                )
            axes = INPUT * input_axes + OUTPUT * (rank - input_axes)

        return MatrixView.of(self.shape, axes)
