"""Lets pickle find the classes and functions that earlier releases kept in other modules."""

from __future__ import annotations

import pkgutil
import sys
import types
from typing import Any

# For each old module, where its names are now. Python imports a module's package first, so the
# packages are listed too.
_OLD_MODULES: dict[str, dict[str, str]] = {
    # 0.1.0
    "tf_optim.engine": {},
    "tf_optim.engine.variables": {"_Scalar": "_state.variables:StateScalar"},
    # 0.2.0
    "tf_optim.convert": {"from_keras": "_keras.convert:from_keras"},
    "tf_optim.parameter_info": {
        "MatrixView": "rule:MatrixView",
        "ParameterInfo": "rule:ParameterInfo",
    },
    "tf_optim.rates": {"VariableRate": "_utils.rates:VariableRate"},
    "tf_optim.state": {},
    "tf_optim.state.listed_rows": {"ListedRows": "_state.listed_rows:ListedRows"},
    "tf_optim.state.variables": {
        "Movable": "_state.variables:Movable",
        "_Float64": "_state.variables:StateScalar",
        "_MovableCount": "_state.variables:MovableScalar",
        "_MovableFloat64": "_state.variables:MovableScalar",
        "_Scalar": "_state.variables:StateScalar",
    },
}


class _OldModule(types.ModuleType):
    """Looks a name up only when asked, because its new module may not have been imported yet."""

    def __getattr__(self, name: str) -> Any:
        moved = _OLD_MODULES[self.__name__]
        if name not in moved:
            raise AttributeError(
                f"{self.__name__} exists only for old pickles, and has no {name!r}."
            )
        return pkgutil.resolve_name(f"tf_optim.{moved[name]}")


def register_old_modules() -> None:
    """Puts a stand-in for each old module where pickle looks for it."""
    for name in _OLD_MODULES:
        sys.modules[name] = _OldModule(name)
