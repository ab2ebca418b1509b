"""`warm_start`. Expected values come from a run that had the large table from the start."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_close, assert_same, fit, seeded
from problems import NAMES, make

import tf_optim

pytestmark = pytest.mark.core
OLD, NEW = 10, 14
# The rows that no batch has used count in these algorithms' norms or means.
WHOLE_TENSOR = ("Adafactor", "Lamb", "Lars")
MIXES_ROWS = ("Soap",)
# These move a row that has never had a gradient, or its state.
NEVER_AT_REST = ("AdaBelief", "Yogi")


def recommender(rows, optimizer, width=3, hidden=4, dropout=0.0, **options):
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((2,), dtype="int32"),
            layers.Embedding(rows, width, name="items", **options),
            layers.Flatten(),
            layers.Dense(hidden, "tanh"),
            layers.Dropout(dropout, seed=1),
            layers.Dense(1),
        ]
    )
    model.compile(optimizer, "mse")
    return seeded(model)


def day(rows, count=14):
    rng = np.random.default_rng(rows)
    return rng.integers(rows, size=(count, 2), dtype="int32"), rng.normal(size=(count, 1))


def table_of(model):
    return model.get_layer("items").embeddings


def grown_and_large(new_optimizer, order=None, reload_in=None, **options):
    """Two models after the same two days. `order` gives each new row's row in the first."""
    order = np.arange(NEW) if order is None else order
    large = recommender(NEW, new_optimizer(), **options)
    small = recommender(OLD, new_optimizer(), **options)
    grown = recommender(NEW, new_optimizer(), **options)
    start, *others = large.get_weights()
    small.set_weights([start[:OLD], *others])
    table_of(grown).assign(np.where(order[:, None] < OLD, np.zeros_like(start), start[order]))

    for model in (small, large):
        fit(model, 1, day(OLD))
    if reload_in:
        small.save(reload_in / "small.keras")
        small = keras.saving.load_model(reload_in / "small.keras")
    is_in_order = (order == np.arange(NEW)).all()
    rows = None if is_in_order else {"items": np.where(order < OLD, order, -1)}
    tf_optim.warm_start(grown, small, rows)

    ids, targets = day(NEW)
    fit(large, 1, (ids, targets))
    fit(grown, 1, (np.argsort(order)[ids].astype("int32"), targets))
    assert int(grown.optimizer.iterations) == int(large.optimizer.iterations)
    table, *others = large.get_weights()
    return grown.get_weights(), [table[order], *others]


SHUFFLED = np.random.default_rng(0).permutation(NEW)


@pytest.mark.grid
@pytest.mark.parametrize(
    "name", ["Adam", *sorted(set(NAMES) - {"Adam", *WHOLE_TENSOR, *MIXES_ROWS, *NEVER_AT_REST})]
)
def test_a_grown_run_equals_one_that_had_the_large_table(name):
    assert_close(*grown_and_large(lambda: make(name, weight_decay=0.0), SHUFFLED))


@pytest.mark.grid
@pytest.mark.parametrize(
    "options",
    [
        {"catch_up": True, "use_ema": True, "ema_momentum": 0.7},
        {"catch_up": True, "swa_start": 1, "gradient_accumulation_steps": 3},
        {"lazy": True, "gradient_accumulation_steps": 3},
        {"lookahead_steps": 3, "global_clipnorm": 0.5},
        {"groups": [{"params": "items", "optimizer": "RowWiseAdagrad", "lr": 0.1}]},
    ],
    ids="-".join,
)
def test_from_a_saved_model_with_other_features(options, tmp_path):
    new_optimizer = lambda: tf_optim.Adam(0.05, **options)  # noqa: E731
    assert_close(*grown_and_large(new_optimizer, SHUFFLED, tmp_path))


@pytest.mark.grid
@pytest.mark.parametrize(
    ("state_dtype", "options"),
    [
        (None, {"dropout": 0.3}),
        ("bfloat16", {}),
        ("int8", {"width": 32}),
        (None, {"dtype": "bfloat16"}),
    ],
    ids=str,
)
def test_rows_stay_in_place_by_default(state_dtype, options):
    new_optimizer = lambda: tf_optim.Adam(0.05, lazy=True, state_dtype=state_dtype)  # noqa: E731
    assert_same(*grown_and_large(new_optimizer, **options))


@pytest.mark.full
def test_an_unfinished_accumulation_of_a_regularizer():
    new_optimizer = lambda: tf_optim.SGD(0.05, gradient_accumulation_steps=5)  # noqa: E731
    grown, large = grown_and_large(new_optimizer, embeddings_regularizer="l2")
    assert_close([grown[0][:OLD]], [large[0][:OLD]])


