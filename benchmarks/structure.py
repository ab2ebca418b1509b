"""The time to read a model's kinds, axes and depths, and how it grows with layers and with groups.

KerasHub's models are included where keras-hub is installed.
"""

from __future__ import annotations

import gc
import importlib.util
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import keras
import timing

import tf_optim

WIDTH = 8


class Block(keras.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.parts = [
            keras.layers.LayerNormalization(),
            keras.layers.Dense(WIDTH),
            keras.layers.Dense(WIDTH),
        ]

    def call(self, x: Any) -> Any:
        return x + self.parts[2](self.parts[1](self.parts[0](x)))


class Subclassed(keras.Model):
    def __init__(self, blocks: int) -> None:
        super().__init__()
        self.blocks = [Block() for _ in range(blocks)]
        self(keras.ops.ones((1, WIDTH)))

    def call(self, x: Any) -> Any:
        for block in self.blocks:
            x = block(x)
        return x


def functional(blocks: int) -> keras.Model:
    """Six variables a block.

    Keras finds a graph by recursion, so the blocks are nested in models of 25.
    """
    parts = []
    for _ in range(blocks // 25):
        x = inputs = keras.Input((WIDTH,))
        for _ in range(25):
            x = Block().call(x)
        parts.append(keras.Model(inputs, x))
    return keras.Sequential([keras.Input((WIDTH,)), *parts])


def real_models() -> Iterator[tuple[str, keras.Model]]:
    for name in ("ResNet152V2", "EfficientNetB7", "EfficientNetV2L", "ConvNeXtXLarge"):
        yield name, getattr(keras.applications, name)(weights=None)
    if importlib.util.find_spec("keras_hub"):
        from keras_hub import models  # noqa: PLC0415

        # The depth of each family's largest model; the width costs nothing.
        yield "Llama, 80 blocks", models.LlamaCausalLM(models.LlamaBackbone(50, 80, 4, 32, 64, 2))
        yield (
            "Mixtral, 56 blocks",
            models.MixtralCausalLM(models.MixtralBackbone(50, 56, 4, 32, 64, 2, 4, top_k=2)),
        )
        yield "T5, 24 + 24 blocks", models.T5Backbone(50, 24, 4, 32, 64)
        yield "ViT, 32 blocks", models.ViTBackbone((16, 16, 3), 4, 32, 4, 32, 64)


def row(name: str, model: keras.Model, groups: Callable[[], Any] = lambda: None) -> list[Any]:
    def read() -> None:
        options = {"layer_decay": 0.9, "layer_decay_min_scale": 0.01}
        tf_optim.create_optimizer(model, "muon", groups=groups(), **options).plan()

    gc.freeze()  # or the collector's passes over the earlier rows' models would be timed too
    return [
        name,
        len(model.trainable_variables),
        statistics.median(timing.seconds(read) for _ in range(7)),
    ]


def main() -> None:
    timing.print_machine()
    rows = [row(*each) for each in real_models()]
    for blocks in (125, 500):
        model = functional(blocks)
        names = [
            layer.name for part in model.layers for layer in part.layers if "norm" in layer.name
        ]
        rows.append(row(f"Functional, {blocks} blocks", model))
        rows.append(
            row(f"The same, {blocks} groups", model, lambda: [{"params": f"{x}/*"} for x in names])  # noqa: B023
        )
    rows += [row(f"Subclassed, {blocks} blocks", Subclassed(blocks)) for blocks in (25, 100)]
    timing.print_table(
        "`create_optimizer` with layer decay, and `plan()`", ["Model", "Variables", "Seconds"], rows
    )


if __name__ == "__main__":
    main()
