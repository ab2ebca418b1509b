"""Each variable's kind and axes, and what the filter, the matrix rules, centralization and clipping
make of them.
"""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    assert_close,
    assert_same,
    compiled,
    make_gradients,
    named,
    seeded,
    train,
    values,
)
from keras import layers, ops

import tf_optim

pytestmark = pytest.mark.core


class Custom(layers.Layer):
    """Its variable's name tells nothing."""

    def __init__(self, shape, use):
        super().__init__()
        self.shape, self.use = shape, use

    def build(self, input_shape):
        self.w = self.add_weight(self.shape, name="w")

    def call(self, x):
        return self.use(x, self.w)


def lora(layer, shape):
    layer.build((None, *shape))
    layer.enable_lora(2)
    return layer


def hidden(layer, shape):
    """With a head after it."""
    x = keras.Input(shape, batch_size=2)
    return keras.Model(x, layers.Dense(1)(ops.reshape(layer(x), (2, -1))))


def einsum(equation):
    return lambda x, w: ops.einsum(equation, x, w)


def with_token(x, w):
    return ops.concatenate([ops.tile(w, (ops.shape(x)[0], 1, 1)), x], 1)


SEQUENCE, IMAGE = (5, 32), (6, 6, 32)
BIAS, NORM, POSITION = ("bias", None), ("norm", None), ("position", None)
# The layer, its input, and for each variable either its matrices, or its kind and None.
CASES = {
    "dense": (lambda: layers.Dense(7), SEQUENCE, [(1, 32, 7), BIAS]),
    "weight norm": (
        lambda: type("WeightNormDense", (layers.Dense,), {})(7),
        SEQUENCE,
        [(1, 32, 7), BIAS],
    ),
    "conv": (lambda: layers.Conv2D(7, 3), IMAGE, [(1, 288, 7), BIAS]),
    "one filter": (lambda: layers.Conv2D(1, 3), IMAGE, [(1, 288, 1), BIAS]),
    "conv named query": (lambda: layers.Conv1D(7, 3, name="query"), SEQUENCE, [(1, 96, 7), BIAS]),
    "depthwise": (lambda: layers.DepthwiseConv2D(3, name="a"), IMAGE, [(1, 9, 32), BIAS]),
    "multiplier": (
        lambda: layers.DepthwiseConv1D(3, depth_multiplier=2),
        SEQUENCE,
        [(1, 3, 64), BIAS],
    ),
    "separable": (lambda: layers.SeparableConv2D(7, 3), IMAGE, [(1, 9, 32), (1, 32, 7), BIAS]),
    "transposed": (lambda: layers.Conv2DTranspose(7, 3, name="a"), IMAGE, [(1, 288, 7), BIAS]),
    "gru": (lambda: layers.GRU(4), SEQUENCE, [(1, 32, 12), (1, 4, 12), BIAS]),
    "heads first": (
        lambda: layers.EinsumDense("btd,ndh->btnh", (5, 4, 8)),
        SEQUENCE,
        [(1, 32, 32)],
    ),
    "heads last": (
        lambda: layers.EinsumDense("...d,dnh->...nh", (4, 2), bias_axes="nh"),
        SEQUENCE,
        [(1, 32, 8), BIAS],
    ),
    "einsum experts": (
        lambda: layers.EinsumDense("bed,edh->beh", (5, 64)),
        SEQUENCE,
        [(5, 32, 64)],
    ),
    "lora": (
        lambda: lora(layers.Dense(7, use_bias=False), SEQUENCE),
        SEQUENCE,
        [(1, 32, 2), (1, 2, 7)],
    ),
    "conv lora": (
        lambda: lora(layers.Conv2D(7, 3, use_bias=False), IMAGE),
        IMAGE,
        [(1, 288, 2), (1, 2, 7)],
    ),
    "table": (lambda: layers.Embedding(9, 4), (5,), [("embedding", None)]),
    "position table": (lambda: layers.Embedding(9, 4, name="position_embedding"), (5,), [POSITION]),
    "norm over two axes": (lambda: layers.LayerNormalization((1, 2)), SEQUENCE, [NORM, NORM]),
    "prelu": (layers.PReLU, SEQUENCE, [NORM]),
    "raw kernel": (lambda: Custom((32, 7), ops.matmul), SEQUENCE, [(1, 32, 7)]),
    "raw weight norm": (
        lambda: type("WeightNorm", (Custom,), {})((32, 7), ops.matmul),
        SEQUENCE,
        [(1, 32, 7)],
    ),
    "one class, two uses": (
        lambda: keras.Sequential(
            [Custom((32, 32), lambda x, w: x + w), Custom((32, 32), ops.matmul)]
        ),
        (32, 32),
        [POSITION, (1, 32, 32)],
    ),
    "raw transposed": (
        lambda: Custom((7, 32), lambda x, w: x @ tf.transpose(w)),
        SEQUENCE,
        [(1, 32, 7)],
    ),
    "raw experts": (lambda: Custom((4, 32, 64), einsum("btd,edh->bteh")), SEQUENCE, [(4, 32, 64)]),
    "raw heads": (lambda: Custom((4, 32, 8), einsum("btd,edh->bteh")), SEQUENCE, [(1, 32, 32)]),
    "looped experts": (
        lambda: Custom((2, 32, 8), lambda x, w: x @ w[0] + x @ w[1]),
        SEQUENCE,
        [(2, 32, 8)],
    ),
    "raw table": (
        lambda: Custom((9, 4), lambda x, w: tf.gather(w, tf.cast(x, tf.int32))),
        (5,),
        [("embedding", None)],
    ),
    "class token": (lambda: Custom((1, 1, 32), with_token), SEQUENCE, [POSITION]),
    "raw positions": (
        lambda: Custom((9, 32), lambda x, w: x + w[: tf.shape(x)[1]]),
        SEQUENCE,
        [POSITION],
    ),
    "raw scale": (lambda: Custom((5, 32), lambda x, w: x * (1 + w)), SEQUENCE, [NORM]),
}
if hasattr(layers, "RMSNormalization"):
    CASES["rms over two axes"] = (lambda: layers.RMSNormalization([1, 2]), SEQUENCE, [NORM])


