"""An optimizer's groups: assigns variables to them, and works out each variable's options."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tf_optim._groups.assignment import Assignment, Assignments, SavedAssignment
from tf_optim._groups.exclusions import Exclusions, is_named
from tf_optim._groups.group import ORDER, Group, naming
from tf_optim._groups.layer_decay import LayerDecay
from tf_optim._groups.selection import Candidates, Selection
from tf_optim._structure.claims import Claim
from tf_optim._structure.model import ModelStructure
from tf_optim._structure.variables import (
    distinct,
    is_trainable,
    key,
    path_of,
    shape_of,
    trainable_weights_of,
    weights_of,
)
from tf_optim._update.algorithm import Algorithm
from tf_optim._utils import rates
from tf_optim.arguments import FLAG
from tf_optim.rule import ParameterInfo, Settings
from tf_optim.rule.parameter_info import HEAD

DEFAULT_GROUP = "default"

# Places in the step's list of learning rates.
OWN_RATE = 0
UNIT_RATE = 1  # always 1, for a group whose number does not follow the optimizer's rate
FIRST_GROUP_RATE = 2  # of the groups with a schedule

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
        self,
        groups: Sequence[Group] = (),
        order: Selection | None = None,
        reference_rate: float | None = None,
    ) -> None:
        self.groups = list(groups)
        self.order = order
        # The optimizer's learning rate when the groups' `lr` were given.
        self.reference_rate = reference_rate
        self.filter_bias_and_bn = False
        self.layer_decay = LayerDecay(None)
        self.closed = False  # variables outside `listed` and the groups may not be trained
        self.listed: list[Any] = []
        self.needs_head = False  # a rule asks which variables are the output layer's
        self.exclusions = Exclusions()
        self.assignments = Assignments()
        # The saved patterns alone would not assign the variables.
        self.needs_saved_assignments = False
        self.has_model_from_factory = False  # rather than from `compile`
        self._model: weakref.ref[Any] | None = None
        self._compiled_model: weakref.ref[Any] | None = None
        self._factory_variables: list[weakref.ref[Any]] = []
        self._structure = ModelStructure()
        scheduled = [index for index, group in enumerate(self.groups) if callable(group.lr)]
        self._rate_indices = {
            index: place for place, index in enumerate(scheduled, FIRST_GROUP_RATE)
        }

        # Variables that are named one by one can be checked before the model is known.
        self._memberships(Candidates())
        selections = [group.params for group in self.groups]
        needs_model = any(
            params.predicates or params.patterns or params.layers for params in selections
        )
        if order and not order.predicates and not needs_model:
            self._check_order(Candidates())

    @property
    def model(self) -> Any:
        return self._model() if self._model else None

    @property
    def has_met_variables(self) -> bool:
        model = self.model
        return bool(
            self.assignments.live
            or self.assignments.saved
            or self.listed
            or (model is not None and weights_of(model))
        )

    @property
    def names(self) -> list[str]:
        """The groups' names, and then the name for the variables that are in none."""
        names = [group.name for group in self.groups]
        rest = DEFAULT_GROUP
        while rest in names:
            rest += "_rest"
        return [*names, rest]

    @property
    def algorithms(self) -> list[Algorithm]:
        """The algorithms that groups have of their own."""
        return [group.own.algorithm for group in self.groups if group.own]

    def rates(self) -> list[rates.Rate]:
        """Returns the step's list of learning rates, after the optimizer's own."""
        return [1.0, *(group.lr for group in self.groups if callable(group.lr))]

    def check_settings(
        self, settings: Mapping[str, Any], check: Callable[[Settings], None]
    ) -> None:
        """Raises unless each group can honour the optimizer's `settings`.

        `check` is that of the optimizer's class.
        """
        for group in self.groups:
            with naming(group.name):
                if group.settings.get("use_ema") and not settings["use_ema"]:
                    raise ValueError(
                        "`use_ema` can only leave a group out of the average. Pass `use_ema=True` "
                        "to the optimizer, and False in the other groups."
                    )
                check_group = group.own.check_settings if group.own else check
                check_group(Settings(**group.on_top_of(settings)))

    def attach(
        self,
        model: Any,
        listed: Sequence[Any] | None,
        filter_bias_and_bn: Any,
        layer_decay: LayerDecay,
        exempt: Any,
    ) -> None:
        """Takes what the factory was given, and checks at once whatever is already known."""
        self.filter_bias_and_bn = FLAG.check("filter_bias_and_bn", filter_bias_and_bn)
        self._model = None if model is None else weakref.ref(model)
        self.has_model_from_factory = model is not None
        if model is not None:
            self._factory_variables = list(map(weakref.ref, weights_of(model)))
        self.closed = listed is not None
        self.listed = list(listed or ())
        self.layer_decay = layer_decay
        self.exclusions.no_weight_decay = Selection(
            () if exempt is None else exempt, "`no_weight_decay`"
        )
        if layer_decay and model is None and not layer_decay.blocks:
            raise ValueError(
                "`layer_decay` needs a model to find the depths in, or `blocks` that name them."
            )
        if self.listed or (
            model is not None and getattr(model, "built", True) and weights_of(model)
        ):
            self._check(Candidates(self.known()))
            self.assignments = self.assignments._replace(checked=True)
            if layer_decay:
                self.assign(self.listed or model.trainable_variables)  # for its warning

    def meet(self, model: Any) -> None:
        """Takes the model that the optimizer is compiled with, unless the factory has told what to
        train.

        It only serves to read the variables: a `train_step` of the user's may train others too.
        """
        if self.closed:
            return
        self._compiled_model = weakref.ref(model)
        if not self.has_model_from_factory:
            self._model = self._compiled_model

    def _follow_compiled_model(self, variables: Sequence[Any]) -> None:
        """Leaves the factory's model for an unrelated one that the optimizer is now to train.

        That happens when a notebook builds its model again, or for each fold of a cross-validation.
        """
        compiled = self._compiled_model() if self._compiled_model else None
        if compiled is None or compiled is self.model:
            return
        weights = weights_of(compiled)
        keys = set(map(key, weights))
        # The factory's model may have been built later, or be gone while its layers live on.
        earlier = [reference() for reference in self._factory_variables]
        if self.model is not None:
            earlier += weights_of(self.model)
        is_related = any(key(variable) in keys for variable in earlier if variable is not None)
        if is_related or keys.isdisjoint(map(key, variables)):
            return

        among = Candidates(weights)
        for selection in self._selections():
            if selection.names_objects and keys.isdisjoint(map(key, selection.pick())):
                raise ValueError(
                    f"This optimizer was created for another model, whose layers or variables are "
                    f"in {selection.where}. Call `create_optimizer` again, with {compiled.name}."
                )
            selection.check(among)
        self._model = self._compiled_model

    def _selections(self) -> list[Selection]:
        """Returns those of the groups, the blocks and `no_weight_decay`."""
        of_groups = [group.params for group in self.groups]
        return [*of_groups, *self.layer_decay.blocks, self.exclusions.no_weight_decay]

    def known(self) -> list[Any]:
        """Returns every variable that the optimizer can name by itself, frozen ones too."""
        model = self.model
        named = [variable for group in self.groups for variable in group.params.pick()]
        ordered = self.order.pick() if self.order else []
        in_model = [] if model is None else weights_of(model)
        return distinct([*in_model, *self.listed, *self.assignments.variables, *named, *ordered])

    def assign(
        self, variables: Sequence[Any], check: bool = True, frozen: Sequence[str] = ()
    ) -> Assignments:
        """Returns the present assignments together with new ones for `variables`.

        It changes no assignment.

        Args:
            variables: The variables to assign. Those that have an assignment keep it.
            check: Whether to refuse a pattern that matches nothing.
            frozen: The paths of variables that are known from restored state, which count as
                matches.
        """
        before = self.assignments.without_freed()
        variables = [variable for variable in variables if key(variable) not in before.live]
        self._follow_compiled_model(variables)

        # Saved assignments come first, since a pattern that names an automatic layer may now mean
        # another layer.
        try:
            saved = before.claim_saved(variables)
        except ValueError:
            if self.needs_saved_assignments:
                raise
            before = Assignments(before.live)  # the patterns serve another model just as well
            saved = Claim({}, [])

        among = Candidates(distinct([*self.known(), *variables]), frozen)
        if check and not before.checked:
            self._check(among)

        # The groups and the model decide for the others.
        new = {}
        unmatched = [variable for i, variable in enumerate(variables) if i not in saved.matched]
        if unmatched:
            new = self._new_assignments(
                unmatched, among, first=not before.live and not saved.matched
            )
        is_excluded = self.exclusions.test(by_name=False)
        for index, (_, assignment) in saved.matched.items():
            variable = variables[index]
            new[key(variable)] = assignment.excluding(is_excluded(variable))

        after = before.replacing((variable, new[key(variable)]) for variable in variables)
        return after._replace(saved=tuple(saved.left), checked=before.checked or check)

    def _new_assignments(
        self, variables: Sequence[Any], among: Candidates, first: bool
    ) -> dict[int, Assignment]:
        """Returns an assignment for each variable, by its key.

        `first` says that no variable has one yet.
        """
        structure = self._read_model()
        candidates = Candidates(variables)
        members = self._memberships(candidates)
        is_excluded = self.exclusions.test(candidates)
        positions = {key(variable): i for i, variable in enumerate(self._expected(among))}
        allowed = {*map(key, self.listed), *members}

        depths = structure.depths
        if self.layer_decay.blocks:
            depths = self.layer_decay.named_depths(among)
            if structure.depths.of:  # the model knows its head better than the last block does
                depths = depths._replace(head=structure.depths.head)

        assignments = {}
        for variable in variables:
            variable_key = key(variable)
            if self.closed and variable_key not in allowed:
                raise ValueError(
                    f"The variable {path_of(variable)} is not among those that this optimizer was "
                    "created for."
                )
            if self.layer_decay and not depths.of and first:
                raise ValueError(
                    "`layer_decay` needs its model, which is gone or was saved before it was built."
                )
            head = variable_key in depths.head
            assignments[variable_key] = Assignment(
                group=members.get(variable_key),
                depth=depths.of.get(variable_key, 0),
                head=head,
                excluded=is_excluded(variable),
                position=positions.get(variable_key),
                layout=structure.layout(variable, head),
            )

        scaled = []
        for variable in variables:
            assignment = assignments[key(variable)]
            if is_trainable(variable) and self._group(assignment).lr is None:
                scaled.append((variable, self._depth(assignment)))
        self.layer_decay.warn_of_negligible_scales(scaled)
        return assignments

    def _read_model(self) -> ModelStructure:
        """Returns the model's structure.

        It reads the model again only if that has other variables now.
        """
        model = self.model
        if model is not None and list(map(key, weights_of(model))) != list(
            map(key, self._structure.variables)
        ):
            with_depths = self.needs_head or bool(self.layer_decay and not self.layer_decay.blocks)
            self._structure = ModelStructure.read(model, with_depths)
        return self._structure

    def with_exclusions(self, exclusions: Exclusions) -> Assignments:
        """Returns the assignments under `exclusions`, which go on from the present ones.

        It changes nothing.
        """
        new_names = exclusions.names[len(self.exclusions.names) :]
        saved = []
        for identity, assignment in self.assignments.saved:
            saved.append(
                SavedAssignment(identity, assignment.excluding(is_named(identity.path, new_names)))
            )
        excluded = filter(exclusions.test(), self.assignments.variables)
        return self.assignments.excluding(excluded)._replace(saved=tuple(saved))

    def with_saved_exclusions(
        self, assignments: Assignments, excluded: Sequence[Any]
    ) -> Assignments:
        """Returns `assignments` with the exclusions of saved state, unless this optimizer has some
        of its own.
        """
        return assignments if self.exclusions else assignments.excluding(excluded)

    def default_variables(self, built: Sequence[Any]) -> list[Any]:
        """Returns the variables of `apply(grads)`, in order, given those that the optimizer is
        `built` for.
        """
        if self.needs_saved_assignments:
            placed = [
                (assignment.position, variable)
                for variable, assignment in self.assignments.pairs
                if assignment.position is not None
            ]
            ordered = [variable for _, variable in sorted(placed, key=lambda pair: pair[0])]
        else:
            ordered = self._expected()

        model = self.model
        if built:
            others = built
        elif model is not None:
            others = trainable_weights_of(model)
        else:
            others = self.listed
        return distinct([*ordered, *others])

    def _group(self, assignment: Assignment) -> Group:
        return _NO_GROUP if assignment.group is None else self.groups[assignment.group]

    def _depth(self, assignment: Assignment) -> int:
        depth = self._group(assignment).overrides.depth
        return assignment.depth if depth is None else depth

    def info(self, variable: Any, assignment: Assignment) -> ParameterInfo:
        """Returns what was read of a variable, with its group's overrides."""
        read = ParameterInfo(
            path=path_of(variable),
            shape=shape_of(variable),
            head=assignment.head or assignment.layout.kind == HEAD,
            **assignment.layout._asdict(),
        )
        group = self._group(assignment)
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
        """Returns a variable's options, given the optimizer's own algorithm and settings."""
        group = self._group(assignment)
        index = len(self.groups) if assignment.group is None else assignment.group
        depth = self._depth(assignment)

        # A group's own weight decay overrides the filter, but not an exclusion.
        if self.filter_bias_and_bn and (info.is_bias_or_norm or info.is_position):
            settings = {**settings, "weight_decay": 0.0}
        settings = group.on_top_of(settings)
        if assignment.excluded:
            settings = {**settings, "weight_decay": 0.0}

        # A group's own `lr` replaces layer decay. As a number it follows the optimizer's, if that
        # is one too.
        rate_index = OWN_RATE
        scale = self.layer_decay.scale(depth)
        if callable(group.lr):
            rate_index = self._rate_indices[index]
            scale = 1.0
        elif group.lr is not None and rate_is_number and self.reference_rate:
            scale = group.lr / self.reference_rate
        elif group.lr is not None:
            rate_index = UNIT_RATE
            scale = group.lr
        elif group.lr_scale is not None:
            scale *= group.lr_scale

        return ParameterOptions(
            algorithm=group.own.algorithm if group.own else algorithm,
            settings=settings,
            group=index,
            rate_index=rate_index,
            lr_scale=scale,
            depth=depth if self.layer_decay else None,
        )

    def _memberships(self, among: Candidates) -> dict[int, int]:
        """Returns the index of each grouped variable's group, by the variable's key."""
        members: dict[int, int] = {}
        for index, group in enumerate(self.groups):
            for variable in group.params.pick(among):
                other = members.setdefault(key(variable), index)
                if other != index:
                    raise ValueError(
                        f"The variable {path_of(variable)} is in two groups: "
                        f"{self.groups[other].name!r} and {group.name!r}. A variable can be in one."
                    )
        return members

    def _grouped(self, among: Candidates) -> list[Any]:
        return [
            variable
            for group in self.groups
            for variable in group.params.pick(among, trainable_only=True)
        ]

    def _check_order(self, among: Candidates) -> None:
        if self.order is None:
            return
        ordered = self.order.pick(among, trainable_only=True)
        members = self._memberships(among)
        places = set(map(key, ordered))
        missing = [path_of(v) for v in self._grouped(among) if key(v) not in places]
        extra = [path_of(v) for v in ordered if key(v) not in members]
        if missing or extra:
            raise ValueError(
                f"`{ORDER}` must list exactly the grouped variables; it lacks {missing} and has "
                f"{extra} in excess."
            )

    def _check(self, among: Candidates) -> None:
        """Refuses patterns and groups that select nothing, another model's variables, or a variable
        twice.
        """
        for selection in self._selections():
            selection.check(among)

        model = self.model if self.has_model_from_factory else None
        allowed = set(map(key, self.listed if model is None else weights_of(model)))
        for group in self.groups:
            picked = group.params.pick(among)
            if not picked and not group.params.patterns:
                raise ValueError(
                    f"The group {group.name!r} is empty: its `params` hold no variable."
                )
            if group.overrides.depth is not None and not self.layer_decay:
                raise ValueError(
                    f"The `depth` of the group {group.name!r} needs the factory's `layer_decay`."
                )
            foreign = [
                variable
                for variable in picked
                if is_trainable(variable) and key(variable) not in allowed
            ]
            if allowed and foreign:
                raise ValueError(
                    f"The group {group.name!r} holds {path_of(foreign[0])}, which is not in "
                    "`model_or_params`."
                )

        self._memberships(among)
        self._check_order(among)

    def _expected(self, among: Candidates | None = None) -> list[Any]:
        """Returns the variables in the order that was asked for, if one was."""
        if self.order is None and (self.listed or not self.closed):
            return self.listed
        among = among or Candidates(self.known())
        return self.order.pick(among, trainable_only=True) if self.order else self._grouped(among)
