"""Saves the fixtures of a new format version. It refuses to touch those of an existing one."""

import saved_runs
from helpers import TESTS

from tf_optim._utils.versions import FORMAT_VERSION

KINDS = ("everything", "scaled", "Prodigy", "mixed", "catch_up", "scheduled", "int8")

if __name__ == "__main__":
    for kind in KINDS:
        saved_runs.save(kind, TESTS / "data" / f"format_{FORMAT_VERSION}" / kind)