@pytest.mark.parametrize("case", CASES)
def test_kinds_and_matrices(case):
    make, shape, expected = CASES[case]
    *plan, head, _ = tf_optim.create_optimizer(
        hidden(make(), shape), "muon", weight_decay=0.1
    ).plan()
    assert [(line["kind"], line["matrix"]) for line in plan] == [
        ("kernel", x) if len(x) == 3 else x for x in expected
    ]
    assert [line["rule"] == "Muon" for line in plan] == [len(x) == 3 for x in expected]
    assert [line["weight_decay"] == 0 for line in plan] == [
        x in (BIAS, NORM, POSITION) for x in expected
    ]
    assert (head["kind"], head["rule"], head["matrix"]) == ("head", "AdamW", None)


@pytest.mark.parametrize(
    ("path", "shape", "expected"),
    [
        ("query/kernel", (32, 4, 8), (1, 32, 32)),
        ("query/kernel", (4, 32, 8), (1, 32, 32)),
        ("attention_output/kernel", (4, 8, 32), (1, 32, 32)),
        ("moe/experts", (4, 32, 64), (4, 32, 64)),
        ("depthwise_conv2d/kernel", (3, 3, 32, 1), (1, 9, 32)),
        ("conv2d/kernel", (3, 3, 32, 1), (1, 288, 1)),
        ("conv2d_transpose/kernel", (3, 3, 7, 32), (1, 288, 7)),
        ("vit/class_token", (1, 1, 32), None),
        ("vit/pos_embed", (9, 32), None),
        ("rms_normalization/scale", (5, 32), None),
        ("tokens/reverse_embeddings", (32, 9), None),
    ],
)
def test_names_serve_where_there_is_no_model(path, shape, expected):
    assert (
        tf_optim.create_optimizer([named(path, np.ones(shape))], "muon").plan()[0]["matrix"]
        == expected
    )


def test_with_tied_weights_the_last_block_is_no_head():
    class Tied(keras.Model):
        def __init__(self):
            super().__init__()
            self.table, self.first, self.last = (
                layers.Embedding(9, 4),
                layers.Dense(4),
                layers.Dense(4),
            )

        def call(self, ids):
            return tf.matmul(
                self.last(self.first(self.table(ids))), self.table.embeddings, transpose_b=True
            )

    model = Tied()
    model(np.ones((2, 3), "int32"))
    plan = tf_optim.create_optimizer(model, "muon", layer_decay=0.5).plan()
    assert [(x["rule"], x["depth"]) for x in plan if len(x["shape"]) == 2] == [
        ("AdamW", 2),
        ("Muon", 1),
        ("Muon", 0),
    ]


