"""Describes the public interface as plain data. As a script, it records that of a new release."""

import inspect
import json

from helpers import TESTS

import tf_optim

RECORDS = TESTS / "data" / "interfaces"


def public_objects():
    """By dotted name below `tf_optim`: the classes and functions, and the methods that the package defines."""
    found = {name: getattr(tf_optim, name) for name in tf_optim.__all__}
    for module in ("ops", "schedules", "callbacks", "distribute"):
        found.update({f"{module}.{name}": getattr(found[module], name) for name in found[module].__all__})
    for owner in ("Optimizer", "LossScaleOptimizer"):
        ours = [base for base in found[owner].__mro__ if base.__module__.startswith("tf_optim")]
        names = [name for base in ours for name in vars(base) if not name.startswith("_")]
        found.update({f"{owner}.{name}": getattr(found[owner], name) for name in names})
    return {name: x for name, x in found.items() if callable(x)}


def describe(x):
    """The module that a pickle or a `.keras` file names, and each argument as `name`, `name=default` or `*`."""
    arguments = []
    for parameter in inspect.signature(x).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in arguments:
            arguments.append("*")
        arguments.append(str(parameter.replace(annotation=parameter.empty)))
    return {"module": x.__module__ if isinstance(x, type) else None, "arguments": arguments}


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(describe(x))}" for name, x in sorted(public_objects().items())]
    with (RECORDS / f"{tf_optim.__version__}.json").open("x") as file:
        file.write("{\n" + ",\n".join(lines) + "\n}\n")
