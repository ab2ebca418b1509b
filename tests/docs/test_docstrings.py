"""`help()` explains every argument, its formulas are what the code computes, and its
examples run.
"""

import ast
import inspect
import re

import documented
import keras
import numpy as np
import pytest
import tensorflow as tf
from documented import code_of, example_of, section
from helpers import ROOT, run_python

import tf_optim
from tf_optim import registry
from tf_optim.arguments import COMMON, Choice, Flag, docstrings

EVERYTHING = {**documented.classes_and_functions(), **documented.members()}
ALGORITHMS = {name: getattr(tf_optim, name) for name in tf_optim.algorithms.__all__}
EXAMPLES = {name: example_of(x) for name, x in EVERYTHING.items() if example_of(x)}
REFERENCE = ROOT / "docs" / "reference"
IMPORTS = "import keras, numpy as np, tensorflow as tf, tf_optim\n"


def arguments_of(x):
    if isinstance(x, property):
        return []
    if x is tf_optim.rule.Settings:  # Python has no signature for a `SimpleNamespace`
        return ["**kwargs"]
    signature = docstrings.full_signature(x) if x is tf_optim.Optimizer else inspect.signature(x)
    return [documented.label(p) for p in signature.parameters.values() if p.name != "self"]


@pytest.mark.parametrize("name", EVERYTHING)
def test_every_argument_is_documented(name):
    x = EVERYTHING[name]
    # As in `help`, a method may inherit its docstring.
    text = x.__doc__ if inspect.isclass(x) else inspect.getdoc(x)
    assert text
    entries = documented.entries(text)
    assert [argument for argument in arguments_of(x) if not entries.get(argument)] == []
    if x.__doc__ and not any(argument.startswith("*") for argument in arguments_of(x)):
        assert {entry for entry in entries if not entry.startswith("*")} <= set(arguments_of(x))


@pytest.mark.parametrize("cls", ALGORITHMS.values(), ids=ALGORITHMS)
def test_an_algorithm_has_its_formula_advice_example_and_paper(cls):
    titles = ("Update rule", "Where to start", "Other libraries", "Example", "References")
    assert [title for title in titles if not section(cls, title)] == []
    assert cls.__name__.lower() in example_of(cls).lower()
    assert sorted(documented.entries(cls.__doc__)) == sorted(arguments_of(cls))
    parameters = inspect.signature(cls).parameters
    assert set(parameters) == {*cls.ranges, *COMMON, "learning_rate", "name", "groups"}
    for name, text in documented.entries(cls.__doc__).items():
        assert f"Defaults to {docstrings.literal(parameters[name].default)}." in text


def test_an_entry_says_what_holds_for_its_class_alone():
    assert "Muon does not support it" in documented.entries(tf_optim.Muon.__doc__)["lazy"]
    assert "Defaults to `True`" in documented.entries(tf_optim.LazyAdam.__doc__)["lazy"]
    assert (
        "`create_optimizer` passes `1e-08`" in documented.entries(tf_optim.Adam.__doc__)["epsilon"]
    )
    assert "`create_optimizer`" not in documented.entries(tf_optim.LazyAdam.__doc__)["epsilon"]


@pytest.mark.parametrize(
    ("docstring", "expected"),
    [
        (
            "Mine.\n\nArgs:\n    beta_1: My meaning.\n\nRaises:\n    ValueError: Never.",
            "My meaning.",
        ),
        ("Mine.", None),
    ],
)
def test_a_user_s_class_keeps_its_own_text_and_gains_the_common_entries(
    docstring, expected, monkeypatch
):
    monkeypatch.setattr(registry, "REGISTRY", {})
    monkeypatch.setattr(
        keras.saving, "register_keras_serializable", lambda package: lambda cls: cls
    )

    class Mine(tf_optim.Optimizer):
        __doc__, rule, ranges = docstring, tf_optim.Lion.rule, tf_optim.Lion.ranges

        def __init__(self, learning_rate=0.1, beta_1=0.5, **kwargs):
            super().__init__(learning_rate, beta_1=beta_1, beta_2=0.9, **kwargs)

    entries = documented.entries(registry.register("newer")(Mine).__doc__)
    assert (entries.get("beta_1"), "clipnorm" in entries) == (expected, True)
    assert section(Mine, "Raises") == ("ValueError: Never." if expected else "")


# The functions that formulas use. `max` and `min` are Python's.
MATHS = {
    **{
        name: getattr(np, name)
        for name in ("sqrt", "exp", "log", "sign", "maximum", "minimum", "clip", "where")
    },
    "tanh": np.tanh,
    "sum": np.sum,
    "mean": np.mean,
    "norm": np.linalg.norm,
    "rms": lambda x: np.sqrt(np.mean(x**2)),
    "row_means": lambda x: x.mean(-1, keepdims=True),
    "column_means": lambda x: x.mean(-2, keepdims=True),
    "eigenvectors": lambda x: np.linalg.eigh(x)[1],
}
SHAPE = (3, 4)
# Values that make every term count within a few steps.
SETTINGS = {
    **{
        "beta_1": 0.7,
        "beta_2": 0.8,
        "beta_3": 0.85,
        "beta": 0.6,
        "rho": 0.8,
        "momentum": 0.6,
        "epsilon": 0.01,
    },
    **{"beta1": 0.7, "beta2": 0.8, "beta1_power": 0.49, "beta2_power": 0.64, "gradient_scale": 2.0},
    **{
        "alpha": 0.7,
        "sign_decay": 0.8,
        "logbase": 0.6,
        "momentum_decay": 0.5,
        "trust_coefficient": 0.3,
    },
    **{
        "warmup_steps": 3,
        "alpha_warmup_steps": 3,
        "beta_3_warmup_steps": 5,
        "d0": 0.1,
        "d_coef": 20.0,
    },
    **{
        "epsilon_1": 0.01,
        "clip_threshold": 0.8,
        "initial_mean_square": 0.5,
        "noise_floor": 0.3,
        "dampening": 0.2,
    },
    **{"l1": 0.1, "l2": 0.2, "l2_shrinkage": 0.3, "lr_power": -0.4, "learning_rate_power": -0.4},
    **{f"{penalty}_regularization_strength": 0.1 for penalty in ("l1", "l2", "l2_shrinkage")},
    "weight_decay": 0.1,
    "rectify_threshold": 4.2,
    "initial_momentum": 0.3,
}


