"""`find_learning_rate`: its advice, its budget, and what it runs on.

test_inspection.py checks that it leaves a model as it was.
"""

import importlib
import itertools
import math
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import ROOT, assert_same, compiled, fit, seeded, small_data, values

import tf_optim
from tf_optim.rate_finder import RangeTest, Trial, batches
from tf_optim.rate_finder.search import Search

SLOPES = np.float32([[1], [-2], [3]])


def line(count=256):
    x = np.random.default_rng(0).normal(size=(count, 3)).astype("float32")
    return x, x @ SLOPES


def linear(optimizer, **options):
    model = seeded(keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)]))
    return compiled(model, optimizer, **options)


def find(model, *data, **options):
    return tf_optim.find_learning_rate(model, *data, **{"steps": 10, "verbose": 0, **options})


def trial_at(result, rate):
    (trial,) = [trial for trial in result.trials if trial.rate == rate]
    return trial


def in_batches(x, y, size=4):
    return tf.data.Dataset.from_tensor_slices((x, y)).batch(size)


# The search, on made-up losses


def bowl(best):
    """Trials whose loss rises with the distance from the best rate, and diverges far above it."""

    def run(rate):
        if rate > 30 * best:
            return Trial(rate, [], [])
        return Trial(rate, [], [math.log(rate / best) ** 2] * 2)

    return run


@pytest.mark.parametrize("best", [2e-6, 3e-5, 1e-3, 0.007, 0.05, 0.4])
def test_the_search_gets_near_the_best_rate_from_a_far_start(best):
    search = Search(bowl(best), [1e-3], start_loss=100.0, low=1e-6, high=10.0)
    search.explore(proposal=1e-3)
    assert len(search.trials) <= 8
    assert best / 2 < min(search.trials, key=lambda trial: trial.loss).rate < best * 2
    assert best / 6 < search.choose().rate < best * 2


@pytest.mark.parametrize(
    ("checks", "expected"),
    [
        ({1: [3.0, 3.0], 2: [2.0, 2.0], 4: [1.0, 1.0], 8: [1.5, 1.5]}, 4),
        ({1: [3.0, 3.0], 2: [2.6, 0.4], 4: [1.0, 1.0], 8: [1.5, 1.5]}, 2),
        ({1: [3.0, 3.0], 2: [1.2, 1.2], 4: [1.0, 1.0], 8: [1.5, 1.5]}, 2),
        ({1: [3.0, 3.0], 2: [0.2, 0.2], 4: [0.001, 0.001], 8: [1.5, 1.5]}, 4),
        ({1: [3.0, 3.0], 2: [1.1, 9.1], 4: [1.0, 9.0], 8: [1.5, 9.5]}, 1),
        ({1: [3.0, 3.0], 2: [2.0, 2.0], 4: [1.0, 1.0], 8: []}, 2),
        ({0.5: [1.5, 0.9], 1: [1.0, 1.0], 2: [1.5, 1.5]}, 1),
        ({0.5: [1.0, 1.0], 1: [1.0, 1.0], 2: [1.0, 1.0]}, 1),
    ],
    ids=[
        "clear",
        "within_noise",
        "keeps_most_of_the_gain",
        "far_in_ratio",
        "default_best",
        "brink",
        "never_below_the_default",
        "flat",
    ],
)
def test_the_choice_among_trials(checks, expected):
    rates = sorted(checks, key=lambda rate: rate != 1)  # the default runs first
    search = Search(None, [1], start_loss=10.0, low=0.1, high=10.0)
    search.trials = [Trial(rate, [], checks[rate]) for rate in rates]
    assert search.choose().rate == expected


@pytest.mark.parametrize(
    ("rate", "checks", "data_repeats", "is_multiplier", "expected"),
    [
        (0.5, [1.5, 0.1], True, False, 1),
        (0.5, [1.5, 0.1], False, False, 0.5),
        (0.5, [0.9, 0.7], True, False, 0.5),
        (2, [0.9, 0.9], False, False, 2),
        (2, [0.9, 0.9], False, True, 1),
        (2, [0.5, 0.5], False, True, 2),
    ],
)
def test_a_lead_that_would_not_last_leaves_the_known_rate(
    rate, checks, data_repeats, is_multiplier, expected
):
    search = Search(None, [1], start_loss=10.0, low=0.1, high=10.0)
    search.trials = [Trial(1, [], [1.0, 1.0]), Trial(rate, [], checks)]
    assert search.confirm(search.trials[1], data_repeats, is_multiplier).rate == expected


