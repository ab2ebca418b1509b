"""The calls that docs/moving.md prints for TensorFlow Addons, and a problem to run them on.

This needs only NumPy, so that `check_addons_rules.py` can import it beside Addons.
"""

import ast
import re
from pathlib import Path
from typing import NamedTuple

import addons_rules
import numpy as np

PAGE = (Path(__file__).parents[2] / "docs" / "moving.md").read_text()
SECTION = PAGE[PAGE.index("## TensorFlow Addons") : PAGE.index("## mindcv")]


def _table(heading):
    """Returns the cells of each row of the table under a heading."""
    text = SECTION.split(f"### {heading}\n")[1].split("\n### ")[0]
    lines = [line for line in text.splitlines() if line.startswith("|")]
    return [line.strip("| ").split(" | ") for line in lines[2:]]


def _pairs(heading):
    return {theirs.strip("`"): ours.strip("`") for theirs, ours in _table(heading)}


CLASSES = _pairs("Classes")
WRAPPERS = _pairs("Wrappers")
SCHEDULES = _pairs("Schedules")

# What the page's placeholders stand for.
VALUES = {
    **{"wd": 0.02, "lr": 0.05, "head_lr": 0.02, "m": 0.8, "d": 0.1, "b1": 0.0, "b2": 0.9},
    **{"threshold": 4.0, "total": 11, "warmup": 4, "share": 0.3, "end": 0.01},
    **{"names": ["bias", "^table"], "others": ["bias", "kernel"]},
    **{"k": 4, "alpha": 0.3, "rate": 0.6, "start": 3, "dynamic": True, "n": 2},
    **{"low": 0.01, "high": 0.1, "size": 3, "gamma": 0.9},
}
BODY = ["table/embeddings"]
HEAD = ["dense/kernel"]  # The bias is in neither.
STEPS = 13


def with_arguments(call, arguments):
    """Returns the source of a call with further keywords, which replace those that it has."""
    tree = ast.parse(call, mode="eval").body
    new = ast.parse(f"f({arguments})", mode="eval").body.keywords
    names = {keyword.arg for keyword in new}
    tree.keywords = [keyword for keyword in tree.keywords if keyword.arg not in names] + new
    return ast.unparse(tree)


class Case(NamedTuple):
    theirs: str
    ours: str
    then: str = ""  # a statement about our `optimizer`

    def adding(self, theirs, ours=None):
        ours = theirs if ours is None else ours
        return Case(with_arguments(self.theirs, theirs), with_arguments(self.ours, ours), self.then)

    def inside(self, wrapper):
        ours = with_arguments(self.ours, WRAPPERS[wrapper])
        return Case(wrapper.replace("inner", self.theirs), ours, self.then)

    @property
    def averages(self):
        return self.theirs.startswith(("MovingAverage", "SWA"))


def row(call):
    return Case(call, CLASSES[call])


# Arguments that keep their names. `falling` makes a schedule.
_MOMENTS = "beta_1=0.7, beta_2=0.8, epsilon=1e-3"
_SCHEDULED = "learning_rate=falling(0.05), weight_decay=falling(0.1)"
_PENALTIES = "l1_regularization_strength=0.3, l2_regularization_strength=0.2"
_SAME_NAMES = {
    "AdamW(wd)": [f"learning_rate=falling(0.05), {_MOMENTS}, amsgrad=True"],
    "SGDW(wd, momentum=m)": ["learning_rate=falling(0.05), nesterov=True"],
    "LazyAdam()": [f"learning_rate=falling(0.05), {_MOMENTS}"],
    "LazyAdam(amsgrad=True)": [_MOMENTS],
    "LAMB()": [f"learning_rate=falling(0.05), weight_decay=0.1, {_MOMENTS}"],
    "RectifiedAdam()": ["weight_decay=0.1", f"{_SCHEDULED}, {_MOMENTS}, amsgrad=True"],
    "AdaBelief()": [f"{_SCHEDULED}, {_MOMENTS}, amsgrad=True", "rectify=False, weight_decay=0.1"],
    "Yogi()": [
        f"learning_rate=falling(0.05), epsilon=0.01, {_PENALTIES}",
        "activation='tanh', initial_accumulator_value=0.01, l2_regularization_strength=0.2",
    ],
    "ProximalAdagrad()": [
        f"learning_rate=falling(0.05), initial_accumulator_value=0.5, {_PENALTIES}",
    ],
}


def _argument_cases():
    for classes, theirs, ours in _table("Arguments"):
        keywords = then = ""
        for code in re.findall(r"`(.*?)`", ours):
            if code.startswith("optimizer."):
                then = code
            else:
                keywords = code
        for name in re.findall(r"[A-Z]\w+", classes):
            case = row(next(call for call in CLASSES if call.startswith(f"{name}(")))
            if name == "LAMB":  # without a decay, an exclusion from it would not show
                case = case.adding("weight_decay=0.1")
            yield case.adding(theirs.strip("`"), keywords)._replace(then=then)


def _cases():
    for call in CLASSES:
        yield row(call)
    for call, variants in _SAME_NAMES.items():
        for arguments in variants:
            yield row(call).adding(arguments)
    for call in ("AdamW(wd)", "SGDW(wd, momentum=m)"):
        yield Case(*(re.sub(r"\bwd\b", "falling(wd)", text) for text in row(call)))
    yield from _argument_cases()
    for wrapper in WRAPPERS:
        yield row("AdamW(wd)").inside(wrapper)
    yield row("LazyAdam()").inside("MovingAverage(inner)")
    yield row("LazyAdam()").inside("Lookahead(inner)")
    yield row("RectifiedAdam()").inside("Lookahead(inner)")


CASES = list(_cases())


def initial_weights():
    rng = np.random.default_rng(0)
    return {
        "table/embeddings": rng.normal(size=(6, 3)),
        "dense/kernel": rng.normal(size=(6, 3)),
        "dense/bias": np.zeros(3),
    }


def gradients():
    """Returns each step's gradients. The table's are sparse, with repeats, and never list row 5.

    The columns' sizes are far apart, so that each class's epsilon shows in one of them.
    """
    rng = np.random.default_rng(1)
    sizes = np.array([1.0, 1e-3, 1e-6])
    steps = []
    for _ in range(STEPS):
        rows = addons_rules.Sparse(rng.integers(5, size=3), sizes * rng.normal(size=(3, 3)))
        kernel = sizes * rng.normal(0.5, size=(6, 3))
        bias = sizes * rng.normal(0.5, size=3)
        steps.append({"table/embeddings": rows, "dense/kernel": kernel, "dense/bias": bias})
    return steps


def numpy_version(call):
    """Evaluates one of Addons' calls with the NumPy classes."""

    def falling(first):
        return lambda step: first * 0.9**step

    names = {**vars(addons_rules), **VALUES, "falling": falling, "body": BODY, "head": HEAD}
    return eval(call, names)


def expected(case, steps=None):
    """Returns the weights after the steps, followed by their averages if there are any."""
    optimizer = numpy_version(case.theirs)
    weights = initial_weights()
    for step in steps or gradients():
        optimizer.apply(step, weights)
    results = [w.copy() for w in weights.values()]
    if case.averages:
        optimizer.assign_average_vars(weights)
        results.extend(weights.values())
    return results
