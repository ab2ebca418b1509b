"""Wraps Keras's methods, once, on import: `model.compile(Adam())` looks the method up before `Adam`
is created.
"""

from __future__ import annotations

import contextlib
import inspect
import json
import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_optim._keras import advice, evaluations, lookups, serving, steps, wrappers
from tf_optim._keras.callback import Callback
from tf_optim._keras.fitting import Fit
from tf_optim._keras.multi_optimizer import MULTI_OPTIMIZER
from tf_optim._keras.optimizers import (
    Adapter,
    all_optimizers,
    compiled_optimizers,
    ours_in,
    quasi_newton_of,
)
from tf_optim._keras.patching import Method, defining_class, patched, wrap
from tf_optim._keras.state_tree import renamed
from tf_optim._keras_versions import is_a, keras_of
from tf_optim._structure.matching import differ_in_rows
from tf_optim.loss_scale import LossScaleOptimizer
from tf_optim.optimizer import Optimizer
from tf_optim.quasi_newton import QuasiNewton
from tf_optim.saving.validation import WARM_START

# The models whose `jit_compile` Keras has chosen, before their optimizers were all known.
_with_default_jit = weakref.WeakSet[keras.Model]()


def introduce(model: keras.Model, trains: bool = False) -> None:
    """Tells the compiled optimizers of their model, and its tables that these now train them.

    A model that is compiled without an optimizer is to be evaluated, so it `trains` nothing.
    """
    for optimizer in compiled_optimizers(model):
        optimizer._opt_state.groups.meet(model)
    if trains:
        lookups.introduce(model, compiled_optimizers(model))
    if trains and (quasi_newton := quasi_newton_of(model)):
        quasi_newton.restart()  # the loss may be another


def _compile(method: Method, model: keras.Model, *args: Any, **kwargs: Any) -> None:
    """Wraps `compile`: puts our loss scale wrapper in place of the one that Keras adds, and
    introduces the model.
    """
    given = args[0] if args else kwargs.get("optimizer")
    if isinstance(given, Adapter):
        name = type(given).__name__
        raise TypeError(
            f"keras2.{name} is for Keras 2, but this model is one of Keras 3. Write `import "
            f"tf_optim`, and use `tf_optim.{name}` or `tf_optim.create_optimizer`."
        )
    if isinstance(given, QuasiNewton):
        evaluations.check_precision(model, given)
    previous = getattr(model, "optimizer", None)
    _with_default_jit.discard(model)
    if _decomposes_matrices([given]):
        call = inspect.signature(method).bind(model, *args, **kwargs)
        if call.arguments.get("jit_compile", "auto") == "auto":
            call.arguments["jit_compile"] = False
        method(*call.args, **call.kwargs)
    else:
        method(model, *args, **kwargs)
        if kwargs.get("jit_compile", "auto") == "auto":
            _with_default_jit.add(model)
    added = model.optimizer
    if type(added) is keras.optimizers.LossScaleOptimizer and added is not given:
        inner = added.inner_optimizer
        if isinstance(previous, LossScaleOptimizer) and previous.inner_optimizer is inner:
            model.optimizer = previous  # the run goes on, so its scale does too
        elif isinstance(inner, Optimizer):
            model.optimizer = LossScaleOptimizer(inner, name=added.name)
    introduce(model, trains=given is not None)
    if compiled_optimizers(model) or quasi_newton_of(model):
        advice.warn_if_fit_cannot_work(model)


def _decomposes_matrices(optimizers: Sequence[Any]) -> bool:
    """Returns whether an optimizer decomposes matrices, as Soap does.

    XLA would take minutes to compile such a step whole. It writes out its own solver for each
    matrix, where TensorFlow calls a library's.
    """
    return any(part._opt_state.has_refresh for part in ours_in(optimizers))


def fit(method: Method, model: keras.Model, *args: Any, **kwargs: Any) -> Any:
    """Wraps `fit`: puts our callback ahead of the user's."""
    serving.catch_up_shared_tables(model)
    quasi_newton = quasi_newton_of(model)
    optimizers = all_optimizers(model)
    if not optimizers and not quasi_newton:
        return method(model, *args, **kwargs)

    call = inspect.signature(method).bind(model, *args, **kwargs)
    callbacks: Any = call.arguments.get("callbacks")
    with contextlib.ExitStack() as stack:
        first: Callback
        if quasi_newton:
            evaluations.check_callbacks(callbacks, quasi_newton)
            evaluations.forget_outdated_step(model, quasi_newton)
            first = evaluations.Evaluations(model, quasi_newton)
        else:
            first = Fit(model, optimizers)
            stack.enter_context(first.running())
        if is_a(callbacks, "callbacks.CallbackList"):
            first.set_params(callbacks.params)
            callbacks.callbacks.insert(0, first)
            stack.callback(callbacks.callbacks.remove, first)
        else:
            call.arguments["callbacks"] = [first, *keras.tree.flatten(callbacks or [])]
        return method(*call.args, **call.kwargs)


def train_on_batch(method: Method, model: keras.Model, *args: Any, **kwargs: Any) -> Any:
    """Wraps `train_on_batch`. To a quasi-Newton optimizer, the batch is the whole data."""
    serving.before_a_batch(model)
    if quasi_newton := quasi_newton_of(model):
        evaluations.forget_outdated_step(model, quasi_newton)
    logs = _on_batch(method, model, *args, **kwargs)
    if quasi_newton:
        evaluations.finish(quasi_newton)
    return logs