# Trials


def test_a_trial_is_gradient_descent_from_the_model_s_weights_judged_on_other_batches():
    x, y = line(20)
    model = linear(tf_optim.SGD())
    kernel, bias = model.get_weights()
    result = find(model, in_batches(x, y), trial_steps=30)

    # Of five batches, the first is held out.
    for trial in result.trials[:2]:
        w, b = kernel, bias
        losses, held_out = [], []
        for start in itertools.islice(itertools.cycle([4, 8, 12, 16]), 30):
            inputs = x[start : start + 4]
            error = inputs @ w + b - y[start : start + 4]
            losses.append(np.mean(error**2))
            w = w - trial.rate * 2 * inputs.T @ error / 4
            b = b - trial.rate * 2 * error.mean()
            held_out.append(np.mean((x[:4] @ w + b - y[:4]) ** 2))
        assert trial.losses == pytest.approx(losses, rel=1e-3, abs=1e-6)
        assert trial.checks == pytest.approx(held_out[-18:], rel=1e-3, abs=1e-6)


def noisy_model():
    layers = [keras.layers.Dense(3), keras.layers.Dropout(0.3, seed=1), keras.layers.Dense(1)]
    return seeded(keras.Sequential([keras.Input((3,)), *layers]))


def case(name, make, full=False):
    return pytest.param(make, id=name, marks=[pytest.mark.full] * full)


@pytest.mark.grid
@pytest.mark.parametrize(
    "make",
    [
        case("ema", lambda rate: tf_optim.Adam(rate, use_ema=True)),
        case("schedule_free", lambda rate: tf_optim.ScheduleFreeAdamW(rate)),
        case("keras_adagrad", lambda rate: keras.optimizers.Adagrad(rate)),
        case("keras_ema", lambda rate: keras.optimizers.Nadam(rate, use_ema=True), full=True),
        case("prodigy", lambda rate: tf_optim.Prodigy(rate, d0=0.1), full=True),
        case("scaled", lambda rate: tf_optim.LossScaleOptimizer(tf_optim.Adam(rate)), full=True),
        case(
            "keras_scaled",
            lambda rate: keras.optimizers.LossScaleOptimizer(tf_optim.Adam(rate)),
            full=True,
        ),
        case(
            "keras_both",
            lambda rate: keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(rate)),
            full=True,
        ),
        case(
            "groups",
            lambda rate: tf_optim.SGD(rate, groups=[{"params": "*/bias", "lr": rate / 4}]),
            full=True,
        ),
    ],
)
def test_a_trial_ends_where_fit_ends(make):
    """The trial comes after others, so it also shows that they leave no state or seed behind."""
    x, y = small_data(20)
    result = find(compiled(noisy_model(), make(0.02)), in_batches(x, y), trial_steps=12)
    trial = trial_at(result, 0.02)
    model = compiled(noisy_model(), make(0.02))
    fit(model, epochs=3, data=(x[4:], y[4:]))
    assert trial.checks[-1] == pytest.approx(model.evaluate(x[:4], y[:4], verbose=0), rel=1e-4)


def test_the_budget_the_candidates_and_one_trace():
    traces = []

    class Counting(keras.Sequential):
        def train_step(self, data):
            traces.append(None)
            tf.py_function(lambda: steps.append(None), [], [])
            return super().train_step(data)

    steps = []
    model = compiled(Counting([keras.Input((3,)), keras.layers.Dense(1)]), tf_optim.SGD(3e-5))
    result = find(model, line(), trial_steps=20)
    assert len(traces) == 1
    assert len(result.trials) * 10 <= len(steps) <= 1 + 10 + 8 * 20
    assert {3e-5, 0.01, result.suggestion} <= {trial.rate for trial in result.trials}


def test_the_limits_hold_for_trials_too():
    result = find(linear(tf_optim.SGD()), line(), min_lr=1e-4, max_lr=1e-3)
    assert result.suggestion == 1e-3
    assert all(1e-4 <= trial.rate <= 1e-3 for trial in result.trials)


def test_a_diverged_trial_stops_early():
    result = find(linear(tf_optim.SGD(5.0)), line(), trial_steps=100)
    assert len(trial_at(result, 5.0).losses) <= 20
    assert trial_at(result, 5.0).loss == math.inf
    assert result.suggestion < 1  # the curvature is 2


