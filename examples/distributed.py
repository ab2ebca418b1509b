"""Trains on several devices or machines, with clipping, accumulation and sharded state.

By itself it uses all GPUs, or else two logical CPU devices. `--workers 2` starts two workers on
this machine. On real machines, run it once on each, with the same list of workers and the machine's
own index:

    TF_CONFIG='{"cluster": {"worker": ["host-a:2222", "host-b:2222"]}, "task": {"type": "worker",
    "index": 0}}'
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import socket
import subprocess
import sys

import keras
import real_data
import tensorflow as tf
from train_cnn import compile_classifier, lenet

import tf_optim


def start_workers(count: int, epochs: int) -> int:
    """Returns 0 if all succeed. Only the first one prints its progress."""
    with contextlib.ExitStack() as stack:
        free = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in free]}
    workers = []
    for index in range(count):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        print(f"TF_CONFIG='{config}'", flush=True)
        # They cannot share a GPU.
        environment = {
            **os.environ,
            "TF_CONFIG": config,
            "CUDA_VISIBLE_DEVICES": "",
        }
        command = [sys.executable, __file__, "--epochs", str(epochs)]
        workers.append(
            subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL if index else None)
        )
    return max(abs(worker.wait()) for worker in workers)


def new_strategy(cpus: int) -> tf.distribute.Strategy:
    """It must come before any other TensorFlow operation."""
    if "TF_CONFIG" in os.environ:
        return tf_optim.distribute.MultiWorkerMirroredStrategy()
    if tf.config.list_physical_devices("GPU"):
        return tf_optim.distribute.MirroredStrategy()
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * cpus)
    return tf_optim.distribute.MirroredStrategy([f"CPU:{index}" for index in range(cpus)])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--workers", type=int, help="worker processes to start on this machine's CPU"
    )
    parser.add_argument(
        "--cpus", type=int, default=2, help="logical devices to use where there is no GPU"
    )
    parser.add_argument("--epochs", type=int, default=10)
    arguments = parser.parse_args()
    if arguments.workers:
        sys.exit(start_workers(arguments.workers, arguments.epochs))
    strategy = new_strategy(arguments.cpus)
    (x, y), held_out = real_data.digits()
    # Each worker takes its share of the same batches, so all must shuffle alike.
    batches = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(len(x), seed=0).batch(16)

    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = lenet(x.shape[1:], 10)
        options = {"global_clipnorm": 1.0, "gradient_accumulation_steps": 2, "shard_state": True}
        compile_classifier(
            model, tf_optim.create_optimizer(model, "adamw", lr=2e-3, weight_decay=0.05, **options)
        )
    model.optimizer.summary()
    model.fit(batches, epochs=arguments.epochs, shuffle=False, verbose=2)
    accuracy = model.evaluate(*held_out, verbose=0)[1]
    print(f"Held-out accuracy on {strategy.num_replicas_in_sync} replicas: {accuracy:.2%}")


if __name__ == "__main__":
    main()
