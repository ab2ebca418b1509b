"""Lets pickle find the classes that earlier releases kept in other modules."""

from __future__ import annotations

import sys
import types
from typing import Any

from tf_optim._state.listed_rows import ListedRows
from tf_optim._state.variables import Movable, MovableScalar, StateScalar
from tf_optim._utils.rates import VariableRate

# Python imports a module's package first, so the packages are listed too.
_OLD_MODULES: dict[str, dict[str, Any]] = {
    # 0.1.0
    "tf_optim.engine": {},
    "tf_optim.engine.variables": {"_Scalar": StateScalar},
    # 0.2.0
    "tf_optim.rates": {"VariableRate": VariableRate},
    "tf_optim.state": {},
    "tf_optim.state.listed_rows": {"ListedRows": ListedRows},
    "tf_optim.state.variables": {
        "Movable": Movable,
        "_Float64": StateScalar,
        "_MovableCount": MovableScalar,
        "_MovableFloat64": MovableScalar,
        "_Scalar": StateScalar,
    },
}


def register_old_modules() -> None:
    """Puts a stand-in for each old module where pickle looks for it."""
    for name, classes in _OLD_MODULES.items():
        module = types.ModuleType(name, "Only for opening old pickles.")
        vars(module).update(classes)
        sys.modules[name] = module
