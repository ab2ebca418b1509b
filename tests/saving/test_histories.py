"""Any algorithm, with any options, through any history: a resumed run equals an unbroken one,
sparse gradients equal dense ones, and an accumulation equals its merged batch.

A series of fits, with callbacks, interrupts and replaced weights, equals a custom loop.

`HISTORIES=2000 pytest tests/test_histories.py` runs that many cases of each. A new option goes in
`OPTIONS`.
"""

import contextlib
import os
import tempfile
from pathlib import Path

import keras
import numpy as np
import pytest
import routes
import tensorflow as tf
from helpers import assert_close, assert_same, densified, slices, values
from hypothesis import Phase, given, note, reject, seed, settings
from hypothesis import strategies as st

import tf_optim

EXPECTED = (
    "Gradients do not exist",
    ".*touches all its rows",
    "Loading the optimizer's state replaced",
    "The last steps",
    "This `fit` has not changed the weights",
    "The depths and the output layer of (Holder|Trainee) are guessed",
)
pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", *(f"ignore:{text}" for text in EXPECTED)
)
CASES = int(os.environ.get("HISTORIES", 12))
SEEDS = range(max(2, CASES // 20))
FALLING = {"name": "step_decay", "lr": 0.2, "decay_steps": 4, "decay_rate": 0.5}
OPTIONS = [  # one of each line, or none
    [
        {"weight_decay": 0.1},
        {"weight_decay": 0.1, "weight_decay_mode": "l2"},
        {"weight_decay": 0.02, "weight_decay_mode": "independent"},
        {"weight_decay": FALLING},
    ],
    [{"clipnorm": 1.0}, {"global_clipnorm": 2.0}, {"clipvalue": 0.5}],
    [
        {"use_ema": True, "ema_momentum": 0.7},
        {"use_ema": True, "ema_overwrite_frequency": 3},
        {"use_ema": True, "ema_momentum": 0.7, "ema_start": 0},
        {"use_ema": True, "ema_start": 2, "ema_warmup": True},
        {"swa_start": 1},
        {"swa_start": 1, "keep_training_weights": True},
    ],
    [
        {"gradient_accumulation_steps": 2},
        {"gradient_accumulation_steps": 2},
        {"gradient_accumulation_steps": 4},
    ],
    [{"lookahead_steps": 2}],
    [{"lazy": True}, {"catch_up": True}],
    [{"unlisted_rows": "skip_decay"}, {"unlisted_rows": "skip_weights"}],
    [{"variant": True}],
    [{"cautious": True}, {"grad_centralization": True}, {"adaptive_clip": 0.5}],
    [
        {"state_dtype": "bfloat16"},
        {"state_dtype": "int8", "width": 8},
        {"state_dtype": "int8", "width": 35},
    ],
    [{"weight_type": "bfloat16"}, {"weight_type": "float64"}],
    [{"loss_scale_factor": 4.0}, {"wrapper": True}],
    [{"constraint": True}],
    [
        {"groups": [{"params": "table", "lr_scale": 2.0, "weight_decay": 0.0}]},
        {"groups": [{"params": "table", "optimizer": "RowWiseAdagrad", "lr": 0.1}]},
        {"groups": [{"params": "table", "optimizer": "Adam", "catch_up": True}]},
        {"groups": [{"params": "dense", "optimizer": "Prodigy", "lr": 1.0, "d0": 0.01}]},
        {"groups": [{"params": "dense", "axes": "oi"}, {"params": "table", "kind": "position"}]},
    ],
]
OWN_OPTIONS = {
    "SGD": {"momentum": 0.5},
    "Prodigy": {"d0": 0.1, "safeguard_warmup": True},
    "Soap": {"precondition_frequency": 2, "epsilon": 1e-3},
}
VARIANTS = {
    "AdaBelief": {"rectify": True, "rectify_threshold": 4.0, "amsgrad": True},
    "Lamb": {"trust_ratio": False},
    "RAdam": {"epsilon_after_correction": True, "rectify_threshold": 4.0, "amsgrad": True},
    "Yogi": {
        "epsilon_after_correction": False,
        "initial_momentum": 0.0,
        "initial_accumulator_value": 0.1,
        "l1_regularization_strength": 0.01,
        "l2_regularization_strength": 0.1,
        "activation": "tanh",
    },
}
ROWS = st.lists(st.integers(0, 5), min_size=1, max_size=4)
STEP = st.tuples(
    st.just("step"),
    st.tuples(
        st.one_of(ROWS, st.sampled_from(["dense", None])),
        *[st.sampled_from(["dense", "dense", None])] * 2,
    ),
    st.sampled_from([None] * 8 + [np.nan, np.inf, 1e21]),
)
CHANGE = st.one_of(
    st.tuples(st.just("toggle"), st.integers(0, 2)),
    st.tuples(st.just("rate"), st.sampled_from([0.0, 0.02, 0.1])),
    st.tuples(st.just("reload"), st.sampled_from(routes.ROUTES)),
    st.tuples(st.just("reload_averaged"), st.sampled_from(routes.ROUTES)),
)
HISTORY = st.lists(st.tuples(STEP, st.lists(CHANGE, max_size=3)), min_size=5, max_size=10)


def new_optimizer(name, options):
    options = {
        key: value
        for key, value in options.items()
        if key not in ("weight_type", "width", "constraint")
    }
    if options.pop("variant", False):
        options.update(VARIANTS.get(name, {}))
    wrap = (
        (lambda x: tf_optim.LossScaleOptimizer(x, 4.0, 3, "outer"))
        if options.pop("wrapper", 0)
        else lambda x: x
    )
    return wrap(
        getattr(tf_optim, name)(
            0.05, **OWN_OPTIONS.get(name, {}), **options, skip_nonfinite=True, name="own"
        )
    )


def with_gradients(history, frozen, options):
    """The events in a row. Gradients are multiples of 2⁻⁸, so that their sums are exact."""
    rng, frozen, events = np.random.default_rng(0), set(frozen), []
    for (_, kinds, bad), changes in history:
        grads = {}
        for i in sorted({0, 1, 2} - frozen):
            kind, shape = kinds[i], list(routes.shapes(options.get("width", 3)).values())[i]
            if kind is not None or (
                i == max({0, 1, 2} - frozen) and not any(g is not None for g in grads.values())
            ):
                g = (
                    np.round(
                        rng.normal(size=(len(kind), shape[1]) if isinstance(kind, list) else shape)
                        * 256
                    )
                    / 256
                )
                clipped = {
                    "clipnorm",
                    "global_clipnorm",
                    "clipvalue",
                    "adaptive_clip",
                } & options.keys()
                g.flat[0] = (
                    g.flat[0]
                    if bad is None
                    else 1e21
                    if bad == 1e21 and not clipped
                    else np.inf * bad
                )
                g.flat[0] *= 1e200 if bad and options.get("weight_type") == "float64" else 1
                grads[i] = slices(kind, g, "float64") if isinstance(kind, list) else g
            else:
                grads[i] = None
        events.append(("skipped" if bad else "step", grads))
        for kind, argument in changes:
            if kind != "toggle" or len(frozen ^ {argument}) < 3:
                events.append((kind, argument))
                frozen ^= {argument} if kind == "toggle" else set()
    return events


def as_dense(g):
    return densified(g) if isinstance(g, tf.IndexedSlices) else g


def all_dense(events):
    return [
        (kind, {i: as_dense(g) for i, g in x.items()} if isinstance(x, dict) else x)
        for kind, x in events
    ]


def merged(events, count):
    """Each accumulation as one step, of the mean gradient of the variables that are not frozen when
    it ends.
    """

    def mean(parts):
        parts = [g for g in parts if g is not None]
        if parts and all(isinstance(g, tf.IndexedSlices) for g in parts):
            ids, rows = (
                np.concatenate([getattr(g, name) for g in parts]) for name in ("indices", "values")
            )
            return slices(ids, rows / count, "float64")
        return sum(map(as_dense, parts)) / count if parts else None

    pending = []
    for kind, argument in events:
        pending += [argument] * (kind == "step")
        if len(pending) == count:
            yield kind, {i: mean([grads.get(i) for grads in pending]) for i in argument}
            pending = []
        else:
            yield ("build", None) if kind == "step" else (kind, argument)


def run(name, options, frozen, events, folder=None):
    """The weights at the end, and after finalizing. Without a `folder`, the run is never saved."""
    of_model = {key: options[key] for key in ("weight_type", "width") if key in options}
    model = routes.holder(new_optimizer(name, options), frozen=frozen, **of_model)
    unmet = False
    for kind, argument in events:
        optimizer = model.optimizer
        model.held[1].constraint = (
            (lambda w: tf.maximum(w, -0.5)) if options.get("constraint") else None
        )
        if kind in ("step", "skipped"):
            unmet = False
            scale = float(optimizer.scale_loss(tf.constant(1.0)))
            grads = [
                g if g is None else tf.math.scalar_mul(tf.constant(scale, "float64"), g)
                for g in argument.values()
            ]
            optimizer.apply(grads, [model.held[i] for i in argument])
        elif kind == "rate":
            optimizer.learning_rate = argument
        elif kind in ("toggle", "build"):
            # Loaded state is refused if one layer is newly frozen and another is new to it: see
            # docs/state.md.
            if kind == "build" or not model.parts[argument].trainable or unmet:
                optimizer.build(model.trainable_variables)
            if kind == "toggle":
                model.parts[argument].trainable = unmet = not model.parts[argument].trainable
        else:
            swap = kind == "reload_averaged" and optimizer.has_averaged_weights
            if swap or argument == "state_tree":
                optimizer.build(model.trainable_variables)
            if argument in ("keras", "built_weights") and not folder:  # these routes build
                optimizer.build(model.trainable_variables)
            if folder:
                if swap:
                    optimizer.swap_in_averaged_weights()
                model = routes.resumed(
                    model, lambda: new_optimizer(name, options), argument, folder
                )
                if swap:
                    model.optimizer.use_training_weights(model.trainable_variables)
    ending = [*values(model.held), model.optimizer.skipped_steps.numpy()]
    model.optimizer.finalize_variable_values(model.held)
    return [*ending, *values(model.held)]


@pytest.mark.full
@pytest.mark.parametrize("number", SEEDS)
def test_histories(number):
    @seed(number)
    @settings(max_examples=CASES // len(SEEDS), derandomize=False, phases=[Phase.generate])
    @given(
        st.randoms(use_true_random=True).map(
            lambda random: random.choice(tf_optim.list_optimizers())
        ),
        st.tuples(*(st.one_of(st.just({}), st.sampled_from(line)) for line in OPTIONS)),
        st.sampled_from([False, False, True]),
        st.sampled_from([(), (0,), (1,), (1, 2)]),
        HISTORY,
    )
    def check(name, lines, jit_compile, frozen, history):
        options = {key: value for line in lines for key, value in line.items()} | {
            "jit_compile": jit_compile
        }
        try:
            optimizer = new_optimizer(name, options)
        except ValueError:  # a combination that the class refuses
            reject()
        # A pattern must match at the first build.
        frozen = frozen[1:] if "groups" in options else frozen
        events = with_gradients(history, frozen, options)
        unbroken = run(name, options, frozen, events)
        assert np.isfinite(np.concatenate([np.ravel(x).astype(float) for x in unbroken])).all()
        assert unbroken[3] == [kind for kind, _ in events].count("skipped")
        with tempfile.TemporaryDirectory() as folder:
            assert_same(run(name, options, frozen, events, Path(folder)), unbroken)
        # One rounding that falls otherwise would be a visible difference.
        if "state_dtype" in options or "bfloat16" in options.values():
            return
        # Rows are behind until they are finalized.
        ends = slice(4 if "catch_up" in str(options) else 0, None)
        skips_rows = "unlisted_rows" in options or "RowWiseAdagrad" in str(options)
        if (optimizer.catch_up or not optimizer.lazy) and not skips_rows:
            assert_close(run(name, options, frozen, all_dense(events))[ends], unbroken[ends], 1e-4)
        if count := options.pop("gradient_accumulation_steps", None):
            if options.get("weight_decay") is FALLING:  # a schedule counts batches
                options["weight_decay"] = {
                    **FALLING,
                    "decay_steps": FALLING["decay_steps"] // count,
                }
            assert_close(
                run(name, options, frozen, list(merged(events, count)))[ends], unbroken[ends], 1e-4
            )

    check()


FIT = st.fixed_dictionaries(
    {
        "epochs": st.integers(1, 2),
        "batches": st.integers(1, 3),
        "reads": st.sets(st.sampled_from(["batch", "validation", "epoch"])),
        "interrupted": st.sampled_from([False, False, True]),
        "then": st.lists(st.one_of(st.integers(0, 2), st.sampled_from(routes.ROUTES)), max_size=2),
    }
)
# What a replaced variable loses, by the ends of the names in `optimizer.variables`.
FORGOTTEN = ("slow_weights_started", "gradient_accumulator", "listed_rows", "compensation")
FORGOTTEN_BY_RULES = ("lead", "serving", "worth", "started")


def examples(number, count):
    rng = np.random.default_rng(number)
    return np.float32(np.c_[rng.integers(6, size=(count, 3)), rng.normal(size=count)]), np.full(
        (count, 1), -0.5, "f"
    )


def replace(model, index, number):
    variable = model.held[index]
    variable.assign(
        tf.cast(
            np.random.default_rng([1, number, index]).normal(size=variable.shape), variable.dtype
        )
    )


class Reader(keras.callbacks.Callback):
    """Records the weights at some of a fit's events, and may interrupt it after its last batch."""

    def __init__(self, fit, seen):
        super().__init__()
        self.fit, self.seen, self.left = fit, seen, fit["epochs"] * fit["batches"]

    def on_train_batch_end(self, batch, logs=None):
        self.left -= 1
        if "batch" in self.fit["reads"]:
            self.seen += self.model.get_weights()
        if self.fit["interrupted"] and not self.left:
            raise KeyboardInterrupt

    def on_test_begin(self, logs=None):
        self.seen += values(self.model.held)

    def on_epoch_end(self, epoch, logs=None):
        if "epoch" in self.fit["reads"]:
            self.seen += values(self.model.held)


def by_fits(model, new, fits, asks_for_average, is_traced, folder):
    """All the weights that the fits show."""
    seen = []
    for number, fit in enumerate(fits):
        model.run_eagerly = not is_traced
        data = examples(number, fit["batches"])
        with contextlib.suppress(KeyboardInterrupt):
            model.fit(
                *data,
                batch_size=1,
                epochs=fit["epochs"],
                validation_data=data if "validation" in fit["reads"] else None,
                callbacks=[
                    Reader(fit, seen),
                    *[tf_optim.callbacks.AveragedWeights()] * asks_for_average,
                ],
                shuffle=False,
                verbose=0,
            )
        seen += values(model.held)
        for change in fit["then"]:
            if isinstance(change, int):
                replace(model, change, number)
            else:
                model.optimizer.build(model.trainable_variables)
                model = routes.resumed(model, new, change, folder)
    return seen


def by_a_loop(model, fits, asks_for_average):
    """What `by_fits` must give. The model holds its training weights throughout."""
    optimizer, seen = model.optimizer, []
    optimizer.build(model.held)
    names = [variable.name for variable in optimizer.variables]
    tables = [x for x in model.held if f"{x.path.replace('/', '_')}_catch_up_clock" in names]
    is_keras_s_ema = optimizer.use_ema and not asks_for_average
    ends_with_average = (
        optimizer.has_averaged_weights
        and not is_keras_s_ema
        and not optimizer.keep_training_weights
    )

    def served(average=asks_for_average or ends_with_average):
        optimizer.finalize_variable_values(tables)
        with optimizer.averaged_weights() if average else contextlib.nullcontext():
            return values(model.held)

    for number, fit in enumerate(fits):
        x, y = examples(number, fit["batches"])
        for epoch in range(fit["epochs"]):
            for batch in range(fit["batches"]):
                with tf.GradientTape() as tape:
                    loss = optimizer.scale_loss(
                        tf.reduce_mean((model(x[batch : batch + 1]) - y[0]) ** 2)
                    )
                optimizer.apply(tape.gradient(loss, model.held), model.held)
                seen += served() if "batch" in fit["reads"] else []
            if not fit["interrupted"] or epoch + 1 < fit["epochs"]:
                seen += served() * len(fit["reads"] - {"batch"})
        if is_keras_s_ema and not fit["interrupted"]:
            optimizer.finalize_variable_values(model.held)
        seen += served(ends_with_average)
        for index in (change for change in fit["then"] if isinstance(change, int)):
            replace(model, index, number)
            ends = (*FORGOTTEN, *FORGOTTEN_BY_RULES, *["average_started"] * (not is_keras_s_ema))
            path = model.held[index].path.replace("/", "_")
            for variable in optimizer.variables:
                if variable.name in [f"{path}_{end}" for end in ends]:
                    variable.assign(tf.zeros_like(variable))
    return seen


@pytest.mark.full
@pytest.mark.parametrize("number", SEEDS)
def test_histories_of_fits(number):
    @seed(number)
    @settings(max_examples=CASES // len(SEEDS), derandomize=False, phases=[Phase.generate])
    @given(
        st.randoms(use_true_random=True),
        st.tuples(*(st.one_of(st.just({}), st.sampled_from(line)) for line in OPTIONS)),
        st.lists(FIT, min_size=2, max_size=4),
    )
    def check(random, lines, fits):
        name = random.choice([*tf_optim.list_optimizers(), *["ScheduleFreeAdamW", "AdamW"] * 5])
        is_traced = random.random() < 0.05
        options = {key: value for line in lines for key, value in line.items()} | {
            "jit_compile": False
        }

        def new():
            return new_optimizer(name, options)

        try:
            asks_for_average = new().has_averaged_weights and random.random() < 0.5
        except ValueError:
            reject()
        note(f"{name}, {asks_for_average=}, {is_traced=}")
        of_model = {key: options[key] for key in ("weight_type", "width") if key in options}
        first, second = (routes.holder(new(), routes.Trainee, **of_model) for _ in range(2))
        with tempfile.TemporaryDirectory() as folder:
            seen = by_fits(first, new, fits, asks_for_average, is_traced, Path(folder))
        expected = by_a_loop(second, fits, asks_for_average)
        if not is_traced:
            assert_same(seen, expected)
        elif "state_dtype" not in options and "bfloat16" not in options.values():
            # A graph may round otherwise.
            assert_close(seen, expected, 1e-4)

    check()
