"""The calls in docs/moving.md train as TensorFlow Addons does, also together with other features.

Expected values come from addons_rules.py, or were measured with Addons 0.23 itself.
"""

import re
from types import SimpleNamespace

import addons_cases as cases
import keras
import numpy as np
import pytest
import routes
import tensorflow as tf
from addons_cases import row
from addons_rules import Sparse
from documented import code_of
from helpers import (
    TABLE,
    assert_close,
    assert_same,
    compiled,
    densified,
    fit,
    make_variables,
    named,
    slices,
    sparse_gradients,
    train,
    values,
)
from problems import NAMES, embedding_model, id_data, make

import tf_optim

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*touches all its rows")

ADAMW = row("AdamW(wd)")
BELIEF = row("AdaBelief()").adding("learning_rate=0.05, weight_decay=0.1, beta_2=0.9, amsgrad=True")
AVERAGE = "MovingAverage(inner, average_decay=rate, start_step=start, dynamic_decay=dynamic)"
# The schedules compute in float32, which leaves errors of about 1e-7.
TOLERANCE = 1e-6


def page_names(variables):
    """Returns all that the page's calls refer to."""
    names = {**vars(keras.optimizers.schedules), **vars(tf_optim), **cases.VALUES, "np": np}
    names["falling"] = lambda first: keras.optimizers.schedules.ExponentialDecay(first, 1, 0.9)
    names["model"] = SimpleNamespace(trainable_variables=variables)
    names["tables"] = [v for v in variables if v.path.endswith("embeddings")]
    names["body"] = [v for v in variables if v.path in cases.BODY]
    names["head"] = [v for v in variables if v.path in cases.HEAD]
    exec(code_of(cases.SECTION), names)
    return names


def create(case, variables, arguments="", **placeholders):
    """Runs the page's call, with further arguments that Addons does not have."""
    names = {**page_names(variables), **placeholders}
    names["optimizer"] = eval(cases.with_arguments(case.ours, arguments), names)
    exec(case.then, names)
    return names["optimizer"]


def new_variables(dtype="float64"):
    return [named(path, w, dtype) for path, w in cases.initial_weights().items()]


def as_tensors(steps, dtype="float64"):
    def tensor(g):
        if g is None:
            return None
        return slices(*g, dtype) if isinstance(g, Sparse) else tf.constant(g, dtype)

    return [[tensor(g) for g in step.values()] for step in steps]


def ending(case, optimizer, variables):
    """Returns what `cases.expected` does."""
    optimizer.finalize_variable_values(variables)
    results = values(variables)
    if case.averages:
        optimizer.swap_in_averaged_weights()
        results.extend(values(variables))
    return results


def run(case, arguments, steps=None, mode="graph", dtype="float64"):
    variables = new_variables(dtype)
    optimizer = create(case, variables, arguments)
    optimizer.build(variables)
    train(optimizer, variables, as_tensors(steps or cases.gradients(), dtype), mode)
    return ending(case, optimizer, variables)


@pytest.mark.grid
@pytest.mark.parametrize("case", cases.CASES, ids=lambda case: case.theirs)
def test_the_page_s_call_trains_as_addons_does(case):
    assert_close(run(case, "jit_compile=False", mode="eager"), cases.expected(case), TOLERANCE)


@pytest.mark.parametrize(("theirs", "ours"), cases.SCHEDULES.items())
def test_the_page_s_schedule_has_addons_rates(theirs, ours):
    schedule = eval(ours, page_names([]))
    stated = cases.numpy_version(theirs)
    steps = range(cases.STEPS)
    assert_close([schedule(i) for i in steps], [stated(i) for i in steps], 1e-12)


BY_CALL = {case.theirs: case for case in cases.CASES}
EXCLUDING = BY_CALL["LAMB(weight_decay=0.1, exclude_from_weight_decay=names)"]
COSINE = "learning_rate=CosineDecay(1e-3, 100)"


