"""The stages of an update step that launch kernels. `step.apply_step` calls them in order."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace

import tensorflow as tf

from tf_optim._runtime import kernels
from tf_optim._runtime.dense_causes import warn_if_all_rows_are_touched
from tf_optim._runtime.dispatch import Dispatcher, Sums, Task, run_without_gradients
from tf_optim._runtime.frozen import frozen_config
from tf_optim._runtime.launch import Job, launch_all, read, run_if
from tf_optim._runtime.replicas import Gradients, Replicas
from tf_optim._runtime.spec import Form, KernelInputs
from tf_optim._runtime.step_numbers import StepNumbers
from tf_optim._runtime.tuning import Workload
from tf_optim._state.optimizer_state import OptimizerState, by_algorithm
from tf_optim._state.parameter import Parameter
from tf_optim._update import results
from tf_optim._update.config import StaticConfig
from tf_optim.rule import REFRESH_IN, Tensor


class UpdateStep:
    """One update of the weights, given the gradients summed over replicas and micro-batches.

    A variable that is `possibly_unused` is updated only if its gradient is not zero. The averages
    of variables without a gradient move too, as in Keras.
    """

    def __init__(
        self,
        state: OptimizerState,
        replicas: Replicas,
        gradients: Gradients,
        numbers: StepNumbers,
        norms: Tensor | None,
        possibly_unused: Collection[Parameter],
    ) -> None:
        self.state = state
        self.replicas = replicas
        self.gradients = gradients
        self.numbers = numbers
        self.norms = norms
        self.dispatcher = Dispatcher(state, replicas, numbers)
        self.sums: Sums = {}  # for the monitor
        # What `update_other_averages` has left to do.
        self._remaining: dict[Parameter, StaticConfig] = {}
        self._used: dict[Parameter, Tensor] = {}  # for each that is possibly unused
        if norms is not None:
            for index, parameter in enumerate(gradients):
                if parameter in possibly_unused:
                    self._used[parameter] = norms[index] > 0

    def reduce_globally(self) -> None:
        """Moves each algorithm's shared scalars, by sums over the variables that this algorithm
        trains.
        """
        if not self.state.shared_scalars:
            return
        for algorithm, members in by_algorithm(self.gradients).items():
            if not algorithm.rule.reduction:
                continue
            shared = self.state.shared_scalars[algorithm]
            variables = {
                name: self.state.scalars[scalar.name].value for name, scalar in shared.items()
            }
            old = {name: self.replicas.read(variable) for name, variable in variables.items()}
            self.numbers.share(algorithm, old)

            # All replicas have the same gradients, so one of them measures.
            tasks = [
                self.dispatcher.task(parameter, self.gradients[parameter]) for parameter in members
            ]
            terms = self.dispatcher.run(kernels.measure, tasks, copies=1)
            sums = tf.unstack(
                tf.reduce_sum(tf.stack([terms[parameter][0] for parameter in members]), 0)
            )

            new = algorithm.rule.reduction.combine(sums, self.numbers.settings(members[0]))
            for name, value in results.checked_state(algorithm, "combine", new, old).items():
                self.replicas.assign(variables[name], value)
            self.numbers.share(algorithm, {f"next_{name}": value for name, value in new.items()})

    def refresh_preconditioners(self) -> None:
        """Runs each rule's `refresh` where it is due."""
        by_device: dict[str, list[tuple[Tensor, Job]]] = {}
        for parameter in self.gradients:
            for due, job in self._refreshes(parameter):
                by_device.setdefault(job.device, []).append((due, job))

        # One branch on each device tells whether any is due there, so that an ordinary step waits
        # only once.
        for device, refreshes in by_device.items():
            with tf.device(device):
                run_if(tf.reduce_any([due for due, _ in refreshes]), _refresh, refreshes)

    def _refreshes(self, parameter: Parameter) -> list[tuple[Tensor, Job]]:
        """Returns this worker's jobs for a variable's refresh, each with whether it is due."""
        slots = parameter.state.shards.get(parameter.shards[0], {})
        if not parameter.config.rule.refresh or REFRESH_IN not in slots:
            return []

        refreshes = []
        task = self.dispatcher.task(parameter, self.gradients[parameter])
        for job in self.dispatcher.jobs(kernels.refresh, task, Workload()):
            if job.owner is not None and job.owner not in self.replicas.local:
                continue
            inputs = KernelInputs.unflatten(task.spec._replace(gradient=Form.NONE), job.tensors)
            with tf.device(job.device):
                due = read(inputs.slots[REFRESH_IN], slots[REFRESH_IN].value.dtype, ()) <= 0
                if parameter in self._used:
                    due &= self._used[parameter]
            refreshes.append((due, replace(job, mode=job.mode.uncompiled)))
        return refreshes

    def update_weights(self) -> None:
        """Runs the update kernel on every variable that has a gradient."""
        dispatcher = self.dispatcher
        tasks = []
        starting = []
        unused = {}
        for parameter, gradients in self.gradients.items():
            config = parameter.config
            # The average needs all rows, after the constraint. If this kernel cannot give that, it
            # comes later.
            if config.average:
                spec = dispatcher.task(parameter, gradients).spec
                skips_rows = spec.lazy and spec.by_rows and not config.catch_up
                if parameter in self._used or parameter.constraint or skips_rows:
                    self._remaining[parameter] = replace(config, lookahead=False)
                    config = replace(config, average=False)
                    if config.average_from_initial:  # by then, the initial weights would be gone
                        starting.append(dispatcher.task(parameter))
            if parameter in self._used:
                unused[parameter] = config
                continue
            if parameter.options.settings["lazy"] or parameter.options.settings["catch_up"]:
                warn_if_all_rows_are_touched(self.state, parameter, gradients[0])
            tasks.append(
                dispatcher.task(parameter, gradients, config, self.state.monitor is not None)
            )
        dispatcher.run(kernels.start_average, starting)
        self.sums = dispatcher.run(kernels.update, tasks)
        for parameter, config in unused.items():
            self._update_if(
                self._used[parameter], dispatcher.task(parameter, self.gradients[parameter], config)
            )
            if config.lookahead:
                self._update_if(~self._used[parameter], dispatcher.task(parameter, None, config))

    def _update_if(self, condition: Tensor, task: Task) -> None:
        with self.numbers.in_a_branch():
            run_if(condition, self.dispatcher.run, kernels.update, [task])

    def apply_constraints(self) -> None:
        for parameter in self.gradients:
            if parameter.constraint:
                run_if(self._used.get(parameter), _constrain, self.replicas, parameter)

    def update_other_averages(self) -> None:
        """Moves the averages that `update_weights` could not, and those of variables without a
        gradient.
        """
        tasks = [
            self.dispatcher.task(parameter, None, config)
            for parameter, config in self._remaining.items()
        ]
        self.dispatcher.run(kernels.update, tasks)

        idle = {}
        for parameter in self.state.parameters.values():
            config = parameter.config
            if parameter not in self.gradients and (config.average or config.lookahead):
                idle[parameter] = config if parameter.trainable else frozen_config(parameter)
        run_without_gradients(self.state, self.replicas, kernels.update, idle, idle.get)


