"""Reads batches once, as `fit` would, and keeps them so that every trial sees the same ones."""

from __future__ import annotations

import math
import os
import pickle
from collections.abc import Callable, Iterator
from typing import IO, Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf

MEMORY_LIMIT = 2**29  # bytes of batches; the rest waits in a temporary file
HELD_OUT_BATCHES = 60
HELD_OUT_SHARE = 0.2  # of data that is too short to spare that many
FEWEST_TO_SPLIT = 4

Batch: TypeAlias = Callable[[], Any]
"""A function that returns the batch, from memory or from disk."""


def _is_plain(part: Any) -> bool:
    return isinstance(part, tf.Tensor) and part.dtype not in (tf.variant, tf.resource)


def _size(batch: Any) -> int:
    size = 0
    for part in filter(_is_plain, tf.nest.flatten(batch, expand_composites=True)):
        if part.dtype == tf.string:
            size += int(np.sum(tf.strings.length(part)))
        else:
            size += part.shape.num_elements() * part.dtype.size
    return size


def _spec(value: Any) -> Any:
    return None if value is None else tf.type_spec_from_value(value)


def _on_disk(batch: Any, file: IO[bytes]) -> Batch:
    structure = tf.nest.map_structure(_spec, batch)
    parts = tf.nest.flatten(batch, expand_composites=True)
    offsets = {}
    for index, part in enumerate(parts):
        if _is_plain(part):
            offsets[index] = file.seek(0, os.SEEK_END)
            pickle.dump(part.numpy(), file)
            parts[index] = part.dtype

    def load() -> Any:
        loaded = list(parts)
        for index, offset in offsets.items():
            file.seek(offset)
            loaded[index] = tf.constant(pickle.load(file), parts[index])
        return tf.nest.pack_sequence_as(structure, loaded, expand_composites=True)

    return load


def read_batches(
    model: keras.Model,
    x: Any,
    y: Any,
    *,
    batch_size: int | None,
    count: int,
    overflow: IO[bytes],
    on_first_batch: Callable[[Any], None],
) -> list[Batch]:
    """Returns the first `count` batches of an epoch, or all of them if there are fewer.

    It runs `fit` with a training function that only collects. So the batches are what the model's
    step gets: converted, split among replicas, and preprocessed if the model overrides `fit`.
    """
    batches: list[Batch] = []
    size = 0

    def collect(iterator: Iterator[Any]) -> dict[str, Any]:
        nonlocal size
        batch = next(iterator)
        if not batches:
            on_first_batch(batch)
        size += _size(batch)
        if size <= MEMORY_LIMIT:
            batches.append(lambda: batch)
        else:
            batches.append(_on_disk(batch, overflow))
        model.stop_training = len(batches) >= count
        return {}

    is_arrays = hasattr(keras.tree.flatten(x)[0], "shape")
    model.train_function = collect
    model.fit(x, y, batch_size=batch_size, shuffle=is_arrays, verbose=0)
    if not batches:
        raise ValueError("`data` has no batches.")
    return batches


def split(batches: list[Batch]) -> tuple[list[Batch], list[Batch]]:
    """Returns the batches to train on, and those to judge by. Very short data serves for both."""
    if len(batches) < FEWEST_TO_SPLIT:
        return batches, batches
    count = min(HELD_OUT_BATCHES, math.ceil(HELD_OUT_SHARE * len(batches)))
    # Evenly spaced, because the data may be sorted. The last batch, often small, is never hit.
    held_out = [index * len(batches) // count for index in range(count)]
    training = [batch for index, batch in enumerate(batches) if index not in held_out]
    return training, [batches[index] for index in held_out]
