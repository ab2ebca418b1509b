"""Three small networks before and after one Momentum step.

MindSpore and Keras agree on these figures.
"""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import in_mode

import tf_optim

# The first elements of: the output, then the gradients of the input, kernel, gamma, beta and p.
EXPECTED = {
    "plain": [
        [3.99998, 1.99999, 0.999995, 3.99998, 1],
        [2.059998, 1.079999, 0.599999, 3.599984, 1],
    ],
    "squared": [
        [15.99984, 15.99984, 7.99992, 31.99968, 7.99996, 127.9987],
        [3965.993, 2726.642, 6816.333, -2478.801, -3098.394, -1289.767],
    ],
    "shared": [
        [13.49993, 6.749967, 3.374983, 13.49993, 1, 53.99973],
        [54.91604, 27.50802, 20.76072, -157.1917, 1, -84.64065],
    ],
}


@pytest.mark.grid
@pytest.mark.parametrize("mode", ["eager", "graph", "xla", "mixed"])
@pytest.mark.parametrize("network", EXPECTED)
def test_outputs_and_gradients(network, mode):
    conv = keras.layers.Conv2D(2, 2, use_bias=False, kernel_initializer="ones")
    norm, x = keras.layers.BatchNormalization(epsilon=1e-5), tf.ones((1, 2, 2, 1))
    norm(conv(x))
    p = tf.Variable(0.5 if network == "squared" else 1.5)
    variables = [conv.kernel, norm.gamma, norm.beta, *[p] * (network != "plain")]
    inner = "xla" if mode == "mixed" else "eager"
    block, scale = in_mode(lambda x: norm(conv(x)), inner), in_mode(lambda x: p * x, inner)
    forward = {
        "plain": block,
        "squared": lambda x: (2 * scale(block(x))) ** 2,
        "shared": lambda x: block(scale(scale(scale(x)))),
    }[network]
    optimizer = tf_optim.Momentum(0.1, 0.9)

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            output = tf.nn.relu(forward(x))
        gradients = tape.gradient(output, [x, *variables])
        optimizer.apply(gradients[1:], variables)
        return [tf.reshape(value, [-1])[0] for value in (output, *gradients)]

    step = in_mode(step, "eager" if mode == "mixed" else mode)
    np.testing.assert_allclose([step(x), step(x)], EXPECTED[network], rtol=1e-5)
