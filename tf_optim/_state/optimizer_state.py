"""All that one optimizer holds."""

from __future__ import annotations

import gc
import itertools
import warnings
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim._groups import Assignment, ParameterGroups
from tf_optim._state.added import AddedVariables
from tf_optim._state.monitor import Monitor
from tf_optim._state.parameter import DeferredParameter, Parameter
from tf_optim._state.parameter_state import ParameterState
from tf_optim._state.parameters import Parameters
from tf_optim._state.reductions import shared_scalars
from tf_optim._state.variables import Scalars, new_variable
from tf_optim._state.window import Window
from tf_optim._update.algorithm import Algorithm, algorithm_of
from tf_optim._update.coefficients import table_row
from tf_optim._utils import devices, rates
from tf_optim._utils.mode import Mode
from tf_optim._utils.rate_variable import RateVariable
from tf_optim._utils.scheduled import ScheduledSetting, scheduled_in
from tf_optim._utils.scopes import Strategy, detached, in_xla, scope, spans_workers
from tf_optim.rule import Tensor


def by_algorithm(parameters: Iterable[Parameter]) -> dict[Algorithm, list[Parameter]]:
    members: dict[Algorithm, list[Parameter]] = {}
    for parameter in parameters:
        members.setdefault(parameter.config.algorithm, []).append(parameter)
    return members


def _table_row(parameter: Parameter) -> list[float]:
    options = parameter.options
    first_step = parameter.state.first_step
    return table_row(
        options.algorithm, options.settings, options.rate_index, options.lr_scale, first_step
    )


def _table(parameters: Sequence[Parameter]) -> Any:
    """Returns the hyperparameters of one algorithm's parameters.

    Those without a row get a free one.
    """
    taken = {parameter.row for parameter in parameters}
    free = (row for row in itertools.count() if row not in taken)
    rows = {}
    for parameter in parameters:
        if parameter.row < 0:
            parameter.row = next(free)
        rows[parameter.row] = _table_row(parameter)
    unused = np.zeros_like(rows[parameters[0].row])
    return np.array([rows.get(row, unused) for row in range(max(rows) + 1)])


def _unless_freed(method: Callable[[Tensor], None]) -> Callable[[Tensor], None]:
    """Returns a function that calls a method without keeping its object alive."""
    reference = weakref.WeakMethod(method)

    def call(value: Tensor) -> None:
        if alive := reference():
            alive(value)

    return call


