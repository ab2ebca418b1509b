"""The coefficients of one update step, for all its variables, and their way to each kernel."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_optim._runtime.launch import launch
from tf_optim._runtime.replicas import Replicas
from tf_optim._runtime.spec import KernelSpec
from tf_optim._state.optimizer_state import OptimizerState, by_algorithm
from tf_optim._state.parameter import Parameter
from tf_optim._update import clipping, coefficients
from tf_optim._update.algorithm import Algorithm
from tf_optim._update.coefficients import Coefficients
from tf_optim._update.config import IN_CHUNKS_FROM
from tf_optim._utils.mode import using
from tf_optim._utils.ordering import finished
from tf_optim.arguments.common import switched_on
from tf_optim.rule import Settings, Tensor


class StepNumbers:
    """A matrix for each algorithm, with a row of coefficients for each of its variables.

    Kernels that take no gradient need none of the optional arguments.

    Args:
        rates: the learning rates that a parameter's `rate_index` picks from.
        unscale: a factor for all gradients.
        norms: of each parameter's gradient.
        steps: the update steps taken before this one, if not the optimizer's present count.
    """

    def __init__(
        self,
        state: OptimizerState,
        replicas: Replicas,
        parameters: Sequence[Parameter],
        rates: Tensor | None = None,
        unscale: Tensor | None = None,
        norms: Tensor | None = None,
        steps: Tensor | None = None,
    ) -> None:
        self.state = state
        self.replicas = replicas
        self.members = by_algorithm(parameters)
        self.shared: dict[Algorithm, tuple[str, ...]] = dict.fromkeys(self.members, ())
        self._indices = {
            member: i for members in self.members.values() for i, member in enumerate(members)
        }
        self._matrices: dict[Algorithm, Tensor] = {}
        self._rows: dict[tuple[Algorithm, str, tf.DType], list[Tensor]] = {}  # on each device
        self._decoded = 0  # the weights with int8 state that share the present matrices

        switches = switched_on(state.settings)
        if steps is None:
            steps = replicas.read(state.scalars["iteration"].value)
            if state.accumulation_steps > 1:
                steps //= state.accumulation_steps
        if rates is None:
            rates = tf.zeros([1 + len(state.group_rates)], tf.float64)
        if unscale is None:
            unscale = tf.ones([], tf.float64)
        # The global norm is over the variables of all algorithms, so it is taken before they part.
        if norms is None or not switches & {"clipnorm", "global_clipnorm"}:
            norms = tf.zeros([], tf.float64)
        elif "global_clipnorm" in switches:
            norms = clipping.global_norm(
                norms, any(parameter.config.dtype == tf.float64 for parameter in parameters)
            )
        for algorithm, members in self.members.items():
            table = replicas.copies(state.tables[algorithm])[0]
            hyperparameters = tf.raw_ops.ReadVariableOp(resource=table.handle, dtype=tf.float64)
            hyperparameters = tf.gather(hyperparameters, [parameter.row for parameter in members])
            hyperparameters.set_shape((len(members), table.shape[1]))
            if state.scheduled_settings:
                hyperparameters = self._with_scheduled_values(algorithm, hyperparameters)
            own_norms = norms
            if norms.shape.rank and len(self.members) > 1:
                places = [
                    i
                    for i, parameter in enumerate(parameters)
                    if parameter.config.algorithm == algorithm
                ]
                own_norms = tf.gather(norms, places)
            with tf.device(table.device):  # these few operations cost less than a launch of XLA
                tensors = [hyperparameters, rates, steps, unscale, own_norms]
                mode = state.mode(table.device).uncompiled
                self._matrices[algorithm] = launch(
                    coefficients.compute, (algorithm, switches), tensors, mode
                )

    def _with_scheduled_values(self, algorithm: Algorithm, hyperparameters: Tensor) -> Tensor:
        """Fills the cells of the settings that follow a schedule.

        Each schedule is evaluated once.
        """
        scheduled = self.state.scheduled_settings
        names = coefficients.column_names(algorithm)
        places = {id(setting): place for place, setting in enumerate(scheduled)}
        # Each cell has the place of its schedule, or -1 if it holds a number.
        cells = [
            [places.get(id(parameter.options.settings.get(name or "")), -1) for name in names]
            for parameter in self.members[algorithm]
        ]
        calls = self.replicas.read(self.state.scalars["iteration"].value)
        values = tf.stack([setting(calls) for setting in scheduled])
        index = tf.constant(cells)
        return tf.where(index >= 0, tf.gather(values, tf.maximum(index, 0)), hyperparameters)

    def index(self, parameter: Parameter) -> int:
        """Returns the parameter's row in its algorithm's matrix."""
        return self._indices[parameter]

    def rows(self, spec: KernelSpec, indices: Any) -> Tensor:
        """Returns rows for one kernel on several variables, on the current device."""
        return tf.gather(tf.cast(self._matrices[spec.config.algorithm], spec.number_type), indices)

    def row(self, spec: KernelSpec, parameter: Parameter, device: str) -> Tensor:
        """Returns the parameter's coefficients. They reach each device as one matrix."""
        algorithm = spec.config.algorithm
        if spec.config.quantized and spec.mode.in_callers_xla and spec.mode.xla_on_gpu:
            self._part_if_full(spec, parameter)
        if (key := (algorithm, device, spec.number_type)) not in self._rows:
            matrix = tf.cast(self._matrices[algorithm], spec.number_type)
            with tf.device(device):
                self._rows[key] = tf.unstack(matrix)
        return self._rows[key][self.index(parameter)]

    def _part_if_full(self, spec: KernelSpec, parameter: Parameter) -> None:
        """Puts the matrix behind a new barrier, once enough weights with int8 state have used it.

        On a GPU, XLA joins kernels that share an input, and then needs all their decoded state at
        once.
        """
        self._decoded += parameter.config.size
        if self._decoded > IN_CHUNKS_FROM:
            self._decoded = parameter.config.size
            with using(spec.mode):
                self._matrices[spec.config.algorithm] = finished(
                    self._matrices[spec.config.algorithm]
                )
            self._rows.clear()

    @contextlib.contextmanager
    def in_a_branch(self) -> Iterator[None]:
        """Forgets the tensors that are made inside, since they cannot be used after the branch."""
        matrices = dict(self._matrices)
        yield
        self._matrices = matrices
        self._rows.clear()

    def share(self, algorithm: Algorithm, scalars: Mapping[str, Tensor]) -> None:
        """Lets all of the algorithm's kernels read `scalars` from here on."""
        columns = tf.tile(tf.stack(list(scalars.values()))[None], [len(self.members[algorithm]), 1])
        self.shared[algorithm] += tuple(scalars)
        self._matrices[algorithm] = tf.concat([self._matrices[algorithm], columns], 1)
        self._rows.clear()

    def settings(self, parameter: Parameter) -> Settings:
        """Returns the numbers that the parameter's rule sees, in float64."""
        algorithm = parameter.config.algorithm
        row = self._matrices[algorithm][self.index(parameter)]
        return coefficients.split(algorithm, row, self.shared[algorithm])[1]

    def coefficients(self, parameters: Sequence[Parameter]) -> Coefficients:
        """Returns each as a vector over `parameters`."""
        places = {member: i for i, member in enumerate(self._indices)}
        common = tf.concat(
            [matrix[:, : len(Coefficients._fields)] for matrix in self._matrices.values()], 0
        )
        return Coefficients(
            *tf.unstack(tf.gather(common, [places[parameter] for parameter in parameters]), axis=1)
        )
