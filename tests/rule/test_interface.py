"""What saved files and users' classes rely on: keys, paths, and every hook of a rule."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_close, compiled, fit, named, run_python, small_model, train

import tf_optim
from tf_optim import arguments, registry
from tf_optim import rule as rules

pytestmark = pytest.mark.core


def test_the_keys_of_the_plan_and_of_the_monitor_s_logs():
    model = compiled(small_model(), tf_optim.Adam())
    logs = fit(model, callbacks=[tf_optim.callbacks.OptimizerMonitor()]).history
    assert set(logs) >= {"default/learning_rate", "default/gradient_norm", "default/update_ratio"}
    assert set(logs) >= {"clipped_share", "skipped_steps"}
    released = {
        "path": model.weights[0].path,
        "shape": (3, 3),
        "dtype": "float32",
        "weights": 9,
        "group": "default",
        "rule": "Adam",
        "learning_rate": 0.001,
        "weight_decay": 0.0,
        "weight_decay_mode": "decoupled",
        "lazy": False,
        "state": ["momentum", "velocity"],
        "split": (1, 1),
        "devices": ["CPU:0"],
        "bytes": 72,
        "bytes_by_device": {"CPU:0": 72},
    }
    assert {key: model.optimizer.plan()[0][key] for key in released} == released


def test_the_paths_of_variables_which_a_state_tree_has_for_keys():
    optimizer = tf_optim.Prodigy(name="mine", use_ema=True, gradient_accumulation_steps=2)
    optimizer.build([named("dense/bias", [1.0])])
    slots = (
        "momentum velocity gradient_sum origin started average average_started gradient_accumulator"
    )
    released = [
        "iteration",
        "learning_rate",
        "d",
        "r",
        *(f"dense_bias_{slot}" for slot in slots.split()),
    ]
    paths = [f"mine/{name}" for name in released]
    assert [variable.path for variable in optimizer.variables if variable.path in paths] == paths


EXTENSION = '''
import tensorflow as tf

from tf_optim import Optimizer
from tf_optim.arguments import DECAY
from tf_optim.rule import Rule, keeps
from tf_optim.registry import register


def signum(w, g, s, h):
    """m ← βm + (1-β)g;  w ← w - lr·sign(m)."""
    m = h.beta.average(s["momentum"], g)
    return w - h.lr * tf.sign(m), {"momentum": m}


@register("newer")
class Signum(Optimizer):
    rule = Rule(signum, keeps("momentum"))
    ranges = {"beta": DECAY}

    def __init__(self, learning_rate=1e-3, beta=0.9, **kwargs):
        super().__init__(learning_rate, beta=beta, **kwargs)


w = tf.Variable([1.0, 1.0])
Signum(0.25, lazy=True).apply([tf.IndexedSlices(tf.constant([3.0]), tf.constant([1]))], [w])
print(w.numpy().tolist())

import keras, tf_optim
name = type(tf_optim.create_optimizer([w], "signum")).__name__
print(name, "Signum" in tf_optim.list_optimizers(lazy=True))
print(keras.saving.get_registered_object("tf_optim>Signum") is Signum)
'''


@pytest.mark.full
def test_the_manual_s_own_algorithm():
    assert run_python("-c", EXTENSION).splitlines()[-3:] == ["[1.0, 0.75]", "Signum True", "True"]


def test_a_rule_that_uses_every_hook():
    def update(w, g, s, h):
        step = h.lr * h.doubled * h.sign * g / h.next_total + h.lr * h.weight_decay * w
        return w - step * s["boost"], {rules.REFRESH_IN: s[rules.REFRESH_IN] - 1}

    class Everything(tf_optim.Optimizer):
        rule = rules.Rule(
            update=update,
            slots=lambda h, shape: [
                rules.scalar_slot("boost"),
                rules.scalar_slot(rules.REFRESH_IN),
            ],
            derive=lambda h: {"doubled": 2 * h.gain},
            specialize=lambda h, role: {"sign": -1.0 if role.is_bias_or_norm else 1.0},
            rowwise=False,
            zero_gradient_is_noop=lambda slots: False,
            decays_inside=True,
            steps=True,
            reduction=rules.GlobalReduction(
                initial=lambda h: {"total": 0.0},
                measure=lambda w, g, s, h: [tf.reduce_sum(g)],
                combine=lambda sums, h: {"total": h.total + sums[0]},
                settings=(),
            ),
            refresh=lambda g, s, h: {
                "boost": s["boost"] + 1,
                rules.REFRESH_IN: 2 * tf.ones_like(h.t),
            },
            evaluate=lambda w, s, h: (w + 10, {}),
            evaluate_writes=(),
            resume=lambda w, s, h: (w - 10, {}),
            offsets=(),
        )
        ranges = {"gain": arguments.POSITIVE}

    optimizer, variables = (
        Everything(0.5, gain=1.0),
        [named("a/kernel", [[0.0]]), named("a/bias", [0.0])],
    )
    # The total is 4, 8 and 12, and the boost 1, 1 and 2.
    moved = 1 / 4 + 1 / 8 + 2 / 12
    assert_close(
        train(optimizer, variables, [[np.float32([[1]]), np.float32([3])]] * 3),
        [[[-moved]], [3 * moved]],
    )
    with optimizer.averaged_weights():
        assert_close(variables, [[[10 - moved]], [10 + 3 * moved]])


def test_a_subclass_that_only_changes_defaults_shares_its_parent_s_state():
    class Quick(tf_optim.Adam):
        defaults = {"lazy": True}

        def __init__(self, **kwargs):
            super().__init__(**{"learning_rate": 0.1, **kwargs})

    quick, plain = Quick(), tf_optim.Adam(0.1)
    train(quick, [named("w", 1.0)], [[1.0]])
    plain.set_weights(quick.get_weights())
    assert (int(plain.iterations), quick.lazy, isinstance(quick, keras.optimizers.Optimizer)) == (
        1,
        True,
        True,
    )


def test_a_class_with_betas_of_its_own_gets_them_from_the_factory(monkeypatch):
    class TorchLike(tf_optim.Adam):
        def __init__(self, learning_rate, betas=(0.9, 0.999), **kwargs):
            super().__init__(learning_rate, beta_1=betas[0], beta_2=betas[1], **kwargs)

    monkeypatch.setitem(registry.REGISTRY, "torchlike", None)  # so that it is removed again
    del registry.REGISTRY["torchlike"]
    registry.register("newer")(TorchLike)
    assert tf_optim.create_optimizer([named("w", 1.0)], "torchlike", betas=(0.5, 0.6)).beta_2 == 0.6