class OptimizerState:
    """All that one optimizer holds.

    It is neither a container nor trackable, so Keras and TensorFlow do not look inside it when they
    save.

    `algorithm`, `settings` and `rate` are the optimizer's own; each parameter has its group's on
    top.
    """

    def __init__(
        self, optimizer: Any, settings: Mapping[str, Any], rate: rates.Rate, groups: ParameterGroups
    ) -> None:
        self.name: str = optimizer.name
        self.optimizer_class = type(optimizer)
        self.algorithm = algorithm_of(optimizer)
        self.settings = settings
        self.groups = groups
        self.rate = rate  # a number here is the one that the user last gave, outside `fit`
        self.rate_is_number = not callable(rate)
        self.group_rates = groups.rates()
        self.parameters = Parameters()
        self.deferred: tuple[DeferredParameter, ...] = ()
        # Each algorithm's hyperparameters, with a row for each parameter.
        self.tables: dict[Algorithm, tf.Variable] = {}
        self.added = AddedVariables()
        self.window = Window()
        self.in_fit = False
        # Since the last step, the model may have got other than its training weights.
        self.needs_resume = False
        self.monitor: Monitor | None = None  # while monitoring is on
        self.table_numbers: dict[str, int] = {}  # from 1, by path, for `table_with_bad_rows`
        self.partly_restored = False  # a load has failed after it began to write
        # Keras loads a wrapper before its inner optimizer.
        self.undo_wrapper_load: Callable[[], None] | None = None
        self.checkpoint_children: list[Any] = []  # made for a restore, which holds them only weakly

        self.shared_scalars = shared_scalars(self.algorithm, settings, groups)
        initial = {
            "iteration": 0,
            "learning_rate": 0.0 if callable(rate) else rate,
            **self.initial_shared_scalars,
            "skipped_steps": 0,
            "skipped_in_a_row": 0,
        }
        self.scalars = Scalars(self.name, initial)
        self.rate_variable = detached(RateVariable, self.scalars["learning_rate"])
        self.scalars["iteration"].after_assign = _unless_freed(self._limit_first_steps)

        # For the warning that nothing is being trained.
        self.applied = False
        self.iteration_when_finalized = 0

        self._monitor: Monitor | None = None
        self._bad_rows: tf.Variable | None = None
        self._modes: dict[tuple[bool | str, str], Mode] = {}
        self._warned: set[str] = set()
        self._traces: weakref.WeakSet[tf.Graph] = weakref.WeakSet()

    @property
    def algorithms(self) -> list[Algorithm]:
        return [self.algorithm, *self.groups.algorithms]

    @property
    def scheduled_settings(self) -> list[ScheduledSetting]:
        """The optimizer's and its groups'."""
        owners = (self.settings, *(group.on_top_of(self.settings) for group in self.groups.groups))
        return list(
            {id(x): x for settings in owners for x in scheduled_in(settings).values()}.values()
        )

    @property
    def may_catch_up(self) -> bool:
        """Whether the optimizer or one of its groups has `catch_up`."""
        groups = (group.on_top_of(self.settings) for group in self.groups.groups)
        return any(settings["catch_up"] for settings in (self.settings, *groups))

    @property
    def strategy(self) -> Strategy:
        return self.scalars.strategy

    @property
    def num_replicas(self) -> int:
        return int(self.strategy.num_replicas_in_sync) if self.strategy else 1

    @property
    def accumulation_steps(self) -> int:
        return int(self.settings["gradient_accumulation_steps"] or 1)

    @property
    def calls(self) -> int:
        """The calls of `apply` so far that were not skipped."""
        with tf.init_scope():
            return int(self.scalars["iteration"])

    @property
    def steps(self) -> int:
        """The update steps taken so far."""
        return self.calls // self.accumulation_steps

    @property
    def is_accumulating(self) -> bool:
        """Whether some micro-batches are waiting for their update step."""
        return self.accumulation_steps > 1 and self.calls % self.accumulation_steps > 0

    @property
    def all_parameters(self) -> list[Parameter | DeferredParameter]:
        return [*self.parameters.values(), *self.deferred]

    @property
    def initial_shared_scalars(self) -> dict[str, float]:
        """The first values of all algorithms' scalars, by their saved names."""
        return dict(
            scalar for scalars in self.shared_scalars.values() for scalar in scalars.values()
        )

    @property
    def has_refresh(self) -> bool:
        """Whether any of its rules takes an occasional step, as Soap's decompositions are."""
        return any(algorithm.rule.refresh for algorithm in self.algorithms)

    def mode(self, device: str) -> Mode:
        """Returns how kernels run on a device, in the caller's present context."""
        if (key := (self.settings["jit_compile"], device)) not in self._modes:
            self._modes[key] = devices.mode_of(*key)._replace(
                tf32=self.has_refresh and devices.has_tf32(device)
            )
        return self._modes[key]._replace(in_callers_xla=in_xla())

    def move(self, strategy: Strategy, device: str) -> None:
        """Brings the variables that exist before a build to the model's devices."""
        self.scalars.move(strategy, device)
        if self._monitor:
            self._monitor.sums.move(strategy, self.scalars.device)

    def set_monitoring(self, enabled: bool) -> None:
        """Turns monitoring on or off.

        A step that was traced with it goes on adding to the same sums.
        """
        if enabled and self._monitor and self._monitor.groups == self.groups.names:
            self._monitor.drain(())
        elif enabled:
            self._monitor = Monitor(self.groups.names, self.scalars)
        self.monitor = self._monitor if enabled else None

    def table_with_bad_rows(self) -> tf.Variable:
        """Holds the number of a table whose gradient has listed a row out of range, or 0.

        It is not saved.
        """

        def create() -> tf.Variable:
            with scope(self.strategy, self.scalars.device):
                return new_variable("table_with_bad_rows", (), tf.int64, 0).value

        if self._bad_rows is None:
            self._bad_rows = detached(create)
        return self._bad_rows

    def new_parameter(
        self, variable: Any, assignment: Assignment, settings: Mapping[str, Any] | None = None
    ) -> Parameter:
        """Returns a parameter without state, which is not yet one of `parameters`.

        `settings` replace the optimizer's.
        """
        info = self.groups.info(variable, assignment)
        settings = settings or self.settings
        options = self.groups.options(
            assignment, info, self.algorithm, settings, self.rate_is_number
        )
        return Parameter(variable, info, options)

    def default_variables(self) -> list[Any]:
        """Returns the variables of `apply(grads)`, in order."""
        return self.groups.default_variables(
            [parameter.variable for parameter in self.parameters.values()]
        )

    def learning_rate(self) -> Any:
        """Returns the optimizer's own rate: its variable, or the present value of its schedule."""
        if self.rate_is_number:
            return self.scalars["learning_rate"]
        return rates.evaluate(self.rate, self.scalars["iteration"])

    def saved_learning_rate(self) -> Tensor | None:
        """Returns the rate if it is a part of the state, as a number or a variable is.

        A schedule is not.
        """
        kept = self.rate_is_number or isinstance(self.rate, rates.VariableRate)
        return rates.as_float64(self.learning_rate()) if kept else None

    def learning_rates(self) -> Tensor:
        """Returns the float64 rates that a parameter's `rate_index` picks from."""
        others = (rates.evaluate(rate, self.scalars["iteration"]) for rate in self.group_rates)
        return tf.stack([rates.as_float64(rate) for rate in (self.learning_rate(), *others)])

    def commit(
        self,
        parameters: Sequence[Parameter],
        in_use: Collection[int],
        deferred: Iterable[DeferredParameter],
    ) -> None:
        """Replaces the parameters and the deferred state at once: no interrupt can come between the
        two.

        Args:
            in_use: The keys of the variables that are being trained now. See `Parameters`.
        """
        if spans_workers(self.strategy):  # each worker would free a variable at another time
            in_use = {id(parameter.value) for parameter in parameters}
        vars(self).update(
            parameters=self.parameters.replaced(parameters, in_use), deferred=tuple(deferred)
        )

    def write_tables(self, new: Sequence[Parameter] = ()) -> None:
        """Sends the hyperparameters to the device, where steps that were traced earlier read them
        too.

        `new` parameters get free rows. No step reads those until they are committed.
        """

        def send() -> None:
            # An interrupted build may have left some.
            tables = dict(self.tables) if self.parameters else {}
            for algorithm, members in by_algorithm([*self.parameters.values(), *new]).items():
                table = _table(members)
                if algorithm in tables:
                    tables[algorithm].assign(table)
                    continue
                with scope(self.strategy, self.scalars.device):
                    shape = [None, table.shape[1]]
                    tables[algorithm] = tf.Variable(
                        table, trainable=False, shape=shape, name="settings"
                    )
            self.tables = tables

        detached(send)

    def set_first_step(self, parameter_state: ParameterState, step: int) -> None:
        """Sets when a variable joined, in its state and in the table that steps read."""

        def write() -> None:
            parameter_state.first_step = step
            for parameter in self.parameters.values():
                if parameter.state is parameter_state:
                    table = self.tables[parameter.config.algorithm]
                    table.assign(
                        tf.tensor_scatter_nd_update(
                            table, [[parameter.row]], [_table_row(parameter)]
                        )
                    )

        if step != parameter_state.first_step:
            detached(write)

    def _limit_first_steps(self, calls: Tensor) -> None:
        """Follows an assignment to the step count: a variable that joined later now joins at that
        count.

        Otherwise its own count would stand at 1, with the first step's bias correction, until it
        was reached.
        """
        late = [parameter.state for parameter in self.all_parameters if parameter.state.first_step]

        def limit(calls: Any) -> None:
            steps = max(int(calls), 0) // self.accumulation_steps
            if beyond := [state for state in late if state.first_step > steps]:
                for state in beyond:
                    state.first_step = steps
                self.write_tables()

        if late and tf.executing_eagerly():
            limit(calls)
        elif late:
            tf.numpy_function(limit, [calls], [])

    def reset(self) -> None:
        """Forgets all steps and all restored state. Call it detached."""
        for parameter in self.parameters.values():
            parameter.state.reset(0)
        self.scalars.assign(
            {**self.scalars.initial, "learning_rate": 0.0 if callable(self.rate) else self.rate}
        )
        self.added.reset()
        self.window.reset()
        self.write_tables()
        self.deferred = ()
        self.iteration_when_finalized = 0
        self.partly_restored = False

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)

    def forget_traces(self, graphs: Iterable[tf.Graph]) -> None:
        """Notes that the steps in these graphs will not run again."""
        self._traces -= set(graphs)

    def note_trace(self) -> None:
        """Remembers the outermost function that is tracing a step, if there is one, for
        `is_traced`.
        """
        if not tf.executing_eagerly():
            graph = tf.compat.v1.get_default_graph()
            while getattr(getattr(graph, "outer_graph", None), "building_function", False):
                graph = graph.outer_graph
            self._traces.add(graph)

    def is_traced(self) -> bool:
        """Returns whether a traced step of this optimizer still exists."""
        for _ in range(3):  # a dropped function is freed over several collections
            if self._traces:
                gc.collect()
        return bool(self._traces)

    def refuse_if_traced(self, what: str) -> None:
        """Raises if a live trace has the old value of `what` built in."""
        if self.is_traced():
            raise ValueError(
                f"This change of `{what}` cannot reach a step that is already traced. Create a new "
                "optimizer, or drop the traced step first (`model.compile` does) and set it then."
            )
