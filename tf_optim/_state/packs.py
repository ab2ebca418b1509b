"""The slots of many small variables, stored together so that one kernel updates them all."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_optim._state.variables import (
    StateArray,
    new_variable,
    separate_copies,
    valid_name,
    without_broadcast,
)
from tf_optim._update.config import SlotSpec
from tf_optim._utils.devices import HOST
from tf_optim._utils.scopes import Strategy, detached, scope
from tf_optim._utils.segments import BLOCK
from tf_optim.rule import Shape, Tensor


def blocks_for(size: int) -> int:
    """Returns the blocks that hold so many weights. The last is filled up with padding."""
    return math.ceil(size / BLOCK)


class Pack:
    """One buffer for each slot, with a row for each block. Construct it detached.

    It does not know its variables, so it keeps none alive.
    """

    def __init__(
        self,
        slots: Sequence[SlotSpec],
        blocks: int,
        variables: int,
        strategy: Strategy,
        device: str,
    ) -> None:
        self.blocks = blocks
        self.variables = variables  # how many have a place in it
        self.buffers: dict[str, tf.Variable] = {}
        for slot in slots:
            with without_broadcast(), scope(strategy, device):
                buffer = new_variable(
                    slot.name, (blocks, slot.shape[1]), slot.dtype, slot.initial
                ).value
            separate_copies(buffer, strategy)
            self.buffers[slot.name] = buffer


class Place(NamedTuple):
    """Where one variable's slots are."""

    pack: Pack
    first: int  # block
    shape: Shape  # of the variable

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def stop(self) -> int:
        return self.first + blocks_for(self.size)


class PackedSlot(tf.Variable):
    """One variable's part of a buffer, with the methods of a `tf.Variable`.

    A scalar is stored once for each block. A slot that broadcasts against the weights, such as one
    number for each row, is stored once for each weight. The scales of an int8 slot follow one
    another.
    """

    def __init__(self, place: Place, slot: SlotSpec) -> None:
        self.place = place
        self.slot = slot
        self.buffer = place.pack.buffers[slot.name]

    @property
    def shape(self) -> tf.TensorShape:
        return tf.TensorShape(self.slot.shape)

    @property
    def dtype(self) -> tf.DType:
        return self.slot.dtype

    @property
    def device(self) -> str:
        return str(self.buffer.device)

    @property
    def name(self) -> str:
        return str(self.buffer.name)

    @property
    def trainable(self) -> bool:
        return False

    @property
    def _stored_shape(self) -> Shape:
        """The shape of the values that follow one another in the buffer."""
        return self.place.shape if self.buffer.shape[1] == BLOCK else self.slot.shape

    def taken_from(self, buffer: Tensor) -> Tensor:
        """Returns the slot's value in a value of its buffer."""
        place = self.place
        if not self.slot.shape:
            return tf.gather_nd(buffer, [place.first, 0])
        # A slice could share the buffer's memory, which the next step would then have to copy.
        blocks = tf.gather(buffer, np.arange(place.first, place.stop))
        shape = self._stored_shape
        stored = tf.reshape(tf.reshape(blocks, [-1])[: math.prod(shape)], shape)
        return tf.slice(stored, [0] * len(shape), self.slot.shape)

    def put_into(self, buffer: Tensor, value: Tensor) -> Tensor:
        """Returns a value of the buffer with the slot's replaced."""
        place = self.place
        rows = np.arange(place.first, place.stop)[:, None]
        if self.slot.shape:
            flat = tf.reshape(tf.broadcast_to(value, self._stored_shape), [-1])
            padding = len(rows) * buffer.shape[1] - flat.shape[0]
            blocks = tf.reshape(tf.pad(flat, [[0, padding]]), [len(rows), -1])
        else:
            blocks = tf.fill(rows.shape, value)
        return tf.tensor_scatter_nd_update(buffer, rows, blocks)

    def read_value(self) -> Tensor:
        return self.taken_from(tf.convert_to_tensor(self.buffer))

    def value(self) -> Tensor:
        return self.read_value()

    def numpy(self) -> Any:
        return self.read_value().numpy()

    def assign(self, value: Any, *_: Any, **__: Any) -> PackedSlot:
        value = tf.convert_to_tensor(value, self.dtype)
        value.shape.assert_is_compatible_with(self.shape)
        self.buffer.assign(self.put_into(tf.convert_to_tensor(self.buffer), value))
        return self

    def assign_add(self, delta: Any, *_: Any, **__: Any) -> PackedSlot:
        return self.assign(self.read_value() + delta)

    def assign_sub(self, delta: Any, *_: Any, **__: Any) -> PackedSlot:
        return self.assign(self.read_value() - delta)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self.numpy(), dtype)

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> Tensor:
        return tf.convert_to_tensor(self.read_value(), dtype)

    def __repr__(self) -> str:
        return f"<PackedSlot {self.slot.name} shape={self.shape} dtype={self.dtype.name}>"


class PackedVariable(StateArray):
    """The entry of `optimizer.variables` for a `PackedSlot`."""

    def __init__(self, name: str, storage: PackedSlot) -> None:
        self._storage = storage
        super().__init__(
            "zeros",
            shape=storage.slot.shape,
            dtype=storage.dtype.name,
            trainable=False,
            autocast=False,
            aggregation="only_first_replica",
            name=valid_name(name),
        )

    def _initialize(self, value: Any) -> None:
        self._value = self._storage

    def move_to(self, variable: tf.Variable) -> None:
        """Goes on with a `tf.Variable` of its own, which gets the present value."""
        variable.assign(tf.convert_to_tensor(self))
        self._value = variable
        self._storage = variable

    def __reduce__(self) -> tuple[Any, ...]:
        """Makes a copy or a pickle a plain variable."""
        create = functools.partial(
            keras.Variable, dtype=self.dtype, trainable=False, name=self.name
        )
        return create, (self.numpy(),)

    # A checkpoint or a SavedModel that is given this variable holds a copy of its value.

    def _serialize_to_tensors(self) -> dict[str, Tensor]:
        return {"VARIABLE_VALUE": tf.convert_to_tensor(self)}

    def _write_restored(self, restored: dict[str, Tensor]) -> Any:
        return self.assign(restored["VARIABLE_VALUE"])

    def _copy_trackable_to_cpu(self, object_map: dict[Any, Any]) -> None:
        if self not in object_map:
            object_map[self] = self._copy()
        object_map[self].assign(tf.convert_to_tensor(self))

    def _export_to_saved_model_graph(
        self, object_map: Any, *arguments: Any, **keywords: Any
    ) -> Any:
        copy = self._copy()
        resources = copy._export_to_saved_model_graph(object_map, *arguments, **keywords)
        object_map[self] = object_map[copy]
        return resources

    def _write_object_proto(self, proto: Any, options: Any) -> None:
        self._copy()._write_object_proto(proto, options)

    def _copy(self) -> tf.Variable:
        def create() -> tf.Variable:
            with tf.device(HOST):
                return tf.Variable(self.numpy(), trainable=False, name="optimizer_state")

        return detached(create)
