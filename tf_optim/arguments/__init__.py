"""The ranges with which an optimizer class declares its settings, and the arguments of
every class.
"""

from tf_optim.arguments.common import COMMON
from tf_optim.arguments.ranges import (
    COUNT,
    DECAY,
    FLAG,
    FRACTION,
    NON_NEGATIVE,
    NON_POSITIVE,
    POSITIVE,
    STEPS,
    Choice,
    Flag,
    Number,
    Range,
    constant,
    optional,
    static,
)

__all__ = [
    "COMMON",
    "COUNT",
    "DECAY",
    "FLAG",
    "FRACTION",
    "NON_NEGATIVE",
    "NON_POSITIVE",
    "POSITIVE",
    "STEPS",
    "Choice",
    "Flag",
    "Number",
    "Range",
    "constant",
    "optional",
    "static",
]
