"""Groups with an algorithm of their own, and frozen variables, under a MirroredStrategy.
test_replicas.py runs this.
"""

import numpy as np
import pytest
import saved_runs
import tensorflow as tf
from devices import COUNT, assert_copies_identical, dense_steps, run_shares, sparse_steps, strategy
from helpers import assert_close, assert_same, compiled, fit, make_variables, named
from problems import (
    KERNEL,
    PAIRS,
    TWO,
    embedding_model,
    id_data,
    mixed,
    separately,
    train_and_finalize,
)

import tf_optim
from tf_optim.rule import GlobalReduction, Rule, keeps

pytestmark = pytest.mark.filterwarnings("ignore:.*touches all its rows")


def both_steps(count, sparse):
    """For `TWO`: each replica's gradients, and their sums."""
    if not sparse:
        return dense_steps(count, TWO)
    (kernel_shares, kernels), (table_shares, tables) = (
        dense_steps(count, KERNEL),
        sparse_steps(count),
    )
    shares = [
        [a + b for a, b in zip(*step, strict=True)]
        for step in zip(kernel_shares, table_shares, strict=True)
    ]
    return shares, [a + b for a, b in zip(kernels, tables, strict=True)]


@pytest.mark.one_replica
@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
@pytest.mark.parametrize(("own", "other"), PAIRS)
def test_it_equals_separate_optimizers_on_one_device(own, other, sparse):
    shares, totals = both_steps(6, sparse)
    with strategy.scope():
        optimizer = mixed(own, other, shard_state=PAIRS.index((own, other)) % 2 == sparse)
        variables = make_variables(TWO)
    assert_close(
        train_and_finalize(optimizer, variables, shares, run_shares), separately(own, other, totals)
    )
    assert_copies_identical(variables)


@pytest.mark.quick
def test_one_norm_and_one_skip_decision_for_all_algorithms_and_replicas():
    with strategy.scope():
        optimizer = tf_optim.SGD(
            1, global_clipnorm=1, groups=[{"params": "b", "optimizer": "Momentum"}]
        )
        variables = [named("a", 0.0), named("b", 0.0)]
    rest = [[0.0, 0.0]] * (COUNT - 2)
    steps = [[[3.0, 0.0], [0.0, np.inf], *rest], [[3.0, 0.0], [0.0, 4.0], *rest]]
    assert_close(run_shares(optimizer, variables, steps), [-0.6, -0.8], 1e-7)


def recommender():
    model, groups = (
        embedding_model(),
        [{"params": "table", "optimizer": "RowWiseAdagrad", "lr": 0.1}],
    )
    options = {
        "gradient_accumulation_steps": 3,
        "use_ema": True,
        "ema_momentum": 0.5,
        "global_clipnorm": 1.0,
    }
    return compiled(
        model,
        tf_optim.create_optimizer(model, "adamw", 0.05, groups=groups, shard_state=True, **options),
    )


@pytest.mark.parametrize("accumulating", [False, True])
def test_a_sharded_fit_resumes_with_a_frozen_table_and_ends_where_one_device_does(
    accumulating, tmp_path
):
    """A partly accumulated gradient is saved as its sum over the replicas, which changes the order
    of the additions.
    """
    data = id_data(16 if accumulating else 12)

    def run(model, reload):
        fit(model, data=data)
        model.get_layer("table").trainable = False
        model = reload(compiled(model, model.optimizer))
        fit(model, data=data)
        model.get_layer("table").trainable = True
        fit(compiled(model, model.optimizer), data=data)
        return model.get_weights()

    def reload(model):
        saved_runs.write(model, tmp_path / "run")
        return saved_runs.read(None, tmp_path / "run", "keras")

    with strategy.scope():
        resumed, unbroken = run(recommender(), reload), run(recommender(), lambda model: model)
    assert_close(resumed, unbroken, 1e-7 if accumulating else 0)
    assert_close(resumed, run(recommender(), lambda model: model))


def test_a_global_reduction_sees_all_rows_of_sharded_state():
    total = GlobalReduction(
        lambda h: {"s": 0.0}, lambda w, g, s, h: [tf.reduce_sum(g)], lambda sums, h: {"s": sums[0]}
    )

    class Summing(tf_optim.Optimizer):
        rule = Rule(
            lambda w, g, s, h: (w - h.next_s, {"m": g}), keeps("m"), rowwise=True, reduction=total
        )

    with strategy.scope():
        optimizer, w = Summing(1.0, shard_state=True), named("w", np.zeros((4, 1)))
    assert_same(
        run_shares(optimizer, [w], [[[np.ones((4, 1))]] * COUNT]), [np.full((4, 1), -4 * COUNT)]
    )
