"""Depths are read back from the rates: with a rate of 1 and a decay of 1/2, a depth of d has the
rate 2^-d.
"""

import gc
import math
import re
import warnings
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_close, assert_same, compiled, fit, train, values
from keras import layers

import tf_optim

pytestmark = pytest.mark.core


def depths(model, of=None, **options):
    optimizer = tf_optim.create_optimizer(model, lr=1, layer_decay=0.5, **options)
    rates = {
        id(v): line["learning_rate"]
        for v, line in zip(model.trainable_variables, optimizer.plan(), strict=True)
    }
    found = [
        {-math.log2(rates[id(v)]) for v in layer.trainable_weights} for layer in of or model.layers
    ]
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
    return [
        layers.LayerNormalization(),
        attention,
        layers.LayerNormalization(),
        layers.Dense(8),
        layers.Dense(4),
    ]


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
        layers.Dense(4),
        layers.BatchNormalization(),
        layers.ReLU(),
        layers.Dense(4, trainable=False),
        layers.Dense(1),
    )
    assert depths(model) == [2, 2, 0]


def test_branches_of_a_functional_model_count_from_the_output():
    x = keras.Input((4,))
    long_1, long_2, short, head = (layers.Dense(4) for _ in range(4))
    model = keras.Model(x, head(long_2(long_1(x)) + short(x)))
    assert depths(model, [long_1, long_2, short, head]) == [2, 1, 1, 0]


def test_a_nested_model_counts_all_its_depths():
    x, stem, base, head = (
        keras.Input((4,)),
        layers.Dense(4),
        chain(layers.Dense(4), layers.Dense(4)),
        layers.Dense(1),
    )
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
        run = {
            "layer": lambda: block,  # noqa: B023
            "nested_model": lambda: keras.Model(inner, block.call(inner)),  # noqa: B023
        }
        x = run.get(style, lambda: block.call)()(x)  # noqa: B023
        parts.append(block)
    parts.append(layers.Dense(5))
    assert depths(keras.Model(ids, parts[-1](x)), parts) == list(range(count + 1, -1, -1))


def test_blocks_can_be_named_and_groups_scale_or_replace_the_rate():
    model = chain(*(layers.Dense(4, name=name) for name in "abcd"))
    assert depths(model, blocks=[["a", model.layers[1]], "c/*", "d"]) == [2, 2, 1, 0]
    assert depths(model, groups=[{"params": "a", "lr_scale": 2}, {"params": "b", "lr": 1}]) == [
        2,
        0,
        1,
        0,
    ]
    with pytest.raises(ValueError, match="needs a model"):
        tf_optim.create_optimizer(model.trainable_variables, layer_decay=0.5)


def residual(x, parts):
    y = x
    for part in parts:
        y = part(y)
    return x + y


def conv_parts():
    return [layers.Conv2D(2, 3, padding="same"), layers.BatchNormalization(), layers.Conv2D(2, 1)]


class Residual(layers.Layer):
    def __init__(self):
        super().__init__()
        self.parts = conv_parts()

    def call(self, x):
        return residual(x, self.parts)


class ResidualModel(Residual, keras.Model):
    pass


class Stage(layers.Layer):
    def __init__(self):
        super().__init__()
        self.second, self.first = Residual(), Residual()

    def call(self, x):
        return self.second(self.first(x))


def subclassed(call, shapes=((2, 4),), dtype="float32", **parts):
    class Model(keras.Model):
        def call(self, inputs):
            return call(self, inputs)

    model, inputs = Model(), [np.ones(shape, dtype) for shape in shapes]
    for name, part in parts.items():
        setattr(model, name, part)
    model(inputs[0] if len(inputs) == 1 else inputs)
    return model


@pytest.mark.parametrize("outer", ["functional", "subclassed"])
@pytest.mark.parametrize("style", ["bare", "layers", "models", "stage"])
def test_a_residual_block_is_one_depth(style, outer):
    stem, pool, head, stage = (
        layers.Conv2D(2, 3),
        layers.GlobalAveragePooling2D(),
        layers.Dense(1),
        Stage(),
    )
    blocks = (
        [ResidualModel(), ResidualModel()] if style == "models" else [stage.first, stage.second]
    )
    held = {"bare": [part for block in blocks for part in block.parts], "stage": stage}.get(
        style, blocks
    )

    def call(x):
        x = stem(x)
        for block in [stage] if style == "stage" else blocks:
            x = block.call(x) if style == "bare" else block(x)
        return head(pool(x))

    if outer == "functional":
        model = keras.Model(x := keras.Input((4, 4, 1)), call(x))
    else:
        model = subclassed(lambda _, x: call(x), [(1, 4, 4, 1)], head=head, blocks=held, stem=stem)
    assert depths(model, [stem, *blocks, head]) == [3, 2, 1, 0]


