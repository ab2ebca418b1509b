"""The output layer and the depths in models that end in something other than one plain layer."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tf_optim

X = np.ones((2, 4), "float32")


def dense(name, units=4):
    return layers.Dense(units, name=name)


def tower(x, *names):
    for name in names:
        x = dense(name)(x)
    return x


def read(model):
    """For each layer with a matrix, its depth and whether it is a head."""
    plan = tf_optim.create_optimizer(model, "muon", layer_decay=0.5).plan()
    lines = (line for line in plan if line["kind"] in ("kernel", "head"))
    return {line["path"].split("/")[-2]: (line["depth"], line["rule"] == "AdamW") for line in lines}


class Custom(layers.Layer):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, list(parts)

    def call(self, x):
        return self.function(x, *self.parts)


HEAD = (0, True)


@pytest.mark.parametrize("join", [layers.Add, layers.Subtract, layers.Multiply])
def test_a_skip_around_the_network_is_no_block(join):
    x = keras.Input((4,))
    assert read(keras.Model(x, join()([x, tower(x, "a", "b", "c")]))) == {
        "a": (2, False),
        "b": (1, False),
        "c": HEAD,
    }


def test_joined_heads_keep_their_depths():
    x = keras.Input((4,))
    trunk = tower(x, "a")
    model = keras.Model(
        x, layers.Concatenate()([tower(trunk, "b", "c", "box"), tower(trunk, "cls")])
    )
    assert read(model) == {
        "a": (3, False),
        "b": (2, False),
        "c": (1, False),
        "box": HEAD,
        "cls": HEAD,
    }


def test_a_backbone_ends_in_a_block():
    x = y = keras.Input((4,))
    for names in ("ab", "cd"):
        y = y + tower(y, *names)
    assert read(keras.Model(x, y)) == {
        "a": (1, False),
        "b": (1, False),
        "c": (0, False),
        "d": (0, False),
    }


@pytest.mark.parametrize(
    ("make", "heads"),
    [
        (lambda: layers.SpectralNormalization(dense("out")), {"out"}),
        (lambda: Custom(lambda x, a, b: (a(x), b(x)), dense("cls"), dense("box")), {"cls", "box"}),
        (lambda: Custom(lambda x, a, b: b(a(x)), dense("hidden"), dense("out")), {"out"}),
        (
            lambda: Custom(
                lambda x, a, b: b(a(x, x)[:, 0]), layers.MultiHeadAttention(2, 2), dense("out")
            ),
            {"out"},
        ),
        (
            lambda: Custom(
                lambda x, a, b: x + b(a(x, x)), layers.MultiHeadAttention(2, 2), dense("out")
            ),
            set(),
        ),
    ],
)
def test_the_head_inside_another_layer(make, heads):
    x = keras.Input((3, 4))
    assert {
        name for name, (_, head) in read(keras.Model(x, make()(tower(x, "a")))).items() if head
    } == heads


def test_both_directions_of_a_last_recurrent_layer_are_alike():
    model = keras.Sequential([keras.Input((3, 4)), dense("a"), layers.Bidirectional(layers.GRU(2))])
    plan = tf_optim.create_optimizer(model, "muon").plan()
    assert [line["kind"] for line in plan if "kernel" in line["path"]] == ["kernel", *["head"] * 4]


def test_a_module_with_layers_and_a_variable():
    class Net(tf.Module):
        def __init__(self):
            self.a, self.b, self.w = dense("a"), dense("b"), tf.Variable(tf.ones((4, 4)), name="w")

        def __call__(self, x):
            return self.b(self.a(x)) @ self.w

    net = Net()
    net(X)
    assert [line["shape"] for line in tf_optim.create_optimizer(net, "muon").plan()] == [(4, 4)]


def test_a_temperature_of_the_loss_has_the_full_rate():
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.temperature = (
                dense("a"),
                dense("b"),
                self.add_weight((), name="temperature"),
            )

        def call(self, x):
            return self.b(self.a(x))

    model = Net()
    model(X)
    plan = tf_optim.create_optimizer(model, layer_decay=0.5).plan()
    assert [line["depth"] for line in plan if not line["shape"]] == [0]


def test_the_trace_leaves_nothing_in_a_cache():
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.cache, self.seen = dense("a"), dense("b"), {}, {"last": {}}

        def build(self, shape):
            self.a.build(shape)
            self.b.build(self.a.compute_output_shape(shape))

        def call(self, x):
            self.seen["last"]["hidden"] = self.a(x) + self.cache.setdefault("offset", tf.range(4.0))
            return self.b(self.seen["last"]["hidden"])

    net = Net()
    expected, hidden = net(X), net.seen["last"]["hidden"]
    net.cache.clear()
    assert read(net) == {"a": (1, False), "b": HEAD}
    assert net.seen["last"]["hidden"] is hidden
    np.testing.assert_array_equal(net(X), expected)
