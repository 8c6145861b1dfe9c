"""No two classes share a name, so that a name in a traceback, a search or the docs leads to one place."""

import ast
from collections import defaultdict

from tests.support.tools import ROOT


def test_no_two_classes_share_a_name():
    places = defaultdict(list)
    for path in [*(ROOT / "gateway").rglob("*.py"), *(ROOT / "rules").rglob("*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(f"{path.relative_to(ROOT)}:{node.lineno}")
    assert {"Gateway", "Rule"} <= places.keys()
    assert {name: found for name, found in places.items() if len(found) > 1} == {}
