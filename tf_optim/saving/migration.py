"""Brings the manifest of saved state from any released format to the present one. The arrays have never changed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

from ..update.algorithm import Algorithm
from ..versions import check_version

Manifest: TypeAlias = Mapping[str, Any]


def migrate(manifest: Manifest, reader: Algorithm) -> Manifest:
    """`reader` is the algorithm of the optimizer that loads the state."""
    check_version(manifest.get("format_version"), "state")
    return _from_format_1(manifest, reader) if manifest["format_version"] == 1 else manifest


def _from_format_1(manifest: Manifest, reader: Algorithm) -> Manifest:
    """It had one algorithm, did not count the steps that frozen variables miss, and named users' classes otherwise."""
    name = reader.name if manifest["optimizer"] == reader.format_1_name else manifest["optimizer"]
    variables = [{**line, "algorithm": name, "last_step": None} for line in manifest["variables"]]
    return {**manifest, "format_version": 2, "optimizer": name, "variables": variables}
