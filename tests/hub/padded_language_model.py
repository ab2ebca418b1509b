"""A small GPT-2 on sequences of very different lengths.

As a program, it compares two replicas with one device.
"""

import keras
import numpy as np
import tensorflow as tf
from helpers import assert_close, seeded
from keras_hub import models

import tf_optim

LENGTHS = [12, 11, 2, 1, 7, 12, 1, 2, 3, 1, 1]


def trained(reduction, micro_batches=None, strategy=None):
    """The weights after two updates.

    Without `micro_batches`, from Keras's optimizer on the whole batch.
    """
    mask = np.arange(12) < np.array(LENGTHS)[:, None]
    ids = np.random.default_rng(0).integers(1, 50, (len(LENGTHS), 13), "int32")
    with (strategy or tf.distribute.get_strategy()).scope():
        backbone = models.GPT2Backbone(50, 2, 2, 16, 32, dropout=0.0, max_sequence_length=12)
        model = seeded(models.GPT2CausalLM(backbone, preprocessor=None))
        library = tf_optim if micro_batches else keras.optimizers
        optimizer = library.SGD(0.1, gradient_accumulation_steps=micro_batches)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction=reduction)
        model.compile(optimizer, loss, jit_compile=False)
    inputs = {"token_ids": ids[:, :-1] * mask, "padding_mask": mask}
    size = -(-len(LENGTHS) // (micro_batches or 1))
    model.fit(
        inputs,
        ids[:, 1:],
        sample_weight=mask.astype("f"),
        batch_size=size,
        epochs=2,
        shuffle=False,
        verbose=0,
    )
    return model.get_weights()


if __name__ == "__main__":
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    replicas = tf_optim.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    assert_close(
        trained("mean_with_sample_weight", 3, replicas), trained("mean_with_sample_weight")
    )
    print("equal")
