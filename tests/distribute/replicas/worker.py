"""A worker of $REPLICAS logical CPUs, or without $TF_CONFIG a lone device:
`worker.py FOLDER TASK...`.

A task is a function of this file, with its arguments after colons. Its result goes into
FOLDER/<worker>.npz.
"""

import json
import os
import signal
import sys

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.distribute.collective_all_reduce_strategy import CollectiveAllReduceExtended

import tf_optim

folder, *tasks = sys.argv[1:]
strategy, name = tf.distribute.get_strategy(), "alone"
if "TF_CONFIG" in os.environ:
    replicas = [tf.config.LogicalDeviceConfiguration()] * int(os.environ["REPLICAS"])
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], replicas)
    # TensorFlow gives a worker a replica for each GPU, but only one without GPUs.
    CollectiveAllReduceExtended._initialize_local_devices = lambda _, resolver, worker: (
        tuple(f"{worker}/device:CPU:{index}" for index in range(len(replicas))),
        "CPU",
    )
    strategy = tf_optim.distribute.MultiWorkerMirroredStrategy()
    assert len(strategy.extended.worker_devices) == len(replicas)
    name = str(json.loads(os.environ["TF_CONFIG"])["task"]["index"])

import fits  # noqa: E402  (the strategy must come before any operation)
import pytest  # noqa: E402
from helpers import make_gradients, make_variables, slots  # noqa: E402
from whole_batches import Case  # noqa: E402


def new_model(case, sharded=True):
    with strategy.scope():
        return fits.new_model(fits.OPTIMIZERS[case](shard_state=bool(sharded)))


def fit(case, sharded=""):
    return fits.run(
        new_model(case, sharded),
        callbacks=[tf_optim.callbacks.OptimizerMonitor()] * (case == "lazy"),
    )


def whole_batch(seed):
    """Alone, it is the reference: one batch, with Keras's optimizer."""
    case = Case(int(seed))
    return np.concatenate(
        [np.ravel(x) for x in (case.expected() if name == "alone" else case.got(strategy))]
    )


def share_of_state():
    model = new_model("lazy")
    model.optimizer.build(model.trainable_variables)
    held = sum(
        copy.numpy().nbytes
        for slot in slots(model.optimizer)
        for copy in strategy.experimental_local_results(slot.value)
    )
    assert held == sum(line["bytes"] for line in model.optimizer.plan())
    if name == "0":
        model.summary(print_fn=lambda *_, **__: None)  # needs no other worker
    return held / (8 * model.count_params())


def with_backup(kill_in=""):
    def kill(batch, logs):
        if kill_in and name == "1" and len(epochs) == int(kill_in) and batch == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    epochs = []
    count = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, _: epochs.append(epoch), on_train_batch_end=kill
    )
    backup = keras.callbacks.BackupAndRestore(f"{folder}/backup_{name}", delete_checkpoint=False)
    return [*fits.run(new_model("accumulation"), 3, [backup, count]), epochs[0]]


def out_of_step():
    model = new_model("lazy")
    model.optimizer.iterations.assign(int(name))
    with pytest.raises(tf.errors.InvalidArgumentError, match="did not load the same state"):
        fits.run(model)
    return 0


def several_steps_per_execution():
    with strategy.scope():
        model = fits.new_model("adam", steps_per_execution=2)
    with pytest.raises(
        ValueError, match="`steps_per_execution=2` does not work on several workers"
    ):
        fits.run(model)
    return 0


def metrics_outside_the_scope():
    model, outside = new_model("lazy"), keras.metrics.MeanAbsoluteError()
    for place, metrics in ((tf.name_scope("outside"), []), (strategy.scope(), [outside])):
        with place:
            model.compile(optimizer="sgd", loss="mse", metrics=metrics)
        with pytest.raises(ValueError, match="Call `compile` inside the scope"):
            fits.run(model)
    return 0


def batch_normalization():
    with strategy.scope():
        return fits.with_an_empty_replica(fits.normalized_model(tf_optim.SGD(0.1)))


def keras_wrapper(do):
    """Keras's LossScaleOptimizer saves and loads its inner optimizer's variables too."""
    with strategy.scope():
        model = fits.new_model(
            keras.optimizers.LossScaleOptimizer(fits.OPTIMIZERS["lazy"](shard_state=True))
        )
        model.optimizer.build(model.trainable_variables)
    if do == "save":
        fits.run(model, 1)
        model.save_weights(f"{folder}/{name}.weights.h5")
    else:
        model.load_weights(f"{folder}/0.weights.h5")
    return fits.run(model, 1)


def narrow_state(state_dtype, sharded=""):
    """Each worker's gradient is the whole one over their number.

    Halfway, another optimizer takes the state over.
    """
    shapes, options = (
        {"dense/kernel": (6, 40)},
        {"state_dtype": state_dtype, "shard_state": bool(sharded)},
    )
    with strategy.scope():
        variables, optimizers = (
            make_variables(shapes),
            [tf_optim.Adam(0.1, **options) for _ in range(2)],
        )
        for optimizer in optimizers:
            optimizer.build(variables)
    for optimizer in optimizers:
        optimizer.set_weights(optimizers[0].get_weights())
        step = tf.function(
            lambda g, own=optimizer: strategy.run(own.apply, ([g], variables)), autograph=False
        )
        for (g,) in make_gradients(2, shapes):
            step(tf.constant(g / strategy.num_replicas_in_sync))
    return variables[0].numpy()


def float16_overflow():
    """The last example reaches the last worker only."""
    keras.mixed_precision.set_global_policy("mixed_float16")
    model, (x, y, _) = new_model("lazy"), fits.data(12, 0)
    keras.mixed_precision.set_global_policy("float32")
    y[:], y[-1] = model.predict(x, verbose=0), np.inf
    model.fit(x, y, batch_size=12, epochs=2, shuffle=False, verbose=0)
    return [
        model.optimizer.dynamic_scale.numpy(),
        *np.concatenate([w.ravel() for w in model.get_weights()]),
    ]


np.savez(
    f"{folder}/{name}.npz",
    **{task: globals()[task.split(":")[0]](*task.split(":")[1:]) for task in tasks},
)