def test_a_long_skip_connection_joins_nothing():
    x, stem, blocks, head = (
        keras.Input((4, 4, 2)),
        layers.Conv2D(2, 1),
        [Residual(), Residual()],
        layers.Conv2D(1, 1),
    )
    y = stem(x)
    model = keras.Model(x, head(y + blocks[1].call(blocks[0].call(y))))
    assert depths(model, [stem, *blocks, head]) == [3, 2, 1, 0]


def test_parallel_inputs_are_one_depth():
    ids, tables = (
        [keras.Input((3,), dtype="int32") for _ in range(3)],
        [layers.Embedding(5, 4) for _ in range(3)],
    )
    norm, block, head = layers.LayerNormalization(), Block(), layers.Dense(1)
    x = tables[0](ids[0]) + tables[1](ids[1]) + tables[2](ids[2])
    assert depths(keras.Model(ids, head(block(norm(x)))), [*tables, norm, block, head]) == [
        2,
        2,
        2,
        2,
        1,
        0,
    ]


def test_an_encoder_lies_before_its_decoder_and_a_shared_table_before_both():
    source, target = keras.Input((3,), dtype="int32"), keras.Input((3,), dtype="int32")
    table, encoder, head = layers.Embedding(5, 4), Stack(), layers.Dense(5)
    memory, x, decoder = encoder(table(source)), table(target), []
    for _ in range(2):
        own, cross, *dense = parts = [
            *(layers.MultiHeadAttention(2, 2) for _ in "ab"),
            layers.Dense(8),
            layers.Dense(4),
        ]
        x = x + own(x, x)
        x = residual(x + cross(x, memory), dense)
        decoder += parts
    model = keras.Model([source, target], head(x))
    assert depths(model, [table, *encoder.blocks, *decoder, head]) == [
        5,
        4,
        3,
        *[2] * 4,
        *[1] * 4,
        0,
    ]


def test_shared_towers_count_once():
    tower, head = chain(layers.Dense(4), layers.Dense(4)), layers.Dense(1)
    a, b = keras.Input((4,)), keras.Input((4,))
    assert depths(keras.Model([a, b], head(tower(a) - tower(b))), [*tower.layers, head]) == [
        2,
        1,
        0,
    ]


@pytest.mark.parametrize(
    "call",
    [
        lambda m, x: m.student(x) - m.teacher(x),
        lambda m, x: (m.student(x), m.teacher(x))[0],
        lambda m, x: m.student(x),
        lambda m, x: m.student(x.numpy()) + m.teacher(x) if tf.executing_eagerly() else None,
    ],
    ids=["compared", "dropped", "uncalled", "untraceable"],
)
@pytest.mark.filterwarnings("ignore:The depths .* are guessed")
def test_a_frozen_teacher_does_not_count(call):
    student, teacher = (chain(*(layers.Dense(4) for _ in range(3))) for _ in range(2))
    teacher.trainable = False
    plan = tf_optim.create_optimizer(
        subclassed(call, student=student, teacher=teacher), lr=1, layer_decay=0.5
    ).plan()
    assert [line["learning_rate"] for line in plan[::2]] == [0.25, 0.5, 1]


def test_the_two_networks_of_a_model_without_call_are_read_in_the_order_of_their_creation():
    model = keras.Model()
    model.encoder, model.decoder = (chain(layers.Dense(4), layers.Dense(4)) for _ in range(2))
    with pytest.warns(UserWarning, match="are guessed .* does not know the shapes of its inputs"):
        assert depths(model, [*model.encoder.layers, *model.decoder.layers]) == [3, 2, 1, 0]


@pytest.mark.parametrize("options", [{"layer_decay": 0.5}, {"opt": "muon"}], ids=str)
def test_a_trace_that_fails_gives_a_warning_with_its_cause(options):
    class Eager(keras.Model):
        def __init__(self):
            super().__init__()
            self.first, self.last = layers.Dense(4), layers.Dense(4)

        def build(self, shape):
            self.first.build(shape), self.last.build(shape)

        def call(self, x):
            return self.last(self.first(x.numpy()))

    model = Eager()
    model(tf.ones((2, 4)))
    with pytest.warns(
        UserWarning,
        match="output layer of Eager are guessed .*AttributeError: .* attribute 'numpy'",
    ):
        tf_optim.create_optimizer(model, **options).plan()


def test_a_model_s_own_variables_go_by_their_use():
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.last, self.shift, self.first = (
                self.add_weight(shape) for shape in [(4, 1), (3, 4), (4, 4)]
            )

        def call(self, x):
            return tf.tanh(x @ self.first + self.shift) @ self.last

    model = Model()
    model(np.ones((2, 3, 4), "float32"))
    plan = tf_optim.create_optimizer(model, layer_decay=0.5).plan()
    assert [(line["kind"], line["depth"]) for line in plan] == [
        ("head", 0),
        ("position", 1),
        ("kernel", 1),
    ]