def test_it_warns_if_every_rate_diverges():
    with pytest.warns(UserWarning, match="diverged at every rate down to 3"):
        find(linear(tf_optim.SGD()), line(), min_lr=3.0, trial_steps=100)


def test_a_trial_counts_updates_under_gradient_accumulation():
    result = find(linear(tf_optim.SGD(gradient_accumulation_steps=3)), line(), trial_steps=10)
    assert len(trial_at(result, 0.01).losses) == 30


def test_a_schedule_is_replaced_for_the_trials_and_kept():
    model = linear(tf_optim.SGD(tf_optim.schedules.WarmUp(0.1, 1000)), steps_per_execution=4)
    assert 0.05 < find(model, line()).suggestion < 1
    assert float(model.optimizer.learning_rate) == 0
    assert model.steps_per_execution == 4


# Advice


@pytest.mark.full
def test_a_negative_loss_gets_the_advice_of_the_same_loss_shifted():
    def shifted(y, predicted):
        return keras.losses.mean_squared_error(y, predicted) - 20

    x, y = line()
    y += np.random.default_rng(1).normal(size=y.shape)
    negative = linear(tf_optim.SGD())
    negative.compile(tf_optim.SGD(), shifted)
    data = in_batches(x, y, 8)
    plain = find(linear(tf_optim.SGD()), data)
    assert find(negative, data).suggestion == pytest.approx(plain.suggestion, rel=0.5)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_trained_model_gets_a_rate_that_improves_it():
    x, y = line()
    model = linear(tf_optim.Adam())
    model.set_weights([SLOPES + 1e-3, np.zeros(1)])
    before = model.evaluate(x, y, verbose=0)
    model.optimizer.learning_rate = find(model, x, y).suggestion
    model.fit(x, y, epochs=4, verbose=0)
    assert model.evaluate(x, y, verbose=0) < before / 10


@pytest.mark.full
@pytest.mark.parametrize("cls", [tf_optim.Prodigy, tf_optim.Lars, tf_optim.Adadelta])
def test_a_rate_that_is_a_multiplier_is_no_worse_than_the_default(cls):
    x, y = line(512)
    y += np.random.default_rng(1).normal(size=y.shape)

    def final_loss(optimizer):
        model = linear(optimizer)
        fit(model, data=(x, y), batch_size=8)
        return model.evaluate(x, y, verbose=0)

    suggestion = find(linear(cls()), in_batches(x, y, 8), steps=20).suggestion
    assert final_loss(cls(suggestion)) <= final_loss(cls())