@pytest.mark.grid
@pytest.mark.parametrize("mode", ["eager", "xla"])
@pytest.mark.parametrize(
    "make", [tf_optim.Muon, lambda **x: tf_optim.Soap(precondition_frequency=2, **x)]
)
def test_a_stack_trains_as_its_matrices_would_alone(make, mode):
    """The stack's axis is in the middle and its outputs come first.

    One matrix is far louder than the others.
    """
    rng = np.random.default_rng(0)
    start, grads = (
        rng.normal(size=(4, 3, 5)),
        rng.normal(size=(5, 4, 3, 5)) * np.array([1e3, 1, 1e-2])[:, None],
    )
    stack, alone = (
        named("w", start, "float64"),
        [named(f"w{i}", start[:, i].T, "float64") for i in range(3)],
    )
    (got,) = train(
        make(groups=[{"params": "w", "axes": "osi"}]), [stack], [[g] for g in grads], mode
    )
    expected = train(make(), alone, [[g[:, i].T for i in range(3)] for g in grads])
    assert_close([got[:, i].T for i in range(3)], expected, 1e-7)


def first_step(layer, shape, gradient, **options):
    model = hidden(layer, shape)
    variable = layer.trainable_variables[0]
    variable.assign(np.ones(variable.shape))
    optimizer = tf_optim.create_optimizer(model, "sgd", 1.0, momentum=0, **options)
    return (
        1
        - train(
            optimizer, [variable], [[np.broadcast_to(gradient, variable.shape).astype("float32")]]
        )[0]
    )


def test_adaptive_clipping_goes_by_channel_and_by_row():
    loud, expected = (
        np.array([[1e3], [1e-3], [1e-3], [1e-3]]),
        np.array([[0.01], [0.001], [0.001], [0.001]]),
    )
    cases = [
        (layers.DepthwiseConv2D(3), (3, 3, 4)),
        (layers.Embedding(4, 3), (2,)),
        (layers.Conv1DTranspose(4, 3), (3, 2)),
    ]
    for layer, shape in cases:
        step = first_step(layer, shape, loud, adaptive_clip=0.01)
        assert_close([step], [np.broadcast_to(expected, step.shape)], 1e-6)


@pytest.mark.parametrize(
    ("make", "shape", "inputs"),
    [
        (lambda: layers.DepthwiseConv2D(3), (3, 3, 4), (0, 1)),
        (lambda: layers.Conv2DTranspose(4, 3), (3, 3, 2), (0, 1, 3)),
        (lambda: layers.EinsumDense("bd,ndh->bnh", (2, 3)), (4,), 1),
        (lambda: layers.Embedding(4, 3), (2,), 1),
        (lambda: layers.LayerNormalization((1, 2)), (3, 4), None),
        (lambda: layers.Dense(3), (1,), None),
    ],
)
def test_centralization_goes_by_unit(make, shape, inputs):
    g = np.random.default_rng(0).normal(size=hidden(make(), shape).weights[0].shape)
    step = first_step(make(), shape, g, grad_centralization=True)
    assert_close([step], [g if inputs is None else g - g.mean(inputs, keepdims=True)])


def small():
    parts = [
        layers.Embedding(9, 4, name="position"),
        layers.DepthwiseConv1D(2, name="a"),
        layers.Dense(3, name="b"),
    ]
    return seeded(keras.Sequential([keras.Input((3,)), *parts, layers.Dense(2, name="c")]))


def choices(optimizer):
    return [
        (line["kind"], line["matrix"], line["weight_decay"])
        for line in optimizer.plan()
        if len(line["shape"]) > 1
    ]


def test_a_group_overrides_the_choices_and_saves_that(tmp_path):
    groups = [{"params": "position", "kind": "embedding"}, {"params": "a", "axes": "sio"}]
    groups += [{"params": "b", "kind": "norm"}, {"params": "c", "kind": "kernel", "axes": "oi"}]
    model = small()
    compiled(model, tf_optim.create_optimizer(model, "muon", weight_decay=0.1, groups=groups))
    model.save(tmp_path / "m.keras")
    expected = [
        ("embedding", None, 0.1),
        ("kernel", (2, 4, 1), 0.1),
        ("norm", None, 0),
        ("kernel", (1, 2, 3), 0.1),
    ]
    assert (
        choices(model.optimizer)
        == choices(keras.saving.load_model(tmp_path / "m.keras").optimizer)
        == expected
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"kind": "table"}, "`kind`"),
        ({"axes": "ii"}, "`axes` must"),
        ({"axes": "sio"}, "does not fit .*b/kernel"),
    ],
)
def test_bad_overrides(keys, message):
    model = small()
    with pytest.raises(ValueError, match=f"In the group 'group_0', .*{message}"):
        tf_optim.create_optimizer(model, groups=[{"params": "b", **keys}]).plan()


