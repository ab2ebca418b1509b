"""Gives each variable's kernel its inputs, and launches it on every replica or shard."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

import tensorflow as tf

from ..rule import Settings, Tensor
from ..state.optimizer_state import OptimizerState, by_algorithm
from ..state.parameter import Parameter
from ..update import clipping, coefficients
from ..update.algorithm import Algorithm
from ..update.coefficients import Coefficients, Features
from ..update.config import ANY_SHAPE, IN_CHUNKS_FROM, StaticConfig
from . import kernels, tiles
from .kernels import KernelInputs, KernelOutputs, KernelSpec
from .launch import Body, Job, in_xla, launch, write
from .replicas import Replicas
from .sparse import Gradient, Masked, Rows
from .workers import launch_everywhere

CHUNK_WEIGHTS = 1 << 15  # of a tensor with quantized state


def _tuned(spec: KernelSpec, may_tile: bool) -> KernelSpec:
    """The fastest form of an update under XLA."""
    config = spec.config
    if spec.mode.runs_as != "xla" or spec.sharded:
        return spec
    loops = spec.mode.cpu and not spec.monitored  # the monitor needs all the old weights beside the new ones
    if spec.gradient == "dense" and config.for_any_shape:
        return spec._replace(
            config=config.for_any_shape, tile=tiles.tile_size(config.size) if loops and may_tile else None
        )
    # Inside the caller's XLA function the number of rows may have only a bound, and a chunk needs a size.
    listed = spec.by_rows and spec.lazy and not in_xla()
    large = config.quantized and config.size >= IN_CHUNKS_FROM
    large = large and (spec.by_rows if spec.gradient == "rows" else config.rowwise)
    if not (loops and (listed or large) and spec.may_use_chunks):  # the last may compile a probe
        return spec
    if listed:
        return spec._replace(listed_in_chunks=all(slot.per_row for slot in config.slots))
    return spec._replace(chunk_rows=max(1, CHUNK_WEIGHTS * config.shape[0] // config.size))


class Dispatcher:
    """Runs kernels on `parameters`, with the coefficients of one update step."""

    def __init__(self, state: OptimizerState, replicas: Replicas, parameters: Sequence[Parameter]) -> None:
        self.state, self.replicas, self.parameters = state, replicas, parameters
        self.members = by_algorithm(parameters)
        self._matrices: dict[Algorithm, Tensor] = {}  # a row of coefficients for each of the algorithm's members
        self._shared: dict[Algorithm, tuple[str, ...]] = dict.fromkeys(self.members, ())
        self._rows: dict[tuple[Algorithm, str, tf.DType], dict[Parameter, Tensor]] = {}  # on each device

    def compute_coefficients(
        self,
        rates: Tensor | None = None,
        unscale: Tensor | None = None,
        norms: Tensor | None = None,
        steps: Tensor | None = None,
    ) -> None:
        """Kernels that take no gradient need none of the arguments.

        Args:
            rates: the learning rates that a parameter's `rate_index` picks from.
            unscale: a factor for all gradients.
            norms: of each parameter's gradient.
            steps: the update steps taken before this one, if not the optimizer's present count.
        """
        state, features = self.state, Features.of(self.state.settings)
        if steps is None:
            steps = self.replicas.read(state.scalars["iteration"].value)
            steps = steps // state.accumulation_steps if state.accumulation_steps > 1 else steps
        rates = tf.zeros([1 + len(state.group_rates)], tf.float64) if rates is None else rates
        unscale = tf.ones([], tf.float64) if unscale is None else unscale
        # The global norm is over the variables of all algorithms, so it is taken before they part.
        if norms is None or not (features.clipnorm or features.global_clipnorm):
            norms = tf.zeros([], tf.float64)
        elif features.global_clipnorm:
            norms = clipping.global_norm(norms)
        for algorithm, members in self.members.items():
            table = self.replicas.copies(state.tables[algorithm])[0]
            hyperparameters = tf.raw_ops.ReadVariableOp(resource=table.handle, dtype=tf.float64)
            hyperparameters = tf.gather(hyperparameters, [parameter.row for parameter in members])
            hyperparameters.set_shape((len(members), table.shape[1]))
            if state.scheduled_settings:
                hyperparameters = self._with_scheduled_values(algorithm, hyperparameters)
            own_norms = norms
            if norms.shape.rank and len(self.members) > 1:
                places = [i for i, each in enumerate(self.parameters) if each.config.algorithm == algorithm]
                own_norms = tf.gather(norms, places)
            with tf.device(table.device):  # these few operations cost less than a launch of XLA
                tensors = [hyperparameters, rates, steps, unscale, own_norms]
                mode = state.mode(table.device).uncompiled
                self._matrices[algorithm] = launch(coefficients.compute, (algorithm, features), tensors, mode)

    def _with_scheduled_values(self, algorithm: Algorithm, hyperparameters: Tensor) -> Tensor:
        """Fills the cells of the settings that follow a schedule. Each schedule is evaluated once."""
        scheduled, names = self.state.scheduled_settings, coefficients.column_names(algorithm)
        places = {id(each): place for place, each in enumerate(scheduled)}
        cells = [[places.get(id(p.options.settings.get(name)), -1) for name in names] for p in self.members[algorithm]]
        calls = self.replicas.read(self.state.scalars["iteration"].value)
        values, index = tf.stack([each(calls) for each in scheduled]), tf.constant(cells)
        return tf.where(index >= 0, tf.gather(values, tf.maximum(index, 0)), hyperparameters)

    def _row(self, parameter: Parameter, device: str, dtype: tf.DType = tf.float64) -> Tensor:
        """The parameter's coefficients. They reach each device as one matrix.

        Each job takes its row as an argument of its own. The loops for like tensors are then equal, and XLA compiles
        them once for each launch; rows sliced inside a kernel would make them all differ.
        """
        algorithm = parameter.config.algorithm
        if (key := (algorithm, device, dtype)) not in self._rows:
            matrix = tf.cast(self._matrices[algorithm], dtype)
            with tf.device(device):
                self._rows[key] = dict(zip(self.members[algorithm], tf.unstack(matrix), strict=True))
        return self._rows[key][parameter]

    def share(self, algorithm: Algorithm, scalars: Mapping[str, Tensor]) -> None:
        """Lets all of the algorithm's kernels read `scalars` from here on."""
        columns = tf.tile(tf.stack(list(scalars.values()))[None], [len(self.members[algorithm]), 1])
        self._shared[algorithm] += tuple(scalars)
        self._matrices[algorithm] = tf.concat([self._matrices[algorithm], columns], 1)
        self._rows.clear()

    def settings(self, parameter: Parameter) -> Settings:
        """The numbers that the parameter's rule sees, in float64."""
        algorithm = parameter.config.algorithm
        row = self._matrices[algorithm][self.members[algorithm].index(parameter)]
        return coefficients.split(algorithm, row, self._shared[algorithm])[1]

    def coefficients(self, parameters: Sequence[Parameter]) -> Coefficients:
        """Each as a vector over `parameters`."""
        places = {each: i for i, each in enumerate(each for members in self.members.values() for each in members)}
        common = tf.concat([self._matrices[each][:, : len(Coefficients._fields)] for each in self.members], 0)
        return Coefficients(*tf.unstack(tf.gather(common, [places[each] for each in parameters]), axis=1))

    def spec(self, parameter: Parameter, gradient: Gradient | None, monitored: bool = False) -> KernelSpec:
        config, shared = parameter.config, self._shared[parameter.config.algorithm]
        mode = self.state.mode(self.replicas.copies(parameter.value)[0].device)
        spec = KernelSpec(config, mode, shared=shared, sharded=parameter.sharded, monitored=monitored)
        if isinstance(gradient, Masked):
            return spec._replace(gradient="masked", lazy=parameter.lazy)
        if isinstance(gradient, Rows):
            return spec._replace(gradient="rows", lazy=parameter.lazy)
        return spec if gradient is None else spec._replace(gradient="dense")

    def jobs(
        self,
        parameter: Parameter,
        gradients: Sequence[Gradient] | None = None,
        config: StaticConfig | None = None,
        monitored: bool = False,
        largest_tiled: int | None = None,
    ) -> list[Job]:
        """One job for each replica, or for each shard.

        Args:
            config: the parameter's own, with some stages left out.
            largest_tiled: see `tiles.largest_tiled`. Only for `kernels.update`; it allows shared traces and chunks too.
        """
        spec = self.spec(parameter, gradients[0] if gradients else None, monitored)
        spec = spec if config is None else spec._replace(config=config)
        size = parameter.config.size
        spec = spec if largest_tiled is None else _tuned(spec, size <= largest_tiled)
        weights, local, jobs = self.replicas.copies(parameter.value), self.replicas.local, []
        if spec.sharded and len(local) == 1 and not self.replicas.spans_workers:
            raise RuntimeError("shard_state=True cannot run inside a step that XLA compiles per replica.")
        dtype = tf.float64 if spec.mode.float64 or spec.config.catch_up else tf.float32
        for shard in parameter.shards:
            static = spec._replace(span=shard.span) if shard.span else spec
            if shard in parameter.state.shards:
                copies = {name: self.replicas.copies(x.value) for name, x in parameter.state.shards[shard].items()}
                owners = range(len(weights)) if shard.owner is None else [local.index(shard.owner)]
            else:  # another worker's job is only traced, for which any handles will do
                copies, owners = {slot.name: weights for slot in parameter.config.slots}, [0]
            for replica in owners:
                handles = {name: each[0 if spec.sharded else replica].handle for name, each in copies.items()}
                gradient, device = gradients[replica] if gradients else None, weights[replica].device
                inputs = KernelInputs(self._row(parameter, device, dtype), weights[replica].handle, handles, gradient)
                any_shape = spec.config.shape is ANY_SHAPE
                jobs.append(Job(static, inputs.flatten(), device, size, spec.mode, shard.owner, any_shape))
        return jobs

    def run(self, body: Body, jobs: Mapping[Parameter, Sequence[Job]]) -> dict[Parameter, list[KernelOutputs]]:
        """Runs the jobs, and sends the shards' new weights to all replicas. Returns the outputs of each shard."""
        results = iter(launch_everywhere(body, [job for each in jobs.values() for job in each], self.replicas))
        outputs = {p: [next(results) for _ in each][: len(p.shards)] for p, each in jobs.items()}
        for parameter, shards in outputs.items():
            if shards[0].weights:
                self._broadcast(parameter, [shard.weights for shard in shards])
        return outputs

    def _broadcast(self, parameter: Parameter, shards: Sequence[Sequence[Tensor]]) -> None:
        for copy in self.replicas.copies(parameter.value):
            with tf.device(copy.device):
                whole = [tf.concat(parts, 0) if len(parts) > 1 else parts[0] for parts in zip(*shards, strict=True)]
                if len(whole) == 1:
                    write(copy.handle, whole[0])
                else:
                    mode = self.state.mode(copy.device)
                    launch(kernels.receive_rows, (parameter.info.shape, mode), [copy.handle, *whole], mode)


def run_without_gradients(
    state: OptimizerState,
    replicas: Replicas,
    kernel: Body,
    parameters: Iterable[Parameter],
    config: Callable[[Parameter], StaticConfig | None] = lambda _: None,
    steps: Tensor | None = None,
) -> None:
    """`config` is as for `Dispatcher.jobs`, and `steps` as for `Dispatcher.compute_coefficients`."""
    if parameters := list(parameters):
        dispatcher = Dispatcher(state, replicas, parameters)
        dispatcher.compute_coefficients(steps=steps)
        dispatcher.run(kernel, {each: dispatcher.jobs(each, None, config(each)) for each in parameters})
