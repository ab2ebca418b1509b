"""An optimizer's groups: assigns variables to them, and works out each variable's options."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .. import rates
from ..arguments import FLAG, Number
from ..rule import ParameterInfo, Settings
from ..structure.depth import heights
from ..structure.variables import distinct, key, path_of, weights_of
from ..update.algorithm import Algorithm
from .assignment import Assignment, Assignments
from .exclusions import Exclusions, is_named
from .group import ORDER, Group, naming
from .selection import Selection

DEFAULT_GROUP = "default"
OWN_RATE, UNIT_RATE, FIRST_GROUP_RATE = 0, 1, 2  # places in the step's list of learning rates


class ParameterOptions(NamedTuple):
    """How one variable is trained."""

    algorithm: Algorithm
    settings: Mapping[str, Any]  # the optimizer's, with the group's on top
    group: int  # its place in `ParameterGroups.names`
    rate_index: int  # its place in the step's list of learning rates
    lr_scale: float  # a factor for that rate


class ParameterGroups:
    """The groups of one optimizer, and what the factory knows of its model."""

    def __init__(
        self, groups: Sequence[Group] = (), order: Selection | None = None, reference_rate: float | None = None
    ) -> None:
        self.groups, self.order = list(groups), order
        self.reference_rate = reference_rate  # the optimizer's learning rate when the groups' `lr` were given
        self.filter_bias_and_bn = False
        self.layer_decay: float | None = None
        self.closed = False  # variables outside `listed` and the groups may not be trained
        self.listed: list[Any] = []
        self.blocks: list[Selection] = []
        self.needs_head = False  # a rule asks which variables are the output layer's
        self.exclusions = Exclusions()
        self.assignments = Assignments()
        self.needs_saved_assignments = False  # the saved patterns alone would not assign the variables
        self._model: weakref.ref[Any] | None = None
        self._memberships(())
        if not any(group.params.patterns or group.params.layers for group in self.groups):
            self._check_order([])

    @property
    def model(self) -> Any:
        return self._model() if self._model else None

    @property
    def names(self) -> list[str]:
        """The last is that of the variables in no group."""
        names, rest = [group.name for group in self.groups], DEFAULT_GROUP
        while rest in names:
            rest += "_rest"
        return [*names, rest]

    @property
    def algorithms(self) -> list[Algorithm]:
        """Those that groups name."""
        return [group.own.algorithm for group in self.groups if group.own]

    def rates(self) -> list[rates.Rate]:
        """The step's list of learning rates, after the optimizer's own."""
        return [1.0, *(group.lr for group in self.groups if callable(group.lr))]

    def check_settings(self, settings: Mapping[str, Any], check: Callable[[Settings], None]) -> None:
        """Raises unless each group can honour the optimizer's `settings`. `check` is that of the optimizer's class."""
        for group in self.groups:
            with naming(group.name):
                (group.own.check_settings if group.own else check)(Settings(**group.on_top_of(settings)))

    def attach(
        self, model: Any, listed: Sequence[Any] | None, filter_bias_and_bn: Any, layer_decay: Any, blocks: Any
    ) -> None:
        """Takes what the factory was given, and checks at once whatever is already known."""
        self.filter_bias_and_bn = FLAG.check("filter_bias_and_bn", filter_bias_and_bn)
        self._model = None if model is None else weakref.ref(model)
        self.closed, self.listed = listed is not None, list(listed or ())
        self.layer_decay = Number(0.0, 1.0, "(]", optional=True).check("layer_decay", layer_decay)
        if blocks is not None:
            if layer_decay is None or not isinstance(blocks, list | tuple) or not blocks:
                raise ValueError("`blocks` must be a list, from the input to the head, and needs `layer_decay`.")
            self.blocks = [Selection(block, f"`blocks[{i}]`") for i, block in enumerate(blocks)]
        elif layer_decay is not None and model is None:
            raise ValueError("`layer_decay` needs a model to find the depths in, or `blocks` that name them.")
        if self.listed or (model is not None and getattr(model, "built", True) and weights_of(model)):
            self._check(self.known())
            self.assignments = self.assignments._replace(checked=True)

    def known(self) -> list[Any]:
        """Every variable that the optimizer can name by itself, frozen ones too."""
        model = self.model
        named = [variable for group in self.groups for variable in group.params.pick()]
        ordered = self.order.pick() if self.order else []
        in_model = [] if model is None else weights_of(model)
        return distinct([*in_model, *self.listed, *self.assignments.variables, *named, *ordered])

    def assign(self, variables: Sequence[Any], check: bool = True, frozen: Sequence[str] = ()) -> Assignments:
        """The present assignments together with new ones for `variables`. Changes nothing.

        A pattern may match nothing but the paths of `frozen` variables, which are known from restored state.
        """
        before = self.assignments
        variables = [variable for variable in variables if key(variable) not in before.live]
        try:
            matched = before.match_saved(variables)
        except ValueError:
            if self.needs_saved_assignments:
                raise
            before, matched = Assignments(before.live), {}  # the patterns serve another model just as well
        among = distinct([*self.known(), *variables])
        if check and not before.checked:
            self._check(among, frozen)
        # Saved assignments override patterns, since one that names an automatic layer may now mean another layer.
        unmatched = [variable for i, variable in enumerate(variables) if i not in matched]
        members, depths = self._memberships(unmatched), self._heights(among) if unmatched else {}
        positions = {key(variable): i for i, variable in enumerate(self._expected(among))}
        excluded, excluded_as_object = self.exclusions.test(), self.exclusions.test(by_name=False)
        allowed, live = {*map(key, self.listed), *members}, dict(before.live)
        for i, variable in enumerate(variables):
            own = key(variable)
            if i in matched:
                saved = before.saved[matched[i]][1]
                live[own] = variable, saved._replace(excluded=saved.excluded or excluded_as_object(variable))
                continue
            if self.closed and own not in allowed:
                raise ValueError(
                    f"The variable {path_of(variable)} is not among those that this optimizer was created for."
                )
            if self.layer_decay and not depths and not before.live and not matched:
                raise ValueError("`layer_decay` needs its model, which is gone or was saved before it was built.")
            head = depths.get(own) == 0 and any(depths.values())
            assignment = Assignment(members.get(own), depths.get(own, 0), head, excluded(variable), positions.get(own))
            live[own] = variable, assignment
        taken = set(matched.values())
        return Assignments(
            live, tuple(x for j, x in enumerate(before.saved) if j not in taken), before.checked or check
        )

    def with_exclusions(self, exclusions: Exclusions) -> Assignments:
        """The present assignments under `exclusions`, which go on from the present ones. Changes nothing."""
        names, before = exclusions.names[len(self.exclusions.names) :], self.assignments
        saved = tuple((x, a._replace(excluded=a.excluded or is_named(x.path, names))) for x, a in before.saved)
        return before.excluding(filter(exclusions.test(), before.variables))._replace(saved=saved)

    def with_saved_exclusions(self, assignments: Assignments, excluded: Sequence[Any]) -> Assignments:
        """The exclusions in saved state count unless this optimizer has some of its own."""
        return assignments if self.exclusions else assignments.excluding(excluded)

    def default_variables(self, built: Sequence[Any]) -> list[Any]:
        """The variables of `apply(grads)`, in order."""
        model, live = self.model, self.assignments.live
        ranked = sorted((each.position, own) for own, (_, each) in live.items() if each.position is not None)
        first = [live[own][0] for _, own in ranked] if self.needs_saved_assignments else self._expected(self.known())
        return distinct([*first, *(built or (self.listed if model is None else model.trainable_variables))])

    def options(
        self,
        assignment: Assignment,
        info: ParameterInfo,
        algorithm: Algorithm,
        settings: Mapping[str, Any],
        rate_is_number: bool,
    ) -> ParameterOptions:
        """A variable's options, given the optimizer's own algorithm and settings."""
        index = len(self.groups) if assignment.group is None else assignment.group
        if info.is_bias_or_norm and self.filter_bias_and_bn:
            settings = {**settings, "weight_decay": 0.0}
        rate_index, scale = OWN_RATE, (self.layer_decay or 1.0) ** assignment.height
        if assignment.group is not None:
            group = self.groups[index]
            algorithm, settings = group.own.algorithm if group.own else algorithm, group.on_top_of(settings)
            if callable(group.lr):
                rate_index, scale = FIRST_GROUP_RATE + sum(callable(other.lr) for other in self.groups[:index]), 1.0
            elif group.lr is not None and rate_is_number and self.reference_rate:
                scale = group.lr / self.reference_rate
            elif group.lr is not None:
                rate_index, scale = UNIT_RATE, group.lr
            elif group.lr_scale is not None:
                scale *= group.lr_scale
        if assignment.excluded:
            settings = {**settings, "weight_decay": 0.0}
        return ParameterOptions(algorithm, settings, index, rate_index, scale)

    def _memberships(self, among: Sequence[Any]) -> dict[int, int]:
        members: dict[int, int] = {}
        for index, group in enumerate(self.groups):
            for variable in group.params.pick(among):
                other = members.setdefault(key(variable), index)
                if other != index:
                    raise ValueError(
                        f"The variable {path_of(variable)} is in two groups: {self.groups[other].name!r} and "
                        f"{group.name!r}. A variable can be in one."
                    )
        return members

    def _grouped(self, among: Sequence[Any]) -> list[Any]:
        return [variable for group in self.groups for variable in group.params.pick(among, trainable_only=True)]

    def _check_order(self, among: Sequence[Any]) -> None:
        if self.order is None:
            return
        ordered = self.order.pick(among, trainable_only=True)
        members, places = self._memberships(among), set(map(key, ordered))
        missing = [path_of(v) for v in self._grouped(among) if key(v) not in places]
        extra = [path_of(v) for v in ordered if key(v) not in members]
        if missing or extra:
            raise ValueError(
                f"`{ORDER}` must list exactly the grouped variables; it lacks {missing} and has {extra} in excess."
            )

    def _check(self, among: Sequence[Any], frozen: Sequence[str] = ()) -> None:
        for selection in (*(group.params for group in self.groups), *self.blocks):
            selection.check([*map(path_of, among), *frozen])
        model = self.model
        own = set(map(key, self.listed if model is None else weights_of(model)))
        for group in self.groups:
            picked = group.params.pick(among)
            if not picked and not group.params.patterns:
                raise ValueError(f"The group {group.name!r} is empty: its `params` hold no variable.")
            for variable in picked if own else ():
                if variable.trainable and key(variable) not in own:
                    raise ValueError(
                        f"The group {group.name!r} holds {path_of(variable)}, which is not in `model_or_params`."
                    )
        self._memberships(among)
        self._check_order(among)

    def _heights(self, among: Sequence[Any]) -> dict[int, int]:
        if not self.blocks:
            return heights(self.model) if self.model is not None and (self.layer_decay or self.needs_head) else {}
        found: dict[int, int] = {}
        for height, block in enumerate(reversed(self.blocks)):
            for variable in block.pick(among):
                if found.setdefault(key(variable), height) != height:
                    raise ValueError(f"The variable {path_of(variable)} is in two of the `blocks`.")
        return found

    def _expected(self, among: Sequence[Any]) -> list[Any]:
        """The variables in the order that was asked for, if one was."""
        if self.order is not None:
            return self.order.pick(among, trainable_only=True)
        return self.listed or (self._grouped(among) if self.closed else [])
