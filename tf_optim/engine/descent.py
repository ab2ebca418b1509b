"""A real step, given the gradients summed over replicas: picks each variable's kernel and launches it."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from ..rule import REFRESH_IN, Tensor
from . import coefficients, kernels
from .entry import Entry
from .kernels import Outcome
from .launch import Body, Job, launch, launch_all, uncompiled, when, write
from .recipe import AVERAGE, SLOW
from .replicas import Replicas
from .rows import Gradient, Masked, Rows
from .store import Store
from .view import Form, Task

# For each variable, its gradient on each local replica.
Gradients: TypeAlias = Mapping[Entry, Sequence[Gradient]]


def _form(store: Store, entry: Entry, gradient: Gradient) -> Form:
    recipe = entry.recipe
    if isinstance(gradient, Masked):
        return "masked"
    if not isinstance(gradient, Rows):
        return "dense"
    if not entry.takes_rows:
        return "exact" if recipe.rowwise and entry.homes[0].owner is None and not store.monitor else "spread"
    return "rows" if recipe.rowwise and SLOW not in recipe.names else "frozen"


def _constraint(entry: Entry) -> Any:
    return getattr(entry.variable, "constraint", None)


class Descent:
    """The launches of one real step. `entries` are all the variables that it touches."""

    def __init__(self, store: Store, replicas: Replicas, entries: Sequence[Entry], table: Tensor) -> None:
        self.store, self.replicas, self.entries = store, replicas, entries
        self.places = {entry: place for place, entry in enumerate(entries)}
        # Each job takes its row as an argument of its own. The loops for like tensors are then equal, and XLA
        # compiles them once for each launch; rows sliced inside a kernel would make them all differ.
        self.table, self.rows = table, tf.unstack(table)
        self.pooled: tuple[str, ...] = ()

    @classmethod
    def start(
        cls,
        store: Store,
        replicas: Replicas,
        entries: Sequence[Entry],
        rates: Tensor,
        unscale: Tensor,
        norms: Tensor,
    ) -> Descent:
        assert store.table is not None
        table = replicas.copies(store.table)[0]
        settings = tf.raw_ops.ReadVariableOp(resource=table.handle, dtype=tf.float64)
        settings = tf.gather(settings, [entry.row for entry in entries])
        settings.set_shape((len(entries), store.table.shape[1]))
        steps = replicas.read(store.scalars["iteration"].value)
        steps = steps // store.accumulation if store.accumulation > 1 else steps
        static = (store.algorithm, coefficients.Stages.of(store.settings))
        tensors = [settings, rates, steps, unscale, norms]
        with tf.device(table.device):  # these few operations cost less than a launch of XLA
            return cls(store, replicas, entries, launch(coefficients.compute, static, tensors, uncompiled(store.mode)))

    def column(self, name: str) -> Tensor:
        return self.table[:, coefficients.names(self.store.algorithm).index(name)]

    def _jobs(self, entry: Entry, gradient: Sequence[Gradient] | None, **task: Any) -> list[Job]:
        """One job for each replica, or, with sharded state, for each piece."""
        form = "none" if gradient is None else _form(self.store, entry, gradient[0])
        weights = self.replicas.copies(entry.value)
        jobs = []
        for home, slots in entry.pieces:
            static = Task(entry.recipe, form, self.pooled, home.span, home.owner is not None, **task)
            if home.owner is not None and len(weights) == 1:
                raise RuntimeError("shard_state=True cannot run inside a step that XLA compiles per replica.")
            copies = [self.replicas.copies(slot.value) for slot in slots.values()]
            for replica in range(len(weights)) if home.owner is None else [home.owner]:
                tensors = [self.rows[self.places[entry]], weights[replica].handle]
                tensors += [copy[replica if home.owner is None else 0].handle for copy in copies]
                if gradient is not None:
                    tensors += [gradient[replica]] if form == "dense" else gradient[replica]
                jobs.append(Job(static, tensors, weights[replica].device, entry.recipe.size))
        return jobs

    def _launch(self, body: Body, jobs: Mapping[Entry, Sequence[Job]]) -> dict[Entry, list[Outcome]]:
        """Runs the jobs and hands new weights over. Returns one outcome for each piece."""
        results = iter(launch_all(body, [job for each in jobs.values() for job in each], self.store.mode))
        outcomes = {entry: [next(results) for _ in each][: len(entry.pieces)] for entry, each in jobs.items()}
        for entry, each in outcomes.items():
            if not each[0].handed:
                continue
            for copy in self.replicas.copies(entry.value):
                with tf.device(copy.device):
                    parts = zip(*(outcome.handed for outcome in each), strict=True)
                    handed = [tf.concat(part, 0) if len(part) > 1 else part[0] for part in parts]
                    if len(handed) == 1:
                        write(copy.handle, handed[0])
                    else:
                        static = (entry.role.shape, self.store.mode)
                        launch(kernels.receive_rows, static, [copy.handle, *handed], self.store.mode)
        return outcomes

    def convert(self, body: Body) -> None:
        """Runs a kernel that takes no gradient on every entry."""
        self._launch(body, {entry: self._jobs(entry, None) for entry in self.entries})

    def _append(self, values: Mapping[str, Tensor]) -> None:
        columns = tf.tile(tf.stack(list(values.values()))[None], [len(self.entries), 1])
        self.table, self.pooled = tf.concat([self.table, columns], 1), self.pooled + tuple(values)
        self.rows = tf.unstack(self.table)

    def _pool(self, gradients: Gradients) -> None:
        store, pool = self.store, self.store.algorithm.rule.reduction
        assert pool
        self._append({name: self.replicas.read(store.scalars[name].value) for name in store.pooled})
        jobs = [self._jobs(entry, gradient)[0] for entry, gradient in gradients.items()]
        totals = tf.unstack(tf.reduce_sum(tf.stack(launch_all(kernels.measure, jobs, store.mode)), 0))
        names = coefficients.names(store.algorithm) + self.pooled
        h = coefficients.as_settings(store.algorithm, dict(zip(names, tf.unstack(self.rows[0]), strict=True)))
        new = pool.combine(totals, h)
        for name, value in new.items():
            self.replicas.assign(store.scalars[name].value, value)
        self._append({f"next_{name}": value for name, value in new.items()})

    def _refresh(self, gradients: Gradients) -> None:
        mode = uncompiled(self.store.mode)
        for entry, gradient in gradients.items():
            if (countdown := entry.pieces[0].slots.get(REFRESH_IN)) is not None:
                jobs = self._jobs(entry, gradient)
                due = self.replicas.read(countdown.value) <= 0
                when(due, functools.partial(launch_all, kernels.refresh, jobs, mode))

    def _constrain(self, entry: Entry) -> None:
        """A constraint is the user's code: it need not compile, and it runs once so that copies stay equal."""
        replicas, dtype, wide = self.replicas, entry.value.dtype, entry.recipe.compute

        def constrained(x: Tensor) -> Tensor:
            return tf.ensure_shape(tf.cast(_constraint(entry)(tf.cast(x, dtype)), dtype), entry.role.shape)

        with tf.device(replicas.copies(entry.value)[0].device):
            free = replicas.read(entry.value)
            w = constrained(free)
            replicas.assign(entry.value, w)
            for name in entry.recipe.rule.offsets:
                slots = [(home.span, own[name].value) for home, own in entry.pieces]
                parts = [tf.cast(replicas.read(slot), wide) for _, slot in slots]
                other = tf.cast(free, wide) + (tf.concat(parts, 0) if len(parts) > 1 else parts[0])
                offset = tf.cast(constrained(other), wide) - tf.cast(w, wide)
                for span, slot in slots:
                    replicas.assign(slot, tf.cast(offset[slice(*span)] if span else offset, slot.dtype))

    def _warn_if_not_lazy(self, entry: Entry, gradient: Gradient) -> None:
        dense = not isinstance(gradient, Rows | Masked)
        if not entry.settings["lazy"] or (dense and not entry.role.is_embedding):
            return
        for cause, present in (
            ("its gradient is dense (from a regularizer, or from output weights tied to it)", dense),
            ("of its weight average", AVERAGE in entry.recipe.names),
            ("of its constraint", _constraint(entry)),
            ("of lookahead_steps", SLOW in entry.recipe.names),
            (f"of {entry.recipe.coupled_by}", entry.recipe.coupled_by),
        ):
            if present:
                self.store.warn_once(f"{entry.role.path} is lazy, but every step touches all its rows because {cause}.")

    def run(self, gradients: Gradients, conditions: Mapping[Entry, Tensor]) -> dict[Entry, Tensor]:
        """Updates the variables; those with a condition only if it holds.

        With a monitor, returns the squared norms of each step and variable.
        """
        rule, monitored = self.store.algorithm.rule, self.store.monitor is not None
        if rule.reduction and gradients:
            self._pool(gradients)
        if rule.refresh:
            self._refresh(gradients)
        jobs, later = {}, {}
        for entry in self.entries:
            gradient = gradients.get(entry)
            if gradient is None or entry in conditions:
                if {AVERAGE, SLOW} & set(entry.recipe.names):
                    later[entry] = self._jobs(entry, None, looking_ahead=bool(entry.variable.trainable))
                continue
            self._warn_if_not_lazy(entry, gradient[0])
            fused = not _constraint(entry) and _form(self.store, entry, gradient[0]) != "rows"
            jobs[entry] = self._jobs(entry, gradient, averaging=fused, monitored=monitored)
            if not fused and AVERAGE in entry.recipe.names:
                later[entry] = self._jobs(entry, None, looking_ahead=False)
        outcomes = self._launch(kernels.apply, jobs)
        for entry, condition in conditions.items():
            own = {entry: self._jobs(entry, gradients[entry], averaging=False, looking_ahead=False)}
            when(condition, functools.partial(self._launch, kernels.apply, own))
        for entry in gradients:
            if _constraint(entry):
                self._constrain(entry)
        self._launch(kernels.apply, later)
        if not monitored:
            return {}
        still = tf.zeros([2], tf.float64)
        return {e: tf.add_n([each.movement for each in outcomes[e]]) if e in outcomes else still for e in gradients}
