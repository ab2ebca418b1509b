"""The vectors computed by MindSpore, Caffe2, mindcv, torch, timm and optax."""

import json

import numpy as np
import pytest
import tensorflow as tf
from helpers import TESTS, named, slices

import tf_optim

pytestmark = pytest.mark.core


def cases(name):
    found = json.loads((TESTS / "data" / f"{name}.json").read_text())
    return pytest.mark.parametrize("case", found, ids=[case["id"] for case in found])


def check(variables, expected, case):
    for name, value in expected.items():
        np.testing.assert_allclose(
            variables[name].numpy(), value, err_msg=name, **case["tolerance"]
        )


@cases("ops")
def test_op(case):
    variables = {
        name: tf.Variable(value, dtype=tf.float32) for name, value in case["initial"].items()
    }
    for step in case["steps"]:
        grad = (
            slices(step["indices"], step["grad"])
            if "indices" in step
            else tf.constant(step["grad"], tf.float32)
        )
        settings = {**case["kwargs"], **step.get("kwargs", {})}
        result = getattr(tf_optim.ops, case["call"])(
            **{"var": None, **variables}, grad=grad, **settings
        )
        check(variables, step["expected"], case)
        if "returns" in step:
            np.testing.assert_allclose(result, step["returns"], **case["tolerance"])


@pytest.mark.grid
@cases("factory")
def test_factory(case):
    variables = {path: named(path, value) for path, value in case["initial"].items()}
    groups = [
        {
            key: [variables[path] for path in value] if "params" in key else value
            for key, value in group.items()
        }
        for group in case.get("groups", ())
    ]
    optimizer = tf_optim.create_optimizer(groups or list(variables.values()), **case["kwargs"])
    for step in case["steps"]:
        optimizer.apply([tf.constant(step["grads"][path]) for path in variables])
    check(variables, step["expected"], case)


@pytest.mark.grid
@cases("algorithms")
def test_algorithm(case):
    variables = {path: named(path, value) for path, value in case["initial"].items()}
    optimizer = getattr(tf_optim, case["call"])(**case["kwargs"])
    for step in case["steps"]:
        optimizer.apply(
            [tf.constant(step["grads"][path]) for path in variables], list(variables.values())
        )
        check(variables, step.get("expected", {}), case)
        extra = step.get("extra", {})
        if "eval" in extra:
            with optimizer.averaged_weights():
                check(variables, extra["eval"], case)
        if "estim_lr" in extra:
            np.testing.assert_allclose(optimizer.d.numpy(), extra["estim_lr"], rtol=1e-4)
