"""The tensor shapes that the dense benchmark updates."""

from __future__ import annotations

from collections.abc import Callable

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
            shapes += (
                convolution(1, inputs, width)
                + convolution(3, width, width)
                + convolution(1, width, 4 * width)
            )
            inputs = 4 * width
    return [*shapes, (2048, 1000), (1000,)]


def small_shapes(count: int) -> Shapes:
    return [(64, 64), (64,)] * (count // 2)


def different_shapes(count: int) -> Shapes:
    """Kernels and biases, no two of one shape. 300 have 0.4 M weights."""
    return [shape for i in range(count // 2) for shape in ((20 + i // 2, 16 + i % 60), (16 + i,))]


WORKLOADS: dict[str, Callable[[], Shapes]] = {
    "transformer": lambda: transformer_shapes(512, 6, 8192),  # 23 M weights in 97 tensors
    "width 600": lambda: transformer_shapes(
        600, 5, 7001
    ),  # 26 M in 81, none of them a power of two
    "resnet50": resnet50_shapes,  # 26 M in 161
    "small": lambda: small_shapes(300),  # 0.6 M in 300
    "large": lambda: transformer_shapes(1024, 16, 30000),  # 232 M in 257
}
