"""A variable as the optimizer knows it: live, or so far only from a saved file."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from tf_optim._groups import ParameterOptions
from tf_optim._state.listed_rows import LISTED
from tf_optim._state.lookups import Lookups
from tf_optim._state.packs import Place
from tf_optim._state.parameter_state import (
    ACCUMULATOR,
    WEIGHTS,
    ParameterState,
    Shard,
    WeightBackup,
)
from tf_optim._state.variables import separate_copies
from tf_optim._structure.identity import Identity, checksum, fingerprint
from tf_optim._structure.names import Layout
from tf_optim._structure.variables import is_overwritten, is_trainable, storage
from tf_optim._update.config import SlotSpec, StaticConfig, make_config
from tf_optim._update.precision import COMPENSATION
from tf_optim._utils.scopes import strategy_of
from tf_optim.rule import ParameterInfo, Shape, Tensor


class Parameter:
    """A variable, its options and its state. It has no state until `allocate`."""

    state: ParameterState

    def __init__(self, variable: Any, info: ParameterInfo, options: ParameterOptions) -> None:
        self.variable = variable
        self.value = storage(variable)
        self.info = info
        self.options = options
        self.strategy = strategy_of(self.value)
        self.has_fixed_shape = self.value.shape.is_fully_defined()
        self.overwritten = is_overwritten(variable)
        if self.overwritten:  # no rule runs on it, so it has no slots
            self.config = StaticConfig(options.algorithm, (), info.shape, self.value.dtype)
        else:
            self.config = make_config(
                options.algorithm, options.settings, info, self.value.dtype, bool(self.constraint)
            )
        names = [slot.name for slot in self.specs]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(
                f"{info.path} would have two slots named {twice[0]!r}. The rule of "
                f"{options.algorithm.label} declares it twice, or one of the optimizer's options "
                "uses that name too."
            )
        self.shards = [Shard()]
        self.row = -1  # in its algorithm's table of hyperparameters
        self.had_sparse_gradient = False
        self.lookups = Lookups()
        self.most_ids = 0  # in one sparse gradient so far, repeats included

    @property
    def trainable(self) -> bool:
        return is_trainable(self.variable)

    @property
    def constraint(self) -> Any:
        return getattr(self.variable, "constraint", None)

    @property
    def sharded(self) -> bool:
        return self.shards[0].owner is not None

    @property
    def lazy(self) -> bool:
        """Whether the rows that a sparse gradient does not list stay as they are."""
        settings = self.options.settings
        config = self.config
        same_result = (
            config.rowwise and config.zero_gradient_is_noop and not settings["weight_decay"]
        )
        return bool(self.is_set_lazy or same_result)

    @property
    def needs_listed_rows(self) -> bool:
        """Whether an update depends on which rows a sparse gradient lists."""
        return self.lazy or self.config.unlisted_rows != "update"

    @property
    def is_set_lazy(self) -> bool:
        """Whether a setting makes it lazy.

        A variable that cannot catch up, though it is asked to, takes the exact path.
        """
        settings = self.options.settings
        return bool(self.config.catch_up if settings["catch_up"] else settings["lazy"])

    @property
    def accumulator_specs(self) -> tuple[SlotSpec, ...]:
        settings = self.options.settings
        shape = self.info.shape
        if not settings["gradient_accumulation_steps"]:
            return ()
        total = SlotSpec(ACCUMULATOR, 0.0, shape, True, self.config.compute_dtype)
        may_need_rows = self.needs_listed_rows or self.config.zero_gradient_is_noop
        if shape and not self.overwritten and may_need_rows:
            return total, SlotSpec(LISTED, 0.0, shape[:1], True, tf.float32)
        return (total,)

    @property
    def specs(self) -> tuple[SlotSpec, ...]:
        return self.config.slots + self.accumulator_specs

    @property
    def backup_specs(self) -> dict[str, Shape]:
        """The shapes in a backup: of the weights, and of the slots that evaluating them
        may write.
        """
        written = (COMPENSATION, *self.config.rule.evaluate_writes)
        return {
            WEIGHTS: self.info.shape,
            **{x.name: x.shape for x in self.config.slots if x.name in written},
        }

    def allocate(
        self,
        first_step: int,
        place: Place | None = None,
        restored: Mapping[str, Tensor] | None = None,
    ) -> None:
        self.state = ParameterState(
            self.info.path,
            self.config.slots,
            self.accumulator_specs,
            self.shards,
            self.strategy,
            self.value.device,
            per_replica_accumulators=not self.overwritten,
            place=place,
            restored=restored,
        )
        self.state.first_step = first_step
        unpacked = self.state.accumulators.values() if place else self.state.variables
        for variable in (self.value, *(slot.value for slot in unpacked)):
            separate_copies(variable, self.strategy)

    def valid_backup(self, steps: int) -> WeightBackup | None:
        """Returns the backup, if neither a step nor other weights have come since it was made."""
        backup = self.state.backup
        if backup is None or backup.step != steps:
            return None
        if backup.checksum is not None:
            unchanged = backup.checksum == checksum(self.value)
        else:
            unchanged = backup.fingerprint is None or backup.fingerprint == fingerprint(self.value)
        return backup if unchanged else None


class DeferredParameter(NamedTuple):
    """Restored state whose variable the optimizer has not met: it is unbuilt, or the variable is
    frozen.
    """

    identity: Identity
    algorithm: str
    state: ParameterState  # on the host
    excluded: bool  # from weight decay
    unverified: bool  # no state from its file has matched a variable yet
    head: bool | None  # as in its record
    layout: Layout

    def valid_backup(self, steps: int) -> WeightBackup | None:
        backup = self.state.backup
        return backup if backup and backup.step == steps else None
