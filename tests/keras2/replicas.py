"""Trains under a strategy, and compares with Keras 2's optimizer on one device.

test_strategies.py runs it with two logical CPUs, and as each of two workers.
"""

import os
import sys

import numpy as np
import tensorflow as tf
import tf_keras
from helpers import assert_close
from keras2_models import OwnStep, ids_and_targets, table_model, train, trained

from tf_optim import keras2

HAS_WORKERS = "TF_CONFIG" in os.environ
if HAS_WORKERS:
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
else:
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
DATA = ids_and_targets(63)  # the replicas get 2 and 1 of the last batch


def on_replicas(build, create, loss="mse"):
    with strategy.scope():
        model = build()
        model.compile(create(), loss)
    return model


def check_fit(build, create, loss="mse", **options):
    expected = build()
    expected.compile(tf_keras.optimizers.Adam(0.01, epsilon=1e-3), loss)
    model = on_replicas(build, create, loss)
    logs = [train(run, 2, DATA, **options).history for run in (model, expected)]
    assert_close(model.get_weights(), expected.get_weights())
    assert_close(logs[0].values(), logs[1].values())
    return model


def adam(**options):
    return lambda: keras2.Adam(0.01, epsilon=1e-3, **options)


def regularized():
    penalty = tf_keras.regularizers.L2(0.01)
    return table_model(embeddings_regularizer=penalty, activity_regularizer=penalty)


def own_loss(targets, outputs):
    if tf.size(targets) < 0:  # this needs AutoGraph
        outputs = -outputs
    return tf.reduce_mean(tf.abs(targets - outputs))


def check_resuming(model, name):
    path = os.path.join(sys.argv[1], f"{os.getpid()}{name}")
    model.save(path)
    with strategy.scope():
        loaded = tf_keras.models.load_model(path)
    for run in (model, loaded):
        train(run, 1, DATA)
    assert_close(loaded.get_weights(), model.get_weights(), 1e-6)


def check_summed_gradients():
    with strategy.scope():
        weight = tf.Variable([0.0])
        optimizer = keras2.SGD(1.0)

    def step():
        gradient = tf.cast(tf.distribute.get_replica_context().replica_id_in_sync_group, "float32")
        pairs = optimizer.aggregate_gradients([(gradient[None] + 1, weight)])
        optimizer.apply_gradients(pairs, skip_gradients_aggregation=True)

    tf.function(lambda: strategy.run(step))()
    np.testing.assert_array_equal(weight.numpy(), [-3.0])


check_summed_gradients()
check_fit(OwnStep, adam(catch_up=True, shard_state=True))
model = check_fit(table_model, adam(catch_up=True), validation_data=DATA)
if not HAS_WORKERS:
    for name in (".keras", "_saved"):
        check_resuming(model, name)
    check_fit(regularized, adam(), tf_keras.losses.MeanSquaredError("sum"))
    check_fit(table_model, adam(), own_loss)
    check_fit(table_model, lambda: keras2.LossScaleOptimizer(adam(catch_up=True)()))
    assert trained(keras2.Adam()).optimizer.iterations.numpy() == 16
print("all agree")
