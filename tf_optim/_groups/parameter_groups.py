"""An optimizer's groups: assigns variables to them, and works out each variable's options."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tf_optim._groups.assignment import Assignment, Assignments
from tf_optim._groups.exclusions import Exclusions, is_named
from tf_optim._groups.group import ORDER, Group, naming
from tf_optim._groups.layer_decay import LayerDecay
from tf_optim._groups.selection import Candidates, Selection
from tf_optim._structure.depth import Depths
from tf_optim._structure.model import ModelStructure
from tf_optim._structure.variables import distinct, key, path_of, shape_of, weights_of
from tf_optim._update.algorithm import Algorithm
from tf_optim._utils import rates
from tf_optim.arguments import FLAG
from tf_optim.rule import ParameterInfo, Settings
from tf_optim.rule.parameter_info import HEAD

DEFAULT_GROUP = "default"
OWN_RATE, UNIT_RATE, FIRST_GROUP_RATE = 0, 1, 2  # places in the step's list of learning rates
_NO_GROUP = Group(DEFAULT_GROUP, Selection((), "no group"), {})


class ParameterOptions(NamedTuple):
    """How one variable is trained."""

    algorithm: Algorithm
    settings: Mapping[str, Any]  # the optimizer's, with the group's on top
    group: int  # its place in `ParameterGroups.names`
    rate_index: int  # its place in the step's list of learning rates
    lr_scale: float  # a factor for that rate
    depth: int | None  # None without layer decay


class ParameterGroups:
    """The groups of one optimizer, and what the factory knows of its model."""

    def __init__(
        self, groups: Sequence[Group] = (), order: Selection | None = None, reference_rate: float | None = None
    ) -> None:
        self.groups, self.order = list(groups), order
        self.reference_rate = reference_rate  # the optimizer's learning rate when the groups' `lr` were given
        self.filter_bias_and_bn = False
        self.layer_decay = LayerDecay(None)
        self.closed = False  # variables outside `listed` and the groups may not be trained
        self.listed: list[Any] = []
        self.needs_head = False  # a rule asks which variables are the output layer's
        self.exclusions = Exclusions()
        self.assignments = Assignments()
        self.needs_saved_assignments = False  # the saved patterns alone would not assign the variables
        self.has_model_from_factory = False  # rather than from `compile`
        self._model: weakref.ref[Any] | None = None
        self._structure = ModelStructure()
        scheduled = [index for index, group in enumerate(self.groups) if callable(group.lr)]
        self._rate_indices = {index: place for place, index in enumerate(scheduled, FIRST_GROUP_RATE)}
        self._memberships(Candidates())
        selections = [*(group.params for group in self.groups), *([order] if order else [])]
        if not any(x.predicates for x in selections) and not any(x.params.patterns or x.params.layers for x in groups):
            self._check_order(Candidates())

    @property
    def model(self) -> Any:
        return self._model() if self._model else None

    @property
    def has_met_variables(self) -> bool:
        model = self.model
        return bool(
            self.assignments.live or self.assignments.saved or self.listed or (model is not None and weights_of(model))
        )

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
        self, model: Any, listed: Sequence[Any] | None, filter_bias_and_bn: Any, layer_decay: LayerDecay, exempt: Any
    ) -> None:
        """Takes what the factory was given, and checks at once whatever is already known."""
        self.filter_bias_and_bn = FLAG.check("filter_bias_and_bn", filter_bias_and_bn)
        self._model = None if model is None else weakref.ref(model)
        self.has_model_from_factory = model is not None
        self.closed, self.listed, self.layer_decay = listed is not None, list(listed or ()), layer_decay
        self.exclusions.no_weight_decay = Selection(() if exempt is None else exempt, "`no_weight_decay`")
        if layer_decay and model is None and not layer_decay.blocks:
            raise ValueError("`layer_decay` needs a model to find the depths in, or `blocks` that name them.")
        if self.listed or (model is not None and getattr(model, "built", True) and weights_of(model)):
            self._check(Candidates(self.known()))
            self.assignments = self.assignments._replace(checked=True)
            if layer_decay:
                self.assign(self.listed or model.trainable_variables)  # for its warning

    def meet(self, model: Any) -> None:
        """Takes the model that the optimizer is compiled with, unless the factory has told what to train.

        It only serves to read the variables: a `train_step` of the user's may train others too.
        """
        if not self.closed and not self.has_model_from_factory:
            self._model = weakref.ref(model)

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
        before = self.assignments.without_freed()
        variables = [variable for variable in variables if key(variable) not in before.live]
        try:
            matched = before.match_saved(variables)
        except ValueError:
            if self.needs_saved_assignments:
                raise
            before, matched = Assignments(before.live), {}  # the patterns serve another model just as well
        among = Candidates(distinct([*self.known(), *variables]), frozen)
        if check and not before.checked:
            self._check(among)
        # Saved assignments override patterns, since one that names an automatic layer may now mean another layer.
        unmatched = [variable for i, variable in enumerate(variables) if i not in matched]
        new = self._new_assignments(unmatched, among, first=not before.live and not matched) if unmatched else {}
        excluded_as_object = self.exclusions.test(by_name=False)
        for i, variable in enumerate(variables):
            if i in matched:
                saved = before.saved[matched[i]][1]
                new[key(variable)] = saved._replace(excluded=saved.excluded or excluded_as_object(variable))
        taken = set(matched.values())
        return Assignments(
            live=before.replacing((variable, new[key(variable)]) for variable in variables).live,
            saved=tuple(x for j, x in enumerate(before.saved) if j not in taken),
            checked=before.checked or check,
        )

    def _new_assignments(self, variables: Sequence[Any], among: Candidates, first: bool) -> dict[int, Assignment]:
        structure, candidates = self._read_model(), Candidates(variables)
        members, excluded = self._memberships(candidates), self.exclusions.test(candidates)
        depths = self.layer_decay.named_depths(among) if self.layer_decay.blocks else structure.depths
        if structure.depths.of:
            depths = Depths(depths.of, structure.depths.head)
        positions = {key(variable): i for i, variable in enumerate(self._expected(among))}
        allowed, new = {*map(key, self.listed), *members}, {}
        for variable in variables:
            own = key(variable)
            if self.closed and own not in allowed:
                raise ValueError(
                    f"The variable {path_of(variable)} is not among those that this optimizer was created for."
                )
            if self.layer_decay and not depths.of and first:
                raise ValueError("`layer_decay` needs its model, which is gone or was saved before it was built.")
            head = own in depths.head
            place = members.get(own), depths.of.get(own, 0), head, excluded(variable), positions.get(own)
            new[own] = Assignment(*place, *structure.layout(variable, head))
        scaled = [x for x in variables if x.trainable and self._group(new[key(x)]).lr is None]
        self.layer_decay.warn_of_negligible_scales([(x, self._depth(new[key(x)])) for x in scaled])
        return new

    def _read_model(self) -> ModelStructure:
        """Again only if it has gained variables."""
        model = self.model
        if model is not None and list(map(key, weights_of(model))) != list(map(key, self._structure.variables)):
            with_depths = self.needs_head or bool(self.layer_decay and not self.layer_decay.blocks)
            self._structure = ModelStructure.read(model, with_depths)
        return self._structure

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
        model = self.model
        if self.needs_saved_assignments:
            placed = [pair for pair in self.assignments.pairs if pair[1].position is not None]
            first = [variable for variable, _ in sorted(placed, key=lambda pair: pair[1].position or 0)]
        else:
            first = self._expected()
        return distinct([*first, *(built or (self.listed if model is None else model.trainable_variables))])

    def _group(self, assignment: Assignment) -> Group:
        return _NO_GROUP if assignment.group is None else self.groups[assignment.group]

    def _depth(self, assignment: Assignment) -> int:
        depth = self._group(assignment).overrides.depth
        return assignment.depth if depth is None else depth

    def info(self, variable: Any, assignment: Assignment) -> ParameterInfo:
        """What was read of a variable, with its group's overrides."""
        group, shape = self._group(assignment), shape_of(variable)
        head = assignment.head or assignment.kind == HEAD
        read = ParameterInfo(path_of(variable), shape, head, assignment.kind, assignment.axes)
        with naming(group.name):
            return group.overrides.applied_to(read)

    def options(
        self,
        assignment: Assignment,
        info: ParameterInfo,
        algorithm: Algorithm,
        settings: Mapping[str, Any],
        rate_is_number: bool,
    ) -> ParameterOptions:
        """A variable's options, given the optimizer's own algorithm and settings."""
        group, depth = self._group(assignment), self._depth(assignment)
        index = len(self.groups) if assignment.group is None else assignment.group
        if self.filter_bias_and_bn and (info.is_bias_or_norm or info.is_position):
            settings = {**settings, "weight_decay": 0.0}
        algorithm, settings = group.own.algorithm if group.own else algorithm, group.on_top_of(settings)
        rate_index, scale = OWN_RATE, self.layer_decay.scale(depth)
        if callable(group.lr):
            rate_index, scale = self._rate_indices[index], 1.0
        elif group.lr is not None and rate_is_number and self.reference_rate:
            scale = group.lr / self.reference_rate
        elif group.lr is not None:
            rate_index, scale = UNIT_RATE, group.lr
        elif group.lr_scale is not None:
            scale *= group.lr_scale
        if assignment.excluded:
            settings = {**settings, "weight_decay": 0.0}
        return ParameterOptions(algorithm, settings, index, rate_index, scale, depth if self.layer_decay else None)

    def _memberships(self, among: Candidates) -> dict[int, int]:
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

    def _grouped(self, among: Candidates) -> list[Any]:
        return [variable for group in self.groups for variable in group.params.pick(among, trainable_only=True)]

    def _check_order(self, among: Candidates) -> None:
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

    def _check(self, among: Candidates) -> None:
        exempt = self.exclusions.no_weight_decay
        for selection in (*(group.params for group in self.groups), *self.layer_decay.blocks, exempt):
            selection.check(among)
        model = self.model if self.has_model_from_factory else None
        own = set(map(key, self.listed if model is None else weights_of(model)))
        for group in self.groups:
            picked = group.params.pick(among)
            if not picked and not group.params.patterns:
                raise ValueError(f"The group {group.name!r} is empty: its `params` hold no variable.")
            if group.overrides.depth is not None and not self.layer_decay:
                raise ValueError(f"The `depth` of the group {group.name!r} needs the factory's `layer_decay`.")
            for variable in picked if own else ():
                if variable.trainable and key(variable) not in own:
                    raise ValueError(
                        f"The group {group.name!r} holds {path_of(variable)}, which is not in `model_or_params`."
                    )
        self._memberships(among)
        self._check_order(among)

    def _expected(self, among: Candidates | None = None) -> list[Any]:
        """The variables in the order that was asked for, if one was."""
        if self.order is None and (self.listed or not self.closed):
            return self.listed
        among = among or Candidates(self.known())
        return self.order.pick(among, trainable_only=True) if self.order else self._grouped(among)