@pytest.mark.parametrize(
    ("case", "arguments", "start", "gradient", "measured"),
    [
        (row("RectifiedAdam()"), "weight_decay=0.01", 1.0, 1e-3, 0.985),
        (row("AdaBelief()"), "", 1.0, 1e-3, 0.948),
        (EXCLUDING, "", 0.0, 1e-3, -0.100),
        (ADAMW, "weight_decay=1e-4", 1.0, 1.0, 0.891),
        (ADAMW, f"weight_decay=1e-3, {COSINE}", 1.0, 1.0, 0.858),
        (row("Yogi()"), "", 1.0, 1e-3, 0.895),
    ],
    ids=["rate_times_decay", "rectify", "trust_ratio", "decay_first", "constant_decay", "epsilon"],
)
def test_a_weight_after_100_steps_of_addons(case, arguments, start, gradient, measured):
    bias = named("dense/bias", [start])
    train(create(case, [bias], arguments), [bias], [[np.float32([gradient])]] * 100, "graph")
    assert float(bias[0]) == pytest.approx(measured, abs=5e-4)


@pytest.mark.parametrize("call", ["AdamW(wd)", "SGDW(wd, momentum=m)", "RectifiedAdam()"])
def test_a_row_that_is_no_longer_listed(call):
    """AdamW does not decay it, and the others do not move it."""
    table = named("table/embeddings", [[2.0], [2.0]])
    optimizer = create(row(call), [table], "weight_decay=1e-3")
    first = 0.0 if call == "AdamW(wd)" else 1.0  # AdamW's momentum would go on moving it
    train(optimizer, [table], [[slices([1], [[first]])]])
    table.assign([[2.0], [2.0]])
    train(optimizer, [table], [[slices([0], [[1.0]])]] * 100, "graph")
    assert float(table[1, 0]) == 2.0
    assert float(table[0, 0]) < 1.99


def descending_model(wrapper):
    """Returns a model whose one weight falls from 1 by 0.2 in each step, and is its loss."""
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((1,)), layer])
    case = cases.Case("SGD(0.2)", "SGD(0.2)").inside(wrapper)
    optimizer = create(case, [], rate=0.5, start=0, dynamic=False)
    model.compile(optimizer=optimizer, loss=lambda y, prediction: tf.reduce_mean(prediction))
    return model


def descend(model, steps, epochs=1, **options):
    x = np.ones((steps, 1), "float32")
    return fit(model, epochs, (x, x), batch_size=1, **options)


@pytest.mark.parametrize(
    ("wrapper", "steps", "average"),
    [(AVERAGE, 1, 0.75), ("SWA(inner)", 6, (0.8 - 1.2) / 2)],
    ids=["from_the_initial_weights", "every_tenth_step"],
)
def test_two_fits_go_on_from_the_training_weights(wrapper, steps, average):
    model = descending_model(wrapper)
    descend(model, steps)
    descend(model, steps, callbacks=[tf_optim.callbacks.AveragedWeights()])
    assert_close(model.get_weights(), [[[1 - 0.4 * steps]]])
    model.optimizer.swap_in_averaged_weights()
    assert_close(model.get_weights(), [[[average]]])


@pytest.mark.parametrize(
    ("update_weights", "losses", "last", "saved"),
    [(False, [0.6, 0.2], 0.2, 0.3875), (True, [0.6, 0.35], 0.5, 0.5)],  # from Addons
)
def test_the_page_s_checkpoint(update_weights, losses, last, saved, tmp_path):
    model = descending_model(AVERAGE)
    path = tmp_path / "average.weights.h5"
    checkpoint_class = page_names([])["AverageModelCheckpoint"]
    checkpoint = checkpoint_class(update_weights, path, save_weights_only=True)
    x = np.ones((1, 1), "float32")
    history = descend(model, 2, epochs=2, validation_data=(x, x), callbacks=[checkpoint]).history
    assert_close(history["val_loss"], losses)
    assert_close(model.get_weights(), [[[last]]])
    model.load_weights(path)
    assert_close(model.get_weights(), [[[saved]]])


def test_fit_gives_an_embedding_addons_sparse_update():
    case = ADAMW.adding("learning_rate=0.05")
    x, y = id_data(16)
    model = embedding_model()
    stated = cases.numpy_version(case.theirs)
    weights = {v.path: v.numpy().astype("float64") for v in model.weights}
    for start in range(0, 16, 4):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x[start : start + 4]) - y[start : start + 4]) ** 2)
        rows, *dense = tape.gradient(loss, model.weights)
        gradients = [Sparse(rows.indices.numpy(), rows.values.numpy()), *values(dense)]
        stated.apply(dict(zip(weights, gradients, strict=True)), weights)
        model.set_weights(list(weights.values()))
    model = compiled(embedding_model(), create(case, []))
    fit(model, data=(x, y))
    assert_close(model.get_weights(), weights.values())


