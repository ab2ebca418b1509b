"""Matches regular expressions, which may come from a file, in a time that cannot explode.

Python's `re` backtracks, so `(a+)+b` takes twice as long for each further character of a name. RE2,
which TensorFlow has built in, takes linear time, but it has no lookaround and no backreferences.
"""

from __future__ import annotations

import contextlib
import functools
import math
import re
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from ..devices import HOST

# Syntax that RE2 lacks or reads in another way.
_PYTHON_ONLY = re.compile(r"\(\?(?:[=!>(#]|<[=!]|P=|[ims]*[auxL])|\\[1-9ZuUN]|[*+?}]\+|\{,|\[:")
# Escapes, sets and the heads of special groups, in which the signs for repeating mean nothing.
_LITERAL = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\\\]])*\]|(?<=\()\?", re.DOTALL)
_HIGHEST_DEGREE = 5
_CHOICE = 0.25  # between two options doubles the time, as if a name had 16 characters


def check(expression: Any) -> None:
    """Raises a ValueError unless `expression` can be matched."""
    try:
        re.compile(expression)
        _uses_re2(expression)
    except (re.error, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"`var_names` must hold regular expressions; got {expression!r}: {error}.") from None


def is_found(expression: str, texts: Sequence[str]) -> bool:
    """Whether a part of any text matches."""
    if _uses_re2(expression):
        return _re2_matches(f"(?s:.*)(?:{expression})(?s:.*)", texts)
    return any(re.search(expression, text) for text in texts)


def is_whole(expression: str, texts: Sequence[str]) -> bool:
    """Whether the whole of any text matches."""
    if _uses_re2(expression):
        return _re2_matches(expression, texts)
    return any(re.fullmatch(expression, text) for text in texts)


def _re2_matches(expression: str, texts: Sequence[str]) -> bool:
    with tf.init_scope(), tf.device(HOST):
        return bool(tf.reduce_any(tf.raw_ops.RegexFullMatch(input=texts, pattern=expression)))


@functools.lru_cache(maxsize=1024)
def _uses_re2(expression: str) -> bool:
    """Chooses the engine. Raises `re.error` if neither can bound the time."""
    degree = _degree(expression)
    if degree >= 1 and not _PYTHON_ONLY.search(expression):
        with contextlib.suppress(tf.errors.InvalidArgumentError):
            _re2_matches(expression, [""])
            return True
    if degree > _HIGHEST_DEGREE:
        raise re.error("matching it could take exponential time. Split it into simpler expressions")
    return False


def _degree(expression: str) -> float:
    """Returns the power of a name's length with which the time of one match by `re` can grow."""
    open_groups = [[0.0]]  # for each, the degree of each of its alternatives
    last = 0.0  # of the part that a repetition would apply to
    for sign in _LITERAL.sub("x", expression):
        if sign == "(":
            open_groups.append([0.0])
        elif sign == "|":
            open_groups[-1].append(0.0)
        elif sign == ")" and len(open_groups) > 1:
            alternatives = open_groups.pop()
            last = max(alternatives) + _CHOICE * math.log2(len(alternatives))
            open_groups[-1][-1] += last
            continue
        elif sign in "*+{":
            open_groups[-1][-1] += math.inf if last else 1.0
        elif sign == "?":
            open_groups[-1][-1] += _CHOICE
        last = 0.0
    return max(map(max, open_groups))
