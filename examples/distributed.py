"""Trains on all GPUs, or else on logical CPU devices, with clipping, accumulation and sharded state."""

from __future__ import annotations

import argparse

import keras
import real_data
import tensorflow as tf
from train_cnn import compile_classifier, lenet

import tf_optim


def devices(cpus: int) -> list[str]:
    if not tf.config.list_physical_devices("GPU"):
        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * cpus)
    return [d.name for d in tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpus", type=int, default=2, help="logical devices to use where there is no GPU")
    parser.add_argument("--epochs", type=int, default=10)
    arguments = parser.parse_args()
    strategy = tf.distribute.MirroredStrategy(devices(arguments.cpus))
    (x, y), held_out = real_data.digits()
    # Whole batches only: Keras weights an uneven last batch wrongly across replicas.
    batches = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(len(x), seed=0)
    batches = batches.batch(8 * strategy.num_replicas_in_sync, drop_remainder=True)

    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = lenet(x.shape[1:], 10)
        options = {"global_clipnorm": 1.0, "gradient_accumulation_steps": 2, "shard_state": True}
        compile_classifier(model, tf_optim.create_optimizer(model, "adamw", lr=2e-3, weight_decay=0.05, **options))
    model.optimizer.summary()
    model.fit(batches, epochs=arguments.epochs, shuffle=False, verbose=2)
    accuracy = (model(held_out[0]).numpy().argmax(1) == held_out[1]).mean()
    print(f"Held-out accuracy on {strategy.num_replicas_in_sync} replicas: {accuracy:.2%}")


if __name__ == "__main__":
    main()