@pytest.mark.slow
@pytest.mark.parametrize("task", ["pre-norm", "post-norm"])
def test_a_character_transformer_ends_no_worse_than_at_adam_s_default(task, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    benchmark = importlib.import_module("rate_finder")
    cell = benchmark.Cell(benchmark.TASKS[task](None), "Adam")
    assert cell.final_loss(1, cell.find(1)["suggestion"]) <= cell.final_loss(1, 0.001)


# Data


class Pages(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__()
        self.x = x
        self.y = y

    def __len__(self):
        return len(self.x) // 4

    def __getitem__(self, index):
        return self.x[4 * index : 4 * index + 4], self.y[4 * index : 4 * index + 4]


@pytest.mark.full
def test_every_source_of_the_same_batches_gives_the_same_trials(monkeypatch):
    x, y = line(40)
    pages = Pages(x, y)
    model = linear(tf_optim.SGD())
    expected = find(model, in_batches(x, y))
    assert find(model, pages) == expected
    assert find(model, (pages[index] for index in range(10))) == expected
    assert find(model, in_batches(x, y).filter(lambda x, y: True)) == expected
    monkeypatch.setattr(batches, "MEMORY_LIMIT", 200)
    assert find(model, in_batches(x, y)) == expected


def test_endless_shuffled_data_gives_every_trial_the_same_batches():
    data = tf.data.Dataset.from_tensor_slices(line()).shuffle(256).repeat().batch(4)
    result = find(linear(tf_optim.SGD(groups=[{"params": "*", "lr": 0.0}])), data)
    assert len(result.trials) > 1
    assert all(trial.losses == result.trials[0].losses for trial in result.trials)
    assert result.suggestion == 0.01


def test_a_batch_of_any_structure_comes_back_from_disk(tmp_path):
    words = tf.ragged.constant([["a", "bc"], []])
    sparse = tf.sparse.from_dense([[0.0, 2.0]])
    half = tf.constant([1.5], tf.bfloat16)
    with open(tmp_path / "batches", "w+b") as file:
        x, y, weights = batches._on_disk(({"words": words, "sparse": sparse}, half, None), file)()
    assert x["words"].to_list() == [[b"a", b"bc"], []]
    assert tf.sparse.to_dense(x["sparse"]).numpy().tolist() == [[0.0, 2.0]]
    assert (y.dtype, float(y[0]), weights) == (tf.bfloat16, 1.5, None)


def test_batches_with_nan_that_the_optimizer_skips_spoil_no_trial():
    x, y = line(80)
    y[[20, 77]] = np.nan  # in a held-out batch, and in one that is trained on
    result = find(linear(tf_optim.SGD(skip_nonfinite=True)), in_batches(x, y))
    assert trial_at(result, result.suggestion).loss < 0.01


# Models


def test_a_model_that_is_not_built_is_left_with_untrained_weights():
    model = keras.Sequential([keras.layers.Dense(1, kernel_initializer="ones")])
    find(compiled(model, tf_optim.SGD()), line())
    assert_same(model.get_weights(), [np.ones((3, 1)), np.zeros(1)])


class OwnLoss(keras.Model):
    """It has no `call` and no compiled loss, so it cannot be evaluated."""

    def __init__(self, key="loss"):
        super().__init__()
        self.key = key
        self.w = self.add_weight(shape=(3, 1), initializer="zeros")

    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((x @ self.w - y) ** 2)
        self.optimizer.apply(tape.gradient(loss, [self.w]), [self.w])
        return {self.key: loss}


def test_a_model_with_its_own_step_is_judged_by_its_training_loss():
    model = OwnLoss()
    model.compile(optimizer=tf_optim.SGD())
    result = find(model, line())
    trial = trial_at(result, 0.01)
    assert trial.checks == trial.losses[-18:]  # the data is short, so a trial has 18 checks
    assert 0.05 < result.suggestion < 1
    assert not model.w.numpy().any()


def test_bad_input():
    model = OwnLoss(key="critic")
    model.compile(optimizer=tf_optim.SGD())
    with pytest.raises(ValueError, match=r"needs a \"loss\".*critic"):
        find(model, line())
    with pytest.raises(ValueError, match="trial_steps"):
        find(model, line(), trial_steps=0)


@pytest.mark.parametrize("step", [5, 25], ids=["range_test", "trial"])
def test_ctrl_c_leaves_the_model_as_it_was(step, monkeypatch):
    def update(self, current, *args, **kwargs):
        if current == step:
            raise KeyboardInterrupt

    norm = keras.layers.BatchNormalization()
    model = keras.Sequential([keras.Input((3,)), norm, keras.layers.Dense(1)])
    optimizer = keras.optimizers.SGD()
    fit(compiled(model, optimizer))
    before = values([*model.variables, *model.metrics_variables, *optimizer.variables])
    function = model.train_function
    monkeypatch.setattr(keras.utils.Progbar, "update", update)
    with pytest.raises(KeyboardInterrupt):
        find(model, small_data())
    assert_same(values([*model.variables, *model.metrics_variables, *optimizer.variables]), before)
    assert model.optimizer is optimizer
    assert model.train_function is function
    assert norm.momentum == 0.99


# The result


def test_the_plot_shows_every_trial_and_the_result_pickles():
    result = find(linear(tf_optim.SGD(5.0)), line())
    _, curves, ends = result.plot().axes
    assert [curve.get_label() for curve in curves.lines] == [f"{t.rate:.2g}" for t in result.trials]
    assert 5.0 in ends.lines[1].get_xdata()  # marked as diverged
    assert pickle.loads(pickle.dumps(result)).suggestion == float(result)


PICKLED_BY_0_2_0 = (
    b"ccopy_reg\n_reconstructor\np0\n(ctf_optim.rate_finder\nRangeTest\np1\nc__bui"
    b"ltin__\nobject\np2\nNtp3\nRp4\n(dp5\nVrates\np6\n(lp7\nF0.1\naF1.0\nasVlosses\np8\n"
    b"(lp9\nF2.0\naF1.0\nasVsmoothed\np10\n(lp11\nF2.0\naF1.5\nasVsuggestion\np12\nF0."
    b"1\nsb."
)


def test_a_result_pickled_before_there_were_trials_opens_and_plots():
    result = pickle.loads(PICKLED_BY_0_2_0)
    assert result == RangeTest([0.1, 1.0], [2.0, 1.0], [2.0, 1.5], 0.1)
    assert len(result.plot().axes) == 1
