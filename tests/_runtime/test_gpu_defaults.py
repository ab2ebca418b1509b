"""`fit` as it runs on one GPU by default: XLA compiles the whole step, and determinism is off.

Expected values come from the paths for CPUs, which other tests compare with references.
"""

import audit
import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_close, seeded

import tf_optim
from tf_optim._utils import devices

pytestmark = [pytest.mark.core, pytest.mark.whole_step]
ROWS = 5000
IDS = np.random.default_rng(0).zipf(1.2, (37, 4)) % ROWS
TARGETS = np.sin(IDS[:, :1])


def trained(create):
    """Returns a model with a table that is large enough for chunks, and two unpacked kernels."""
    layers = [keras.layers.Embedding(ROWS, 64), keras.layers.Flatten()]
    layers += [keras.layers.Dense(256, "tanh") for _ in range(2)]
    model = keras.Sequential([keras.Input((4,), dtype="int32"), *layers, keras.layers.Dense(1)])
    model.set_weights([0.05 * x for x in seeded(model).get_weights()])
    model.compile(create(), "mse")
    model.fit(IDS, TARGETS, batch_size=8, epochs=2, shuffle=False, verbose=0)
    return model


@pytest.fixture
def both(monkeypatch):
    def run(create):
        with audit.as_on_a_gpu():
            model = trained(create)
        assert model.jit_compile
        with monkeypatch.context() as patch, tf.device("CPU:0"):
            patch.setattr(devices, "is_cpu", lambda _: True)
            patch.setattr(keras.Model, "_resolve_auto_jit_compile", lambda _: False)
            return model, trained(create)

    return run


@pytest.mark.grid
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"catch_up": True, "use_ema": True, "ema_momentum": 0.5, "global_clipnorm": 0.1}),
        ("AdamW", {}),
        ("AdamW", {"lazy": True, "clipnorm": 0.1, "lookahead_steps": 3}),
        ("AdamW", {"catch_up": True, "gradient_accumulation_steps": 2, "skip_nonfinite": True}),
        ("Nadam", {"swa_start": 3}),
        ("ScheduleFreeAdamW", {}),
        ("RowWiseAdam", {}),
        ("Lamb", {}),
    ],
    ids=str,
)
def test_the_result_is_a_cpu_s(name, options, both):
    model, expected = both(lambda: getattr(tf_optim, name)(0.002, epsilon=1e-3, **options))
    assert_close(model.get_weights(), expected.get_weights())


@pytest.mark.full
def test_int8_state_gives_a_cpu_s_result_but_for_single_roundings(both):
    model, expected = both(lambda: tf_optim.AdamW(0.002, epsilon=1e-3, state_dtype="int8"))
    for got, wanted in zip(model.get_weights(), expected.get_weights(), strict=True):
        assert np.mean(np.abs(got - wanted) > 1e-5) < 0.01


@pytest.mark.full
def test_int8_state_with_accumulation_and_a_large_layer_that_the_loss_does_not_reach():
    class Unused(keras.Model):
        def __init__(self):
            super().__init__()
            self.used = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
            self.pooler = keras.layers.Dense(768, kernel_initializer="ones")
            self.pooler.build((None, 768))

        def call(self, x):
            return self.used(x)

    with audit.as_on_a_gpu():
        model = Unused()
        model.compile(tf_optim.Adam(0.5, state_dtype="int8", gradient_accumulation_steps=2), "mse")
        with pytest.warns(UserWarning, match="radients"):
            model.fit(np.ones((4, 1)), np.ones((4, 1)), batch_size=2, verbose=0)
    assert_close([model.used.kernel, model.pooler.kernel], [0.5, 1], 1e-4)


@pytest.mark.full
def test_apply_inside_an_open_tape():
    @tf.function
    def step():
        with tf.GradientTape(persistent=True) as tape:
            loss = sum(tf.reduce_sum(x**2) for x in variables)
            optimizer.apply(tape.gradient(loss, variables), variables)

    with audit.as_on_a_gpu():
        variables = [keras.Variable([1.0, 2.0]), keras.Variable([3.0])]
        optimizer = tf_optim.Adam(0.5)
        step()
    assert_close(variables, [[0.5, 1.5], [2.5]], 1e-4)
