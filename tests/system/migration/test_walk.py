"""Runs docs/migration.md and docs/testing.md, and holds their exit statuses and output to what the pages say."""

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


def findings(folder, *mistakes):
    """The kinds of finding for a port with these mistakes, from the guide's recording and baseline."""
    flags = ["-y", "--baseline", "baseline.yaml", "--probe", "--format", "json"]
    command = gateway_command(
        "replay", "calls.jsonl", *flags, "--", sys.executable, "after_with_mistakes.py", *mistakes
    )
    done = run(command, check=False, cwd=folder)
    report = json.loads(done.stdout)
    calls = [call for call in report["calls"] if call["method"] == "tools/call"]
    assert done.returncode == 1
    return {
        *(difference["kind"] for call in calls for difference in call.get("differences", ())),
        *(entry["kind"] for entry in report["definitions"]),
        *(probe["kind"] for probe in report["probes"] if probe["status"] == "failed"),
    }


def test_the_documented_migration(tmp_path, start_gateway):
    folder = shutil.copytree(ROOT / "examples" / "migration", tmp_path / "walk")
    stand_ins = {"sdk1/bin/python": peer_program("mcp1"), "sdk2/bin/python": sys.executable}
    gateway, output, statuses = None, "", []
    for language, block in re.findall(r"```(sh|text)\n(.*?)```", PAGE[PAGE.index("## 1.") :], re.DOTALL):
        if language == "text":
            assert re.search(".*".join(map(re.escape, re.split("…\n?", block))), output, re.DOTALL), output
            continue
        program, *args = [stand_ins.get(word, word) for word in shlex.split(block.replace("\\\n", ""), comments=True)]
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
    assert statuses == [1, 0, 0, 0, 1, 1]

    # The page has shown two of the six mistakes. These are the other four, in as few runs as they allow.
    assert len(MISTAKES) == 6
    assert findings(folder, "unsigned", "twice") == {MISTAKES["unsigned"], MISTAKES["twice"], "outcome_changed"}
    assert findings(folder, "own-key") == {MISTAKES["own-key"]}
    assert findings(folder, "no-ask") == {MISTAKES["no-ask"]}

    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "testing.md").read_text(), re.DOTALL)
    (folder / "test_billing.py").write_text(example)
    assert "11 passed" in run([sys.executable, "-m", "pytest", "-q", "-p", "no:asyncio"], cwd=folder).stdout
