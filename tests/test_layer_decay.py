"""Depths are read back from the rates: with a rate of 1 and a decay of 1/2, a depth of d has the rate 2^-d."""

import math

import keras
import numpy as np
import pytest
from keras import layers

import tf_optim


def depths(model, of=None, **options):
    optimizer = tf_optim.create_optimizer(model, lr=1, layer_decay=0.5, **options)
    rates = {id(v): line["learning_rate"] for v, line in zip(model.trainable_variables, optimizer.plan(), strict=True)}
    found = [{-math.log2(rates[id(v)]) for v in layer.trainable_weights} for layer in of or model.layers]
    return [each.pop() if len(each) == 1 else sorted(each) for each in found if each]


def chain(*parts, shape=(4,)):
    return keras.Sequential([keras.Input(shape), *parts])


class Block(layers.Layer):
    def __init__(self, pre_norm=True):
        super().__init__()
        self.parts = block_parts()
        self.pre_norm = pre_norm

    def call(self, x):
        return run_block(self.parts, x, self.pre_norm)


def block_parts():
    attention = layers.MultiHeadAttention(2, 2)
    return [layers.LayerNormalization(), attention, layers.LayerNormalization(), layers.Dense(8), layers.Dense(4)]


def run_block(parts, x, pre_norm):
    norm_1, attention, norm_2, up, down = parts
    if pre_norm:
        normed = norm_1(x)
        x = x + attention(normed, normed)
        return x + down(up(norm_2(x)))
    x = norm_1(x + attention(x, x))
    return norm_2(x + down(up(x)))


class Stack(layers.Layer):
    def __init__(self):
        super().__init__()
        self.blocks = [Block(), Block()]

    def call(self, x):
        return self.blocks[1](self.blocks[0](x))


def test_sequential_with_norms_and_frozen_layers():
    model = chain(
        layers.Dense(4), layers.BatchNormalization(), layers.ReLU(), layers.Dense(4, trainable=False), layers.Dense(1)
    )
    assert depths(model) == [2, 2, 0]


def test_branches_of_a_functional_model_count_from_the_output():
    x = keras.Input((4,))
    long_1, long_2, short, head = (layers.Dense(4) for _ in range(4))
    model = keras.Model(x, head(long_2(long_1(x)) + short(x)))
    assert depths(model, [long_1, long_2, short, head]) == [2, 1, 1, 0]


def test_a_nested_model_counts_all_its_depths():
    x, stem, base, head = keras.Input((4,)), layers.Dense(4), chain(layers.Dense(4), layers.Dense(4)), layers.Dense(1)
    assert depths(keras.Model(x, head(base(stem(x)))), [stem, *base.layers, head]) == [3, 2, 1, 0]


def test_a_subclassed_model_goes_by_the_order_of_its_calls():
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.head, self.stack, self.embed = layers.Dense(1), Stack(), layers.Embedding(5, 4)

        def call(self, x):
            return self.head(self.stack(self.embed(x)))

    model = Model()
    model(np.zeros((1, 3), "int32"))
    assert depths(model, [model.embed, *model.stack.blocks, model.head]) == [3, 2, 1, 0]


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("style", ["layer", "nested_model", "bare_pre_norm", "bare_post_norm"])
def test_a_transformer_block_is_one_depth(style, count):
    ids = keras.Input((3,), dtype="int32")
    parts = [layers.Embedding(5, 4)]
    x = parts[0](ids)
    for _ in range(count):
        block = Block(pre_norm=style != "bare_post_norm")
        inner = keras.Input((3, 4))
        run = {"layer": lambda: block, "nested_model": lambda: keras.Model(inner, block.call(inner))}  # noqa: B023
        x = run.get(style, lambda: block.call)()(x)  # noqa: B023
        parts.append(block)
    parts.append(layers.Dense(5))
    assert depths(keras.Model(ids, parts[-1](x)), parts) == list(range(count + 1, -1, -1))


def test_blocks_can_be_named_and_groups_scale_or_replace_the_rate():
    model = chain(*(layers.Dense(4, name=name) for name in "abcd"))
    assert depths(model, blocks=[["a", model.layers[1]], "c/*", "d"]) == [2, 2, 1, 0]
    assert depths(model, groups=[{"params": "a", "lr_scale": 2}, {"params": "b", "lr": 1}]) == [2, 0, 1, 0]
    with pytest.raises(ValueError, match="needs a model"):
        tf_optim.create_optimizer(model.trainable_variables, layer_decay=0.5)
