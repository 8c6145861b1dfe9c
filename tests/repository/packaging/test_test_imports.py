"""No test module imports another, so that any of them can be changed or deleted by itself."""

import ast

import pytest

from tests.support.tools import ROOT


def imported_tests(source):
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and (node.level or node.module.partition(".")[0] == "tests"):
            names += [f"{node.module or ''}.{alias.name}" for alias in node.names]
    return [name for name in names if any(part.startswith("test_") for part in name.split("."))]


def test_nothing_imports_a_test_module():
    files = [*(ROOT / "tests").rglob("*.py"), *(ROOT / "benchmarks").rglob("*.py")]
    found = {path: imported_tests(path.read_text()) for path in files if "node_modules" not in path.parts}
    assert {str(path): names for path, names in found.items() if names} == {}, "Move what they share to tests/support/."


@pytest.mark.parametrize(
    "line",
    ["import tests.a.test_b", "from tests.a import test_b", "from .test_b import c"],
)
def test_each_way_to_import_one_is_seen(line):
    assert imported_tests(line)
