"""The version of what is saved: configs and state. See docs/saving.md."""

from typing import Any

FORMAT_VERSION = 2


def check_version(version: Any, what: str) -> None:
    if not isinstance(version, int) or not 1 <= version <= FORMAT_VERSION:
        raise ValueError(
            f"This optimizer {what} has format version {version!r}, and this release of tf_optim reads versions "
            f"up to {FORMAT_VERSION}. Upgrade tf_optim."
        )
