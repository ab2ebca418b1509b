"""Carries a run over to a model whose tables have other rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from tf_optim._groups.selection import Candidates, Selection
from tf_optim._keras.multi_optimizer import is_multi_optimizer
from tf_optim._keras.optimizers import all_optimizers, engine_of, parts_of
from tf_optim._keras_versions import is_a, is_from_keras_2
from tf_optim._runtime import evaluation
from tf_optim._structure.layers import all_layers
from tf_optim._structure.pairs import Pair, pair_weights
from tf_optim._structure.variables import key, path_of, shape_of, weights_of
from tf_optim._utils.scopes import detached
from tf_optim.loss_scale import unwrapped
from tf_optim.optimizer import Optimizer, building
from tf_optim.saving import loader, saver
from tf_optim.saving.reading import SavedState
from tf_optim.saving.rows import carried_added, carried_record
from tf_optim.saving.validation import AFRESH

_WRAPPER = keras.optimizers.LossScaleOptimizer


def warm_start(
    model: keras.Model, source: keras.Model, rows: Mapping[Any, Any] | None = None
) -> None:
    """Lets a model go on from another one, whose embedding tables may have other numbers of rows.

    It copies the weights, and the optimizer's state with its step count. A new row keeps the
    weights that `model` has for it, and gets fresh state. The settings of `model`'s optimizer stay,
    its learning rate too. Under a strategy with several workers, all of them must call this.

    Args:
        model: A built model with the layers of `source`, compiled with the same algorithm.
            `state_dtype`, `catch_up`, `shard_state`, the average and the strategy may differ, but
            no other setting that adds state, such as `amsgrad` or gradient accumulation.
        source: A model that is compiled with a tf_optim optimizer, such as one from
            `keras.saving.load_model`.
        rows: A dict from a pattern, as in a group's `params`, to an integer array that gives each
            new row's old row, or -1 for none. In the other tables, row `i` stays row `i`.

    Raises:
        ValueError: If a shape or the state cannot be carried over, or a row is out of range. No
            weight and no state has been changed then.

    Example:
        ```python
        def recommender(items):
            table = keras.layers.Embedding(items, 8, name="items")
            model = keras.Sequential([keras.Input((), dtype="int32"), table, keras.layers.Dense(1)])
            model.compile(optimizer=tf_optim.Adam(catch_up=True), loss="mse")
            return model


        today = recommender(3)
        today.train_on_batch(keras.ops.arange(3), keras.ops.ones(3))
        tomorrow = recommender(4)
        tf_optim.warm_start(tomorrow, today, rows={"items": [0, 2, -1, -1]})
        ```
    """
    optimizers = _checked_optimizers(model, "model")
    sources = _checked_optimizers(source, "source")
    if len(optimizers) != len(sources):
        raise ValueError(
            f"`model` has {len(optimizers)} optimizers, but `source` has {len(sources)}."
        )
    pairs = pair_weights(model, source, _rows_by_variable(model, rows))

    # Everything is checked before anything is written.
    _check_direction(optimizers, sources, pairs)
    try:
        writes = [_checked_state(*both, pairs) for both in zip(optimizers, sources, strict=True)]
    except ValueError as error:  # the advice for a file does not apply
        advice = "Give the optimizer of `model` the same setting as that of `source`."
        raise ValueError(str(error).replace(AFRESH, advice)) from None

    def write() -> None:
        for write_state in writes:
            write_state()
        for pair in pairs:
            pair.new.assign(pair.carried(pair.old.numpy(), pair.new.numpy()))
        for layer in all_layers(model):
            if is_a(layer, "layers.Normalization"):  # it keeps a copy of its weights
                layer.finalize_state()
        _copy_seeds(model, source)
        _copy_wrappers(engine_of(model.optimizer), engine_of(source.optimizer))

    detached(write)


def _checked_optimizers(model: Any, name: str) -> list[Optimizer]:
    """Returns the optimizers of the argument `name`, or raises if it cannot take part."""
    if not is_a(model, "Model"):
        raise TypeError(
            f"`{name}` must be a Keras model; got {model!r}. For a file, call `load_model` first."
        )
    # In Keras 2, a model that has only `compute_loss` never counts as built.
    if not (model.built or is_from_keras_2(model)) or not weights_of(model):
        raise ValueError(f"`{name}` has no weights yet. Call it on a batch first.")
    if getattr(model, "optimizer", None) is None:
        raise ValueError(
            f"`{name}` is not compiled. Call its `compile` with a tf_optim optimizer, or, if it "
            "comes from a file with an optimizer's state, load it without `compile=False`."
        )

    optimizers = all_optimizers(model)
    parts = list(parts_of(model.optimizer))
    innermost = [part for part in parts if len(list(parts_of(part))) == 1]
    has_others = not all(isinstance(part, Optimizer) for part in innermost)
    if not optimizers or (has_others and len(parts) > 1):
        raise ValueError(
            f"`{name}` must be compiled with a tf_optim optimizer. `tf_optim.from_keras` converts "
            "one of Keras's, with its state."
        )
    return optimizers


def _check_direction(
    optimizers: Sequence[Optimizer], sources: Sequence[Optimizer], pairs: Sequence[Pair]
) -> None:
    """Refuses a call whose arguments seem swapped, which would overwrite the trained model."""

    def has_trained(among: Sequence[Optimizer]) -> bool:
        return any(optimizer._opt_state.calls for optimizer in among)

    shrinks = any(shape_of(pair.new) < shape_of(pair.old) for pair in pairs)
    if shrinks and has_trained(optimizers) and not has_trained(sources):
        raise ValueError(
            "`model` has been trained, while `source` has not and has more rows. The new model "
            "comes first: `warm_start(new_model, trained_model)`."
        )


def _rows_by_variable(model: keras.Model, rows: Any) -> dict[int, Any]:
    """Returns the arrays in the argument `rows` by the keys of the variables that they are for."""
    if rows is None:
        return {}
    if not isinstance(rows, Mapping):
        raise TypeError(
            "`rows` must be a dict from a pattern to each new row's old row, as in "
            f'`{{"items": old_rows}}`; got {type(rows).__name__}.'
        )
    candidates = Candidates(weights_of(model))
    in_model = set(map(key, weights_of(model)))
    found: dict[int, Any] = {}
    for pattern, old_rows in rows.items():
        selection = Selection(pattern, "`rows`")
        selection.check(candidates)
        variables = [x for x in selection.pick(candidates) if key(x) in in_model]
        if not variables:
            raise ValueError(f"{pattern!r} in `rows` selects no variable of `model`.")
        for variable in variables:
            if key(variable) in found:
                raise ValueError(f"Two entries of `rows` select {path_of(variable)}.")
            found[key(variable)] = np.asarray(old_rows)
    return found


def _checked_state(
    optimizer: Optimizer, source: Optimizer, pairs: Sequence[Pair]
) -> Callable[[], None]:
    """Checks that the source's state fits, and returns the function that writes it."""
    state = optimizer._opt_state
    old_state = source._opt_state
    if state.algorithm.name != old_state.algorithm.name:
        raise ValueError(
            f"`model` is compiled with {state.algorithm.label}, which cannot use the state of "
            f"`source`'s {old_state.algorithm.label}."
        )

    # The source's state, up to date, for the variables that have any.
    building.claim_deferred(old_state, [pair.old for pair in pairs])
    by_key = {key(pair.old): pair for pair in pairs}
    parameters = old_state.parameters.values()
    evaluation.catch_up(old_state, parameters)
    snapshot = saver.take_snapshot(old_state)
    # The records of frozen variables that were only loaded come last, and have no parameter.
    trained = [
        (by_key[key(parameter.variable)], parameter, record)
        for parameter, record in zip(parameters, snapshot.records, strict=False)
        if key(parameter.variable) in by_key
    ]

    variables = [pair.new for pair, _, _ in trained]
    try:
        building.claim_deferred(state, variables or None)
    except ValueError:  # what a failed `load_weights` has left, which no step could use either
        state.deferred = ()
    if variables and not optimizer.built:
        optimizer.build(variables)  # a subclass's too
    building.build(state, variables)
    receivers = [state.parameters[key(variable)] for variable in variables]

    records = []
    for (pair, old, record), new in zip(trained, receivers, strict=True):
        records.append(carried_record(record, pair, old, new))
    snapshot = replace(
        snapshot,
        scalars={name: x for name, x in snapshot.scalars.items() if name != "learning_rate"},
        records=records,
        added=carried_added(old_state.added, pairs),
        window=carried_added(old_state.window, pairs),
    )

    # From here on, it is loaded as a file would be.
    checked = loader.read_snapshot(state, SavedState(snapshot.manifest(), snapshot.arrays()))
    assert checked
    return loader.checked_restore(
        state, checked, dict(zip(receivers, checked.records, strict=True))
    )


def _copy_seeds(model: keras.Model, source: keras.Model) -> None:
    """Lets Dropout and the like go on with the source's random numbers."""

    def seeds(owner: keras.Model) -> list[keras.Variable]:
        return [variable for variable in owner.variables if variable.name == "seed_generator_state"]

    if len(seeds(model)) == len(seeds(source)):
        for new, old in zip(seeds(model), seeds(source), strict=True):
            new.assign(old.numpy())


def _copy_wrappers(wrapper: Any, source: Any) -> None:
    """Copies what the optimizers around ours count: the loss scale, or a MultiOptimizer's steps."""
    if is_multi_optimizer(unwrapped(wrapper)) and is_multi_optimizer(unwrapped(source)):
        unwrapped(wrapper)._iterations.assign(unwrapped(source)._iterations)
    if isinstance(wrapper, _WRAPPER) and isinstance(source, _WRAPPER):
        scale: dict[str, Any] = {}
        source.save_own_variables(scale)
        wrapper.load_own_variables(scale)
