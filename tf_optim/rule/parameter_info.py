"""What a rule may know of a variable: its kind, and which of its axes are inputs and outputs."""

from __future__ import annotations

import math
from typing import NamedTuple, TypeAlias

import tensorflow as tf

Shape: TypeAlias = tuple[int, ...]
"""The shape of a variable or a slot."""

KINDS = KERNEL, HEAD, EMBEDDING, POSITION, BIAS, NORM = "kernel", "head", "embedding", "position", "bias", "norm"
AXES = STACKED, INPUT, OUTPUT = "s", "i", "o"


def outputs_last(rank: int) -> str:
    """The axes of a dense or convolution kernel."""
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
        stacked, inputs, outputs = ([i for i, letter in enumerate(axes) if letter == each] for each in AXES)
        count, rows, columns = (math.prod(shape[i] for i in each) for each in (stacked, inputs, outputs))
        return cls(shape, (*stacked, *inputs, *outputs), (count, rows, columns))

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

    A run that tf_optim 0.1.0 saved has no `kind` and no `axes`, and goes on with that release's guesses.

    Args:
        path: The variable's path.
        shape: Its shape.
        head: Whether it belongs to the output layer.
        kind: `"kernel"`, `"head"` (the output layer's kernel), `"embedding"`, `"position"` (a position
            table or a class token), `"bias"` or `"norm"`.
        axes: A letter for each axis: `"s"` for a stack of matrices, `"i"` for inputs, `"o"` for outputs.
    """

    path: str
    shape: Shape
    head: bool = False
    kind: str | None = None
    axes: str | None = None

    @property
    def is_bias_or_norm(self) -> bool:
        """Whether it is a bias, belongs to a normalization layer, or has fewer than two axes."""
        if self.kind or len(self.shape) <= 1:
            return len(self.shape) <= 1 or self.kind in (BIAS, NORM)
        return not {"bias", "gamma", "beta"}.isdisjoint(self._name.replace(".", "_").split("_"))

    @property
    def is_embedding(self) -> bool:
        """Whether it is an embedding table. Position tables and class tokens count too."""
        return self.kind in (EMBEDDING, POSITION) if self.kind else "embedding" in self._name.lower()

    @property
    def may_be_table(self) -> bool:
        """Whether rows may be looked up in it. Only the names that Keras gives its dense weights rule that out."""
        dense = self._name.endswith("kernel") or self._name in ("bias", "gamma", "beta")
        return bool(self.shape) and (self.is_embedding or not dense)

    @property
    def is_position(self) -> bool:
        """Whether it is a position table or a class token."""
        return self.kind == POSITION

    @property
    def unit_axes(self) -> tuple[int, ...]:
        """The axes that one unit's weights span: a kernel's inputs, or a row of a table."""
        if self.kind and self.is_embedding and self.shape:
            return (len(self.shape) - 1,)
        return tuple(i for i, letter in enumerate(self.axes or outputs_last(len(self.shape))) if letter == INPUT)

    def matrix(self, input_axes: int | None = None) -> MatrixView:
        """Returns the variable's `MatrixView`, which is the one that Muon and Soap use.

        Args:
            input_axes: How many leading axes are the inputs; the others are the outputs. `None` goes by
                `axes`.

        Raises:
            ValueError: If `input_axes` leaves no axis for the inputs or for the outputs.
        """
        rank, axes = len(self.shape), self.axes
        if input_axes is not None:
            if not 0 < input_axes < rank:
                raise ValueError(
                    f"`input_axes={input_axes}` leaves no matrix of {self.path}, which has shape {self.shape}."
                )
            axes = INPUT * input_axes + OUTPUT * (rank - input_axes)
        elif axes is None:
            to_heads = rank == 3 and ["", *self.path.split("/")][-2].startswith(("query", "key", "value"))
            axes = "ioo" if to_heads else outputs_last(rank)
        return MatrixView.of(self.shape, axes)

    @property
    def _name(self) -> str:
        return self.path.rsplit("/", 1)[-1]
