"""Puts averaged weights into the model, for good or for a while. These run between steps, eagerly."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import tensorflow as tf

from ..scopes import scope
from ..structure.identity import fingerprint
from . import kernels
from .descent import Descent
from .entry import Entry
from .launch import Body
from .recipe import AVERAGE, COMPENSATION, Stored
from .replicas import CrossReplica, Replicas
from .store import Store

WEIGHTS = "weights"


def averaged(store: Store, entries: Iterable[Entry]) -> list[Entry]:
    """Those of `entries` that have an average with at least one step in it."""
    keeping = [e for e in entries if not e.overwritten and (AVERAGE in e.recipe.names or e.recipe.rule.evaluate)]
    steps = store.steps if keeping else 0
    return [entry for entry in keeping if steps > entry.first_step]


def _convert(store: Store, entries: Sequence[Entry], body: Body) -> None:
    if not entries:
        return
    replicas = CrossReplica(store.strategy) if store.strategy else Replicas()
    rates = tf.zeros([1 + max(entry.settings["rate_source"] for entry in entries)], tf.float64)
    norms = tf.zeros([len(entries)], tf.float64)
    with scope(store.strategy):
        Descent.start(store, replicas, entries, rates, tf.ones([], tf.float64), norms).convert(body)


def _changed_slots(entry: Entry) -> list[Stored]:
    """The slots that `kernels.evaluate` may write."""
    written = (COMPENSATION, *entry.recipe.rule.evaluate_writes)
    return [slot for slot in entry.slots if slot.name in written]


def finalize(store: Store, entries: Iterable[Entry]) -> None:
    """Leaves the averaged weights in the model."""
    chosen = averaged(store, entries)
    _convert(store, chosen, kernels.evaluate)
    for entry in chosen:
        entry.stash = {}


def _unfrozen(store: Store) -> list[Entry]:
    """Frozen variables stay as they are, as at the end of `fit`, unless the whole model is frozen for serving."""
    entries = list(store.entries.values())
    return [entry for entry in entries if entry.variable.trainable] or entries


def swap_in(store: Store) -> bool:
    """Puts the averaged weights in the model and keeps the training ones. False if that is done already."""
    entries, steps = averaged(store, _unfrozen(store)), store.steps
    if any(entry.holds_average(steps) for entry in entries):
        return False
    for entry in entries:
        entry.stash = {slot.name: entry.read(slot).numpy() for slot in _changed_slots(entry)}
        entry.stash[WEIGHTS], entry.stash_step = entry.value.numpy(), steps
    _convert(store, entries, kernels.evaluate)
    for entry in entries:
        entry.stash_mark = fingerprint(entry.value)
    return True


def swap_out(store: Store) -> None:
    """Brings back the weights that `swap_in` has kept, bit for bit, unless training has gone on since."""
    entries = [entry for entry in store.entries.values() if entry.stash]
    steps = store.steps if entries else 0
    for entry in entries:
        stash, entry.stash = entry.stash, {}
        if entry.stash_step == steps:
            entry.value.assign(stash[WEIGHTS])
            for slot in _changed_slots(entry):
                entry.write(slot, stash[slot.name])


def resume(store: Store) -> None:
    """Makes the model hold its training weights, also after `finalize` where the rule can rebuild them.

    Weights that were frozen or replaced since `swap_in` are the user's choice, and stay.
    """
    steps, unfrozen = store.steps, set(_unfrozen(store))
    for entry in store.entries.values():
        if entry not in unfrozen or not entry.holds_average(steps):
            entry.stash = {}
    swap_out(store)
    if store.algorithm.rule.resume:
        entries = averaged(store, store.entries.values())
        _convert(store, [entry for entry in entries if entry.variable.trainable], kernels.resume)


def require(store: Store) -> None:
    settings = store.settings
    if not (settings["use_ema"] or settings["swa_start"] is not None or store.algorithm.rule.evaluate):
        raise ValueError("This optimizer keeps no average: give it `use_ema=True` or `swa_start`.")
