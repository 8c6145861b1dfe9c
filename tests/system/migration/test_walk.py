"""Runs docs/migration.md, and holds its exit statuses and output to what the page says."""

import json
import re
import shlex
import shutil
import sys
from urllib.parse import urlsplit

import pytest

from tests.support.gateways import gateway_command
from tests.support.peers import peer_program
from tests.support.processes import run
from tests.support.tools import ROOT

PAGE = (ROOT / "docs" / "migration.md").read_text()
MISTAKES = dict(re.findall(r"^\| `([\w-]+)` \|.*\| `(\w+)` \|$", PAGE, re.MULTILINE))

pytestmark = pytest.mark.slow


def compared(folder, port, *flags):
    old, new = f"{peer_program('mcp1')} before.py", f"{sys.executable} {port}"
    command = gateway_command("compare", "-y", "--old", old, "--new", new, "--format", "json", *flags)
    done = run(command, check=False, cwd=folder)
    return done.returncode, json.loads(done.stdout)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(ROOT / "examples" / "migration", tmp_path / "walk")


def test_each_mistake_of_the_page_is_named_once(folder):
    """The page itself shows `kept` and `default`. These are the others, in as few runs as they allow."""
    first, second = (
        ["first-cancel", "decline", "twice", "unasked", "unchecked", "unsigned"],
        ["own-key", "no-ask", "schema"],
    )
    assert {*first, *second, "kept", "default"} == MISTAKES.keys()
    status, report = compared(folder, f"after_with_mistakes.py {' '.join(first)}", "--seed", "1")
    # Both tools that ask have an unsigned state.
    assert sorted(cause["kind"] for cause in report["causes"]) == sorted(map(MISTAKES.get, [*first, "unsigned"]))
    assert status == 1
    status, report = compared(folder, f"after_with_mistakes.py {' '.join(second)}")
    warned = [probe["kind"] for probe in report["probes"] if probe["status"] == "warning"]
    assert (status, warned) == (1, [MISTAKES["own-key"]])
    assert sorted(cause["kind"] for cause in report["causes"]) == sorted(map(MISTAKES.get, second[1:]))


def test_the_documented_migration(folder, start_gateway):
    stand_ins = {"sdk1/bin/python": peer_program("mcp1"), "sdk2/bin/python": sys.executable}

    def with_stand_ins(text):
        return re.sub("|".join(stand_ins), lambda found: str(stand_ins[found[0]]), text)

    gateway, output, statuses = None, "", []
    for language, block in re.findall(r"```(sh|text)\n(.*?)```", PAGE[PAGE.index("## 1.") :], re.DOTALL):
        if language == "text":
            assert re.search(".*".join(map(re.escape, re.split("…\n?", block))), output, re.DOTALL), output
            continue
        program, *args = shlex.split(with_stand_ins(block).replace("\\\n", ""), comments=True)
        if args[0] == "serve":
            gateway = start_gateway(*args[1:], cwd=folder)
            continue
        if gateway is not None and program == "mcp-era-gateway":
            gateway.kill()  # a crash must leave a recording that serves
        args = [gateway.url if urlsplit(word).port == 8080 else word for word in args]
        done = run(
            gateway_command(*args) if program == "mcp-era-gateway" else [program, *args], check=False, cwd=folder
        )
        assert done.returncode == (1 if block.endswith("# exits 1\n") else 0), done.stdout + done.stderr
        output = done.stdout
        statuses.append(done.returncode)
    assert statuses == [0, 1, 0, 0, 0, 1, 1]

    [example] = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    (folder / "test_billing.py").write_text(with_stand_ins(example))
    assert "12 passed" in run([sys.executable, "-m", "pytest", "-q", "-p", "no:asyncio"], cwd=folder).stdout