@pytest.mark.full
@pytest.mark.parametrize(
    ("case", "arguments", "mode"),
    [
        (ADAMW.inside("MovingAverage(inner)"), "", "xla"),
        (BELIEF, "", "graph"),
        (ADAMW.adding("learning_rate=falling(0.05)"), "catch_up=True", "graph"),
        (row("LazyAdam()").inside("MovingAverage(inner)"), "", "xla"),
    ],
    ids=["whole_step", "kernels", "catch_up", "lazy_average"],
)
def test_compiled_in_float32(case, arguments, mode):
    assert_close(run(case, arguments, mode=mode, dtype="float32"), cases.expected(case))


def test_catch_up_makes_up_for_independent_decay():
    """Addons decays all rows where the gradient is dense."""
    case = BY_CALL["AdamW(falling(wd))"]
    dense = cases.gradients()
    for step in dense:
        total = np.zeros((6, 3))
        np.add.at(total, *step["table/embeddings"])
        step["table/embeddings"] = total
    got = run(case, "unlisted_rows='update', catch_up=True, jit_compile=False", mode="eager")
    assert_close(got, cases.expected(case, dense), TOLERANCE)


@pytest.mark.parametrize("last", ["rows", "no gradient"])
@pytest.mark.parametrize(
    ("case", "arguments"),
    [(ADAMW.inside("MovingAverage(inner)"), ""), (BELIEF, ""), (ADAMW, "catch_up=True")],
    ids=["skip_decay", "skip_weights", "catch_up"],
)
def test_an_accumulation_lists_the_rows_of_all_its_batches(case, arguments, last):
    whole = cases.gradients()[:6]
    halves = []
    for step in whole:
        ids, rows = step["table/embeddings"]
        if last == "rows":
            parts = [Sparse(ids[:2], 2 * rows[:2]), Sparse(ids[2:], 2 * rows[2:])]
        else:
            parts = [Sparse(ids, 2 * rows), None]
        halves.extend({**step, "table/embeddings": part} for part in parts)
    arguments = f"gradient_accumulation_steps=2, jit_compile=False, {arguments}"
    if last == "rows":
        got = run(case, arguments, halves, "eager")
    else:
        with pytest.warns(UserWarning, match="Gradients do not exist"):
            got = run(case, arguments, halves, "eager")
    assert_close(got, cases.expected(case, whole), TOLERANCE)


def test_an_average_starts_before_a_constrained_variable_s_first_step():
    w = keras.Variable([1.0])
    w.constraint = lambda x: tf.maximum(x, 0.7)
    optimizer = tf_optim.SGD(0.2, use_ema=True, ema_momentum=0.5, ema_start=0)
    train(optimizer, [w], [[np.ones(1, "float32")]] * 2)
    optimizer.finalize_variable_values([w])
    assert_close([w], [[((1 + 0.8) / 2 + 0.7) / 2]])


@pytest.mark.full
def test_a_large_table_with_int8_state_fades_the_rows_that_it_holds():
    table = named("table/embeddings", np.ones((4096, 64)))
    optimizer = tf_optim.RAdam(0.1, 0.5, state_dtype="int8", unlisted_rows="skip_weights")
    train(optimizer, [table], [[slices([i], np.ones((1, 64)))] for i in (4000, 1)])
    assert_close([table[4000], table[2]], [np.full(64, 0.9), np.ones(64)])
    assert_close([optimizer.get_state(table)["momentum"][4000]], [np.full(64, 0.25)])


@pytest.mark.full
@pytest.mark.parametrize("name", [x for x in NAMES if not getattr(tf_optim, x).rule.decays_inside])
def test_every_class_decays_only_the_listed_rows(name):
    """The expected weights are decayed here, and then take a dense step without decay."""
    options = {"lazy": False, "jit_compile": False}
    plain = make(name, weight_decay=0.0, **options)
    (expected,) = make_variables(TABLE, "float64")
    steps = sparse_gradients(3)
    for (g,) in steps:
        w = expected.numpy().copy()
        w[np.unique(g.indices)] *= 0.75
        expected.assign(w)
        train(plain, [expected], [[densified(g)]])
    options.update(weight_decay=0.25, weight_decay_mode="independent", unlisted_rows="skip_decay")
    assert_close(train(make(name, **options), make_variables(TABLE, "float64"), steps), [expected])


