"""An optimizer's parameters, which do not keep a model alive once the optimizer has gone on to
another.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Collection, Sequence

from tf_optim._state.parameter import Parameter

_ATTRIBUTE = "_tf_optim_parameters"


class Parameters:
    """The parameters, by the keys of their variables. A build replaces the whole collection.

    It holds those of the present model, so an optimizer that outlives that model keeps its state.
    Any other parameter is held by its own variable instead, and goes from here when that is freed.
    """

    def __init__(self, parameters: Sequence[Parameter] = (), held: Collection[int] = ()) -> None:
        self._all = weakref.WeakValueDictionary(
            {id(parameter.value): parameter for parameter in parameters}
        )
        self._held: list[Parameter] = []
        for parameter in parameters:
            if id(parameter.value) in held:
                self._held.append(parameter)
            else:
                # The key is weak, so that the variable does not keep the state of a dropped
                # optimizer.
                by_owner = vars(parameter.value).setdefault(_ATTRIBUTE, weakref.WeakKeyDictionary())
                by_owner[self] = parameter

    def replaced(self, parameters: Sequence[Parameter], in_use: Collection[int]) -> Parameters:
        """Returns the next collection, given the keys of the variables that are being
        trained now.
        """
        # A frozen variable is taken for the same model's for as long as other held ones go on
        # training.
        goes_on = any(id(parameter.value) in in_use for parameter in self._held)
        frozen = [parameter for parameter in self._held if not parameter.trainable]
        return Parameters(
            parameters, {*in_use, *(id(parameter.value) for parameter in frozen if goes_on)}
        )

    def __getitem__(self, key: int) -> Parameter:
        return self._all[key]

    def __contains__(self, key: int) -> bool:
        return key in self._all

    def __len__(self) -> int:
        return len(self._all)

    def values(self) -> list[Parameter]:
        """Returns them in order, in a list, so that none is freed while the caller goes
        through it.
        """
        return list(self._all.values())

    def forget_dropped(self) -> None:
        """Frees the parameters of dropped models now, instead of whenever Python gets to them."""
        for _ in range(3):  # a model that has been trained is freed over several collections
            if len(self._all) == len(self._held) or not gc.collect():
                return