@pytest.mark.grid
@pytest.mark.parametrize(
    ("name", "state_dtype"),
    [("Adagrad", "int8"), ("Adam", "int8"), *((x, None) for x in WHOLE_TENSOR + NEVER_AT_REST)],
)
def test_old_rows_bring_their_state_and_new_ones_have_fresh_state(name, state_dtype):
    rows = np.array([9, -1, 0, 0, -1, 4])
    source = recommender(OLD, make(name, state_dtype=state_dtype), width=8)
    model, untouched = (recommender(6, make(name), width=8) for _ in range(2))
    untouched.optimizer.build(untouched.trainable_variables)
    fit(source, 1, day(OLD))
    tf_optim.warm_start(model, source, {model.get_layer("items"): rows})

    def held(model):
        return {"weights": table_of(model).numpy(), **model.optimizer.get_state(table_of(model))}

    for slot, value in held(model).items():
        if slot == "columns":
            assert_same([value], [held(source)[slot]])
            continue
        assert_same([value[rows >= 0]], [held(source)[slot][rows[rows >= 0]]])
        assert_close([value[rows < 0]], [held(untouched)[slot][rows < 0]], 1e-7)
    fit(model, 1, day(6))
    assert np.isfinite(table_of(model).numpy()).all()


def test_rows_that_lag_are_carried_up_to_date_and_the_rate_is_the_new_optimizer_s():
    sources = [recommender(OLD, tf_optim.AdamW(0.05, 0.1, catch_up=x)) for x in (True, False)]
    ids, targets = day(OLD)
    for source in sources:
        for start in (0, 2, 4):
            source.train_on_batch(ids[start : start + 2], targets[start : start + 2])
    model = recommender(NEW, tf_optim.AdamW(0.01, 0.1))
    tf_optim.warm_start(model, sources[0])
    assert_close([table_of(model).numpy()[:OLD]], [table_of(sources[1])])
    assert float(model.optimizer.learning_rate) == pytest.approx(0.01)


@pytest.mark.full
def test_a_frozen_table_the_loss_scale_and_a_subclass_s_variables_come_along():
    class Counting(tf_optim.Adam):
        def build(self, variables):
            super().build(variables)
            self.counts = self.add_variable_from_reference(variables[0], "counts", "ones")

    def new_model(rows):
        return recommender(rows, tf_optim.LossScaleOptimizer(Counting(0.05), 4.0, 2))

    source, model = new_model(OLD), new_model(NEW)
    fit(source, 1, day(OLD))
    source.optimizer.inner_optimizer.counts.assign(tf.fill((OLD, 3), 7.0))
    for frozen in (source, model):
        frozen.get_layer("items").trainable = False
    tf_optim.warm_start(model, source)

    assert float(model.optimizer.dynamic_scale) == 16
    assert model.optimizer.inner_optimizer.counts.numpy()[:, 0].tolist() == [7] * OLD + [1] * 4
    momenta = [
        x.optimizer.inner_optimizer.get_state(table_of(x))["momentum"] for x in (model, source)
    ]
    assert_same([momenta[0][:OLD]], [momenta[1]])


def towers(**rows):
    ids = keras.Input((), dtype="int32")
    tables = [keras.layers.Embedding(count, 2, name=name)(ids) for name, count in rows.items()]
    model = keras.Model(ids, keras.layers.Add()(tables))
    model.compile(tf_optim.Adam(), "mse")
    return model


def test_tables_are_paired_by_name():
    source, model = towers(users=3, items=4), towers(items=5, users=6)
    tf_optim.warm_start(model, source)
    assert_same([table_of(model).numpy()[:4]], [table_of(source)])


@pytest.fixture(scope="module")
def trained():
    model = recommender(OLD, tf_optim.Adam(0.05))
    fit(model, 1, day(OLD))
    return model


ROWS = [0] * (NEW - 1)


@pytest.mark.parametrize(
    ("options", "rows", "error", "message"),
    [
        ({"width": 5}, None, ValueError, r"items/embeddings has shape \(14, 5\), but \(10, 3\)"),
        ({"hidden": 5}, None, ValueError, r"kernel has shape \(6, 5\), but \(6, 4\)"),
        ({"lora_rank": 1}, None, ValueError, "`source` has no counterpart of .*lora"),
        ({}, {"items": [*ROWS, OLD]}, ValueError, "row 13 the old row 10, which is out of range"),
        ({}, {"items": [*ROWS, -2]}, ValueError, "row 13 the old row -2"),
        ({}, {"items": ROWS}, ValueError, "an entry for each of its 14 rows"),
        ({}, {"items": [*ROWS, 0.5]}, TypeError, "must be integers"),
        ({}, {"films": ROWS}, ValueError, "'films' in `rows` matches no variable"),
        ({}, {"items": [*ROWS, 0], "item*": [*ROWS, 0]}, ValueError, "Two entries"),
        ({}, ROWS, TypeError, "must be a dict"),
        ({"optimizer": tf_optim.Lion}, None, ValueError, "Lion, which cannot use .* Adam"),
        (
            {"optimizer": lambda: tf_optim.Adam(amsgrad=True)},
            None,
            ValueError,
            "velocity_hat.*same setting",
        ),
        ({"optimizer": keras.optimizers.Adam}, None, ValueError, "from_keras"),
    ],
)
def test_what_cannot_be_carried_over_changes_nothing(trained, options, rows, error, message):
    options = dict(options)
    model = recommender(NEW, options.pop("optimizer", tf_optim.Adam)(), **options)
    before = model.get_weights()
    with pytest.raises(error, match=message):
        tf_optim.warm_start(model, trained, rows)
    assert_same(model.get_weights(), before)
    assert int(model.optimizer.iterations) == 0