def test_reading_leaves_a_model_as_it_was():
    def call(model, x):
        model.seen = y = model.dropout(model.norm(model.dense(x), training=True), training=True)
        model.calls.append(1)
        model.add_loss(tf.reduce_sum(y))
        return model.head(y)

    parts = {"dense": layers.Dense(4), "norm": layers.BatchNormalization(), "head": layers.Dense(1)}
    model = subclassed(call, dropout=layers.Dropout(0.5), calls=[], **parts)
    before = values(model.variables), model.seen, len(model.calls), model.losses
    assert depths(model) == [1, 1, 0]
    assert_same(values(model.variables), before[0])
    assert model.seen is before[1]
    assert len(model.calls) == before[2]
    assert_same(model.losses, before[3])


def test_an_unbuilt_model_is_read_in_its_first_step_and_is_not_kept_alive():
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.head, self.body = layers.Dense(1), layers.Dense(3)

        def call(self, x):
            return self.head(self.body(x))

    model = Model()
    optimizer = tf_optim.create_optimizer(model, layer_decay=0.5)
    fit(compiled(model, optimizer))
    assert [line["depth"] for line in optimizer.plan()] == [0, 0, 1, 1]
    other = chain(layers.Dense(4), layers.Dense(4))
    optimizer, other = tf_optim.create_optimizer(other, layer_decay=0.5), weakref.ref(other)
    gc.collect()
    assert other() is None


def test_a_negligible_scale_warns_unless_there_is_a_floor():
    model = chain(*(layers.Dense(4, name=name, use_bias=False) for name in "abcd"))
    with pytest.warns(
        UserWarning, match=r"a/kernel, at depth 3, 8.0e-06 .* `layer_decay_min_scale`"
    ) as caught:
        tf_optim.create_optimizer(model, layer_decay=0.02).build(model.trainable_variables)
    assert len(caught) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        optimizer = tf_optim.create_optimizer(
            model, "sgd", 1, momentum=0, layer_decay=0.02, layer_decay_min_scale=0.01
        )
        model.layers[0].trainable = False
        tf_optim.create_optimizer(model, layer_decay=0.02).plan()
    model.layers[0].trainable = True
    before, copy = (
        values(model.trainable_variables),
        type(optimizer).from_config(optimizer.get_config()),
    )
    after = train(copy, model.trainable_variables, [[np.ones((4, 4), "float32")] * 4])
    assert_close(after, [w - scale for w, scale in zip(before, [0.01, 0.01, 0.02, 1], strict=True)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layer_decay_min_scale": 0.1}, "needs `layer_decay`"),
        ({"layer_decay": 0.5, "layer_decay_min_scale": 2}, "`layer_decay_min_scale` must be"),
        ({"groups": [{"params": "a", "depth": 1}]}, "needs the factory's `layer_decay`"),
        ({"layer_decay": 0.5, "groups": [{"params": "a", "depth": -1}]}, "`depth` must be"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        tf_optim.create_optimizer(chain(layers.Dense(4, name="a")), **options)


def test_a_group_can_set_its_depth():
    model = chain(*(layers.Dense(4, name=name) for name in "abc"))
    assert depths(model, groups=[{"params": "a", "depth": 0}, {"params": "c", "depth": 3}]) == [
        0,
        1,
        3,
    ]


def test_the_summary_shows_every_depth_and_matrix_at_a_rate_of_0():
    model, shown = (
        chain(layers.Dense(8, name="[a]"), layers.Dense(2, name="b"), layers.Dense(1, name="c")),
        [],
    )
    rate = tf_optim.schedules.create_schedule("constant", 1.0, total_steps=10, warmup_steps=5)
    tf_optim.create_optimizer(model, "muon", rate, layer_decay=0.5).summary(shown.append)
    header, *rows = (
        [x.strip() for x in re.split("[┃│]", line)]
        for line in shown[0].splitlines()
        if line[0] in "┃│"
    )
    rows = [dict(zip(header, row, strict=True)) for row in rows]
    found = {
        row["Variables"].split("/", 1)[1]: [row[x] for x in ("Depth", "Scale", "Rate", "Matrix")]
        for row in rows
    }
    assert found["[a]/kernel"] == ["2", "0.25", "0", "4×8"]
    assert found["b/kernel"] == ["1", "0.5", "0", "8×2"]
    assert found["c/kernel"] == ["0", "1", "0", ""]
    assert {line["depth"] for line in tf_optim.create_optimizer(model, "muon").plan()} == {None}
