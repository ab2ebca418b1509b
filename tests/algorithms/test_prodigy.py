"""Prodigy against runs recorded from its authors' package, prodigyopt 1.1.2, in float64.

The gradient of a step is `w - target`: that of a quadratic whose minimum moves at random. The
learning rate warms up for ten steps.
"""

import json

import numpy as np
import pytest
import tensorflow as tf
from helpers import TESTS, assert_close, named

import tf_optim

RECORD = json.loads((TESTS / "data" / "prodigyopt.json").read_text())


@pytest.mark.parametrize("case", RECORD["cases"], ids=lambda case: str(case["kwargs"]))
def test_the_estimate_and_the_weights_are_those_of_prodigyopt(case):
    optimizer = tf_optim.Prodigy(RECORD["rates"], **case["kwargs"], jit_compile=False)
    kernel = named("dense/kernel", RECORD["initial"][0], "float64")
    bias = named("dense/bias", RECORD["initial"][1], "float64")
    estimates = []
    for kernel_target, bias_target in RECORD["targets"]:
        gradients = [kernel.numpy() - kernel_target, bias.numpy() - bias_target]
        optimizer.apply([tf.constant(gradient) for gradient in gradients], [kernel, bias])
        estimates.append(float(optimizer.d))
    np.testing.assert_allclose(estimates, case["d"], rtol=1e-6)
    assert_close([kernel, bias], case["weights"], 1e-6)


def test_a_config_from_before_the_argument_keeps_the_bias_correction():
    config = tf_optim.Prodigy().get_config()
    del config["use_bias_correction"]
    assert tf_optim.Prodigy.from_config(config).use_bias_correction is True