@pytest.mark.grid
@pytest.mark.parametrize("name", ["adamw", "soap"])
@pytest.mark.parametrize("filtered", [False, True])
def test_a_reloaded_model_trains_on_with_what_was_read(name, filtered, tmp_path):
    model = small()
    options = {"filter_bias_and_bn": filtered, "adaptive_clip": 0.1, "grad_centralization": True}
    compiled(model, tf_optim.create_optimizer(model, name, 0.1, 0.1, **options))
    grads = make_gradients(4, {v.path: v.shape for v in model.trainable_variables})
    train(model.optimizer, model.trainable_variables, grads[:2])
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert choices(loaded.optimizer) == choices(model.optimizer)
    assert_same(
        *(train(each.optimizer, each.trainable_variables, grads[2:]) for each in (loaded, model))
    )
    assert_same(values(loaded.weights), values(model.weights))


def counted(ids):
    return ops.cumsum(ops.ones_like(ids), axis=1) - 1


class TokensAndPositions(layers.Layer):
    """As in Keras's tutorials: neither table has a name."""

    def __init__(self, count):
        super().__init__()
        self.count, self.tokens, self.places = count, layers.Embedding(9, 4), layers.Embedding(9, 4)

    def call(self, ids):
        return self.tokens(ids) + self.places(self.count(ids))


class Staff(keras.Model):
    def __init__(self, traceable=True):
        super().__init__()
        self.traceable, self.job = traceable, layers.Embedding(9, 4, name="job_position")
        self.wpe = layers.Embedding(9, 4, name="wpe")

    def build(self, shape):
        self.job.build(shape), self.wpe.build(shape)

    def call(self, ids):
        if not self.traceable:
            ids.numpy()
        return self.job(ids) + self.wpe(ops.arange(ops.shape(ids)[1]))


class AllItems(keras.Model):
    def __init__(self):
        super().__init__()
        self.users, self.items = layers.Embedding(9, 4), layers.Embedding(20, 4)

    def call(self, ids):
        return self.users(ids) @ tf.transpose(self.items(tf.range(20)))


def unpadded(ids):
    mask = ops.cast(ids != 0, "int32")
    return ops.cumsum(mask, 1) * mask


def functional(tables):
    ids = keras.Input((5,), dtype="int32")
    return keras.Model(ids, tables(ids))


def job_and(places):
    return lambda ids: (
        layers.Embedding(9, 4, name="job_position")(ids) + layers.Embedding(9, 4)(places(ids))
    )


def called(model):
    model(np.ones((2, 5), "int32"))
    return model


def hashed_job(ids):
    return layers.Embedding(9, 4, name="job_position")(layers.Hashing(9)(ids))


def raw_job(ids):
    layer = Custom((9, 4), lambda x, w: tf.gather(w, tf.cast(x, tf.int32)))
    layer.name = "job_position"
    return layer(ids)


FEATURE, BOTH = ["embedding"], ["embedding", "position"]
LOOKUPS = {
    "sequential": (
        lambda: keras.Sequential([keras.Input((5,)), layers.Embedding(9, 4, name="job_position")]),
        FEATURE,
    ),
    "hashed": (lambda: functional(hashed_job), FEATURE),
    "sliced": (
        lambda: functional(lambda ids: layers.Embedding(9, 4, name="position")(ids[:, 0])),
        FEATURE,
    ),
    "custom layer": (lambda: functional(raw_job), FEATURE),
    "operations": (lambda: functional(job_and(counted)), BOTH),
    "lambda": (lambda: functional(job_and(layers.Lambda(counted, output_shape=(5,)))), BOTH),
    "nested": (lambda: functional(functional(job_and(counted))), BOTH),
    "range": (
        lambda: functional(TokensAndPositions(lambda ids: ops.arange(ops.shape(ids)[1]))),
        BOTH,
    ),
    "mask": (
        lambda: functional(
            TokensAndPositions(lambda ids: ops.cumsum(ops.cast(ids != 0, "int32"), 1))
        ),
        BOTH,
    ),
    "masked positions": (lambda: functional(TokensAndPositions(unpadded)), BOTH),
    "all items": (lambda: called(AllItems()), FEATURE * 2),
    "subclassed": (lambda: called(Staff()), BOTH),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("case", LOOKUPS)
def test_a_table_s_kind_goes_by_where_its_ids_come_from(case):
    make, expected = LOOKUPS[case]
    plan = tf_optim.create_optimizer(make(), "adamw", weight_decay=0.1).plan()
    got = sorted(
        (line["kind"], line["weight_decay"], "job_position" in line["path"]) for line in plan
    )
    assert [line[:2] for line in got] == [
        (kind, 0.1 if kind == "embedding" else 0) for kind in expected
    ]
    assert ("position", 0, True) not in got


def test_a_guess_from_a_table_s_name_comes_with_its_cause():
    with pytest.warns(
        UserWarning,
        match=r"job_position/embeddings is taken for a position .*AttributeError.*numpy",
    ):
        tf_optim.create_optimizer(called(Staff(traceable=False)), "adamw").plan()
