"""Fine-tunes DistilBERT to tell which package of Python's standard library a docstring comes from.

It trains with layer decay and a warm-up, stops after the first epoch, and resumes from a checkpoint in a new model.
It needs `pip install ".[hub]"`, and downloads the pretrained model (270 MB) from Hugging Face.
"""

from __future__ import annotations

import argparse
import ast
import tempfile
from pathlib import Path

import keras
import keras_hub
import numpy as np
import real_data
import tensorflow as tf

import tf_optim

PRESET = "hf://distilbert/distilbert-base-uncased"
PACKAGES = ("asyncio", "email", "importlib", "logging", "unittest")
EPOCHS, BATCH, TOKENS = 3, 16, 32


def docstrings() -> tuple[real_data.Split, real_data.Split]:
    """Every fifth of a fixed shuffle is held out."""
    labels = {}
    for path, source in real_data.standard_library().items():
        if (package := path.split("/")[0]) in PACKAGES:
            for node in ast.walk(ast.parse(source)):
                if isinstance(node, ast.FunctionDef | ast.ClassDef) and (text := ast.get_docstring(node)):
                    labels[" ".join(text.split()[:TOKENS])] = PACKAGES.index(package)
    order = np.random.default_rng(0).permutation(len(labels))
    x, y, cut = np.array(list(labels))[order], np.array(list(labels.values()))[order], len(labels) // 5
    return (x[cut:], y[cut:]), (x[:cut], y[:cut])


def new_model(lora_rank: int | None, steps_per_epoch: int) -> keras.Model:
    model = keras_hub.models.TextClassifier.from_preset(PRESET, num_classes=len(PACKAGES), preprocessor=None)
    if lora_rank:
        model.backbone.enable_lora(lora_rank)
    peak = 2e-3 if lora_rank else 2e-4  # of the head
    schedule = tf_optim.schedules.create_schedule(
        "cosine_decay", peak, steps_per_epoch=steps_per_epoch, num_epochs=EPOCHS, warmup_steps=steps_per_epoch // 2
    )
    optimizer = tf_optim.create_optimizer(
        model, "adamw", schedule, weight_decay=0.01, layer_decay=0.8, global_clipnorm=1.0
    )
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
    return model


def checkpoint(model: keras.Model) -> tf.train.Checkpoint:
    """Not `save_weights`: it merges LoRA's factors into the kernels and loads them as zeros, which never train."""
    return tf.train.Checkpoint(weights=model.trainable_variables, optimizer=model.optimizer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lora", type=int, metavar="RANK", help="train only the head and LoRA factors of this rank")
    arguments = parser.parse_args()

    keras.utils.set_random_seed(0)
    tokenize = keras_hub.models.TextClassifierPreprocessor.from_preset(PRESET, sequence_length=TOKENS)
    (x, y), held_out = ((tokenize(texts.tolist()), labels) for texts, labels in docstrings())
    steps_per_epoch = -(-len(y) // BATCH)

    model = new_model(arguments.lora, steps_per_epoch)
    model.optimizer.summary()
    model.fit(x, y, BATCH, epochs=1, verbose=2)
    print(f"Held-out accuracy after one epoch: {model.evaluate(*held_out, verbose=0)[1]:.2%}")

    with tempfile.TemporaryDirectory() as folder:
        path = checkpoint(model).write(str(Path(folder) / "run"))
        model = new_model(arguments.lora, steps_per_epoch)
        checkpoint(model).read(path).assert_existing_objects_matched()
    step = int(model.optimizer.iterations)
    print(f"Held-out accuracy when resumed at step {step}: {model.evaluate(*held_out, verbose=0)[1]:.2%}")

    model.fit(x, y, BATCH, epochs=EPOCHS, initial_epoch=step // steps_per_epoch, verbose=2)
    print(f"Held-out accuracy at the end: {model.evaluate(*held_out, verbose=0)[1]:.2%}")


if __name__ == "__main__":
    main()
