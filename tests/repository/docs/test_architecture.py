"""The architecture page follows the code that really runs."""

import ast
import re
import sys

from gateway.proxy.downstream.modern.call import DEADLINES
from tests.behaviour.bridging.helpers import YES, served
from tests.support.tools import ROOT

PAGE = (ROOT / "docs" / "architecture.md").read_text()
SOURCE = f"{ROOT / 'gateway'}/"


async def test_an_elicitation_passes_the_named_parts_in_the_order_given(rig):
    await served(rig)
    client, entered = rig.modern(), []
    await client.call("where")

    def note(frame, event, argument):
        if event == "call" and frame.f_code.co_filename.startswith(SOURCE):
            entered.append((frame.f_code.co_filename.removeprefix(SOURCE), frame.f_code.co_qualname))

    sys.setprofile(note)
    try:
        assert (await client.retry(await client.call("deploy"), YES)).text == "yes"
    finally:
        sys.setprofile(None)
    steps, remaining = re.findall(r"\| `([\w/]+\.py)` \| `([\w.]+)` \|$", PAGE, re.MULTILINE), iter(entered)
    assert len(steps) > 20
    for file, name in steps:
        assert any(seen == file and f"{function}.".startswith(f"{name}.") for seen, function in remaining), name


def test_the_states_and_their_deadlines_are_the_machines():
    listed = dict(re.findall(r"^\| `([A-Z]+)` \|.*\| `(\w+)` \|$", PAGE, re.MULTILINE))
    assert listed == {state.name: deadline.timeout for state, deadline in DEADLINES.items()}


def test_every_package_is_in_the_table_of_layers():
    packages = [path.parent.name for path in ROOT.glob("gateway/*/__init__.py")]
    assert [name for name in packages if f"`{name}/`" not in PAGE] == []


def test_the_table_of_stages_follows_the_pipelines_list():
    source = ast.parse((ROOT / "gateway" / "proxy" / "pipeline.py").read_text())
    assignments = (node for node in ast.walk(source) if isinstance(node, ast.AnnAssign))
    (stages,) = [node.value.elts for node in assignments if ast.unparse(node.target) == "stages"]
    listed = re.findall(r"^\| `(\w+)` \|", PAGE.partition("## Stages")[2].partition("\n## ")[0], re.MULTILINE)
    assert [name for name, stage in zip(listed, stages, strict=True) if name not in ast.unparse(stage)] == []
