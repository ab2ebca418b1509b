"""Puts the arguments that every optimizer has into each class's signature and docstring."""

from __future__ import annotations

import inspect
import math
import textwrap
from collections.abc import Mapping
from inspect import Parameter
from typing import Any

from tf_optim.arguments.common import COMMON, DEFAULTS, POSITIONAL
from tf_optim.arguments.ranges import Choice, Flag, Number, Range

# The line that `help` shows in full. The site, which reads the source, shows it as it is.
PLACEHOLDER = (
    "**kwargs: The arguments of every optimizer, such as `clipnorm`, `groups` and `use_ema`."
)
_INDENT = "    "
_WIDTH = 100

# The arguments that are not settings. Each defaults to `None`.
_OTHER_ANNOTATIONS = {"name": "str | None", "groups": "list[dict] | None"}
_OTHER_DOCS = {
    "name": "String or `None`. The optimizer's name; `None` derives one from the class's.",
    "groups": """List of dicts, or `None`. Parameter groups, which give some variables their own
        settings. The key `"params"` selects them, by variables, layers, glob patterns on
        `variable.path` or predicates. Other keys are `"lr"`, `"lr_scale"`, `"weight_decay"`,
        `"optimizer"` for another algorithm, the algorithm's own arguments, and more that the
        manual lists. For example: `[{"params": "head/*", "lr_scale": 10}]`.""",
}


def full_signature(cls: type[Any]) -> inspect.Signature:
    """Returns a class's signature with the common arguments in place of `*args` and `**kwargs`."""
    _, *declared = inspect.signature(cls.__init__).parameters.values()
    common = _common_parameters(cls)
    positional = [p for p in (*declared, *common) if p.kind is Parameter.POSITIONAL_OR_KEYWORD]
    keyword_only = [p for p in (*declared, *common) if p.kind is Parameter.KEYWORD_ONLY]
    return inspect.Signature([*positional, *keyword_only])


def document_class(cls: type[Any], remarks: Mapping[str, str]) -> None:
    """Adds the common arguments to a class's docstring, at its placeholder or else at its end.

    Args:
        cls: An optimizer class.
        remarks: For some arguments, a sentence that holds for this class alone.
    """
    if not cls.__doc__:  # as under `python -OO`
        return
    docstring = inspect.cleandoc(cls.__doc__)
    if PLACEHOLDER not in docstring:
        docstring += f"\n\nOther Args:\n{_INDENT}{PLACEHOLDER}"
    entries = [_entry(p.name, p.default, remarks.get(p.name, "")) for p in _common_parameters(cls)]
    cls.__doc__ = docstring.replace(_INDENT + PLACEHOLDER, "\n".join(entries))


def _entry(name: str, default: Any, remark: str) -> str:
    """Returns the lines under `Args:` for one common argument."""
    if name in COMMON:
        meaning = f"{_describe(COMMON[name].range)}. {COMMON[name].doc}"
    else:
        meaning = _OTHER_DOCS[name]
    words = f"{name}: {meaning} Defaults to {literal(default)}. {remark}".split()
    return textwrap.fill(
        " ".join(words),
        _WIDTH,
        initial_indent=_INDENT,
        subsequent_indent=2 * _INDENT,
        break_long_words=False,
        break_on_hyphens=False,
    )


def literal(value: Any) -> str:
    """Returns a value as inline code."""
    if isinstance(value, str):
        return f'`"{value}"`'
    return f"`{value!r}`"


def _common_parameters(cls: type[Any]) -> list[Parameter]:
    """Returns the common arguments that the class's constructor does not name itself."""
    declared = inspect.signature(cls.__init__).parameters
    defaults = {**DEFAULTS, **dict.fromkeys(_OTHER_DOCS), **cls.defaults}
    parameters = []
    for name in dict.fromkeys([*POSITIONAL, *COMMON, *_OTHER_DOCS]):
        if name in declared:
            continue
        kind = Parameter.POSITIONAL_OR_KEYWORD if name in POSITIONAL else Parameter.KEYWORD_ONLY
        annotation = _OTHER_ANNOTATIONS.get(name) or _annotation(COMMON[name].range)
        parameters.append(Parameter(name, kind, default=defaults[name], annotation=annotation))
    return parameters


def _describe(allowed: Range) -> str:
    """Returns the words for what an argument takes, such as "Float > 0 or `None`"."""
    if isinstance(allowed, Choice):
        forms = [literal(choice) for choice in allowed.choices]
    elif isinstance(allowed, Flag):
        forms = ["Boolean"]
        if allowed.auto:
            forms.append('`"auto"`')
    else:
        noun = "Integer" if allowed.integer else "Float"
        forms = [f"{noun} {_interval(allowed)}"]
        if allowed.takes_schedule:
            forms += ["a schedule", "a callable"]
        if allowed.optional:
            forms.append("`None`")

    *others, last = forms
    if not others:
        return last
    return f"{', '.join(others)} or {last}"


def _interval(number: Number) -> str:
    opening = number.ends[0]
    closing = number.ends[1]
    if number.high < math.inf:
        return f"in `{opening}{number.low:g}, {number.high:g}{closing}`"
    sign = ">=" if opening == "[" else ">"
    return f"{sign} {number.low:g}"


def _annotation(allowed: Range) -> str:
    """Returns an argument's type as source text."""
    if isinstance(allowed, Choice):
        return "str | None" if None in allowed.choices else "str"
    if isinstance(allowed, Flag):
        return "bool | str" if allowed.auto else "bool"
    if allowed.takes_schedule:
        number = "Rate"
    elif allowed.integer:
        number = "int"
    else:
        number = "float"
    return f"{number} | None" if allowed.optional else number
