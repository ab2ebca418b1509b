"""Custom loops under TensorFlow's own class, on a worker or alone:
`worker_loop.py FOLDER kill|resume|alone`.
"""

import json
import os
import signal
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

folder, phase = sys.argv[1:]
strategy = (
    tf.distribute.get_strategy()
    if phase == "alone"
    else tf.distribute.MultiWorkerMirroredStrategy()
)
name = phase if phase == "alone" else str(json.loads(os.environ["TF_CONFIG"])["task"]["index"])

from helpers import seeded, small_data, small_model  # noqa: E402  (the strategy must come before any operation)

import tf_optim  # noqa: E402


def run(stop, restore=False, kill=False):
    with strategy.scope():
        model = seeded(
            keras.Sequential(
                [
                    keras.Input((), dtype="int32"),
                    keras.layers.Embedding(9, 3),
                    keras.layers.Dense(1),
                ]
            )
        )
        optimizer = tf_optim.AdamW(
            0.05,
            lazy=True,
            shard_state=True,
            global_clipnorm=0.5,
            gradient_accumulation_steps=2,
            skip_nonfinite=True,
        )
    checkpoint = tf.train.Checkpoint(model=model, optimizer=optimizer)
    if restore:
        checkpoint.read(f"{folder}/0/checkpoint").expect_partial()
    start = 2 * int(optimizer.iterations)

    def replica_step(ids, targets):
        index, count = (
            tf.distribute.get_replica_context().replica_id_in_sync_group,
            strategy.num_replicas_in_sync,
        )
        ids, targets = (tf.reshape(x, (count, -1))[index] for x in (ids, targets))
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((model(ids)[:, 0] - targets) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    step = tf.function(lambda *batch: strategy.run(replica_step, batch))
    for i in range(start, stop):
        rng = np.random.default_rng(i)
        step(
            tf.constant(rng.integers(9, size=4), tf.int32),
            tf.constant(rng.normal(size=4), tf.float32),
        )
        if kill and i == 3:
            checkpoint.write(f"{folder}/{name}/checkpoint")
        if kill and i == 5 and name == "1":
            os.kill(os.getpid(), signal.SIGKILL)
    step(tf.range(4), tf.constant([0, 0, 0, np.inf]))  # reaches the second worker only
    assert int(optimizer.skipped_steps) == 1
    return start, np.concatenate([w.ravel() for w in model.get_weights()])


def fit():
    with strategy.scope():
        model = small_model()
        model.compile(optimizer=tf_optim.Adam(0.05), loss="mse")
    batches = strategy.experimental_distribute_dataset(
        tf.data.Dataset.from_tensor_slices(small_data()).batch(4)
    )
    step = tf.function(lambda batch: strategy.run(model.train_step, args=(batch,)))
    for batch in batches:
        step(batch)
    return np.concatenate([w.ravel() for w in model.get_weights()])


if phase == "kill":
    run(10, kill=True)
results = {"unbroken": run(10)[1], "fit": fit()}
if phase == "resume":
    results["resumed_from"], results["resumed"] = run(10, restore=True)
    with strategy.scope(), pytest.warns(UserWarning, match="tf_optim.distribute"):
        small_model().compile(tf_optim.Adam(), "mse")
np.savez(f"{folder}/{name}.npz", **results)
