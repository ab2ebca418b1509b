"""The tensor shapes that the dense benchmark updates, and a small transformer."""

from __future__ import annotations

from collections.abc import Callable

import keras

Shapes = list[tuple[int, ...]]


def transformer_shapes(width: int, blocks: int, vocabulary: int) -> Shapes:
    attention = [(width, width), (width,)] * 4
    feed_forward = [(width, 4 * width), (4 * width,), (4 * width, width), (width,)]
    return [(vocabulary, width), *(attention + feed_forward + [(width,)] * 4) * blocks]


def resnet50_shapes() -> Shapes:
    def convolution(size: int, inputs: int, outputs: int) -> Shapes:
        return [(size, size, inputs, outputs), (outputs,), (outputs,)]

    shapes, inputs = convolution(7, 3, 64), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        shapes += convolution(1, inputs, 4 * width)
        for _ in range(blocks):
            shapes += convolution(1, inputs, width) + convolution(3, width, width) + convolution(1, width, 4 * width)
            inputs = 4 * width
    return [*shapes, (2048, 1000), (1000,)]


def small_shapes(count: int) -> Shapes:
    return [(64, 64), (64,)] * (count // 2)


WORKLOADS: dict[str, Callable[[], Shapes]] = {
    "transformer": lambda: transformer_shapes(512, 6, 8192),  # 23 M weights in 97 tensors
    "width 600": lambda: transformer_shapes(600, 5, 7001),  # 26 M in 81, none of them a power of two
    "resnet50": resnet50_shapes,  # 26 M in 161
    "small": lambda: small_shapes(300),  # 0.6 M in 300
    "large": lambda: transformer_shapes(1024, 16, 30000),  # 232 M in 257
}


def language_model(vocabulary: int, length: int, width: int, blocks: int) -> keras.Model:
    """A pre-norm causal transformer."""
    ids = keras.Input((length,), dtype="int32")
    positions = keras.ops.cumsum(keras.ops.ones_like(ids), axis=1) - 1
    x = keras.layers.Embedding(vocabulary, width)(ids) + keras.layers.Embedding(length, width)(positions)
    for _ in range(blocks):
        normed = keras.layers.LayerNormalization()(x)
        x = x + keras.layers.MultiHeadAttention(4, width // 4)(normed, normed, use_causal_mask=True)
        hidden = keras.layers.Dense(4 * width, "relu")(keras.layers.LayerNormalization()(x))
        x = x + keras.layers.Dense(width)(hidden)
    return keras.Model(ids, keras.layers.Dense(vocabulary, name="head")(keras.layers.LayerNormalization()(x)))
