"""Places each variable: its group, its depth, whether it decays."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .. import rates
from ..arguments import Number, Range
from ..structure.depth import heights
from ..structure.identity import Identity, identify
from ..structure.matching import match
from ..structure.variables import distinct, key, path_of, weights_of
from ..versions import FORMAT_VERSION, check_version
from .exclusions import Exclusions, is_named
from .group import ORDER, Group, parse_groups
from .selection import Selection

OWN_RATE, UNIT_RATE, FIRST_GROUP_RATE = 0, 1, 2  # places in the step's list of rates


class Placement(NamedTuple):
    group: int | None = None
    height: int = 0  # depths between the variable and the output
    head: bool = False
    excluded: bool = False  # by `exclude_from_weight_decay`
    position: int | None = None  # in the gradients of `apply(grads)`


class Grouping:
    """The groups of one optimizer, and what the factory knows of its model.

    A config cannot hold variables or layers, and paths change on reload. It therefore carries a roster: the
    placement of every variable known so far, by which a reloaded optimizer places the same variables again.
    """

    def __init__(self, groups: Sequence[Group] = (), order: Selection | None = None) -> None:
        self.groups, self.order = list(groups), order
        self.reference_rate: float | None = None  # the optimizer's rate when the groups' `lr` were given
        self.filter_bias_and_bn = False
        self.layer_decay: float | None = None
        self.closed = False  # variables outside `listed` and the groups may not be trained
        self.listed: list[Any] = []
        self.blocks: list[Selection] = []
        self.wants_head = False
        self.exclusions = Exclusions()
        self.roster: list[tuple[Identity, Placement]] = []
        self.needs_roster = False  # the saved patterns alone would not place the variables
        self.placed: dict[int, tuple[Any, Placement]] = {}
        self._model: weakref.ref[Any] | None = None
        self._checked = False

    @classmethod
    def parse(cls, given: Any, ranges: Mapping[str, Range], rate: rates.Rate) -> Grouping:
        if isinstance(given, Mapping) and "roster" in given:
            return cls._from_config(given, ranges)
        grouping = cls() if given is None else cls(*parse_groups(given, ranges))
        grouping.reference_rate = None if callable(rate) else rate
        grouping._memberships(())
        if not any(group.params.patterns or group.params.layers for group in grouping.groups):
            grouping._check_order([])
        return grouping

    @property
    def model(self) -> Any:
        return self._model() if self._model else None

    def attach(self, model: Any, listed: Sequence[Any] | None, layer_decay: Any, blocks: Any) -> None:
        """Takes what the factory was given, and checks at once whatever is already known."""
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

    def known(self) -> list[Any]:
        """Every variable that the optimizer can name by itself, frozen ones too."""
        model = self.model
        named = [variable for group in self.groups for variable in group.params.pick()]
        ordered = self.order.pick() if self.order else []
        placed = [variable for variable, _ in self.placed.values()]
        return distinct([*([] if model is None else weights_of(model)), *self.listed, *placed, *named, *ordered])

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

    def _check(self, among: Sequence[Any]) -> None:
        for selection in (*(group.params for group in self.groups), *self.blocks):
            selection.check(among)
        model = self.model
        own = set(map(key, self.listed if model is None else weights_of(model)))
        for group in self.groups:
            picked = group.params.pick(among)
            if not picked:
                raise ValueError(f"The group {group.name!r} is empty: its `params` hold no variable.")
            for variable in picked if own else ():
                if variable.trainable and key(variable) not in own:
                    raise ValueError(
                        f"The group {group.name!r} holds {path_of(variable)}, which is not in `model_or_params`."
                    )
        self._memberships(among)
        self._check_order(among)
        self._checked = True

    def _heights(self, among: Sequence[Any]) -> dict[int, int]:
        if not self.blocks:
            return heights(self.model) if self.model is not None and (self.layer_decay or self.wants_head) else {}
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

    def _from_roster(self, variables: Sequence[Any]) -> dict[int, int]:
        try:
            pairs = match([identity for identity, _ in self.roster], identify(variables)) if self.roster else {}
            taken = set(pairs.values())
            lost = [identity for j, (identity, _) in enumerate(self.roster) if j not in taken]
            if len(pairs) < len(variables) and any(identity.trainable for identity in lost):
                stranger = next(v for i, v in enumerate(variables) if i not in pairs)
                raise ValueError(
                    f"This optimizer's groups were made for other variables: it knows {lost[0]}, "
                    f"but not {path_of(stranger)}."
                )
        except ValueError:
            if self.needs_roster:
                raise
            self.roster, self._checked = [], False
            return {}
        return pairs

    def place(self, variables: Sequence[Any], check: bool = True) -> tuple[list[Placement], dict[int, int]]:
        """Placements for variables that have none yet, and the roster's lines that were used. See `commit`."""
        remembered = self._from_roster(variables)
        among = distinct([*self.known(), *variables])
        if check and not self._checked:
            self._check(among)
        strangers = [variable for i, variable in enumerate(variables) if i not in remembered]
        # A saved pattern that names an automatic layer may now mean another one: the roster has the last word.
        members, depths = self._memberships(strangers), self._heights(among) if strangers else {}
        positions = {key(variable): i for i, variable in enumerate(self._expected(among))}
        excluded, excluded_as_object = self.exclusions.test(), self.exclusions.test(by_name=False)
        allowed = {*map(key, self.listed), *members}
        placements = []
        for i, variable in enumerate(variables):
            own = key(variable)
            if i in remembered:
                placement = self.roster[remembered[i]][1]
                placements.append(placement._replace(excluded=placement.excluded or excluded_as_object(variable)))
                continue
            if self.closed and own not in allowed:
                raise ValueError(
                    f"The variable {path_of(variable)} is not among those that this optimizer was created for."
                )
            if self.layer_decay and not depths and not self.placed and not remembered:
                raise ValueError("`layer_decay` needs its model, which is gone or was saved before it was built.")
            head = depths.get(own) == 0 and any(depths.values())
            exempt = excluded(variable)
            placements.append(Placement(members.get(own), depths.get(own, 0), head, exempt, positions.get(own)))
        return placements, remembered

    def commit(self, variables: Sequence[Any], placements: Sequence[Placement], used: Mapping[int, int]) -> None:
        self.placed.update({key(v): (v, placement) for v, placement in zip(variables, placements, strict=True)})
        taken = set(used.values())
        self.roster = [line for j, line in enumerate(self.roster) if j not in taken]

    def exclude(self, var_list: Any, var_names: Any) -> None:
        """Adds exclusions from weight decay, for placed variables too."""
        names = self.exclusions.add(var_list, var_names)
        self.mark_excluded(filter(self.exclusions.test(), [variable for variable, _ in self.placed.values()]))
        self.roster = [(x, p._replace(excluded=p.excluded or is_named(x.path, names))) for x, p in self.roster]

    def mark_excluded(self, variables: Iterable[Any]) -> None:
        for variable in variables:
            self.placed[key(variable)] = variable, self.placement(variable)._replace(excluded=True)

    def placement(self, variable: Any) -> Placement:
        return self.placed[key(variable)][1]

    def default_variables(self, built: Sequence[Any]) -> list[Any]:
        """The variables of `apply(grads)`, in order."""
        model = self.model
        ranked = sorted((p.position, k) for k, (_, p) in self.placed.items() if p.position is not None)
        first = [self.placed[k][0] for _, k in ranked] if self.needs_roster else self._expected(self.known())
        return distinct([*first, *(built or (self.listed if model is None else model.trainable_variables))])

    def settings_of(self, placement: Placement, own: Mapping[str, Any], bias: bool, fixed: bool) -> dict[str, Any]:
        """A variable's settings, given the optimizer's `own` and whether its rate is a `fixed` number."""
        group = None if placement.group is None else self.groups[placement.group]
        settings = dict(own, group=len(self.groups) if group is None else placement.group)
        if bias and self.filter_bias_and_bn:
            settings["weight_decay"] = 0.0
        source, scale = OWN_RATE, (self.layer_decay or 1.0) ** placement.height
        if group is not None:
            settings.update(group.settings)
            if callable(group.lr):
                earlier = self.groups[: placement.group]
                source, scale = FIRST_GROUP_RATE + sum(callable(other.lr) for other in earlier), 1.0
            elif group.lr is not None and fixed and self.reference_rate:
                scale = group.lr / self.reference_rate
            elif group.lr is not None:
                source, scale = UNIT_RATE, group.lr
            elif group.lr_scale is not None:
                scale *= group.lr_scale
        if placement.excluded:
            settings["weight_decay"] = 0.0
        return dict(settings, rate_source=source, lr_scale=scale)

    @property
    def other_rates(self) -> list[rates.Rate]:
        """The step's list of rates, after the optimizer's own."""
        return [1.0, *(group.lr for group in self.groups if callable(group.lr))]

    def _goes_beyond_patterns(self) -> bool:
        return bool(
            self.needs_roster
            or self.closed
            or self.layer_decay
            or self.order
            or self.exclusions.objects.items
            or (self.wants_head and self.model is not None)
            or any(len(group.params.patterns) < len(group.params.items) for group in self.groups)
            or any(p.head or (p.excluded and not self.exclusions.names) for _, p in self.placed.values())
        )

    def get_config(self, serialize: Callable[[rates.Rate], Any]) -> dict[str, Any] | None:
        needs_roster, roster = self._goes_beyond_patterns(), list(self.roster)
        if needs_roster or self.groups or self.exclusions.names:
            named = distinct([*self.known(), *([] if self.closed else self.exclusions.objects.pick())])
            waiting = [variable for variable in named if key(variable) not in self.placed]
            lines = [*self.placed.values(), *zip(waiting, self.place(waiting, check=False)[0], strict=True)]
            roster[:0] = zip(identify([v for v, _ in lines]), (placement for _, placement in lines), strict=True)
        elif not self.filter_bias_and_bn:
            return None
        return {
            "format_version": FORMAT_VERSION,
            "groups": [group.get_config(serialize) for group in self.groups],
            "reference_rate": self.reference_rate,
            "filter_bias_and_bn": self.filter_bias_and_bn,
            "layer_decay": self.layer_decay,
            "closed": self.closed,
            "excluded_names": list(self.exclusions.names),
            "needs_roster": needs_roster,
            "roster": [{**identity.to_json(), **placement._asdict()} for identity, placement in roster],
        }

    @classmethod
    def _from_config(cls, config: Mapping[str, Any], ranges: Mapping[str, Range]) -> Grouping:
        check_version(config.get("format_version"), "config")
        grouping = cls([Group.parse(group, i, ranges, saved=True) for i, group in enumerate(config["groups"])])
        for name in ("reference_rate", "filter_bias_and_bn", "layer_decay", "closed", "needs_roster"):
            setattr(grouping, name, config[name])
        grouping.exclusions = Exclusions(config["excluded_names"])
        grouping.roster = [
            (Identity.from_json(line), Placement(*(line[name] for name in Placement._fields)))
            for line in config["roster"]
        ]
        grouping._checked = bool(grouping.roster)
        return grouping