@pytest.mark.full
def test_soap_goes_on_in_its_old_directions():
    """Without a floor, which is a mean over all rows, rows without a gradient change nothing."""
    options = {"noise_floor": 0, "epsilon": 1e-3, "precondition_frequency": 100}
    source, model = (
        recommender(rows, tf_optim.Soap(0.02, weight_decay=0, **options)) for rows in (OLD, NEW)
    )
    ids, targets = day(OLD)
    fit(source, 1, (ids, targets))
    tf_optim.warm_start(model, source, {"items": np.where(SHUFFLED < OLD, SHUFFLED, -1)})
    basis = model.optimizer.get_state(table_of(model))["left_basis"]
    assert_close([basis @ basis.T], [np.eye(NEW)])

    places = np.argsort(SHUFFLED).astype("int32")
    fit(source, 1, (ids, targets))
    fit(model, 1, (places[ids], targets))
    assert_close([table_of(model).numpy()[places[:OLD]]], [table_of(source)])

    with pytest.raises(ValueError, match=r"items/embeddings cannot move .* 'left' of Soap"):
        tf_optim.warm_start(model, source, {"items": [0] * NEW})


def test_loading_into_a_grown_table_points_to_warm_start(trained, tmp_path):
    path = tmp_path / "model.weights.h5"
    trained.save_weights(path)
    with pytest.raises(ValueError, match="warm_start"):
        recommender(NEW, tf_optim.Adam()).load_weights(path)
    with pytest.warns(UserWarning, match="warm_start"):
        recommender(NEW, tf_optim.Adam(0.05)).load_weights(path, skip_mismatch=True)

    model = recommender(NEW, tf_optim.Adam())
    model.optimizer.build(model.trainable_variables)
    with pytest.raises(ValueError, match="warm_start"):
        model.optimizer.set_weights(trained.optimizer.get_weights())


def test_an_adapted_normalization_comes_along():
    def priced():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Normalization()])
        model.compile(tf_optim.Adam(), "mse")
        return model

    source, model = priced(), priced()
    source.layers[0].adapt(np.array([[100.0], [300.0]]))
    tf_optim.warm_start(model, source)
    assert_close([model(np.array([[100.0], [300.0]]))], [np.array([[-1.0], [1.0]])])


def test_another_table_is_not_taken_for_a_renamed_one():
    source, model = towers(users=3, city=4), towers(users=3, device=2)
    with pytest.raises(ValueError, match="no table named like device/embeddings"):
        tf_optim.warm_start(model, source)
    tf_optim.warm_start(model, source, {"device": [3, 0]})
    assert_same([model.weights[1]], [source.weights[1].numpy()[[3, 0]]])
    with pytest.raises(ValueError, match="no counterpart of city/embeddings"):
        tf_optim.warm_start(towers(users=3, city=4, device=2), model)


def test_swapped_arguments_are_refused(trained):
    with pytest.raises(ValueError, match="The new model comes first"):
        tf_optim.warm_start(trained, recommender(NEW, tf_optim.Adam()))


@pytest.mark.grid
@pytest.mark.parametrize("catch_up", [True, False])
def test_the_average_and_the_exclusions_are_the_new_optimizer_s(catch_up):
    """The new average starts at the first new weights, as Keras's does in a new run."""
    old = tf_optim.AdamW(0.05, use_ema=True, groups=[{"params": "items", "use_ema": False}])
    old.exclude_from_weight_decay(var_names=["items"])
    source = recommender(OLD, old)
    fit(source, 1, day(OLD))
    groups = [{"params": "kernel", "use_ema": False}]
    new = tf_optim.AdamW(0.05, use_ema=True, ema_momentum=0.5, catch_up=catch_up, groups=groups)
    model = recommender(NEW, new)
    plain = recommender(NEW, tf_optim.AdamW(0.05))
    plain.set_weights(model.get_weights())
    for receiver in (model, plain):
        tf_optim.warm_start(receiver, source)
    assert new.plan()[0]["weight_decay"] == new.weight_decay

    average = None
    for ids, target in zip(*day(NEW, 6), strict=True):
        for receiver in (model, plain):
            receiver.train_on_batch(ids[None], target[None])
        weights = table_of(plain).numpy()
        average = weights if average is None else (average + weights) / 2
    assert_close([new.get_state(table_of(model))["average"]], [average])
