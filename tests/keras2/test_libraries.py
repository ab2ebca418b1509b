"""Models of TensorFlow Recommenders and TF-GNN."""

import re

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_recommenders as tfrs
import tf_keras
from helpers import ROOT, assert_close, assert_same, run_python
from keras2_models import ROWS, ids_and_targets, layers

import tf_optim
from tf_optim import keras2


class TwoTowers(tfrs.Model):
    def __init__(self, rows=ROWS):
        super().__init__()
        start = 0.3 * np.random.default_rng(0).normal(size=(2, 2 * ROWS, 4))[:, :rows]
        self.users, self.items = (
            tf_keras.Sequential([layers.Embedding(rows, 4, tf_keras.initializers.Constant(x))])
            for x in start
        )
        self.task = tfrs.tasks.Retrieval()

    def compute_loss(self, ids, training=False):
        return self.task(self.users(ids[:, 0]), self.items(ids[:, 1]))

    def tables(self):
        return self.users.get_weights() + self.items.get_weights()


def batches(rows=ROWS):
    return tf.data.Dataset.from_tensor_slices(ids_and_targets(126, rows)[0]).batch(8)


def retrieval(optimizer, rows=ROWS, epochs=1):
    model = TwoTowers(rows)
    model.compile(optimizer=optimizer(model) if callable(optimizer) else optimizer)
    model.fit(batches(), epochs=epochs, verbose=0)
    return model


@pytest.mark.parametrize(("name", "options"), [("Adam", {"catch_up": True}), ("Adagrad", {})])
def test_retrieval(name, options):
    theirs = retrieval(getattr(tf_keras.optimizers, name)(0.01))
    ours = retrieval(getattr(keras2, name)(0.01, **options))
    assert_close(ours.tables(), theirs.tables())
    assert all(line["exact"] for line in ours.optimizer.plan())


def test_a_composite_optimizer():
    def composite(users, items):
        return lambda model: tfrs.experimental.optimizers.CompositeOptimizer(
            [
                (users, lambda: model.users.trainable_variables),
                (items, lambda: model.items.trainable_variables),
            ]
        )

    theirs = composite(tf_keras.optimizers.Adam(0.01), tf_keras.optimizers.SGD(0.01, 0.9))
    ours = composite(keras2.Adam(0.01, catch_up=True), keras2.SGD(0.01, 0.9, catch_up=True))
    assert_close(retrieval(ours).tables(), retrieval(theirs).tables())


def test_resuming_before_the_model_is_built_and_growing_it(tmp_path):
    model = retrieval(keras2.Adam(0.01, catch_up=True))
    model.save_weights(tmp_path / "checkpoint")
    loaded = TwoTowers()
    loaded.compile(optimizer=keras2.Adam(0.01, catch_up=True))
    loaded.load_weights(tmp_path / "checkpoint")

    grown = TwoTowers(2 * ROWS)
    grown.compile(optimizer=keras2.Adam(0.01, catch_up=True))
    grown.compute_loss(next(iter(batches())))
    tf_optim.warm_start(grown, model)
    for run in (model, loaded, grown):
        run.fit(batches(), verbose=0)
    assert_same(loaded.tables(), model.tables())
    assert_close([table[:ROWS] for table in grown.tables()], model.tables(), 1e-6)


def test_a_graph_network():
    import tensorflow_gnn as tfgnn  # noqa: PLC0415

    def graph(ids, target):
        edges = tfgnn.Adjacency.from_indices(("nodes", [0, 1, 2]), ("nodes", [1, 2, 0]))
        return tfgnn.GraphTensor.from_pieces(
            node_sets={"nodes": tfgnn.NodeSet.from_fields(sizes=[3], features={"id": ids})},
            edge_sets={"edges": tfgnn.EdgeSet.from_fields(sizes=[3], adjacency=edges)},
        ), target

    data = tf.data.Dataset.from_tensor_slices(ids_and_targets()).map(graph).batch(4)

    def run(optimizer):
        gnn = tfgnn.keras.layers
        tf_keras.utils.set_random_seed(0)
        inputs = layers.Input(type_spec=data.element_spec[0])
        x = gnn.MapFeatures(node_sets_fn=lambda nodes, **_: layers.Embedding(ROWS, 4)(nodes["id"]))(
            inputs.merge_batch_to_components()
        )
        update = gnn.NodeSetUpdate(
            {"edges": gnn.SimpleConv(layers.Dense(4, "tanh"), "sum", receiver_tag=tfgnn.TARGET)},
            gnn.NextStateFromConcat(layers.Dense(4)),
        )
        x = gnn.Pool(tfgnn.CONTEXT, "mean", node_set_name="nodes")(
            gnn.GraphUpdate(node_sets={"nodes": update})(x)
        )
        model = tf_keras.Model(inputs, layers.Dense(1)(x))
        model.compile(optimizer, "mse")
        model.fit(data, verbose=0)
        return model.get_weights()

    assert_close(run(keras2.AdamW(0.01, catch_up=True)), run(tf_keras.optimizers.AdamW(0.01)))


def test_the_manual_s_page_runs():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/keras2.md").read_text(), re.DOTALL)
    names = {}
    exec(code, names)
    assert int(names["model"].optimizer.iterations) == 2


def test_the_retrieval_example():
    output = run_python(ROOT / "examples/tfrs_retrieval.py", "--rows", "32768", "--epochs", "1")
    theirs, ours = map(float, re.findall(r"top-100 recall ([\d.]+)%", output))
    assert ours == pytest.approx(theirs, abs=0.2)
    assert ours > 5  # guessing gives 1.1
    assert "The exported index" in output
