"""Decides how each variable's kernel runs: in a pack, with other tables, or alone, on every replica
or shard.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from tf_optim._runtime import kernels, small_slots, sparse, tiles, tuning
from tf_optim._runtime.launch import Body, Job, launch, read, write
from tf_optim._runtime.packing import can_be_packed
from tf_optim._runtime.packs import Members
from tf_optim._runtime.replicas import Replicas
from tf_optim._runtime.sparse import Gradient, Masked, Rows
from tf_optim._runtime.spec import Form, KernelInputs, KernelOutputs, KernelSpec, Walk
from tf_optim._runtime.step_numbers import StepNumbers
from tf_optim._runtime.tables import RowUpdate, Table
from tf_optim._runtime.views import WEIGHTS
from tf_optim._runtime.workers import launch_everywhere
from tf_optim._state.optimizer_state import OptimizerState
from tf_optim._state.packs import Pack
from tf_optim._state.parameter import Parameter
from tf_optim._update.config import ANY_SHAPE, StaticConfig
from tf_optim._utils.scopes import detached
from tf_optim._utils.segments import BLOCK
from tf_optim.rule import Tensor

Sums: TypeAlias = dict[Parameter, list[Tensor | None]]  # `KernelOutputs.sums` of each shard


class Task(NamedTuple):
    """One variable's part in a run of a kernel."""

    parameter: Parameter
    spec: KernelSpec
    gradients: Sequence[Gradient] | None  # on each local replica


def _dense(task: Task) -> Task:
    """Scatters a sparse gradient into a dense one, with the mask of its rows if that matters."""
    parameter, spec, gradients = task
    if gradients is None or spec.gradient is Form.DENSE:
        return task
    scattered = []
    for g in gradients:
        with tf.device(g.values.device):
            whole = sparse.masked(g, parameter.info.shape, spec.mode) if isinstance(g, Rows) else g
        scattered.append(whole if spec.masks_rows else whole.values)
    if spec.masks_rows:
        return Task(parameter, spec._replace(gradient=Form.MASKED), scattered)
    return Task(parameter, spec._replace(gradient=Form.DENSE, lazy=False), scattered)


class _Launches(NamedTuple):
    """The jobs for a variable or a pack, and what is left to do with their outputs."""

    jobs: Sequence[Job]
    finish: Callable[[Sequence[KernelOutputs]], Sums]


def _after(updates: Sequence[RowUpdate], job: Job) -> Job:
    """Makes a pass over a table wait for the rows.

    XLA would copy a table that is still being read.
    """
    row, *others = job.tensors
    with tf.device(job.device):
        done = [update.done() for update in updates if update.device == job.device]
        with tf.control_dependencies(done):
            return replace(job, tensors=[tf.identity(row), *others])