def _refresh(refreshes: Iterable[tuple[Tensor, Job]]) -> None:
    for due, job in refreshes:
        run_if(due, launch_all, kernels.refresh, [job])


def _constrain(replicas: Replicas, parameter: Parameter) -> None:
    """Applies a variable's constraint.

    That is the user's code: it need not compile, and it runs once so that copies stay equal.
    """
    dtype = parameter.value.dtype
    wide = parameter.config.compute_dtype

    def constrained(x: Tensor) -> Tensor:
        return tf.ensure_shape(
            tf.cast(parameter.constraint(tf.cast(x, dtype)), dtype), parameter.info.shape
        )

    with tf.device(replicas.copies(parameter.value)[0].device):
        free = replicas.read(parameter.value)
        w = constrained(free)
        replicas.assign(parameter.value, w)

        # An offset leads to other weights, which must obey the constraint too.
        for name in parameter.config.rule.offsets:
            slots = [
                (shard.span, of_shard[name].value)
                for shard, of_shard in parameter.state.shards.items()
            ]
            parts = [tf.cast(replicas.read(slot), wide) for _, slot in slots]
            other = tf.cast(free, wide) + (tf.concat(parts, 0) if len(parts) > 1 else parts[0])
            offset = tf.cast(constrained(other), wide) - tf.cast(w, wide)
            for span, slot in slots:
                replicas.assign(slot, tf.cast(offset[slice(*span)] if span else offset, slot.dtype))
