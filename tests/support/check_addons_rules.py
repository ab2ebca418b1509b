"""Compares addons_rules.py with TensorFlow Addons, for every case of test_addons.py.

Addons needs an environment of its own, with Python 3.11:

    pip install tensorflow==2.15.1 tensorflow-addons==0.23.0
    python tests/check_addons_rules.py
"""

from types import SimpleNamespace

import addons_cases as cases
import numpy as np
import tensorflow as tf
import tensorflow_addons as tfa
from addons_rules import Sparse

TOLERANCE = 1e-5  # Addons keeps its hyperparameters in float32


def real_version(call, variables):
    def falling(first):
        return tf.keras.optimizers.schedules.ExponentialDecay(first, 1, 0.9)

    def layer(paths):
        return SimpleNamespace(weights=[variables[path] for path in paths])

    names = {**vars(tfa.optimizers), **cases.VALUES, "falling": falling}
    names["Adam"] = tf.keras.optimizers.legacy.Adam
    if variables:
        names.update(body=layer(cases.BODY), head=layer(cases.HEAD))
    return eval(call, names)


def as_tensor(g, shape):
    if isinstance(g, Sparse):
        return tf.IndexedSlices(tf.constant(g.values, "float32"), tf.constant(g.ids), shape)
    return tf.constant(g, "float32")


def run(case):
    variables = {}
    for path, w in cases.initial_weights().items():
        variables[path] = tf.Variable(w, name=path, dtype="float32")
    optimizer = real_version(case.theirs, variables)
    for step in cases.gradients():
        pairs = [(as_tensor(step[path], tf.shape(w)), w) for path, w in variables.items()]
        optimizer.apply_gradients(pairs)
    results = [w.numpy() for w in variables.values()]
    if case.averages:
        optimizer.assign_average_vars(list(variables.values()))
        results.extend(w.numpy() for w in variables.values())
    return results


def main():
    differences = {}
    for case in cases.CASES:
        pairs = zip(run(case), cases.expected(case), strict=True)
        differences[case.theirs] = np.max([np.abs(real - stated).max() for real, stated in pairs])
    for call in cases.SCHEDULES:
        real = real_version(call, {})
        stated = cases.numpy_version(call)
        differences[call] = np.max([abs(real(float(i)) - stated(i)) for i in range(cases.STEPS)])
    for call, difference in differences.items():
        print(f"{difference:.1e}  {call}")
    assert all(difference < TOLERANCE for difference in differences.values())


if __name__ == "__main__":
    main()
