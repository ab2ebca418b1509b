"""Matches regular expressions, which may come from a file, in a time that cannot explode.

Python's `re` backtracks, so `(a+)+b` takes twice as long for each further character of a name. RE2,
which TensorFlow has built in, takes linear time. It has no lookaround and no backreferences, so an
expression with those goes to the package `regex`, which can be given a time limit.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_optim._utils.devices import HOST

_MAY_BACKTRACK = re.compile(r"[*+?{(]")
# Syntax that RE2 lacks or reads in another way.
_PYTHON_ONLY = re.compile(r"\(\?(?:[=!>(#]|<[=!]|P=|[ims]*[auxL])|\\[1-9ZuUN]|[*+?}]\+|\{,|\[:")
_SECONDS = 1.0  # for one name; an ordinary expression takes microseconds
_MOST_REPEATS = 100_000  # `regex` writes counted repeats out


def check(expression: Any) -> None:
    """Raises a ValueError unless `expression` can be matched."""
    try:
        re.compile(expression)
        if (
            math.prod(max(int(count), 1) for count in re.findall(r"\{(\d+)", expression))
            > _MOST_REPEATS
        ):
            raise re.error("it has too many repeats")
    except (re.error, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(
            f"`var_names` must hold regular expressions; got {expression!r}: {error}."
        ) from None


def matches(expression: str, texts: Sequence[str], whole: bool) -> bool:
    """Returns whether any of the texts matches, as a whole or else in some part."""
    if not _MAY_BACKTRACK.search(expression):
        match = re.fullmatch if whole else re.search
        return any(match(expression, text) for text in texts)
    if _suits_re2(expression):
        return _re2_matches(expression if whole else f"(?s:.*)(?:{expression})(?s:.*)", texts)

    import regex  # noqa: PLC0415  (few programs get here)

    timed_match = regex.fullmatch if whole else regex.search
    try:
        return any(timed_match(expression, text, timeout=_SECONDS) for text in texts)
    except TimeoutError:
        raise ValueError(
            f"The weight decay exclusion {expression!r} takes too long to match {texts[0]!r}. Use "
            "a simpler expression."
        ) from None


def _re2_matches(expression: str, texts: Sequence[str]) -> bool:
    with tf.init_scope(), tf.device(HOST):
        return bool(tf.reduce_any(tf.raw_ops.RegexFullMatch(input=texts, pattern=expression)))


@functools.lru_cache(maxsize=1024)
def _suits_re2(expression: str) -> bool:
    if _PYTHON_ONLY.search(expression):
        return False
    try:
        _re2_matches(expression, [""])
    except tf.errors.InvalidArgumentError:
        return False
    return True