class Dispatcher:
    """Runs kernels with the coefficients of one update step."""

    def __init__(self, state: OptimizerState, replicas: Replicas, numbers: StepNumbers) -> None:
        self.state = state
        self.replicas = replicas
        self.numbers = numbers

    def task(
        self,
        parameter: Parameter,
        gradients: Sequence[Gradient] | None = None,
        config: StaticConfig | None = None,
        monitored: bool = False,
    ) -> Task:
        """Returns a variable's task. A `config` replaces its own, to leave some stages out."""
        spec = KernelSpec(
            config or parameter.config,
            self.state.mode(self.replicas.copies(parameter.value)[0].device),
            shared=self.numbers.shared[parameter.config.algorithm],
            sharded=parameter.sharded,
            monitored=monitored,
        )
        if gradients is None:
            return Task(parameter, spec, None)
        if isinstance(gradients[0], Masked):
            spec = spec._replace(gradient=Form.MASKED, lazy=parameter.lazy)
        elif isinstance(gradients[0], Rows):
            spec = spec._replace(gradient=Form.ROWS, lazy=parameter.lazy)
        else:
            spec = spec._replace(gradient=Form.DENSE)
        return Task(parameter, spec, gradients)

    def run(self, body: Body, tasks: Iterable[Task], copies: int | None = None) -> Sums:
        """Runs a kernel for each task. Every rule is traced before anything is written.

        Args:
            copies: how many of the local replicas run it, where each has all the state. None: all.
        """
        packs, tables, alone = self._sorted(body, tasks)
        sums: Sums = {}

        # 1. Compute the tables' listed rows from the old values.
        row_updates = []
        for (spec, _), members in tables.items():
            updates = self._row_updates(spec, members)
            sums.update(
                {task.parameter: [x] for task, x in zip(members, updates[0].sums, strict=True)}
            )
            row_updates += updates

        # 2. Launch the kernels of packs and single variables, among them the passes over the
        # tables' other rows.
        packed_weights = sum(
            task.parameter.config.size for members in packs.values() for task in members
        )
        workload = tuning.Workload.of([task.spec for task in alone], packed_weights)
        launches = []
        for (spec, _), members in packs.items():
            launches.append(self._pack_launches(body, spec, members, packed_weights, copies))
        for task in alone:
            jobs = self.jobs(body, task, workload)[:copies]
            if task.spec.gradient is Form.EMPTY:
                jobs = [_after(row_updates, job) for job in jobs]
            launches.append(_Launches(jobs, functools.partial(self._finish_alone, task.parameter)))
        all_jobs = [job for jobs, _ in launches for job in jobs]
        outputs = iter(launch_everywhere(body, all_jobs, self.replicas))
        if body is kernels.update:
            small_slots.write_together(all_jobs)

        # 3. Write what the kernels have not.
        for group in launches:
            sums.update(group.finish([next(outputs) for _ in group.jobs]))
        for update in row_updates:
            update.write()
        return sums

    def _sorted(
        self, body: Body, tasks: Iterable[Task]
    ) -> tuple[
        dict[tuple[KernelSpec, Pack], list[Task]],
        dict[tuple[KernelSpec, str], list[Task]],
        list[Task],
    ]:
        """Returns the tasks that share a pack's launch, those that share an update of rows, and the
        others.
        """
        packs: dict[tuple[KernelSpec, Pack], list[Task]] = defaultdict(list)
        tables: dict[tuple[KernelSpec, str], list[Task]] = defaultdict(list)
        alone = []
        for task in tasks:
            parameter, spec, _ = task
            if parameter.state.place and not can_be_packed(parameter.config):
                # A setting has changed.
                detached(parameter.state.leave_pack)
            if parameter.state.place:
                task = _dense(task)
                assert spec.config.packed
                packs[
                    task.spec._replace(config=spec.config.packed), parameter.state.place.pack
                ].append(task)
            elif body is kernels.update and spec.is_batched:
                tables[
                    spec._replace(config=spec.config.for_any_rows), parameter.value.device
                ].append(task)
                if not spec.lazy:
                    alone.append(Task(parameter, spec._replace(gradient=Form.EMPTY), None))
            else:
                alone.append(task)

        for key, members in list(tables.items()):
            if tuning.is_faster_one_by_one(members[0].spec, len(members)):
                alone += tables.pop(key)
        return packs, tables, alone

    def _row_updates(self, spec: KernelSpec, tasks: Sequence[Task]) -> list[RowUpdate]:
        """Returns one for each replica."""
        indices = [self.numbers.index(task.parameter) for task in tasks]
        updates = []
        for replica, copy in enumerate(self.replicas.copies(tasks[0].parameter.value)):
            with tf.device(copy.device):
                matrix = self.numbers.rows(spec, indices)
            updates.append(
                RowUpdate(spec, [self._table(task, replica) for task in tasks], matrix, copy.device)
            )
        return updates

    def _table(self, task: Task, replica: int) -> Table:
        parameter, spec, gradients = task
        gradient = gradients[replica] if gradients else None
        assert isinstance(gradient, Rows)
        slots = parameter.state.shards[parameter.shards[0]]
        variables = {WEIGHTS: parameter.value, **{name: slot.value for name, slot in slots.items()}}
        return Table(spec.config, self._handles(variables, replica), gradient)

    def _handles(self, variables: Mapping[str, tf.Variable], replica: int) -> dict[str, Tensor]:
        return {
            name: self.replicas.copies(variable)[replica].handle
            for name, variable in variables.items()
        }

    def _pack_launches(
        self,
        body: Body,
        spec: KernelSpec,
        tasks: Sequence[Task],
        packed_weights: int,
        copies: int | None,
    ) -> _Launches:
        by_parameter = {task.parameter: task.gradients for task in tasks}
        members = Members(by_parameter)
        spec = spec._replace(walk=Walk.WHOLE_PACK if members.are_all else Walk.PART_OF_PACK)
        spec = tuning.for_pack(body, spec, members.pack.blocks, packed_weights)
        indices = members.by_block(
            [self.numbers.index(parameter) for parameter in members.parameters]
        )
        weights = [self.replicas.copies(parameter.value) for parameter in members.parameters]
        gradients = [by_parameter[parameter] for parameter in members.parameters]

        jobs = []
        for replica, first in enumerate(weights[0][:copies]):
            with tf.device(first.device):
                values = [
                    read(x[replica].handle, x[replica].dtype, x[replica].shape) for x in weights
                ]
                given = [g[replica] for g in gradients if g]
                inputs = KernelInputs(
                    coefficients=self.numbers.rows(spec, indices[:, None]),
                    weights=members.joined(values),
                    slots=self._handles(members.pack.buffers, replica),
                    gradient=members.joined_gradient(given) if given else None,
                    segments=members.segments(),
                )
            size = members.pack.blocks * BLOCK
            jobs.append(Job(spec, inputs.flatten(), first.device, size, spec.mode, any_length=True))
        return _Launches(jobs, functools.partial(self._finish_pack, members))

    def _finish_pack(self, members: Members, outputs: Sequence[KernelOutputs]) -> Sums:
        """Writes each replica's new weights."""
        for replica, output in enumerate(outputs):
            if not output.weights:
                continue
            weights = [
                self.replicas.copies(parameter.value)[replica] for parameter in members.parameters
            ]
            with tf.device(weights[0].device):
                for variable, value in zip(weights, members.split(output.weights[0]), strict=True):
                    write(variable.handle, value)
        if outputs[0].sums is None:
            return {}
        sums = tf.unstack(members.picked(outputs[0].sums), len(members.places))
        return {parameter: [x] for parameter, x in zip(members.parameters, sums, strict=True)}

    def jobs(self, body: Body, task: Task, workload: tuning.Workload) -> list[Job]:
        """Returns a job for each replica, or for each shard, of a variable with its own slots."""
        if task.spec.mode.dynamic and not (body is kernels.update and task.spec.by_rows):
            task = _dense(task)  # the kernel is then the same for any number of ids
        parameter, spec, gradients = task
        size = parameter.config.size
        spec = tuning.for_variable(body, spec, workload)

        weights = self.replicas.copies(parameter.value)
        local = self.replicas.local
        if spec.sharded and len(local) == 1 and not self.replicas.spans_workers:
            raise RuntimeError(
                "shard_state=True cannot run inside a step that XLA compiles per replica."
            )
        jobs = []
        for shard in parameter.shards:
            static = spec._replace(span=shard.span) if shard.span else spec
            if shard in parameter.state.shards:
                copies = {
                    name: self.replicas.copies(x.value)
                    for name, x in parameter.state.shards[shard].items()
                }
                owners = range(len(weights)) if shard.owner is None else [local.index(shard.owner)]
            else:  # another worker's job is only traced, for which any handles will do
                copies = {slot.name: weights for slot in parameter.config.slots}
                owners = [0]
            for replica in owners:
                device = weights[replica].device
                inputs = KernelInputs(
                    coefficients=self.numbers.row(spec, parameter, device),
                    weights=weights[replica].handle,
                    slots={
                        name: x[0 if spec.sharded else replica].handle for name, x in copies.items()
                    },
                    gradient=gradients[replica] if gradients else None,
                    tile=tf.constant(tiles.tile_size(size)) if spec.walk is Walk.IN_TILES else None,
                )
                any_shape = spec.config.shape is ANY_SHAPE and spec.gradient is Form.DENSE
                jobs.append(
                    Job(static, inputs.flatten(), device, size, spec.mode, shard.owner, any_shape)
                )
        return jobs

    def _finish_alone(self, parameter: Parameter, outputs: Sequence[KernelOutputs]) -> Sums:
        shards = outputs[: len(parameter.shards)]
        if shards[0].weights:
            self._broadcast(parameter, [shard.weights for shard in shards])
        return {parameter: [shard.sums for shard in shards]}

    def _broadcast(self, parameter: Parameter, shards: Sequence[Sequence[Tensor]]) -> None:
        """Sends the shards' new weights to all replicas."""
        for copy in self.replicas.copies(parameter.value):
            with tf.device(copy.device):
                whole = [
                    tf.concat(parts, 0) if len(parts) > 1 else parts[0]
                    for parts in zip(*shards, strict=True)
                ]
                if len(whole) == 1:
                    write(copy.handle, whole[0])
                else:
                    mode = self.state.mode(copy.device)
                    mode = mode.inline if mode.dynamic else mode
                    launch(
                        kernels.receive_rows,
                        (parameter.info.shape, mode),
                        [copy.handle, *whole],
                        mode,
                    )


def run_without_gradients(
    state: OptimizerState,
    replicas: Replicas,
    kernel: Body,
    parameters: Iterable[Parameter],
    config: Callable[[Parameter], StaticConfig | None] = lambda _: None,
    steps: Tensor | None = None,
) -> None:
    """Runs a kernel that takes no gradient.

    `config` is as for `Dispatcher.task`, and `steps` as for `StepNumbers`.
    """
    if parameters := list(parameters):
        dispatcher = Dispatcher(
            state, replicas, StepNumbers(state, replicas, parameters, steps=steps)
        )
        dispatcher.run(
            kernel,
            [dispatcher.task(parameter, None, config(parameter)) for parameter in parameters],
        )