def names_in(formula, context):
    nodes = ast.walk(ast.parse(formula))
    return {
        node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, context)
    }


def variants(x):
    """Settings for a formula, and the same with each of its flags or choices changed."""
    used, parameters = (
        names_in(code_of(section(x, "Update rule")), ast.Load),
        inspect.signature(x).parameters,
    )
    own = {
        name: p.default
        for name, p in parameters.items()
        if p.default is not p.empty or name in SETTINGS
    }
    own = {
        name: SETTINGS.get(name, value)
        for name, value in own.items()
        if name in used | {*getattr(x, "ranges", ())}
    }
    yield pytest.param(x, own, id=x.__name__)
    for name in sorted(used & own.keys()):
        kind = getattr(x, "ranges", {}).get(name)
        if isinstance(kind, Flag | Choice) or isinstance(own[name], bool):
            changed = {**own, name: kind.choices[-1] if isinstance(kind, Choice) else not own[name]}
            # Which Nesterov momentum needs.
            changed.update({"dampening": 0.0} if "dampening" in own else {})
            yield pytest.param(x, changed, id=f"{x.__name__}-{name}")


@pytest.mark.grid
@pytest.mark.parametrize(
    ("cls", "settings"), [case for cls in ALGORITHMS.values() for case in variants(cls)]
)
def test_an_algorithm_computes_its_formula(cls, settings):
    formula, rng = code_of(section(cls, "Update rule")), np.random.default_rng(0)
    w = keras.Variable(rng.normal(size=SHAPE), dtype="float64", name="kernel")
    optimizer = cls(0.5, **settings, jit_compile=False)
    values = {
        **dict.fromkeys(names_in(formula, ast.Store), 0.0),
        **MATHS,
        **settings,
        "w": w.numpy(),
        "lr": 0.5,
    }
    for name, start in re.findall(r"# (\w+) starts at (.+)", formula):
        values[name] = eval(start, values)
    for t in range(1, 10):
        values.update(t=t, g=rng.normal(0.5, size=SHAPE))
        optimizer.apply([tf.constant(values["g"])], [w])
        exec(formula, values)
    np.testing.assert_allclose(w.numpy(), values["w"], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("function", "settings"),
    [case for name in tf_optim.ops.__all__ for case in variants(getattr(tf_optim.ops, name))],
)
def test_an_in_place_update_computes_its_formula(function, settings):
    rng, parameters = np.random.default_rng(0), inspect.signature(function).parameters
    *names, _ = (name for name, p in parameters.items() if p.kind is not p.KEYWORD_ONLY)
    values = {
        name: rng.uniform(0.1, 1, SHAPE) - 0.5 * (name in ("var", "m", "stat")) for name in names
    }
    variables, grad = [tf.Variable(x) for x in values.values()], rng.normal(size=SHAPE)
    function(*variables, tf.constant(grad), lr=0.5, **settings, jit_compile=False)
    values.update(MATHS, **settings, grad=grad, lr=0.5)
    exec(code_of(section(function, "Update rule")), values)
    np.testing.assert_allclose(
        [x.numpy() for x in variables], [values[name] for name in names], rtol=1e-9
    )


@pytest.mark.grid
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.full] * ("Strategy(" in code))
        for name, code in EXAMPLES.items()
    ],
)
def test_an_example_runs(name, tmp_path, monkeypatch):
    code = IMPORTS + EXAMPLES[name]
    if "Strategy(" in code:  # which must be a program's first operation
        assert "example done" in run_python("-c", code + "\nprint('example done')", cwd=tmp_path)
        return
    monkeypatch.chdir(tmp_path)
    keras.utils.set_random_seed(0)
    values = {}
    # The `model`, `x` and `y` that examples assume.
    exec(code_of((REFERENCE / "index.md").read_text()), values)
    exec(compile(code, name, "exec"), values)
    assert all(np.isfinite(weights).all() for weights in values["model"].get_weights())


@pytest.mark.full
def test_the_package_works_without_docstrings():
    code = """
w = tf.Variable(1.0)
tf_optim.SGD(tf_optim.schedules.create_schedule("constant", 0.25)).apply([tf.constant(1.0)], [w])
tf_optim.ops.apply_gradient_descent(w, 1.0, lr=0.25)
print("result:", float(w), tf_optim.Adam.__doc__)
"""
    assert "result: 0.5 None" in run_python("-OO", "-c", IMPORTS + code)


def test_every_public_name_is_in_the_reference():
    pages = "\n".join(page.read_text() for page in REFERENCE.glob("*.md"))
    listed = re.findall(r"^::: (\S+)$", pages, re.MULTILINE)
    listed = [name for name in listed if ".keras2." not in name]  # which needs `tf_keras`
    assert sorted(listed) == sorted(documented.public_names())


def test_the_manual_lists_the_arguments_of_every_optimizer():
    page = (ROOT / "docs" / "optimizers.md").read_text()
    section = page.split("## Arguments of every optimizer")[1].split("\n#")[0]
    assert [name for name in COMMON if f"`{name}`" not in section] == []
