"""What the docstrings and the API reference must cover, and the parts of a docstring."""

import inspect
import re
import textwrap

import tf_optim
from tf_optim import arguments, quasi_newton, rate_finder, registry, rule

RANGES = (
    "Number Flag Choice Range FLAG NON_NEGATIVE POSITIVE NON_POSITIVE FRACTION DECAY COUNT STEPS"
)


def public_names():
    """By dotted name: what the package and its public modules export, and what an algorithm of
    one's own needs.
    """
    exports = {module: module.__all__ for module in (tf_optim, rule)}
    exports.update(
        {x: x.__all__ for x in map(vars(tf_optim).get, tf_optim.__all__) if inspect.ismodule(x)}
    )
    exports[arguments] = [*RANGES.split(), "optional", "static", "constant"]
    exports[registry], exports[rate_finder] = ["register"], ["RangeTest", "Trial"]
    exports[quasi_newton] = ["QuasiNewton", "Result"]
    found = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module, names in exports.items()
        for name in names
    }
    return {name: x for name, x in found.items() if not inspect.ismodule(x)}


def _is_ours(x):
    return (inspect.isclass(x) or inspect.isfunction(x)) and x.__module__.startswith("tf_optim")


def classes_and_functions():
    return {name: x for name, x in public_names().items() if _is_ours(x)}


def members():
    """The public methods and properties that the package defines, each under the first class that
    has it.
    """
    found = {}
    for owner, cls in classes_and_functions().items():
        for base in filter(_is_ours, getattr(cls, "__mro__", ())):
            for name, x in vars(base).items():
                is_member = isinstance(
                    x, property | classmethod | staticmethod
                ) or inspect.isfunction(x)
                is_field = name in inspect.get_annotations(base)
                if is_member and not is_field and not name.startswith("_"):
                    found.setdefault((base, name), (f"{owner}.{name}", getattr(cls, name)))
    return dict(found.values())


def section(x, title):
    """The text under a heading of the object's own docstring, or an empty string."""
    found = re.search(
        rf"^{title}:\n((?:(?: +.*)?(?:\n|\Z))*)", inspect.cleandoc(x.__doc__ or ""), re.MULTILINE
    )
    return textwrap.dedent(found[1]).strip() if found else ""


def code_of(text):
    return "\n".join(map(textwrap.dedent, re.findall(r"```python\n(.*?) *```", text, re.DOTALL)))


def example_of(x):
    """All of a docstring's code but its formula."""
    formula = code_of(section(x, "Update rule"))
    return code_of(inspect.cleandoc(x.__doc__ or "")).replace(formula, "").strip()


def entries(docstring):
    """The text of each entry under `Args:` and `Other Args:`, on one line."""
    sections = re.findall(
        r"^(?:Other )?Args:\n((?:(?: +.*)?(?:\n|\Z))*)",
        inspect.cleandoc(docstring or ""),
        re.MULTILINE,
    )
    found = re.findall(r"^ {4}(\*{0,2}\w+):(.*(?:\n+ {5}.*)*)", "\n".join(sections), re.MULTILINE)
    return {name: " ".join(text.split()) for name, text in found}


def label(parameter):
    """The name of an argument's entry, with the stars of `*args` or `**kwargs`."""
    return str(parameter.replace(annotation=parameter.empty, default=parameter.empty))
