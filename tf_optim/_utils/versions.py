"""The version of what is saved: configs and state. See docs/architecture.md."""

import reprlib
from typing import Any

FORMAT_VERSION = 3


def check_version(version: Any, what: str) -> int:
    """Returns the format version of a saved "config" or "state", if this release can read it."""
    if type(version) is not int or version < 1:
        raise ValueError(
            f"This optimizer {what} is damaged: its `format_version` is {reprlib.repr(version)}."
        )
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This optimizer {what} has format version {version!r}, and this release of tf_optim "
            f"reads versions up to {FORMAT_VERSION}. Upgrade tf_optim."
        )
    return version