def _on_batch(method: Method, model: keras.Model, *args: Any, **kwargs: Any) -> Any:
    with steps.repeating_the_batch(model):
        return method(model, *args, **kwargs)


class _WithStep:
    """A model with another step, for the function that Keras makes of that step."""

    def __init__(self, model: keras.Model, name: str, step: Method) -> None:
        vars(self).update({"_model": model, name: step})

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._model, name, value)


def with_step(model: keras.Model, name: str, step: Method) -> Any:
    """Returns what to give Keras in place of the model, so that it runs `step`.

    A patch would not do, since Keras 2 looks the step up only when it traces the function.
    """
    introduce(model)
    return _WithStep(model, name, step)


def step_of(model: keras.Model, name: str, weigh: steps.Weigh) -> Method:
    """Returns what each replica is to run in place of the model's `train_step` or `test_step`."""
    quasi_newton = quasi_newton_of(model)
    if quasi_newton and name == "train_step":
        return evaluations.evaluating(model, quasi_newton, weigh)
    return steps.corrected(model, name, weigh)


def _make_function(step_name: str) -> Method:
    """Returns the wrapper for the method that turns `train_step` or `test_step` into a function."""

    def make(method: Method, model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        if model in _with_default_jit and _decomposes_matrices(all_optimizers(model)):
            model.jit_compile = False
        if steps.needs_corrections(model):
            model = with_step(model, step_name, step_of(model, step_name, steps.weigh_keras_3))
        return method(model, *args, **kwargs)

    return make


def _build_from_a_batch(method: Method, model: keras.Model, *args: Any, **kwargs: Any) -> None:
    """Lets Keras learn a batch's shapes from the first replica's share.

    It would take the replicas' mean, which strings and uneven shares do not have.
    """
    strategy = model.distribute_strategy

    def first_share(_: Method, reduce_op: Any, batch: Any, axis: Any) -> Any:
        return keras.tree.map_structure(lambda x: strategy.experimental_local_results(x)[0], batch)

    with contextlib.ExitStack() as stack:
        if strategy.num_replicas_in_sync > 1 and steps.needs_corrections(model):
            stack.enter_context(patched(strategy, "reduce", first_share))
        method(model, *args, **kwargs)


def save(method: Method, model: keras.Model, filepath: Any, *args: Any, **kwargs: Any) -> Any:
    # Keras empties the old file before it asks for the config, which fails for some schedules and
    # functions.
    if (
        compiled_optimizers(model)
        and str(filepath).endswith(".keras")
        and kwargs.get("include_optimizer", True)
    ):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they come again in the real save
            json.dumps(keras_of(model).saving.serialize_keras_object(model.optimizer))
    return method(model, filepath, *args, **kwargs)


def load_weights(method: Method, model: keras.Model, *args: Any, **kwargs: Any) -> Any:
    """Wraps `load_weights`: the error for a table of another size says what to do."""
    if getattr(model, "optimizer", None) is not None and not all_optimizers(model):
        return method(model, *args, **kwargs)

    def load_table(load: Method, layer: keras.layers.Embedding, store: Any) -> None:
        try:
            load(layer, store)
        except ValueError as error:
            shape = (layer.input_dim, layer.output_dim)
            if "0" in store.keys() and differ_in_rows(store["0"].shape, shape):  # noqa: SIM118
                raise ValueError(f"{error}\n{WARM_START}") from None
            raise

    with patched(keras_of(model).layers.Embedding, "load_own_variables", load_table):
        return method(model, *args, **kwargs)


def _set_state_tree(method: Method, model: keras.Model, state_tree: Mapping[str, Any]) -> None:
    is_ours = compiled_optimizers(model) or quasi_newton_of(model)
    if is_ours and "optimizer_variables" in state_tree:
        state_tree = {
            **state_tree,
            "optimizer_variables": renamed(state_tree["optimizer_variables"], model.optimizer),
        }
    method(model, state_tree)


def _install() -> None:
    def on_models(name: str, hook: Method) -> None:
        wrap(defining_class(keras.Model, name), name, hook)

    on_models("compile", _compile)
    on_models("fit", fit)
    on_models("make_train_function", _make_function("train_step"))
    on_models("make_test_function", _make_function("test_step"))
    on_models("train_on_batch", train_on_batch)
    on_models("test_on_batch", _on_batch)
    on_models("_maybe_symbolic_build", _build_from_a_batch)
    on_models("save", save)
    on_models("load_weights", load_weights)
    on_models("set_state_tree", _set_state_tree)

    wrap(keras.layers.Embedding, "call", lookups.call)
    wrap(tf.GradientTape, "__enter__", lookups.enter_tape)
    wrap(tf.GradientTape, "__exit__", lookups.exit_tape)

    loss_scale = keras.optimizers.LossScaleOptimizer
    wrap(loss_scale, "build", wrappers.build)
    wrap(loss_scale, "scale_loss", wrappers.scale_loss)
    wrap(loss_scale, "set_weights", wrappers.set_weights)
    wrap(loss_scale, "_lookup_dependency", wrappers.lookup_dependency)
    for cls in filter(None, (loss_scale, MULTI_OPTIMIZER)):
        wrap(cls, "save_own_variables", wrappers.save_own_variables)
        wrap(cls, "load_own_variables", wrappers.load_own_variables)


_install()