def test_a_cautious_step_keeps_independent_decay():
    w = keras.Variable([1.0, 1.0])
    optimizer = tf_optim.SGD(0.1, weight_decay=0.5, weight_decay_mode="independent", cautious=True)
    assert_close(train(optimizer, [w], [[np.float32([1, 0])]]), [[0.3, 0.5]])


@pytest.mark.parametrize("route", ["keras", "checkpoint"])
def test_a_saved_run_goes_on_exactly(route, tmp_path):
    case = BELIEF.inside(AVERAGE)

    def new_optimizer():
        return create(case, [], "weight_decay_mode='independent', jit_compile=False")

    steps = as_tensors(cases.gradients()[:8], "float32")
    model = routes.holder(new_optimizer())
    train(model.optimizer, model.held, steps[:4])
    resumed = routes.resumed(model, new_optimizer, route, tmp_path)
    endings = []
    for one in (model, resumed):
        train(one.optimizer, one.held, steps[4:])
        endings.append(ending(case, one.optimizer, one.held))
    assert_same(*endings)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("Lamb", {"weight_decay_mode": "independent"}, "independent.*decays the weights itself"),
        ("Adan", {"unlisted_rows": "skip_decay"}, "skip_decay.*decays the weights itself"),
        ("Adam", {"unlisted_rows": "skip_decay", "weight_decay_mode": "l2"}, "skip_decay.*L2"),
        ("Muon", {"unlisted_rows": "skip_weights"}, "skip_weights.*depends on the other rows"),
        ("ScheduleFreeAdamW", {"unlisted_rows": "skip_weights"}, "skip_weights.*its own average"),
        ("Adam", {"unlisted_rows": "skip_weights", "catch_up": True}, "skip_weights.*catch_up"),
        ("Yogi", {"cautious": True, "l1_regularization_strength": 0.1}, "cautious.*penalty"),
        ("RAdam", {"rectify_threshold": 3.9}, r"rectify_threshold.*\[4, inf\)"),
        ("Adam", {"ema_start": 0}, "no effect without `use_ema=True`"),
        ("Adam", {"ema_warmup": True, "swa_start": 0}, "no effect without `use_ema=True`"),
        ("Adam", {"keep_training_weights": True}, "without `use_ema=True` or `swa_start`"),
        (
            "Adam",
            {"unlisted_rows": "skip_weights", "groups": [{"params": "a", "optimizer": "Lamb"}]},
            "In the group 'group_0', Lamb cannot",
        ),
    ],
)
def test_what_cannot_be_combined_is_refused(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(tf_optim, name)(weight_decay=0.1, **arguments)


def test_lazy_leaves_unlisted_rows_alone_whatever_else_is_set():
    case = row("LazyAdam()")
    got = run(case, "unlisted_rows='skip_weights', jit_compile=False", mode="eager")
    assert_close(got, cases.expected(case), TOLERANCE)


@pytest.mark.full
def test_setting_an_attribute_takes_effect_or_raises():
    table = named("table/embeddings", np.ones((2, 1)))
    optimizer = tf_optim.SGD(0.1, weight_decay=0.5)
    step = [[slices([0], [[0.0]])]]
    assert_close(train(optimizer, [table], step), [[[0.95], [0.95]]])
    optimizer.weight_decay_mode = "independent"
    optimizer.unlisted_rows = "skip_decay"
    assert_close(train(optimizer, [table], step, "graph"), [[[0.475], [0.95]]])

    optimizer = tf_optim.Yogi(use_ema=True, jit_compile=False)
    traced = tf.function(lambda: optimizer.apply(step[0], [table]))
    traced()
    changes = {
        "weight_decay_mode": "independent",
        "unlisted_rows": "skip_decay",
        "ema_start": 0,
        "ema_warmup": True,
        "l1_regularization_strength": 0.1,
        "initial_momentum": 0.0,
    }
    for name, value in changes.items():
        with pytest.raises(ValueError, match=re.escape(f"`{name}`")):
            setattr(optimizer, name, value)


def test_the_plan_and_the_summary_show_each_group_s_treatment_of_rows():
    groups = [{"params": "table", "unlisted_rows": "skip_weights"}]
    optimizer = tf_optim.AdamW(weight_decay_mode="independent", groups=groups)
    optimizer.build(new_variables())
    rows = [line["unlisted_rows"] for line in optimizer.plan()]
    assert rows == ["skip_weights", "update", "update"]
    printed = []
    optimizer.summary(print_fn=printed.append)
    assert re.search(r"table/embeddings.*AdamW, skip_weights.*0.004 independent", printed[0])
