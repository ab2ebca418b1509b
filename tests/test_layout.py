"""The layout of the tests. import-linter checks that of the package."""

import re

from helpers import TESTS


def test_no_module_imports_a_test_module():
    tests = [
        path.stem
        for path in TESTS.rglob("*.py")
        if re.search("^def test_", path.read_text(), re.MULTILINE)
    ]
    imports = re.compile(rf"^\s*(from|import) ({'|'.join(tests)})\b", re.MULTILINE)
    assert [path.name for path in TESTS.rglob("*.py") if imports.search(path.read_text())] == []
