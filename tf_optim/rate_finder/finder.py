"""`find_learning_rate` itself: checks the arguments, and runs the phases in order."""

from __future__ import annotations

import contextlib
import tempfile
import warnings
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_optim._keras.multi_optimizer import USE_GROUPS, is_multi_optimizer
from tf_optim._keras_versions import is_from_keras_2
from tf_optim.arguments import COUNT, POSITIVE, Number
from tf_optim.loss_scale import unwrapped
from tf_optim.quasi_newton import QuasiNewton
from tf_optim.rate_finder.batches import HELD_OUT_BATCHES, read_batches, split
from tf_optim.rate_finder.optimizers import default_rate
from tf_optim.rate_finder.result import RangeTest, smoothed
from tf_optim.rate_finder.runner import Runner
from tf_optim.rate_finder.sandbox import Sandbox
from tf_optim.rate_finder.search import MAX_TRIALS, Search
from tf_optim.rate_finder.sweep import proposal, sweep
from tf_optim.rate_finder.trials import Trials

TRIAL_STEPS_PER_RATE = 3


def find_learning_rate(
    model: keras.Model,
    data: Any,
    y: Any = None,
    *,
    min_lr: float = 1e-6,
    max_lr: float = 10.0,
    steps: int = 100,
    batch_size: int | None = None,
    verbose: int = 1,
    trial_steps: int | None = None,
) -> RangeTest:
    """Finds a learning rate by short training runs, then puts everything back.

    A range test, with one batch at each of `steps` rising rates, proposes a rate. That rate, the
    optimizer's present rate and its class's default then each get a trial: a run at a constant
    rate, from the same weights and on the same batches. Further trials close in on the rate with
    the lowest loss on held-out batches. Of the rates that do about as well as that one, the lowest
    is suggested, because longer runs favour lower rates.

    It trains for at most `1 + steps + 8 * trial_steps` steps, which is 2,501 by default. The
    model's weights, random state, metrics and history, and its optimizers, are afterwards as they
    were. Only the rate of `model.optimizer` is varied.

    Args:
        model: A compiled model, trained or not.
        data: What `fit` takes as `x`, or a pair of arrays `(x, y)`. It is read once, and repeated
            if it is too short.
        y: The targets, if `data` is arrays.
        min_lr: The lowest learning rate to try. Defaults to `1e-6`.
        max_lr: The highest learning rate to try. Defaults to `10.0`.
        steps: The number of rates in the range test. Defaults to `100`.
        batch_size: The batch size, if `data` is arrays. `None` is 32, as in `fit`.
        verbose: `0` hides the progress bar. Defaults to `1`.
        trial_steps: The length of a trial, in updates of the weights. The nearer it is to the
            length of your real run, the better the advice. `None` is `3 * steps`.

    Returns:
        An object with the rate to train with as `suggestion`, the runs as `trials`, the range test
        as `rates`, `losses` and `smoothed`, and a method `plot(path=None)`.

    Example:
        ```python
        model.compile(optimizer=tf_optim.AdamW(), loss="mse")
        result = tf_optim.find_learning_rate(model, x, y, steps=30)
        model.optimizer.learning_rate = result.suggestion
        ```
    """
    if is_from_keras_2(model):
        raise TypeError(
            "`find_learning_rate` needs a model of Keras 3: it drives the training step, and "
            "restores the model, in ways that Keras 2 does not have."
        )
    if getattr(model, "optimizer", None) is None:
        raise ValueError("`find_learning_rate` needs a compiled model.")
    optimizer = unwrapped(model.optimizer)
    if isinstance(optimizer, QuasiNewton):
        raise ValueError(f"{type(optimizer).__name__} has no learning rate to find.")
    if is_multi_optimizer(optimizer):
        raise ValueError(
            f"`find_learning_rate` needs an optimizer with one learning rate. {USE_GROUPS}",
        )
    low = POSITIVE.check("min_lr", min_lr)
    high = Number(low, ends="()").check("max_lr", max_lr)
    steps = Number(2, integer=True).check("steps", steps)
    if trial_steps is None:
        trial_steps = TRIAL_STEPS_PER_RATE * steps
    length = COUNT.check("trial_steps", trial_steps) * (optimizer.gradient_accumulation_steps or 1)
    if y is None and isinstance(data, tuple) and len(data) == 2:
        data, y = data
    known_rates = _known_rates(optimizer, low, high)
    rates = np.geomspace(low, high, steps).tolist()

    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "The last steps .* were skipped")  # some rates must fail
        overflow = stack.enter_context(tempfile.TemporaryFile())
        sandbox = stack.enter_context(Sandbox(model))
        runner = Runner(sandbox, budget=steps + MAX_TRIALS * length, verbose=verbose)
        runner.set_rate(low)
        batches = read_batches(
            model,
            data,
            y,
            batch_size=batch_size,
            count=max(steps, length) + HELD_OUT_BATCHES,
            overflow=overflow,
            on_first_batch=runner.build,
        )
        training, held_out = split(batches)

        # The range test proposes, and the trials decide.
        losses = sweep(runner, training, rates)
        trials = Trials(runner, training, held_out, length, losses)
        search = Search(trials.run, known_rates, trials.start_loss, low, high)
        search.explore(proposal(rates, losses))
        chosen = search.confirm(
            search.choose(),
            data_repeats=len(training) < length,
            is_multiplier=getattr(optimizer, "rate_is_multiplier", False),
        )
        runner.finish(chosen.rate, chosen.loss)

    if not chosen.checks:
        warnings.warn(
            f"Training diverged at every rate down to {chosen.rate:.2g}. Check the data for NaN "
            "and for large values, or lower `min_lr`.",
            stacklevel=2,
        )
    return RangeTest(
        rates=rates[: len(losses)],
        losses=losses,
        smoothed=smoothed(losses),
        suggestion=chosen.rate,
        trials=tuple(sorted(search.trials, key=lambda trial: trial.rate)),
    )


def _known_rates(optimizer: Any, low: float, high: float) -> list[float]:
    """Returns the rates that the suggestion must not lose to: the class's default, and the present
    one.
    """
    present = float(tf.convert_to_tensor(optimizer.learning_rate))
    present = float(f"{present:.6g}")  # without float32's rounding error
    rates = []
    for rate in (default_rate(optimizer), present):
        if rate:  # a warm-up starts at 0
            rates.append(min(max(rate, low), high))
    return rates
