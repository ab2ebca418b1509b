"""Parts of the error messages for bad arguments."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable
from typing import Any

# YAML 1.1, which PyYAML follows, reads these as strings unless they have both a dot and a sign in
# the exponent.
EXPONENT_NOTATION = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")
# Names that other libraries use for one thing, and that are too unlike for `difflib`.
_SYNONYMS = (("lr", "learning_rate"), ("wd", "weight_decay"), ("params", "variables", "layers"))


def why_not_a_number(value: Any) -> str:
    """Returns a sentence to end an error message with, if `value` is a string."""
    if not isinstance(value, str):
        return ""
    if EXPONENT_NOTATION.fullmatch(value):
        return (
            " That is a string: YAML reads 1e-3 as one. Write 1.0e-3, or use `create_optimizer`, "
            "which converts it."
        )
    return " That is a string, not a number."


def unknown(what: str, name: Any, known: Iterable[str]) -> str:
    """Returns the message for a name that is not among `known`, with the nearest one that is."""
    spellings = {spelling.lower(): spelling for spelling in known}
    near = difflib.get_close_matches(str(name).lower(), spellings, n=1, cutoff=0.5)
    for synonyms in _SYNONYMS:
        if name in synonyms:
            near = [synonym for synonym in synonyms if synonym in spellings] or near
    hint = f" Did you mean {spellings[near[0]]!r}?" if near else ""
    return f"Unknown {what} {name!r}.{hint} Allowed: {', '.join(spellings.values()) or 'none'}."


def for_keras_3(name: str) -> str:
    """Returns the error for a class of ours that is given to a model of Keras 2."""
    return (
        f"tf_optim.{name} is for Keras 3, but this model is one of Keras 2. Write `from tf_optim "
        f"import keras2`, and use `keras2.{name}` or `keras2.create_optimizer`."
    )
