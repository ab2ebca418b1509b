"""Fine-tunes an ImageNet ResNet-18 from KerasHub on handwritten digits, with layer decay and a
warm-up.

It stops after the first epoch, and resumes from a checkpoint in a new model. It needs
`pip install ".[hub]"`, and downloads the pretrained weights (47 MB) from Hugging Face.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import keras
import keras_hub
import numpy as np
import real_data
import tensorflow as tf

import tf_optim

PRESET = "hf://timm/resnet18.a1_in1k"
EPOCHS, BATCH, PIXELS = 4, 32, 32
# Of ImageNet's colours.
MEAN, DEVIATION = (
    np.float32([0.485, 0.456, 0.406]),
    np.float32([0.229, 0.224, 0.225]),
)


def like_imagenet(images: np.ndarray) -> np.ndarray:
    return (tf.image.resize(images, (PIXELS, PIXELS)).numpy() - MEAN) / DEVIATION


def new_model(lora_rank: int | None, steps_per_epoch: int) -> keras.Model:
    backbone = keras_hub.models.Backbone.from_preset(PRESET)
    for layer in backbone.layers if lora_rank else ():
        if isinstance(layer, keras.layers.Conv2D):
            layer.enable_lora(lora_rank)
    model = keras_hub.models.ResNetImageClassifier(backbone, num_classes=10, preprocessor=None)
    schedule = tf_optim.schedules.create_schedule(
        "cosine_decay",
        1e-2,
        steps_per_epoch=steps_per_epoch,
        num_epochs=EPOCHS,
        warmup_steps=steps_per_epoch // 2,
    )
    optimizer = tf_optim.create_optimizer(
        model, "adamw", schedule, weight_decay=0.05, layer_decay=0.8, global_clipnorm=1.0
    )
    model.compile(
        optimizer,
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    return model


def checkpoint(model: keras.Model) -> tf.train.Checkpoint:
    """Not `save_weights`: it merges LoRA's factors into the kernels and loads them as zeros, which
    get no gradient.
    """
    return tf.train.Checkpoint(weights=model.weights, optimizer=model.optimizer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--lora",
        type=int,
        metavar="RANK",
        help="freeze the convolutions, and train factors of this rank",
    )
    arguments = parser.parse_args()

    keras.utils.set_random_seed(0)
    (x, y), held_out = ((like_imagenet(images), labels) for images, labels in real_data.digits())
    steps_per_epoch = -(-len(y) // BATCH)

    model = new_model(arguments.lora, steps_per_epoch)
    model.optimizer.summary()
    # A KerasHub task cannot shuffle arrays.
    model.fit(x, y, BATCH, epochs=1, shuffle=False, verbose=2)
    print(f"Held-out accuracy after one epoch: {model.evaluate(*held_out, verbose=0)[1]:.2%}")

    with tempfile.TemporaryDirectory() as folder:
        path = checkpoint(model).write(str(Path(folder) / "run"))
        model = new_model(arguments.lora, steps_per_epoch)
        checkpoint(model).read(path).assert_existing_objects_matched()
    step = int(model.optimizer.iterations)
    print(
        f"Held-out accuracy when resumed at step {step}: "
        f"{model.evaluate(*held_out, verbose=0)[1]:.2%}"
    )

    model.fit(
        x, y, BATCH, epochs=EPOCHS, initial_epoch=step // steps_per_epoch, shuffle=False, verbose=2
    )
    print(f"Held-out accuracy at the end: {model.evaluate(*held_out, verbose=0)[1]:.2%}")


if __name__ == "__main__":
    main()
